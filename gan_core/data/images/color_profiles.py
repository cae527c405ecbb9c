"""Conversion of an image with an embedded ICC profile to sRGB."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

_MODES_BY_COLOR_SPACE = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_PROBE_LEVELS = range(0, 256, 17)
_SRGB_TOLERANCE = 1  # Vendors' sRGB profiles differ from each other by rounding.


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Return `image` in mode RGB and the sRGB color space, without its alpha channel.

    As in image viewers, a profile is ignored if it is corrupt or describes other channels than
    the image has.
    """
    transform = _create_transform(icc_profile) if isinstance(icc_profile, bytes) else None
    if transform is None:
        return image.convert("RGB")
    is_cmyk_mismatch = (transform.input_mode == "CMYK") != (image.mode == "CMYK")
    is_gray_mismatch = transform.input_mode == "L" and Image.getmodebase(image.mode) != "L"
    if is_cmyk_mismatch or is_gray_mismatch:
        return image.convert("RGB")
    return transform.apply(image.convert(transform.input_mode))


@functools.lru_cache(16)
def _create_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if the profile is unusable or equivalent to sRGB."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        mode = _MODES_BY_COLOR_SPACE[profile.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, UnicodeDecodeError, ImageCms.PyCMSError):
        return None
    return None if mode != "CMYK" and _is_identity(transform) else transform


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    """Test on a grid of colors, because a profile's name does not determine its effect."""
    colors = np.array([list(itertools.product(_PROBE_LEVELS, repeat=3))], np.uint8)
    probe = Image.fromarray(colors).convert(transform.input_mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(difference).max() <= _SRGB_TOLERANCE)
