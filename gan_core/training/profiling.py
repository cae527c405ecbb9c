"""Profile a few training steps with the JAX profiler."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import jax

TRACED_STEPS = 16  # One lazy R1 regularization interval of GIRAFFE HD.


def trace_devices(directory: Path) -> AbstractContextManager[object]:
    """Return a context that writes a profile to `directory`."""
    options = jax.profiler.ProfileOptions()
    # Python tracing would slow the host and obscure the device timelines.
    options.python_tracer_level = 0
    return jax.profiler.trace(directory, profiler_options=options)


def trace_steps[T](batches: Iterator[T], directory: Path) -> Generator[T]:
    """Yield `batches`, and trace `TRACED_STEPS` steps to `directory` after one warm-up step."""
    yield next(batches)
    with trace_devices(directory):
        for index, batch in enumerate(itertools.islice(batches, TRACED_STEPS)):
            with jax.profiler.StepTraceAnnotation("train", step_num=index):
                yield batch
    yield from batches
