import dataclasses
import itertools
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from gan_core.config.schema import SegmentationDataConfig, SegmentationRunConfig
from gan_core.data.datasets import input_pipeline
from gan_core.data.datasets.segmentation_dataset import SegmentationFiles
from launch import data as command
from tests.support.datasets import get_dataset_path
from tests.support.images import FIXTURES

LABELS = FIXTURES / "labels"
EXPECTED_IDS = np.asarray(Image.open(LABELS / "grey8.png"))


def copy_fixtures(directory, files):
    """Copy fixtures into `directory`. `files` maps each relative path to a fixture name."""
    for name, source in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(LABELS / source, directory / name)
    return directory


def prepare_pairs(path, size=(64, 128), **options):
    data = SegmentationDataConfig(str(path), encoding="png", **{"enlarge": 1.0} | options)
    return SegmentationFiles(data).prepare(size)


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("images/{}/a.png", "labels/{}/a.png"),
        ("top/{}/Images/A.PNG", "top/{}/Masks/a.png"),
        ("{}_img/a.png", "{}_label/a.png"),
        ("{}/a.png", "{}annot/a.png"),
        ("photos/{}/day 1/a.png", "annotations/{}/day 1/a_mask.png"),
        ("{}/a.png", "{}/a_label.png"),
        ("{}2017/a.jpg", "{}2017/a.png"),
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_prepare_finds_pairs_and_splits_in_common_layouts(image, labels, zipped, tmp_path):
    files = {"classes.txt": "classes.txt", "__MACOSX/._a.png": "classes.txt"}
    for split, source in (("train", "grey8.png"), ("val", "void_255.png"), ("test", "photo.png")):
        files |= {image.format(split): "photo.png", labels.format(split): source}
    path = copy_fixtures(tmp_path / "set", files)
    dataset = prepare_pairs(
        shutil.make_archive(path, "zip", tmp_path, "set") if zipped else path, void=255
    )
    assert (len(dataset), len(dataset.validation), dataset.classes.names[5]) == (1, 1, "pole")
    np.testing.assert_array_equal(dataset.records[0]["labels"], EXPECTED_IDS)
    np.testing.assert_array_equal(dataset.records[0]["image"], Image.open(LABELS / "photo.png"))
    assert (dataset.validation[0]["labels"][-4:] == 255).all()


def test_prepare_reads_two_directories_with_adjacent_class_list(tmp_path):
    files = {"real/a.png": "photo.png", "drawn/a.png": "rgb_colour_coded.png"}
    copy_fixtures(tmp_path, files | {"classes.txt": "classes.txt", "palette.txt": "palette.txt"})
    dataset = prepare_pairs(tmp_path / "real", labels=str(tmp_path / "drawn"))
    np.testing.assert_array_equal(dataset.records[0]["labels"], EXPECTED_IDS)
    assert list(dataset.pixels.values()) == [2814, 1440, 2371, 903, 627, 37]


def test_segmentation_files_lists_every_unpaired_file(tmp_path):
    files = {f"images/{index}.png": "photo.png" for index in range(70)}
    copy_fixtures(tmp_path, files | {"labels/0.png": "grey8.png", "labels/other.png": "grey8.png"})
    with pytest.raises(ValueError, match="70 files have no partner") as error:
        prepare_pairs(tmp_path)
    names = {line.rpartition("/")[2] for line in str(error.value).splitlines()[1:]}
    assert names == {"other.png", *(f"{index}.png" for index in range(1, 70))}


def test_prepare_lists_or_skips_every_invalid_pair(tmp_path):
    maps = {"a": "grey8.png", "b": "size_differs.png", "c": "value_past_class_count.png"}
    for name, source in maps.items():
        copy_fixtures(tmp_path, {f"images/{name}.png": "photo.png", f"labels/{name}.png": source})
    message = r"labels/b.png: it is 96x96, and .*images/b.png is 128x64\n.*labels/c.png: value 9"
    with pytest.raises(ValueError, match=message):
        prepare_pairs(tmp_path, classes="6")
    assert len(prepare_pairs(tmp_path, classes="6", skip_broken=True)) == 1
    shutil.copy(LABELS / "grey8.png", tmp_path / "labels" / "c.png")
    assert len(prepare_pairs(tmp_path, classes="6", skip_broken=True)) == 2


def test_prepare_reads_255_as_second_class_only_if_no_map_contains_1(tmp_path):
    copy_fixtures(tmp_path, {"images/a.png": "photo.png", "labels/a.png": "binary_0_255.png"})
    dataset = prepare_pairs(tmp_path, classes="2")
    assert dataset.white_is_one
    np.testing.assert_array_equal(dataset.records[0]["labels"], EXPECTED_IDS == 4)
    copy_fixtures(tmp_path, {"images/b.png": "photo.png"})
    Image.fromarray(np.uint8(EXPECTED_IDS == 4)).save(tmp_path / "labels" / "b.png")
    with pytest.raises(ValueError, match="value 1, and others 255"):
        prepare_pairs(tmp_path, classes="2")


