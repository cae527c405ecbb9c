"""Read and export trained models: run directories and self-describing safetensors files."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from gan_core.checkpoint import formats, pytorch_writer, stablehlo
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.errors import InputError, require
from gan_core.storage.paths import PathLike, fetch_to_local, prepare_output_path, write_atomically
from gan_core.types import Variables

if TYPE_CHECKING:
    from gan_core.checkpoint.orbax_io import Checkpoint

EXPORT_SUFFIXES = (".safetensors", *stablehlo.SUFFIXES, *pytorch_writer.SUFFIXES)


class ModelSource(NamedTuple):
    """A model in any supported format, whose weights are read on demand.

    Attributes:
        settings: The model's config.
        step: The training step of the weights.
        read: Maps `(shapes, part)` to the variables of `part`, which is "model", "generator" or
            "discriminator". It returns None if the source lacks that part.
    """

    settings: Any
    step: int
    read: Callable[[Variables, str], Variables | None]


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A run directory (`is_run`) or an exported safetensors file, with its parsed header."""

    path: Path
    header: formats.Header
    is_run: bool

    @property
    def kind(self) -> str:
        """The config's `model` field, such as "giraffe_hd"."""
        return str(self.header["settings"].get("model"))

    @property
    def step(self) -> int:
        """The training step of the export, or of the run's latest intact checkpoint."""
        return self._checkpoint.step if self.is_run else self.header.get("step", 0)

    def source(self, parse: Callable[[Mapping[str, Any]], Any]) -> ModelSource:
        """Return this model as a `ModelSource`, with the config that `parse` builds."""
        config = formats.parse_header_config(parse, self.header, self.path)
        return ModelSource(config, self.step, self.read)

    def read(self, shapes: Variables, part: str = "model") -> Variables | None:
        """Read one field of the training state as NumPy arrays.

        Args:
            shapes: A tree whose leaves have the expected shapes.
            part: The name of the field. An export contains only "model".

        Returns:
            A tree with the structure of `shapes`, or None if an export lacks `part`.

        Raises:
            InputError: If the stored arrays are corrupt or do not match `shapes`.
        """
        if not self.is_run:
            return _read_tensors(self.path, shapes) if part == "model" else None
        from gan_core.checkpoint.orbax_io import read_latest_checkpoint

        if part == "model":
            checkpoint = self._checkpoint
        else:
            checkpoint = read_latest_checkpoint(RunDirectory(self.path), part)
        return checkpoint.to_tree({part: shapes})[part]

    @functools.cached_property
    def _checkpoint(self) -> "Checkpoint":
        from gan_core.checkpoint.orbax_io import read_latest_checkpoint  # orbax is slow to import.

        return read_latest_checkpoint(RunDirectory(self.path), "model")


def open_model(path: PathLike) -> StoredModel:
    """Open a run directory or an exported safetensors file, and read only its header.

    Raises:
        InputError: If `path` is missing, is neither of these, or is a run without a checkpoint.
    """
    path = fetch_to_local(path)
    require(path.exists(), f"{path} does not exist. Pass a run directory or a model file.")
    if path.is_dir():
        run = RunDirectory(path)
        header = run.read_header()
        require(run.has_checkpoint, f"{path} has no checkpoint yet. Let it train for longer.")
        return StoredModel(path, header, is_run=True)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(formats.FORMAT, "{}")
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated, or is not a model file ({error}).") from None
    return StoredModel(path, formats.parse_header(text, path), is_run=False)


def _read_tensors(path: Path, shapes: Variables) -> Variables:
    with safetensors.safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            dtype = file.get_slice(name).get_dtype()
            require(dtype == "F32", f"{path} is corrupt: {name} is {dtype}, and should be F32.")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return unflatten_and_validate(tensors, shapes, path)


def unflatten_and_validate(
    tensors: dict[str, np.ndarray], shapes: Variables, path: Path
) -> Variables:
    """Validate flat tensors and return them as a nested dictionary.

    Args:
        tensors: Arrays by "collection/module/leaf" key.
        shapes: A nested dictionary whose leaves have the expected shapes.
        path: The file that contains `tensors`, for error messages.

    Raises:
        InputError: If a tensor is missing, unexpected, of another shape, or not finite.
    """
    expected = {name: list(leaf.shape) for name, leaf in flatten_dict(shapes, sep="/").items()}
    actual = {name: list(tensor.shape) for name, tensor in tensors.items()}
    for name in sorted(expected | actual):
        require(
            actual.get(name) == expected.get(name),
            f"{path} does not fit the model's config: {name} is {actual.get(name, 'missing')}, "
            f"and should be {expected.get(name, 'absent')}.",
        )
        require(bool(np.isfinite(tensors[name]).all()), f"{path} is corrupt: {name} is not finite.")
    return unflatten_dict(tensors, sep="/")


def _strip_directories(config: Any) -> Any:
    """Return `config` with each path field reduced to its last component."""
    changes = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            changes[field.name] = _strip_directories(value)
        elif field.metadata.get("is_path"):
            changes[field.name] = Path(value).name
    return dataclasses.replace(config, **changes)


class Exportable(abc.ABC):
    """A mixin that gives a model the method `export`."""

    step: int

    def export(self, path: PathLike) -> Path:
        """Write the model to one file, and return the file's path.

        Args:
            path: The output file, whose suffix selects the format: `.safetensors` for `load`,
                `.stablehlo` for a serialized JAX function, or `.pt` or `.pth` for the upstream
                PyTorch code.

        Raises:
            InputError: If `path` has another suffix.
        """
        path = prepare_output_path(path, EXPORT_SUFFIXES)
        if path.suffix.lower() in stablehlo.SUFFIXES:
            return stablehlo.write_function(path, *self._get_export_function())
        if path.suffix.lower() in pytorch_writer.SUFFIXES:
            return pytorch_writer.write_torch_file(path, self._to_pytorch_checkpoint())
        return _write_tensors(path, *self._get_config_and_variables(), self.step)

    @abc.abstractmethod
    def _get_config_and_variables(self) -> tuple[Any, Variables]:
        """Return the config and the variables to store in a safetensors file."""

    @abc.abstractmethod
    def _get_export_function(self) -> tuple[Callable[[Variables, Any], Any], Variables, Any]:
        """Return `function(variables, batch)`, its variables, and a batch of one example."""

    @abc.abstractmethod
    def _to_pytorch_checkpoint(self) -> Any:
        """Return the object that the upstream code would pass to `torch.save`."""


def _write_tensors(path: Path, config: Any, variables: Variables, step: int) -> Path:
    """Write a safetensors file. Exports are shared, so its config omits local directories."""
    header = formats.format_header(_strip_directories(config), step=step)
    tensors = flatten_dict(jax.tree.map(lambda x: np.array(x, order="C"), variables), sep="/")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(tensors, {formats.FORMAT: header}))
    return path
