import json
import time

import numpy as np
import pytest
from hypothesis import given, settings

from gan_core import InputError, read_classes
from gan_core.config.classes import Classes
from tests.support.class_list_writers import WRITERS, generate_class_lists
from tests.support.images import FIXTURES

EXPORTS = FIXTURES / "annotation_exports"


def read_text(directory, text, file_name="list.txt"):
    (directory / file_name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_classes(directory / file_name)


@pytest.mark.parametrize("has_gaps", [False, True])
def test_read_classes_gives_same_classes_in_every_format(has_gaps, tmp_path):
    @settings(max_examples=20)
    @given(generate_class_lists(has_gaps=has_gaps))
    def check_formats(specs):
        expected_names = {spec.value: spec.name for spec in specs}
        for format_name, writer in WRITERS.items():
            if has_gaps and not writer.has_ids:
                continue
            actual = read_classes(writer.write(tmp_path, specs))
            names = {value: name for value, name in enumerate(actual.names) if name}
            assert (names, actual.void) == (expected_names, -1), format_name
            colors = [actual.colours[spec.value] for spec in specs if actual.colours]
            assert colors == [spec.hex for spec in specs if writer.has_colors], format_name

    check_formats()


SKY, ROAD, CAR = "#4682b4", "#804080", "#00008e"
FIXTURE_CLASSES = {
    "class_lists/classid.csv": Classes(("sky", "road", "car"), (SKY, ROAD, CAR)),
    "class_lists/category_id.json": Classes(("", "sky", "road")),
    "class_lists/gleason.txt": Classes(
        ("background", "benign", "Gleason 3", "Gleason 4", "Gleason 5")
    ),
    "class_lists/no_label.txt": Classes(("no label", "road", "car")),
    "labelme_list/labels.txt": Classes(("_background_", "cup", "plate"), (), 255),
    "yaml_list/data.yaml": Classes(("soil", "leaf", "stem")),
    "numbered_names/lists/classes.txt": Classes(("background", "grade 2", "grade 1")),
    "numbered_names/lists/digits.txt": Classes(("_background_", "1", "2")),
    "numbered_names/lists/labelmap.txt": Classes(
        ("background", "grade 2", "grade 1"), ("#000000", "#c82828", "#28c828")
    ),
    "json_titles/classes.json": Classes(
        ("Lake", "Meadow", "Unlabeled"), ("#1e6edc", "#3caa46", "#969696"), 2
    ),
    "json_config/config.json": Classes(("wall", "floor", "door")),
    "semicolons/info.csv": Classes(("", "wall", "sofa;couch", "rug;carpet;mat")),
    "split_lists/train/_classes.csv": Classes(("background", "crack")),
    "shared_colours/config.json": Classes(
        ("sky", "road", "dashed line", "stop line"), ("#5a8cc8", "#6e466e", "#fafafa", "#fafafa")
    ),
}


@pytest.mark.parametrize(("name", "expected"), FIXTURE_CLASSES.items(), ids=FIXTURE_CLASSES)
def test_read_classes_reads_exported_list(name, expected):
    assert (
        read_classes((FIXTURES if name.startswith("class_lists") else EXPORTS) / name) == expected
    )


def test_read_classes_keeps_ids_from_one():
    actual = read_classes(FIXTURES / "class_lists/class_index.csv")
    assert (actual.names, actual.colours[1:]) == (("", "sky", "road", "car"), (SKY, ROAD, CAR))


def test_read_classes_refuses_rgba_without_header(tmp_path):
    path = FIXTURES / "class_lists/rgba.txt"
    with pytest.raises(InputError, match=r"id R G B, R G B A .* `name r g b a`"):
        read_classes(path)
    actual = read_text(tmp_path, "name r g b a\n" + path.read_text())
    assert actual == Classes(("sky", "road"), (SKY, ROAD))


def test_read_classes_refuses_coco_stuff_list_without_header(tmp_path):
    path = EXPORTS / "coco_list/labels.txt"
    with pytest.raises(InputError, match=r"off by one.*--classes=coco.*`id: name`"):
        read_classes(path, void=255)
    assert read_text(tmp_path, "id: name\n" + path.read_text()).names[18] == "dog"


NAMES = ("sky", "traffic light", "café")
NAME_LISTS = [
    "sky\ntraffic light\ncafé",
    "sky\r\n\r\n  traffic light \r\ncafé\r\n\r\n",
    "Classes\nsky\ntraffic light\ncafé\n",
    "Classes of my street scenes\n\nsky, traffic light, café\n",
    "# exported by hand\nsky\ntraffic light\ncafé\n",
    "- sky\n- traffic light\n- café\n",
    '"sky",\n"traffic light",\n"café",\n',
    "sky, traffic light, café\n",
    "0 sky, 1 traffic light, 2 café\n",
    "0 sky\n1 traffic light\n2 café\n",
    "0 - sky\n1 - traffic light\n2 - café\n",
    "[0] sky\n[1] traffic light\n[2] café\n",
    "My street scenes\n2: café\n0: sky\n1: traffic light\n",
    "Class index\n0. sky\n1. traffic light\n2. café\n",
    "sky=0\ntraffic light=1\ncafé=2\n",
    "café 2\nsky 0\ntraffic light 1\n",
    'ID;Name\n0;sky\n1;"traffic light"\n;\n2;café\n',
    'id,name,notes\n0,sky,"blue,\nor gray"\n1,"traffic\nlight",\n2,café,\n',
    "Exported 2026-05-01 10:30\n0,sky\n1,traffic light\n2,café\n",
    "sky，traffic light、café",
    "2：café\n0：sky\n1：traffic light",
    "2 -> café\n0 -> sky\n1 -> traffic light",
    "Nr;Klasse\n0;sky\n1;traffic light\n2;café\n",
    "id,Klasse\n2,café\n0,sky\n1,traffic light\n",
    "label,name\n2,café\n0,sky\n1,traffic light\n",
    ",name\n0,sky\n1,traffic light\n2,café\n",
    "Class ID   Class name\n2   café\n0   sky\n1   traffic light\n",
    "Idx\tRatio\tName\n0\t0.5\tsky\n1\t0.3\ttraffic light\n2\t0.2\tcafé\n",
    "nc: 3\nnames: [sky, traffic light, café]\n",
    '["sky", "traffic light", "café"]',
    '[[2, "café"], [0, "sky"], [1, "traffic light"]]',
    '{"0": "sky", "2": "café", "1": "traffic light"}',
    '{"id2label": {"0": "sky", "2": "café", "1": "traffic light"}}',
    '{"label2id": {"café": "2", "sky": "0", "traffic light": "1"}}',
    '{"classes": ["café", "sky", "traffic light"], "ids": [2, 0, 1]}',
    '{"categories": [{"id": 0, "name": "sky", "supercategory": "up"},'
    '{"id": 1, "name": "traffic light"}, {"name": "café", "id": 2}]}',
]
COLOR_LISTS = [
    "1 2 3 sky\n40 50 60 traffic light\n255 0 0 café\n",
    "0 1 2 3 sky\n2 255 0 0 café\n1 40 50 60 traffic light\n",
    "sky 0 1 2 3\ntraffic light 1 40 50 60\ncafé 2 255 0 0\n",
    "255 0 0 café 2\n1 2 3 sky 0\n40 50 60 traffic light 1\n",
    "B,name,G,id,R\n3,sky,2,0,1\n6.0E+01,traffic light,50,1,40\n0,café,0,2,255\n",
    "name,r,g,b\nsky,1,2,3\ntraffic light,40,50,60\ncafé,255,0,0\n",
    "# name b g r\nsky 3 2 1\ntraffic light 60 50 40\ncafé 0 0 255\n",
    'name,BGR\nsky,"3,2,1"\ntraffic light,"60,50,40"\ncafé,"0,0,255"\n',
    "0\tsky\t1\t2\t3\n1\ttraffic light\t40\t50\t60\n2\tcafé\t255\t0\t0\n",
    "# label:color_rgb:parts:actions\nsky:1,2,3::\ntraffic light:40,50,60:lamp,pole:on\n"
    "café:255,0,0::\n",
    "sky: 1; 2; 3::\ntraffic light:40 ,50,60::\ncafé:255\t0\t0::\n",
    "sky:1,2,3\ntraffic light:40,50,60\ncafé:255,0,0\n",
    "sky (1, 2, 3)\ntraffic light (40, 50, 60)\ncafé rgb(255, 0, 0)\n",
    "#010203 sky\n#28323C traffic light\n#ff0000 café\n",
    '{"sky": [1, 2, 3], "traffic light": [40, 50, 60], "café": "#FF0000"}',
    '{"#010203": "sky", "#28323c": "traffic light", "#ff0000": "café"}',
    '{"CLASSES": ["sky", "traffic light", "café"],'
    '"PALETTE": [[1, 2, 3], [40, 50, 60], [255, 0, 0]]}',
    '{"2": {"name": "café", "rgb": [255, 0, 0]}, "0": {"name": "sky", "rgb": [1, 2, 3]},'
    '"1": {"name": "traffic light", "rgb": [40, 50, 60]}}',
    '{"2": ["café", [255, 0, 0]], "0": ["sky", [1, 2, 3]], "1": ["traffic light", [40, 50, 60]]}',
]


@pytest.mark.parametrize("text", NAME_LISTS + COLOR_LISTS)
def test_read_classes_reads_handwritten_list(text, tmp_path):
    colors = ("#010203", "#28323c", "#ff0000") if text in COLOR_LISTS else ()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read_text(tmp_path, text.encode(encoding), "list") == Classes(NAMES, colors)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Gleason 3\nGleason 4", ("Gleason 3", "Gleason 4")),
        ("class 1\nclass 0", ("class 1", "class 0")),
        ("background\nzone 2\narea 1", ("background", "zone 2", "area 1")),
        ("background\n2 wheeler\ncar", ("background", "2 wheeler", "car")),
        ("background,1,2,3,4,5", ("background", "1", "2", "3", "4", "5")),
        ("red, green, blue", ("red", "green", "blue")),
        ("wall\nbuilding, edifice\nsky", ("wall", "building, edifice", "sky")),
        ("name\n1 euro\n2 euro", ("1 euro", "2 euro")),
        ("name\nlabel\nbottle", ("label", "bottle")),
        ("0\n1\n2", ("0", "1", "2")),
        ("id\n1\n3", ("", "1", "", "3")),
        ("0: background\n1: 5\n2: 10", ("background", "5", "10")),
        ("grade 2 200 40 40\ngrade 1 40 200 40", ("grade 2", "grade 1")),
        ("# label:color_rgb:parts:actions\n2:1,2,3::\n1:4,5,6::", ("2", "1")),
        ("background:::\ncat:::", ("background", "cat")),
        ("names: [no, on, 1.10, 007]", ("no", "on", "1.10", "007")),
        ("__ignore__\n_background_\n1\n2", ("_background_", "1", "2")),
    ],
)
def test_read_classes_keeps_names_verbatim(text, expected, tmp_path):
    assert read_text(tmp_path, text).names == expected


