"""A convolution and its two gradients, each as XLA's native op and as a CPU implementation.

In every function, `dy` is the cotangent of the convolution's output.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gan_core.ops import winograd
from gan_core.types import FeatureMaps, Kernel

_DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
# Below these sizes, Winograd's transforms cost more than its matmuls save.
WINOGRAD_MIN_CHANNELS = 16
WINOGRAD_MIN_TILES = 16
# With few pixels and many channels, reading the kernel dominates, and a single matmul is fastest.
KERNEL_BOUND_MAX_PIXELS, KERNEL_BOUND_MIN_CHANNELS = 256, 128
# XLA's convolution allocates memory for its patches on every call. One matmul per tap does not.
PER_TAP_MIN_PATCH_ELEMENTS, PER_TAP_MIN_CHANNELS = 2**22, 32
TPU_TILE_CHANNELS, TPU_PACKING = 128, 4

Pads = list[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class ConvSpec:
    """The static shapes and parameters of a convolution.

    They are passed explicitly, because no two of the input, the kernel and the output determine
    all of them.

    Attributes:
        input_shape: The NHWC shape of the input.
        kernel_shape: The HWIO shape of the kernel.
        stride: The stride along both spatial axes.
        padding: The number of zeros added on every side.
    """

    input_shape: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    stride: int
    padding: int

    @property
    def pads(self) -> Pads:
        return [(self.padding, self.padding)] * 2

    @property
    def is_padded_3x3(self) -> bool:
        return (*self.kernel_shape[:2], self.stride, self.padding) == (3, 3, 1, 1)

    @property
    def tpu_packing(self) -> int:
        """The number of adjacent pixels that share a TPU tile, which is padded to 128 channels."""
        is_narrow = TPU_PACKING * max(self.kernel_shape[2:]) <= TPU_TILE_CHANNELS
        is_divisible = self.input_shape[2] % TPU_PACKING == 0
        return TPU_PACKING if self.is_padded_3x3 and is_narrow and is_divisible else 1

    @property
    def supports_winograd(self) -> bool:
        """Whether Winograd's algorithm applies, and the arrays are large enough to benefit."""
        batch, height, width, _ = self.input_shape
        return (
            self.is_padded_3x3
            and height % winograd.TILE_SIZE == width % winograd.TILE_SIZE == 0
            and min(self.kernel_shape[2:]) >= WINOGRAD_MIN_CHANNELS
            and batch * height * width >= WINOGRAD_MIN_TILES * winograd.TILE_SIZE**2
        )


def compute_native_output(
    spec: ConvSpec, x: FeatureMaps, kernel: Kernel, packing: int = 1
) -> FeatureMaps:
    """Compute the convolution with XLA's native op.

    If `packing` exceeds 1, that many adjacent pixels of a row are packed into the channels of one
    pixel. This requires `spec.is_padded_3x3`, and a width that is a multiple of `packing`.
    """
    batch, height, width, _ = x.shape
    if packing > 1:
        packed = x.reshape(batch, height, width // packing, -1)
        y = compute_native_output(spec, packed, _pack_kernel(kernel, packing))
        return y.reshape(batch, height, width, -1)
    strides = [spec.stride] * 2
    return lax.conv_general_dilated(
        x, kernel, strides, spec.pads, dimension_numbers=_DIMENSION_NUMBERS
    )


def _pack_kernel(kernel: Kernel, packing: int) -> Kernel:
    """Expand a 3×3 `kernel` for inputs and outputs that pack `packing` pixels into one.

    Each output pixel has the 3 taps at its own offset among 3 × `packing` input pixels.
    """
    shifted = [
        jnp.pad(kernel, ((0, 0), (packing - 1 + offset, 2 * packing - 2 - offset), (0, 0), (0, 0)))
        for offset in range(packing)
    ]
    return jnp.stack(shifted, axis=3).reshape(3, 3, packing * kernel.shape[2], -1)


def compute_native_input_gradient(
    spec: ConvSpec, dy: FeatureMaps, kernel: Kernel, packing: int = 1
) -> FeatureMaps:
    """Compute the input gradient as the transpose of `compute_native_output`."""
    input_struct = jax.ShapeDtypeStruct(spec.input_shape, dy.dtype)
    transpose_fn = jax.linear_transpose(
        lambda x: compute_native_output(spec, x, kernel, packing), input_struct
    )
    return transpose_fn(dy)[0]


def compute_native_kernel_gradient(
    spec: ConvSpec, x: FeatureMaps, dy: FeatureMaps, packing: int = 1
) -> Kernel:
    """Compute the kernel gradient as the transpose of `compute_native_output`."""
    kernel_struct = jax.ShapeDtypeStruct(spec.kernel_shape, dy.dtype)
    transpose_fn = jax.linear_transpose(
        lambda kernel: compute_native_output(spec, x, kernel, packing), kernel_struct
    )
    return transpose_fn(dy)[0]


def _extract_taps(
    x: FeatureMaps, kernel_size: tuple[int, ...], stride: int, pads: Pads
) -> list[FeatureMaps]:
    """Return the strided slice of the padded `x` that each kernel tap reads, in row-major order."""
    padded = jnp.pad(x, [(0, 0), *pads, (0, 0)])
    height, width = (padded.shape[axis + 1] - kernel_size[axis] + 1 for axis in (0, 1))
    return [
        padded[:, i : i + height : stride, j : j + width : stride]
        for i, j in np.ndindex(kernel_size)
    ]


def _is_kernel_bound(x: FeatureMaps) -> bool:
    return (
        math.prod(x.shape[:3]) <= KERNEL_BOUND_MAX_PIXELS
        and x.shape[-1] >= KERNEL_BOUND_MIN_CHANNELS
    )


def _conv_without_winograd(x: FeatureMaps, kernel: Kernel, stride: int, pads: Pads) -> FeatureMaps:
    rows, columns, inputs, outputs = kernel.shape
    if _is_kernel_bound(x):
        patches = jnp.concatenate(_extract_taps(x, (rows, columns), stride, pads), axis=-1)
        return patches @ kernel.reshape(-1, outputs)
    if (
        x.size * rows * columns >= PER_TAP_MIN_PATCH_ELEMENTS * stride**2
        and inputs >= PER_TAP_MIN_CHANNELS
    ):
        taps = _extract_taps(x, (rows, columns), stride, pads)
        matrices = kernel.reshape(-1, inputs, outputs)
        return functools.reduce(jnp.add, map(jnp.matmul, taps, matrices))
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, pads, dimension_numbers=_DIMENSION_NUMBERS
    )


