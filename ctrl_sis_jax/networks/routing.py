"""SC-GAN's routing network, which predicts the expert weights at each pixel of each level."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.networks.conditioning import Conditioning
from ctrl_sis_jax.networks.layers import Conv
from gan_core import ops
from gan_core.types import FeatureMaps

_CHANNEL_MULTIPLIERS = (16, 8, 4, 2, 1, 1, 1)


class Route(NamedTuple):
    """The weights of the convolution experts and of the normalization experts. Each sums to 1."""

    conv: Float[Array, "batch height width conv_experts"]
    norm: Float[Array, "batch height width norm_experts"]


def compute_expert_weights(
    features: FeatureMaps, expert_count: int, temperature: float
) -> Float[Array, "batch height width experts"]:
    """Return the softmax of `temperature` times the means of `expert_count` channel groups.

    Adjacent groups share a channel if `expert_count` does not divide the channel count.
    """
    channel, expert = np.ogrid[: features.shape[-1], :expert_count]
    start = channel.size * expert / expert_count
    stop = channel.size * (expert + 1) / expert_count
    groups = ((channel >= np.floor(start)) & (channel < np.ceil(stop))).astype(np.float32)
    logits = features.astype(jnp.float32) @ (temperature * groups / groups.sum(axis=0))
    return jax.nn.softmax(logits).astype(features.dtype)


class Routing(nn.Module):
    """A coarse-to-fine decoder of the conditioning."""

    settings: GanConfig

    @nn.compact
    def __call__(self, conditioning: Conditioning) -> tuple[dict[int, Route], FeatureMaps]:
        """Return the routes, keyed by height, and the auxiliary image in [-1, 1]."""
        config = self.settings.generator
        conv = functools.partial(Conv, self.settings)
        pyramid = [conditioning.average_pool()]
        while len(pyramid) < config.upsampling_count:
            pyramid.insert(0, ops.average_pool(pyramid[0]))
        # The activation is the identity on the one-hot and edge channels.
        finest = conditioning.replace(noise=jax.tree.map(ops.leaky_relu, conditioning.noise))
        level_inputs: list[FeatureMaps | Conditioning] = [
            pyramid[0],
            *map(ops.leaky_relu, pyramid[1:]),
            finest,
        ]
        routes = {}
        previous: list[FeatureMaps] = []  # The output of the previous level, if there is one.
        for level, level_input in enumerate(level_inputs):
            width = config.get_channel_count(config.routing_width, _CHANNEL_MULTIPLIERS[level])
            input_conv = conv(
                width, spectral=True, upsampled_input_count=len(previous), name=f"level_{level}_0"
            )
            x = ops.leaky_relu(input_conv(*previous, level_input))
            x = conv(width, spectral=True, name=f"level_{level}_1")(x)
            routes[x.shape[1]] = Route(
                conv=compute_expert_weights(x, config.conv_experts, config.temperature),
                norm=compute_expert_weights(x, config.norm_experts, config.temperature),
            )
            previous = [ops.leaky_relu(x)]
        hidden = ops.leaky_relu(conv(x.shape[-1] // 2, name="image_0")(x))
        return routes, jnp.clip(conv(3, name="image_1")(hidden), -1, 1)
