"""Class lists in JSON and YAML documents, and in Python sequences."""

import json
import numbers
import re
from collections.abc import Mapping, Sequence

import yaml

from gan_core.config.classes import MAX_CLASSES, normalize_class_name
from gan_core.data.labels.class_formats.lines import Line, read_lines
from gan_core.data.labels.class_formats.rows import (
    MAX_ROW_LENGTH,
    ClassList,
    ClassRow,
    check_row_count,
    split_color,
    to_integer,
)
from gan_core.data.labels.class_formats.tables import MAX_COLUMNS, read_table
from gan_core.errors import InputError, require

_MAX_ALIASES = 100  # Each one multiplies the work that a few bytes can cause.
# Keys are compared as `plain_name` gives them.
_LIST_KEYS = ("id2label", "label map", "names", "class names", "classes", "categories", "labels")
_INVERSE_LIST_KEY = "label2id"
_PALETTE_KEYS = ("palette", "colors", "colours", "segmentation colors")
_ID_KEYS = re.compile(r"((class|label|category|pixel) )?(ids|indices|values)")
_WRAPPER_KEYS = ("metainfo", "dataset meta")
# Supervisely's and CVAT's records, whose "id" can be a key of the server's database.
_SERVER_RECORD_KEYS = ({"title", "shape"}, {"name", "color", "attributes"})
_KEY_ID = "class id"  # the heading of a mapping's keys, which must not hide a record's "id"

_Record = dict[str, str]


def _create_mapping(pairs: Sequence[tuple[str, object]]) -> dict[str, object]:
    """Refuse a repeated key, of which both libraries would keep the last."""
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"the key {key!r} occurs twice.")
        mapping[key] = value
    return mapping


class _YamlLoader(yaml.BaseLoader):
    """Builds only strings, lists and dicts.

    Unlike `safe_load`, it keeps names such as `no` and `1.10` as they are written, and does not
    expand merge keys, whose cost is exponential in the file's size.
    """

    alias_count = 0

    def fetch_alias(self) -> None:
        self.alias_count += 1
        require(self.alias_count <= _MAX_ALIASES, f"it has over {_MAX_ALIASES} YAML aliases.")
        super().fetch_alias()

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, object]:  # type: ignore[override]
        return _create_mapping(
            [
                (str(self.construct_scalar(key)), self.construct_object(value, deep))
                for key, value in node.value
            ]
        )


def load_document(text: str, *, is_yaml: bool) -> object:
    """Parse JSON or YAML `text`, or raise an `InputError`."""
    language = "YAML" if is_yaml else "JSON"
    try:
        if is_yaml:
            return yaml.load(text, _YamlLoader)
        return json.loads(text, object_pairs_hook=_create_mapping)
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"its {language} is nested too deeply.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"it is not valid {language}: {' '.join(str(error).split())}.") from None


def has_class_list(document: object) -> bool:
    """Return whether `document` has a key that tools use for their class lists."""
    return bool(_find_lists(_get_fields(document)))


def read_document(document: object) -> ClassList:
    """Return the classes of a list or a mapping, which may be under a key such as "names".

    Raises:
        InputError: The structure is unknown, or its parts contradict each other.
    """
    fields = _get_fields(document)
    lists = _find_lists(fields)
    if not lists or (len(fields) > 1 and all(map(_is_color, fields.values()))):
        palette = next(
            (fields[key] for key in _PALETTE_KEYS if _is_collection(fields.get(key))), None
        )
        return _read_collection(document if palette is None or _is_color(palette) else palette)
    class_list, *others = (_read_collection(lists[key], _get_columns(fields), key) for key in lists)
    names = [[row.name for row in _sort_rows(other)] for other in (class_list, *others)]
    require(
        all(other_names == names[0] for other_names in names),
        f"the keys {' and '.join(map(repr, lists))} list different classes. Keep only one.",
    )
    count = len(class_list.rows)
    require(
        to_integer(_to_text(fields.get("nc", count))) == count,
        f"its key 'nc' does not equal its number of names, {count}.",
    )
    if _to_text(fields.get("reduce zero label")).lower() == "true":
        # MMSegmentation: 0 is void in the label maps, and the first class is 1.
        rows = enumerate(_sort_rows(class_list), start=1)
        return ClassList([row._replace(value=value) for value, row in rows], void=0)
    return class_list


