"""Combines a class list with the colors of a separate palette."""

from collections.abc import Mapping

from gan_core.config.classes import normalize_class_name
from gan_core.data.labels.class_formats.rows import ClassRow, is_void_name
from gan_core.errors import InputError, format_suggestion


def apply_palette(
    rows: Mapping[int, ClassRow], palette: Mapping[int, ClassRow], void: int
) -> dict[int, ClassRow]:
    """Return `rows` with the colors of `palette`: by name if both have names, otherwise by value.

    A void class may be in only one of them.

    Args:
        rows: The class list, by value.
        palette: Rows with colors, by value.
        void: The value for a void class that only the palette has, or -1 to choose one.

    Raises:
        InputError: A class has no color.
    """
    if rows == palette:
        return dict(rows)
    palette_by_name = {normalize_class_name(row.name): row for row in palette.values() if row.name}
    merged = {}
    for value, row in rows.items():
        name = normalize_class_name(row.name)
        is_by_name = bool(name and palette_by_name)
        match = palette.get(value)
        if is_by_name and not (match and normalize_class_name(match.name) == name):
            match = palette_by_name.get(name)
        if match is not None:
            merged[value] = row._replace(name=row.name or match.name, color=match.color)
        elif is_void_name(row.name):
            merged[value] = row
        else:
            hint = f" {format_suggestion(name, palette_by_name)}" if is_by_name else ""
            raise InputError(f"it has no color for {name or value}.{hint}")
    used_colors = {row.color for row in merged.values()}
    for value, row in palette.items():
        if is_void_name(row.name) and row.color not in used_colors:
            free_value = max(merged) + 1 if value in merged else value
            merged.setdefault(void if void >= 0 else free_value, row)
            used_colors.add(row.color)
    return merged
