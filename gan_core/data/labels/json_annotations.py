"""COCO JSON and labelme JSON as label maps and instance maps."""

import collections
import contextlib
import functools
import json
import posixpath
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gan_core.config.classes import MAX_CLASSES, MAX_VALUE, VOID_NAME
from gan_core.data.images import decoding, layouts
from gan_core.data.images.layouts import TEST, TRAIN, DatasetFile
from gan_core.data.labels import rasterization
from gan_core.data.labels.rasterization import JsonObject, ShapeIndices
from gan_core.errors import InputError, add_error_context, require

_COCO_BACKGROUND = "background"
_LABELME_BACKGROUND, _LABELME_IGNORE = "_background_", "__ignore__"
# COCO's keypoint files repeat the person segmentations of its instances files.
_IGNORED_PREFIXES = ("person_keypoints_", "captions_")


class _Shape(NamedTuple):
    class_name: str
    instance: Hashable  # equal for the parts of one object


class _ImageAnnotation(NamedTuple):
    image_name: str  # relative to the JSON file's directory, if the file is accurate
    shapes: list[_Shape]
    rasterize: Callable[[], ShapeIndices]


class _Document(NamedTuple):
    file: DatasetFile
    class_names: list[str]  # The first is the background.
    annotations: list[_ImageAnnotation]
    is_labelme: bool


class AnnotatedImages(NamedTuple):
    """Images with their label maps and instance maps, whose readers return grayscale PNGs."""

    examples: list[tuple[DatasetFile, DatasetFile, DatasetFile]]  # Each image has its final split.
    class_names: tuple[str, ...]


def has_annotations(json_files: Sequence[DatasetFile]) -> bool:
    """Return whether any of `json_files` holds COCO segmentations or labelme shapes."""
    return any(map(_read_document, json_files))


def match_annotations(
    images: Sequence[DatasetFile], json_files: Sequence[DatasetFile]
) -> AnnotatedImages | None:
    """Pair `images` with their annotations. Unannotated images and the test split are omitted.

    Returns:
        The examples in the order of `images`, or None if no file holds annotations.

    Raises:
        InputError: A file is malformed, or an annotated image is missing, ambiguous or annotated
            in two files.
    """
    documents = list(filter(None, map(_read_document, json_files)))
    documents = [document for document in documents if document.file.split != TEST]
    if not documents:
        return None
    class_names = _merge_class_names(documents)
    class_ids = {name: index for index, name in enumerate(class_names)}
    class_ids |= {_COCO_BACKGROUND: 0, _LABELME_BACKGROUND: 0}
    image_index = _index_by_trailing_path(images)
    examples: dict[str, tuple[DatasetFile, DatasetFile, DatasetFile]] = {}
    missing_images = []
    for file, _, annotations, is_labelme in documents:
        for annotation in annotations:
            location = file.entry[0] if is_labelme else f"{file.entry[0]}#{annotation.image_name}"
            if (image := _find_image(image_index, file, annotation.image_name)) is None:
                missing_images.append(location)
                continue
            if previous := examples.get(image.name):
                raise InputError(
                    f"{image.entry[0]} is annotated in both {previous[1].entry[0]} and {location}. "
                    "Remove one, or give the file to use as --labels (data.labels)."
                )
            shape_classes = [class_ids[shape.class_name] for shape in annotation.shapes]
            label_map, instance_map = (
                file._replace(entry=(location, functools.partial(_encode_map, annotation, values)))
                for values in (shape_classes, _get_instance_ids(annotation.shapes))
            )
            split = file.split or image.split or TRAIN
            examples[image.name] = (image._replace(split=split), label_map, instance_map)
    heading = f"{len(missing_images):,} annotations have no image of the same name:"
    require(not missing_images, "\n  ".join([heading, *missing_images]))
    return AnnotatedImages(
        [examples[image.name] for image in images if image.name in examples], class_names
    )


@contextlib.contextmanager
def _translate_malformed_json() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"it is not valid COCO or labelme JSON ({cause})") from None


def _read_document(file: DatasetFile) -> _Document | None:
    """Return None for any other JSON file, and for COCO files that have only bounding boxes."""
    if posixpath.basename(file.name).startswith(_IGNORED_PREFIXES):
        return None
    with add_error_context(f"{file.entry[0]}:", "."), _translate_malformed_json():
        data = file.entry[1]()
        if b'"shapes"' not in data and b'"segmentation"' not in data:
            return None  # Metadata files can be large, and need not be valid JSON.
        match content := json.loads(data):
            case {"shapes": list(), "imagePath": _}:
                return _parse_labelme(file, content)
            case {"images": list(), "annotations": list(annotations), "categories": list()} if any(
                annotation.get("segmentation") for annotation in annotations
            ):
                return _parse_coco(file, content)
    return None


