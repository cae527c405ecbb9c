"""Image files for tests. The images in fixtures/ are synthetic."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

FIXTURES = Path(__file__).parents[1] / "fixtures"


def read_clean_image(name="colour"):
    """Return fixtures/clean/NAME.png as a uint8 RGB array."""
    return np.asarray(Image.open(FIXTURES / "clean" / f"{name}.png").convert("RGB"))


def create_noise_images(count, height=32, width=32):
    """Return uniform uint8 noise of shape [count, height, width, 3], seeded by `count`."""
    return np.random.default_rng(count).integers(0, 256, (count, height, width, 3), np.uint8)


def encode_png(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


def write_image_directory(directory, images):
    """Write `images` as 000.png, 001.png and so on, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        (directory / f"{index:03d}.png").write_bytes(encode_png(image))
    return directory
