"""A trained generator, which generates images from label maps."""

import copy
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike

from ctrl_sis_jax.config.directions import DirectionConfig, get_inherited_values
from ctrl_sis_jax.config.gan import TITLES, GanConfig
from ctrl_sis_jax.data.size_limits import check_image_size
from ctrl_sis_jax.direction_set import Directions, Edits
from ctrl_sis_jax.networks.conditioning import create_conditioning
from ctrl_sis_jax.networks.generator import Generator, fold_normalization
from ctrl_sis_jax.pytorch import export_generator
from gan_core import output_dtypes
from gan_core.checkpoint.model_io import Exportable
from gan_core.config.classes import Classes
from gan_core.config.schema import check_sample_range, override_config
from gan_core.data.labels.class_matching import describe_renumbering
from gan_core.data.labels.label_reader import read_label_file, resize_label_map
from gan_core.data.labels.label_sources import LabelOptions, create_model_reader
from gan_core.errors import InputError, require
from gan_core.runtime import batched_apply, jax_setup
from gan_core.storage.paths import PathLike, as_path
from gan_core.types import FeatureMaps, LabelMap, Variables

Latents = Float[np.ndarray, "count z"]
ClassLatents = Float[np.ndarray, "count classes z"]
ClassName = str | int
GeneratedImages = Shaped[np.ndarray, "count height width 3"]  # float32 in [0, 1], or uint8


