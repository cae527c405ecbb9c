"""The three generators, which differ in their list of blocks and in SC-GAN's experts."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.networks import spectral_norm
from ctrl_sis_jax.networks.conditioning import Conditioning
from ctrl_sis_jax.networks.layers import EPSILON, Conv, batch_norm
from ctrl_sis_jax.networks.routing import Route, Routing
from gan_core import ops
from gan_core.ops.remat import apply_with_remat
from gan_core.types import FeatureMaps, Variables


class GeneratorOutput(NamedTuple):
    """The generated images and the generator's intermediate results."""

    image: FeatureMaps  # float32 in [-1, 1]
    blocks: list[FeatureMaps]  # The output of each block, before any upsampling.
    routes: dict[int, Route]  # SC-GAN's expert weights, keyed by height.
    aux: FeatureMaps | None  # The auxiliary image of SC-GAN's routing network.


def _modulate(x: FeatureMaps, modulation: FeatureMaps) -> FeatureMaps:
    scale, offset = jnp.split(modulation, 2, axis=-1)
    return x * (1 + scale) + offset


def _mix_experts(weights: FeatureMaps, experts: list[FeatureMaps]) -> FeatureMaps:
    first, *rest = (weights[..., i : i + 1] * expert for i, expert in enumerate(experts))
    return sum(rest, first)


class SpadeNorm(nn.Module):
    """Batch normalization with a per-pixel scale and offset computed from the conditioning."""

    settings: GanConfig

    @nn.compact
    def __call__(self, x: FeatureMaps, conditioning: Conditioning) -> FeatureMaps:
        config = self.settings
        hidden = nn.relu(Conv(config, config.generator.hidden, name="shared")(conditioning))
        modulation = Conv(config, 2 * x.shape[-1], name="modulation")(hidden)
        return _modulate(batch_norm(self, x), modulation)


class ExpertNorm(nn.Module):
    """Batch normalization whose per-pixel scale and offset are a mixture of learned experts."""

    @nn.compact
    def __call__(self, x: FeatureMaps, weights: FeatureMaps) -> FeatureMaps:
        table = self.param("table", nn.initializers.zeros, (weights.shape[-1], 2 * x.shape[-1]))
        normalized = batch_norm(self, x)
        modulation = _mix_experts(weights, list(table[:, None, None, None]))
        return _modulate(normalized, modulation.astype(x.dtype))


class Block(nn.Module):
    """A SPADE residual block, or SC-GAN's mixture-of-experts block if there is a `route`."""

    settings: GanConfig
    features: int

    @nn.compact
    def __call__(
        self, x: FeatureMaps, conditioning: Conditioning, route: Route | None
    ) -> FeatureMaps:
        config = self.settings
        conv = functools.partial(Conv, config, spectral=True)
        y = x
        for index, width in enumerate([min(x.shape[-1], self.features), self.features]):
            if route is None:
                y = SpadeNorm(config, name=f"norm_{index}")(y, conditioning)
                y = ops.materialize(conv(width, name=f"conv_{index}")(ops.leaky_relu(y)))
            else:
                y = ExpertNorm(name=f"norm_{index}")(y, route.norm)
                count = route.conv.shape[-1]
                expert_conv = conv(width, use_bias=False, expert_count=count, name=f"conv_{index}")
                expert_outputs = jnp.split(expert_conv(ops.leaky_relu(y)), count, axis=-1)
                y = _mix_experts(route.conv, expert_outputs)
        if x.shape[-1] != self.features:
            kernel_size = 1 if route is None else 3
            shortcut = conv(self.features, kernel_size, use_bias=route is not None, name="conv_s")
            x = shortcut(SpadeNorm(config, name="norm_s")(x, conditioning))
        return x + y


