"""Cloud Storage. A gs:// path is an `etils.epath.Path`, which has most of pathlib's methods."""

import collections
import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gan_core.errors import InputError

PREFIX = "gs://"


def is_gcs_path(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a gs:// URL."""
    return os.fspath(path).startswith(PREFIX)


@functools.cache
def get_filesystem() -> Any:
    """Return the process-wide `gcsfs.GCSFileSystem`, with its listings cache disabled."""
    import fsspec  # Imported lazily, because it is slow to import together with gcsfs.

    # Other hosts also write, so a cached listing becomes stale. This applies to Orbax's calls too.
    fsspec.config.conf.setdefault("gs", {})["use_listings_cache"] = False
    return fsspec.filesystem("gs")


@functools.cache
def _check_bucket(name: str) -> None:
    """Raise `InputError` unless the bucket `name` can be listed.

    gcsfs would create a misspelled bucket, and reports a permission error as a missing file.
    """
    try:
        get_filesystem().call("GET", "b/{}/o", name, maxResults=1)
    except Exception as error:  # The errors of gcsfs have no common base class.
        raise InputError(
            f"The bucket {PREFIX}{name} cannot be listed ({type(error).__name__}: {error}). Check "
            "its name, and log in with `gcloud auth application-default login`."
        ) from None


def to_gcs_path(url: str) -> Any:
    """Return the gs:// `url` as an `etils.epath.Path`.

    Raises:
        InputError: The bucket cannot be listed.
    """
    from etils import epath

    _check_bucket(url.removeprefix(PREFIX).partition("/")[0])
    return epath.Path(url)


def _extract_fingerprint(metadata: dict[str, Any]) -> tuple[int, str]:
    # A composite object has no MD5, and one with a customer-supplied key lists no checksum at all.
    checksum = metadata.get("md5Hash") or metadata.get("crc32c") or metadata.get("generation", "")
    return metadata["size"], checksum


def get_fingerprint(path: Path) -> tuple[int, str]:
    """Return the size in bytes and the content checksum of the object at `path`."""
    return _extract_fingerprint(get_filesystem().info(str(path)))


def list_objects(directory: Path) -> dict[str, tuple[int, str]]:
    """Return the size and checksum of each object below `directory`, by relative name."""
    prefix = str(directory).removeprefix(PREFIX).rstrip("/") + "/"
    metadata_by_name = get_filesystem().find(str(directory), detail=True)
    return {
        name.removeprefix(prefix): _extract_fingerprint(metadata)
        for name, metadata in metadata_by_name.items()
        if name.startswith(prefix) and not name.endswith("/")
    }


def get_fingerprints(urls: Sequence[str]) -> dict[str, tuple[int, str]]:
    """Return the size and checksum of each object among `urls` that exists."""
    urls_by_directory = collections.defaultdict(set)
    for url in urls:
        urls_by_directory[url.rpartition("/")[0]].add(url)
    fingerprints = {}
    for directory, members in urls_by_directory.items():
        with contextlib.suppress(FileNotFoundError):
            if len(members) == 1:
                listed = [get_filesystem().info(*members)]
            else:
                listed = get_filesystem().ls(directory, detail=True)
            for metadata in listed:
                if metadata["type"] == "file" and (url := PREFIX + metadata["name"]) in members:
                    fingerprints[url] = _extract_fingerprint(metadata)
    return fingerprints


class _ObjectReader:
    """A gcsfs file whose failed reads raise ConnectionError, which no decompressor raises."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._file.read(size)
        except Exception as error:  # The errors of gcsfs have no common base class.
            raise ConnectionError(
                f"Reading {PREFIX}{self._file.path} failed ({type(error).__name__}: {error})."
            ) from error


def open_object(path: Path) -> Any:
    """Open an object for mostly sequential binary reads. Only the last 8 blocks are cached."""
    file = get_filesystem().open(
        str(path), block_size=2**23, cache_type="blockcache", cache_options={"maxblocks": 8}
    )
    return _ObjectReader(file)
