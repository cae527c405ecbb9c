"""Creates `Classes` from a class list and a palette. `class_formats` has the readers."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from gan_core.config.classes import (
    MAX_CLASSES,
    Classes,
    Color,
    format_hex_color,
    normalize_class_name,
)
from gan_core.data.images import file_sources
from gan_core.data.labels.class_formats.documents import read_document
from gan_core.data.labels.class_formats.files import read_file
from gan_core.data.labels.class_formats.palettes import apply_palette
from gan_core.data.labels.class_formats.rows import ClassList, ClassRow, index_rows, is_void_name
from gan_core.errors import add_error_context, require
from gan_core.storage.paths import PathLike, as_path

BENCHMARK_NAMES = ("ade20k", "coco", "cityscapes")
_BLACK, _ALTERNATE_VOID_COLOR = (0, 0, 0), (255, 254, 253)


class _LoadedList(NamedTuple):
    description: str  # for messages
    rows: dict[int, ClassRow]  # by value
    void: int = -1  # as the format defines it


def read_classes(
    listed: Classes | PathLike | file_sources.Entry | Sequence[str] | int | None,
    palette: PathLike | file_sources.Entry | Sequence[Color] | None = None,
    void: int | None = None,
) -> Classes:
    """Read a class list. docs/class-lists.md has the formats.

    Args:
        listed: A file, "ade20k", "coco" or "cityscapes", a sequence of names, or a class count.
            None takes the classes from `palette`.
        palette: A file, or a sequence of (R, G, B) from 0 to 255, with the classes' colors.
        void: The value of unlabeled pixels. By default, it is the value that the file's format
            defines, or that of a class with a name such as "void" or "unlabeled".

    Returns:
        The names by value, the colors if any were given, and the void value.

    Raises:
        InputError: A list is invalid, is over a limit, or has two plausible readings.
    """
    require(listed is not None or palette is not None, "Give a class list or a palette.")
    description, rows, format_void = _load_list(palette if listed is None else listed)
    void = -1 if void is None else void
    if palette is not None:
        colors = _load_list(palette)
        require(
            all(row.color for row in colors.rows.values()),
            f"{colors.description} has no colors. Give each class one, as R G B or #rrggbb.",
        )
        with add_error_context(f"{colors.description} does not fit {description}:"):
            rows = apply_palette(rows, colors.rows, void if void >= 0 else format_void)
    if void < 0:
        named_void = next((value for value, row in rows.items() if is_void_name(row.name)), -1)
        void = format_void if format_void >= 0 else named_void
    return _create_classes(rows, void, description)


def _create_classes(rows: Mapping[int, ClassRow], void: int, description: str) -> Classes:
    # A void value that is well past the classes, such as 255, is not one of them.
    count = max((value for value in rows if value != void), default=-1) + 1
    if void == count and void in rows:
        count += 1
    require(1 <= count <= MAX_CLASSES, f"{description} must list 1 to {MAX_CLASSES:,} classes.")
    names = tuple(
        (rows[value].name or str(value)) if value in rows else "" for value in range(count)
    )
    classes = Classes(names, (), void)
    listed_colors = {value: row.color for value, row in rows.items() if row.color}
    if not listed_colors:
        return classes
    default_colors = dict(zip(classes.values.tolist(), classes.palette.tolist(), strict=True))
    if void >= 0 and _BLACK in listed_colors.values():
        default_colors[void] = _ALTERNATE_VOID_COLOR
    colors = (listed_colors.get(value) or color for value, color in default_colors.items())
    return Classes(names, tuple(map(format_hex_color, colors)), void)


def _load_list(source: object) -> _LoadedList:
    if isinstance(source, Classes):
        return _LoadedList("the model's classes", _convert_classes(source))
    if isinstance(source, numbers.Number) or (isinstance(source, str) and source.isdecimal()):
        count = int(source) if isinstance(source, str) else source
        numbered = Classes.from_count(count)  # type: ignore[arg-type]  # It checks the type.
        return _LoadedList(f"{source} classes", _convert_classes(numbered))
    if isinstance(source, str | PurePath):
        source = _open_list(source)
    is_file = isinstance(source, tuple) and len(source) == 2 and callable(source[1])
    description = source[0] if isinstance(source, tuple) and is_file else "the list"
    with add_error_context(f"{description}:"):
        if isinstance(source, tuple) and is_file:
            class_list = read_file(description, source[1]())
        else:
            class_list = read_document(_convert_arrays(source))
        rows = index_rows(class_list.rows)
        _check_coco_stuff_offset(class_list)
    return _LoadedList(description, rows, class_list.void)


def _convert_arrays(sequence: object) -> object:
    """Return an array, or a sequence of arrays, as lists."""
    if isinstance(sequence, Mapping) or not isinstance(sequence, Iterable):
        return sequence
    return [np.asarray(item).tolist() if hasattr(item, "shape") else item for item in sequence]


def _convert_classes(classes: Classes) -> dict[int, ClassRow]:
    """Return the rows of `classes`. A name that is only its value counts as no name."""
    colors = classes.palette.tolist()
    return {
        value: ClassRow(
            f"class {value}",
            "" if name == str(value) else name,
            value,
            tuple(colors[value]) if classes.colours else None,
        )
        for value, name in enumerate(classes.names)
        if name
    }


def _open_list(path_or_benchmark: PathLike) -> file_sources.Entry:
    if (name := str(path_or_benchmark).lower()) in BENCHMARK_NAMES:
        return name, (resources.files("gan_core.data") / f"class_lists/{name}.txt").read_bytes
    path = as_path(path_or_benchmark)
    require(
        path.is_file(),
        f"{path} is not a file. Give a list, or one of {', '.join(BENCHMARK_NAMES)}.",
    )
    return str(path), next(iter(file_sources.open_file_source(path).entries()))[1]


def _check_coco_stuff_offset(class_list: ClassList) -> None:
    """Refuse COCO-Stuff's labels.txt, whose ids are one higher than the values in its PNG files."""
    names = [normalize_class_name(row.name) for row in class_list.rows]
    if class_list.has_header or names[:2] != ["unlabeled", "person"]:
        return
    require(
        names[1:] != list(map(normalize_class_name, read_classes("coco").names)),
        "this is COCO-Stuff's own list, which is off by one: it has person as 1, and the dataset's "
        "PNG files have person as 0. For those files, give --classes=coco or data.classes=coco. If "
        "your label maps have the list's ids, add the header `id: name`.",
    )
