"""Loads upstream or user weights into a network, validating them and folding batch norms."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from eval.networks import download
from gan_core.checkpoint.pytorch_reader import Tensor, is_torch_file, read_state_dict
from gan_core.errors import InputError, add_error_context, require
from gan_core.runtime import batched_apply
from gan_core.storage.paths import PathLike, fetch_to_local
from gan_core.types import Variables

Weights = PathLike | Sequence[PathLike] | None  # None selects the upstream weights
StateDict = dict[str, Any]  # arrays or lazily read tensors, by upstream key


class WeightFiles(NamedTuple):
    """The merged contents of a network's weight files, and their provenance."""

    state: StateDict
    files: dict[Path, str]  # the SHA-256 of each file
    is_published: bool | None  # None if upstream publishes no checksum


def read_state(path: Path) -> StateDict:
    """Open a PyTorch state dict or a safetensors file, whose tensors are read lazily.

    Raises:
        InputError: The file is truncated, or has neither format.
    """
    if is_torch_file(path):
        state = read_state_dict(path)
        require(bool(state), f"{path} does not contain a state dict.")
        return state
    try:
        file = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated, or is not a .pth or .safetensors file ({error})."
        ) from None
    shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return {key: Tensor(shapes[key], functools.partial(file.get_tensor, key)) for key in shapes}


def read_weights(
    sources: Sequence[download.WeightSource], weights: Weights, prefixes: Sequence[str] = ("",)
) -> WeightFiles:
    """Read a network's weight files, downloading them if necessary.

    Args:
        sources: The upstream files, which are used if `weights` is None.
        weights: The user's files: one per source, or a single merged file.
        prefixes: Is prepended to the keys of each file. A merged file must already have them.

    Raises:
        WeightsUnavailableError: An upstream file could not be downloaded.
        InputError: A file is missing or unreadable, or the number of files is wrong.
    """
    if weights is None:
        files = [download.fetch_weights(source, read_state) for source in sources]
    else:
        user_paths = [weights] if isinstance(weights, str | os.PathLike) else weights
        paths = [fetch_to_local(path) for path in user_paths]
        require(
            len(paths) in (1, len(sources)),
            f"This network has {len(sources)} weight file(s), but got {len(paths)}.",
        )
        for path in paths:
            require(path.is_file(), f"{path} is not a weight file: there is no such file.")
        files = [(path, download.compute_sha256(path)) for path in paths]
    state: StateDict = {}
    for (path, _), prefix in zip(files, prefixes if len(files) > 1 else [""], strict=True):
        state |= {
            prefix + key.removeprefix("module."): tensor for key, tensor in read_state(path).items()
        }
    has_checksums = all(source.sha256 for source in sources)
    is_published = files[0][1].startswith(sources[0].sha256) if has_checksums else None
    return WeightFiles(state, dict(files), is_published)


class PretrainedNetwork:
    """A Linen module with its variables, replicated on the local devices.

    Args:
        name: The network's name in protocols and error messages.
        module: Takes RGB images. Its layer names are the keys of the state dict.
        weight_files: The weights, in PyTorch's layout.
        norm_epsilon: The epsilon of the batch norms that are folded into convolutions.

    Raises:
        InputError: A tensor is missing, has the wrong shape, or is not finite.
    """

    has_branches = False  # whether it has many small branches that CPU cores can run in parallel

    def __init__(
        self, name: str, module: nn.Module, weight_files: WeightFiles, norm_epsilon: float = 1e-5
    ) -> None:
        self.name, self.module = name, module
        input_spec = jax.ShapeDtypeStruct((1, 224, 224, 3), np.float32)
        shapes = jax.eval_shape(module.init, jax.random.key(0), input_spec)
        files = " with ".join(map(str, weight_files.files))
        with add_error_context(f"{files} does not contain the weights of {name}:"):
            variables = _convert_state_dict(weight_files.state, shapes, norm_epsilon)
        self.variables = batched_apply.replicate_on_local_devices(variables)
        self.sharding = jax.tree.leaves(self.variables)[0].sharding
        self.protocol = {
            "network": name,
            "weights_sha256": "+".join(weight_files.files.values()),
            "weights_are_published": weight_files.is_published,
            "precision": "float32",
        }

    def apply_in_chunks(
        self,
        function: Callable[..., Any],
        batch: Any,
        activation_size: int,
        *static_args: Any,
        **options: Any,
    ) -> Any:
        """Compute `function(module, *static_args, variables, chunk)` over `batch`, in float32.

        Args:
            function: Is jitted, and must treat examples independently.
            batch: A pytree of arrays with a common leading axis.
            activation_size: Roughly, the element count of one example's largest feature map. It
                determines the chunk size.
            *static_args: Hashable arguments of `function`.
            **options: Are passed to `batched_apply.apply_in_chunks`.
        """
        is_single = len(jax.tree.leaves(batch)[0]) == 1
        chunk_size = (
            1 if is_single else batched_apply.compute_chunk_size(activation_size, on_cpu=2**22)
        )
        with jax.default_matmul_precision("highest"):
            return batched_apply.apply_in_chunks(
                function,
                (self.module, *static_args),
                self.variables,
                batch,
                chunk_size,
                overlap=self.has_branches,
                **options,
            )


