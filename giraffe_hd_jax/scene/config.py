"""The config that GIRAFFE and GIRAFFE HD share, and GIRAFFE HD's extensions to it.

The defaults are the GIRAFFE HD paper's values for FFHQ. Angles are in degrees.
"""

import dataclasses
import math
from typing import Any

from gan_core.config.schema import RunConfig, check_choice, create_bounded_field
from gan_core.errors import require

MODEL_NAME = "giraffe_hd"
IMAGE_SIZES = (32, 64, 128, 256, 512, 1024)
STDDEV_GROUP_SIZE = 4  # of the discriminator's minibatch standard deviation
MAX_LAYERS = 100
MAX_OBJECTS = 64
_ANGLE_FIELDS = ("rotation", "azimuth", "elevation", "background_rotation")
_VECTOR_FIELDS = ("scale", "translation", "background_translation")

Range = tuple[float, float]
Vector = tuple[float, float, float]


@dataclasses.dataclass(frozen=True)
class Prior:
    """The ranges that scenes are sampled from. Vectors are (towards the camera, right, up)."""

    rotation: Range = (-35.0, 35.0)
    azimuth: Range = (0.0, 0.0)
    # The sine of the elevation is uniformly distributed.
    elevation: Range = create_bounded_field(-90, (0.0, 9.59), at_most=90)
    distance: float = create_bounded_field(1e-3, 2.732)
    # The scale is the half-size of the object's bounding box along each axis.
    scale_min: Vector = create_bounded_field(1e-3, (0.21, 0.21, 0.21))
    scale_max: Vector = create_bounded_field(1e-3, (0.21, 0.21, 0.21))
    translation_min: Vector = (0.0, 0.0, 0.0)
    translation_max: Vector = (0.0, 0.0, 0.0)
    background_rotation: Range = (0.0, 0.0)
    background_translation_min: Vector = (-0.2, -0.2, 0.0)  # sampled in training only
    background_translation_max: Vector = (0.2, 0.2, 0.0)

    @property
    def ranges(self) -> dict[str, tuple[Any, Any]]:
        """The minimum and maximum of each pose field of `Scene`, as floats or vectors."""
        angle_ranges = {name: getattr(self, name) for name in _ANGLE_FIELDS}
        vector_ranges = {
            name: (getattr(self, f"{name}_min"), getattr(self, f"{name}_max"))
            for name in _VECTOR_FIELDS
        }
        return angle_ranges | vector_ranges

    def __post_init__(self) -> None:
        for name, (low, high) in self.ranges.items():
            if name in _ANGLE_FIELDS:
                require(low <= high, f"prior.{name}=({low}, {high}) must be (lowest, highest).")
            else:
                is_ordered = all(start <= end for start, end in zip(low, high, strict=True))
                require(is_ordered, f"prior.{name}_min={low} exceeds prior.{name}_max={high}.")


@dataclasses.dataclass(frozen=True)
class FieldConfig:
    """The architecture, ray sampling and initialization of one neural feature field."""

    width: int = create_bounded_field(1, 128)
    blocks: int = create_bounded_field(0, 7, at_most=MAX_LAYERS)
    # The indices of the blocks after which a skip connection adds the inputs again.
    skips: tuple[int, ...] = create_bounded_field(0, (3,))
    frequencies: int = create_bounded_field(1, 10, at_most=24)
    # The octaves that encode the view direction, if the field is conditioned on it.
    view_frequencies: int = create_bounded_field(0, 4, at_most=24)
    # Coordinates are divided by `extent` before the positional encoding.
    extent: float = create_bounded_field(1e-3, 2.0)
    samples: int = create_bounded_field(2, 64, at_most=4096)  # per ray, from near to far
    depths: Range = create_bounded_field(0, (0.5, 6.0))
    jitter: bool = True  # stratified depths and density noise, in training
    init: str = "uniform"  # or "he": He-normal weights and zero biases
    density_bias: float = 0.0  # added to the initial bias of the density
    # `density_falloff` times the squared offset from `density_centre` is subtracted from the
    # density, so that the initial density is concentrated around that point.
    density_falloff: Vector = create_bounded_field(0, (0.0, 0.0, 0.0))
    density_centre: Vector = (0.0, 0.0, 0.0)  # in the box's frame: (back, left, up)
    mirrored: bool = False  # enforces left-right symmetry


