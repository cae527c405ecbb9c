"""Files as named bytes in a fixed order: from a file, a directory, a zip or a directory in one."""

import dataclasses
import functools
import itertools
import os
import posixpath
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from gan_core.data.images.decoding import ARRAY_SUFFIX, SUFFIXES
from gan_core.errors import InputError, require
from gan_core.runtime.fingerprints import get_file_digests
from gan_core.storage import gcs
from gan_core.storage.paths import compute_cache_key, get_file_size
from gan_core.storage.zip_paths import split_zip_path

MAX_FILE_BYTES = 2**30
MAX_EXPANSION = 100  # The limit on the ratio of the unpacked size to the compressed size.
# `MAX_EXPANSION` applies only to a member or a zip that unpacks to more than these sizes.
_UNCHECKED_MEMBER_BYTES, _UNCHECKED_ZIP_BYTES = 2**28, 2**37
_HIDDEN_NAME = re.compile(r"(?:^|/)(?:\.|(?:__MACOSX|@eaDir|\$RECYCLE\.BIN)(?:/|$))")
_DECOMPRESSION_READ_SIZE = 128  # bytes, which bzip2 expands to at most 0.2 GB

Entry = tuple[str, Callable[[], bytes]]  # a file's name, and a thread-safe function that reads it


@dataclasses.dataclass(frozen=True)
class Source:
    """A sequence of encoded images in a fixed order.

    Attributes:
        kind: The container's format, such as "zip".
        count: The number of images.
        entries: Returns a new iterable over the images.
        compute_fingerprint: Returns a digest of the content, independent of its location and of
            file metadata.
    """

    kind: str
    count: int
    entries: Callable[[], Iterable[Entry]]
    compute_fingerprint: Callable[[], str]

    def select_entries(self, indices: Iterable[int]) -> "Source":
        """Return a source with only the entries at `indices`, in their original order."""
        index_set = set(indices)

        def iterate_entries() -> Iterator[Entry]:
            return (entry for index, entry in enumerate(self.entries()) if index in index_set)

        return dataclasses.replace(self, count=len(index_set), entries=iterate_entries)


def get_evenly_spaced_indices(total_count: int, max_count: int | None) -> list[int]:
    """Return at most `max_count` evenly spaced indices below `total_count`. None or 0 means all."""
    count = min(max_count or total_count, total_count)
    return [index * total_count // count for index in range(count)]


@dataclasses.dataclass(frozen=True, eq=False)
class FileTree:
    """The files below a path that are not hidden."""

    kind: str  # "file", "folder" or "zip"
    directory: str  # the path that the names are relative to
    readers: Mapping[str, Callable[[], bytes]]  # by name, sorted
    get_digests: Callable[[Sequence[str]], Sequence[str]]  # of the content of the named files

    def get_image_names(self, *, arrays: bool = False) -> list[str]:
        """Return the names of the image files, with .npy files if `arrays` or if there are none."""
        extensions = {name: posixpath.splitext(name)[1].lower() for name in self.readers}
        has_images = not SUFFIXES.isdisjoint(extensions.values())
        accepted = SUFFIXES if has_images and not arrays else SUFFIXES | {ARRAY_SUFFIX}
        return [name for name, extension in extensions.items() if extension in accepted]

    def compute_fingerprint(self, names: Sequence[str]) -> str:
        """Return a digest of `names` and of those files' content."""
        return compute_cache_key((list(names), list(self.get_digests(names))))

    def to_source(self, names: Sequence[str]) -> Source:
        """Return the files `names` as a source."""
        return Source(
            self.kind,
            len(names),
            lambda: ((name, self.readers[name]) for name in names),
            functools.partial(self.compute_fingerprint, names),
        )


def _sort_visible_names(names: Iterable[str]) -> list[str]:
    """Sort by composed characters, because macOS stores accents apart from their letters."""
    visible_names = itertools.filterfalse(_HIDDEN_NAME.search, names)
    return sorted(sorted(visible_names), key=functools.partial(unicodedata.normalize, "NFC"))


def _check_file_size(byte_count: int) -> None:
    require(
        byte_count <= MAX_FILE_BYTES, f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB"
    )


def _read_file(path: Path) -> bytes:
    if gcs.is_gcs_path(path):
        data = gcs.get_filesystem().cat_file(str(path), start=0, end=MAX_FILE_BYTES + 1)
        _check_file_size(len(data))
        return data
    require(path.is_file(), "it is a dangling symlink, or not a regular file")
    _check_file_size(path.stat().st_size)
    require(os.access(path, os.R_OK), "there is no permission to read it")
    return path.read_bytes()


def _walk_directory(directory: Path, prefix: str, visited: set[Path]) -> Iterator[str]:
    """Yield the files' names after `prefix`. Linked directories are followed, once each."""
    visited.add(directory.resolve())
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: (entry.is_symlink(), entry.name))
    for entry in entries:
        if not entry.is_dir():
            yield prefix + entry.name
        elif not _HIDDEN_NAME.search(entry.name) and Path(entry).resolve() not in visited:
            yield from _walk_directory(Path(entry), f"{prefix}{entry.name}/", visited)


