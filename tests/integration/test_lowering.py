"""Lower the train step of every full-size preset for accelerators, without compiling it."""

import re

import jax
import pytest

from benchmarks.presets import FULL_SIZE_PRESETS, create_preset_trainer
from gan_core.runtime.sharding import AXIS_TYPES, DATA_AXIS
from gan_core.training import train_step

# These lower fastest. The others are long tests.
QUICK_PRESETS = ("giraffe.py:clevr2345_256", "ctrl_sis.py")


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(preset, marks=() if preset in QUICK_PRESETS else pytest.mark.long)
        for preset in FULL_SIZE_PRESETS
    ],
)
def test_create_sharded_step_lowers_for_four_tpu_or_cuda_devices(preset):
    # Alternate the precision, so that half of the presets cover each.
    precision = ("float32", "bfloat16")[FULL_SIZE_PRESETS.index(preset) % 2]
    trainer = create_preset_trainer(preset, [f"--config.precision={precision}"])
    step, shapes = train_step.create_sharded_step(
        trainer, jax.sharding.AbstractMesh((4,), (DATA_AXIS,), AXIS_TYPES)
    )
    exported = jax.export.export(step, platforms=["tpu", "cuda"])(*shapes)
    state, metrics = exported.out_tree.unflatten(exported.out_avals)
    actual, expected = jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), (state, shapes[0]))
    assert exported.nr_devices == 4 and actual == expected
    assert {metric.dtype.name for metric in metrics.values()} == {"float32"}
    mlir_text = exported.mlir_module()
    bfloat16_ops = set(re.findall(r"hlo\.(\w+).*bf16>", mlir_text))
    assert ("convolution" in bfloat16_ops) == (precision == "bfloat16")
    # Encodings, demodulation, norms and losses all pass through one of these.
    assert not bfloat16_ops & {
        "sine",
        "floor",
        "rsqrt",
        "sqrt",
        "exponential",
        "log",
        "log_plus_one",
    }
    assert not re.search("callback|infeed|outfeed|stablehlo.send", mlir_text), (
        "The step must not block on the host."
    )
    # The entire state is donated, except for the arrays that the step overwrites without reading.
    assert mlir_text.count("tf.aliasing_output") > 0.9 * len(jax.tree.leaves(state))
