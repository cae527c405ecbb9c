"""Distances between generated and real image distributions: FID, KID and FD-DINOv2."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from eval.features.cache import open_features
from eval.features.image_sets import ImageSet
from eval.metrics import distances, reference_statistics
from eval.metrics.report import MetricResult, MetricResults, NetworkLoader
from gan_core.errors import require
from gan_core.runtime.fingerprints import compute_file_digest

NETWORK_BY_METRIC = {"fid": "inception", "kid": "inception", "fd_dinov2": "dinov2"}


class DistributionMetrics:
    """Computes distribution metrics against one set of real images.

    The constructor loads the weights and validates the real set, so that errors are raised before
    any long computation.

    Args:
        metrics: Keys of `NETWORK_BY_METRIC`.
        networks: Loads the feature extractors.
        real: A file of reference statistics, or a function that returns the real images.
    """

    def __init__(
        self, metrics: Sequence[str], networks: NetworkLoader, real: Path | Callable[[], ImageSet]
    ) -> None:
        self.feature_extractors = {
            metric: networks.load(NETWORK_BY_METRIC[metric]) for metric in metrics
        }
        self.statistics = None
        self.real_protocol: dict[str, Any]
        if isinstance(real, Path):
            self.statistics = self._load_statistics(real)
            self.real_protocol = {"path": str(real.resolve()), "sha256": compute_file_digest(real)}
        else:
            self.real = real()
            self.real_protocol = self.real.protocol
            self.check_count(self.real_protocol["count"])

    def check_count(self, count: int) -> None:
        """Raise `InputError` if KID is requested and a set's image `count` is under 2."""
        require(
            count >= 2 or "kid" not in self.feature_extractors,
            "kid needs at least 2 images per set.",
        )

    def __call__(self, fake: ImageSet, seed: int) -> MetricResults:
        """Return each metric of the `fake` images. `seed` selects KID's subsets."""
        self.check_count(fake.protocol["count"])
        networks = list(dict.fromkeys(self.feature_extractors.values()))
        real_features: list[Any] = [self.statistics] * len(networks)
        if self.statistics is None:
            # The files stay in the cache after this block.
            with open_features(self.real, networks, keep=True) as real_features:
                pass
        results = {}
        with open_features(fake, networks, keep=False) as fake_features:
            for metric, network in self.feature_extractors.items():
                pair = [
                    features[networks.index(network)] for features in (real_features, fake_features)
                ]
                protocol = network.protocol | {"real": self.real_protocol, "fake": fake.protocol}
                if metric == "kid":
                    value = distances.kernel_distance(pair[0], pair[1], seed)
                    subset_size = min(
                        distances.KID_SUBSET_SIZE, *(features.shape[0] for features in pair)
                    )
                    protocol |= {"subsets": distances.KID_SUBSET_COUNT, "subset_size": subset_size}
                else:
                    value = distances.frechet_distance(*pair)
                results[metric] = MetricResult(value, protocol)
        return results

    def _load_statistics(self, path: Path) -> distances.Statistics:
        require(
            "kid" not in self.feature_extractors,
            f"kid needs the real images, but {path} has only statistics.",
        )
        statistics = reference_statistics.read_statistics(path)
        for metric, network in self.feature_extractors.items():
            require(
                len(statistics.mean) == network.width,
                f"{path} has {len(statistics.mean)} features, and {metric} has {network.width}.",
            )
        return statistics
