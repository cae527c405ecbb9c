"""Measured times of a training step and of its kernels on this machine's GPU."""

import collections
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.job import R1_INTERVAL
from gan_core.runtime import sharding
from gan_core.training import profiling, train_step
from gan_core.training.trainer import Trainable
from launch.self_check.synthetic import create_batch


class Measurement(NamedTuple):
    step_seconds: float  # without the profiler
    kernel_seconds: dict[str, float]  # per step, by the name of the HLO instruction


def measure_step(trainer: Trainable, step: jax.stages.Compiled, mesh: Mesh) -> Measurement:
    """Run `step` on synthetic data. Each mean is over `R1_INTERVAL` steps, one with R1."""
    frozen = jax.tree.map(_fill_abstract_weights, trainer.frozen)
    state, frozen = jax.device_put(
        (train_step.create_initial_state(trainer), frozen), sharding.get_replicated_sharding(mesh)
    )
    batch = jax.device_put(
        create_batch(trainer.settings, block_size=16), sharding.get_batch_sharding(mesh)
    )

    def time_steps() -> float:
        nonlocal state
        start = time.perf_counter()
        for index in range(R1_INTERVAL):
            state, _ = step(state, batch, np.int32(0), np.int32(index), *frozen)
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / R1_INTERVAL

    time_steps()
    step_seconds = time_steps()
    with tempfile.TemporaryDirectory() as directory:
        with profiling.trace_devices(Path(directory)):
            time_steps()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    kernel_seconds: dict[str, float] = collections.defaultdict(float)
    for line in trace.find_plane_with_name("/device:GPU:0").lines:
        for event in line.events:
            name = dict(event.stats).get("hlo_op", event.name)
            kernel_seconds[name] += event.duration_ns / 1e9 / R1_INTERVAL
    return Measurement(step_seconds, kernel_seconds)


def _fill_abstract_weights(weights: Any) -> np.ndarray:
    if isinstance(weights, np.ndarray):
        return weights
    return np.random.default_rng(0).normal(0, 0.02, weights.shape).astype(weights.dtype)
