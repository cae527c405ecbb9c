"""StyleGAN2's modulated convolutions, which scale activations around one shared kernel.

A layer writes its output already multiplied by the next layer's modulation. The next convolution,
the RGB layer and every gradient all read that one feature map.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray

from gan_core import ops
from gan_core.types import FeatureMaps, Kernel, Scalar
from giraffe_hd_jax.rendering.stylegan2_layers import (
    ACTIVATION_GAIN,
    Linear,
    add_bias,
    apply_activation,
    create_equalized_kernel,
)

Style = Float[Array, "batch style"]
PerChannel = Float[Array, "batch channels"]
# This replaces any modulation of smaller magnitude, so that the scaling is invertible.
MIN_OUTPUT_SCALE = 1e-12


class ScaledFeatureMaps(NamedTuple):
    """A layer's output, which is `values / scale`. No gradient reaches `scale`."""

    values: FeatureMaps
    scale: PerChannel


def _broadcast(values: PerChannel, like: FeatureMaps) -> FeatureMaps:
    return values.astype(like.dtype)[:, None, None]


def _sum_pixels(x: FeatureMaps) -> PerChannel:
    return x.sum(axis=(1, 2), dtype=jnp.float32)


@jax.custom_vjp
def scale_shift_activate(
    x: FeatureMaps,
    scale: PerChannel,
    bias: Float[Array, " channels"],
    noise: Float[Array, "#batch #height #width 1"],
    noise_strength: Scalar,
    output_scale: PerChannel,
) -> FeatureMaps:
    """Return `apply_activation(x * scale + bias + noise_strength * noise) * output_scale`.

    `scale` is positive, and `output_scale` is a nonzero constant. The gradient needs the output
    only, which the next layer saves anyway, so `x` can be freed.
    """
    shifts = (bias[None, None, None], noise_strength * noise)
    bias, noise = (shift.astype(x.dtype) for shift in shifts)
    return apply_activation(x * _broadcast(scale, x) + bias + noise) * _broadcast(output_scale, x)


def _scale_shift_activate_fwd(
    x: FeatureMaps, *terms: Array
) -> tuple[FeatureMaps, tuple[Array, ...]]:
    y = scale_shift_activate(x, *terms)
    return y, (y, *terms)


def _scale_shift_activate_bwd(
    residuals: tuple[Array, ...], dy: FeatureMaps
) -> tuple[Array | None, ...]:
    """Return the cotangents of the inputs of `scale_shift_activate`.

    XLA fuses at most two reductions into a GPU kernel, so those for `bias` and `noise_strength`
    read `dx` in a second kernel.
    """
    y, scale, bias, noise, noise_strength, output_scale = residuals
    d_preactivation = ops.apply_leaky_relu_slope(
        y * _broadcast(jnp.sign(output_scale), y), dy * _broadcast(output_scale, y), ACTIVATION_GAIN
    )
    dx = ops.materialize(d_preactivation * _broadcast(scale, y))
    d_bias = _sum_pixels(dx) / scale.astype(y.dtype)
    d_strength = _sum_pixels(dx * noise.astype(y.dtype)) / scale.astype(y.dtype)
    # The activation is homogeneous, so dy * y equals the preactivation times its cotangent.
    d_scale = (_sum_pixels(dy * y) - bias[None] * d_bias - noise_strength * d_strength) / scale
    noise_axes = [axis for axis, size in enumerate(noise.shape) if size == 1]
    d_noise = noise_strength * d_preactivation.sum(noise_axes, jnp.float32, keepdims=True)
    return dx, d_scale, d_bias.sum(axis=0), d_noise, d_strength.sum(), None


scale_shift_activate.defvjp(_scale_shift_activate_fwd, _scale_shift_activate_bwd)


@jax.custom_vjp
def _multiply_by_ones(x: FeatureMaps, ones: PerChannel) -> FeatureMaps:
    """Return `x * ones` without a pass over x. `ones` is 1 in value, but has a gradient."""
    return x


_multiply_by_ones.defvjp(
    lambda x, ones: (_multiply_by_ones(x, ones), (x, ones)),
    lambda inputs, dy: (_multiply_by_ones(dy, inputs[1]), _sum_pixels(dy * inputs[0])),
)


