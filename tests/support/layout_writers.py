"""A random segmentation dataset, and writers that store it in each supported layout.

A writer returns file contents by relative name. Images are PNG data whatever their extension, so
that a reader's result can be compared byte for byte.
"""

import itertools
import json
import zipfile
from typing import NamedTuple

import numpy as np

from tests.support.images import encode_png

CLASS_NAMES = ("background", "cup", "plate", "spoon")
HEIGHT, WIDTH = 12, 16


class Example(NamedTuple):
    index: int
    split: str  # "train", "val" or "test"
    image: bytes
    boxes: list[tuple[int, int, int, int, int]]  # class id, left, top, right, bottom (exclusive)

    @property
    def label_map(self):
        label_map = np.zeros((HEIGHT, WIDTH), np.uint8)
        for class_id, left, top, right, bottom in self.boxes:
            label_map[top:bottom, left:right] = class_id
        return label_map


def create_examples(seed):
    """Return 1 to 3 examples per split, each with one box per class in disjoint columns."""
    rng = np.random.default_rng(seed)
    splits = rng.permutation(np.repeat(["train", "val", "test"], rng.integers(1, 4, 3)))
    examples = []
    for index, split in enumerate(splits.tolist()):
        columns = np.sort(rng.choice(WIDTH + 1, 6, replace=False)).reshape(3, 2).tolist()
        boxes = [
            (class_id, left, int(rng.integers(0, 5)), right, int(rng.integers(7, HEIGHT + 1)))
            for class_id, (left, right) in zip(rng.permutation(3).tolist(), columns, strict=True)
        ]
        image = encode_png(rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8))
        examples.append(Example(index, split, image, [(box[0] + 1, *box[1:]) for box in boxes]))
    return examples


