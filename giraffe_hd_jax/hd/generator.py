"""The GIRAFFE HD generator, which renders and composites a foreground and a background."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from gan_core.ops.remat import apply_with_remat
from gan_core.types import FeatureMaps, Variables
from giraffe_hd_jax.hd.renderers import RefineRenderer, StyleRenderer
from giraffe_hd_jax.rendering import camera, volume
from giraffe_hd_jax.rendering.feature_field import Field, Latent, split_keys
from giraffe_hd_jax.rendering.stylegan2_layers import Mapping
from giraffe_hd_jax.scene.config import GiraffeHdConfig
from giraffe_hd_jax.scene.scene import Scene, sample_scenes

MEAN_STYLE_SAMPLE_COUNT = 4096

LatentPair = Float[Array, "2 batch latent"]  # The shape latent, then the appearance latent.


class GeneratorOutput(NamedTuple):
    """The generator's float32 outputs, in the value ranges that training uses."""

    image: FeatureMaps  # In [-1, 1].
    foreground: FeatureMaps  # In [-1, 1].
    background: FeatureMaps  # In [-1, 1].
    initial_foreground: FeatureMaps  # Before tanh.
    residual_foreground: FeatureMaps  # Before tanh.
    mask: FeatureMaps  # One channel, in [0, 1].


class InitialForeground(NamedTuple):
    """The foreground before refinement, which is independent of the background latents."""

    image: FeatureMaps  # Before tanh. Channel 3 is the mask logit if mask_from="foreground".
    hidden: FeatureMaps  # The last feature maps of the foreground renderer.
    opacity: FeatureMaps  # The volume-rendered opacity of the object field.


class Background(NamedTuple):
    """The rendered background."""

    image: FeatureMaps  # In [-1, 1].
    style: Latent  # The background appearance style, which conditions the refine renderer.


