"""The convolutional layers of VGG16 and VGG19."""

from flax import linen as nn

from eval.networks.download import WeightSource
from eval.networks.layers import Conv, max_pool
from gan_core.types import FeatureMaps

VGG16 = WeightSource.from_hub(
    "timm/vgg16.tv_in1k", "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8"
)
VGG19 = WeightSource.from_url("https://download.pytorch.org/models/vgg19-dcbb9e9d.pth", "dcbb9e9d")
# The convolutions' indices in torchvision's `features`. A max pool separates the groups.
VGG16_GROUPS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
VGG19_GROUPS = ((0, 2), (5, 7), (10, 12, 14, 16), (19, 21, 23, 25), (28, 30, 32, 34))


class Vgg(nn.Module):
    """Returns one feature map per group of convolutions."""

    groups: tuple[tuple[int, ...], ...]
    output_index: int = -1  # which layer of each group is returned

    @nn.compact
    def __call__(self, x: FeatureMaps) -> list[FeatureMaps]:
        outputs: list[FeatureMaps] = []
        for level, group in enumerate(self.groups):
            x = max_pool(x, 2, 2) if level else x
            for layer_index in group:
                x = Conv(min(64 << level, 512), 3, name=str(layer_index))(x)
                if layer_index == group[self.output_index]:
                    outputs.append(x)
        return outputs
