"""The machine's software, devices and memory, and accelerators that JAX fails to use."""

import importlib.metadata
import os
import platform
import resource
import sys
from pathlib import Path
from typing import Any

import jax

from gan_core.training import memory
from launch.self_check import targets

PCI_DIRECTORY = Path("/sys/bus/pci/devices")
# The driver's device on Linux, and its library under WSL.
NVIDIA_DRIVER_PATHS = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
STARTUP_HINT = (
    "Check that JAX_PLATFORMS names a device of this machine, that no other process holds the "
    "device, and that the extra for it is installed: cuda, cuda13 or tpu."
)

_NVIDIA_VENDOR_ID, _GOOGLE_VENDOR_ID = 0x10DE, 0x1AE0
_DISPLAY_CONTROLLER_CLASS = 0x03
# Google's network and disk controllers have the same vendor as its TPUs.
_TPU_DEVICE_IDS = (0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83)
_PACKAGES = (
    *("gan-controls", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "libtpu"),
    *("jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"),
)
_CPU_HINT = "To check the CPU instead, set JAX_PLATFORMS=cpu."


def get_versions() -> dict[str, str]:
    """Return the versions of Python, the system and the installed packages. JAX need not start."""
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for package in _PACKAGES:
        if distribution := next(iter(importlib.metadata.distributions(name=package)), None):
            versions[package] = distribution.version
    return versions


def get_device_info() -> dict[str, Any]:
    device = jax.local_devices()[0]
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "runtime": " ".join(device.client.platform_version.split()),
        "device_count": jax.device_count(),
        "host_count": jax.process_count(),
        "cpu_count": os.cpu_count(),
    }


def get_memory_info() -> dict[str, int | None]:
    """Return this host's memory figures in bytes. A CPU device reports no peak."""
    stats = [device.memory_stats() or {} for device in jax.local_devices()]
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "device_limit_bytes": int(memory.get_available_bytes(targets.create_local_mesh())),
        "device_peak_bytes": max(entry.get("peak_bytes_in_use", 0) for entry in stats) or None,
        "host_peak_bytes": peak_rss if sys.platform == "darwin" else peak_rss * 1024,
    }


def _get_requested_platforms() -> list[str]:
    """Return the entries of JAX_PLATFORMS. The first is the default backend."""
    return [name for name in (jax.config.values["jax_platforms"] or "").split(",") if name]


def enable_cpu_backend() -> None:
    """Keep the CPU available as the reference under JAX_PLATFORMS=cuda. Call before JAX starts."""
    if (platforms := _get_requested_platforms()) and "cpu" not in platforms:
        jax.config.update("jax_platforms", ",".join([*platforms, "cpu"]))


def _detect_pci_accelerators() -> set[str]:
    """Return a subset of {"gpu", "tpu"}."""
    kinds = set()
    for directory in PCI_DIRECTORY.glob("*"):
        try:
            vendor_id, device_id, class_code = (
                int((directory / name).read_text(), 16) for name in ("vendor", "device", "class")
            )
        except (OSError, ValueError):
            continue
        if vendor_id == _NVIDIA_VENDOR_ID and class_code >> 16 == _DISPLAY_CONTROLLER_CLASS:
            kinds.add("gpu")
        if vendor_id == _GOOGLE_VENDOR_ID and device_id in _TPU_DEVICE_IDS:
            kinds.add("tpu")
    return kinds


def _get_backend_error(backend: str) -> str:
    """Return JAX's explanation of why `backend` is unavailable."""
    try:
        jax.devices(backend)
    except RuntimeError as error:
        return str(error)
    return f"{backend} is not the default backend"


def _describe_gpu_failure(has_driver: bool) -> str:
    if not has_driver:
        return (
            "its driver is not available. Install the NVIDIA driver, or start the container with "
            "--gpus=all, and confirm with nvidia-smi."
        )
    plugins = [name for name in get_versions() if name.startswith("jax-cuda")]
    if not plugins:
        return (
            "JAX's CUDA plugin is not installed. Install the cuda extra with pip install -e "
            "'.[cuda]', or '.[cuda13]' if nvidia-smi shows CUDA 13."
        )
    return (
        f"{plugins[0]} did not start ({_get_backend_error('cuda')}). Check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES, unset LD_LIBRARY_PATH, and reinstall the extra that matches the "
        "driver: cuda or cuda13."
    )


def _describe_tpu_failure() -> str:
    if "libtpu" not in get_versions():
        return "libtpu is not installed. Install the tpu extra with pip install -e '.[tpu]'."
    return (
        f"libtpu did not start ({_get_backend_error('tpu')}). Stop any other process that uses "
        "the TPU, or reinstall the tpu extra."
    )


def describe_unused_accelerator() -> str | None:
    """Return the cause and the fix if JAX fell back to the CPU without the user asking for it."""
    platforms = _get_requested_platforms()
    if jax.default_backend() != "cpu" or platforms[:1] == ["cpu"]:
        return None
    accelerators = _detect_pci_accelerators()
    has_driver = any(path.exists() for path in NVIDIA_DRIVER_PATHS)
    is_gpu_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if "tpu" in accelerators:
        return f"A TPU is present, but JAX cannot see it: {_describe_tpu_failure()} {_CPU_HINT}"
    if (has_driver or "gpu" in accelerators) and not is_gpu_hidden:
        cause = _describe_gpu_failure(has_driver)
        return f"An NVIDIA GPU is present, but JAX cannot see it: {cause} {_CPU_HINT}"
    if platforms:
        return f"JAX_PLATFORMS requests {platforms[0]}, but JAX found no such device. {_CPU_HINT}"
    return None
