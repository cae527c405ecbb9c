"""A small config of each trainable model, and a forward pass through all of its networks."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from ctrl_sis_jax import presets
from ctrl_sis_jax.config.directions import DirectionConfig, get_inherited_values
from ctrl_sis_jax.config.gan import GanConfig as SisConfig
from ctrl_sis_jax.config.gan import parse_gan_config
from ctrl_sis_jax.directions import trainer as direction_training
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.networks import discriminators, initializers, spectral_norm
from ctrl_sis_jax.networks import generator as sis_generator
from ctrl_sis_jax.networks.conditioning import create_conditioning
from ctrl_sis_jax.training import trainer as sis_training
from gan_core.config.schema import override_config
from gan_core.training import train_step
from gan_core.training.trainer import Trainable
from gan_core.types import Variables
from giraffe_hd_jax.giraffe import generator as giraffe_generator
from giraffe_hd_jax.giraffe import networks as giraffe_networks
from giraffe_hd_jax.giraffe.config import GiraffeConfig as GiraffeConfig
from giraffe_hd_jax.giraffe.prior import sample_object_scenes
from giraffe_hd_jax.hd import discriminator as hd_discriminator
from giraffe_hd_jax.hd import generator as hd_generator
from giraffe_hd_jax.scene.config import STDDEV_GROUP_SIZE
from giraffe_hd_jax.scene.config import GiraffeHdConfig as HdConfig
from giraffe_hd_jax.scene.scene import Scene, sample_scenes
from giraffe_hd_jax.training import trainers
from launch.self_check import synthetic

type Outputs = dict[str, Float[Array, "batch ..."]]

MIN_BATCH_SIZE = 8

_FIELD = {"frequencies": 2, "samples": 16}
_VOLUME = {
    "code_size": 16,
    "background_code_size": 8,
    "feature_channels": 16,
    "object_field": _FIELD | {"width": 32, "blocks": 1, "skips": (0,)},
    "background_field": _FIELD | {"width": 16, "blocks": 0},
}
# Tensor cores take multiples of 8 channels. Winograd's algorithm takes 16 channels or more.
_GIRAFFE_HD = {
    "image_size": 32,
    "generator": _VOLUME | {"mapping_layers": 1, "channels": (16, 8), "refine_layers": 1},
    "discriminator": {"channels": (8, 8, 8, 8)},
    "training": {"shared_generator_pass": True},
    "loss": {"r1_interval": 2},
}
_GIRAFFE = {
    "image_size": 32,
    "objects": {"count": 2},
    "prior": {"translation_min": (-0.1, -0.12, 0), "translation_max": (0.1, 0.12, 0)},
    "generator": _VOLUME | {"min_channels": 8},
    "discriminator": {"width": 16},
    "training": {"shared_generator_pass": True},
}
_SIS = {
    "image_size": 32,
    "image_width": 0,
    "classes": {"names": ("sky", "road", "car", "tree"), "void": 255},
    "generator": {"z_dim": 0, "width": 8, "max_channels": 8, "hidden": 8},
    "discriminator": {"width": 2},
    "loss": {"vgg": 0},
}
# Compile time grows with the number of distinct layers. The generators share their layers, so
# OASIS alone has a noise input and a block that changes the channel count.
_SIS_OVERRIDES: dict[str, dict[str, Any]] = {
    "oasis": {
        "generator": {"z_dim": 8, "width": 4, "upsampling": "less"},
        "discriminator": {"width": 8, "multiples": (1, 1)},
    },
    "spade": {},
    # At 32 pixels, its discriminator's last instance norm would return zeros.
    "scgan": {"image_size": 64, "generator": {"routing_width": 2, "norm_experts": 2}},
}


class SmallModel(abc.ABC):
    """The model-specific parts of a check. By default, a GAN's."""

    def __init__(self, precision: str) -> None:
        multiple = math.lcm(STDDEV_GROUP_SIZE, jax.device_count())
        batch_size = multiple * math.ceil(MIN_BATCH_SIZE / multiple)
        self.trainer = self.create_trainer({"batch_size": batch_size, "precision": precision})
        self.config = self.trainer.settings

    @abc.abstractmethod
    def create_trainer(self, overrides: dict[str, Any]) -> Trainable:
        """Return the trainer of the small config, with `overrides` applied."""

    def create_state(self) -> Any:
        """Return a seeded train state in NumPy, in which no parameter is a constant."""
        return synthetic.add_noise_to_constant_params(train_step.create_initial_state(self.trainer))

    def get_params(self, state: Any) -> dict[str, Variables]:
        """Return the parameters whose gradients are compared, by network."""
        return {"generator": state.generator.params, "discriminator": state.discriminator.params}

    @abc.abstractmethod
    def create_inputs(self) -> Any:
        """Return a tree of NumPy arrays whose first axis is the global batch."""

    @abc.abstractmethod
    def compute_outputs(
        self, params: dict[str, Variables], inputs: Any, state: Any, *frozen: Variables
    ) -> Outputs:
        """Run every network with `params`. `state` supplies the variables that are not trained."""


class _SceneModel(SmallModel):
    def create_state(self) -> Any:
        return synthetic.create_scene_model_state(self.trainer)

    def sample_scene(self, sampler: Callable[..., Scene]) -> Scene:
        shapes = jax.eval_shape(
            lambda: sampler(self.config, jax.random.key(0), self.config.batch_size)
        )
        return synthetic.sample_scene_like(shapes, self.config.prior)


