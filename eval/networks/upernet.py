"""UPerNet101, for ADE20K's 150 classes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Float, Int
from PIL import Image

from eval import preprocessing
from eval.networks import resnet
from eval.networks.download import WeightSource
from eval.networks.layers import Conv, max_pool, resize
from eval.networks.pretrained import Weights, read_weights
from eval.networks.segmenter import Segmenter, Size, compute_labels
from gan_core import media
from gan_core.types import FeatureMaps, Variables

PARTS = ("encoder", "decoder")
WEIGHTS = [
    WeightSource(
        "http://sceneparsing.csail.mit.edu/model/pytorch/ade20k-resnet101-upernet/"
        f"{part}_epoch_50.pth",
        f"upernet101_{part}_epoch_50.pth",
        "",
    )
    for part in PARTS
]
CLASS_COUNT = 150
SHORTER_SIDES = (300, 375, 450, 525, 600)  # of multi-scale inference
MAX_LONGER_SIDE = 1000


def _create_pooling_matrix(side: int, bins: int) -> Float[np.ndarray, "bins side"]:
    """Return PyTorch's adaptive average pool of one axis as a matrix. Bins may overlap."""
    cells, starts = np.arange(side)[None], np.arange(bins)[:, None] * side
    inside = (starts // bins <= cells) & (cells < -(-(starts + side) // bins))
    return (inside / inside.sum(axis=1, keepdims=True)).astype(np.float32)


class UperNet(nn.Module):
    @nn.compact
    def __call__(self, images: FeatureMaps) -> FeatureMaps:
        """Return logits at 1/4 of the size of `images`, which are RGB in [0, 1]."""
        x = Conv(64, 3, 2, name="encoder.conv1")(preprocessing.normalize_imagenet(images))
        x = Conv(128, 3, name="encoder.conv3")(Conv(64, 3, name="encoder.conv2")(x))
        *finer_stages, last_stage = resnet.apply_stages(
            max_pool(x, 3, 2, (1, 1)), resnet.ResNetSpec((1, 2, 2, 2)), "encoder"
        )
        pyramid, size = [last_stage], last_stage.shape[1:3]
        for index, bins in enumerate((1, 2, 3, 6)):
            pooled = jnp.einsum(
                "ih,bhwc,jw->bijc",
                _create_pooling_matrix(size[0], bins),
                last_stage,
                _create_pooling_matrix(size[1], bins),
            )
            # The convolution commutes with the resize, and is much cheaper before it.
            pooled = Conv(512, linear=True, name=f"decoder.ppm_conv.{index}.0")(pooled)
            pyramid.append(nn.relu(resize(pooled, size)))
        x = Conv(512, 3, name="decoder.ppm_last_conv.0")(jnp.concatenate(pyramid, axis=-1))
        levels = [x]
        for index, stage in reversed(list(enumerate(finer_stages))):
            x = Conv(512, name=f"decoder.fpn_in.{index}.0")(stage) + resize(x, stage.shape[1:3])
            levels.insert(0, Conv(512, 3, name=f"decoder.fpn_out.{index}.0.0")(x))
        x = jnp.concatenate([resize(level, x.shape[1:3]) for level in levels], axis=-1)
        x = Conv(512, 3, name="decoder.conv_last.0.0")(x)
        return Conv(CLASS_COUNT, linear=True, name="decoder.conv_last.1")(x)


def get_multiscale_sizes(height: int, width: int) -> list[tuple[int, int]]:
    """Return the five input sizes of the upstream evaluation, as (height, width)."""
    factors = (
        min(side / min(height, width), MAX_LONGER_SIDE / max(height, width))
        for side in SHORTER_SIDES
    )
    return [(_round_up_side(factor * height), _round_up_side(factor * width)) for factor in factors]


def _round_up_side(side: float) -> int:
    """Truncate `side` to an integer, then round it up to a positive multiple of 32."""
    return 32 * math.ceil(max(int(side), 1) / 32)


def _predict_probabilities(
    module: nn.Module, size: Size, variables: Variables, images: FeatureMaps
) -> FeatureMaps:
    return jax.nn.softmax(resize(module.bind(variables)(images), size))


_compute_labels = jax.jit(compute_labels)


class AdeSegmenter(Segmenter):
    classes, void, first_label = CLASS_COUNT, 0, 1
    five_sizes = True

    def segment(
        self, images: Any, size: Size | None = None
    ) -> Int[np.ndarray, "count height width"]:
        """Return class indices. With `five_sizes`, average the probabilities as upstream does."""
        if not self.five_sizes:
            return super().segment(images, size)
        pixels = media.quantize(preprocessing.as_rgb(images))
        return np.stack([self._segment_multiscale(image, size) for image in pixels], dtype=np.int32)

    def _segment_multiscale(self, pixels: np.ndarray, size: Size | None) -> np.ndarray:
        image = Image.fromarray(pixels)
        image_size = pixels.shape[:2]
        resized_images = (
            image.resize((width, height), Image.Resampling.BILINEAR)
            for height, width in get_multiscale_sizes(*image_size)
        )
        probabilities = (
            self._run(_predict_probabilities, resized, size or image_size, to_host=False)
            for resized in resized_images
        )
        return jax.device_get(_compute_labels(functools.reduce(jnp.add, probabilities)))[0]


def load_upernet(weights: Weights = None, *, five_sizes: bool = True) -> Segmenter:
    """Load the UPerNet101 segmenter for the 150 ADE20K classes.

    Args:
        weights: The encoder's file and the decoder's, or one file whose keys have the prefixes
            `encoder.` and `decoder.`. By default, the upstream files are downloaded.
        five_sizes: Whether `segment` uses multi-scale inference instead of one pass.

    Raises:
        InputError: The weights are unavailable, or have the wrong keys or shapes.
    """
    weight_files = read_weights(WEIGHTS, weights, [f"{part}." for part in PARTS])
    network = AdeSegmenter("UPerNet101", UperNet(), weight_files)
    network.five_sizes = network.protocol["five_sizes"] = five_sizes
    return network
