"""GIRAFFE HD on AFHQ's cat faces.

python -m launch.main --config=configs/afhq_cat.py:small --config.data.path=afhq.zip
"""

from ml_collections import ConfigDict

from giraffe_hd_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    config = presets.faces(variant)
    config.data.update(presets.AFHQ_CAT_DATA)
    config.loss.box = 12.0
    config.training.mixing = 0.5 if variant == "small" else 0.2
    config.scores.object_class = "cat"
    return config
