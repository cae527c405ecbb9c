"""Export of GIRAFFE HD as a checkpoint that the upstream eval.py and calc_mbs.py can load."""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from gan_core.config.schema import flatten_config
from gan_core.errors import require
from gan_core.types import Variables
from giraffe_hd_jax.common.pytorch_names import FIELD_NAMES
from giraffe_hd_jax.hd import pytorch_import
from giraffe_hd_jax.scene.config import FieldConfig, GeneratorConfig, GiraffeHdConfig, Prior

# Generator config fields that upstream sets with a flag, or that do not affect inference.
# Upstream hard-codes every other field. `channels` is checked separately.
_CONFIGURABLE_FIELDS = {
    *("code_size", "background_code_size", "mask_from", "channels"),
    *pytorch_import.GENERATOR_ARGS,
    *("initial_contrast", "init", "density_bias", "jitter"),
}
_MODULATED_CONV_KEYS = ("conv.weight", "conv.modulation.weight", "conv.modulation.bias")
_BLUR_KERNEL = np.outer([1, 3, 3, 1], [1, 3, 3, 1]).astype(np.float32) / 16


def create_checkpoint(config: GiraffeHdConfig, variables: Variables, step: int) -> dict[str, Any]:
    """Convert the generator to the contents of an upstream checkpoint.

    Returns:
        A dict with the state dict of NumPy arrays in "g_ema", the training flags in "args", and
        `step` in "cur_itr".

    Raises:
        InputError: `config` differs from a value that the upstream code hard-codes.
    """
    _check_upstream_compatibility(config)
    flat_variables = flatten_dict(jax.device_get(variables), sep="/")
    state_dict = {}
    for key in _iter_state_dict_keys(config):
        path = pytorch_import.map_generator_key(key)
        if path is None:
            state_dict[key] = _BLUR_KERNEL
        else:
            state_dict[key] = _to_pytorch_layout(key, _get_weight(flat_variables, path, config))
    args = argparse.Namespace(**pytorch_import.convert_config_to_args(config))
    return {"g_ema": state_dict, "args": args, "cur_itr": step}


def _check_upstream_compatibility(config: GiraffeHdConfig) -> None:
    values = flatten_config(config.generator)
    upstream_values = flatten_config(GeneratorConfig())
    mismatched = [
        name
        for name, value in values.items()
        if value != upstream_values[name] and name.rpartition(".")[2] not in _CONFIGURABLE_FIELDS
    ]
    if config.renderer_channels != upstream_values["channels"][: config.stages + 1]:
        mismatched.append("channels")
    require(
        config.prior.distance == Prior().distance,
        f"The upstream code fixes prior.distance at {Prior().distance}, but this model has "
        f"{config.prior.distance}.",
    )
    require(
        not mismatched,
        "The upstream code supports only the full-size networks, and this model differs in "
        f"generator.{', '.join(mismatched)}. Export it as .safetensors or .stablehlo.",
    )


def _iter_state_dict_keys(config: GiraffeHdConfig) -> Iterator[str]:
    """Yield every key of the upstream generator's state dict."""
    generator_config = config.generator
    dense_layers = [
        f"styles.{network}.{index + 1}"
        for network in (0, 1)
        for index in range(generator_config.mapping_layers)
    ]
    for upstream_name, field_name in FIELD_NAMES.items():
        field_layers = _list_field_layers(getattr(generator_config, field_name))
        dense_layers += [f"vol_generator.{upstream_name}.{layer}" for layer in field_layers]
    yield from (f"{layer}.{leaf}" for layer in dense_layers for leaf in ("weight", "bias"))

    conv_layers = ["conv1", *(f"convs.{i}" for i in range(2 * config.stages))]
    rgb_layers = ["to_rgb1", *(f"to_rgbs.{i}" for i in range(config.stages))]
    for renderer in ("fg_renderer", "bg_renderer"):
        yield from _iter_renderer_keys(renderer, conv_layers, rgb_layers)
        yield from (f"{renderer}.{layer}.conv.blur.kernel" for layer in conv_layers[1::2])
        yield from (f"{renderer}.{layer}.upsample.kernel" for layer in rgb_layers[1:])

    refine_layers = [f"convs.{i}" for i in range(generator_config.refine_layers)]
    yield from _iter_renderer_keys("refine_renderer", refine_layers, ["to_rgb"])


def _list_field_layers(config: FieldConfig) -> list[str]:
    density_layers = ["fc_in", "fc_z", "sigma_out", *(f"blocks.{i}" for i in range(config.blocks))]
    for skip_list in ("fc_z_skips", "fc_p_skips"):
        density_layers += [f"{skip_list}.{i}" for i in range(len(config.skips))]
    feature_layers = ["fc_z_view", "feat_view", "fc_view", "feat_out"]
    return [
        *(f"dense_layers.{layer}" for layer in density_layers),
        *(f"feat_layers.{layer}" for layer in feature_layers),
    ]


def _iter_renderer_keys(
    renderer: str, conv_layers: list[str], rgb_layers: list[str]
) -> Iterator[str]:
    for index, layer in enumerate(conv_layers):
        for leaf in (*_MODULATED_CONV_KEYS, "noise.weight", "activate.bias"):
            yield f"{renderer}.{layer}.{leaf}"
        yield f"{renderer}.noises.noise_{index}"
    for layer in rgb_layers:
        for leaf in (*_MODULATED_CONV_KEYS, "bias"):
            yield f"{renderer}.{layer}.{leaf}"


def _get_weight(
    flat_variables: dict[str, np.ndarray], path: str, config: GiraffeHdConfig
) -> np.ndarray:
    if path in flat_variables:
        return flat_variables[path]
    # Upstream stores the view-direction layer even when it is unused, so export zeros for it.
    field_config = getattr(config.generator, path.split("/")[1])
    if path.endswith("kernel"):
        return np.zeros((6 * field_config.view_frequencies, field_config.width), np.float32)
    return np.zeros(field_config.width, np.float32)


def _to_pytorch_layout(key: str, value: np.ndarray) -> np.ndarray:
    if key.endswith("conv.weight"):
        # A 1×1 kernel is stored as a matrix. Upstream expects [1, outputs, inputs, height, width].
        kernel = value.reshape((1,) * (4 - value.ndim) + value.shape)
        return kernel.transpose(3, 2, 0, 1)[None]
    if ".noises." in key:
        return value[None, None, ..., 0]
    if ".to_rgb" in key and "modulation" not in key:
        return value.reshape(1, -1, 1, 1)
    return np.atleast_1d(value).T
