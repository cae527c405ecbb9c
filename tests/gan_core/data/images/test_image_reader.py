import shutil
import threading
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gan_core import read_photos
from gan_core.config.schema import DataConfig
from gan_core.data.images import decoding, file_sources
from gan_core.runtime import thread_pool
from tests.support.images import (
    FIXTURES,
    create_noise_images,
    encode_png,
    read_clean_image,
    write_image_directory,
)

# By file name: the expected reference image, and the tolerance of the mean absolute error.
EXPECTED_IMAGES = {
    "plain.png": ("colour", 0),
    "IMG_0002.PNG": ("colour", 0),
    "IMG_0001.JPG": ("colour", 3),
    "scan.JPEG": ("colour", 3),
    "my car (copy 2).png": ("colour", 0),
    "voiture été ñ.png": ("colour", 0),
    "2021/summer trip/day.1/plain.png": ("colour", 0),
    "grey.png": ("grey", 0),
    "grey.jpg": ("grey", 3),
    "grey_16bit.png": ("grey", 0),
    "rgb_16bit.png": ("colour", 0),
    "rgba_opaque.png": ("colour", 0),
    "rgba_cutout.png": ("cutout_on_white", 1),
    "palette.png": ("64_colours", 0),
    "cmyk.jpg": ("colour", 3),
    "lossless.webp": ("colour", 0),
    "lossy.webp": ("colour", 6),
    "exif_rotated.jpg": ("colour", 3),
    "wide_112x64.png": ("colour", 0),
    "tall_64x112.png": ("colour", 0),
}


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()


@pytest.mark.parametrize("source_name", ["photos", "photos.zip"])
def test_read_photos_normalizes_unusual_files_and_sorts_by_path(source_name):
    images = read_photos(FIXTURES / source_name, size=64)
    for name, image in zip(sorted(EXPECTED_IMAGES), images, strict=True):
        expected, tolerance = EXPECTED_IMAGES[name]
        assert compute_mean_error(image, read_clean_image(expected)) <= tolerance, name


def test_read_photos_names_every_corrupt_file_and_its_cause():
    message = r"(?s)truncated\.jpg: the file is truncated.*zero_bytes\.jpg: the file is empty"
    with pytest.raises(ValueError, match=message):
        read_photos(FIXTURES / "broken")
    (image,) = read_photos(FIXTURES / "broken", skip_broken=True)
    assert compute_mean_error(image, read_clean_image()) <= 3


@pytest.mark.parametrize(
    "suffix", [".png", ".webp", ".gif", ".bmp", ".tiff", ".jpg", ".avif", ".heic"]
)
def test_read_photos_reads_each_format_and_rejects_truncated_file(tmp_path, suffix):
    path = tmp_path / f"photo{suffix}"
    Image.fromarray(read_clean_image()).save(path)
    assert compute_mean_error(read_photos(path)[0], read_clean_image()) < 8
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(ValueError, match=rf"photo\{suffix}: .*truncated"):
        read_photos(path, skip_broken=True)


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".webp"])
@pytest.mark.parametrize(
    ("orientation", "transform"),
    [
        (2, np.fliplr),
        (3, lambda pixels: np.rot90(pixels, 2)),
        (6, np.rot90),
        (8, lambda pixels: np.rot90(pixels, -1)),
    ],
)
def test_read_photos_applies_exif_orientation(tmp_path, suffix, orientation, transform):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(transform(read_clean_image())).save(
        tmp_path / f"a{suffix}", exif=exif, lossless=True
    )
    np.testing.assert_array_equal(read_photos(tmp_path)[0], read_clean_image())


@pytest.mark.parametrize(
    ("name", "convert_depth"),
    [
        ("a.tiff", lambda gray: gray.astype(">u2") * np.array(257, ">u2")),
        ("a.pgm", lambda gray: gray.astype(np.uint16) * 257),
        ("a.tiff", lambda gray: gray.astype(np.float32) / 255),
    ],
)
def test_read_photos_scales_high_bit_depth_grayscale(tmp_path, name, convert_depth):
    Image.fromarray(convert_depth(read_clean_image("grey")[..., 0])).save(tmp_path / name)
    np.testing.assert_array_equal(read_photos(tmp_path)[0], read_clean_image("grey"))