def compute_demodulation(kernel: Kernel, modulation: PerChannel) -> PerChannel:
    """Return the reciprocal norm of each example's modulated kernel, without materializing it.

    `kernel` is unscaled, as stored: the equalized learning rate's scale cancels, except in the
    epsilon.
    """
    taps = kernel.reshape(-1, *kernel.shape[2:])
    squared_norms = sum(tap**2 for tap in taps)  # A reduction would be slow on a CPU.
    return jax.lax.rsqrt(modulation**2 @ squared_norms + 1e-8 * math.prod(kernel.shape[:-1]))


class StyledConv(nn.Module):
    """A modulated 3×3 convolution with noise, bias and activation. `apply_styled_convs` runs it."""

    features: int
    noise: bool
    upsample: bool = False

    @nn.compact
    def compute_modulation(self, style: Style, input_count: int) -> PerChannel:
        """Return the scale of each of the `input_count` input channels for `style`."""
        return Linear(input_count, initial_bias=1.0, name="modulation")(style)

    @nn.compact
    def __call__(
        self,
        x: FeatureMaps,
        modulation: PerChannel,
        output_scale: PerChannel,
        key: PRNGKeyArray | None,
    ) -> FeatureMaps:
        """Return the output times `output_scale`. `x` is already multiplied by `modulation`."""
        kernel = self.param("kernel", nn.initializers.normal(1), (3, 3, x.shape[-1], self.features))
        scale = compute_demodulation(kernel, modulation)
        if self.upsample:
            y, scale = ops.blur(ops.conv_transpose(x, kernel), padding=1), 4 * scale
        else:
            y = ops.materialize(ops.conv(x, kernel, padding=1))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        noise, strength = jnp.zeros((1, 1, 1, 1)), jnp.zeros(())
        if self.noise:
            strength = self.param("noise_strength", nn.initializers.zeros, ())
            noise = self._get_noise((*y.shape[:3], 1), key)
        return scale_shift_activate(y, scale, bias, noise, strength, output_scale)

    @nn.nowrap
    def _get_noise(self, shape: tuple[int, ...], key: PRNGKeyArray | None) -> FeatureMaps:
        """Sample noise per example from `key`, or return the stored noise map if it is None."""
        if key is not None:
            return jax.random.normal(key, shape)
        stored = self.variable(
            "noise", "map", lambda: jax.random.normal(self.make_rng("params"), shape[1:])
        )
        return stored.value[None]


def apply_styled_convs(
    layers: Sequence[StyledConv],
    x: FeatureMaps,
    styles: Sequence[Style],
    keys: Sequence[PRNGKeyArray | None],
) -> list[ScaledFeatureMaps]:
    """Apply `layers` in sequence, each with its style and key.

    Returns:
        Every layer's output. The last one has a scale of 1.
    """
    input_counts = [x.shape[-1], *(layer.features for layer in layers)]
    modulations = [
        layer.compute_modulation(style, count)
        for layer, style, count in zip(layers, styles, input_counts[:-1], strict=True)
    ]
    modulations.append(jnp.ones((len(x), input_counts[-1])))
    x, outputs = x * _broadcast(modulations[0], x), []
    for index, (layer, key) in enumerate(zip(layers, keys, strict=True)):
        modulation, next_modulation = modulations[index : index + 2]
        scale = jax.lax.stop_gradient(next_modulation)
        scale = jnp.where(jnp.abs(scale) < MIN_OUTPUT_SCALE, MIN_OUTPUT_SCALE, scale)
        outputs.append(ScaledFeatureMaps(layer(x, modulation, scale, key), scale))
        x = _multiply_by_ones(outputs[-1].values, next_modulation / scale)
    return outputs


class ToImage(nn.Module):
    """A modulated 1×1 convolution. Its output is float32, since the layers' outputs are summed."""

    features: int
    initial_contrast: float

    @nn.compact
    def __call__(self, x: ScaledFeatureMaps, style: Style) -> FeatureMaps:
        input_count = x.values.shape[-1]
        kernel = create_equalized_kernel(
            self, input_count, self.features, stddev=self.initial_contrast
        )
        modulation = Linear(input_count, initial_bias=1.0, name="modulation")(style)
        # With so few outputs, modulating the kernel is far less work than modulating x.
        kernels = ((modulation / x.scale)[:, :, None] * kernel[None]).astype(x.values.dtype)
        return add_bias(self, ops.contract_channels(x.values, kernels).astype(jnp.float32))
