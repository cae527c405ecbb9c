"""DeepLabV3 for Pascal VOC's classes, and DeepLabV2 for COCO-Stuff's, both on ResNet-101."""

import functools

import jax.numpy as jnp
from flax import linen as nn

from eval import preprocessing
from eval.networks import resnet
from eval.networks.download import WeightSource
from eval.networks.layers import Conv, max_pool, resize
from eval.networks.pretrained import Weights, read_weights
from eval.networks.segmenter import Segmenter
from gan_core.types import FeatureMaps

V3_WEIGHTS = WeightSource.from_url(
    "https://download.pytorch.org/models/deeplabv3_resnet101_coco-586e9e4e.pth", "586e9e4e"
)
V2_WEIGHTS = WeightSource.from_url(
    "https://github.com/kazuto1011/deeplab-pytorch/releases/download/v1.0/"
    "deeplabv2_resnet101_msc-cocostuff164k-100000.pth"
)
VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
COCO_STUFF_CLASSES = 182
_STRIDES, _DILATIONS = (1, 2, 1, 1), (1, 1, 2, 4)
_ASPP_BRANCHES = ((1, 1), (3, 12), (3, 24), (3, 36))  # DeepLabV3's kernel sizes and dilations
_BGR_MEAN = (104.008, 116.669, 122.675)


class DeepLabV3(nn.Module):
    """torchvision's DeepLabV3 on ResNet-101."""

    @nn.compact
    def __call__(self, images: FeatureMaps) -> FeatureMaps:
        """Return logits at 1/8 of the size of `images`, which are RGB in [0, 1]."""
        x = Conv(64, 7, 2, name="backbone.conv1")(preprocessing.normalize_imagenet(images))
        spec = resnet.ResNetSpec(_STRIDES, _DILATIONS, first_dilations=(1, 1, 1, 2))
        x = resnet.apply_stages(max_pool(x, 3, 2, (1, 1)), spec, "backbone")[-1]
        branches = [
            Conv(256, size, dilation=dilation, name=f"classifier.0.convs.{index}.0")(x)
            for index, (size, dilation) in enumerate(_ASPP_BRANCHES)
        ]
        pooled = Conv(256, name="classifier.0.convs.4.1")(x.mean(axis=(1, 2), keepdims=True))
        x = jnp.concatenate([*branches, jnp.broadcast_to(pooled, branches[0].shape)], axis=-1)
        x = Conv(256, 3, name="classifier.1")(Conv(256, name="classifier.0.project.0")(x))
        return Conv(len(VOC_CLASSES), linear=True, name="classifier.4")(x)


class _SingleScaleDeepLabV2(nn.Module):
    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        x = Conv(64, 7, 2, name="base.layer1.conv1.conv")(x)
        prefixes = tuple(f"layer{number}.block" for number in (2, 3, 4, 5))
        spec = resnet.ResNetSpec(
            _STRIDES, _DILATIONS, _DILATIONS, from_caffe=True, block_prefixes=prefixes
        )
        x = resnet.apply_stages(max_pool(x, 3, 2, (1, 2)), spec, "base")[-1]
        heads = (
            Conv(COCO_STUFF_CLASSES, 3, 1, 6 * (index + 1), linear=True, name=f"base.aspp.c{index}")
            for index in range(4)
        )
        return functools.reduce(jnp.add, (head(x) for head in heads))


class DeepLabV2(nn.Module):
    """Multi-scale DeepLabV2 on ResNet-101, as in kazuto1011/deeplab-pytorch."""

    def setup(self) -> None:
        self.network = _SingleScaleDeepLabV2()
        nn.share_scope(self, self.network)

    def __call__(self, images: FeatureMaps) -> FeatureMaps:
        """Return the maximum of the logits at three scales, at about 1/8 of the image size."""
        x = 255 * images[..., ::-1] - preprocessing.as_channel_constant(_BGR_MEAN)
        logits = self.network(x)
        for scale in (0.5, 0.75):
            size = tuple(int(scale * side) for side in x.shape[1:3])
            scaled_logits = self.network(resize(x, size, scale=scale))
            logits = jnp.maximum(logits, resize(scaled_logits, logits.shape[1:3]))
        return logits


class VocSegmenter(Segmenter):
    classes = len(VOC_CLASSES)


class CocoStuffSegmenter(Segmenter):
    classes = COCO_STUFF_CLASSES


def load_deeplabv3(weights: Weights = None) -> Segmenter:
    """Load the DeepLabV3 segmenter for the 21 Pascal VOC classes.

    Args:
        weights: A .pth or .safetensors file with torchvision's keys. By default, the upstream file
            is downloaded.

    Raises:
        InputError: The weights are unavailable, or have the wrong keys or shapes.
    """
    return VocSegmenter("DeepLabV3-ResNet101", DeepLabV3(), read_weights([V3_WEIGHTS], weights))


def load_deeplabv2(weights: Weights = None) -> Segmenter:
    """Load the DeepLabV2 segmenter for the 182 COCO-Stuff classes.

    Args:
        weights: A .pth or .safetensors file with the upstream keys. By default, the upstream file
            is downloaded.

    Raises:
        InputError: The weights are unavailable, or have the wrong keys or shapes.
    """
    return CocoStuffSegmenter(
        "DeepLabV2-ResNet101", DeepLabV2(), read_weights([V2_WEIGHTS], weights)
    )
