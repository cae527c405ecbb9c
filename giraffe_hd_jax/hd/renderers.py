"""The style-based neural renderers, which convert feature maps to images."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray

from gan_core import ops
from gan_core.types import FeatureMaps
from giraffe_hd_jax.rendering.feature_field import split_keys
from giraffe_hd_jax.rendering.styled_conv import (
    ScaledFeatureMaps,
    Style,
    StyledConv,
    ToImage,
    apply_styled_convs,
)
from giraffe_hd_jax.scene.config import GeneratorConfig


class StyleRenderer(nn.Module):
    """A StyleGAN2 synthesis network whose input is the volume-rendered feature maps."""

    settings: GeneratorConfig
    channels: tuple[int, ...]  # One value per resolution, starting at that of the input.
    output_channels: int

    @nn.compact
    def __call__(
        self, x: FeatureMaps, styles: Float[Array, "styles batch style"], key: PRNGKeyArray | None
    ) -> tuple[FeatureMaps, FeatureMaps]:
        """Return the image before tanh, and the last hidden feature maps."""
        config = self.settings
        layer_count = 2 * len(self.channels) - 1
        layers = [
            StyledConv(self.channels[(i + 1) // 2], config.noise, i % 2 == 1, name=f"conv_{i}")
            for i in range(layer_count)
        ]
        keys = split_keys(key, len(styles))[:layer_count]
        outputs = apply_styled_convs(layers, x, list(styles[:layer_count]), keys)

        def to_image(stage: int) -> FeatureMaps:
            layer = ToImage(self.output_channels, config.initial_contrast, name=f"to_image_{stage}")
            return layer(outputs[2 * stage], styles[2 * stage + 1])

        image = to_image(0)
        for stage in range(1, len(self.channels)):
            image = to_image(stage) + ops.upsample(image)
        return image, outputs[-1].values


class RefineRenderer(nn.Module):
    """Renders the residual that adapts the foreground to the background, such as its lighting."""

    settings: GeneratorConfig
    output_channels: int

    @nn.compact
    def __call__(self, x: FeatureMaps, style: Style, key: PRNGKeyArray | None) -> FeatureMaps:
        config = self.settings
        layer_count = config.refine_layers
        layers = [
            StyledConv(x.shape[-1], config.noise, name=f"conv_{i}") for i in range(layer_count)
        ]
        keys = split_keys(key, layer_count)
        outputs = apply_styled_convs(layers, x, [style] * layer_count, keys)
        hidden = outputs[-1] if outputs else ScaledFeatureMaps(x, jnp.ones((len(x), x.shape[-1])))
        return ToImage(self.output_channels, config.initial_contrast, name="to_image")(
            hidden, style
        )
