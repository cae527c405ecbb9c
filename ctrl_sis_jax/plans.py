"""Grid specifications: the latents and captions of the images generated for each label map."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrl_sis_jax.model import Model
from gan_core.config.schema import check_integer
from gan_core.errors import InputError, require

UNEDITED = "unedited"
DEFAULT_COUNT = 6
MAX_COUNT = 4096
SWEEP_FRAMES = 61
SWEEP_STRENGTH = 3.0


class GridRow(NamedTuple):
    """One row of images from one model."""

    title: str
    model: Model
    z: np.ndarray  # [columns, z_dim] or [columns, classes, z_dim]


class GridSpec(NamedTuple):
    """The rows of images that are generated for each label map."""

    columns: list[str]  # The caption of each column.
    rows: list[GridRow]
    classes: list[int]  # The indices of the named classes, which a label map should contain.
    label_map_caption: str = "labels"


class Edit(NamedTuple):
    """A shift of one class's latent along a direction."""

    name: str
    direction: int | None  # None means each direction in turn.
    strength: float

    @classmethod
    def parse(cls, text: str, strength: float = 1.0) -> "Edit":
        """Parse CLASS, CLASS:DIRECTION, CLASS:DIRECTION:STRENGTH or CLASS::STRENGTH.

        Args:
            text: The value of an `--edit` flag.
            strength: The strength to use if `text` has none.

        Raises:
            InputError: `text` has none of these forms.
        """
        match = re.fullmatch(r"([^:]+)(?::\s*(\d{0,9})\s*(?::(.+))?)?", text.strip())
        try:
            if match:
                if match[3]:
                    strength = float(match[3].replace("−", "-"))
                direction = int(match[2]) if match[2] else None
                return cls(match[1].strip(), direction, strength)
        except ValueError:
            pass
        raise InputError(
            f"{text!r} is not a valid edit. Use CLASS:DIRECTION or CLASS:DIRECTION:STRENGTH, "
            "such as sky:2:1.5."
        )

    def __str__(self) -> str:
        suffix = f" at {self.strength:g}" if self.strength != 1 else ""
        return f"{self.name} {self.direction}{suffix}"


def _sample_latents(model: Model, seed: int, count: int | None) -> np.ndarray:
    count = count or (DEFAULT_COUNT if model.z_dim else 1)
    check_integer("count", count, minimum=1, maximum=MAX_COUNT)
    require(
        model.z_dim > 0 or count == 1,
        f"This {model.title} takes no noise, so it generates one image per label map.",
    )
    return model.sample(seed, count)


def _get_class_indices(model: Model, edits: Sequence[Edit]) -> list[int]:
    return [model.classes.index_of(edit.name) for edit in edits]


def _apply_edits(model: Model, z: np.ndarray, edits: Sequence[Edit]) -> np.ndarray:
    indices = _get_class_indices(model, edits)
    require(len(set(indices)) == len(indices), "A class can have only one edit.")
    return model.edited(z, {edit.name: edit[1:] for edit in edits})  # type: ignore[misc]


def _prepend_zero_shift(shifts: np.ndarray) -> np.ndarray:
    return np.pad(shifts, ((1, 0), (0, 0), (0, 0)))


def create_sample_grid(
    model: Model, seed: int, count: int | None, resampled_classes: Sequence[str] = ()
) -> GridSpec:
    """Return one row of `count` latents.

    Args:
        model: The generator.
        seed: The seed of the latents.
        count: The number of columns. None means `DEFAULT_COUNT`, or 1 without noise input.
        resampled_classes: If not empty, only the latents of these classes vary between columns.
    """
    z = _sample_latents(model, seed, count)
    if resampled_classes:
        z = model.with_class_codes(z[0], resampled_classes, z)
    prefix = " and ".join(resampled_classes) or "code"
    columns = [f"{prefix} {index}" for index in range(len(z))] if model.z_dim else ["picture"]
    class_indices = [model.classes.index_of(name) for name in resampled_classes]
    return GridSpec(columns, [GridRow("", model, z)], class_indices)


