"""SC-GAN: photos from label maps. With no variant it is for your own data, at the paper's size.

python -m launch.main --config=configs/scgan.py:coco --config.data.path=coco_stuff
python -m launch.main --config=configs/scgan.py:small --config.data.path=camvid.zip

It takes 3D noise, unless the variant ends in "stock", as in :ade20k_stock.
"""

from ml_collections import ConfigDict

from ctrl_sis_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    return presets.preset("scgan", variant)
