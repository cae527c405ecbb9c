"""The check of one op: its output and gradients on every local device, against the reference."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from gan_core import ops
from launch.self_check import targets
from launch.self_check.results import CheckResult

TOLERANCES = {"float32": 2e-4, "bfloat16": 2e-2}


class OpCase(NamedTuple):
    function: Callable[..., Array]
    input_shape: tuple[int, int, int, int]  # NHWC
    kernel_shape: tuple[int, int, int, int] | None = None  # HWIO


_padded_conv = functools.partial(ops.conv, padding=1)
# The shapes select each of the CPU's implementations of a convolution and of its gradients.
OP_CASES = {
    "conv 3x3": OpCase(_padded_conv, (4, 16, 16, 32), (3, 3, 32, 64)),
    "conv 3x3, large input": OpCase(_padded_conv, (3, 256, 256, 32), (3, 3, 32, 16)),
    "conv 3x3, few pixels": OpCase(_padded_conv, (4, 4, 4, 128), (3, 3, 128, 128)),
    "conv 3x3, to RGB": OpCase(_padded_conv, (4, 64, 64, 32), (3, 3, 32, 3)),
    "conv 4x4, stride 2": OpCase(
        functools.partial(_padded_conv, stride=2), (4, 16, 24, 16), (4, 4, 16, 32)
    ),
    "conv_transpose": OpCase(ops.conv_transpose, (4, 8, 8, 32), (3, 3, 32, 16)),
    "upsampled_conv": OpCase(ops.upsampled_conv, (4, 8, 8, 32), (3, 3, 32, 16)),
    "pooled_conv": OpCase(ops.pooled_conv, (4, 16, 16, 32), (3, 3, 32, 16)),
    "blur": OpCase(functools.partial(ops.blur, padding=2), (4, 16, 16, 32)),
    "downsample": OpCase(ops.downsample, (4, 16, 16, 32)),
    "upsample": OpCase(ops.upsample, (4, 16, 16, 32)),
}


class OpCheck:
    def __init__(self, name: str) -> None:
        self._case = case = OP_CASES[name]
        self._reference = targets.create_reference_target()
        self._device = targets.create_device_target(targets.create_local_mesh(), optimize=True)
        rng = np.random.default_rng(0)
        shapes = filter(None, (case.input_shape, case.kernel_shape))
        operands = [rng.standard_normal(shape, np.float32) for shape in shapes]
        output_shape = jax.eval_shape(case.function, *operands).shape
        self._arguments = (rng.standard_normal(output_shape, np.float32), *operands)

    def get_compile_tasks(self) -> dict[str, Callable[[], jax.stages.Compiled]]:
        return {
            "reference": functools.partial(self._compile, self._reference, "float32"),
            **{
                dtype: functools.partial(self._compile, self._device, dtype) for dtype in TOLERANCES
            },
        }

    def run(self, programs: dict[str, jax.stages.Compiled], result: CheckResult) -> None:
        expected = self._reference.run_program(programs["reference"], *self._arguments)
        for dtype, tolerance in TOLERANCES.items():
            actual = self._device.run_program(programs[dtype], *self._arguments)
            for quantity, array in actual.items():
                # Every device computes its own replica.
                by_device = {
                    str(shard.device): np.asarray(shard.data) for shard in array.addressable_shards
                }
                result.compare(
                    f"{dtype} {quantity}",
                    by_device,
                    dict.fromkeys(by_device, np.asarray(expected[quantity])),
                    tolerance,
                    self._reference.name,
                )

    def _compile(self, target: targets.Target, dtype: str) -> jax.stages.Compiled:
        def compute_output_and_gradients(
            cotangent: Float[Array, "batch height width channels"], *operands: Array
        ) -> dict[str, Array]:
            output, vjp_fn = jax.vjp(self._case.function, *(x.astype(dtype) for x in operands))
            arrays = (output, *vjp_fn(cotangent.astype(dtype)))
            names = ("output", "input gradient", "kernel gradient")[: len(arrays)]
            return {name: x.astype(np.float32) for name, x in zip(names, arrays, strict=True)}

        # In bfloat16, the default precision selects the kernels that training uses.
        precision = "highest" if dtype == "float32" else "default"
        return target.compile_function(
            compute_output_and_gradients, *self._arguments, precision=precision
        )
