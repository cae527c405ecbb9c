"""Volume rendering: sample depths along rays, and their compositing weights.

An object's field is empty outside its bounding box, so only a window of consecutive samples per
ray is evaluated.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from giraffe_hd_jax.rendering.camera import Rays, to_feature_maps
from giraffe_hd_jax.scene.config import FieldConfig, Vector

BOX_LIMIT = 1.1  # An object's density is 0 beyond this coordinate in its frame.
LAST_SAMPLE_SPACING = 1e10  # Any positive density at the last sample is opaque.
BOX_DENSITY = 100.0

PerSample = Float[Array, "batch rays samples"]


def compute_depth_step(field: FieldConfig) -> float:
    """Return the depth between consecutive samples, without jitter."""
    return (field.depths[1] - field.depths[0]) / (field.samples - 1)


def compute_window_length(field: FieldConfig, scale: Vector | Float[np.ndarray, "*batch 3"]) -> int:
    """Return the maximum number of a ray's samples inside a box, with or without jitter.

    Args:
        field: Provides the depth range and the sample count, which bounds the result.
        scale: The half-sizes of one or more boxes. The longest diagonal determines the result.
    """
    diagonal = 2 * BOX_LIMIT * np.linalg.norm(np.asarray(scale), axis=-1).max()
    return min(math.floor(diagonal / compute_depth_step(field)) + 2, field.samples)


def compute_window_start(rays: Rays, field: FieldConfig, window: int) -> Int[Array, "batch rays"]:
    """Return the index of the first sample that can lie in the box, for object-space `rays`."""
    abs_direction = jnp.maximum(jnp.abs(rays.direction), 1e-9)
    slab_entry_depths = (-BOX_LIMIT - jnp.sign(rays.direction) * rays.origin) / abs_direction
    entry_depth = slab_entry_depths.max(axis=-1)
    # Jitter moves a sample by up to half a step.
    first_index = jnp.ceil((entry_depth - field.depths[0]) / compute_depth_step(field) - 0.5)
    return jnp.clip(first_index, 0, field.samples - window).astype(jnp.int32)


def sample_depths(
    rays: Rays, field: FieldConfig, *, window: int | None = None, key: PRNGKeyArray | None = None
) -> tuple[PerSample, PerSample]:
    """Return the depths at which to evaluate a field along `rays`.

    Args:
        rays: The rays. With a `window`, they must be in the object's frame.
        field: Provides the depth range and the sample count.
        window: The number of samples to return at the object's box, or None for all samples.
        key: If not None, each depth is uniform between the midpoints to its neighbors.

    Returns:
        The depths, nearest first, and the world-space distance from each sample to the next.
    """
    last_index = field.samples - 1
    if window is None:
        start, window = jnp.zeros(rays.length.shape, jnp.int32), field.samples
    else:
        start = compute_window_start(rays, field, window)
    index = start[..., None] + jnp.arange(window + 1)[None, None]
    position = index.astype(jnp.float32)
    if key is not None:
        low, high = jnp.maximum(position - 0.5, 0), jnp.minimum(position + 0.5, last_index)
        position = low + (high - low) * jax.random.uniform(key, position.shape)
    depths = field.depths[0] + position * compute_depth_step(field)
    spacing = jnp.where(index[..., :-1] == last_index, LAST_SAMPLE_SPACING, jnp.diff(depths))
    return depths[..., :-1], spacing * rays.length[..., None]


def is_inside_box(points: Float[Array, "*shape 3"], limit: ArrayLike) -> Bool[Array, "*shape"]:
    """Return whether all three coordinates of each point lie in [-limit, limit]."""
    return jnp.abs(points).max(axis=-1) <= limit


def compute_alpha_weights(density: PerSample, spacing: PerSample) -> PerSample:
    """Return the volume-rendering weight of each sample: its alpha times its transmittance.

    Args:
        density: Non-negative density per unit length, nearest sample first.
        spacing: Distance from each sample to the next.
    """
    optical_depth = density * spacing
    # Shift instead of subtracting each sample's term, since the last term would dominate the sum.
    shifted = jnp.pad(optical_depth[..., :-1], ((0, 0), (0, 0), (1, 0)))
    preceding_optical_depth = jnp.cumsum(shifted, axis=-1)
    return -jnp.expm1(-optical_depth) * jnp.exp(-preceding_optical_depth)


def render_box_mask(
    rays: Rays, field: FieldConfig, padding: ArrayLike, size: int
) -> Float[Array, "batch size size 1"]:
    """Render the opacity, in [0, 1], of the object's bounding box filled with `BOX_DENSITY`.

    Args:
        rays: The feature map's rays, in the object's frame.
        field: Provides the depth range and the sample count.
        padding: Enlarges the box to ±(1 + `padding`) in the object's frame.
        size: The image size, to which the opacity is resized bilinearly.
    """
    depths, spacing = sample_depths(rays, field)
    is_inside = is_inside_box(rays.at(depths), 1 + padding)
    length_inside = (is_inside * spacing)[..., :-1].sum(axis=-1)
    opacity = to_feature_maps(-jnp.expm1(-BOX_DENSITY * length_inside))
    return jax.image.resize(opacity, (len(opacity), size, size, 1), "bilinear")
