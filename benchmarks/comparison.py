"""Runs the peer's and our side of each job in separate processes, and prints a result table."""

import contextlib
import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from benchmarks.job import Job, Result, get_peak_gigabytes, measure
from benchmarks.turns import wait_until

# Absolute for images in [0, 1], and otherwise relative to the largest output.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.02}
PROCESS_TIMEOUT_SECONDS = 1200
_HEADINGS = (
    *("Job", "Size", "Batch", "Peer s", "Ours s", "Ratio", "Peer GB", "Ours GB", "Compile s"),
    *("Peer's share", "Our share", "Difference"),
)


type JobRunner = Callable[[], tuple[Result, Result]]  # returns the peer's result and ours


class JobError(Exception):
    """A benchmark process failed or timed out."""


def _run_process(command: Sequence[str], job: Job, deadline: float) -> tuple[str, float]:
    """Return the stdout and peak gigabytes of `command`, run offline with the job's own cache."""
    timeout = min(deadline - time.monotonic(), PROCESS_TIMEOUT_SECONDS)
    if timeout <= 0:
        raise JobError("it timed out")
    environment = os.environ | {
        "GAN_CONTROLS_CACHE": f"{job.exchange_directory}/cache",
        "HF_HUB_OFFLINE": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share the GPU.
    }
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[1],
            env=environment,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )

        def kill_process_group() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer, start = threading.Timer(timeout, kill_process_group), time.monotonic()
        timer.start()
        try:
            _, process.returncode, usage = os.wait4(process.pid, 0)
        finally:
            timer.cancel()
            kill_process_group()
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            if time.monotonic() - start >= timeout:
                raise JobError("it timed out")
            raise JobError(stderr.read()[-2000:] or "it was killed")
        return stdout.read(), get_peak_gigabytes(usage)


def _run_side(python: str, package: str, job: Job, deadline: float) -> Result:
    """Run one side of `job`. It either times itself, or returns a command to be timed here."""
    stdout, _ = _run_process(job.get_command(python, package), job, deadline)
    result = json.loads(stdout.splitlines()[-1])
    if "command" not in result:
        return result
    peaks: list[float] = []

    def prepare_command(seed: int) -> list[str]:
        if job.image_file_size:
            job.write_image_files(seed)
        return [part.replace("{seed}", str(seed)) for part in result["command"]]

    def run_command(command: list[str]) -> None:
        _, peak_gigabytes = _run_process(command, job, deadline)
        peaks.append(peak_gigabytes)

    times = measure(job, run_command, prepare_command)
    return result | times | {"gigabytes": max(peaks[1:])}


def format_row(job: Job, peer: Result, ours: Result, matmul_rate: float) -> list[str]:
    """Return the table cells of `job`.

    Both sides' fractions of `matmul_rate` use the peer's FLOP count, so ours can exceed 100% where
    we skip work.
    """
    sides, flops = (peer, ours), peer.get("flops")
    return [
        job.name,
        *(str(number or "") for number in (job.size, job.batch)),
        *(f"{side['seconds']:.3g}" if side else "" for side in sides),
        f"{peer['seconds'] / ours['seconds']:.2f}x" if peer else "",
        *(f"{side['gigabytes']:.2f}" if side else "" for side in sides),
        f"{max(ours['first'] - ours['seconds'], 0):.0f}",
        *(f"{flops / side['seconds'] / matmul_rate:.0%}" if flops else "" for side in sides),
        f"{ours['difference']:.0e}" if "difference" in ours else "",
    ]


def _create_serial_runners(
    jobs: Sequence[Job], peer_python: str, deadline: float
) -> Iterator[JobRunner]:
    def run_job(job: Job) -> tuple[Result, Result]:
        with tempfile.TemporaryDirectory() as directory:
            job = job._replace(exchange_directory=directory)
            peer = _run_side(peer_python, "peers", job, deadline) if job.has_peer else {}
            return peer, _run_side(sys.executable, "ours", job, deadline)

    return (functools.partial(run_job, job) for job in jobs)


