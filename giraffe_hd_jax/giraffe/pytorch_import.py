"""The key mapping and config inference for upstream GIRAFFE checkpoints."""

import re
from typing import Any

from gan_core.types import StateDict
from giraffe_hd_jax.common import pytorch_names

_RENDERER_LAYERS = {"conv_layers": "conv", "conv_rgb": "to_image"}
# Upstream checkpoints store no config, but the file names of the released ones identify it.
_RELEASED_PRESETS = {
    "cars256": "cars_256",
    "cats64": "cats",
    "celeba64": "celeba",
    "celebahq256": "celeba_hq",
    "chairs64": "chairs",
    "church64": "church",
    "church256": "church_256",
    "clevr2256": "clevr2",
    "clevr2345256": "clevr2345",
    "compcars64": "cars",
    "ffhq256": "ffhq",
}


def infer_preset_name(file_name: str) -> str | None:
    """Return the preset of a released checkpoint, or None if `file_name` is not that of one."""
    match = re.match(r"checkpoint_([a-z0-9]+)-[0-9a-f]{8}", file_name.lower())
    return _RELEASED_PRESETS.get(match[1]) if match else None


def map_generator_key(key: str) -> str | None:
    """Map an upstream generator key to its Flax path, "collection/module/…/leaf".

    Returns:
        The path, or None for the constant blur kernel.
    """
    if key == "neural_renderer.upsample_rgb.1.f":
        return None
    if match := re.fullmatch(r"neural_renderer\.(\w+)\.(\d+)\.(\w+)", key):
        layer, index, leaf = match.groups()
        return f"params/renderer/{_RENDERER_LAYERS[layer]}_{index}/{pytorch_names.LEAF_NAMES[leaf]}"
    return pytorch_names.map_field_key(key)


def map_discriminator_key(key: str) -> str:
    """Map an upstream discriminator key to its Flax path, or raise `KeyError`."""
    if match := re.fullmatch(r"blocks\.(\d+)\.weight", key):
        return f"params/block_{match[1]}/kernel"
    if key == "conv_out.weight":
        return "params/logit/kernel"
    raise KeyError(key)


def infer_config_from_shapes(
    generator: StateDict, discriminator: StateDict | None
) -> dict[str, Any]:
    """Return config overrides for the sizes and widths that the tensor shapes determine."""
    shapes = {key: tensor.shape for key, tensor in generator.items()}
    generator_values = pytorch_names.infer_volume_config(shapes)
    stage_count = len(pytorch_names.find_layer_indices(shapes, "neural_renderer.conv_layers"))
    last_channels = shapes[f"neural_renderer.conv_layers.{stage_count - 1}.weight"][0]
    is_clamped = last_channels > generator_values["feature_channels"] >> stage_count
    generator_values["min_channels"] = last_channels if is_clamped else min(last_channels, 32)
    values: dict[str, Any] = {
        "image_size": 16 << min(stage_count, 16),
        "generator": generator_values,
    }
    if discriminator:
        values["discriminator"] = {"width": discriminator["conv_out.weight"].shape[1]}
    return values
