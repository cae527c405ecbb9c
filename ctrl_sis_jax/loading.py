"""Loading of a model from a run directory, an export or an upstream PyTorch checkpoint."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from ctrl_sis_jax.config.directions import MODEL_NAME, DirectionConfig
from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.direction_set import Directions
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.networks.initializers import get_generator_shapes
from ctrl_sis_jax.pytorch.import_directions import (
    is_directions_checkpoint,
    open_directions_checkpoint,
)
from ctrl_sis_jax.pytorch.import_generator import ImportOverrides, open_generator_checkpoint
from gan_core.checkpoint import model_io
from gan_core.checkpoint.model_io import ModelSource
from gan_core.checkpoint.pytorch_reader import is_torch_file, read_state_dict
from gan_core.config.classes import Classes
from gan_core.config.schema import override_config
from gan_core.data.labels.class_list import read_classes
from gan_core.errors import require
from gan_core.storage.paths import PathLike, fetch_to_local


def open_source(
    path: PathLike, overrides: ImportOverrides
) -> tuple[ModelSource, Directions | None]:
    """Return the generator at `path`, and the directions stored with it, if any.

    Raises:
        InputError: `path` is corrupt, or is not a semantic image synthesis model.
    """
    path = fetch_to_local(path)
    if is_torch_file(path):
        state_dict = read_state_dict(path)
        if is_directions_checkpoint(state_dict):
            return open_directions_checkpoint(path, state_dict, overrides)
        return open_generator_checkpoint(path, state_dict, overrides), None
    stored = model_io.open_model(path)
    require(
        not stored.kind.startswith("giraffe"),
        f"{path} is a {stored.kind} model, which takes no label maps. Open it with "
        "giraffe_hd_jax.load or launch.render.",
    )
    has_directions = stored.kind == MODEL_NAME
    default_config = DirectionConfig() if has_directions else GanConfig()
    source = stored.source(functools.partial(override_config, default_config))
    require(bool(source.settings.classes.names), f"{path} is corrupt: it names no classes.")
    return _split_search_source(source) if has_directions else (source, None)


def _split_search_source(source: ModelSource) -> tuple[ModelSource, Directions]:
    """Read the model of a direction search, and return its generator and its directions."""
    config: DirectionConfig = source.settings
    gan_config = config.gan_config
    shape = (config.classes.channels, config.directions.count, config.network.z_dim)
    zeros = np.zeros(shape, np.float32)
    template = Directions(config, zeros, zeros[:, 0, 0])
    variables = source.read(template.to_variables(get_generator_shapes(gan_config)), "model")
    assert variables is not None
    generator_source = ModelSource(
        gan_config, source.step, lambda _, part: variables["generator"] if part == "model" else None
    )
    return generator_source, Directions.from_variables(config, variables)


def load(
    path: PathLike,
    *,
    precision: str | None = None,
    generator: PathLike | None = None,
    z_dim: int | None = None,
    classes: Classes | PathLike | Sequence[str] | int | None = None,
    instance_edges: bool | None = None,
    upsampling: str | None = None,
    temperature: float | None = None,
    size: tuple[int, int] | None = None,
) -> Model:
    """Load the EMA generator of OASIS, SPADE or SC-GAN, with its directions if it has any.

    The keywords from `z_dim` on supply what a PyTorch checkpoint does not record. A run or an
    export ignores them, except for `classes`.

    Args:
        path: A run directory, an exported file or an upstream PyTorch checkpoint.
        precision: The compute precision. The default is the precision of training.
        generator: A model that replaces the generator stored with the directions.
        z_dim: The latent dimension, or 0 for a generator without noise input.
        classes: A class list. For a run or an export, it is the class list of the files that
            `Model.read_labels` reads, and is matched to the model's classes by name.
        instance_edges: Whether the generator has an input channel for instance edges.
        upsampling: SPADE's `generator.upsampling`.
        temperature: SC-GAN's `generator.temperature`.
        size: The height and width at which the model was trained.

    Raises:
        InputError: `path` is not such a model, or a required keyword is missing or inconsistent.
    """
    if classes is None or isinstance(classes, Classes):
        class_list = classes
    else:
        class_list = read_classes(classes)
    overrides = ImportOverrides(z_dim, class_list, instance_edges, upsampling, temperature, size)
    source, directions = open_source(path, overrides)
    if generator is not None:
        require(directions is not None, f"{path} has no directions to use with {generator}.")
        source, _ = open_source(generator, overrides)
    config = dataclasses.replace(source.settings, precision=precision or source.settings.precision)
    variables = source.read(get_generator_shapes(config), "model")
    assert variables is not None
    model = Model(config, variables, source.step).with_directions(directions)
    model.label_classes = class_list
    return model
