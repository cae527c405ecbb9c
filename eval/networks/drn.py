"""DRN-D-105 (Yu, Koltun and Funkhouser, 2017), for the 19 evaluated classes of Cityscapes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Int

from eval import preprocessing
from eval.networks import resnet
from eval.networks.download import WeightSource
from eval.networks.layers import Conv
from eval.networks.pretrained import Weights, read_weights
from eval.networks.segmenter import Segmenter, Size
from gan_core.types import FeatureMaps

WEIGHTS = WeightSource(
    "https://drive.google.com/drive/folders/0B_4LoEXGO1TwcmhzLXpWUVFEMXM"
    "?resourcekey=0-PMTQHtlWMtSBYozjajFLXAto",
    "drn-d-105_ms_cityscapes.pth",
    sha256="",
    is_manual=True,
)
# The Cityscapes labelId of each trainId. The benchmark ignores the other labelIds.
LABEL_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
LABEL_ID_COUNT = 35  # As in the `cityscapes` class list.
OUTPUT_STRIDE = 8
# Of the Cityscapes training images in [0, 1].
_MEAN = (0.29010095, 0.32808145, 0.28696394)
_STANDARD_DEVIATION = (0.18295405, 0.18656561, 0.18447509)
_RESNET_SPEC = resnet.ResNetSpec(
    strides=(2, 2, 1, 1),
    dilations=(1, 1, 2, 4),
    first_dilations=(1, 1, 2, 4),
    block_prefixes=("3.", "4.", "5.", "6."),
)


class TransposedConvUpsampler(nn.Module):
    """A depthwise transposed convolution with kernel size 16, stride 8 and padding 4.

    The upstream kernel is bilinear. Unlike a bilinear resize, it attenuates the outer 4 pixels.
    """

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        batch_size, height, width, channels = x.shape
        stride, padding = OUTPUT_STRIDE, OUTPUT_STRIDE // 2
        weight = self.param("weight", nn.initializers.zeros, (channels, 1, 2 * stride, 2 * stride))
        kernel = weight.transpose(1, 2, 3, 0).reshape(2, stride, 2, stride, channels)
        # Each stride × stride block of the output sums one kernel quadrant of each of 2 × 2 inputs.
        blocks = jnp.zeros((batch_size, height + 1, stride, width + 1, stride, channels), x.dtype)
        for row, column in np.ndindex(2, 2):
            shifted = jnp.pad(x, ((0, 0), (row, 1 - row), (column, 1 - column), (0, 0)))
            quadrant = kernel[row, :, column]
            blocks += shifted[:, :, None, :, None] * quadrant[None, None, :, None]
        output = blocks.reshape(batch_size, (height + 1) * stride, (width + 1) * stride, channels)
        return output[:, padding:-padding, padding:-padding]


class DilatedResidualNetwork(nn.Module):
    @nn.compact
    def __call__(self, images: FeatureMaps) -> FeatureMaps:
        """Return the logits of the trainIds, at the size of `images`, which are RGB in [0, 1]."""
        x = images - preprocessing.as_channel_constant(_MEAN)
        x = x / preprocessing.as_channel_constant(_STANDARD_DEVIATION)
        x = Conv(16, 7, name="base.0.0")(x)
        x = Conv(16, 3, name="base.1.0")(x)
        x = Conv(32, 3, stride=2, name="base.2.0")(x)
        x = resnet.apply_stages(x, _RESNET_SPEC, "base")[-1]
        x = Conv(512, 3, dilation=2, name="base.7.0")(x)
        x = Conv(512, 3, name="base.8.0")(x)
        x = Conv(len(LABEL_IDS), linear=True, name="seg")(x)
        _, height, width, _ = images.shape
        return TransposedConvUpsampler(name="up")(x)[:, :height, :width]


class CityscapesSegmenter(Segmenter):
    classes, void = len(LABEL_IDS), 0
    label_ids, label_id_count = LABEL_IDS, LABEL_ID_COUNT

    def segment(
        self, images: Any, size: Size | None = None
    ) -> Int[np.ndarray, "count height width"]:
        """Return trainIds at the size of `images`, whatever the label maps' `size`.

        OASIS resizes the label maps to the images, instead of the logits to the label maps.
        """
        return super().segment(images)


def load_drn(weights: Weights = None) -> Segmenter:
    """Return the Cityscapes segmenter.

    Args:
        weights: A file with the upstream keys. The default is drn-d-105_ms_cityscapes.pth in the
            weights directory.

    Raises:
        WeightsUnavailableError: The default file is missing. The message gives its URL.
    """
    weight_files = read_weights([WEIGHTS], weights)
    return CityscapesSegmenter("DRN-D-105", DilatedResidualNetwork(), weight_files)
