"""Local and Cloud Storage paths, cache locations, and atomic file operations."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gan_core.errors import require
from gan_core.storage import cache, gcs
from gan_core.storage.zip_paths import split_zip_path

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Parse a user's path: a local path, in which ~ is expanded, or gs://BUCKET/NAME.

    Raises:
        InputError: The path is in a bucket that cannot be listed.
    """
    return gcs.to_gcs_path(os.fspath(path)) if gcs.is_gcs_path(path) else Path(path).expanduser()


def to_absolute_path(path: Path) -> Path:
    """Resolve a local `path`, including symbolic links. A gs:// path is returned unchanged."""
    return path if gcs.is_gcs_path(path) else path.resolve()


def is_directory_name(name: PathLike) -> bool:
    """Return whether the output `name` denotes a directory rather than a file."""
    path = as_path(name)
    return os.fspath(name).endswith("/") or not path.suffix or path.is_dir()


def is_path_available(stored_path: str) -> bool:
    """Return whether a path from a model's config exists, possibly inside a zip file.

    A relative path is never available. An export stores only the last component of each path,
    which could match an unrelated file.
    """
    if not (gcs.is_gcs_path(stored_path) or Path(stored_path).is_absolute()):
        return False
    return as_path(stored_path).exists() or split_zip_path(as_path(stored_path)) is not None


def get_file_size(path: Path) -> int:
    """Return the size in bytes of a local file or a bucket's object."""
    return gcs.get_fingerprint(path)[0] if gcs.is_gcs_path(path) else path.stat().st_size


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of the local cache, creating it if necessary.

    The cache is $GAN_CONTROLS_CACHE, or else gan-controls in $XDG_CACHE_HOME or ~/.cache.
    """
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gan-controls"
    root = Path(os.environ.get("GAN_CONTROLS_CACHE") or default_root)
    directory = root.expanduser().absolute() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_bucket_cache_directory(name: str) -> Path | None:
    """Return the subdirectory `name` of $GAN_CONTROLS_BUCKET_CACHE, or None if that is unset.

    Raises:
        InputError: The variable is not a gs:// URL, or its bucket cannot be listed.
    """
    if not (url := os.environ.get("GAN_CONTROLS_BUCKET_CACHE")):
        return None
    require(
        gcs.is_gcs_path(url),
        f"GAN_CONTROLS_BUCKET_CACHE={url} must have the form gs://BUCKET/NAME. For a local "
        "directory, set GAN_CONTROLS_CACHE.",
    )
    return as_path(url) / name


def compute_cache_key(identity: object) -> str:
    """Return the hexadecimal SHA-256 digest of `ascii(identity)`."""
    return hashlib.sha256(ascii(identity).encode()).hexdigest()


def fetch_to_local(name: PathLike) -> Path:
    """Return `as_path(name)`, or a cached local copy if `name` is a file in a bucket.

    The file is downloaded again only if the object has changed or the copy has the wrong size.
    """
    path = as_path(name)
    if not (gcs.is_gcs_path(path) and path.is_file()):
        return path
    size, checksum = gcs.get_fingerprint(path)
    entry = get_cache_directory("fetched") / compute_cache_key((str(path), size, checksum))[:16]
    cache.pin_entry(entry)
    local_path = entry / path.name
    if not local_path.exists() or local_path.stat().st_size != size:
        with cache.create_entry(entry):
            entry.mkdir(exist_ok=True)
            with write_atomically(local_path) as temporary_path:
                gcs.get_filesystem().get_file(str(path), str(temporary_path))
    return local_path


def prepare_output_path(path: PathLike, suffixes: tuple[str, ...]) -> Path:
    """Validate an output file's path before any long computation, and create its parent.

    Args:
        path: A local path or a gs:// URL.
        suffixes: The allowed suffixes, in lowercase.

    Returns:
        The parsed path.

    Raises:
        InputError: `path` is a directory, has another suffix, or its parent is not writable.
    """
    path = as_path(path)
    require(not path.is_dir(), f"{path} is a directory. Give a file name.")
    require(path.suffix.lower() in suffixes, f"{path} must end in {' or '.join(suffixes)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    is_writable = gcs.is_gcs_path(path) or os.access(path.parent, os.W_OK)
    require(is_writable, f"{path} is in a directory that cannot be written to.")
    return path


def move_file(source: Path, target: Path) -> None:
    """Atomically replace `target` with a local file: by a rename, or in a bucket by an upload."""
    if not gcs.is_gcs_path(target):
        source.replace(target)
        return
    try:
        gcs.get_filesystem().put_file(str(source), str(target))
    except Exception as error:  # The errors of gcsfs have no common base class.
        raise OSError(f"Uploading {target} failed ({type(error).__name__}: {error}).") from error
    source.unlink()


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file atomically replaces `path` if the block succeeds."""
    directory = Path(tempfile.gettempdir()) if gcs.is_gcs_path(path) else path.parent
    temporary_path = directory / f".{secrets.token_hex(4)}.{path.name}"
    try:
        yield temporary_path
        move_file(temporary_path, path)
    except OSError as error:
        # A failed write() names no file, and the temporary name means nothing to the user.
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Atomically write `content` to a local file or a bucket's object."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Atomically write `text` as UTF-8 to a local file or a bucket's object."""
    write_bytes(path, text.encode())


def read_json_lines(path: Path) -> list[Any]:
    """Read a JSON Lines file of objects, skipping lines that a killed process left truncated."""
    return [json.loads(line) for line in path.read_text().splitlines() if line.endswith("}")]


def copy_directory(source: Path, target: Path) -> None:
    """Recursively copy `source` to `target`. Both are local, or both are gs:// paths."""
    if not gcs.is_gcs_path(source):
        shutil.copytree(source, target)
        return
    for name in gcs.list_objects(source):
        gcs.get_filesystem().cp_file(str(source / name), str(target / name))


def remove_directory(directory: Path) -> None:
    """Recursively delete `directory`, if it exists. Errors on a local disk are ignored."""
    if not gcs.is_gcs_path(directory):
        shutil.rmtree(directory, ignore_errors=True)
        return
    for name in gcs.list_objects(directory):
        gcs.get_filesystem().rm_file(str(directory / name))


def move_directory(source: Path, target: Path) -> None:
    """Move `source` to `target`. Both are local, or both are gs:// paths.

    A local move is atomic. A bucket has no directories, so every object is copied before the
    originals are deleted.
    """
    if gcs.is_gcs_path(source):
        copy_directory(source, target)
        remove_directory(source)
    else:
        source.rename(target)