class Generator(nn.Module):
    """Two feature fields, each with a mapping network and a renderer, and a refine renderer."""

    settings: GiraffeHdConfig

    def setup(self) -> None:
        config = self.settings.generator
        dtype = jnp.dtype(self.settings.precision)
        channels = self.settings.renderer_channels
        background_channels = tuple(
            max(round(count * config.background_width), 1) for count in channels
        )
        field_args = (config.feature_channels, config.view_directions, dtype)
        mask_from_refine = config.mask_from == "refine"
        self.object_mapping = Mapping(config.mapping_layers)
        self.background_mapping = Mapping(config.mapping_layers)
        self.object_field = Field(config.object_field, *field_args)
        self.background_field = Field(config.background_field, *field_args)
        self.foreground_renderer = StyleRenderer(config, channels, 3 if mask_from_refine else 4)
        self.background_renderer = StyleRenderer(config, background_channels, 3)
        self.refine_renderer = RefineRenderer(config, 4 if mask_from_refine else 3)

    def __call__(
        self,
        scene: Scene,
        inject_index: Int[ArrayLike, "#batch"],
        *,
        window: int | None = None,
        key: PRNGKeyArray | None = None,
    ) -> GeneratorOutput:
        """Render a batch of scenes.

        Args:
            scene: The latents, object poses and cameras.
            inject_index: The first style index of the foreground renderer that takes the
                appearance style instead of the shape style (style mixing).
            window: The number of object samples per ray, from `volume.compute_window_length`.
                The default covers the largest scale of the prior.
            key: Enables training noise. If None, rendering is deterministic.
        """
        object_key, background_key, refine_key = split_keys(key, 3)
        apply_stage: Any = functools.partial(apply_with_remat, self, self.settings.remat)
        initial_foreground = apply_stage(
            lambda module: module.render_initial_foreground(scene, inject_index, window, object_key)
        )
        background = apply_stage(lambda module: module.render_background(scene, background_key))
        return self.composite(initial_foreground, background, refine_key)

    def composite(
        self,
        initial_foreground: InitialForeground,
        background: Background,
        key: PRNGKeyArray | None = None,
    ) -> GeneratorOutput:
        """Refine the foreground with the background style, and blend it over the background."""
        config = self.settings.generator
        initial, hidden, opacity = initial_foreground
        residual = apply_with_remat(
            self,
            self.settings.remat,
            lambda module: module.refine_renderer(hidden, background.style, key),
        )
        logit = (residual if config.mask_from == "refine" else initial)[..., 3:]
        if config.mask_anchor:
            logit += config.mask_anchor * jax.image.resize(2 * opacity - 1, logit.shape, "bilinear")
        mask = nn.sigmoid(logit)
        initial, residual = initial[..., :3], residual[..., :3]
        foreground = jnp.tanh(initial + residual)
        image = mask * foreground + (1 - mask) * background.image
        return GeneratorOutput(image, foreground, background.image, initial, residual, mask)

    def render_initial_foreground(
        self,
        scene: Scene,
        inject_index: Int[ArrayLike, "#batch"],
        window: int | None = None,
        key: PRNGKeyArray | None = None,
    ) -> InitialForeground:
        """Render the object before refinement. The arguments are those of `__call__`."""
        config = self.settings.generator
        field_key, renderer_key = split_keys(key, 2)
        window = window or volume.compute_window_length(
            config.object_field, self.settings.prior.scale_max
        )
        latents = jnp.stack([scene.shape, scene.appearance])
        latents, styles = self._map_and_truncate(self.object_mapping, latents, scene)
        rays = camera.transform_rays_to_object(camera.generate_feature_rays(scene, config), scene)
        features, opacity = self.object_field(
            rays, *self._select_field_latents(latents, styles), window=window, key=field_key
        )
        style_indices = jnp.arange(self.settings.style_count)[:, None, None]
        uses_shape_style = style_indices < jnp.reshape(inject_index, (1, -1, 1))
        layer_styles = jnp.where(uses_shape_style, styles[:1], styles[1:])
        image, hidden = self.foreground_renderer(
            camera.to_feature_maps(features), layer_styles, renderer_key
        )
        return InitialForeground(image, hidden, camera.to_feature_maps(opacity).astype(jnp.float32))

    def render_background(self, scene: Scene, key: PRNGKeyArray | None = None) -> Background:
        """Render the background. Every layer of its renderer takes the appearance style."""
        config = self.settings.generator
        field_key, renderer_key = split_keys(key, 2)
        latents = jnp.stack([scene.background_shape, scene.background_appearance])
        latents, styles = self._map_and_truncate(self.background_mapping, latents, scene)
        world_rays = camera.generate_feature_rays(scene, config)
        rays = camera.transform_rays_to_background(
            world_rays, scene, position_sharing=config.position_sharing
        )
        features, _ = self.background_field(
            rays, *self._select_field_latents(latents, styles), key=field_key
        )
        layer_styles = jnp.repeat(styles[1:], self.settings.style_count, axis=0)
        image, _ = self.background_renderer(
            camera.to_feature_maps(features), layer_styles, renderer_key
        )
        return Background(jnp.tanh(image), styles[1])

    def density(
        self, scene: Scene, points: Float[Array, "batch points 3"]
    ) -> Float[Array, "batch points"]:
        """Return the object's volume density at world-space `points`."""
        latents = jnp.stack([scene.shape, scene.appearance])
        latents, styles = self._map_and_truncate(self.object_mapping, latents, scene)
        shape_latent, _ = self._select_field_latents(latents, styles)
        object_points = camera.transform_points_to_object(points, scene)[:, :, None]
        _, density = self.object_field.query_density(
            object_points, shape_latent, clip_to_box=True, key=None
        )
        return density[..., 0]

    def compute_mean_styles(self) -> dict[str, Float[Array, " latent"]]:
        """Estimate the mean output of each mapping network, which is the center of truncation.

        To enable truncation, pass the result as the variable collection "mean_styles".
        """
        config = self.settings.generator
        key = jax.random.key(0)
        latent_sizes = {
            "object_mapping": config.code_size,
            "background_mapping": config.background_code_size,
        }
        mean_styles = {}
        for name, size in latent_sizes.items():
            latents = jax.random.normal(key, (MEAN_STYLE_SAMPLE_COUNT, size))
            mean_styles[name] = getattr(self, name)(latents).mean(axis=0)
        return mean_styles

    def _map_and_truncate(
        self, mapping: Mapping, latents: LatentPair, scene: Scene
    ) -> tuple[LatentPair, LatentPair]:
        """Return the latents and their styles, both truncated by `scene.truncation`.

        The styles need separate truncation, because a mapping network normalizes its input.
        """
        styles = mapping(latents)
        mean_style: Array | None = self.get_variable("mean_styles", str(mapping.name))
        if mean_style is None or scene.truncation is None:
            return latents, styles
        truncation = scene.truncation[None, :, None]
        return latents * truncation, styles + (truncation - 1) * (styles - mean_style[None, None])

    def _select_field_latents(
        self, latents: LatentPair, styles: LatentPair
    ) -> tuple[Latent, Latent]:
        """Return the shape input and the appearance input of a feature field."""
        config = self.settings.generator
        shape, appearance = styles if config.fields_take_mapped_codes else latents
        return shape, (appearance if config.fields_take_appearance else shape)


def init_generator(config: GiraffeHdConfig, key: PRNGKeyArray) -> Variables:
    """Initialize the "params" collection and, if enabled, the fixed noise maps in "noise"."""
    scene = sample_scenes(config, key, 1)
    return dict(Generator(config).init(key, scene, config.inject_index))
