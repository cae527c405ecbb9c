"""Run commands in subprocesses, alone or as the hosts of a cluster on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start_process(*arguments, cwd=None, **environment):
    """Start Python with `arguments` and the extra variables `environment`, capturing its output."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_output(process, status=0):
    """Wait for `process`, assert that it exits with `status`, and return its output."""
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def create_host_flags(count=2):
    """Return the flags of each of `count` hosts, with a coordinator on a free loopback port."""
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        address = f"--coordinator=127.0.0.1:{probe_socket.getsockname()[1]}"
    return [(address, f"--hosts={count}", f"--host={index}") for index in range(count)]


def create_summing_arguments(**options):
    """Return the Python arguments that call `summing.train(**options)`."""
    return "-m", "tests.support.summing", json.dumps(options, default=str)


def wait_until(condition, process):
    """Poll `condition`, and fail on a timeout or if `process` exits first."""
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def kill_after_save(process, run, signal_number, delay_seconds, during_save):
    """Signal a training process after its first checkpoint, and assert that it saw no corruption.

    Args:
        process: A process that has just been started on `run`.
        run: Its run directory.
        signal_number: The signal to send.
        delay_seconds: The time to wait after the first checkpoint.
        during_save: Whether to also wait until another save is in progress.
    """
    previous_steps = run.steps[-1:]
    wait_until(lambda: run.steps[-1:] > previous_steps, process)
    time.sleep(delay_seconds)
    if during_save:
        wait_until(lambda: any(run.checkpoints.glob("*tmp*")), process)
    process.send_signal(signal_number)
    expected_status = 130 if signal_number == signal.SIGTERM else -signal_number
    assert "is corrupt" not in wait_for_output(process, expected_status)
