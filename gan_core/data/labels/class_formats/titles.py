"""Distinguishes a title above a class list from the list's first class."""

import re

from gan_core.config.classes import normalize_class_name
from gan_core.data.labels.class_formats.ambiguity import has_unread_field
from gan_core.errors import InputError

MAX_TITLE_LINES = 5

_TITLE_WORD = r"classes|categories|labels|names|colou?rs|palette|legend|list|export(ed)?"
_HEADING_WORD = r"class|category|label|name|colou?r|index|id"
_FILLER_WORD = r"the|my|our|all|of|and|for|map|mask|dataset|object|semantic|segmentation"
_PLAUSIBLE_CLASS_NAMES = ("label", "index", "color", "colour", "palette", "legend")
_DATE_OR_TIME = re.compile(r"\b\d{1,4}([-/.])\d\d?\1\d{1,4}\b|\b\d\d?(:\d\d){1,2}\b")


def _has_word(pattern: str, text: str) -> bool:
    return re.search(rf"\b({pattern})\b", normalize_class_name(text)) is not None


def _has_field(text: str) -> bool:
    """Return whether `text` could hold an id or a color, as no title does."""
    return bool(re.match(r"\d+\W?\s", text)) or has_unread_field(_DATE_OR_TIME.sub("", text))


def _is_generic(text: str) -> bool:
    """Return whether `text` says only that a class list follows, as "Class names" does."""
    return _has_word(f"{_TITLE_WORD}|{_HEADING_WORD}", text) and all(
        re.fullmatch(f"{_TITLE_WORD}|{_HEADING_WORD}|{_FILLER_WORD}", word)
        for word in normalize_class_name(text).split()
    )


def create_title_error(text: str, location: str) -> InputError:
    """Return the error for a line that has both readings."""
    return InputError(
        f"{location} ({text!r}) could be a title or a class. Start a title with #. If it is a "
        "class, write it like the other lines, and add a header such as `name` or `id,name`."
    )


def is_title_above_fields(text: str, *, has_class_zero: bool) -> bool:
    """Return whether a line above rows with ids or colors cannot be a class that lacks them."""
    if _has_field(text):
        return False
    is_prose = len(re.findall(r"[^\W\d]+", text)) > 2 or _has_word(_TITLE_WORD, text)
    return is_prose or _is_generic(text) or has_class_zero


def is_title_above_names(text: str, location: str, *, is_set_apart: bool) -> bool:
    """Return whether a line above bare names is a title, and not a class.

    Args:
        text: The line.
        location: Where it is in its file.
        is_set_apart: Whether a blank line follows it, and there is none between the names.

    Raises:
        InputError: It could be either.
    """
    if _has_field(text):
        return False
    if normalize_class_name(text) in _PLAUSIBLE_CLASS_NAMES:
        raise create_title_error(text, location)
    if _is_generic(text) or _has_word("classes|categories", text) or text.endswith(":"):
        return True
    if _has_word(_TITLE_WORD, text) or (is_set_apart and " " in text):
        raise create_title_error(text, location)
    return False
