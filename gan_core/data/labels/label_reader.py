"""Reads a label map's file as class values, whether it stores indices or colors."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from gan_core.config.classes import Classes, Color
from gan_core.config.schema import LABEL_ENCODINGS, check_choice
from gan_core.data.images.file_sources import Entry
from gan_core.data.labels import label_values
from gan_core.data.labels.class_list import read_classes
from gan_core.data.labels.class_matching import describe_renumbering, match_classes
from gan_core.data.labels.label_decoding import (
    MISSING,
    WHITE_LEVEL,
    DecodedMap,
    EntryValues,
    decode_label_map,
)
from gan_core.data.labels.label_encoding import (
    AUTO,
    COLORS,
    INDICES,
    Evidence,
    collect_evidence,
    select_encoding,
)
from gan_core.data.labels.label_values import UNLABELED, ClassTable
from gan_core.errors import InputError, add_error_context, format_suggestion, require
from gan_core.runtime import thread_pool
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage.paths import PathLike, fetch_to_local
from gan_core.types import LabelMap, Uint8Image


class LabelReadResult(NamedTuple):
    """The classes of one label map, and what was assumed to get them."""

    decoded: DecodedMap
    values: EntryValues  # the class value of each entry of `decoded`
    snapped_pixel_count: int
    white_is_one: bool  # The map stores the second of two classes as 255.

    @property
    def labels(self) -> LabelMap:
        return self.decoded.to_label_map(self.values)

    @property
    def pixel_counts(self) -> dict[int, int]:
        return _count_pixels(self.decoded, self.values)


@dataclasses.dataclass(frozen=True)
class LabelReader:
    """Converts the bytes of label maps to class values. Its errors omit the file's name.

    Attributes:
        classes: The classes as the files number and color them. If None, any ids are accepted.
        snap: Whether a blended color gets the nearest class.
        encoding: "indices", "colors", or "auto" to decide for each file alone. For several files,
            call `resolve_encoding` first.
        target: A model's classes, to whose values the result is converted by name.
    """

    classes: Classes | None = None
    snap: bool = False
    encoding: str = AUTO
    target: Classes | None = None

    def __post_init__(self) -> None:
        check_choice("label_encoding", self.encoding, LABEL_ENCODINGS)
        require(
            self.encoding != COLORS or self.classes is not None,
            "label_encoding=colors needs a palette file, with a line `R G B name` for each class.",
        )

    def __call__(self, data: bytes) -> LabelMap:
        return self.read(data).labels

    def resolve_encoding(self, files: Sequence[Entry]) -> "LabelReader":
        """Return a reader with the one encoding that fits all of `files`.

        A corrupt file is skipped here, and reported when it is read.

        Raises:
            InputError: No single encoding can be chosen. The message names a file.
        """
        # Two classes need the pass anyway, to detect maps that disagree on 1 and 255.
        if self.encoding != AUTO and (self.classes is None or len(self.classes.names) != 2):
            return self
        return dataclasses.replace(
            self, encoding=select_encoding(self._collect_evidence(files), self.encoding)
        )

    def read(self, data: bytes) -> LabelReadResult:
        """Read one label map.

        Raises:
            InputError: The file is corrupt or lossy, or a pixel has no class.
        """
        decoded, table, encoding = decode_label_map(data), self._table, self.encoding
        if encoding == AUTO and table:
            encoding = select_encoding([("the map", collect_evidence(decoded, table))])
        snapped_pixel_count, white_is_one = 0, False
        if encoding == COLORS and table:
            values, snapped_pixel_count = self._read_colors(decoded, table)
        else:
            values = self._read_indices(decoded)
            white_is_one = bool(table and table.is_binary_mask(values))
            if white_is_one:
                values = np.where(values == WHITE_LEVEL, 1, values)
        values = self._replace_unlabeled(decoded, values)
        if self.classes:
            self.classes.check(_count_pixels(decoded, values))
        return LabelReadResult(
            decoded, self._convert_to_target(decoded, values), snapped_pixel_count, white_is_one
        )

    def describe(self) -> str:
        """Return a sentence on the encoding, which must be resolved, and on any renumbering."""
        other = INDICES if self.encoding == COLORS else COLORS
        text = f"Label encoding: {self.encoding} (label_encoding={other} overrides it)."
        if self.classes is None or self.target is None:
            return text
        if change := describe_renumbering(self.classes, self.target):
            text += f" Classes are matched to the model's by name: {change}."
        return text

    @functools.cached_property
    def result_table(self) -> ClassTable | None:
        """The classes whose values this reader returns."""
        return ClassTable(self.target) if self.target else self._table

    @functools.cached_property
    def _table(self) -> ClassTable | None:
        return ClassTable(self.classes) if self.classes else None

    @functools.cached_property
    def _target_values(self) -> dict[int, int]:
        assert self.classes and self.target
        return match_classes(self.classes, self.target)

    def _collect_evidence(self, files: Sequence[Entry]) -> Iterator[tuple[str, Evidence]]:
        def collect_file_evidence(file: Entry) -> Evidence:
            return collect_evidence(decode_label_map(file[1]()), self._table)

        futures = thread_pool.submit_in_order(collect_file_evidence, files)
        for (name, _), future in create_progress_bar(
            futures, desc="Checking label maps", total=len(files)
        ):
            if not isinstance(future.exception(), InputError):
                yield name, future.result()

    def _read_indices(self, decoded: DecodedMap) -> EntryValues:
        values = label_values.get_index_values(decoded, self._table)
        if MISSING in values:
            hint = "A palette is needed: a file with a line `R G B name` for each class"
            if self.classes and self.classes.colours:
                hint = "The label maps are read with label_encoding=indices"
            color_count = np.count_nonzero(~decoded.is_transparent)
            raise InputError(f"{color_count:,} colors found, where class ids were expected. {hint}")
        return values

    def _read_colors(self, decoded: DecodedMap, table: ClassTable) -> tuple[EntryValues, int]:
        require(
            decoded.storage != "integer",
            "it stores integers and no colors, but the label maps are read with "
            "label_encoding=colors",
        )
        values = label_values.get_color_values(decoded, table)
        is_stray = values == MISSING
        if is_stray.any():
            require(
                bool(table.classes.colours),
                "the classes have no colors. A palette is needed: a file with a line "
                "`R G B name` for each class",
            )
            values[is_stray] = label_values.resolve_stray_colors(
                decoded, is_stray, table, is_allowed=self.snap
            )
        return values, int(decoded.counts[is_stray].sum())

    def _replace_unlabeled(self, decoded: DecodedMap, values: EntryValues) -> EntryValues:
        is_unlabeled = values == UNLABELED
        if not is_unlabeled.any() or (self.classes is None and decoded.storage == "integer"):
            return values
        void = self.classes.void if self.classes else -1
        state = "have the value -1" if decoded.storage == "integer" else "are transparent"
        require(
            void >= 0,
            f"{decoded.counts[is_unlabeled].sum():,} pixels {state}. Give them a class, or give "
            "a class list and a void value such as 255",
        )
        return np.where(is_unlabeled, void, values)

    def _convert_to_target(self, decoded: DecodedMap, values: EntryValues) -> EntryValues:
        if self.classes is None or self.target is None:
            return values
        for value, count in _count_pixels(decoded, values).items():
            if value not in self._target_values:
                name = self.classes.get_name(self.classes.indices_by_value[value])
                hint = format_suggestion(name, filter(None, self.target.names))
                raise InputError(
                    f"value {value} ({count:,} pixels) is {name!r} in the maps' class list, and "
                    f"the model has no such class. {hint} Rename it in that list, or, if the maps "
                    f"have the model's ids, give classes={len(self.target.names)}"
                )
        return np.array([self._target_values[value] for value in values.tolist()])


def _count_pixels(decoded: DecodedMap, values: EntryValues) -> dict[int, int]:
    counts = collections.Counter[int]()
    for value, count in zip(values.tolist(), decoded.counts.tolist(), strict=True):
        counts[value] += count
    return dict(sorted(counts.items()))


def resize_label_map(labels: LabelMap, size: tuple[int, int]) -> LabelMap:
    """Resize `labels` to the (height, width) `size`, by the value at each output pixel's center."""
    image = Image.fromarray(labels.astype(np.int32))
    return np.asarray(image.resize(size[::-1], Image.Resampling.NEAREST))


