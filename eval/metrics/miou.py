"""The mIoU of images against their label maps, by a pretrained segmenter or a DINOv2 probe."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from eval import preprocessing
from eval.metrics.report import MetricResult
from eval.networks.dinov2 import PATCH_GRID_SIZE, Dinov2
from gan_core.config import classes as class_config
from gan_core.errors import add_error_context, require
from gan_core.runtime import distributed
from gan_core.types import LabelMap

SHRINKAGE = 1e-3  # of the probe's covariance, toward its mean variance
LABEL_ID_HINT = "It takes Cityscapes labelIds (*_labelIds.png), not trainIds."

Pairs = Iterable[tuple[Any, LabelMap]]  # this process's images, each with its label map
SegmentFn = Callable[[Any, tuple[int, ...]], Int[np.ndarray, "count height width"]]


@dataclasses.dataclass(frozen=True)
class ClassMapping:
    """The mapping from label map values to a segmenter's class indices."""

    count: int
    void: int = -1  # the value of unlabeled pixels, or -1 if there is none
    first_label: int = 0  # the value of class 0 in a label map
    label_ids: tuple[int, ...] = ()  # the value of each class, if they are not consecutive
    label_id_count: int = 0  # with `label_ids`: the other values below this are ignored

    def __post_init__(self) -> None:
        class_config.Classes.from_count(self.count, self.void)  # Validates both.

    @classmethod
    def from_segmenter(cls, segmenter: Any) -> "ClassMapping":
        """Return the mapping of a `Segmenter` instance or subclass."""
        return cls(
            segmenter.classes,
            segmenter.void,
            segmenter.first_label,
            segmenter.label_ids,
            segmenter.label_id_count,
        )

    @property
    def values(self) -> Int[np.ndarray, " count"]:
        """The label map value of each class."""
        return np.array(self.label_ids or range(self.first_label, self.first_label + self.count))

    def to_indices(self, labels: LabelMap) -> LabelMap:
        """Convert label map values to class indices from 0, with -1 for void."""
        if self.label_ids:
            class_indices = np.full(self.label_id_count, -1)
            class_indices[self.values] = range(self.count)
            with add_error_context("label map", f". {LABEL_ID_HINT}"):
                return class_indices[
                    class_config.Classes.from_count(self.label_id_count, 0).indices(labels)
                ]
        names = ("",) * self.first_label + class_config.Classes.from_count(self.count).names
        dataset_classes = class_config.Classes(names, (), self.void)
        indices = dataset_classes.indices(labels)
        return np.where(indices == dataset_classes.void_index, -1, indices - self.first_label)


def _resize_label_maps(label_maps: LabelMap, size: tuple[int, ...]) -> LabelMap:
    """Resize [count, height, width] with Pillow's nearest filter, as OASIS's data loader does."""
    if label_maps.shape[1:] == size:
        return label_maps
    images = (Image.fromarray(label_map.astype(np.int32)) for label_map in label_maps)
    width_height = (size[1], size[0])
    return np.stack(
        [np.asarray(image.resize(width_height, Image.Resampling.NEAREST)) for image in images]
    )


def compute_miou(segment: SegmentFn, pairs: Pairs, classes: ClassMapping) -> MetricResult:
    """Return the mIoU in percent, from one confusion matrix, over the classes in the label maps.

    Args:
        segment: Receives the images and the label maps' size. If it returns another size, the
            label maps are resized to that.
        pairs: This process's images, each with its label map.
        classes: Converts the label maps' values to the indices that `segment` returns.
    """
    class_count, pair_count = classes.count, 0
    confusion = np.zeros((class_count, class_count), np.int64)
    for images, labels in preprocessing.iterate_batches(pairs):
        target, predicted = classes.to_indices(labels), segment(images, labels.shape[1:])
        target = _resize_label_maps(target, predicted.shape[1:])
        np.add.at(confusion, (target[target >= 0], predicted[target >= 0]), 1)
        pair_count += len(images)
    confusion, pair_count = distributed.all_reduce_sum(confusion, pair_count)
    present_classes = np.flatnonzero(confusion.sum(axis=1))
    require(len(present_classes) > 0, "There are no labeled pixels.")
    union = confusion.sum(axis=0) + confusion.sum(axis=1) - confusion.diagonal()
    class_ious = 100 * confusion.diagonal()[present_classes] / union[present_classes]
    iou_by_label = dict(
        zip(classes.values[present_classes].tolist(), class_ious.tolist(), strict=True)
    )
    void = classes.void if classes.void >= 0 else None
    protocol = {
        "pairs": pair_count,
        "classes": len(present_classes),
        "void": void,
        "iou": iou_by_label,
    }
    return MetricResult(float(class_ious.mean()), protocol)