class _WaitingProcess:
    """One side of a job. It starts immediately, and is timed on the first `get_result`."""

    def __init__(self, job: Job, package: str, future: Future[Result]) -> None:
        self._turn, self._future = job.get_turn(package), future

    def wait_until_ready(self) -> None:
        wait_until(lambda: self._turn.is_requested() or self._future.done())

    def get_result(self) -> Result:
        self._turn.grant()
        return self._future.result()


def _create_concurrent_runners(
    jobs: Sequence[Job], peer_python: str, deadline: float
) -> Iterator[JobRunner]:
    """Start and compile all jobs concurrently. No process is timed until all are idle."""

    def run_ours(job: Job, peer: _WaitingProcess) -> Result:
        peer.wait_until_ready()  # It has then written the weights that our side loads.
        return _run_side(sys.executable, "ours", job, deadline)

    def run_job(job: Job, peer: _WaitingProcess, ours: _WaitingProcess) -> tuple[Result, Result]:
        try:
            peer_result = peer.get_result()
        finally:
            our_result = ours.get_result()
        if job.autocast:  # Our output is compared with the float32 peer's alone.
            our_result = {key: value for key, value in our_result.items() if key != "difference"}
        return peer_result, our_result

    # The directory is removed first, which terminates the processes that are still waiting.
    with ThreadPoolExecutor(2 * len(jobs)) as pool, tempfile.TemporaryDirectory() as root:
        pairs = []
        our_processes: dict[Job, _WaitingProcess] = {}  # The two peers of a job share ours.
        for job in jobs:
            key = job._replace(autocast=False)
            job = job._replace(exchange_directory=tempfile.mkdtemp(dir=root), takes_turns=True)
            future = pool.submit(_run_side, peer_python, "peers", job, deadline)
            peer = _WaitingProcess(job, "peers", future)
            if key not in our_processes:
                our_processes[key] = _WaitingProcess(job, "ours", pool.submit(run_ours, job, peer))
            pairs.append((peer, our_processes[key]))
        for process in itertools.chain(*pairs):
            process.wait_until_ready()
        for job, pair in zip(jobs, pairs, strict=True):
            yield functools.partial(run_job, job, *pair)


def compare(
    jobs: Sequence[Job], peer_python: Path, timeout_seconds: float, *, concurrent: bool = False
) -> list[str]:
    """Time `jobs`, print the table, and return one message per failure.

    Args:
        jobs: A job of kind "matmul" sets the reference FLOP rate of the jobs after it.
        peer_python: An interpreter that has PyTorch.
        timeout_seconds: The limit for all jobs together.
        concurrent: Whether the jobs compile concurrently. They are still timed one at a time.
    """
    create_runners = _create_concurrent_runners if concurrent else _create_serial_runners
    runners = create_runners(jobs, str(peer_python), time.monotonic() + timeout_seconds)
    failures = []
    matmul_rate = float("nan")
    versions = dict[str, None]()
    print("|", " | ".join(_HEADINGS), "|\n" + "|---" * len(_HEADINGS) + "|")
    for job, run_job in zip(jobs, runners, strict=True):
        name = f"{job.name} at {job.size}, batch {job.batch}"
        try:
            peer, ours = run_job()
        except JobError as error:
            failures.append(f"{name} did not finish: {error}")
            continue
        if job.kind == "matmul":
            matmul_rate = peer["flops"] / min(peer["seconds"], ours["seconds"])
        versions |= dict.fromkeys(side["version"] for side in (peer, ours) if side)
        print("|", " | ".join(format_row(job, peer, ours, matmul_rate)), "|", flush=True)
        if not ours.get("difference", 0) <= TOLERANCES[job.precision]:
            failures.append(f"{name}: the two outputs differ, so the times are not comparable.")
    machine = f"{os.cpu_count()} cores; matmul rate {matmul_rate / 1e9:.0f} GFLOP/s"
    print(f"\n{'; '.join(versions)}; {machine}")
    return failures
