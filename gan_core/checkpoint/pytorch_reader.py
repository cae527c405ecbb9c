"""Read `torch.save` files without PyTorch: the zip container and the pre-1.6 legacy format."""

import contextlib
import dataclasses
import functools
import io
import math
import mmap
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from gan_core.checkpoint.restricted_pickle import (
    AllowedGlobals,
    Attributes,
    Global,
    Stateful,
    create_ordered_dict,
    read_pickle,
)
from gan_core.errors import InputError, require

MAX_PICKLE_BYTES = 2**26
# Views and compression let tensors exceed the file size, by at most this factor plus these bytes.
MAX_EXPANSION_FACTOR = 16
EXPANSION_ALLOWANCE_BYTES = 2**28
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TAR_PREFIXES = (b"././@Pax", b"sys_info")  # The first member, with or without a pax header.
_ELEMENT_DTYPES: dict[str, Any] = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "BFloat16": jnp.bfloat16,
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}
_STORAGE_DTYPES = {
    f"{module}.{element}Storage": dtype
    for module in ("torch", "torch.cuda")
    for element, dtype in _ELEMENT_DTYPES.items()
}
_LEGACY_TENSOR_CLASSES = (
    *(name.replace("Storage", "Tensor") for name in _STORAGE_DTYPES),
    "torch.autograd.variable.Variable",
    "torch.nn.parameter.Parameter",
)
_SCALAR_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1")


@dataclasses.dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype[Any]
    length: int

    @property
    def size(self) -> int:
        return self.length * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class _StorageView:
    """A range of a storage's elements. Only PyTorch 0.4 and earlier write a partial one."""

    storage: _Storage
    offset: int
    length: int


@dataclasses.dataclass(repr=False, eq=False)
class Tensor:
    """A lazy tensor. `np.asarray` reads its values, since most of a checkpoint is not needed."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)


class _LegacyTensor(Tensor, Stateful):
    """A tensor, Variable or Parameter that was pickled as a call of its class.

    Before 0.4 the call has no arguments, and the data follows as its state. It is assigned in
    place, because the pickle's memo already refers to this object.
    """

    def __init__(self, rebuild: Callable[..., Tensor], data: Any = None, *_: Any) -> None:
        self.rebuild = rebuild
        self._set_data(_create_empty_tensor() if data is None else data)

    def set_state(self, state: Any) -> None:
        # A tensor's state is (storage, offset, shape, strides). A Variable's has five fields,
        # and the first is its tensor.
        self._set_data(self.rebuild(*state) if len(state) == 4 else state[0])

    def _set_data(self, data: Any) -> None:
        require(isinstance(data, Tensor), "the data of a Variable or Parameter is not a tensor")
        self.shape, self.read = data.shape, data.read


def _create_empty_tensor() -> Tensor:
    return Tensor((0,), lambda: np.zeros(0, np.float32))


def is_torch_file(path: Path) -> bool:
    """Return whether `path` starts like a PyTorch file.

    A safetensors file starts with an arbitrary 8-byte length, so the brace after it is excluded.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    return start.startswith((b"PK\x03\x04", b"\x80", *_TAR_PREFIXES)) and start[8:] != b"{"


