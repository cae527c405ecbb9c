"""The generator's input, a batch of scenes, and sampling from the scene prior."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gan_core.errors import InputError, format_suggestion, require
from giraffe_hd_jax.scene.config import SceneModelConfig

LATENT_FIELDS = ("shape", "appearance", "background_shape", "background_appearance")
OBJECT_FIELDS = ("shape", "appearance", "rotation", "translation", "scale", "present")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scene:
    """An immutable pytree with the latents, object pose and camera of each image in a batch.

    Angles are in degrees, and vectors are (towards the camera, right, up). GIRAFFE's scenes have
    an object axis after the batch axis, and `present`. GIRAFFE HD's have neither.

    Attributes:
        shape: The object's shape latent. All four latents are standard normal under the prior.
        appearance: The object's appearance latent.
        background_shape: The background's shape latent.
        background_appearance: The background's appearance latent.
        rotation: The object's rotation, clockwise from above. A face at 0 looks at the camera.
        azimuth: The camera's angle about the vertical axis.
        elevation: The camera's angle above the ground plane.
        distance: The camera's distance from the origin.
        translation: The center of the object's bounding box.
        scale: The half-sizes of the object's bounding box.
        background_rotation: The background's rotation about the vertical axis.
        background_translation: The background's translation, before position sharing.
        truncation: The truncation factor. 0 gives the mean scene; 1 or None disables truncation.
        present: Whether each object is rendered. None renders all of them.
    """

    shape: Float[Array, "batch *objects latent"]
    appearance: Float[Array, "batch *objects latent"]
    background_shape: Float[Array, "batch background_latent"]
    background_appearance: Float[Array, "batch background_latent"]
    rotation: Float[Array, " batch *objects"]
    azimuth: Float[Array, " batch"]
    elevation: Float[Array, " batch"]
    distance: Float[Array, " batch"]
    translation: Float[Array, "batch *objects 3"]
    scale: Float[Array, "batch *objects 3"]
    background_rotation: Float[Array, " batch"]
    background_translation: Float[Array, "batch 3"]
    truncation: Float[Array, " batch"] | None = None
    present: Bool[Array, "batch objects"] | None = None

    def __len__(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> "Scene":
        """Index the batch axis by NumPy's rules, except that an integer gives a batch of one."""
        indices = np.atleast_1d(np.arange(len(self))[index])
        return jax.tree.map(lambda value: value[indices], self)

    @property
    def objects(self) -> int | None:
        """The length of the object axis, or None if the scene has no such axis."""
        return self.shape.shape[1] if self.shape.ndim == 3 else None

    def arrays(self) -> dict[str, Any]:
        """Return the fields by name, with defaults for the optional fields that apply."""
        arrays = dict(vars(self))
        if self.truncation is None:
            arrays["truncation"] = np.ones(len(self), np.float32)
        if self.present is None and self.objects is not None:
            arrays["present"] = np.ones((len(self), self.objects), bool)
        return {name: value for name, value in arrays.items() if value is not None}

    def replace(self, **changes: Any) -> "Scene":
        """Return a copy with the fields in `changes` replaced.

        A batch of one is broadcast to match, so `scene[0].replace(rotation=angles)` is a sweep.
        A single object is broadcast likewise, if a value has all the axes of its field.

        Args:
            **changes: For each field, one value for all examples, or one value per example.

        Raises:
            InputError: A field is unknown, or a value is not numeric or cannot be broadcast.
        """
        original, values = self.arrays(), self.arrays()
        for name, value in changes.items():
            require(
                name in original, f"This scene has no {name}. {format_suggestion(name, original)}"
            )
            object_count = self.objects if name in OBJECT_FIELDS else None
            array = _to_array(name, value)
            values[name] = _expand_dims(name, array, original[name].shape, object_count)
        axis_lengths = [_get_broadcast_length(values, 0, "rows")]
        if self.objects is not None:
            object_values = {name: values[name] for name in OBJECT_FIELDS}
            axis_lengths.append(_get_broadcast_length(object_values, 1, "objects"))
        for name, value in values.items():
            leading_shape = axis_lengths if name in OBJECT_FIELDS else axis_lengths[:1]
            full_shape = (*leading_shape, *original[name].shape[len(leading_shape) :])
            values[name] = value.__array_namespace__().broadcast_to(value, full_shape)
        return Scene(**values)


