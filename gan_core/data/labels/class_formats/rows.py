"""The rows that every class list reader returns, and the syntax of ids and colors."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gan_core.config.classes import MAX_CLASSES, MAX_VALUE, Color, normalize_class_name
from gan_core.errors import InputError, require

VOID_NAMES = ("void", "unlabelled", "unlabeled", "unknown", "ignore")
MAX_ROW_LENGTH = 1000
UINT8_MINUS_ONE = 255  # what a label of -1 becomes in an 8-bit label map

NUMBER = r"-?\d{1,9}(?:\.\d*)?(?:[eE][+-]?0?\d)?"
HEX_COLOR = r"#[0-9a-fA-F]{6}(?:[0-9a-fA-F]{2})?"


class ClassRow(NamedTuple):
    location: str  # for messages, such as "line 3"
    name: str = ""
    value: int | None = None  # None if the row's index is its value
    color: Color | None = None


class ClassList(NamedTuple):
    rows: Sequence[ClassRow]
    void: int = -1  # the void value that the format defines, or -1
    has_header: bool = False  # whether the file says which field is the id


def is_void_name(name: str) -> bool:
    """Return whether `name` marks unlabeled pixels, as "Void" and "void--unlabeled" do."""
    return normalize_class_name(name.rpartition("--")[2]) in VOID_NAMES


def is_number(text: str) -> bool:
    """Return whether `text` is a decimal number."""
    return re.fullmatch(NUMBER, text) is not None


def to_integer(text: str) -> int | None:
    """Return the integer in `text`, which a spreadsheet may write as 6.0 or 6.0E+01, or None."""
    return int(float(text)) if is_number(text) and float(text).is_integer() else None


def parse_id(text: str, location: str) -> int:
    """Return the id in `text`, or raise an `InputError` that names `location`."""
    if (value := to_integer(text)) is None:
        raise InputError(f"{location}: the id {text!r} is not an integer.")
    return value


def split_color(text: str) -> list[str] | None:
    """Return the 3 or 4 channels of a color such as #4682b4 or rgb(70, 130, 180), or None."""
    if re.fullmatch(HEX_COLOR, text):
        return [str(channel) for channel in bytes.fromhex(text[1:])]
    channels = re.findall(r"[^\s,;:|()\[\]]+", re.sub(r"(?i)^rgba?", "", text))
    return channels if len(channels) in (3, 4) and all(map(is_number, channels)) else None


def parse_color(text: str, location: str) -> Color:
    """Return the first three channels of the color in `text`, which drops any alpha."""
    channels = [to_integer(channel) for channel in (split_color(text) or [])[:3]]
    color = tuple(channel for channel in channels if channel is not None and 0 <= channel <= 255)
    require(
        len(color) == 3,
        f"{location}: {text!r} is not a color. Give #rrggbb, or R G B as integers from 0 to 255.",
    )
    return color


def check_row_count(row_count: int) -> None:
    """Refuse a list that is too long, before its rows are parsed. One more row may be void."""
    require(row_count <= MAX_CLASSES + 1, f"it has over {MAX_CLASSES:,} classes, the limit.")


def check_row_length(text: str, location: str) -> None:
    """Refuse a line or a name that is too long, before it is parsed."""
    require(len(text) <= MAX_ROW_LENGTH, f"{location} is over {MAX_ROW_LENGTH:,} characters long.")


def index_rows(rows: Sequence[ClassRow]) -> dict[int, ClassRow]:
    """Return `rows` by value. A void class with id -1 gets the value 255.

    Raises:
        InputError: There are no rows, only some have a color, or an id is repeated or out of range.
    """
    require(bool(rows), "it lists no classes.")
    rows_by_value: dict[int, ClassRow] = {}
    for index, row in enumerate(rows):
        require(
            (row.color is None) == (rows[0].color is None),
            f"only one of {rows[0].location} and {row.location} has a color.",
        )
        value = index if row.value is None else row.value
        if value == -1 and is_void_name(row.name):
            value = UINT8_MINUS_ONE
        require(0 <= value <= MAX_VALUE, f"{row.location}: id {value} is outside 0 to {MAX_VALUE}.")
        if value in rows_by_value:
            earlier = rows_by_value[value]
            raise InputError(f"{earlier.location} and {row.location} both have id {value}.")
        rows_by_value[value] = row
    return rows_by_value
