"""GIRAFFE presets for each dataset and image size of the paper, for AFHQ, and for a CPU."""

from typing import Any

from ml_collections import ConfigDict

from gan_core.config.schema import to_config_dict
from gan_core.errors import format_suggestion, require
from giraffe_hd_jax.giraffe.config import GiraffeConfig
from giraffe_hd_jax.presets import AFHQ_CAT_DATA, CELEBA_HQ_DATA

_FULL_ROTATION = (-180.0, 180.0)
_WIDE_FIELD_OF_VIEW = {"field_of_view": 49.13}
_UPSTREAM_SCRIPT = (
    "the authors' scripts/download_dataset.sh, in https://github.com/autonomousvision/giraffe"
)


def _create_clevr_prior(max_translation: float) -> dict[str, Any]:
    """Return a prior of boxes on a plane. An upstream rotation of 0 is -180° in a `Scene`."""
    return {
        "rotation": (-180.0, -180.0),
        "elevation": (19.47, 19.47),
        "scale_min": (0.17,) * 3,
        "scale_max": (0.17,) * 3,
        "translation_min": (-max_translation, -max_translation, 0.1665),
        "translation_max": (max_translation, max_translation, 0.1665),
    }


# For each dataset: the published image sizes, with the default first, and the config overrides.
DATASETS: dict[str, tuple[tuple[int, ...], dict[str, dict[str, Any]]]] = {
    "cars": (
        (64, 256),
        {
            "data": {"crop": "random", "download": f"CompCars' pictures, from {_UPSTREAM_SCRIPT}"},
            "prior": {
                "rotation": _FULL_ROTATION,
                "scale_min": (0.2, 0.16, 0.16),
                "scale_max": (0.25, 0.2, 0.2),
                "translation_min": (-0.22, -0.12, 0.0),
                "translation_max": (0.22, 0.12, 0.0),
            },
        },
    ),
    "cats": ((64,), {"data": {"download": f"the Cats pictures, from {_UPSTREAM_SCRIPT}"}}),
    "afhq": ((256, 64), {"data": AFHQ_CAT_DATA}),
    "celeba": ((64,), {"data": {"centre_pixels": 108, "download": "CelebA's aligned pictures"}}),
    "celeba_hq": (
        (256,),
        {
            "data": {"centre_pixels": 650, **CELEBA_HQ_DATA},
            "prior": {"rotation": (-45.0, 45.0)},
        },
    ),
    "ffhq": (
        (256,),
        {"data": {"download": "FFHQ's pictures, from https://github.com/NVlabs/ffhq-dataset"}},
    ),
    "chairs": (
        (64,),
        {
            "data": {"download": f"the Chairs pictures, from {_UPSTREAM_SCRIPT}"},
            "prior": {
                "rotation": _FULL_ROTATION,
                "elevation": (0.0, 64.16),
                "scale_min": (0.5,) * 3,
                "scale_max": (0.5,) * 3,
            },
            "generator": _WIDE_FIELD_OF_VIEW,
        },
    ),
    "church": (
        (64, 256),
        {
            "data": {
                "download": "LSUN's church_outdoor_train_lmdb, from https://github.com/fyu/lsun"
            },
            "prior": {
                "rotation": _FULL_ROTATION,
                "elevation": (0.0, 0.0),
                "scale_min": (0.45,) * 3,
                "scale_max": (0.55,) * 3,
                "translation_min": (-0.15, -0.15, 0.0),
                "translation_max": (0.15, 0.15, 0.0),
                "background_rotation": (0.0, 90.0),
            },
            "generator": {"field_of_view": 30.0},
        },
    ),
    "clevr2": (
        (256,),
        {
            "data": {"download": f"CLEVR-2's pictures, from {_UPSTREAM_SCRIPT}"},
            "prior": _create_clevr_prior(0.713),
            "objects": {"count": 2, "avoid_collisions": True},
            "generator": _WIDE_FIELD_OF_VIEW,
        },
    ),
    "clevr2345": (
        (256,),
        {
            "data": {"download": f"CLEVR-2345's pictures, from {_UPSTREAM_SCRIPT}"},
            "prior": _create_clevr_prior(0.71),
            "objects": {
                "count": 5,
                "count_shares": (0.0, 0.0, 0.194568, 0.243550, 0.252695, 0.309187),
                "avoid_collisions": True,
            },
            "generator": {
                **_WIDE_FIELD_OF_VIEW,
                "code_size": 64,
                "background_code_size": 32,
                "feature_channels": 128,
                "object_field": {"width": 64},
                "background_field": {"width": 32},
            },
            "training": {"learning_rate": 5e-4},
        },
    ),
}
_SIZED_VARIANTS = {
    f"{name}_{size}": (name, size) for name, (sizes, _) in DATASETS.items() for size in sizes
}
_OBJECT_CLASSES = {"cars": "car", "cats": "cat", "afhq": "cat", "chairs": "chair"}
_OBJECT_CLASSES |= dict.fromkeys(("celeba", "celeba_hq", "ffhq"), "person")
VARIANTS = {name: (name, sizes[0]) for name, (sizes, _) in DATASETS.items()} | _SIZED_VARIANTS


def preset(variant: str) -> ConfigDict:
    """Return a GIRAFFE config.

    Args:
        variant: A name in `DATASETS` with an optional image size, such as "cars" or "cars_256",
            or "small" for a model that trains on a CPU.

    Raises:
        InputError: `variant` is unknown.
    """
    if variant == "small":
        return _create_small_preset()
    choices = [*VARIANTS, "small"]
    require(
        variant in choices,
        f"GIRAFFE has no preset {variant!r}. {format_suggestion(variant, choices)}",
    )
    name, size = VARIANTS[variant]
    config = to_config_dict(GiraffeConfig(image_size=size))
    if size == 256:
        config.generator.feature_channels = 256
        config.training.learning_rate = 2.5e-4
    _, overrides = DATASETS[name]
    config.update(overrides)
    config.scores.object_class = _OBJECT_CLASSES.get(name, "")
    return config


def _create_small_preset() -> ConfigDict:
    """Return a config for aligned heads that trains on a CPU. docs/giraffe.md explains it."""
    config = preset("afhq_64")
    config.update(batch_size=8, total_images=224_000)
    config.every.update(preview_steps=1000, save_minutes=5.0)
    config.generator.update(
        code_size=32, background_code_size=16, feature_channels=64, min_channels=16
    )
    field_overrides = {"skips": (), "samples": 12, "depths": (2.3, 3.3), "jitter": False}
    object_field = config.generator.object_field
    background_field = config.generator.background_field
    object_field.update(
        width=64, blocks=2, frequencies=2, mirrored=True, density_bias=45.0, **field_overrides
    )
    object_field.view_frequencies = 0
    object_field.update(density_falloff=(90.0, 30.0, 26.0), density_centre=(0.55, 0.0, 0.0))
    background_field.update(width=32, blocks=1, frequencies=6, density_bias=30.0, **field_overrides)
    background_field.update(density_falloff=(300.0, 0.0, 0.0), density_centre=(-0.57, 0.0, 0.0))
    config.discriminator.update(width=256, biases=True, centred=True)
    config.loss.r1 = 1.5
    config.training.update(
        learning_rate=1e-3,
        discriminator_rate=5e-4,
        bias_correction=True,
        decay_images=(60_000, 224_000),
        average_half_life=500.0,
        average_ramp=0.05,
        shared_generator_pass=True,
    )
    return config
