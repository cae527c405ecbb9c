"""The inference API of a trained GIRAFFE HD."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from gan_core.errors import require
from gan_core.runtime import batched_apply, jax_setup
from gan_core.types import Variables
from giraffe_hd_jax.common.base_model import SAMPLE_BLOCK_SIZE, BaseModel
from giraffe_hd_jax.common.outputs import OutputNames, OutputRequest, Rendering
from giraffe_hd_jax.hd import pytorch_export, render_cache
from giraffe_hd_jax.hd.generator import Generator, GeneratorOutput
from giraffe_hd_jax.scene.config import GiraffeHdConfig
from giraffe_hd_jax.scene.scene import Scene, sample_scenes


class Model(BaseModel[GiraffeHdConfig]):
    """A trained GIRAFFE HD generator. Create one with `giraffe_hd_jax.load`."""

    title = "GIRAFFE HD"
    layers = (
        "image",
        "background",
        "initial_foreground",
        "residual_foreground",
        "foreground",
        "mask",
    )
    has_object_axis = False
    network = Generator

    def render(
        self,
        scene: Scene,
        *,
        outputs: OutputNames | None = None,
        dtype: DTypeLike = np.float32,
        inject_index: int | None = None,
    ) -> Rendering:
        """Render one image per example of `scene`.

        Args:
            scene: A batch of any size, such as `sample` returns.
            outputs: The outputs to copy to the host: names in `layers`, "cutout" or "on_white".
                The default is all of `layers`. The choice affects no output's values.
            dtype: `np.float32` for values in [0, 1], or `np.uint8` to round them on the device.
            inject_index: The first style index that takes the appearance latent.

        Returns:
            NumPy arrays [count, size, size, channels], where
            image = mask · foreground + (1 − mask) · background.

        Raises:
            InputError: `scene` does not match the model, or a keyword has an invalid value.
        """
        request = OutputRequest.parse(outputs, dtype, self.layers)
        config = self.settings
        index = config.inject_index if inject_index is None else inject_index
        require(
            index in range(config.style_count + 1),
            f"inject_index={index!r} must be from 0 to {config.style_count}.",
        )
        scene = self.validate_scene(scene)
        shared_args = (self._get_render_variables(scene), int(index))

        def render_window(window: int, batch: Scene) -> dict[str, np.ndarray]:
            # The scan consumes the cache, so pop it. A concurrent thread starts with an empty one.
            cache = vars(self).pop("_render_cache", None)
            if cache is None:
                cache = render_cache.create_empty_cache(config, batch, self.group)
            arrays, self._render_cache = batched_apply.scan_in_chunks(
                _render_chunk,
                (config, window),
                shared_args,
                batch,
                self.chunk_size,
                cache,
                postprocess=request.select,
            )
            return arrays

        return Rendering(**self._map_by_window(render_window, scene, scene.scale))

    @staticmethod
    def draw(
        config: GiraffeHdConfig, variables: Variables, scene: Scene, window: int | None = None
    ) -> dict[str, Array]:
        """Render all of `layers` in [0, 1] as a pure function, without validation or caching."""
        if scene.truncation is not None and "mean_styles" not in variables:
            variables = {**variables, "mean_styles": _compute_mean_styles(config, variables)}
        with jax_setup.set_matmul_precision(config.precision):
            generator = Generator(config).bind(variables)
            return _to_unit_range(generator(scene, config.inject_index, window=window))

    def _to_pytorch_checkpoint(self) -> dict[str, Any]:
        return pytorch_export.create_checkpoint(self.settings, self.variables, self.step)

    @property
    def _largest_activation_size(self) -> int:
        return self.settings.image_size**2 * self.settings.renderer_channels[-1]

    def _sample_block(self, key: PRNGKeyArray) -> Scene:
        return _sample_scenes(self.settings, key, SAMPLE_BLOCK_SIZE)

    def _get_render_variables(self, scene: Scene) -> Variables:
        """Return the variables with a "mean_styles" collection.

        The mean styles require a compilation and only affect truncated examples, so zeros replace
        them if no example is truncated.
        """
        is_truncated = np.any(scene.truncation != 1)
        styles = self._mean_styles if is_truncated else self._zero_styles
        return self.variables | {"mean_styles": styles}

    @functools.cached_property
    def _zero_styles(self) -> Variables:
        shapes = _compute_mean_styles.eval_shape(self.settings, self.variables)
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return batched_apply.replicate_on_local_devices(zeros)

    @functools.cached_property
    def _mean_styles(self) -> Variables:
        return _compute_mean_styles(self.settings, self.variables)


_sample_scenes = jax.jit(sample_scenes, static_argnums=(0, 2))


@functools.partial(jax.jit, static_argnums=0)
def _compute_mean_styles(config: GiraffeHdConfig, variables: Variables) -> Variables:
    with jax_setup.set_matmul_precision(config.precision):
        return Generator(config).bind(variables).compute_mean_styles()


def _render_chunk(
    config: GiraffeHdConfig,
    window: int,
    shared_args: tuple[Variables, int],
    scene: Scene,
    cache: render_cache.RenderCache,
) -> tuple[dict[str, Array], render_cache.RenderCache]:
    variables, inject_index = shared_args
    with jax_setup.set_matmul_precision(config.precision):
        output, cache = render_cache.render_with_cache(
            config, window, variables, scene, inject_index, cache
        )
    return _to_unit_range(output), cache


def _to_unit_range(output: GeneratorOutput) -> dict[str, Array]:
    """Map every output of the generator to [0, 1]."""
    images = output._asdict()
    mask = images.pop("mask")
    for name in ("initial_foreground", "residual_foreground"):
        images[name] = jnp.tanh(images[name])
    rescaled = {name: jnp.clip(image / 2 + 0.5, 0, 1) for name, image in images.items()}
    return {"mask": mask} | rescaled
