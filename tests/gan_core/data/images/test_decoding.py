import io
import itertools
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

import gan_core
from gan_core.data.images import decoding
from gan_core.errors import InputError
from tests.support.images import create_noise_images, read_clean_image

D50 = (0.9642, 1.0, 0.8249)


def encode_xyz(xyz):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 2**16) for value in xyz))


def encode_gamma(gamma):
    return b"curv\0\0\0\0" + struct.pack(">IH2x", 1, round(gamma * 256))


def encode_profile(color_space, tags, connection_space=b"XYZ "):
    """Return a minimal ICC version 2 input profile."""
    offsets = list(itertools.accumulate(map(len, tags.values()), initial=132 + 12 * len(tags)))
    header = struct.pack(">I4xI", offsets[-1], 0x02100000) + b"scnr" + color_space
    header = (header + connection_space).ljust(36, b"\0") + b"acsp"
    table = [
        struct.pack(">4sII", name, offset, len(data))
        for (name, data), offset in zip(tags.items(), offsets, strict=False)
    ]
    return b"".join(
        [header.ljust(128, b"\0"), struct.pack(">I", len(tags)), *table, *tags.values()]
    )


def encode_cmyk_profile():
    """Return a profile of neutral inks: L* is 100 without ink, 0 with all inks, and else 50.2."""
    identity = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() * 2**16))
    ramp, corners = bytes(range(256)), bytes([255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128])
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    return encode_profile(b"CMYK", {b"A2B0": table}, b"Lab ")


ADOBE_RGB = encode_profile(
    b"RGB ",
    {
        b"wtpt": encode_xyz(D50),
        b"rXYZ": encode_xyz((0.60974, 0.31111, 0.01947)),
        b"gXYZ": encode_xyz((0.20528, 0.62567, 0.06087)),
        b"bXYZ": encode_xyz((0.14919, 0.06322, 0.74457)),
        **dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], encode_gamma(2.2)),
    },
)
LINEAR_GRAY = encode_profile(b"GRAY", {b"wtpt": encode_xyz(D50), b"kTRC": encode_gamma(1)})
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "color", "profile", "image_format", "expected"),
    [
        ("RGB", (96, 159, 70), ADOBE_RGB, "PNG", (40, 160, 60)),
        ("RGB", (96, 159, 70), ADOBE_RGB, "TIFF", (40, 160, 60)),
        ("P", (96, 159, 70), ADOBE_RGB, "PNG", (40, 160, 60)),
        ("RGBA", (96, 159, 70, 51), ADOBE_RGB, "PNG", (212, 236, 216)),
        # sRGB encodes the linear value 0.2 as 124, and L* = 50.2 as 119.
        ("L", 51, LINEAR_GRAY, "JPEG", (124, 124, 124)),
        ("LA", (51, 255), LINEAR_GRAY, "PNG", (124, 124, 124)),
        ("I;16", 51 * 257, LINEAR_GRAY, "PNG", (124, 124, 124)),
        ("CMYK", (255, 0, 0, 0), encode_cmyk_profile(), "JPEG", (119, 119, 119)),
        ("RGB", (96, 159, 70), LINEAR_GRAY, "TIFF", (96, 159, 70)),
        ("RGB", (96, 159, 70), encode_cmyk_profile(), "TIFF", (96, 159, 70)),
        ("RGB", (96, 159, 70), ADOBE_RGB[:140], "PNG", (96, 159, 70)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decode_image_converts_usable_profile_to_srgb(mode, color, profile, image_format, expected):
    data = encode_image(Image.new(mode, (8, 8), color), image_format, icc_profile=profile)
    np.testing.assert_allclose(decoding.decode_image(data).getpixel((0, 0)), expected, atol=1)


def test_decode_image_leaves_srgb_pixels_unchanged(monkeypatch):
    data = encode_image(Image.fromarray(create_noise_images(1)[0]), icc_profile=SRGB)
    decoding.decode_image(data)  # The first call probes the transform.
    monkeypatch.delattr(ImageCms.ImageCmsTransform, "apply")
    np.testing.assert_array_equal(decoding.decode_image(data), create_noise_images(1)[0])


def test_read_label_map_ignores_profile_and_rejects_heic(tmp_path):
    label_map = Image.new("L", (8, 8), 51)
    label_map.save(tmp_path / "a.png", icc_profile=LINEAR_GRAY)
    assert (gan_core.read_label_map(tmp_path / "a.png") == 51).all()
    label_map.save(tmp_path / "a.heic")
    with pytest.raises(InputError, match="HEIF"):
        gan_core.read_label_map(tmp_path / "a.heic")


def test_decode_image_rotates_heic_once_and_converts_its_profile():
    """Like a phone, the encoder stores the rotation both in the container and in EXIF."""
    upright = Image.fromarray(read_clean_image()[:, :48])
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    data = encode_image(
        stored, "HEIF", exif=exif.tobytes(), quality=95, chroma=444, icc_profile=ADOBE_RGB
    )
    expected = np.asarray(decoding.decode_image(encode_image(upright, icc_profile=ADOBE_RGB)), int)
    assert b"irot" in data
    assert np.abs(np.asarray(decoding.decode_image(data)) - expected).mean() < 4
    assert np.abs(np.asarray(upright) - expected).mean() > 4