class Model(Exportable):
    """An OASIS, SPADE or SC-GAN generator for inference. `load` returns one.

    Attributes:
        settings: The generator's config.
        variables: The collections "params", "spectral" and "stats", as NumPy arrays.
        step: The training step at which the variables were saved.
        weights: The variables with their normalization folded in, on every local device.
        directions: The latent directions for edits, if the model has any.
        label_classes: The class list of the files that `read_labels` reads, if one was passed.
    """

    def __init__(self, settings: GanConfig, variables: Variables, step: int = 0) -> None:
        self.directions: Directions | None = None
        self.label_classes: Classes | None = None
        self.settings = settings
        self.variables = jax.device_get(variables)
        self.step = step
        self.weights = batched_apply.replicate_on_local_devices(fold_normalization(self.variables))

    def __repr__(self) -> str:
        height, width = self.settings.size
        count = len(self.classes.names)
        noise = f"z_dim {self.z_dim}" if self.z_dim else "no noise"
        noise += f", {self.directions.title} directions" if self.directions else ""
        return f"<{self.title}, {width}×{height}, {count} classes, {noise}, step {self.step}>"

    @property
    def title(self) -> str:
        """The display name of the architecture."""
        return TITLES[self.settings.model]

    @property
    def classes(self) -> Classes:
        """The classes on which the generator was trained."""
        return self.settings.classes

    @property
    def z_dim(self) -> int:
        """The latent dimension, or 0 for a generator without noise input."""
        return self.settings.generator.z_dim

    def read_labels(
        self, path: PathLike, *, snap_colours: bool = False, label_encoding: str = "auto"
    ) -> LabelMap:
        """Read a label map file, and resize it to the training size.

        The file's class list is the `classes` of `load`, else its dataset's, else the model's. It
        is matched to the model's classes by name.

        Args:
            path: An image or an .npy file.
            snap_colours: Whether a blended color gets the nearest class.
            label_encoding: "indices", "colors", or "auto" to infer which from the file.

        Returns:
            The model's class values, int32 [height, width].

        Raises:
            InputError: A pixel has no class of the model, or the encoding is ambiguous.
        """
        path = os.fspath(path)
        require(as_path(path).is_file(), f"The label map {path} does not exist.")
        options = LabelOptions(snap_colours=snap_colours, label_encoding=label_encoding)
        reader = create_model_reader(path, options, self.classes, self.label_classes)
        return resize_label_map(read_label_file(path, reader), self.settings.size)

    def sample(self, seed: int = 0, count: int = 1, *, first: int = 0) -> Latents:
        """Sample standard normal latents. Each depends only on `seed` and its index.

        Args:
            seed: The seed of an infinite sequence of latents.
            count: The number of latents.
            first: The index of the first latent in that sequence.

        Returns:
            The latents, float32 [count, z_dim].
        """
        check_sample_range(seed, count, first)
        rngs = (np.random.default_rng([seed, index]) for index in range(first, first + count))
        return np.stack([rng.standard_normal(self.z_dim, np.float32) for rng in rngs])

    def with_class_codes(
        self, z: ArrayLike, classes: Iterable[ClassName] | ClassName, codes: ArrayLike
    ) -> ClassLatents:
        """Return per-class latents that use `codes` for `classes`, and `z` for all others.

        Args:
            z: The base latents, [z_dim], [count, z_dim] or [count, classes, z_dim].
            classes: One or more class names or values.
            codes: The replacement latents, [count, z_dim]. A count of 1 is broadcast.

        Returns:
            The latents, float32 [count, classes, z_dim].

        Raises:
            InputError: The model has no noise input, or a class or a shape is invalid.
        """
        require(self.z_dim > 0, f"This {self.title} takes no noise, so it has no class latents.")
        names = [classes] if isinstance(classes, str | int | np.integer) else classes
        indices = [self.classes.index_of(name) for name in names]
        is_replaced = np.isin(range(self.classes.channels), indices)
        base, replacement = _broadcast_batch(z=self._to_noise(z), codes=self._to_noise(codes))
        return np.where(is_replaced[:, None], replacement, base)

    def require_directions(self) -> Directions:
        """Return `directions`, or raise `InputError` if the model has none."""
        if self.directions is None:
            raise InputError(
                f"This {self.title} has no directions to edit with. Find some with\n  python -m "
                "launch.main --config=configs/ctrl_sis.py --config.generator=MODEL"
            )
        return self.directions

    def with_directions(self, directions: Directions | None) -> "Model":
        """Return a shallow copy of the model with other directions, or with none.

        Raises:
            InputError: The directions have another class count, `z_dim` or class numbering.
        """
        if directions is not None:
            class_count, _, z_dim = directions.vectors.shape
            require(
                (class_count, z_dim) == (self.classes.channels, self.z_dim),
                f"The directions have class_count={class_count} and z_dim={z_dim}, but the "
                f"generator has class_count={self.classes.channels} and z_dim={self.z_dim}.",
            )
            if renumbering := describe_renumbering(self.classes, directions.settings.classes):
                raise InputError(
                    f"These directions are for other class ids: in the generator, {renumbering}."
                )
        model = copy.copy(self)
        model.directions = directions
        return model

    def edited(self, z: ArrayLike, edits: Edits) -> ClassLatents:
        """Return per-class latents in which the edited classes are shifted along their directions.

        Args:
            z: The unedited latents, [z_dim], [count, z_dim] or [count, classes, z_dim].
            edits: The edits, as for `generate`.

        Returns:
            The latents, float32 [count, classes, z_dim].

        Raises:
            InputError: The model has no directions, or `z` or an edit is invalid.
        """
        return self._to_noise(z) + self.require_directions().compute_shifts(edits)

    def generate(
        self,
        labels: ArrayLike,
        z: ArrayLike | None = None,
        edits: Edits | None = None,
        *,
        instances: ArrayLike | None = None,
        dtype: DTypeLike = np.float32,
    ) -> GeneratedImages:
        """Generate images at the size of the label maps. A single label map or `z` is broadcast.

        Args:
            labels: Integer class values, as in the label map files, [count, height, width].
            z: Latents per image [count, z_dim], per class [count, classes, z_dim] or per pixel
                [count, height, width, z_dim]. The default is `sample()`.
            edits: A direction index, or an index and a strength, for each edited class, as in
                `{"sky": 2, "road": (0, 1.5)}`.
            instances: Instance ids, [count, height, width], for a model that was trained with
                instance edges. By default the edges are computed from `labels`.
            dtype: `np.float32` for values in [0, 1], or `np.uint8` to round them on the device.

        Returns:
            RGB images, [count, height, width, 3].

        Raises:
            InputError: An argument has an invalid shape, dtype or value.
        """
        parsed_dtype = output_dtypes.parse_dtype(dtype)
        convert = functools.partial(output_dtypes.convert_outputs, dtype=parsed_dtype)
        inputs = self._prepare_inputs(labels, z, edits, instances)
        return self._run_generator(inputs, postprocess=convert)

    def generate_on_device(
        self, labels: ArrayLike, z: ArrayLike | None, *, instances: ArrayLike | None = None
    ) -> FeatureMaps:
        """As `generate`, but return one float32 JAX array, which must fit in device memory."""
        return self._run_generator(self._prepare_inputs(labels, z, None, instances), to_host=False)

    def _prepare_inputs(
        self,
        labels: ArrayLike,
        z: ArrayLike | None,
        edits: Edits | None,
        instances: ArrayLike | None,
    ) -> dict[str, np.ndarray]:
        """Validate the arguments of `generate`, and return the generator's inputs by name."""
        indices = self.classes.indices(_as_label_maps("labels", labels))
        size = indices.shape[1:]
        check_image_size(size)
        inputs = {"labels": indices, "z": self._to_noise(self.sample() if z is None else z, size)}
        if edits:
            inputs["z"] = self._apply_edits(inputs["z"], indices, edits)
        if self.settings.data.instance_edges:
            instance_maps = indices if instances is None else _as_label_maps("instances", instances)
            instance_size = instance_maps.shape[1:]
            require(
                instance_size == size,
                f"instances have size {list(instance_size)}, but labels have size {list(size)}.",
            )
            inputs["instances"] = instance_maps
        else:
            require(instances is None, f"This {self.title} was trained without instances.")
        return inputs

    def _get_config_and_variables(self) -> tuple[GanConfig | DirectionConfig, Variables]:
        directions, config = self.directions, self.settings
        if directions is None:
            return config, self.variables
        # `load` may have paired the directions with another generator or another precision.
        overrides = get_inherited_values(config) | {"precision": config.precision}
        search_config = override_config(directions.settings, overrides)
        return search_config, directions.to_variables(self.variables)

    def _get_export_function(self) -> tuple[Callable[[Variables, Any], Any], Variables, Any]:
        config, classes = self.settings, self.classes

        def generate(weights: Variables, inputs: dict[str, Any]) -> dict[str, FeatureMaps]:
            indices = jnp.clip(inputs["labels"], 0, len(classes.names))
            generator_inputs = {"z": jnp.zeros((1, 1, 0))} | inputs | {"labels": indices}
            image = _generate_images(config, classes.channels, weights, generator_inputs)
            # An exported function cannot raise, so invalid labels give NaN, not a plausible image.
            is_valid = jnp.isin(inputs["labels"], np.array(list(classes.indices_by_value))).all()
            return {"image": jnp.where(is_valid, image, jnp.nan)}

        example = dict.fromkeys(config.data.maps, np.zeros((1, *config.size), np.int32))
        if self.z_dim:
            example["z"] = self._to_noise(self.sample())
        return generate, self.weights, example

    def _to_pytorch_checkpoint(self) -> dict[str, np.ndarray]:
        return export_generator.to_state_dict(self.settings, self.variables, self.step)

    def _apply_edits(self, z: np.ndarray, indices: np.ndarray, edits: Edits) -> np.ndarray:
        """Add the shifts of `edits` to per-class or per-pixel latents."""
        shifts = self.require_directions().compute_shifts(edits)
        for name in edits:
            if self.classes.index_of(name) not in indices:
                message = f"No label map contains {name}, so its edit has no effect."
                warnings.warn(message, stacklevel=4)
        z, indices = _broadcast_batch(z=z, labels=indices)
        return z + (shifts[indices] if z.ndim == 4 else shifts)

    def _run_generator(self, inputs: dict[str, np.ndarray], **options: Any) -> Any:
        """Run the generator in chunks. `options` go to `batched_apply.apply_in_chunks`."""
        generator_config = self.settings.generator
        size = inputs["labels"].shape[1:]
        # The size must be divisible by the total upsampling factor, so pad now and crop afterward.
        divisor = 2**generator_config.upsampling_count
        padding = [(0, 0), *((0, -length % divisor) for length in size)]
        for name, array in inputs.items():
            is_spatial = name != "z" or array.ndim == 4
            if np.any(padding) and is_spatial:
                inputs[name] = np.pad(array, [*padding, (0, 0)][: array.ndim], "edge")
        inputs = dict(zip(inputs, _broadcast_batch(**inputs), strict=True))
        activation_size = math.prod(size) * max(generator_config.hidden, 4 * generator_config.width)
        chunk_size = batched_apply.compute_chunk_size(activation_size, on_cpu=2**21)
        # Config fields that do not affect the images must not trigger a recompilation.
        static_config = GanConfig(
            model=self.settings.model, precision=self.settings.precision, generator=generator_config
        )
        static_args = (static_config, self.classes.channels)
        images = batched_apply.apply_in_chunks(
            _generate_images, static_args, self.weights, inputs, chunk_size, **options
        )
        return images[:, : size[0], : size[1]]

    def _to_noise(self, latents: ArrayLike, size: tuple[int, ...] | None = None) -> np.ndarray:
        """Validate `latents`, and return them per class, or per pixel if they have this `size`."""
        z = np.asarray(latents)
        class_count = self.classes.channels
        is_numeric = z.dtype.kind in "fiu" or "float" in z.dtype.name
        require(is_numeric, f"z must have a numeric dtype, not {z.dtype}.")
        z = np.atleast_2d(z.astype(np.float32))
        require(self.z_dim > 0 or z.size == 0, f"This {self.title} takes no noise. Omit z.")
        inner_shapes = [(), (class_count,), *([size] if size else [])]
        if z.shape[-1] != self.z_dim or z.shape[1:-1] not in inner_shapes or not len(z):
            expected = " or ".join(
                str(["count", *shape, self.z_dim]).replace("'", "") for shape in inner_shapes
            )
            raise InputError(f"z has shape {list(z.shape)}; this model needs {expected}.")
        require(bool(np.isfinite(z).all()), "z must be finite.")
        return np.broadcast_to(z[:, None], (len(z), class_count, self.z_dim)) if z.ndim == 2 else z


