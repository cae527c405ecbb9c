"""Content digests of files and arrays, for cache keys that ignore paths and timestamps."""

import contextlib
import hashlib
import json
import os
import stat
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from gan_core.runtime import thread_pool
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage import cache, gcs
from gan_core.storage.paths import PathLike, compute_cache_key, get_cache_directory, write_text

UNREADABLE = "unreadable"
# A file can change twice within one tick of its timestamps, which on FAT lasts 2 seconds.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of a local file, without memoization."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_tree_digest(tree: object) -> str:
    """Return the SHA-256 digest of the keys, dtypes, shapes and values of a pytree of arrays."""
    digest = hashlib.sha256()
    for key_path, leaf in jax.tree.leaves_with_path(tree):
        array = np.ascontiguousarray(leaf)
        key = jax.tree_util.keystr(key_path, simple=True, separator="/")
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(array.view(np.uint8).data)
    return digest.hexdigest()


def get_file_digests(paths: Sequence[PathLike]) -> list[str]:
    """Return a digest of each file's content, in the order of `paths`.

    Args:
        paths: Local files and gs:// objects. Pass a dataset's files in one call.

    Returns:
        For a local file, its SHA-256 digest, which is memoized in the cache until the file's size,
        mtime, ctime or inode changes. For an object, its size and stored checksum. For a path that
        is missing, is no regular file or lacks read permission, `UNREADABLE`, so that the caller
        reports it when it reads the file.
    """
    names = [os.fspath(path) for path in paths]
    urls = [name for name in names if gcs.is_gcs_path(name)]
    digests = _get_local_digests([name for name in names if not gcs.is_gcs_path(name)])
    for url, (size, checksum) in gcs.get_fingerprints(urls).items():
        digests[url] = f"{size}:{checksum}"
    return [digests.get(name, UNREADABLE) for name in names]


def _get_local_digests(names: Sequence[str]) -> dict[str, str]:
    """Return the digests of the readable files among `names`."""
    if not names:
        return {}
    # Files in one call share a memo, so that a warm call reads a single file.
    prefix = Path(os.path.commonprefix([min(names), max(names)]))  # noqa: RUF071
    memo_path = (
        get_cache_directory("digests") / f"{compute_cache_key(str(prefix.absolute()))[:32]}.json"
    )
    cache.pin_entry(memo_path)
    memo = _read_memo(memo_path)
    newest_stable_ns = time.time_ns() - _TIMESTAMP_RESOLUTION_NS

    digests, metadata_keys, stable_names = {}, {}, set()
    for name in names:
        try:
            status = os.stat(name)  # noqa: PTH116 (a Path per file doubles the time)
        except OSError:
            continue
        if not stat.S_ISREG(status.st_mode):
            continue
        key = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"
        if (entry := memo.get(name)) and entry[0] == key:
            digests[name] = entry[1]
            continue
        metadata_keys[name] = key
        if status.st_ctime_ns < newest_stable_ns:
            stable_names.add(name)

    results = thread_pool.submit_in_order(
        lambda name: compute_file_digest(Path(name)), metadata_keys
    )
    for name, future in create_progress_bar(
        results, total=len(metadata_keys), desc="Hashing the files"
    ):
        with contextlib.suppress(PermissionError, FileNotFoundError):
            digests[name] = future.result()
    updates = {name: [metadata_keys[name], digests[name]] for name in stable_names & digests.keys()}
    if updates:
        with contextlib.suppress(OSError):  # Without the memo, the next call is only slower.
            write_text(memo_path, json.dumps(memo | updates))
    return digests


def _read_memo(path: Path) -> dict[str, list[str]]:
    """Return file name → [metadata key, digest], which is empty if `path` is missing or corrupt."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
