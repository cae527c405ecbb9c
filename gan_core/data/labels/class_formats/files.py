"""Decodes a class list file, and passes it to the reader of its format."""

import csv
import json
import re

from gan_core.data.labels.class_formats import documents
from gan_core.data.labels.class_formats.rows import ClassList
from gan_core.data.labels.class_formats.text import read_text
from gan_core.errors import InputError, require

MACHINE_COLORS_FILE_NAME = "obj_class_to_machine_color.json"  # Supervisely's
# A COCO file has its annotations beside its categories. PyYAML's parser is slow.
MAX_KIB = {"text": 4096, "JSON": 32768, "YAML": 256}

_JSON_START = re.compile(r"""\s*(\{|\[\s*(["'\[{\]]|[-\d\s,]*+\]\s*\Z))""")
_YOLO_NAMES = re.compile(r"^names: *(\[|\{|\r?\n\s*(- |\d+:))", re.MULTILINE)


def read_file(file_name: str, data: bytes) -> ClassList:
    """Return the classes in `data`, the content of the file `file_name`.

    Raises:
        InputError: The file is invalid, over its size limit, or has two plausible readings.
    """
    text, language = _decode_file(file_name, data)
    if language == "text":
        try:
            return read_text(text)
        except csv.Error as error:
            raise InputError(f"it is not valid CSV: {error}.") from None
    document = documents.load_document(text, is_yaml=language == "YAML")
    if file_name.lower().endswith(MACHINE_COLORS_FILE_NAME):
        return documents.read_machine_colors(document)
    return documents.read_document(document)


def has_class_list(file_name: str, data: bytes) -> bool:
    """Return whether a file such as config.json is a valid document with a key for classes."""
    try:
        text, language = _decode_file(file_name, data)
        return documents.has_class_list(documents.load_document(text, is_yaml=language == "YAML"))
    except InputError:
        return False


def _decode_file(file_name: str, data: bytes) -> tuple[str, str]:
    """Return the file's text, and its language as a key of `MAX_KIB`."""
    _check_size(data, "JSON")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text. Save it as UTF-8.") from None
    require("\0" not in text, "it is not text. Save it as UTF-8 text, CSV, JSON or YAML.")
    if file_name.lower().endswith((".yaml", ".yml")) or _YOLO_NAMES.search(text):
        language = "YAML"
    else:
        is_json = file_name.lower().endswith(".json") or _JSON_START.match(text)
        language = "JSON" if is_json else "text"
    _check_size(data, language)
    return text, language


def _check_size(data: bytes, language: str) -> None:
    require(
        len(data) <= MAX_KIB[language] * 1024,
        f"it is over {MAX_KIB[language]:,} KiB, the limit for a class list in this format. Save "
        "the classes in a file of their own.",
    )
