"""Per-pixel indexing by class: gathers and scatters on a CPU, and comparisons elsewhere.

The docstring of the `label_conv` module explains why.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from gan_core import ops

Indices = Int[Array, "batch height width"]


def _match_classes(labels: Indices, class_count: int) -> Bool[Array, "batch height width classes"]:
    return labels[..., None] == lax.broadcasted_iota(int, (1, 1, 1, class_count), 3)


def _select_by_comparison(values: Array, labels: Indices) -> Array:
    matches = _match_classes(labels, values.shape[-1])
    return jnp.where(matches, values, 0).sum(axis=-1).astype(values.dtype)


def count_classes(labels: Indices, class_count: int) -> Int[Array, "batch classes"]:
    """Return the number of pixels of each class in each label map."""

    def count_by_scatter(labels: Indices) -> Array:
        examples = jnp.arange(len(labels))[:, None, None]
        return jnp.zeros((len(labels), class_count), int).at[examples, labels].add(1)

    def count_by_comparison(labels: Indices) -> Array:
        return _match_classes(labels, class_count).sum(axis=(1, 2))

    return ops.dispatch(labels, cpu=count_by_scatter, default=count_by_comparison)


def look_up_classes(
    table: Shaped[Array, " classes"], labels: Indices
) -> Shaped[Array, "batch height width"]:
    """Return `table[labels]`."""
    return ops.dispatch(
        table,
        labels,
        tpu=lambda table, labels: _select_by_comparison(table[None, None, None], labels),
        default=lambda table, labels: table[labels],
    )


def select_channels(
    values: Float[Array, "batch height width classes"], labels: Indices
) -> Float[Array, "batch height width"]:
    """Return the channel of `values` that each pixel's label indexes."""

    def select_by_gather(values: Array, labels: Indices) -> Array:
        return jnp.take_along_axis(values, labels[..., None], -1, mode="promise_in_bounds")[..., 0]

    return ops.dispatch(values, labels, cpu=select_by_gather, default=_select_by_comparison)
