"""The part of a dataset's digest that depends on how its label maps are read.

Runs store a digest of their files' bytes. A map adds to it only if its classes differ from those
that version 1 of the records had, so older runs keep their digest unless their classes changed.
"""

import numpy as np

from gan_core.data.labels.label_decoding import (
    GRAY_STEP,
    WHITE_LEVEL,
    DecodedMap,
    EntryValues,
    is_gray,
)
from gan_core.data.labels.label_reader import LabelReader, LabelReadResult
from gan_core.data.labels.label_values import ClassTable


def get_digest_suffix(result: LabelReadResult, reader: LabelReader) -> bytes:
    """Return the bytes that follow a label map's file in the digest, usually none."""
    table = reader.result_table
    if table is None:  # Nothing trains without classes.
        return b""
    baseline = _get_version_1_values(result.decoded, table)
    if table.is_binary_mask(baseline):
        baseline = baseline // WHITE_LEVEL
    if np.array_equal(result.values, baseline):
        return b""
    return result.values.astype("<i8").tobytes()


def _get_version_1_values(decoded: DecodedMap, table: ClassTable) -> EntryValues:
    """Return the class values of record version 1, or arbitrary ones for a file that it refused.

    This defines a stored digest, so it must not change.
    """
    if decoded.storage in ("integer", "bilevel"):
        return decoded.keys
    nearest, levels = table.find_nearest(decoded.colors), decoded.colors // GRAY_STEP
    if decoded.storage == "gray":
        has_class_colors = table.classes.colours and np.isin(decoded.colors, table.colors).all()
        return nearest if has_class_colors and is_gray(table.colors).all() else levels
    if decoded.storage == "indexed":
        if decoded.colors.any() and np.isin(decoded.colors, table.colors).all():
            return nearest
        is_bilevel = np.isin(decoded.palette, [0, WHITE_LEVEL * GRAY_STEP]).all()
        has_levels = is_gray(decoded.palette).all() and not is_bilevel
        return levels if has_levels and np.isin(levels, table.values).all() else decoded.keys
    colors = decoded.colors[~decoded.is_transparent]
    is_colorized = not is_gray(colors).all() or (
        table.classes.colours and np.isin(colors, table.colors).all()
    )
    return np.where(decoded.is_transparent, table.classes.void, nearest if is_colorized else levels)
