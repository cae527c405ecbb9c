"""GIRAFFE HD on FFHQ faces. The paper's largest size is configs/ffhq.py:1024.

python -m launch.main --config=configs/ffhq.py --config.data.path=images1024x1024
"""

from ml_collections import ConfigDict

from giraffe_hd_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    config = presets.faces(variant)
    config.data.download = "FFHQ's images1024x1024, from https://github.com/NVlabs/ffhq-dataset"
    config.scores.object_class = "person"
    return config
