"""Synthetic datasets as zip archives in the cache."""

import zipfile
from collections.abc import Callable
from pathlib import Path

from gan_core.storage import cache
from gan_core.storage.paths import get_cache_directory, write_atomically


def get_cached_archive(name: str, write_members: Callable[[zipfile.ZipFile], None]) -> Path:
    """Return the path of an archive, which `write_members` fills if it is missing or corrupt.

    Args:
        name: The file name, which must determine the content.
        write_members: Adds the dataset's files to an empty archive.
    """
    path = get_cache_directory("drawn") / name
    cache.pin_entry(path)
    if not _is_intact(path):
        with (
            cache.create_entry(path),
            write_atomically(path) as temporary_path,
            zipfile.ZipFile(temporary_path, "w") as archive,
        ):
            write_members(archive)
    return path


def _is_intact(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile):
        return False