@dataclasses.dataclass(frozen=True)
class VolumeConfig:
    """A generator's 3D stage: latent sizes, camera, and the object and background fields."""

    code_size: int = create_bounded_field(1, 256)
    background_code_size: int = create_bounded_field(1, 256)
    field_of_view: float = 10.0
    feature_size: int = create_bounded_field(2, 16)  # rays per side of the feature map
    feature_channels: int = create_bounded_field(1, 256)
    object_field: FieldConfig = FieldConfig()
    background_field: FieldConfig = FieldConfig(width=64, blocks=3, skips=(), extent=12.0)
    # Each of these is a config field of only one model, and is disabled in the other.
    position_sharing = elevation_zoom = False

    def __post_init__(self) -> None:
        fov = self.field_of_view
        require(0 < fov < 180, f"generator.field_of_view={fov} must be between 0 and 180 degrees.")
        for name in ("object_field", "background_field"):
            field, label = getattr(self, name), f"generator.{name}"
            check_choice(f"{label}.init", field.init, ("uniform", "he"))
            require(
                field.depths[0] < field.depths[1],
                f"{label}.depths must be (near, far) with near < far, but is {field.depths}.",
            )


@dataclasses.dataclass(frozen=True)
class GeneratorConfig(VolumeConfig):
    """GIRAFFE HD's generator: the 3D stage, the mapping networks and three 2D renderers."""

    mapping_layers: int = create_bounded_field(0, 8, at_most=MAX_LAYERS)
    # The channels of all three renderers at each resolution, from `feature_size` up.
    channels: tuple[int, ...] = create_bounded_field(1, (256, 256, 256, 256, 128, 64, 32))
    # The multiplier of `channels` for the background renderer.
    background_width: float = create_bounded_field(0, 1.0)
    refine_layers: int = create_bounded_field(0, 2, at_most=MAX_LAYERS)
    noise: bool = True  # per-pixel noise inputs in the renderers
    position_sharing: bool = False  # the background shares the object's vertical translation
    mask_from: str = "refine"  # or "foreground": the renderer that outputs the mask
    # The object's opacity adds up to ±`mask_anchor` to the mask's logit.
    mask_anchor: float = create_bounded_field(0, 0.0)
    # The multiplier of the RGB layers' initial weights.
    initial_contrast: float = create_bounded_field(0, 1.0)
    fields_take_mapped_codes: bool = True
    fields_take_appearance: bool = False
    view_directions: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("generator.mask_from", self.mask_from, ("refine", "foreground"))


@dataclasses.dataclass(frozen=True)
class DiscriminatorConfig:
    """GIRAFFE HD's StyleGAN2 discriminator."""

    # The channels at each resolution, from 4 pixels up.
    channels: tuple[int, ...] = create_bounded_field(1, (512, 512, 512, 512, 512, 256, 128, 64, 32))


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The weights and schedules of the R1 penalty and the three mask losses."""

    r1: float = create_bounded_field(0, 10.0)
    r1_interval: int = create_bounded_field(1, 16)  # in steps (lazy regularization)
    box: float = create_bounded_field(0, 14.0)
    box_padding: float = create_bounded_field(0, 0.1)
    # The number of steps over which the padding increases from 0.
    box_padding_steps: int = create_bounded_field(1, 10_000)
    coverage: float = create_bounded_field(0, 14.0)
    min_coverage: float = create_bounded_field(0, 0.3, at_most=1)
    binarisation: float = create_bounded_field(0, 4.0)
    # The image counts at which the binarization loss starts and reaches its full weight.
    binarisation_ramp: tuple[int, int] = create_bounded_field(0, (0, 0))


@dataclasses.dataclass(frozen=True)
class AugmentationConfig:
    """Adaptive discriminator augmentation (ADA)."""

    enabled: bool = False
    # The target for the mean sign of the real images' logits.
    target: float = create_bounded_field(0, 0.6, at_most=0.99)
    # The minimum number of images over which the strength can increase by 1.
    images: int = create_bounded_field(1, 500_000)
    # The maximum strength. Above it, the augmentations leak into the generated images.
    limit: float = create_bounded_field(0, 0.8, at_most=1)


@dataclasses.dataclass(frozen=True)
class UpdateConfig:
    """The learning-rate schedule and the generator's exponential moving average (EMA)."""

    learning_rate: float = create_bounded_field(0, 5e-4)
    # The multiplier of `learning_rate` for the feature fields.
    field_rate: float = create_bounded_field(0, 1.0)
    # The image counts between which the learning rate decays linearly to a tenth.
    decay_images: tuple[int, int] = create_bounded_field(0, (0, 0))
    average_half_life: float = create_bounded_field(1e-3, 312.5)  # of the EMA, in steps
    # If nonzero, the EMA's half-life is at most this fraction of the steps so far.
    average_ramp: float = create_bounded_field(0, 0.0)
    shared_generator_pass: bool = False  # both updates use the same batch of generated images


