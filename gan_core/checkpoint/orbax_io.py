"""Orbax checkpoints of a run. All processes write one together, and any can read it alone."""

import contextlib
import sys
import textwrap
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.errors import InputError, OutOfMemoryError, require, translate_out_of_memory
from gan_core.runtime import distributed
from gan_core.storage import gcs, paths

MAX_TO_KEEP = 2
MAX_READ_ATTEMPTS = 20
_OUT_OF_MEMORY_HINT = (
    "Saving or loading a checkpoint needs a copy of its arrays in host memory. Stop other "
    "processes or use a machine with more memory, then rerun the command."
)
# The key of the CRC-32 values of all arrays. The storage layer does not detect a changed byte.
_CHECKSUMS_KEY = "checksums"


def flatten_by_path(tree: PyTree) -> dict[str, Any]:
    """Return the leaves of `tree` by slash-separated key path.

    A state has the same keys as the dictionaries and lists that orbax stores it as.
    """
    return {_format_key_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _format_key_path(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _compute_checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def _summarize_error(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return textwrap.shorten(first_line, 200, placeholder=" …") or type(error).__name__


class CorruptCheckpointError(InputError):
    """A checkpoint cannot be decoded, or fails its checksums."""


class Checkpoint(NamedTuple):
    """The directory of one checkpoint, and its arrays by slash-separated key path."""

    directory: Path
    arrays: dict[str, np.ndarray]

    @property
    def step(self) -> int:
        return int(self.directory.name)

    def to_tree(self, shapes: PyTree) -> PyTree:
        """Return the arrays as a tree with the structure of `shapes`.

        Raises:
            InputError: If a leaf of `shapes` has no stored array of the same shape.
        """

        def get_array(path: jax.tree_util.KeyPath, leaf: PyTree) -> np.ndarray:
            name = _format_key_path(path)
            array = self.arrays.get(name)
            require(
                array is not None and array.shape == leaf.shape,
                f"{self.directory} does not fit config.json, which needs {name} {leaf.shape}.",
            )
            return np.asarray(array)

        return jax.tree.map_with_path(get_array, shapes)


def read_checkpoint(run: RunDirectory, step: int, part: str | None = None) -> Checkpoint:
    """Read the checkpoint of `step` into NumPy arrays.

    Args:
        run: The run directory.
        step: One of `run.steps`.
        part: The field of the state to read. The default is all of them.

    Raises:
        CorruptCheckpointError: If the checkpoint cannot be decoded, or fails its checksums.
        OutOfMemoryError: If its arrays do not fit in host memory.
    """
    directory = run.checkpoints / str(step)
    handler = ocp.PyTreeCheckpointHandler()
    item_path = epath.Path(paths.to_absolute_path(directory)) / "default"
    try:
        metadata = handler.metadata(item_path).tree
        selected = {
            name: subtree
            for name, subtree in metadata.items()
            if part in (None, name) or name == _CHECKSUMS_KEY
        }
        restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), selected)
        args = ocp.args.PyTreeRestore(selected, restore_args=restore_args, partial_restore=True)
        with translate_out_of_memory(_OUT_OF_MEMORY_HINT):
            arrays = flatten_by_path(handler.restore(item_path, args=args))
    except OutOfMemoryError:
        raise
    except Exception as error:  # orbax and tensorstore raise many types, Exception included.
        raise CorruptCheckpointError(
            f"{directory} is corrupt ({_summarize_error(error)})."
        ) from None
    if _CHECKSUMS_KEY in arrays:
        checksums = set(arrays.pop(_CHECKSUMS_KEY).tolist())
        for name, array in arrays.items():
            if _compute_checksum(array) not in checksums:
                raise CorruptCheckpointError(f"{directory} is corrupt ({name} has changed).")
    return Checkpoint(directory, arrays)


def read_latest_checkpoint(run: RunDirectory, part: str | None = None) -> Checkpoint:
    """Return the last intact checkpoint, and warn about corrupt ones after it. Nothing is written.

    Args:
        run: Another process may be training in it.
        part: The field of the state to read. The default is all of them.

    Raises:
        InputError: No checkpoint is intact, or the storage fails.
    """
    for _ in range(MAX_READ_ATTEMPTS):
        steps, reports = run.steps, []
        for step in reversed(steps):
            try:
                checkpoint = _read_with_retry(run, step, part)
            except CorruptCheckpointError as error:
                if run.steps != steps:  # Training saved a newer one, and may be pruning this one.
                    break
                reports.append(str(error))
                continue
            for report in reports:
                print(f"Warning: {report} Step {step} is used.", file=sys.stderr)
            return checkpoint
        else:
            raise InputError("\n  ".join([f"{run.path} has no intact checkpoint:", *reports]))
    raise InputError(
        f"{run.path} replaced its checkpoints during each of {MAX_READ_ATTEMPTS} attempts to read "
        "one. Stop its training, or raise its every.save_minutes."
    )


def _read_with_retry(run: RunDirectory, step: int, part: str | None) -> Checkpoint:
    """Call `read_checkpoint`, and rule out a storage failure, which looks like corruption."""
    try:
        return read_checkpoint(run, step, part)
    except CorruptCheckpointError:
        _check_accessible(run.checkpoints / str(step))
        return read_checkpoint(run, step, part)


def _check_accessible(directory: Path) -> None:
    """Raise `InputError` if a file of `directory` exists but cannot be read."""
    try:
        for path in _list_files(directory):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.read(1)
    except FileNotFoundError:
        return
    except Exception as error:  # The errors of gcsfs have no common base class.
        raise InputError(
            f"{directory} cannot be read ({_summarize_error(error)}). It may be intact, and is "
            "left unchanged. Fix the access to it, then rerun the command."
        ) from None


def _list_files(directory: Path) -> Iterator[Path]:
    if gcs.is_gcs_path(directory):
        yield from (directory / name for name in gcs.list_objects(directory))
        return
    for path in directory.iterdir():  # rglob would skip a directory that cannot be listed.
        yield from _list_files(path) if path.is_dir() else [path]


def read_resume_checkpoint(run: RunDirectory) -> Checkpoint | None:
    """Return the latest intact checkpoint on every process, or None if `run` has no checkpoint.

    Later, corrupt checkpoints move to `damaged_STEP_N/`, so that their steps can be saved again.
    """

    def read_and_move_corrupt() -> Checkpoint | None:
        if not run.has_checkpoint:
            return None
        checkpoint = read_latest_checkpoint(run)
        for step in (step for step in run.steps if step > checkpoint.step):
            existing_count = len(list(run.path.glob(f"damaged_{step}_*")))
            destination = run.path / f"damaged_{step}_{existing_count + 1}"
            paths.move_directory(run.checkpoints / str(step), destination)
            print(f"The corrupt checkpoint was moved to {destination}.", file=sys.stderr)
        return checkpoint

    checkpoint = distributed.run_on_primary(read_and_move_corrupt)
    step = distributed.all_gather(checkpoint.step if checkpoint else 0)[0]
    return checkpoint or (read_checkpoint(run, step) if step else None)


class CheckpointSaver:
    """Saves checkpoints asynchronously, and deletes an old one only after a new one is complete."""

    def __init__(self, run: RunDirectory, *, primary_only: bool = False) -> None:
        """With `primary_only`, the primary process saves NumPy arrays without the others."""
        self._run = run
        if primary_only:  # orbax creates the directory only when all processes take part.
            run.checkpoints.mkdir(exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(MAX_TO_KEEP),
            cleanup_tmp_directories=True,
            lightweight_initialize=True,
            create=not primary_only,
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                active_processes={0} if primary_only else None
            ),
        )
        self._manager = ocp.CheckpointManager(
            paths.to_absolute_path(run.checkpoints), options=options
        )

    def save(self, step: int, state: PyTree, host_state: PyTree) -> None:
        """Start to save `state` in the background.

        Args:
            step: The number of completed training steps.
            state: A named tuple of arrays.
            host_state: The same state as NumPy arrays, from which the checksums are computed.
        """
        checksums = np.array(
            [_compute_checksum(array) for array in jax.tree.leaves(host_state)], np.uint32
        )
        args = ocp.args.PyTreeSave(state._asdict() | {_CHECKSUMS_KEY: checksums})
        with self._translate_errors():
            self._manager.save(step, args=args, force=True)

    def raise_if_failed(self) -> None:
        """Raise the error of a failed background save, without waiting for one in progress."""
        # `check_for_errors` would take the error from the thread that deletes old checkpoints.
        if not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        """Block until the background save has finished, and raise its error if it failed."""
        with self._translate_errors():
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Finish the background save and release the checkpoint manager."""
        with self._translate_errors():
            self._manager.close()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with translate_out_of_memory(_OUT_OF_MEMORY_HINT):
                yield
        except OutOfMemoryError:
            raise
        except Exception as error:
            run = self._run
            last_step_note = f"Step {run.steps[-1]} is intact. " if run.has_checkpoint else ""
            raise InputError(
                f"A checkpoint could not be written to {run.checkpoints} "
                f"({_summarize_error(error)}). {last_step_note}Free disk space or fix the cause, "
                "then rerun the command to resume."
            ) from None
