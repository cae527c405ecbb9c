"""A tiny OASIS on synthetic landscapes. It requires no download.

The appearance of each class is a blend of four styles.

python -m launch.main --config=configs/demo_sis.py
"""

from ml_collections import ConfigDict

from ctrl_sis_jax import presets


def get_config() -> ConfigDict:
    config = presets.preset("oasis", "small_steerable")
    config.update(image_width=0, total_images=12_000, drawn_photos=2048)
    config.data.enlarge = 1.0
    config.generator.update(max_channels=32, hidden=24)
    config.discriminator.multiples = (1, 2, 2)
    config.training.decay_images = (6000, 12_000)
    return config
