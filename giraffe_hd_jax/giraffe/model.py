"""The inference API of a trained GIRAFFE."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from gan_core.config.schema import check_integer, check_seed
from gan_core.errors import InputError
from gan_core.runtime import batched_apply, jax_setup
from gan_core.types import Variables
from giraffe_hd_jax.common.base_model import SAMPLE_BLOCK_SIZE, BaseModel, sample_in_blocks
from giraffe_hd_jax.common.outputs import OutputNames, OutputRequest, Rendering
from giraffe_hd_jax.giraffe.config import GiraffeConfig
from giraffe_hd_jax.giraffe.generator import Generator
from giraffe_hd_jax.giraffe.prior import check_collision_free, sample_object_scenes
from giraffe_hd_jax.scene.config import MAX_OBJECTS, Prior
from giraffe_hd_jax.scene.scene import Scene

# The outputs of `Generator.render_components`.
COMPONENTS = ("foreground", "background", "mask", "alpha")


class LazyRendering(Rendering):
    """A rendering that computes its `COMPONENTS` on first access, as the image needs none."""

    __slots__ = ("_components_fn",)
    _components_fn: Callable[[], dict[str, np.ndarray]]

    def __init__(
        self, image: np.ndarray, components_fn: Callable[[], dict[str, np.ndarray]]
    ) -> None:
        super().__init__(image=image)
        object.__setattr__(self, "_components_fn", components_fn)

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in COMPONENTS:
            return super().__getattr__(name)
        vars(self).update(self._components_fn())
        return vars(self)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.image, self._components_fn)


class Model(BaseModel[GiraffeConfig]):
    """A trained GIRAFFE generator. Create one with `giraffe_hd_jax.load`."""

    title = "GIRAFFE"
    layers = ("image", "background", "foreground", "mask")
    has_object_axis = True
    network = Generator

    @functools.cached_property
    def prior(self) -> Prior:
        """The training prior. Stored positions, if any, determine its translation range."""
        if "prior" not in self.variables:
            return self.settings.prior
        positions = np.asarray(self.variables["prior"]["positions"]).reshape(-1, 3)
        low = tuple(positions.min(axis=0).tolist())
        high = tuple(positions.max(axis=0).tolist())
        return dataclasses.replace(self.settings.prior, translation_min=low, translation_max=high)

    def sample(
        self, seed: int = 0, count: int = 1, *, first: int = 0, objects: int | None = None
    ) -> Scene:
        """Sample scenes from the training prior.

        Args:
            seed: Selects an infinite, reproducible sequence of scenes.
            count: The number of scenes.
            first: The index of the first scene in that sequence.
            objects: The number of objects, all of which are present. By default the number is
                sampled as in training.

        Returns:
            A `Scene` of NumPy arrays, whose object fields have shape [count, objects, ...].

        Raises:
            InputError: An argument is out of range, or no collision-free positions were found.
        """
        if objects is not None:
            check_integer("objects", objects, minimum=1, maximum=MAX_OBJECTS)
        sample_block = functools.partial(self._sample_block, objects=objects)
        return check_collision_free(sample_in_blocks(sample_block, seed, count, first))

    def render(
        self,
        scene: Scene,
        *,
        outputs: OutputNames | None = None,
        dtype: DTypeLike = np.float32,
        noise_seed: int | None = None,
    ) -> Rendering:
        """Render one image per example of `scene`.

        Args:
            scene: A batch of any size, such as `sample` returns.
            outputs: The outputs to copy to the host: names in `layers`, "alpha", "cutout" or
                "on_white". By default the image is rendered now, and the others on first access.
            dtype: `np.float32` for values in [0, 1], or `np.uint8` to round them on the device.
            noise_seed: If given, adds training's stratified depths and density noise.

        Returns:
            NumPy arrays [count, size, size, channels]; `alpha` is [count, objects, rays, rays].

        Raises:
            InputError: `scene` does not match the model, or a keyword has an invalid value.
        """
        request = OutputRequest.parse(outputs, dtype, ("image", *COMPONENTS))
        scene = self.validate_scene(scene)
        keys = None
        if noise_seed is not None:
            check_seed(noise_seed)
            keys = np.asarray(jax.random.split(jax.random.PRNGKey(noise_seed), len(scene)))
        render_outputs = functools.partial(
            self._render_outputs, scene=scene, keys=keys, dtype=request.dtype
        )
        arrays = render_outputs(_render_image, ("image",)) if "image" in request.names else {}
        component_names = tuple(name for name in request.names if name != "image")
        if outputs is None:
            return LazyRendering(
                arrays["image"], lambda: render_outputs(_render_components, component_names)
            )
        components = render_outputs(_render_components, component_names) if component_names else {}
        return Rendering(**arrays, **components)

    @staticmethod
    def draw(
        config: GiraffeConfig, variables: Variables, scene: Scene, window: int | None = None
    ) -> dict[str, Array]:
        """Render the image and all `COMPONENTS` as a pure function, without validation."""
        args = (config, window, {"params": variables["params"]}, (scene, None))
        return _render_image(*args) | _render_components(*args)

    def _to_pytorch_checkpoint(self) -> NoReturn:
        raise InputError("GIRAFFE has no PyTorch export. Export it as .safetensors or .stablehlo.")

    @property
    def _largest_activation_size(self) -> int:
        config = self.settings
        field_config = config.generator.background_field
        return max(
            config.image_size**2 * config.renderer_channels[-1],
            config.generator.feature_size**2 * field_config.samples * field_config.width,
        )

    def _render_outputs(
        self,
        render_fn: Callable[..., dict[str, Array]],
        names: tuple[str, ...],
        scene: Scene,
        keys: np.ndarray | None,
        dtype: np.dtype,
    ) -> dict[str, np.ndarray]:
        """Apply `render_fn` to `scene` in chunks, and copy the outputs `names` to the host."""
        variables = {"params": self.variables["params"]}
        select_outputs = OutputRequest(names, dtype).select

        def render_window(window: int, batch: Any) -> Any:
            static_args = (self.settings, window)
            return batched_apply.apply_in_chunks(
                render_fn,
                static_args,
                variables,
                batch,
                self.chunk_size,
                postprocess=select_outputs,
            )

        return self._map_by_window(render_window, (scene, keys), scene.scale)

    def _sample_block(self, key: PRNGKeyArray, objects: int | None = None) -> Scene:
        config = self.settings
        positions = self.variables.get("prior", {}).get("positions")
        if objects is not None:
            if objects > config.objects.count:
                positions = None
            objects_config = dataclasses.replace(config.objects, count=objects, count_shares=())
            config = dataclasses.replace(config, objects=objects_config)
        if positions is not None:
            positions = positions[:, : config.objects.count]
        return _sample_scenes(config, key, SAMPLE_BLOCK_SIZE, positions)


_sample_scenes = jax.jit(sample_object_scenes, static_argnums=(0, 2))


def _apply_generator(
    method: str,
    config: GiraffeConfig,
    window: int | None,
    variables: Variables,
    batch: tuple[Scene, PRNGKeyArray | None],
) -> Any:
    def apply_method(scene: Scene, key: PRNGKeyArray | None) -> Any:
        return Generator(config).apply(variables, scene, window=window, key=key, method=method)

    scene, keys = batch
    with jax_setup.set_matmul_precision(config.precision):
        if keys is None:
            return apply_method(scene, None)
        # Each example has a separate key, so that its noise does not depend on the chunk.
        singleton_batches = jax.tree.map(lambda value: value[:, None], scene)
        outputs = jax.vmap(apply_method)(singleton_batches, keys)
        return jax.tree.map(lambda value: value[:, 0], outputs)


def _render_image(*args: Any) -> dict[str, Array]:
    return {"image": _apply_generator("__call__", *args)}


_render_components = functools.partial(_apply_generator, "render_components")
