"""Mutual background similarity (MBS): how much of the background changes with the object."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from eval.metrics.report import MetricResult
from gan_core import media
from gan_core.reporting import captions
from gan_core.runtime import distributed
from gan_core.types import Images, Uint8Image

THRESHOLD = 1 / 255
GRID_ROW_COUNT = 8
_COLUMN_CAPTIONS = (
    "picture",
    "other object",
    "first mask",
    "second mask",
    "16x difference",
    "changed",
)
_OBJECT_COLOR, _CHANGED_COLOR = (0.45, 0.45, 0.45), (0.85, 0.1, 0.1)

ImagePairs = Float[np.ndarray, "count 2 height width 3"]  # in [0, 1], not quantized
ObjectMaskPairs = Bool[np.ndarray, "count 2 height width"]  # True on the object


class Comparison(NamedTuple):
    """The background pixels of image pairs."""

    common: Bool[np.ndarray, "count height width"]  # background in both images
    changed: Bool[np.ndarray, "count height width"]  # common, and different in color

    @property
    def scores(self) -> Float[np.ndarray, " count"]:
        """The changed percentage of each pair's common background, or 0 if it has none."""
        return 100 * self.changed.sum(axis=(1, 2)) / np.maximum(self.common.sum(axis=(1, 2)), 1)


def _compute_absolute_difference(images: ImagePairs) -> Images:
    difference = images[:, 0] - images[:, 1]
    return np.abs(difference)


def compare_backgrounds(images: ImagePairs, object_masks: ObjectMaskPairs) -> Comparison:
    """Find each pair's common background, and where any channel differs by `THRESHOLD` or more."""
    common = ~(object_masks[:, 0] | object_masks[:, 1])
    is_different = _compute_absolute_difference(images) >= THRESHOLD
    return Comparison(common, common & is_different.any(-1))


def compute_mbs(batches: Iterable[tuple[ImagePairs, ObjectMaskPairs]]) -> MetricResult:
    """Return MBS in percent, where lower is better, and an image grid of the first pairs.

    A pair without common background would score a perfect 0, so it is excluded and counted in the
    protocol. The value is None if every pair is excluded.

    Args:
        batches: This process's image pairs, each batch with its object masks.
    """
    score_sum, common_fraction_sum = 0.0, 0.0
    pair_count, valid_pair_count, empty_mask_count = 0, 0, 0
    rows: list[np.ndarray] = []
    for images, object_masks in batches:
        comparison = compare_backgrounds(images, object_masks)
        score_sum += comparison.scores.sum()
        pair_count += len(images)
        valid_pair_count += int(comparison.common.any(axis=(1, 2)).sum())
        common_fraction_sum += comparison.common.mean(axis=(1, 2)).sum()
        empty_mask_count += int((~object_masks.any(axis=(2, 3))).sum())
        remaining_row_count = GRID_ROW_COUNT - len(rows)
        rows.extend(
            _render_grid_rows(images[:remaining_row_count], object_masks[:remaining_row_count])
        )
    sums = distributed.all_reduce_sum(
        float(score_sum), pair_count, valid_pair_count, float(common_fraction_sum), empty_mask_count
    )
    score_sum, pair_count, valid_pair_count, common_fraction_sum, empty_mask_count = sums
    rows = [row for shard in distributed.all_gather(rows) for row in shard][:GRID_ROW_COUNT]
    protocol = {
        "pairs": pair_count,
        "pairs_without_common_background": pair_count - valid_pair_count,
        "pictures_without_an_object": empty_mask_count,
        "common_background": float(common_fraction_sum / pair_count),
    }
    return MetricResult(
        float(score_sum / valid_pair_count) if valid_pair_count else None,
        protocol,
        _render_image_grid(np.stack(rows)),
    )


def _render_grid_rows(images: ImagePairs, object_masks: ObjectMaskPairs) -> np.ndarray:
    common, changed = (mask[..., None] for mask in compare_backgrounds(images, object_masks))
    difference = np.where(common, 16 * _compute_absolute_difference(images), _OBJECT_COLOR)
    change_map = np.where(common, np.where(changed, _CHANGED_COLOR, 1.0), _OBJECT_COLOR)
    masks = np.broadcast_to(object_masks[..., None], images.shape)
    return media.to_uint8(np.concatenate([images, masks, np.stack([difference, change_map], 1)], 1))


def _render_image_grid(rows: np.ndarray) -> Uint8Image:
    cells = media.enlarge(
        rows.reshape(-1, *rows.shape[2:]), captions.compute_zoom_factor(rows.shape[3])
    )
    font_size = captions.compute_font_size(cells.shape[2])
    return captions.add_column_captions(
        media.grid(cells, len(_COLUMN_CAPTIONS)), _COLUMN_CAPTIONS, font_size
    )