def read_machine_colors(document: object) -> ClassList:
    """Return the classes of Supervisely's machine masks, whose gray levels are ids from 1."""
    if not isinstance(document, Mapping):
        raise InputError("it is not a mapping from class names to gray levels.")
    ids = {"background": "0"} if "background" not in document else {"unlabeled": "0"}
    for name, level in document.items():
        ids[name] = (split_color(_to_text(level)) or [_to_text(level)])[0]
    return _read_records([{"name": name, "id": value} for name, value in ids.items()])


def _sort_rows(class_list: ClassList) -> list[ClassRow]:
    return sorted(class_list.rows, key=lambda row: row.value or 0)


def _is_collection(node: object) -> bool:
    return isinstance(node, Mapping | list | tuple) and len(node) > 0


def _is_color(node: object) -> bool:
    return split_color(_to_text(node)) is not None


def _get_fields(document: object) -> dict[str, object]:
    """Return the top-level values by normalized key, with those of MMSegmentation's wrapper."""
    if not isinstance(document, Mapping):
        return {}
    fields = {normalize_class_name(str(key)): value for key, value in document.items()}
    for key in _WRAPPER_KEYS:
        if isinstance(inner := fields.get(key), Mapping):
            fields |= {
                normalize_class_name(str(inner_key)): value for inner_key, value in inner.items()
            }
    return fields


def _find_lists(fields: Mapping[str, object]) -> dict[str, object]:
    keys = [key for key in _LIST_KEYS if _is_collection(fields.get(key))]
    if not keys and _is_collection(fields.get(_INVERSE_LIST_KEY)):  # It loses repeated names.
        keys = [_INVERSE_LIST_KEY]
    return {key: fields[key] for key in keys}


def _get_columns(fields: Mapping[str, object]) -> dict[str, object]:
    """Return the lists of ids and colors that accompany a list of names, by heading."""
    return {
        "color" if key in _PALETTE_KEYS else "id": value
        for key, value in fields.items()
        if (key in _PALETTE_KEYS or _ID_KEYS.fullmatch(key)) and _is_collection(value)
    }


def _to_text(node: object) -> str:
    """Return a scalar or a short flat list as a table cell, and anything else as "".

    It never recurses, so that nesting does not multiply the work.
    """
    if isinstance(node, Mapping) and len(node) <= 4 and {"r", "g", "b"} <= node.keys():
        node = [node["r"], node["g"], node["b"]]
    parts = node if isinstance(node, list | tuple) else [node]
    if len(parts) > MAX_COLUMNS or not all(isinstance(part, str | numbers.Real) for part in parts):
        return ""
    # One character past the limit is enough for a name to be refused.
    return ", ".join(str(part)[: MAX_ROW_LENGTH + 1].strip() for part in parts)


def _read_collection(
    collection: object, columns: Mapping[str, object] | None = None, key: str = ""
) -> ClassList:
    if isinstance(collection, Mapping):
        check_row_count(len(collection))
        records = _convert_mapping(collection, has_name_keys=key == _INVERSE_LIST_KEY)
    elif isinstance(collection, list | tuple):
        check_row_count(len(collection))
        if collection and all(isinstance(item, list | tuple) for item in collection):
            return _read_tuples(collection)
        records = [_convert_item(item) for item in collection]
    else:
        raise InputError("it is neither a list nor a mapping of classes.")
    for heading, column in (columns or {}).items():
        for record, cell in zip(records, _match_column(column, records, heading), strict=True):
            record[heading] = _to_text(cell)
    return _read_records(records)


