"""The base class of trained GIRAFFE and GIRAFFE HD models: sampling, validation and export."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from gan_core.checkpoint.model_io import Exportable
from gan_core.config.schema import check_integer, check_sample_range
from gan_core.errors import require
from gan_core.runtime import batched_apply, jax_setup
from gan_core.types import Variables
from giraffe_hd_jax.common.outputs import OutputNames, Rendering
from giraffe_hd_jax.rendering import volume
from giraffe_hd_jax.scene.config import MAX_OBJECTS, Prior, SceneModelConfig
from giraffe_hd_jax.scene.scene import OBJECT_FIELDS, Scene

Masks = Float[np.ndarray, "count size size 1"]
SAMPLE_BLOCK_SIZE = 256
POINT_BLOCK_SIZE = 4096


class BaseModel[S: SceneModelConfig](Exportable):
    """A trained generator that samples and renders scenes.

    Attributes:
        settings: The config that the model was trained with.
        variables: The generator's Linen variables, replicated on the local devices.
        step: The training step of `variables`.
    """

    title: ClassVar[str]
    layers: ClassVar[tuple[str, ...]]  # the names of the image outputs of `render`
    has_object_axis: ClassVar[bool]
    network: ClassVar[type[nn.Module]]

    def __init__(self, settings: S, variables: Variables, step: int = 0) -> None:
        self.settings = settings
        self.variables = batched_apply.replicate_on_local_devices(variables)
        self.step = step

    def __repr__(self) -> str:
        return f"<{self.title}, {self.settings.image_size} pixels, step {self.step}>"

    @property
    def prior(self) -> Prior:
        """The pose and camera ranges that the model was trained on."""
        return self.settings.prior

    @property
    def chunk_size(self) -> int:
        """The number of examples that one device renders at once."""
        return batched_apply.compute_chunk_size(self._largest_activation_size, on_cpu=2**20)

    @property
    def group(self) -> int:
        """The number of examples that all local devices together render at once."""
        return self.chunk_size * jax.local_device_count()

    def sample(self, seed: int = 0, count: int = 1, *, first: int = 0) -> Scene:
        """Sample scenes from the training prior.

        Args:
            seed: Selects an infinite, reproducible sequence of scenes.
            count: The number of scenes.
            first: The index in that sequence of the first scene.

        Returns:
            A `Scene` of NumPy arrays with batch size `count`.

        Raises:
            InputError: `seed`, `count` or `first` is out of range.
        """
        return sample_in_blocks(self._sample_block, seed, count, first)

    @abc.abstractmethod
    def render(
        self, scene: Scene, *, outputs: OutputNames | None = None, dtype: DTypeLike = np.float32
    ) -> Rendering:
        """Render one image per example of `scene`, and copy `outputs` to the host as `dtype`."""

    @staticmethod
    @abc.abstractmethod
    def draw(
        config: S, variables: Variables, scene: Scene, window: int | None = None
    ) -> dict[str, Array]:
        """Compute the outputs of `render` as a pure function, without validating `scene`.

        `window` is the number of samples per ray at an object's box. The default is sufficient for
        the prior's largest box.
        """

    def density(self, scene: Scene, points: Float[np.ndarray, "*points 3"]) -> np.ndarray:
        """Return the volume density of one scene's objects at world-space `points`.

        Returns:
            The density per unit length, with shape `points.shape[:-1]`.

        Raises:
            InputError: `scene` is invalid for this model, or its batch size is not 1.
        """
        scene = self.validate_single_scene(scene)
        flat_points = np.asarray(points, np.float32).reshape(-1, 3)
        padding = -len(flat_points) % POINT_BLOCK_SIZE
        blocks = np.pad(flat_points, ((0, padding), (0, 0))).reshape(-1, POINT_BLOCK_SIZE, 3)
        shared = (self._get_render_variables(scene), scene)
        static: Any = (self.network, self.settings)
        densities = batched_apply.apply_in_chunks(_query_density, static, shared, blocks, 1)
        return densities.ravel()[: len(flat_points)].reshape(np.shape(points)[:-1])

    def validate_scene(self, scene: Scene) -> Scene:
        """Validate `scene`, and return a NumPy copy with the optional fields filled in.

        Raises:
            InputError: A field's shape does not match this model, a value is not finite, or
                `scale` or `distance` is not positive.
        """
        require(isinstance(scene, Scene), "render takes a Scene, such as model.sample() returns.")
        scene = jax.tree.map(lambda value: np.array(value, np.float32), scene)
        require(
            (scene.objects is not None) == self.has_object_axis,
            f"{self.title} needs a scene {'with' if self.has_object_axis else 'without'} an object "
            "axis. A scene is valid only for the model that it was created for.",
        )
        if scene.objects is not None:
            check_integer("objects", scene.objects, minimum=1, maximum=MAX_OBJECTS)
        arrays = scene.arrays()
        for name, value in arrays.items():
            expected_shape = self._get_expected_shape(name, scene)
            require(
                value.shape == expected_shape,
                f"{name} has shape {value.shape}; this model needs {expected_shape}.",
            )
            require(bool(np.isfinite(value).all()), f"{name} must be finite.")
            if name in ("scale", "distance"):
                require(bool((value > 0).all()), f"{name} must be above 0.")
        return Scene(**arrays).replace(**arrays)

    def validate_single_scene(self, scene: Scene) -> Scene:
        """Validate `scene` as `checked` does, and also require a batch size of 1."""
        scene = self.validate_scene(scene)
        require(len(scene) == 1, f"Expected one scene, as in scene[0], but got {len(scene)}.")
        return scene

    @property
    @abc.abstractmethod
    def _largest_activation_size(self) -> int:
        """The number of elements per example in the generator's largest activation."""

    @abc.abstractmethod
    def _sample_block(self, key: PRNGKeyArray) -> Scene:
        """Sample `SAMPLE_BLOCK_SIZE` scenes."""

    def _get_render_variables(self, scene: Scene) -> Variables:
        return self.variables

    def _get_config_and_variables(self) -> tuple[S, Variables]:
        return self.settings, self.variables

    def _get_export_function(self) -> tuple[Callable[[Variables, Any], Any], Variables, Any]:
        # The window spans the entire ray, so that it covers a box of any size.
        window, scene = self.settings.generator.object_field.samples, self.sample()
        render_fn = functools.partial(self.draw, self.settings, window=window)
        variables = self._get_render_variables(scene.replace(truncation=0))
        return lambda weights, rows: render_fn(weights, Scene(**rows)), variables, scene.arrays()

    def _get_expected_shape(self, name: str, scene: Scene) -> tuple[int, ...]:
        config, is_object_field = self.settings.generator, name in OBJECT_FIELDS
        leading_ndim = 2 if is_object_field and self.has_object_axis else 1
        leading_shape = scene.shape.shape[:leading_ndim]
        if name.endswith(("shape", "appearance")):
            latent_size = config.code_size if is_object_field else config.background_code_size
            return (*leading_shape, latent_size)
        return (*leading_shape, 3) if name.endswith(("translation", "scale")) else leading_shape

    def _map_by_window(self, render_fn: Callable[[int, Any], Any], batch: Any, scales: Any) -> Any:
        """Call `render_fn(window, examples)` for each window length that the box `scales` need.

        `batch` and the result are pytrees, with their examples in the same order.
        """
        require(len(scales) > 0, "The scene has no rows.")
        windows = self._compute_windows(scales)
        groups = [np.flatnonzero(windows == window) for window in np.unique(windows)]
        results = [
            render_fn(int(windows[group[0]]), _select_examples(batch, group)) for group in groups
        ]
        if len(results) == 1:
            return results[0]
        concatenated = jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)
        return _select_examples(concatenated, np.concatenate(groups).argsort())

    def _compute_windows(
        self, scales: Float[np.ndarray, "count ... 3"]
    ) -> Int[np.ndarray, " count"]:
        """Return the prior's window length, doubled until it covers each example's boxes."""
        field = self.settings.generator.object_field
        prior_length = volume.compute_window_length(field, self.settings.prior.scale_max)
        min_lengths = np.array([volume.compute_window_length(field, scale) for scale in scales])
        doublings = np.ceil(np.log2(np.maximum(min_lengths / prior_length, 1))).astype(int)
        return np.minimum(prior_length << doublings, field.samples)


def _query_density(
    network: Any, config: SceneModelConfig, shared: tuple[Variables, Scene], points: Array
) -> Array:
    variables, scene = shared
    with jax_setup.set_matmul_precision(config.precision):
        return network(config).bind(variables).density(scene, points)


def sample_in_blocks(
    sample_fn: Callable[[PRNGKeyArray], Scene], seed: int, count: int, first: int
) -> Scene:
    """Return `count` scenes, starting at index `first` of the sequence that `seed` selects.

    `sample_fn` always returns `SAMPLE_BLOCK_SIZE` scenes, so every `count` uses the same compiled
    program.
    """
    check_sample_range(seed, count, first)
    first_block, offset = divmod(first, SAMPLE_BLOCK_SIZE)
    key = jax.random.key(seed)
    indices = range(first_block, (first + count - 1) // SAMPLE_BLOCK_SIZE + 1)
    blocks = [jax.device_get(sample_fn(jax.random.fold_in(key, index))) for index in indices]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[offset : offset + count], *blocks)


def _select_examples(tree: Any, indices: Int[np.ndarray, " count"]) -> Any:
    return jax.tree.map(lambda values: values[indices], tree)