@pytest.mark.parametrize(
    ("file_name", "text", "expected"),
    [
        (
            "objectInfo150.txt",
            "Idx\tRatio\tTrain\tVal\tName\n1\t0.2\t90\t9\thut, shack\n2 \t0.1\t80\t8\tbed \n",
            Classes(("", "hut, shack", "bed"), (), 0),
        ),
        (
            "obj_class_to_machine_color.json",
            '{"kiwi": [2, 2, 2], "lemon": [1, 1, 1]}',
            Classes(("background", "lemon", "kiwi")),
        ),
        (
            "config.json",
            '{"labels": [{"name": "animal--bird"}, {"name": "void--unlabeled"}]}',
            Classes(("animal--bird", "void--unlabeled"), (), 1),
        ),
        (
            "classes.json",
            '{"metainfo": {"classes": ["hut", "bed"]}, "reduce_zero_label": true}',
            Classes(("", "hut", "bed"), (), 0),
        ),
        ("list.txt", "-1 ignore\n0 sky", Classes(("sky",), (), 255)),
    ],
)
def test_read_classes_applies_format_conventions(file_name, text, expected, tmp_path):
    assert read_text(tmp_path, text, file_name) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no classes"),
        ("id,name,r,g,b", "lists no classes"),
        ("café\nsky".encode("cp1252"), "not UTF-8"),
        ("0 sky\n0 road", "line 1 and line 2 both have id 0"),
        ("0 sky\nroad\n2 car", "line 1 could start with an id"),
        ("0 sky\n5000 road", "1 to 4,096 classes"),
        ("id,name\nn/a,sky", "'n/a' is not an integer"),
        ("id,name\n0,hut, shack", "more cells than the header"),
        ("0.5 0.5 1 sky", "integers from 0 to 255"),
        ("1 2 300 sky", "integers from 0 to 255"),
        ("name,r,g\nsky,1,2", "needs r, g and b"),
        ("name,color\nsky,#010203\nroad,", "only one of line 2 and line 3 has a color"),
        ("1 2 sky\n3 4 road", "could be an id or part of the name"),
        ("sky 1\nroad 2", "could be an id or part of the name"),
        ("0 sky 7\n1 road 9", "could be an id or part of the name"),
        ("1\n2\n3", "could be an id or part of the name"),
        ("0,sky,7\n1,road,9", "could be one name or several columns"),
        ("0 sky 1 2 3 255\n1 road 4 5 6 255", "Add a header"),
        ("sky 1 2 3\nroad\ncar 4 5 6", "several columns"),
        ("70 130 180 0 sky\n128 64 128 1 road", "R G B id"),
        ("0 0 0 255 sky\n255 0 0 255 road", "R G B A"),
        ("sky, road,\ncar, tree", "several names"),
        ("sky,nature\nroad,flat", "several columns"),
        ("background\n1 sky\n2 road", "could be a title or a class"),
        ("background\nsky 1 2 3\nroad 4 5 6", "could be a title or a class"),
        ("name tag:0,NaN,0::\nsky:1,2,3::\nroad:4,5,6::", "could be a title or a class"),
        ("#REF!,sky\n1,road\n2,car", "could be a title or a class"),
        ('id,name\n0,"sky\n1,road', "line 2 has a quote that is not closed"),
        ("1-sky\n2-road", "line 1 could start with an id"),
        ("0 sky 0 9 9 255\n1 road 0 7 7 255", "could be an id or part of the name"),
        ("image,label\na.png,cat\nb.png,dog\nc.png,cat", "not for each image"),
        ('{"names": {"1": "a", "0": "b"}, "colors": ["#000000", "#ffffff"]}', "Sort the entries"),
        ("sky:1,2,3::\nroad:4,5,6::\nTotal,240", "several columns"),
        ("sky:\nroad:\ncar:", "several columns"),
        ("label\nbottle\ncap", "could be a title or a class"),
        ("Street labels\nsky\nroad", "could be a title or a class"),
        ("My street scenes\n\nsky\nroad", "could be a title or a class"),
        ("Klasse;Anzahl\nsky;1500\nroad;0", "could be a title or a class"),
        ("name,code\nsky,4\nroad,2", "'code' could hold ids"),
        ('[{"name": "sky", "key": 4}, {"name": "road", "key": 2}]', "'key' could hold ids"),
        ("name,id,trainId\na,0,255\nb,1,255\nc,7,0", "ids could be in 'id' or 'trainId'"),
        ("id,de,fr\n0,Himmel,ciel", "names could be in 'de' or 'fr'"),
        ('{"1": 0, "2": 1}', "could both be the ids"),
        ('{"0": "sky", "0": "road"}', "'0' occurs twice"),
        ("names:\n  0: sky\n  0: road", "'0' occurs twice"),
        ("nc: 3\nnames: [sky, road]", "'nc' does not equal"),
        ('{"classes": ["a", "b"], "labels": ["b", "a"]}', "list different classes"),
        ('{"classes": ["a", "b"], "palette": [[1, 2, 3]]}', "2 classes, but 1 colors"),
        ('{"model_type": "segformer"}', "no key such as 'names'"),
        ('["sky", null]', "entry 2 has no name"),
        ('["sky", "road",]', "not valid JSON"),
        ("names: [sky", "not valid YAML"),
        ("item {\n  id: 1\n  name: 'sky'\n}", "markup or code"),
        ("<labels>\n<label>sky</label>\n</labels>", "markup or code"),
    ],
)
def test_read_classes_refuses_invalid_or_ambiguous_list(text, message, tmp_path):
    with pytest.raises(InputError, match=f"list.txt.*{message}"):
        read_text(tmp_path, text)


