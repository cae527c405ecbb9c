"""The residual discriminator of StyleGAN2."""

import math

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from gan_core import ops
from gan_core.ops.remat import apply_with_remat
from gan_core.types import FeatureMaps
from giraffe_hd_jax.rendering.stylegan2_layers import (
    ACTIVATION_GAIN,
    Linear,
    add_bias,
    apply_activation,
    create_equalized_kernel,
)
from giraffe_hd_jax.scene.config import STDDEV_GROUP_SIZE, GiraffeHdConfig


class Conv(nn.Module):
    """A 3×3 convolution with a bias and a leaky ReLU, and optional 2× downsampling."""

    features: int
    downsample: bool = False
    gain: float = ACTIVATION_GAIN

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        kernel = create_equalized_kernel(self, 3, 3, x.shape[-1], self.features)
        if self.downsample:
            y = ops.conv(ops.blur(x, padding=2), kernel, stride=2)
        else:
            y = ops.conv(x, kernel, padding=1)
        return ops.leaky_relu(add_bias(self, y), self.gain)


class FromImage(nn.Module):
    """The first layer: a 1×1 convolution, a bias and the activation."""

    features: int

    @nn.compact
    def __call__(self, images: FeatureMaps) -> FeatureMaps:
        kernel = create_equalized_kernel(self, images.shape[-1], self.features)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))

        def apply_layer(images: FeatureMaps, kernel: Array, bias: Array) -> FeatureMaps:
            return apply_activation(
                ops.expand_channels(images, kernel[None]) + bias[None, None, None]
            )

        # In the backward pass on a GPU, rematerializing the output from three input channels is
        # faster than reading it from memory.
        inputs = (images, kernel.astype(images.dtype), bias.astype(images.dtype))
        return ops.dispatch(*inputs, cuda=jax.checkpoint(apply_layer), default=apply_layer)


class Skip(nn.Module):
    """The 1×1 convolution of a skip connection, without a bias."""

    features: int

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        return ops.pointwise_conv(x, create_equalized_kernel(self, x.shape[-1], self.features))


class DownBlock(nn.Module):
    """A residual block that halves the resolution."""

    features: int

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        hidden = Conv(x.shape[-1], name="conv")(x)
        # The residual scale of 1/√2 is folded into each branch, which saves an elementwise pass.
        hidden = Conv(self.features, downsample=True, gain=1.0, name="down")(hidden)
        skip = ops.downsample(x) * math.sqrt(0.5)
        return hidden + Skip(self.features, name="skip")(skip)


def compute_minibatch_stddev(x: FeatureMaps) -> Float[Array, " batch"]:
    """Return the minibatch standard deviation of each example's group, averaged over features.

    The members of a group are strided over the global batch.
    """
    group_size = min(len(x), STDDEV_GROUP_SIZE)
    groups = x.astype(jnp.float32).reshape(group_size, len(x) // group_size, -1)
    return jnp.tile(jnp.sqrt(groups.var(axis=0) + 1e-8).mean(axis=-1), group_size)


class Discriminator(nn.Module):
    """The GIRAFFE HD discriminator, which is StyleGAN2's."""

    settings: GiraffeHdConfig

    @nn.compact
    def __call__(self, images: FeatureMaps) -> Float[Array, " batch"]:
        """Return float32 logits for RGB images in [-1, 1]."""
        stem_channels, *block_channels = reversed(self.settings.discriminator_channels)
        x = FromImage(stem_channels, name="from_image")(images.astype(self.settings.precision))
        for index, features in enumerate(block_channels):
            x = self._apply_block(x, features, f"block_{index}")
        stddev = compute_minibatch_stddev(x)
        stddev = jnp.broadcast_to(stddev[:, None, None, None], (*x.shape[:3], 1))
        x = jnp.concatenate([x, stddev.astype(x.dtype)], axis=-1)
        x = Conv(block_channels[-1], name="final_conv")(x).astype(jnp.float32)
        x = apply_activation(Linear(block_channels[-1], name="hidden")(x.reshape(len(x), -1)))
        return Linear(1, name="logit")(x)[:, 0]

    @nn.nowrap
    def _apply_block(self, x: FeatureMaps, features: int, name: str) -> FeatureMaps:
        return apply_with_remat(
            self, self.settings.remat, lambda _: DownBlock(features, name=name)(x)
        )
