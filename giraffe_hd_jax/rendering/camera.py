"""Camera rays, in world space (z is up) and in the coordinate frame of each feature field.

This module avoids matmuls: accelerators round their inputs, and the positional encoding amplifies
the error.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from gan_core.types import FeatureMaps
from giraffe_hd_jax.scene.config import VolumeConfig
from giraffe_hd_jax.scene.scene import Scene


class Rays(NamedTuple):
    """The rays of a batch of cameras, parameterized by depth along the camera's axis.

    Attributes:
        origin: The camera's position.
        direction: The displacement per unit of depth. It is not normalized.
        length: The world-space distance per unit of depth.
    """

    origin: Float[Array, "batch 1 3"]
    direction: Float[Array, "batch rays 3"]
    length: Float[Array, "batch rays"]

    def at(
        self, depths: Float[Array, "batch rays samples"]
    ) -> Float[Array, "batch rays samples 3"]:
        """Return the points at `depths` along each ray."""
        return self.origin[:, :, None] + depths[..., None] * self.direction[:, :, None]


def compute_camera_axes(scene: Scene) -> tuple[Float[Array, "batch 3"], ...]:
    """Return the camera's right, up and back unit vectors in world space."""
    azimuth, elevation = jnp.radians(scene.azimuth), jnp.radians(scene.elevation)
    sin, cos, cos_elevation = jnp.sin(azimuth), jnp.cos(azimuth), jnp.cos(elevation)
    back = jnp.stack([cos_elevation * cos, cos_elevation * sin, jnp.sin(elevation)], axis=-1)
    right = jnp.stack([-sin, cos, jnp.zeros_like(sin)], axis=-1)
    return right, jnp.cross(back, right), back


def generate_camera_rays(
    scene: Scene, field_of_view: float, size: int, *, elevation_zoom: bool = False
) -> Rays:
    """Return `size` × `size` world-space rays per scene, in row-major order from the top left.

    Args:
        scene: Provides the camera's azimuth, elevation and distance.
        field_of_view: The angle in degrees between the outermost rays, which pass exactly through
            the edges of the frame.
        size: The number of rays per side.
        elevation_zoom: Whether to narrow the view by the cosine of the elevation, as the upstream
            implementation's batches do.
    """
    right, up, back = (axis[:, None] for axis in compute_camera_axes(scene))
    if elevation_zoom:
        right, up = (
            axis * jnp.cos(jnp.radians(scene.elevation))[:, None, None] for axis in (right, up)
        )
    grid = jnp.linspace(-1, 1, size) * math.tan(math.radians(field_of_view) / 2)
    rows, columns = (axis.reshape(1, -1, 1) for axis in jnp.meshgrid(grid, grid, indexing="ij"))
    direction = columns * right - rows * up - back
    origin = scene.distance[:, None, None] * back
    return Rays(origin, direction, jnp.linalg.norm(direction, axis=-1))


def generate_feature_rays(scene: Scene, config: VolumeConfig) -> Rays:
    """Return one world-space ray for each pixel of a generator's feature map."""
    return generate_camera_rays(
        scene, config.field_of_view, config.feature_size, elevation_zoom=config.elevation_zoom
    )


def to_feature_maps(values: Float[Array, "batch rays ..."]) -> FeatureMaps:
    """Reshape per-ray `values` to square feature maps."""
    size = math.isqrt(values.shape[1])
    return values.reshape(len(values), size, size, -1)


def rotate_about_z(
    vectors: Float[Array, "batch count 3"], degrees: Float[Array, " batch"]
) -> Float[Array, "batch count 3"]:
    """Rotate `vectors` about the z axis, counterclockwise when viewed from above."""
    sin, cos = jnp.sin(jnp.radians(degrees))[:, None], jnp.cos(jnp.radians(degrees))[:, None]
    x, y, z = jnp.unstack(vectors, axis=-1)
    return jnp.stack([cos * x - sin * y, sin * x + cos * y, z], axis=-1)


def transform_rays_to_object(rays: Rays, scene: Scene) -> Rays:
    """Transform world-space `rays` to the frame in which the object's box spans [-1, 1]."""
    # The field's canonical orientation is 180° from the pose that faces the camera.
    angle, scale = scene.rotation + 180, scene.scale[:, None]
    origin = rotate_about_z(rays.origin - scene.translation[:, None], angle) / scale
    return Rays(origin, rotate_about_z(rays.direction, angle) / scale, rays.length)


def transform_points_to_object(
    points: Float[Array, "batch points 3"], scene: Scene
) -> Float[Array, "batch points 3"]:
    """Transform world-space `points` to the frame in which the object's box spans [-1, 1]."""
    return transform_rays_to_object(Rays(points, points, points[..., 0]), scene).origin


def transform_rays_to_background(rays: Rays, scene: Scene, *, position_sharing: bool) -> Rays:
    """Transform world-space `rays` to the background's frame.

    With `position_sharing`, the object's vertical translation replaces the background's.
    """
    translation, angle = scene.background_translation, scene.background_rotation
    if position_sharing:
        translation = jnp.concatenate([translation[:, :2], scene.translation[:, 2:]], axis=-1)
    origin = rotate_about_z(rays.origin - translation[:, None], angle)
    return Rays(origin, rotate_about_z(rays.direction, angle), rays.length)
