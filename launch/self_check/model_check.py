"""The check of one model: float32 numerics, then bfloat16 steps, a checkpoint and a resume."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gan_core.checkpoint import orbax_io
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.runtime import distributed, sharding
from gan_core.training import memory, train_step
from gan_core.training.trainer import Trainable
from gan_core.types import Metrics, Scalar
from launch.self_check import models, synthetic, targets
from launch.self_check.results import CheckResult, NamedArrays, format_names

# Rounding moves a few activations across the kink of a leaky ReLU, and a few samples across the
# face of an object's box. These tolerances allow for that. The ops have tighter ones.
OUTPUT_TOLERANCE = 5e-3
GRADIENT_TOLERANCE = 0.1
RESUME_TOLERANCE = 5e-2
WARMUP_STEP_COUNT = 2
CPU_TIMED_STEP_COUNT, ACCELERATOR_TIMED_STEP_COUNT = 3, 20


class _StepRunner:
    """A compiled step with its synthetic batch and frozen weights on the devices of `mesh`."""

    def __init__(self, trainer: Trainable, mesh: Mesh, program: jax.stages.Compiled) -> None:
        self._program, self._replicated = program, sharding.get_replicated_sharding(mesh)
        batch = synthetic.create_batch(trainer.settings)
        self._batch = targets.put_global_arrays(batch, sharding.get_batch_sharding(mesh))
        self._frozen = self.put_replicated(trainer.frozen)

    def put_replicated[T](self, tree: T) -> T:
        return targets.put_global_arrays(tree, self._replicated)

    def run_step(self, state: Any, step: int) -> tuple[Any, Metrics]:
        """Return the next state and the metrics. `state` is donated."""
        return self._program(state, self._batch, np.int32(0), np.int32(step), *self._frozen)


class ModelCheck:
    def __init__(self, name: str) -> None:
        self._reference = targets.create_reference_target()
        # The weights and inputs must not depend on the devices under test.
        with jax.default_device(self._reference.mesh.devices.item()):
            self._model = models.MODELS[name]("float32")
            self._trainer = models.MODELS[name]("bfloat16").trainer
            self._state, self._inputs = self._model.create_state(), self._model.create_inputs()
        self._mesh = sharding.create_training_mesh(self._trainer.settings)
        self._device = targets.create_device_target(self._mesh, optimize=False)

    def get_compile_tasks(self) -> dict[str, Callable[[], jax.stages.Compiled]]:
        return {
            "bfloat16 step": self._compile_step,
            "float32": functools.partial(self._compile_gradients, self._device),
            "reference": functools.partial(self._compile_gradients, self._reference),
        }

    def run(self, programs: dict[str, jax.stages.Compiled], result: CheckResult) -> None:
        """Every host must call this. All take the same collective steps, whichever check fails."""
        config, step_program = self._trainer.settings, programs["bfloat16 step"]
        result.measurements |= {
            "image_size": config.image_size,
            "batch_size": config.batch_size,
            "step_bytes_per_device": memory.get_required_bytes(step_program),
        }
        actual = self._run_gradients(self._device, programs["float32"])
        expected = self._run_gradients(self._reference, programs["reference"])
        for group in sorted(actual, key=lambda group: group != "outputs"):
            result.compare(
                f"float32 {group}",
                orbax_io.flatten_by_path(actual[group]),
                orbax_io.flatten_by_path(expected[group]),
                OUTPUT_TOLERANCE if group == "outputs" else GRADIENT_TOLERANCE,
                self._reference.name,
            )
        runner = _StepRunner(self._trainer, self._mesh, step_program)
        state, is_finite = self._run_timed_steps(runner, result)
        if all(distributed.all_gather(is_finite)):
            _check_resume(runner, state, result)

    def _compile_step(self) -> jax.stages.Compiled:
        options = targets.get_step_compiler_options()
        jitted, shapes = train_step.create_sharded_step(
            self._trainer, self._mesh, compiler_options=options
        )
        return jitted.lower(*shapes).compile()

    def _compile_gradients(self, target: targets.Target) -> jax.stages.Compiled:
        """Compile the outputs and the gradients of a smooth loss on them, sharded by batch."""

        def compute_loss(params: Any, *arguments: Any) -> tuple[Scalar, models.Outputs]:
            outputs = self._model.compute_outputs(params, *arguments)
            return jnp.asarray(sum(jax.nn.softplus(x).mean() for x in outputs.values())), outputs

        def compute_gradients(params: Any, inputs: Any, *constants: Any) -> dict[str, Any]:
            with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
                grads, outputs = jax.grad(compute_loss, has_aux=True)(
                    params, sharding.shard_batch(inputs), *constants
                )
            return {"outputs": outputs} | {f"{name} gradients": x for name, x in grads.items()}

        return target.compile_function(compute_gradients, *self._get_gradient_arguments())

    def _get_gradient_arguments(self) -> tuple[Any, ...]:
        params = self._model.get_params(self._state)
        return params, self._inputs, self._state, *self._model.trainer.frozen

    def _run_gradients(self, target: targets.Target, program: jax.stages.Compiled) -> Any:
        return _copy_to_host(target.run_program(program, *self._get_gradient_arguments()))

    def _run_timed_steps(self, runner: _StepRunner, result: CheckResult) -> tuple[Any, bool]:
        """Time bfloat16 steps. Return the last state, and whether all values were finite."""
        state, history = runner.put_replicated(self._state), list[Metrics]()
        for step_count in (WARMUP_STEP_COUNT, _get_timed_step_count()):
            start_time = time.perf_counter()
            for _ in range(step_count):
                state, metrics = runner.run_step(state, len(history))
                history.append(metrics)
            jax.block_until_ready(state)
            seconds = time.perf_counter() - start_time
        image_count = _get_timed_step_count() * self._trainer.settings.batch_size
        result.measurements["images_per_second"] = image_count / seconds
        for step, metrics in enumerate(_copy_to_host(history), start=1):
            if not result.check_finite(f"the losses of bfloat16 step {step}", metrics):
                return state, False
        arrays = orbax_io.flatten_by_path(_copy_to_host(state))
        if not _find_changed(_select_params(arrays), orbax_io.flatten_by_path(self._state)):
            result.failures.append(f"No parameter changed in {len(history)} bfloat16 steps.")
        return state, result.check_finite(f"the state after {len(history)} bfloat16 steps", arrays)


def _get_timed_step_count() -> int:
    return CPU_TIMED_STEP_COUNT if jax.default_backend() == "cpu" else ACCELERATOR_TIMED_STEP_COUNT


def _copy_to_host(tree: Any) -> Any:
    """Copy replicated arrays. On a CPU, `device_get` alone returns views of donated buffers."""
    return jax.tree.map(np.array, jax.device_get(tree))


def _select_params(arrays: NamedArrays) -> NamedArrays:
    return {name: array for name, array in arrays.items() if "params" in name.split("/")}


def _find_changed(actual: NamedArrays, expected: NamedArrays) -> list[str]:
    """Return the names of the arrays in `actual` that are not bit-identical to `expected`'s."""

    def get_bits(array: Any) -> tuple[Any, bytes]:
        return array.dtype, array.tobytes()

    return [name for name in actual if get_bits(actual[name]) != get_bits(expected[name])]


