"""GIRAFFE HD presets, which the files in configs/ extend."""

from pathlib import Path

from ml_collections import ConfigDict

from gan_core.config.schema import check_variant, to_config_dict
from giraffe_hd_jax.scene.config import IMAGE_SIZES, GiraffeHdConfig

DEMO = Path(__file__).with_name("demo.safetensors")  # Trained with configs/demo.py.

_STARGAN_V2 = "https://github.com/clovaai/stargan-v2"
AFHQ_CAT_DATA = {
    "download": f"AFHQ, from `bash download.sh afhq-dataset` in {_STARGAN_V2}",
    "subset": "cat",
}
CELEBA_HQ_DATA = {
    "download": f"CelebA-HQ, from `bash download.sh celeba-hq-dataset` in {_STARGAN_V2}",
    "split": "all",  # The train and val split is StarGAN v2's, not CelebA-HQ's.
}


def base(variant: str = "") -> ConfigDict:
    """Return the default GIRAFFE HD config.

    Args:
        variant: "" for the paper's hyperparameters at 256 pixels, an image size such as "512",
            or "small" for a 64-pixel model that trains on a CPU.

    Raises:
        InputError: `variant` is not one of these values.
    """
    check_variant(variant, ["small", *map(str, IMAGE_SIZES)])
    config = to_config_dict(GiraffeHdConfig())
    if variant == "small":
        _apply_small_overrides(config)
    elif variant:
        config.image_size = int(variant)
    return config


def faces(variant: str = "") -> ConfigDict:
    """Return `base(variant)`, adapted to heads that are aligned at the eyes and fill the frame."""
    config = base(variant)
    if variant == "small":
        # Alignment fixes the eyes in the image, so they lie on the rotation axis, and the center
        # of the head lies behind them.
        config.generator.object_field.update(
            mirrored=True, density_falloff=(30.0, 12.0, 10.0), density_centre=(0.55, 0.0, 0.0)
        )
        config.loss.min_coverage = 0.55
    return config


def full_turn(variant: str = "") -> ConfigDict:
    """Return `base(variant)` with a 360° rotation prior, for objects seen from every side."""
    config = base(variant)
    config.prior.rotation = (-180.0, 180.0)
    if variant == "small":
        # The field must learn the pose before the renderer learns to infer it from the latents.
        # That requires a high learning rate and a low-frequency field, which represents little
        # more than the difference between front and back.
        config.generator.object_field.update(frequencies=1, blocks=1, mirrored=True, jitter=True)
        config.generator.object_field.update(density_bias=25.0, density_falloff=(0.0, 0.0, 0.0))
        config.generator.update(initial_contrast=0.5, mask_anchor=2.0)
        config.training.update(learning_rate=2.5e-3, field_rate=0.4)
    return config


def _apply_small_overrides(config: ConfigDict) -> None:
    """Apply the overrides of the `small` variant to `config` in place.

    With narrower networks alone, the paper's hyperparameters collapse. docs/training.md explains
    each override.
    """
    config.update(image_size=64, batch_size=8, total_images=160_000)
    config.data.encoding = "png"
    config.every.update(preview_steps=1000, save_minutes=5.0)
    config.generator.update(
        code_size=64,
        background_code_size=64,
        mapping_layers=2,
        feature_channels=64,
        channels=(96, 48, 16, 16, 16, 16, 16),
        background_width=1 / 3,
        refine_layers=0,
        noise=False,
        mask_from="foreground",
        mask_anchor=5.0,
        initial_contrast=0.2,
    )
    field_overrides = {"skips": (), "jitter": False, "init": "he"}
    config.generator.object_field.update(
        width=64, blocks=2, frequencies=4, samples=56, **field_overrides
    )
    config.generator.object_field.update(density_bias=15.0, density_falloff=(10.0, 10.0, 10.0))
    # With fewer frequencies, the background is constant across a 10° field of view.
    config.generator.background_field.update(width=32, blocks=1, frequencies=8, **field_overrides)
    config.generator.background_field.update(samples=2, depths=(3.5, 4.0), density_bias=8.0)
    config.augmentation.images = 20_000
    config.discriminator.channels = (128, 96, 64, 32, 16, 16, 16, 16, 16)
    config.loss.update(r1=0.6, box_padding_steps=1, binarisation_ramp=(0, 48_000))
    config.training.update(
        learning_rate=7e-3,
        field_rate=0.1,
        decay_images=(50_000, 160_000),
        average_half_life=500.0,
        average_ramp=0.05,
        shared_generator_pass=True,
    )
