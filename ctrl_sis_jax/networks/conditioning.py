"""The conditioning of the networks: noise, labels and instance edges."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from ctrl_sis_jax.networks.indexing import Indices
from gan_core.types import FeatureMaps

Noise = Float[Array, "batch #classes z"] | Float[Array, "batch height width z"]


class Conditioning(struct.PyTreeNode):
    """A compact form of the channels [noise, one-hot labels, edges], which `label_conv` convolves.

    Attributes:
        labels: The class index of each pixel.
        class_count: The number of one-hot channels.
        noise: One latent per example, per class or per pixel.
        edges: The instance edges.
    """

    labels: Indices
    class_count: int = struct.field(pytree_node=False)
    noise: Noise | None = None
    edges: Bool[Array, "batch height width"] | None = None

    @property
    def z_dim(self) -> int:
        return 0 if self.noise is None else self.noise.shape[-1]

    @property
    def channels(self) -> int:
        return self.z_dim + self.class_count + (self.edges is not None)

    @property
    def is_dense(self) -> bool:
        """Whether there is one latent per pixel."""
        return self.z_dim > 0 and np.ndim(self.noise) == 4  # type: ignore[arg-type]

    def downsample_nearest(self, height: int) -> "Conditioning":
        """Downsample to `height` by taking the top left pixel of each cell."""
        stride = self.labels.shape[1] // height
        labels, edges = jax.tree.map(lambda x: x[:, ::stride, ::stride], (self.labels, self.edges))
        noise = self.noise
        if noise is not None and self.is_dense:
            noise = noise[:, ::stride, ::stride]
        return Conditioning(labels, self.class_count, noise, edges)

    def average_pool(self, window: int = 2) -> FeatureMaps:
        """Return `average_pool_windows` of the dense channels, without forming them first."""
        taps = _extract_window_taps(self.labels, window, fill=-1)
        class_counts = sum(jax.nn.one_hot(tap, self.class_count) for tap in taps)
        class_fractions = class_counts / _compute_window_areas(self.labels, window)
        parts = [class_fractions]
        if self.noise is not None and self.is_dense:
            parts.insert(0, average_pool_windows(self.noise, window))
        elif self.noise is not None and self.z_dim:
            shape = (len(class_fractions), self.class_count, self.z_dim)
            latents = jnp.broadcast_to(self.noise, shape)
            parts.insert(0, jnp.einsum("bhwc,bcz->bhwz", class_fractions, latents))
        if self.edges is not None:
            parts.append(average_pool_windows(self.edges[..., None].astype(jnp.float32), window))
        return jnp.concatenate(parts, axis=-1)


def _extract_window_taps(x: Array, window: int, fill: int) -> list[Array]:
    """Return one slice per tap of a window with stride 2. A window of 3 pads the top and left."""
    height, width = x.shape[1:3]
    padding = [(0, 0), (window - 2, 0), (window - 2, 0)] + [(0, 0)] * (x.ndim - 3)
    x = jnp.pad(x, padding, constant_values=fill)
    return [x[:, i : i + height : 2, j : j + width : 2] for i, j in np.ndindex(window, window)]


def _compute_window_areas(x: Array, window: int) -> Float[np.ndarray, "1 height width 1"]:
    """Return the number of pixels in each window, excluding the padding."""
    rows, columns = (np.minimum(2 + 2 * np.arange(length // 2), window) for length in x.shape[1:3])
    return np.outer(rows, columns).astype(np.float32)[None, :, :, None]


def average_pool_windows(x: FeatureMaps, window: int) -> FeatureMaps:
    """Average-pool with stride 2 and a `window` of 2 or 3. The mean excludes the padding."""
    sums = sum(_extract_window_taps(x, window, fill=0))
    return jnp.divide(sums, _compute_window_areas(x, window)).astype(x.dtype)


def compute_instance_edges(instances: Indices) -> Bool[Array, "batch height width"]:
    """Return the mask of the pixels on both sides of each boundary between two instances."""
    padded = jnp.pad(instances, ((0, 0), (1, 1), (1, 1)), mode="edge")
    neighbors = (
        padded[:, 2:, 1:-1],
        padded[:, :-2, 1:-1],
        padded[:, 1:-1, 2:],
        padded[:, 1:-1, :-2],
    )
    return jnp.stack([instances != neighbor for neighbor in neighbors]).any(axis=0)


def create_conditioning(
    batch: Mapping[str, Any], class_count: int, noise: Noise | None = None
) -> Conditioning:
    """Return the conditioning of a batch that has "labels" (indices) and optional "instances"."""
    edges = compute_instance_edges(batch["instances"]) if "instances" in batch else None
    return Conditioning(batch["labels"], class_count, noise, edges)
