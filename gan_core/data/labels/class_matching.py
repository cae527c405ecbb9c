"""Matches the class list of a set of label maps to a model's classes, by name."""

import collections
import dataclasses

from gan_core.config.classes import Classes, format_hex_color, normalize_class_name


def is_numbered(classes: Classes) -> bool:
    """Return whether `classes` came from a count, and so have no names to match."""
    return all(name in ("", str(value)) for value, name in enumerate(classes.names))


def _get_names(classes: Classes) -> dict[int, str]:
    return {
        value: normalize_class_name(name).strip()
        for value, name in enumerate(classes.names)
        if name
    }


def match_classes(source: Classes, target: Classes) -> dict[int, int]:
    """Return the value in `target` of each value of `source` that has a counterpart.

    Names match regardless of case and separators, and void matches void. A name that `target` has
    twice matches only at its own value. If either list has no names, equal values match.
    """
    if is_numbered(source) or is_numbered(target):
        mapping = {
            value: value
            for value in source.indices_by_value.keys() & target.indices_by_value.keys()
        }
    else:
        values_by_name = collections.defaultdict(list)
        for value, name in _get_names(target).items():
            values_by_name[name].append(value)
        mapping = {}
        for value, name in _get_names(source).items():
            candidates = values_by_name[name]
            if value in candidates or len(candidates) == 1:
                mapping[value] = value if value in candidates else candidates[0]
    if source.void >= 0 and target.void >= 0:
        mapping[source.void] = target.void
    return mapping


def describe_renumbering(source: Classes, target: Classes) -> str:
    """Describe one named class whose value differs between the lists, or return ""."""
    for value, target_value in match_classes(source, target).items():
        if value != target_value and value != source.void:
            return f"{source.names[value]!r} has id {value} instead of {target_value}"
    return ""


def apply_defaults(source: Classes, target: Classes) -> Classes:
    """Return `source`, with the void and the colors of `target` where it has none of its own."""
    colors = dict(zip(source.values.tolist(), source.colours, strict=False))
    if source.void < 0 <= target.void:
        inverse = {new: old for old, new in match_classes(source, target).items()}
        if target.void in inverse or target.void not in source.indices_by_value:
            source = Classes(source.names, (), inverse.get(target.void, target.void))
    if not colors and not target.colours:
        return source
    mapping = match_classes(source, target)
    target_colors = dict(zip(target.values.tolist(), target.colours, strict=False))
    merged = (
        colors.get(value)
        or target_colors.get(mapping.get(value, -1))
        or format_hex_color(generated)
        for value, generated in zip(source.values.tolist(), source.palette, strict=True)
    )
    return dataclasses.replace(source, colours=tuple(merged))
