"""Compilation of a function for the devices under test, and for the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from gan_core import ops
from gan_core.runtime import jax_setup, sharding

# By backend: options for a program that runs too briefly to repay its optimization.
_FAST_COMPILE_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_backend_optimization_level": 0},
    "gpu": {"xla_gpu_autotune_level": 0},
}


class Target(NamedTuple):
    """Where a program runs, and with which implementations of the ops."""

    name: str
    mesh: Mesh
    compiler_options: dict[str, Any]
    forced_platform: str | None = None

    def compile_function(
        self, function: Callable[..., Any], *arguments: Any, precision: str = "highest"
    ) -> jax.stages.Compiled:
        """Compile `function` with replicated arguments and results, at a matmul `precision`."""
        replicated = sharding.get_replicated_sharding(self.mesh)
        jitted = jax.jit(
            function,
            in_shardings=replicated,
            out_shardings=replicated,
            compiler_options=self.compiler_options,
        )
        with (
            ops.force_platform(self.forced_platform),
            ops.specialize_for(self.mesh),
            jax.default_matmul_precision(precision),
        ):
            return jitted.lower(*arguments).compile()

    def run_program(self, program: jax.stages.Compiled, *arguments: Any) -> Any:
        """Call a result of `compile_function` on NumPy `arguments`."""
        return program(*put_global_arrays(arguments, sharding.get_replicated_sharding(self.mesh)))


def create_reference_target() -> Target:
    """Return the CPU as an accelerator's reference, or XLA's own ops as a CPU's reference."""
    mesh = sharding.create_mesh(jax.local_devices(backend="cpu")[:1])
    if jax.default_backend() == "cpu":
        return Target("XLA's own ops", mesh, _FAST_COMPILE_OPTIONS["cpu"], forced_platform="cuda")
    return Target("the CPU", mesh, _FAST_COMPILE_OPTIONS["cpu"])


def create_device_target(mesh: Mesh, *, optimize: bool) -> Target:
    """Return the devices under test. Without `optimize`, programs compile faster and run slower."""
    fast_options = {} if optimize else _FAST_COMPILE_OPTIONS.get(jax.default_backend(), {})
    return Target(mesh.devices.flat[0].device_kind, mesh, fast_options)


def get_step_compiler_options() -> dict[str, Any]:
    """Return training's options. On a CPU, add ones without which six steps take too long."""
    options: dict[str, Any] = dict(jax_setup.get_low_memory_compiler_options())
    return options | _FAST_COMPILE_OPTIONS["cpu"] if jax.default_backend() == "cpu" else options


def create_local_mesh() -> Mesh:
    return sharding.create_mesh(jax.local_devices())


def put_global_arrays[T](tree: T, array_sharding: NamedSharding) -> T:
    """Copy NumPy arrays, which every host holds in full, to the devices of `array_sharding`."""

    def put_array(array: np.ndarray) -> jax.Array:
        array = np.asarray(array)
        # The copy keeps a CPU from aliasing `array` in a buffer that a step donates.
        return jax.make_array_from_callback(
            array.shape, array_sharding, lambda index: np.array(array[index])
        )

    return jax.tree.map(put_array, tree)
