"""Metric results with their protocols, and the loader of the networks that metrics use."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from eval.networks.deeplab import load_deeplabv2, load_deeplabv3
from eval.networks.dinov2 import load_dinov2
from eval.networks.download import WeightsUnavailableError
from eval.networks.drn import load_drn
from eval.networks.inception import load_inception
from eval.networks.lpips import load_lpips
from eval.networks.upernet import load_upernet
from gan_core.config.schema import MetricConfig, check_choice
from gan_core.errors import require
from gan_core.types import Uint8Image

LOADERS: dict[str, Callable[..., Any]] = {
    "inception": load_inception,
    "dinov2": load_dinov2,
    "lpips": load_lpips,
    "deeplabv3": load_deeplabv3,
    "deeplabv2": load_deeplabv2,
    "upernet": load_upernet,
    "drn": load_drn,
}


class MetricResult(NamedTuple):
    """The result of one metric.

    Attributes:
        value: None if the metric is undefined for the images.
        protocol: How the value was measured, as JSON-serializable metadata.
        image_grid: An optional visualization.
    """

    value: float | None
    protocol: dict[str, Any]
    image_grid: Uint8Image | None = None


MetricResults = dict[str, MetricResult]


@dataclasses.dataclass
class NetworkLoader:
    """Loads each pretrained network once, on first use.

    Attributes:
        weights: The user's weight files, by network name. Other networks use upstream weights.
        options: Keyword arguments of each network's loader.
        loaded: The networks that have been loaded.
    """

    weights: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    options: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    loaded: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.weights:
            check_choice("the network of a weights file", name, tuple(LOADERS))

    @classmethod
    def from_flags(
        cls, files: list[str], dinov2: str = "small", five_sizes: bool = True
    ) -> "NetworkLoader":
        """Create a loader from command-line values.

        Args:
            files: Weight files as NETWORK=FILE, such as "inception=my.pth".
            dinov2: The DINOv2 model size.
            five_sizes: Whether UPerNet uses multi-scale inference.

        Raises:
            InputError: An entry of `files` is malformed or names an unknown network.
        """
        weights: dict[str, list[str]] = {}
        for text in files:
            name, _, path = text.partition("=")
            require(bool(path), f"{text} must be NETWORK=FILE, as in inception={text}.")
            weights.setdefault(name.strip().lower(), []).append(path)
        return cls(weights, {"dinov2": {"size": dinov2}, "upernet": {"five_sizes": five_sizes}})

    def load(self, name: str) -> Any:
        """Return the network `name`, a key of `LOADERS`. The first call may download weights.

        Raises:
            WeightsUnavailableError: The weights could not be downloaded.
        """
        if name not in self.loaded:
            self.loaded[name] = LOADERS[name](self.weights.get(name), **self.options.get(name, {}))
        return self.loaded[name]


def create_periodic_evaluator[T](
    config: MetricConfig, create_evaluator: Callable[[NetworkLoader], T]
) -> T | None:
    """Return `create_evaluator(networks)`, or print why and return None if weights are missing."""
    try:
        return create_evaluator(
            NetworkLoader.from_flags([config.weights] if config.weights else [])
        )
    except WeightsUnavailableError as error:
        print(f"{error}\nThis run goes on unscored.")
        return None


def parse_metric_names(text: str, known_names: tuple[str, ...]) -> list[str]:
    """Parse a list separated by commas or spaces, ignoring case and duplicates.

    Raises:
        InputError: `text` is empty, or contains a name that is not in `known_names`.
    """
    names = list(dict.fromkeys(text.lower().replace("-", "_").replace(",", " ").split()))
    require(bool(names), f"No metric is named. Choose from: {', '.join(known_names)}.")
    for name in names:
        check_choice("metric", name, known_names)
    return names
