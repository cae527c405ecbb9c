"""The training loop that all models share. Each implements `Trainable` to use it."""

import collections
import contextlib
import dataclasses
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator

import jax
import numpy as np
from clu import parameter_overview
from jax.sharding import Mesh
from jaxtyping import PyTree

from gan_core.checkpoint import orbax_io
from gan_core.checkpoint.lock import VerifyLockFn
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.data.datasets import input_pipeline
from gan_core.data.datasets.image_dataset import Dataset
from gan_core.errors import InputError, translate_out_of_memory
from gan_core.runtime import distributed, sharding
from gan_core.storage import paths
from gan_core.training import memory, profiling, train_step
from gan_core.training.evaluation import CheckpointEvaluator, evaluate_and_keep_best
from gan_core.training.metric_writer import MetricWriter
from gan_core.training.trainer import Trainable
from gan_core.types import Metrics

# Metrics are read this many steps late, so that reading them never leaves an accelerator idle.
STEPS_IN_FLIGHT = 2


class DivergenceError(InputError):
    """A loss or a weight is no longer finite."""


@translate_out_of_memory(memory.OUT_OF_MEMORY_HINT)
def train(
    trainable: Trainable,
    dataset: Dataset,
    run: RunDirectory,
    warm_start: Callable[[PyTree], PyTree] | None = None,
    evaluator: CheckpointEvaluator | None = None,
    profile: bool = False,
    *,
    allow_changed_data: bool = False,
) -> int:
    """Start a run, or resume it from its latest intact checkpoint.

    Args:
        trainable: The model to train.
        dataset: The training data.
        run: The directory for the config, checkpoints and logs.
        warm_start: Loads pretrained weights into a new run's state. A resumed run ignores it.
        evaluator: The metrics to compute during training. Only the primary process needs it.
        profile: Whether to write a profiler trace of a few steps to profile/.
        allow_changed_data: Whether to resume a run that was trained on other data than `dataset`.

    Returns:
        The number of completed steps, which is below `total_steps` if a signal stopped the run.

    Raises:
        DivergenceError: If a metric or the state is not finite.
        OutOfMemoryError: If the train step does not fit in memory.
        InputError: If `run` is locked, has another config or dataset, or cannot be written.
    """
    config = trainable.settings
    mesh = sharding.create_training_mesh(config)
    run.check_data(dataset, allow_changes=allow_changed_data)
    with contextlib.ExitStack() as stack:
        verify_lock = stack.enter_context(run.acquire(config, dataset.digest, len(dataset)))
        first_step, state = _restore_or_initialize(trainable, run, warm_start)
        if first_step >= config.total_steps:
            print(f"{run.path} is already complete. Raise total_images to train it further.")
            return first_step
        print(f"Resuming at step {first_step}" if first_step else "Starting", end=" ")
        print(f"in {run.path}. Compiling.", flush=True)
        overview = parameter_overview.get_parameter_overview(state.model, include_stats=False)
        distributed.run_on_primary(
            lambda: paths.write_text(run.path / "parameters.txt", overview + "\n")
        )
        state = sharding.put_process_local_data(state, sharding.get_replicated_sharding(mesh))
        compiled_step = train_step.compile_step(trainable, mesh)
        memory.check_fits(memory.get_required_bytes(compiled_step), mesh)
        # This context exits after the saver's, so that no signal interrupts the last save.
        stop_event = stack.enter_context(_handle_stop_signals())
        saver = stack.enter_context(contextlib.closing(orbax_io.CheckpointSaver(run)))
        writer = distributed.run_on_primary(
            lambda: MetricWriter(run.path, config, first_step, trainable.metric_checks)
        )
        if writer:
            stack.callback(writer.close)
        loop = _TrainingLoop(trainable, dataset, run, mesh, saver, verify_lock, writer, evaluator)
        batches = stack.enter_context(contextlib.closing(loop.iterate_batches(first_step)))
        if profile:
            traced_batches = profiling.trace_steps(batches, run.path / "profile")
            batches = stack.enter_context(contextlib.closing(traced_batches))
        timed_batches = writer.measure_loader_wait(batches) if writer else batches
        return loop.run_steps(first_step, state, compiled_step, timed_batches, stop_event)


def _restore_or_initialize(
    trainable: Trainable, run: RunDirectory, warm_start: Callable[[PyTree], PyTree] | None
) -> tuple[int, PyTree]:
    """Return the number of completed steps, and the state, which is None for a complete run."""
    if checkpoint := orbax_io.read_resume_checkpoint(run):
        if checkpoint.step >= trainable.settings.total_steps:
            return checkpoint.step, None
        return checkpoint.step, checkpoint.to_tree(train_step.get_state_shapes(trainable))
    state = train_step.create_initial_state(trainable)
    return 0, warm_start(state) if warm_start else state


