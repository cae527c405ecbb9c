"""Mutual exclusion for a run directory: a file lock on a disk, or a lease in a bucket."""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from gan_core.errors import InputError, require
from gan_core.storage import gcs

RENEWAL_SECONDS = 10.0

VerifyLockFn = Callable[[], None]  # Raises `InputError` if another process has taken the lock.


@contextlib.contextmanager
def acquire_lock(directory: Path) -> Iterator[VerifyLockFn]:
    """Lock `directory` for this process, and yield a function that verifies the lock.

    Raises:
        InputError: If another live process has the lock.
    """
    path = directory / ".lock"
    busy_message = f"Another process is training in {directory}."
    if gcs.is_gcs_path(directory):
        with _acquire_lease(path, busy_message) as verify_lease:
            yield verify_lease
        return
    try:
        file_lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(busy_message) from None
    with file_lock:
        yield lambda: None


@contextlib.contextmanager
def _acquire_lease(path: Path, busy_message: str) -> Iterator[VerifyLockFn]:
    """Acquire the lease file `path`, which its owner rewrites every `RENEWAL_SECONDS`.

    A lease whose content stops changing has expired, so the processes need no common clock.
    """
    filesystem = gcs.get_filesystem()
    owner_token = secrets.token_hex(8).encode()
    released = threading.Event()

    def read_lease() -> bytes:
        return filesystem.cat_file(str(path)) if path.exists() else b""

    def verify_lease() -> None:
        require(read_lease().startswith(owner_token), busy_message)

    def renew_lease() -> None:
        for renewal_index in itertools.count():
            if released.wait(RENEWAL_SECONDS):
                return
            # Each checkpoint save verifies the lease and reports a failure.
            with contextlib.suppress(Exception):
                verify_lease()
                filesystem.pipe_file(str(path), b"%s %d" % (owner_token, renewal_index))

    if existing_lease := read_lease():
        print("The run directory is locked. Waiting to see if its lease is renewed.", flush=True)
        time.sleep(3 * RENEWAL_SECONDS)
        require(read_lease() in (existing_lease, b""), busy_message)
    filesystem.pipe_file(str(path), owner_token)
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield verify_lease
    finally:
        released.set()
        renewal_thread.join()
        if read_lease().startswith(owner_token):
            path.unlink()
