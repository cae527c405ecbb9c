"""3×3 convolution by Winograd's F(4×4, 3×3), with 36 multiplications per tile instead of 144.

The matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
Feature maps are transformed by sums of slices, one axis at a time, which is faster than a matmul.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gan_core.types import FeatureMaps, Kernel

TILE_SIZE = 4
# Larger feature maps are processed in strips, since transformed tiles take 2.25 times the memory.
MAX_STRIP_ELEMENTS = 2**22

_INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = np.array(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
_OUTPUT_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


_KERNEL_TRANSFORM_2D = np.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM).astype(np.float32)


def _transform(matrix: np.ndarray, x: Float[Array, "old ..."]) -> Float[Array, "new ..."]:
    return (matrix @ x.reshape(len(x), -1)).reshape(len(matrix), *x.shape[1:])


def _combine_slices(matrix: np.ndarray, slices: list[Array]) -> Float[Array, "rows ..."]:
    """Return `matrix` times the stacked `slices`, skipping multiplications by 0 and 1."""

    def compute_row(weights: list[int]) -> Array:
        terms = [x if w == 1 else w * x for w, x in zip(weights, slices, strict=True) if w]
        return functools.reduce(lax.add, terms)

    return jnp.stack([compute_row(weights) for weights in matrix.tolist()])


def _transform_tiles(matrix: np.ndarray, x: FeatureMaps) -> Float[Array, "36 tiles channels"]:
    """Return `matrix @ window @ matrix.T` for the window of `x` that starts at each tile."""
    window_size = matrix.shape[1]
    for axis in (-2, -3):
        span = x.shape[axis] - window_size + 1
        x = _combine_slices(
            matrix, [lax.slice_in_dim(x, i, i + span, TILE_SIZE, axis) for i in range(window_size)]
        )
    return x.reshape(len(matrix) ** 2, -1, x.shape[-1])


def _pad_border(x: FeatureMaps) -> FeatureMaps:
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))


def _compute_strip_height(x: FeatureMaps) -> int:
    """Return the largest strip height that divides the height of `x` and fits the element limit.

    It is a multiple of `TILE_SIZE`, and at least `TILE_SIZE` even if that exceeds the limit.
    """
    height = x.shape[1]
    candidates = range(TILE_SIZE, min(MAX_STRIP_ELEMENTS * height // x.size, height) + 1, TILE_SIZE)
    return max((rows for rows in candidates if height % rows == 0), default=TILE_SIZE)


def conv(x: FeatureMaps, kernel: Kernel) -> FeatureMaps:
    """Cross-correlate `x` with a 3×3 `kernel`, with stride 1 and padding 1.

    The height and width of `x` must be multiples of `TILE_SIZE`.
    """
    batch, height, width, _ = x.shape
    strip_height, padded = _compute_strip_height(x), _pad_border(x)
    weights = _transform(_KERNEL_TRANSFORM_2D, kernel.reshape(9, *kernel.shape[2:]))

    def convolve_strip(source: FeatureMaps) -> FeatureMaps:
        tiles = (_transform_tiles(_INPUT_TRANSFORM, source) @ weights).reshape(
            6, 6, batch, strip_height // TILE_SIZE, width // TILE_SIZE, -1
        )
        for axis in (0, 1):
            tiles = _combine_slices(
                _OUTPUT_TRANSFORM, [lax.index_in_dim(tiles, i, axis, False) for i in range(6)]
            )
        return tiles.transpose(2, 3, 1, 4, 0, 5).reshape(batch, strip_height, width, -1)

    def write_strip(index: Array, y: FeatureMaps) -> FeatureMaps:
        source = lax.dynamic_slice_in_dim(padded, index * strip_height, strip_height + 2, axis=1)
        return lax.dynamic_update_slice_in_dim(
            y, convolve_strip(source), index * strip_height, axis=1
        )

    if strip_height == height:
        return convolve_strip(padded)
    return lax.fori_loop(
        0, height // strip_height, write_strip, jnp.zeros((*x.shape[:3], kernel.shape[-1]))
    )


def compute_kernel_gradient(x: FeatureMaps, dy: FeatureMaps) -> Kernel:
    """Return the gradient of `sum(conv(x, kernel) * dy)` with respect to `kernel`.

    It is accumulated in the transformed domain. The overlapping tiles are taken from `dy` rather
    than `x`, because the input gradient needs the same tiles.
    """
    strip_height, padded = _compute_strip_height(dy), _pad_border(dy)

    def compute_strip_gradient(
        x_strip: FeatureMaps, dy_strip: FeatureMaps
    ) -> Float[Array, "36 inputs outputs"]:
        return jnp.einsum(
            "pti,pto->pio",
            _transform_tiles(_OUTPUT_TRANSFORM.T, x_strip),
            _transform_tiles(_INPUT_TRANSFORM, dy_strip),
        )

    def accumulate_strip(index: Array, total: Array) -> Array:
        x_strip = lax.dynamic_slice_in_dim(x, index * strip_height, strip_height, axis=1)
        dy_strip = lax.dynamic_slice_in_dim(padded, index * strip_height, strip_height + 2, axis=1)
        return total + compute_strip_gradient(x_strip, dy_strip)

    channels = (x.shape[-1], dy.shape[-1])
    if strip_height == x.shape[1]:
        total = compute_strip_gradient(x, padded)
    else:
        total = lax.fori_loop(
            0, x.shape[1] // strip_height, accumulate_strip, jnp.zeros((36, *channels))
        )
    return _transform(_KERNEL_TRANSFORM_2D.T[::-1], total).reshape(3, 3, *channels)
