"""The outputs of `render`: their container, and their selection on the device."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from gan_core import output_dtypes
from gan_core.config.schema import check_choice
from gan_core.errors import require
from gan_core.runtime import batched_apply

OutputNames = Iterable[str] | str
RgbOutput = Shaped[np.ndarray, "count size size 3"]
DeviceRgb = Float[Array, "batch size size 3"]
DeviceMask = Float[Array, "batch size size 1"]


@jax.tree_util.register_pytree_with_keys_class
class Rendering:
    """An immutable pytree with the requested outputs of `render` as its attributes.

    They are float32 in [0, 1] or uint8. Reading any other output raises `AttributeError`.
    """

    image: RgbOutput
    mask: Shaped[np.ndarray, "count size size 1"]
    foreground: RgbOutput
    background: RgbOutput
    initial_foreground: RgbOutput  # GIRAFFE HD: before refinement in the background's style
    residual_foreground: RgbOutput  # GIRAFFE HD: the refinement's change, with 0.5 for none
    alpha: Shaped[np.ndarray, "count objects rays rays"]  # GIRAFFE: each object's opacity
    cutout: Shaped[np.ndarray, "count size size 4"]  # RGBA: the foreground and the mask
    on_white: RgbOutput  # the foreground composited over white

    def __init__(self, **outputs: Any) -> None:
        vars(self).update(outputs)

    def __getattr__(self, name: str) -> np.ndarray:
        is_output = name in Rendering.__annotations__
        hint = f" Request it with render(scene, outputs=[{name!r}])." if is_output else ""
        raise AttributeError(f"This rendering has no {name!r}, only {list(vars(self))}.{hint}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"Rendering({fields})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        names = tuple(sorted(vars(self)))
        return [(jax.tree_util.GetAttrKey(name), vars(self)[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: Iterable[Any]) -> "Rendering":
        return cls(**dict(zip(names, arrays, strict=True)))


@batched_apply.compile_on_accelerator
def _stack_cutout(foreground: DeviceRgb, mask: DeviceMask) -> Float[Array, "batch size size 4"]:
    return mask.__array_namespace__().concatenate([foreground, mask], axis=-1)


@batched_apply.compile_on_accelerator
def _composite_on_white(foreground: DeviceRgb, mask: DeviceMask) -> DeviceRgb:
    return mask * foreground + (1 - mask)


DERIVED_OUTPUTS = {"cutout": _stack_cutout, "on_white": _composite_on_white}


@dataclasses.dataclass(frozen=True)
class OutputRequest:
    """The outputs to copy to the host, and their dtype."""

    names: tuple[str, ...]
    dtype: np.dtype

    @classmethod
    def parse(
        cls, outputs: OutputNames | None, dtype: DTypeLike, generator_outputs: Sequence[str]
    ) -> "OutputRequest":
        """Validate the keywords of `render`. `outputs=None` selects all `generator_outputs`.

        Raises:
            InputError: `outputs` is empty or has an unknown name, or `dtype` is unsupported.
        """
        if outputs is None:
            outputs = generator_outputs
        is_collection = isinstance(outputs, Iterable) and not isinstance(outputs, str)
        names = tuple(dict.fromkeys(map(str, outputs if is_collection else [outputs])))
        require(len(names) > 0, "outputs is empty. Name at least one, as in outputs=['image'].")
        for name in names:
            check_choice("outputs", name, (*generator_outputs, *DERIVED_OUTPUTS))
        return cls(names, output_dtypes.parse_dtype(dtype))

    def select(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Derive and convert the requested outputs from one chunk's float32 device `arrays`."""

        def get_output(name: str) -> Array:
            if name in DERIVED_OUTPUTS:
                return DERIVED_OUTPUTS[name](arrays["foreground"], arrays["mask"])
            return arrays[name]

        selected = {name: get_output(name) for name in self.names}
        return output_dtypes.convert_outputs(selected, self.dtype)
