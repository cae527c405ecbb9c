"""Activations whose derivative depends only on their output.

The backward pass does not save the input, so the activation can be fused as the epilogue of a
convolution or a matmul.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

NEGATIVE_SLOPE = 0.2


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def leaky_relu(x: Float[Array, "*shape"], gain: float = 1.0) -> Float[Array, "*shape"]:
    """Return `gain * max(x, 0.2 * x)`, for a positive `gain`."""
    return jnp.maximum(x * gain, x * (NEGATIVE_SLOPE * gain))


def apply_leaky_relu_slope(
    y: Float[Array, "*shape"], tangent: Float[Array, "*shape"], gain: float = 1.0
) -> Float[Array, "*shape"]:
    """Return `tangent` times the derivative of `leaky_relu` where its output is `y`."""
    return jnp.where(y > 0, tangent * gain, tangent * (NEGATIVE_SLOPE * gain))


@leaky_relu.defjvp
def _leaky_relu_jvp(
    gain: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    y = leaky_relu(primals[0], gain)
    return y, apply_leaky_relu_slope(y, tangents[0], gain)


@jax.custom_jvp
def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return `max(x, 0)`."""
    return jnp.maximum(x, 0)


# XLA would rewrite `y > 0` as `x > 0`, and save x for the backward pass.
relu.defjvps(lambda tangent, y, x: jnp.where(y != 0, tangent, 0))
