"""Decides once for a set of label maps whether they encode classes as indices or as colors.

Each map casts a vote. Most maps fit one encoding only. The others, such as an all-black map,
follow them.
"""

import collections
import enum
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gan_core.data.labels.label_decoding import BLACK, MISSING, WHITE_LEVEL, DecodedMap, is_gray
from gan_core.data.labels.label_values import (
    UNLABELED,
    ClassTable,
    get_color_values,
    get_index_values,
    is_packed_grayscale,
)
from gan_core.errors import InputError, require

AUTO, INDICES, COLORS = "auto", "indices", "colors"
_OPTION = "label_encoding (--label_encoding, or --config.data.label_encoding for training)"


class Vote(enum.Enum):
    """What one label map shows about the encoding of its dataset."""

    NONE = enum.auto()  # Both readings give the same classes, or both fail.
    INDICES = enum.auto()
    COLORS = enum.auto()
    PROBABLY_COLORS = enum.auto()  # It holds unless another map needs indices.
    AMBIGUOUS = enum.auto()  # Both readings are valid, and give different classes.
    AMBIGUOUS_WHITE = enum.auto()  # White in a two-color file could be 1 or 255.


class Evidence(NamedTuple):
    """The summary of one label map that `select_encoding` needs."""

    vote: Vote
    palette_ids: dict[int, int]  # the id of each used color that is unique in the file's palette
    uses_palette_indices: bool  # Those ids are palette indices, not gray levels.
    binary_id: int | None  # with two classes, whether the second is stored as 1 or as 255


def collect_evidence(decoded: DecodedMap, table: ClassTable | None) -> Evidence:
    """Summarize one label map. `table` is None if there is no class list."""
    indices = get_index_values(decoded, table)
    palette_ids = {}
    if decoded.has_palette:
        repeats = collections.Counter(decoded.palette[: decoded.keys[-1] + 1].tolist())
        is_visible = ~decoded.is_transparent
        entries = zip(
            decoded.colors[is_visible].tolist(), indices[is_visible].tolist(), strict=True
        )
        palette_ids = {color: index for color, index in entries if repeats[color] == 1}
    uses_palette_indices = not is_packed_grayscale(decoded, table)
    if table is None:
        return Evidence(Vote.NONE, palette_ids, uses_palette_indices, None)
    binary_id = WHITE_LEVEL if table.is_binary_mask(indices) else 1 if 1 in indices else None
    return Evidence(_get_vote(decoded, table), palette_ids, uses_palette_indices, binary_id)


def _get_vote(decoded: DecodedMap, table: ClassTable) -> Vote:
    indices, colors = get_index_values(decoded, table), get_color_values(decoded, table)
    is_valid_index = np.isin(indices, [UNLABELED, *table.values])
    is_valid_color = colors != MISSING
    fits_indices = is_valid_index.all() or table.is_binary_mask(indices)
    is_chromatic = (decoded.colors != MISSING) & ~is_gray(decoded.colors) & ~decoded.is_transparent

    if not table.classes.colours:
        # The generated colors count only for maps that were rendered with exactly those.
        if is_valid_color.all() and is_chromatic.any():
            return Vote.NONE if np.array_equal(indices, colors) else Vote.COLORS
        return _get_index_vote(decoded, table) if fits_indices else Vote.NONE
    if np.array_equal(indices, colors) and is_valid_color.all():
        return Vote.NONE
    uses_palette_indices = decoded.has_palette and not is_packed_grayscale(decoded, table)
    if uses_palette_indices and (vote := _get_palette_vote(decoded, table)):
        return vote
    if not is_valid_color.all():
        if fits_indices:
            return _get_index_vote(decoded, table)
        fits_colors_better = decoded.counts @ is_valid_color > decoded.counts @ is_valid_index
        return Vote.PROBABLY_COLORS if is_chromatic.any() or fits_colors_better else Vote.NONE
    if not is_valid_index.all():
        return Vote.PROBABLY_COLORS if fits_indices else Vote.COLORS
    # Only gray maps remain, usually all-black ones.
    has_class_palette = decoded.has_palette and np.isin(decoded.palette, table.colors).all()
    if has_class_palette and table.classes.void not in colors:
        return Vote.PROBABLY_COLORS
    return Vote.AMBIGUOUS


def _get_index_vote(decoded: DecodedMap, table: ClassTable) -> Vote:
    """Return the vote of a map whose ids are valid and whose colors are not."""
    indices = get_index_values(decoded, table)
    if decoded.storage != "integer" and (indices <= 0).all():
        return Vote.NONE  # A blank map also occurs among colorized ones.
    is_two_color = 0 < len(np.unique(decoded.palette)) <= 2 and set(indices) <= {0, WHITE_LEVEL}
    if is_two_color and np.isin([1, WHITE_LEVEL], table.values).all():
        return Vote.AMBIGUOUS_WHITE
    return Vote.INDICES