def _expand_dims(
    name: str, value: Any, field_shape: tuple[int, ...], object_count: int | None
) -> Any:
    """Insert axes of length 1 for the batch and object axes that `value` omits."""
    field_ndim = len(field_shape)
    item_shape = field_shape[1 if object_count is None else 2 :]
    require(
        value.ndim == 0
        or (value.ndim <= field_ndim and value.shape[value.ndim - len(item_shape) :] == item_shape),
        f"{name} has shape {value.shape}. Pass one value for all rows, with shape "
        f"{field_shape[1:]}, or one per row, with shape {field_shape}.",
    )
    if object_count == 1 and value.ndim == field_ndim - 1:
        return value[:, None]  # One value per example, as for GIRAFFE HD.
    return value[(None,) * (field_ndim - value.ndim)]


def _get_broadcast_length(values: dict[str, Any], axis: int, axis_name: str) -> int:
    """Return the length that all `values` broadcast to along `axis`."""
    name_by_length = {
        value.shape[axis]: name for name, value in values.items() if value.shape[axis] != 1
    }
    summary = " and ".join(f"{length} in {name}" for length, name in name_by_length.items())
    require(
        len(name_by_length) <= 1,
        f"The numbers of {axis_name} differ: {summary}. Pass one value, or one for each.",
    )
    return next(iter(name_by_length), 1)


def _to_array(name: str, value: Any) -> Any:
    """Convert `value` to the dtype of the field `name`."""
    dtype = bool if name == "present" else np.float32
    if isinstance(value, jax.Array):  # It may be a tracer, which NumPy cannot convert.
        return value.astype(dtype)
    try:
        return np.array(value, np.float32).astype(dtype)
    except (TypeError, ValueError):
        raise InputError(f"{name}={value!r} must be a number or an array of numbers.") from None


def sample_scenes(
    config: SceneModelConfig, key: PRNGKeyArray, count: int, *, training: bool = False
) -> Scene:
    """Sample `count` scenes without an object axis from `config.prior`.

    Args:
        config: Provides the prior and the latent sizes.
        key: The PRNG key. With the same key, an example does not depend on how many follow it.
        count: The batch size.
        training: Whether to sample the background's translation, which is otherwise zero.
    """
    prior, generator = config.prior, config.generator
    latent_sizes = (generator.code_size, generator.background_code_size)
    latent_key, pose_key = jax.random.split(key)
    latents = jax.random.normal(latent_key, (count, 2, sum(latent_sizes)))
    object_latents, background_latents = jnp.split(latents, latent_sizes[:1], axis=-1)
    fractions = jax.random.uniform(pose_key, (count, 11))

    def interpolate(fraction: Array, low: object, high: object) -> Array:
        start, end = np.array([low], np.float32), np.array([high], np.float32)
        return fraction * (end - start) + start

    sin_elevation = interpolate(fractions[:, 2], *np.sin(np.radians(prior.elevation)))
    background_offset = interpolate(
        fractions[:, 8:], prior.background_translation_min, prior.background_translation_max
    )
    return Scene(
        shape=object_latents[:, 0],
        appearance=object_latents[:, 1],
        background_shape=background_latents[:, 0],
        background_appearance=background_latents[:, 1],
        rotation=interpolate(fractions[:, 0], *prior.rotation),
        azimuth=interpolate(fractions[:, 1], *prior.azimuth),
        elevation=jnp.degrees(jnp.arcsin(sin_elevation)),
        distance=jnp.full(count, prior.distance, jnp.float32),
        translation=interpolate(fractions[:, 3:6], prior.translation_min, prior.translation_max),
        # All three axes use the same fraction, so that the box keeps its aspect ratio.
        scale=interpolate(fractions[:, 6:7], prior.scale_min, prior.scale_max),
        background_rotation=interpolate(fractions[:, 7], *prior.background_rotation),
        background_translation=background_offset if training else jnp.zeros_like(background_offset),
        truncation=jnp.ones(count),
    )


def concatenate_scenes(scenes: Sequence[Scene]) -> Scene:
    """Concatenate `scenes` along the batch axis, as NumPy arrays."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *scenes)
