"""Export a model as one StableHLO function with embedded weights, which needs only JAX to run."""

from collections.abc import Callable
from pathlib import Path

import jax
from jaxtyping import PyTree

from gan_core import ops
from gan_core.storage.paths import write_atomically
from gan_core.types import Variables

SUFFIXES = (".stablehlo",)
PLATFORMS = ("cpu", "cuda", "tpu")


def write_function(
    path: Path,
    function: Callable[[Variables, PyTree], PyTree],
    variables: Variables,
    example: PyTree,
) -> Path:
    """Serialize `function` for `PLATFORMS` and a symbolic batch size, and return `path`.

    Args:
        path: The output file.
        function: Maps `(variables, batch)` to outputs with a leading batch axis.
        variables: The weights to embed as constants.
        example: A batch of one example, which gives the input shapes and dtypes.
    """
    constants = jax.device_get(variables)

    def apply_to_batch(batch: PyTree) -> PyTree:
        # Without the barrier, XLA spends minutes constant-folding operations on the weights.
        weights = jax.lax.optimization_barrier(constants)
        unit_batches = jax.tree.map(lambda x: x[:, None], batch)
        # Map over the examples, because the ops select implementations by static batch size.
        results = jax.lax.map(lambda unit_batch: function(weights, unit_batch), unit_batches)
        return jax.tree.map(lambda x: x[:, 0], results)

    (batch_size,) = jax.export.symbolic_shape("count")
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype), example
    )
    # Tracebacks would put this machine's paths into a file that is shared.
    previous_limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        with ops.force_platform(ops.ALL_PLATFORMS):
            exported = jax.export.export(jax.jit(apply_to_batch), platforms=PLATFORMS)(shapes)
    finally:
        jax.config.update("jax_traceback_in_locations_limit", previous_limit)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(exported.serialize())
    return path
