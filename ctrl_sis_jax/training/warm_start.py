"""Fine-tuning from the networks of `start_from`, whose generator may have no noise input."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.loading import open_source
from ctrl_sis_jax.networks import channels
from ctrl_sis_jax.networks.initializers import get_discriminator_shapes, get_generator_shapes
from ctrl_sis_jax.pytorch.import_generator import ImportOverrides
from ctrl_sis_jax.training.trainer import GanState, replace_networks
from gan_core.checkpoint.model_io import ModelSource
from gan_core.checkpoint.pytorch_reader import is_torch_file
from gan_core.config.classes import Classes
from gan_core.data.labels.class_matching import describe_renumbering, is_numbered, match_classes
from gan_core.errors import InputError, require
from gan_core.storage.paths import fetch_to_local


def open_pretrained(config: GanConfig, path: str) -> ModelSource:
    """Open the model at `path`. `config` supplies what a PyTorch checkpoint does not record.

    Raises:
        InputError: `path` contains directions, or its architecture does not match `config`.
    """
    generator = config.generator
    has_edges = config.data.instance_edges
    overrides = ImportOverrides(
        None, config.classes, has_edges, generator.upsampling, generator.temperature
    )
    source, directions = open_source(path, overrides)
    require(directions is None, f"{path} contains directions. Start from its generator instead.")
    pretrained = source.settings
    require(
        pretrained.model == config.model,
        f"{path} is a {pretrained.model} model, not {config.model}.",
    )
    require(
        pretrained.data.instance_edges == has_edges,
        f"{path} has data.instance_edges={not has_edges}. Set the same value for this run.",
    )
    pretrained_z_dim = pretrained.generator.z_dim
    if pretrained_z_dim not in (0, generator.z_dim) and is_torch_file(fetch_to_local(path)):
        class_count = pretrained.classes.channels
        raise InputError(
            f"{path} has {pretrained_z_dim + class_count + has_edges} input channels, "
            f"which does not fit the data's {class_count} classes with z_dim={generator.z_dim} "
            "or without noise."
        )
    return source


def select_classes(data_classes: Classes, model_classes: Classes, path: str) -> Classes:
    """Return the classes of a run that fine-tunes the model at `path` on a dataset.

    If the model has all of the dataset's classes under other ids, the run keeps the model's, and
    the label maps are renumbered. Otherwise each of the dataset's classes replaces the model's
    class of the same id.

    Raises:
        InputError: The class counts differ, or a shared class would get another class's weights.
    """
    renumbering = describe_renumbering(data_classes, model_classes)
    has_same_count = data_classes.channels == model_classes.channels
    if has_same_count and not renumbering:
        return data_classes
    unmatched = sorted(
        data_classes.indices_by_value.keys() - match_classes(data_classes, model_classes).keys()
    )
    if not (unmatched or is_numbered(data_classes) or is_numbered(model_classes)):
        return model_classes
    require(
        has_same_count,
        f"{path} has {model_classes.channels} classes, and the data {data_classes.channels}.",
    )
    names = ", ".join(
        data_classes.get_name(data_classes.indices_by_value[value]) for value in unmatched
    )
    raise InputError(
        f"The data's classes do not match those of {path}: {renumbering}, and the model has no "
        f"{names}. Give those classes the model's names in data.classes, or give the shared "
        "classes the model's ids."
    )


def get_network_configs(source: ModelSource) -> dict[str, Any]:
    """Return the "generator" and "discriminator" config sections that a new run inherits.

    If `source` has no noise input, `z_dim` is omitted, so that the run's value applies.
    """
    values = dataclasses.asdict(source.settings)
    if not values["generator"]["z_dim"]:
        del values["generator"]["z_dim"]
    return {name: values[name] for name in ("generator", "discriminator")}


def create_warm_start(config: GanConfig, source: ModelSource) -> Callable[[GanState], GanState]:
    """Read the weights of `source`, and return a function that puts them into an initial state.

    The optimizer states are not restored. A generator without noise input gets noise channels
    with zero weights.

    Raises:
        InputError: `z_dim` differs from the source's, or the new channels would never be trained.
    """
    path = config.start_from
    z_dim = config.generator.z_dim
    source_z_dim = source.settings.generator.z_dim
    require(source_z_dim in (0, z_dim), f"{path} has z_dim={source_z_dim}, and this run {z_dim}.")
    require(
        source_z_dim == z_dim or config.training.noise_rate > 0,
        f"{path} takes no noise, and with training.noise_rate=0 it never would. Set that to 1.",
    )
    source_generator = dataclasses.replace(config.generator, z_dim=source_z_dim)
    shapes = get_generator_shapes(dataclasses.replace(config, generator=source_generator))
    insert_noise_channels = functools.partial(
        channels.insert_noise_channels,
        z_dim=z_dim - source_z_dim,
        label_channels=config.label_channels,
    )
    ema_variables = source.read(shapes, "model")
    assert ema_variables is not None
    model = insert_noise_channels(ema_variables)
    generator = insert_noise_channels(source.read(shapes, "generator") or ema_variables)
    discriminator = source.read(get_discriminator_shapes(config), "discriminator")
    if discriminator is None:
        print(f"{path} has no discriminator, so the discriminator starts untrained.")
    return functools.partial(
        replace_networks, model=model, generator=generator, discriminator=discriminator
    )
