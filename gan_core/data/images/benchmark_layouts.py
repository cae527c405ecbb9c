"""Recognition of benchmark datasets, whose downloads include directories that are not read."""

import collections
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from gan_core.data.images import file_sources, layouts
from gan_core.data.images.layouts import INSTANCES, TEST, TRAIN, VALIDATION, DatasetFile
from gan_core.errors import add_error_context
from gan_core.storage.paths import as_path

# A label map with such a path holds the ids of the class list of that name.
_LABEL_MAP_PATTERNS = {
    "ade20k": r".*/(training|validation)/ADE_(train|val)_\d{8}\.png",
    "coco": r".*/(train|val)(2017|_label)/\d{12}\.png",
    "cityscapes": r".*_gtFine_labelIds\.png",
}


class _Layout(NamedTuple):
    """Patterns for the ends of absolute paths."""

    images: str
    label_maps: str


_LAYOUTS = (
    _Layout(
        r"/images/(training|validation)/ADE_(train|val)_\d{8}\.jpg",
        r"/annotations/(training|validation)/ADE_(train|val)_\d{8}\.png",
    ),
    _Layout(
        r"/(train|val)(2017|_img)/\d{12}\.jpg",
        r"/(train|val)(2017|_label)/\d{12}\.png",
    ),
    _Layout(
        r"/leftImg8bit/(train|val)/[^/]+/[^/]+_leftImg8bit\.\w+",
        r"/gtFine/(train|val)/[^/]+/[^/]+_gtFine_(label(Train)?Ids|instanceIds)\.png",
    ),
)


def get_benchmark_name(label_map: DatasetFile) -> str:
    """Return the name of the benchmark whose class ids `label_map` holds, or ""."""
    return layouts.find_matching_key(_LABEL_MAP_PATTERNS, label_map.path) or ""


def select_benchmark_files(files: Sequence[DatasetFile]) -> list[DatasetFile]:
    """Return only a benchmark's own files if `files` has its layout, and otherwise all of them.

    In both cases, Cityscapes' labelTrainIds maps are kept only if there are no labelIds maps.
    """
    if any(file.name.endswith("_gtFine_labelIds.png") for file in files):
        files = [file for file in files if not file.name.endswith("_gtFine_labelTrainIds.png")]
    paths = [file.path for file in files]
    for layout in _LAYOUTS:
        image_pattern, label_map_pattern = (re.compile(f"{pattern}$") for pattern in layout)
        if any(map(label_map_pattern.search, paths)) and any(map(image_pattern.search, paths)):
            return [
                file
                for file, path in zip(files, paths, strict=True)
                if image_pattern.search(path)
                or label_map_pattern.search(path)
                or file.role == INSTANCES
            ]
    return list(files)


class VocSplits(NamedTuple):
    """The result of Pascal VOC's split lists."""

    splits: dict[str, str | None]  # by the path of each image in JPEGImages; None if unlisted
    has_training_list: bool
    missing_images: list[str]  # listed for training or validation, but not in JPEGImages


def read_voc_splits(images: Sequence[DatasetFile]) -> VocSplits:
    """Read ImageSets/Segmentation beside each JPEGImages directory that contains `images`."""
    images_by_root = collections.defaultdict[str, dict[str, str]](dict)
    for image in images:
        root, separator, name = image.path.rpartition("/JPEGImages/")
        if separator:
            images_by_root[root][image.path] = layouts.get_stem(name)
    splits: dict[str, str | None] = {}
    has_training_list, missing_images = False, []
    for root, stems in images_by_root.items():
        listed_splits = _read_split_lists(f"{root}/ImageSets/Segmentation")
        splits |= {path: listed_splits.get(stem) for path, stem in stems.items()}
        has_training_list |= TRAIN in listed_splits.values()
        missing_images += [
            f"{root}/JPEGImages/{stem}"
            for stem in sorted(listed_splits.keys() - stems.values())
            if listed_splits[stem] != TEST
        ]
    return VocSplits(splits, has_training_list, missing_images)


def _read_split_lists(directory: str) -> dict[str, str]:
    """Return each listed stem's split. An image that is also held out is not for training."""
    if not file_sources.is_existing_path(as_path(directory)):
        return {}
    stems = collections.defaultdict[str, list[str]](list)
    for name, read in file_sources.open_tree(as_path(directory)).readers.items():
        list_name, extension = posixpath.splitext(name.lower())
        if extension == ".txt":
            with add_error_context(f"{directory}/{name}:", "."):
                lines = read().decode("utf-8-sig", errors="replace").splitlines()
            stems[list_name] = [layouts.normalize_name(line.strip()) for line in lines]
    lists = {
        TRAIN: stems["train"] or stems["training"] or stems["trainval"],
        TEST: stems["test"],
        VALIDATION: stems["val"] + stems["valid"] + stems["validation"],
    }
    return {stem: split for split, listed in lists.items() for stem in listed if stem}