def get_block_specs(config: GanConfig) -> list[tuple[int, bool]]:
    """Return each block's channel multiplier, and whether its input is upsampled."""
    middle = [] if config.is_oasis else [(16, config.generator.upsampling == "more")]
    upsamples_early = config.generator.upsampling != "less"
    return [
        (16, False),
        (16, upsamples_early),
        *middle,
        (8, upsamples_early),
        (4, True),
        (2, True),
        (1, True),
    ]


class Generator(nn.Module):
    """The generator of OASIS, SPADE or SC-GAN. Its weights must be spectrally normalized."""

    settings: GanConfig

    @nn.compact
    def __call__(self, conditioning: Conditioning) -> GeneratorOutput:
        config = self.settings.generator
        is_routed = self.settings.model == "scgan"
        routes, aux = (
            Routing(self.settings, name="routing")(conditioning) if is_routed else ({}, None)
        )
        stem_width = config.stem_width if is_routed else config.width
        stem = Conv(self.settings, config.get_channel_count(stem_width, 16), name="stem")
        stem_height = conditioning.labels.shape[1] >> config.upsampling_count
        x = stem(conditioning.downsample_nearest(stem_height))
        blocks = []
        for index, (multiplier, upsamples) in enumerate(get_block_specs(self.settings)):
            if upsamples:
                x = ops.upsample_nearest(x)
            height = x.shape[1]
            inputs = (x, conditioning.downsample_nearest(height), routes.get(height))
            features = config.get_channel_count(config.width, multiplier)
            x = self._apply_block(features, f"block_{index}", *inputs)
            blocks.append(x)
        image = Conv(self.settings, 3, name="image")(ops.leaky_relu(x)).astype(jnp.float32)
        image = jnp.clip(image, -1, 1) if is_routed else jnp.tanh(image)
        return GeneratorOutput(image, blocks, routes, aux)

    @nn.nowrap
    def _apply_block(self, features: int, name: str, *inputs: Any) -> FeatureMaps:
        config = self.settings
        return apply_with_remat(
            self, config.remat, lambda _: Block(config, features, name=name)(*inputs)
        )


def apply_in_training_mode(
    config: GanConfig, params: Variables, buffers: Variables, conditioning: Conditioning
) -> tuple[GeneratorOutput, Variables]:
    """Apply the generator with the statistics of the current batch, after one power iteration.

    Args:
        config: The generator's config.
        params: Its weights, before spectral normalization.
        buffers: The collections "spectral" and "stats".
        conditioning: The input.

    Returns:
        The output, and the updated `buffers`.
    """
    vectors = spectral_norm.run_power_iteration(params, buffers["spectral"])
    variables = {
        "params": spectral_norm.normalize_kernels(params, vectors),
        "stats": buffers["stats"],
    }
    output, updated = Generator(config).apply(variables, conditioning, mutable=["stats"])
    return output, {"spectral": vectors, "stats": updated["stats"]}


def fold_normalization(variables: Variables) -> Variables:
    """Fold spectral and batch normalization into the weights, for inference.

    Returns:
        A "params" collection that generates the same images without any other collection.
    """
    variables = jax.device_get(variables)
    flat = flatten_dict(spectral_norm.normalize_kernels(variables["params"], variables["spectral"]))
    stats_by_path = flatten_dict(variables["stats"], is_leaf=lambda _, node: "mean" in node)
    # The 1 in `1 + scale` belongs to the bias. The expert weights sum to 1, so an expert table
    # absorbs constant terms as a bias does.
    constants = {("table",): 1, ("modulation", "bias"): 1, ("modulation", "kernel"): 0}
    for path, stats in stats_by_path.items():
        inverse_stddev = 1 / np.sqrt(stats["variance"] + np.float32(EPSILON))
        for leaf, constant in constants.items():
            if path + leaf in flat:
                scale, offset = np.split(flat[path + leaf], 2, axis=-1)
                scale = (constant + scale) * inverse_stddev
                offset = offset - stats["mean"] * scale
                flat[path + leaf] = np.concatenate([scale - constant, offset], -1)
    return {"params": unflatten_dict(flat)}
