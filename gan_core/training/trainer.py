"""The interface that a model implements for the training loop."""

import abc
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from gan_core.training.health_checks import HealthCheck
from gan_core.types import Metrics, Scalar, Uint8Image, Variables

Step = Int[Array, ""]


def compute_linear_schedule(progress: Array, start: int, end: int) -> Scalar:
    """Return a schedule that is 0 up to `start`, 1 from `end` on, and linear in between.

    `progress`, `start` and `end` have the same unit: training images or steps.
    """
    return jnp.where(progress >= end, 1.0, jnp.maximum(progress - start, 0) / max(end - start, 1))


class Trainable(abc.ABC):
    """A model's initialization, train step and preview.

    The training state is a named tuple of pytrees, whose field `model` is what `load` reads.

    Attributes:
        settings: The run's config, an instance of a `RunConfig` subclass.
    """

    settings: Any

    @property
    def frozen(self) -> tuple[PyTree, ...]:
        """Frozen weights, which `step` takes as further arguments and checkpoints omit."""
        return ()

    @property
    def metric_checks(self) -> tuple[HealthCheck, ...]:
        """Health checks on the metrics of `step` and of `compute_diagnostics`."""
        return ()

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> PyTree:
        """Return the initial training state. It must be traceable by `jax.jit`."""

    @abc.abstractmethod
    def step(
        self, state: PyTree, batch: PyTree, key: PRNGKeyArray, step: Step
    ) -> tuple[PyTree, Metrics]:
        """Run one training step as a pure function.

        Args:
            state: The training state.
            batch: The global batch, sharded along its leading axis.
            key: The PRNG key of this step.
            step: The zero-based index of this step.

        Returns:
            The new state, and scalar metrics by name.
        """

    @abc.abstractmethod
    def render_preview(self, model: Variables) -> Uint8Image:
        """Return a grid of samples from `model`, the state's field of that name."""

    def compute_diagnostics(self, model: Variables) -> dict[str, float]:
        """Return the metrics that need extra samples. They are computed with each preview."""
        return {}

    def init_on_host(self, key: PRNGKeyArray) -> PyTree:
        """Return the initial training state as NumPy arrays."""
        return jax.device_get(jax.jit(self.init)(key))

    def recalibrate_batch_stats(
        self, state: PyTree, batches: Iterator[PyTree], key: PRNGKeyArray
    ) -> PyTree:
        """Return `state` with the batch statistics of `model` ready for a checkpoint or a preview.

        Checkpoints are saved by wall-clock time, so no later step may depend on the changes.

        Args:
            state: The training state.
            batches: A separate iterator over the upcoming training batches.
            key: A PRNG key that depends only on the seed and the step.
        """
        return state
