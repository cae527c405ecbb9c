"""The three discriminators. They take images in [-1, 1] and spectrally normalized weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import linen as nn

from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.networks.conditioning import Conditioning, average_pool_windows
from ctrl_sis_jax.networks.layers import Conv, instance_norm, upsample_bilinear
from gan_core import ops
from gan_core.ops.remat import apply_with_remat
from gan_core.types import FeatureMaps

_MAX_PATCH_CHANNELS = 512


class DiscriminatorOutput(NamedTuple):
    """The outputs of a discriminator.

    Attributes:
        scores: The float32 logits of each scale. OASIS has one scale, whose channels are "fake"
            followed by the classes.
        features: The intermediate feature maps.
    """

    scores: list[FeatureMaps]
    features: list[FeatureMaps]


class UNetDiscriminator(nn.Module):
    """OASIS's segmentation discriminator. It uses only the class count of the conditioning."""

    settings: GanConfig

    @nn.compact
    def __call__(self, image: FeatureMaps, conditioning: Conditioning) -> DiscriminatorOutput:
        config = self.settings.discriminator
        conv = functools.partial(Conv, self.settings, spectral=True, gain=config.gain)
        widths = [config.width * multiplier for multiplier in config.multiples]
        features: list[FeatureMaps] = []

        def apply_shortcut(name: str, width: int, *inputs: FeatureMaps) -> FeatureMaps:
            """A 1×1 convolution commutes with resampling, so it runs at the lower resolution."""
            if sum(x.shape[-1] for x in inputs) == width:
                return jnp.concatenate(inputs, -1)
            return conv(width, 1, name=f"{name}_s")(*inputs)

        def apply_down_block(x: FeatureMaps, index: int, width: int) -> FeatureMaps:
            y = conv(width, name=f"down_{index}_0")(ops.leaky_relu(x) if index else x)
            y = conv(width, pool_output=True, name=f"down_{index}_1")(ops.leaky_relu(y))
            return apply_shortcut(f"down_{index}", width, ops.average_pool(x)) + y

        def apply_up_block(x: FeatureMaps, index: int, width: int) -> FeatureMaps:
            y = conv(width, upsampled_input_count=1, name=f"up_{index}_0")(ops.leaky_relu(x))
            shortcut = ops.upsample_nearest(apply_shortcut(f"up_{index}", width, x))
            return shortcut + conv(width, name=f"up_{index}_1")(ops.leaky_relu(y))

        def run_block(block_fn: Callable[..., FeatureMaps], *inputs: Any) -> FeatureMaps:
            output = apply_with_remat(self, self.settings.remat, lambda _: block_fn(*inputs))
            features.append(output)
            return output

        x = image
        for index, width in enumerate(widths):
            x = run_block(apply_down_block, x, index, width)
        for index, width in enumerate([*widths[-2::-1], config.width]):
            if index:
                x = jnp.concatenate([features[len(widths) - 1 - index], x], -1)
            x = run_block(apply_up_block, x, index, width)
        logits = Conv(self.settings, conditioning.class_count + 1, 1, name="logits")(x)
        return DiscriminatorOutput([ops.materialize(logits).astype(jnp.float32)], features)


def _apply_conv_block(
    config: GanConfig, x: FeatureMaps, width: int, kernel_size: int, stride: int, name: str
) -> FeatureMaps:
    """Apply a spectrally normalized convolution, instance normalization and a leaky ReLU."""
    conv = Conv(config, width, kernel_size, stride, spectral=True, use_bias=False, name=name)
    return ops.leaky_relu(instance_norm(conv(x)))


class PatchDiscriminator(nn.Module):
    """SPADE's multi-scale patch discriminator, at full and at half resolution."""

    settings: GanConfig

    @nn.compact
    def __call__(self, image: FeatureMaps, conditioning: Conditioning) -> DiscriminatorOutput:
        config = self.settings
        width = config.discriminator.width
        logits, features = [], []
        scales: list[tuple[FeatureMaps | Conditioning, FeatureMaps]] = [
            (conditioning, image),
            (conditioning.average_pool(3), average_pool_windows(image, 3)),
        ]
        for scale, inputs in enumerate(scales):
            x = ops.leaky_relu(Conv(config, width, 4, 2, name=f"scale_{scale}_0")(*inputs))
            features.append(x)
            for index, stride in enumerate((2, 2, 1), start=1):
                channels = min(width << index, _MAX_PATCH_CHANNELS)
                x = _apply_conv_block(config, x, channels, 4, stride, f"scale_{scale}_{index}")
                features.append(x)
            logits.append(Conv(config, 1, 4, name=f"scale_{scale}_4")(x).astype(jnp.float32))
        return DiscriminatorOutput(logits, features)


class PyramidDiscriminator(nn.Module):
    """SC-GAN's feature pyramid discriminator, which projects each level on a label embedding."""

    settings: GanConfig

    @nn.compact
    def __call__(self, image: FeatureMaps, conditioning: Conditioning) -> DiscriminatorOutput:
        config = self.settings
        width = config.discriminator.width
        conv_block = functools.partial(_apply_conv_block, config)
        encoded = [image]
        for level, multiplier in enumerate((1, 2, 4, 8, 8), start=1):
            encoded.append(conv_block(encoded[-1], width * multiplier, 3, 2, f"enc{level}"))
        # The embedding is affine, so the labels can be pooled first.
        pool = ops.average_pool
        embedding = Conv(config, 2 * width, 1, name="embedding")(pool(conditioning.average_pool()))
        embeddings = [embedding, pool(embedding), pool(pool(embedding))]
        adversarial_head = Conv(config, 1, 1, name="tf")
        semantic_head = Conv(config, 2 * width, 1, name="seg")
        x = conv_block(encoded[5], 4 * width, 1, 1, "lat5")
        logits: list[FeatureMaps] = []
        for level in (4, 3, 2):
            x = upsample_bilinear(x) + conv_block(encoded[level], 4 * width, 1, 1, f"lat{level}")
            y = conv_block(x, 2 * width, 3, 1, f"final{level}")
            products = semantic_head(y) * embeddings[level - 2]
            projection = products.sum(-1, jnp.float32, keepdims=True)
            logits.insert(0, adversarial_head(y) + projection)
        return DiscriminatorOutput(logits, encoded[2:])


def create_discriminator(config: GanConfig) -> nn.Module:
    """Return the discriminator module of `config.model`."""
    module_classes = {
        "oasis": UNetDiscriminator,
        "spade": PatchDiscriminator,
        "scgan": PyramidDiscriminator,
    }
    return module_classes[config.model](config)
