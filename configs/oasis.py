"""OASIS for semantic image synthesis. The default variant is the paper's size, for custom data.

python -m launch.main --config=configs/oasis.py:ade20k --config.data.path=ADEChallengeData2016
python -m launch.main --config=configs/oasis.py:small --config.data.path=camvid.zip
python -m launch.main --config=configs/oasis.py:small_steerable --config.data.path=camvid.zip
"""

from ml_collections import ConfigDict

from ctrl_sis_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    return presets.preset("oasis", variant)
