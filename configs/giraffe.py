"""The GIRAFFE baseline. The variant selects one of the datasets listed in docs/giraffe.md.

python -m launch.main --config=configs/giraffe.py:cars_256 --config.data.path=compcars/images
python -m launch.main --config=configs/giraffe.py:small --config.data.path=afhq/train/cat
"""

from ml_collections import ConfigDict

from giraffe_hd_jax.giraffe import presets


def get_config(variant: str = "cats") -> ConfigDict:
    return presets.preset(variant)
