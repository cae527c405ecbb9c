"""Ctrl-SIS's edit metrics: diversity, consistency across latents, and change outside the class.

Each metric is a mean distance over the image pairs within the rows or the columns of a grid, which
has one row per latent and one column per edit.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from ctrl_sis_jax.direction_set import check_strength
from ctrl_sis_jax.evaluation.result_cache import ResultCache
from ctrl_sis_jax.model import Model
from eval.metrics import ms_ssim
from eval.metrics.report import MetricResult, MetricResults, NetworkLoader
from gan_core.config.schema import check_choice, check_integer
from gan_core.data.images.file_sources import get_evenly_spaced_indices
from gan_core.errors import require
from gan_core.runtime import batched_apply, distributed
from gan_core.runtime.fingerprints import compute_tree_digest
from gan_core.runtime.progress import create_progress_bar

VERSION = 1  # Increment this when the same model and label maps would give other distances.
DISTANCES = ("lpips", "ms_ssim")
LOCAL, GLOBAL, RESAMPLED = "local", "global", "redrawn"
_ROWS, _COLUMNS = 0, 1
_INSIDE, _OUTSIDE = 0, 1
# For each metric: the kind of grid, the axis whose pairs are compared, and the mask.
METRICS = {
    "mcd": (GLOBAL, _ROWS, _INSIDE),
    "mcc": (GLOBAL, _COLUMNS, _INSIDE),
    "mod": (LOCAL, _ROWS, _OUTSIDE),
    "mcd_local": (LOCAL, _ROWS, _INSIDE),
    "mcc_local": (LOCAL, _COLUMNS, _INSIDE),
    "mcsd": (RESAMPLED, _ROWS, _INSIDE),
    "mocd": (RESAMPLED, _ROWS, _OUTSIDE),
}
RESAMPLE_COUNT = 5
# The independent random streams of each label map.
_LATENT_STREAM, _DIRECTION_STREAM, _RESAMPLING_STREAM, _SINGLE_EDIT_STREAM = range(4)

Grid = Float[np.ndarray, "latents edits height width 3"]
Masks = Bool[np.ndarray, "masks height width"]
Record = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The options of the edit metrics.

    Attributes:
        seed: The seed of the latents and of the global edits.
        codes: The number of latents, and so of rows, per grid.
        strength: The strength of each edit.
        stretch: Whether to stretch the contrast of each image before it is compared.
        maps_per_class: The maximum number of label maps per class. None means all.
        global_maps: The maximum number of label maps for global edits. None means all.
    """

    seed: int = 0
    codes: int = 5
    strength: float = 1.0
    stretch: bool = False
    maps_per_class: int | None = None
    global_maps: int | None = None

    def __post_init__(self) -> None:
        check_integer("codes", self.codes, minimum=2, maximum=256)
        check_strength(self.strength)

    def create_rng(self, map_index: int, stream: int) -> np.random.Generator:
        """Return an RNG that is independent of the method, so that methods share their samples."""
        return np.random.default_rng([self.seed, map_index, stream])


class WorkItem(NamedTuple):
    """The identifier of one grid."""

    kind: str  # LOCAL, GLOBAL or RESAMPLED
    map_index: int
    class_index: int  # -1 for a global grid


def sample_grid_latents(
    model: Model, protocol: Protocol, item: WorkItem
) -> Float[np.ndarray, "latents edits classes z"]:
    """Return the per-class latents of each image in the grid of `item`."""
    create_rng = functools.partial(protocol.create_rng, item.map_index)
    class_count = model.classes.channels
    z = create_rng(_LATENT_STREAM).standard_normal((protocol.codes, 1, 1, model.z_dim), np.float32)
    if item.kind == RESAMPLED:
        shape = (protocol.codes, RESAMPLE_COUNT, 1, model.z_dim)
        resampled = create_rng(_RESAMPLING_STREAM).standard_normal(shape, np.float32)
        return np.where((np.arange(class_count) == item.class_index)[:, None], resampled, z)
    directions = model.require_directions()
    if item.kind == LOCAL:
        return z + protocol.strength * directions.compute_local_shifts(item.class_index)
    rng = create_rng(_DIRECTION_STREAM)
    direction_indices = rng.integers(directions.count, size=(directions.count, class_count))
    return z + protocol.strength * directions.compute_global_shifts(direction_indices)


