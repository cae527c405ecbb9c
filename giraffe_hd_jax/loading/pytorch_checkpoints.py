"""Conversion of upstream GIRAFFE HD and GIRAFFE checkpoints to a config and Flax variables."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from gan_core.checkpoint.model_io import unflatten_and_validate
from gan_core.checkpoint.pytorch_reader import Tensor, read_torch_file, translate_checkpoint_errors
from gan_core.config.schema import override_config
from gan_core.errors import InputError, require
from gan_core.types import StateDict, Variables
from giraffe_hd_jax.common.pytorch_names import convert_state_dict
from giraffe_hd_jax.giraffe import presets as giraffe_presets
from giraffe_hd_jax.giraffe import pytorch_import as giraffe_import
from giraffe_hd_jax.giraffe.config import GiraffeConfig
from giraffe_hd_jax.giraffe.prior import read_positions, with_position_count
from giraffe_hd_jax.hd import pytorch_import as hd_import
from giraffe_hd_jax.scene.config import GiraffeHdConfig

# The name of a GIRAFFE preset, or a complete config.
type Preset = str | ConfigDict | Mapping[str, Any]
# These map each field of the training state to the network's name in an upstream checkpoint.
_HD_NETWORK_NAMES = {"model": "g_ema", "generator": "g", "discriminator": "d"}
_GIRAFFE_NETWORK_NAMES = {
    "model": "generator_test",
    "generator": "generator",
    "discriminator": "discriminator",
}


@dataclasses.dataclass(frozen=True)
class TorchCheckpoint:
    """An open upstream checkpoint, whose tensors are converted when they are read."""

    path: Path
    config: GiraffeHdConfig | GiraffeConfig
    step: int
    state_dicts: dict[str, StateDict]  # Keyed by the field names of the training state.

    def read(self, shapes: Variables, part: str = "model") -> Variables | None:
        """Read the variables of one network.

        Args:
            shapes: The expected tree of arrays or `jax.ShapeDtypeStruct` leaves.
            part: "model" for the EMA generator, "generator" or "discriminator".

        Returns:
            The Flax variables, or None if the checkpoint does not contain `part`.

        Raises:
            InputError: A tensor is unknown, missing, not finite or of the wrong shape.
        """
        if part not in self.state_dicts:
            return None
        with translate_checkpoint_errors(self.path):
            variables = self._convert_network(part)
        if part == "generator":  # A `TrainState` stores only the "params" collection.
            variables = {"params": variables["params"]}
        return unflatten_and_validate(flatten_dict(variables, sep="/"), shapes, self.path)

    def _convert_network(self, part: str) -> Variables:
        state_dict, config = self.state_dicts[part], self.config
        if isinstance(config, GiraffeHdConfig):
            if part == "discriminator":
                return hd_import.convert_discriminator_state(state_dict)
            return hd_import.convert_generator_state(state_dict, config)
        if part == "discriminator":
            return convert_state_dict(state_dict, giraffe_import.map_discriminator_key)
        variables = convert_state_dict(state_dict, giraffe_import.map_generator_key)
        if config.objects.positions:
            variables["prior"] = {"positions": read_positions(config.objects)}
        return variables


def open_torch_checkpoint(path: Path, preset: Preset | None) -> TorchCheckpoint:
    """Open an upstream checkpoint of either model, and infer its config.

    Args:
        path: A local PyTorch file.
        preset: The config values that a GIRAFFE checkpoint does not store. If None, the preset is
            inferred from the file name of a released checkpoint. GIRAFFE HD ignores it.

    Raises:
        InputError: The file is not a valid checkpoint of either model, or it requires `preset`.
    """
    contents = read_torch_file(path)
    entries = contents if isinstance(contents, dict) else {}
    is_hd = "g_ema" in entries or "g" in entries
    require(
        is_hd or "model" in entries,
        f"{path} is a PyTorch file, but not a checkpoint of GIRAFFE HD, which has `g_ema` and "
        "`args`, or of GIRAFFE, which has `model`. Open label-map generators with launch.edit.",
    )
    config: GiraffeHdConfig | GiraffeConfig
    with translate_checkpoint_errors(path):
        if is_hd:
            state_dicts = _validate_state_dicts(
                {part: entries.get(name) for part, name in _HD_NETWORK_NAMES.items()}
            )
            config = hd_import.convert_args_to_config(entries["args"])
            overrides = hd_import.infer_config_from_shapes(
                state_dicts["model"], state_dicts.get("discriminator")
            )
        else:
            state_dicts = _validate_state_dicts(
                {
                    part: _extract_submodule(entries["model"], name)
                    for part, name in _GIRAFFE_NETWORK_NAMES.items()
                }
            )
            overrides = giraffe_import.infer_config_from_shapes(
                state_dicts["model"], state_dicts.get("discriminator")
            )
    if not is_hd:
        config = _resolve_giraffe_config(path, preset)
    with translate_checkpoint_errors(path):
        config = override_config(config, overrides)
    step = entries.get("cur_itr", entries.get("it"))
    return TorchCheckpoint(path, config, step if type(step) is int else 0, state_dicts)


def _extract_submodule(state_dict: StateDict, module_name: str) -> StateDict:
    prefix = f"{module_name}."
    return {
        key.removeprefix(prefix): state_dict[key] for key in state_dict if key.startswith(prefix)
    }


def _validate_state_dicts(candidates: dict[str, StateDict | None]) -> dict[str, StateDict]:
    """Return the non-empty state dicts. Without EMA weights, "model" is the trained generator."""
    state_dicts = {name: state_dict for name, state_dict in candidates.items() if state_dict}
    for state_dict in state_dicts.values():
        if not all(
            type(key) is str and isinstance(value, Tensor) for key, value in state_dict.items()
        ):
            raise ValueError("a state dict contains something other than named tensors")
        if any(0 in tensor.shape for tensor in state_dict.values()):
            raise ValueError("a state dict contains an empty tensor")
    return state_dicts | {"model": state_dicts.get("model") or state_dicts["generator"]}


def _resolve_giraffe_config(path: Path, preset: Preset | None) -> GiraffeConfig:
    preset = preset or giraffe_import.infer_preset_name(path.name)
    if preset is None:
        raise InputError(
            f"{path} is a GIRAFFE checkpoint, which does not store its field of view, prior or "
            "number of objects. Specify the dataset with --preset, or preset= in Python: "
            f"{', '.join(giraffe_presets.DATASETS)}."
        )
    if isinstance(preset, str):
        config = giraffe_presets.preset(preset.lower())
        # Upstream cameras zoom according to the elevations of the other cameras in the batch.
        # Only the Chairs prior has elevations large enough for that to matter.
        config.generator.elevation_zoom = preset.lower().startswith("chairs")
    else:
        config = ConfigDict(preset)
    values = config.to_dict()
    model_name = values.get("model", GiraffeConfig.model)
    require(
        model_name == GiraffeConfig.model,
        f"{path} is a GIRAFFE checkpoint, but the config is for {model_name}.",
    )
    return with_position_count(override_config(GiraffeConfig(), values))
