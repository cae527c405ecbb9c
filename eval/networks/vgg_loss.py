"""The VGG loss of pix2pixHD and SPADE."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from eval.networks.download import WeightSource
from eval.networks.pretrained import PretrainedNetwork, Weights, read_weights
from eval.networks.vgg import VGG16, VGG16_GROUPS, VGG19, VGG19_GROUPS, Vgg
from gan_core.types import FeatureMaps, Scalar, Variables

LAYER_WEIGHTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1)  # of relu1_1 to relu5_1
_NETWORKS: dict[str, tuple[WeightSource, tuple[tuple[int, ...], ...]]] = {
    "vgg16": (VGG16, VGG16_GROUPS),
    "vgg19": (VGG19, VGG19_GROUPS),
}


class VggFeatures(nn.Module):
    """Returns the first activation of each group: relu1_1, relu2_1 and so on."""

    groups: tuple[tuple[int, ...], ...]

    @nn.compact
    def __call__(self, images: FeatureMaps) -> list[FeatureMaps]:
        return Vgg(self.groups, output_index=0, name="features")(images)


class PerceptualNetwork(PretrainedNetwork):
    """A VGG whose `module` and `variables` are the arguments of `perceptual_loss`."""


def perceptual_loss(
    module: nn.Module, variables: Variables, fake: FeatureMaps, real: FeatureMaps
) -> Scalar:
    """Return the weighted sum over layers of the mean absolute feature difference.

    `fake` and `real` are RGB in [-1, 1], and enter VGG without ImageNet normalization. No gradient
    flows to `real`.
    """
    fake_features, real_features = (
        module.bind(variables)(images) for images in (fake, jax.lax.stop_gradient(real))
    )
    layers = zip(LAYER_WEIGHTS, fake_features, real_features, strict=False)
    terms = [weight * jnp.abs(a - b).mean(dtype=jnp.float32) for weight, a, b in layers]
    return jnp.stack(terms).sum()


def load_perceptual_network(
    network: str = "vgg19", weights: Weights = None, layers: int = 5
) -> PerceptualNetwork:
    """Load the VGG of the perceptual loss.

    Args:
        network: "vgg16" or "vgg19".
        weights: A file with torchvision's `features.*`. By default, the upstream one is downloaded.
        layers: How many feature maps the loss compares, from 1 to 5. Later layers are not loaded.

    Raises:
        WeightsUnavailableError: The upstream file could not be downloaded.
        InputError: The weights have the wrong keys or shapes.
    """
    source, groups = _NETWORKS[network]
    used_groups = (*groups[: layers - 1], groups[layers - 1][:1])
    return PerceptualNetwork(
        network.upper(), VggFeatures(used_groups), read_weights([source], weights)
    )
