"""Rematerialization and microbatching, which save memory by recomputing the forward pass."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jaxtyping import Array, PRNGKeyArray


def apply_with_remat[M: nn.Module, T](module: M, remat: bool, function: Callable[[M], T]) -> T:
    """Return `function(module)`.

    If `remat` is true, the backward pass saves only the inputs and recomputes the activations.
    """
    if remat and not module.is_initializing():
        return nn.remat(function)(module)
    return function(module)


def map_microbatches(
    function: Callable[..., tuple[Any, Any]], microbatch_count: int, batch: Any, *keys: PRNGKeyArray
) -> tuple[Any, Any]:
    """Apply `function` to one microbatch at a time. Its gradient is accumulated over them.

    Microbatch `i` is `batch[i::microbatch_count]`, so that no example leaves its device and no
    minibatch standard deviation group is split.

    Args:
        function: Called as `outputs, aux = function(microbatch, *keys)`. `outputs` is a pytree with
            a leading batch axis, and `aux` is any pytree of arrays.
        microbatch_count: The number of microbatches. It must divide the batch size.
        batch: A pytree of arrays with a common leading axis.
        *keys: PRNG keys. With several microbatches, each is split into one key per microbatch.

    Returns:
        `outputs` for the entire batch in its original order, and the mean of `aux`.
    """
    if microbatch_count == 1:
        return function(batch, *keys)

    def split_batch(x: Array) -> Array:
        return x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1)

    inputs = (
        jax.tree.map(split_batch, batch),
        *(jax.random.split(key, microbatch_count) for key in keys),
    )
    outputs, aux = jax.lax.map(jax.checkpoint(lambda arguments: function(*arguments)), inputs)
    merged_outputs = jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 0, 2), outputs)
    return merged_outputs, jax.tree.map(lambda x: x.mean(axis=0), aux)
