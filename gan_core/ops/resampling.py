"""Resampling by a factor of 2: StyleGAN2's [1, 3, 3, 1] filter, and the box filter.

Filters are sums of shifted slices. A depthwise convolution is hundreds of times slower on a CPU.
The ops have custom VJPs, because the gradients of strided slices are sums of zero-filled arrays.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gan_core.ops.platforms import dispatch, materialize
from gan_core.types import FeatureMaps


def _pad(x: FeatureMaps, width: int) -> FeatureMaps:
    return jnp.pad(x, ((0, 0), (width, width), (width, width), (0, 0)))


def _sum_taps(a: Array, b: Array, c: Array, d: Array) -> Array:
    return (a + d) * 0.125 + (b + c) * 0.375


def _filter_by_axis(x: FeatureMaps, stride: int) -> FeatureMaps:
    """Apply the filter as two separable passes of 4 taps, which minimizes the arithmetic."""
    for axis in (1, 2):
        span = x.shape[axis] - 3
        x = _sum_taps(*(lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(4)))
    return x


def _filter_in_one_pass(x: FeatureMaps, stride: int) -> FeatureMaps:
    """Apply the filter as one pass of 16 taps, with no intermediate feature map."""
    height, width = x.shape[1] - 3, x.shape[2] - 3

    def filter_row(i: int) -> FeatureMaps:
        return _sum_taps(*(x[:, i : i + height : stride, j : j + width : stride] for j in range(4)))

    return _sum_taps(*map(filter_row, range(4)))


def _filter(x: FeatureMaps, padding: int, stride: int) -> FeatureMaps:
    return dispatch(
        _pad(x, padding),
        cpu=functools.partial(_filter_by_axis, stride=stride),
        default=functools.partial(_filter_in_one_pass, stride=stride),
    )


def _upsample_by_axis(x: FeatureMaps) -> FeatureMaps:
    for axis in (1, 2):
        length = x.shape[axis] - 2
        before, center, after = (lax.slice_in_dim(x, i, i + length, axis=axis) for i in range(3))
        pairs = jnp.stack([0.75 * center + 0.25 * before, 0.75 * center + 0.25 * after], axis + 1)
        x = lax.collapse(pairs, axis, axis + 2)
    return x


def _upsample_in_one_pass(x: FeatureMaps) -> FeatureMaps:
    """Upsample without concatenating phases: each output pixel selects its neighbors by phase."""
    batch, height, width, channels = len(x), x.shape[1] - 2, x.shape[2] - 2, x.shape[3]
    shape = (batch, height, 2, width, 2, channels)

    def get_tap(i: int, j: int) -> Array:
        return lax.broadcast_in_dim(x[:, i : i + height, j : j + width], shape, (0, 1, 3, 5))

    def interpolate(phase_axis: int, before: Array, center: Array, after: Array) -> Array:
        is_first = lax.broadcasted_iota(np.int32, shape, phase_axis) == 0
        return 0.75 * center + 0.25 * lax.select(is_first, before, after)

    rows = (interpolate(4, *(get_tap(i, j) for j in range(3))) for i in range(3))
    return interpolate(2, *rows).reshape(batch, 2 * height, 2 * width, channels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def blur(x: FeatureMaps, padding: int) -> FeatureMaps:
    """Apply the normalized [1, 3, 3, 1] filter along both spatial axes.

    Args:
        x: NHWC feature maps.
        padding: The number of zeros added on every side, from 0 to 3.

    Returns:
        Feature maps whose height and width are those of `x` plus `2 * padding - 3`.
    """
    return _filter(x, padding, stride=1)


@jax.custom_vjp
def downsample(x: FeatureMaps) -> FeatureMaps:
    """Return `blur(x, 1)[:, ::2, ::2]`, computing only those pixels. Height and width are even."""
    return _filter(x, padding=1, stride=2)


@jax.custom_vjp
def upsample(x: FeatureMaps) -> FeatureMaps:
    """Upsample `x` bilinearly by a factor of 2, with zero padding at the edges."""
    return dispatch(_pad(x, 1), cpu=_upsample_by_axis, default=_upsample_in_one_pass)


@jax.custom_vjp
def upsample_nearest(x: FeatureMaps) -> FeatureMaps:
    """Repeat each pixel 2×2."""
    batch, height, width, channels = x.shape
    copies = jnp.broadcast_to(x[:, :, None, :, None], (batch, height, 2, width, 2, channels))
    return copies.reshape(batch, 2 * height, 2 * width, channels)


@jax.custom_vjp
def average_pool(x: FeatureMaps) -> FeatureMaps:
    """Return the mean of each 2×2 cell."""
    total = x[:, ::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, ::2] + x[:, 1::2, 1::2]
    return materialize(total * 0.25)


blur.defvjp(
    lambda x, padding: (blur(x, padding), None), lambda padding, _, dy: (blur(dy, 3 - padding),)
)
downsample.defvjp(lambda x: (downsample(x), None), lambda _, dy: (upsample(dy * 0.25),))
upsample.defvjp(lambda x: (upsample(x), None), lambda _, dy: (downsample(dy) * 4,))
upsample_nearest.defvjp(
    lambda x: (upsample_nearest(x), None), lambda _, dy: (average_pool(dy) * 4,)
)
average_pool.defvjp(lambda x: (average_pool(x), None), lambda _, dy: (upsample_nearest(dy * 0.25),))
