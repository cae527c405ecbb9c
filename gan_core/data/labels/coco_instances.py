"""COCO's instance maps. They are not published, so they are rasterized as in SPADE's code."""

import collections
import functools
import io
import json
import threading
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import numpy as np
from jaxtyping import Bool, Float

from gan_core.data.images.file_sources import Entry
from gan_core.data.images.layouts import INSTANCES, LABELS, TRAIN, VALIDATION, DatasetFile
from gan_core.data.labels.label_reader import LabelReader
from gan_core.errors import InputError

Polygon = Float[np.ndarray, "corners 2"]


def rasterize_polygon(
    polygon: Polygon, height: int, width: int
) -> Bool[np.ndarray, "height width"]:
    """Return the mask of the pixels that have an odd number of `polygon`'s edges to their left."""
    (x0, y0), (x1, y1) = polygon.T, np.roll(polygon, -1, axis=0).T
    pixel_rows = np.arange(height)[:, None]
    rows, edges = np.nonzero((y0 <= pixel_rows) != (y1 <= pixel_rows))
    crossings = x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    crossing_counts = np.zeros((height, width + 1), np.uint8)
    np.add.at(crossing_counts, (rows, np.ceil(crossings).clip(0, width).astype(int)), 1)
    return crossing_counts.cumsum(axis=1, dtype=np.uint8)[:, :-1] % 2 == 1


class _InstanceRasterizer:
    """Rasterizes the instance maps of one COCO annotation file."""

    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read = read
        self._lock = threading.Lock()  # The file is parsed once, when the first map is read.

    @functools.cached_property
    def _objects_by_image(self) -> dict[int, list[list[Polygon]]] | None:
        """Each object's polygons by image id, or None if the file is malformed."""
        objects_by_image = collections.defaultdict(list)
        try:
            for annotation in json.loads(self._read())["annotations"]:
                segmentation = annotation["segmentation"]
                if isinstance(segmentation, list):  # Crowd annotations are not polygons.
                    polygons = [np.reshape(points, (-1, 2)) - 1.0 for points in segmentation]
                    objects_by_image[annotation["image_id"]].append(polygons)
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        return objects_by_image

    def __call__(self, label_map: Entry) -> bytes:
        """Return an .npy file of `label_map` in which each object's pixels have its index.

        An index may equal the class of adjacent pixels. That loses an edge, as it does upstream.
        """
        with self._lock:
            if (objects_by_image := self._objects_by_image) is None:
                raise InputError("it does not contain COCO annotations")
        name, read = label_map
        ids = LabelReader()(read())
        image_id = int(PurePosixPath(name).stem)
        for index, polygons in enumerate(objects_by_image.get(image_id, [])):
            for polygon in polygons:
                ids[rasterize_polygon(polygon, *ids.shape)] = index % 256
        buffer = io.BytesIO()
        np.save(buffer, ids)
        return buffer.getvalue()


def create_instance_maps(
    files: Sequence[DatasetFile], json_files: Sequence[DatasetFile]
) -> list[DatasetFile]:
    """Return an instance map for each COCO label map among `files`, in splits that have none.

    Each map has the name of its JSON file, so that the dataset's fingerprint covers that file.
    """
    instance_maps = []
    for split, name in (
        (TRAIN, "instances_train2017.json"),
        (VALIDATION, "instances_val2017.json"),
    ):
        split_files = [file for file in files if (file.split or TRAIN) == split]
        label_maps = [file for file in split_files if file.role == LABELS]
        source = next((file for file in json_files if PurePosixPath(file.name).name == name), None)
        if (
            source is None
            or any(file.role == INSTANCES for file in split_files)
            or not all(PurePosixPath(file.name).stem.isdecimal() for file in label_maps)
        ):
            continue
        location, read = source.entry
        rasterizer = _InstanceRasterizer(read)
        instance_maps += [
            source._replace(
                entry=(location, functools.partial(rasterizer, label_map.entry)),
                role=INSTANCES,
                split=split,
                key=label_map.key,
            )
            for label_map in label_maps
        ]
    return instance_maps
