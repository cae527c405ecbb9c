"""Configs as frozen dataclasses, and their conversion to and from config files and JSON."""

import dataclasses
import math
import numbers
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from gan_core.config.classes import Classes
from gan_core.errors import InputError, format_suggestion, require

CROPS = ("centre", "random", "squash")
LABEL_ENCODINGS = ("auto", "indices", "colors")
PRECISIONS = ("float32", "bfloat16")


def create_bounded_field[T](minimum: float, default: T, *, at_most: float = math.inf) -> T:
    """Return a dataclass field whose range `override_config` validates.

    Args:
        minimum: The inclusive lower bound of the value, or of each element of a tuple.
        default: The default value.
        at_most: The inclusive upper bound.
    """
    return dataclasses.field(default=default, metadata={"limits": (minimum, at_most)})


def create_path_field() -> str:
    """Return a dataclass field for a user's path. An export keeps only its last component."""
    return dataclasses.field(default="", metadata={"is_path": True})


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    """Raise `InputError` unless `value`, the value of the parameter `name`, is one of `choices`."""
    require(value in choices, f"{name}={value!r} is not known. {format_suggestion(value, choices)}")


@dataclasses.dataclass(frozen=True)
class SourceConfig:
    """The fields that image datasets and segmentation datasets share.

    Attributes:
        path: A directory or a zip file. An image dataset can also be an LMDB or a TFDS dataset.
        flip: Whether each image is flipped horizontally with probability 0.5.
        skip_broken: Whether corrupt files are skipped instead of raising an error.
        encoding: The format of the prepared records: "jpeg" at quality 100, or "png".
        download: Download instructions, which are shown if `path` is empty.
    """

    path: str = create_path_field()
    flip: bool = True
    skip_broken: bool = False
    encoding: str = "jpeg"
    download: str = ""

    def __post_init__(self) -> None:
        check_choice("data.encoding", self.encoding, ("jpeg", "png"))


@dataclasses.dataclass(frozen=True)
class DataConfig(SourceConfig):
    """The config of an image dataset.

    Attributes:
        crop: "centre", "random", or "squash", which resizes the entire image regardless of its
            aspect ratio.
        centre_pixels: If positive, only the central square with this side length is used.
        resampling: The resize filter: "lanczos" or "bilinear".
        split: "train", or "all" to include the images in directories such as val and test.
        subset: If `path` contains directories of this name, only those are read.
    """

    crop: str = "centre"
    centre_pixels: int = create_bounded_field(0, 0)
    resampling: str = "lanczos"
    split: str = "train"
    subset: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("data.crop", self.crop, CROPS)
        check_choice("data.resampling", self.resampling, ("lanczos", "bilinear"))
        check_choice("data.split", self.split, ("train", "all"))


@dataclasses.dataclass(frozen=True)
class SegmentationDataConfig(SourceConfig):
    """The config of a dataset of images and label maps.

    Attributes:
        labels: The directory or zip file of the label maps, if they are not in `path`.
        classes: A class list file, the name of a benchmark dataset, or a class count.
        palette: The class colors, for colorized label maps.
        void: The label value of unlabeled pixels, or -1 to take it from the class list.
        snap_colours: Whether a pixel whose color is not in the palette gets the nearest class.
        instance_edges: Whether the networks also receive the boundaries between instances.
        enlarge: The upscaling factor before the random crop in training.
        label_encoding: How the label maps store classes: "indices", "colors", or "auto" to infer.
        renumber: Whether label values may be converted to a model's values, by class name.
    """

    labels: str = create_path_field()
    classes: str = create_path_field()
    palette: str = create_path_field()
    void: int = create_bounded_field(-1, -1)
    snap_colours: bool = False
    instance_edges: bool = False
    enlarge: float = create_bounded_field(1, 286 / 256, at_most=4)
    label_encoding: str = "auto"
    renumber: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("data.label_encoding", self.label_encoding, LABEL_ENCODINGS)

    @property
    def maps(self) -> tuple[str, ...]:
        """The record keys of the label and instance maps that accompany each image."""
        return ("labels", "instances") if self.instance_edges else ("labels",)


@dataclasses.dataclass(frozen=True)
class IntervalConfig:
    """The intervals at which training logs metrics, renders previews and saves checkpoints."""

    log_steps: int = create_bounded_field(1, 50)
    preview_steps: int = create_bounded_field(1, 500)
    save_minutes: float = create_bounded_field(0, 10.0)


