import hashlib
import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from configs import afhq_cat, celeba_hq, giraffe
from gan_core import read_photos
from gan_core.checkpoint import formats
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.config.schema import DataConfig, SegmentationDataConfig
from gan_core.data.datasets.image_dataset import prepare_dataset
from gan_core.data.datasets.segmentation_dataset import SegmentationFiles
from gan_core.data.images import image_reader
from gan_core.data.labels import pairing
from gan_core.errors import InputError
from gan_core.storage.paths import is_path_available
from giraffe_hd_jax.scene.config import GiraffeHdConfig
from launch import data as data_command
from tests.support.images import FIXTURES, create_noise_images, encode_png
from tests.support.layout_writers import CLASS_NAMES, WRITERS, create_examples, save_files

EXPORTS = FIXTURES / "annotation_exports"
IMAGE = encode_png(create_noise_images(1)[0])


def save_names(path, names):
    return save_files(path, dict.fromkeys(names, IMAGE))


def get_selected_names(path, data=None):
    source = image_reader.open_source(image_reader.resolve_dataset_path(path), 8, data)
    return [name for name, _ in source.entries()]


def get_pair_names(pairs, root):
    return {
        split: [[location.removeprefix(f"{root}/") for location, _ in files] for files in examples]
        for split, examples in pairs.splits.items()
    }


@pytest.fixture(params=["set", "set.zip", "outer.zip/test/set"])
def save_dataset(request, tmp_path):
    """A function that stores files as a directory, a zip, or a directory inside a zip."""

    def save(files, seed=0):
        container, _, inner_path = request.param.partition("/")
        if inner_path:
            files = {f"{inner_path}/{name}": content for name, content in files.items()}
            files[f"{inner_path}_other/images/a.png"] = IMAGE
        return save_files(tmp_path / f"{seed}_{container}", files) / inner_path

    return save


@pytest.mark.parametrize("layout", WRITERS)
def test_find_segmentation_pairs_reads_same_pairs_from_every_layout(layout, save_dataset):
    for seed in range(3):
        examples = create_examples(seed)
        path = save_dataset(WRITERS[layout](examples), seed)
        pairs = pairing.find_segmentation_pairs(path)
        for split, short_split in ((pairing.TRAIN, "train"), (pairing.VALIDATION, "val")):
            actual = [
                (read_image(), np.asarray(Image.open(io.BytesIO(read_labels()))).tolist())
                for (_, read_image), (_, read_labels) in pairs.splits[split]
            ]
            assert actual == [
                (example.image, example.label_map.tolist())
                for example in examples
                if example.split == short_split
            ]
        is_json = layout.startswith(("coco_polygons", "coco_rle", "roboflow", "labelme"))
        assert pairs.class_names[1:] == (CLASS_NAMES[1:] if is_json else ())
        benchmarks = {"cityscapes": "cityscapes", "ade20k": "ade20k", "coco_stuff": "coco"}
        assert pairs.benchmark == benchmarks.get(layout, "")
        assert pairing.has_label_maps(path) or layout == "extensions"


# In coco_polygons, only the JSON files state the splits, and image-only models do not read those.
@pytest.mark.parametrize("layout", sorted(WRITERS.keys() - {"coco_polygons"}))
def test_open_source_reads_only_training_images_from_every_layout(layout, save_dataset):
    examples = create_examples(3)
    source = image_reader.open_source(save_dataset(WRITERS[layout](examples)), 8)
    expected = [example.image for example in examples if example.split == "train"]
    assert [read() for _, read in source.entries()] == expected


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("img_dir", [], "1 training and 1 validation"),
        ("img_dir", ["--classes=3"], "1 training and 1 validation"),
        ("voc_lists", ["--classes=3", "--void=255"], "2 training and 1 validation"),
        ("voc_lists", ["--classes=3", "--void=255"], "Left out 2 files in JPEGImages/"),
        ("train_ids", ["--classes=19", "--void=255"], "1 training and 0 validation"),
    ],
)
def test_data_main_reads_exports(name, flags, expected, tmp_path, capsys):
    data_command.main([str(EXPORTS / name), "--size=16", f"--out={tmp_path}/a.png", *flags])
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "labels", "expected"),
    [
        ("train_ids", "train_ids/gtFine", [1, 0]),
        ("voc_lists", "voc_lists/SegmentationClass", [2, 1]),
        ("voc_lists/JPEGImages", "voc_lists/SegmentationClass", [2, 1]),
        ("img_dir/img_dir/val", "img_dir/ann_dir/val", [1, 0]),
    ],
)
def test_find_segmentation_pairs_reads_exports_from_two_paths(path, labels, expected):
    pairs = pairing.find_segmentation_pairs(EXPORTS / path, EXPORTS / labels)
    assert list(map(len, pairs.splits.values())) == expected


