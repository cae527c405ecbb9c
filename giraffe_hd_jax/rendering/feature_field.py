"""A neural feature field, volume-rendered to one feature vector per ray."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from gan_core import ops
from giraffe_hd_jax.rendering import volume
from giraffe_hd_jax.rendering.camera import Rays
from giraffe_hd_jax.scene.config import FieldConfig

KERNEL_INITIALIZERS = {
    "uniform": nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),  # ±1/√fan_in
    "he": nn.initializers.variance_scaling(2, "fan_in", "normal"),
}

Latent = Float[Array, "batch latent"]
Points = Float[Array, "batch rays samples 3"]
Hidden = Float[Array, "batch rays samples width"]


def split_keys(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    """Split `key` into `count` keys. At inference `key` is None, and so is each result."""
    return [None] * count if key is None else list(jax.random.split(key, count))


def positional_encoding(
    x: Float[Array, "*shape 3"], frequencies: int
) -> Float[Array, "*shape encoded"]:
    """Return sin(2ⁿπx) and cos(2ⁿπx) for each octave n below `frequencies`.

    The last axis has length `6 * frequencies`: three sines and then three cosines per octave.
    """
    octaves = np.repeat(2.0 ** np.arange(frequencies), 6).astype(np.float32)
    phases = np.tile(np.repeat([0, 0.5], 3), frequencies).astype(np.float32)
    axes = np.tile(np.arange(3), 2 * frequencies)
    flat = x.reshape(-1, 3)
    x_terms, y_terms, z_terms = (
        flat[:, axis, None] * (octaves * (axes == axis))[None] for axis in range(3)
    )
    return _compute_sin_pi(x_terms + y_terms + z_terms, phases[None]).reshape(*x.shape[:-1], -1)


def _compute_sin_pi(x: Array, phase: np.ndarray) -> Array:
    """Return sin(π(x + phase)) to within 2e-7. XLA's sine is not vectorized on a CPU."""
    nearest_integer = jnp.round(x + phase)
    angle = math.pi * (x - nearest_integer + phase)
    series = jnp.ones_like(angle)
    for n in (10, 8, 6, 4, 2):
        series = 1 - series * angle**2 * (1 / (n * (n + 1)))
    is_odd = nearest_integer - 2 * jnp.floor(nearest_integer * 0.5)
    return angle * series * (1 - 2 * is_odd)


def create_kernel_and_bias(
    module: nn.Module, shape: tuple[int, ...], scheme: str, bias_offset: float = 0.0
) -> tuple[Array, Array]:
    """Declare the parameters "kernel" and "bias" on `module`, and return them.

    Args:
        module: The layer that owns the parameters.
        shape: The kernel's shape, with the output features last.
        scheme: "uniform" for PyTorch's default initialization, or "he" for a He-normal kernel and
            a zero bias.
        bias_offset: A constant that is added to the initial bias.
    """

    def init_bias(key: PRNGKeyArray, bias_shape: tuple[int, ...]) -> Array:
        bound = 0.0 if scheme == "he" else math.prod(shape[:-1]) ** -0.5
        return jax.random.uniform(key, bias_shape, minval=-bound, maxval=bound) + bias_offset

    kernel = module.param("kernel", KERNEL_INITIALIZERS[scheme], shape)
    return kernel, module.param("bias", init_bias, shape[-1:])


class Dense(nn.Module):
    """A dense layer whose bias can be scaled at each position by `bias_weight`."""

    features: int
    scheme: str
    dtype: DTypeLike = jnp.float32
    bias_offset: float = 0.0

    @nn.compact
    def __call__(self, x: Array, bias_weight: Array | None = None) -> Array:
        input_count = x.shape[-1]
        kernel, bias = create_kernel_and_bias(
            self, (input_count, self.features), self.scheme, self.bias_offset
        )
        bias = bias.astype(self.dtype)[None]
        if bias_weight is not None:
            bias = bias * bias_weight.astype(self.dtype).reshape(-1, 1)
        y = x.astype(self.dtype).reshape(-1, input_count) @ kernel.astype(self.dtype) + bias
        return y.reshape(*x.shape[:-1], self.features)


