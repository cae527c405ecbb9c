"""The training loop in subprocesses: with kills, with a full disk, and on two hosts."""

import random
import resource
import signal

import numpy as np
import pytest

from gan_core.checkpoint import orbax_io
from gan_core.checkpoint.run_directory import RunDirectory
from tests.support import fake_storage
from tests.support.images import create_noise_images, write_image_directory
from tests.support.processes import (
    create_host_flags,
    create_summing_arguments,
    kill_after_save,
    start_process,
    wait_for_output,
    wait_until,
)
from tests.support.summing import read_logged_metric, read_saved_total_and_step, train


@pytest.fixture
def dataset_path(tmp_path):
    return write_image_directory(tmp_path / "images", create_noise_images(7, 8, 8))


def assert_same_run(directory, baseline_directory):
    actual = orbax_io.read_latest_checkpoint(RunDirectory(directory)).arrays
    expected = orbax_io.read_latest_checkpoint(RunDirectory(baseline_directory)).arrays
    np.testing.assert_equal(actual, expected)
    assert read_logged_metric(directory, "walk") == read_logged_metric(baseline_directory, "walk")


def test_train_matches_uninterrupted_run_after_repeated_kills(tmp_path, dataset_path):
    run, rng = RunDirectory(tmp_path / "run"), random.Random(0)
    options = {"dataset_path": dataset_path, "every": (1, 10**6, 0.001), "walks": 10**5}
    for signal_number, during_save in [
        (signal.SIGKILL, True),
        (signal.SIGTERM, True),
        (signal.SIGKILL, False),
    ]:
        process = start_process(
            *create_summing_arguments(directory=run.path, steps=10**6, **options)
        )
        kill_after_save(process, run, signal_number, rng.uniform(0, 0.3), during_save)
    steps = run.steps[-1] + 3
    for directory in (run.path, tmp_path / "baseline"):
        train(directory, steps=steps, **options)
    assert_same_run(run.path, tmp_path / "baseline")


def test_train_stops_on_full_disk_and_keeps_last_checkpoint(tmp_path, dataset_path):
    options = {
        "directory": tmp_path / "run",
        "dataset_path": dataset_path,
        "every": (1, 10**6, 0),
        "walks": 10**6,
    }
    train(steps=2, **options)
    expected = read_saved_total_and_step(tmp_path / "run")
    process = start_process(
        *create_summing_arguments(steps=50, **options), JAX_ENABLE_COMPILATION_CACHE="false"
    )
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10**6, 10**6))
    output = wait_for_output(process, 1)
    assert "could not be written" in output and "Step 2 is intact" in output
    assert "Traceback" not in output and read_saved_total_and_step(tmp_path / "run") == expected
    assert train(steps=4, **options) == 4


def test_train_on_two_hosts_with_separate_disks_shares_bucket_and_stops_together(
    tmp_path, dataset_path
):
    """Only the first host has readable images, and only the second receives the signal."""
    corrupt_dataset_path = write_image_directory(
        tmp_path / "corrupt_images", create_noise_images(1)
    )
    next(corrupt_dataset_path.iterdir()).write_bytes(b"")
    with fake_storage.serve_bucket() as (objects, environment):
        options = {"directory": "gs://bucket/run", "steps": 10**6, "every": (1, 5, 0.01)}
        hosts = [
            start_process(
                *create_summing_arguments(dataset_path=host_dataset_path, **options),
                *flags,
                GAN_CONTROLS_CACHE=f"{host_dataset_path}_cache",
                **environment,
            )
            for host_dataset_path, flags in zip(
                (dataset_path, corrupt_dataset_path), create_host_flags(), strict=True
            )
        ]
        wait_until(lambda: any("commit_success" in name for name in list(objects)), hosts[1])
        hosts[1].terminate()
        primary_output, secondary_output = (wait_for_output(host, 130) for host in hosts)
    assert "Starting in gs://bucket/run" in primary_output and "Starting" not in secondary_output
    assert any("ocdbt.process_1/" in name for name in objects)
    for name, (_, data) in objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    steps = read_saved_total_and_step(tmp_path / "run")[1] + 2
    for directory in ("run", "baseline"):
        train(tmp_path / directory, dataset_path, steps, every=(1, 10**6, 10.0))
    assert_same_run(tmp_path / "run", tmp_path / "baseline")


def test_train_on_two_hosts_skips_corrupt_checkpoint_keeps_best_and_diverges_together(
    tmp_path, dataset_path
):
    run = tmp_path / "run"
    train(run, dataset_path, 2, every=(1, 3, 0))
    (run / "checkpoints/2/default/_METADATA").unlink()
    arguments = create_summing_arguments(
        directory=run, dataset_path=dataset_path, steps=20, evaluate=True, bad_loss_at=6
    )
    hosts = [start_process(*arguments, *flags) for flags in create_host_flags()]
    outputs = [wait_for_output(host, 1) for host in hosts]
    for output in outputs:
        assert "Training stopped at step 7. Not finite: loss" in output
    train(tmp_path / "baseline", dataset_path, 6)
    assert (
        read_saved_total_and_step(run)
        == read_saved_total_and_step(run / "best")
        == read_saved_total_and_step(tmp_path / "baseline")
    )
