"""Feature files: cached for real images, and temporary for generated images."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eval.features.image_sets import ImageSet
from eval.networks.feature_extractor import FeatureExtractor
from gan_core.errors import require
from gan_core.runtime import batched_apply, distributed
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage import cache
from gan_core.storage.paths import get_cache_directory, remove_directory

VERSION = 2  # Increment it when the same images and weights would give different features.


@dataclasses.dataclass(frozen=True)
class FeatureFile:
    """A float32 [count, width] matrix in a file, which is indexed like an array."""

    path: Path
    shape: tuple[int, int]

    def __getitem__(self, rows: Any) -> np.ndarray:
        # Map the file on each call, so that its pages do not stay resident in this process.
        return np.array(np.memmap(self.path, np.float32, "r", shape=self.shape)[rows])

    @property
    def is_complete(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == 4 * self.shape[0] * self.shape[1]


@contextlib.contextmanager
def open_features(
    image_set: ImageSet, networks: Sequence[FeatureExtractor], *, keep: bool
) -> Iterator[list[FeatureFile]]:
    """Yield one feature file per network, extracting the uncached ones in a single pass.

    Every process must call it.

    Args:
        image_set: The images. Their `protocol` is part of the cache key.
        networks: The feature extractors.
        keep: Whether the files stay in the cache. Otherwise they are deleted on exit.

    Raises:
        InputError: The image count changed during extraction.
    """
    metadata = {name: value for name, value in image_set.protocol.items() if name != "path"}
    # It is a cache entry, so that eviction removes what a killed process leaves.
    temporary_directory = get_cache_directory("features") / f"{secrets.token_hex(32)}.tmp"
    directory = temporary_directory.parent if keep else temporary_directory
    files = {}
    for network in networks:
        key = hashlib.sha256(json.dumps([VERSION, metadata, network.protocol]).encode()).hexdigest()
        files[network] = FeatureFile(directory / f"{key}.f32", (metadata["count"], network.width))
        if keep:
            cache.pin_entry(files[network].path)
    is_cached = np.all(
        distributed.all_gather([file.is_complete for file in files.values()]), axis=0
    )
    try:
        if missing_files := dict(itertools.compress(files.items(), ~is_cached)):
            with cache.create_entry(temporary_directory):
                temporary_directory.mkdir()
                _extract_features(image_set, missing_files, temporary_directory)
        yield [files[network] for network in networks]
    finally:
        remove_directory(temporary_directory)


def _extract_features(
    image_set: ImageSet, files: dict[FeatureExtractor, FeatureFile], temporary_directory: Path
) -> None:
    """Embed each process's shard, then concatenate all shards into `files` on every process."""
    count = image_set.protocol["count"]
    batch_size = 2 * batched_apply.get_stream_batch_size()
    prepared = image_set.map_images(lambda image: [network.prepare(image) for network in files])
    shard_paths = [temporary_directory / f"share_{index}" for index in range(len(files))]
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(path.open("wb")) for path in shard_paths]
        shard_size = len(distributed.get_process_shard(count))
        progress_bar = stack.enter_context(create_progress_bar(desc="Features", total=shard_size))
        embedded_count = 0
        for batch in itertools.batched(prepared, batch_size):
            inputs_by_network = zip(*batch, strict=True)
            for network, output, inputs in zip(files, outputs, inputs_by_network, strict=True):
                output.write(network.embed(inputs).tobytes())
            progress_bar.update(len(batch))
            embedded_count += len(batch)
    require(
        distributed.all_reduce_sum(embedded_count) == [count],
        "The images changed while they were being read. Rerun the command.",
    )
    for shard_path, file in zip(shard_paths, files.values(), strict=True):
        merged_path = shard_path.with_suffix(".merged")
        with merged_path.open("wb") as output:
            for process_index in range(distributed.get_process_count()):
                output.writelines(distributed.broadcast_file(process_index, shard_path))
        merged_path.replace(file.path)
        shard_path.unlink()
