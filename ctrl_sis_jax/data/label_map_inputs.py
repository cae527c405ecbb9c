"""Input label maps for generation, from a user's files or from the model's dataset."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.data import synthetic
from ctrl_sis_jax.data.size_limits import check_image_size
from gan_core.config.classes import Classes
from gan_core.config.schema import SegmentationDataConfig
from gan_core.data.datasets.segmentation_dataset import SegmentationFiles
from gan_core.data.images.file_sources import get_evenly_spaced_indices
from gan_core.data.labels import pairing
from gan_core.data.labels.label_reader import LabelReader, resize_label_map
from gan_core.data.labels.label_sources import LabelOptions, create_model_reader
from gan_core.errors import add_error_context, require
from gan_core.storage import gcs
from gan_core.storage.paths import is_path_available
from gan_core.types import LabelMap

_ENCODING_SAMPLE_COUNT = 64  # The number of training label maps that determine the encoding.

Size = tuple[int, int] | None  # Height and width. None keeps the size of the file.


class LabelMapInput(NamedTuple):
    """A validated label map that is read on demand."""

    name: str
    read: Callable[[], list[LabelMap]]  # Returns the label map, and its instance map if any.
    values: frozenset[int]  # The class values that occur in the label map.


class LabelMapFormat(NamedTuple):
    """A model's classes, and the user's options for reading label maps. None means unset."""

    classes: Classes
    palette: str | None = None
    void: int | None = None
    snap_colors: bool | None = None
    class_list: str | None = None
    label_encoding: str | None = None

    @property
    def options(self) -> LabelOptions:
        return LabelOptions(
            self.class_list, self.palette, self.void, self.snap_colors, self.label_encoding
        )


def _read_label_maps(
    files: tuple[pairing.File, ...], reader: LabelReader, size: Size
) -> list[LabelMap]:
    """Return a label map, and its instance map if `files` has one."""
    maps: list[LabelMap] = []
    for (name, read), map_reader in zip(files, (reader, LabelReader()), strict=False):
        with add_error_context(f"{name}:", "."):
            maps.append(map_reader(read()))
        require(maps[-1].shape == maps[0].shape, f"{name} and {files[0][0]} differ in size.")
    with add_error_context(f"{files[0][0]}:"):
        check_image_size(size or maps[0].shape)
    return [resize_label_map(ids, size) if size else ids for ids in maps]


def _load_input(
    name: str, files: tuple[pairing.File, ...], reader: LabelReader, size: Size
) -> LabelMapInput:
    """Validate the files now, so that errors occur early, but do not keep them in memory."""
    read = functools.partial(_read_label_maps, files, reader, size)
    return LabelMapInput(name, read, frozenset(np.unique(read()[0]).tolist()))


def load_from_files(
    labels: str, instances: str | None, label_format: LabelMapFormat, size: Size
) -> list[LabelMapInput]:
    """Validate a user's label maps, and print how they are decoded.

    Args:
        labels: The path of a label map, or of a directory or zip of label maps.
        instances: The path of their instance maps, if any.
        label_format: The decoding options and the model's classes, to which the class list of
            the label maps is matched by name.
        size: The height and width to which they are resized.

    Raises:
        InputError: A file is invalid or too large, or contains a class that the model lacks.
    """
    require(
        label_format.void is None or label_format.classes.void >= 0,
        "This model has no class for unlabelled pixels. Assign them to one of its classes.",
    )
    files_by_name = pairing.find_label_map_files(labels, instances)
    reader = create_model_reader(labels, label_format.options, label_format.classes)
    reader = reader.resolve_encoding([files[0] for files in files_by_name.values()])
    print(reader.describe())
    return [_load_input(name, files, reader, size) for name, files in files_by_name.items()]


def load_from_model_dataset(
    config: GanConfig, count: int, size: Size, options: LabelOptions | None = None
) -> list[LabelMapInput]:
    """Return `count` label maps of a model's dataset, from its validation split if it has one.

    Raises:
        InputError: The dataset is not available, or its classes no longer match the model's.
    """
    data_config = (options or LabelOptions()).apply(resolve_data_config(config, "--labels=MAP"))
    dataset = SegmentationFiles(data_config, config.classes)
    training = dataset.pairs.splits[pairing.TRAIN]
    validation = dataset.pairs.splits[pairing.VALIDATION]
    pairs = _subsample(validation or training, count)
    reader = dataset.resolve_reader(pairs + _subsample(training, _ENCODING_SAMPLE_COUNT))
    return [
        _load_input(PurePosixPath(files[1][0]).stem, files[1:], reader, size) for files in pairs
    ]


def _subsample[T](items: list[T], count: int) -> list[T]:
    return [items[index] for index in get_evenly_spaced_indices(len(items), count)]


def _is_relative_file(name: str) -> bool:
    """Return whether `name` is a relative path. A count or a benchmark name has no suffix."""
    return bool(Path(name).suffix) and not (gcs.is_gcs_path(name) or Path(name).is_absolute())


def resolve_data_config(config: GanConfig, suggested_flag: str) -> SegmentationDataConfig:
    """Return the data config that reads a model's dataset on this machine.

    Raises:
        InputError: The dataset is not available. The message suggests `suggested_flag`.
    """
    data = config.data
    path = Path(data.path)
    if _is_relative_file(data.classes) or _is_relative_file(data.palette):
        # An export or an older run cannot locate these files, but the model's classes were read
        # from them. A class count interprets the ids in the label maps as the model's.
        data = dataclasses.replace(data, classes=str(len(config.classes.names)), palette="")
    if is_path_available(data.path):
        return data
    is_synthetic = config.drawn_photos and path.name.startswith(synthetic.FILE_PREFIX)
    location = f" ({path})" if data.path else ""
    require(
        bool(is_synthetic),
        f"The model's dataset{location} is not available. Pass {suggested_flag}.",
    )
    archive_path = synthetic.get_synthetic_dataset(config.drawn_photos, config.size)
    return dataclasses.replace(data, path=str(archive_path))