@dataclasses.dataclass(frozen=True)
class TrainingConfig(UpdateConfig):
    """`UpdateConfig` with GIRAFFE HD's Adam betas and style mixing."""

    betas: Range = create_bounded_field(0, (0.0, 0.99))
    # The probability of style mixing. Without it, the appearance latent has no effect.
    mixing: float = create_bounded_field(0, 0.8, at_most=1)

    def __post_init__(self) -> None:
        require(max(self.betas) < 1, f"training.betas={self.betas} must be below 1.")


@dataclasses.dataclass(frozen=True)
class SceneModelConfig(RunConfig):
    """The base config of GIRAFFE and GIRAFFE HD."""

    # The number of synthetic training images, which are used if there is no `data.path`.
    drawn_photos: int = create_bounded_field(0, 0, at_most=100_000)
    prior: Prior = Prior()
    generator: VolumeConfig = VolumeConfig()
    training: UpdateConfig = UpdateConfig()

    @property
    def stages(self) -> int:
        """The number of 2× upsampling stages from `feature_size` to `image_size`."""
        return int(math.log2(self.image_size / self.generator.feature_size))

    def __post_init__(self) -> None:
        super().__post_init__()
        image_size, feature_size = self.image_size, self.generator.feature_size
        require(
            image_size in IMAGE_SIZES,
            f"image_size={image_size} is not supported. Use one of {IMAGE_SIZES}.",
        )
        require(
            image_size % feature_size == 0,
            f"generator.feature_size={feature_size} must divide image_size={image_size}.",
        )


@dataclasses.dataclass(frozen=True)
class GiraffeHdConfig(SceneModelConfig):
    """The complete config of a GIRAFFE HD run."""

    model: str = MODEL_NAME
    generator: GeneratorConfig = GeneratorConfig()
    discriminator: DiscriminatorConfig = DiscriminatorConfig()
    loss: LossConfig = LossConfig()
    training: TrainingConfig = TrainingConfig()
    augmentation: AugmentationConfig = AugmentationConfig()

    @property
    def renderer_channels(self) -> tuple[int, ...]:
        """The renderers' channels at each resolution from `feature_size` to `image_size`."""
        return self.generator.channels[: self.stages + 1]

    @property
    def discriminator_channels(self) -> tuple[int, ...]:
        """The discriminator's channels at each resolution from 4 pixels to `image_size`."""
        return self.discriminator.channels[: (self.image_size // 4).bit_length()]

    @property
    def style_count(self) -> int:
        """The number of style inputs of the foreground and background renderers."""
        return 2 * self.stages + 2

    @property
    def inject_index(self) -> int:
        """The first style index that takes the appearance latent at inference."""
        return min(4 if self.image_size >= 512 else 2, self.style_count - 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("model", self.model, (MODEL_NAME,))
        image_size, batch_size = self.image_size, self.batch_size
        next_multiple = batch_size + -batch_size % STDDEV_GROUP_SIZE
        require(
            batch_size < STDDEV_GROUP_SIZE or batch_size % STDDEV_GROUP_SIZE == 0,
            f"batch_size={batch_size} is not divisible by the discriminator's group size of "
            f"{STDDEV_GROUP_SIZE}. Use a multiple, such as {next_multiple}.",
        )
        microbatch_size = batch_size // self.accumulation
        require(
            self.accumulation == 1 or microbatch_size % STDDEV_GROUP_SIZE == 0,
            f"accumulation={self.accumulation} gives microbatches of {microbatch_size}, but the "
            f"discriminator needs groups of {STDDEV_GROUP_SIZE}. Lower it, and set remat=True.",
        )
        for name, min_size in (("generator", self.generator.feature_size), ("discriminator", 4)):
            resolution_count = (image_size // min_size).bit_length()
            channels = getattr(self, name).channels
            require(
                len(channels) >= resolution_count,
                f"{name}.channels={channels} needs {resolution_count} values, "
                f"for sizes {min_size} to {image_size}.",
            )
