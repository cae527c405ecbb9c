"""A random segmentation dataset, and writers for each form in which a user may store it.

A form is one entry from each of `MAP_WRITERS`, `CLASS_LIST_WRITERS` and `LAYOUTS`. Add an entry
to cover another form in tests/gan_core/data/datasets/test_dataset_forms.py.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from PIL import Image

VOID = 255
VOID_COLOR = (224, 224, 192)
BLACK, WHITE = (0, 0, 0), (255, 255, 255)
NAMES = ("sky", "traffic light", "café", "road", "car", "tree", "wall")


class RandomDataset(NamedTuple):
    names: tuple[str, ...]
    colors: tuple[tuple[int, int, int], ...]
    has_void: bool
    label_maps: list[np.ndarray]  # uint8 class ids, and `VOID`
    seed: int  # of the palette orders

    @property
    def palette(self) -> np.ndarray:
        """The color of each value from 0 to 255."""
        palette = np.zeros((256, 3), np.uint8)
        palette[: len(self.colors)], palette[VOID] = self.colors, VOID_COLOR
        return palette


@st.composite
def generate_datasets(draw: st.DrawFn) -> RandomDataset:
    """Each class occurs in some map, but a map may contain a single class."""
    is_binary = draw(st.booleans())
    if is_binary:
        colors = draw(st.sampled_from([(BLACK, WHITE), (WHITE, BLACK)]))
    else:
        any_color = st.tuples(*[st.integers(0, 255)] * 3)
        color = st.sampled_from([BLACK, WHITE, (1, 1, 1), (70, 70, 70)]) | any_color
        others = draw(st.lists(color, min_size=1, max_size=len(NAMES) - 1, unique=True))
        colors = draw(st.permutations(sorted({*others, (200, 30, 90)} - {VOID_COLOR})))
    has_void = not is_binary and draw(st.booleans())
    values = [*range(len(colors)), VOID] if has_void else list(range(len(colors)))
    subsets = draw(st.lists(st.lists(st.sampled_from(values), min_size=1), max_size=3))
    seed = draw(st.integers(0, 2**16))
    rng, shape = np.random.default_rng(seed), (draw(st.integers(3, 9)), draw(st.integers(3, 9)))
    label_maps = [
        rng.permutation(np.resize(np.uint8(subset), shape).ravel()).reshape(shape)
        for subset in draw(st.permutations([values, *subsets]))
    ]
    names = tuple(draw(st.permutations(NAMES)))[: len(colors)]
    return RandomDataset(names, tuple(colors), has_void, label_maps, seed)


def _create_indexed(indices: np.ndarray, palette: np.ndarray) -> Image.Image:
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).tobytes())
    return image


def _shuffle_palette(labels: np.ndarray, palette: np.ndarray, seed: int) -> Image.Image:
    """Store only the colors in use, in another order in each file, as an editor does."""
    values = np.random.default_rng([seed, *labels.ravel()]).permutation(np.unique(labels))
    return _create_indexed((labels[..., None] == values).argmax(axis=-1), palette[values])


def _create_rgba(dataset: RandomDataset, labels: np.ndarray) -> np.ndarray:
    rgba = np.dstack([dataset.palette[labels], np.full_like(labels, 255)])
    rgba[labels == VOID] = 0
    return rgba


class MapWriter(NamedTuple):
    """`convert` returns an image, or an array, which is saved according to `suffix`."""

    convert: Callable[[RandomDataset, np.ndarray], Image.Image | np.ndarray]
    needs_colors: bool = False  # The class list must give the colors.
    suffix: str = ".png"
    supports: Callable[[RandomDataset], bool] = lambda dataset: True

    def write(self, dataset: RandomDataset, labels: np.ndarray, stem: Path) -> None:
        pixels, path = self.convert(dataset, labels), stem.with_suffix(self.suffix)
        if self.suffix == ".npy":
            np.save(path, pixels)
        else:
            (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)


_GRAY_RAMP = np.arange(256).repeat(3).reshape(256, 3)
MAP_WRITERS = {
    "gray8": MapWriter(lambda _, labels: labels),
    "gray16": MapWriter(lambda _, labels: labels.astype(np.uint16)),
    "gray_optimized": MapWriter(
        lambda data, labels: _shuffle_palette(labels, _GRAY_RAMP, data.seed)
    ),
    "rgb_indices": MapWriter(lambda _, labels: np.dstack([labels] * 3)),
    "npy": MapWriter(
        lambda _, labels: np.where(labels == VOID, -1, np.int64(labels)), suffix=".npy"
    ),
    "indexed_class_order": MapWriter(
        lambda data, labels: _create_indexed(labels, data.palette),
    ),
    "indexed_shuffled": MapWriter(
        lambda data, labels: _shuffle_palette(labels, data.palette, data.seed), needs_colors=True
    ),
    "rgb_colors": MapWriter(lambda data, labels: data.palette[labels], needs_colors=True),
    "rgba": MapWriter(_create_rgba, needs_colors=True),
    "one_bit": MapWriter(
        lambda data, labels: data.palette[labels][..., 0] == 255,
        needs_colors=True,
        supports=lambda data: set(data.colors) == {BLACK, WHITE} and not data.has_void,
    ),
}


class ClassListWriter(NamedTuple):
    """`write` saves the list in the dataset's directory, and returns any `data` overrides."""

    write: Callable[[RandomDataset, Path], dict[str, object]]
    has_colors: bool


def _write_names(dataset: RandomDataset, directory: Path) -> dict[str, object]:
    (directory / "classes.txt").write_text("\n".join(dataset.names), encoding="utf-8")
    return {"void": VOID} if dataset.has_void else {}


def _write_color_table(dataset: RandomDataset, directory: Path) -> dict[str, object]:
    names = dict(enumerate(dataset.names)) | ({VOID: "void"} if dataset.has_void else {})
    rows = [("id", "name", "r", "g", "b")]
    rows += [(value, name, *dataset.palette[value]) for value, name in names.items()]
    text = "\n".join(",".join(map(str, row)) for row in rows)
    (directory / "classes.csv").write_text(text, encoding="utf-8")
    return {}


CLASS_LIST_WRITERS = {
    "names": ClassListWriter(_write_names, has_colors=False),
    "color_table": ClassListWriter(_write_color_table, has_colors=True),
}

# The paths of an image and of its label map, without suffixes. They sort in the order of `index`.
LAYOUTS = {"directories": ("images/{index}", "labels/{index}")}


def write_dataset(
    dataset: RandomDataset, directory: Path, map_form: str, list_form: str, layout: str
) -> dict[str, object]:
    """Write `dataset` under `directory`, and return the `data` config values that read it."""
    for index, labels in enumerate(dataset.label_maps):
        image_stem, map_stem = (directory / name.format(index=index) for name in LAYOUTS[layout])
        for stem in (image_stem, map_stem):
            stem.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(dataset.palette[labels]).save(image_stem.with_suffix(".jpg"))
        MAP_WRITERS[map_form].write(dataset, labels, map_stem)
    return {"path": str(directory)} | CLASS_LIST_WRITERS[list_form].write(dataset, directory)