@dataclasses.dataclass(frozen=True)
class _TrainingLoop:
    """The resources of a running job.

    All processes take the same branches: none acts on its local clock or signals alone.
    """

    trainable: Trainable
    dataset: Dataset
    run: RunDirectory
    mesh: Mesh
    saver: orbax_io.CheckpointSaver
    verify_lock: VerifyLockFn
    writer: MetricWriter | None  # None on all but the primary process.
    evaluator: CheckpointEvaluator | None

    def run_steps(
        self,
        step: int,
        state: PyTree,
        compiled_step: jax.stages.Compiled,
        batches: Iterator[PyTree],
        stop_event: threading.Event,
    ) -> int:
        """Train from `step` until `total_steps` or `stop_event`, and return the step reached."""
        config = self.trainable.settings
        last_save_time = time.monotonic()
        frozen = sharding.put_process_local_data(
            self.trainable.frozen, sharding.get_replicated_sharding(self.mesh)
        )
        sync_flags = distributed.DistributedFlags(
            sharding.get_batch_sharding(self.mesh), STEPS_IN_FLIGHT
        )
        is_cpu = jax.default_backend() == "cpu"
        has_evaluator = distributed.all_gather(self.evaluator is not None)[0]
        in_flight: collections.deque[tuple[int, Metrics]] = collections.deque()
        for batch in batches:
            if is_cpu:
                # A step with pending inputs runs on another thread, where glibc retains no memory.
                jax.block_until_ready((state, batch, frozen))
            state, metrics = compiled_step(
                state, batch, np.int32(config.seed), np.int32(step), *frozen
            )
            step += 1
            in_flight.append((step, metrics))

            is_save_due = time.monotonic() - last_save_time >= 60 * config.every.save_minutes
            should_stop, is_save_due = sync_flags(stop_event.is_set(), is_save_due)
            is_last_step = should_stop or step == config.total_steps
            should_evaluate = (
                has_evaluator
                and not should_stop
                and (is_last_step or step % config.scores.every_steps == 0)
            )
            should_save = is_last_step or should_evaluate or is_save_due
            should_preview = is_last_step or step % config.every.preview_steps == 0

            max_in_flight = 0 if should_save or should_preview or is_cpu else STEPS_IN_FLIGHT
            while len(in_flight) > max_in_flight:
                self._record_metrics(*in_flight.popleft())
            self.saver.raise_if_failed()
            if should_save or should_preview:
                state = self._recalibrate_batch_stats(state, step)
            if should_save:
                self._save_checkpoint(state, step)
                last_save_time = time.monotonic()
            if should_evaluate:
                self.saver.wait()
            if should_evaluate or should_preview:
                distributed.run_on_primary(
                    functools.partial(
                        self._run_preview_and_evaluation,
                        state,
                        step,
                        should_preview,
                        should_evaluate,
                    )
                )
            if is_last_step:
                break
        return step

    def iterate_batches(self, first_step: int) -> Generator[PyTree]:
        """Yield sharded batches from `first_step` on. Nothing is read before the first request."""
        put_batch = functools.partial(
            sharding.put_process_local_data, sharding=sharding.get_batch_sharding(self.mesh)
        )
        batches = input_pipeline.prefetch_batches(
            self.dataset.records, self.trainable.settings, first_step, put_batch
        )
        with contextlib.closing(batches):
            yield from batches

    def _record_metrics(self, step: int, metrics: Metrics) -> None:
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        _check_finite(step, [name for name, value in values.items() if not math.isfinite(value)])
        if self.writer:
            self.writer.record_step(step, values)

    def _recalibrate_batch_stats(self, state: PyTree, step: int) -> PyTree:
        seed = self.trainable.settings.seed
        stream_key = train_step.create_stream_key(seed, train_step.RECALIBRATION_STREAM)
        key = jax.random.fold_in(stream_key, step)
        with contextlib.closing(self.iterate_batches(step)) as batches:
            return self.trainable.recalibrate_batch_stats(state, batches, key)

    def _save_checkpoint(self, state: PyTree, step: int) -> None:
        host_state = jax.device_get(state)
        arrays = orbax_io.flatten_by_path(host_state)
        non_finite_names = [name for name, array in arrays.items() if not np.isfinite(array).all()]
        _check_finite(step, non_finite_names[:3])
        distributed.run_on_primary(self.verify_lock)
        if self.writer:
            self.writer.flush(step)
            self.writer.upload_logs()
        self.saver.save(step, state, host_state)

    # The error is translated inside `run_on_primary`, so that every process receives it.
    @translate_out_of_memory(memory.OUT_OF_MEMORY_HINT)
    def _run_preview_and_evaluation(
        self, state: PyTree, step: int, should_preview: bool, should_evaluate: bool
    ) -> None:
        assert self.writer
        model = jax.device_get(state.model)
        if should_preview:
            image = self.trainable.render_preview(model)
            diagnostics = self.trainable.compute_diagnostics(model)
            self.writer.write_preview(step, image, diagnostics)
        if should_evaluate and self.evaluator:
            evaluate_and_keep_best(self.evaluator, self.run, self.writer, step, model)


def _check_finite(step: int, non_finite_names: list[str]) -> None:
    if non_finite_names:
        raise DivergenceError(
            f"Training stopped at step {step}. Not finite: {', '.join(non_finite_names)}. Earlier "
            "checkpoints are kept. Start a new run from one with start_from, and with a lower "
            "learning rate, stronger regularization, or float32."
        )


@contextlib.contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. A second SIGINT interrupts immediately."""
    stop_event = threading.Event()

    def request_stop(signal_number: int, frame: object) -> None:
        stop_event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, request_stop)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield stop_event