def _get_palette_vote(decoded: DecodedMap, table: ClassTable) -> Vote | None:
    """Compare an indexed file's palette with the class colors. None: the palette is no evidence."""
    is_class_color = np.isin(decoded.colors, table.colors)
    is_void = decoded.keys == table.classes.void
    has_class_color = table.get_colors(decoded.keys) == decoded.colors
    if (has_class_color | (is_void & ~is_class_color)).all():  # The palette is in class order.
        hides_class = (decoded.is_transparent & ~is_void).any() and table.classes.void >= 0
        return Vote.AMBIGUOUS if hides_class else Vote.INDICES
    # Black is in nearly every palette, so it does not show that the map is colorized.
    if (is_class_color & ~decoded.is_transparent & (decoded.colors != BLACK)).any():
        return Vote.COLORS
    # An editor lists only the colors in use, in its own order. A tool's fixed palette has more.
    is_fixed = (np.delete(decoded.palette, decoded.keys) != BLACK).any()
    if not is_fixed and (decoded.colors != BLACK).any():
        return Vote.PROBABLY_COLORS
    return None


def select_encoding(maps: Iterable[tuple[str, Evidence]], requested: str = AUTO) -> str:
    """Return `INDICES` or `COLORS` for a set of label maps.

    Args:
        maps: Each map's file name and evidence.
        requested: The user's `label_encoding`, which is returned unless it is `AUTO`.

    Raises:
        InputError: The maps contradict each other, or they fit both encodings with different
            classes. The message names a file and the setting that resolves it.
    """
    voters: dict[Vote, str] = {}
    binary_ids: dict[int | None, str] = {}
    palettes = _PaletteComparison()
    for name, evidence in maps:
        voters.setdefault(evidence.vote, name)
        binary_ids.setdefault(evidence.binary_id, name)
        palettes.add(name, evidence)
    encoding = _count_votes(voters) if requested == AUTO else requested
    if encoding == INDICES and requested == AUTO:
        require(not palettes.conflict, palettes.conflict)
    if encoding == INDICES and {1, WHITE_LEVEL} <= binary_ids.keys():
        raise InputError(
            f"Some label maps contain the value 1, and others 255: {binary_ids[1]} and "
            f"{binary_ids[WHITE_LEVEL]}. If 255 marks unlabeled pixels, give it as the void value."
        )
    return encoding


def _count_votes(voters: dict[Vote, str]) -> str:
    if Vote.INDICES in voters:
        if Vote.COLORS in voters:
            raise InputError(
                f"{voters[Vote.INDICES]} encodes classes as indices, but {voters[Vote.COLORS]} as "
                f"colors. Save all label maps in one way, or set {_OPTION} to indices or colors."
            )
        return INDICES
    if Vote.COLORS in voters or Vote.PROBABLY_COLORS in voters:
        return COLORS
    if name := voters.get(Vote.AMBIGUOUS):
        raise InputError(
            f"{name}: its values could be ids or class colors, which give different classes. "
            f"Set {_OPTION} to indices or colors."
        )
    if name := voters.get(Vote.AMBIGUOUS_WHITE):
        raise InputError(
            f"{name}: white could be class 1 or the value 255. For class 1, give a palette in "
            f"which that class is white. For 255, set {_OPTION} to indices."
        )
    return INDICES


class _PaletteComparison:
    """Finds two indexed files that disagree on which color has which index."""

    def __init__(self) -> None:
        self.conflict = ""
        self._ids: dict[int, tuple[int, str]] = {}  # by color, with the file's name
        self._colors: dict[int, tuple[int, str]] = {}  # by index

    def add(self, name: str, evidence: Evidence) -> None:
        for color, index in evidence.palette_ids.items():
            other_index, other_name = self._ids.setdefault(color, (index, name))
            if other_index != index:
                self._record(
                    f"color #{color:06x} has index {other_index} in {other_name}, "
                    f"but index {index} in {name}"
                )
            if evidence.uses_palette_indices:
                other_color, other_name = self._colors.setdefault(index, (color, name))
                if other_color != color:
                    self._record(
                        f"index {index} has color #{other_color:06x} in {other_name}, "
                        f"but #{color:06x} in {name}"
                    )

    def _record(self, difference: str) -> None:
        self.conflict = self.conflict or (
            f"The label maps' palettes differ: {difference}. If the colors are the classes, a "
            "palette file is needed, with a line `R G B name` for each class. If the indices are "
            f"the class ids, set {_OPTION} to indices."
        )
