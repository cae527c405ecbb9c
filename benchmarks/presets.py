"""Estimate each full-size preset's memory and FLOPs per step, without data, weights or a run.

example:
  python -m benchmarks.presets ffhq.py oasis.py:ade20k --config.remat=True
"""

import argparse
import dataclasses
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from ctrl_sis_jax import presets
from ctrl_sis_jax.config.directions import DirectionConfig, get_inherited_values
from ctrl_sis_jax.config.gan import GanConfig, parse_gan_config
from ctrl_sis_jax.directions import trainer as direction_training
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.networks import initializers
from ctrl_sis_jax.training import trainer as gan_training
from eval.networks.vgg import VGG19_GROUPS
from eval.networks.vgg_loss import VggFeatures
from gan_core import ops, read_classes
from gan_core.config.schema import override_config
from gan_core.runtime import jax_setup, sharding
from gan_core.training import memory, train_step
from gan_core.training.trainer import Trainable
from giraffe_hd_jax.giraffe.presets import DATASETS
from giraffe_hd_jax.loading import loader
from giraffe_hd_jax.training import trainers
from launch.cli.config_flags import read_config

FULL_SIZE_PRESETS = (
    *(f"{x}.py" for x in ("ffhq", "compcar", "afhq_cat", "lsun_church", "celeba_hq", "photos")),
    *("compcar.py:512", "ffhq.py:1024"),
    *(f"giraffe.py:{name}_{size}" for name, (sizes, _) in DATASETS.items() for size in sizes),
    *(f"{model}.py:{x}" for model in ("oasis", "spade", "scgan") for x in presets.TRAINING_PHOTOS),
    "ctrl_sis.py",  # on OASIS for ADE20K
)
# The estimate is for TPU v5e in bfloat16, at an assumed fraction of its peak rate.
CHIP_FLOPS = 197e12
UTILIZATION = 0.2
CHIP_COUNT = 16


def _parse_config_with_classes(values: dict[str, Any]) -> GanConfig:
    config = parse_gan_config(values)
    return dataclasses.replace(config, classes=read_classes(config.data.classes))


def create_preset_trainer(preset: str, overrides: list[str]) -> Trainable:
    """Return the trainer of `preset`, a file in configs/. Frozen networks get dummy weights."""
    values = read_config(f"configs/{preset}", overrides)[1]
    if values["model"] in loader.FAMILIES:
        return trainers.create_trainer(loader.parse_config(values))
    if values["model"] == "ctrl_sis":
        oasis_config = _parse_config_with_classes(presets.preset("oasis", "ade20k").to_dict())
        direction_config = override_config(
            DirectionConfig(), values | get_inherited_values(oasis_config)
        )
        dummy_variables = jax.tree.map(
            lambda x: np.ones(x.shape, x.dtype), initializers.get_generator_shapes(oasis_config)
        )
        return direction_training.Trainer(
            direction_config, Model(direction_config.gan_config, dummy_variables)
        )
    config, module = _parse_config_with_classes(values), VggFeatures(VGG19_GROUPS)
    shapes = jax.eval_shape(module.init, jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    vgg: Any = SimpleNamespace(module=module, variables=shapes)
    return gan_training.Trainer(config, vgg=vgg if config.needs_vgg else None)


def _count_flops(traced: Any) -> float:
    """Count the FLOPs of the TPU lowering, which uses plain convolutions."""
    return traced.lower(lowering_platforms=("tpu",)).cost_analysis()["flops"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=FULL_SIZE_PRESETS)
    flags, overrides = parser.parse_known_args()
    jax_setup.configure_process()
    print(f"| Preset | Batch | Memory, GB | TFLOP a step | Hours on {CHIP_COUNT} chips |")
    print("|---" * 5 + "|")
    for preset in flags.presets:
        trainer = create_preset_trainer(preset, overrides)
        config = trainer.settings
        mesh = sharding.create_training_mesh(config)
        step, shapes = train_step.create_sharded_step(
            trainer, mesh, compiler_options=jax_setup.get_low_memory_compiler_options()
        )
        with ops.force_platform(ops.ALL_PLATFORMS):
            traced = step.trace(*shapes)
        # XLA counts a loop's body once, so the count is invalid with gradient accumulation.
        flops = _count_flops(traced) if config.accumulation == 1 else np.nan
        required_bytes = memory.get_required_bytes(traced.lower().compile())
        hours = flops * config.total_steps / (CHIP_FLOPS * UTILIZATION * CHIP_COUNT) / 3600
        cells = (
            f"`{preset}`",
            config.batch_size,
            f"{required_bytes / 1e9:.1f}",
            f"{flops / 1e12:.3g}",
            f"{hours:.2g}",
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
