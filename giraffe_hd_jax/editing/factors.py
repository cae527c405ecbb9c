"""A scene's named factors of variation: reading and setting them, and their trained ranges."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from gan_core.config.schema import check_integer
from gan_core.errors import InputError, add_error_context, format_suggestion, require
from gan_core.storage.paths import PathLike
from giraffe_hd_jax.common.base_model import BaseModel
from giraffe_hd_jax.scene.config import Range
from giraffe_hd_jax.scene.scene import LATENT_FIELDS, OBJECT_FIELDS, Scene
from giraffe_hd_jax.scene.serialization import load_scene

LATENT_FACTORS = {name: (name,) for name in LATENT_FIELDS} | {"background": LATENT_FIELDS[2:]}
LatentSource = int | Scene | PathLike  # a seed, "SEED:ROW", a scene, or "FILE.json:ROW"


@dataclasses.dataclass(frozen=True)
class Factor:
    """A scalar degree of freedom of a scene.

    Attributes:
        field: The `Scene` field that contains the factor.
        default_radius: Half the width of a sweep, if the factor was constant in training.
        axis: The factor's component, if `field` is a translation.
        unit: "°" for an angle, which is periodic, and otherwise empty.
    """

    field: str
    default_radius: float
    axis: int | None = None
    unit: str = ""

    def get_trained_range(self, model: BaseModel) -> Range:
        """Return the factor's minimum and maximum under `model.prior`."""
        prior = model.prior
        if self.field == "truncation":
            return 0.0, 1.0
        if self.field == "distance":
            return prior.distance, prior.distance
        if self.field == "scale":
            return math.hypot(*prior.scale_min) / math.hypot(*prior.scale_max), 1.0
        low, high = prior.ranges[self.field]
        return (low, high) if self.axis is None else (low[self.axis], high[self.axis])

    def get_sweep_range(self, model: BaseModel) -> Range:
        """Return the trained range, widened by `default_radius` if it is a single value."""
        low, high = self.get_trained_range(model)
        if high - low > 1e-6:
            return low, high
        return low - self.default_radius, high + self.default_radius

    def read(self, model: BaseModel, scene: Scene) -> np.ndarray:
        """Return the factor's values, with shape [batch], or [batch, objects] if per object."""
        values = scene.arrays()[self.field]
        if self.field == "scale":
            return np.linalg.norm(values, axis=-1) / math.hypot(*model.prior.scale_max)
        return values if self.axis is None else values[..., self.axis]

    def compute_field(self, model: BaseModel, scene: Scene, value: np.ndarray) -> np.ndarray:
        """Return the scene's `field` with this factor set to `value`, a scalar or one per example.

        Setting the scale preserves the box's aspect ratio.
        """
        old = self.read(model, scene)
        new = np.broadcast_to(value.reshape(-1, *[1] * (old.ndim - 1)), old.shape)
        if self.field == "scale":
            return np.asarray(scene.scale) * (new / old)[..., None]
        if self.axis is None:
            return new
        return np.where(np.arange(3) == self.axis, new[..., None], getattr(scene, self.field))

    def is_out_of_range(self, model: BaseModel, values: float | np.ndarray) -> bool:
        """Return whether any of `values` is outside the trained range, modulo 360° for angles."""
        low, high = self.get_trained_range(model)
        tolerance = 0.05 if self.unit else 1e-3
        offsets = np.asarray(values) - low + tolerance
        if self.unit:
            offsets = offsets % 360
        return bool(np.any((offsets < 0) | (offsets > high - low + 2 * tolerance)))

    def format_value(self, value: float) -> str:
        """Format `value` with its unit, for a caption or a message."""
        rounded = round(value, 1 if self.unit else 3) + 0  # Adding 0 converts -0.0 to 0.0.
        return f"{rounded:g}{self.unit}"


FACTORS = {
    "rotation": Factor("rotation", 45, unit="°"),
    "elevation": Factor("elevation", 10, unit="°"),
    "horizontal": Factor("translation", 0.08, axis=1),
    "depth": Factor("translation", 0.2, axis=0),
    "vertical": Factor("translation", 0.06, axis=2),
    "scale": Factor("scale", 0.2),  # relative to the largest trained size
    "azimuth": Factor("azimuth", 20, unit="°"),
    "distance": Factor("distance", 0.2),
    "background_rotation": Factor("background_rotation", 10, unit="°"),
    "background_horizontal": Factor("background_translation", 0.2, axis=1),
    "background_depth": Factor("background_translation", 0.2, axis=0),
    "background_vertical": Factor("background_translation", 0.1, axis=2),
    "truncation": Factor("truncation", 0),
}


