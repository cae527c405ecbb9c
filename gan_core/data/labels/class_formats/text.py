"""Class lists in text files: finds the header, if there is one, and splits the cells."""

import contextlib
import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gan_core.data.labels.class_formats.lines import Line, read_lines
from gan_core.data.labels.class_formats.rows import (
    HEX_COLOR,
    MAX_ROW_LENGTH,
    ClassList,
    check_row_count,
    is_number,
)
from gan_core.data.labels.class_formats.tables import (
    CHANNEL_ROLES,
    MAX_COLUMNS,
    Role,
    get_role,
    read_table,
)
from gan_core.data.labels.class_formats.titles import MAX_TITLE_LINES
from gan_core.errors import InputError, require

_WHITESPACE = " "
_DELIMITERS = ("\t", ";", "|", ",", ":", "=", _WHITESPACE)
_CJK_DELIMITERS = str.maketrans("，、；：＝", ",,;:=")
_NAME_ROLES = (Role.NAME, Role.LABEL)
# A hex color and a spreadsheet's error value also start with #.
_COMMENT = re.compile(rf'"?(?!{HEX_COLOR}\b|#(N/A|DIV/0!|REF!|VALUE!|NAME\?|NUM!))(#|//)')
_CVAT_COMMENT = "label:color_rgb"
# An empty row, a Markdown rule or fence, or Excel's declaration of the delimiter.
_NO_CONTENT = re.compile(r'[\s,;|"]*|(?=.*(---|===))[-=|+:\s]*|```.*|"?sep=."?')


class _Header(NamedTuple):
    headings: list[str]
    delimiter: str

    @property
    def roles(self) -> set[Role]:
        return set(map(get_role, self.headings)) - {Role.UNKNOWN, Role.ALPHA}

    @property
    def is_certain(self) -> bool:
        """Whether the headings could not be class names or a title."""
        return len(self.roles - set(CHANNEL_ROLES)) > 1 or self.roles >= set(CHANNEL_ROLES)


def read_text(text: str) -> ClassList:
    """Return the classes of a table with a header, or of lines without one.

    Raises:
        InputError: The text is invalid, or has two plausible readings.
    """
    lines: list[Line] = []
    comment = ""
    for number, content in enumerate(text.translate(_CJK_DELIMITERS).splitlines(), start=1):
        if _COMMENT.match(content.strip()):
            comment = comment if lines else content.lstrip("#/ ")
        elif not _NO_CONTENT.fullmatch(content):
            lines.append(Line(number, content.strip(" ")))
            check_row_count(len(lines) - MAX_TITLE_LINES - 1)
    require(bool(lines), "it lists no classes.")

    for index, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        header, body = _parse_header(line.text), lines[index + 1 :]
        # Without a body, "red, green, blue" are names.
        if header and header.is_certain and (body or header.roles != set(CHANNEL_ROLES)):
            return _read_body(header, body)
    header = None if _CVAT_COMMENT in comment else _parse_header(comment)
    if header and header.is_certain:  # A header in a comment, as numpy.savetxt writes it.
        with contextlib.suppress(InputError):  # The comment need not describe the columns.
            return _read_body(header, lines)
    if lines[1:] and (header := _parse_header(lines[0].text)) and _is_table_start(header, lines[1]):
        return _read_body(header, lines[1:])
    return read_lines(lines)


def _is_table_start(header: _Header, first_row: Line) -> bool:
    """Return whether `header` is one, although only one of its headings is known."""
    if len(header.headings) == 1:
        return header.headings[0].lower() in ("name", "id")
    return bool(header.roles - set(CHANNEL_ROLES)) and header.delimiter in first_row.text


def _split_cells(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _parse_header(text: str) -> _Header | None:
    """Return `text` split into headings, or None if it cannot be a header."""
    if not text or len(text) > MAX_ROW_LENGTH:
        return None
    delimiter = next((mark for mark in _DELIMITERS if mark in text), "\t")
    is_spaced = delimiter == _WHITESPACE
    headings = _split_spaced_headings(text) if is_spaced else _split_cells(text, delimiter)
    while headings and not headings[-1]:
        headings.pop()
    is_valid = 0 < len(headings) <= MAX_COLUMNS and not any(map(is_number, headings))
    return _Header(headings, delimiter) if is_valid else None


def _split_spaced_headings(text: str) -> list[str]:
    """Return the headings that spaces separate, or none if `text` reads as a title."""
    if get_role(text) not in (Role.UNKNOWN, Role.OTHER_ID):
        return []  # One heading of two words, such as "Class index".
    for headings in (re.split(r"\s{2,}", text), text.split()):
        roles = set(map(get_role, headings))
        if len(headings) > 1 and (Role.UNKNOWN not in roles or roles >= {Role.ID, Role.NAME}):
            return headings
    return []


def _split_words(text: str, headings: Sequence[str]) -> list[str]:
    """Split at whitespace. The name column takes the words that the other columns leave."""
    words = _split_cells(" ".join(text.split()), _WHITESPACE)
    roles = list(map(get_role, headings))
    start = next((roles.index(role) for role in _NAME_ROLES if role in roles), len(words))
    end = start + len(words) - len(headings) + 1
    return [*words[:start], " ".join(words[start:end]), *words[end:]] if end > start else words


def _split_records(header: _Header, lines: Sequence[Line]) -> Iterator[tuple[Line, list[str]]]:
    """Yield each record's first line and its cells. A quoted cell may span lines."""
    if header.delimiter == _WHITESPACE:
        yield from ((line, _split_words(line.text, header.headings)) for line in lines)
        return
    # The final empty line is consumed only by a quote that is never closed.
    texts = [*(f"{line.text} \n" for line in lines), "\n"]
    reader = csv.reader(texts, delimiter=header.delimiter, skipinitialspace=True)
    while reader.line_num < len(lines):
        line, cells = lines[reader.line_num], next(reader)
        require(reader.line_num <= len(lines), f"{line.location} has a quote that is not closed.")
        yield line, [cell.replace("\n", "").strip() for cell in cells]


def _read_body(header: _Header, lines: Sequence[Line]) -> ClassList:
    column_count = len(header.headings)
    records, locations = [], []
    for line, cells in _split_records(header, lines):
        require(
            not any(cells[column_count:]),
            f"{line.location} has more cells than the header's {column_count}. Put double quotes "
            f"around a cell that contains {header.delimiter!r}.",
        )
        records.append((cells + [""] * column_count)[:column_count])
        locations.append(line.location)
    return read_table(header.headings, records, locations)
