"""A failed allocation ends a command with advice and its own exit status."""

import errno
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.errors import JaxRuntimeError

from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.errors import (
    InputError,
    OutOfMemoryError,
    add_error_context,
    find_allocation_failure,
    translate_out_of_memory,
)
from launch import evaluate, main, render
from launch.cli import command
from tests.launch.runs import DEMO
from tests.support import summing
from tests.support.images import FIXTURES, create_noise_images, write_image_directory

TPU_COMPILE_ERROR = JaxRuntimeError(
    "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. "
    "Used 21.95G of 15.48G hbm.\n\nTotal hbm usage >= 22.47G:"
)


def create_failing_function(error):
    def raise_error(*args, **kwargs):
        raise error

    return raise_error


def run_until_out_of_memory(entry_point, capsys):
    """Return the command's standard output and standard error."""
    with pytest.raises(SystemExit) as exit_info:
        command.run(entry_point)
    assert exit_info.value.code == command.OUT_OF_MEMORY
    output = capsys.readouterr()
    assert output.err.startswith("Error: Out of memory: ")
    return output


@pytest.fixture
def dataset_path(tmp_path):
    return write_image_directory(tmp_path / "images", create_noise_images(4, 8, 8))


@pytest.mark.parametrize(
    "error",
    [
        TPU_COMPILE_ERROR,
        JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 74061 bytes."),
        JaxRuntimeError(
            "INTERNAL: Error dispatching computation: Out of memory allocating 9 bytes"
        ),
        JaxRuntimeError(
            "UNKNOWN: Failed to determine best cudnn convolution algorithm for:\n%cudnn-conv\n\n"
            "Original error: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4 bytes."
        ),
        JaxRuntimeError("INTERNAL: Profiling failure on cuDNN engine: CUDNN_STATUS_ALLOC_FAILED"),
        JaxRuntimeError("INTERNAL: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY"),
        ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate 1G"),
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
    ],
)
def test_find_allocation_failure_returns_one_line_for_each_backend(error):
    assert len(find_allocation_failure(error).splitlines()) == 1


@pytest.mark.parametrize(
    "error",
    [
        ValueError("RESOURCE_EXHAUSTED: Error writing /allocations/run: No space left on device"),
        JaxRuntimeError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 131072"),
        JaxRuntimeError("INTERNAL: Autotuning failed for HLO: NOT_FOUND: No valid config found!"),
        InputError("out_of_memory.png does not exist."),
        OSError(errno.ENOSPC, "No space left on device"),
    ],
)
def test_find_allocation_failure_ignores_other_errors(error):
    assert find_allocation_failure(error) is None


@pytest.mark.parametrize("array_module", [jnp, np])
def test_translate_out_of_memory_handles_real_allocation_failure(array_module):
    with (
        pytest.raises(ValueError, match=r"^Out of memory: .*allocat.*\nLower it\.$"),
        translate_out_of_memory("Lower it."),
        add_error_context("model.pt"),
        translate_out_of_memory("Lower it."),
    ):
        jax.block_until_ready(array_module.ones(2**50, np.uint8))


def test_translate_out_of_memory_restores_type_of_message_from_primary_host():
    message = str(OutOfMemoryError.from_cause("9 GB", "Lower batch_size."))
    with pytest.raises(OutOfMemoryError) as error_info, translate_out_of_memory("Other advice."):
        raise InputError(message)
    assert str(error_info.value) == message


def test_run_reports_allocation_failure_that_reader_wrapped(capsys):
    def read_file():
        try:
            raise MemoryError("Unable to allocate 9 GiB")
        except Exception:
            raise InputError("a.npz is corrupt.") from None

    message = run_until_out_of_memory(read_file, capsys).err
    assert "Unable to allocate 9 GiB" in message and "a.npz" in message


@pytest.mark.parametrize(
    ("module", "flags", "advice"),
    [
        (render, ["--model=demo", "--out=a.png"], "Lower --count, --steps or --zoom."),
        (evaluate, ["--model=demo", "--metrics=mbs_own_mask"], "Lower --count, --pairs"),
    ],
)
def test_run_gives_advice_for_command(module, flags, advice, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["launch", *flags])
    monkeypatch.setattr(
        "gan_core.runtime.batched_apply.replicate_on_local_devices",
        create_failing_function(MemoryError()),
    )
    message = run_until_out_of_memory(module.main, capsys).err
    assert advice in message and "batch_size" not in message


def test_main_refuses_oversized_batch_before_creating_files(tmp_path, capsys):
    output = run_until_out_of_memory(lambda: main.main([*DEMO, "--config.batch_size=1e9"]), capsys)
    assert "needs at least" in output.err and "Lower batch_size" in output.err
    assert not list(tmp_path.iterdir())


def test_dry_run_prints_sizes_when_compiler_runs_out_of_memory(monkeypatch, capsys):
    compile_step = create_failing_function(TPU_COMPILE_ERROR)
    monkeypatch.setattr("gan_core.training.train_step.compile_step", compile_step)
    flags = [*DEMO, f"--config.data.path={FIXTURES / 'photos'}", "--dry_run"]
    output = run_until_out_of_memory(lambda: main.main(flags), capsys)
    assert "parameters" in output.out
    assert "Used 21.95G of 15.48G" in output.err and "remat=True" in output.err
    assert "Total hbm usage" not in output.err


@pytest.mark.parametrize(
    "target",
    [
        "jax.stages.Lowered.compile",
        "jax.stages.Compiled.__call__",
        "tests.support.summing.SummingTrainer.render_preview",
    ],
)
def test_train_raises_value_error_with_advice(target, dataset_path, monkeypatch):
    monkeypatch.setattr(target, create_failing_function(TPU_COMPILE_ERROR))
    with pytest.raises(ValueError, match=r"^Out of memory: .*\nLower batch_size"):
        summing.train("run", dataset_path)


def test_train_keeps_checkpoint_that_does_not_fit_in_memory(dataset_path, monkeypatch):
    summing.train("run", dataset_path, steps=2)
    restore = create_failing_function(MemoryError())
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", restore)
    with pytest.raises(OutOfMemoryError, match="host memory"):
        summing.train("run", dataset_path, steps=4)
    assert RunDirectory(Path("run")).steps == [2]


def test_train_reports_out_of_memory_while_saving(dataset_path, monkeypatch):
    monkeypatch.setattr(ocp.CheckpointManager, "save", create_failing_function(MemoryError()))
    with pytest.raises(OutOfMemoryError, match="host memory"):
        summing.train("run", dataset_path, steps=2)
