"""Applies a function to a batch in fixed-size chunks, on all of this process's devices.

Every example passes through the same compiled program, so its result does not depend on the
batch size.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from gan_core.runtime import jax_setup
from gan_core.runtime.sharding import (
    DATA_AXIS,
    create_mesh,
    get_batch_sharding,
    get_replicated_sharding,
)

MAX_CHUNK_SIZE = 16  # examples per device and call
_MAX_CPU_CHUNK_SIZE = 4
ACCELERATOR_ELEMENT_BUDGET = 2**27  # elements in the largest array of one chunk
MIN_TRIMMED_BYTES = 2**18  # Less padding than this is cheaper to fetch than to remove.

Transform = Callable[[Any], Any]  # from one chunk's pytree of arrays to another
Transfer = tuple[np.ndarray, Any]  # a copy's destination and source


def _get_local_mesh() -> Mesh:
    return create_mesh(jax.local_devices())


def replicate_on_local_devices[T](tree: T) -> T:
    """Copy a pytree of arrays to each of this process's devices."""
    return jax.device_put(tree, get_replicated_sharding(_get_local_mesh()))


def put_batch[T](tree: T) -> T:
    """Shard the leading axis of each array over this host's devices."""
    return jax.device_put(tree, get_batch_sharding(_get_local_mesh()))


def has_separate_memory() -> bool:
    """Return whether a host-device transfer copies bytes. On the CPU backend it does not."""
    return jax.default_backend() != "cpu"