@pytest.mark.parametrize("mode", ["LA", "P", "L", "RGB", "I;16"])
def test_read_photos_composites_transparency_on_white(tmp_path, mode):
    options = {"LA": {}, "RGB": {"transparency": (0, 0, 0)}}.get(mode, {"transparency": 0})
    Image.new(mode, (8, 8)).save(tmp_path / "a.png", **options)
    assert (read_photos(tmp_path, size=8) == 255).all()


@given(st.integers(16, 200), st.integers(16, 200))
def test_resize_and_crop_takes_center_square_without_distortion(height, width):
    def create_gradient(rows, columns):
        """Red and green encode the offset from the center, in units of the shorter side."""
        offsets = np.meshgrid(rows, columns, [0], indexing="ij")
        return np.clip(128 + 150 * np.concatenate(offsets, axis=-1), 0, 255).round()

    sides = [
        (np.arange(length) + 0.5 - length / 2) / min(height, width) for length in (height, width)
    ]
    square = decoding.resize_and_crop(
        Image.fromarray(create_gradient(*sides).astype(np.uint8)), 32, DataConfig()
    )
    np.testing.assert_allclose(square, create_gradient(*[(np.arange(32) - 15.5) / 32] * 2), atol=6)


def test_read_photos_skips_hidden_directories_and_follows_symlinks_once(tmp_path):
    images = create_noise_images(3)
    root = write_image_directory(tmp_path / ".root", images[:1])
    write_image_directory(root / ".ipynb_checkpoints", images[2:])
    (root / "linked").symlink_to(write_image_directory(tmp_path / "elsewhere", images[1:2]))
    (root / "loop").symlink_to(root)
    np.testing.assert_array_equal(read_photos(root, size=32), images[:2])


def test_read_photos_reads_zip_with_windows_paths(tmp_path):
    with zipfile.ZipFile(tmp_path / "A.ZIP", "w") as archive:
        archive.writestr("set\\.thumbs\\a.png", b"")
        archive.writestr("set\\b.png", encode_png(read_clean_image()))
        archive.writestr("folder.png/", b"")
    np.testing.assert_array_equal(read_photos(tmp_path / "A.ZIP"), [read_clean_image()])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing", None, "missing does not exist"),
        ("set.zip", (FIXTURES / "photos.zip").read_bytes()[:9000], "set.zip is not a complete zip"),
        ("set.tar.gz", b"x", "set.tar.gz is not an image, directory, zip"),
        ("page.jpg", b"<html>", "page.jpg: the file is not an image"),
        ("phone.JXL", b"\xff\x0a\xfa\x1f", "phone.JXL: .* save it as JPEG"),
        (
            "line.png",
            encode_png(create_noise_images(1, 1, 900)[0]),
            "line.png: it is over 100 times as long",
        ),
        ("huge.pgm", b"P5 50000 50000 255 ", "huge.pgm: the image is too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_photos_names_invalid_file(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_photos(tmp_path / name)


def test_read_photos_rejects_directory_without_images(tmp_path):
    shutil.copy(FIXTURES / "photos" / "notes.txt", tmp_path)
    with pytest.raises(ValueError, match="contains no images"):
        read_photos(tmp_path)


def test_read_photos_rejects_zip_member_over_size_limit(monkeypatch):
    monkeypatch.setattr(file_sources, "MAX_FILE_BYTES", 5000)
    with pytest.raises(ValueError, match=r"rgb_16bit\.png: the file is over the limit"):
        read_photos(FIXTURES / "photos.zip")


def test_submit_in_order_does_not_wait_for_threads_when_closed():
    release, finished = threading.Event(), []

    futures = thread_pool.submit_in_order(
        lambda is_slow: is_slow and finished.append(release.wait(10)), [False, True]
    )
    next(futures)[1].result()
    futures.close()
    assert not finished
    release.set()
