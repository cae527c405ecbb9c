"""GIRAFFE HD on CelebA-HQ faces.

python -m launch.main --config=configs/celeba_hq.py --config.data.path=celeba_hq.zip
"""

from ml_collections import ConfigDict

from giraffe_hd_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    config = presets.faces(variant)
    config.data.update(presets.CELEBA_HQ_DATA)
    # The paper's supplement rotates the background by up to 90°; the upstream code does not.
    config.prior.update(rotation=(-45.0, 45.0), background_rotation=(0.0, 90.0))
    config.scores.object_class = "person"
    return config
