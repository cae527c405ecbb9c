"""The key mapping and tensor layouts of upstream GIRAFFE HD checkpoints, and their `args`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from gan_core.config.schema import override_config
from gan_core.types import StateDict, Variables
from giraffe_hd_jax.common import pytorch_names
from giraffe_hd_jax.scene.config import GiraffeHdConfig

_RENDERERS = {"fg": "foreground_renderer", "bg": "background_renderer", "refine": "refine_renderer"}
_LEAVES = {
    **pytorch_names.LEAF_NAMES,
    "conv.weight": "kernel",
    "conv.modulation.weight": "modulation/kernel",
    "conv.modulation.bias": "modulation/bias",
    "noise.weight": "noise_strength",
    "activate.bias": "bias",
}
_DISCRIMINATOR_LAYERS = {
    "convs.0": "from_image",
    "final_conv": "final_conv",
    "final_linear.0": "hidden",
    "final_linear.1": "logit",
}
_BLOCK_LAYERS = {"conv1": "conv", "conv2": "down", "skip": "skip"}
_OBJECT_CLASSES = {
    "compcar": "car",
    "ffhq": "person",
    "celeba": "person",
    "afhq": "cat",
    "cats": "cat",
}
# Maps a generator config field to its upstream flag and type.
GENERATOR_ARGS = {
    "field_of_view": ("fov", float),
    "position_sharing": ("pos_share", bool),
    "fields_take_mapped_codes": ("grf_use_mlp", bool),
    "fields_take_appearance": ("grf_use_z_app", bool),
    "view_directions": ("use_viewdirs", bool),
}
_VECTOR_ARGS = {
    f"{name}_{end}": f"{name.replace('background', 'bg')}_range_{end}"
    for name in ("scale", "translation", "background_translation")
    for end in ("min", "max")
}
# These flags describe training, and do not affect inference.
_TRAINING_ARGS = {
    "loss": {
        "box": "bbox",
        "box_padding": "bbox_pad",
        "coverage": "cvg",
        "min_coverage": "min_ratio",
        "binarisation": "bin",
        "r1": "r1",
        "r1_interval": "d_reg_every",
    },
    "training": {"mixing": "mix_prob", "learning_rate": "lr"},
}


def _to_giraffe_key(key: str) -> str:
    """Convert the key of a feature field weight to its name in upstream GIRAFFE."""
    return re.sub(r"^vol_generator\.(\w+)\.\w+\.", r"\1.", key)


def map_generator_key(key: str) -> str | None:
    """Map an upstream generator key to its Flax path, "collection/module/…/leaf".

    Returns:
        The path, or None for a constant blur kernel.

    Raises:
        KeyError: `key` is not a weight of the generator.
    """
    if key.endswith(".kernel"):
        return None
    if match := re.fullmatch(r"styles\.([01])\.(\d+)\.(\w+)", key):
        network = ("object_mapping", "background_mapping")[int(match[1])]
        return f"params/{network}/layer_{int(match[2]) - 1}/{_LEAVES[match[3]]}"
    if key.startswith("vol_generator."):
        return pytorch_names.map_field_key(_to_giraffe_key(key))
    if match := re.fullmatch(r"(\w+)_renderer\.noises\.noise_(\d+)", key):
        return f"noise/{_RENDERERS[match[1]]}/conv_{match[2]}/map"
    if match := re.fullmatch(r"(\w+)_renderer\.(conv|to_rgb)(1?|s\.(\d+))\.(.+)", key):
        renderer, layer_type, suffix, list_index, leaf = match.groups()
        layer = "conv" if layer_type == "conv" else "to_image"
        if suffix:
            # The upstream lists start after "conv1" and "to_rgb1", which the refine renderer lacks.
            offset = 0 if renderer == "refine" else 1
            layer += f"_{int(list_index or -1) + offset}"
        return f"params/{_RENDERERS[renderer]}/{layer}/{_LEAVES[leaf]}"
    raise KeyError(key)


def map_discriminator_key(key: str) -> str | None:
    """Map an upstream discriminator key to its Flax path, like `map_generator_key`."""
    if key.endswith(".kernel"):
        return None
    leaf = _LEAVES[key.rpartition(".")[2]]
    if match := re.match(r"convs\.(\d+)\.(conv1|conv2|skip)\.", key):
        return f"params/block_{int(match[1]) - 1}/{_BLOCK_LAYERS[match[2]]}/{leaf}"
    for prefix, layer in _DISCRIMINATOR_LAYERS.items():
        if key.startswith(f"{prefix}."):
            return f"params/{layer}/{leaf}"
    raise KeyError(key)


def convert_generator_state(state_dict: StateDict, config: GiraffeHdConfig) -> Variables:
    """Convert an upstream generator to Flax variables, omitting unused view-direction layers."""
    if not config.generator.view_directions:
        state_dict = {key: tensor for key, tensor in state_dict.items() if ".fc_view." not in key}
    return pytorch_names.convert_state_dict(state_dict, map_generator_key)


def convert_discriminator_state(state_dict: StateDict) -> Variables:
    """Convert an upstream discriminator to Flax variables."""
    variables = pytorch_names.convert_state_dict(state_dict, map_discriminator_key)
    hidden = variables["params"]["hidden"]
    # Upstream flattens the 4×4 feature maps in CHW order, and this model in HWC order.
    kernel = hidden["kernel"]
    hidden["kernel"] = kernel.reshape(-1, 16, kernel.shape[1]).swapaxes(0, 1).reshape(kernel.shape)
    return variables


def convert_args_to_config(args: Mapping[str, Any]) -> GiraffeHdConfig:
    """Convert upstream training flags to a config. `infer_config_from_shapes` adds the sizes."""

    def get_floats(name: str) -> list[float]:
        return [float(value) for value in args[name]]

    prior = {
        "rotation": [
            pytorch_names.to_rotation_degrees(turns) for turns in get_floats("rotation_range")
        ],
        "azimuth": [360 * turns for turns in get_floats("range_u")],
        "elevation": sorted(
            float(pytorch_names.to_elevation_degrees(v)) for v in get_floats("range_v")
        ),
        "background_rotation": [360 * turns for turns in get_floats("bg_rotation_range")],
    }
    prior |= {name: get_floats(flag) for name, flag in _VECTOR_ARGS.items()}
    generator = {name: convert(args[flag]) for name, (flag, convert) in GENERATOR_ARGS.items()}
    training = {
        group: {name: float(args[flag]) for name, flag in flags.items() if flag in args}
        for group, flags in _TRAINING_ARGS.items()
    }
    dataset = args.get("dataset")
    scores = {"object_class": _OBJECT_CLASSES.get(dataset, "") if isinstance(dataset, str) else ""}
    return override_config(
        GiraffeHdConfig(), {"prior": prior, "generator": generator, "scores": scores, **training}
    )


def convert_config_to_args(config: GiraffeHdConfig) -> dict[str, Any]:
    """Convert a config to the upstream training flags that a checkpoint stores in `args`."""
    generator_config, prior = config.generator, config.prior
    args = {
        "size": config.image_size,
        "z_dim": generator_config.code_size,
        "z_dim_bg": generator_config.background_code_size,
        "res_vol": generator_config.feature_size,
        "feat_dim": generator_config.feature_channels,
        "fg_gen_mask": generator_config.mask_from == "foreground",
        "rotation_range": [degrees / 360 + 0.5 for degrees in prior.rotation],
        "bg_rotation_range": [degrees / 360 for degrees in prior.background_rotation],
        "range_u": [degrees / 360 for degrees in prior.azimuth],
        "range_v": sorted((1 - math.sin(math.radians(degrees))) / 2 for degrees in prior.elevation),
    }
    args |= {flag: list(getattr(prior, name)) for name, flag in _VECTOR_ARGS.items()}
    args |= {flag: getattr(generator_config, name) for name, (flag, _) in GENERATOR_ARGS.items()}
    for group, flags in _TRAINING_ARGS.items():
        group_config = getattr(config, group)
        args |= {flag: getattr(group_config, name) for name, flag in flags.items()}
    return args


def infer_config_from_shapes(
    generator: StateDict, discriminator: StateDict | None
) -> dict[str, Any]:
    """Return config overrides for the sizes and widths, which the stored `args` can misstate."""
    shapes = {_to_giraffe_key(key): tensor.shape for key, tensor in generator.items()}
    upsampling_indices = pytorch_names.find_layer_indices(shapes, "fg_renderer.convs")[::2]
    layers = ["conv1", *(f"convs.{index}" for index in upsampling_indices)]
    values: dict[str, Any] = {
        "image_size": shapes["refine_renderer.noises.noise_0"][-1],
        "generator": {
            **pytorch_names.infer_volume_config(shapes),
            "mapping_layers": len(pytorch_names.find_layer_indices(shapes, "styles.0")),
            "feature_size": shapes["fg_renderer.noises.noise_0"][-1],
            "channels": [shapes[f"fg_renderer.{layer}.conv.weight"][1] for layer in layers],
            "mask_from": "foreground" if shapes["fg_renderer.to_rgb1.bias"][1] == 4 else "refine",
        },
    }
    if discriminator:
        # List the blocks from the lowest resolution up. Index 0 is the input layer.
        blocks = pytorch_names.find_layer_indices(discriminator, "convs")[:0:-1]
        keys = [*(f"convs.{block}.skip.1.weight" for block in blocks), "convs.0.0.weight"]
        values["discriminator"] = {"channels": [discriminator[key].shape[0] for key in keys]}
    return values
