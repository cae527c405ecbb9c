"""Run on a Cloud TPU (v2 to v6e), from a checkout, through gcloud.

examples:
  python -m launch.tpu keep --name=faces --zone=us-west4-a --type=v5litepod-16 \\
      --version=v2-alpha-tpuv5-lite --spot -- --config=configs/ffhq.py \\
      --config.data.path=gs://my-bucket/ffhq.zip --workdir=gs://my-bucket/faces
  python -m launch.tpu status --name=faces --zone=us-west4-a
  python -m launch.tpu run --name=faces --zone=us-west4-a --module=check

actions:
  create           request the TPU as a queued resource, and wait until it is ready
  delete           delete the TPU and its queued resource
  install          copy this checkout to every worker, and install it
  run              start the command after -- on every worker, and return
  status           show the TPU's state, whether the command runs, and the end of its log
  stop             make it save and exit
  keep             create, install and run, and do so again after each preemption
"""

import argparse
import contextlib
import re
import signal
import sys
import time
from pathlib import PurePosixPath

from launch.cli import command, remote_command, tpu_resource
from launch.cli.tpu_resource import MAX_FAILURES, TpuResource
from launch.cli.tpu_workers import CHECKOUT, SHIPPED, TpuWorkers

DEFAULT_CACHE_NAME = ".gan-controls-cache"  # Run directories and datasets ignore hidden entries.
_FAILURE_WINDOW_SECONDS = 3600  # A failure after a longer run resets the count of failures.
# The outcomes of an attempt, besides a worker's status.
_LOST, _NOT_STARTED = "lost", "not started"


class Supervisor:
    """The `keep` action: restarts the command, and replaces the TPU, until the command ends."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self._resource, self._workers = TpuResource(flags), TpuWorkers(flags)
        self._is_command_running = False

    def run(self) -> None:
        """Run the command to its end, then delete the TPU if it was requested here."""
        self._resource.get_state()  # Not retried, so that a wrong --zone or --project fails now.
        try:
            self._run_until_done()
        finally:
            if self._is_command_running:
                print("The command keeps running. The same `keep` line resumes supervising it.")
                self._resource.print_reminder()
            else:
                self._resource.release()

    def _run_until_done(self) -> None:
        failure_count, status = 0, _NOT_STARTED
        while True:
            request_count = self._resource.request_count
            self._resource.wait_until_ready()
            is_new_node = self._resource.request_count > request_count
            start_time = time.monotonic()
            status = self._run_attempt(needs_install=is_new_node or not status.isdecimal())
            if status == "0":
                return
            if status == str(command.OUT_OF_MEMORY):
                print(
                    f"Error: launch.{self.flags.module} ran out of memory, and is not restarted. "
                    "The log above says how to reduce its memory use.",
                    file=sys.stderr,
                )
                sys.exit(command.OUT_OF_MEMORY)
            if status in (_LOST, "none", str(command.INTERRUPTED)):
                continue
            if self.flags.module == "check" and status != _NOT_STARTED:
                raise ChildProcessError(f"launch.check failed with status {status}.")
            is_early = time.monotonic() - start_time < _FAILURE_WINDOW_SECONDS
            if (failure_count := 1 + failure_count * is_early) == MAX_FAILURES:
                raise ChildProcessError(
                    f"The command failed {MAX_FAILURES} times in a row, as shown above."
                )

    def _run_attempt(self, *, needs_install: bool) -> str:
        """Start the command unless it is running, and return the outcome when it ends."""
        try:
            if self._workers.get_first_status() != "running":
                self._workers.stop_command()  # The other workers may still wait for the first.
                if needs_install:
                    self._workers.upload_and_install()
                self._workers.start_command()
        except ChildProcessError as error:
            tpu_resource.wait_before_retry(error)
            return _LOST if self._resource.wait_for_state().is_lost else _NOT_STARTED
        self._is_command_running = True
        while (status := self._wait_for_status()) == "running":
            time.sleep(tpu_resource.POLL_SECONDS)
        self._is_command_running = False
        if status != _LOST:
            with contextlib.suppress(ChildProcessError):
                self._workers.print_logs()
        return status

    def _wait_for_status(self) -> str:
        """Return the command's status. Repairs and network errors delay it, and are not raised."""
        while not (state := self._resource.wait_for_state()).is_lost:
            if not state.is_ready:
                time.sleep(tpu_resource.POLL_SECONDS)
                continue
            try:
                if (status := self._workers.get_first_status()) == "running":
                    return status
                return _combine_statuses(status, self._workers.get_final_statuses())
            except ChildProcessError as error:
                tpu_resource.wait_before_retry(error)
        return _LOST


def _combine_statuses(first_status: str, statuses: list[str]) -> str:
    """Any worker can be JAX's process 0, and any can fail alone, which aborts the others."""
    if str(command.OUT_OF_MEMORY) in statuses:
        return str(command.OUT_OF_MEMORY)
    failures = [status for status in statuses if status.isdecimal() and status != "0"]
    return failures[0] if first_status == "0" and failures else first_status


def _create_tpu(resource: TpuResource) -> None:
    state = resource.get_state()
    if state.exists and not state.is_final:
        raise FileExistsError(f"{resource.flags.name} already exists: {state}.")
    try:
        resource.wait_until_ready()
    except (KeyboardInterrupt, ChildProcessError):
        resource.release()
        raise


def _get_existing_state(resource: TpuResource) -> tpu_resource.TpuState:
    if not (state := resource.get_state()).exists:
        flags = resource.flags
        raise FileNotFoundError(f"--zone={flags.zone} has no TPU or request for {flags.name}.")
    resource.report_state(state)
    return state


