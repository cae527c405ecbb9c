"""Images from an LMDB: GIRAFFE HD's, keyed "{size}-{index}", or LSUN's, with any keys."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import lmdb

from gan_core.data.images.file_sources import Entry, Source
from gan_core.errors import InputError, require
from gan_core.runtime.fingerprints import get_file_digests


def open_lmdb_source(data_file: Path, size: int) -> Source:
    """Return the images of an LMDB.

    Args:
        data_file: The database's file, usually data.mdb.
        size: The image size, which selects among the sizes that a GIRAFFE HD LMDB stores.

    Raises:
        InputError: The database is truncated or corrupt.
    """

    @contextlib.contextmanager
    def begin_transaction() -> Iterator[lmdb.Transaction]:
        try:
            with lmdb.open(str(data_file), subdir=False, readonly=True, lock=False) as database:
                # The file is memory-mapped, so reading a page past its end would kill the process.
                required_bytes = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
                require(data_file.stat().st_size >= required_bytes, f"{data_file} is truncated.")
                with database.begin() as transaction:
                    yield transaction
        except lmdb.Error as error:
            raise InputError(f"{data_file} cannot be read as an LMDB ({error}).") from None

    with begin_transaction() as transaction:
        keys = [bytes(key) for key in transaction.cursor().iternext(values=False)]
    has_size_keys = b"length" in keys
    if has_size_keys:
        keys = _select_keys_by_size(keys, size)

    def iterate_entries() -> Iterator[Entry]:
        with begin_transaction() as transaction:
            for key in keys:
                name = key.decode(errors="backslashreplace")
                yield name, functools.partial(bytes, transaction.get(key, b""))

    kind = "GIRAFFE HD LMDB" if has_size_keys else "LSUN LMDB"
    return Source(kind, len(keys), iterate_entries, lambda: get_file_digests([data_file])[0])


def _select_keys_by_size(keys: list[bytes], size: int) -> list[bytes]:
    """Return the keys of the smallest stored size that is at least `size`, or of the largest."""
    matches = filter(None, (re.fullmatch(rb"(\d+)-(\d+)", key) for key in keys))
    parsed_keys = sorted((int(match[1]), int(match[2]), match[0]) for match in matches)
    sizes = sorted({stored_size for stored_size, _, _ in parsed_keys})
    best_size = next(
        (stored_size for stored_size in sizes if stored_size >= size), max(sizes, default=0)
    )
    return [key for stored_size, _, key in parsed_keys if stored_size == best_size]