def test_find_segmentation_pairs_reports_voc_images_that_are_listed_but_incomplete(tmp_path):
    root = shutil.copytree(EXPORTS / "voc_lists", tmp_path / "voc")
    (exclusion,) = pairing.find_segmentation_pairs(root).exclusions
    assert exclusion.startswith("Left out 2 files in JPEGImages/")
    (root / "SegmentationClass/a.png").unlink()
    with pytest.raises(InputError, match=r"1 files have no partner.*\n.*JPEGImages/a\.jpg"):
        pairing.find_segmentation_pairs(root)
    (root / "JPEGImages/a.jpg").unlink()
    with pytest.raises(InputError, match=r"lists 1 images that do not exist:\n.*JPEGImages/a"):
        pairing.find_segmentation_pairs(root)


def test_find_segmentation_pairs_reads_voc_label_maps_and_instances_without_lists(tmp_path):
    expected = ["JPEGImages/a.jpg", "SegmentationClass/a.png", "SegmentationObject/a.png"]
    save_names(tmp_path, [*expected, "JPEGImages/b.jpg", "SegmentationClassVisualization/a.jpg"])
    pairs = pairing.find_segmentation_pairs(tmp_path, instances=True)
    assert get_pair_names(pairs, tmp_path) == {"train": [expected], "validation": []}


@pytest.mark.parametrize("directory", ["CelebAMask-HQ-mask", "CelebAMaskHQ-mask", "mask"])
def test_find_segmentation_pairs_pairs_celebamask_hq_with_merged_maps(directory, tmp_path):
    parts = [f"CelebAMask-HQ-mask-anno/0/00000_{index}.png" for index in range(18)]
    save_names(tmp_path, ["CelebA-HQ-img/0.jpg", *parts])
    assert get_selected_names(tmp_path) == ["CelebA-HQ-img/0.jpg"]
    with pytest.raises(InputError, match="Merge them into one label map per image"):
        pairing.find_segmentation_pairs(tmp_path)
    save_names(tmp_path, [f"{directory}/0.png"])
    assert pairing.has_label_maps(tmp_path)
    actual = get_pair_names(pairing.find_segmentation_pairs(tmp_path), tmp_path)
    assert actual["train"] == [["CelebA-HQ-img/0.jpg", f"{directory}/0.png"]]


def test_find_segmentation_pairs_keeps_numbered_split_directories_apart(tmp_path):
    expected = [[f"train_{n}/images/a.png", f"train_{n}/masks/a.png"] for n in (1, 2)]
    save_names(tmp_path, [name for pair in expected for name in pair])
    assert get_pair_names(pairing.find_segmentation_pairs(tmp_path), tmp_path)["train"] == expected


def test_segmentation_files_accepts_sibling_directories_inside_zip(tmp_path):
    files = {"set/real/a.png": IMAGE, "set/drawn/a.png": encode_png(np.zeros((32, 32), np.uint8))}
    path = save_files(tmp_path / "data.zip", files | {"set/classes.txt": b"sky\nroad\n"})
    data = SegmentationDataConfig(f"{path}/set/real", labels=f"{path}/set/drawn")
    assert SegmentationFiles(data).classes.names == ("sky", "road")


@pytest.mark.parametrize(
    "names",
    [
        ["hats/a.jpg", "masks/b.jpg", "maps/c.png"],
        ["car_L.jpg", "car_R.jpg", "gas_mask.png"],
        ["car/a.jpg", "crash_test/b.jpg", "train/c.jpg", "valley/d.jpg", "data/e.jpg"],
        ["a.jpg", "a.png", "b.png"],
        ["val/a.jpg", "val/b.jpg"],
        ["images/a.jpg", "more/b.jpg"],
    ],
)
def test_open_source_keeps_images_whose_names_resemble_annotations_or_splits(names, tmp_path):
    assert get_selected_names(save_names(tmp_path, names)) == sorted(names)


@pytest.mark.parametrize(
    "directory", ["val", "Validation", "val_set", "test_set", "testset", "test data", "test1"]
)
def test_open_source_reports_held_out_directory_and_reads_it_if_named(directory, tmp_path, capsys):
    names = ["a.png", f"{directory}/b.png", f"{directory}/c.png"]
    save_names(tmp_path, names)
    assert get_selected_names(tmp_path) == ["a.png"]
    assert f"Left out 2 files in {directory}/: validation or test" in capsys.readouterr().out
    assert get_selected_names(tmp_path / directory) == ["b.png", "c.png"]
    assert get_selected_names(tmp_path, DataConfig(split="all")) == sorted(names)


def test_open_source_omits_label_maps_of_partly_labeled_directory(tmp_path):
    save_names(tmp_path, ["a.jpg", "a.png", "b.jpg", "c.jpg"])
    assert get_selected_names(tmp_path) == ["a.jpg", "b.jpg", "c.jpg"]


def test_open_source_rejects_dataset_without_training_split(tmp_path):
    with pytest.raises(InputError, match="only validation and test images"):
        get_selected_names(save_names(tmp_path, ["val/a.png", "test/b.png"]))


