"""Rasterization of COCO segmentations and labelme shapes, pixel for pixel as those tools do it.

Malformed input raises `InputError`, or `ValueError`, `TypeError` or `LookupError` from a lookup.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from PIL import Image, ImageDraw

from gan_core.data.images import decoding
from gan_core.errors import InputError, require

JsonObject = Mapping[str, Any]
ShapeIndices = Int[np.ndarray, "height width"]  # 1 + the index of the visible shape, or 0
_Runs = Int[np.ndarray, "runs 2"]  # start and stop offsets into the column-major image

MAX_COORDINATE = 2**17
MAX_PERIMETER = 2**20  # pixels
_COCO_SUBPIXELS = 5
_LABELME_LINE_WIDTH, _LABELME_POINT_RADIUS = 10, 5


def rasterize_coco(annotations: Sequence[JsonObject], height: int, width: int) -> ShapeIndices:
    """Rasterize one image's annotations. COCO has no depth order, so smaller ones are on top."""
    _check_size(height, width)
    runs = [_get_annotation_runs(annotation, height, width) for annotation in annotations]
    indices = np.zeros(height * width, np.int32)
    for index in sorted(range(len(runs)), key=lambda index: -np.diff(runs[index]).sum()):
        for start, stop in runs[index].tolist():
            indices[start:stop] = index + 1
    return indices.reshape(width, height).T


def rasterize_labelme(shapes: Sequence[JsonObject], height: int, width: int) -> ShapeIndices:
    """Rasterize one image's shapes. Later ones are on top."""
    _check_size(height, width)
    canvas = Image.new("I", (width, height))
    for value, shape in enumerate(shapes, start=1):
        _rasterize_shape(ImageDraw.Draw(canvas), shape, value)
    return np.asarray(canvas)


def _check_size(height: int, width: int) -> None:
    require(
        height > 0 and width > 0 and height * width <= decoding.MAX_PIXELS,
        f"the image size {width}x{height} must be 1 to {decoding.MAX_PIXELS:,} pixels",
    )


def _parse_points(coordinates: Sequence[float] | Sequence[Sequence[float]]) -> np.ndarray:
    points = np.asarray(coordinates, float).reshape(-1, 2)
    require(
        bool((np.abs(points) <= MAX_COORDINATE).all()),
        f"a coordinate is not a number from -{MAX_COORDINATE:,} to {MAX_COORDINATE:,}",
    )
    return points


def _get_annotation_runs(annotation: JsonObject, height: int, width: int) -> _Runs:
    segmentation = annotation.get("segmentation")
    if not segmentation:
        raise InputError(f"annotation {annotation.get('id')} has no segmentation, only a box")
    if isinstance(segmentation, list):
        return np.concatenate(
            [_get_polygon_runs(_parse_points(polygon), height, width) for polygon in segmentation]
        )
    counts = segmentation["counts"]
    lengths = np.array(_decode_counts(counts) if isinstance(counts, str) else counts, np.int64)
    require(
        list(segmentation["size"]) == [height, width]
        and lengths.sum() == height * width
        and bool((lengths >= 0).all()),
        f"the RLE of annotation {annotation.get('id')} does not cover a {width}x{height} image",
    )
    return lengths.cumsum()[: len(lengths) // 2 * 2].reshape(-1, 2)


def _decode_counts(text: str) -> list[int]:
    """Decode signed little-endian varints with 5 data bits per character, offset from "0".

    From the fourth on, each is a difference from the count two positions earlier.
    """
    counts: list[int] = []
    value = shift = 0
    for code in (ord(character) - ord("0") for character in text):
        value |= (code & 0b11111) << shift
        shift += 5
        require(shift < 64, "an RLE count is too large")
        if not code & 0b100000:
            signed_value = value - (1 << shift) if code & 0b10000 else value
            counts.append(signed_value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _get_polygon_runs(points: np.ndarray, height: int, width: int) -> _Runs:
    """Trace the edges on a subpixel grid, and pair their crossings of each column's center."""
    starts = np.trunc(points * _COCO_SUBPIXELS + 0.5)
    deltas = np.roll(starts, -1, axis=0) - starts
    major_deltas = deltas[np.arange(len(deltas)), np.abs(deltas).argmax(axis=1)]
    # Every edge is traced along its increasing major axis, which determines how ties round.
    is_reversed = major_deltas[:, None] < 0
    starts, deltas = starts + deltas * is_reversed, np.where(is_reversed, -deltas, deltas)
    step_counts = np.abs(major_deltas).astype(int)
    require(
        step_counts.sum() <= MAX_PERIMETER * _COCO_SUBPIXELS,
        f"a polygon's perimeter is over the limit of {MAX_PERIMETER:,} pixels",
    )
    edges = np.repeat(np.arange(len(starts)), step_counts)
    steps = np.arange(len(edges)) - (step_counts.cumsum() - step_counts)[edges]
    step_vectors = deltas[edges] / step_counts[edges, None]
    before, after = (
        (starts[edges] + step_vectors * (steps[:, None] + offset) + 0.5).astype(int)
        for offset in (0, 1)
    )
    x, y = np.minimum(before, after).T
    center = _COCO_SUBPIXELS // 2
    columns, phases = np.divmod(x, _COCO_SUBPIXELS)
    is_crossing = (before[:, 0] != after[:, 0]) & (phases == center)
    rows = ((y + center) // _COCO_SUBPIXELS).clip(0, height)
    offsets = (columns * height + rows)[is_crossing & (columns >= 0) & (columns < width)]
    return np.sort(offsets).reshape(-1, 2)


def _rasterize_shape(draw: ImageDraw.ImageDraw, shape: JsonObject, value: int) -> None:
    points = _parse_points(shape["points"])
    coordinates = points.ravel().tolist()
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle":
            draw.polygon(coordinates, fill=value)
        case "rectangle":
            draw.rectangle([*points.min(axis=0), *points.max(axis=0)], fill=value)
        case "circle" | "point" as shape_type:
            radius = math.dist(*points) if shape_type == "circle" else _LABELME_POINT_RADIUS
            draw.ellipse([*(points[0] - radius), *(points[0] + radius)], fill=value)
        case "line" | "linestrip":
            draw.line(coordinates, fill=value, width=_LABELME_LINE_WIDTH, joint="curve")
        case "mask":
            mask = np.asarray(decoding.open_image(base64.b64decode(shape["mask"]))) != 0
            draw.bitmap(points[0].round().tolist(), Image.fromarray(mask), fill=value)
        case shape_type:
            raise InputError(f"shape_type={shape_type!r} is not supported")
