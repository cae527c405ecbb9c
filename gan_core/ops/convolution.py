"""The convolution ops, differentiable in reverse mode to any order.

sum(conv(x, kernel) * dy) is linear in each of x, kernel and dy. Its three partial derivatives are
the output, the input gradient and the kernel gradient, and the derivatives of each are the other
two. So R1's second-order gradient also uses the optimized implementations.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from gan_core.ops import convolution_kernels
from gan_core.ops.convolution_kernels import ConvSpec
from gan_core.ops.platforms import dispatch, materialize
from gan_core.ops.resampling import average_pool
from gan_core.types import FeatureMaps, Kernel

ConvImplementation = Callable[[ConvSpec, Array, Array], Array]
LARGE_KERNEL_SIZE = 2**17  # A smaller kernel's transposes cost less than a GPU kernel launch.


def conv(x: FeatureMaps, kernel: Kernel, *, stride: int = 1, padding: int = 0) -> FeatureMaps:
    """Return the 2D cross-correlation of `x` with `kernel`, in the dtype of `x`.

    Args:
        x: NHWC feature maps.
        kernel: An HWIO kernel, which is cast to the dtype of `x`.
        stride: The stride along both spatial axes.
        padding: The number of zeros added on every side.
    """
    spec = ConvSpec(x.shape, kernel.shape, stride, padding)
    return _compute_output(spec, x, _cast_kernel(kernel, x.dtype))


def conv_transpose(
    x: FeatureMaps, kernel: Kernel, *, stride: int = 2, crop: int = 0
) -> FeatureMaps:
    """Return the transposed convolution of `x` with `kernel`, in the dtype of `x`.

    Each input pixel adds a scaled copy of the kernel to the output, `stride` pixels apart.

    Args:
        x: NHWC feature maps.
        kernel: An HWIO kernel, whose input axis matches the channels of `x`.
        stride: The upsampling factor.
        crop: The number of pixels removed from every side of the output.

    Returns:
        Feature maps of height `(H - 1) * stride + kernel_height - 2 * crop`, and likewise for the
        width. With the defaults and a 3×3 kernel, that is 2H + 1.
    """
    height, width = ((x.shape[i + 1] - 1) * stride + kernel.shape[i] - 2 * crop for i in (0, 1))
    kernel = _cast_kernel(kernel, x.dtype).swapaxes(2, 3)
    spec = ConvSpec((len(x), height, width, kernel.shape[2]), kernel.shape, stride, crop)
    return _compute_input_gradient(spec, x, kernel)


def upsampled_conv(x: FeatureMaps, kernel: Kernel) -> FeatureMaps:
    """Return `conv(upsample_nearest(x), kernel, padding=1)` for a 3×3 `kernel`.

    Taps that read copies of the same pixel are summed first, which leaves 4/9 of the
    multiplications.
    """
    return conv_transpose(x, _sum_adjacent_taps(kernel)[::-1, ::-1], crop=1)


def pooled_conv(x: FeatureMaps, kernel: Kernel) -> FeatureMaps:
    """Return `average_pool(conv(x, kernel, padding=1))` for a 3×3 `kernel`.

    An accelerator runs one 4×4 convolution with stride 2, which needs 4/9 of the multiplications.
    A CPU uses Winograd's algorithm instead, which needs 1/4.
    """
    return dispatch(
        x,
        kernel,
        cpu=lambda x, kernel: average_pool(conv(x, kernel, padding=1)),
        default=lambda x, kernel: conv(x, _sum_adjacent_taps(kernel) / 4, stride=2, padding=1),
    )


def _cast_kernel(kernel: Kernel, dtype: DTypeLike) -> Kernel:
    """Cast `kernel` to `dtype`. On a GPU, a large kernel is materialized as a flat array.

    That fixes the memory layout of the kernel and of its gradient. XLA otherwise propagates cuDNN's
    layout to the float32 weights and the optimizer state, and transposes each twice per step.
    """
    kernel = kernel.astype(dtype)
    if kernel.size < LARGE_KERNEL_SIZE:
        return kernel
    return dispatch(
        kernel, cuda=lambda x: materialize(x.ravel()).reshape(x.shape), default=lambda x: x
    )


def _sum_adjacent_taps(kernel: Kernel) -> Kernel:
    """Convolve a 3×3 kernel with a 2×2 box, which gives a 4×4 kernel."""
    for axis in (0, 1):
        before, center, after = jnp.unstack(kernel, axis=axis)
        kernel = jnp.stack([before, before + center, center + after, after], axis)
    return kernel


def _create_dispatched_op(cpu: ConvImplementation, native: Callable[..., Array]) -> jax.custom_vjp:
    """Return a jitted bilinear op that calls `cpu` on a CPU and `native` on an accelerator."""

    def run(spec: ConvSpec, a: Array, b: Array) -> Array:
        def run_on_cpu(a: Array, b: Array) -> Array:
            # Winograd's transforms would magnify bfloat16's rounding about a hundredfold.
            return cpu(spec, a.astype(jnp.float32), b.astype(jnp.float32)).astype(a.dtype)

        run_on_tpu = functools.partial(native, spec, packing=spec.tpu_packing)
        return dispatch(
            a, b, cpu=run_on_cpu, tpu=run_on_tpu, default=functools.partial(native, spec)
        )

    return jax.custom_vjp(jax.jit(run, static_argnums=0), nondiff_argnums=(0,))


_compute_output = _create_dispatched_op(
    convolution_kernels.compute_cpu_output, convolution_kernels.compute_native_output
)
_compute_input_gradient = _create_dispatched_op(
    convolution_kernels.compute_cpu_input_gradient,
    convolution_kernels.compute_native_input_gradient,
)
_compute_kernel_gradient = _create_dispatched_op(
    convolution_kernels.compute_cpu_kernel_gradient,
    convolution_kernels.compute_native_kernel_gradient,
)


def _define_gradients(
    op: jax.custom_vjp, compute_cotangents: Callable[..., tuple[Array, Array]]
) -> None:
    op.defvjp(
        lambda spec, a, b: (op(spec, a, b), (a, b)),
        lambda spec, residuals, cotangent: compute_cotangents(spec, *residuals, cotangent),
    )


_define_gradients(
    _compute_output,
    lambda spec, x, kernel, dy: (
        _compute_input_gradient(spec, dy, kernel),
        _compute_kernel_gradient(spec, x, dy),
    ),
)
_define_gradients(
    _compute_input_gradient,
    lambda spec, dy, kernel, x: (
        _compute_output(spec, x, kernel),
        _compute_kernel_gradient(spec, x, dy),
    ),
)
_define_gradients(
    _compute_kernel_gradient,
    lambda spec, x, dy, kernel: (
        _compute_input_gradient(spec, dy, kernel),
        _compute_output(spec, x, kernel),
    ),
)
