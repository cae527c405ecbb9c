"""Collective operations between the processes that run one command.

Every process must make these calls in the same order. Until `initialize` is called, there is one
process, and no function here accesses a device or the network.
"""

import collections
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from gan_core.errors import InputError

_CHUNK_BYTES = 2**24
# A process that fails alone waits this long at shutdown, and then the others are terminated.
_SHUTDOWN_TIMEOUT_SECONDS = 30

_process_count = 1


def initialize(
    coordinator: str | None, process_count: int | None, process_index: int | None
) -> None:
    """Connect this process to the others. Call this before any other use of JAX.

    Every process except the primary one then discards its standard output.

    Args:
        coordinator: The HOST:PORT of the primary process. If None, the cluster is detected from
            the Cloud TPU, Slurm or Open MPI environment.
        process_count: The number of processes, or None to detect it.
        process_index: The index of this process, or None to detect it.

    Raises:
        InputError: The cluster is neither specified nor detectable.
    """
    global _process_count
    # Training handles SIGTERM itself, in the same way for one host and for many.
    jax.config.update("jax_enable_preemption_service", False)
    has_accelerator = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    if not has_accelerator or os.environ.get("JAX_PLATFORMS") == "cpu":
        # With more threads, CPU hosts start a step's all-reduces in different orders, and abort.
        os.environ.setdefault("PJRT_NPROC", "1")
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_index,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator,
            shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS,
        )
    except ValueError as error:
        raise InputError(
            f"The other hosts cannot be found ({error}) Outside Cloud TPU, Slurm and Open MPI, "
            "give --coordinator, --hosts and --host."
        ) from None
    _process_count = jax.process_count()
    all_gather(None)  # The first collective has a timeout, so it runs before any long work.
    if not is_primary():
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115


def exit_process(status: int) -> NoReturn:
    """Exit with `status`, even if the other processes are not exiting.

    After `sys.exit`, JAX waits for every process at its shutdown barrier. When that times out it
    aborts, and SIGABRT replaces `status`. So a process that has joined others skips the barrier.
    """
    if _process_count == 1:
        sys.exit(status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def get_process_count() -> int:
    """Return the number of processes, which is 1 before `initialize` and in `run_on_primary`."""
    return _process_count


def get_process_index() -> int:
    """Return the index of this process, from 0 to `get_process_count() - 1`."""
    return jax.process_index() if _process_count > 1 else 0


def is_primary() -> bool:
    """Return whether this process has index 0."""
    return get_process_index() == 0


def get_process_shard(item_count: int) -> range:
    """Return this process's contiguous shard of `range(item_count)`, in process order."""
    index = get_process_index()
    return range(item_count * index // _process_count, item_count * (index + 1) // _process_count)


def _pack_uint32(data: bytes, length: int) -> np.ndarray:
    """Return `data` as uint32, zero-padded to at least `length` bytes.

    The padded length is a power of two, and at least 1,024, so that few shapes are compiled.
    """
    padded_length = 1 << max(length - 1, 1023).bit_length()
    return np.frombuffer(data.ljust(padded_length, b"\0"), np.uint32)


def all_gather[T](value: T) -> list[T]:
    """Return every process's `value`, in process order.

    Args:
        value: Nested lists and dictionaries of numbers, strings and NumPy arrays.
    """
    if _process_count == 1:
        return [value]
    data = serialization.msgpack_serialize(value)
    lengths = multihost_utils.process_allgather(np.int32(len(data))).tolist()
    buffers = multihost_utils.process_allgather(_pack_uint32(data, max(lengths)))
    payloads = (buffer.tobytes()[:length] for buffer, length in zip(buffers, lengths, strict=True))
    return list(map(serialization.msgpack_restore, payloads))


def all_reduce_sum(*values: Any) -> list[Any]:
    """Return the sum over all processes of each of `values`, which are numbers or NumPy arrays."""
    return [sum(terms) for terms in zip(*all_gather(list(values)), strict=True)]


def run_on_primary[T](function: Callable[[], T]) -> T | None:
    """Call `function` on the primary process, while the other processes wait.

    During the call the process count is 1, so collectives inside `function` do not communicate.

    Returns:
        The result of `function` on the primary process, and None on the others.

    Raises:
        InputError: On every process, if there are several and `function` raised `InputError` or
            `OSError`. With a single process, the original exception propagates.
    """
    global _process_count
    if _process_count == 1:
        return function()
    result, error_message, saved_count = None, None, _process_count
    if is_primary():
        try:
            _process_count = 1
            result = function()
        except (InputError, OSError) as error:
            error_message = str(error)
        finally:
            _process_count = saved_count
    error_message = all_gather(error_message)[0]
    if error_message is not None:
        raise InputError(error_message)
    return result


def run_and_broadcast[T](function: Callable[[], T]) -> T:
    """Call `function` as `run_on_primary` does, and return its result on every process."""
    result: Any = run_on_primary(function)
    return all_gather(result)[0]


def broadcast_file(source_index: int, path: Path) -> Iterator[bytes]:
    """Yield, on every process, the chunks of a file that is local to process `source_index`."""
    is_source = source_index == get_process_index()
    with (path if is_source else Path(os.devnull)).open("rb") as file:
        while True:
            data = file.read(_CHUNK_BYTES)
            length = all_gather(len(data))[source_index]
            if not length:
                return
            if _process_count > 1:
                buffer = multihost_utils.broadcast_one_to_all(_pack_uint32(data, length), is_source)
                data = buffer.tobytes()[:length]
            yield data


class DistributedFlags:
    """An asynchronous logical OR of boolean flags over all processes.

    With several processes, a call returns the result for the flags of `delay` calls earlier. It is
    the same on every process, and waiting for it never leaves a device idle.

    Args:
        sharding: A sharding of the leading axis over all devices.
        delay: The number of calls between submitting flags and receiving their result.
    """

    def __init__(self, sharding: jax.sharding.NamedSharding, delay: int) -> None:
        self._sharding, self._delay = sharding, delay
        replicated = sharding.update(spec=jax.P())
        self._reduce_any = jax.jit(lambda flags: flags.any(axis=0), out_shardings=replicated)
        self._pending: collections.deque[jax.Array] = collections.deque()

    def __call__(self, *flags: bool) -> list[bool]:
        """Submit this process's `flags`, and return whether any process had set each of them."""
        if _process_count == 1:
            return list(flags)
        local_flags = np.tile(flags, (jax.local_device_count(), 1))
        global_flags = jax.make_array_from_process_local_data(self._sharding, local_flags)
        self._pending.append(self._reduce_any(global_flags))
        if len(self._pending) <= self._delay:
            return [False] * len(flags)
        result = np.asarray(self._pending.popleft()).tolist()
        if any(result):
            self._pending.clear()  # These were submitted before the caller handled this result.
        return result
