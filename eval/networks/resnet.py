"""The four stages of ResNet-101, with the variations that the four segmenters need."""

from typing import NamedTuple

from flax import linen as nn

from eval.networks.layers import Conv
from eval.networks.pretrained import format_stacked_name
from gan_core.types import FeatureMaps

BLOCK_COUNTS = (3, 4, 23, 3)


class ResNetSpec(NamedTuple):
    """The strides, dilations and layer names of the four stages."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...] = (1, 1, 1, 1)
    first_dilations: tuple[int, ...] = (1, 1, 1, 1)  # of each stage's first block
    from_caffe: bool = False  # Caffe's layer names, and the stride on the first 1×1 convolution
    block_prefixes: tuple[str, ...] = ("layer1.", "layer2.", "layer3.", "layer4.")  # by stage


class Bottleneck(nn.Module):
    """A residual block with `4 * width` output channels."""

    width: int
    stride: int
    dilation: int
    from_caffe: bool

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        names, strides = ["conv1", "conv2", "conv3", "downsample.0"], (1, self.stride)
        if self.from_caffe:
            names = [f"{name}.conv" for name in ("reduce", "conv3x3", "increase", "shortcut")]
            strides = strides[::-1]
        y = Conv(self.width, 1, strides[0], name=names[0])(x)
        y = Conv(self.width, 3, strides[1], self.dilation, name=names[1])(y)
        y = Conv(4 * self.width, linear=True, name=names[2])(y)
        if x.shape != y.shape:
            x = Conv(4 * self.width, 1, self.stride, linear=True, name=names[3])(x)
        return nn.relu(x + y)


def apply_stages(x: FeatureMaps, spec: ResNetSpec, prefix: str) -> list[FeatureMaps]:
    """Return the output of each stage.

    Call it inside a compact module. The blocks become its submodules, named under `prefix`.
    """
    outputs, from_caffe = [], spec.from_caffe
    for stage, block_count in enumerate(BLOCK_COUNTS):
        name = f"{prefix}.{spec.block_prefixes[stage]}"
        width, first_index = 64 << stage, int(from_caffe)
        sizes = (width, spec.strides[stage], spec.first_dilations[stage])
        x = Bottleneck(*sizes, from_caffe, name=f"{name}{first_index}")(x)
        # Use a scan: when unrolled, XLA stores every block's output and recomputes their sum for
        # each block.
        remaining_blocks = Bottleneck(
            width,
            1,
            spec.dilations[stage],
            from_caffe,
            name=format_stacked_name(name, first_index + 1, first_index + block_count),
        )
        scan_blocks = nn.scan(
            lambda block, x: (block(x), None),
            variable_axes={"params": 0},
            split_rngs={"params": False},
            length=block_count - 1,
        )
        x, _ = scan_blocks(remaining_blocks, x)
        outputs.append(x)
    return outputs
