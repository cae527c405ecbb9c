"""The training loop, with a trainer whose state is predictable."""

import contextlib
import gzip
import itertools
import json
import re
import shutil
import signal
import time

import numpy as np
import pytest
from PIL import Image

from gan_core.checkpoint.model_io import open_model
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.config.schema import RunConfig
from gan_core.training import health_checks, loop
from gan_core.training.evaluation import CheckpointEvaluator
from gan_core.training.metric_writer import MetricWriter
from tests.support import summing
from tests.support.images import create_noise_images, write_image_directory
from tests.support.summing import read_logged_metric, read_saved_total_and_step


@pytest.fixture
def train(tmp_path):
    dataset_path = write_image_directory(tmp_path / "images", create_noise_images(4, 8, 8))

    def run_training(name="run", steps=6, path=dataset_path, save_minutes=10.0, **options):
        return summing.train(tmp_path / name, path, steps, every=(2, 3, save_minutes), **options)

    return run_training


def test_train_writes_checkpoint_metric_means_and_samples(train, tmp_path):
    assert train() == 6
    run = tmp_path / "run"
    assert read_saved_total_and_step(run) == (3 * create_noise_images(4, 8, 8).sum(), 6)
    assert read_logged_metric(run, "loss") == {2: 0.5, 4: 2.5, 6: 4.5}
    assert sorted(path.name for path in run.glob("samples/*")) == ["00000003.png", "00000006.png"]
    np.testing.assert_array_equal(
        Image.open(run / "samples/00000006.png"), create_noise_images(1)[0]
    )
    events = b"".join(path.read_bytes() for path in run.glob("tensorboard/*"))
    assert b"images_per_second" in events and b"\x89PNG" in events


@pytest.mark.parametrize(("steps", "traced_count"), [(4, 3), (20, 16)])
def test_train_profiles_steps_after_first(train, tmp_path, steps, traced_count):
    train(steps=steps, profile=True)
    (file,) = (tmp_path / "run/profile").rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    assert sum("step_num" in event.get("args", {}) for event in events) == traced_count
    assert read_saved_total_and_step(tmp_path / "run") == (
        steps // 2 * create_noise_images(4, 8, 8).sum(),
        steps,
    )


