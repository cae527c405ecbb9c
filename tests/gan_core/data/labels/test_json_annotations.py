"""The expected masks were computed with pycocotools 2.0.11 and labelme 7.9.1."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from gan_core.config.schema import SegmentationDataConfig
from gan_core.data.datasets.segmentation_dataset import SegmentationFiles
from gan_core.data.labels import pairing
from gan_core.data.labels.rasterization import rasterize_coco, rasterize_labelme
from gan_core.errors import InputError
from tests.support.images import encode_png
from tests.support.layout_writers import (
    CLASS_NAMES,
    WRITERS,
    create_examples,
    encode_coco,
    encode_labelme,
    save_files,
)

POLYGON = [1.3, 0.8, 8.6, 2.2, 6.1, 7.4, 3.5, 3.5, -1, 6]
EXAMPLE = create_examples(0)[0]


def parse_grid(text):
    return [[int(character) for character in row] for row in text.replace(".", "0").split()]


def read_map(file):
    return np.asarray(Image.open(io.BytesIO(file[1]())))


def save_coco(directory, edit):
    content = json.loads(encode_coco([EXAMPLE]))
    edit(content)
    return save_files(directory, {"0.jpg": EXAMPLE.image, "a.json": json.dumps(content).encode()})


@pytest.mark.parametrize(
    "segmentation", [[POLYGON], {"size": [8, 10], "counts": "32420O100100O1OMa0"}]
)
def test_rasterize_coco_equals_pycocotools(segmentation):
    expected = """
        ..........
        .1111.....
        .1111111..
        11111111..
        11..111...
        .....11...
        ......1...
        ..........
    """
    assert rasterize_coco([{"segmentation": segmentation}], 8, 10).tolist() == parse_grid(expected)


def test_rasterize_coco_decodes_long_and_negative_counts():
    expected = np.zeros((40, 50))
    expected[5:35, 10:12] = expected[2:4, 30:33] = 1
    segmentation = {"size": [40, 50], "counts": "e<n0:0]f0TO_ZO000Ve0"}
    np.testing.assert_array_equal(
        rasterize_coco([{"segmentation": segmentation}], 40, 50), expected
    )


def test_rasterize_coco_keeps_smaller_object_visible():
    annotations = [{"segmentation": [[0, 0, side, 0, side, 1, 0, 1]]} for side in (1, 3)]
    assert rasterize_coco(annotations, 1, 4).tolist() == [[1, 2, 2, 0]]


def test_rasterize_labelme_equals_labelme():
    shapes = [
        {"points": np.reshape(POLYGON, (-1, 2)).tolist()},
        {"shape_type": "circle", "points": [[7, 5], [7, 7]]},
        {"shape_type": "rectangle", "points": [[2, 7], [0, 6]]},
    ]
    expected = """
        .1........
        .1111.....
        111111111.
        111111222.
        111.122222
        1....22222
        333..22222
        333...222.
    """
    assert rasterize_labelme(shapes, 8, 10).tolist() == parse_grid(expected)


def test_find_segmentation_pairs_groups_labelme_instances_and_reports_unannotated_images(tmp_path):
    parts = [("cup", 7), ("cup", None), ("cup", 7), ("__ignore__", None), ("_background_", None)]
    shapes = [
        {"label": label, "group_id": group_id, "shape_type": "rectangle", "points": [[x, 0]] * 2}
        for x, (label, group_id) in enumerate(parts)
    ]
    files = {"a.jpg": EXAMPLE.image, "b.jpg": EXAMPLE.image, "a.json": encode_labelme(shapes, 1, 6)}
    pairs = pairing.find_segmentation_pairs(save_files(tmp_path, files), instances=True)
    ((_, label_map, instance_map),) = pairs.splits["train"]
    assert pairs.class_names == ("_background_", "cup", "unlabelled")
    assert read_map(label_map).tolist() == [[1, 1, 1, 2, 0, 0]]
    assert read_map(instance_map).tolist() == [[1, 2, 1, 3, 4, 0]]
    assert pairs.exclusions[0].startswith("Left out 1 file in ./")


def test_find_segmentation_pairs_matches_coco_categories_across_files_by_name(tmp_path):
    files = {
        "train/a.json": encode_coco([EXAMPLE]),
        "val/a.json": encode_coco([EXAMPLE], category_ids=(3, 1, 2)),
        "train/0.jpg": EXAMPLE.image,
        "val/0.jpg": EXAMPLE.image,
    }
    pairs = pairing.find_segmentation_pairs(save_files(tmp_path, files))
    assert pairs.class_names == CLASS_NAMES
    np.testing.assert_array_equal(read_map(pairs.splits["validation"][0][1]), EXAMPLE.label_map)


def test_find_segmentation_pairs_requires_choice_between_two_coco_files(tmp_path):
    files = dict.fromkeys(["a.json", "test_fixed.json", "b.json"], encode_coco([EXAMPLE]))
    save_files(tmp_path, files | {"0.jpg": EXAMPLE.image})
    with pytest.raises(InputError, match=r"0\.jpg is annotated in both .*a\.json.*b\.json"):
        pairing.find_segmentation_pairs(tmp_path)
    assert (
        len(pairing.find_segmentation_pairs(tmp_path, tmp_path / "test_fixed.json").splits["train"])
        == 1
    )


def test_find_segmentation_pairs_rejects_ambiguous_image_name(tmp_path):
    files = dict.fromkeys(["day/0.jpg", "night/0.jpg"], EXAMPLE.image)
    save_files(tmp_path, files | {"a.json": encode_coco([EXAMPLE])})
    with pytest.raises(InputError, match=r"could be .*day/0\.jpg or .*night/0\.jpg"):
        pairing.find_segmentation_pairs(tmp_path)


@pytest.mark.parametrize(
    ("key", "update", "message"),
    [
        ("images", {"file_name": "b.jpg"}, r"no image of the same name:\n.*a\.json#b\.jpg"),
        ("images", {"height": None}, r"a\.json: it is not valid COCO or labelme JSON"),
        ("images", {"height": 10**9}, "the image size 16x1000000000 must be"),
        ("annotations", {"category_id": 9}, r"a\.json: category_id \[9\] is not among"),
        ("annotations", {"segmentation": []}, "has no segmentation, only a box"),
        ("annotations", {"segmentation": [[0, 0, 1]]}, "not valid COCO or labelme JSON"),
        ("annotations", {"segmentation": [[0, 0, 1e12, 0, 0, 1]]}, "a coordinate is not"),
        ("annotations", {"segmentation": [[0, 0, 1e5, 0] * 9]}, "perimeter is over the limit"),
        ("annotations", {"segmentation": {"size": [12, 16], "counts": [5]}}, "does not cover"),
    ],
)
def test_find_segmentation_pairs_names_cause_of_invalid_coco(key, update, message, tmp_path):
    save_coco(tmp_path, lambda content: content[key][0].update(update))
    with pytest.raises(InputError, match=message):
        read_map(pairing.find_segmentation_pairs(tmp_path).splits["train"][0][1])


def test_has_label_maps_ignores_bounding_boxes_and_other_json(tmp_path):
    save_coco(tmp_path, lambda content: content.update(annotations=[{"segmentation": []}]))
    save_files(tmp_path, {"0.json": b'{"shapes": 3}', "notes.json": b"not JSON"})
    assert not pairing.has_label_maps(tmp_path)


def test_prepare_stores_rasterized_maps_with_class_names(tmp_path):
    examples = create_examples(1)
    path = save_files(tmp_path / "export.zip", WRITERS["roboflow"](examples))
    dataset = SegmentationFiles(SegmentationDataConfig(str(path))).prepare((12, 16))
    expected = [example.label_map for example in examples if example.split == "val"]
    np.testing.assert_array_equal([record["labels"] for record in dataset.validation], expected)
    assert dataset.classes.names == CLASS_NAMES


def test_pairs_fingerprint_changes_with_coco_instances_file(tmp_path):
    name = "train2017/000000000000"
    save_files(
        tmp_path, {f"{name}.jpg": EXAMPLE.image, f"{name}.png": encode_png(EXAMPLE.label_map)}
    )
    fingerprints = set()
    for example in (EXAMPLE, EXAMPLE._replace(boxes=EXAMPLE.boxes[:1])):
        save_files(tmp_path, {"annotations/instances_train2017.json": encode_coco([example])})
        fingerprints.add(pairing.find_segmentation_pairs(tmp_path, instances=True).fingerprint)
    assert len(fingerprints) == 2
