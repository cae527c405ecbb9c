"""The GIRAFFE generator, which composites all fields along each ray and renders the result."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int, PRNGKeyArray

from gan_core.ops.remat import apply_with_remat
from gan_core.types import FeatureMaps, Variables
from giraffe_hd_jax.giraffe.config import GiraffeConfig, ObjectsConfig
from giraffe_hd_jax.giraffe.networks import NeuralRenderer
from giraffe_hd_jax.giraffe.prior import sample_object_scenes
from giraffe_hd_jax.rendering import camera, volume
from giraffe_hd_jax.rendering.feature_field import Field, Hidden, Latent, split_keys
from giraffe_hd_jax.rendering.volume import PerSample
from giraffe_hd_jax.scene.scene import LATENT_FIELDS, OBJECT_FIELDS, Scene

RayFeatures = Float[Array, "batch rays channels"]


class FieldSamples(NamedTuple):
    """A field evaluated along rays. For objects, the batch axis has size batch × objects."""

    rays: camera.Rays
    appearance: Latent
    hidden: Hidden
    density: PerSample


class VolumeSamples(NamedTuple):
    """All fields of a scene, evaluated at shared depths."""

    spacing: PerSample  # The distance from each sample to the next.
    background: FieldSamples
    objects: FieldSamples  # Evaluated only within each object's window.
    window_indices: Int[Array, "batch objects rays window"]  # The sample indices of each window.
    object_densities: Float[Array, "batch objects rays samples"]  # Zero outside the windows.


class Generator(nn.Module):
    """One feature field shared by all objects, a background field and a neural renderer."""

    settings: GiraffeConfig

    def setup(self) -> None:
        config = self.settings.generator
        dtype = jnp.dtype(self.settings.precision)
        self.object_field = Field(config.object_field, config.feature_channels, True, dtype)
        self.background_field = Field(config.background_field, config.feature_channels, True, dtype)
        self.renderer = NeuralRenderer(self.settings.renderer_channels)

    def __call__(
        self, scene: Scene, *, window: int | None = None, key: PRNGKeyArray | None = None
    ) -> FeatureMaps:
        """Render a batch of scenes to float32 RGB images in [0, 1].

        Args:
            scene: The latents, object poses and cameras, with an object axis.
            window: The number of object samples per ray, from `volume.compute_window_length`.
                The default covers the largest scale of the prior.
            key: Enables the stratified depths and density noise of training. If None, rendering
                is deterministic.
        """
        remat = self.settings.remat
        features = apply_with_remat(
            self, remat, lambda module: module.render_features(scene, window=window, key=key)
        )
        return apply_with_remat(self, remat, lambda module: module.renderer(features))

    def render_features(
        self, scene: Scene, *, window: int | None = None, key: PRNGKeyArray | None = None
    ) -> FeatureMaps:
        """Volume-render the feature maps. Overlapping fields are averaged, weighted by density."""
        samples = self._query_fields(scene, window, key)
        total_density = samples.object_densities.sum(axis=1) + samples.background.density
        unit_weights = _compute_weights_per_density(total_density, samples.spacing)
        object_features = self._integrate_objects(samples, unit_weights)
        background_features = self._integrate_background(samples, unit_weights)
        return camera.to_feature_maps(object_features + background_features)

    def render_components(
        self, scene: Scene, *, window: int | None = None, key: PRNGKeyArray | None = None
    ) -> dict[str, Array]:
        """Render the objects and the background separately.

        Returns:
            Arrays in [0, 1]: the images "foreground" and "background" [batch, size, size, 3], the
            joint opacity of all objects "mask" [batch, size, size, 1], and the opacity of each
            object "alpha" [batch, objects, feature_size, feature_size].
        """
        samples = self._query_fields(scene, window, key)
        spacing = samples.spacing
        object_weights = _compute_weights_per_density(samples.object_densities.sum(axis=1), spacing)
        object_features = self._integrate_objects(samples, object_weights)
        background_weights = _compute_weights_per_density(samples.background.density, spacing)
        background_features = self._integrate_background(samples, background_weights)
        # The last sample has effectively infinite spacing, so it is excluded from the opacity.
        optical_depth = (samples.object_densities * spacing[:, None])[..., :-1].sum(axis=-1)
        feature_size, size = self.settings.generator.feature_size, self.settings.image_size
        opacity = camera.to_feature_maps(-jnp.expm1(-optical_depth.sum(axis=1)))
        return {
            "foreground": self.renderer(camera.to_feature_maps(object_features)),
            "background": self.renderer(camera.to_feature_maps(background_features)),
            "mask": jax.image.resize(opacity, (len(scene), size, size, 1), "bilinear").clip(0, 1),
            "alpha": -jnp.expm1(-optical_depth).reshape(len(scene), -1, feature_size, feature_size),
        }

    def density(
        self, scene: Scene, points: Float[Array, "batch points 3"]
    ) -> Float[Array, "batch points"]:
        """Return the summed volume density of all present objects at world-space `points`."""
        flat_scene = _flatten_object_axis(_truncate_latents(scene))
        repeated_points = points.repeat(scene.shape.shape[1], axis=0)
        object_points = camera.transform_points_to_object(repeated_points, flat_scene)[:, :, None]
        _, density = self.object_field.query_density(
            object_points, flat_scene.shape, clip_to_box=True, key=None
        )
        density *= flat_scene.arrays()["present"][:, None, None]
        return density.reshape(len(scene), -1, points.shape[1]).sum(axis=1)

    def _query_fields(
        self, scene: Scene, window: int | None, key: PRNGKeyArray | None
    ) -> VolumeSamples:
        config = self.settings.generator
        field_config = config.object_field
        window = window or volume.compute_window_length(field_config, self.settings.prior.scale_max)
        depth_key, object_key, background_key = split_keys(key if field_config.jitter else None, 3)
        scene = _truncate_latents(scene)
        world_rays = camera.generate_feature_rays(scene, config)
        depths, spacing = volume.sample_depths(world_rays, field_config, key=depth_key)

        rays = camera.transform_rays_to_background(world_rays, scene, position_sharing=False)
        hidden, density = self.background_field.query_density(
            rays.at(depths), scene.background_shape, clip_to_box=False, key=background_key
        )
        background = FieldSamples(rays, scene.background_appearance, hidden, density)

        flat_scene = _flatten_object_axis(scene)
        flat_world_rays = camera.generate_feature_rays(flat_scene, config)
        rays = camera.transform_rays_to_object(flat_world_rays, flat_scene)
        window_start = volume.compute_window_start(rays, field_config, window)
        indices = window_start[..., None] + jnp.arange(window)[None, None]
        indices = indices.reshape(len(scene), -1, config.feature_size**2, window)
        points = rays.at(_gather_windows(depths, indices))
        hidden, density = self.object_field.query_density(
            points, flat_scene.shape, clip_to_box=True, key=object_key
        )
        density *= flat_scene.arrays()["present"][:, None, None]
        objects = FieldSamples(rays, flat_scene.appearance, hidden, density)
        densities = _scatter_windows(density.reshape(indices.shape), indices, field_config.samples)
        return VolumeSamples(spacing, background, objects, indices, densities)

    def _integrate_objects(self, samples: VolumeSamples, unit_weights: PerSample) -> RayFeatures:
        rays, appearance, hidden, density = samples.objects
        weights = density * _gather_windows(unit_weights, samples.window_indices)
        features = self.object_field.project(hidden, weights, appearance, rays)
        return features.reshape(*samples.window_indices.shape[:3], -1).sum(axis=1)

    def _integrate_background(self, samples: VolumeSamples, unit_weights: PerSample) -> RayFeatures:
        rays, appearance, hidden, density = samples.background
        return self.background_field.project(hidden, density * unit_weights, appearance, rays)


def _truncate_latents(scene: Scene) -> Scene:
    arrays = scene.arrays()
    for name in LATENT_FIELDS:
        broadcast_shape = (-1,) + (1,) * (arrays[name].ndim - 1)
        truncation = arrays["truncation"].reshape(broadcast_shape)
        arrays[name] = arrays[name] * truncation
    return Scene(**arrays)


def _flatten_object_axis(scene: Scene) -> Scene:
    """Merge the object axis into the batch axis, repeating the fields that objects share."""

    def flatten_field(name: str, value: Array) -> Array:
        if name in OBJECT_FIELDS:
            return value.reshape(-1, *value.shape[2:])
        return jnp.repeat(value, scene.shape.shape[1], axis=0)

    return Scene(**{name: flatten_field(name, value) for name, value in scene.arrays().items()})


def _compute_weights_per_density(density: PerSample, spacing: PerSample) -> PerSample:
    """Return the volume-rendering weight per unit density. A field multiplies it by its density."""
    return volume.compute_alpha_weights(density, spacing) / jnp.where(density == 0, 1e-4, density)


def _gather_windows(
    values: PerSample, indices: Int[Array, "batch objects rays window"]
) -> PerSample:
    """Gather each object's window of `values`, as [batch × objects, rays, window]."""
    gathered = jnp.take_along_axis(values[:, None], indices, axis=-1, mode="promise_in_bounds")
    return gathered.reshape(-1, *indices.shape[2:])


def _scatter_windows(
    values: Float[Array, "*rays window"], indices: Int[Array, "*rays window"], sample_count: int
) -> Float[Array, "*rays samples"]:
    """Scatter `values` to `indices` along each ray, with zeros at all other samples."""

    def scatter_ray(ray_values: Array, ray_indices: Array) -> Array:
        zeros = jnp.zeros(sample_count)
        return zeros.at[ray_indices].set(ray_values, mode="promise_in_bounds", unique_indices=True)

    # Vectorize over rays, because `put_along_axis` would all-gather the batch on every device.
    return jnp.vectorize(scatter_ray, signature="(w),(w)->(s)")(values, indices)


def init_generator(config: GiraffeConfig, key: PRNGKeyArray) -> Variables:
    """Initialize the "params" collection, and zeros in "prior" if the config has positions."""
    objects = config.objects
    single_object_config = dataclasses.replace(config, objects=ObjectsConfig())
    scene = sample_object_scenes(single_object_config, key, 1)
    variables = dict(Generator(config).init(key, scene))
    if objects.positions_rows:
        variables["prior"] = {"positions": jnp.zeros((objects.positions_rows, objects.count, 3))}
    return variables
