"""The base class of semantic segmentation networks."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int

from eval import preprocessing
from eval.networks.layers import resize
from eval.networks.pretrained import PretrainedNetwork
from gan_core.types import FeatureMaps, Variables

MIN_IMAGE_SIZE = 8
Size = tuple[int, ...]


def _predict_logits(
    module: nn.Module, size: Size, variables: Variables, images: FeatureMaps
) -> FeatureMaps:
    return resize(module.bind(variables)(images), size)


def _predict_labels(
    module: nn.Module, size: Size, variables: Variables, images: FeatureMaps
) -> Array:
    return compute_labels(_predict_logits(module, size, variables, images))


def compute_labels(logits: FeatureMaps) -> Int[Array, "batch height width"]:
    """Return the argmax over classes in the smallest unsigned dtype, for a small transfer.

    It is written as two plain reductions, which a CPU vectorizes.
    """
    classes = np.arange(logits.shape[-1], dtype=np.float32)[None, None, None]
    is_maximum = logits == logits.max(axis=-1, keepdims=True)
    labels = jnp.where(is_maximum, classes, classes.max()).min(axis=-1)
    return labels.astype(np.min_scalar_type(logits.shape[-1] - 1))


class Segmenter(PretrainedNetwork):
    """A pretrained segmentation network. It is compiled once per image size."""

    classes: int  # the number of classes
    void: int = 255  # the value of unlabeled pixels in its dataset's label maps
    first_label: int = 0  # the value of class 0 in those label maps
    label_ids: tuple[int, ...] = ()  # the value of each class, if they are not consecutive
    label_id_count: int = 0  # with `label_ids`: the other values below this are ignored

    def __call__(
        self, images: Any, size: Size | None = None
    ) -> Float[np.ndarray, "count height width classes"]:
        """Return the logits of each pixel.

        Args:
            images: Images of at least 8 pixels a side: uint8, floats in [0, 1], or files.
            size: The output height and width. The default is the size of `images`.

        Raises:
            InputError: `images` has an invalid shape, dtype or range.
        """
        return self._run(_predict_logits, images, size)

    def segment(
        self, images: Any, size: Size | None = None
    ) -> Int[np.ndarray, "count height width"]:
        """Return the int32 class index of each pixel. The arguments are those of `__call__`."""
        return self._run(_predict_labels, images, size).astype(np.int32)

    def _run(
        self,
        function: Callable[..., Array],
        images: Any,
        size: Size | None,
        *,
        to_host: bool = True,
    ) -> Any:
        images = preprocessing.as_rgb(images)
        preprocessing.check_size(images, MIN_IMAGE_SIZE)
        size = tuple(size or images.shape[1:3])
        preprocess = preprocessing.upload_as_float32
        activation_size = 8 * images[0].size
        return self.apply_in_chunks(
            function, images, activation_size, size, preprocess=preprocess, to_host=to_host
        )
