"""Export of an OASIS generator as the state dict that the upstream test.py loads."""

import re

import numpy as np
from flax.traverse_util import flatten_dict

from ctrl_sis_jax.config.gan import TITLES, GanConfig, GeneratorConfig
from ctrl_sis_jax.networks import channels
from ctrl_sis_jax.pytorch.import_generator import has_void_first
from gan_core.errors import require
from gan_core.types import Variables

# These substitutions are applied in order to a Flax path, "module/…/leaf".
_KEY_SUBSTITUTIONS = (
    (r"^stem/", "fc/"),
    (r"^image/", "conv_img/"),
    (r"^block_", "body/"),
    (r"/shared/", "/mlp_shared/0/"),
    (r"(/conv_./)kernel$", r"\1weight_orig"),
    (r"/kernel$", "/weight"),
    (r"/([uv])$", r"/weight_\1"),
    (r"/(mean|var)(iance)?$", r"/first_norm/running_\1"),
)


def to_state_dict(config: GanConfig, variables: Variables, step: int) -> dict[str, np.ndarray]:
    """Convert the variables of an OASIS generator to upstream keys and axis orders.

    Args:
        config: The generator's config.
        variables: The collections "params", "spectral" and "stats".
        step: The value of each `num_batches_tracked`.

    Raises:
        InputError: The upstream code cannot build this generator.
    """
    _check_exportable(config)
    if has_void_first(config):
        variables = channels.move_void_channel(variables, config.classes.channels, first=True)
    state_dict = {}
    for (_, *path), value in flatten_dict(variables).items():
        key = "/".join(path)
        for pattern, replacement in _KEY_SUBSTITUTIONS:
            key = re.sub(pattern, replacement, key)
        key = key.replace("/", ".")
        if path[-1] == "kernel":
            value = value.transpose(3, 2, 0, 1)
        elif path[-1] == "v":
            value = value.transpose(2, 0, 1).ravel()
        elif path[-1] == "mean":
            counter_key = key.replace("running_mean", "num_batches_tracked")
            state_dict[counter_key] = np.array(step, np.int64)
        if "modulation" in path:
            for name, half in zip(("mlp_gamma", "mlp_beta"), np.split(value, 2), strict=True):
                state_dict[key.replace("modulation", name)] = half
        else:
            state_dict[key] = value
    return state_dict


def _check_exportable(config: GanConfig) -> None:
    generator, upstream = config.generator, GeneratorConfig()
    hint = "Export it as .safetensors or .stablehlo."
    require(config.is_oasis, f"{TITLES[config.model]} has no PyTorch export. {hint}")
    is_supported = {
        "generator.hidden": generator.hidden == upstream.hidden,
        "generator.upsampling": generator.upsampling == upstream.upsampling,
        "generator.max_channels": generator.max_channels >= 16 * generator.width,
        "data.instance_edges": not config.data.instance_edges,
    }
    unsupported = [name for name in is_supported if not is_supported[name]]
    require(
        not unsupported,
        f"The upstream code has no flag for this model's {', '.join(unsupported)}. {hint}",
    )
