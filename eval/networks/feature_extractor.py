"""The base class of networks that map an image of any size to a feature vector."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from eval import preprocessing
from eval.networks.pretrained import PretrainedNetwork, apply_module
from gan_core.errors import require


class FeatureExtractor(PretrainedNetwork, abc.ABC):
    """A pretrained network that returns `width` features per image."""

    width: int
    activation_size = 2**22  # roughly, the element count of one image's largest feature map

    def __call__(self, images: Any) -> Float[np.ndarray, "count width"]:
        """Return the float32 features of `images`.

        Args:
            images: A batch, or a list of images or files of any sizes. Arrays are uint8, or float
                in [0, 1].

        Raises:
            InputError: There are no images, or one has an invalid shape, dtype or range.
        """
        parts = images if isinstance(images, list | tuple) else [images]
        require(len(parts) > 0, "There are no images.")
        rgb_images = [image for part in parts for image in preprocessing.as_rgb(part)]
        blocks = (rgb_images[start : start + 256] for start in range(0, len(rgb_images), 256))
        return np.concatenate([self.embed([*map(self.prepare, block)]) for block in blocks])

    @abc.abstractmethod
    def prepare(self, image: np.ndarray) -> np.ndarray:
        """Preprocess one RGB image on the host, so that the network is compiled for one size."""

    def embed(self, prepared: Sequence[np.ndarray]) -> Float[np.ndarray, "count width"]:
        """Return the features of images that `prepare` returned."""
        return self.apply_in_chunks(apply_module, np.stack(prepared), self.activation_size)
