"""Images with label maps as a cached TFDS dataset, which is validated and prepared once."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from gan_core.config.classes import MAX_VALUE, Classes
from gan_core.config.schema import SegmentationDataConfig
from gan_core.data.datasets import tfds_cache
from gan_core.data.datasets.image_dataset import Dataset
from gan_core.data.images import decoding, image_reader
from gan_core.data.images.scan import DatasetScanner, LoadResult
from gan_core.data.labels import pairing
from gan_core.data.labels.class_discovery import find_classes
from gan_core.data.labels.class_list import read_classes
from gan_core.data.labels.class_matching import describe_renumbering
from gan_core.data.labels.label_digest import get_digest_suffix
from gan_core.data.labels.label_encoding import AUTO, INDICES
from gan_core.data.labels.label_reader import LabelReader, resize_label_map
from gan_core.data.labels.label_sources import create_reader, find_file_classes
from gan_core.data.labels.pairing import TRAIN, VALIDATION, File
from gan_core.errors import InputError, add_error_context, require
from gan_core.types import LabelMap

VERSION = 2  # Increment it when the same files would produce different records.
# Cached messages refer to a file by its index, so that they remain valid after a rename.
_FILE_REFERENCE = re.compile(r"\0(\w+):(\d+):(\d+)\0")
_MAX_LISTED_CLASSES = 8


@dataclasses.dataclass(frozen=True)
class SegmentationDataset(Dataset):
    """A prepared dataset whose records have "image", "labels" and optionally "instances".

    "labels" contains class values, as in the files, and not class indices.

    Attributes:
        records: The training records, upscaled by `data.enlarge` for the random crop.
        validation: The validation records, at the final size.
        classes: The classes, or None if the dataset has no class list.
        pixels: The pixel count of each value, in the label maps at their original size.
        white_is_one: Whether the label maps store two classes as 0 and 255.
        reader: The reader, with the encoding that the label maps were read in.
        snapped_pixel_count: The number of pixels that were assigned the nearest class color.
        exclusions: Lines that describe the excluded files.
    """

    validation: Any
    classes: Classes | None
    pixels: dict[int, int]
    white_is_one: bool
    reader: LabelReader
    snapped_pixel_count: int
    exclusions: tuple[str, ...]


class _Example(NamedTuple):
    record: dict[str, Any]
    pixel_counts: dict[int, int]
    snapped_pixel_count: int
    white_is_one: bool


class SegmentationFiles:
    """A dataset's file pairs and classes. Creating it is fast, because no image is opened.

    Args:
        data: The dataset's paths, and how its label maps are read.
        classes: A model's classes. The dataset's own class list is matched to them by name, and
            the records get the model's values. By default, the records get the dataset's values.
    """

    def __init__(self, data: SegmentationDataConfig, classes: Classes | None = None) -> None:
        self.data, self.origin = data, image_reader.resolve_dataset_path(data.path)
        self.pairs = pairing.find_segmentation_pairs(
            data.path, data.labels, instances=data.instance_edges
        )
        file_classes: Classes | None
        if self.pairs.class_names:  # The maps are rasterized polygons, which name their classes.
            file_classes = read_classes(Classes(self.pairs.class_names))
            default = read_classes(file_classes, data.palette or None, data.void)
            self.classes = classes or (find_classes(data, "") if data.classes else default)
            data = dataclasses.replace(data, label_encoding=INDICES)
        else:
            file_classes = find_file_classes(data, self.pairs.benchmark, classes)
            self.classes = classes or file_classes
            if self.pairs.benchmark and data.label_encoding == AUTO and not data.palette:
                data = dataclasses.replace(data, label_encoding=INDICES)
        self.reader = create_reader(data, file_classes, self.classes)
        if file_classes and classes and not data.renumber:
            # Either the dataset changed after training, or its list was then read differently.
            change = describe_renumbering(file_classes, classes)
            require(
                not change,
                f"The class list of {data.path} differs from the model's: {change}. If the label "
                f"maps have the model's ids, give classes={len(classes.names)}. To match them by "
                "name, give --classes=FILE, or --config.data.renumber=True for training.",
            )

    def resolve_reader(self, pairs: Sequence[tuple[File, ...]]) -> LabelReader:
        """Return the reader with the encoding of these pairs' label maps."""
        return self.reader.resolve_encoding([files[1] for files in pairs])

    def prepare(
        self, size: tuple[int, int], skip_option: str = "--config.data.skip_broken=True"
    ) -> SegmentationDataset:
        """Check and convert the pairs, or reuse the cached records of the same files.

        Args:
            size: The height and width of the validation records.
            skip_option: How the user would set `skip_broken`, for the error message.

        Raises:
            InputError: A pair is corrupt, or the label maps have no single encoding.
        """
        data, pairs = self.data, self.pairs
        preprocessing = (VERSION, decoding.VERSION, data.enlarge, data.instance_edges, self.reader)
        split_sizes = {split: len(files) for split, files in pairs.splits.items()}
        directory, metadata = tfds_cache.get_cached_dataset(
            f"labelled-{size[1]}x{size[0]}-{data.encoding}",
            (preprocessing, pairs.benchmark, split_sizes, pairs.fingerprint),
            functools.partial(self._write_records, size),
        )
        counts = metadata["counts"]
        corrupt_files = [
            _FILE_REFERENCE.sub(self._get_file_name, text) for text in metadata["broken"]
        ]
        valid_count = sum(counts.values())
        image_reader.check_corrupt_files(
            data.path, corrupt_files, valid_count, data.skip_broken, skip_option, "pairs"
        )
        splits = {
            split: tfds_cache.open_records(directory, split) for split in counts if counts[split]
        }
        return SegmentationDataset(
            records=splits.get(TRAIN, []),
            origin=self.origin,
            directory=directory,
            kind=pairs.benchmark or "labelled",
            digest=metadata["digest"],
            sizes=metadata["sizes"],
            corrupt_files=corrupt_files,
            validation=splits.get(VALIDATION, []),
            classes=self.classes,
            pixels=dict(sorted((int(value), count) for value, count in metadata["pixels"].items())),
            white_is_one=metadata["white_is_one"],
            reader=dataclasses.replace(self.reader, encoding=metadata["label_encoding"]),
            snapped_pixel_count=metadata["snapped_pixel_count"],
            exclusions=pairs.exclusions,
        )

    def _get_file_name(self, reference: re.Match[str]) -> str:
        split, pair_index, file_index = reference.groups()
        return self.pairs.splits[split][int(pair_index)][int(file_index)][0]

    def _get_referenced_pairs(self, split: str) -> list[tuple[File, ...]]:
        """Return the split's pairs, with a `_FILE_REFERENCE` in place of each file's name."""
        return [
            tuple(
                (f"\0{split}:{pair_index}:{file_index}\0", read)
                for file_index, (_, read) in enumerate(files)
            )
            for pair_index, files in enumerate(self.pairs.splits[split])
        ]

    def _write_records(self, size: tuple[int, int], directory: Path) -> tfds_cache.Metadata:
        reader = self.resolve_reader(self.pairs.splits[TRAIN] + self.pairs.splits[VALIDATION])
        scanner = DatasetScanner()
        pixel_counts = collections.Counter[int]()
        pair_counts = {TRAIN: 0, VALIDATION: 0}
        assumptions = {"snapped_pixel_count": 0, "white_is_one": False}

        def generate_records(split: str, scale: float) -> Iterator[dict[str, Any]]:
            pairs = self._get_referenced_pairs(split)
            scaled_size = (round(size[0] * scale), round(size[1] * scale))
            load = functools.partial(self._load_pair, reader, scaled_size)
            for example in scanner.load_files(
                load, pairs, desc=f"Reading {split} pairs", total=len(pairs)
            ):
                pixel_counts.update(example.pixel_counts)
                pair_counts[split] += 1
                assumptions["snapped_pixel_count"] += example.snapped_pixel_count
                assumptions["white_is_one"] |= example.white_is_one
                yield example.record

        def create_id_feature(dtype: type) -> Any:
            return tfds_cache.features.Tensor(shape=(None, None), dtype=dtype, encoding="zlib")

        image_feature = tfds_cache.features.Image(
            shape=(None, None, 3), encoding_format=self.data.encoding
        )
        fields = {"image": image_feature, "labels": create_id_feature(np.uint16)}
        if self.data.instance_edges:
            fields["instances"] = create_id_feature(np.int32)
        scales = {TRAIN: self.data.enlarge, VALIDATION: 1}
        splits = {split: generate_records(split, scale) for split, scale in scales.items()}
        tfds_cache.write_records(directory, "labelled_photos", fields, splits)
        totals = {"counts": pair_counts, "pixels": pixel_counts, "label_encoding": reader.encoding}
        return scanner.metadata | assumptions | totals

    def _load_pair(
        self, reader: LabelReader, size: tuple[int, int], files: tuple[File, ...]
    ) -> LoadResult[_Example]:
        digest = hashlib.sha256()

        @contextlib.contextmanager
        def read_file(file: File) -> Iterator[bytes]:
            with add_error_context(f"{file[0]}:"):
                data = file[1]()
                digest.update(data)
                yield data

        def resize_map(ids: LabelMap) -> LabelMap:
            _check_map_size(ids, image.size, files[0][0], image_data)
            return resize_label_map(ids, size)

        with read_file(files[0]) as image_data:
            # The benchmark datasets were labeled without regard to the EXIF orientation.
            image = decoding.decode_image(image_data, upright=not self.pairs.benchmark)
        resized_image = image.resize(size[::-1], Image.Resampling.BICUBIC)
        record: dict[str, Any] = {"image": decoding.encode_image(resized_image, self.data.encoding)}
        with read_file(files[1]) as data:
            result = reader.read(data)
            record["labels"] = resize_map(result.labels).astype("u2")
            require(
                result.values.min() >= 0 and result.values.max() <= MAX_VALUE,
                f"its values must be from 0 to {MAX_VALUE}. With a class list, -1 is read as void",
            )
            digest.update(get_digest_suffix(result, reader))
        for file in files[2:]:
            with read_file(file) as data:
                record["instances"] = resize_map(LabelReader()(data))
        counts, snapped_count = result.pixel_counts, result.snapped_pixel_count
        example = _Example(record, counts, snapped_count, result.white_is_one)
        return digest.digest(), image.size, example


