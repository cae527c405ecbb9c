"""Check that a train step fits in device memory, before the operating system kills the run."""

import os

import jax
from jax.sharding import Mesh

from gan_core.errors import OutOfMemoryError

OUT_OF_MEMORY_HINT = (
    "Lower batch_size or image_size, set remat=True or accumulation=2 or more, or use more "
    "devices or a :small preset."
)


def get_available_bytes(mesh: Mesh) -> float:
    """Return the memory limit per device.

    CPU devices share 90% of the host's memory. The rest is left for the process itself.
    """
    device_limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    host_bytes = 0.9 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return device_limit or host_bytes / len(mesh.local_devices)


def get_required_bytes(compiled_step: jax.stages.Compiled) -> float:
    """Return the bytes per device of the donated state, the batch and the temporary buffers."""
    analysis = compiled_step.memory_analysis()
    return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes if analysis else 0


def check_fits(required_bytes: float, mesh: Mesh) -> None:
    """Raise `OutOfMemoryError` if a device of `mesh` has fewer than `required_bytes` bytes."""
    if required_bytes > get_available_bytes(mesh):
        raise OutOfMemoryError.from_cause(
            f"a step needs at least {required_bytes / 1e9:,.1f} GB per device, and "
            f"{get_available_bytes(mesh) / 1e9:,.1f} GB are available.",
            OUT_OF_MEMORY_HINT,
        )