class Field(nn.Module):
    """GIRAFFE's generative neural feature field: an MLP from points to density and features.

    Attributes:
        settings: The architecture and the ray sampling.
        channels: The number of output features.
        view_directions: Whether the feature head takes the view direction and has a ReLU.
        dtype: The computation's dtype. Parameters and densities are float32.
    """

    settings: FieldConfig
    channels: int
    view_directions: bool = False
    dtype: DTypeLike = jnp.float32

    def __call__(
        self,
        rays: Rays,
        shape_latent: Latent,
        feature_latent: Latent,
        *,
        window: int | None = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "batch rays channels"], Float[Array, "batch rays 1"]]:
        """Volume-render the field along `rays`.

        Args:
            rays: The rays, in the field's frame.
            shape_latent: Conditions the MLP trunk, and thus the density.
            feature_latent: Conditions the feature head.
            window: The number of samples per ray to evaluate at the object's box, outside which
                the density is then 0. None evaluates every sample, without a box.
            key: Enables depth jitter and density noise, if `settings.jitter` is set.

        Returns:
            Each ray's features, and its opacity in [0, 1].
        """
        depth_key, noise_key = split_keys(key if self.settings.jitter else None, 2)
        depths, spacing = volume.sample_depths(rays, self.settings, window=window, key=depth_key)
        hidden, density = self.query_density(
            rays.at(depths), shape_latent, clip_to_box=window is not None, key=noise_key
        )
        weights = volume.compute_alpha_weights(density, spacing).astype(self.dtype)
        opacity = weights.sum(axis=-1, keepdims=True)
        return self.project(hidden, weights, feature_latent, rays), opacity

    @nn.compact
    def query_density(
        self, points: Points, latent: Latent, *, clip_to_box: bool, key: PRNGKeyArray | None
    ) -> tuple[Hidden, volume.PerSample]:
        """Query the trunk's activations and the non-negative density at `points`.

        Args:
            points: The points, in the field's frame.
            latent: The shape latent.
            clip_to_box: Whether the density is 0 beyond `volume.BOX_LIMIT`.
            key: If not None, standard normal noise is added to the density before its ReLU.
        """
        config = self.settings
        hidden = self._apply_trunk(points, latent)
        density_head = self._create_dense("density", 1, bias_offset=config.density_bias)
        density = density_head(hidden)[..., 0].astype(jnp.float32)
        falloff_terms = zip(config.density_falloff, config.density_centre, strict=True)
        for axis, (falloff, center) in enumerate(falloff_terms):
            density -= falloff * (points[..., axis] - center) ** 2
        if key is not None:
            density += jax.random.normal(key, density.shape)
        if clip_to_box:
            density *= volume.is_inside_box(points, volume.BOX_LIMIT)
        return hidden, nn.relu(density)

    @nn.compact
    def project(
        self, hidden: Hidden, weights: volume.PerSample, latent: Latent, rays: Rays
    ) -> Float[Array, "batch rays channels"]:
        """Apply the feature head to `hidden`, and sum along each ray with `weights`.

        Affine layers commute with the sum, so they run after it, once per ray, with their constant
        terms multiplied by the ray's opacity.
        """
        config = self.settings
        weights = weights.astype(self.dtype)
        opacity = weights.sum(axis=-1, keepdims=True)

        def sum_along_ray(values: Hidden) -> Float[Array, "batch rays width"]:
            return (weights[..., None] * values).sum(axis=2)

        hidden_layer = self._create_dense("feature_hidden")
        offset = self._create_dense("feature_code")(latent)[:, None]
        if self.view_directions and config.view_frequencies:
            direction = rays.direction / jnp.linalg.norm(rays.direction, axis=-1, keepdims=True)
            view_encoding = positional_encoding(direction / config.extent, config.view_frequencies)
            offset += self._create_dense("feature_view")(view_encoding)
        if self.view_directions:
            features = sum_along_ray(nn.relu(hidden_layer(hidden) + offset[:, :, None]))
        else:
            features = hidden_layer(sum_along_ray(hidden), opacity) + opacity * offset
        return self._create_dense("feature_out", self.channels)(features, opacity)

    @nn.nowrap
    def _create_dense(
        self, name: str, features: int | None = None, bias_offset: float = 0.0
    ) -> Dense:
        features = features or self.settings.width
        return Dense(features, self.settings.init, self.dtype, bias_offset, name=name)

    @nn.nowrap
    def _apply_trunk(self, points: Points, latent: Latent) -> Hidden:
        config = self.settings
        if config.mirrored:
            points = points.at[..., 1].set(jnp.abs(points[..., 1]))
        encoding = positional_encoding(points / config.extent, config.frequencies)

        def project_inputs(suffix: str) -> Hidden:
            latent_term = self._create_dense(f"code{suffix}")(latent)
            return self._create_dense(f"position{suffix}")(encoding) + latent_term[:, None, None]

        hidden = ops.relu(project_inputs(""))
        for block in range(config.blocks):
            hidden = ops.relu(self._create_dense(f"block_{block}")(hidden))
            if block in config.skips:
                hidden += project_inputs(f"_skip_{config.skips.index(block)}")
        return hidden
