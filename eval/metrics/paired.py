"""Metrics of files that are paired by name: images with images, or images with label maps."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from eval import preprocessing
from eval.metrics import miou, ms_ssim, segmenter_classes
from eval.metrics.report import MetricResult, NetworkLoader
from eval.networks import lpips
from eval.networks.dinov2 import Dinov2
from eval.networks.segmenter import Segmenter
from gan_core.data.images import decoding
from gan_core.data.labels.class_list import read_classes
from gan_core.data.labels.class_matching import is_numbered
from gan_core.data.labels.label_reader import LabelReader
from gan_core.data.labels.label_sources import LabelOptions, create_model_reader
from gan_core.data.labels.pairing import pair_files
from gan_core.errors import add_error_context, require
from gan_core.runtime import distributed
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage.paths import PathLike

MetricJob = Callable[[], MetricResult]


class PairedFiles:
    """An iterable over this process's shard of decoded file pairs.

    The constructor reads and validates every pair, so that errors are raised before any long
    computation.

    Args:
        paths: The two datasets, whose files are paired by name.
        size: If set, each image is resized to a square of this size.
        check: Raises `InputError` for an invalid pair of arrays.
        label_reader: If set, the second dataset contains label maps, which it decodes.
    """

    def __init__(
        self,
        paths: tuple[PathLike, PathLike],
        size: int | None,
        check: Callable[[Any, Any], object],
        *,
        label_reader: LabelReader | None = None,
    ) -> None:
        self.files, self.size = pair_files(paths), size
        self._read_second: Callable[[bytes], np.ndarray] = self._decode_image
        if label_reader:  # The second set is label maps.
            label_files = [files[1] for files in self.files]
            encoding = distributed.run_and_broadcast(
                lambda: label_reader.resolve_encoding(label_files).encoding
            )
            self._read_second = reader = dataclasses.replace(label_reader, encoding=encoding)
            print(f"{paths[1]}: {reader.describe()}")
        sizes = distributed.run_and_broadcast(
            lambda: list(map(list, {image.shape[:2] for image, _ in self._read_pairs(check)}))
        )
        self.sizes = sorted(map(tuple, sizes))

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self._read_pairs(lambda *pair: None)

    def _read_pairs(
        self, check: Callable[[Any, Any], object]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Decode and check the pairs of this process's shard."""
        for index in create_progress_bar(
            distributed.get_process_shard(len(self.files)), desc="Pairs"
        ):
            (first_path, read_first), (second_path, read_second) = self.files[index]
            with add_error_context(f"{first_path}:"):
                first = self._decode_image(read_first())
            with add_error_context(f"{second_path}:"):
                second = self._read_second(read_second())
            with add_error_context(f"{first_path} with {second_path}:"):
                check(first, second)
            yield first, second

    def _decode_image(self, data: bytes) -> np.ndarray:
        return decoding.resize_to_square(np.asarray(decoding.decode_image(data)), self.size)


def create_similarity_job(
    metric: str, networks: NetworkLoader, paths: tuple[PathLike, PathLike], size: int | None
) -> MetricJob:
    """Return a job that computes the mean of `metric`, "lpips" or "ms_ssim", over paired images.

    Args:
        metric: The name of the metric.
        networks: Loads the LPIPS network.
        paths: The two datasets, whose files are paired by name.
        size: If set, each image is resized to a square of this size.
    """
    metric_fn: Any = networks.load("lpips") if metric == "lpips" else ms_ssim.ms_ssim
    min_size = lpips.MIN_IMAGE_SIZE if metric == "lpips" else ms_ssim.WINDOW_SIZE
    pairs = PairedFiles(
        paths, size, functools.partial(preprocessing.as_pairs, mask=None, min_size=min_size)
    )
    protocol: dict[str, Any] = {"pairs": len(pairs.files), "size": size}
    if metric == "lpips":
        protocol |= metric_fn.protocol
    else:
        protocol |= {
            "scales": sorted({ms_ssim.count_scales(*image_size) for image_size in pairs.sizes}),
            "precision": "float32",
        }

    def run_job() -> MetricResult:
        total = sum(
            float(metric_fn(a, b).sum(dtype=float)) for a, b in preprocessing.iterate_batches(pairs)
        )
        return MetricResult(distributed.all_reduce_sum(total)[0] / len(pairs.files), protocol)

    return run_job


def _pair_with_labels(images: PathLike, labels: PathLike, reader: LabelReader) -> PairedFiles:
    def check_aspect_ratio(image: np.ndarray, label_map: np.ndarray) -> None:
        height, width = image.shape[:2]
        rows, columns = label_map.shape
        # A generated image has the aspect ratio of its label map, or is resized to a square.
        is_compatible = (
            height == width or abs(height * columns - width * rows) <= 0.02 * height * columns
        )
        require(is_compatible, f"the image is {width}×{height}, and its map {columns}×{rows}.")

    return PairedFiles((images, labels), None, check_aspect_ratio, label_reader=reader)


def create_miou_job(
    segmenter: Segmenter,
    fake: PathLike,
    labels: PathLike,
    void: int | None,
    options: LabelOptions | None = None,
) -> MetricJob:
    """Return a job for the mIoU of `segmenter`, matching the maps' class list to its classes."""
    options = dataclasses.replace(options or LabelOptions(), void=void)
    # Without a class list, --void=255 would let trainId maps pass as labelId maps.
    require(
        not segmenter.label_ids or bool(options.classes) or void in (None, segmenter.void),
        f"--void={void} needs --classes with this segmenter. {miou.LABEL_ID_HINT}",
    )
    reader = create_model_reader(
        os.fspath(labels), options, segmenter_classes.get_classes(segmenter)
    )
    classes = miou.ClassMapping.from_segmenter(segmenter)
    pairs = _pair_with_labels(fake, labels, reader)

    def run_job() -> MetricResult:
        result = miou.compute_miou(segmenter.segment, pairs, classes)
        return MetricResult(result.value, segmenter.protocol | result.protocol)

    return run_job


def create_probe_job(
    dinov2: Dinov2,
    classes: miou.ClassMapping,
    training: tuple[PathLike, PathLike],
    fake: PathLike,
    real: PathLike,
    labels: PathLike,
    options: LabelOptions | None = None,
) -> MetricJob:
    """Return a job for the mIoU of a probe that is fitted on the `training` images and maps.

    The two sets of maps may number their classes differently, so the class list stored with
    each is matched by name to `options.classes`, or to that of the training maps if it is a count.
    """
    options = options or LabelOptions()
    target = read_classes(options.classes or classes.count, options.palette, classes.void)
    options_without_classes = dataclasses.replace(options, classes=None)
    training_reader = create_model_reader(os.fspath(training[1]), options_without_classes, target)
    if is_numbered(target) and training_reader.classes:
        target = training_reader.classes
        training_reader = dataclasses.replace(training_reader, target=None)
    reader = create_model_reader(os.fspath(labels), options_without_classes, target)
    classes = miou.ClassMapping(len(target.names), target.void)
    training_pairs = _pair_with_labels(*training, training_reader)
    fake_pairs = _pair_with_labels(fake, labels, reader)
    real_pairs = _pair_with_labels(real, labels, reader)
    training_count = len(training_pairs.files)
    return lambda: miou.ProbeMetric(
        dinov2, classes, training_pairs, training_count, real_pairs
    ).score(fake_pairs)
