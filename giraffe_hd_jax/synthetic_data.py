"""The demo's synthetic dataset: ray-traced images of a saturated truck on pale backgrounds."""

import functools
import hashlib
import zipfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from gan_core.data.datasets.synthetic_cache import get_cached_archive
from gan_core.data.images.decoding import encode_image
from gan_core.errors import require
from gan_core.types import Uint8Images
from giraffe_hd_jax.rendering import camera
from giraffe_hd_jax.scene.config import SceneModelConfig
from giraffe_hd_jax.scene.scene import Scene, sample_scenes

# Opposite corners of the cab and of the flatbed, in object coordinates.
TRUCK_BOXES = np.array(
    [[[-1, -0.9, -0.9], [-0.1, 0.9, 0.9]], [[-0.1, -0.9, -0.9], [1, 0.9, 0.0]]], np.float32
)
CAB_COLOR = np.array([0.1, 0.3, 1.0], np.float32)
FACE_BRIGHTNESS = np.array([0.82, 0.66, 1.0], np.float32)  # Front and back, sides, top.
SUPERSAMPLING = 3
FILE_PREFIX = "trucks-"
# The chroma of the truck is at least 0.55, and that of the background at most 0.15.
CHROMA_THRESHOLD = 0.33


class SyntheticDataset(NamedTuple):
    """Synthetic images with their ground-truth masks and scenes."""

    photos: Uint8Images
    masks: Bool[np.ndarray, "count size size"]
    scenes: Scene


def compute_chroma_key_mask(images: Float[np.ndarray, "*shape 3"]) -> Bool[np.ndarray, "*shape"]:
    """Return the truck's mask in RGB images in [0, 1], by thresholding their chroma."""
    return np.ptp(images, axis=-1) > CHROMA_THRESHOLD


def generate_dataset(config: SceneModelConfig, count: int, seed: int = 0) -> SyntheticDataset:
    """Sample `count` scenes from `config.prior`, and render their images and masks."""
    scenes = jax.jit(sample_scenes, static_argnums=(0, 2))(config, jax.random.key(seed), count)
    images, masks = render_scenes(config, scenes)
    return SyntheticDataset(np.asarray(images), np.asarray(masks), jax.device_get(scenes))


def write_synthetic_dataset(config: SceneModelConfig) -> Path:
    """Write `config.drawn_photos` synthetic images to a zip file in the cache, and return its path.

    Raises:
        InputError: A latent has fewer than the 9 values that parameterize the background.
    """
    latent_sizes = (config.generator.code_size, config.generator.background_code_size)
    require(
        min(latent_sizes) >= 9,
        "drawn_photos needs generator.code_size and generator.background_code_size of at least 9, "
        f"but they are {latent_sizes}.",
    )
    images = generate_dataset(config, config.drawn_photos).photos

    def write_members(archive: zipfile.ZipFile) -> None:
        for index, image in enumerate(images):
            archive.writestr(f"{index:06d}.png", encode_image(image, "png"))

    digest = hashlib.sha256(images.data).hexdigest()
    return get_cached_archive(f"{FILE_PREFIX}{digest[:12]}.zip", write_members)


@functools.partial(jax.jit, static_argnums=0)
def render_scenes(
    config: SceneModelConfig, scenes: Scene
) -> tuple[UInt8[Array, "count size size 3"], Bool[Array, "count size size"]]:
    """Ray-trace the images and masks of `scenes`.

    The first values of the appearance latents determine the colors.
    """
    size = config.image_size

    def render_scene(scene: Scene) -> tuple[Array, Array]:
        supersampled_size = size * SUPERSAMPLING
        batch = jax.tree.map(lambda value: value[None], scene)
        world_rays = camera.generate_camera_rays(
            batch, config.generator.field_of_view, supersampled_size
        )
        object_rays = camera.transform_rays_to_object(world_rays, batch)
        color, is_hit = _trace_truck(object_rays, scene.appearance[0])
        background = _render_background(scene.background_appearance, supersampled_size)
        image = jnp.where(is_hit[:, None], color, background)
        rgba = jnp.concatenate([image, is_hit[:, None]], axis=-1)
        rgba = rgba.reshape(size, SUPERSAMPLING, size, SUPERSAMPLING, 4).mean(axis=(1, 3))
        return jnp.round(rgba[..., :3] * 255).astype(jnp.uint8), rgba[..., 3] > 0.5

    return jax.lax.map(render_scene, scenes)


def _trace_truck(
    rays: camera.Rays, hue_latent: Float[Array, ""]
) -> tuple[Float[Array, "rays 3"], Bool[Array, " rays"]]:
    """Return the color of each ray, and whether it hits the truck, using the slab method."""
    intersections = (TRUCK_BOXES[:, :, None] - rays.origin[None]) / rays.direction[None]
    entries, exits = intersections.min(axis=1), intersections.max(axis=1)  # [boxes, rays, 3]
    depths = jnp.where(entries.max(-1) < exits.min(-1), entries.max(-1), jnp.inf)
    is_cab = (depths[0] <= depths[1])[:, None]
    face_axis = jnp.where(is_cab, entries[0], entries[1]).argmax(axis=-1)
    hue = 2 * jax.scipy.stats.norm.cdf(hue_latent)  # 0 is red, 1 is yellow and 2 is green.
    flatbed_color = 0.05 + 0.9 * jnp.clip(jnp.array([2 - hue, hue, 0]), 0, 1)
    color = jnp.where(is_cab, CAB_COLOR[None], flatbed_color[None])
    shaded_color = color * jnp.asarray(FACE_BRIGHTNESS)[face_axis][:, None]
    return shaded_color, jnp.isfinite(depths.min(axis=0))


def _render_background(latent: Float[Array, " latent"], size: int) -> Float[Array, "rays 3"]:
    """Render a vertical blend of a wall and a floor, each with a brightness and a faint tint."""
    uniform = jax.scipy.stats.norm.cdf(latent[:9])
    wall, floor = (
        0.2 + 0.6 * values[0] + 0.15 * values[1:] for values in uniform[:8].reshape(2, 4)
    )
    floor_weight = jax.nn.sigmoid(12 * (jnp.linspace(0, 1, size) - 0.25 - 0.4 * uniform[8]))
    floor_weight = floor_weight[:, None]
    return jnp.repeat((1 - floor_weight) * wall[None] + floor_weight * floor[None], size, axis=0)
