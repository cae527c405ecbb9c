"""The two readings of a decoded label map: its numbers as class ids, or its colors as classes."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Int

from gan_core.config.classes import Classes
from gan_core.data.labels.label_decoding import (
    GRAY_STEP,
    MISSING,
    WHITE_LEVEL,
    DecodedMap,
    EntryMask,
    EntryValues,
    PackedColors,
    is_gray,
    pack_colors,
    unpack_colors,
)
from gan_core.errors import InputError, require

UNLABELED = -1  # Transparent pixels, and labelme's -1. They become the void value.
FLAT_BLOCK_SIZE = 4  # A color that fills a square of this side is not a blend at an edge.
MAX_COLOR_DRIFT = 24  # The RGB distance within which a flat color is a shifted class color.
_MIN_DISPLAY_LEVEL = 32  # A palette whose gray levels are all darker is not meant for viewing.
_COLORS_PER_CHUNK = 4096
_MAX_LISTED_COLORS = 5


@dataclasses.dataclass(frozen=True)
class ClassTable:
    """The values that a label map may contain, and the packed color of each."""

    classes: Classes

    @functools.cached_property
    def values(self) -> Int[np.ndarray, " classes"]:
        return np.array(list(self.classes.indices_by_value))

    @functools.cached_property
    def colors(self) -> PackedColors:
        return pack_colors(self.classes.palette)[list(self.classes.indices_by_value.values())]

    def get_values(self, colors: PackedColors) -> EntryValues:
        """Return the first class of each color, or `MISSING` if no class has it."""
        return _look_up(self.colors, self.values, colors)

    def get_colors(self, values: EntryValues) -> PackedColors:
        """Return the color of each class, or `MISSING` for a value that is not a class."""
        return _look_up(self.values, self.colors, values)

    def find_nearest(self, colors: PackedColors) -> EntryValues:
        """Return the class that is nearest to each color in RGB space."""
        palette = unpack_colors(self.colors).astype(float)
        chunks = np.array_split(unpack_colors(colors), len(colors) // _COLORS_PER_CHUNK + 1)
        nearest = [
            ((palette**2).sum(axis=1) - 2 * rgb @ palette.T).argmin(axis=1) for rgb in chunks
        ]
        return self.values[np.concatenate(nearest)]

    def is_binary_mask(self, values: EntryValues) -> bool:
        """Return whether `values` are 0 and 255 for two classes, so that 255 means class 1."""
        is_applicable = len(self.classes.names) == 2 and self.classes.void != WHITE_LEVEL
        return is_applicable and set(values.tolist()) - {0, UNLABELED} == {WHITE_LEVEL}


def _look_up(keys: np.ndarray, values: np.ndarray, queries: np.ndarray) -> EntryValues:
    unique_keys, first = np.unique(keys, return_index=True)
    positions = np.searchsorted(unique_keys, queries).clip(max=len(unique_keys) - 1)
    matches = values[first[positions]].astype(np.int64)
    return np.where(unique_keys[positions] == queries, matches, MISSING)


def is_packed_grayscale(decoded: DecodedMap, table: ClassTable | None) -> bool:
    """Return whether the file is a grayscale map that an optimizer stored with a palette.

    Its ids are then the gray levels. A palette that repeats a level, or whose bright levels are
    mostly not class ids, only displays the indices.
    """
    palette = decoded.palette
    if not decoded.has_palette or not is_gray(palette).all():
        return False
    if len(np.unique(palette[: decoded.keys[-1] + 1])) <= decoded.keys[-1]:
        return False
    levels = np.setdiff1d(palette // GRAY_STEP, [0, WHITE_LEVEL])
    if table is None or levels.max(initial=0) < _MIN_DISPLAY_LEVEL:
        return True
    return bool(np.isin(levels, table.values).mean() >= 0.5)


def get_index_values(decoded: DecodedMap, table: ClassTable | None) -> EntryValues:
    """Return the id that each entry stores, `UNLABELED`, or `MISSING` for a chromatic color."""
    if decoded.storage == "rgb" or is_packed_grayscale(decoded, table):
        levels = np.where(is_gray(decoded.colors), decoded.colors // GRAY_STEP, MISSING)
        return np.where(decoded.is_transparent, UNLABELED, levels)
    if table is None:
        return decoded.keys
    # An overlay's palette makes its background class transparent, so a valid index is kept.
    is_unlabeled = decoded.is_transparent & ~np.isin(decoded.keys, table.values)
    return np.where(is_unlabeled, UNLABELED, decoded.keys)


def get_color_values(decoded: DecodedMap, table: ClassTable) -> EntryValues:
    """Return the class of each entry's color, `UNLABELED`, or `MISSING` for a stray color."""
    values = table.get_values(decoded.colors)
    has_class_color = table.get_colors(decoded.keys) == decoded.colors
    if decoded.has_palette and (has_class_color | (values == MISSING)).all():
        # The palette is in class order, so its indices distinguish classes that share a color.
        values = np.where(has_class_color, decoded.keys, values)
    return np.where(decoded.is_transparent, UNLABELED, values)


