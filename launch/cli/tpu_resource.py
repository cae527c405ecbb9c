"""The life cycle of one Cloud TPU: its queued resource and the node that this provisions."""

import argparse
import dataclasses
import json
import re
import shlex
import time
from pathlib import PurePosixPath
from typing import Any

from launch.cli import remote_command

POLL_SECONDS = 60.0
MAX_FAILURES = 3  # consecutive, for a failure that may or may not be transient

_FINAL_REQUEST_STATES = ("FAILED", "SUSPENDED")
_QUEUED_REQUEST_STATES = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING")
_UNDELETABLE_REQUEST_STATES = ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING")
_FINAL_NODE_STATES = ("PREEMPTED", "TERMINATED")
# Values of google.rpc.Code.
_CAPACITY_CODES = (8, 14)  # RESOURCE_EXHAUSTED, UNAVAILABLE
_SERVICE_ERROR_CODES = (2, 4, 10, 13)  # UNKNOWN, DEADLINE_EXCEEDED, ABORTED, INTERNAL


def call_gcloud(
    flags: argparse.Namespace, *arguments: str, alpha: bool = False, capture: bool = False
) -> str:
    """Run `gcloud compute tpus ARGUMENTS`, and return its standard output if `capture` is set."""
    group = ("gcloud", *["alpha"] * alpha, "compute", "tpus")
    return remote_command.call(
        flags, *group, *arguments, *_get_location(flags), "--quiet", quiet=capture
    )


def _get_location(flags: argparse.Namespace) -> list[str]:
    return [f"--zone={flags.zone}", *[f"--project={flags.project}"] * bool(flags.project)]


def wait_before_retry(error: ChildProcessError) -> None:
    print(f"{error} Retrying in {POLL_SECONDS:.0f} seconds.", flush=True)
    time.sleep(POLL_SECONDS)


@dataclasses.dataclass(frozen=True)
class TpuState:
    """The API's state names. A state is empty if its queued resource or node does not exist."""

    node_state: str
    request_state: str = ""
    request_name: str = ""
    error_code: int = 0
    error_message: str = ""

    @property
    def exists(self) -> bool:
        return bool(self.request_state or self.node_state)

    @property
    def is_ready(self) -> bool:
        return self.node_state == "READY" and self.request_state in ("", "ACTIVE")

    @property
    def is_final(self) -> bool:
        """Whether it can never become ready, and consumes quota until it is deleted."""
        return self.request_state in _FINAL_REQUEST_STATES or self.node_state in _FINAL_NODE_STATES

    @property
    def is_lost(self) -> bool:
        """Whether the workers and their disks are gone, or are being deleted."""
        is_node_gone = self.node_state in ("", "DELETING")
        return self.is_final or is_node_gone or self.request_state in ("SUSPENDING", "DELETING")

    @property
    def is_out_of_capacity(self) -> bool:
        """RESOURCE_EXHAUSTED also reports an exceeded quota, which waiting does not fix."""
        is_quota_error = re.search(r"quota|\blimit\b", self.error_message, re.IGNORECASE)
        return self.error_code in _CAPACITY_CODES and not is_quota_error

    def __str__(self) -> str:
        reason = f" ({self.error_message})" * bool(self.error_message)
        request = f"queued resource {self.request_state}{reason}, " * bool(self.request_state)
        return f"{request}node {self.node_state or 'absent'}"


