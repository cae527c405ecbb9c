"""Captions and headings for image grids.

Text is rendered in black on opaque white, with the same number of channels as the grid.
"""

import functools
import io
import lzma
import math
import textwrap
import unicodedata
from collections.abc import Sequence
from importlib import resources

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gan_core.types import Uint8Image

_MIN_FONT_SIZE, _MIN_CELL_SIZE = 7, 128
_UNIFONT_NATIVE_SIZE = 16  # Its glyphs are sharp at multiples of this size.
_NONCHARACTER = "\uffff"

_Font = ImageFont.ImageFont | ImageFont.FreeTypeFont


@functools.cache
def _read_unifont() -> bytes:
    return lzma.decompress((resources.files(__package__) / "fonts/unifont.otf.xz").read_bytes())


@functools.lru_cache(maxsize=8)  # Each size of Unifont holds a 5 MB copy of the file.
def _load_font(font_size: int, *, is_unifont: bool) -> _Font:
    if is_unifont:
        return ImageFont.truetype(io.BytesIO(_read_unifont()), font_size)
    return ImageFont.load_default(font_size)


@functools.cache
def _has_default_glyph(character: str) -> bool:
    font = _load_font(_UNIFONT_NATIVE_SIZE, is_unifont=False)
    return bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER))


def _select_font(texts: Sequence[str], font_size: int, max_width: float = math.inf) -> _Font:
    """Return the largest font of about `font_size` in which all `texts` fit `max_width` pixels.

    The font is Pillow's default, or GNU Unifont if the default lacks a glyph, as it does for most
    non-ASCII letters.
    """
    is_unifont = not all(map(_has_default_glyph, "".join(texts)))
    if is_unifont:
        font_size = max(round(font_size / _UNIFONT_NATIVE_SIZE), 1) * _UNIFONT_NATIVE_SIZE
    font = _load_font(font_size, is_unifont=is_unifont)
    while font_size > _MIN_FONT_SIZE and max(map(font.getlength, texts)) > max_width:
        font_size -= 1
        font = _load_font(font_size, is_unifont=is_unifont)
    return font


def _normalize_texts(texts: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", text) for text in texts]


def compute_zoom_factor(image_size: int) -> int:
    """Return the integer upscaling factor that makes images of `image_size` fit their captions."""
    return max(_MIN_CELL_SIZE // image_size, 1)


def compute_font_size(cell_width: int) -> int:
    """Return the caption font size, from 10 to 48, for grid cells of `cell_width` pixels."""
    return int(np.clip(cell_width // 9, 10, 48))


def _compute_line_height(font_size: int) -> int:
    """Return an even height of about 1.5 times `font_size`."""
    return 2 * (font_size - font_size // 4)


def _render_text_boxes(
    texts: Sequence[str], width: int, height: int, font_size: int, reference_image: Uint8Image
) -> list[Uint8Image]:
    """Render each text centered in a `height` × `width` box, in the largest font that fits all.

    The boxes have as many channels as `reference_image`.
    """
    texts = _normalize_texts(texts)
    font = _select_font(texts, font_size, width - 2)
    boxes = []
    for text in texts:
        box = Image.new("RGBA", (width, height), "white")
        ImageDraw.Draw(box).text((width / 2, height / 2), text, "black", font, "mm")
        boxes.append(np.asarray(box)[..., : reference_image.shape[-1]])
    return boxes


def add_column_captions(grid: Uint8Image, texts: Sequence[str], font_size: int) -> Uint8Image:
    """Return `grid` with a caption above each of its `len(texts)` equally wide columns."""
    width = grid.shape[1] // len(texts)
    boxes = _render_text_boxes(texts, width, _compute_line_height(font_size), font_size, grid)
    return np.vstack([np.hstack(boxes), grid])


def add_row_captions(
    grid: Uint8Image, texts: Sequence[str], font_size: int, *, top: int = 0
) -> Uint8Image:
    """Return `grid` with a caption to the left of each row.

    Args:
        grid: An image grid with `len(texts)` rows of equal height.
        texts: The caption of each row.
        font_size: The font size in pixels.
        top: The offset of the first row in pixels, such as the height of column captions.
    """
    texts = _normalize_texts(texts)
    text_width = max(map(_select_font(texts, font_size).getlength, texts))
    width = 2 * int(text_width + font_size + 1) // 4 * 2
    row_height = (len(grid) - top) // len(texts)
    boxes = _render_text_boxes(texts, width, row_height, font_size, grid)
    corner = np.full((top, width, grid.shape[-1]), 255, np.uint8)
    return np.hstack([np.vstack([corner, *boxes]), grid])


def add_heading(image: Uint8Image, paragraphs: Sequence[str], font_size: int) -> Uint8Image:
    """Return `image` with `paragraphs` above it, wrapped to its width."""
    width = image.shape[1]
    max_characters = max(round(1.9 * width / font_size), 1)
    lines = [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, max_characters)]
    boxes = _render_text_boxes(lines, width, _compute_line_height(font_size), font_size, image)
    return np.vstack([*boxes, image])
