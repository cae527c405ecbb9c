"""Class lists without a header. Every line has the same layout of id, name and color."""

import csv
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from gan_core.data.labels.class_formats import titles
from gan_core.data.labels.class_formats.ambiguity import (
    check_bare_names,
    check_id_beside_color,
    check_names,
    check_not_markup,
)
from gan_core.data.labels.class_formats.rows import (
    HEX_COLOR,
    NUMBER,
    UINT8_MINUS_ONE,
    ClassList,
    ClassRow,
    check_row_count,
    check_row_length,
    parse_color,
    parse_id,
    to_integer,
)

_LABELME_IGNORE = "__ignore__"  # As the first line of labels.txt, it has the id -1.
_DELIMITERS = "\t;|,"
_SEPARATOR = r"(?:\s?[-=]>|\s[-–]\s|[\s,;:=|])++"
_CHANNELS = rf"{NUMBER}(?:{_SEPARATOR}{NUMBER}){{2}}"
_FIELDS = {
    "id": rf"[(\[]?(?P<id>{NUMBER})[)\]]?",
    "name": r"(?P<name>.*?[^\s,;:=|])",
    "color": rf"(?P<color>{HEX_COLOR}|(?i:rgb)?[(\[]?\s?{_CHANNELS}\s?[)\]]?)",
}
_CVAT = "cvat"
# In order of precedence: a number is part of a name only if no layout has a field for it.
_LAYOUTS = {
    _CVAT: re.compile(rf"(?P<name>[^:]+):\s?(?P<color>{_CHANNELS})?\s?:[^:]*:[^:]*"),
} | {
    layout: re.compile(_SEPARATOR.join(_FIELDS[field] for field in layout.split()))
    for layout in (
        *("id color", "color"),
        *("id color name", "id name color", "name id color", "color name id"),
        *("color name", "name color", "id name", "name id"),
    )
}
_QUOTED_CELL = re.compile(r"""(?<![^\s,;:=|])(["'])((?:(?!\1).|\1\1)*+)\1(?![^\s,;:=|])""")


class Line(NamedTuple):
    number: int
    text: str

    @property
    def location(self) -> str:
        return f"line {self.number}"


def read_lines(lines: Sequence[Line], max_title_count: int = titles.MAX_TITLE_LINES) -> ClassList:
    """Return the classes of lines that are not blank or comments.

    Raises:
        InputError: The lines have different layouts, or two plausible readings.
    """
    if len(lines) == 1:
        lines = _split_single_line(lines[0])
    for line in lines:
        check_row_length(line.text, line.location)
        check_not_markup(line.text, line.location)
    cleaned = [line._replace(text=_remove_decoration(line.text)) for line in lines]
    for title_count in range(min(max_title_count, max(len(lines) - 2, 0)) + 1):
        if rows := _match_layout(cleaned[title_count:]):
            for line in cleaned[:title_count]:
                _check_title_above_rows(line, cleaned[title_count], rows)
            return ClassList(rows)
    if max_title_count and _has_title_above_names(cleaned):
        return read_lines(lines[1:], max_title_count - 1)
    return _read_names(cleaned)


def _remove_decoration(text: str) -> str:
    """Remove a bullet, the quotes around cells, and empty cells at either end."""
    unquoted = _QUOTED_CELL.sub(lambda cell: cell[2].replace(cell[1] * 2, cell[1]), text)
    return re.sub(r"^[-*•]\s+", "", unquoted.strip(_DELIMITERS + " ")).strip()


def _split_single_line(line: Line) -> list[Line]:
    """Split a list that is written on one line, unless the line is one class with its fields."""
    delimiter = next((mark for mark in _DELIMITERS if mark in line.text), ",")
    cells = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))
    cells = [cell.strip() for cell in cells if cell.strip()]
    check_row_count(len(cells))
    name_count = sum(not re.fullmatch(rf"{NUMBER}[)\]]?|{HEX_COLOR}", cell) for cell in cells)
    is_one_class = len(cells) <= 5 and line.text.count("#") <= 1 and name_count <= 1
    if is_one_class or _LAYOUTS[_CVAT].fullmatch(line.text):
        return [line]
    return [line._replace(text=cell) for cell in cells]


def _match_layout(lines: Sequence[Line]) -> list[ClassRow] | None:
    """Return the rows by the first layout that all of `lines` have, or None."""
    for layout, pattern in _LAYOUTS.items():
        candidates = (pattern.fullmatch(line.text) for line in lines)
        matches = [match for match in itertools.takewhile(bool, candidates) if match]
        if len(matches) < len(lines) or _is_id_part_of_name(layout, matches):
            continue
        rows = [_create_row(line, match) for line, match in zip(lines, matches, strict=True)]
        if layout != _CVAT:
            check_names(rows)
        if "id color" in layout and matches[0]["color"][0].isdigit():
            check_id_beside_color(rows)
        return rows
    return None


def _is_id_part_of_name(layout: str, matches: Sequence[re.Match[str]]) -> bool:
    """Return whether the numbers after the names belong to them, as in "grade 1" and "grade 2".

    After only a space, they are ids if the names differ without them and they count from 0.
    """
    if "name id" not in layout:
        return False
    gaps = [match.string[match.end("name") : match.start("id")] for match in matches]
    if " " not in gaps:
        return False
    if len({match["name"] for match in matches}) < len(matches):
        return True
    values = {to_integer(match["id"]) for match in matches}
    return layout != "name id color" and values != set(range(len(matches)))


def _create_row(line: Line, match: re.Match[str]) -> ClassRow:
    fields = match.groupdict()
    return ClassRow(
        line.location,
        fields.get("name", "").strip(),
        parse_id(fields["id"], line.location) if "id" in fields else None,
        parse_color(fields["color"], line.location) if fields.get("color") else None,
    )


def _check_title_above_rows(line: Line, first_row: Line, rows: Sequence[ClassRow]) -> None:
    """Refuse a line that could be a class with missing fields, or a header with unknown names."""
    # Under "Klasse;Anzahl", the numbers after the names could be counts.
    is_unknown_header = (
        rows[0].color is None
        and first_row.text.startswith(rows[0].name)
        and any(mark in line.text and mark in first_row.text for mark in _DELIMITERS)
    )
    has_class_zero = any(row.value == 0 for row in rows)
    if is_unknown_header or not titles.is_title_above_fields(
        line.text, has_class_zero=has_class_zero
    ):
        raise titles.create_title_error(line.text, line.location)


def _has_title_above_names(lines: Sequence[Line]) -> bool:
    gaps = [after.number - before.number > 1 for before, after in itertools.pairwise(lines)]
    is_set_apart = len(gaps) > 1 and gaps[0] and not any(gaps[1:])
    # If the next line also ends in a colon, that does not mark a title.
    if len(lines) < 2 or all(line.text.endswith(":") for line in lines[:2]):
        return False
    return titles.is_title_above_names(lines[0].text, lines[0].location, is_set_apart=is_set_apart)


def _read_names(lines: Sequence[Line]) -> ClassList:
    rows = [ClassRow(line.location, line.text) for line in lines]
    check_bare_names(rows)
    if rows[0].name == _LABELME_IGNORE:
        return ClassList(rows[1:], UINT8_MINUS_ONE if len(rows) <= UINT8_MINUS_ONE else -1)
    return ClassList(rows)
