"""GIRAFFE HD on CompCars, with 360° rotation. The paper's largest size is configs/compcar.py:512.

python -m launch.main --config=configs/compcar.py --config.data.path=compcars/data/image
"""

from ml_collections import ConfigDict

from giraffe_hd_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    config = presets.full_turn(variant)
    config.data.download = (
        "CompCars' data/image folder, from https://mmlab.ie.cuhk.edu.hk/datasets/comp_cars"
    )
    config.prior.update(
        scale_min=(0.2, 0.16, 0.16),
        scale_max=(0.25, 0.2, 0.2),
        translation_min=(-0.22, -0.12, -0.06),
        translation_max=(0.22, 0.12, 0.08),
    )
    config.generator.update(position_sharing=True, mask_from="foreground")
    config.training.mixing = 0.5
    config.scores.object_class = "car"
    return config