def adjust(model: BaseModel, scene: Scene, /, *, which: int | None = None, **factors: Any) -> Scene:
    """Set factors by name, as in `adjust(model, scene, shape=1, appearance=2, rotation=30)`.

    Args:
        model: The model that will render the scene.
        scene: The scenes to edit. A batch of one is broadcast to the number of values.
        which: The index of the object to edit, if there are several. The default is the last.
        **factors: A scalar factor (a key of `FACTORS`) takes one number, or one per example. A
            latent (a key of `LATENT_FACTORS`) is copied from a source: the first scene of a seed,
            "SEED:ROW", a `Scene`, or a scene file as "FILE.json" or "FILE.json:ROW".

    Returns:
        A validated copy of `scene`, as NumPy arrays.

    Raises:
        InputError: A factor is unknown or not adjustable, or a value is invalid.
    """
    scene = model.validate_scene(scene)
    for name, value in factors.items():
        if name in LATENT_FACTORS:
            source = resolve_latent_source(model, value)
            fields = {field: get_latent(source, field, which) for field in LATENT_FACTORS[name]}
            scene = _broadcast_scene(scene, name, len(source))
        else:
            factor_names = [*LATENT_FACTORS, *FACTORS]
            require(
                name in FACTORS,
                f"There is no factor {name}. {format_suggestion(name, factor_names)}",
            )
            check_adjustable(model, name)
            values = _parse_factor_values(name, value)
            scene = _broadcast_scene(scene, name, values.size)
            fields = {FACTORS[name].field: FACTORS[name].compute_field(model, scene, values)}
        scene = replace_for_object(scene, fields, which)
    return model.validate_scene(scene)


def is_adjustable(model: BaseModel, name: str) -> bool:
    """Return False if position sharing ties the factor `name` to the object's translation."""
    return not (model.settings.generator.position_sharing and name == "background_vertical")


def check_adjustable(model: BaseModel, name: str) -> None:
    """Raise `InputError` unless the factor `name` can be set independently in `model`."""
    require(
        is_adjustable(model, name),
        f"{name} follows the object, since generator.position_sharing=True. Use vertical.",
    )


def _parse_factor_values(name: str, value: Any) -> np.ndarray:
    try:
        values = np.array(value, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name}={value!r} must be a number, or one number per row.") from None
    require(
        values.ndim <= 1,
        f"{name} must be a number, or one number per row, but has shape {values.shape}.",
    )
    return values


def _broadcast_scene(scene: Scene, name: str, value_count: int) -> Scene:
    """Repeat a batch of one to match the `value_count` values of the factor `name`."""
    can_broadcast = value_count in (1, len(scene)) or (len(scene) == 1 and value_count > 0)
    require(
        can_broadcast,
        f"{name} has {value_count} values for {len(scene)} rows. Pass one value, or one per row.",
    )
    return scene[np.zeros(value_count, int)] if value_count > len(scene) else scene


def resolve_object_index(scene: Scene, which: int | None) -> int:
    """Validate and return `which`, or return the last object's index if it is None."""
    object_count = scene.objects or 1
    if which is not None:
        check_integer("object", which, minimum=0, maximum=object_count - 1)
    return object_count - 1 if which is None else which


def replace_for_object(scene: Scene, fields: dict[str, Any], which: int | None) -> Scene:
    """Replace `fields`. Per-object fields change only for object `which`, which becomes present."""
    index = resolve_object_index(scene, which)
    if scene.objects is None or not set(fields) & set(OBJECT_FIELDS):
        return scene.replace(**fields)
    is_selected = np.arange(scene.objects) == index
    original, changes = scene.arrays(), {}
    for name, value in (fields | {"present": True}).items():
        mask = is_selected.reshape(1, -1, *[1] * (original[name].ndim - 2))
        changes[name] = np.where(mask, value, original[name]) if name in OBJECT_FIELDS else value
    return scene.replace(**changes)


def get_latent(source: Scene, field: str, which: int | None) -> Any:
    """Return `field` of `source`, with any object axis reduced to length 1.

    The object is `which`, or the last one if `which` is None or too large.
    """
    latent = getattr(source, field)
    if source.objects is None or field not in OBJECT_FIELDS:
        return latent
    index = -1 if which is None else min(which, source.objects - 1)
    return latent[:, index][:, None]


def resolve_latent_source(model: BaseModel, source: LatentSource) -> Scene:
    """Return the scene that `source` refers to.

    Raises:
        InputError: `source` is malformed or out of range, or its scene is invalid for `model`.
    """
    if isinstance(source, Scene):
        return model.validate_scene(source)
    match = re.fullmatch(r"(.*?)(?::(\d{1,10}))?", str(source).strip(), re.DOTALL)
    assert match
    seed_or_path, index = match[1], int(match[2] or 0)
    if re.fullmatch(r"[-+]?\d{1,20}", seed_or_path):
        return model.sample(int(seed_or_path), first=index)
    require(
        seed_or_path.lower().endswith(".json"),
        f"{source!r} does not specify a latent. Pass a seed, as in 3, or 3:5 for its row 5, or a "
        "scene file, as in cat.json.",
    )
    scenes = load_validated_scenes(model, seed_or_path)
    require(
        index < len(scenes),
        f"{seed_or_path} has no row {index}: its last row is {len(scenes) - 1}.",
    )
    return scenes[index]


def load_validated_scenes(model: BaseModel, path: PathLike) -> Scene:
    """Load a scene file, and raise `InputError` unless `model` can render its scenes."""
    scene = load_scene(path)
    with add_error_context(f"{path} is incompatible with this model:"):
        return model.validate_scene(scene)


def describe_out_of_range_factors(model: BaseModel, scene: Scene) -> list[str]:
    """Return one sentence for each factor of `scene` that is outside its trained range."""
    notes = []
    for name, factor in FACTORS.items():
        if is_adjustable(model, name) and factor.is_out_of_range(model, factor.read(model, scene)):
            low, high = map(factor.format_value, factor.get_trained_range(model))
            range_text = f"at {low}" if low == high else f"on {low} to {high}"
            notes.append(f"{name} was trained {range_text} only.")
    return notes
