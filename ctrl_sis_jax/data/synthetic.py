"""The demo's dataset: synthetic landscapes in which each class is a blend of four base colors."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

from gan_core.data.datasets.synthetic_cache import get_cached_archive
from gan_core.data.images.decoding import encode_image
from gan_core.types import LabelMap, Uint8Image

FILE_PREFIX = "landscapes-"
VERSION = 2  # Increment this when the rendered scenes change.
VALIDATION_FRACTION = 1 / 16
# Each scene samples the blend weights of each class from this distribution.
USUAL_SHARES = (0.7, 0.1, 0.1, 0.1)
BLEND_STDDEV = 0.2
# For each class: its palette color, followed by its four base colors.
CLASSES = {
    "sky": [(70, 130, 180), (110, 175, 245), (250, 165, 110), (35, 40, 95), (205, 205, 205)],
    "ground": [(152, 251, 152), (85, 165, 70), (225, 200, 130), (235, 240, 245), (95, 55, 45)],
    "water": [(0, 60, 200), (30, 90, 190), (50, 195, 190), (105, 90, 60), (225, 235, 250)],
    "house": [(120, 120, 120), (185, 60, 50), (240, 215, 80), (150, 150, 165), (50, 60, 130)],
    "tree": [(107, 142, 35), (25, 100, 45), (215, 115, 30), (240, 160, 200), (190, 225, 70)],
}
BASE_COLORS = np.array([colors[1:] for colors in CLASSES.values()])
SKY, GROUND, WATER, HOUSE, TREE = range(len(CLASSES))


class SyntheticScene(NamedTuple):
    """An image, its label map and its blend weights, which sum to 1 and may be negative."""

    image: Uint8Image
    labels: LabelMap
    blend_weights: Float[np.ndarray, "classes base_colors"]


def _sample_label_map(rng: np.random.Generator, height: int, width: int) -> LabelMap:
    canvas = Image.new("L", (width, height), SKY)
    draw = ImageDraw.Draw(canvas)
    scale = np.array([width, height])

    def to_pixel_box(x: float, y: float, radius_x: float, radius_y: float) -> list[float]:
        return [*(scale * [x - radius_x, y - radius_y]), *(scale * [x + radius_x, y + radius_y])]

    left, right = rng.uniform(0.35, 0.6, 2) * height
    draw.polygon([(0, left), (width, right), (width, height), (0, height)], GROUND)
    draw.ellipse(to_pixel_box(*rng.uniform([0.1, 0.8, 0.2, 0.1], [0.9, 0.95, 0.45, 0.18])), WATER)
    house_x, tree_x = rng.permutation(rng.uniform([0.12, 0.6], [0.4, 0.88]))

    y, radius_x, radius_y = rng.uniform([0.45, 0.11, 0.09], [0.6, 0.19, 0.15])
    draw.rectangle(to_pixel_box(house_x, y, radius_x, radius_y), HOUSE)
    roof = [
        (house_x - 1.2 * radius_x, y - radius_y),
        (house_x + 1.2 * radius_x, y - radius_y),
        (house_x, y - 2 * radius_y),
    ]
    draw.polygon((scale * roof).ravel().tolist(), HOUSE)

    y, radius_x, radius_y = rng.uniform([0.3, 0.11, 0.13], [0.45, 0.18, 0.2])
    draw.rectangle(to_pixel_box(tree_x, y + radius_y, radius_x / 5, 0.6 * radius_y), TREE)
    draw.ellipse(to_pixel_box(tree_x, y, radius_x, radius_y), TREE)
    return np.asarray(canvas)


def render_scene(index: int, size: tuple[int, int]) -> SyntheticScene:
    """Render the scene that `index` seeds, at the height and width `size`."""
    rng = np.random.default_rng(index)
    labels = _sample_label_map(rng, *size)
    offsets = rng.normal(0, BLEND_STDDEV, BASE_COLORS.shape[:2])
    blend_weights = USUAL_SHARES + offsets - offsets.mean(axis=1, keepdims=True)
    colors = np.einsum("cl,clx->cx", blend_weights, BASE_COLORS)
    # The sky brightens toward the horizon, and the other classes darken toward the viewer.
    shading = np.linspace(-1, 1, size[0])[:, None] * np.where(labels == SKY, 30, -15)
    image = np.clip(colors[labels] + shading[..., None], 0, 255).astype(np.uint8)
    return SyntheticScene(image, labels, blend_weights)


def get_synthetic_dataset(count: int, size: tuple[int, int]) -> Path:
    """Return the path of a cached zip that has the structure of a user's dataset.

    Args:
        count: The number of training scenes. A validation split is added to them.
        size: The height and width of each scene.
    """

    def write_members(archive: zipfile.ZipFile) -> None:
        lines = (f"{r} {g} {b} {name}\n" for name, ((r, g, b), *_) in CLASSES.items())
        archive.writestr("classes.txt", "".join(lines))
        validation_count = max(round(count * VALIDATION_FRACTION), 2)
        for index in range(count + validation_count):
            name = f"{'train' if index < count else 'val'}/{index:06d}.png"
            scene = render_scene(index, size)
            archive.writestr(f"images/{name}", encode_image(scene.image, "png"))
            archive.writestr(f"labels/{name}", encode_image(scene.labels, "png"))

    file_name = f"{FILE_PREFIX}{VERSION}-{count}-{size[1]}x{size[0]}.zip"
    return get_cached_archive(file_name, write_members)
