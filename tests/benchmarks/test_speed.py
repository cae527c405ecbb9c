"""The speed benchmark's arithmetic and scheduling. Nothing is timed."""

import numpy as np
import pytest

from benchmarks import comparison, job, speed
from benchmarks.job import Job


def test_measure_returns_median_over_new_inputs_with_amortized_r1(monkeypatch):
    now, indices = [0.0], []

    def advance_clock(index):
        indices.append(index)
        now[0] += {1: 50, 2: 3, 3: 1, 16: 18}.get(index, 2)

    monkeypatch.setattr(job.time, "perf_counter", lambda: now[0])
    actual = job.measure(Job("scenes", "giraffe_hd", "train", 64, 4), advance_clock)
    assert (actual["first"], actual["seconds"], indices) == (50, 2 + 16 / 16, [1, 2, 3, 4, 16])


def test_main_prints_ratio_and_utilization_and_fails_on_different_outputs(monkeypatch, capsys):
    peer = {"seconds": 4, "first": 4, "gigabytes": 2, "flops": 2e9, "version": "peer"}
    ours = {"seconds": 1, "first": 8, "gigabytes": 1, "version": "ours"}
    results = iter([peer, ours, peer, ours | {"difference": 0.01}])
    monkeypatch.setattr(comparison, "_run_side", lambda *_: next(results))
    with pytest.raises(SystemExit, match="lpips at 64, batch 17: the two outputs differ"):
        speed.main(["--mode=quick", "--only=lpips"])
    row = "| lpips | 64 | 17 | 4 | 1 | 4.00x | 2.00 | 1.00 | 7 | 25% | 100% | 1e-02 |"
    assert row in capsys.readouterr().out


@pytest.mark.parametrize(("precision", "expected"), [("float32", 0.4), ("bfloat16", 0.1)])
def test_compute_image_difference_is_maximum_in_float32_and_mean_in_bfloat16(precision, expected):
    render_job = Job("label_maps", "oasis", "render", 2, 1, precision=precision)
    assert render_job.compute_image_difference(
        np.zeros(4), np.array([0, 0, 0, 0.4])
    ) == pytest.approx(expected)


def test_main_rejects_directory_that_is_not_a_checkout(tmp_path, capsys):
    with pytest.raises(SystemExit):
        speed.main(["--peers", str(tmp_path)])
    assert f"{tmp_path} is not a checkout" in capsys.readouterr().err


def test_compare_times_concurrent_jobs_one_at_a_time_after_all_have_compiled(monkeypatch, capsys):
    events = []

    def run_side(python, package, started_job, deadline):
        name = (package, started_job.name)
        events.append(("start", *name))
        started_job.get_turn(package).wait()
        events.append(("time", *name))
        seconds = 1 if package == "ours" else 2 if started_job.autocast else 3
        return {"seconds": seconds, "first": 1, "gigabytes": 1, "version": package}

    monkeypatch.setattr(comparison, "_run_side", run_side)
    train = Job("label_maps", "oasis", "train", 256, 8)
    jobs = [train._replace(kind="render"), train, train._replace(autocast=True)]
    assert comparison.compare(jobs, "python", 60, concurrent=True) == []
    assert [event[0] for event in events[:5]] == ["start"] * 5
    assert [event[1:] for event in events[5:]] == [
        ("peers", "oasis render"),
        ("ours", "oasis render"),
        ("peers", "oasis train"),
        ("ours", "oasis train"),
        ("peers", "oasis train (autocast)"),
    ]
    assert "| oasis train (autocast) | 256 | 8 | 2 | 1 | 2.00x |" in capsys.readouterr().out
