"""Decodes an image in any common format to upright 8-bit sRGB, and resizes and crops it."""

import io
import warnings

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from gan_core.config.schema import DataConfig
from gan_core.data.images.color_profiles import convert_to_srgb
from gan_core.errors import InputError, require
from gan_core.types import Uint8Image

VERSION = 2  # Increment it when `decode_image` would return different pixels for the same file.

# Only these decoders see a user's bytes. Others, such as EPS, start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff"),
    *(".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".hif"),
    ".jxl",  # It is listed so that it is reported as unreadable.
}
ARRAY_SUFFIX = ".npy"

# A narrower image could need gigabytes of memory once its shorter side is upscaled.
MAX_ASPECT_RATIO = 100

# Pillow rejects an image whose header declares more pixels, and warns at half as many.
MAX_PIXELS = 178_956_970

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
pillow_heif.register_heif_opener()


def decode_image(data: bytes, *, upright: bool = True) -> Image.Image:
    """Decode an image or an .npy file to 8-bit sRGB, with transparent pixels composited on white.

    Args:
        data: The file's content.
        upright: Whether to apply the EXIF orientation.

    Raises:
        InputError: The file is corrupt, too large or unsupported. The message omits its name.
    """
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return _decode_array(data)
    image = open_image(data, upright=upright)
    return _to_opaque_srgb(_convert_to_8_bit(image), image.info.get("icc_profile"))


def open_image(data: bytes, *, upright: bool = True) -> Image.Image:
    """Decode an image completely, in the file's own mode and without color conversion.

    Args:
        data: The file's content.
        upright: Whether to apply the EXIF orientation.

    Raises:
        InputError: The file is corrupt, too large or unsupported. The message omits its name.
    """
    require(len(data) > 0, "the file is empty")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        image.load()
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError:
        raise InputError(
            "the file is not an image in a supported format, or is truncated; "
            "save it as JPEG, PNG or WebP"
        ) from None
    except Image.DecompressionBombError:
        raise InputError(f"the image is too large, with over {MAX_PIXELS:,} pixels") from None
    except MemoryError:  # The size is within the limit, so the file must not count as corrupt.
        raise
    except Exception as error:  # Decoders raise many exception types on corrupt data.
        raise InputError(f"the file is truncated or corrupt ({error})") from None
    return image


def open_array(data: bytes) -> np.ndarray:
    """Return the array in the content of an .npy file, or raise an `InputError`."""
    try:
        return np.load(io.BytesIO(data))
    except Exception as error:  # The header is parsed as Python, which can raise any exception.
        raise InputError(f"the array is truncated or corrupt ({error})") from None


def _decode_array(data: bytes) -> Image.Image:
    """Decode an .npy file with a uint8 [1, 3, height, width] array, as CelebA-HQ's tools write."""
    pixels = open_array(data)
    is_valid = pixels.dtype == np.uint8 and pixels.shape[:-2] in ((1, 3), (3,)) and pixels.size > 0
    require(is_valid, f"it contains {pixels.dtype} {list(pixels.shape)}, not uint8 [1, 3, H, W]")
    return Image.fromarray(np.moveaxis(pixels.reshape(pixels.shape[-3:]), 0, -1))


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit and float grayscale to 8 bits. Pillow's own conversion would clip it."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    white_level = 1 if image.mode == "F" else 65535
    is_in_range = bool(values.min() >= 0 and values.max() <= white_level)
    require(is_in_range, f"its values are outside 0 to {white_level}; save it with 8 or 16 bits")
    gray_image = Image.fromarray(np.rint(values * np.float32(255 / white_level)).astype(np.uint8))
    if "transparency" in image.info:
        gray_image.putalpha(Image.fromarray(values != image.info["transparency"]))
    return gray_image


def _to_opaque_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    if not image.has_transparency_data:
        return convert_to_srgb(image, icc_profile)
    # Moving a palette's or a color key's transparency into a channel keeps it across conversion.
    image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    background = Image.new("RGB", image.size, "white")
    return Image.composite(convert_to_srgb(image, icc_profile), background, image.getchannel("A"))


def resize_and_crop(image: Image.Image, size: int, data: DataConfig) -> Image.Image:
    """Resize and crop `image` to a square of `size` pixels.

    With `data.crop="random"`, the longer side is not cropped, because training crops it.

    Raises:
        InputError: `image` is smaller than `data.centre_pixels`, or its aspect ratio is over
            `MAX_ASPECT_RATIO`.
    """
    if crop_size := data.centre_pixels:
        require(min(image.size) >= crop_size, f"it is smaller than data.centre_pixels={crop_size}")
        image = _center_crop(image, crop_size)
    resampling = Image.Resampling[data.resampling.upper()]
    if data.crop == "squash":
        return image.resize((size, size), resampling)
    short_side, long_side = sorted(image.size)
    require(
        long_side <= MAX_ASPECT_RATIO * short_side,
        f"it is over {MAX_ASPECT_RATIO} times as long as it is wide",
    )
    width, height = (size * side // short_side for side in image.size)
    resized_image = image.resize((width, height), resampling)
    return resized_image if data.crop == "random" else _center_crop(resized_image, size)


def resize_to_square(image: Uint8Image, size: int | None) -> Uint8Image:
    """Resize `image` with Lanczos and crop its center to `size` pixels. None keeps its size."""
    if size is None or image.shape[:2] == (size, size):
        return image
    return np.asarray(resize_and_crop(Image.fromarray(image), size, DataConfig()))


def _center_crop(image: Image.Image, size: int) -> Image.Image:
    left, top = (round((side - size) / 2) for side in image.size)
    return image.crop((left, top, left + size, top + size))


def crop_random_square(image: Uint8Image, rng: np.random.Generator) -> Uint8Image:
    """Return a random square crop as large as the shorter side. A square `image` is unchanged."""
    size = min(image.shape[:2])
    top, left = (rng.integers(side - size + 1) for side in image.shape[:2])
    return image[top : top + size, left : left + size]


def encode_image(image: Image.Image | Uint8Image, encoding: str) -> bytes:
    """Return the file content of `image` with `encoding` "jpeg" (quality 100) or "png"."""
    buffer = io.BytesIO()
    options = {"quality": 100} if encoding == "jpeg" else {"compress_level": 1}
    # Copy only the pixels, because profiles and comments would be stored with every record.
    Image.fromarray(np.asarray(image)).save(buffer, encoding, **options)
    return buffer.getvalue()
