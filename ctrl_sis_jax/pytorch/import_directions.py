"""Import of an upstream Ctrl-SIS checkpoint, which contains the directions and their generator."""

import json
import re
from pathlib import Path

import numpy as np

from ctrl_sis_jax.config.directions import DirectionConfig, get_inherited_values
from ctrl_sis_jax.direction_set import Directions
from ctrl_sis_jax.pytorch import import_generator
from ctrl_sis_jax.pytorch.import_generator import ImportOverrides
from gan_core.checkpoint.model_io import ModelSource
from gan_core.checkpoint.pytorch_reader import translate_checkpoint_errors
from gan_core.config.schema import override_config
from gan_core.errors import require
from gan_core.types import StateDict

_GENERATOR_KEY = re.compile(r"(?:generator|oasis\.netEMA)\.(.*)")
_UNSUPPORTED_PREFIXES = ("learned_matrix", "direction_net.")


def is_directions_checkpoint(state_dict: StateDict) -> bool:
    """Return whether `state_dict` contains Ctrl-SIS directions, in a supported form or not."""
    return any(key.startswith(("learned_directions", *_UNSUPPORTED_PREFIXES)) for key in state_dict)


def open_directions_checkpoint(
    path: Path, state_dict: StateDict, overrides: ImportOverrides
) -> tuple[ModelSource, Directions]:
    """Return the generator and the directions in `state_dict`, which was read from `path`.

    Raises:
        InputError: The checkpoint is corrupt, or its directions have an unsupported form.
    """
    require(
        not any(key.startswith(_UNSUPPORTED_PREFIXES) for key in state_dict),
        f"{path} computes its directions with a matrix or a network, which is not supported.",
    )
    generator_state = {}
    for key, tensor in state_dict.items():
        if match := _GENERATOR_KEY.fullmatch(key):
            generator_state[match[1]] = tensor
    with translate_checkpoint_errors(path):
        vectors = np.array(state_dict["learned_directions"], np.float32)
        class_count, direction_count, z_dim = vectors.shape
        input_channels = generator_state["fc.weight"].shape[1]
        require(
            class_count + z_dim == input_channels and bool(np.isfinite(vectors).all()),
            f"{path} must have one finite direction for all layers, and some for each class. Its "
            f"directions have shape {list(vectors.shape)}, for a generator with {input_channels} "
            "input channels.",
        )
        source = import_generator.open_generator_checkpoint(
            path, generator_state, overrides._replace(z_dim=z_dim)
        )
        # The upstream code trains three classes by default, and only args.json records which.
        args_path = path.with_name("args.json")
        args = json.loads(args_path.read_bytes()) if args_path.exists() else {}
        shift = -1 if import_generator.has_void_first(source.settings) else 0
        is_trained = np.roll(np.isin(range(class_count), args.get("optim_classes") or []), shift)
        values = get_inherited_values(source.settings)
        trained_classes = ",".join(map(str, source.settings.classes.values[is_trained]))
        values["directions"] = {"count": direction_count, "classes": trained_classes}
        config = override_config(DirectionConfig(), values)
    sample_counts = np.zeros(class_count, np.float32)
    return source, Directions(config, np.roll(vectors, shift, axis=0), sample_counts)
