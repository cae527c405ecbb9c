"""Image grids, uint8 conversion, and PNG, GIF and MP4 output."""

import contextlib
import errno
import io
import itertools
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image

from gan_core.errors import require
from gan_core.runtime import thread_pool
from gan_core.storage import markers
from gan_core.storage.paths import write_atomically, write_bytes
from gan_core.types import Uint8Image, Uint8Images

STILL_SUFFIXES = (".png",)
VIDEO_SUFFIXES = (".gif", ".mp4")
FRAME_RATE = 20


def quantize[A: Any](values: A) -> A:
    """Round floats in [0, 1] to uint8 of the same shape, with ties to even, in NumPy or JAX.

    Values outside that range are clipped. A uint8 array is returned unchanged.
    """
    if values.dtype == np.uint8:
        return values
    return (values.clip(0, 1) * 255).round().astype(np.uint8)


def to_uint8(images: Shaped[np.ndarray, "*shape channels"]) -> UInt8[np.ndarray, "*shape _"]:
    """Convert images to a uint8 NumPy array with at least 3 channels.

    Args:
        images: Floats in [0, 1] or uint8, with 1, 3 or 4 channels on the last axis.

    Returns:
        The result of `quantize`. A single channel, such as a mask, is broadcast to gray RGB, and
        an alpha channel is preserved.
    """
    pixels = quantize(np.asarray(images))
    return np.broadcast_to(pixels, (*pixels.shape[:-1], max(pixels.shape[-1], 3)))


def grid(images: Uint8Images | Sequence[Uint8Image], columns: int) -> Uint8Image:
    """Arrange images in a grid, in row-major order. Unused cells are white.

    Args:
        images: uint8 images of one size, `[count, height, width, channels]`.
        columns: The number of images in each row.

    Returns:
        A uint8 image, `[ceil(count / columns) * height, columns * width, channels]`.
    """
    count, height, width, channels = np.shape(images)
    unused_count = -count % columns
    cells = np.pad(images, ((0, unused_count), (0, 0), (0, 0), (0, 0)), constant_values=255)
    rows = cells.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    return rows.reshape(-1, columns * width, channels)


def enlarge(images: Uint8Images, factor: int) -> Uint8Images:
    """Upscale a batch of images by the integer `factor`, with nearest-neighbor interpolation."""
    return images.repeat(factor, axis=1).repeat(factor, axis=2)


def write_image(path: Path, image: Uint8Image) -> None:
    """Atomically write a uint8 image as a PNG with a marker."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    write_bytes(path, markers.add_marker(buffer.getvalue(), ".png"))


def write_images(images: Iterable[tuple[Path, Uint8Image]]) -> None:
    """Write `(path, image)` pairs as PNG files, in parallel.

    `images` is consumed lazily, so memory use does not grow with its length.
    """
    for _, future in thread_pool.submit_in_order(lambda pair: write_image(*pair), images):
        future.result()


def write_video(path: Path, frames: Iterable[Uint8Image]) -> None:
    """Atomically write uint8 frames of one size, with a marker.

    Args:
        path: A .gif for a looping GIF, or else H.264 in MP4. H.264 needs even dimensions, so an
            odd last row or column is repeated.
        frames: One or more images.

    Raises:
        OSError: Encoding or writing failed. An existing file is unchanged.
    """
    if path.suffix.lower() == ".gif":
        write_bytes(path, markers.add_marker(_encode_gif(frames), ".gif"))
        return
    with write_atomically(path) as temporary_path:
        _write_mp4(temporary_path, frames)
        temporary_path.write_bytes(markers.add_marker(temporary_path.read_bytes(), ".mp4"))


def _encode_gif(frames: Iterable[Uint8Image]) -> bytes:
    images, buffer = map(Image.fromarray, frames), io.BytesIO()
    next(images).save(
        buffer, "GIF", save_all=True, append_images=images, duration=1000 // FRAME_RATE, loop=0
    )
    return buffer.getvalue()


def _to_even_rgb(frame: Uint8Image) -> Uint8Image:
    pixels = np.asarray(Image.fromarray(frame).convert("RGB"))
    height, width, _ = pixels.shape
    return np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")


def _write_mp4(path: Path, frames: Iterable[Uint8Image]) -> None:
    """Run ffmpeg directly, because imageio's writer ignores its exit status."""
    from imageio_ffmpeg import get_ffmpeg_exe

    padded_frames = map(_to_even_rgb, frames)
    first_frame = next(padded_frames)
    height, width, _ = first_frame.shape
    options = (
        f"-loglevel error -xerror -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {FRAME_RATE} "
        "-i pipe:0 -vcodec libx264 -pix_fmt yuv420p -crf 10 -f mp4"
    )
    arguments = [get_ffmpeg_exe(), *options.split(), f"file:{path}"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The exit status reports the cause.
            for frame in itertools.chain([first_frame], padded_frames):
                require(
                    frame.shape == first_frame.shape,
                    f"A video's frames must have one shape: {frame.shape} != {first_frame.shape}.",
                )
                process.stdin.write(frame.tobytes())
        log = process.communicate()[1].decode(errors="replace").strip()
    if process.returncode:
        cause = log.partition("\n")[0].rpartition(": ")[2] or "no message"
        raise OSError(errno.EIO, f"ffmpeg exited with status {process.returncode} ({cause})")
