"""Decodes a label map's file into its distinct pixel values, before they are given a meaning."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Bool, Int
from PIL import Image

from gan_core.config.classes import count_label_values
from gan_core.data.images import decoding
from gan_core.errors import require
from gan_core.types import LabelMap

BLACK, WHITE_LEVEL = 0, 255
GRAY_STEP = 0x010101  # A color is packed as 0xRRGGBB, so gray level v is v * GRAY_STEP.
MISSING = -(2**40)  # The color or class of an entry that has none. No int32 value equals it.
_TRANSPARENT_KEY = -1
_TIFF_BITS_PER_SAMPLE = 258
_PNG_BIT_DEPTH_OFFSET = 24

PackedColors = Int[np.ndarray, "*shape"]
EntryValues = Int[np.ndarray, " entries"]
EntryMask = Bool[np.ndarray, " entries"]
Storage = Literal["integer", "gray", "bilevel", "indexed", "rgb"]


@dataclasses.dataclass(frozen=True)
class DecodedMap:
    """A label map as a table with one entry for each distinct pixel value.

    Attributes:
        storage: The file's pixel format. "integer" has no colors: an array, or over 8 bits.
        pixels: Each pixel's key: an integer, a gray level, a palette index or a packed color.
        keys: The distinct keys, ascending.
        counts: The number of pixels of each entry.
        colors: Each entry's packed color, or `MISSING`.
        is_transparent: Whether each entry is fully transparent.
        palette: The packed colors of an indexed or bilevel file, including unused ones.
    """

    storage: Storage
    pixels: LabelMap
    keys: EntryValues
    counts: EntryValues
    colors: EntryValues
    is_transparent: EntryMask
    palette: PackedColors

    @property
    def has_palette(self) -> bool:
        return len(self.palette) > 0

    def to_label_map(self, values: EntryValues) -> LabelMap:
        """Return the int32 map in which each pixel has its entry's element of `values`."""
        if np.array_equal(values, self.keys):
            return self.pixels
        return values.astype(np.int32)[np.searchsorted(self.keys, self.pixels)]


def pack_colors(colors: Int[np.ndarray, "*shape channels"]) -> PackedColors:
    """Return 0xRRGGBB for each color. Channels after the third are ignored."""
    red, green, blue = (colors[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def unpack_colors(colors: PackedColors) -> Int[np.ndarray, "*shape 3"]:
    """Invert `pack_colors`."""
    return np.stack([colors >> 16, colors >> 8 & 255, colors & 255], axis=-1)


def is_gray(colors: PackedColors) -> Bool[np.ndarray, "*shape"]:
    """Return whether each packed color has three equal channels."""
    return colors % GRAY_STEP == 0


def decode_label_map(data: bytes) -> DecodedMap:
    """Decode the bytes of an image or an .npy file.

    Raises:
        InputError: The file is corrupt, lossy or not two-dimensional. The message omits its name.
    """
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return _create_table("integer", _to_int32(decoding.open_array(data).squeeze()))
    image = decoding.open_image(data)
    _check_lossless(image, data)
    if image.mode == "P" or (image.mode == "PA" and image.getextrema()[1] == (255, 255)):
        return _decode_indexed(image)
    if image.mode == "1" and not image.has_transparency_data:
        palette = np.array([BLACK, WHITE_LEVEL * GRAY_STEP])
        return _create_table("bilevel", _to_int32(np.asarray(image)), palette)
    if image.mode == "L" and not image.has_transparency_data:
        return _create_table("gray", _to_int32(np.asarray(image)))
    if image.mode.startswith(("I", "F")):
        return _create_table("integer", _to_int32(np.asarray(image)))
    rgba = np.asarray(image.convert("RGBA"))
    keys = np.where(rgba[..., 3] == 0, _TRANSPARENT_KEY, pack_colors(rgba))
    return _create_table("rgb", keys, transparent_keys=[_TRANSPARENT_KEY])


def _decode_indexed(image: Image.Image) -> DecodedMap:
    indices = np.asarray(image.getchannel(0), np.int32)
    image.apply_transparency()
    rgba = np.array(image.getpalette("RGBA") or [], np.uint8).reshape(-1, 4)
    if indices.max() >= len(rgba):  # The palette is a placeholder.
        return _create_table("integer", indices)
    return _create_table(
        "indexed", indices, pack_colors(rgba), np.flatnonzero(rgba[:, 3] == 0).tolist()
    )


def _create_table(
    storage: Storage,
    pixels: LabelMap,
    palette: PackedColors | None = None,
    transparent_keys: Sequence[int] = (),
) -> DecodedMap:
    keys, counts = np.array(list(count_label_values(pixels).items()), np.int64).T
    if palette is not None:
        colors = palette[keys].astype(np.int64)
    elif storage == "gray":
        colors = keys * GRAY_STEP
    elif storage == "rgb":
        colors = np.where(keys == _TRANSPARENT_KEY, MISSING, keys)
    else:
        colors = np.full_like(keys, MISSING)
    palette = np.empty(0, np.int32) if palette is None else palette
    is_transparent = np.isin(keys, transparent_keys)
    return DecodedMap(storage, pixels, keys, counts, colors, is_transparent, palette)


def _check_lossless(image: Image.Image, data: bytes) -> None:
    is_jpeg = image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression"))
    require(not is_jpeg, "JPEG changes ids; save label maps as PNG")
    is_lossy = image.format in ("AVIF", "HEIF") or (image.format == "WEBP" and b"VP8L" not in data)
    require(not is_lossy, f"lossy {image.format} changes ids; save label maps as PNG")
    if image.format == "PNG":
        bit_depth = data[_PNG_BIT_DEPTH_OFFSET]
    else:
        bit_depth = getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE, [8])[0]
    # Pillow keeps only the upper byte of such channels, which is 0 for small ids.
    require(
        bit_depth != 16 or len(image.getbands()) == 1,
        "it has several channels of 16 bits; save label maps as grayscale PNG",
    )


def _to_int32(values: np.ndarray) -> LabelMap:
    require(
        values.ndim == 2 and values.size > 0, f"it is {list(values.shape)}, not [height, width]"
    )
    kind = values.dtype.kind
    is_integral = kind in "iub" or (kind == "f" and (values % 1 == 0).all())
    require(bool(is_integral), "it contains values other than integers")
    fits = values.dtype.itemsize < 4 or (values.min() >= -(2**31) and values.max() < 2**31)
    require(bool(fits), "its values are too large for class ids")
    return (values != 0 if kind == "b" else values).astype(np.int32)