def save_files(path, files):
    """Write `files` as a zip if `path` ends in .zip, and otherwise as a directory."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def create_template_writer(image, label_map, *distractors, split_names=None):
    """Return a writer for names with the fields {split}, {short_split} and {index}."""

    def write(examples):
        files = {}
        for example in examples:
            fields = {
                "index": example.index,
                "split": (split_names or {}).get(example.split, example.split),
                "short_split": example.split,
            }
            files[image.format(**fields)] = example.image
            files[label_map.format(**fields)] = encode_png(example.label_map)
            files |= {
                name.format(**fields): encode_png(example.label_map + 100) for name in distractors
            }
        return files

    return write


def write_voc(examples):
    root = "VOCdevkit/VOC2012"
    files = create_template_writer(
        root + "/JPEGImages/2007_{index}.jpg",
        root + "/SegmentationClass/2007_{index}.png",
        root + "/SegmentationObject/2007_{index}.png",
    )(examples)
    for name in ("train", "val", "trainval", "test"):
        lines = [f"2007_{example.index}\r\n" for example in examples if example.split in name]
        files[f"{root}/ImageSets/Segmentation/{name}.txt"] = "".join(lines).encode()
    return files | {f"{root}/ImageSets/Main/train.txt": b"2008_0\n"}


def _encode_polygon(example, box):
    _, left, top, right, bottom = box
    return [[left, top, right, top, right, bottom, left, bottom]]


def _encode_rle(example, box):
    mask = [False, *(example.label_map == box[0]).ravel(order="F")]
    counts = [len(list(run)) for _, run in itertools.groupby(mask)]
    return {"size": [HEIGHT, WIDTH], "counts": [counts[0] - 1, *counts[1:]]}


def encode_coco(examples, encode_box=_encode_polygon, category_ids=(1, 2, 3), parent=None):
    """Return COCO JSON for images named INDEX.jpg. `parent` is the name of a category 0."""
    categories = [
        {"id": category_id, "name": name, "supercategory": parent}
        for category_id, name in zip(category_ids, CLASS_NAMES[1:], strict=True)
    ]
    if parent:
        categories.insert(0, {"id": 0, "name": parent, "supercategory": "none"})
    images = [
        {"id": example.index, "file_name": f"{example.index}.jpg", "height": HEIGHT, "width": WIDTH}
        for example in examples
    ]
    annotations = [
        {
            "image_id": example.index,
            "category_id": category_ids[box[0] - 1],
            "segmentation": encode_box(example, box),
        }
        for example in examples
        for box in example.boxes
    ]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return json.dumps(content).encode()


def create_coco_writer(image_directory, json_name, split_names=None, **options):
    def write(examples):
        files = {}
        for split in ("train", "val", "test"):
            split_name = (split_names or {}).get(split, split)
            members = [example for example in examples if example.split == split]
            files[json_name.format(split_name)] = encode_coco(members, **options)
            directory = image_directory.format(split_name)
            files |= {f"{directory}/{example.index}.jpg": example.image for example in members}
        return files

    return write


def encode_labelme(shapes, height=HEIGHT, width=WIDTH):
    content = {"shapes": shapes, "imagePath": "..\\renamed.jpg", "imageData": None}
    return json.dumps(content | {"imageHeight": height, "imageWidth": width}).encode()


def create_labelme_writer(image_directory, json_directory):
    def write(examples):
        files = {}
        for example in examples:
            shapes = [
                {
                    "label": CLASS_NAMES[class_id],
                    "shape_type": "rectangle",
                    "points": [[right - 1, bottom - 1], [left, top]],
                }
                for class_id, left, top, right, bottom in example.boxes
            ]
            # Names repeat across splits, and the images have mixed formats.
            number = sum(other.split == example.split for other in examples[: example.index])
            extension = "png" if example.index % 2 else "JPG"
            files[f"{image_directory}/{number}.{extension}".format(example.split)] = example.image
            files[f"{json_directory}/{number}.json".format(example.split)] = encode_labelme(shapes)
        return files

    return write


_CITY = "{split}/ulm/ulm_{index:06}_000019"
_ADE = "{split}/ADE_{short_split}_{index:08}"
WRITERS = {
    "role_first": create_template_writer(
        "images/{split}/{index}.png", "labels/{split}/{index}.png", "depth/{index}.png"
    ),
    "split_sets": create_template_writer(
        "{split}_set/Images/{index}.JPG", "{split}_set/Masks/{index}.png"
    ),
    "sibling_splits": create_template_writer(
        "cars_{split}/images/{index}.jpg", "cars_{split}/masks/{index}.png"
    ),
    "suffixes": create_template_writer("{split}/{index}.jpg", "{split}/{index}_mask.png"),
    "extensions": create_template_writer("{split}/{index}.jpg", "{split}/{index}.png"),
    "camvid": create_template_writer("{split}/{index}.png", "{split}annot/{index}.png"),
    "mmsegmentation": create_template_writer(
        "img_dir/{split}/{index}.png", "ann_dir/{split}/{index}.png"
    ),
    "voc": write_voc,
    "cityscapes": create_template_writer(
        f"leftImg8bit/{_CITY}_leftImg8bit.png",
        f"gtFine/{_CITY}_gtFine_labelIds.png",
        f"gtFine/{_CITY}_gtFine_labelTrainIds.png",
        f"gtFine/{_CITY}_gtFine_color.png",
        f"gtCoarse/{_CITY}_gtCoarse_labelIds.png",
        "leftImg8bit/train_extra/bonn/bonn_{index:06}_000019_leftImg8bit.png",
        "gtCoarse/train_extra/bonn/bonn_{index:06}_000019_gtCoarse_labelIds.png",
    ),
    "cityscapes_train_ids": create_template_writer(
        f"leftImg8bit/{_CITY}_leftImg8bit.png", f"gtFine/{_CITY}_gtFine_labelTrainIds.png"
    ),
    "ade20k": create_template_writer(
        f"images/{_ADE}.jpg",
        f"annotations/{_ADE}.png",
        f"annotations_instance/{_ADE}.png",
        split_names={"train": "training", "val": "validation", "test": "testing"},
    ),
    "coco_stuff": create_template_writer(
        "{split}2017/{index:012}.jpg",
        "annotations/{split}2017/{index:012}.png",
        "annotations/panoptic_{split}2017/{index:012}.png",
        "unlabeled2017/{index:012}.jpg",
    ),
    "coco_polygons": create_coco_writer(
        "images", "annotations/instances_{}.json", category_ids=(1, 47, 9000)
    ),
    "coco_rle": create_coco_writer(
        "{}2017", "{}.json", encode_box=_encode_rle, category_ids=(0, 1, 2)
    ),
    "roboflow": create_coco_writer(
        "{}", "{}/_annotations.coco.json", {"val": "valid"}, parent="tableware"
    ),
    "labelme": create_labelme_writer("{}", "{}"),
    "labelme_directories": create_labelme_writer("images/{}", "json/{}"),
}
