"""The text report and the preview grid that `launch.data` creates for a dataset."""

import numpy as np

from gan_core import media
from gan_core.config.classes import MAX_CLASSES, Classes, format_hex_color
from gan_core.data.datasets import segmentation_dataset
from gan_core.data.datasets.image_dataset import Dataset
from gan_core.data.datasets.segmentation_dataset import SegmentationDataset
from gan_core.data.datasets.tfds_cache import subsample_records
from gan_core.data.labels.label_reader import blend_overlay
from gan_core.types import Uint8Image

_PREVIEW_IMAGE_COUNT = 32
_PREVIEW_PAIR_COUNT = 12
_MAX_LISTED_SIZES = 4


def _describe_sizes(dataset: Dataset) -> str:
    listed_sizes = dataset.sizes[:_MAX_LISTED_SIZES]
    text = ", ".join(f"{width}×{height} ({count:,})" for width, height, count in listed_sizes)
    if unlisted_count := len(dataset.sizes) - len(listed_sizes):
        text += f" and {unlisted_count:,} more"
    return f"Sizes: {text}"


def create_image_report(dataset: Dataset, size: int) -> tuple[list[str], Uint8Image]:
    """Return the report's lines and a grid of images, for a dataset prepared at `size` pixels."""
    upscaled_count = sum(count for *sides, count in dataset.sizes if min(sides) < size)
    cropped_count = sum(count for width, height, count in dataset.sizes if width != height)
    noun = "images" if len(dataset) > 1 else "image"
    lines = [
        f"{len(dataset):,} {noun} in {dataset.origin} ({dataset.kind})",
        _describe_sizes(dataset),
        f"Cropped to the center square: {cropped_count:,}",
        f"Upscaled to {size} pixels: {upscaled_count:,}",
    ]
    records = subsample_records(dataset.records, _PREVIEW_IMAGE_COUNT)
    images = [record["image"] for record in records]
    return lines, media.grid(images, min(len(images), 8))


def create_segmentation_report(dataset: SegmentationDataset) -> tuple[list[str], Uint8Image]:
    """Return the report's lines and a grid of images, colorized label maps and overlays."""
    classes, values = dataset.classes, list(dataset.pixels)
    pixel_count = sum(dataset.pixels.values())
    lines = [
        *segmentation_dataset.describe_dataset(dataset),
        _describe_sizes(dataset),
        "Value    Share  Colour   Class",
    ]
    if classes is None:  # Each value in the label maps gets a generated color.
        palette = Classes.from_count(min(len(values), MAX_CLASSES)).palette
        colors, names = np.resize(palette, (len(values), 3)), [""] * len(values)
    else:
        indices = classes.indices(values)
        colors, names = classes.palette[indices], list(map(classes.get_name, indices))
    for value, color, name in zip(values, colors, names, strict=True):
        fraction = dataset.pixels[value] / pixel_count
        lines.append(f"{value:>5}  {fraction:>7.2%}  {format_hex_color(color)}  {name}".rstrip())
    if classes is None:
        lines.append("No class list was found. Training needs one: see docs/your-label-maps.md.")
    cells = []
    for record in subsample_records(dataset.records or dataset.validation, _PREVIEW_PAIR_COUNT):
        colorized = colors[np.searchsorted(values, record["labels"])]
        cells += [record["image"], colorized, blend_overlay(record["image"], colorized)]
    return lines, media.grid(cells, min(len(cells), 6))
