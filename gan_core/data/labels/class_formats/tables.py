"""Class lists with named columns: CSV tables with a header, and JSON or YAML records."""

import enum
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from gan_core.config.classes import normalize_class_name
from gan_core.data.labels.class_formats.rows import (
    UINT8_MINUS_ONE,
    ClassList,
    ClassRow,
    check_row_length,
    is_number,
    parse_color,
    parse_id,
    split_color,
    to_integer,
)
from gan_core.errors import InputError, require

MAX_COLUMNS = 64


class Role(enum.Enum):
    """What a column holds. The value matches its normalized heading."""

    ID = r"((class|label|category|pixel|gr[ae]y|mask) ?)?(id|idx|index|value|number)"
    OTHER_ID = r".* (id|idx|index)|trainid"  # such as Cityscapes' trainId
    NAME = r"((class|label|category|object) ?)?names?|title"
    LABEL = r"class|label|category"  # holds names or ids
    RED = r"((colou?r|rgb) )?(r|red)( value)?"
    GREEN = r"((colou?r|rgb) )?(g|green)( value)?"
    BLUE = r"((colou?r|rgb) )?(b|blue)( value)?"
    ALPHA = r"(colou?r )?(a|alpha|opacity)"
    COLOR = r"((class|label) )?(colou?r|rgba?|hex)( (colou?r|rgba?|hex|code|values?))?"
    BGR = r"(colou?r )?bgr( colou?r)?"
    UNKNOWN = r".*"


CHANNEL_ROLES = (Role.RED, Role.GREEN, Role.BLUE)
_ADE20K_HEADINGS = ["idx", "ratio", "train", "val", "name"]


class Column(NamedTuple):
    heading: str
    role: Role
    cells: Sequence[str]


@functools.lru_cache(maxsize=256)
def get_role(heading: str) -> Role:
    """Return the role of a column, however `heading` is spelled: ClassID, class_id or Class ID."""
    normalized = normalize_class_name(re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w\s]", " ", heading))
    return next(role for role in Role if re.fullmatch(role.value, normalized))


def read_table(
    headings: Sequence[str], records: Sequence[Sequence[str]], locations: Sequence[str]
) -> ClassList:
    """Return the classes of a table, whose columns may be in any order.

    Args:
        headings: The name of each column.
        records: One cell for each heading, for each class.
        locations: Where each record is in its file.

    Raises:
        InputError: A cell is invalid, or it is ambiguous which column holds the ids or the names.
    """
    require(bool(records), "it lists no classes.")
    columns = [
        Column(heading, get_role(heading), cells)
        for heading, cells in zip(headings, zip(*records, strict=True), strict=True)
        if any(cells)
    ]
    name_column = _find_name_column(columns)
    id_column = _find_id_column([column for column in columns if column is not name_column])
    colors = _parse_colors(columns, locations)
    require(
        bool(name_column or id_column or any(colors)),
        f"none of the columns {', '.join(headings)} is called id, name or color. Rename them.",
    )
    if name_column and columns[1:] and not (id_column or any(colors)):
        require(
            len(set(name_column.cells)) == len(records),
            f"the column {name_column.heading!r} repeats names, and there are no ids. A class list "
            "has one row for each class, not for each image.",
        )
    rows = []
    for index, location in enumerate(locations):
        name = name_column.cells[index] if name_column else ""
        check_row_length(name, location)
        value = parse_id(id_column.cells[index], location) if id_column else None
        require(bool(name or id_column or colors[index]), f"{location} has no name.")
        rows.append(ClassRow(location, name, value, colors[index]))
    is_ade20k = list(map(normalize_class_name, headings)) == _ADE20K_HEADINGS
    return ClassList(rows, 0 if is_ade20k else -1, has_header=True)


def _select(columns: Sequence[Column], *roles: Role) -> list[Column]:
    """Return the columns that have one of `roles`, in the order of `roles`."""
    return [column for role in roles for column in columns if column.role is role]


def _is_text(column: Column) -> bool:
    return any(cell and not is_number(cell) and not split_color(cell) for cell in column.cells)


def _find_name_column(columns: Sequence[Column]) -> Column | None:
    named = _select(columns, Role.NAME) + list(filter(_is_text, _select(columns, Role.LABEL)))
    if named:
        return min(named, key=lambda column: normalize_class_name(column.heading) != "name")
    candidates = list(filter(_is_text, _select(columns, Role.UNKNOWN)))
    require(
        len(candidates) < 2,
        f"the names could be in {_list_headings(candidates)}. Rename one column to name.",
    )
    if not candidates and _select(columns, Role.ID):
        candidates = _select(columns, Role.LABEL)  # Beside ids, these numbers are names.
    return next(iter(candidates), None)


def _has_distinct_integers(column: Column) -> bool:
    """Return whether the cells are distinct integers. Several classes may be ignored, as 255."""
    values = [to_integer(cell) for cell in column.cells if cell]
    used = [value for value in values if value not in (-1, UINT8_MINUS_ONE)]
    return None not in used and len(set(used)) == len(used)


def _find_id_column(columns: Sequence[Column]) -> Column | None:
    """Return the column of ids, or None if the rows are numbered from 0."""
    candidates = _select(columns, Role.ID)
    candidates += filter(_has_distinct_integers, _select(columns, Role.LABEL, Role.OTHER_ID))
    require(
        len({tuple(map(to_integer, column.cells)) for column in candidates}) < 2,
        f"the ids could be in {_list_headings(candidates)}. Keep only the column that has the "
        "label maps' values.",
    )
    if candidates and candidates[0].role is not Role.OTHER_ID:
        return candidates[0]
    for column in filter(_has_distinct_integers, _select(columns, Role.OTHER_ID, Role.UNKNOWN)):
        require(
            list(map(to_integer, column.cells)) == list(range(len(column.cells))),
            f"the column {column.heading!r} could hold ids. Rename it to id if it has the label "
            "maps' values, or to r, g or b, or delete it to number the rows from 0.",
        )
    return None


def _parse_colors(
    columns: Sequence[Column], locations: Sequence[str]
) -> list[tuple[int, ...] | None]:
    selected = _select(columns, *CHANNEL_ROLES)
    if selected and tuple(column.role for column in selected) != CHANNEL_ROLES:
        raise InputError(f"it has {_list_headings(selected)}, but a color needs r, g and b.")
    if not selected:
        selected = (
            _select(columns, Role.COLOR, Role.BGR)[:1]
            or [
                column
                for column in _select(columns, Role.UNKNOWN)
                if all(re.fullmatch("#[0-9a-fA-F]{6}", cell) for cell in column.cells)
            ][:1]
        )
    step = -1 if _select(selected, Role.BGR) else 1
    texts = (
        " ".join(column.cells[index] for column in selected) for index in range(len(locations))
    )
    return [
        parse_color(text, location)[::step] if text.strip() else None
        for text, location in zip(texts, locations, strict=True)
    ]


def _list_headings(columns: Sequence[Column]) -> str:
    return " or ".join(repr(column.heading) for column in columns)
