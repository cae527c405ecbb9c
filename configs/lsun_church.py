"""GIRAFFE HD on LSUN Church, with CompCars' loss weights, since the authors give none for it.

python -m launch.main --config=configs/lsun_church.py --config.data.path=church_outdoor_train_lmdb
"""

from ml_collections import ConfigDict

from giraffe_hd_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    config = presets.full_turn(variant)
    config.data.download = "LSUN's church_outdoor_train_lmdb, from https://github.com/fyu/lsun"
    config.prior.update(
        elevation=(0.0, 0.0),
        scale_min=(0.44, 0.44, 0.44),
        scale_max=(0.55, 0.55, 0.55),
        translation_min=(-0.15, -0.15, 0.0),
        translation_max=(0.15, 0.15, 0.0),
    )
    config.generator.update(field_of_view=30.0, position_sharing=True, mask_from="foreground")
    config.training.mixing = 0.5
    return config
