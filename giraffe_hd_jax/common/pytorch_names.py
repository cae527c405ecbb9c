"""Conversions that both upstream PyTorch models need: field keys, tensor layouts and angles."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from flax.traverse_util import unflatten_dict

from gan_core.types import StateDict, Variables

# Each table maps PyTorch names to Flax names.
LEAF_NAMES = {"weight": "kernel", "bias": "bias"}
FIELD_NAMES = {"decoder": "object_field", "background_generator": "background_field"}
_FIELD_LAYER_NAMES = {
    "fc_in": "position",
    "fc_z": "code",
    "blocks": "block",
    "fc_z_skips": "code_skip",
    "fc_p_skips": "position_skip",
    "sigma_out": "density",
    "feat_view": "feature_hidden",
    "fc_z_view": "feature_code",
    "fc_view": "feature_view",
    "feat_out": "feature_out",
}


def map_field_key(key: str) -> str:
    """Return the Flax path "collection/module/…/leaf" for a key like "decoder.blocks.3.weight"."""
    field, layer, *index, leaf = key.split(".")
    layer_name = "_".join([_FIELD_LAYER_NAMES[layer], *index])
    return f"params/{FIELD_NAMES[field]}/{layer_name}/{LEAF_NAMES[leaf]}"


def convert_state_dict(state_dict: StateDict, map_key: Callable[[str], str | None]) -> Variables:
    """Convert a PyTorch state dict to nested float32 Flax variables.

    Args:
        state_dict: The tensors, in PyTorch's layouts.
        map_key: Returns a key's Flax path, or None for a constant, which is skipped.

    Raises:
        ValueError: `map_key` rejects a key with a `LookupError` or a `ValueError`.
    """
    flat_variables = {}
    for key, tensor in state_dict.items():
        try:
            path = map_key(key)
        except (LookupError, ValueError):
            raise ValueError(f"{key[:100]} is not a weight of this model") from None
        if path:
            leaf = path.rpartition("/")[2]
            flat_variables[path] = _to_flax_layout(leaf, np.asarray(tensor, np.float32))
    return unflatten_dict(flat_variables, sep="/")


def _to_flax_layout(leaf: str, tensor: np.ndarray) -> np.ndarray:
    if leaf != "kernel":
        shapes = {"bias": (-1,), "noise_strength": (), "map": (*tensor.shape[2:], 1)}
        return tensor.reshape(shapes[leaf])
    if tensor.ndim == 2:
        return tensor.T
    kernel = tensor.reshape(tensor.shape[-4:]).transpose(2, 3, 1, 0)
    return kernel[0, 0] if kernel.shape[:2] == (1, 1) else kernel


def find_layer_indices(keys: Iterable[str], module: str) -> list[int]:
    """Return the sorted indices that occur in `keys` for the PyTorch module list `module`."""
    matches = (re.match(rf"{re.escape(module)}\.(\d+)\.", key) for key in keys)
    return sorted({int(match[1]) for match in matches if match})


def infer_volume_config(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Return the `VolumeConfig` overrides that the two fields' tensor `shapes` determine."""
    overrides: dict[str, Any] = {
        "code_size": shapes["decoder.fc_z.weight"][1],
        "background_code_size": shapes["background_generator.fc_z.weight"][1],
        "feature_channels": shapes["decoder.feat_out.weight"][0],
    }
    for pytorch_name, flax_name in FIELD_NAMES.items():
        width, encoding_size = shapes[f"{pytorch_name}.fc_in.weight"]
        overrides[flax_name] = {
            "width": width,
            "frequencies": encoding_size // 6,
            "blocks": len(find_layer_indices(shapes, f"{pytorch_name}.blocks")),
        }
    return overrides


def to_rotation_degrees(revolutions: Any) -> Any:
    """Convert an upstream rotation, where 0.5 faces the camera, to degrees, where 0 does."""
    return 360 * (revolutions - 0.5)


def to_elevation_degrees(v: Any) -> Any:
    """Convert the upstream camera coordinate `v`, in [0, 1], to an elevation in degrees."""
    return np.arcsin(1 - 2 * v) * (180 / math.pi)
