"""Evaluation of GIRAFFE HD and GIRAFFE: distribution metrics and background similarity (MBS)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from eval.features.image_sets import FileImageSet, GeneratedImageSet
from eval.metrics import distribution, mbs, reference_statistics
from eval.metrics.report import (
    MetricResult,
    MetricResults,
    NetworkLoader,
    create_periodic_evaluator,
    parse_metric_names,
)
from eval.networks.deeplab import VOC_CLASSES
from eval.networks.segmenter import Segmenter
from gan_core.config.schema import check_choice
from gan_core.errors import require
from gan_core.runtime import batched_apply, distributed
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage.paths import fetch_to_local, is_path_available
from gan_core.training.evaluation import CheckpointEvaluator
from gan_core.types import Uint8Image, Variables
from giraffe_hd_jax import synthetic_data
from giraffe_hd_jax.common.base_model import BaseModel
from giraffe_hd_jax.loading.loader import FAMILIES
from giraffe_hd_jax.scene.config import SceneModelConfig
from giraffe_hd_jax.scene.scene import Scene, concatenate_scenes
from giraffe_hd_jax.visualization import batched_rendering

METRICS = (*distribution.NETWORK_BY_METRIC, "mbs", "mbs_own_mask")
DEFAULT_IMAGE_COUNT = 10_000
DEFAULT_PAIR_COUNT = 1000


@dataclasses.dataclass(frozen=True)
class Request:
    """The metrics to compute, and their options. A value of None selects the default.

    Attributes:
        metrics: Names from `METRICS`.
        real: Path of the real images or of a statistics file. Defaults to the training dataset.
        count: Number of generated images, and the maximum number of real images.
        pairs: Number of image pairs for MBS.
        size: Side length in pixels to which both image sets are resized.
        seed: Seed of the sampled scenes.
        object_class: Pascal VOC class name for `mbs`. Defaults to `scores.object_class`.
        skip_broken: Whether to skip corrupt image files.
        truncation: Truncation factor of the latents; 1 disables truncation.
        training_noise: Whether to render with training noise, as GIRAFFE's published FID does.
        skip_option: The flag that sets `skip_broken`, for use in error messages.
    """

    metrics: tuple[str, ...]
    real: str | None = None
    count: int | None = None
    pairs: int | None = None
    size: int | None = None
    seed: int = 0
    object_class: str | None = None
    skip_broken: bool = False
    truncation: float = 1.0
    training_noise: bool = False
    skip_option: str = "--skip_broken"


class Evaluation:
    """Computes the requested metrics for any model that has the given config.

    The constructor validates the request and loads the networks, so that errors are raised
    before any expensive computation.
    """

    def __init__(self, config: SceneModelConfig, request: Request, networks: NetworkLoader) -> None:
        self.request = request
        self.networks = networks
        self.distribution_metrics = None
        self.segmenter = None
        require(
            not request.training_noise or config.model == "giraffe",
            f"Only GIRAFFE supports --training_noise, but the model is {config.model}.",
        )
        if "mbs" in request.metrics:
            class_name = request.object_class or config.scores.object_class
            self.object_class = _get_voc_class_index(class_name)
            self.segmenter = networks.load("deeplabv3")
        names = [name for name in request.metrics if name in distribution.NETWORK_BY_METRIC]
        if names:
            real_source = _resolve_real_source(config, request)
            self.distribution_metrics = distribution.DistributionMetrics(
                names, networks, real_source
            )
            real_protocol = self.distribution_metrics.real_protocol
            self.count = request.count or real_protocol.get("count", DEFAULT_IMAGE_COUNT)
            self.distribution_metrics.check_count(self.count)

    def __call__(self, model: BaseModel) -> MetricResults:
        """Return the result of each requested metric, in the order of `request.metrics`."""
        request = self.request
        results = {}
        if self.distribution_metrics:
            results = self.distribution_metrics(self._create_image_set(model), request.seed)
        pair_count = request.pairs or DEFAULT_PAIR_COUNT
        if "mbs_own_mask" in request.metrics:
            results["mbs_own_mask"] = compute_mbs(
                model, pair_count, request.seed, truncation=request.truncation
            )
        if self.segmenter:
            results["mbs"] = compute_mbs(
                model,
                pair_count,
                request.seed,
                self.segmenter,
                self.object_class,
                truncation=request.truncation,
            )
        return {name: results[name] for name in request.metrics}

    def _create_image_set(self, model: Any) -> GeneratedImageSet:
        """Return the model's samples as uint8, so that saved copies give the same metrics."""
        request = self.request

        def iter_images() -> Iterator[Uint8Image]:
            # Noise is seeded per batch, so the batch size must not depend on the device count.
            if request.training_noise:
                batch_size = batched_apply.MAX_CHUNK_SIZE
            else:
                batch_size = batched_apply.get_stream_batch_size()
            for start, scene in _iter_process_batches(model, request.seed, self.count, batch_size):
                noise_seed = int(np.random.default_rng([request.seed, start]).integers(2**31))
                options = {"noise_seed": noise_seed} if request.training_noise else {}
                scene = scene.replace(truncation=request.truncation)
                yield from model.render(scene, outputs=["image"], dtype=np.uint8, **options).image

        protocol = {
            "count": self.count,
            "size": request.size or model.settings.image_size,
            "truncation": request.truncation,
            "training_noise": request.training_noise,
        }
        return GeneratedImageSet(iter_images, protocol, request.size)


