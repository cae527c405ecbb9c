"""GIRAFFE HD on a custom dataset of one object category. See docs/your-photos.md.

python -m launch.main --config=configs/photos.py:small --config.data.path=my_photos
"""

from ml_collections import ConfigDict

from giraffe_hd_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    config = presets.base(variant)
    config.data.download = "a few thousand photos of one kind of object, in a folder or zip"
    # This rotation range suits mostly frontal views. For views from every side, use (-180, 180).
    config.prior.update(
        rotation=(-45.0, 45.0),
        scale_min=(0.18, 0.18, 0.18),
        translation_min=(0.0, -0.03, -0.03),
        translation_max=(0.0, 0.03, 0.03),
    )
    config.generator.mask_from = "foreground"
    config.augmentation.enabled = True
    config.loss.min_coverage = 0.2
    config.training.mixing = 0.5
    return config