def create_alias_chain(format_level):
    levels = [f"a{i}: &a{i} {format_level(', '.join([f'*a{i - 1}'] * 9))}" for i in range(1, 30)]
    return "\n".join(["a0: &a0 {x: y}", *levels, "names: *a29"])


OVERSIZED_FILES = {
    "deep.json": (lambda: "[" * 10**6, "nested too deeply"),
    "deep.yaml": (lambda: "names:\n" + "- " * 10**4 + "x", "nested too deeply"),
    "aliases.yaml": (lambda: create_alias_chain(lambda items: f"[{items}]"), "100 YAML aliases"),
    "merges.yaml": (
        lambda: create_alias_chain(lambda items: f"{{<<: [{items}]}}"),
        "100 YAML aliases",
    ),
    "large.yaml": (lambda: "#" * 2**19, "over 256 KiB"),
    "large.txt": (lambda: "a" * 2**23, "over 4,096 KiB"),
    "rows.txt": (lambda: "a\n" * 10**6, "over 4,096 classes"),
    "line.txt": (lambda: "a\n" + "1 " * 10**6, "over 1,000 characters"),
    "rule.txt": (lambda: "a\n" + "-" * 10**6 + "x", "over 1,000 characters"),
    "wide.json": (lambda: json.dumps([{f"k{i}": 1} for i in range(4000)]), "64 different keys"),
    "digits.json": (lambda: f"[{'9' * 10**5}]", "not valid JSON"),
}