def create_training_evaluator(config: SceneModelConfig) -> CheckpointEvaluator | None:
    """Create the evaluator that computes `config.scores.metrics` periodically during training.

    Returns:
        The evaluator, whose protocol describes the first metric, or None if the weights of a
        metric's network are unavailable.
    """
    scores_config = config.scores
    metrics = tuple(parse_metric_names(scores_config.metrics, METRICS))
    request = Request(
        metrics,
        count=scores_config.count,
        pairs=max(scores_config.count // 10, 1),
        seed=config.seed,
        skip_option="--config.data.skip_broken=True",
    )
    create_evaluation = functools.partial(Evaluation, config, request)
    evaluation = create_periodic_evaluator(scores_config, create_evaluation)
    if evaluation is None:
        return None
    networks = evaluation.networks

    def evaluate_variables(variables: Variables) -> dict[str, float | None]:
        model = FAMILIES[config.model].model(config, variables)
        return {name: result.value for name, result in evaluation(model).items()}

    protocol: dict[str, Any] = {"metric": metrics[0], "count": scores_config.count}
    if metrics[0] == "mbs":
        protocol |= networks.load("deeplabv3").protocol | {
            "object_class": scores_config.object_class
        }
    elif evaluation.distribution_metrics and metrics[0] in distribution.NETWORK_BY_METRIC:
        protocol |= networks.load(distribution.NETWORK_BY_METRIC[metrics[0]]).protocol
        protocol["real"] = evaluation.distribution_metrics.real_protocol["digest"]
    return CheckpointEvaluator(evaluate_variables, protocol)


def _get_voc_class_index(class_name: str) -> int:
    require(
        bool(class_name),
        "mbs needs the object's class, such as --object_class=cat. "
        "For an object that is not a Pascal VOC class, use mbs_own_mask.",
    )
    check_choice("object_class", class_name.lower(), VOC_CLASSES[1:])
    return VOC_CLASSES.index(class_name.lower())


def _resolve_real_source(
    config: SceneModelConfig, request: Request
) -> Path | Callable[[], FileImageSet]:
    """Return the local path of a statistics file, or a function that opens the real images."""
    path = request.real or config.data.path
    if Path(path).suffix.lower() in reference_statistics.SUFFIXES:
        return fetch_to_local(path)
    if not (request.real or is_path_available(path)):
        has_synthetic_name = Path(path).name.startswith(synthetic_data.FILE_PREFIX)
        location = f" ({path})" if path else ""
        require(
            bool(config.drawn_photos) and has_synthetic_name,
            f"The model's training images{location} are not available. Give --real=PATH.",
        )
        path = str(synthetic_data.write_synthetic_dataset(config))
    return lambda: FileImageSet(
        path,
        limit=request.count or DEFAULT_IMAGE_COUNT,
        size=request.size,
        training_preprocessing=(config.image_size, config.data),
        skip_broken=request.skip_broken or (config.data.skip_broken and not request.real),
        skip_option=request.skip_option,
    )


def _iter_process_batches(
    model: BaseModel, seed: int, count: int, batch_size: int
) -> Iterator[tuple[int, Scene]]:
    """Yield (start index, scenes) for this process's shard of the seed's first `count` scenes."""
    for batch_index in distributed.get_process_shard(math.ceil(count / batch_size)):
        start = batch_index * batch_size
        yield start, model.sample(seed, min(batch_size, count - start), first=start)


def with_other_objects(scene: Scene, other: Scene) -> Scene:
    """Return `scene` with the objects of `other`, except for their vertical translation.

    Position sharing passes the vertical translation to the background, which must not change.
    """
    translation = np.where([True, True, False], other.translation, scene.translation)
    fields = {name: getattr(other, name) for name in ("shape", "appearance", "scale", "rotation")}
    return scene.replace(**fields, translation=translation)


def compute_mbs(
    model: BaseModel,
    pair_count: int,
    seed: int,
    segmenter: Segmenter | None = None,
    object_class: int = 0,
    *,
    truncation: float = 1.0,
) -> MetricResult:
    """Compute mutual background similarity (MBS) on image pairs that differ only in the object.

    Args:
        model: The model to evaluate.
        pair_count: Number of image pairs, over all processes.
        seed: Seed of the sampled scenes.
        segmenter: A Pascal VOC segmenter that locates the object. If None, the object is where
            the model's mask exceeds 0.5.
        object_class: Index of the object's class in `VOC_CLASSES`. Used only with `segmenter`.
        truncation: Truncation factor of the latents; 1 disables truncation.

    Returns:
        The percentage of common background pixels that change, with its protocol. The value is
        None if no pair has a common background.
    """
    outputs = ["image", "mask"] if segmenter is None else ["image"]

    def iter_pair_batches() -> Iterator[tuple[mbs.ImagePairs, mbs.ObjectMaskPairs]]:
        batch_size = 2 * batched_apply.get_stream_batch_size()
        batches = _iter_process_batches(model, seed, 2 * pair_count, batch_size)
        batch_count = len(distributed.get_process_shard(math.ceil(2 * pair_count / batch_size)))
        for _, batch in create_progress_bar(batches, desc="Pairs", total=batch_count):
            scenes = batch.replace(truncation=truncation)
            originals = scenes[::2]
            paired = concatenate_scenes([originals, with_other_objects(originals, scenes[1::2])])
            order = batched_rendering.compute_render_order(len(paired) // 2, 2, model.group)
            # The output stays float32, because MBS compares unrounded values.
            rendering = model.render(paired[order], outputs=outputs)
            pair_indices = order.argsort().reshape(2, -1).T
            if segmenter is None:
                object_masks = rendering.mask[..., 0] > 0.5
            else:
                object_masks = segmenter.segment(rendering.image) == object_class
            yield rendering.image[pair_indices], object_masks[pair_indices]

    result = mbs.compute_mbs(iter_pair_batches())
    mask_protocol: dict[str, Any] = {"network": "the model's own mask, above 0.5"}
    if segmenter:
        mask_protocol = segmenter.protocol | {"object_class": VOC_CLASSES[object_class]}
    image_protocol = {"size": model.settings.image_size, "truncation": truncation}
    return result._replace(protocol=mask_protocol | image_protocol | result.protocol)