def sample_edit_shifts(
    model: Model, protocol: Protocol, kind: str, map_index: int, labels: ArrayLike
) -> Float[np.ndarray, "classes z"]:
    """Sample one edit for the image metrics.

    A `GLOBAL` edit shifts every class, and a `LOCAL` edit shifts one class that is in `labels`.
    """
    directions = model.require_directions()
    rng = protocol.create_rng(map_index, _SINGLE_EDIT_STREAM)
    direction_indices = rng.integers(directions.count, size=model.classes.channels)
    shifts = protocol.strength * directions.compute_global_shifts(direction_indices)
    if kind == GLOBAL:
        return shifts
    present = np.unique(model.classes.indices(labels))
    eligible = np.intersect1d(present, directions.class_indices)
    if not len(eligible):  # Void is edited only if it is the only class in the label map.
        eligible = present if present.tolist() == [model.classes.void_index] else np.array([-1])
    is_edited = np.arange(len(shifts)) == rng.choice(eligible)
    return shifts * is_edited[:, None]


def _compute_ms_ssim_means(grid: Grid, masks: Masks, stretch: bool) -> list[list[float]]:
    """Return the means within rows for each mask, and within columns for the first mask."""

    def average_row_pairs(grid: Grid, mask: np.ndarray) -> float:
        first, second = np.transpose(list(itertools.combinations(range(grid.shape[1]), 2)))
        a, b = np.concatenate(grid[:, first]), np.concatenate(grid[:, second])
        return float(ms_ssim.ms_ssim(a, b, mask, stretch=stretch).mean())

    row_means = [average_row_pairs(grid, mask) for mask in masks]
    return [row_means, [average_row_pairs(grid.swapaxes(0, 1), masks[0])]]