def read_torch_file(path: Path) -> Any:
    """Return the object that `torch.save` wrote to `path`, without running any of its code.

    Returns:
        Nested dictionaries, lists, tuples, numbers, strings and `Tensor`s. An
        `argparse.Namespace` becomes a dictionary.

    Raises:
        InputError: If the file is corrupt, exceeds a size limit, or names a disallowed global.
    """
    reader = _Reader(path)
    return reader.run_checked(reader.read_contents)


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the top-level tensors of the file, without the "module." prefix of DataParallel."""
    contents = read_torch_file(path)
    items = contents.items() if isinstance(contents, dict) else ()
    return {
        key.removeprefix("module."): value
        for key, value in items
        if type(key) is str and isinstance(value, Tensor)
    }


@contextlib.contextmanager
def translate_checkpoint_errors(path: Path) -> Iterator[None]:
    """Convert errors from interpreting the contents of `path` to an `InputError` that names it.

    The file may contain any value where a state dict or a flag is expected.
    """
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        if isinstance(error, InputError) and str(path) in str(error):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{path} is not a complete checkpoint: {cause[:300]}.") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.byte_budget = MAX_EXPANSION_FACTOR * path.stat().st_size + EXPANSION_ALLOWANCE_BYTES
        self.storages: dict[str, _Storage] = {}
        self.read_storage: Callable[[_Storage], bytes]
        self.last_read: tuple[str | None, bytes] = (None, b"")
        self.allowed: AllowedGlobals = {
            **dict.fromkeys(_STORAGE_DTYPES),
            **dict.fromkeys(
                _LEGACY_TENSOR_CLASSES, functools.partial(_LegacyTensor, self.rebuild_legacy_tensor)
            ),
            "collections.OrderedDict": create_ordered_dict,
            "argparse.Namespace": lambda: Attributes(),
            "torch.device": lambda device_type, index=None: device_type,
            "torch.Size": lambda shape: shape,
            "torch._utils._rebuild_tensor": self.rebuild_legacy_tensor,
            "torch._utils._rebuild_tensor_v2": self.rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            # A NumPy scalar, such as GIRAFFE's best score, needs these.
            "numpy.core.multiarray.scalar": _decode_scalar,
            "numpy._core.multiarray.scalar": _decode_scalar,
            "numpy.dtype": lambda code, *_: code,
            "_codecs.encode": lambda text, encoding: text,
        }

    def run_checked(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except InputError as error:
            raise InputError(f"{self.path} is refused: {error}.") from None
        except Exception as error:  # zipfile, its decompressors and genops raise unrelated types.
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            raise InputError(f"{self.path} is truncated or corrupt ({cause}).") from None

    def read_contents(self) -> Any:
        with self.path.open("rb") as file:
            # With a memory map, an incorrect length field cannot allocate more than the file size.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        require(
            not mapped[:8].startswith(_TAR_PREFIXES),
            "it is in the tar container that PyTorch wrote until March 2017. If you trust it, "
            "convert it with torch.save(torch.load(FILE, weights_only=False), NEW_FILE)",
        )
        return self.read_zip() if mapped[:2] == b"PK" else self.read_legacy(mapped)

    def read_zip(self) -> Any:
        archive = zipfile.ZipFile(self.path)
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        require(len(pickles) == 1, "it is a zip file, but not one that PyTorch wrote")
        root = pickles[0].removesuffix("data.pkl")

        def read_member(name: str, limit: int) -> bytes:
            require(archive.getinfo(root + name).file_size <= limit, f"{name} is too large")
            with archive.open(root + name) as file:
                return file.read(limit + 1)

        if f"{root}byteorder" in archive.namelist():
            require(read_member("byteorder", 16) == b"little", "its numbers are not little-endian")
        contents = self.read_next_pickle(io.BytesIO(read_member("data.pkl", MAX_PICKLE_BYTES)))
        for key, storage in self.storages.items():
            is_complete = archive.getinfo(f"{root}data/{key}").file_size == storage.size
            require(is_complete, f"storage {key} does not have its declared length")
        self.read_storage = lambda storage: read_member(f"data/{storage.key}", storage.size)
        return contents

    def read_legacy(self, file: mmap.mmap) -> Any:
        require(self.read_next_pickle(file) == _LEGACY_MAGIC, "it is not a file that PyTorch wrote")
        _version, system, contents, keys = (self.read_next_pickle(file) for _ in range(4))
        require(system["little_endian"] is True, "its numbers are not little-endian")
        starts, end = {}, file.tell()
        require(all(type(key) is str for key in keys), "a storage key is not a string")
        for key in keys:
            storage = self.storages[key]
            length = int.from_bytes(file[end : end + 8], "little")
            starts[key] = end + 8
            end = starts[key] + storage.size
            require(end <= len(file), "it is truncated")
            require(length == storage.length, f"storage {key} does not have its declared length")
        require(len(starts) == len(self.storages), "a storage is missing")
        self.read_storage = lambda storage: file[
            starts[storage.key] : starts[storage.key] + storage.size
        ]
        return contents

    def read_next_pickle(self, file: Any) -> Any:
        return read_pickle(file, self.allowed, self.resolve_storage)

    def resolve_storage(self, persistent_id: Any) -> _StorageView:
        """Register the storage of a persistent id. The zip container's ids have no view field."""
        tag, storage_class, key, _device, length = persistent_id[:5]
        view = persistent_id[5] if len(persistent_id) > 5 else None
        is_valid = tag == "storage" and isinstance(storage_class, Global)
        is_valid = is_valid and type(key) is str and len(key) <= 100 and _is_size_list([length])
        require(is_valid, "a storage is not in a form that PyTorch writes")
        storage = _Storage(key, np.dtype(_STORAGE_DTYPES[storage_class.name]), length)
        if key not in self.storages:
            self.reserve_bytes(storage.size)
        require(
            self.storages.setdefault(key, storage) == storage,
            f"storage {key} has conflicting declarations",
        )
        _view_key, view_offset, view_length = view or (key, 0, length)
        is_inside = (
            _is_size_list([view_offset, view_length]) and view_offset + view_length <= length
        )
        require(is_inside, f"a view reaches outside storage {key}")
        return _StorageView(storage, view_offset, view_length)

    def rebuild_legacy_tensor(self, view: Any, offset: Any, shape: Any, strides: Any) -> Tensor:
        """Rebuild a tensor from before 0.4, when `shape=()` meant empty instead of scalar."""
        if shape == ():
            return _create_empty_tensor()
        return self.rebuild_tensor(view, offset, shape, strides)

    def rebuild_tensor(self, view: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> Tensor:
        is_valid = isinstance(view, _StorageView) and type(shape) is type(strides) is tuple
        is_valid = is_valid and len(shape) == len(strides) <= 32
        require(
            is_valid and _is_size_list([offset, *shape, *strides]), "a tensor has impossible sizes"
        )
        last_index = offset + sum(
            (size - 1) * stride for size, stride in zip(shape, strides, strict=True)
        )
        require(0 in shape or last_index < view.length, "a tensor reaches outside its storage")
        storage, item_size = view.storage, view.storage.dtype.itemsize
        start = (view.offset + offset) * item_size
        self.reserve_bytes(math.prod(shape) * item_size)

        def read() -> np.ndarray:
            if 0 in shape:
                return np.zeros(shape, storage.dtype)
            if self.last_read[0] != storage.key:  # Many tensors may be views of one storage.
                self.last_read = (storage.key, self.read_storage(storage))
            byte_strides = [stride * item_size for stride in strides]
            return np.ndarray(shape, storage.dtype, self.last_read[1], start, byte_strides).copy()

        return Tensor(shape, lambda: self.run_checked(read))

    def reserve_bytes(self, size: int) -> None:
        self.byte_budget -= size
        require(
            self.byte_budget >= 0,
            f"its tensors are over {MAX_EXPANSION_FACTOR} times the size of the file",
        )


def _is_size_list(values: list[Any]) -> bool:
    return all(type(value) is int and 0 <= value < 2**56 for value in values)


def _decode_scalar(code: Any, data: Any) -> Any:
    require(code in _SCALAR_TYPES and len(data) <= 8, "a NumPy scalar is not a plain number")
    raw = data.encode("latin-1") if isinstance(data, str) else data
    return np.frombuffer(raw, f"<{code}").item()