def create_joint_edit_grid(
    model: Model, seed: int, count: int | None, edits: Sequence[Edit], *, before: bool
) -> GridSpec:
    """Return a row that applies all `edits` to `count` latents, below the unedited if `before`."""
    samples = create_sample_grid(model, seed, count)
    unedited_row = samples.rows[0]._replace(title=UNEDITED)
    title = ", ".join(map(str, edits))
    edited_row = GridRow(title, model, _apply_edits(model, unedited_row.z, edits))
    rows = [unedited_row, edited_row] if before else [edited_row]
    return GridSpec(samples.columns, rows, _get_class_indices(model, edits))


def create_directions_row(model: Model, class_index: int) -> GridRow:
    """Return the unedited latent and each direction, even if training never sampled the class."""
    shifts = _prepend_zero_shift(model.require_directions().compute_local_shifts(class_index))
    return GridRow(model.classes.get_name(class_index), model, model.sample()[:, None] + shifts)


def create_direction_grid(models: Sequence[Model], seed: int, edits: Sequence[Edit]) -> GridSpec:
    """Return a grid of all directions of one or two classes, for each of `models`.

    Args:
        models: The models to compare. They must have the same classes and `z_dim`.
        seed: The seed of the single latent.
        edits: One or two edits without a direction, and any edits to apply to every image. The
            last edit without a direction varies along the columns, and the other along the rows.
    """
    varying_edits = [edit for edit in edits if edit.direction is None]
    fixed_edits = [edit for edit in edits if edit.direction is not None]
    require(
        len(varying_edits) <= 2,
        "At most two classes can go through all of their directions at once.",
    )
    direction_count = min(model.require_directions().count for model in models)
    z = models[0].sample(seed)
    column_edits, *row_axes = (
        [edit._replace(direction=direction) for direction in range(direction_count)]
        for edit in reversed(varying_edits)
    )
    # The first row and the first column add no edit.
    edits_by_row: list[list[Edit]] = [[], *([edit] for axis in row_axes for edit in axis)]
    edits_by_column: list[list[Edit]] = [[], *([edit] for edit in column_edits)]
    rows = []
    for model in models:
        require(
            (model.classes, model.z_dim) == (models[0].classes, models[0].z_dim),
            "Models that are compared must have the same classes and z_dim.",
        )
        method_titles = [model.require_directions().title] if len(models) > 1 else []
        for row_edits in edits_by_row:
            shared_edits = [*fixed_edits, *row_edits]
            latents = [_apply_edits(model, z, shared_edits + extra) for extra in edits_by_column]
            title = ", ".join([*method_titles, *map(str, shared_edits)])
            rows.append(GridRow(title, model, np.concatenate(latents)))
    columns = [UNEDITED, *map(str, column_edits)]
    return GridSpec(columns, rows, _get_class_indices(models[0], edits))


def create_global_edit_grid(
    model: Model, seed: int, count: int | None, strength: float
) -> GridSpec:
    """Return one latent under `count` edits that each move every class in a random direction."""
    directions = model.require_directions()
    z = _sample_latents(model, seed, count)
    rng = np.random.default_rng(seed)
    direction_indices = rng.integers(directions.count, size=(len(z), model.classes.channels))
    shifts = _prepend_zero_shift(strength * directions.compute_global_shifts(direction_indices))
    columns = [UNEDITED, *(f"global {index}" for index in range(len(z)))]
    return GridSpec(columns, [GridRow("", model, z[0] + shifts)], [])


def create_strength_sweep(spec: GridSpec, z: np.ndarray) -> list[GridSpec]:
    """Return video frames that scale the shifts of `spec` by one period of a sine wave.

    Args:
        spec: The grid at a scale of 1. The amplitude is `SWEEP_STRENGTH`.
        z: The unedited latents, [1 or columns, z_dim].
    """
    scales = SWEEP_STRENGTH * np.sin(np.linspace(0, 2 * np.pi, SWEEP_FRAMES)[:-1])
    origin = z[:, None]
    return [
        spec._replace(
            label_map_caption=f"strength {scale:+.1f}",
            rows=[row._replace(z=origin + scale * (row.z - origin)) for row in spec.rows],
        )
        for scale in scales.tolist()
    ]