def apply_module(module: nn.Module, variables: Variables, images: Any) -> Any:
    """Run the forward pass, in the form that `PretrainedNetwork.apply_in_chunks` calls."""
    return module.apply(variables, images)


def format_stacked_name(name: str, start: int, stop: int) -> str:
    """Name a scanned module that stacks layers `start` to `stop - 1` along a leading axis."""
    return f"{name}[{start}:{stop}]"


def _get_norm_name(conv_name: str) -> str:
    """Return the batch norm after a convolution: `bn2` for `conv2`, or `5` for `4`."""
    path, dot, name = conv_name.rpartition(".")
    return path + dot + (str(int(name) + 1) if name.isdecimal() else re.sub("^conv", "bn", name))


def _convert_state_dict(state: Mapping[str, Any], shapes: Variables, epsilon: float) -> Variables:
    """Convert a PyTorch state dict to Flax variables with `shapes`, folding batch norms."""

    def read_tensor(key: str, *shape: int) -> np.ndarray:
        require(key in state, f"it lacks {key}.")
        actual_shape = list(state[key].shape)
        require(
            actual_shape == list(shape), f"{key} is {actual_shape}, but should be {list(shape)}."
        )
        values = np.asarray(state[key], np.float32)
        require(bool(np.isfinite(values).all()), f"{key} is not finite.")
        return values

    def read_convolution(layer: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if match := re.fullmatch(r"(.*)\[(\d+):(\d+)](.*)", layer):
            numbers = range(int(match[2]), int(match[3]))
            layer_params = (
                read_convolution(f"{match[1]}{number}{match[4]}", shape[1:]) for number in numbers
            )
            kernels, biases = zip(*layer_params, strict=True)
            return np.stack(kernels), np.stack(biases)
        *kernel_size, input_channels, output_channels = shape
        kernel = read_tensor(f"{layer}.weight", output_channels, input_channels, *kernel_size)
        kernel = kernel.transpose(*range(2, kernel.ndim), 1, 0)
        norm = _get_norm_name(layer)
        if f"{layer}.bias" in state or f"{norm}.running_var" not in state:
            return kernel, read_tensor(f"{layer}.bias", output_channels)
        names = ("weight", "bias", "running_mean", "running_var")
        weight, shift, mean, variance = (
            read_tensor(f"{norm}.{name}", output_channels) for name in names
        )
        gain = weight / np.sqrt(variance + np.float32(epsilon))
        return kernel * gain, shift - mean * gain

    params: dict[tuple[str, ...], np.ndarray] = {}
    expected = flatten_dict(shapes["params"])
    for path, spec in expected.items():
        layer, leaf = ".".join(path[:-1]), path[-1]
        if leaf == "kernel":
            kernel, bias = read_convolution(layer, spec.shape)
            params[*path[:-1], "bias"] = bias
            params[path] = np.ascontiguousarray(kernel)
        elif (*path[:-1], "kernel") not in expected:  # A bias is read with its kernel.
            key = f"{layer}.{'weight' if leaf == 'scale' else leaf}".lstrip(".")
            params[path] = read_tensor(key, *spec.shape)
    return {"params": unflatten_dict(params)}
