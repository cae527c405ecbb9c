"""Install, start, inspect and stop a command on the workers of a Cloud TPU, over SSH."""

import argparse
import shlex
import tempfile
from pathlib import Path

from launch.cli import remote_command
from launch.cli.tpu_resource import call_gcloud

CHECKOUT = Path(__file__).parents[2]
SHIPPED = (
    *("pyproject.toml", "constraints.txt", ".python-version", "README.md", "LICENSE"),
    *("configs", "ctrl_sis_jax", "eval", "gan_core", "giraffe_hd_jax", "launch"),
)
_ARCHIVE = "gan-controls.tar.gz"

# The scripts that the workers run. A live command holds a lock on `.running`.
_ENTER = "mkdir -p gan-controls && cd gan-controls || exit 1; "
_INSTALL = (
    f"tar -xzf ../{_ARCHIVE} && python3 -m pip install --quiet --upgrade --target .uv uv && "
    ".uv/bin/uv venv --quiet --allow-existing .venv && "
    ".uv/bin/uv pip install --quiet --python .venv -c constraints.txt -e '.[tpu]'"
)
_START = (
    "exec 9>.running; flock -n 9 || {{ echo 'A command is running already.' >&2; exit 1; }}; "
    "rm -f status; nohup sh -c {wrapped} </dev/null >>log 2>&1 &"
)
_STATUS = (
    "if flock -n .running true; then cat status 2>/dev/null || echo none; else echo running; fi"
)
_STOP = (
    'flock -n .running true || { kill "$(cat pid)"; '
    'flock -w 300 .running true || { kill -9 "$(cat pid)"; flock .running true; }; }'
)


class TpuWorkers:
    """The workers of the TPU `flags.name`.

    A worker's status is "running", its command's exit status, or "none" if it has recorded none.
    Every method raises ChildProcessError if a worker is unreachable or its script fails.
    """

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags

    def _call_gcloud(self, *arguments: str, capture: bool = False) -> str:
        use_iap = self.flags.tunnel_through_iap
        arguments = ("tpu-vm", *arguments, *["--tunnel-through-iap"] * use_iap)
        return call_gcloud(self.flags, *arguments, alpha=use_iap, capture=capture)

    def _run_script(self, script: str, worker: str = "all", *, capture: bool = False) -> str:
        arguments = (self.flags.name, f"--worker={worker}", f"--command={_ENTER}{script}")
        return self._call_gcloud("ssh", *arguments, capture=capture)

    def upload_and_install(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            archive = _ARCHIVE if self.flags.print else f"{directory}/{_ARCHIVE}"
            options = ("-czf", archive, "--exclude=__pycache__", "-C", str(CHECKOUT))
            remote_command.call(self.flags, "tar", *options, *SHIPPED)
            self._call_gcloud("scp", archive, f"{self.flags.name}:{_ARCHIVE}", "--worker=all")
        self._run_script(_INSTALL)

    def start_command(self) -> None:
        cache_url = shlex.quote(self.flags.cache)
        environment = f"PYTHONUNBUFFERED=1 GAN_CONTROLS_BUCKET_CACHE={cache_url}"
        line = remote_command.build_host_command(".venv/bin/python", self.flags)
        wrapped = f"{environment} {line} & echo $! >pid; wait $!; echo $? >status"
        self._run_script(_START.format(wrapped=shlex.quote(wrapped)))

    def stop_command(self) -> None:
        self._run_script(_STOP)

    def print_logs(self) -> None:
        self._run_script(f"tail -c 4000 log 2>/dev/null; printf '\\nStatus: '; {_STATUS}")

    def get_first_status(self) -> str:
        return self._run_script(_STATUS, "0", capture=True).strip()

    def get_final_statuses(self) -> list[str]:
        """Return every worker's status, in any order, after up to a minute for each to exit."""
        return self._run_script(f"flock -w 60 .running true; {_STATUS}", capture=True).split()
