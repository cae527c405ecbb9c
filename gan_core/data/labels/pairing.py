"""Images paired with label maps, within one dataset or across several paths."""

import collections
import dataclasses
import functools
import itertools
import os
import posixpath
from collections.abc import Sequence

from gan_core.data.images import benchmark_layouts, file_sources, image_reader, layouts
from gan_core.data.images.layouts import IMAGE, INSTANCES, LABELS, TEST, DatasetFile
from gan_core.data.images.layouts import TRAIN as TRAIN
from gan_core.data.images.layouts import VALIDATION as VALIDATION
from gan_core.data.labels import coco_instances, json_annotations
from gan_core.data.labels.name_matching import (
    check_all_matched,
    index_files,
    match_files,
    remove_role_suffixes,
)
from gan_core.errors import require
from gan_core.storage.paths import PathLike, compute_cache_key

File = file_sources.Entry  # the location for messages, and a function that reads the content
_Example = tuple[DatasetFile, ...]  # an image, its label map, and optionally its instance map
_MIN_LABEL_MAP_FRACTION = 0.2  # A few ordinary images may be named like label maps.


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The training and validation examples of a segmentation dataset."""

    examples: dict[str, list[_Example]]  # by split
    benchmark: str  # the benchmark whose class ids the label maps hold, or ""
    class_names: tuple[str, ...] = ()  # by id, when the maps are rasterized from JSON annotations
    exclusions: tuple[str, ...] = ()  # lines that describe the files that were excluded

    @functools.cached_property
    def splits(self) -> dict[str, list[tuple[File, ...]]]:
        """Each split's examples: an image, its label map, and its instance map if requested."""
        return {
            split: [tuple(file.entry for file in example) for example in examples]
            for split, examples in self.examples.items()
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the examples' relative names and content, whatever their location."""
        names_by_tree = collections.defaultdict[file_sources.FileTree, set[str]](set)
        names = collections.defaultdict(list)
        for split, examples in self.examples.items():
            for file in itertools.chain.from_iterable(examples):
                names[split].append(file.name)
                names_by_tree[file.tree].add(file.name)
        fingerprints = [
            tree.compute_fingerprint(sorted(tree_names))
            for tree, tree_names in names_by_tree.items()
        ]
        return compute_cache_key((dict(names), fingerprints, self.benchmark, self.class_names))


def _list_files(path: PathLike, *, arrays: bool) -> tuple[list[DatasetFile], list[DatasetFile]]:
    """Return the image files (and with `arrays`, the .npy files) of `path`, and its JSON files."""
    root = image_reader.resolve_dataset_path(path)
    require(not image_reader.is_database(root), f"{path} has no names to pair its files by.")
    tree = file_sources.open_tree(root)
    image_names = tree.get_image_names(arrays=arrays)
    json_names = [name for name in tree.readers if name.lower().endswith(".json")]
    image_reader.check_has_images(root, len(image_names) + len(json_names))
    return (
        layouts.parse_names(tree, image_names, os.fspath(path)),
        layouts.parse_names(tree, json_names, os.fspath(path)),
    )


def _list_image_files(path: PathLike, *, arrays: bool = False) -> list[DatasetFile]:
    files = _list_files(path, arrays=arrays)[0]
    image_reader.check_has_images(image_reader.resolve_dataset_path(path), len(files))
    return files


def pair_files(paths: Sequence[PathLike]) -> list[tuple[File, ...]]:
    """Return the files of `paths` that share a name, whatever its extension and letter case.

    Raises:
        InputError: A file has no partner.
    """
    groups = [
        index_files((layouts.get_stem(file.name), file) for file in _list_image_files(path))
        for path in paths
    ]
    matches, unmatched_files = match_files(groups, match_single_files=True)
    check_all_matched(unmatched_files)
    return [tuple(file.entry for file in match) for match in matches]


def find_segmentation_pairs(
    path: PathLike, labels: PathLike = "", *, instances: bool = False
) -> Pairs:
    """Return a dataset's images paired with their label maps. Without splits, all are for training.

    Args:
        path: A directory or zip with the images and, unless `labels` is given, their annotations.
        labels: The label maps or JSON annotations, as a directory, a zip or a single file.
        instances: Whether each example includes an instance map.

    Raises:
        InputError: There are no pairs, or a file has no partner.
    """
    files, json_files = _list_files(path, arrays=not labels)
    label_maps: list[DatasetFile] = []
    annotation_files = json_files
    if labels:
        labels_root = image_reader.resolve_dataset_path(labels)
        require(
            labels_root != image_reader.resolve_dataset_path(path),
            f"{path} is given for both the images and the label maps.",
        )
        if labels_root.is_relative_to(image_reader.resolve_dataset_path(path)):
            files = [file for file in files if not f"{file.path}/".startswith(f"{labels_root}/")]
        label_maps, annotation_files = _list_files(labels, arrays=True)
        json_files = json_files + annotation_files
    images = layouts.remove_annotations(files)

    annotated = None
    if not (label_maps if labels else _has_label_maps(files, images)):
        annotated = json_annotations.match_annotations(
            layouts.infer_sibling_splits(images), layouts.infer_sibling_splits(annotation_files)
        )
    examples: list[tuple[DatasetFile, ...]]
    if annotated:
        examples = [example if instances else example[:2] for example in annotated.examples]
    else:
        if labels:
            candidates = layouts.infer_roles(images, IMAGE)
            candidates += layouts.infer_roles(label_maps, LABELS)
            candidates = benchmark_layouts.select_benchmark_files(candidates)
        else:
            candidates = layouts.infer_roles(benchmark_layouts.select_benchmark_files(files))
        candidates = layouts.infer_sibling_splits(candidates)
        if instances:
            candidates += coco_instances.create_instance_maps(candidates, json_files)
        _check_roles(path, candidates, instances)
        is_single_image = bool(labels) and len(files) == 1
        examples = _match_examples(candidates, instances, is_single_image)

    splits = {
        split: [example for example in examples if example[0].split == split]
        for split in (TRAIN, VALIDATION)
    }
    examples = splits[TRAIN] + splits[VALIDATION]
    require(bool(examples), f"{path} has no training or validation pairs.")
    exclusions = layouts.describe_exclusion(
        [image for image in images if image.role in (None, IMAGE)],
        [file for example in examples for file in example],
        "not in a training or validation pair",
    )
    return Pairs(
        splits,
        benchmark_layouts.get_benchmark_name(examples[0][1]),
        annotated.class_names if annotated else (),
        tuple(exclusions),
    )


def _has_label_maps(files: Sequence[DatasetFile], images: Sequence[DatasetFile]) -> bool:
    """Return whether any of `files` that is not among `images` is a label map."""
    image_names = {image.name for image in images}
    return any(
        file.role in (None, IMAGE, LABELS) and file.name not in image_names for file in files
    )


def _match_examples(
    files: Sequence[DatasetFile], instances: bool, is_single_image: bool
) -> list[_Example]:
    """Match `files` within each split. Each example's image has its final split."""
    roles = (IMAGE, LABELS, INSTANCES) if instances else (IMAGE, LABELS)
    examples, unmatched_files = [], []
    for split in (TRAIN, VALIDATION):
        split_files = [file for file in files if (file.split or TRAIN) == split]
        groups = {
            role: index_files((file.key, file) for file in split_files if file.role == role)
            for role in roles
        }
        matches, remaining_files = match_files(
            [
                remove_role_suffixes(group, groups[LABELS if role == IMAGE else IMAGE])
                for role, group in groups.items()
            ],
            match_single_files=is_single_image,
        )
        examples += [(image._replace(split=split), *maps) for image, *maps in matches]
        unmatched_files += remaining_files

    voc = benchmark_layouts.read_voc_splits([file for file in files if file.role == IMAGE])
    heading = f"ImageSets/Segmentation lists {len(voc.missing_images):,} images that do not exist:"
    require(not voc.missing_images, "\n  ".join([heading, *voc.missing_images]))
    # Most of Pascal VOC's images have no label map.
    check_all_matched(
        [file for file in unmatched_files if voc.splits.get(file.path, TRAIN) not in (None, TEST)]
    )
    unlisted_split = None if voc.has_training_list else TRAIN
    for index, (image, *maps) in enumerate(examples):
        if image.path in voc.splits and image.split == TRAIN:
            split_name = voc.splits[image.path] or unlisted_split
            examples[index] = (image._replace(split=split_name), *maps)
    return examples


def _check_roles(path: PathLike, files: Sequence[DatasetFile], instances: bool) -> None:
    roles = {file.role for file in files if file.split != TEST}
    require(
        bool(roles) or not files,
        f"{path} has only a test split. To use it, give the directory that is named after it.",
    )
    require(
        LABELS in roles or not any("mask-anno/" in file.name for file in files),
        f"{path} has one mask per face part. Merge them into one label map per image, in the "
        "directory CelebAMask-HQ-mask.",
    )
    require(
        {IMAGE, LABELS} <= roles,
        f"{path} does not contain both images and label maps. Put them in its directories images "
        "and labels, or give the label maps, COCO JSON or labelme JSON as --labels (data.labels).",
    )
    require(
        INSTANCES in roles or not instances,
        f"{path} has no instance maps, in a directory such as train_inst, nor COCO's "
        "annotations/instances_train2017.json. Add them, or set data.instance_edges=False.",
    )


def _has_label_map_names(files: Sequence[DatasetFile]) -> bool:
    """Return whether the names of `files` identify both images and label maps."""
    roles = [file.role or layouts.split_role_suffix(file.key)[1] for file in files]
    label_map_count = roles.count(LABELS)
    image_count = roles.count(IMAGE) + roles.count(None)
    if not (label_map_count and image_count):
        return any(map(benchmark_layouts.get_benchmark_name, files))
    has_role_directories = {IMAGE, LABELS} <= {file.role for file in files}
    fraction = label_map_count / (label_map_count + image_count)
    return has_role_directories or fraction >= _MIN_LABEL_MAP_FRACTION


def has_label_maps(path: PathLike) -> bool:
    """Return whether a dataset has label maps or JSON annotations in addition to its images."""
    if image_reader.is_database(image_reader.resolve_dataset_path(path)):
        return False
    files, json_files = _list_files(path, arrays=True)
    if not files or files[0].tree.kind == "file":
        return False
    return _has_label_map_names(files) or json_annotations.has_annotations(json_files)


def find_label_map_files(
    labels: PathLike, instances: PathLike | None
) -> dict[str, tuple[File, ...]]:
    """Return the label maps in `labels` by name, each with its map from `instances` if given.

    Raises:
        InputError: A label map or an instance map has no partner.
    """
    files = _list_image_files(labels, arrays=True)
    if len(files) > 1:
        files = benchmark_layouts.select_benchmark_files(files)
        files = layouts.infer_roles(files, None if _has_label_map_names(files) else LABELS)
        files = [file for file in files if file.role == LABELS]
    label_maps = index_files((posixpath.splitext(file.name)[0], file) for file in files)
    if not instances:
        return {name: (file.entry,) for name, file in label_maps.items()}
    instance_maps = layouts.infer_roles(_list_image_files(instances), INSTANCES)
    groups = [
        index_files((layouts.normalize_name(name), file) for name, file in label_maps.items()),
        index_files((file.key, file) for file in instance_maps if file.role == INSTANCES),
    ]
    matches, unmatched_files = match_files(
        list(map(remove_role_suffixes, groups)), match_single_files=True
    )
    check_all_matched(unmatched_files)
    return {
        name: tuple(file.entry for file in match)
        for name, match in zip(label_maps, matches, strict=True)
    }
