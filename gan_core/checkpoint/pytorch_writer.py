"""Write files that `torch.load` can read, without importing PyTorch."""

import argparse
import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gan_core.storage.paths import write_atomically

SUFFIXES = (".pt", ".pth")
_STORAGE_CLASSES = {"float32": b"FloatStorage", "int64": b"LongStorage"}


class TensorView(NamedTuple):
    """A tensor as PyTorch stores it. `offset` and `strides` count elements of a flat `storage`."""

    storage: np.ndarray
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def write_torch_file(path: Path, contents: object) -> Path:
    """Write `contents` in the zip container of `torch.save`, and return `path`.

    Args:
        path: The output file.
        contents: Nested dictionaries and `argparse.Namespace`s of built-in values, `TensorView`s,
            and float32 or int64 arrays, which become tensors.
    """
    storages: list[np.ndarray] = []
    pickled = pickle.PROTO + b"\x02" + _encode_value(contents, storages) + pickle.STOP
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/version", "3\n")
        for key, values in enumerate(storages):
            archive.writestr(f"archive/data/{key}", values.tobytes())
    return path


def _encode_builtins(*values: object) -> bytes:
    """Return the opcodes that push `values`, without the PROTO and STOP opcodes."""
    return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)


def _encode_global(module: bytes, name: bytes) -> bytes:
    """Return a GLOBAL opcode. `pickle` itself writes one only for names that it can import."""
    return pickle.GLOBAL + module + b"\n" + name + b"\n"


def _encode_tuple(*parts: bytes) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE


def _encode_value(value: Any, storages: list[np.ndarray]) -> bytes:
    """Return the opcodes that push `value`, and append the data of its tensors to `storages`."""
    if isinstance(value, np.ndarray):
        value = np.array(value, order="C")
        strides = tuple(stride // value.itemsize for stride in value.strides)
        value = TensorView(value.ravel(), 0, value.shape, strides)
    if isinstance(value, TensorView):
        storage_class = _encode_global(b"torch", _STORAGE_CLASSES[value.storage.dtype.name])
        storage_fields = _encode_builtins(str(len(storages)), "cpu", len(value.storage))
        storages.append(value.storage)
        storage = (
            _encode_tuple(_encode_builtins("storage"), storage_class, storage_fields)
            + pickle.BINPERSID
        )
        hooks = _encode_global(b"collections", b"OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
        arguments = _encode_tuple(storage, _encode_builtins(*value[1:], False), hooks)
        return _encode_global(b"torch._utils", b"_rebuild_tensor_v2") + arguments + pickle.REDUCE
    if isinstance(value, dict):
        items = b"".join(
            _encode_builtins(key) + _encode_value(item, storages) for key, item in value.items()
        )
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if isinstance(value, argparse.Namespace):
        empty_namespace = (
            _encode_global(b"argparse", b"Namespace") + pickle.EMPTY_TUPLE + pickle.NEWOBJ
        )
        return empty_namespace + _encode_value(vars(value), storages) + pickle.BUILD
    return _encode_builtins(value)