class TpuResource:
    """Requests, polls and deletes the TPU `flags.name`.

    Attributes:
        request_count: The number of requests that this object has submitted.
    """

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.request_count = 0
        self._reported_state: TpuState | None = None

    def _list_resources(self, group: str) -> list[dict[str, Any]]:
        """Unlike `describe`, `list` distinguishes a missing resource from a network error."""
        output = call_gcloud(self.flags, group, "list", "--format=json", capture=True)
        return json.loads(output or "[]")

    def get_state(self) -> TpuState:
        """Query the node, and the queued resource for that node alone, whatever its name."""
        name = self.flags.name
        requests = [
            request
            for request in self._list_resources("queued-resources")
            if [spec.get("nodeId") for spec in request.get("tpu", {}).get("nodeSpec", [])] == [name]
        ]
        nodes = {PurePosixPath(node["name"]).name: node for node in self._list_resources("tpu-vm")}
        node_state = nodes[name].get("state", "STATE_UNSPECIFIED") if name in nodes else ""
        has_live_node = node_state not in ("", *_FINAL_NODE_STATES)
        states = []
        for request in requests:
            details = request.get("state", {})
            error = details.get("failedData", {}).get("error", {})
            state = TpuState(
                node_state,
                details.get("state", "STATE_UNSPECIFIED"),
                PurePosixPath(request["name"]).name,
                error.get("code", 0),
                error.get("message", ""),
            )
            # A request that ended earlier does not describe a node that was created since.
            if not (state.request_state in _FINAL_REQUEST_STATES and has_live_node):
                states.append(state)
        return min(states, key=lambda state: state.is_final, default=TpuState(node_state))

    def report_state(self, state: TpuState) -> None:
        """Print `state`, unless it is the one printed last."""
        if state != self._reported_state:
            print(f"{self.flags.name}: {state}", flush=True)
        self._reported_state = state

    def submit_request(self) -> None:
        """Create the queued resource, without waiting for capacity."""
        flags = self.flags
        options = {
            "node-id": flags.name,
            "accelerator-type": flags.type,
            "runtime-version": flags.version,
            "spot": flags.spot,
            "reserved": flags.reserved,
            "reservation": flags.reservation,
            "network": flags.network,
            "subnetwork": flags.subnetwork,
            "internal-ips": flags.internal_ips,
            "service-account": flags.service_account,
        }
        arguments = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in options.items()
            if value
        ]
        self.request_count += 1  # Before the call, which may be interrupted after it takes effect.
        create = ("queued-resources", "create", flags.name, *arguments, *flags.gcloud)
        call_gcloud(flags, *create, alpha=bool(flags.reservation))

    def submit_deletion(self, request_name: str) -> None:
        """Delete a queued resource and its node, or only the node if `request_name` is empty."""
        if request_name:
            call_gcloud(self.flags, "queued-resources", "delete", request_name, "--force")
        else:
            call_gcloud(self.flags, "tpu-vm", "delete", self.flags.name)

    def wait_until_ready(self) -> None:
        """Wait for the node, and request one whenever there is none or it was preempted.

        Raises:
            ChildProcessError: The first request is rejected, a request fails for a reason other
                than capacity, or another client deletes the request while it is queued.
        """
        failure_count, is_queued = 0, False
        while not (state := self.wait_for_state()).is_ready:
            if is_queued and not state.exists:
                raise ChildProcessError(f"The request for {self.flags.name} was deleted elsewhere.")
            is_queued |= state.request_state in _QUEUED_REQUEST_STATES
            if state.request_state == "FAILED" and self.request_count:
                failure_count = 0 if state.is_out_of_capacity else failure_count + 1
                max_failures = MAX_FAILURES if state.error_code in _SERVICE_ERROR_CODES else 1
                if failure_count >= max_failures:
                    raise ChildProcessError(
                        f"The request for {self.flags.name} failed with code {state.error_code}: "
                        f"{state.error_message}"
                    )
            if state.is_final or not state.exists:
                is_queued = False
                self._replace_request(state)
            else:
                time.sleep(POLL_SECONDS)

    def _replace_request(self, state: TpuState) -> None:
        """Delete what `state` describes, if anything, and submit a new request."""
        if state.exists:
            self.delete()
        if state.request_state == "FAILED" and self.request_count:
            time.sleep(POLL_SECONDS)
        try:
            self.submit_request()
        except ChildProcessError as error:
            # Flags that were accepted once are valid. If the request exists, it has the reason.
            if self.request_count == 1 and not self.get_state().exists:
                raise
            wait_before_retry(error)

    def wait_for_state(self) -> TpuState:
        """Return and report the state, retrying for as long as the API is unreachable."""
        while True:
            try:
                self.report_state(state := self.get_state())
                return state
            except ChildProcessError as error:
                wait_before_retry(error)

    def delete(self) -> None:
        """Delete the queued resource and the node, after any state in which the API refuses to."""
        failure_count = 0
        while (state := self.wait_for_state()).exists:
            if state.request_state in _UNDELETABLE_REQUEST_STATES or state.node_state == "DELETING":
                time.sleep(POLL_SECONDS)
                continue
            try:
                self.submit_deletion(state.request_name)
            except ChildProcessError as error:
                if (failure_count := failure_count + 1) == MAX_FAILURES:
                    raise
                wait_before_retry(error)

    def release(self) -> None:
        """Delete the TPU if this object requested it, and otherwise say that it remains."""
        try:
            if not self.wait_for_state().exists:
                return
            if self.request_count:
                print(f"Deleting {self.flags.name}. Ctrl-C skips this.", flush=True)
                self.delete()
            else:
                self.print_reminder()
        except (KeyboardInterrupt, ChildProcessError):
            self.print_reminder()
            raise

    def print_reminder(self) -> None:
        arguments = shlex.join([f"--name={self.flags.name}", *_get_location(self.flags)])
        print(
            f"{self.flags.name} was not deleted. It is billed while it has a node, and consumes "
            f"quota in any state. To delete it:\n  python -m launch.tpu delete {arguments}",
            flush=True,
        )