def _create_directory_tree(kind: str, directory: Path, names: Iterable[str]) -> FileTree:
    def read(name: str) -> bytes:
        return _read_file(directory / name)

    return FileTree(
        kind,
        str(directory),
        {name: functools.partial(read, name) for name in names},
        lambda names: get_file_digests([f"{directory}/{name}" for name in names]),
    )


def open_file_source(path: Path) -> Source:
    """Return a source whose only entry is the file `path`."""
    return _create_directory_tree("file", path.parent, [path.name]).to_source([path.name])


def _list_zip_members(path: Path) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    try:
        archive = zipfile.ZipFile(gcs.open_object(path) if gcs.is_gcs_path(path) else path)
    except zipfile.BadZipFile:
        raise InputError(f"{path} is not a complete zip file. It may be truncated.") from None
    members = archive.infolist()
    unpacked_bytes = sum(member.file_size for member in members)
    require(
        unpacked_bytes <= _UNCHECKED_ZIP_BYTES
        or unpacked_bytes <= MAX_EXPANSION * get_file_size(path),
        f"{path} unpacks to {unpacked_bytes >> 30:,} GiB, over {MAX_EXPANSION} times its size. "
        "If that is expected, unpack it yourself.",
    )
    return archive, {
        posixpath.normpath(name).lstrip("/"): member
        for member in members
        if not (name := member.filename.replace("\\", "/")).endswith("/")
    }


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    _check_file_size(member.file_size)
    require(
        member.file_size <= max(_UNCHECKED_MEMBER_BYTES, MAX_EXPANSION * member.compress_size),
        f"it unpacks to {member.file_size >> 20} MiB, over {MAX_EXPANSION} times its size",
    )
    try:
        with archive.open(member) as file:
            if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                return file.read(member.file_size + 1)
            # With bzip2 and LZMA, zipfile unpacks all that it reads, whatever size is declared.
            file.MIN_READ_SIZE = _DECOMPRESSION_READ_SIZE  # type: ignore[attr-defined]
            return b"".join(iter(lambda: file.read(_DECOMPRESSION_READ_SIZE), b""))
    except (ConnectionError, MemoryError):  # These must not be cached as a corrupt file.
        raise
    except Exception as error:  # Each decompressor has its own errors.
        raise InputError(f"it cannot be unpacked ({error})") from None


def _open_zip_tree(archive_path: Path, inner_path: str) -> FileTree:
    archive, members = _list_zip_members(archive_path)
    is_file = inner_path in members
    inner_directory = posixpath.dirname(inner_path) if is_file else inner_path
    prefix = posixpath.join(inner_directory, "")
    names = _sort_visible_names(
        name.removeprefix(prefix)
        for name in ([inner_path] if is_file else members)
        if name.startswith(prefix)
    )

    def get_digests(names: Sequence[str]) -> list[str]:
        # The members' stored CRCs would not distinguish a corrupt copy from a complete one.
        (archive_digest,) = get_file_digests([archive_path])
        return [f"{archive_digest}/{prefix}"] * len(names)

    return FileTree(
        "file" if is_file else "zip",
        f"{archive_path}/{prefix}".rstrip("/"),
        {name: functools.partial(_read_member, archive, members[prefix + name]) for name in names},
        get_digests,
    )


def open_tree(path: Path) -> FileTree:
    """List a file, a directory, a zip, or a path inside a zip such as data.zip/train.

    Raises:
        InputError: The zip is corrupt or over the size limits.
    """
    if zip_path := split_zip_path(path):
        return _open_zip_tree(*zip_path)
    if not path.is_dir():
        return _create_directory_tree("file", path.parent, [path.name])
    names = gcs.list_objects(path) if gcs.is_gcs_path(path) else _walk_directory(path, "", set())
    return _create_directory_tree("folder", path, _sort_visible_names(names))


def is_existing_path(path: Path) -> bool:
    """Return whether `path` exists, which may be inside a zip."""
    zip_path = split_zip_path(path)
    return bool(_open_zip_tree(*zip_path).readers) if zip_path and zip_path[1] else path.exists()
