"""The config of a direction search. The defaults are those of the Ctrl-SIS paper on ADE20K."""

import dataclasses

from ctrl_sis_jax.config.gan import DiscriminatorConfig, GanConfig, GeneratorConfig
from gan_core.config.schema import (
    SegmentationRunConfig,
    check_choice,
    create_bounded_field,
    create_path_field,
)
from gan_core.errors import require

MODEL_NAME = "ctrl_sis"
METHODS = {"random": "Random", "ganspace": "GANSpace", "sefa": "SeFa", MODEL_NAME: "Ctrl-SIS"}
MAX_DIRECTIONS = 256


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """The `directions` section of the config.

    Attributes:
        count: The number of directions per class, K.
        classes: Comma-separated class names or values. The default is every class except void.
        layers: The generator layers whose features the losses compare. Layer 5 is the last block.
        strength: The range from which each example's edit strength is sampled uniformly.
        random_sign: Whether each sampled strength gets a random sign.
        inside_class: Whether training shifts only the sampled class's latent, not every pixel's.
        unit_length: Whether each step first rescales the directions to a latent's expected norm.
        ganspace_maps: The number of label maps that GANSpace samples.
        ganspace_codes: The number of latents that GANSpace samples per label map.
    """

    count: int = create_bounded_field(2, 5, at_most=MAX_DIRECTIONS)
    classes: str = ""
    layers: tuple[int, ...] = create_bounded_field(0, (0, 1, 2, 3, 4), at_most=5)
    strength: tuple[float, float] = (1.0, 1.0)
    random_sign: bool = False
    inside_class: bool = True
    unit_length: bool = True
    ganspace_maps: int = create_bounded_field(1, 1000, at_most=100_000)
    ganspace_codes: int = create_bounded_field(2, 10, at_most=100)

    def __post_init__(self) -> None:
        require(bool(self.layers), "directions.layers must name at least one layer.")
        low, high = self.strength
        require(low <= high, f"directions.strength=({low}, {high}) must be (minimum, maximum).")
        require(any(self.strength), "directions.strength=(0, 0) would make no edit.")


@dataclasses.dataclass(frozen=True)
class DirectionLossConfig:
    """The loss weights of Ctrl-SIS, relative to the diversity loss.

    Attributes:
        consistency: The weight of the consistency loss.
        disentanglement: The weight of the disentanglement loss, which is always logarithmic.
        logarithmic: Whether the diversity and consistency losses are logarithmic too, so that
            no layer dominates because of the scale of its features.
    """

    consistency: float = create_bounded_field(0, 1.0)
    disentanglement: float = create_bounded_field(0, 1.0)
    logarithmic: bool = False


@dataclasses.dataclass(frozen=True)
class AdamWConfig:
    """The hyperparameters of the optimizer."""

    learning_rate: float = create_bounded_field(0, 1e-3)
    weight_decay: float = create_bounded_field(0, 0.01)


@dataclasses.dataclass(frozen=True)
class DirectionConfig(SegmentationRunConfig):
    """The config of a run that finds directions for a frozen generator."""

    model: str = MODEL_NAME
    total_images: int = create_bounded_field(1, 2_021_000)
    generator: str = create_path_field()  # A run directory, an export or a PyTorch checkpoint.
    method: str = MODEL_NAME
    directions: SearchConfig = SearchConfig()
    loss: DirectionLossConfig = DirectionLossConfig()
    training: AdamWConfig = AdamWConfig()
    # These are inherited from the generator, as are the image size, the data and the classes.
    drawn_photos: int = create_bounded_field(0, 0, at_most=100_000)
    network_model: str = "oasis"
    network: GeneratorConfig = GeneratorConfig()

    @property
    def gan_config(self) -> GanConfig:
        """The config that builds the frozen generator."""
        shared_fields = (
            "image_size",
            "image_width",
            "precision",
            "remat",
            "data",
            "classes",
            "drawn_photos",
        )
        return GanConfig(
            model=self.network_model,
            generator=self.network,
            # The shallowest discriminator adds no constraint on the image size.
            discriminator=DiscriminatorConfig(multiples=(1, 1)),
            **{name: getattr(self, name) for name in shared_fields},
        )

    @property
    def target_classes(self) -> list[int]:
        """The indices of the classes that get directions."""
        classes = self.classes
        names = self.directions.classes.strip("()[]").split(",")
        indices = [classes.index_of(name) for name in names if name.strip()]
        return indices or [
            index for index, name in enumerate(classes.names) if name and index != classes.void
        ]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("model", self.model, (MODEL_NAME,))
        check_choice("method", self.method, tuple(METHODS))
        require(not self.start_from, "Directions take no start_from. Set generator=MODEL instead.")


def get_inherited_values(gan_config: GanConfig) -> dict[str, object]:
    """Return the values of the `DirectionConfig` fields that are inherited from `gan_config`."""
    values = dataclasses.asdict(gan_config)
    names = ("image_size", "image_width", "drawn_photos", "data", "classes")
    return {name: values[name] for name in names} | {
        "network_model": gan_config.model,
        "network": values["generator"],
    }
