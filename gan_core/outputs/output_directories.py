"""Output directories, in which a manifest lists the files that a command may replace or delete."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from gan_core.errors import InputError, require
from gan_core.outputs import output_files
from gan_core.runtime import thread_pool
from gan_core.storage import gcs, paths
from gan_core.storage.paths import PathLike

_Entry = tuple[str, str | None]  # a file's relative name and its SHA-256


def _is_contained(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _read_manifest(path: Path) -> tuple[str | None, set[_Entry]]:
    """Return a manifest's request key and entries. A missing manifest has neither."""
    if not path.exists():
        return None, set()
    try:
        header, *rows = map(json.loads, path.read_bytes().splitlines())
        entries = {(row["name"], row["sha256"]) for row in rows if _is_contained(row["name"])}
        return header["request_key"], entries
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"The manifest {path} is corrupt. Delete it and the earlier outputs beside it, or "
            "choose another directory."
        ) from None


def _write_manifest(path: Path, request_key: str | None, entries: Iterable[_Entry]) -> None:
    with paths.write_atomically(path) as temporary_path, temporary_path.open("w") as file:
        print(json.dumps({"request_key": request_key}), file=file)
        for name, digest in entries:
            print(json.dumps({"name": name, "sha256": digest}), file=file)


def _map_names[T](function: Callable[[str], T], names: Iterable[str]) -> Iterator[tuple[str, T]]:
    """Yield each name with its result. Threads hide a bucket's latency."""
    return (
        (name, future.result()) for name, future in thread_pool.submit_in_order(function, names)
    )


def _compute_entries(directory: Path, names: Iterable[str]) -> Iterator[_Entry]:
    return _map_names(lambda name: output_files.find_file_digest(directory / name), names)


@dataclasses.dataclass(frozen=True)
class OutputDirectory:
    """A directory that receives a set of files, which replaces the same owner's previous set.

    A file that the manifest does not list, or that has changed since, is never replaced or deleted.

    Attributes:
        path: A local directory or a gs:// prefix, which need not exist.
        owner: Names the manifest, so that one command does not delete another's files.
        overwrite: Whether the previous set may be replaced by any other.
        request_key: Identifies the request. An equal key may rewrite the previous set's files
            without `overwrite`. None equals no key.
        inputs: The files and dataset directories that the command reads.
    """

    path: Path
    owner: str
    overwrite: bool = False
    request_key: str | None = None
    inputs: Sequence[PathLike] = ()

    @property
    def _manifest_path(self) -> Path:
        return self.path / f".gan-controls-{self.owner}.jsonl"

    def check(self, names: Sequence[str]) -> None:
        """Check, before any long work, that files with these relative `names` may be written.

        Raises:
            InputError: Writing them would lose a file, or the directory is not writable.
        """
        self._plan_replacement(names)

    @contextlib.contextmanager
    def stage(self, names: Sequence[str]) -> Iterator[Path]:
        """Yield a staging directory in which to write `names`, and commit them if that succeeds.

        Raises:
            InputError: As `check`, before or after the block. The directory is unchanged.
        """
        self.check(names)
        is_new = not gcs.is_gcs_path(self.path) and not self.path.exists()
        if is_new:
            self.path.mkdir(parents=True)
        try:
            with output_files.create_staging_directory(self.path) as staging:
                _create_parents(staging, names)
                yield staging
                self._commit(staging, names)
        finally:
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    def _plan_replacement(self, names: Sequence[str]) -> tuple[list[_Entry], set[str]]:
        """Return the previous set's unmodified entries, and those of its names not in `names`."""
        self._check_directory()
        previous_key, listed = _read_manifest(self._manifest_path)
        current = _compute_entries(self.path, {name for name, _ in listed})
        owned = dict(entry for entry in current if entry[1] and entry in listed)
        self._check_protected(names, owned)
        is_occupied = self._create_occupancy_test()
        for name in names:
            require(
                name in owned or not is_occupied(name),
                f"{self.path / name} exists, and is not an unmodified output of this command, so "
                "even --overwrite keeps it. Move or delete it, or choose another directory.",
            )
        stale_names = set(owned).difference(names)
        is_rerun = self.request_key is not None and self.request_key == previous_key
        require(
            self.overwrite or not owned or (is_rerun and not stale_names),
            f"{self.path} contains the output of an earlier command ({len(owned):,} files). Add "
            "--overwrite to replace it, or choose another directory.",
        )
        return list(owned.items()), stale_names

    def _check_directory(self) -> None:
        require(not self.path.is_file(), f"{self.path} is a file. Give a directory.")
        output_files.check_outside_runs(self.path)
        if not gcs.is_gcs_path(self.path):
            ancestors = (self.path, *self.path.absolute().parents)
            nearest = next(path for path in ancestors if path.exists())
            require(
                nearest.is_dir() and os.access(nearest, os.W_OK),
                f"Cannot write to {self.path}: {nearest} is not a writable directory.",
            )

    def _check_protected(self, names: Sequence[str], owned_names: Iterable[str]) -> None:
        """Refuse to write or delete a run's file or an input, or to write outside the directory."""
        # Resolving every file against every input would take seconds for a large set.
        root = paths.to_absolute_path(self.path)
        input_paths = [paths.to_absolute_path(paths.as_path(path)) for path in self.inputs]
        overlapping_inputs = [
            path for path in input_paths if path.is_relative_to(root) or root.is_relative_to(path)
        ]
        for name in itertools.chain(names, owned_names):
            require(_is_contained(name), f"The output name {name!r} is outside {self.path}.")
            output_files.check_outside_runs(self.path / name, root=self.path)
            output_files.check_outside_inputs(self.path / name, overlapping_inputs)

    def _create_occupancy_test(self) -> Callable[[str], bool]:
        if gcs.is_gcs_path(self.path):  # One listing, instead of a request for each name.
            listing = gcs.list_objects(self.path)
            return lambda name: name in listing
        return lambda name: output_files.is_occupied(self.path / name)

    def _commit(self, staging: Path, names: Sequence[str]) -> None:
        # The user may have added or edited files while the new ones were computed.
        previous, stale_names = self._plan_replacement(names)
        interim_manifest, final_manifest = staging / ".interim", staging / ".final"
        # The interim manifest lists both sets, so that a rerun can finish an interrupted commit.
        all_entries = itertools.chain(previous, _compute_entries(staging, names))
        _write_manifest(interim_manifest, None if previous else self.request_key, all_entries)
        _write_manifest(final_manifest, self.request_key, _compute_entries(staging, names))
        if not gcs.is_gcs_path(self.path):
            _create_parents(self.path, names)
        paths.move_file(interim_manifest, self._manifest_path)
        for _ in _map_names(lambda name: paths.move_file(staging / name, self.path / name), names):
            pass
        for name in stale_names:
            (self.path / name).unlink()
        paths.move_file(final_manifest, self._manifest_path)


def _create_parents(directory: Path, names: Iterable[str]) -> None:
    for parent in {name.rpartition("/")[0] for name in names}:
        (directory / parent).mkdir(parents=True, exist_ok=True)
