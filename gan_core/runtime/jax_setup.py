"""Process-wide JAX configuration for commands, and the matmul precision of each compute dtype."""

import contextlib
import ctypes
import os
import platform

import jax

from gan_core.storage.paths import get_bucket_cache_directory, get_cache_directory

COMPILATION_CACHE_BYTES = 2**31
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def set_matmul_precision(precision: str) -> contextlib.AbstractContextManager[None]:
    """Return a context that sets JAX's default matmul precision for the compute dtype `precision`.

    By default a TPU rounds float32 operands to bfloat16, so "float32" selects "high": three
    bfloat16 passes on a TPU, or TF32 on a GPU. A precision that the user has configured in JAX
    takes precedence.
    """
    user_precision = jax.config.values["jax_default_matmul_precision"]
    default_precision = "high" if precision == "float32" else "default"
    return jax.default_matmul_precision(user_precision or default_precision)


def get_low_memory_compiler_options() -> dict[str, str]:
    """Return XLA options that minimize temporary memory on a CPU, and none on an accelerator.

    On a CPU, a small temporary buffer saves more time in page faults than concurrent ops gain.
    """
    is_cpu = jax.default_backend() == "cpu"
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if is_cpu else {}


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, unless the user has configured its directory."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    if bucket_directory := get_bucket_cache_directory("compiled"):
        jax.config.update("jax_compilation_cache_dir", str(bucket_directory))
        # JAX's eviction lock and XLA's autotuning cache both open the path as a local file.
        jax.config.update("jax_compilation_cache_max_size", -1)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    else:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory("compiled")))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", COMPILATION_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_freed_memory() -> None:
    """Return freed heap memory to the operating system, if the C library is glibc.

    Compiling a large step leaves gigabytes that are free but still held by the allocator.
    """
    if libc := _load_glibc():
        libc.malloc_trim(0)


def configure_process() -> None:
    """Configure JAX and the allocator for this process, before any other use of JAX.

    Only commands call this, because it changes global state.
    """
    enable_compilation_cache()
    # XLA allocates its temporary buffers on every call, and on a CPU the page faults are slow.
    # glibc can retain freed memory instead, but only for the main thread.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.default_backend() == "cpu" and (libc := _load_glibc()):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
