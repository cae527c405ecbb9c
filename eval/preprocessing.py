"""Validation of images and masks, and the resize operations that published metrics depend on."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Shaped

from gan_core.data.images import decoding
from gan_core.errors import add_error_context, require
from gan_core.runtime import batched_apply
from gan_core.types import Images

RANGE_TOLERANCE = 0.05  # Resampling can overshoot [0, 1] slightly.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STDDEV = (0.229, 0.224, 0.225)

RgbImages = Shaped[np.ndarray, "count height width 3"]  # uint8, or float32 in [0, 1]


def as_images(images: Any) -> Images:
    """Convert any input that `as_rgb` accepts to float32 RGB images in [0, 1]."""
    return to_float32(as_rgb(images))


def as_rgb(images: Any) -> RgbImages:
    """Validate `images` and convert them to a batch of RGB images.

    Args:
        images: An image, a batch, the path of an image file, or a list of those with one size.
            Arrays are uint8, or float in [0, 1], and grayscale, RGB or RGBA.

    Returns:
        Float32 in [0, 1], or uint8 for uint8 input without alpha, which is a quarter of the bytes
        to upload.

    Raises:
        InputError: The input is empty, or has an invalid shape, dtype or range.
    """
    if isinstance(images, list | tuple) and images:
        parts = [as_rgb(item) for item in images]
        sizes = sorted({part.shape[1:3] for part in parts})
        require(len(sizes) == 1, f"The images must have one size, but have sizes {sizes}.")
        has_mixed_dtypes = len({part.dtype for part in parts}) > 1
        return np.concatenate([to_float32(part) for part in parts] if has_mixed_dtypes else parts)
    values = (
        _read_image_file(Path(images))
        if isinstance(images, str | os.PathLike)
        else np.asarray(images)
    )
    require(values.size > 0, "There are no images.")
    shape = values.shape
    if values.ndim == 2 or (values.ndim == 3 and shape[-1] not in (1, 3, 4)):
        values = values[..., None]
    values = values[None] if values.ndim == 3 else values
    require(
        values.ndim == 4 and values.shape[-1] in (1, 3, 4),
        f"Images must have shape [count, height, width, 3], not {list(shape)}.",
    )
    if values.dtype != np.uint8:
        require(
            "float" in values.dtype.name, f"Images must be uint8 or floats, not {values.dtype}."
        )
        values = clip_to_unit_range(np.asarray(values, np.float32))
    if values.shape[-1] == 4:  # Composite over white, as the file decoder does.
        values = to_float32(values)
        values = values[..., :3] * values[..., 3:] + (1 - values[..., 3:])
    return np.broadcast_to(values, (*values.shape[:3], 3))


def _read_image_file(path: Path) -> np.ndarray:
    require(path.expanduser().is_file(), f"{path} is not an image file.")
    with add_error_context(f"{path}:"):
        return np.asarray(decoding.decode_image(path.expanduser().read_bytes()))


def to_float32[A: Any](values: A) -> A:
    """Scale a uint8 NumPy or JAX array to float32 in [0, 1]. Other dtypes are unchanged."""
    return values / np.float32(255) if values.dtype == np.uint8 else values


def upload_as_float32(batch: Any) -> Any:
    """Apply `to_float32` to one chunk's pytree of arrays, for `apply_in_chunks`.

    An accelerator receives the uint8 arrays and converts them. The network always sees float32,
    so it is compiled once for both dtypes.
    """
    if not batched_apply.has_separate_memory():
        return jax.tree.map(to_float32, batch)
    return batched_apply.put_batch(jax.tree.map(to_float32, batched_apply.put_batch(batch)))


def clip_to_unit_range[A: Any](values: A) -> A:
    """Clip a float NumPy or JAX array to [0, 1].

    Raises:
        InputError: A value is NaN, or more than `RANGE_TOLERANCE` outside that range.
    """
    low, high = values.min(), values.max()
    require(
        bool(low >= -RANGE_TOLERANCE and high <= 1 + RANGE_TOLERANCE),
        f"Float images must lie in [0, 1], but these span {low:.3g} to {high:.3g}.",
    )
    return values.clip(0, 1)


def as_masks(
    masks: Any, count: int | None, size: tuple[int, ...]
) -> Float[np.ndarray, "count height width"]:
    """Validate `masks` and broadcast them to float32 [count, height, width].

    Args:
        masks: Values in [0, 1], with shape [height, width], [count, height, width] or
            [count, height, width, 1]. None selects every pixel.
        count: The number of images, or None to accept any number of masks.
        size: The height and width of the images.

    Raises:
        InputError: The shape does not match `count` and `size`, or a value is out of range.
    """
    values = np.ones(size) if masks is None else np.asarray(masks)
    values = values[..., 0] if values.shape[-3:] == (*size, 1) else values
    has_valid_shape = values.shape[-2:] == size and values.ndim <= 3
    values = values.reshape(-1, *size) if has_valid_shape else values
    require(
        has_valid_shape and len(values) in (1, count or len(values)),
        f"The mask has shape {list(np.shape(masks))}, but the images are {size[0]}×{size[1]}. "
        "Pass one [height, width] mask, or one per image.",
    )
    require(bool(((values >= 0) & (values <= 1)).all()), "A mask must lie in [0, 1], not 0 to 255.")
    return np.broadcast_to(values.astype(np.float32), (count or len(values), *size))


def as_pairs(a: Any, b: Any, mask: Any, min_size: int) -> tuple[RgbImages, RgbImages, np.ndarray]:
    """Return `a` and `b` as RGB batches of one shape, and one mask per pair.

    Raises:
        InputError: The shapes differ, a side is under `min_size` pixels, or an input is invalid.
    """
    first, second = as_rgb(a), as_rgb(b)
    require(
        first.shape == second.shape,
        f"Both batches must have one shape, not {list(first.shape)} and {list(second.shape)}.",
    )
    check_size(first, min_size)
    return first, second, as_masks(mask, len(first), first.shape[1:3])


def iterate_batches(
    pairs: Iterable[tuple[Any, np.ndarray]],
) -> Iterator[tuple[RgbImages, np.ndarray]]:
    """Batch consecutive (image, image) or (image, label map) pairs that have the same shapes."""
    for _, group in itertools.groupby(pairs, lambda pair: tuple(map(np.shape, pair))):
        for batch in itertools.batched(group, batched_apply.get_stream_batch_size()):
            images, targets = zip(*batch, strict=True)
            yield as_rgb(images), np.stack(targets)


def check_size(images: RgbImages, min_size: int) -> None:
    """Raise `InputError` if the height or width of `images` is under `min_size` pixels."""
    height, width = images.shape[1:3]
    require(
        min(height, width) >= min_size,
        f"The image size {width}×{height} is under {min_size} pixels a side.",
    )


def stretch_contrast[A: Any](images: A) -> A:
    """Rescale each image to span [0, 1]. A constant image is unchanged."""
    images, xp = to_float32(images), images.__array_namespace__()
    low = xp.min(images, axis=(1, 2, 3), keepdims=True)
    high = xp.max(images, axis=(1, 2, 3), keepdims=True)
    return xp.where(high > low, (images - low) / xp.maximum(high - low, 1e-12), images)


def as_channel_constant(values: tuple[float, float, float]) -> np.ndarray:
    """Return one value per color channel as float32 [1, 1, 1, 3]."""
    return np.array(values, np.float32).reshape(1, 1, 1, 3)


def normalize_imagenet[A: Any](images: A) -> A:
    """Standardize RGB images in [0, 1] with ImageNet's channel statistics."""
    return (images - as_channel_constant(IMAGENET_MEAN)) / as_channel_constant(IMAGENET_STDDEV)


