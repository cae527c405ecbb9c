"""Checks that refuse a class list without a header if it has a second plausible reading."""

import itertools
import re
from collections.abc import Sequence

from gan_core.data.labels.class_formats.rows import (
    HEX_COLOR,
    NUMBER,
    ClassRow,
    is_number,
    to_integer,
)
from gan_core.errors import InputError, require

_HEADER_HINT = "Add a header that names the columns, such as `name`, `id,name` or `name,r,g,b`."
# A number in a cell of its own, two numbers in a row, a hex color, or a tab.
_UNREAD_FIELD = re.compile(
    rf"(^|[,;:=|])\s*{NUMBER}\s*[,;:=|]|[,;:=|]\s*{NUMBER}$"
    rf"|(?<![^\s(\[]){NUMBER}\s+{NUMBER}(?![^\s)\]])|{HEX_COLOR}\b|\t"
)
_MARKUP = re.compile(r"""^(</|<\?|[{}])|</\w+>|[{\[(]$|^\w+\s*[:=]\s*[\[{(]\s*["'\[(]""")


def has_unread_field(text: str) -> bool:
    """Return whether `text` could contain an id or a color in a column of its own."""
    return _UNREAD_FIELD.search(text) is not None


def check_not_markup(text: str, location: str) -> None:
    """Refuse a line of XML, protobuf text or Python."""
    require(
        not _MARKUP.search(text),
        f"{location} ({text!r}) is markup or code. Save the classes as text, CSV, JSON or YAML.",
    )


def check_names(rows: Sequence[ClassRow]) -> None:
    """Refuse names that could contain a further column of numbers."""
    for row in rows:
        require(
            not has_unread_field(row.name),
            f"{row.location}: {row.name!r} could be one name or several columns. Give every line "
            f"the same columns. {_HEADER_HINT}",
        )
    stems, _, endings = zip(*(row.name.rpartition(" ") for row in rows), strict=True)
    # Before a color, a number that is the same in every row could be its first channel.
    could_be_field = bool(rows[0].color) or len(set(endings)) == len(rows) > 1
    ends_in_field = could_be_field and len(set(stems)) == len(rows) and all(map(is_number, endings))
    starts_with_field = all(is_number(row.name.partition(" ")[0]) for row in rows)
    is_identity = all(
        to_integer(row.name) == (index if row.value is None else row.value)
        for index, row in enumerate(rows)
    )
    require(
        is_identity or not (ends_in_field or starts_with_field),
        f"{rows[0].location}: the number in {rows[0].name!r} could be an id or part of the name. "
        f"{_HEADER_HINT}",
    )


def check_bare_names(rows: Sequence[ClassRow]) -> None:
    """Refuse lines that could be something other than one name each."""
    _check_leading_numbers(rows)
    check_names(rows)
    delimited_count = sum(bool(re.search("[,;:=|]", row.name)) for row in rows)
    require(
        delimited_count < max(len(rows) - 1, 2) and not (rows[1:] and _is_wrapped(rows)),
        f"{rows[0].location}: {rows[0].name!r} could be one name, several names, or several "
        f"columns. {_HEADER_HINT}",
    )


def _check_leading_numbers(rows: Sequence[ClassRow]) -> None:
    """Refuse names that start with what could be ids, as "1-sky" and "2-road" do."""
    matches = [re.match(r"(\d{1,9})[-_.)\s]+[^\W\d]", row.name) for row in rows]
    ids = {index: int(match[1]) for index, match in enumerate(matches) if match}
    if len(ids) == len(rows):
        is_plausible = len(set(ids.values())) == len(rows) and list(ids) != list(ids.values())
    else:
        is_plausible = 0 in ids.values() or len(ids) >= max(len(rows) / 2, 2)
    if is_plausible:
        raise InputError(
            f"{rows[min(ids)].location} could start with an id. Start every line with an id and a "
            "space, or add the header `name` if the numbers are part of the names."
        )


def _is_wrapped(rows: Sequence[ClassRow]) -> bool:
    """Return whether the lines could be one comma-separated list that continues on the last."""
    return all("," in row.name for row in rows[:-1])


def check_id_beside_color(rows: Sequence[ClassRow]) -> None:
    """Refuse four adjacent numbers, read as id R G B, if R G B A or R G B id is as plausible."""
    first = [row.value or 0 for row in rows]
    last = [row.color[2] for row in rows if row.color]
    could_be_alpha = len(set(last)) == 1 or set(last) <= {0, 255}
    could_be_id = _is_consecutive(last) or _is_increasing(last)
    require(
        _is_consecutive(first) or (_is_increasing(first) and not (could_be_alpha or could_be_id)),
        f"{rows[0].location}: the four numbers could be id R G B, R G B A or R G B id. Add a "
        "header that names the columns, such as `name id r g b` or `name r g b a`.",
    )


def _is_consecutive(values: Sequence[int]) -> bool:
    """Return whether `values` count from 0 or 1, in any order."""
    return any(sorted(values) == list(range(start, start + len(values))) for start in (0, 1))


def _is_increasing(values: Sequence[int]) -> bool:
    return all(before < after for before, after in itertools.pairwise(values))
