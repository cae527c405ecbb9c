"""Tests of the decisions that `SegmentationFiles` makes once for an entire dataset."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from gan_core.config.classes import Classes
from gan_core.config.schema import SegmentationDataConfig
from gan_core.data.datasets.segmentation_dataset import SegmentationFiles
from tests.support.images import FIXTURES

EXPORTS = FIXTURES / "annotation_exports"
IDS = np.uint8([[0, 0, 1, 2]]).repeat(4, 0).repeat(2, 1)
COLORS = np.uint8([[200, 90, 30], [0, 0, 0], [40, 80, 220]])
COLOR_LIST = "200 90 30 fox\n0 0 0 ground\n40 80 220 heron\n"


def write_pairs(directory, label_maps, class_list=COLOR_LIST, image_size=(8, 4)):
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    (directory / "classes.txt").write_text(class_list)
    for index, labels in enumerate(label_maps):
        Image.new("RGB", image_size).save(directory / f"images/{index}.png")
        Image.fromarray(labels).save(directory / f"labels/{index}.png")
    return directory


def prepare(path, model_classes=None, **options):
    data = SegmentationDataConfig(str(path), enlarge=1.0, renumber=True, **options)
    return SegmentationFiles(data, model_classes).prepare(IDS.shape)


@pytest.mark.parametrize(("first_map", "expected"), [(IDS, 0), (COLORS[IDS], 1)])
def test_prepare_reads_black_map_like_the_other_maps(first_map, expected, tmp_path):
    dataset = prepare(write_pairs(tmp_path, [first_map, 0 * IDS]))
    np.testing.assert_array_equal(dataset.records[0]["labels"], IDS)
    assert (dataset.records[1]["labels"] == expected).all()


def test_prepare_refuses_mixed_encodings(tmp_path):
    message = "0.png encodes classes as indices, but .*1.png as colors.*label_encoding"
    with pytest.raises(ValueError, match=message):
        prepare(write_pairs(tmp_path, [IDS, COLORS[IDS]]))


@pytest.mark.parametrize("image_size", [(16, 8), (25, 12)])
def test_prepare_accepts_smaller_map_with_same_aspect_ratio(image_size, tmp_path):
    dataset = prepare(write_pairs(tmp_path, [IDS], image_size=image_size))
    np.testing.assert_array_equal(dataset.records[0]["labels"], IDS)


@pytest.mark.parametrize("image_size", [(16, 16), (9, 4), (4, 2)])
def test_prepare_refuses_cropped_or_larger_map(image_size, tmp_path):
    with pytest.raises(ValueError, match=r"it is 8x4, and .*0.png is {}x{}".format(*image_size)):
        prepare(write_pairs(tmp_path, [IDS], image_size=image_size))


def compute_file_digest(directory):
    """Return the digest that runs of version 0.7 store, which covers only the files' bytes."""
    paths = (sorted((directory / name).iterdir()) for name in ("images", "labels"))
    digests = (
        hashlib.sha256(image_path.read_bytes() + label_path.read_bytes()).digest()
        for image_path, label_path in zip(*paths, strict=True)
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()


@pytest.mark.parametrize(
    ("case", "options", "is_unchanged"),
    [
        ("palettes_differ", {"label_encoding": "indices"}, True),
        ("blank_map/packed", {"label_encoding": "indices"}, True),
        ("blank_map/packed", {}, False),
        ("one_bit", {}, False),
        ("stray_colour", {"snap_colours": True}, False),
    ],
)
def test_prepare_changes_digest_only_if_classes_changed(case, options, is_unchanged):
    digest = prepare(EXPORTS / case, **options).digest
    assert (digest == compute_file_digest(EXPORTS / case)) == is_unchanged


@pytest.mark.parametrize(
    ("labels", "class_list"),
    [(IDS, COLOR_LIST), (COLORS[IDS], COLOR_LIST), (IDS % 2, "0 0 0 field\n255 255 255 track")],
)
def test_prepare_keeps_digest_of_ordinary_maps(labels, class_list, tmp_path):
    dataset = prepare(write_pairs(tmp_path, [labels], class_list))
    assert dataset.digest == compute_file_digest(tmp_path)


def test_prepare_reuses_cache_after_rename_and_names_new_paths(tmp_path):
    directory = write_pairs(tmp_path / "set", [IDS, IDS + 7])
    archive = shutil.make_archive(tmp_path / "old", "zip", directory)
    before = prepare(archive, skip_broken=True)
    after = prepare(shutil.move(archive, tmp_path / "new.zip"), skip_broken=True)
    assert after.directory == before.directory
    assert after.corrupt_files[0].startswith(f"{tmp_path}/new.zip/labels/1.png: values 7")


MODEL_CLASSES = Classes(("Sea_Lion", "heron", "fox", "ground"), (), 255)


@pytest.mark.parametrize(
    ("class_list", "labels", "expected_ids"),
    [
        ("fox\nsea lion\nheron", IDS, [2, 0, 1]),
        ("fox\nsea lion\nheron\nunused", IDS, [2, 0, 1]),
        ("void\nground\nfox", IDS, [255, 3, 2]),
        ("fox\nheron", np.uint8([0, 1, 255])[IDS], [2, 1, 255]),
        (COLOR_LIST, COLORS[IDS], [2, 3, 1]),
    ],
)
def test_prepare_matches_class_list_to_model_by_name(class_list, labels, expected_ids, tmp_path):
    dataset = prepare(write_pairs(tmp_path, [labels], class_list), MODEL_CLASSES)
    np.testing.assert_array_equal(dataset.records[0]["labels"], np.array(expected_ids)[IDS])
    assert dataset.classes == MODEL_CLASSES
    assert dataset.pixels == dict(zip(expected_ids, [16, 8, 8], strict=True))


@pytest.mark.parametrize(
    ("class_list", "message"),
    [
        ("fox\nherons\nground", "value 1 .8 pixels. is 'herons'.*Did you mean heron"),
        ("cup\nplate\nfork", "has none of the model's classes.*classes=4"),
    ],
)
def test_prepare_refuses_class_that_model_lacks(class_list, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        prepare(write_pairs(tmp_path, [IDS], class_list), MODEL_CLASSES)
    by_id = prepare(tmp_path, MODEL_CLASSES, classes="4")
    np.testing.assert_array_equal(by_id.records[0]["labels"], IDS)


def test_prepare_matches_polygon_classes_to_model_by_name(tmp_path):
    (tmp_path / "set").mkdir()
    Image.new("RGB", (8, 4)).save(tmp_path / "set/a.jpg")
    shape = {"label": "fox", "shape_type": "rectangle", "points": [[4, -1], [9, 5]]}
    document = {"shapes": [shape], "imagePath": "a.jpg", "imageWidth": 8, "imageHeight": 4}
    (tmp_path / "set/a.json").write_text(json.dumps(document))
    dataset = prepare(tmp_path / "set", Classes(("fox", "heron", "background")))
    assert dataset.records[0]["labels"][0, [0, -1]].tolist() == [2, 0]
    assert prepare(tmp_path / "set").classes.names == ("_background_", "fox")
