"""Transformations of the input channels of the layers that read the conditioning."""

import re
from collections.abc import Callable

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from gan_core.types import Variables

_CONDITIONED_ARRAY = re.compile(r"(params|spectral)/(stem|.*/shared|routing/level_\d_0)/(kernel|v)")


def _map_conditioned_arrays(
    variables: Variables, transform: Callable[[np.ndarray], np.ndarray]
) -> Variables:
    """Apply `transform` to the kernel and spectral vector `v` of each conditioned layer.

    It receives the input channels on the last axis, which ends with the conditioning channels.
    """
    flat = flatten_dict(variables, sep="/")
    for name in filter(_CONDITIONED_ARRAY.fullmatch, flat):
        flat[name] = transform(flat[name].swapaxes(2, -1)).swapaxes(2, -1)
    return unflatten_dict(flat, sep="/")


def insert_noise_channels(variables: Variables, z_dim: int, label_channels: int) -> Variables:
    """Add `z_dim` noise channels with zero weights, which leave the generated images unchanged."""
    indices = [-label_channels] * z_dim
    return _map_conditioned_arrays(variables, lambda x: np.insert(x, indices, 0, axis=-1))


def scale_noise_channels(
    params: Variables, factor: float, z_dim: int, label_channels: int
) -> Variables:
    """Multiply the noise input channels of `params`, or of their updates, by `factor`."""

    def scale(x: np.ndarray) -> np.ndarray:
        factors = np.ones((1, 1, 1, x.shape[-1]), np.float32)
        factors[..., -label_channels - z_dim : -label_channels] = factor
        return x * factors

    return params if factor == 1 else _map_conditioned_arrays({"params": params}, scale)["params"]


def get_noise_kernels(variables: Variables, z_dim: int, label_channels: int) -> list[np.ndarray]:
    """Return a view [rows, columns, z_dim, outputs] of each conditioned kernel's noise channels."""
    flat = flatten_dict({"params": variables["params"]}, sep="/")
    kernels = (flat[name] for name in filter(_CONDITIONED_ARRAY.fullmatch, flat))
    return [kernel[:, :, -label_channels - z_dim : -label_channels] for kernel in kernels]


def move_void_channel(variables: Variables, class_count: int, *, first: bool) -> Variables:
    """Move the void channel of a generator or a discriminator to the first or the last position.

    Upstream OASIS has COCO-Stuff's void in channel 0, which shifts every class by one channel.
    """

    def roll_classes(x: np.ndarray) -> np.ndarray:
        rolled = np.roll(x[..., -class_count:], 1 if first else -1, axis=-1)
        return np.concatenate([x[..., :-class_count], rolled], -1)

    if logits := variables["params"].get("logits"):
        rolled_logits = {name: roll_classes(array) for name, array in logits.items()}
        return variables | {"params": variables["params"] | {"logits": rolled_logits}}
    return _map_conditioned_arrays(variables, roll_classes)
