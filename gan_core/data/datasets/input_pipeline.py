"""An infinite, shuffled stream of batches that can start at any step."""

import functools
from collections.abc import Callable
from typing import Any

import grain
import jax
import numpy as np

from gan_core.config.schema import RunConfig, SegmentationRunConfig
from gan_core.data.images.decoding import crop_random_square
from gan_core.runtime import distributed, thread_pool
from gan_core.types import Uint8Image

Record = dict[str, np.ndarray]
PREFETCH_BATCH_COUNT = 2  # The number of batches that wait on the devices.
_STREAM_LENGTH = 2**60  # grain overflows if it batches an infinite stream.


def get_batch_shapes(config: RunConfig) -> Any:
    """Return the shapes and dtypes of a global batch.

    Returns:
        For an image dataset, uint8 [batch, height, width, 3]. For a segmentation dataset, a dict
        with that as "image", and int32 [batch, height, width] for each name in `config.data.maps`.
        The values of "labels" are class indices.
    """
    image_shape = jax.ShapeDtypeStruct((config.batch_size, *config.size, 3), np.uint8)
    if not isinstance(config, SegmentationRunConfig):
        return image_shape
    label_map_shape = jax.ShapeDtypeStruct(image_shape.shape[:3], np.int32)
    return {"image": image_shape} | dict.fromkeys(config.data.maps, label_map_shape)


def _augment_image(config: RunConfig, record: Record, rng: np.random.Generator) -> Uint8Image:
    should_flip = config.data.flip and rng.random() < 0.5
    image = record["image"]
    square = crop_random_square(image, rng) if config.data.crop == "random" else image
    return square[:, ::-1] if should_flip else square


def _augment_pair(
    config: SegmentationRunConfig, record: Record, rng: np.random.Generator
) -> Record:
    """Apply the same random crop and flip to the image, its label map and its instance map."""
    column_step = -1 if config.data.flip and rng.random() < 0.5 else 1
    height, width = config.size
    stored_shape = record["labels"].shape
    top, left = rng.integers([stored_shape[0] - height + 1, stored_shape[1] - width + 1])
    cropped = {
        name: array[top : top + height, left : left + width][:, ::column_step]
        for name, array in record.items()
    }
    return cropped | {"labels": config.classes.indices(cropped["labels"])}


def _create_stream(
    records: Any, config: RunConfig, first_step: int, shard_index: int = 0, shard_count: int = 1
) -> grain.IterDataset:
    """Return shard `shard_index` of each global batch, from `first_step` on."""
    augment: Any = _augment_pair if isinstance(config, SegmentationRunConfig) else _augment_image
    stream = grain.MapDataset.source(records).seed(config.seed).shuffle().repeat()
    stream = stream.random_map(functools.partial(augment, config))
    stream = stream[first_step * config.batch_size : _STREAM_LENGTH]
    shards = stream.batch(config.batch_size // shard_count)
    options = grain.ReadOptions(
        num_threads=thread_pool.WORKER_COUNT, prefetch_buffer_size=2 * thread_pool.WORKER_COUNT
    )
    return shards[shard_index::shard_count].to_iter_dataset(options)


def iterate_batches(records: Any, config: RunConfig, first_step: int = 0) -> grain.DatasetIterator:
    """Return an iterator over global batches. Each depends only on `config.seed` and its step.

    Args:
        records: A dataset's records, with random access.
        config: The batch size, the seed and the augmentation.
        first_step: The step of the first batch.
    """
    return iter(_create_stream(records, config, first_step))


def prefetch_batches(
    records: Any, config: RunConfig, first_step: int, device_put: Callable[[Any], Any]
) -> grain.DatasetIterator:
    """Return an iterator over this process's shard of each batch, prefetched to its devices.

    Args:
        records: A dataset's records, with random access.
        config: The batch size, the seed and the augmentation.
        first_step: The step of the first batch.
        device_put: Transfers a shard to the devices. A background thread calls it.
    """
    shard_index, shard_count = distributed.get_process_index(), distributed.get_process_count()
    stream = _create_stream(records, config, first_step, shard_index, shard_count).map(device_put)
    prefetched_stream = grain.experimental.ThreadPrefetchIterDataset(
        stream, prefetch_buffer_size=PREFETCH_BATCH_COUNT
    )
    return iter(prefetched_stream)
