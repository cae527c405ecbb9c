"""The convolution, pooling and resize layers of the pretrained networks."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax

from eval import preprocessing
from gan_core import ops
from gan_core.ops import winograd
from gan_core.ops.convolution_kernels import KERNEL_BOUND_MAX_PIXELS
from gan_core.types import FeatureMaps, Kernel

# Both were measured on a CPU.
_WINOGRAD_SPEEDUP = 2.4
_KERNEL_TRANSFORM_COST = 512  # in pixels


class Conv(nn.Module):
    """A convolution with a bias and a ReLU. Batch normalization is folded in at load time.

    Attributes:
        features: The number of output channels.
        size: The kernel size, as one integer or as (height, width).
        stride: The stride of both axes.
        dilation: The kernel dilation of both axes.
        valid: Whether to omit the zero padding.
        linear: Whether to omit the ReLU.
    """

    features: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    dilation: int = 1
    valid: bool = False
    linear: bool = False

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        kernel_size = (self.size, self.size) if isinstance(self.size, int) else self.size
        kernel = self.param(
            "kernel", nn.initializers.zeros, (*kernel_size, x.shape[-1], self.features)
        )
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        kernel, bias = kernel.astype(x.dtype), bias.astype(x.dtype)
        y = convolve(x, kernel, self.stride, self.dilation, self.valid) + bias[None, None, None]
        return y if self.linear else nn.relu(y)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def convolve(
    x: FeatureMaps, kernel: Kernel, stride: int, dilation: int, valid: bool
) -> FeatureMaps:
    """Convolve NHWC `x` with an HWIO `kernel`, using the fastest implementation for the shape.

    Unless `valid`, both ends of each axis are padded with `dilation * (kernel_size // 2)` zeros.
    """
    kernel_size = kernel.shape[:2]

    def convolve_native(x: FeatureMaps, kernel: Kernel) -> FeatureMaps:
        padding = [(0 if valid else dilation * (side // 2),) * 2 for side in kernel_size]
        dimension_numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x, kernel, (stride,) * 2, padding, None, (dilation,) * 2, dimension_numbers
        )

    def convolve_on_cpu(x: FeatureMaps, kernel: Kernel) -> FeatureMaps:
        if dilation > 4:
            return _convolve_by_taps(x, kernel, dilation)
        if dilation == 1 and x.size // x.shape[-1] <= KERNEL_BOUND_MAX_PIXELS:
            return ops.conv(x, kernel, padding=int(not valid))
        if not _is_winograd_faster(x, dilation):
            return convolve_native(x, kernel)
        y = _convolve_by_phases(x, kernel, dilation)
        return y[:, 1:-1, 1:-1] if valid else y

    if kernel_size == (1, 1):
        return x[:, ::stride, ::stride] @ kernel[0, 0]
    if (*kernel_size, stride) != (3, 3, 1):
        return convolve_native(x, kernel)
    return ops.dispatch(x, kernel, cpu=convolve_on_cpu, default=convolve_native)


def _compute_phase_size(x: FeatureMaps, dilation: int) -> tuple[list[int], bool]:
    """Return the padded height and width of one phase, and whether the phases are packed.

    The size is padded to complete Winograd tiles. Packed phases share one feature map, separated by
    zeros; otherwise each phase is a batch element.
    """
    sides = [-(-side // dilation) for side in x.shape[1:3]]
    multiple = winograd.TILE_SIZE // math.gcd(winograd.TILE_SIZE, dilation)
    separate_size = [side + -side % winograd.TILE_SIZE for side in sides]
    packed_size = [side + 1 + -(side + 1) % multiple for side in sides]
    if math.prod(packed_size) < math.prod(separate_size):
        return packed_size, True
    return separate_size, False


def _is_winograd_faster(x: FeatureMaps, dilation: int) -> bool:
    """Winograd needs a quarter of the multiplications, but adds padding and a kernel transform."""
    padded_pixel_count = len(x) * math.prod(_compute_phase_size(x, dilation)[0]) * dilation**2
    return padded_pixel_count + _KERNEL_TRANSFORM_COST < _WINOGRAD_SPEEDUP * math.prod(x.shape[:3])


def _convolve_by_phases(x: FeatureMaps, kernel: Kernel, dilation: int) -> FeatureMaps:
    """Compute a dilated convolution as an undilated one per phase, so that Winograd applies."""
    batch_size, height, width, channels = x.shape
    (rows, columns), is_packed = _compute_phase_size(x, dilation)
    x = jnp.pad(x, ((0, 0), (0, rows * dilation - height), (0, columns * dilation - width), (0, 0)))
    permutation = (0, 2, 1, 4, 3, 5) if is_packed else (0, 2, 4, 1, 3, 5)
    phases = x.reshape(batch_size, rows, dilation, columns, dilation, channels).transpose(
        permutation
    )
    phase_maps = phases.reshape(x.shape if is_packed else (-1, rows, columns, channels))
    y = ops.conv(phase_maps, kernel, padding=1).reshape(*phases.shape[:-1], -1)
    return y.transpose(np.argsort(permutation)).reshape(*x.shape[:3], -1)[:, :height, :width]


def _convolve_by_taps(x: FeatureMaps, kernel: Kernel, dilation: int) -> FeatureMaps:
    """Sum one matmul per tap, skipping padding, which dominates at a large `dilation`."""
    _, height, width, _ = x.shape
    y = x @ kernel[1, 1]
    for row, column in np.ndindex(3, 3):
        row_shift, column_shift = (row - 1) * dilation, (column - 1) * dilation
        if (row_shift or column_shift) and abs(row_shift) < height and abs(column_shift) < width:
            window = x[
                :,
                max(row_shift, 0) : height + min(row_shift, 0),
                max(column_shift, 0) : width + min(column_shift, 0),
            ]
            padding = [(max(-shift, 0), max(shift, 0)) for shift in (row_shift, column_shift)]
            y += jnp.pad(window @ kernel[row, column], [(0, 0), *padding, (0, 0)])
    return y


def resize(x: FeatureMaps, size: tuple[int, ...], *, scale: float | None = None) -> FeatureMaps:
    """Compute `preprocessing.resize_bilinear` as two matmuls.

    With gathers, XLA would recompute the last operations that produce `x` for each tap.
    """
    if x.shape[1:3] == tuple(size):
        return x
    rows, columns = (
        preprocessing.resize_bilinear(
            np.eye(input_size, dtype="f4")[None, :, None], (output_size, 1), scale=scale
        )[0, :, 0]
        for input_size, output_size in zip(x.shape[1:3], size, strict=True)
    )
    x = jnp.einsum("jw,bhwc->bhjc", columns, x)
    return jnp.einsum("ih,bhjc->bijc", rows, x)


def _slice_windows(x: FeatureMaps, axis: int, size: int, stride: int) -> list[FeatureMaps]:
    span = x.shape[axis] - size + 1
    return [lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(size)]


def max_pool(
    x: FeatureMaps, size: int, stride: int, padding: tuple[int, int] = (0, 0)
) -> FeatureMaps:
    """Return the maximum of each window. `padding` is (before, after) on both spatial axes."""
    x = jnp.pad(x, ((0, 0), padding, padding, (0, 0)), constant_values=-jnp.inf)
    for axis in (1, 2):
        x = functools.reduce(jnp.maximum, _slice_windows(x, axis, size, stride))
    return x


def average_pool_3x3(x: FeatureMaps) -> FeatureMaps:
    """Average each 3×3 window at stride 1, excluding the padding from the count."""
    row_counts, column_counts = (
        np.convolve(np.ones(side, "f4"), np.ones(3, "f4"))[1:-1] for side in x.shape[1:3]
    )
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for axis in (1, 2):
        x = functools.reduce(jnp.add, _slice_windows(x, axis, 3, 1))
    return x * (1 / np.outer(row_counts, column_counts))[None, :, :, None]