@pytest.mark.parametrize("config", [afhq_cat.get_config("small"), giraffe.get_config("afhq")])
def test_open_source_reads_only_training_cats_for_afhq_presets(config, tmp_path):
    names = [
        f"afhq/{split}/{animal}/{animal}.jpg"
        for split in ("train", "val")
        for animal in ("cat", "dog", "wild")
    ]
    path, data = save_names(tmp_path / "afhq.zip", names), DataConfig(**config.data)
    assert get_selected_names(path, data) == ["afhq/train/cat/cat.jpg"]
    assert get_selected_names(path / "afhq/train/dog", data) == ["dog.jpg"]


def test_open_source_reads_both_splits_for_celeba_hq_preset(tmp_path):
    names = ["celeba_hq/train/male/a.jpg", "celeba_hq/val/female/b.jpg"]
    data = DataConfig(**celeba_hq.get_config().data)
    assert get_selected_names(save_names(tmp_path, names), data) == names


def test_check_data_resumes_run_that_was_trained_on_all_directories(tmp_path):
    """The header has no data.split or data.subset, and its digest covers every file."""
    files = {
        f"{name}/a.png": encode_png(create_noise_images(index + 1)[0])
        for index, name in enumerate(["cat", "val"])
    }
    path = save_files(tmp_path / "afhq", files)
    digest = hashlib.sha256(b"".join(hashlib.sha256(data).digest() for data in files.values()))
    run = RunDirectory(tmp_path / "run")
    (run.checkpoints / "1").mkdir(parents=True)
    header = formats.create_header(GiraffeHdConfig(), data_digest=digest.hexdigest())
    del header["settings"]["data"]["split"], header["settings"]["data"]["subset"]
    run.write_header(header)

    config = GiraffeHdConfig(data=DataConfig(str(path), subset="cat"))
    run.check_config(config)
    with pytest.raises(InputError, match="--allow_changed_data"):
        run.check_data(prepare_dataset(config.data, 8))
    config = GiraffeHdConfig(data=DataConfig(str(path), split="all"))
    run.check_config(config)
    run.check_data(prepare_dataset(config.data, 8))


def test_read_photos_reads_directory_or_file_inside_zip(tmp_path):
    images = create_noise_images(3)
    names = ["a/cat/0.png", "a/cat/1.png", "a/cats/0.png"]
    path = save_files(tmp_path / "a.ZIP", dict(zip(names, map(encode_png, images), strict=True)))
    np.testing.assert_array_equal(read_photos(f"{path}/a/cat/", 32), images[:2])
    np.testing.assert_array_equal(read_photos(f"{path}/a/cat/1.png", 32), images[1:2])
    assert is_path_available(f"{path}/a/cat")
    with pytest.raises(InputError, match=r"a\.ZIP/a/ca does not exist"):
        read_photos(f"{path}/a/ca")


def test_prepare_dataset_reuses_cache_after_move_chmod_and_touch(tmp_path):
    old_path = save_files(tmp_path / "old", {"a.png": IMAGE, "corrupt.png": b""})
    first = prepare_dataset(DataConfig(str(old_path), skip_broken=True), 8)
    new_path = old_path.rename(tmp_path / "new")
    (new_path / "a.png").chmod(0o400)
    os.utime(new_path / "a.png", (0, 0))
    second = prepare_dataset(DataConfig(str(new_path), skip_broken=True), 8)
    assert (second.directory, second.origin) == (first.directory, new_path)
    assert second.corrupt_files == ["corrupt.png: the file is empty"]


def test_pairs_fingerprint_depends_on_content_and_splits_but_not_location(save_dataset, tmp_path):
    files = WRITERS["voc"](create_examples(0))
    lists = "VOCdevkit/VOC2012/ImageSets/Segmentation"
    label_map_names = [name for name in files if "SegmentationClass" in name]
    variants = [
        files,
        files | dict.fromkeys(label_map_names, IMAGE),
        files | {f"{lists}/train.txt": files[f"{lists}/trainval.txt"], f"{lists}/val.txt": b""},
    ]
    paths = [save_dataset(variant, index) for index, variant in enumerate(variants)]
    fingerprints = [pairing.find_segmentation_pairs(path).fingerprint for path in paths]
    assert len(set(fingerprints)) == 3
    name, *inner_parts = paths[0].relative_to(tmp_path).parts
    moved_path = (tmp_path / name).rename(tmp_path / f"moved_{name}").joinpath(*inner_parts)
    if moved_path.is_dir():
        (moved_path / "notes.txt").write_text("unrelated")
    assert pairing.find_segmentation_pairs(moved_path).fingerprint == fingerprints[0]


def test_pairs_fingerprint_distinguishes_corrupt_copy_of_zip(tmp_path):
    path = save_files(tmp_path / "set.zip", {"images/a.png": IMAGE, "labels/a.png": IMAGE})
    intact_fingerprint = pairing.find_segmentation_pairs(path).fingerprint
    path.write_bytes(path.read_bytes().replace(b"IDAT", b"XXXX"))
    assert pairing.find_segmentation_pairs(path).fingerprint != intact_fingerprint
