"""Object positions for scenes with more objects than the model was trained with."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from gan_core.config.schema import check_choice, check_integer
from gan_core.errors import require
from giraffe_hd_jax.common.base_model import BaseModel
from giraffe_hd_jax.editing.factors import FACTORS
from giraffe_hd_jax.scene.config import MAX_OBJECTS

_VIEW_FRACTION = 0.85  # The "fit" layout fills this fraction of the view's width.
# Below this camera elevation, a row of objects on the ground would occlude the row behind it.
_MIN_GROUND_ELEVATION = 15.0


class Layout(NamedTuple):
    """Fixed object positions and one scale, as fractions of their trained ranges.

    A fraction outside [0, 1] extrapolates.
    """

    positions: list[tuple[float, float]]  # (depth, horizontal)
    scale: float = 0.0
    objects_per_step: int = 1


# The layouts of the GIRAFFE paper's figures.
LAYOUTS = {
    "cars": Layout(list(itertools.product((-0.7, 1.5), (-0.8, 0.5, 1.8))), scale=-1.0),
    "clevr6": Layout([(x, y) for y in (0, 0.5, 1) for x in (0.2, 0.8)]),
    "clevr10": Layout(
        [(x, y + gap) for y in (0, 0.8) for x in (0, 0.5, 1) for gap in (0, 0.4)],
        objects_per_step=2,
    ),
}


def compute_object_layout(
    model: BaseModel, layout: str, count: int | None
) -> tuple[dict[str, Any], list[int]]:
    """Arrange the objects for the control "add".

    Args:
        model: Provides the prior and the field of view.
        layout: "fit" for a grid that fills the view, or a key of `LAYOUTS`.
        count: The number of objects for "fit", 4 by default. It must be None for other layouts.

    Returns:
        The `Scene` fields that position all objects, and the number present at each step.

    Raises:
        InputError: `layout` is unknown, or `count` is invalid for it.
    """
    check_choice("layout", layout, ("fit", *LAYOUTS))
    if layout == "fit":
        count = count or 4
        check_integer("steps", count, minimum=1, maximum=MAX_OBJECTS)
        return _compute_grid_layout(model, count), list(range(1, count + 1))
    require(count is None, f"The {layout} layout has a fixed number of steps. Omit steps={count}.")
    positions, scale, objects_per_step = LAYOUTS[layout]
    prior = model.prior
    ranges = [FACTORS[name].get_sweep_range(model) for name in ("depth", "horizontal")]
    low, high = np.transpose(ranges)
    ground_positions = low + np.array(positions) * (high - low)
    height = prior.translation_min[2]
    fields = {
        "translation": np.pad(ground_positions, ((0, 0), (0, 1)), constant_values=height),
        "scale": prior.scale_min + scale * np.subtract(prior.scale_max, prior.scale_min),
        "rotation": sum(prior.rotation) / 2,
        "elevation": prior.elevation[1],
    }
    return fields, list(range(objects_per_step, len(positions) + 1, objects_per_step))


def _compute_grid_layout(model: BaseModel, count: int) -> dict[str, Any]:
    """Arrange `count` objects in a grid that fills the view, scaled so that no boxes overlap."""
    prior, column_count = model.prior, math.ceil(math.sqrt(count))
    half_angle = math.radians(model.settings.generator.field_of_view) / 2
    view_width = 2 * prior.distance * math.tan(half_angle)
    spacing = _VIEW_FRACTION * view_width / column_count
    rows, columns = np.divmod(np.arange(count, dtype=float), column_count)
    rows, columns = spacing * (rows - rows.max() / 2), spacing * (columns - columns.max() / 2)
    is_on_ground = min(prior.elevation) >= _MIN_GROUND_ELEVATION
    offsets = [rows, columns, 0 * rows] if is_on_ground else [0 * rows, columns, -rows]
    center = np.add(prior.translation_min, prior.translation_max) / 2
    scale_factor = min(spacing / (2 * max(prior.scale_min)), 1)
    return {
        "translation": center + np.transpose(offsets),
        "scale": np.multiply(prior.scale_min, scale_factor),
    }