def compile_on_accelerator(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a cheap `postprocess` step that is written for both NumPy and JAX arrays.

    An accelerator runs it as a small compiled program. On a CPU it receives NumPy views of the
    device buffers, which saves about 70 ms of compilation for each function and shape.
    """
    compiled = jax.jit(function)

    @functools.wraps(function)
    def apply(*arrays: Any) -> Any:
        return compiled(*arrays) if has_separate_memory() else function(*jax.device_get(arrays))

    return apply


def compute_chunk_size(elements_per_example: int, *, on_cpu: int) -> int:
    """Return a chunk size that fits a CPU's cache, or that saturates an accelerator.

    Args:
        elements_per_example: The size of the largest intermediate array for one example.
        on_cpu: The element budget of one chunk on the CPU backend.

    Returns:
        A power of two from 1 to 4 on a CPU, and from 1 to `MAX_CHUNK_SIZE` on an accelerator.
    """
    if jax.default_backend() == "cpu":
        budget, max_size = on_cpu, _MAX_CPU_CHUNK_SIZE
    else:
        budget, max_size = ACCELERATOR_ELEMENT_BUDGET, MAX_CHUNK_SIZE
    return 1 << int(np.log2(np.clip(budget // elements_per_example, 1, max_size)))


def get_stream_batch_size() -> int:
    """Return a batch size for streaming, which needs no padding at any chunk size."""
    return MAX_CHUNK_SIZE * jax.local_device_count()


@functools.cache
def _compile_sharded(
    function: Callable[..., Any], static_args: tuple[Hashable, ...], overlap: bool
) -> Callable[..., Any]:
    sharded_function = jax.shard_map(
        functools.partial(function, *static_args),
        mesh=_get_local_mesh(),
        in_specs=(PartitionSpec(), PartitionSpec(DATA_AXIS), PartitionSpec(DATA_AXIS)),
        out_specs=PartitionSpec(DATA_AXIS),
        check_vma=False,
    )
    options = {} if overlap else jax_setup.get_low_memory_compiler_options()
    return jax.jit(sharded_function, donate_argnums=2, compiler_options=options)


def _call_without_carry(function: Callable[..., Any], *arguments: Any) -> tuple[Any, None]:
    return function(*arguments[:-1]), None


def apply_in_chunks(
    function: Callable[..., Any],
    static_args: tuple[Hashable, ...],
    shared_inputs: Any,
    batch: Any,
    chunk_size: int,
    **options: Any,
) -> Any:
    """Return `function(*static_args, shared_inputs, batch)`, computed one chunk at a time.

    `batch` and the result are pytrees of arrays with a common leading axis. The arguments,
    including the keywords in `options`, are those of `scan_in_chunks`.
    """
    static_args = (function, *static_args)
    return scan_in_chunks(
        _call_without_carry, static_args, shared_inputs, batch, chunk_size, None, **options
    )[0]


def scan_in_chunks[T](
    function: Callable[..., Any],
    static_args: tuple[Hashable, ...],
    shared_inputs: Any,
    batch: Any,
    chunk_size: int,
    carry: T,
    *,
    overlap: bool = False,
    preprocess: Transform | None = None,
    postprocess: Transform | None = None,
    to_host: bool = True,
) -> tuple[Any, T]:
    """Apply `function` to each chunk of `batch`, passing `carry` from one call to the next.

    Args:
        function: Called as `result, carry = function(*static_args, shared_inputs, chunk, carry)`.
            It is compiled once for each value of `static_args`.
        static_args: The hashable leading arguments of `function`.
        shared_inputs: A pytree that is replicated on every device.
        batch: A pytree of NumPy arrays with a common leading axis.
        chunk_size: The number of examples per device and call. The last chunk is padded.
        carry: Arrays with `chunk_size` examples per device. They stay there, and are donated.
        overlap: Whether a CPU runs independent ops concurrently, which takes more memory.
        preprocess: Applied to each chunk of `batch`, outside the compiled program.
        postprocess: Applied to each chunk's result on the device, outside the compiled program,
            so changing it does not recompile `function`. Only what it returns is fetched.
        to_host: If true, the results are NumPy arrays, and the devices hold two chunks at a time.
            Otherwise they are JAX arrays, and the caller must bound their size.

    Returns:
        The concatenated results without padding, and the final `carry`.
    """
    example_count = len(jax.tree.leaves(batch)[0])
    examples_per_call = chunk_size * jax.local_device_count()
    compiled = _compile_sharded(function, static_args, overlap)
    carry = put_batch(carry)

    def dispatch_chunk(start: int) -> Any:
        nonlocal carry
        span = slice(start, start + examples_per_call)
        # The last chunk is padded with copies of the last example.
        indices = span if span.stop <= example_count else np.minimum(np.r_[span], example_count - 1)
        inputs = jax.tree.map(lambda x: x[indices], batch)
        result, carry = compiled(shared_inputs, preprocess(inputs) if preprocess else inputs, carry)
        return postprocess(result) if postprocess else result

    results = map(dispatch_chunk, range(0, example_count, examples_per_call))
    if to_host:
        outputs = _fetch_chunks(results, example_count, examples_per_call)
    else:
        outputs = jax.tree.map(lambda *chunks: jnp.concatenate(chunks)[:example_count], *results)
    return outputs, carry


def _fetch_chunks(results: Iterator[Any], example_count: int, examples_per_call: int) -> Any:
    """Copy the first `example_count` examples of lazily dispatched chunks into NumPy arrays."""
    outputs, pending = None, list[Transfer]()

    def wait_for_transfers() -> None:
        for destination, source in pending:
            destination[:] = jax.device_get(source)[: len(destination)]

    for start, result in zip(itertools.count(0, examples_per_call), results):
        if outputs is None:
            outputs = jax.tree.map(
                lambda x: np.empty((example_count, *x.shape[1:]), x.dtype), result
            )
        new_transfers = [
            transfer
            for output, array in zip(*map(jax.tree.leaves, (outputs, result)), strict=True)
            for transfer in _start_transfers(array, output[start : start + examples_per_call])
        ]
        # The previous chunk is awaited after this one is dispatched, so the device stays busy.
        wait_for_transfers()
        pending = new_transfers
    wait_for_transfers()
    return outputs


def _start_transfers(array: jax.Array | np.ndarray, output: np.ndarray) -> list[Transfer]:
    """Start copying `array[: len(output)]` into host memory, without waiting."""
    if isinstance(array, np.ndarray):
        return [(output, array)]
    transfers: list[Transfer] = []
    for shard in array.addressable_shards:
        destination, source = output[shard.index[0]], shard.data
        if len(destination) == 0:
            continue
        if has_separate_memory() and source.nbytes - destination.nbytes >= MIN_TRIMMED_BYTES:
            transfers += zip(destination[:, None], _split_examples(source), strict=False)
        else:
            transfers.append((destination, source))
    for _, source in transfers:
        source.copy_to_host_async()
    return transfers


@jax.jit
def _split_examples(array: jax.Array) -> list[jax.Array]:
    """Return one buffer per example. A slice would be compiled again for each length."""
    return jnp.split(array, len(array))