class EditEvaluator:
    """Computes the edit metrics on fixed label maps, for any directions with the same classes.

    The constructor validates its arguments and loads LPIPS, so errors precede any long work.

    Args:
        records: Dataset records with "labels", and optionally "instances".
        identity: A value that distinguishes these records from all others in the result cache.
        protocol: The options of the metrics.
        distances: The names of the distances to compute, from `DISTANCES`.
        networks: The source of the LPIPS network.
    """

    def __init__(
        self,
        records: Sequence[Record],
        identity: object,
        protocol: Protocol,
        distances: Sequence[str],
        networks: NetworkLoader,
    ) -> None:
        for name in distances:
            check_choice("distance", name, DISTANCES)
        self.records = records
        self.identity = identity
        self.protocol = protocol
        self.distances = distances
        self.lpips: Any = networks.load("lpips") if "lpips" in distances else None
        self.map_indices_by_value: dict[int, list[int]] = collections.defaultdict(list)
        self._map_digests = []
        for map_index, record in enumerate(records):
            self._map_digests.append(
                compute_tree_digest([record["labels"], record.get("instances")])
            )
            for value in np.unique(record["labels"]).tolist():
                self.map_indices_by_value[value].append(map_index)

    def __call__(self, model: Model, metrics: Sequence[str]) -> dict[str, MetricResults]:
        """Return the results of `metrics` for each distance.

        Each grid's means are cached on disk, so an interrupted evaluation resumes.
        """
        kinds = dict.fromkeys(METRICS[name][0] for name in metrics)
        items = [item for kind in kinds for item in self._iterate_work_items(model, kind)]
        cache = ResultCache("edit_scores", self._get_cache_identity(model))
        # The items are assigned round-robin, because the kinds of grid differ in cost.
        local_items = items[distributed.get_process_index() :: distributed.get_process_count()]
        local_means = []
        for item in create_progress_bar(local_items, desc="Grids", unit=" grids"):
            keys = {name: f"{name} {' '.join(map(str, item))}" for name in self.distances}
            if missing := [name for name in keys if keys[name] not in cache]:
                for name, grid_means in self.measure_grid(model, item, missing).items():
                    cache.add(keys[name], grid_means)
            local_means.append({name: cache[key] for name, key in keys.items()})
        shards = distributed.all_gather(local_means)
        means = {item: shards[i % len(shards)][i // len(shards)] for i, item in enumerate(items)}
        return {
            distance: {name: self._reduce_means(model, name, distance, means) for name in metrics}
            for distance in self.distances
        }

    def _iterate_work_items(self, model: Model, kind: str) -> Iterator[WorkItem]:
        if kind == GLOBAL:
            map_indices = get_evenly_spaced_indices(len(self.records), self.protocol.global_maps)
            yield from (WorkItem(kind, map_index, -1) for map_index in map_indices)
            return
        classes = model.classes
        class_indices = (
            model.require_directions().class_indices if kind == LOCAL else range(classes.channels)
        )
        for class_index in class_indices:
            if class_index != classes.void_index:
                candidates = self.map_indices_by_value[classes.values[class_index]]
                for i in get_evenly_spaced_indices(len(candidates), self.protocol.maps_per_class):
                    yield WorkItem(kind, candidates[i], class_index)

    def _get_cache_identity(self, model: Model) -> object:
        """Return everything that a grid's distances depend on, apart from its `WorkItem`."""
        config = model.settings
        vectors = model.directions and model.directions.vectors
        return (
            (VERSION, RESAMPLE_COUNT),
            dataclasses.replace(self.protocol, maps_per_class=None, global_maps=None),
            (self.identity, self._map_digests, config.classes),
            (config.model, config.generator, config.precision),
            compute_tree_digest((model.variables, vectors)),
            self.lpips and self.lpips.protocol,
        )

    def measure_grid(
        self, model: Model, item: WorkItem, distances: Sequence[str]
    ) -> dict[str, Any]:
        """Generate the grid of `item`, and return its means for each of `distances`.

        Returns:
            For each distance, `[[rows_inside, rows_outside], [columns_inside]]`. `rows_outside`
            is None if no pixel is outside the mask.
        """
        record = self.records[item.map_index]
        latents = sample_grid_latents(model, self.protocol, item)
        z = np.concatenate(latents)
        # Only LPIPS reads the grid on the accelerator, and only if the grid fits in its memory.
        is_small = 3 * len(z) * record["labels"].size <= batched_apply.ACCELERATOR_ELEMENT_BUDGET
        stays_on_device = (
            batched_apply.has_separate_memory() and is_small and set(distances) == {"lpips"}
        )
        generate = model.generate_on_device if stays_on_device else model.generate
        images: Any = generate(record["labels"], z, instances=record.get("instances"))
        grid = images.reshape(*latents.shape[:2], *images.shape[1:])
        is_class = model.classes.indices(record["labels"]) == item.class_index
        inside = is_class | (item.kind == GLOBAL)
        has_outside = not inside.all()
        masks = np.stack([inside, ~inside])
        stretch = self.protocol.stretch
        means = {}
        for name in distances:
            if name == "lpips":
                lpips_means = self.lpips.all_pairs(grid, masks, stretch=stretch)
                rows, columns = np.array(lpips_means).tolist()
            else:
                used_masks = masks if has_outside else masks[:1]
                rows, columns = _compute_ms_ssim_means(grid, used_masks, stretch)
            means[name] = [[rows[0], rows[1] if has_outside else None], columns[:1]]
        return means

    def _reduce_means(
        self, model: Model, metric: str, distance: str, means: dict[WorkItem, Any]
    ) -> MetricResult:
        """Average over the label maps of each class, and then over the classes."""
        kind, axis, mask = METRICS[metric]
        values_by_class = collections.defaultdict(list)
        for item, grid_means in means.items():
            if item.kind == kind and (value := grid_means[distance][axis][mask]) is not None:
                values_by_class[item.class_index].append(value)
        class_means = {index: float(np.mean(values)) for index, values in values_by_class.items()}
        metadata = dataclasses.asdict(self.protocol) | {
            "distance": distance,
            "edits": RESAMPLE_COUNT if kind == RESAMPLED else model.require_directions().count,
            "grids": sum(map(len, values_by_class.values())),
        }
        if distance == "lpips":
            metadata |= self.lpips.protocol
        else:
            metadata["scales"] = ms_ssim.count_scales(*model.settings.size)
        if kind != GLOBAL:
            metadata["classes"] = [
                {
                    "value": int(model.classes.values[index]),
                    "name": model.classes.get_name(index),
                    "maps": len(values_by_class[index]),
                    "score": class_mean,
                }
                for index, class_mean in class_means.items()
            ]
        mean = float(np.mean(list(class_means.values()))) if class_means else None
        return MetricResult(mean, metadata)


def check_model(model: Model, metrics: Sequence[str], edit_kind: str | None) -> None:
    """Raise `InputError` if `model` lacks the directions or the noise that an evaluation needs."""
    if edit_kind or any(METRICS[name][0] != RESAMPLED for name in metrics if name in METRICS):
        model.require_directions()
    needs_noise = any(name in METRICS for name in metrics)
    require(model.z_dim > 0 or not needs_noise, f"This {model.title} takes no noise to resample.")
