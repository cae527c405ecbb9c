"""The dtypes in which a model returns images, and the conversion on the device."""

import contextlib

import jax
import numpy as np
from jax.typing import DTypeLike

from gan_core import media
from gan_core.errors import InputError
from gan_core.runtime import batched_apply


def parse_dtype(dtype: DTypeLike) -> np.dtype:
    """Return `dtype` as a NumPy dtype.

    Raises:
        InputError: It is neither float32 nor uint8.
    """
    with contextlib.suppress(TypeError, ValueError):
        if np.dtype(dtype) in (np.float32, np.uint8):
            return np.dtype(dtype)
    raise InputError(f"dtype={dtype!r} is not supported. Use np.float32 or np.uint8.")


def convert_outputs[T](outputs: T, dtype: np.dtype) -> T:
    """Convert a pytree of float32 device arrays in [0, 1] to a dtype from `parse_dtype`.

    The rounding is a separate step. XLA cannot fuse it with the ops that produce `outputs`, so
    the result equals `media.quantize` of the float32 values exactly.
    """
    if dtype == np.float32:
        return outputs
    arrays, structure = jax.tree.flatten(outputs)
    return jax.tree.unflatten(structure, _quantize_arrays(arrays))


@batched_apply.compile_on_accelerator
def _quantize_arrays(arrays: list[jax.Array]) -> list[jax.Array]:
    return [media.quantize(array) for array in arrays]
