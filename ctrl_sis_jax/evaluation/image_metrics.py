"""Evaluation of a generator on a segmentation dataset: distribution metrics and mIoU."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.data.label_map_inputs import resolve_data_config
from ctrl_sis_jax.evaluation import edit_metrics
from ctrl_sis_jax.model import Model
from eval.features.image_sets import GeneratedImageSet
from eval.metrics import distribution, miou, segmenter_classes
from eval.metrics.report import (
    MetricResult,
    MetricResults,
    NetworkLoader,
    create_periodic_evaluator,
    parse_metric_names,
)
from gan_core.data.datasets import segmentation_dataset
from gan_core.data.datasets.tfds_cache import subsample_records
from gan_core.data.labels.label_sources import LabelOptions, with_other_files
from gan_core.errors import require
from gan_core.runtime import batched_apply, distributed
from gan_core.runtime.progress import create_progress_bar
from gan_core.training.evaluation import CheckpointEvaluator
from gan_core.types import LabelMap, Uint8Image, Variables

IMAGE_METRICS = (*distribution.NETWORK_BY_METRIC, "miou", "miou_probe")
METRICS = (*IMAGE_METRICS, *edit_metrics.METRICS)
SEGMENTERS = {"ade20k": "upernet", "coco": "deeplabv2", "cityscapes": "drn"}
DEFAULT_IMAGE_COUNT = 10_000
PROBE_PAIR_COUNT = 5000


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of an evaluation. None selects the default.

    The fields from `codes` to `global_maps` are those of `edit_metrics.Protocol`.
    """

    metrics: tuple[str, ...]
    real: str | None = None  # A dataset, as in `data.path`. The default is the model's dataset.
    labels: str | None = None  # As in `data.labels`.
    count: int | None = None  # The number of label maps.
    size: int | None = None  # The size to which the distribution metrics resize both image sets.
    seed: int = 0
    segmenter: str | None = None
    skip_broken: bool = False
    skip_option: str = "--skip_broken"  # The flag that sets `skip_broken`, for error messages.
    edits: str | None = None  # "local" or "global": the image metrics apply one edit per image.
    distance: str = "lpips"
    codes: int = 5
    strength: float = 1.0
    stretch: bool = False
    maps_per_class: int | None = None
    global_maps: int | None = None
    # These describe the label maps, as the `data` config fields of the same names do.
    classes: str | None = None
    palette: str | None = None
    void: int | None = None
    snap_colours: bool | None = None
    label_encoding: str | None = None

    @property
    def protocol(self) -> edit_metrics.Protocol:
        names = [field.name for field in dataclasses.fields(edit_metrics.Protocol)]
        return edit_metrics.Protocol(**{name: getattr(self, name) for name in names})


def _open_dataset(config: GanConfig, request: Request) -> segmentation_dataset.SegmentationFiles:
    """Return the dataset to evaluate on, with its class list matched to the model's by name."""
    if request.real:
        data = with_other_files(config.data, request.real, request.labels or "")
        data = dataclasses.replace(data, skip_broken=False)
    else:
        data = resolve_data_config(config, "--real=PATH")
        if request.labels:
            data = with_other_files(data, data.path, request.labels)
    data = dataclasses.replace(data, skip_broken=data.skip_broken or request.skip_broken)
    return segmentation_dataset.SegmentationFiles(
        LabelOptions.from_attributes(request).apply(data), config.classes
    )


