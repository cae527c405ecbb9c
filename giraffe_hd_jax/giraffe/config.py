"""The GIRAFFE config. The defaults are the paper's for the Cats dataset at 64 pixels."""

import dataclasses
import math

from gan_core.config.schema import DataConfig, check_choice, create_bounded_field, create_path_field
from gan_core.errors import require
from giraffe_hd_jax.scene.config import (
    MAX_OBJECTS,
    Prior,
    SceneModelConfig,
    UpdateConfig,
    VolumeConfig,
)

MODEL_NAME = "giraffe"


@dataclasses.dataclass(frozen=True)
class ObjectsConfig:
    """The prior over the number of objects and their positions."""

    count: int = create_bounded_field(1, 1, at_most=MAX_OBJECTS)
    # The probabilities that 0, 1, …, `count` objects are present. If empty, all are present.
    count_shares: tuple[float, ...] = create_bounded_field(0, ())
    avoid_collisions: bool = False
    collision_gap: float = create_bounded_field(0, 0.1)
    # An .npz file whose `coordinates` [M, count, 3] replace the prior's translation range.
    positions: str = create_path_field()
    positions_scale: float = 0.2378777237835723  # Converts CLEVR units to world units.
    positions_rows: int = create_bounded_field(0, 0)  # M. The trainer sets it from the file.

    def __post_init__(self) -> None:
        probabilities = self.count_shares
        require(
            not probabilities
            or (len(probabilities) == self.count + 1 and abs(sum(probabilities) - 1) < 1e-3),
            f"objects.count_shares={probabilities} must have {self.count + 1} values that sum "
            f"to 1, for 0 to {self.count} objects.",
        )


@dataclasses.dataclass(frozen=True)
class GeneratorConfig(VolumeConfig):
    """The feature fields and the neural renderer."""

    background_code_size: int = create_bounded_field(1, 128)
    feature_channels: int = create_bounded_field(1, 128)
    # The renderer halves its channel count at each stage, down to this minimum.
    min_channels: int = create_bounded_field(1, 32)
    elevation_zoom: bool = False  # Whether the field of view narrows as the elevation increases.

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("samples", "depths", "jitter"):
            require(
                getattr(self.object_field, name) == getattr(self.background_field, name),
                f"GIRAFFE's fields share their samples, so generator.object_field.{name} and "
                f"generator.background_field.{name} must be equal.",
            )


@dataclasses.dataclass(frozen=True)
class DiscriminatorConfig:
    """The DCGAN-style discriminator."""

    # The channel count at 4 × 4 pixels. It halves each time that the resolution doubles.
    width: int = create_bounded_field(1, 512)
    biases: bool = False
    centred: bool = False  # Whether input images are rescaled from [0, 1] to [-1, 1].


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The loss weights."""

    r1: float = create_bounded_field(0, 10.0)  # Applied at every step, without a factor of 1/2.


@dataclasses.dataclass(frozen=True)
class TrainingConfig(UpdateConfig):
    """The RMSprop and EMA hyperparameters."""

    discriminator_rate: float = create_bounded_field(0, 1e-4)
    bias_correction: bool = False  # Without it, the first RMSprop updates are 10 times too large.
    average_half_life: float = create_bounded_field(1e-3, math.log(0.5) / math.log(0.999))


@dataclasses.dataclass(frozen=True)
class GiraffeConfig(SceneModelConfig):
    """The complete config of a GIRAFFE model and its training run."""

    model: str = MODEL_NAME
    image_size: int = create_bounded_field(1, 64)
    batch_size: int = create_bounded_field(1, 32)
    data: DataConfig = DataConfig(crop="squash", resampling="bilinear", encoding="png")
    prior: Prior = Prior(
        background_translation_min=(0.0, 0.0, 0.0), background_translation_max=(0.0, 0.0, 0.0)
    )
    objects: ObjectsConfig = ObjectsConfig()
    generator: GeneratorConfig = GeneratorConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    loss: LossConfig = LossConfig()
    training: TrainingConfig = TrainingConfig()

    @property
    def renderer_channels(self) -> tuple[int, ...]:
        """The renderer's channel count after each upsampling stage."""
        generator = self.generator
        halved = (generator.feature_channels >> (stage + 1) for stage in range(self.stages))
        return tuple(max(channels, generator.min_channels) for channels in halved)

    @property
    def discriminator_channels(self) -> tuple[int, ...]:
        """The discriminator's channel count after each downsampling block, down to 4 pixels."""
        block_count = (self.image_size // 8).bit_length()
        return tuple(max(self.discriminator.width >> i, 1) for i in reversed(range(block_count)))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("model", self.model, (MODEL_NAME,))
        require(
            self.stages > 0,
            f"generator.feature_size={self.generator.feature_size} must be below "
            f"image_size={self.image_size}.",
        )
