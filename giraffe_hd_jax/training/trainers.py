"""Selection of the trainer for a config.

This module is separate from `loading`, so that inference does not import optax.
"""

from giraffe_hd_jax.giraffe import trainer as giraffe_trainer
from giraffe_hd_jax.giraffe.config import GiraffeConfig
from giraffe_hd_jax.hd import trainer as hd_trainer
from giraffe_hd_jax.scene.config import GiraffeHdConfig, SceneModelConfig

Trainer = hd_trainer.Trainer | giraffe_trainer.Trainer


def create_trainer(config: SceneModelConfig) -> Trainer:
    """Create the GIRAFFE or GIRAFFE HD trainer, according to the type of `config`."""
    if isinstance(config, GiraffeConfig):
        return giraffe_trainer.Trainer.from_config(config)
    assert isinstance(config, GiraffeHdConfig)
    return hd_trainer.Trainer(config)
