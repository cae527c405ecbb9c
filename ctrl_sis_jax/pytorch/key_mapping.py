"""Conversion of upstream state dicts to Flax variables, and inference of configs from shapes."""

import collections
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from gan_core.types import StateDict, Variables

_ROUTING = "pyramid_spaital_routing"  # The misspelling is upstream's.
_SPADE_BLOCKS = ("head_0", "G_middle_0", "G_middle_1", "up_0", "up_1", "up_2", "up_3")
# These substitutions are applied in order to the PyTorch path of a layer.
_KEY_SUBSTITUTIONS: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"^fc$", "stem"),
    (r"^conv_img$", "image"),
    (r"^body\.(\d)", r"block_\1"),
    (f"^({'|'.join(_SPADE_BLOCKS)})", lambda match: f"block_{_SPADE_BLOCKS.index(match[1])}"),
    (r"\.(first_norm|param_free_norm)$", ""),
    (r"mlp_shared\.0$", "shared"),
    (r"mlp_(gamma|beta)$", "modulation"),
    (r"\.conv_bases\.\d+$", ""),
    (
        rf"^{_ROUTING}\.labelDec(\d)\.(\d)$",
        lambda match: f"routing.level_{int(match[1]) - 1}_{int(match[2]) // 2}",
    ),
    (rf"^{_ROUTING}\.toRGB\.(\d)$", lambda match: f"routing.image_{int(match[1]) // 2}"),
    (
        r"^body_(down|up)\.(\d)\.conv(\d)\.\d$",
        lambda match: f"{match[1]}_{match[2]}_{int(match[3]) - 1}",
    ),
    (r"^body_(down|up)\.(\d)\.conv_s$", r"\1_\2_s"),
    (r"^layer_up_last$", "logits"),
    (r"^discriminator_(\d)\.model(\d)(\.0)+$", r"scale_\1_\2"),
    (r"^((enc|lat|final)\d)\.0\.0$", r"\1"),
)
_LEAVES = {
    "weight": ("params", "kernel"),
    "weight_orig": ("params", "kernel"),
    "bias": ("params", "bias"),
    "affine_params_groups": ("params", "table"),
    "weight_u": ("spectral", "u"),
    "weight_v": ("spectral", "v"),
    "running_mean": ("stats", "mean"),
    "running_var": ("stats", "variance"),
}


def to_flax_path(key: str) -> tuple[str, ...]:
    """Return the Flax path (collection, module, …, leaf) of a state dict key.

    Raises:
        ValueError: The last component of `key` is unknown.
    """
    layer, _, leaf = key.rpartition(".")
    if leaf not in _LEAVES:
        raise ValueError(f"{key[:100]} is not a weight of this model")
    for pattern, replacement in _KEY_SUBSTITUTIONS:
        layer = re.sub(pattern, replacement, layer)
    return (_LEAVES[leaf][0], *layer.split("."), _LEAVES[leaf][1])


def to_flax_variables(state_dict: StateDict) -> Variables:
    """Convert the state dict of a generator or a discriminator to float32 Flax variables.

    The two convolutions of a SPADE norm are concatenated, and SC-GAN's experts are stacked.
    """
    parts: dict[tuple[str, ...], dict[int, np.ndarray]] = collections.defaultdict(dict)
    expert_paths = set()
    for key, tensor in state_dict.items():
        if key.endswith("num_batches_tracked"):
            continue
        values = np.asarray(tensor, np.float32)
        path = to_flax_path(key)
        if path[-1] == "kernel":
            values = values.transpose(2, 3, 1, 0)
        elif path[-1] == "v":
            values = values.reshape(state_dict[f"{key[:-1]}orig"].shape[1:]).transpose(1, 2, 0)
        if expert := re.search(r"conv_bases\.(\d+)", key):
            expert_paths.add(path)
            index = int(expert[1])
        else:
            index = 1 if "mlp_beta" in key else 0
        parts[path][index] = values
    flat = {}
    for path, arrays_by_index in parts.items():
        ordered = [arrays_by_index[index] for index in range(len(arrays_by_index))]
        flat[path] = np.stack(ordered) if path in expert_paths else np.concatenate(ordered, axis=-1)
    return unflatten_dict(flat)


def detect_model(keys: Mapping[str, Any]) -> str | None:
    """Return "oasis", "spade" or "scgan" for the state dict of a generator, and otherwise None."""
    for model, prefix in (("oasis", "body.0."), ("scgan", _ROUTING), ("spade", "head_0.")):
        if any(key.startswith(prefix) for key in keys):
            return model
    return None


def find_unsupported_option(state_dict: StateDict) -> str | None:
    """Return a description of the generator's unsupported upstream option, if it has one."""
    if len(state_dict["fc.weight"].shape) == 2:
        return "a VAE"
    if any(key.startswith("up_4.") for key in state_dict):
        return "the upsampling `most`"
    return "the face model's routing" if f"{_ROUTING}.labelDec1.0.weight" in state_dict else None


def infer_generator_config(state_dict: StateDict, model: str) -> dict[str, Any]:
    """Return the `GeneratorConfig` fields that the keys and shapes determine."""
    shared_key = next(key for key in state_dict if key.endswith("mlp_shared.0.weight"))
    hidden = state_dict[shared_key].shape[0]
    values: dict[str, Any] = {"width": state_dict["conv_img.weight"].shape[1], "hidden": hidden}
    if model == "scgan":
        expert_key = re.compile(r"head_0\.conv_0\.conv_bases\.\d+\.weight_orig")
        values |= {
            "stem_width": state_dict["fc.weight"].shape[0] // 16,
            "routing_width": state_dict[f"{_ROUTING}.labelDec1.0.weight_orig"].shape[0] // 16,
            "conv_experts": sum(1 for key in state_dict if expert_key.fullmatch(key)),
            "norm_experts": state_dict["head_0.norm_0.affine_params_groups"].shape[0],
            "upsampling": "more"
            if f"{_ROUTING}.labelDec7.1.weight_orig" in state_dict
            else "normal",
        }
    return values


def infer_discriminator_width(state_dict: StateDict, model: str) -> int:
    """Return `DiscriminatorConfig.width` for the state dict of a discriminator."""
    key, axis = {
        "oasis": ("layer_up_last.weight", 1),
        "spade": ("discriminator_0.model0.0.weight", 0),
        "scgan": ("enc1.0.0.weight_orig", 0),
    }[model]
    return state_dict[key].shape[axis]