@dataclasses.dataclass(frozen=True)
class MetricConfig:
    """The config of the evaluation during training.

    Attributes:
        metrics: Comma-separated metric names. The first one selects the best checkpoint.
        every_steps: The number of steps between evaluations.
        count: The number of generated images. MBS uses a tenth as many pairs.
        weights: NETWORK=FILE, to use local weights instead of downloading them.
        object_class: The DeepLabV3 class of the object, for MBS.
    """

    metrics: str = ""
    every_steps: int = create_bounded_field(1, 10_000)
    count: int = create_bounded_field(2, 10_000)
    weights: str = create_path_field()
    object_class: str = ""


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """The fields that the training loop requires of every model.

    Attributes:
        model: The name of the model type.
        image_size: The height and width of the images, in pixels.
        batch_size: The global batch size, over all devices.
        total_images: The length of training, in images.
        seed: The random seed of the run.
        precision: The compute dtype: "float32" or "bfloat16".
        accumulation: The number of microbatches per step, for gradient accumulation.
        remat: Whether the backward pass rematerializes each block's activations.
        start_from: A pretrained model whose networks initialize a new run.
        data: The dataset config, as the `SourceConfig` subclass that the model uses.
        every: The logging, preview and checkpoint intervals.
        scores: The evaluation config.
    """

    model: str = ""
    image_size: int = create_bounded_field(1, 256)
    batch_size: int = create_bounded_field(1, 16)
    total_images: int = create_bounded_field(1, 19_200_000)
    seed: int = create_bounded_field(0, 0)
    precision: str = "float32"
    accumulation: int = create_bounded_field(1, 1)
    remat: bool = False
    start_from: str = create_path_field()
    data: Any = DataConfig()
    every: IntervalConfig = IntervalConfig()
    scores: MetricConfig = MetricConfig()

    @property
    def total_steps(self) -> int:
        """The number of steps that it takes to process at least `total_images`."""
        return math.ceil(self.total_images / self.batch_size)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the images."""
        return self.image_size, self.image_size

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        check_seed(self.seed)
        require(
            self.batch_size % self.accumulation == 0,
            f"accumulation={self.accumulation} must divide batch_size={self.batch_size}.",
        )


@dataclasses.dataclass(frozen=True)
class SegmentationRunConfig(RunConfig):
    """The config of a run on a segmentation dataset. `image_size` is the image height.

    Attributes:
        image_width: The image width, or 0 to use `image_size`.
        data: The dataset config.
        classes: The class list, which is resolved from the dataset.
    """

    image_width: int = create_bounded_field(0, 0)
    data: SegmentationDataConfig = SegmentationDataConfig()
    classes: Classes = Classes()

    @property
    def size(self) -> tuple[int, int]:
        return self.image_size, self.image_width or self.image_size


def check_integer(name: str, value: int, *, minimum: int, maximum: int = 2**31 - 1) -> None:
    """Raise `InputError` unless the parameter `name` is an integer in [`minimum`, `maximum`]."""
    is_valid = isinstance(value, numbers.Integral) and minimum <= int(value) <= maximum
    require(is_valid, f"{name}={value!r} must be an integer from {minimum} to {maximum}.")


def check_seed(seed: int) -> None:
    """Raise `InputError` unless `seed` is an integer in [0, 2**31 - 1]."""
    check_integer("seed", seed, minimum=0)


def check_sample_range(seed: int, count: int, first: int) -> None:
    """Validate a request for `count` samples from index `first` of the sequence for `seed`."""
    check_seed(seed)
    check_integer("count", count, minimum=1)
    check_integer("first", first, minimum=0)


def check_variant(variant: str, variants: Sequence[str]) -> None:
    """Raise `InputError` unless `variant` is empty or one of a preset's `variants`."""
    require(
        variant in ("", *variants),
        f"No variant {variant!r}. {format_suggestion(variant, variants)}",
    )


def to_config_dict(config: Any) -> ConfigDict:
    """Convert a config dataclass to the mutable `ConfigDict` that presets return."""
    return ConfigDict(dataclasses.asdict(config))


def override_config[T](defaults: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """Return a copy of the config `defaults` in which `values` replace the fields.

    Args:
        defaults: An instance of a config dataclass.
        values: The new values by field name. A nested config takes a nested mapping.
        prefix: The dotted path of `defaults` in the root config, for error messages.

    Raises:
        InputError: A name is unknown, or a value has the wrong type or is out of range.
    """
    assert dataclasses.is_dataclass(defaults) and not isinstance(defaults, type)
    fields = {field.name: field for field in dataclasses.fields(defaults)}
    changes = {}
    for name, value in values.items():
        require(
            name in fields, f"There is no setting {prefix}{name}. {format_suggestion(name, fields)}"
        )
        default_value = getattr(defaults, name)
        if dataclasses.is_dataclass(default_value):
            require(isinstance(value, Mapping), f"{prefix}{name} is a group of settings.")
            changes[name] = override_config(default_value, value, f"{prefix}{name}.")
        else:
            limits = fields[name].metadata.get("limits")
            changes[name] = _validate_value(prefix + name, value, fields[name].type, limits)
    return dataclasses.replace(defaults, **changes)


def _validate_value(
    name: str, value: Any, field_type: Any, limits: tuple[float, float] | None
) -> Any:
    """Return `value` converted to `field_type`, after checking its type and its `limits`."""
    if typing.get_origin(field_type) is tuple:
        item_type, *other_types = typing.get_args(field_type)
        require(isinstance(value, list | tuple), f"{name}={value!r} must be a tuple, as in (1, 2).")
        if other_types != [Ellipsis] and len(value) != len(other_types) + 1:
            raise InputError(f"{name}={value!r} must have {len(other_types) + 1} values.")
        return tuple(_validate_value(name, item, item_type, limits) for item in value)
    if field_type is float and type(value) is int:
        value = float(value)
    if field_type is int and type(value) is float and value.is_integer():
        value = int(value)
    require(type(value) is field_type, f"{name}={value!r} must be of type {field_type.__name__}.")
    require(field_type is not float or math.isfinite(value), f"{name}={value} must be finite.")
    if limits:
        minimum, maximum = limits
        require(value >= minimum, f"{name}={value} must be at least {minimum}.")
        require(value <= maximum, f"{name}={value} must be at most {maximum}.")
    return value


def flatten_config(config: Any) -> dict[str, Any]:
    """Return the values of a nested config dataclass by dotted name, such as "data.path"."""
    return flatten_dict(dataclasses.asdict(config), sep=".")
