"""The convolutional networks of GIRAFFE: the neural renderer and the discriminator."""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from gan_core import ops
from gan_core.types import FeatureMaps
from giraffe_hd_jax.giraffe.config import GiraffeConfig
from giraffe_hd_jax.rendering.feature_field import KERNEL_INITIALIZERS, create_kernel_and_bias
from giraffe_hd_jax.rendering.stylegan2_layers import add_bias

NEGATIVE_SLOPE = 0.2


class Conv(nn.Module):
    """A 3×3 convolution with a bias, after 2× nearest-neighbor upsampling if `upsample` is set."""

    features: int
    upsample: bool = False

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        kernel, bias = create_kernel_and_bias(self, (3, 3, x.shape[-1], self.features), "uniform")
        y = ops.upsampled_conv(x, kernel) if self.upsample else ops.conv(x, kernel, padding=1)
        return y + bias.astype(y.dtype)[None, None, None]


def smooth_upsample(x: FeatureMaps) -> FeatureMaps:
    """Upsample square images 2× bilinearly, then blur them with a [1, 2, 1] filter.

    The interpolation clamps at the edges, and the blur uses reflection padding. Both are folded
    into one matrix, which is applied along each spatial axis.
    """
    size = x.shape[1]
    centers = (np.arange(2 * size) - 0.5) / 2
    bilinear = np.stack([np.interp(centers, np.arange(size), row) for row in np.eye(size)], axis=1)
    padded = np.pad(bilinear, ((1, 1), (0, 0)), mode="reflect")
    matrix = np.float32((padded[:-2] + 2 * bilinear + padded[2:]) / 4)
    return jnp.einsum("ih,bhwc,jw->bijc", matrix, x, matrix)


class NeuralRenderer(nn.Module):
    """Upsamples feature maps to an image, with an RGB skip connection at each resolution."""

    channels: tuple[int, ...]  # One value per upsampling stage.

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        """Return float32 RGB images in [0, 1]."""
        image = Conv(3, name="to_image_0")(x).astype(jnp.float32)
        for stage, features in enumerate(self.channels):
            x = Conv(features, upsample=True, name=f"conv_{stage}")(x)
            x = nn.leaky_relu(x, NEGATIVE_SLOPE)
            image = smooth_upsample(image) + Conv(3, name=f"to_image_{stage + 1}")(x)
        return nn.sigmoid(image)


class DownConv(nn.Module):
    """A 4×4 convolution with stride 2."""

    features: int
    padding: int
    bias: bool

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        shape = (4, 4, x.shape[-1], self.features)
        kernel = self.param("kernel", KERNEL_INITIALIZERS["uniform"], shape)
        y = ops.conv(x, kernel, stride=2, padding=self.padding)
        return add_bias(self, y) if self.bias else y


class Discriminator(nn.Module):
    """A DCGAN-style discriminator without normalization layers."""

    settings: GiraffeConfig

    @nn.compact
    def __call__(self, images: FeatureMaps) -> Float[Array, " batch"]:
        """Return float32 logits for RGB images in [0, 1]."""
        config = self.settings.discriminator
        x = 2 * images - 1 if config.centred else images
        x = x.astype(self.settings.precision)
        for index, features in enumerate(self.settings.discriminator_channels):
            x = DownConv(features, padding=1, bias=config.biases, name=f"block_{index}")(x)
            x = nn.leaky_relu(x, NEGATIVE_SLOPE)
        logits = DownConv(1, padding=0, bias=config.biases, name="logit")(x.astype(jnp.float32))
        return logits.reshape(-1)