def resolve_stray_colors(
    decoded: DecodedMap, is_stray: EntryMask, table: ClassTable, *, is_allowed: bool
) -> EntryValues:
    """Return the nearest class of each entry in `is_stray`.

    Raises:
        InputError: A stray color fills a region, or `is_allowed` is false.
    """
    colors = decoded.colors[is_stray]
    nearest = table.find_nearest(colors)
    offsets = unpack_colors(colors) - unpack_colors(table.get_colors(nearest))
    is_distant = np.linalg.norm(offsets, axis=-1) > MAX_COLOR_DRIFT
    is_flat = np.zeros_like(is_stray)
    if is_distant.any():
        is_flat[is_stray] = is_distant & np.isin(decoded.keys[is_stray], _find_flat_keys(decoded))
    problem = f"{decoded.counts[is_stray].sum():,} pixels match no class color"
    hint = ""
    if decoded.has_palette:
        hint = ". If the file's palette indices are the class ids, set label_encoding=indices"
    if is_flat.any():
        raise InputError(
            f"{problem}. The palette does not fit: it lacks {_list_colors(decoded, is_flat)}, "
            f"which cover solid regions. Give a palette with these colors{hint}"
        )
    require(
        is_allowed,
        f"{problem}: {_list_colors(decoded, is_stray)}. Save the map without smoothing, or set "
        f"snap_colours to use the nearest class color{hint}",
    )
    return nearest


def _find_flat_keys(decoded: DecodedMap) -> EntryValues:
    """Return the keys that fill a square of side `FLAT_BLOCK_SIZE` somewhere in the map."""
    keys, is_flat = decoded.pixels, np.ones(decoded.pixels.shape, bool)
    for _ in range(FLAT_BLOCK_SIZE - 1):  # Each pass grows the square by one pixel.
        corner, is_corner_flat = keys[:-1, :-1], is_flat[:-1, :-1]
        for neighbor in (np.s_[1:, :-1], np.s_[:-1, 1:], np.s_[1:, 1:]):
            is_corner_flat = is_corner_flat & is_flat[neighbor] & (keys[neighbor] == corner)
        keys, is_flat = corner, is_corner_flat
    return np.unique(keys[is_flat])


def _list_colors(decoded: DecodedMap, selected: EntryMask) -> str:
    colors, counts = decoded.colors[selected], decoded.counts[selected]
    order = np.argsort(-counts, kind="stable")[:_MAX_LISTED_COLORS]
    text = ", ".join(f"#{colors[index]:06x} ({counts[index]:,} pixels)" for index in order)
    remainder = len(colors) - len(order)
    return f"{text} and {remainder:,} more" if remainder else text
