"""The smallest network of each architecture, and inputs for it."""

import functools

import jax
import numpy as np

from ctrl_sis_jax import presets
from ctrl_sis_jax.config.directions import DirectionConfig, get_inherited_values
from ctrl_sis_jax.config.gan import parse_gan_config
from ctrl_sis_jax.direction_set import Directions
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.networks import initializers, spectral_norm
from gan_core.config.schema import override_config

MODELS = ["oasis", "spade", "scgan"]
TINY_OVERRIDES = {
    "image_size": 32,
    "image_width": 0,
    "batch_size": 2,
    "classes": {"names": ("sky", "road", "car"), "void": 255},
    "generator": {"z_dim": 3, "width": 2, "max_channels": 4, "hidden": 4, "routing_width": 2},
    "discriminator": {"width": 2, "multiples": (1, 2)},
    "loss": {"vgg": 0},
    "training": {"refresh_batches": 2},
}


def create_tiny_config(model, **changes):
    small = parse_gan_config(presets.preset(model, "small").to_dict())
    return override_config(override_config(small, TINY_OVERRIDES), changes)


def create_perturbed_variables(config):
    """Return variables whose biases, tables and statistics are not 0 or 1, so that each matters."""
    rng = np.random.default_rng(0)
    variables = initializers.initialize_generator(config, rng)
    variables = jax.tree.map(lambda x: x + np.float32(rng.uniform(-0.2, 0.2, x.shape)), variables)
    return variables | {
        "spectral": spectral_norm.run_power_iteration(variables["params"], variables["spectral"])
    }


@functools.cache
def get_tiny_model(name):
    return Model(create_tiny_config(name), create_perturbed_variables(create_tiny_config(name)))


def sample_label_maps(count, height=32, width=32, values=(0, 1, 2, 255), seed=0):
    """Return int32 label maps that consist of 4×4 cells of random `values`."""
    cells = np.random.default_rng(seed).choice(values, (count, -(-height // 4), -(-width // 4)))
    return cells.repeat(4, axis=1).repeat(4, axis=2)[:, :height, :width].astype(np.int32)


def create_search_config(model, **directions):
    values = get_inherited_values(model.settings) | {"directions": directions}
    return override_config(DirectionConfig(), values)


def with_random_directions(model, seed=0, **directions):
    config = create_search_config(model, **{"count": 3} | directions)
    shape = (model.classes.channels, config.directions.count, model.z_dim)
    vectors = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return model.with_directions(Directions(config, vectors, np.zeros(len(vectors), np.float32)))
