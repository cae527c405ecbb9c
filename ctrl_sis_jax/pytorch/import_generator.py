"""Import of an upstream OASIS, SPADE or SC-GAN checkpoint as a config and Flax variables."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

from flax.traverse_util import flatten_dict

from ctrl_sis_jax import presets
from ctrl_sis_jax.config.gan import TITLES, GanConfig, parse_gan_config
from ctrl_sis_jax.networks import channels
from ctrl_sis_jax.pytorch import key_mapping
from gan_core.checkpoint.model_io import ModelSource, unflatten_and_validate
from gan_core.checkpoint.pytorch_reader import read_state_dict, translate_checkpoint_errors
from gan_core.config.classes import Classes
from gan_core.config.schema import override_config
from gan_core.data.labels.class_list import read_classes
from gan_core.errors import InputError, require
from gan_core.types import StateDict, Variables

# The released checkpoints, keyed by input channel count: the dataset, and `instance_edges`.
_RELEASED_CHECKPOINTS = {
    "oasis": {215: ("ade20k", False), 247: ("coco", False), 99: ("cityscapes", False)},
    "spade": {151: ("ade20k", False), 184: ("coco", True), 36: ("cityscapes", True)},
    "scgan": {151: ("ade20k", False), 183: ("coco", False)},
}


class ImportOverrides(NamedTuple):
    """The config values that a checkpoint does not record. `load` documents each.

    The released checkpoints are recognized by their shapes, and need none.
    """

    z_dim: int | None = None
    classes: Classes | None = None
    instance_edges: bool | None = None
    upsampling: str | None = None
    temperature: float | None = None
    size: tuple[int, int] | None = None


def _find_sibling(path: Path, suffix: str) -> Path | None:
    """Return the file beside `path` whose stem ends in `suffix` instead of EMA or G, if any.

    For example, best_EMA.pth has best_G.pth and best_D.pth, and latest_net_G.pth has
    latest_net_D.pth.
    """
    sibling = path.with_stem(re.sub(r"(?<=_)(EMA|G)$", suffix, path.stem))
    return sibling if sibling != path and sibling.is_file() else None


def has_void_first(config: GanConfig) -> bool:
    """Return whether upstream has void in the first class channel, and not in the last."""
    return config.is_oasis and config.classes == read_classes("coco")


def open_generator_checkpoint(
    path: Path, state_dict: StateDict, overrides: ImportOverrides
) -> ModelSource:
    """Return a source that reads `state_dict`, and the checkpoints beside its file `path`.

    Raises:
        InputError: The checkpoint is not a supported generator, or `overrides` is incomplete or
            contradicts its shapes.
    """
    model = key_mapping.detect_model(state_dict)
    if model is None:
        raise InputError(
            f"{path} is a PyTorch file, but not a generator of OASIS, SPADE or SC-GAN, whose name "
            "would end in _EMA.pth or _G.pth."
        )
    files = {
        "model": path,
        "generator": _find_sibling(path, "G"),
        "discriminator": _find_sibling(path, "D"),
    }
    with translate_checkpoint_errors(path):
        option = key_mapping.find_unsupported_option(state_dict)
        require(not option, f"{path} was trained with {option}, which is not supported.")
        discriminator_path = files["discriminator"]
        discriminator_state = read_state_dict(discriminator_path) if discriminator_path else None
        config = _infer_config(path, state_dict, model, overrides, discriminator_state)

    def read(shapes: Variables, part: str = "model") -> Variables | None:
        if (file := files[part]) is None:
            return None
        with translate_checkpoint_errors(file):
            part_state = state_dict if file == path else read_state_dict(file)
            variables = key_mapping.to_flax_variables(part_state)
            if has_void_first(config):
                class_count = config.classes.channels
                variables = channels.move_void_channel(variables, class_count, first=False)
        return unflatten_and_validate(flatten_dict(variables, sep="/"), shapes, file)

    return ModelSource(config, 0, read)


def _match_released_checkpoint(
    path: Path, model: str, input_channels: int, overrides: ImportOverrides
) -> tuple[str, ImportOverrides]:
    """Return the dataset and the values of the released checkpoint with `input_channels`.

    If there is none, or `overrides` contradicts it, return "" and `overrides` unchanged.
    """
    if input_channels not in _RELEASED_CHECKPOINTS[model]:
        return "", overrides
    dataset, has_edges = _RELEASED_CHECKPOINTS[model][input_channels]
    z_dim = 64 if model == "oasis" else 0
    require(
        model == "oasis" or not overrides.z_dim or overrides.classes is not None,
        f"{path} has the shapes of a stock {TITLES[model]}, which takes no noise. Omit z_dim. "
        "To add noise, fine-tune it with start_from.",
    )
    classes = read_classes(dataset)
    is_consistent = (
        overrides.z_dim in (None, z_dim)
        and overrides.classes in (None, classes)
        and overrides.instance_edges in (None, has_edges)
    )
    if not is_consistent:
        return "", overrides
    return dataset, overrides._replace(z_dim=z_dim, classes=classes, instance_edges=has_edges)


def _infer_channel_split(
    path: Path, model: str, input_channels: int, overrides: ImportOverrides
) -> ImportOverrides:
    """Infer the missing one of the noise, class and edge counts, which sum to `input_channels`."""
    z_dim, classes, has_edges = overrides.z_dim, overrides.classes, overrides.instance_edges
    if has_edges is None and model != "spade":
        has_edges = False
    if z_dim is None and model != "oasis" and (classes is None or has_edges is None):
        z_dim = 0
    if classes is None:
        if z_dim is None or has_edges is None:
            return overrides._replace(z_dim=z_dim, instance_edges=has_edges)
        require(
            0 <= z_dim < input_channels - has_edges, f"z_dim={z_dim} is not possible for {path}."
        )
        classes = Classes.from_count(input_channels - z_dim - has_edges)
    remaining_channels = input_channels - classes.channels
    if has_edges is None:
        has_edges = remaining_channels - (z_dim or 0) == 1
    if z_dim is None:
        z_dim = max(remaining_channels - has_edges, 0)
    require(
        z_dim + has_edges == remaining_channels,
        f"{path} has {input_channels} input channels, which is not the sum of z_dim={z_dim}, "
        f"{classes.channels} classes and {has_edges:d} for edges.",
    )
    return overrides._replace(z_dim=z_dim, classes=classes, instance_edges=has_edges)


def _infer_config(
    path: Path,
    state_dict: StateDict,
    model: str,
    overrides: ImportOverrides,
    discriminator_state: StateDict | None,
) -> GanConfig:
    input_channels = state_dict["fc.weight"].shape[1]
    is_unspecified = overrides.z_dim is None and overrides.classes is None
    if discriminator_state and model == "oasis" and is_unspecified:
        class_count = discriminator_state["layer_up_last.weight"].shape[0] - 1
        overrides = overrides._replace(z_dim=input_channels - class_count)
    dataset, overrides = _match_released_checkpoint(path, model, input_channels, overrides)
    overrides = _infer_channel_split(path, model, input_channels, overrides)
    unrecorded = {"oasis": (), "spade": ("upsampling",), "scgan": ("temperature",)}[model]
    required = ("z_dim", "instance_edges", *(() if dataset else unrecorded))
    if missing := [name for name in required if getattr(overrides, name) is None]:
        flags = " and ".join(f"--{name}" for name in missing)
        raise InputError(
            f"{path} is none of the released {TITLES[model]} models, and does not record its "
            f"{' or '.join(missing)}. Pass {flags}, or the same keywords in Python."
        )
    generator_values = {
        name: getattr(overrides, name)
        for name in ("z_dim", *unrecorded)
        if getattr(overrides, name) is not None
    }
    values: dict[str, Any] = {
        "generator": generator_values | key_mapping.infer_generator_config(state_dict, model),
        "data": {"instance_edges": overrides.instance_edges},
        **dict(zip(("image_size", "image_width"), overrides.size or (), strict=False)),
    }
    if discriminator_state:
        width = key_mapping.infer_discriminator_width(discriminator_state, model)
        values["discriminator"] = {"width": width}
    config = override_config(parse_gan_config(presets.preset(model, dataset).to_dict()), values)
    assert overrides.classes is not None
    return dataclasses.replace(config, classes=overrides.classes)