def _as_label_maps(name: str, value: ArrayLike) -> np.ndarray:
    """Validate the argument `name`, and return it as an array [count, height, width]."""
    try:
        maps = np.asarray(value)
    except ValueError:
        raise InputError(f"The maps of {name} must have one size.") from None
    require(
        maps.ndim in (2, 3) and maps.size > 0,
        f"{name} must have shape [count, height, width], not {list(maps.shape)}.",
    )
    require(maps.dtype.kind in "iub", f"{name} must have an integer dtype, not {maps.dtype}.")
    return maps.reshape(-1, *maps.shape[-2:])


def _broadcast_batch(**arrays: np.ndarray) -> list[np.ndarray]:
    """Broadcast the leading axes of `arrays`. An error message names each by its keyword."""
    batch_size = max(map(len, arrays.values()))
    sizes = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
    require(
        all(len(array) in (1, batch_size) for array in arrays.values()),
        f"The batch sizes differ: {sizes}.",
    )
    return [np.broadcast_to(array, (batch_size, *array.shape[1:])) for array in arrays.values()]


def _generate_images(
    config: GanConfig, class_count: int, weights: Variables, inputs: dict[str, Any]
) -> FeatureMaps:
    """Apply the generator, and map its images from [-1, 1] to [0, 1]."""
    with jax_setup.set_matmul_precision(config.precision):
        conditioning = create_conditioning(inputs, class_count, inputs["z"])
        output = Generator(config).bind(weights)(conditioning)
    return (output.image + 1) / 2
