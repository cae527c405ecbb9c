"""TFDS datasets in the cache: written once, verified on each use, and rebuilt if corrupt."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import grain
import tensorflow_datasets as tfds
from filelock import FileLock, Timeout

from gan_core.data.datasets import bucket_cache
from gan_core.data.images.file_sources import get_evenly_spaced_indices
from gan_core.runtime import distributed
from gan_core.runtime.fingerprints import get_file_digests
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage import cache
from gan_core.storage.paths import (
    compute_cache_key,
    get_bucket_cache_directory,
    get_cache_directory,
    remove_directory,
    write_atomically,
    write_text,
)

RECORDS_PER_SHARD = 8192
_METADATA_NAME = "source.json"
_DIGESTS_NAME = "digests.json"  # of all other files; written last

tfds.core.utils.gcs_utils._is_gcs_disabled = True
features = tfds.features

Metadata = dict[str, Any]  # JSON values that are collected while the source files are read


def get_cached_dataset(
    name: str, identity: object, fill: Callable[[Path], Metadata]
) -> tuple[Path, Metadata]:
    """Return the directory of a prepared dataset, which stays pinned, and its metadata.

    Args:
        name: The prefix of the directory's name, which ends in the image encoding.
        identity: Its repr determines the records.
        fill: Writes the records into an empty directory and returns the metadata. The primary
            host calls it if the cache has no intact entry.

    Raises:
        InputError: The cache's disk is full.
    """
    entry_name = distributed.run_and_broadcast(lambda: f"{name}-{compute_cache_key(identity)[:16]}")
    directory = get_cache_directory("datasets") / entry_name
    cache.pin_entry(directory)
    with cache.translate_full_disk(directory.parents[1]):
        distributed.run_on_primary(lambda: _ensure_entry(directory, fill))
        if not all(distributed.all_gather(distributed.is_primary() or _is_intact(directory))):
            _copy_from_primary(directory)
    return directory, json.loads((directory / _METADATA_NAME).read_text())


def _compute_digests(directory: Path, names: list[str]) -> dict[str, str]:
    return dict(zip(names, get_file_digests([directory / name for name in names]), strict=True))


def _is_intact(directory: Path) -> bool:
    """Return whether every file matches its digest. Only files with new metadata are read."""
    try:
        digests = json.loads((directory / _DIGESTS_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    is_valid = isinstance(digests, dict) and _METADATA_NAME in digests
    return is_valid and _compute_digests(directory, list(digests)) == digests


@contextlib.contextmanager
def _write_entry(directory: Path) -> Iterator[None]:
    """Delete `directory` if the body, which writes it, fails."""
    try:
        with cache.create_entry(directory):
            yield
    except BaseException:
        remove_directory(directory)
        raise


def _ensure_entry(directory: Path, fill: Callable[[Path], Metadata]) -> None:
    """Download or prepare `directory` unless it is intact, and copy it to the bucket cache."""
    bucket_entry = get_bucket_cache_directory(f"datasets/{directory.name}")
    is_new = False
    with FileLock(f"{directory}.lock"):
        if not _is_intact(directory):
            if directory.exists():
                print(f"The cached dataset {directory} is incomplete or corrupt. Rebuilding it.")
            remove_directory(directory)
            with _write_entry(directory):
                is_downloaded = bucket_entry and bucket_cache.download_entry(
                    bucket_entry, directory
                )
                if is_new := not (is_downloaded and _is_intact(directory)):
                    _fill_entry(directory, fill)
        if bucket_entry:
            bucket_cache.upload_entry(directory, bucket_entry, overwrite=is_new)


def _fill_entry(directory: Path, fill: Callable[[Path], Metadata]) -> None:
    remove_directory(directory)
    directory.mkdir()
    write_text(directory / _METADATA_NAME, json.dumps(fill(directory)))
    digests = _compute_digests(directory, sorted(path.name for path in directory.iterdir()))
    write_text(directory / _DIGESTS_NAME, json.dumps(digests))


def _copy_from_primary(directory: Path) -> None:
    """Copy `directory` to hosts with separate disks, as on a TPU pod. Each disk has one writer."""
    names = distributed.run_and_broadcast(
        lambda: list(json.loads((directory / _DIGESTS_NAME).read_bytes()))
    )
    with contextlib.ExitStack() as stack:
        is_writer, discard = False, Path(os.devnull)
        with contextlib.suppress(Timeout):
            stack.enter_context(FileLock(f"{directory}.lock").acquire(blocking=False))
            is_writer = not _is_intact(directory)
        if is_writer:
            stack.enter_context(_write_entry(directory))
            directory.mkdir(exist_ok=True)
        for name in create_progress_bar(
            [*names, _DIGESTS_NAME], desc="Copying the records to the hosts"
        ):
            # Atomic, since the directory may be the primary's, which a network disk shows late.
            target = (
                write_atomically(directory / name) if is_writer else contextlib.nullcontext(discard)
            )
            with target as path, path.open("wb") as file:
                file.writelines(distributed.broadcast_file(0, directory / name))
    with FileLock(f"{directory}.lock"):  # The writer holds it until the copy is complete.
        pass


def write_records(
    directory: Path,
    name: str,
    fields: dict[str, Any],
    splits: Mapping[str, Iterable[dict[str, Any]]],
) -> None:
    """Stream records to disk. A TFDS builder would need TensorFlow for more than a gigabyte.

    Args:
        directory: An empty output directory.
        name: The dataset's name, which is the prefix of its shard files.
        fields: The TFDS feature of each key of a record.
        splits: The records of each split.
    """
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(directory), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=features.FeaturesDict(fields))
    writer = tfds.core.SequentialWriter(info, RECORDS_PER_SHARD, file_format="array_record")
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()


def open_records(directory: Path, split: str) -> Any:
    """Return random access to the decoded records of `split`, in the order they were written."""
    return tfds.builder_from_directory(directory).as_data_source(split=split)


def subsample_records(records: Any, count: int) -> grain.MapDataset:
    """Return at most `count` evenly spaced records, which are read lazily."""
    return grain.MapDataset.source(get_evenly_spaced_indices(len(records), count)).map(
        records.__getitem__
    )
