"""A model that compiles in a moment, and `python -m tests.launch.linear_model` to check it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gan_core.config.schema import RunConfig
from gan_core.training.trainer import Trainable
from launch import check
from launch.cli import command
from launch.self_check import models, op_check


class State(NamedTuple):
    model: dict


@dataclasses.dataclass
class LinearTrainer(Trainable):
    settings: RunConfig

    def init(self, key):
        return State({"params": {"kernel": jnp.ones((3, 2))}})

    def step(self, state, batch, key, step):
        def compute_loss(model):
            return jnp.mean((batch / 255 @ model["params"]["kernel"]) ** 2)

        loss, grads = jax.value_and_grad(compute_loss)(state.model)
        return State(jax.tree.map(lambda param, grad: param - 0.1 * grad, state.model, grads)), {
            "loss": loss
        }

    def render_preview(self, model):
        raise AssertionError("launch.check renders no preview")


class LinearModel(models.SmallModel):
    def create_trainer(self, overrides):
        return LinearTrainer(RunConfig(image_size=4, **overrides))

    def get_params(self, state):
        return {"linear": state.model["params"]}

    def create_inputs(self):
        return np.random.default_rng(0).standard_normal((self.config.batch_size, 3), np.float32)

    def compute_outputs(self, params, inputs, state, *frozen):
        return {"logits": inputs @ params["linear"]["kernel"]}


if __name__ == "__main__":
    models.MODELS["giraffe"] = LinearModel
    op_check.OP_CASES = {"blur": op_check.OP_CASES["blur"]}
    command.run(check.main)