def _parse_coco(file: DatasetFile, content: JsonObject) -> _Document:
    annotations_by_image = collections.defaultdict(list)
    for annotation in content["annotations"]:
        annotations_by_image[annotation["image_id"]].append(annotation)
    categories = sorted(content["categories"], key=lambda category: category["id"])
    names = {category["id"]: str(category["name"]).strip() for category in categories}
    used_ids = {annotation["category_id"] for annotation in content["annotations"]}
    require(
        used_ids <= names.keys(),
        f"category_id {list(used_ids - names.keys())} is not among its categories",
    )
    # Roboflow's category 0 is only the parent of the others.
    parent_names = {category.get("supercategory") for category in categories[1:]}
    if 0 not in used_ids and 0 in names and names[0] in parent_names:
        del names[0]
    image_annotations = []
    for image in content["images"]:
        annotations = annotations_by_image[image["id"]]
        shapes = [
            _Shape(names[annotation["category_id"]], index)
            for index, annotation in enumerate(annotations)
        ]
        size = int(image["height"]), int(image["width"])
        rasterize = functools.partial(rasterization.rasterize_coco, annotations, *size)
        image_name = image["file_name"].replace("\\", "/")
        image_annotations.append(_ImageAnnotation(image_name, shapes, rasterize))
    split = file.split
    if split is None and file.tree.kind != "file":  # A file that the user names is always read.
        split = layouts.find_split_word(posixpath.basename(file.name))
    class_names = [_COCO_BACKGROUND, *names.values()]
    return _Document(file._replace(split=split), class_names, image_annotations, is_labelme=False)


def _parse_labelme(file: DatasetFile, content: JsonObject) -> _Document:
    shapes = []
    for index, shape in enumerate(content["shapes"]):
        name, group_id = str(shape["label"]).strip(), shape.get("group_id")
        instance = index if group_id is None else (name, str(group_id))
        shapes.append(_Shape(VOID_NAME if name == _LABELME_IGNORE else name, instance))
    # imagePath is stale after a rename, so only its extension is used.
    extension = posixpath.splitext(content["imagePath"])[1] or ".jpg"
    image_name = posixpath.splitext(posixpath.basename(file.name))[0] + extension
    annotation = _ImageAnnotation(image_name, shapes, functools.partial(_rasterize_labelme, file))
    class_names = [_LABELME_BACKGROUND, *(shape.class_name for shape in shapes)]
    return _Document(file, class_names, [annotation], is_labelme=True)


def _rasterize_labelme(file: DatasetFile) -> ShapeIndices:
    """Read `file` again, because its embedded image and masks are too large to keep in memory."""
    content = json.loads(file.entry[1]())
    size = int(content["imageHeight"]), int(content["imageWidth"])
    return rasterization.rasterize_labelme(content["shapes"], *size)


def _merge_class_names(documents: Sequence[_Document]) -> tuple[str, ...]:
    """Return the background, then COCO's categories by id or labelme's labels alphabetically."""
    documents = sorted(documents, key=lambda document: document.file.split != TRAIN)
    names = [
        name
        for name in dict.fromkeys(name for document in documents for name in document.class_names)
        if name not in (_COCO_BACKGROUND, _LABELME_BACKGROUND)
    ]
    if documents[0].is_labelme:
        names.sort(key=lambda name: (name == VOID_NAME, name.casefold(), name))
    require(
        len(names) < MAX_CLASSES,
        f"{documents[0].file.entry[0]} and the annotations beside it have {len(names) + 1:,} "
        f"classes, over the limit of {MAX_CLASSES:,}.",
    )
    return (documents[0].class_names[0], *names)


def _get_instance_ids(shapes: Sequence[_Shape]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(shape.instance, len(numbers) + 1) for shape in shapes]


def _encode_map(annotation: _ImageAnnotation, shape_values: Sequence[int]) -> bytes:
    """Return a grayscale PNG with the value of the shape at each pixel, and 0 elsewhere."""
    max_value = max(shape_values, default=0)
    require(max_value <= MAX_VALUE, f"the image has over {MAX_VALUE:,} instances")
    with _translate_malformed_json():
        indices = annotation.rasterize()
    values = np.array([0, *shape_values], np.min_scalar_type(max_value))
    return decoding.encode_image(values[indices], "png")


def _get_trailing_paths(name: str) -> list[str]:
    """Return ["a/b/c", "b/c", "c"] for "a/b/c.jpg"."""
    parts = layouts.get_stem(posixpath.normpath(name)).split("/")
    return ["/".join(parts[index:]) for index in range(len(parts))]


def _index_by_trailing_path(images: Sequence[DatasetFile]) -> dict[str, list[DatasetFile]]:
    index = collections.defaultdict(list)
    for image in images:
        for path in _get_trailing_paths(image.name):
            index[path].append(image)
    return index


def _find_image(
    index: dict[str, list[DatasetFile]], file: DatasetFile, image_name: str
) -> DatasetFile | None:
    """Return the image whose path shares the longest ending with `image_name` beside `file`."""
    paths = _get_trailing_paths(posixpath.join(posixpath.dirname(file.name), image_name))
    candidates = next((index[path] for path in paths if path in index), None)
    if candidates is None:
        return None
    tiebreakers: list[Callable[[DatasetFile], bool]] = [
        lambda image: image.split == file.split,
        lambda image: posixpath.dirname(image.key) == posixpath.dirname(file.key),
        lambda image: posixpath.basename(image.name) == posixpath.basename(image_name),
    ]
    for tiebreaker in tiebreakers:
        candidates = list(filter(tiebreaker, candidates)) or candidates
    require(
        len(candidates) == 1,
        f"{file.entry[0]} annotates {image_name}, which could be {candidates[0].entry[0]} or "
        f"{candidates[-1].entry[0]}. Give the directory of its images, with the file as --labels "
        "(data.labels).",
    )
    return candidates[0]
