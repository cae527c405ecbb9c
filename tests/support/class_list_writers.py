"""Writes one class list in each supported format, as the tools that define them do."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml
from hypothesis import strategies as st


class ClassSpec(NamedTuple):
    value: int
    name: str
    color: tuple[int, int, int]

    @property
    def hex(self):
        return "#{:02x}{:02x}{:02x}".format(*self.color)

    def join_color(self, separator):
        return separator.join(map(str, self.color))


class Writer(NamedTuple):
    file_name: str  # Class discovery finds this name.
    format_classes: Callable[[Sequence[ClassSpec]], str]
    has_ids: bool  # Otherwise, the values must count from 0.
    has_colors: bool

    def write(self, directory: Path, classes: Sequence[ClassSpec]) -> Path:
        path = directory / self.file_name
        path.write_text(self.format_classes(classes), encoding="utf-8")
        return path


def _create_lines_formatter(format_class, header=""):
    return lambda classes: header + "".join(f"{format_class(spec)}\n" for spec in classes)


def _create_table_formatter(headings, get_cells, **dialect):
    def format_classes(classes):
        output = io.StringIO()
        csv.writer(output, **dialect).writerows([headings, *map(get_cells, classes)])
        return output.getvalue()

    return format_classes


def _create_json_formatter(create_document):
    return lambda classes: json.dumps(create_document(classes), indent=1, ensure_ascii=False)


def _create_yolo_formatter(get_names):
    return lambda classes: yaml.safe_dump(
        {"path": ".", "train": "images", "nc": len(classes), "names": get_names(classes)},
        allow_unicode=True,
    )


def _get_names(classes):
    return [spec.name for spec in classes]


def _get_id2label(classes):
    return {spec.value: spec.name for spec in reversed(classes)}


def _create_hugging_face_config(classes):
    label2id = {spec.name: spec.value for spec in classes}
    return {"depths": [2, 2], "id2label": _get_id2label(classes), "label2id": label2id}


def _create_supervisely_meta(classes):
    records = [
        {"title": spec.name, "shape": "bitmap", "color": spec.hex.upper(), "geometry_config": {}}
        | {"id": 6508800 - spec.value, "hotkey": ""}
        for spec in classes
    ]
    return {"classes": records, "tags": [], "projectType": "images"}


def _create_cvat_labels(classes):
    return [
        {"name": spec.name, "id": 91000 + spec.value, "color": spec.hex, "attributes": []}
        for spec in classes
    ]


def _create_mapillary_config(classes):
    records = [
        {"color": spec.color, "instances": True, "readable": spec.name.title(), "name": spec.name}
        for spec in classes
    ]
    return {"labels": records, "version": 1.1, "mapping": "public"}


def _create_coco(classes):
    records = [{"supercategory": "all", "id": spec.value, "name": spec.name} for spec in classes]
    return {"info": {}, "images": [], "annotations": [], "categories": records[::-1]}


def _create_mmsegmentation_metainfo(classes):
    return {"classes": _get_names(classes), "palette": [spec.color for spec in classes]}


def _create_datumaro_meta(classes):
    colors = [spec.color for spec in classes]
    return {"label_map": {spec.value: spec.name for spec in classes}, "segmentation_colors": colors}


# Each maps a format to its file name and its formatter.
_NAME_FORMATS = {
    "names": ("classes.txt", _create_lines_formatter(lambda spec: spec.name)),
    "names_on_one_line": ("classes.txt", lambda classes: ", ".join(_get_names(classes))),
    "names_with_header": (
        "classes.csv",
        _create_table_formatter(["name"], lambda spec: [spec.name]),
    ),
    "json_names": ("classes.json", _create_json_formatter(_get_names)),
    "yolo_list": ("data.yaml", _create_yolo_formatter(_get_names)),
}
_ID_FORMATS = {
    "id_name": ("labels.txt", _create_lines_formatter(lambda spec: f"{spec.value} {spec.name}")),
    "id_colon_name": (
        "labels.txt",
        _create_lines_formatter(lambda spec: f"{spec.value}: {spec.name}"),
    ),
    "name_equals_id": (
        "labels.txt",
        _create_lines_formatter(lambda spec: f"{spec.name}={spec.value}"),
    ),
    "roboflow": (
        "_classes.csv",
        _create_lines_formatter(lambda spec: f"{spec.value}, {spec.name}", "Pixel Value, Class\n"),
    ),
    "ade20k_style": (
        "classes.tsv",
        _create_table_formatter(
            ["Idx", "Ratio", "Train", "Name"],
            lambda spec: [spec.value, 0.25, 900 + spec.value, spec.name],
            delimiter="\t",
        ),
    ),
    "yolo_mapping": ("data.yaml", _create_yolo_formatter(_get_id2label)),
    "hugging_face": ("config.json", _create_json_formatter(_create_hugging_face_config)),
    "id2label": ("id2label.json", _create_json_formatter(_get_id2label)),
    "name_to_id": (
        "classes.json",
        _create_json_formatter(lambda classes: {spec.name: spec.value for spec in classes}),
    ),
    "coco": ("labels.json", _create_json_formatter(_create_coco)),
}
_COLOR_FORMATS = {
    "camvid": (
        "label_colors.txt",
        _create_lines_formatter(lambda spec: f"{spec.join_color(' ')}\t{spec.name}"),
    ),
    "camvid_csv": (
        "class_dict.csv",
        _create_table_formatter(["name", "r", "g", "b"], lambda spec: [spec.name, *spec.color]),
    ),
    "hex_name": ("classes.txt", _create_lines_formatter(lambda spec: f"{spec.hex} {spec.name}")),
    "cvat": (
        "labelmap.txt",
        _create_lines_formatter(
            lambda spec: f"{spec.name}:{spec.join_color(',')}::",
            "# label:color_rgb:parts:actions\n",
        ),
    ),
    "cvat_labels": ("labels.json", _create_json_formatter(_create_cvat_labels)),
    "supervisely": ("meta.json", _create_json_formatter(_create_supervisely_meta)),
    "mapillary": ("config_v2.0.json", _create_json_formatter(_create_mapillary_config)),
    "mmsegmentation": ("classes.json", _create_json_formatter(_create_mmsegmentation_metainfo)),
    "name_to_color": (
        "classes.json",
        _create_json_formatter(lambda classes: {spec.name: spec.color for spec in classes}),
    ),
}
_ID_AND_COLOR_FORMATS = {
    "id_name_color": (
        "classes.txt",
        _create_lines_formatter(lambda spec: f"{spec.value},{spec.name},{spec.join_color(',')}"),
    ),
    "spreadsheet": (
        "classes.csv",
        _create_table_formatter(
            ["Blue", "Class Name", "Green", "ClassID", "Red", "Notes"],
            lambda spec: [spec.color[2], spec.name, spec.color[1], spec.value, spec.color[0], "ok"],
            delimiter=";",
            quoting=csv.QUOTE_ALL,
        ),
    ),
    "markdown": (
        "classes.txt",
        _create_lines_formatter(
            lambda spec: f"| {spec.value} | {spec.name} | {spec.hex} |",
            "| id | name | color |\n|---|---|---|\n",
        ),
    ),
    "datumaro": ("dataset_meta.json", _create_json_formatter(_create_datumaro_meta)),
}
WRITERS = {
    format_name: Writer(file_name, format_classes, has_ids, has_colors)
    for formats, has_ids, has_colors in (
        (_NAME_FORMATS, False, False),
        (_ID_FORMATS, True, False),
        (_COLOR_FORMATS, False, True),
        (_ID_AND_COLOR_FORMATS, True, True),
    )
    for format_name, (file_name, format_classes) in formats.items()
}

# The first name is one plain word. Otherwise, a list without a header could be ambiguous.
_FIRST_NAMES = ("background", "sky", "Straße", "道路")
_OTHER_NAMES = (
    *("road", "traffic light", "wall-brick", "Car_Door", "café", "δρόμος", "дорога", "하늘"),
    *("grade 2", "grade 1", "no", "on", "null", "3D printer", "children's toy", "red", "index"),
    *("name tag", "tv/monitor", "bus (school)", "1.10"),
)


@st.composite
def generate_class_lists(draw, *, has_gaps=False):
    """Draw 2 to 9 classes with distinct names and colors, sorted by value."""
    others = st.lists(st.sampled_from(_OTHER_NAMES), min_size=1, max_size=8, unique=True)
    names = [draw(st.sampled_from(_FIRST_NAMES)), *draw(others)]
    sizes = {"min_size": len(names), "max_size": len(names), "unique": True}
    colors = draw(st.lists(st.tuples(*[st.integers(0, 255)] * 3), **sizes))
    values = sorted(draw(st.lists(st.integers(0, 254), **sizes))) if has_gaps else range(len(names))
    return [ClassSpec(*fields) for fields in zip(values, names, colors, strict=True)]
