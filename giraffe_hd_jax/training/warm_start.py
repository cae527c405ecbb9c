"""Warm starts for fine-tuning: a new run is initialized with the networks of `start_from`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from gan_core.checkpoint.model_io import ModelSource
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.errors import require
from giraffe_hd_jax.loading.loader import get_generator_shapes, open_source
from giraffe_hd_jax.scene.config import SceneModelConfig
from giraffe_hd_jax.training.trainers import Trainer


def open_warm_start_source(config: SceneModelConfig, run: RunDirectory) -> ModelSource:
    """Open `config.start_from`, or `run` if it has a checkpoint, which stores the same networks.

    Raises:
        InputError: The source is not a model of the type `config.model`.
    """
    path = str(run.path) if run.has_checkpoint else config.start_from
    source = open_source(path, preset=dataclasses.asdict(config))
    source_model = source.settings.model
    require(source_model == config.model, f"{path} is a {source_model} model, not {config.model}.")
    return source


def get_inherited_config(config: SceneModelConfig, source: ModelSource) -> dict[str, Any]:
    """Return the `generator` and `discriminator` config values that a run inherits from `source`.

    Raises:
        InputError: The image size of `source` differs from `config.image_size`.
    """
    values = dataclasses.asdict(source.settings)
    # Like the prior, the field of view describes the new dataset, so it is not inherited.
    del values["generator"]["field_of_view"]
    size = values["image_size"]
    require(
        size == config.image_size,
        f"{config.start_from} is for {size} pixels, but this run has "
        f"image_size={config.image_size}. Add --config.image_size={size}.",
    )
    return {name: values[name] for name in ("generator", "discriminator")}


def create_warm_start_fn(trainer: Trainer, source: ModelSource) -> Callable[[Any], Any]:
    """Read the weights of `source`, and return a function that copies them into a training state.

    The optimizer states keep their initial values. If `source` has only the EMA generator, it
    also initializes the trained generator, and the discriminator keeps its random weights.
    """
    shapes = jax.eval_shape(trainer.init, jax.random.key(0))
    # The positions in the "prior" collection describe the new dataset, so they are not copied.
    model_shapes = {name: tree for name, tree in shapes.model.items() if name != "prior"}
    stored = source.read(get_generator_shapes(source.settings) | model_shapes, "model")
    assert stored is not None
    ema_variables = {name: stored[name] for name in model_shapes}
    generator = source.read({"params": shapes.generator.params}, "generator") or ema_variables
    discriminator = source.read({"params": shapes.discriminator.params}, "discriminator")
    if discriminator is None:
        path = trainer.settings.start_from
        print(f"{path} has no discriminator, so the discriminator is initialized randomly.")

    def apply_warm_start(state: Any) -> Any:
        params = discriminator["params"] if discriminator else state.discriminator.params
        return state._replace(
            model=state.model | ema_variables,
            generator=state.generator._replace(params=generator["params"]),
            discriminator=state.discriminator._replace(params=params),
        )

    return apply_warm_start