def _match_column(column: object, records: Sequence[_Record], heading: str) -> Sequence[object]:
    """Return one item of `column` for each record: by name or id, or else by order."""
    keys = [
        record.get(_KEY_ID) or record.get("id", str(index)) for index, record in enumerate(records)
    ]
    if isinstance(column, Mapping):
        return [
            column.get(record.get("name"), column.get(key))
            for record, key in zip(records, keys, strict=True)
        ]
    items = list(column) if isinstance(column, list | tuple) else []
    require(
        len(items) == len(records), f"it has {len(records)} classes, but {len(items)} {heading}s."
    )
    ids = [to_integer(key) or 0 for key in keys]
    require(
        ids == sorted(ids),
        f"its {heading}s could be in the order of the entries or of their ids. Sort the entries.",
    )
    return items


def _read_tuples(items: Sequence[Sequence[object]]) -> ClassList:
    """Read items such as [70, 130, 180] or ["sky", [70, 130, 180]] as lines without a header."""
    lines = []
    for number, item in enumerate(items, start=1):
        cells = [" ".join(_to_text(cell).split()) for cell in item[:MAX_COLUMNS]]
        require(bool(cells) and all(cells), f"entry {number} is not a name, an id or a color.")
        lines.append(Line(number, "\t".join(cells)))
    return read_lines(lines)


def _convert_item(item: object) -> _Record:
    """Return a record, a color, an integer id or a name as a record."""
    if _is_color(item):
        return {"color": _to_text(item)}
    if isinstance(item, Mapping):
        require(len(item) <= MAX_COLUMNS, f"an entry has over {MAX_COLUMNS} keys.")
        record = {str(key): _to_text(value) for key, value in item.items()}
        is_from_server = any(keys <= record.keys() for keys in _SERVER_RECORD_KEYS)
        if is_from_server and (to_integer(record.get("id", "")) or 0) > MAX_CLASSES:
            del record["id"]
        return record
    if isinstance(item, list | tuple) and item:  # ["sky", [70, 130, 180]] or ["sky", 70, 130, 180]
        color = item[1] if len(item) == 2 else item[1:MAX_COLUMNS]
        require(_is_color(color), "an entry is a list, but not a color, or a name and a color.")
        return {"name": _to_text(item[0]), "color": _to_text(color)}
    is_id = isinstance(item, numbers.Integral) and not isinstance(item, bool)
    return {"id" if is_id else "name": _to_text(item)}


def _convert_mapping(mapping: Mapping[object, object], *, has_name_keys: bool) -> list[_Record]:
    """Return the records of a mapping whose keys are ids, colors or names."""
    keys = [_to_text(key) for key in mapping]
    records = [_convert_item(value) for value in mapping.values()]
    if not has_name_keys and all(to_integer(key) is not None for key in keys):
        require(
            not any(record.keys() == {"id"} for record in records),
            'its keys and its values could both be the ids. Write {"id2label": {"0": "name"}}.',
        )
        heading = _KEY_ID
    elif all(map(split_color, keys)):
        heading = "color"
    else:
        heading = "name"
        for key, record in zip(keys, records, strict=True):
            if record.keys() == {"name"}:  # YAML gives an id as a string.
                record["id"] = record.pop("name")
                require(
                    to_integer(record["id"]) is not None,
                    f"it has no key such as 'names', 'classes' or 'id2label' with a class list, "
                    f"and its key {key!r} has no id or color.",
                )
    return [{heading: key} | record for key, record in zip(keys, records, strict=True)]


def _read_records(records: Sequence[_Record]) -> ClassList:
    headings = list(dict.fromkeys(heading for record in records for heading in record))
    require(len(headings) <= MAX_COLUMNS, f"its entries have over {MAX_COLUMNS} different keys.")
    return read_table(
        headings,
        [[record.get(heading, "") for heading in headings] for record in records],
        [f"entry {number}" for number in range(1, len(records) + 1)],
    )
