"""A trainer with a predictable state. `python -m tests.support.summing` runs it."""

import dataclasses
import json
import os
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gan_core.checkpoint.model_io import open_model
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.config.schema import DataConfig, IntervalConfig, MetricConfig, RunConfig
from gan_core.data.datasets.image_dataset import prepare_dataset
from gan_core.storage.paths import as_path
from gan_core.training import loop
from gan_core.training.evaluation import CheckpointEvaluator
from gan_core.training.health_checks import HealthCheck
from gan_core.training.trainer import Trainable
from launch.cli import command
from tests.support.images import create_noise_images


class State(NamedTuple):
    model: dict
    walk: jax.Array


@dataclasses.dataclass
class SummingTrainer(Trainable):
    """Sums the pixels of its batches, and takes random walks that depend on the example order.

    Attributes:
        bad_loss_at: The index of the step whose loss is infinite.
        bad_weight_at: The index of the step that makes the weight NaN.
        signal_at_preview: A signal that the process sends itself at the first preview.
        walks: The number of random walks, which sets the checkpoint size.
    """

    settings: RunConfig
    bad_loss_at: int = -1
    bad_weight_at: int = -1
    signal_at_preview: int = 0
    walks: int = 4
    metric_checks: tuple[HealthCheck, ...] = ()

    def init(self, key):
        return State({"total": jnp.zeros(())}, jax.random.normal(key, (self.walks,)))

    def step(self, state, batch, key, step):
        fault = jnp.where(step == self.bad_weight_at, np.nan, 0)
        total = state.model["total"] + batch.sum() + fault
        order_checksum = batch[:, 0, 0, 0].astype(int) @ (1 + jnp.arange(len(batch)))
        walk = 0.999 * state.walk + jax.random.normal(key, state.walk.shape) * order_checksum
        loss = jnp.where(step == self.bad_loss_at, np.inf, step)
        return State({"total": total}, walk), {"loss": loss, "walk": walk[0]}

    def render_preview(self, model):
        if signal_number := self.signal_at_preview:
            self.signal_at_preview = 0
            os.kill(os.getpid(), signal_number)
        return create_noise_images(1)[0]


def train(
    directory,
    dataset_path,
    steps=6,
    seed=0,
    every=(2, 3, 10.0),
    evaluator=None,
    profile=False,
    **trainer_options,
):
    """Train a `SummingTrainer` on 8×8 images in batches of 2, and return the step reached."""
    data = DataConfig(str(dataset_path), encoding="png")
    config = RunConfig("summing", 8, 2, 2 * steps, seed, data=data, every=IntervalConfig(*every))
    config = dataclasses.replace(config, scores=MetricConfig(every_steps=2))
    run = RunDirectory(as_path(directory))
    return loop.train(
        SummingTrainer(config, **trainer_options),
        prepare_dataset(data, 8),
        run,
        evaluator=evaluator,
        profile=profile,
    )


def read_logged_metric(directory, name):
    """Return the values of the metric `name` in metrics.jsonl, by step."""
    lines = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[name] for line in lines}


def read_saved_total_and_step(directory):
    """Return the pixel sum and the step of the latest intact checkpoint."""
    stored_model = open_model(directory)
    return float(stored_model.read({"total": np.zeros(())})["total"]), stored_model.step


def main():
    parser = command.Parser("summing", __doc__)
    parser.add_argument("options", type=json.loads, help="keyword arguments of `train`, as JSON")
    command.add_host_flags(parser)
    flags = parser.parse_args()
    command.start_runtime(parser, flags)
    if flags.options.pop("evaluate", False):
        flags.options["evaluator"] = CheckpointEvaluator(
            lambda model: {"negative_total": -float(model["total"])}, {}
        )
    if train(**flags.options) < flags.options["steps"]:
        sys.exit(command.INTERRUPTED)


if __name__ == "__main__":
    command.run(main)
