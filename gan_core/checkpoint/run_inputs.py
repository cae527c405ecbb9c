"""The input files in a run's config, compared by content so that they may move."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from gan_core.checkpoint.formats import Header
from gan_core.errors import InputError, OutOfMemoryError
from gan_core.runtime.fingerprints import compute_tree_digest, get_file_digests
from gan_core.storage import gcs, paths

_DATA_PATH_KEYS = ("path", "labels", "classes", "palette")


class ChangedInputError(InputError):
    """A run's data, generator or other input differs from the one that it was trained with."""


def iterate_path_fields(config: object, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the value of each non-empty path field of `config`."""
    assert dataclasses.is_dataclass(config)
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from iterate_path_fields(value, f"{prefix}{field.name}.")
        elif field.metadata.get("is_path") and value:
            yield prefix + field.name, value


def compute_input_digest(location: str) -> str | None:
    """Return the digest of a file or of a run's model, or None if there is none at `location`."""
    # These import this module, and orbax is slow to import.
    from gan_core.checkpoint import orbax_io, run_directory

    try:
        path = paths.fetch_to_local(location)
        if path.is_file():
            return get_file_digests([path])[0]
        checkpoint = orbax_io.read_latest_checkpoint(run_directory.RunDirectory(path), "model")
        return compute_tree_digest(checkpoint.arrays)
    except OutOfMemoryError:
        raise
    except InputError:
        return None


def has_same_content(old_location: str, old_digest: str | None, new_location: str) -> bool:
    """Return whether `new_location` is the input that a run read from `old_location`.

    Args:
        old_location: The path in the run's config.
        old_digest: The digest in the run's header. Earlier releases recorded none.
        new_location: The path in the current config.

    Returns:
        Whether the digests are equal or, if either is unavailable, the file names.
    """
    old_digest = old_digest or compute_input_digest(old_location)
    if old_digest and (new_digest := compute_input_digest(new_location)):
        return old_digest == new_digest
    return Path(old_location).name == Path(new_location).name


def get_relative_data_paths(data: Mapping[str, str], run_directory: Path) -> dict[str, str]:
    """Return the local paths in the config section `data`, relative to `run_directory`."""
    if gcs.is_gcs_path(run_directory):
        return {}
    return {
        key: os.path.relpath(data[key], run_directory.resolve())
        for key in _DATA_PATH_KEYS
        if Path(data.get(key, "")).is_absolute()
    }


def relocate_data_paths(header: Header, run_directory: Path) -> Header:
    """Return `header` with each data path that no longer exists resolved from `run_directory`.

    This finds the data of a project that was moved together with its runs.
    """
    if gcs.is_gcs_path(run_directory) or "relative_data_paths" not in header:
        return header
    data = dict(header["settings"]["data"])
    for key, relative_path in header["relative_data_paths"].items():
        candidate = (run_directory / relative_path).resolve()
        # Unlike Path.exists on Python 3.13, this accepts a directory without search permission.
        if not os.path.exists(data[key]) and os.path.exists(candidate):  # noqa: PTH110
            data[key] = str(candidate)
    return header | {"settings": header["settings"] | {"data": data}}
