import shutil

import pytest

from gan_core import InputError
from gan_core.config.schema import SegmentationDataConfig
from gan_core.data.labels.class_discovery import find_classes
from tests.support.class_list_writers import WRITERS, ClassSpec
from tests.support.images import FIXTURES

EXPORTS = FIXTURES / "annotation_exports"


def write_files(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def find_names(path, **options):
    classes = find_classes(SegmentationDataConfig(str(path), **options), "")
    return classes and classes.names


@pytest.mark.parametrize("format_name", WRITERS)
def test_find_classes_finds_each_format(format_name, tmp_path):
    WRITERS[format_name].write(
        tmp_path, [ClassSpec(0, "sky", (1, 2, 3)), ClassSpec(1, "road", (4, 5, 6))]
    )
    assert find_names(tmp_path) == ("sky", "road")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("labelme_list", ("_background_", "cup", "plate")),
        ("yaml_list", ("soil", "leaf", "stem")),
        ("json_titles", ("Lake", "Meadow", "Unlabeled")),
        ("json_config", ("wall", "floor", "door")),
        ("split_lists", ("background", "crack")),
    ],
)
def test_find_classes_finds_list_of_export_in_directory_and_zip(name, expected, tmp_path):
    flat_zip = shutil.make_archive(tmp_path / "flat", "zip", EXPORTS / name)
    nested_zip = shutil.make_archive(tmp_path / "nested", "zip", EXPORTS, name)
    for path in (EXPORTS / name, flat_zip, nested_zip):
        assert find_names(path) == expected


def test_find_classes_prefers_benchmark_to_bundled_list():
    classes = find_classes(SegmentationDataConfig(str(EXPORTS / "coco_list")), "coco")
    assert (classes.names[0], classes.names[17]) == ("person", "dog")


@pytest.mark.parametrize(
    "texts",
    [
        {"train/classes.txt": "sky\nroad", "val/classes.txt": "road\nsky"},
        {"classes.txt": "sky\nroad", "labels.txt": "sky\nroad\ncar"},
        {"train/palette.txt": "1 2 3\n4 5 6", "val/palette.txt": "1 2 3\n4 5 7"},
        {"data.yaml": "names: [sky]", "config.json": '{"id2label": {"0": "road"}}'},
    ],
)
def test_find_classes_refuses_differing_lists(texts, tmp_path):
    with pytest.raises(InputError, match="list different classes or colors") as error:
        find_names(write_files(tmp_path, texts))
    assert all(name in str(error.value) for name in texts)


def test_find_classes_takes_colors_from_the_copy_that_has_them(tmp_path):
    write_files(tmp_path, {"classes.txt": "Sky\nRoad", "labelmap.txt": "sky:1,2,3::\nroad:4,5,6::"})
    assert find_classes(SegmentationDataConfig(str(tmp_path)), "").colours == ("#010203", "#040506")


def test_find_classes_prefers_supervisely_machine_colors_to_meta(tmp_path):
    texts = {
        "meta.json": '{"classes": [{"title": "kiwi", "shape": "bitmap", "color": "#FF0000"}]}',
        "obj_class_to_machine_color.json": '{"kiwi": [1, 1, 1]}',
    }
    assert find_names(write_files(tmp_path, texts)) == ("background", "kiwi")


def test_find_classes_skips_unrelated_files(tmp_path):
    texts = {"config.json": '{"size": 512}', "data.yaml": "[", ".old/classes.txt": "sky\nroad"}
    assert find_names(write_files(tmp_path, texts)) is None


def test_find_classes_searches_parent_but_not_sibling_dataset(tmp_path):
    write_files(tmp_path, {"images/a.png": "", "labels/a.png": "", "other/classes.txt": "cat\ndog"})
    assert find_names(tmp_path / "images", labels=str(tmp_path / "labels")) is None
    write_files(tmp_path, {"classes.txt": "sky\nroad"})
    assert find_names(tmp_path / "images", labels=str(tmp_path / "labels")) == ("sky", "road")
