"""Reads the feature mean and covariance that pytorch-fid, GIRAFFE or GIRAFFE HD saved."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from eval.metrics.distances import Statistics
from gan_core.checkpoint.restricted_pickle import AllowedGlobals, Instance, read_pickle
from gan_core.errors import InputError, require

SUFFIXES = (".npz", ".pkl", ".pickle")
MAX_BYTES = 2**28
_KEY_PAIRS = (("mu", "sigma"), ("m", "s"), ("mean", "cov"))
_ALLOWED_GLOBALS: AllowedGlobals = {
    **{f"numpy.{core}.multiarray._reconstruct": Instance for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": Instance for core in ("core", "_core")},
    "numpy.dtype": Instance,
    "numpy.ndarray": None,
    "_codecs.encode": lambda text, encoding: text,
}


def read_statistics(path: Path) -> Statistics:
    """Read reference statistics from an .npz file or a pickle, without executing its code.

    Raises:
        InputError: The file is missing, corrupt or over `MAX_BYTES`, or lacks a finite mean [width]
            and covariance [width, width].
    """
    require(path.is_file(), f"{path} does not exist.")
    try:
        mean, covariance = _read_arrays(path)
    except Exception as error:  # zipfile, zlib, NumPy and genops each raise their own types.
        cause = error if isinstance(error, InputError) else f"it is truncated or corrupt ({error})"
        raise InputError(f"{path} cannot be used as statistics: {cause}.") from None
    require(
        mean.ndim == 1
        and covariance.shape == (mean.size,) * 2
        and bool(np.isfinite(mean.sum() + covariance.sum())),
        f"{path} must contain a finite mean [width] and covariance [width, width], but has "
        f"{list(mean.shape)} and {list(covariance.shape)}.",
    )
    return Statistics.from_covariance(mean, covariance)


def _read_arrays(path: Path) -> list[np.ndarray]:
    size_error = f"it is over {MAX_BYTES >> 20} MiB"
    require(path.stat().st_size <= MAX_BYTES, size_error)
    if path.suffix.lower() != ".npz":
        contents = read_pickle(io.BytesIO(path.read_bytes()), _ALLOWED_GLOBALS, lambda _: None)
        return [_rebuild_array(contents[key]) for key in _find_keys(contents)]
    with zipfile.ZipFile(path) as archive:
        require(sum(member.file_size for member in archive.infolist()) <= MAX_BYTES, size_error)
    with np.load(path) as contents:
        return [contents[key].astype(np.float64) for key in _find_keys(contents)]


def _find_keys(contents: Any) -> tuple[str, str]:
    for mean_key, covariance_key in _KEY_PAIRS:
        if mean_key in contents and covariance_key in contents:
            return mean_key, covariance_key
    raise InputError(f"it has none of {', '.join(' and '.join(pair) for pair in _KEY_PAIRS)}")


def _rebuild_array(array: Instance) -> np.ndarray:
    """Rebuild an array that NumPy pickled by its state or, from protocol 5, by its buffer."""
    if array.state is None:
        data, dtype, shape, order = array.arguments
    else:
        _, shape, dtype, is_fortran, data = array.state
        order = "F" if is_fortran else "C"
    dtype_code, byte_order = dtype.arguments[0], dtype.state[1]
    require(dtype_code in ("f4", "f8") and byte_order in ("<", ">"), "its arrays are not floats")
    buffer = data.encode("latin-1") if isinstance(data, str) else data
    return (
        np.frombuffer(buffer, byte_order + dtype_code)
        .reshape(shape, order=order)
        .astype(np.float64)
    )
