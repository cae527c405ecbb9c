"""Loading of GIRAFFE HD and GIRAFFE from a run directory, an export or a PyTorch checkpoint."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from gan_core.checkpoint import model_io
from gan_core.checkpoint.model_io import ModelSource
from gan_core.checkpoint.pytorch_reader import is_torch_file
from gan_core.config.schema import check_choice, override_config
from gan_core.errors import require
from gan_core.storage.paths import PathLike, fetch_to_local
from gan_core.types import Variables
from giraffe_hd_jax.giraffe import config as giraffe_config
from giraffe_hd_jax.giraffe import generator as giraffe_generator
from giraffe_hd_jax.giraffe import model as giraffe_model
from giraffe_hd_jax.hd import generator as hd_generator
from giraffe_hd_jax.hd import model as hd_model
from giraffe_hd_jax.loading.pytorch_checkpoints import Preset, open_torch_checkpoint
from giraffe_hd_jax.scene.config import MODEL_NAME as HD_MODEL_NAME
from giraffe_hd_jax.scene.config import GiraffeHdConfig, SceneModelConfig


class ModelFamily(NamedTuple):
    """The default config, generator initializer and model class of one `config.model` value."""

    defaults: SceneModelConfig
    init_generator: Callable[..., Variables]
    model: type


FAMILIES = {
    HD_MODEL_NAME: ModelFamily(GiraffeHdConfig(), hd_generator.init_generator, hd_model.Model),
    giraffe_config.MODEL_NAME: ModelFamily(
        giraffe_config.GiraffeConfig(), giraffe_generator.init_generator, giraffe_model.Model
    ),
}


def parse_config(values: Mapping[str, Any]) -> SceneModelConfig:
    """Convert nested config values to the config class that `values["model"]` selects.

    Missing keys take their defaults, and the default model is GIRAFFE HD.

    Raises:
        InputError: A key is unknown, or a value is invalid.
    """
    name = str(values.get("model", HD_MODEL_NAME))
    check_choice("model", name, tuple(FAMILIES))
    return override_config(FAMILIES[name].defaults, values)


def open_source(path: PathLike, preset: Preset | None = None) -> ModelSource:
    """Return the config, step and weight reader of a stored model. `load` has the arguments."""
    path = fetch_to_local(path)
    if is_torch_file(path):
        checkpoint = open_torch_checkpoint(path, preset)
        return ModelSource(checkpoint.config, checkpoint.step, checkpoint.read)
    stored = model_io.open_model(path)
    require(
        "classes" not in stored.header["settings"],
        f"{path} generates images from label maps. Open it with ctrl_sis_jax.load or launch.edit.",
    )
    return stored.source(parse_config)


def get_generator_shapes(config: SceneModelConfig) -> Variables:
    """Return the generator's variables as `jax.ShapeDtypeStruct` leaves, without allocating."""
    init = functools.partial(FAMILIES[config.model].init_generator, config)
    return jax.eval_shape(init, jax.random.key(0))


def load(path: PathLike, *, precision: str | None = None, preset: Preset | None = None) -> Any:
    """Load the EMA generator of a trained GIRAFFE HD or GIRAFFE.

    Args:
        path: A run directory, an exported .safetensors file or an upstream PyTorch checkpoint.
        precision: The compute precision, such as "float32" or "bfloat16". Defaults to the
            precision of training.
        preset: A GIRAFFE preset name or a complete config. It supplies the camera and the prior,
            which upstream GIRAFFE checkpoints do not store. It is ignored for other files.

    Returns:
        A `Model` for GIRAFFE HD, or a `GiraffeModel` for GIRAFFE.

    Raises:
        InputError: `path` is missing, corrupt or another type of model, or it requires `preset`.
    """
    source = open_source(path, preset)
    config = source.settings
    family = FAMILIES[config.model]
    if precision is not None:
        config = dataclasses.replace(config, precision=precision)
    variables = source.read(get_generator_shapes(config), "model")
    return family.model(config, variables, source.step)
