"""A cache of GIRAFFE HD's initial foreground and background, carried from chunk to chunk.

Each entry is rendered again only if one of its inputs has changed. The check is a `lax.cond` inside
one compiled program, so a cache hit and a cache miss give bitwise identical images.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from gan_core.types import Variables
from giraffe_hd_jax.hd.generator import Background, Generator, GeneratorOutput, InitialForeground
from giraffe_hd_jax.scene.config import GiraffeHdConfig
from giraffe_hd_jax.scene.scene import OBJECT_FIELDS, Scene

CacheKey = Float[Array, "batch values"]  # All inputs of an entry, concatenated per example.


class CacheEntry(NamedTuple):
    """A rendered value, and the inputs from which it was rendered."""

    inputs: CacheKey
    value: Any


class RenderCache(NamedTuple):
    """The entries of the most recent chunk."""

    initial_foreground: CacheEntry
    background: CacheEntry


def _compute_cache_keys(
    config: GiraffeHdConfig, scene: Scene, inject_index: Int[ArrayLike, ""]
) -> tuple[CacheKey, CacheKey]:
    """Return the cache keys of the initial foreground and of the background."""
    fields = scene.arrays()
    xp = scene.shape.__array_namespace__()
    foreground_inputs = [
        value for name, value in fields.items() if not name.startswith("background_")
    ]
    foreground_inputs.append(xp.full(len(scene), inject_index, np.float32))
    background_inputs = [value for name, value in fields.items() if name not in OBJECT_FIELDS]
    if config.generator.position_sharing:
        background_inputs.append(scene.translation[:, 2])
    return xp.column_stack(foreground_inputs), xp.column_stack(background_inputs)


def create_empty_cache(config: GiraffeHdConfig, scene: Scene, batch_size: int) -> RenderCache:
    """Create a cache for `batch_size` examples like those of `scene`.

    Its keys are NaN, so the first lookup always misses.
    """
    generator_config, size = config.generator, config.image_size

    def create_zeros(side: int, channels: int, dtype: str = "float32") -> Any:
        return np.zeros((batch_size, side, side, channels), jnp.dtype(dtype))

    def create_entry(example_key: CacheKey, value: Any) -> CacheEntry:
        nan_key: Any = np.full((batch_size, example_key.shape[1]), np.nan, example_key.dtype)
        return CacheEntry(nan_key, value)

    initial_foreground = InitialForeground(
        image=create_zeros(size, 3 if generator_config.mask_from == "refine" else 4),
        hidden=create_zeros(size, config.renderer_channels[-1], config.precision),
        opacity=create_zeros(generator_config.feature_size, 1),
    )
    background = Background(
        image=create_zeros(size, 3),
        style=create_zeros(1, generator_config.background_code_size)[:, 0, 0],
    )
    foreground_key, background_key = _compute_cache_keys(config, scene[0], 0)
    return RenderCache(
        create_entry(foreground_key, initial_foreground), create_entry(background_key, background)
    )


def _update_entry(entry: CacheEntry, inputs: CacheKey, render_fn: Callable[[], Any]) -> CacheEntry:
    is_hit = (inputs == entry.inputs).all()
    return CacheEntry(inputs, jax.lax.cond(is_hit, lambda: entry.value, render_fn))


def render_with_cache(
    config: GiraffeHdConfig,
    window: int,
    variables: Variables,
    scene: Scene,
    inject_index: Int[ArrayLike, ""],
    cache: RenderCache,
) -> tuple[GeneratorOutput, RenderCache]:
    """Render one chunk of scenes, and return the output with the updated cache.

    An entry is reused only if its inputs are unchanged for every example in the chunk.
    """

    def bind_generator() -> Generator:
        return Generator(config).bind(variables)

    foreground_key, background_key = _compute_cache_keys(config, scene, inject_index)
    background = _update_entry(
        cache.background, background_key, lambda: bind_generator().render_background(scene)
    )
    initial_foreground = _update_entry(
        cache.initial_foreground,
        foreground_key,
        lambda: bind_generator().render_initial_foreground(scene, inject_index, window),
    )
    output = bind_generator().composite(initial_foreground.value, background.value)
    return output, RenderCache(initial_foreground, background)
