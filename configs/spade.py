"""SPADE for semantic image synthesis. The default variant is the paper's size, for custom data.

python -m launch.main --config=configs/spade.py:cityscapes --config.data.path=cityscapes
python -m launch.main --config=configs/spade.py:small --config.data.path=camvid.zip

The generator takes 3D noise, unless the variant ends in "stock", as in :ade20k_stock.
"""

from ml_collections import ConfigDict

from ctrl_sis_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    return presets.preset("spade", variant)
