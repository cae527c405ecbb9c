"""Selection of an op's implementation by the platform that its program is traced for."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

ALL_PLATFORMS = "all"  # Every implementation is traced, and lowering selects one.

_target_platform = jax.make_user_context(default_value=None)


def force_platform(platform: str | None) -> contextlib.AbstractContextManager[None]:
    """Return a context in which ops are traced with the implementations for `platform`.

    The program still runs on the current device, so a CPU can test the accelerators'
    implementations. The value is part of `jax.jit`'s cache key.

    Args:
        platform: "cpu", "cuda" or "tpu"; `ALL_PLATFORMS` for a program that is exported; or None
            for JAX's default backend.
    """
    return _target_platform(platform)


def specialize_for(
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh,
) -> contextlib.AbstractContextManager[None]:
    """Return a context that selects the implementations for the devices of `mesh`.

    An enclosing `force_platform` takes precedence. An abstract mesh gets `ALL_PLATFORMS`.
    """
    if _target_platform.value is not None:
        return contextlib.nullcontext()
    if isinstance(mesh, jax.sharding.Mesh):
        return force_platform(mesh.devices.flat[0].platform)
    return force_platform(ALL_PLATFORMS)


def dispatch[T](*args: Any, default: Callable[..., T], **implementations: Callable[..., T]) -> T:
    """Call the implementation for the target platform, by default JAX's default backend.

    Only that one is traced, where `jax.lax.platform_dependent` would trace and differentiate all.

    Args:
        *args: Pytrees of arrays, passed to the implementation.
        default: The implementation for every platform that has none of its own.
        **implementations: Implementations by platform name.
    """
    platform = _target_platform.value or jax.default_backend()
    if platform == ALL_PLATFORMS:
        return jax.lax.platform_dependent(*args, default=default, **implementations)
    return implementations.get("cuda" if platform == "gpu" else platform, default)(*args)


def materialize[T](tree: T) -> T:
    """Return `tree`, which a GPU stores as it is instead of fusing its producer and consumers.

    XLA otherwise appends a following cast or broadcast to a cuDNN or cuBLAS kernel, which then
    reads or writes a larger array. Cotangents are stored in the same way.
    """
    return dispatch(tree, cuda=jax.lax.optimization_barrier, default=lambda x: x)
