"""Ctrl-SIS: class-specific latent directions for a generator. `method` selects a baseline.

python -m launch.main --config=configs/ctrl_sis.py:demo
python -m launch.main --config=configs/ctrl_sis.py:small --config.generator=RUN
python -m launch.main --config=configs/ctrl_sis.py --config.generator=best_EMA.pth \\
    --config.data.path=ADEChallengeData2016 --config.directions.classes=building,sky,tree
"""

from ml_collections import ConfigDict

from ctrl_sis_jax import presets


def get_config(variant: str = "") -> ConfigDict:
    return presets.directions(variant)