@dataclasses.dataclass(frozen=True)
class Probe:
    """A linear segmenter on DINOv2's patch features."""

    dinov2: Dinov2
    kernel: Float[np.ndarray, "width classes"]
    bias: Float[np.ndarray, " classes"]

    def segment(self, images: Any, size: tuple[int, ...]) -> Int[np.ndarray, "count height width"]:
        """Return the class index of each pixel, with the logits resized to `size`."""
        logits = _compute_patch_features(self.dinov2, images) @ self.kernel + self.bias
        return np.stack(
            [
                preprocessing.resize_bilinear(image_logits[None], size)[0].argmax(axis=-1)
                for image_logits in logits
            ]
        )


def _compute_patch_features(dinov2: Dinov2, images: Any) -> Float[np.ndarray, "count 16 16 width"]:
    return dinov2.embed_patches(
        np.stack([dinov2.prepare(image) for image in preprocessing.as_rgb(images)])
    )


def _compute_class_fractions(
    class_indices: LabelMap, class_count: int
) -> Float[np.ndarray, "patches classes"]:
    """Return the fraction of each DINOv2 patch that each class covers."""
    rows, columns = (
        (2 * np.arange(side) + 1) * PATCH_GRID_SIZE // (2 * side) for side in class_indices.shape
    )
    cells = (rows[:, None] * PATCH_GRID_SIZE + columns[None]) * class_count + class_indices
    counts = np.bincount(cells[class_indices >= 0], minlength=PATCH_GRID_SIZE**2 * class_count)
    return counts.reshape(-1, class_count) * (PATCH_GRID_SIZE**2 / class_indices.size)


def fit_probe(dinov2: Dinov2, pairs: Pairs, classes: ClassMapping) -> Probe:
    """Fit a linear probe to `pairs` by linear discriminant analysis.

    It needs one pass over the data, no seed and no stopping criterion.

    Raises:
        InputError: Every pixel is void.
    """
    width = dinov2.width
    class_weights = np.zeros(classes.count)
    class_sums = np.zeros((classes.count, width))
    second_moment = np.zeros((width, width))
    for images, labels in preprocessing.iterate_batches(pairs):
        features = _compute_patch_features(dinov2, images).reshape(-1, width).astype(np.float64)
        fractions = np.concatenate(
            [
                _compute_class_fractions(indices, classes.count)
                for indices in classes.to_indices(labels)
            ]
        )
        class_weights += fractions.sum(axis=0)
        class_sums += fractions.T @ features
        second_moment += features.T @ (features * fractions.sum(axis=1, keepdims=True))
    class_weights, class_sums, second_moment = distributed.all_reduce_sum(
        class_weights, class_sums, second_moment
    )
    is_present = class_weights > 0
    require(bool(is_present.any()), "There are no labeled pixels to fit the probe on.")
    means = class_sums / np.where(is_present, class_weights, 1)[:, None]
    covariance = (second_moment - means.T @ class_sums) / class_weights.sum()
    covariance += np.eye(width) * (SHRINKAGE * covariance.trace() / width + 1e-9)
    kernel = np.linalg.solve(covariance, means.T)
    log_prior = np.log(np.where(is_present, class_weights, 1) / class_weights.sum())
    bias = np.where(is_present, log_prior - (means.T * kernel).sum(axis=0) / 2, -1e30)
    return Probe(dinov2, kernel.astype(np.float32), bias.astype(np.float32))


class ProbeMetric:
    """The mIoU of a linear probe on DINOv2 features.

    Args:
        dinov2: The feature extractor.
        classes: Converts label map values to class indices.
        training_pairs: This process's real images and label maps, on which the probe is fitted.
        training_count: The number of training pairs in all processes, for the protocol.
        real_pairs: The real images of the evaluated label maps. Their mIoU is reported as a
            measure of the probe's own accuracy.
    """

    def __init__(
        self,
        dinov2: Dinov2,
        classes: ClassMapping,
        training_pairs: Pairs,
        training_count: int,
        real_pairs: Pairs,
    ) -> None:
        self.classes = classes
        self.segment = fit_probe(dinov2, training_pairs, classes).segment
        real_miou = compute_miou(self.segment, real_pairs, classes).value
        self.protocol = dinov2.protocol | {
            "training_pairs": training_count,
            "on_real_photos": real_miou,
        }

    def score(self, pairs: Pairs) -> MetricResult:
        """Return the probe's mIoU on generated images and their label maps."""
        result = compute_miou(self.segment, pairs, self.classes)
        return MetricResult(result.value, self.protocol | result.protocol)