def compute_cpu_output(spec: ConvSpec, x: FeatureMaps, kernel: Kernel) -> FeatureMaps:
    """Compute the convolution with the implementation that is fastest on a CPU."""
    if spec.supports_winograd and not _is_kernel_bound(x):
        return winograd.conv(x, kernel)
    return _conv_without_winograd(x, kernel, spec.stride, spec.pads)


def compute_cpu_input_gradient(spec: ConvSpec, dy: FeatureMaps, kernel: Kernel) -> FeatureMaps:
    """Compute the input gradient with the implementation that is fastest on a CPU."""
    if spec.supports_winograd:
        return winograd.conv(dy, kernel[::-1, ::-1].swapaxes(2, 3))
    if 1 < spec.stride <= min(kernel.shape[:2]):
        return _compute_input_gradient_by_phase(spec, dy, kernel)
    return compute_native_input_gradient(spec, dy, kernel)


def _compute_input_gradient_by_phase(
    spec: ConvSpec, dy: FeatureMaps, kernel: Kernel
) -> FeatureMaps:
    """Compute the input gradient of a strided convolution by polyphase decomposition.

    Each of the stride² pixel phases uses only its own taps, so no inserted zeros are convolved.
    """
    batch, height, width, channels = spec.input_shape
    stride, padding = spec.stride, spec.padding
    phase_size = [-(-(size + padding) // stride) for size in (height, width)]

    def compute_phase(row: int, column: int) -> FeatureMaps:
        taps = kernel[row::stride, column::stride][::-1, ::-1].swapaxes(2, 3)
        pads = [(taps.shape[axis] - 1, phase_size[axis] - dy.shape[axis + 1]) for axis in (0, 1)]
        return _conv_without_winograd(dy, taps, 1, pads)

    rows = [jnp.stack([compute_phase(i, j) for j in range(stride)], axis=3) for i in range(stride)]
    interleaved = jnp.stack(rows, axis=2).reshape(
        batch, phase_size[0] * stride, phase_size[1] * stride, channels
    )
    return interleaved[:, padding : padding + height, padding : padding + width]


def compute_cpu_kernel_gradient(spec: ConvSpec, x: FeatureMaps, dy: FeatureMaps) -> Kernel:
    """Compute the kernel gradient on a CPU, with Winograd's algorithm or a single matmul.

    XLA's native kernel gradient is up to ten times slower than the convolution itself.
    """
    if spec.supports_winograd:
        return winograd.compute_kernel_gradient(x, dy)
    rows, columns, inputs, outputs = spec.kernel_shape
    if spec.stride == 1 and rows == columns == 2 * spec.padding + 1 and outputs < inputs:
        # x and dy can swap roles, so patches are extracted from the one with fewer channels.
        swapped = ConvSpec(dy.shape, (rows, columns, outputs, inputs), 1, spec.padding)
        return compute_cpu_kernel_gradient(swapped, dy, x)[::-1, ::-1].swapaxes(2, 3)
    # A matmul with a transposed operand runs at half speed, so the smaller one is copied first.
    dy_matrix = lax.optimization_barrier(dy.reshape(-1, outputs).T)
    patches = _extract_taps(x, (rows, columns), spec.stride, spec.pads)
    transposed = dy_matrix @ jnp.concatenate(patches, axis=-1).reshape(dy_matrix.shape[1], -1)
    return transposed.T.reshape(spec.kernel_shape)
