"""The convolution of the conditioning channels: noise, one-hot labels and instance edges.

| Platform | Output | Gradients |
|---|---|---|
| CPU | Table look-ups | Scatter-adds into the tables |
| GPU | Table look-ups | Those of the dense convolution |
| TPU | A dense convolution | Those of the dense convolution |

Neighboring pixels share a class, so a GPU's atomic additions would contend for one table row and
sum in no fixed order. A TPU is slow at any per-pixel gather or scatter.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ctrl_sis_jax.networks.conditioning import Conditioning
from gan_core import ops
from gan_core.types import FeatureMaps, Kernel

CHANNEL_ALIGNMENT = 8  # Tensor cores need a multiple of this many input channels.


class ConvSpec(NamedTuple):
    """The static arguments of `label_conv`."""

    stride: int = 1
    padding: int = 1
    dtype: str = "float32"  # The output's dtype.


def label_conv(spec: ConvSpec, conditioning: Conditioning, kernel: Kernel) -> FeatureMaps:
    """Convolve the channels that `conditioning` represents with `kernel`."""
    return ops.dispatch(
        conditioning,
        kernel,
        cpu=functools.partial(_conv_by_look_up, spec),
        cuda=functools.partial(_conv_by_look_up_with_dense_vjp, spec),
        default=functools.partial(_conv_dense, spec),
    )


@functools.partial(jax.jit, static_argnums=0)
def _conv_by_look_up(spec: ConvSpec, conditioning: Conditioning, kernel: Kernel) -> FeatureMaps:
    """Convolve with one table per example and tap, with a row per class. The sum is in float32."""
    splits = [conditioning.z_dim, conditioning.z_dim + conditioning.class_count]
    noise_kernel, label_kernel, edge_kernel = jnp.split(kernel, splits, axis=2)
    tables = jnp.broadcast_to(label_kernel[None], (len(conditioning.labels), *label_kernel.shape))
    if conditioning.z_dim and not conditioning.is_dense:
        tables += jnp.einsum("bcz,ijzo->bijco", conditioning.noise, noise_kernel)
    rows = conditioning.labels
    if conditioning.edges is not None:
        tables = jnp.concatenate([tables, tables + edge_kernel[None]], axis=3)
        rows = rows + conditioning.class_count * conditioning.edges
    y = jax.vmap(functools.partial(_sum_look_ups, spec))(tables, rows)
    if conditioning.noise is not None and conditioning.is_dense:
        y += ops.conv(conditioning.noise, noise_kernel, stride=spec.stride, padding=spec.padding)
    return y.astype(spec.dtype)


def _sum_look_ups(
    spec: ConvSpec, table: Float[Array, "size size rows channels"], rows: Int[Array, "height width"]
) -> Float[Array, "new_height new_width channels"]:
    rows = jnp.pad(rows, spec.padding, constant_values=table.shape[2])
    table = jnp.pad(table, ((0, 0), (0, 0), (0, 1), (0, 0)))  # The padding reads a row of zeros.
    height, width = (length - len(table) + 1 for length in rows.shape)
    first, *rest = (
        table[i, j]
        .at[rows[i : i + height : spec.stride, j : j + width : spec.stride]]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
        for i, j in np.ndindex(table.shape[:2])
    )
    return sum(rest, first)


@functools.partial(jax.jit, static_argnums=0)
def _conv_dense(spec: ConvSpec, conditioning: Conditioning, kernel: Kernel) -> FeatureMaps:
    """Form the channels with their alignment padding, which XLA would add in a separate pass."""
    padding = -conditioning.channels % CHANNEL_ALIGNMENT
    one_hot = jax.nn.one_hot(conditioning.labels, conditioning.class_count, dtype=spec.dtype)
    parts = [one_hot]
    if conditioning.noise is not None and conditioning.z_dim:
        parts.insert(0, _get_pixel_noise(conditioning.noise.astype(spec.dtype), one_hot))
    if conditioning.edges is not None:
        parts.append(conditioning.edges[..., None].astype(spec.dtype))
    parts.append(jnp.zeros((*conditioning.labels.shape, padding), spec.dtype))
    kernel = jnp.pad(kernel, ((0, 0), (0, 0), (0, padding), (0, 0)))
    return ops.conv(jnp.concatenate(parts, -1), kernel, stride=spec.stride, padding=spec.padding)


def _get_pixel_noise(noise: Array, one_hot: FeatureMaps) -> FeatureMaps:
    """Return the latent of each pixel, from one latent per pixel, per example or per class."""
    if noise.ndim == 4:
        return noise
    if noise.shape[1] == 1:
        return jnp.broadcast_to(noise[:, None], (*one_hot.shape[:3], noise.shape[-1]))
    return jnp.einsum("bhwc,bcz->bhwz", one_hot, noise)


_conv_by_look_up_with_dense_vjp = jax.custom_vjp(_conv_by_look_up, nondiff_argnums=(0,))
_conv_by_look_up_with_dense_vjp.defvjp(
    lambda spec, *inputs: (_conv_by_look_up_with_dense_vjp(spec, *inputs), inputs),
    lambda spec, inputs, dy: jax.vjp(functools.partial(_conv_dense, spec), *inputs)[1](dy),
)