def _save_and_restore(state: Any, host_state: Any, step: int) -> dict[str, np.ndarray]:
    """Return the arrays of `state` after a round trip through a temporary run directory."""
    # Only the primary host sees the directory, so on a pod it saves its own copy alone.
    is_pod = jax.process_count() > 1
    with tempfile.TemporaryDirectory(prefix="gan-controls-check-") as directory:
        run = RunDirectory(Path(directory))
        with contextlib.closing(orbax_io.CheckpointSaver(run, primary_only=is_pod)) as saver:
            saver.save(step, host_state if is_pod else state, host_state)
        return orbax_io.read_latest_checkpoint(run).arrays


def _check_resume(runner: _StepRunner, state: Any, result: CheckResult) -> None:
    step, saved_state = WARMUP_STEP_COUNT + _get_timed_step_count(), _copy_to_host(state)
    arrays = distributed.run_and_broadcast(lambda: _save_and_restore(state, saved_state, step))
    restored_state = orbax_io.Checkpoint(Path(str(step)), arrays).to_tree(saved_state)
    if names := _find_changed(*map(orbax_io.flatten_by_path, (restored_state, saved_state))):
        result.failures.append(
            f"The restored checkpoint is not bit-identical to the saved state: "
            f"{format_names(names)}."
        )
    expected = _copy_to_host(runner.run_step(state, step))
    actual = _copy_to_host(runner.run_step(runner.put_replicated(restored_state), step))
    changed_names = _find_changed(
        orbax_io.flatten_by_path(actual), orbax_io.flatten_by_path(expected)
    )
    result.measurements["resume_is_bit_identical"] = not changed_names
    actual_params, expected_params = (
        _select_params(orbax_io.flatten_by_path(x[0])) for x in (actual, expected)
    )
    compare = functools.partial(
        result.compare, tolerance=RESUME_TOLERANCE, reference_name="the uninterrupted run"
    )
    compare("resumed losses", actual[1], expected[1])
    compare("resumed parameters", actual_params, expected_params)
