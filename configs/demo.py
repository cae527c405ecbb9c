"""A tiny GIRAFFE HD on synthetic images of a truck. It requires no download.

python -m launch.main --config=configs/demo.py
"""

from ml_collections import ConfigDict

from giraffe_hd_jax import presets


def get_config() -> ConfigDict:
    config = presets.full_turn("small")
    config.update(image_size=32, total_images=48_000, drawn_photos=4096)
    config.every.preview_steps = 500
    # The synthetic dataset is also sampled from this prior.
    config.prior.update(
        elevation=(20.0, 30.0),
        scale_min=(0.15, 0.09, 0.1),
        scale_max=(0.18, 0.108, 0.12),
        translation_min=(-0.04, -0.04, -0.02),
        translation_max=(0.04, 0.04, 0.02),
        background_translation_min=(0.0, 0.0, 0.0),
        background_translation_max=(0.0, 0.0, 0.0),
    )
    config.generator.update(
        code_size=16,
        background_code_size=16,
        feature_channels=32,
        channels=(32, 16, 16),
        background_width=0.5,
    )
    config.generator.object_field.update(width=32, samples=64)
    config.generator.background_field.width = 16
    config.discriminator.channels = (64, 64, 32, 16, 16)
    config.loss.update(r1=1.0, min_coverage=0.2, binarisation_ramp=(2000, 16_000))
    config.training.update(mixing=0.5, average_half_life=100.0, decay_images=(24_000, 48_000))
    return config