class SmallGiraffeHd(_SceneModel):
    def create_trainer(self, overrides: dict[str, Any]) -> Trainable:
        return trainers.create_trainer(override_config(HdConfig(), _GIRAFFE_HD | overrides))

    def create_inputs(self) -> Scene:
        return self.sample_scene(sample_scenes)

    def compute_outputs(
        self, params: dict[str, Variables], inputs: Scene, state: Any, *frozen: Variables
    ) -> Outputs:
        variables = state.model | {"params": params["generator"]}
        inject_indices = np.full(len(inputs), self.config.inject_index)
        output = hd_generator.Generator(self.config).bind(variables)(inputs, inject_indices)
        discriminator = hd_discriminator.Discriminator(self.config)
        logits = discriminator.bind({"params": params["discriminator"]})(output.image)
        return {"image": output.image, "mask": output.mask, "logits": logits}


class SmallGiraffe(_SceneModel):
    def create_trainer(self, overrides: dict[str, Any]) -> Trainable:
        return trainers.create_trainer(override_config(GiraffeConfig(), _GIRAFFE | overrides))

    def create_inputs(self) -> Scene:
        return self.sample_scene(sample_object_scenes)

    def compute_outputs(
        self, params: dict[str, Variables], inputs: Scene, state: Any, *frozen: Variables
    ) -> Outputs:
        generator = giraffe_generator.Generator(self.config)
        image = generator.bind({"params": params["generator"]})(inputs)
        discriminator = giraffe_networks.Discriminator(self.config)
        logits = discriminator.bind({"params": params["discriminator"]})(image)
        return {"image": image, "logits": logits}


def _create_sis_config(model_name: str) -> SisConfig:
    preset = parse_gan_config(presets.preset(model_name, "small").to_dict())
    return override_config(override_config(preset, _SIS), _SIS_OVERRIDES[model_name])


def _create_sis_inputs(config: Any, z_dim: int) -> dict[str, np.ndarray]:
    latents = np.random.default_rng(0).standard_normal((config.batch_size, 1, z_dim), np.float32)
    return {"labels": synthetic.create_batch(config)["labels"], "latents": latents}


class SmallSisGan(SmallModel):
    """OASIS, SPADE or SC-GAN."""

    def __init__(self, model_name: str, precision: str) -> None:
        self._model_name = model_name
        super().__init__(precision)

    def create_trainer(self, overrides: dict[str, Any]) -> Trainable:
        return sis_training.Trainer(
            override_config(_create_sis_config(self._model_name), overrides)
        )

    def get_params(self, state: Any) -> dict[str, Variables]:
        """Apply spectral normalization in NumPy, which saves compiling it for every layer."""
        return {
            name: spectral_norm.normalize_kernels(params, getattr(state, name).spectral)
            for name, params in super().get_params(state).items()
        }

    def create_inputs(self) -> dict[str, np.ndarray]:
        return _create_sis_inputs(self.config, self.config.generator.z_dim)

    def compute_outputs(
        self, params: dict[str, Variables], inputs: Any, state: Any, *frozen: Variables
    ) -> Outputs:
        config, class_count = self.config, self.config.classes.channels
        conditioning = create_conditioning(inputs, class_count, inputs["latents"])
        variables = {"params": params["generator"], "stats": state.generator.stats}
        output, _ = sis_generator.Generator(config).apply(variables, conditioning, mutable="stats")
        discriminator = discriminators.create_discriminator(config).bind(
            {"params": params["discriminator"]}
        )
        logits = discriminator(output.image, create_conditioning(inputs, class_count)).scores
        outputs = {"image": output.image} | {f"logits_{i}": x for i, x in enumerate(logits)}
        return outputs if output.aux is None else outputs | {"auxiliary_image": output.aux}


class SmallDirections(SmallModel):
    """Ctrl-SIS directions on a frozen OASIS generator."""

    def create_trainer(self, overrides: dict[str, Any]) -> Trainable:
        oasis_config = _create_sis_config("oasis")
        values = get_inherited_values(oasis_config) | {"directions": {"count": 3, "layers": (4, 5)}}
        config = override_config(DirectionConfig(), values | overrides)
        variables = initializers.initialize_generator(oasis_config, np.random.default_rng(0))
        generator = Model(config.gan_config, synthetic.add_noise_to_constant_params(variables))
        return direction_training.Trainer(config, generator)

    def get_params(self, state: Any) -> dict[str, Variables]:
        return {"direction": state.model["params"]}

    def create_inputs(self) -> dict[str, np.ndarray]:
        return _create_sis_inputs(self.config, self.config.network.z_dim)

    def compute_outputs(
        self, params: dict[str, Variables], inputs: Any, state: Any, *frozen: Variables
    ) -> Outputs:
        """Edit every class with its first direction."""
        latents = inputs["latents"] + params["direction"]["directions"][None, :, 0]
        conditioning = create_conditioning(inputs, self.config.classes.channels, latents)
        output = sis_generator.Generator(self.config.gan_config).bind(frozen[0])(conditioning)
        return {"image": output.image, "features": output.blocks[-1]}


# Each takes the precision.
MODELS: dict[str, Callable[[str], SmallModel]] = {
    "giraffe_hd": SmallGiraffeHd,
    "giraffe": SmallGiraffe,
    **{name: functools.partial(SmallSisGan, name) for name in _SIS_OVERRIDES},
    "ctrl_sis": SmallDirections,
}
