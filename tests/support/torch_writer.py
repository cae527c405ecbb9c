"""Write PyTorch's zip container, including contents that PyTorch itself would not write."""

import zipfile

import numpy as np

from gan_core.checkpoint.pytorch_reader import read_torch_file
from gan_core.checkpoint.pytorch_writer import write_torch_file
from tests.support.images import FIXTURES


def write_zip(path, pickled, storages=()):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        archive.writestr("archive/data.pkl", pickled)
        for key, data in enumerate(storages):
            archive.writestr(f"archive/data/{key}", data)
    return path


def save_as_float32(contents, path):
    """Write `contents` as a PyTorch file in which all arrays are float32 tensors."""

    def cast_arrays(value):
        if isinstance(value, dict):
            return {key: cast_arrays(item) for key, item in value.items()}
        return value.astype(np.float32) if isinstance(value, np.ndarray) else value

    return write_torch_file(path, cast_arrays(contents))


class CallOnUnpickle:
    """An object whose pickle makes an unrestricted unpickler call `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def read_fixture_contents(name):
    """Return the contents of fixtures/torch/NAME_zip.pt, with tensors as NumPy arrays."""

    def to_arrays(value):
        if isinstance(value, dict):
            return {key: to_arrays(item) for key, item in value.items()}
        return np.asarray(value) if hasattr(value, "shape") else value

    return to_arrays(read_torch_file(FIXTURES / "torch" / f"{name}_zip.pt"))
