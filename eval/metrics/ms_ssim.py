"""Multi-scale structural similarity (MS-SSIM), which is 1 for identical images."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from eval import preprocessing
from gan_core.runtime import batched_apply

WINDOW_SIZE = 11
_SCALE_WEIGHTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333], np.float32)
_UNNORMALIZED_WINDOW = np.exp(-((np.arange(WINDOW_SIZE) - WINDOW_SIZE // 2) ** 2) / (2 * 1.5**2))
_WINDOW = (_UNNORMALIZED_WINDOW / _UNNORMALIZED_WINDOW.sum()).astype(np.float32)
_BLOCK_SIZE = 16

Planes = Float[Array, "*batch height width"]


def count_scales(height: int, width: int) -> int:
    """Return the number of scales: 5 if both sides have at least 161 pixels, and fewer below.

    Values with different numbers of scales are not comparable.
    """
    return sum(
        min(height, width) > (WINDOW_SIZE - 1) << level for level in range(len(_SCALE_WEIGHTS))
    )


def ms_ssim(a: Any, b: Any, mask: Any = None, *, stretch: bool = False) -> np.ndarray:
    """Return the MS-SSIM of each pair of images, as float32 [count].

    Args:
        a: Images of at least 11 pixels a side: uint8, floats in [0, 1], or files.
        b: Images of the same shape.
        mask: Values in [0, 1], [height, width] or [count, height, width]. It multiplies both
            images, so the area outside it counts as identical.
        stretch: Whether to rescale each image to span [0, 1] first, as Ctrl-SIS does.

    Raises:
        InputError: An image or the mask has an invalid shape, dtype or range.
    """
    first, second, masks = preprocessing.as_pairs(a, b, mask, WINDOW_SIZE)
    if stretch:
        first, second = (
            preprocessing.stretch_contrast(first),
            preprocessing.stretch_contrast(second),
        )
    chunk_size = batched_apply.compute_chunk_size(16 * masks[0].size, on_cpu=2**20)
    batch = (first, second, masks)
    return batched_apply.apply_in_chunks(
        _compute_similarities,
        (),
        None,
        batch,
        chunk_size,
        preprocess=preprocessing.upload_as_float32,
    )


def _blur_gaussian(x: Planes) -> Planes:
    """Apply the Gaussian window without padding.

    The vertical pass is a sum of slices, and the horizontal pass is a banded matrix on blocks. With
    slices in both directions, XLA would fuse the two passes into 121 taps.
    """
    height, width = (side - WINDOW_SIZE + 1 for side in x.shape[-2:])
    rows = [weight * x[..., tap : tap + height, :] for tap, weight in enumerate(_WINDOW)]
    x = jnp.pad(sum(rows[1:], rows[0]), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _BLOCK_SIZE)])
    band = sum(
        weight * np.eye(2 * _BLOCK_SIZE, _BLOCK_SIZE, -tap, "f4")
        for tap, weight in enumerate(_WINDOW)
    )
    blurred = jax.lax.conv_general_dilated(
        x.reshape(1, 1, -1, _BLOCK_SIZE),  # Outputs that span two rows are cropped below.
        jnp.reshape(band, (1, 2, _BLOCK_SIZE, _BLOCK_SIZE)),
        (1, 1),
        ((0, 0), (0, 1)),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision="highest",
    )
    return blurred.reshape(x.shape)[..., :width]


def _downsample_by_two(x: Planes) -> Planes:
    """Average 2×2 cells. An odd side is zero-padded at its start, and the zeros are averaged in."""
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(side % 2, 0) for side in x.shape[-2:]])
    return (x[..., ::2, ::2] + x[..., 1::2, ::2] + x[..., ::2, 1::2] + x[..., 1::2, 1::2]) / 4


def _compute_similarities(_: None, pairs: tuple[Array, Array, Array]) -> Float[Array, " batch"]:
    a, b = (jnp.moveaxis(images, -1, 1) * pairs[2][:, None] for images in pairs[:2])
    scale_count = count_scales(*a.shape[-2:])
    weights = (
        _SCALE_WEIGHTS
        if scale_count == len(_SCALE_WEIGHTS)
        else _SCALE_WEIGHTS[:scale_count] / _SCALE_WEIGHTS[:scale_count].sum()
    )
    score = jnp.ones(a.shape[:2])
    for level, weight in enumerate(weights):
        mean_a, mean_b, squares, product = _blur_gaussian(jnp.stack([a, b, a**2 + b**2, a * b]))
        mean_product, squared_means = mean_a * mean_b, mean_a**2 + mean_b**2
        term = (2 * (product - mean_product) + 0.03**2) / (squares - squared_means + 0.03**2)
        if level == scale_count - 1:
            term *= (2 * mean_product + 0.01**2) / (squared_means + 0.01**2)
        score *= jax.nn.relu(term.mean(axis=(2, 3))) ** weight
        a, b = _downsample_by_two(a), _downsample_by_two(b)
    return score.mean(axis=1)
