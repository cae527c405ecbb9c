"""Tests of the launchers, against fakes of gcloud and Slurm that run scripts in real shells."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from launch import slurm, tpu
from launch.cli import tpu_resource
from tests.launch.fake_gcloud import FakeGcloud

SHELL_SENSITIVE_ARGUMENTS = [
    '--config.data.path=gs://b/it\'s $(touch x) `touch x`; touch x\n"{a}" *',
    "",
]
RUN = ["--config=configs/ffhq.py:512", "--workdir", "gs://b/run", *SHELL_SENSITIVE_ARGUMENTS]
TPU = ["--name=faces", "--zone=z", "--type=v5litepod-16", "--version=v", "--spot"]


# Each word of a worker's plan file sets how one attempt ends: exit status, preemption or signal.
COMMAND = """
import json, os, signal, sys, time
suffix = "_1" * (pathlib.Path.cwd().parent.name == "1")
plan = (HOME / f"plan{suffix}").read_text().split()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))
(HOME / f"plan{suffix}").write_text(" ".join(plan[1:]))
(HOME / "cache_url").write_text(os.environ.get("GAN_CONTROLS_BUCKET_CACHE", "unset"))
with (HOME / f"started{suffix}").open("a") as file: print(json.dumps(sys.argv[1:]), file=file)
if plan[0] == "preempt": (HOME / "preempted").touch(); sys.exit(130)
if plan[0] == "wait": time.sleep(60)
if plan[0] == "3": print("Lower --config.batch_size.")
sys.exit(int(plan[0]))
"""
KEEP = ["keep", *TPU, "--", *RUN]
REQUEST_CALLS = ["queued-resources create", "queued-resources delete"]
DELETE_HINT = "python -m launch.tpu delete --name=faces --zone=z"


@pytest.fixture
def write_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def write(name, text, *, python=True):
        start = f"#!{sys.executable} -S\nimport pathlib\nHOME = pathlib.Path({str(tmp_path)!r})"
        (tmp_path / name).write_text(f"{start if python else '#!/bin/sh'}\n{text}\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return write


@pytest.fixture
def cloud(write_program, monkeypatch, tmp_path):
    """`pip install uv` leaves a uv whose environments have the fake command as their Python."""
    monkeypatch.setattr(tpu_resource, "POLL_SECONDS", 0.002)
    write_program("gcloud", "exit 1", python=False)  # Shadows an installed gcloud.
    uv = write_program(
        "uv",
        f"mkdir -p .venv/bin; cp {write_program('command', COMMAND)} .venv/bin/python",
        python=False,
    )
    write_program("python3", f"mkdir -p .uv/bin; cp {uv} .uv/bin", python=False)
    monkeypatch.setattr("launch.cli.tpu_workers.SHIPPED", ("pyproject.toml",))
    gcloud = FakeGcloud(tmp_path)
    monkeypatch.setattr(subprocess, "run", gcloud.run)
    return gcloud


def read_started_commands():
    return [json.loads(line) for line in Path("started").read_text().splitlines()]


def wait_until_started():
    while not Path("started").exists():
        time.sleep(0.01)


def test_keep_restarts_after_preemption_stop_and_crash_and_then_deletes(cloud):
    Path("plan").write_text("preempt 130 1 0")
    tpu.main(KEEP)
    assert read_started_commands() == [["-m", "launch.main", "--distributed", *RUN]] * 4
    assert cloud.mutations == [REQUEST_CALLS[0], "tpu-vm scp", REQUEST_CALLS[1]] * 2
    assert cloud.is_empty and not list(Path().rglob("x"))


def test_keep_stops_after_repeated_failures_and_preserves_existing_tpu(cloud, capsys):
    Path("plan").write_text("1 1 1 0")
    tpu.main(["create", *TPU])
    with pytest.raises(OSError, match="failed 3 times"):
        tpu.main(KEEP)
    assert len(read_started_commands()) == 3 and cloud.node_state == "READY"
    assert DELETE_HINT in capsys.readouterr().out


@pytest.mark.parametrize("statuses", [("3", "3"), ("134", "3")])
def test_keep_does_not_retry_out_of_memory_on_any_worker(cloud, capfd, statuses):
    cloud.worker_count = 2
    for name, status in zip(("plan", "plan_1"), statuses, strict=True):
        Path(name).write_text(f"{status} 0")
    with pytest.raises(SystemExit) as exit_info:
        tpu.main(KEEP)
    output = capfd.readouterr()
    assert "Lower --config.batch_size." in output.out and "ran out of memory" in output.err
    assert exit_info.value.code == 3 and len(read_started_commands()) == 1 and cloud.is_empty


def test_keep_runs_check_once_and_reports_a_failure_on_any_worker(cloud):
    cloud.worker_count = 2
    Path("plan").write_text("0 0")
    Path("plan_1").write_text("1 0")
    with pytest.raises(OSError, match=r"launch\.check failed with status 1"):
        tpu.main(["keep", *TPU, "--module=check"])
    assert read_started_commands() == [["-m", "launch.check", "--distributed"]] and cloud.is_empty


def test_keep_replaces_a_preempted_node_that_has_no_queued_resource(cloud):
    Path("plan").write_text("preempt 0")
    cloud.node_state = "READY"
    tpu.main(KEEP)
    assert [call for call in cloud.mutations if "scp" not in call] == [
        "tpu-vm delete",
        *REQUEST_CALLS,
    ]
    assert len(read_started_commands()) == 2 and cloud.is_empty


def test_keep_retries_api_errors_after_the_first_request(cloud):
    Path("plan").write_text("preempt 0")
    cloud.failing_calls = {
        *(("queued-resources list", 4), ("tpu-vm ssh", 5)),
        *(("queued-resources create", 2), ("queued-resources delete", 2)),
    }
    tpu.main(KEEP)
    assert len(read_started_commands()) == 2 and cloud.is_empty and not cloud.failing_calls


def test_keep_deletes_a_tpu_that_ssh_cannot_reach(cloud):
    cloud.failing_calls = {("tpu-vm ssh", index) for index in (1, 2, 3)}
    with pytest.raises(OSError, match="failed 3 times"):
        tpu.main(KEEP)
    assert cloud.mutations == REQUEST_CALLS and cloud.is_empty


def test_keep_leaves_a_running_command_on_interrupt(cloud, capsys):
    Path("plan").write_text("wait")
    cloud.should_interrupt = Path("started").exists
    with pytest.raises(KeyboardInterrupt):
        tpu.main(KEEP)
    assert DELETE_HINT in capsys.readouterr().out and cloud.node_state == "READY"
    tpu.main(["stop", *TPU])
    assert Path("workers/0/gan-controls/status").read_text() == "130\n"


@pytest.mark.parametrize("arguments", [["create", *TPU], KEEP], ids=["create", "keep"])
class TestRequest:
    @pytest.mark.parametrize("state", ["WAITING_FOR_RESOURCES", "PROVISIONING", "ACTIVE"])
    def test_main_cancels_the_request_on_interrupt(self, cloud, arguments, state):
        cloud.should_interrupt = lambda: cloud.request_state == state
        with pytest.raises(KeyboardInterrupt):
            tpu.main(arguments)
        assert cloud.mutations == REQUEST_CALLS and cloud.is_empty

    @pytest.mark.parametrize("call", ["queued-resources list", "queued-resources create"])
    def test_main_does_not_retry_a_rejected_flag(self, cloud, arguments, call):
        cloud.failing_calls = {(call, 1)}
        with pytest.raises(OSError, match="failed with status 1"):
            tpu.main(arguments)
        assert cloud.calls.count(call) == 1 and cloud.is_empty

    @pytest.mark.parametrize(
        ("code", "message", "request_count"),
        [
            (3, "Unknown runtime version", 1),
            (8, "Quota 'IN_USE_ADDRESSES' exceeded", 1),
            (13, "An internal error has occurred", 3),
        ],
    )
    def test_main_reports_why_a_request_failed(
        self, cloud, arguments, code, message, request_count
    ):
        cloud.request_errors = [{"code": code, "message": message}] * 5
        with pytest.raises(OSError, match=message):
            tpu.main(arguments)
        assert cloud.mutations == REQUEST_CALLS * request_count and cloud.is_empty


def test_create_waits_for_capacity_and_refuses_a_second_tpu(cloud, capsys):
    cloud.request_errors = [{"code": 8, "message": "There is no more capacity in the zone"}] * 4
    tpu.main(["create", *TPU])
    assert cloud.mutations == [*REQUEST_CALLS * 4, REQUEST_CALLS[0]]
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "faces: queued resource WAITING_FOR_RESOURCES, node absent",
        "faces: queued resource PROVISIONING, node CREATING",
        "faces: queued resource ACTIVE, node READY",
    ]
    with pytest.raises(OSError, match="faces already exists"):
        tpu.main(["create", *TPU])
    assert cloud.node_state == "READY"


def test_create_ends_when_another_client_deletes_the_request(cloud):
    cloud.transitions["WAITING_FOR_RESOURCES"] = "DELETING"
    with pytest.raises(OSError, match="deleted elsewhere"):
        tpu.main(["create", *TPU])
    assert cloud.mutations == REQUEST_CALLS[:1]


def test_status_shows_a_failed_request_which_create_replaces(cloud, capsys):
    cloud.request_state, cloud.error = "FAILED", {"code": 3, "message": "No such network"}
    tpu.main(["status", *TPU])
    assert "queued resource FAILED (No such network)" in capsys.readouterr().out
    tpu.main(["create", *TPU])
    assert cloud.mutations == REQUEST_CALLS[::-1] and "tpu-vm ssh" not in cloud.calls


@pytest.mark.parametrize("state", ["CREATING", "WAITING_FOR_RESOURCES", "ACTIVE", "SUSPENDING"])
def test_delete_removes_the_request_of_a_node_whatever_its_name(cloud, state):
    cloud.request_name = "another-name"
    cloud.set_request_state(state)
    tpu.main(["delete", *TPU])
    assert cloud.mutations == REQUEST_CALLS[1:] and cloud.is_empty
    for action in ("delete", "status"):
        with pytest.raises(OSError, match="has no TPU or request for faces"):
            tpu.main([action, *TPU])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--spot --project=p", "--spot --project=p"),
        ("--reserved --service_account=a@p.example", "--reserved --service-account=a@p.example"),
        ("--network=n --subnetwork=s --internal_ips", "--network=n --subnetwork=s --internal-ips"),
        (
            "--reservation=r --gcloud=--provisioning-model=reservation-bound",
            "alpha --reservation=r --provisioning-model=reservation-bound",
        ),
    ],
)
def test_create_passes_request_flags_to_gcloud(cloud, flags, expected):
    tpu.main(["create", *TPU[:-1], *flags.split()])
    common = (
        "gcloud compute tpus queued-resources create faces --node-id=faces --zone=z --quiet "
        "--accelerator-type=v5litepod-16 --runtime-version=v"
    )
    assert sorted(cloud.create_arguments) == sorted(f"{common} {expected}".split())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--", *RUN], "gs://b/.gan-controls-cache"),
        (["--module=evaluate", "--", "--out=gs://c/d/e.json"], "gs://c/.gan-controls-cache"),
        (["--cache=gs://b/it's $(touch x)", "--", *RUN], "gs://b/it's $(touch x)"),
        (["--cache=none", "--", *RUN], ""),
        (["--module=check", "--tunnel_through_iap"], ""),
    ],
)
def test_keep_passes_the_cache_url_to_the_command(cloud, flags, expected):
    Path("plan").write_text("0")
    cloud.requires_iap = "--tunnel_through_iap" in flags
    tpu.main(["keep", *TPU, *flags])
    assert Path("cache_url").read_text() == expected and not list(Path().rglob("x"))


def test_main_manual_actions_upload_checkout_start_once_and_stop(cloud, capfd, monkeypatch):
    monkeypatch.setattr("launch.cli.tpu_workers.SHIPPED", tpu.SHIPPED)
    Path("plan").write_text("wait")
    for action in (["create"], ["install"], ["run", "--", *RUN]):
        tpu.main([*TPU, *action])
    with tarfile.open("workers/0/gan-controls.tar.gz") as archive:
        assert {"configs/ffhq.py", "pyproject.toml"} < set(archive.getnames())
    wait_until_started()
    with pytest.raises(OSError, match="failed with status 1"):
        tpu.main([*TPU, "run", "--", *RUN])
    for action in ("status", "stop", "status"):
        tpu.main([*TPU, action])
    lines = capfd.readouterr().out.splitlines()
    assert [line for line in lines if line.startswith("Status")] == [
        "Status: running",
        "Status: 130",
    ]


def test_main_runs_nothing_with_print_flag(cloud, capsys):
    tpu.main(["keep", *TPU, "--print", "--project=p q", "--", *RUN])
    words = shlex.split(capsys.readouterr().out)
    assert words.count("gcloud") == words.count("--project=p q") == 6 and not cloud.calls


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["run", *TPU, "--", "--config=configs/ffhq.py"], "give --workdir=gs://"),
        (["run", *TPU, "--", "--workdir=gs://"], "give --workdir=gs://"),
        (["run", *TPU, "--module=check", "--", "--out=a.json"], "give --out=gs://"),
        (["run", *TPU, "--", "--config=mine.py", "--workdir=gs://b/r"], "a file in configs/"),
        (["run", *TPU], "flags of launch.main after --"),
        (["run", *TPU, "--cache=cache", "--", *RUN], "must be gs://BUCKET/NAME or none"),
        (["run", *TPU, "--cache=gs://b/run/cache", "--", *RUN], "must not contain each other"),
        (["create", *TPU[:2]], "needs --type and --version"),
        (["create", *TPU, "--type=tpu7x-8"], "ends at v6e"),
        (["create", *TPU, "--reservation=r"], "not allowed with argument --spot"),
        (["create", *TPU, "--gcloud=tags"], "must be one complete flag"),
        (["delete", "--name=a; b", "--zone=z"], "must be small letters"),
    ],
)
def test_main_rejects_invalid_flags_before_calling_gcloud(cloud, capsys, flags, message):
    with pytest.raises(SystemExit):
        tpu.main(flags)
    assert message in capsys.readouterr().err and not cloud.calls


def test_slurm_submits_check_without_arguments(capsys):
    slurm.main(["--print", "--gpus=2", "--module=check"])
    assert " -m launch.check --distributed &\n" in shlex.split(capsys.readouterr().out)[-1]


@pytest.mark.parametrize(("plan", "status"), [("wait", 130), ("0", 0), ("130", 130), ("1", 1)])
def test_slurm_requeues_job_only_after_warning_signal(
    write_program, monkeypatch, capsys, plan, status
):
    Path("plan").write_text(plan)
    write_program("srun", 'echo $$ >pid; shift; exec "$@"', python=False)
    write_program("scancel", 'kill "$(cat pid)"', python=False)
    write_program("scontrol", 'echo "$@" >requeued', python=False)
    monkeypatch.setattr(sys, "executable", str(write_program("command", COMMAND)))
    slurm.main(["--print", "--nodes=2", "--gpus=4", "--name=a\n#SBATCH b", "--", *RUN])
    *words, script = shlex.split(capsys.readouterr().out)
    assert {"sbatch", "--ntasks=8", "--gpus-per-node=4", "--job-name=a\n#SBATCH b"} < set(words)
    job = subprocess.Popen(
        ["sh", "-c", script.removeprefix("--wrap=")], env=os.environ | {"SLURM_JOB_ID": "7"}
    )
    if plan == "wait":
        wait_until_started()
        job.send_signal(signal.SIGUSR1)
    assert job.wait() == status and read_started_commands() == [
        ["-m", "launch.main", "--distributed", *RUN]
    ]
    expected = ["requeue 7\n"] if plan == "wait" else []
    assert [path.read_text() for path in Path().glob("requeued")] == expected
    assert not Path("x").exists()
