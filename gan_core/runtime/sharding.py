"""Data parallelism: the batch is sharded over all devices, and everything else is replicated."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gan_core.config.schema import RunConfig
from gan_core.errors import require
from gan_core.runtime import distributed

DATA_AXIS = "data"
# XLA infers the sharding of intermediate values. JAX's default axis type varies by release.
AXIS_TYPES = (AxisType.Auto,)


def create_mesh(devices: Sequence[Any]) -> Mesh:
    """Return a one-dimensional mesh of `devices`, whose axis is `DATA_AXIS`."""
    return Mesh(np.array(devices), (DATA_AXIS,), AXIS_TYPES)


def create_training_mesh(config: RunConfig) -> Mesh:
    """Return a mesh of all devices, ordered so that each process has a contiguous batch shard.

    Raises:
        InputError: JAX has several processes but `distributed.initialize` was not called, or
            `config.batch_size` is not a multiple of the device count times `config.accumulation`.
    """
    require(
        jax.process_count() == distributed.get_process_count(),
        f"This machine is one of {jax.process_count()} hosts. Add --distributed on each.",
    )
    batch_size, accumulation = config.batch_size, config.accumulation
    device_count = jax.device_count()
    divisor = device_count * accumulation
    microbatch_clause = f" in {accumulation} microbatches" if accumulation > 1 else ""
    next_multiple = batch_size + -batch_size % divisor
    require(
        batch_size % divisor == 0,
        f"batch_size={batch_size} does not split evenly over {device_count} devices"
        f"{microbatch_clause}. Use a multiple of {divisor}, such as {next_multiple}.",
    )
    return create_mesh(sorted(jax.devices(), key=lambda device: device.process_index))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Return the sharding that replicates an array on every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Return the sharding that splits an array's leading axis over the devices of `mesh`."""
    return NamedSharding(mesh, PartitionSpec(DATA_AXIS))


def put_process_local_data[T](tree: T, sharding: jax.sharding.Sharding) -> T:
    """Assemble global JAX arrays from this process's NumPy arrays.

    Args:
        tree: A pytree of this process's shard of each array, or of the entire arrays if
            `sharding` is replicated.
        sharding: The sharding of the global arrays.
    """
    return jax.tree.map(functools.partial(jax.make_array_from_process_local_data, sharding), tree)


def shard_batch[T](tree: T) -> T:
    """Constrain arrays created inside a jitted step to be sharded along their leading axis.

    Otherwise every device would compute the entire batch. If the current mesh has no `DATA_AXIS`,
    `tree` is returned unchanged.
    """
    if DATA_AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec(DATA_AXIS))
