"""Lazy scene sequences and streamed rendering, so that any number of images fits in memory."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from gan_core import media
from gan_core.runtime import batched_apply
from gan_core.types import Uint8Images
from giraffe_hd_jax.common.base_model import BaseModel
from giraffe_hd_jax.common.outputs import Rendering
from giraffe_hd_jax.geometry.depth import render_shaded_depth_maps
from giraffe_hd_jax.scene.scene import Scene, concatenate_scenes


@dataclasses.dataclass(frozen=True)
class LazyScenes:
    """A range of scenes that are created on demand.

    Attributes:
        make: Returns a batch of scenes, given its first index and its size.
        count: The number of scenes.
        first: The index of the first scene.
        prefix: The text before a scene's index in its caption.
    """

    make: Callable[[int, int], Scene]
    count: int
    first: int = 0
    prefix: str = ""

    @classmethod
    def from_scene(cls, scene: Scene) -> "LazyScenes":
        """Wrap an existing batch of scenes."""
        return cls(lambda first, count: scene[first : first + count], len(scene))

    @property
    def indices(self) -> range:
        """The indices of all scenes."""
        return range(self.first, self.first + self.count)

    def iter_batches(self, batch_size: int) -> Iterator[Scene]:
        """Yield the scenes in order, in batches of at most `batch_size`."""
        for start in range(0, self.count, batch_size):
            indices = self.indices[start : start + batch_size]
            yield self.make(indices.start, len(indices))


def compute_render_order(
    scene_count: int, variant_count: int, group_size: int
) -> Int[np.ndarray, " count"]:
    """Return a permutation of scene variants that maximizes render cache hits.

    The unpermuted batch has variant 0 of all scenes, then variant 1, and so on. The permutation
    visits all variants of `group_size` scenes consecutively, so that their shared intermediate
    outputs are rendered once.
    """
    group_indices = np.arange(variant_count * scene_count) % scene_count // group_size
    return np.argsort(group_indices, kind="stable")


def iter_rendered_images(
    model: BaseModel, scenes: Iterable[Scene], layers: Sequence[str], **options: Any
) -> Iterator[Uint8Images]:
    """Render `scenes` batch by batch, and yield each example's `layers`.

    Args:
        model: Renders the scenes.
        scenes: Batches of any size.
        layers: Outputs of `model.render`, "depth_map", or "object_N" for the opacity of object N.
        **options: Other keywords of `model.render`.

    Yields:
        One uint8 array per example, with shape [layers, size, size, channels].
    """
    outputs = [_get_source_output(name) for name in layers]
    for batch in _iter_full_batches(scenes):
        rendering = model.render(batch, outputs=outputs, dtype=np.uint8, **options)
        images = [media.to_uint8(_compute_layer(model, batch, rendering, name)) for name in layers]
        yield from np.stack(images, axis=1)


def _get_source_output(layer: str) -> str:
    """Return the output of `render` from which `layer` is computed."""
    if layer == "depth_map":
        return "mask"
    return "alpha" if layer.startswith("object_") else layer


def _compute_layer(model: BaseModel, scene: Scene, rendering: Rendering, name: str) -> np.ndarray:
    source = getattr(rendering, _get_source_output(name))
    if name == "depth_map":
        return render_shaded_depth_maps(model, scene, source / np.float32(255))
    if name.startswith("object_"):
        alpha = source[:, int(name.removeprefix("object_")), ..., None]
        return media.enlarge(alpha, model.settings.image_size // alpha.shape[1])
    return source


def _iter_full_batches(scenes: Iterable[Scene]) -> Iterator[Scene]:
    """Rebatch `scenes` to the streaming batch size. Only the last batch may be smaller."""
    remainder: Scene | None = None
    batch_size = batched_apply.get_stream_batch_size()
    for scene in scenes:
        if remainder is not None:
            scene = concatenate_scenes([remainder, scene])
        end = len(scene) - len(scene) % batch_size
        yield from (scene[start : start + batch_size] for start in range(0, end, batch_size))
        remainder = scene[end:]
    if remainder:
        yield remainder
