"""An in-process `gcloud compute tpus` for one TPU, whose workers are directories and real shells.

State names and JSON fields follow the Cloud TPU API v2. Release tracks follow gcloud 588.
"""

import json
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_PARENT = "projects/p/locations/z"
_ALPHA_FLAGS = {"--reservation", "--provisioning-model", "--tunnel-through-iap"}
_DELETABLE_STATES = ("ACCEPTED", "WAITING_FOR_RESOURCES", "FAILED", "SUSPENDED")
_NODE_STATES = {"PROVISIONING": "CREATING", "ACTIVE": "READY", "SUSPENDING": "DELETING"}
_MAX_CALLS = 3000  # Turns an endless polling loop into a test failure.
_run_subprocess = subprocess.run


def _create_request(name: str, node_name: str, state: dict[str, Any]) -> dict[str, Any]:
    tpu = {"nodeSpec": [{"nodeId": node_name}]}
    return {"name": f"{_PARENT}/queuedResources/{name}", "tpu": tpu, "state": state}


class FakeGcloud:
    """The request advances by one state each time that the queued resources are listed.

    Attributes:
        failing_calls: (command, number from 1) pairs that fail without any effect.
        request_errors: The errors with which the next requests fail, instead of provisioning.
        should_interrupt: When it first returns True before a call, KeyboardInterrupt is raised.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.worker_count, self.requires_iap = 1, False
        self.request_name, self.request_state, self.node_state = "faces", "", ""
        self.error: dict[str, Any] = {}
        self.request_errors: list[dict[str, Any]] = []
        self.failing_calls: set[tuple[str, int]] = set()
        self.should_interrupt: Callable[[], bool] = lambda: False
        self.calls: list[str] = []
        self.create_arguments: Sequence[str] = ()
        self.transitions = {
            "CREATING": "ACCEPTED",
            "ACCEPTED": "WAITING_FOR_RESOURCES",
            "WAITING_FOR_RESOURCES": "PROVISIONING",
            "PROVISIONING": "ACTIVE",
            "SUSPENDING": "SUSPENDED",
            "DELETING": "",
        }

    @property
    def is_empty(self) -> bool:
        return not self.request_state and not self.node_state

    @property
    def mutations(self) -> list[str]:
        return [call for call in self.calls if not call.endswith(("list", "ssh"))]

    def set_request_state(self, state: str) -> None:
        self.request_state, self.node_state = state, _NODE_STATES.get(state, "")
        shutil.rmtree(self.directory / "workers", ignore_errors=True)

    def run(self, arguments: Sequence[str], **options: Any) -> subprocess.CompletedProcess[str]:
        """Replaces `subprocess.run`. Programs other than gcloud run normally."""
        if arguments[0] != "gcloud":
            return _run_subprocess(arguments, **options)
        if self.should_interrupt():
            self.should_interrupt = lambda: False
            raise KeyboardInterrupt
        group, action, *rest = arguments[arguments.index("tpus") + 1 :]
        flags = dict(argument.partition("=")[::2] for argument in rest)
        assert "--zone" in flags and (arguments[1] == "alpha" or not _ALPHA_FLAGS & set(flags))
        self.calls.append(call := f"{group} {action}")
        assert len(self.calls) < _MAX_CALLS
        if (key := (call, self.calls.count(call))) in self.failing_calls:
            self.failing_calls.remove(key)
            return subprocess.CompletedProcess(arguments, 1)
        status, output = 0, ""
        match group, action:
            case "queued-resources", "list":
                output = json.dumps(self._list_requests())
            case "tpu-vm", "list":
                nodes = {"faces-2": "READY", "faces": self.node_state}.items()
                output = json.dumps([{"name": f"nodes/{x}", "state": y} for x, y in nodes if y])
            case "queued-resources", "create":
                assert self.is_empty
                self.create_arguments, self.request_name = arguments, rest[0]
                self.error = self.request_errors.pop(0) if self.request_errors else {}
                self.set_request_state("CREATING")
            case "queued-resources", "delete":
                is_forced = self.request_state == "ACTIVE" and "--force" in flags
                assert rest[0] == self.request_name
                assert is_forced or self.request_state in _DELETABLE_STATES
                self.set_request_state("DELETING")
            case "tpu-vm", "delete":
                assert self.node_state and not self.request_state
                self.set_request_state("")
            case "tpu-vm", "ssh" | "scp":
                assert ("--tunnel-through-iap" in flags) == self.requires_iap
                status, output = self._run_on_workers(rest, flags, options["stdout"])
            case _:
                raise AssertionError(f"Unexpected command: {arguments}")
        return subprocess.CompletedProcess(arguments, status, output)

    def _list_requests(self) -> list[dict[str, Any]]:
        if (marker := self.directory / "preempted").exists():
            marker.unlink()
            if self.request_state:
                self.set_request_state("SUSPENDING")
            else:
                self.node_state = "PREEMPTED"
        elif self.request_state == "PROVISIONING" and self.error:
            self.set_request_state("FAILED")
        elif self.request_state in self.transitions:
            self.set_request_state(self.transitions[self.request_state])
        state: dict[str, Any] = {"state": self.request_state}
        if self.request_state == "FAILED":
            state["failedData"] = {"error": self.error}
        requests = [_create_request("faces-2", "faces-2", {"state": "ACTIVE"})]
        if self.request_state:
            requests.append(_create_request(self.request_name, "faces", state))
        return requests

    def _run_on_workers(
        self, arguments: list[str], flags: dict[str, str], stdout: int | None
    ) -> tuple[int, str]:
        if self.node_state != "READY":
            return 255, ""
        status, output = 0, ""
        for index in range(self.worker_count if flags["--worker"] == "all" else 1):
            (home := self.directory / f"workers/{index}").mkdir(parents=True, exist_ok=True)
            if "--command" not in flags:
                shutil.copy(arguments[0], home / arguments[1].partition(":")[2])
                continue
            shell = ["sh", "-c", flags["--command"]]
            result = _run_subprocess(shell, cwd=home, stdout=stdout, text=True, check=False)
            status, output = status or result.returncode, output + (result.stdout or "")
        return status, output