def blend_overlay(image: Uint8Image, colorized_labels: Uint8Image) -> Uint8Image:
    """Return the average of an image and its colorized label map."""
    return image // 2 + colorized_labels // 2


def read_label_file(path: PathLike, reader: LabelReader) -> LabelMap:
    """Read one file with `reader`. Errors name the file."""
    path = fetch_to_local(path)
    require(path.is_file(), f"{path} is not a label map's file: there is no such file.")
    data = path.read_bytes()
    reader = reader.resolve_encoding([(str(path), lambda: data)])
    with add_error_context(f"{path}:", "."):
        return reader(data)


def read_label_map(
    path: PathLike,
    num_classes: int | Classes | None = None,
    palette: PathLike | Sequence[Color] | None = None,
    void: int | None = None,
    *,
    snap_colours: bool = False,
    label_encoding: str = AUTO,
) -> LabelMap:
    """Read a label map from an image or an .npy file.

    Args:
        path: The file.
        num_classes: The class count, or the result of `read_classes`. If neither this nor
            `palette` is given, any ids are accepted.
        palette: A palette file, or an RGB color for each class.
        void: The value of unlabeled pixels. Transparent pixels and -1 get it too.
        snap_colours: Whether a blended color gets the nearest class.
        label_encoding: "indices", "colors", or "auto" to infer which from the file.

    Returns:
        Class values, int32 [height, width].

    Raises:
        InputError: A pixel has no class, the format is lossy, or both encodings fit the file and
            give different classes. It is a `ValueError`.
    """
    if isinstance(num_classes, Classes):
        require(palette is None and void is None, "Classes already have a palette and a void.")
        classes = num_classes
    elif num_classes is None and palette is None:
        classes = None
    else:
        classes = read_classes(num_classes, palette, void)
    return read_label_file(path, LabelReader(classes, snap_colours, label_encoding))