@pytest.mark.parametrize("file_name", OVERSIZED_FILES)
def test_read_classes_refuses_oversized_file_quickly(file_name, tmp_path):
    create_text, message = OVERSIZED_FILES[file_name]
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, create_text(), file_name)
    assert time.process_time() - start < 5


def test_read_classes_does_not_execute_yaml_tags(tmp_path):
    text = f"names: !!python/object/apply:os.mkdir ['{tmp_path}/created']"
    read_text(tmp_path, text, "data.yaml")
    assert not (tmp_path / "created").exists()


def test_read_classes_matches_palette_by_name(tmp_path):
    (tmp_path / "palette").write_text("0 0 9 Road\n0 0 7 SKY\n")
    assert read_classes(["sky", "road"], tmp_path / "palette").colours == ("#000007", "#000009")
    (tmp_path / "with void").write_text("5 5 5 void\n0 0 9 Road\n0 0 7 SKY\n")
    expected = Classes(("sky", "road"), ("#000007", "#000009", "#050505"), 255)
    assert read_classes(["sky", "road"], tmp_path / "with void", 255) == expected
    with pytest.raises(InputError, match="no color for car"):
        read_classes(["sky", "road", "car"], tmp_path / "palette")


@pytest.mark.parametrize(
    "palette",
    [[(0, 0, 7), (0, 0, 9)], np.array([[0, 0, 7], [0, 0, 9]], np.uint8), ["#000007", "#000009"]],
)
def test_read_classes_matches_unnamed_palette_by_value(palette):
    assert read_classes(("sky", "road"), palette) == Classes(
        ("sky", "road"), ("#000007", "#000009")
    )