def test_measure_loader_wait_logs_fraction_of_time_blocked(tmp_path):
    def iterate_slow_batches():
        while True:
            time.sleep(0.02)
            yield None

    for name, batches in {"slow": iterate_slow_batches(), "ready": itertools.repeat(None)}.items():
        (tmp_path / name).mkdir()
        with contextlib.closing(MetricWriter(tmp_path / name, RunConfig(), 0, ())) as writer:
            for step, _ in zip(range(1, 6), writer.measure_loader_wait(batches), strict=False):
                time.sleep(0.002)
                writer.record_step(step, {"loss": 0.0})
            writer.flush(5)
    assert (
        read_logged_metric(tmp_path / "ready", "loader_wait")[5]
        < read_logged_metric(tmp_path / "slow", "loader_wait")[5]
        < 1
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_train_saves_on_signal_and_resumes_exactly(train, tmp_path, signal_number):
    handler = signal.getsignal(signal_number)
    assert train("interrupted", steps=8, signal_at_preview=signal_number) == 4
    assert signal.getsignal(signal_number) is handler
    with (tmp_path / "interrupted/metrics.jsonl").open("a") as lines:  # Simulate a SIGKILL.
        lines.write('{"step": 5, "walk": 0}\n{"step": 7, "wa')
    train("interrupted", steps=8)
    train("baseline", steps=8)
    assert read_logged_metric(tmp_path / "interrupted", "walk") == read_logged_metric(
        tmp_path / "baseline", "walk"
    )
    assert read_saved_total_and_step(tmp_path / "interrupted") == read_saved_total_and_step(
        tmp_path / "baseline"
    )


def test_train_extends_complete_run_only_with_higher_total(train, tmp_path):
    train(steps=4)
    assert train(steps=2) == 4
    train(steps=8)
    assert read_saved_total_and_step(tmp_path / "run") == (
        4 * create_noise_images(4, 8, 8).sum(),
        8,
    )


@pytest.mark.parametrize(
    ("fault", "term"), [("bad_loss_at", "loss"), ("bad_weight_at", "model/total")]
)
def test_train_reports_divergence_step_and_keeps_finite_checkpoint(train, tmp_path, fault, term):
    with pytest.raises(loop.DivergenceError, match=f"step 5. Not finite: {term}"):
        train(save_minutes=0.0, **{fault: 4})
    assert read_saved_total_and_step(tmp_path / "run") == (
        2 * create_noise_images(4, 8, 8).sum(),
        4,
    )


def test_train_rejects_changed_config_or_data_but_accepts_moved_data(train, tmp_path):
    train(steps=2)
    config = (tmp_path / "run/config.json").read_text()
    with pytest.raises(ValueError, match="seed was 0, and is now 1"):
        train(seed=1)
    with pytest.raises(ValueError, match="The data differs"):
        train(path=write_image_directory(tmp_path / "dogs", create_noise_images(5, 8, 8)))
    assert (tmp_path / "run/config.json").read_text() == config
    assert train(path=shutil.move(tmp_path / "images", tmp_path / "moved")) == 6


def test_train_rejects_unrelated_or_locked_directory(train, tmp_path):
    with pytest.raises(ValueError, match="contains files but no run"):
        train("images")
    run_lock = RunDirectory(tmp_path / "run").acquire(RunConfig(), "")
    with run_lock, pytest.raises(ValueError, match="Another process is training"):
        train()


def truncate_array_files(directory):
    for file in directory.glob("**/d/*"):
        file.write_bytes(b"")


def flip_bit(directory):
    largest = max(directory.glob("**/d/*"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)


def truncate_metadata(directory):
    for file in directory.glob("**/_*METADATA"):
        file.write_bytes(b"")


@pytest.mark.parametrize("corrupt", [truncate_array_files, flip_bit, truncate_metadata])
def test_train_reports_and_keeps_corrupt_checkpoint_and_resumes_from_previous(
    train, tmp_path, capsys, corrupt
):
    run = tmp_path / "run"
    train(steps=4, save_minutes=0.0, walks=10**4)
    corrupt(run / "checkpoints/4")
    expected_contents = sorted(path.read_bytes() for path in run.glob("checkpoints/4/**/d/*"))
    train(walks=10**4)
    assert re.search("checkpoints/4 is corrupt .* Step 3 is used", capsys.readouterr().err)
    assert sorted(path.read_bytes() for path in run.glob("damaged_4_1/**/d/*")) == expected_contents
    assert read_saved_total_and_step(run) == (3 * create_noise_images(4, 8, 8).sum(), 6)


def test_read_latest_checkpoint_skips_corrupt_and_moves_nothing_if_none_is_intact(train, tmp_path):
    run = tmp_path / "run"
    train(steps=3, save_minutes=0.0)
    truncate_array_files(run / "checkpoints/3")
    assert read_saved_total_and_step(run) == (create_noise_images(4, 8, 8).sum(), 2)
    truncate_array_files(run / "checkpoints/2")
    with pytest.raises(ValueError, match="no intact checkpoint"):
        train()
    assert RunDirectory(run).steps == [2, 3]


def test_train_warns_once_about_failing_health_check_across_resumes(
    train, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(health_checks, "WARNING_STEPS", 4)
    checks = (health_checks.HealthCheck("loss", "It is high", "Lower it.", maximum=2),)
    for steps in (6, 10, 12):
        train(steps=steps, metric_checks=checks)
    expected = "Step 8: It is high, since step 4 (loss is 6.5). Lower it."
    assert capsys.readouterr().out.count("Warning: ") == 1
    assert json.loads((tmp_path / "run/warnings.jsonl").read_text())["warning"] == expected


def test_collect_warnings_ignores_transient_failure_and_reports_recurrence():
    monitor = health_checks.HealthMonitor([health_checks.create_mode_collapse_check("")])
    values = [0.1, 0.1, 1, 0.1, 0.1, 0.1, 0.1, 1, 0.1, 0.1, 0.1]
    warning_indices = [
        index
        for index, value in enumerate(values)
        if monitor.collect_warnings(500 * index, {"variety": value})
    ]
    assert warning_indices == [5, 10]


def create_mock_evaluator(*values, protocol="one"):
    """Return an evaluator that returns each of `values` in turn, or raises it if it is an error."""
    remaining = list(values)

    def score(model):
        value = remaining.pop(0)
        if isinstance(value, Exception):
            raise value
        return {"distance": value, "total": float(model["total"])}

    return CheckpointEvaluator(score, {"version": protocol})


def test_train_keeps_best_checkpoint_across_failed_evaluations_and_resumes(train, tmp_path, capsys):
    run = tmp_path / "run"
    assert (
        train(
            steps=9,
            evaluator=create_mock_evaluator(
                5.0, 3.0, MemoryError("allocation failed"), np.nan, 4.0
            ),
        )
        == 9
    )
    output = capsys.readouterr().out
    assert (
        "Step 6 was not evaluated, and training continues. Out of memory: allocation failed"
        in output
    )
    assert "Lower scores.count" in output
    train(steps=10, evaluator=create_mock_evaluator(3.5))
    lines = [json.loads(line) for line in (run / "scores.jsonl").read_text().splitlines()]
    scores = {line["step"]: line.get("distance") for line in lines}
    assert scores == {2: 5, 4: 3, 8: None, 9: 4, 10: 3.5}
    best = open_model(run / "best")
    assert (best.step, open_model(run).step) == (4, 10)
    assert best.read({"total": np.float32(0)})["total"] == lines[1]["total"]
    train("baseline", steps=10)
    assert (
        read_logged_metric(run, "walk")[8] == read_logged_metric(tmp_path / "baseline", "walk")[8]
    )

    # Results of different protocols are not comparable.
    train(steps=12, evaluator=create_mock_evaluator(9.0, protocol="two"))
    assert (open_model(run / "best").step, open_model(run / "best_distance_4").step) == (12, 4)
