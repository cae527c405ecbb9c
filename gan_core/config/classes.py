"""The classes of a label map: their names and colors, and the void value of unlabeled pixels.

Users specify label values, as stored in their files. Networks receive class indices. An index
equals its value, except that a void value beyond the last class, such as 255, maps to the index
directly after the last class.
"""

import colorsys
import dataclasses
import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import Int, UInt8
from numpy.typing import ArrayLike

from gan_core.errors import InputError, format_suggestion, require

MAX_CLASSES = 4096
MAX_VALUE = 2**16 - 1
VOID_NAME = "unlabelled"
_MAX_LISTED_VALUES = 8

Labels = Int[np.ndarray, "*shape"]
Color = tuple[int, ...]


def normalize_class_name(name: str) -> str:
    """Return `name` normalized for comparison: Traffic_Light is traffic light.

    Composed and decomposed accents compare equal, as do full-width and ordinary letters.
    """
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[\s_-]+", " ", folded).strip() or folded.strip()


@dataclasses.dataclass(frozen=True)
class Classes:
    """An immutable class list.

    Attributes:
        names: The class names by label value. An unused value has the name "".
        colours: The colors by class index, as #rrggbb. If empty, `palette` generates them.
        void: The label value of unlabeled pixels, or -1 if there is none.
    """

    names: tuple[str, ...] = ()
    colours: tuple[str, ...] = ()
    void: int = -1

    def __post_init__(self) -> None:
        count = len(self.names)
        require(count <= MAX_CLASSES, f"{count:,} classes are over the limit of {MAX_CLASSES:,}.")
        require(-1 <= self.void <= MAX_VALUE, f"void={self.void} must be from 0 to {MAX_VALUE}.")
        require(
            len(self.colours) in (0, self.channels)
            and all(re.fullmatch("#[0-9a-f]{6}", color) for color in self.colours),
            f"classes.colours must be {self.channels} colors such as #4682b4.",
        )

    @classmethod
    def from_count(cls, count: int, void: int = -1) -> "Classes":
        """Return `count` classes that are named after their values: "0", "1", and so on.

        Raises:
            InputError: `count` is not an integer from 1 to `MAX_CLASSES`.
        """
        is_valid = isinstance(count, numbers.Integral) and 1 <= count <= MAX_CLASSES
        require(is_valid, f"There must be 1 to {MAX_CLASSES:,} classes, not {count!r}.")
        return cls(tuple(map(str, range(count))), (), void)

    @property
    def channels(self) -> int:
        """The number of class indices, including the void index."""
        has_extra_void_index = self.void >= len(self.names)
        return len(self.names) + int(has_extra_void_index)

    @property
    def void_index(self) -> int:
        """The class index of the void value, or -1 if there is none."""
        return min(self.void, len(self.names))

    @property
    def values(self) -> Int[np.ndarray, " channels"]:
        """The label value of each class index."""
        return np.array([*range(len(self.names)), self.void][: self.channels], np.int32)

    @property
    def palette(self) -> UInt8[np.ndarray, "channels 3"]:
        """The RGB color of each class index.

        Without `colours`, consecutive hues differ by the golden angle, and void is black.
        """
        if self.colours:
            return np.array([list(bytes.fromhex(color[1:])) for color in self.colours], np.uint8)
        hsv_colors = (
            (0.58 + 0.381966 * index, 0.85 - 0.2 * (index % 3), 250 - 23 * (index % 5))
            for index in range(self.channels)
        )
        colors = np.array([colorsys.hsv_to_rgb(h % 1, s, v) for h, s, v in hsv_colors], np.uint8)
        is_class = self.values != self.void
        return colors * is_class[:, None]

    def get_name(self, index: int) -> str:
        """Return the name of the class at `index`, or `VOID_NAME` if it has none."""
        name = self.names[index] if index < len(self.names) else ""
        return name or VOID_NAME

    def index_of(self, name: str | int) -> int:
        """Return the index of a class.

        Args:
            name: A class name or a label value. Names are compared without regard to case and
                separators. An integer is always a value, and a string of digits is a value
                unless a class has that name.

        Raises:
            InputError: No class matches `name`, or several classes have that name.
        """
        query = normalize_class_name(str(name))
        indices_by_value = self.indices_by_value
        names = {
            index: normalize_class_name(self.get_name(index)) for index in indices_by_value.values()
        }
        matches = [index for index in names if names[index] == query and isinstance(name, str)]
        values = " or ".join(map(str, self.values[matches]))
        require(len(matches) < 2, f"Several classes are called {name!r}. Give a value: {values}.")
        if matches:
            return matches[0]
        indices_by_text = {str(value): index for value, index in indices_by_value.items()}
        if query in indices_by_text:
            return indices_by_text[query]
        raise InputError(f"There is no class {name!r}. {format_suggestion(query, names.values())}")

    def check(self, counts: Mapping[int, int]) -> None:
        """Check that each label value belongs to a class or is the void value.

        Args:
            counts: The number of pixels that have each label value.

        Raises:
            InputError: A value is invalid. The message is a clause, for `add_error_context`.
        """
        indices_by_value, last_value = self.indices_by_value, len(self.names) - 1
        invalid_values = [value for value in counts if value not in indices_by_value]
        if not invalid_values:
            return
        listing = ", ".join(
            f"{value} ({counts[value]:,} pixels)" for value in invalid_values[:_MAX_LISTED_VALUES]
        )
        if len(invalid_values) > _MAX_LISTED_VALUES:
            listing += f" and {len(invalid_values) - _MAX_LISTED_VALUES:,} more"
        first_invalid, is_single = invalid_values[0], len(invalid_values) == 1
        message = f"value {listing} is" if is_single else f"values {listing} are"
        if 0 <= first_invalid <= last_value:
            message += " not in the class list"
        else:
            message += f" outside 0 to {last_value}"
        if self.void < 0 and is_single and first_invalid >= 0:
            message += f". If it marks unlabeled pixels, give {first_invalid} as the void value"
        raise InputError(message)

    def indices(self, labels: ArrayLike) -> Labels:
        """Convert label values to int32 class indices of the same shape.

        Every value is validated, because a gather would silently accept one that is out of range.

        Raises:
            InputError: `labels` has neither an integer nor a boolean dtype, or fails `check`.
        """
        values = np.asarray(labels)
        require(values.dtype.kind in "iub", f"A label map must hold integers, not {values.dtype}")
        self.check(count_label_values(values))
        return np.minimum(values.astype(np.int32), len(self.names))

    def colorize(self, labels: ArrayLike) -> UInt8[np.ndarray, "*shape 3"]:
        """Return the `palette` color of each label value in `labels`."""
        return self.palette[self.indices(labels)]

    @property
    def indices_by_value(self) -> dict[int, int]:
        """The class index of each valid label value, including the void value."""
        indices = {value: value for value, name in enumerate(self.names) if name}
        if self.void >= 0:
            indices[self.void] = self.void_index
        return indices


def count_label_values(labels: Labels) -> dict[int, int]:
    """Return the number of pixels that have each value in `labels`, in ascending order of value."""
    if labels.size and labels.min() >= 0 and labels.max() <= MAX_VALUE:  # Faster than sorting.
        counts = np.bincount(labels.ravel().astype(np.intp))
        values = np.flatnonzero(counts)
        counts = counts[values]
    else:
        values, counts = np.unique(labels, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def format_hex_color(color: Iterable[int]) -> str:
    """Format RGB components in [0, 255] as #rrggbb."""
    return f"#{bytes(map(int, color)).hex()}"
