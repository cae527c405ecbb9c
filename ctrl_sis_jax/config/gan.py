"""The config of OASIS, SPADE and SC-GAN. The defaults are those of OASIS on ADE20K."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gan_core.config.schema import (
    SegmentationRunConfig,
    check_choice,
    create_bounded_field,
    create_path_field,
    override_config,
)
from gan_core.data.images.image_reader import MAX_SIZE
from gan_core.errors import require

TITLES = {"oasis": "OASIS", "spade": "SPADE", "scgan": "SC-GAN"}
# The number of 2x upsamplings between the generator's first block and the image.
UPSAMPLING_COUNTS = {"less": 3, "normal": 5, "more": 6}
VGG_NETWORKS = ("vgg19", "vgg16")


@dataclasses.dataclass(frozen=True)
class GeneratorConfig:
    """The architecture of the generator.

    Attributes:
        z_dim: The latent dimension. 0 means no noise input, as in upstream SPADE and SC-GAN.
        width: The channel count of the last block. The first block has 16 times as many.
        max_channels: The upper limit on the channel count of a block.
        hidden: The hidden channel count of a SPADE normalization layer.
        upsampling: "normal", "more" (SPADE and SC-GAN only) or "less" (OASIS only).
        stem_width: SC-GAN's stem has 16 times this many channels.
        routing_width: The channel count of the last level of SC-GAN's routing network.
        conv_experts: The number of experts in each of SC-GAN's convolutions.
        norm_experts: The number of experts in each of SC-GAN's normalization layers.
        temperature: The factor on the logits of SC-GAN's routing softmax.
    """

    z_dim: int = create_bounded_field(0, 64, at_most=4096)
    width: int = create_bounded_field(1, 64)
    max_channels: int = create_bounded_field(1, 4096)
    hidden: int = create_bounded_field(1, 128)
    upsampling: str = "normal"
    stem_width: int = create_bounded_field(1, 32)
    routing_width: int = create_bounded_field(2, 32)
    conv_experts: int = create_bounded_field(1, 3)
    norm_experts: int = create_bounded_field(1, 4)
    temperature: float = create_bounded_field(0, 0.05)

    def __post_init__(self) -> None:
        check_choice("generator.upsampling", self.upsampling, tuple(UPSAMPLING_COUNTS))

    @property
    def upsampling_count(self) -> int:
        return UPSAMPLING_COUNTS[self.upsampling]

    def get_channel_count(self, width: int, multiplier: int) -> int:
        """Return `width * multiplier`, capped at `max_channels`."""
        return min(width * multiplier, self.max_channels)


@dataclasses.dataclass(frozen=True)
class DiscriminatorConfig:
    """The architecture of the discriminator.

    Attributes:
        width: The base channel count.
        multiples: The channel count of each of OASIS's encoder blocks, in units of `width`.
        gain: The factor on OASIS's kernels, applied after spectral normalization.
    """

    width: int = create_bounded_field(1, 64)
    multiples: tuple[int, ...] = create_bounded_field(1, (2, 2, 4, 4, 8, 8))
    gain: float = create_bounded_field(0, 1.0)

    def __post_init__(self) -> None:
        require(2 <= len(self.multiples) <= 8, "discriminator.multiples needs 2 to 8 values.")


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The loss weights, relative to the adversarial loss.

    Attributes:
        label_mix: The weight of OASIS's LabelMix regularization.
        feature_matching: The weight of the feature matching loss of SPADE and SC-GAN.
        vgg: The weight of the perceptual loss.
        vgg_network: "vgg19" or "vgg16".
        vgg_layers: The number of VGG layers that are compared, starting from relu1_1.
        vgg_weights: A local weights file to use instead of a download.
        pixels: The weight of the L1 distance to the real image.
        aux: The weight of the loss on the auxiliary image of SC-GAN's routing network.
        aux_by_vgg: Whether the auxiliary loss is the perceptual loss instead of L1.
    """

    label_mix: float = create_bounded_field(0, 10.0)
    feature_matching: float = create_bounded_field(0, 10.0)
    vgg: float = create_bounded_field(0, 0.0)
    vgg_network: str = "vgg19"
    vgg_layers: int = create_bounded_field(1, 5, at_most=5)
    vgg_weights: str = create_path_field()
    pixels: float = create_bounded_field(0, 0.0)
    aux: float = create_bounded_field(0, 2.0)
    aux_by_vgg: bool = False

    def __post_init__(self) -> None:
        check_choice("loss.vgg_network", self.vgg_network, VGG_NETWORKS)


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters of optimization and initialization.

    Attributes:
        learning_rate: The generator's learning rate.
        discriminator_rate: The discriminator's learning rate.
        betas: The decay rates of Adam's two moments.
        decay_images: The range of image counts over which both learning rates decay to 1%.
        average_decay: The EMA decay per step. With 0, the saved model is the trained generator.
        refresh_batches: The number of batches that recalibrate the EMA's batch statistics.
        init_gain: The gain of the Xavier initialization.
        noise_gain: The factor on the initial weights of the noise input channels.
        noise_rate: The factor on the learning rate of those weights.
        shared_generator_pass: Whether both updates use the same batch of generated images.
    """

    learning_rate: float = create_bounded_field(0, 1e-4)
    discriminator_rate: float = create_bounded_field(0, 4e-4)
    betas: tuple[float, float] = create_bounded_field(0, (0.0, 0.999))
    decay_images: tuple[int, int] = create_bounded_field(0, (0, 0))
    average_decay: float = create_bounded_field(0, 0.9999)
    refresh_batches: int = create_bounded_field(0, 51)
    init_gain: float = create_bounded_field(1e-6, 0.02)
    noise_gain: float = create_bounded_field(0, 1.0)
    noise_rate: float = create_bounded_field(0, 1.0)
    shared_generator_pass: bool = False

    def __post_init__(self) -> None:
        require(max(self.betas) < 1, f"training.betas={self.betas} must be below 1.")
        decay = self.average_decay
        require(decay < 1, f"training.average_decay={decay} must be below 1.")


@dataclasses.dataclass(frozen=True)
class GanConfig(SegmentationRunConfig):
    """The config of a run that trains OASIS, SPADE or SC-GAN."""

    model: str = "oasis"
    batch_size: int = create_bounded_field(1, 32)
    # The number of synthetic training images to use if data.path is empty.
    drawn_photos: int = create_bounded_field(0, 0, at_most=100_000)
    generator: GeneratorConfig = GeneratorConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    loss: LossConfig = LossConfig()
    training: TrainingConfig = TrainingConfig()

    @property
    def is_oasis(self) -> bool:
        return self.model == "oasis"

    @property
    def label_channels(self) -> int:
        """The number of conditioning channels after the noise: one-hot classes and edges."""
        return self.classes.channels + self.data.instance_edges

    @property
    def needs_vgg(self) -> bool:
        return self.loss.vgg > 0 or (self.model == "scgan" and self.loss.aux_by_vgg)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("model", self.model, tuple(TITLES))
        require(
            self.generator.upsampling != ("more" if self.is_oasis else "less"),
            f"{TITLES[self.model]} has no generator.upsampling={self.generator.upsampling}.",
        )
        downsampling_count = len(self.discriminator.multiples) if self.is_oasis else 0
        divisor = 2 ** max(downsampling_count, self.generator.upsampling_count)
        for name, length in zip(("image_size", "image_width"), self.size, strict=True):
            next_multiple = length + -length % divisor
            require(
                length % divisor == 0 and length <= MAX_SIZE,
                f"{name}={length} is not possible for this {TITLES[self.model]}. Use a multiple of "
                f"{divisor}, such as {min(next_multiple, MAX_SIZE)}.",
            )


def parse_gan_config(values: Mapping[str, Any]) -> GanConfig:
    """Return the default config overridden by the nested mapping `values`.

    Raises:
        InputError: A key is unknown, or a value is invalid.
    """
    return override_config(GanConfig(), values)
