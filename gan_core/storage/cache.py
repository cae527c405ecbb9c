"""The size limit of the local cache: pinning, least-recently-used eviction, and a full disk.

An entry is a file or a directory at ROOT/CATEGORY/NAME, and its mtime is the time of its last use.
A process pins an entry with a shared POSIX lock on one byte of ROOT/.pins, which the kernel
releases when the process ends. Eviction needs the exclusive lock on that byte.
"""

import contextlib
import errno
import fcntl
import hashlib
import math
import os
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gan_core.errors import InputError, require

DEFAULT_LIMIT_BYTES = 100 * 10**9
DEFAULT_DISK_FRACTION = 0.25
# Only these names are evicted: $GAN_CONTROLS_CACHE may contain a user's own datasets/ directory.
_ENTRY_PATTERNS = {
    "datasets": r".+-(jpeg|png)-[0-9a-f]{16}(\.lock|\.download)?",
    "digests": r"[0-9a-f]{32}\.json",
    "drawn": r"(trucks-[0-9a-f]{12}|landscapes-\d+-\d+-\d+x\d+)\.zip",
    "edit_scores": r"[0-9a-f]{64}-\d+\.jsonl",
    "features": r"[0-9a-f]{64}\.(f32|tmp)",
    "fetched": r"[0-9a-f]{16}",
    "surveys": r"[0-9a-f]{64}\.json",
}
_FULL_DISK_MESSAGES = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))

# POSIX locks do not exclude the process that holds them, so it tracks its own pins.
_pins: set[tuple[Path, int]] = set()
# These stay open, because closing any descriptor of a file releases the process's locks on it.
_descriptors: dict[Path, int] = {}
_thread_lock = threading.Lock()


class _Entry(NamedTuple):
    last_use_ns: int
    byte_count: int
    path: Path


def pin_entry(path: Path) -> None:
    """Record a use of the entry `path`, and prevent its eviction until this process ends.

    Call this before testing whether the entry exists.
    """
    # Where the lock cannot be taken (a read-only cache, no lock support), eviction fails as well.
    with _thread_lock, contextlib.suppress(OSError):
        _pins.add((path.parent, _get_lock_offset(path)))
        _set_lock(path, fcntl.LOCK_SH)
        os.utime(path)


@contextlib.contextmanager
def create_entry(path: Path) -> Iterator[None]:
    """Pin the entry `path`, which the body writes, and enforce the size limit before and after.

    Raises:
        InputError: The disk is full, or $GAN_CONTROLS_CACHE_GB is invalid.
    """
    root = path.parents[1]
    pin_entry(path)
    evict_entries(root)
    with translate_full_disk(root):
        yield
    evict_entries(root)


@contextlib.contextmanager
def translate_full_disk(root: Path) -> Iterator[None]:
    """Raise an `InputError` that names the cache directory `root` in place of a full disk."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # ArrayRecord raises RuntimeError, without an errno.
        cause = next((message for message in _FULL_DISK_MESSAGES if message in str(error)), None)
        if cause is None:
            raise
        raise InputError(
            f"The cache in {root} cannot be written ({cause}). Free disk space, lower "
            "GAN_CONTROLS_CACHE_GB, or move the cache to a larger disk with "
            "GAN_CONTROLS_CACHE=DIRECTORY. Then rerun the command."
        ) from None


def get_limit_bytes(root: Path) -> float:
    """Return the size limit of the cache directory `root`.

    Raises:
        InputError: $GAN_CONTROLS_CACHE_GB is not a non-negative number.
    """
    if not (text := os.environ.get("GAN_CONTROLS_CACHE_GB")):
        return min(DEFAULT_LIMIT_BYTES, DEFAULT_DISK_FRACTION * shutil.disk_usage(root).total)
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    require(
        gigabytes >= 0,
        f"GAN_CONTROLS_CACHE_GB={text} must be a number of gigabytes, such as 50, or inf.",
    )
    return gigabytes * 10**9


def evict_entries(root: Path) -> None:
    """Delete the least recently used entries of `root` until it is within its size limit.

    Pinned entries stay. So does the last used one of each category, or else a dataset that alone
    exceeds the limit would be prepared again after every evaluation.
    """
    entries = sorted(_list_entries(root))
    excess_bytes = sum(entry.byte_count for entry in entries) - get_limit_bytes(root)
    last_used = {entry.path.parent: entry for entry in entries if entry.byte_count}
    for entry in entries:
        if excess_bytes <= 0:
            break
        if entry not in last_used.values() and _remove_unless_pinned(entry.path):
            excess_bytes -= entry.byte_count


def _list_entries(root: Path) -> Iterator[_Entry]:
    for category, pattern in _ENTRY_PATTERNS.items():
        for path in (root / category).glob("*"):
            if not re.fullmatch(pattern, path.name):
                continue
            with contextlib.suppress(OSError):  # Another process is deleting it.
                files = path.iterdir() if path.is_dir() else [path]
                byte_count = sum(file.stat().st_size for file in files)
                yield _Entry(path.stat().st_mtime_ns, byte_count, path)


def _remove_unless_pinned(path: Path) -> bool:
    with _thread_lock, contextlib.ExitStack() as stack:
        if (path.parent, _get_lock_offset(path)) in _pins:
            return False
        try:
            _set_lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(_set_lock, path, fcntl.LOCK_UN)
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError:  # Another process has pinned it, or it belongs to another user.
            return False
    return True


def _get_lock_offset(path: Path) -> int:
    """Return the byte that `path` shares with its auxiliary files, such as NAME.lock."""
    key = f"{path.parent.name}/{path.name.partition('.')[0]}"
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])


def _set_lock(path: Path, operation: int) -> None:
    lock_path = path.parents[1] / ".pins"
    if lock_path not in _descriptors or not os.fstat(_descriptors[lock_path]).st_nlink:
        _descriptors[lock_path] = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
    fcntl.lockf(_descriptors[lock_path], operation, 1, _get_lock_offset(path))