def _is_downscaled(map_size: tuple[int, int], image_size: tuple[int, int]) -> bool:
    """Return whether the map has the image's size, or a smaller one with the same aspect ratio."""
    (map_width, map_height), (width, height) = map_size, image_size
    is_smaller = map_width < width and map_height < height
    # Each side of the map may have been rounded by less than a pixel.
    has_same_ratio = abs(map_width * height - map_height * width) < max(width, height)
    return map_size == image_size or (is_smaller and has_same_ratio)


def _check_map_size(
    ids: LabelMap, image_size: tuple[int, int], image_name: str, image_data: bytes
) -> None:
    map_size = (ids.shape[1], ids.shape[0])
    if _is_downscaled(map_size, image_size):
        return
    sizes = (
        f"it is {map_size[0]}x{map_size[1]}, and {image_name} is {image_size[0]}x{image_size[1]}"
    )
    stored_size = decoding.decode_image(image_data, upright=False).size
    if _is_downscaled(map_size, stored_size):
        raise InputError(
            f"{sizes} after rotation by its EXIF orientation tag. The map fits the stored pixels. "
            "Remove that tag from the images (exiftool -Orientation= FILE), or rotate the maps too"
        )
    raise InputError(sizes)


def center_crop_record(record: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """Crop each array of a training record to the central (height, width) `size`.

    A validation record already has that size, so it is unchanged.
    """
    stored_shape = record["labels"].shape
    top, left = ((stored - final) // 2 for stored, final in zip(stored_shape, size, strict=True))
    return {
        name: array[top : top + size[0], left : left + size[1]] for name, array in record.items()
    }


def select_preview_records(
    dataset: SegmentationDataset, count: int, size: tuple[int, int]
) -> tuple[dict[str, Any], ...]:
    """Return at most `count` evenly spaced records, cropped to the (height, width) `size`.

    They come from the validation split if there is one, and otherwise from the training split.
    """
    records = tfds_cache.subsample_records(dataset.validation or dataset.records, count)
    return tuple(center_crop_record(record, size) for record in records)


def describe_dataset(dataset: SegmentationDataset) -> list[str]:
    """Return lines on the dataset's size and on the assumptions made about its label values."""
    classes = dataset.classes
    counts = f"{len(dataset):,} training and {len(dataset.validation):,} validation pairs"
    lines = [f"{counts} from {dataset.origin} ({dataset.kind})", *dataset.exclusions]
    lines.append(dataset.reader.describe())
    if classes is None:
        return lines
    void = f"{classes.void} ({classes.get_name(classes.void_index)})" if classes.void >= 0 else ""
    lines.append(f"{sum(map(bool, classes.names)):,} classes. Void value: {void or 'none'}")
    if dataset.white_is_one:
        name = (dataset.reader.classes or classes).names[1]
        lines.append(f"The label maps contain 0 and 255, and 255 is read as class 1 ({name}).")
    if dataset.snapped_pixel_count:
        lines.append(f"{dataset.snapped_pixel_count:,} pixels got the nearest class color.")
    absent_names = [
        name for value, name in enumerate(classes.names) if name and value not in dataset.pixels
    ]
    if absent_names:
        listing = ", ".join(absent_names[:_MAX_LISTED_CLASSES])
        if len(absent_names) > _MAX_LISTED_CLASSES:
            listing += f" and {len(absent_names) - _MAX_LISTED_CLASSES:,} more"
        lines.append(f"Classes in no label map: {listing}")
    return lines
