"""Times the training step, in a process that is configured as `launch.main` configures it."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.job import Job, Result, measure
from gan_core.runtime import sharding
from gan_core.training import train_step
from gan_core.training.trainer import Trainable
from gan_core.types import Metrics


def time_training(
    job: Job,
    trainer: Trainable,
    create_batch: Callable[[int], Any],
    warm_start: Callable[[Any], Any] = lambda state: state,
) -> tuple[Result, Metrics]:
    """Return the timing result and the first step's metrics.

    Args:
        job: The job to time.
        trainer: Defines the initial state and the step.
        create_batch: Returns the batch for a step index.
        warm_start: Transforms the initial state.
    """
    mesh = sharding.create_training_mesh(trainer.settings)
    start = time.perf_counter()
    metrics: list[Metrics] = []
    state = warm_start(train_step.create_initial_state(trainer))
    state, frozen = jax.device_put((state, trainer.frozen), sharding.get_replicated_sharding(mesh))
    step = train_step.compile_step(trainer, mesh)
    compile_seconds = time.perf_counter() - start

    def run_step(inputs: tuple[int, Any]) -> None:
        nonlocal state
        index, batch = inputs
        state, step_metrics = step(state, batch, np.int32(0), np.int32(index), *frozen)
        jax.block_until_ready((state, step_metrics))
        metrics.append(jax.tree.map(float, step_metrics))

    result = measure(job, run_step, lambda index: (index, create_batch(index)))
    return result | {"first": result["first"] + compile_seconds}, metrics[0]
