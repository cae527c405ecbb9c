"""Compilation for an H100 on a machine without one."""

import importlib.util
import shutil
import sys

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from gan_core.runtime import sharding

# A GpuTargetConfigProto with the limits of the H100 SXM.
_TARGET_CONFIG = """
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
# Autotuning needs a device. Without it, matmuls go to cuBLAS.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def create_mesh() -> Mesh:
    """Return a mesh of one compile-only H100. Call it before JAX's first use."""
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        sys.exit(
            "Compiling for an H100 needs XLA's GPU compiler:\n  pip install --no-deps "
            f"jax-cuda13-pjrt=={jax.__version__} jax-cuda13-plugin=={jax.__version__}"
        )
    if not (shutil.which("ptxas") or importlib.util.find_spec("nvidia")):
        sys.exit("Compiling for an H100 needs the CUDA toolkit: put its ptxas on the PATH.")
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # Registers the CUDA plugin.
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_TARGET_CONFIG, topology="1x1x1"
    )
    return sharding.create_mesh(topology.devices)
