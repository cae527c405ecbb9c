"""1×1 convolutions, in implementations that a GPU can fuse with their neighbors."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gan_core.ops.convolution import conv
from gan_core.ops.platforms import dispatch
from gan_core.types import FeatureMaps

Image = Float[Array, "batch height width few_channels"]
Kernels = Float[Array, "#batch inputs outputs"]  # one for each example, or one for all


def pointwise_conv(x: FeatureMaps, kernel: Float[Array, "inputs outputs"]) -> FeatureMaps:
    """Return `x @ kernel`, in the precision of `x`.

    cuDNN adds a residual in its epilogue, where cuBLAS would first need a copy of it.
    """
    return dispatch(
        x,
        kernel.astype(x.dtype),
        cuda=lambda x, kernel: conv(x, kernel[None, None]),
        default=jnp.matmul,
    )


def _apply_matmul(x: Array, kernels: Kernels) -> Array:
    if len(kernels) == 1:
        return x @ kernels[0]
    return jnp.einsum("bhwi,bio->bhwo", x, kernels)


def _apply_multiply_adds(image: Image, kernels: Kernels) -> FeatureMaps:
    rows = jnp.unstack(kernels[:, None, None].astype(jnp.float32), axis=3)
    first, *rest = (image[..., index, None] * row for index, row in enumerate(rows))
    return sum(rest, first).astype(image.dtype)


@jax.custom_vjp
def expand_channels(image: Image, kernels: Kernels) -> FeatureMaps:
    """Return each pixel of `image` times its example's kernel.

    Three channels fill little of a tensor core's tile, and a matmul writes the whole feature map
    for the next kernel to read. So a GPU uses multiply-adds, which fuse into that kernel.
    """
    return dispatch(image, kernels, cuda=_apply_multiply_adds, default=_apply_matmul)


@jax.custom_vjp
def contract_channels(x: FeatureMaps, kernels: Kernels) -> Image:
    """Return each pixel of `x` times its example's kernel. Its transpose is `expand_channels`."""
    return _apply_matmul(x, kernels)


def _define_vjp(op: jax.custom_vjp, transposed_op: jax.custom_vjp) -> None:
    def compute_cotangents(residuals: tuple[Array, Kernels], dy: Array) -> tuple[Array, Kernels]:
        x, kernels = residuals
        (d_kernels,) = jax.linear_transpose(lambda k: _apply_matmul(x, k), kernels)(dy)
        return transposed_op(dy, kernels.mT), d_kernels

    op.defvjp(lambda x, kernels: (op(x, kernels), (x, kernels)), compute_cotangents)


_define_vjp(expand_channels, contract_channels)
_define_vjp(contract_channels, expand_channels)
