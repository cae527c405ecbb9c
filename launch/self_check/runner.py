"""Runs the checks: all compilation in parallel, then one check at a time."""

import contextlib
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, Protocol

import jax

from gan_core.errors import OutOfMemoryError, find_allocation_failure
from gan_core.runtime import distributed
from gan_core.runtime.progress import create_progress_bar
from launch.self_check import environment, op_check
from launch.self_check.model_check import ModelCheck
from launch.self_check.report import Report, format_environment, format_result
from launch.self_check.results import CheckResult

_MAX_COMPILE_THREADS = 12  # Each needs several hundred MB of host memory.


class Check(Protocol):
    def get_compile_tasks(self) -> dict[str, Callable[[], jax.stages.Compiled]]:
        """Return independent, thread-safe functions that compile this check's programs."""

    def run(self, programs: dict[str, jax.stages.Compiled], result: CheckResult) -> None:
        """Run the outputs of the compile tasks, given by the same names, and fill `result`."""


def run_checks(report: Report, model_names: Sequence[str]) -> None:
    """Check the devices, the ops and `model_names`. Fill `report`, and print each result."""
    report.devices = environment.get_device_info()
    print(format_environment(report), flush=True)
    diagnosis = environment.describe_unused_accelerator()
    report.failures = _gather_failures([diagnosis] if diagnosis else [])
    if report.failures:
        return
    report.ops = {name: CheckResult() for name in op_check.OP_CASES}
    report.models = {name: CheckResult() for name in model_names}
    results = report.ops | report.models
    checks: dict[str, Check] = {name: op_check.OpCheck(name) for name in report.ops}
    checks |= {name: ModelCheck(name) for name in report.models}
    start_time = time.perf_counter()
    futures = _compile_in_parallel(checks)
    report.compile_seconds = time.perf_counter() - start_time
    for name, check in checks.items():
        result, programs = results[name], {}
        for program_name, future in futures.pop(name).items():
            with _record_exception(result, f"compiling the {program_name} program"):
                programs[program_name] = future.result()
        # A host that ran alone would wait forever in a collective.
        if not _gather_failures(result.failures):
            with _record_exception(result, "running"):
                check.run(programs, result)
        result.failures = _gather_failures(result.failures)
        report.failures += [f"{name}: {failure}" for failure in result.failures]
        print(format_result(name, result), flush=True)
    report.memory = environment.get_memory_info()


def _get_compile_thread_count() -> int:
    if jax.default_backend() == "gpu" and distributed.get_process_count() > 1:
        return 1  # GPU hosts share their autotuning, so they must compile in the same order.
    return min(os.cpu_count() or 1, _MAX_COMPILE_THREADS)


def _compile_in_parallel(checks: dict[str, Check]) -> dict[str, dict[str, Future[Any]]]:
    """Return finished futures, by check and program. XLA releases the GIL while it compiles."""
    pool = ThreadPoolExecutor(_get_compile_thread_count())
    try:
        # The models take longest, so they start first.
        futures = {
            name: {key: pool.submit(task) for key, task in check.get_compile_tasks().items()}
            for name, check in reversed(checks.items())
        }
        pending = [future for group in futures.values() for future in group.values()]
        for _ in create_progress_bar(as_completed(pending), total=len(pending), desc="Compiling"):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
    return futures


@contextlib.contextmanager
def _record_exception(result: CheckResult, activity: str) -> Iterator[None]:
    """Turn an exception into a failure, so that the other checks run. Out of memory ends all."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OutOfMemoryError) or find_allocation_failure(error):
            raise
        summary = str(error).strip().partition("\n")[0]
        result.failures.append(f"{type(error).__name__} while {activity}: {summary}")
        result.measurements.setdefault("traceback", traceback.format_exc())


def _gather_failures(failures: list[str]) -> list[str]:
    """Return the failures of all hosts. One that only some hosts have names them."""
    by_host = distributed.all_gather(failures)
    messages = []
    for failure in dict.fromkeys(failure for group in by_host for failure in group):
        indices = [str(index) for index, group in enumerate(by_host) if failure in group]
        is_on_all_hosts = len(indices) == len(by_host)
        messages.append(failure if is_on_all_hosts else f"{failure} (host {', '.join(indices)})")
    return messages