def resize_bilinear[A: Any](
    feature_maps: A, size: tuple[int, ...], *, scale: float | None = None
) -> A:
    """Resize like PyTorch's bilinear interpolation: two taps per axis, without antialiasing.

    Args:
        feature_maps: A NumPy or JAX array, [batch, height, width, channels].
        size: The output height and width.
        scale: The factor from which `size` was rounded. If set, it determines the sample positions.
    """
    for axis in (2, 1):
        input_size, output_size = feature_maps.shape[axis], size[axis - 1]
        if input_size != output_size:
            positions = np.clip(
                (np.arange(output_size) + 0.5) / (scale or output_size / input_size) - 0.5,
                0,
                input_size - 1,
            )
            lower = positions.astype(int)
            before = feature_maps.take(lower, axis)
            after = feature_maps.take(np.minimum(lower + 1, input_size - 1), axis)
            # Repeat the weights per channel, because NumPy broadcasts slowly over a short axis.
            weights = np.repeat(
                (positions - lower).astype(np.float32), 1 if axis == 1 else feature_maps.shape[3]
            )
            shape = (1, output_size, 1, 1) if axis == 1 else (1, 1, output_size, -1)
            feature_maps = before + weights.reshape(shape) * (after - before)
    return feature_maps


def resize_nearest[A: Any](masks: A, size: tuple[int, ...]) -> A:
    """Resize [count, height, width] like PyTorch's nearest mode.

    Each output pixel samples the top-left corner of its cell, not the center.
    """
    rows, columns = (
        np.arange(output_size) * input_size // output_size
        for output_size, input_size in zip(size, masks.shape[1:], strict=True)
    )
    return masks[:, rows][:, :, columns]
