"""StyleGAN2's unmodulated layers, with an equalized learning rate.

Weights are stored at unit scale and multiplied by 1/√fan_in at run time.
"""

import math

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from gan_core import ops

MAPPING_LR_MULTIPLIER = 0.01
ACTIVATION_GAIN = math.sqrt(2)


def apply_activation(x: Array) -> Array:
    """Apply StyleGAN2's activation: a leaky ReLU, multiplied by `ACTIVATION_GAIN`."""
    return ops.leaky_relu(x, ACTIVATION_GAIN)


def create_equalized_kernel(module: nn.Module, *shape: int, stddev: float = 1.0) -> Array:
    """Declare the parameter "kernel" on `module`, and return it divided by √fan_in.

    Args:
        module: The layer that owns the parameter.
        *shape: The kernel's shape, with the output features last.
        stddev: The standard deviation of the stored initial values.
    """
    kernel = module.param("kernel", nn.initializers.normal(stddev), shape)
    return kernel * (1 / math.sqrt(math.prod(shape[:-1])))


def add_bias(
    module: nn.Module, x: Array, *, initial_value: float = 0.0, lr_multiplier: float = 1.0
) -> Array:
    """Declare the per-channel parameter "bias" on `module`, and add `lr_multiplier * bias` to x."""
    bias = module.param("bias", nn.initializers.constant(initial_value), x.shape[-1:], jnp.float32)
    return x + jnp.broadcast_to((bias * lr_multiplier).astype(x.dtype), x.shape)


class Linear(nn.Module):
    """A dense layer with an equalized learning rate.

    It scales its output instead of its kernel, which is larger and would need a separate pass.
    """

    features: int
    lr_multiplier: float = 1.0
    initial_bias: float = 0.0

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        shape = (x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.normal(1 / self.lr_multiplier), shape)
        y = (x @ kernel.astype(x.dtype)) * (self.lr_multiplier / math.sqrt(x.shape[-1]))
        return add_bias(self, y, initial_value=self.initial_bias, lr_multiplier=self.lr_multiplier)


class Mapping(nn.Module):
    """StyleGAN2's mapping network from a latent z to a style w of the same size."""

    layers: int

    @nn.compact
    def __call__(self, z: Float[Array, "*batch latent"]) -> Float[Array, "*batch latent"]:
        w = z * jax.lax.rsqrt(jnp.mean(z**2, axis=-1, keepdims=True) + 1e-8)
        for index in range(self.layers):
            layer = Linear(z.shape[-1], MAPPING_LR_MULTIPLIER, name=f"layer_{index}")
            w = apply_activation(layer(w))
        return w