def _run_action(flags: argparse.Namespace) -> None:
    resource, workers = TpuResource(flags), TpuWorkers(flags)
    steps = {
        "create": resource.submit_request,
        "install": workers.upload_and_install,
        "run": workers.start_command,
        "status": workers.print_logs,
        "delete": lambda: resource.submit_deletion(flags.name),
    }
    match flags.action:
        case "stop":
            workers.stop_command()
        case "keep" if flags.print:
            for step in steps.values():
                step()
        case action if flags.print or action in ("install", "run"):
            steps[action]()
        case "keep":
            Supervisor(flags).run()
        case "create":
            _create_tpu(resource)
        case "status":
            if _get_existing_state(resource).is_ready:
                workers.print_logs()
        case "delete":
            _get_existing_state(resource)
            resource.delete()


def _check_flags(parser: command.Parser, flags: argparse.Namespace) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9-]*", flags.name):
        parser.error(f"--name={flags.name} must be small letters, digits and -, from a letter on")
    if flags.action in ("create", "keep") and not (flags.type and flags.version):
        parser.error(f"{flags.action} needs --type and --version")
    if re.match(r"(tpu|v)[7-9]", flags.type or "", re.IGNORECASE):
        parser.error(
            f"--type={flags.type} is not available through the Cloud TPU API, which ends at v6e. "
            "Create TPU7x and later with Compute Engine or GKE"
        )
    for argument in (value for value in flags.gcloud if not value.startswith("--")):
        parser.error(f"--gcloud={argument} must be one complete flag, as in --gcloud=--tags=ssh")
    if flags.action in ("install", "keep") and not (CHECKOUT / SHIPPED[0]).exists():
        parser.error(f"{flags.action} copies a checkout, so run it from one")
    starts_command = flags.action in ("run", "keep")
    if bool(flags.arguments) != starts_command and not (starts_command and flags.module == "check"):
        parser.error(
            f"run and keep, and no others, take the flags of launch.{flags.module} after --"
        )
    config = remote_command.get_flag_value("--config", flags.arguments).partition(":")[0]
    if config and not (config.startswith("configs/") and (CHECKOUT / config).is_file()):
        parser.error(f"--config={config} must be a file in configs/, which the workers get")


def _get_output_url(parser: command.Parser, flags: argparse.Namespace) -> str:
    """Return the command's --workdir or --out, which only launch.check may omit."""
    output_flag = "--workdir" if flags.module == "main" else "--out"
    url = remote_command.get_flag_value(output_flag, flags.arguments)
    is_required = flags.arguments and flags.module != "check"
    if (url or is_required) and not re.match(r"gs://[^/]", url):
        parser.error(f"give {output_flag}=gs://BUCKET/NAME, since a TPU's disks go with it")
    return url


def _resolve_cache_url(parser: command.Parser, cache: str | None, output_url: str) -> str:
    """Return the URL of the bucket cache for --cache=`cache`, or "" for no cache."""
    output_path = PurePosixPath(output_url.removeprefix("gs://"))
    if cache is None:
        return output_url and f"gs://{output_path.parts[0]}/{DEFAULT_CACHE_NAME}"
    if cache == "none":
        return ""
    if not re.match(r"gs://[^/]+/[^/]", cache):
        parser.error(f"--cache={cache} must be gs://BUCKET/NAME or none")
    cache_path = PurePosixPath(cache.removeprefix("gs://"))
    is_nested = cache_path.is_relative_to(output_path) or output_path.is_relative_to(cache_path)
    if output_url and is_nested:
        parser.error(f"--cache={cache} and the output {output_url} must not contain each other")
    return cache


def _create_parser() -> command.Parser:
    parser = command.Parser("tpu", __doc__)
    flag = parser.add_argument
    flag("action", choices=("create", "install", "run", "status", "stop", "keep", "delete"))
    flag("--name", required=True, help="of the TPU")
    flag("--zone", required=True)
    flag("--project", help="default: gcloud's")
    flag("--tunnel_through_iap", action="store_true", help="connect through Identity-Aware Proxy")
    flag(
        "--cache",
        metavar="gs://BUCKET/NAME",
        help="for prepared datasets and compiled programs, or none "
        f"(default: {DEFAULT_CACHE_NAME} in the bucket of --workdir or --out)",
    )
    group = parser.add_argument_group("the request, for create and keep")
    flag = group.add_argument
    flag("--type", help="as in v5litepod-16")
    flag("--version", help="the TPU's software, as in v2-alpha-tpuv5-lite")
    flag("--network", help="the VPC network (default: default)")
    flag("--subnetwork", help="a subnetwork of --network")
    flag("--internal_ips", action="store_true", help="assign no external IP addresses")
    flag("--service_account", metavar="EMAIL", help="default: Compute Engine's")
    flag("--gcloud", action="append", default=[], metavar="FLAG", help="as in --gcloud=--tags=ssh")
    flag = group.add_mutually_exclusive_group().add_argument
    flag("--spot", action="store_true", help="cheaper, and preemptible at any time")
    flag("--reserved", action="store_true", help="consume any matching reservation")
    flag("--reservation", metavar="NAME", help="consume this reservation")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _create_parser()
    flags = remote_command.parse(parser, argv)
    _check_flags(parser, flags)
    flags.cache = _resolve_cache_url(parser, flags.cache, _get_output_url(parser, flags))
    _run_action(flags)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    command.run(main)
