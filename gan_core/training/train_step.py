"""Compile a model's train step as one data-parallel program over all devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree

from gan_core import ops
from gan_core.data.datasets import input_pipeline
from gan_core.runtime import jax_setup, sharding
from gan_core.training.trainer import Trainable
from gan_core.types import Metrics

# The independent PRNG streams of a run.
INIT_STREAM, STEP_STREAM, RECALIBRATION_STREAM = range(3)


def create_stream_key(seed: int | Array, stream: int) -> PRNGKeyArray:
    """Return the root key of the PRNG stream `stream` for the run's `seed`."""
    return jax.random.fold_in(jax.random.key(seed), stream)


def get_state_shapes(trainable: Trainable) -> PyTree:
    """Return the training state as `jax.ShapeDtypeStruct`s, without allocating it."""
    return jax.eval_shape(trainable.init, jax.random.key(0))


def create_initial_state(trainable: Trainable) -> PyTree:
    """Return the state of step 0 for the config's seed, as NumPy arrays."""
    return trainable.init_on_host(create_stream_key(trainable.settings.seed, INIT_STREAM))


def create_sharded_step(
    trainable: Trainable, mesh: Mesh, **jit_options: Any
) -> tuple[jax.stages.Wrapped, tuple[PyTree, ...]]:
    """Return the jitted train step, and the arguments with which to lower it.

    The step maps `(state, batch, seed, step_index, *frozen)` to `(state, metrics)` and donates
    `state`. Its PRNG key depends only on `seed` and `step_index`.

    Args:
        trainable: The model to train.
        mesh: The batch is sharded over its devices, and all other arguments are replicated.
        **jit_options: Further keyword arguments of `jax.jit`.
    """
    config = trainable.settings
    frozen = trainable.frozen
    replicated = sharding.get_replicated_sharding(mesh)

    def step(
        state: PyTree, batch: PyTree, seed: Array, step_index: Array, *frozen: PyTree
    ) -> tuple[PyTree, Metrics]:
        key = jax.random.fold_in(create_stream_key(seed, STEP_STREAM), step_index)
        with (
            jax_setup.set_matmul_precision(config.precision),
            ops.specialize_for(mesh),
            jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        ):
            return trainable.step(state, batch, key, step_index, *frozen)

    jitted = jax.jit(
        step,
        in_shardings=(
            replicated,
            sharding.get_batch_sharding(mesh),
            *[replicated] * (2 + len(frozen)),
        ),
        out_shardings=replicated,
        donate_argnums=0,
        **jit_options,
    )
    int_scalar = jax.ShapeDtypeStruct((), np.int32)
    return jitted, (
        get_state_shapes(trainable),
        input_pipeline.get_batch_shapes(config),
        int_scalar,
        int_scalar,
        *frozen,
    )


def compile_step(trainable: Trainable, mesh: Mesh) -> jax.stages.Compiled:
    """Compile the step of `create_sharded_step` ahead of time, with low-memory options."""
    jitted, shapes = create_sharded_step(
        trainable, mesh, compiler_options=jax_setup.get_low_memory_compiler_options()
    )
    compiled = jitted.lower(*shapes).compile()
    jax_setup.release_freed_memory()
    return compiled