def test_read_classes_finds_void_by_name_and_skips_gaps(tmp_path):
    classes = read_text(tmp_path, "1 sky\n3 zone 2\n255 Ignore\n")
    assert (classes.names, classes.void) == (("", "sky", "", "zone 2"), 255)
    assert classes.indices([1, 255, 3]).tolist() == [1, 4, 3]
    assert [classes.index_of(name) for name in ("Zone_2", 1, "255", "unlabelled")] == [3, 1, 4, 4]
    with pytest.raises(InputError, match=r"value 2 \(1 pixels\) is not in the class list"):
        classes.indices([2])
    with pytest.raises(InputError, match="Did you mean sky"):
        classes.index_of("skye")


def test_read_classes_reads_benchmark_lists():
    ade, coco, city = map(read_classes, ("ade20k", "coco", "cityscapes"))
    actual = [(classes.channels, classes.void) for classes in (ade, coco, city)]
    assert actual == [(151, 0), (183, 255), (35, 0)]
    assert (ade.names[150], coco.names[0], city.names[26]) == ("flag", "person", "car")
    assert len(np.unique(ade.palette, axis=0)) == 151


def test_index_of_takes_integer_as_value_and_string_as_name():
    assert [Classes(("1", "2", "3")).index_of(name) for name in ("1", 1, np.int32(1))] == [0, 1, 1]


def test_index_of_ignores_case_and_unicode_composition():
    classes = Classes(("_background_", "Café", "Straße", "δρόμος", "Дорога", "ガラス", "하늘"))
    queries = ("background", "CAFE\u0301", "STRASSE", "ΔΡΌΜΟΣ", "дорога", "ｶﾞﾗｽ")
    assert [classes.index_of(name) for name in queries] == [0, 1, 2, 3, 4, 5]
    assert classes.index_of("\u1112\u1161\u1102\u1173\u11af") == 6