def test_prepare_reads_cityscapes_label_ids_and_instances():
    dataset = prepare_pairs(LABELS / "cityscapes_layout", instance_edges=True)
    assert (len(dataset), len(dataset.validation), dataset.kind) == (2, 1, "cityscapes")
    names = [dataset.classes.names[value] for value in dataset.pixels]
    assert names == ["road", "building", "pole", "vegetation", "sky", "car"]
    first_path = min((LABELS / "cityscapes_layout").glob("gtFine/train/*/*instanceIds.png"))
    np.testing.assert_array_equal(dataset.records[0]["instances"], Image.open(first_path))


def test_prepare_rasterizes_coco_instances_from_polygons(tmp_path):
    name = "train2017/000000000042"
    copy_fixtures(
        tmp_path,
        {f"{name}.jpg": "photo.png", f"stuffthingmaps_trainval2017/{name}.png": "grey8.png"},
    )
    shapes = [
        [[3.5, 2.5, 20.5, 2.5, 20.5, 9.5, 3.5, 9.5]],
        {"counts": []},
        [[0.5, 0.5, 70, 0.5, 0.5, 70]],
    ]
    annotations = [{"image_id": 42, "segmentation": shape} for shape in shapes[::-1]]
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/instances_train2017.json").write_text(
        json.dumps({"annotations": annotations})
    )
    dataset, expected = prepare_pairs(tmp_path, instance_edges=True), EXPECTED_IDS.copy()
    expected[np.indices(EXPECTED_IDS.shape).sum(axis=0) <= 68] = 0
    expected[2:9, 3:20] = 1
    assert dataset.kind == "coco"
    np.testing.assert_array_equal(dataset.records[0]["instances"], expected)


def test_prepare_reads_benchmark_samples_with_class_names():
    ade = prepare_pairs(get_dataset_path("native/ADEChallengeData2016"), (256, 256))
    names = [ade.classes.names[value] for value in np.unique(ade.validation[0]["labels"])]
    assert names == ["unlabelled", "wall", "building", "sky", "tree", "road", "grass", "plant"]
    coco = prepare_pairs(get_dataset_path("native/coco_stuff"), instance_edges=True)
    assert (len(ade), len(ade.validation), len(coco), len(coco.validation)) == (0, 3, 6, 4)
    assert np.unique(coco.records[1]["labels"]).tolist() == [78, 255]
    assert (coco.classes.names[78], coco.classes.void) == ("oven", 255)


def test_iterate_batches_applies_same_crop_and_flip_to_image_and_label_map(tmp_path):
    ids = np.arange(36 * 45).reshape(36, 45)
    for directory, pixels in (
        ("images", np.dstack([ids % 256, ids // 256, 0 * ids]).astype("u1")),
        ("labels", ids.astype("u2")),
    ):
        (tmp_path / directory).mkdir()
        Image.fromarray(pixels).save(tmp_path / directory / "a.png")
    dataset = prepare_pairs(tmp_path, (32, 40), classes=str(ids.size), enlarge=1.125)
    config = SegmentationRunConfig(
        image_size=32, image_width=40, batch_size=256, classes=dataset.classes
    )
    batch = next(input_pipeline.iterate_batches(dataset.records, config))
    np.testing.assert_array_equal(batch["image"][..., :2] @ [1, 256], batch["labels"])
    corners = {divmod(label_map.min(), 45) for label_map in batch["labels"]}
    assert corners == set(itertools.product(range(5), range(6)))
    assert 0.4 < np.mean(batch["labels"][:, 0, 0] > batch["labels"][:, 0, 1]) < 0.6
    unflipped_config = dataclasses.replace(config, data=SegmentationDataConfig(flip=False))
    assert (
        np.diff(next(input_pipeline.iterate_batches(dataset.records, unflipped_config))["labels"])
        == 1
    ).all()


def test_data_main_reports_pixel_fractions_without_class_list(tmp_path, capsys):
    output_path = tmp_path / "overlay.png"
    labels_flag = f"--labels={LABELS / 'void_255.png'}"
    command.main([str(LABELS / "photo.png"), labels_flag, "--size=128x64", f"--out={output_path}"])
    fractions = dict(
        line.split()[:2] for line in capsys.readouterr().out.splitlines() if "%" in line
    )
    assert (fractions["0"], fractions["255"]) == (f"{2814 / 8192:.2%}", "6.25%")
    image, colorized, overlay = np.split(np.asarray(Image.open(output_path), int), 3, axis=1)
    assert len(np.unique(colorized.reshape(-1, 3), axis=0)) == 7
    np.testing.assert_allclose(overlay, (image + colorized) / 2, atol=1)
