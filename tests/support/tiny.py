"""GIRAFFE HD and GIRAFFE configs with every component, small enough to compile quickly."""

import functools

import jax
import numpy as np

from gan_core.config.schema import override_config
from giraffe_hd_jax.giraffe.config import GiraffeConfig
from giraffe_hd_jax.loading.loader import FAMILIES
from giraffe_hd_jax.scene.config import GiraffeHdConfig

TINY = override_config(
    GiraffeHdConfig(),
    {
        "image_size": 32,
        "batch_size": 4,
        "generator": {
            "code_size": 6,
            "background_code_size": 4,
            "mapping_layers": 1,
            "feature_channels": 4,
            "channels": (4, 4),
            "refine_layers": 1,
            "object_field": {"width": 8, "blocks": 1, "skips": (0,), "frequencies": 2},
            "background_field": {"width": 4, "blocks": 0, "frequencies": 2, "samples": 3},
        },
        "discriminator": {"channels": (4, 4, 4, 4)},
    },
)
TINY_GIRAFFE = override_config(
    GiraffeConfig(),
    {
        "image_size": 32,
        "batch_size": 4,
        "prior": {
            "scale_min": (0.1, 0.1, 0.1),
            "scale_max": (0.12, 0.12, 0.12),
            "translation_min": (-0.1, -0.12, 0),
            "translation_max": (0.1, 0.12, 0),
        },
        "objects": {"count": 2},
        "generator": {
            "code_size": 6,
            "background_code_size": 4,
            "feature_channels": 4,
            "min_channels": 3,
            "object_field": {"width": 8, "blocks": 1, "skips": (0,), "frequencies": 2},
            "background_field": {"width": 4, "blocks": 0, "frequencies": 2},
        },
        "discriminator": {"width": 8},
    },
)


def create_tiny_config(**overrides):
    return override_config(TINY, overrides)


def sample_variables_like(shapes, seed=0):
    """Return random variables under which every layer has an effect. Initial noise scales are 0."""
    rng = np.random.default_rng(seed)

    def sample_leaf(path, leaf):
        name = jax.tree_util.keystr(path)
        values = rng.standard_normal(leaf.shape).astype(np.float32)
        if "density" in name and "bias" in name:
            return values + 5
        return values * np.float32(100 if "mapping" in name else 0.5)

    return jax.tree.map_with_path(sample_leaf, shapes)


def create_random_variables(config):
    init = functools.partial(FAMILIES[config.model].init_generator, config)
    return sample_variables_like(jax.eval_shape(init, jax.random.key(0)))


def create_random_model(config):
    variables = create_random_variables(config)
    if config.model == "giraffe":  # Low density keeps the background and objects visible.
        density = variables["params"]["background_field"]["density"]
        density.update(kernel=density["kernel"] / 20, bias=np.float32([0.3]))
        variables["params"]["renderer"] = jax.tree.map(
            lambda x: x / 4, variables["params"]["renderer"]
        )
    return FAMILIES[config.model].model(config, variables)


def find_changed_fields(first_scene, second_scene):
    """Return the names of the fields that differ, with one per axis for translation and scale."""

    def iterate_fields(scene):
        for name, value in scene.arrays().items():
            if name.endswith(("translation", "scale")):
                yield from ((f"{name} {axis}", value[..., axis]) for axis in range(3))
            else:
                yield name, value

    pairs = zip(iterate_fields(first_scene), iterate_fields(second_scene), strict=True)
    return {name for (name, value), (_, other_value) in pairs if (value != other_value).any()}
