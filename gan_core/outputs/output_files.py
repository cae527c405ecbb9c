"""Which files a command may replace, and how it writes several of them as one transaction.

Without `overwrite`, an output replaces only a file with a valid marker. It never replaces an input
of the command, or a file of a training run. `gan_core.outputs.output_directories` adds manifests.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from gan_core import media
from gan_core.checkpoint import formats
from gan_core.errors import InputError, require
from gan_core.runtime import fingerprints
from gan_core.storage import gcs, markers, paths
from gan_core.storage.paths import PathLike

# The top-level entries that training writes. Some file systems ignore letter case.
_RUN_ENTRY = re.compile(
    r"config\.json|score\.json|parameters\.txt|turntable\.gif|(metrics|scores|warnings)\.jsonl"
    r"|checkpoints|samples|tensorboard|profile|best|(best|damaged)_\w+_\d+|\.best_\w+|\.lock",
    re.IGNORECASE,
)
# A search, unlike parsing, also recognizes a truncated header.
_RUN_HEADER = re.compile(rf'"format"\s*:\s*"{formats.FORMAT}"'.encode())


def _is_run_directory(directory: Path) -> bool:
    config_path = directory / "config.json"
    return config_path.is_file() and bool(_RUN_HEADER.search(config_path.read_bytes()))


def check_outside_runs(path: Path, root: Path | None = None) -> None:
    """Raise `InputError` if `path` is, or is inside, an entry that a training run writes.

    Args:
        path: A file or directory, which need not exist.
        root: An ancestor of `path` that is already checked. Only entries below it are examined.
    """
    # Either the run directory or one of its entries can be a symbolic link.
    is_literal = root is not None or gcs.is_gcs_path(path)
    for candidate in [path] if is_literal else [Path(os.path.normpath(path)), path.resolve()]:
        for entry in (candidate, *candidate.parents):
            if entry == root:
                break
            if _RUN_ENTRY.fullmatch(entry.name) and _is_run_directory(entry.parent):
                raise InputError(
                    f"{path} belongs to the training run in {entry.parent}. Choose another path."
                )


def check_outside_inputs(path: Path, inputs: Iterable[PathLike]) -> None:
    """Raise `InputError` if `path` is an input, or an image inside an input dataset's directory."""
    is_image = path.suffix.lower() in media.STILL_SUFFIXES + media.VIDEO_SUFFIXES
    for input_path in map(paths.as_path, inputs):
        require(
            not _is_same_file(path, input_path),
            f"{path} is an input of this command, and would be overwritten. Choose another path.",
        )
        require(
            not (
                is_image
                and paths.to_absolute_path(path).is_relative_to(paths.to_absolute_path(input_path))
            ),
            f"{path} is inside the input directory {input_path}, where it would be read as data. "
            "Choose a path outside it.",
        )


def _is_same_file(first: Path, second: Path) -> bool:
    if gcs.is_gcs_path(first) or gcs.is_gcs_path(second):
        return str(first) == str(second)
    return first.exists() and second.exists() and first.samefile(second)


def is_occupied(path: Path) -> bool:
    """Return whether `path` exists, even as a dangling symbolic link."""
    return path.exists() if gcs.is_gcs_path(path) else os.path.lexists(path)


def find_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of a local file or a bucket's object, or None if there is none."""
    return fingerprints.compute_file_digest(path) if path.is_file() else None


def _check_replaceable(path: Path) -> None:
    require(
        not is_occupied(path) or markers.has_valid_marker(path),
        f"{path} exists. Add --overwrite to replace it, or choose another path. Without that flag, "
        "only an unmodified image, video or report that gan-controls wrote is replaced.",
    )


def check_replacement(source: Path, target: Path) -> None:
    """Raise `InputError` unless `target` is absent, has a valid marker, or equals `source`."""
    if find_file_digest(source) != find_file_digest(target):
        _check_replaceable(target)


def check_output_file(
    name: PathLike, suffixes: tuple[str, ...], *, overwrite: bool, inputs: Sequence[PathLike] = ()
) -> Path:
    """Check, before any long work, that a command may write the file `name`.

    Args:
        name: A local path or a gs:// URL.
        suffixes: The allowed suffixes, in lowercase.
        overwrite: Whether a file without a valid marker may be replaced.
        inputs: The files and dataset directories that the command reads.

    Returns:
        The file's path. Its parent directory now exists.

    Raises:
        InputError: The file may not, or cannot, be written.
    """
    path = paths.as_path(name)
    check_outside_runs(path)
    check_outside_inputs(path, inputs)
    paths.prepare_output_path(path, suffixes)
    if not overwrite:
        _check_replaceable(path)
    return path


@contextlib.contextmanager
def create_staging_directory(destination: Path) -> Iterator[Path]:
    """Yield a local temporary directory, from which `paths.move_file` reaches `destination`.

    An `OSError` about a file in it is changed to name the corresponding file in `destination`.
    """
    parent = None if gcs.is_gcs_path(destination) else destination
    staging = Path(tempfile.mkdtemp(prefix=".gan-controls-partial-", dir=parent))
    try:
        yield staging
    except OSError as error:
        if isinstance(error.filename, str) and Path(error.filename).is_relative_to(staging):
            error.filename = str(destination / Path(error.filename).relative_to(staging))
        raise
    finally:
        # After a failure, writer threads may still run. The rename keeps them from adding files.
        with contextlib.suppress(OSError):
            staging = staging.rename(f"{staging}-discarded")
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def stage_files(directory: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a staging directory, whose files all move into `directory` if the block succeeds.

    An existing file with identical content needs no `overwrite`, since nothing is lost.

    Raises:
        InputError: One of the files may not be replaced. None has been moved.
    """
    with create_staging_directory(directory) as staging:
        yield staging
        moves = {source: directory / source.name for source in sorted(staging.iterdir())}
        if not overwrite:
            for source, target in moves.items():
                check_replacement(source, target)
        for source, target in moves.items():
            paths.move_file(source, target)


def write_report(path: Path, document: Mapping[str, object]) -> None:
    """Atomically write a nonempty `document` as JSON, with a marker under the key "written_by"."""
    content = (json.dumps(document, indent=2) + "\n").encode()
    paths.write_bytes(path, markers.add_marker(content, ".json"))
