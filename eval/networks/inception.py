"""The Inception network of FID and KID: the 2015 TensorFlow graph, as ported by pytorch-fid."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from eval import preprocessing
from eval.networks.download import WeightSource
from eval.networks.feature_extractor import FeatureExtractor
from eval.networks.layers import Conv, average_pool_3x3, max_pool
from eval.networks.pretrained import Weights, apply_module, read_weights
from gan_core.runtime import batched_apply
from gan_core.types import FeatureMaps

WEIGHTS = WeightSource.from_url(
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth",
    "6726825d",
)
INPUT_SIZE = 299
DEVICE_RESIZE_SIDES = {32, 64, 128, 256, 512}  # At 1024, uint8 is larger than the resized image.
_WIDE, _TALL = (1, 7), (7, 1)

LayerSpec = tuple[int, Any]  # channels and kernel size


class Mixed(nn.Module):
    """The base class of the Inception blocks, whose branches are sequences of convolutions."""

    @nn.nowrap
    def apply_branch(
        self, x: FeatureMaps, name: str, *layers: LayerSpec, downsample: bool = False
    ) -> FeatureMaps:
        """Apply `layers` in order. With `downsample`, the last has stride 2 and no padding."""
        for number, (features, size) in enumerate(layers, start=1):
            key = f"branch{name}_{number}" if len(layers) > 1 else f"branch{name}"
            is_strided = downsample and number == len(layers)
            stride = 2 if is_strided else 1
            x = Conv(features, size, stride, valid=is_strided, name=f"{key}.conv")(x)
        return x

    @nn.nowrap
    def apply_pool_branch(self, x: FeatureMaps, features: int) -> FeatureMaps:
        """Apply the average-pooling branch.

        The 1×1 convolution commutes with the pool, and runs first to leave fewer channels.
        """
        return nn.relu(average_pool_3x3(Conv(features, linear=True, name="branch_pool.conv")(x)))


class Mixed5(Mixed):
    pool_features: int

    @nn.compact
    def __call__(self, x: FeatureMaps) -> list[FeatureMaps]:
        return [
            self.apply_branch(x, "1x1", (64, 1)),
            self.apply_branch(x, "5x5", (48, 1), (64, 5)),
            self.apply_branch(x, "3x3dbl", (64, 1), (96, 3), (96, 3)),
            self.apply_pool_branch(x, self.pool_features),
        ]


class Mixed6a(Mixed):
    @nn.compact
    def __call__(self, x: FeatureMaps) -> list[FeatureMaps]:
        return [
            self.apply_branch(x, "3x3", (384, 3), downsample=True),
            self.apply_branch(x, "3x3dbl", (64, 1), (96, 3), (96, 3), downsample=True),
            max_pool(x, 3, 2),
        ]


class Mixed6(Mixed):
    inner_features: int

    @nn.compact
    def __call__(self, x: FeatureMaps) -> list[FeatureMaps]:
        narrow, wide, tall = ((self.inner_features, size) for size in (1, _WIDE, _TALL))
        return [
            self.apply_branch(x, "1x1", (192, 1)),
            self.apply_branch(x, "7x7", narrow, wide, (192, _TALL)),
            self.apply_branch(x, "7x7dbl", narrow, tall, wide, tall, (192, _WIDE)),
            self.apply_pool_branch(x, 192),
        ]


class Mixed7a(Mixed):
    @nn.compact
    def __call__(self, x: FeatureMaps) -> list[FeatureMaps]:
        return [
            self.apply_branch(x, "3x3", (192, 1), (320, 3), downsample=True),
            self.apply_branch(
                x, "7x7x3", (192, 1), (192, _WIDE), (192, _TALL), (192, 3), downsample=True
            ),
            max_pool(x, 3, 2),
        ]


class Mixed7(Mixed):
    uses_max_pool: bool  # a bug in the original graph, on which published FID values depend

    @nn.compact
    def __call__(self, x: FeatureMaps) -> list[FeatureMaps]:
        single = self.apply_branch(x, "3x3_1", (384, 1))
        double = self.apply_branch(x, "3x3dbl", (448, 1), (384, 3))
        return [
            self.apply_branch(x, "1x1", (320, 1)),
            self.apply_branch(single, "3x3_2a", (384, (1, 3))),
            self.apply_branch(single, "3x3_2b", (384, (3, 1))),
            self.apply_branch(double, "3x3dbl_3a", (384, (1, 3))),
            self.apply_branch(double, "3x3dbl_3b", (384, (3, 1))),
            self.apply_branch(max_pool(x, 3, 1, (1, 1)), "_pool", (192, 1))
            if self.uses_max_pool
            else self.apply_pool_branch(x, 192),
        ]


class InceptionV3(nn.Module):
    @nn.compact
    def __call__(self, images: FeatureMaps) -> Float[Array, "batch 2048"]:
        """Return the pool3 features of 299 × 299 RGB `images` in [0, 1]."""
        x = Conv(32, 3, 2, valid=True, name="Conv2d_1a_3x3.conv")(2 * images - 1)
        x = Conv(32, 3, valid=True, name="Conv2d_2a_3x3.conv")(x)
        x = max_pool(Conv(64, 3, name="Conv2d_2b_3x3.conv")(x), 3, 2)
        x = Conv(80, name="Conv2d_3b_1x1.conv")(x)
        x = max_pool(Conv(192, 3, valid=True, name="Conv2d_4a_3x3.conv")(x), 3, 2)
        blocks = [
            Mixed5(32, name="Mixed_5b"),
            Mixed5(64, name="Mixed_5c"),
            Mixed5(64, name="Mixed_5d"),
            Mixed6a(name="Mixed_6a"),
            Mixed6(128, name="Mixed_6b"),
            Mixed6(160, name="Mixed_6c"),
            Mixed6(160, name="Mixed_6d"),
            Mixed6(192, name="Mixed_6e"),
            Mixed7a(name="Mixed_7a"),
            Mixed7(uses_max_pool=False, name="Mixed_7b"),
            Mixed7(uses_max_pool=True, name="Mixed_7c"),
        ]
        for block in blocks:
            x = jnp.concatenate(block(x), axis=-1)
        return x.mean(axis=(1, 2))


class Inception(FeatureExtractor):
    """Extracts the 2,048 features of FID and KID."""

    width, has_branches = 2048, True

    def prepare(self, image: np.ndarray) -> np.ndarray:
        """Resize to float32 of `INPUT_SIZE`, unless `embed` can do that on an accelerator."""
        images = preprocessing.as_rgb(image)
        return (images if _can_resize_on_device(images) else _resize_images(images))[0]

    def embed(self, prepared: Sequence[np.ndarray]) -> Float[np.ndarray, "count width"]:
        if len({image.shape for image in prepared}) > 1:
            prepared = [_resize_images(image[None])[0] for image in prepared]
        return self.apply_in_chunks(
            apply_module, np.stack(prepared), self.activation_size, preprocess=_upload_images
        )


def _can_resize_on_device(images: preprocessing.RgbImages) -> bool:
    """Each size is compiled, so this admits only the few sizes that generators produce."""
    has_common_size = set(images.shape[1:3]) <= DEVICE_RESIZE_SIDES
    return batched_apply.has_separate_memory() and images.dtype == np.uint8 and has_common_size


def _resize_images[A: Any](images: A) -> A:
    return preprocessing.resize_bilinear(preprocessing.to_float32(images), (INPUT_SIZE, INPUT_SIZE))


_resize_on_device = jax.jit(_resize_images)


def _upload_images(images: preprocessing.RgbImages) -> FeatureMaps:
    """Return one chunk of prepared images as sharded float32 of `INPUT_SIZE`."""
    uploaded: Any = batched_apply.put_batch(images)
    if images.dtype == np.uint8:
        return batched_apply.put_batch(_resize_on_device(uploaded))
    return uploaded


def load_inception(weights: Weights = None) -> Inception:
    """Load the FID Inception network, which maps images to [count, 2048].

    Args:
        weights: A .pth or .safetensors file with pytorch-fid's keys. By default, the upstream file
            is downloaded.

    Raises:
        InputError: The weights are unavailable, or have the wrong keys or shapes.
    """
    weight_files = read_weights([WEIGHTS], weights)
    return Inception("FID Inception", InceptionV3(), weight_files, norm_epsilon=1e-3)
