"""Adaptive discriminator augmentation (ADA; Karras et al. 2020), for small datasets.

The parameter ranges follow that paper. Rotations are omitted for two reasons: the remaining
geometric transforms are separable into two matmuls, and no augmentation can leak into the poses
that the generator learns.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gan_core.runtime.sharding import shard_batch
from gan_core.types import FeatureMaps, Scalar
from giraffe_hd_jax.scene.config import AugmentationConfig

PerImage = Float[Array, " batch"]
# Projects an RGB color onto the gray axis.
_GRAY_PROJECTION = np.full((1, 3, 3), 1 / 3, np.float32)
# Rotates the chroma of an RGB color by 90° about the gray axis.
_HUE_ROTATION = np.cross(np.eye(3), np.ones(3) / math.sqrt(3)).astype(np.float32)[None]


class AugmentationParams(NamedTuple):
    """The augmentation parameters of each image. All zeros give the identity."""

    mirror: PerImage  # 1 flips the image horizontally.
    shift: Float[Array, "batch 2"]  # Down and right, as a fraction of the image size.
    zoom: PerImage  # The log2 of a factor, as are stretch, contrast and saturation.
    stretch: PerImage
    brightness: PerImage
    contrast: PerImage
    negative: PerImage  # 1 inverts the luma.
    hue: PerImage  # In radians.
    saturation: PerImage


def sample_augmentation_params(
    key: PRNGKeyArray, count: int, size: int, strength: Scalar
) -> AugmentationParams:
    """Sample parameters for `count` images of `size` × `size` pixels.

    Each transform is enabled independently with probability `strength`.
    """
    keys = jax.random.split(key, 3)
    normal = jax.random.normal(keys[0], (7, count))
    uniform = jax.random.uniform(keys[1], (5, count), minval=-1)
    enabled = jax.random.bernoulli(keys[2], strength, (10, count))
    integer_shift = jnp.round(uniform[:2] * size / 8) / size
    return AugmentationParams(
        mirror=1.0 * enabled[0] * (uniform[2] > 0),
        shift=(enabled[1:2] * integer_shift + enabled[2:3] * normal[:2] / 8).T,
        zoom=enabled[3] * normal[2] * 0.2,
        stretch=enabled[4] * normal[3] * 0.2,
        brightness=enabled[5] * normal[4] * 0.2,
        contrast=enabled[6] * normal[5] * 0.5,
        negative=1.0 * enabled[7] * (uniform[3] > 0),
        hue=enabled[8] * uniform[4] * math.pi,
        saturation=enabled[9] * normal[6],
    )


def _compute_resampling_matrix(
    size: int, factor: PerImage, shift: PerImage
) -> Float[Array, "batch outputs inputs"]:
    """Return linear interpolation weights that scale about the center, with symmetric padding."""
    centers = (np.arange(size, dtype=np.float32) + 0.5)[None]
    positions = (centers - size * (0.5 + shift[:, None])) / factor[:, None] + size / 2
    reflected = size - jnp.abs(positions % (2 * size) - size)
    # Widen the filter when downscaling, to prevent aliasing.
    filter_width = jnp.maximum(1 / jnp.abs(factor), 1)[:, None, None]
    weights = jax.nn.relu(1 - jnp.abs(reflected[:, :, None] - centers[:, None]) / filter_width)
    return weights / weights.sum(axis=-1, keepdims=True)


def apply_augmentation(images: FeatureMaps, params: AugmentationParams) -> FeatureMaps:
    """Apply the geometric and then the color transforms to square RGB images in [-1, 1].

    The output is not clipped, so that every transform remains invertible.
    """
    size = images.shape[1]
    vertical_factor = 2 ** (params.zoom - params.stretch)
    vertical = _compute_resampling_matrix(size, vertical_factor, params.shift[:, 0])
    horizontal_factor = (1 - 2 * params.mirror) * 2 ** (params.zoom + params.stretch)
    horizontal = _compute_resampling_matrix(size, horizontal_factor, params.shift[:, 1])
    images = jnp.einsum("bih,bhwc,bjw->bijc", vertical, images, horizontal)

    negative = params.negative[:, None, None]
    hue = params.hue[:, None, None]
    saturation = params.saturation[:, None, None]
    contrast = params.contrast[:, None, None]
    chroma_projection = np.eye(3, dtype=np.float32) - _GRAY_PROJECTION
    chroma = jnp.cos(hue) * chroma_projection + jnp.sin(hue) * _HUE_ROTATION
    color_matrix = 2**contrast * ((1 - 2 * negative) * _GRAY_PROJECTION + 2**saturation * chroma)
    images = images + params.brightness[:, None, None, None]
    return jnp.einsum("bhwc,bdc->bhwd", images, color_matrix)


def augment_images(images: FeatureMaps, key: PRNGKeyArray, strength: Scalar | None) -> FeatureMaps:
    """Randomly augment square RGB images in [-1, 1]. A `strength` of None disables ADA."""
    if strength is None:
        return images
    params = sample_augmentation_params(key, len(images), images.shape[1], strength)
    return apply_augmentation(images, shard_batch(params))


def update_strength(
    config: AugmentationConfig, strength: Scalar, real_sign: Scalar, batch_size: int
) -> Scalar:
    """Return the augmentation probability for the next step, in [0, `config.limit`].

    Args:
        config: The target, adjustment speed and limit.
        strength: The current probability.
        real_sign: The overfitting heuristic: the mean sign of the logits of real images. The
            probability increases while it exceeds `config.target`, and otherwise decreases.
        batch_size: The number of real images in one step.
    """
    delta = (real_sign - config.target) / (1 - config.target) * (batch_size / config.images)
    return jnp.clip(strength + delta, 0, config.limit)
