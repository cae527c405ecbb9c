"""Gradient updates and the generator's exponential moving average (EMA), for both models."""

from typing import NamedTuple

import jax.numpy as jnp
import optax

from gan_core.training.trainer import Step, compute_linear_schedule
from gan_core.types import Scalar, Variables
from giraffe_hd_jax.scene.config import SceneModelConfig, UpdateConfig

FINAL_LR_FRACTION = 0.1


class TrainState(NamedTuple):
    """One network's parameters and optimizer state. The field names are checkpoint keys."""

    params: Variables
    optimiser: optax.OptState


def apply_gradients(
    config: SceneModelConfig,
    optimizer: optax.GradientTransformation,
    learning_rate: float,
    state: TrainState,
    grads: Variables,
    step: Step,
) -> TrainState:
    """Return `state` after one optimizer step.

    Args:
        config: Provides `training.decay_images`, and `training.field_rate`, which multiplies the
            learning rate of the top-level modules whose names end in "_field".
        optimizer: Transforms the gradients, without negating them or applying a learning rate.
        learning_rate: The rate before its linear decay to `FINAL_LR_FRACTION` of this value.
        state: The parameters and the optimizer state.
        grads: The gradients with respect to `state.params`.
        step: The training step.
    """
    training, image_count = config.training, step * float(config.batch_size)
    decay_progress = (
        compute_linear_schedule(image_count, *training.decay_images)
        if any(training.decay_images)
        else 0.0
    )
    scheduled_rate = learning_rate * (1 - (1 - FINAL_LR_FRACTION) * decay_progress)
    unscaled_updates, optimizer_state = optimizer.update(grads, state.optimiser)
    updates = {}
    for name, tree in unscaled_updates.items():
        multiplier = training.field_rate if name.endswith("_field") else 1
        updates[name] = optax.tree.scale(-scheduled_rate * multiplier, tree)
    return TrainState(optax.apply_updates(state.params, updates), optimizer_state)


def compute_ema_decay(training: UpdateConfig, step: Step) -> Scalar:
    """Return the EMA's decay factor at `step`, from its half-life and its ramp-up."""
    max_half_life = training.average_ramp * (step + 1) if training.average_ramp else jnp.inf
    return 0.5 ** (1 / jnp.minimum(training.average_half_life, max_half_life))


def update_ema(
    config: SceneModelConfig, ema_variables: Variables, params: Variables, step: Step
) -> Variables:
    """Move the "params" of `ema_variables` towards `params`. Other collections are constant."""
    step_size = 1 - compute_ema_decay(config.training, step)
    ema_params = optax.incremental_update(params, ema_variables["params"], step_size)
    return ema_variables | {"params": ema_params}