class Evaluation:
    """Computes the requested metrics for any model that has `config`.

    The constructor loads the networks and prepares the dataset, so errors precede any long work.

    Raises:
        InputError: The dataset is not available, or does not support a requested metric.
    """

    def __init__(self, config: GanConfig, request: Request, networks: NetworkLoader) -> None:
        self.request = request
        self.size = config.size
        self.networks = networks
        self.protocol = request.protocol
        files = _open_dataset(config, request)
        if request.distance == "lpips" and set(request.metrics) & set(edit_metrics.METRICS):
            networks.load("lpips")
        self.classes = miou.ClassMapping(len(config.classes.names), config.classes.void)
        if "miou" in request.metrics:
            name = request.segmenter or SEGMENTERS.get(files.pairs.benchmark)
            require(
                bool(name),
                "miou needs a segmenter of ADE20K, COCO-Stuff or Cityscapes. Use miou_probe.",
            )
            self.segmenter = networks.load(str(name))
            self.segmenter_ids = segmenter_classes.create_lookup_table(
                config.classes, self.segmenter
            )
        if "miou_probe" in request.metrics:
            require(
                bool(files.pairs.splits["train"]),
                f"miou_probe needs training pairs, and {files.data.path} has none.",
            )
            self.dinov2 = networks.load("dinov2")
        distribution_names = [
            name for name in request.metrics if name in distribution.NETWORK_BY_METRIC
        ]
        for name in distribution_names:
            networks.load(distribution.NETWORK_BY_METRIC[name])
        self.dataset = files.prepare(config.size, request.skip_option)
        if request.real or request.labels or request.classes:
            print(self.dataset.reader.describe())
        self.records = subsample_records(
            self.dataset.validation or self.dataset.records, request.count or DEFAULT_IMAGE_COUNT
        )
        self.metadata: dict[str, object] = {
            "count": len(self.records),
            "split": "validation" if self.dataset.validation else "train",
            "size": request.size or list(config.size),
        }
        dataset_metadata = {
            "path": str(self.dataset.origin),
            "digest": self.dataset.digest,
            "prepared": self.dataset.directory.name,
        }
        real_images = GeneratedImageSet(
            lambda: (image for image, _ in self.iterate_real_pairs()),
            dataset_metadata | self.metadata,
            request.size,
        )
        self.distribution_metrics = (
            distribution.DistributionMetrics(distribution_names, networks, lambda: real_images)
            if distribution_names
            else None
        )

    def __call__(self, model: Model) -> MetricResults:
        """Return the result of each requested metric, in the order of the request."""
        request = self.request
        edit_metrics.check_model(model, request.metrics, request.edits)
        results = self.compute_image_metrics(model, request.edits)
        if names := [name for name in request.metrics if name in edit_metrics.METRICS]:
            edit_evaluator = self.create_edit_evaluator([request.distance])
            results |= edit_evaluator(model, names)[request.distance]
        return {name: results[name] for name in request.metrics}

    def compute_image_metrics(self, model: Model, edit_kind: str | None) -> MetricResults:
        """Return the requested `IMAGE_METRICS`, with one edit of `edit_kind` in each image."""
        request = self.request
        results = {}
        metadata = self.metadata | {"edits": edit_kind}
        if edit_kind:
            metadata |= {"strength": request.strength}
        generate_pairs = functools.partial(self.generate_pairs, model, edit_kind)
        if self.distribution_metrics:
            fake_images = GeneratedImageSet(
                lambda: (image for image, _ in generate_pairs()), metadata, request.size
            )
            results = self.distribution_metrics(fake_images, request.seed)
        if "miou" in request.metrics:
            classes = miou.ClassMapping.from_segmenter(self.segmenter)
            renumbered = ((image, self.segmenter_ids[labels]) for image, labels in generate_pairs())
            result = miou.compute_miou(self.segmenter.segment, renumbered, classes)
            protocol = self.segmenter.protocol | metadata | result.protocol
            results["miou"] = MetricResult(result.value, protocol)
        if "miou_probe" in request.metrics:
            result = self.probe.score(generate_pairs())
            results["miou_probe"] = MetricResult(result.value, metadata | result.protocol)
        return results

    def create_edit_evaluator(self, distances: Sequence[str]) -> edit_metrics.EditEvaluator:
        """Return an evaluator of the edit metrics on this evaluation's label maps."""
        records: Any = self.records.map(
            functools.partial(segmentation_dataset.center_crop_record, size=self.size)
        )
        identity = (self.dataset.directory.name, self.dataset.digest, len(records))
        return edit_metrics.EditEvaluator(
            records, identity, self.protocol, distances, self.networks
        )

    @functools.cached_property
    def probe(self) -> miou.ProbeMetric:
        """The segmentation probe, which is fitted to the training split on first use."""
        training = subsample_records(self.dataset.records, PROBE_PAIR_COUNT)
        shard = distributed.get_process_shard(len(training))
        records = (
            training[index] for index in create_progress_bar(shard, desc="Fitting the probe")
        )
        pairs = ((record["image"], record["labels"]) for record in records)
        return miou.ProbeMetric(
            self.dinov2, self.classes, pairs, len(training), self.iterate_real_pairs()
        )

    def iterate_real_pairs(self) -> Iterator[tuple[Uint8Image, LabelMap]]:
        """Yield the real images and label maps of this process's shard."""
        for index in distributed.get_process_shard(len(self.records)):
            record = segmentation_dataset.center_crop_record(self.records[index], self.size)
            yield record["image"], record["labels"]

    def generate_pairs(
        self, model: Model, edit_kind: str | None
    ) -> Iterator[tuple[Uint8Image, LabelMap]]:
        """Yield a generated image, from a new latent, with each label map of this process's shard.

        The images are rounded to uint8, so the metrics equal those of saved image files.
        """
        shard = distributed.get_process_shard(len(self.records))
        batch_size = batched_apply.get_stream_batch_size()
        for start in create_progress_bar(shard[::batch_size], desc="Generating"):
            records = [
                segmentation_dataset.center_crop_record(self.records[index], self.size)
                for index in range(start, min(start + batch_size, shard.stop))
            ]
            labels = [record["labels"] for record in records]
            has_instances = "instances" in records[0]
            instances = [record["instances"] for record in records] if has_instances else None
            z = model.sample(self.request.seed, len(records), first=start)
            if edit_kind:
                z = z[:, None] + [
                    edit_metrics.sample_edit_shifts(model, self.protocol, edit_kind, *entry)
                    for entry in enumerate(labels, start=start)
                ]
            images = model.generate(labels, z, instances=instances, dtype=np.uint8)
            yield from zip(images, labels, strict=True)


def create_training_evaluator(config: GanConfig) -> CheckpointEvaluator | None:
    """Return the evaluator of `config.scores` for a training run, or None if there is none."""
    metrics = tuple(parse_metric_names(config.scores.metrics, IMAGE_METRICS))
    request = Request(
        metrics,
        count=config.scores.count,
        seed=config.seed,
        skip_option="--config.data.skip_broken=True",
    )
    create_evaluation = functools.partial(Evaluation, config, request)
    evaluation = create_periodic_evaluator(config.scores, create_evaluation)
    if evaluation is None:
        return None

    def evaluate(variables: Variables) -> dict[str, float | None]:
        results = evaluation(Model(config, variables))
        return {name: result.value for name, result in results.items()}

    protocol: dict[str, Any] = {
        "metric": metrics[0],
        "real": evaluation.dataset.digest,
        **evaluation.metadata,
    }
    protocol["weights"] = sorted(
        network.protocol["weights_sha256"] for network in evaluation.networks.loaded.values()
    )
    return CheckpointEvaluator(evaluate, protocol, higher_is_better=metrics[0].startswith("miou"))
