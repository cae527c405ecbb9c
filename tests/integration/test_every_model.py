"""Train all six models with `launch.main`, sharded over devices and hosts, and with kills."""

import math
import random
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import ctrl_sis_jax
from ctrl_sis_jax.config.directions import DirectionConfig
from gan_core.checkpoint import orbax_io
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.config.schema import override_config
from tests.ctrl_sis_jax.tiny import create_tiny_config
from tests.launch.runs import create_flags, read_metrics
from tests.support.images import FIXTURES
from tests.support.processes import (
    create_host_flags,
    kill_after_save,
    start_process,
    wait_for_output,
)
from tests.support.tiny import TINY, TINY_GIRAFFE

BATCH_SIZE = 16
_NO_JITTER = {"object_field": {"jitter": False}, "background_field": {"jitter": False}}
_IMAGE_DATA = {"path": str(FIXTURES / "photos")}
_SEGMENTATION_DATA = {"classes": {"names": (), "void": -1}, "drawn_photos": 24}
MODELS = {
    "giraffe_hd": override_config(
        TINY,
        {
            "data": _IMAGE_DATA,
            "generator": _NO_JITTER | {"noise": False},
            "loss": {"r1_interval": 2, "min_coverage": 0.6},
            "augmentation": {"enabled": True, "target": 0.0, "images": 8},
            "training": {"shared_generator_pass": True},
        },
    ),
    "giraffe": override_config(TINY_GIRAFFE, {"data": _IMAGE_DATA, "generator": _NO_JITTER}),
    **{
        name: create_tiny_config(name, **_SEGMENTATION_DATA) for name in ("oasis", "spade", "scgan")
    },
    "ctrl_sis": override_config(
        DirectionConfig(),
        {"generator": str(ctrl_sis_jax.DEMO)},
    ),
}
# In the other models, each microbatch has separate batch statistics and noise.
MICROBATCH_INVARIANT_MODELS = ("giraffe_hd", "giraffe", "ctrl_sis")


def create_arguments(name, directory, steps, **overrides):
    overrides = {
        "batch_size": BATCH_SIZE,
        "total_images": BATCH_SIZE * steps,
        "every": {"log_steps": 1},
    } | overrides
    return (
        "-m",
        "tests.launch.split",
        *create_flags(override_config(MODELS[name], overrides), directory),
    )


def get_gather_sizes(hlo_text):
    """Return the element count of each HLO result that moves examples between devices."""
    result_types = re.findall(
        r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\(", hlo_text
    )
    shapes = [
        shape for result_type in result_types for shape in re.findall(r"\[([\d,]*)\]", result_type)
    ]
    return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]


def assert_matches_baseline(directory, *hlo_paths):
    """Compare the run `directory` with the run "baseline", and check its HLO for gathers."""
    expected, actual = read_metrics(Path("baseline")), read_metrics(Path(directory))
    assert len(expected) == 5 and expected[-2].get("augmentation", 1) > 0
    assert actual[0] == pytest.approx(expected[0], rel=1e-4, abs=1e-5)
    assert actual == [pytest.approx(metrics, rel=2e-3, abs=2e-4) for metrics in expected]
    for hlo_text in (Path(path).read_text() for path in hlo_paths):
        assert " all-reduce" in hlo_text
        assert (
            max(get_gather_sizes(hlo_text), default=0) <= BATCH_SIZE
        )  # At most one value per example.


@pytest.mark.long
def test_main_on_two_devices_with_remat_and_accumulation_matches_one_device():
    low_memory_arguments = create_arguments(
        "giraffe_hd", "low_memory", 5, remat=True, accumulation=2
    )
    processes = [
        start_process(*create_arguments("giraffe_hd", "baseline", 5), STEP_TEXT="one.txt"),
        start_process(*low_memory_arguments, STEP_TEXT="two.txt", JAX_NUM_CPU_DEVICES="2"),
    ]
    for process in processes:
        wait_for_output(process)
    assert_matches_baseline("low_memory", "two.txt")


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_main_resumes_on_four_devices_two_hosts_and_one_device_with_same_losses(name):
    """The two hosts also use every memory-saving option that preserves the results."""
    processes = [
        start_process(*create_arguments(name, "baseline", 5), STEP_TEXT="one.txt"),
        start_process(
            *create_arguments(name, "moved", 2), STEP_TEXT="four.txt", JAX_NUM_CPU_DEVICES="4"
        ),
    ]
    for process in processes:
        wait_for_output(process)
    accumulation = 2 if name in MICROBATCH_INVARIANT_MODELS else 1
    low_memory_arguments = create_arguments(name, "moved", 4, remat=True, accumulation=accumulation)
    processes = [
        start_process(*low_memory_arguments, *flags, STEP_TEXT=f"host_{index}.txt")
        for index, flags in enumerate(create_host_flags())
    ]
    outputs = [wait_for_output(process) for process in processes]
    assert "Resuming at step 2" in outputs[0]
    wait_for_output(start_process(*create_arguments(name, "moved", 5), STEP_TEXT="one.txt"))
    assert_matches_baseline("moved", "four.txt", "host_0.txt")


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_main_resumes_bit_identically_after_random_kills(name):
    run = RunDirectory(Path("killed"))
    rng = random.Random(name)
    intervals = {"log_steps": 1, "save_minutes": 0.005, "preview_steps": 10**6}
    for signal_number in (signal.SIGKILL, signal.SIGTERM):
        for during_save in (True, False):
            process = start_process(
                *create_arguments(name, "killed", 10**6, every=intervals), STEP_TEXT="a"
            )
            kill_after_save(process, run, signal_number, rng.uniform(0, 1), during_save)
    steps = run.steps[-1] + 3
    for directory in ("killed", "baseline"):
        wait_for_output(start_process(*create_arguments(name, directory, steps), STEP_TEXT="a"))
    assert read_metrics(Path("killed")) == read_metrics(Path("baseline"))
    actual = orbax_io.read_latest_checkpoint(run).arrays
    expected = orbax_io.read_latest_checkpoint(RunDirectory(Path("baseline"))).arrays
    np.testing.assert_equal(actual, expected)
