"""The convolution, normalization and resampling layers of the generators and discriminators."""

import math

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array

from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.networks.conditioning import Conditioning
from ctrl_sis_jax.networks.label_conv import ConvSpec, label_conv
from gan_core import ops
from gan_core.types import FeatureMaps, Kernel

EPSILON = 1e-5
MOMENTUM = 0.9


def upsample_bilinear(x: FeatureMaps) -> FeatureMaps:
    """Upsample by 2 with bilinear interpolation, half-pixel centers and edge padding."""
    # XLA partitions the gradient of `jnp.pad` with needless communication between devices.
    x = jnp.concatenate([x[:, :1], x, x[:, -1:]], axis=1)
    return ops.upsample(jnp.concatenate([x[:, :, :1], x, x[:, :, -1:]], axis=2))[:, 2:-2, 2:-2]


def _compute_moments(x: FeatureMaps, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the mean and the variance, in float32."""
    if x.dtype == jnp.float32:
        mean = x.mean(axes, keepdims=True)
        return mean, ((x - mean) ** 2).mean(axes, keepdims=True)
    # The cancellation error of a single pass is below the rounding error of a bfloat16 input.
    x = x.astype(jnp.float32)
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.maximum((x**2).mean(axes, keepdims=True) - mean**2, 0)


def _normalize(x: FeatureMaps, mean: Array, variance: Array) -> FeatureMaps:
    return ((x - mean) * jax.lax.rsqrt(variance + EPSILON)).astype(x.dtype)


def instance_norm(x: FeatureMaps) -> FeatureMaps:
    """Normalize each channel of each example over its pixels, with no affine parameters."""
    return _normalize(x, *_compute_moments(x, (1, 2)))


def batch_norm(module: nn.Module, x: FeatureMaps) -> FeatureMaps:
    """Apply batch normalization with no affine parameters, using the "stats" of `module`.

    If "stats" is mutable, this normalizes by the global batch across all devices and updates the
    running statistics. Otherwise it normalizes by the running statistics. If `module` has no
    "stats", they have been folded into its weights, and `x` is returned unchanged.
    """
    if not (module.is_initializing() or module.has_variable("stats", "mean")):
        return x
    mean = module.variable("stats", "mean", jnp.zeros, x.shape[-1])
    variance = module.variable("stats", "variance", jnp.ones, x.shape[-1])
    if module.is_initializing() or not module.is_mutable_collection("stats"):
        return _normalize(x, mean.value[None, None, None], variance.value[None, None, None])
    batch_mean, batch_variance = _compute_moments(x, (0, 1, 2))
    pixel_count = math.prod(x.shape[:3])
    unbiased_variance = batch_variance.ravel() * (pixel_count / max(pixel_count - 1, 1))
    mean.value = MOMENTUM * mean.value + (1 - MOMENTUM) * batch_mean.ravel()
    variance.value = MOMENTUM * variance.value + (1 - MOMENTUM) * unbiased_variance
    return _normalize(x, batch_mean, batch_variance)


class Conv(nn.Module):
    """A convolution of the channel-wise concatenation of feature maps and conditionings.

    It only declares its variables: `initializers` samples them, and `spectral_norm` normalizes
    the kernel before it is passed in.

    Attributes:
        settings: The config, whose `precision` is the compute dtype.
        features: The number of output channels, per expert if there are experts.
        kernel_size: The height and width of the kernel.
        stride: The stride along both axes.
        spectral: Whether to declare the vectors of spectral normalization.
        use_bias: Whether to add a bias.
        gain: A constant factor on the kernel.
        pool_output: Whether the output is average-pooled 2×2.
        upsampled_input_count: This many leading inputs have half the resolution, and are upsampled.
        expert_count: If not 0, the number of kernels, whose outputs are concatenated.
    """

    settings: GanConfig
    features: int
    kernel_size: int = 3
    stride: int = 1
    spectral: bool = False
    use_bias: bool = True
    gain: float = 1.0
    pool_output: bool = False
    upsampled_input_count: int = 0
    expert_count: int = 0

    @nn.compact
    def __call__(self, *inputs: FeatureMaps | Conditioning) -> FeatureMaps:
        widths = [x.channels if isinstance(x, Conditioning) else x.shape[-1] for x in inputs]
        expert_axis = (self.expert_count,) if self.expert_count else ()
        shape = (*expert_axis, self.kernel_size, self.kernel_size, sum(widths), self.features)
        kernel = self.param("kernel", nn.initializers.zeros, shape)
        if self.spectral and self.is_initializing():
            self.put_variable("spectral", "u", kernel[..., 0, 0, 0, :])
            self.put_variable("spectral", "v", kernel[..., 0])
        kernel = self.gain * kernel
        if self.expert_count:
            kernel = jnp.concatenate(list(kernel), axis=-1)
        kernels = jnp.split(kernel, [sum(widths[:end]) for end in range(1, len(widths))], axis=2)
        outputs = [
            self._convolve_input(x, input_kernel, index < self.upsampled_input_count)
            for index, (x, input_kernel) in enumerate(zip(inputs, kernels, strict=True))
        ]
        y = sum(outputs[1:], outputs[0])
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,))
            y += bias.astype(y.dtype)[None, None, None]
        return y

    def _convolve_input(
        self, x: FeatureMaps | Conditioning, kernel: Kernel, upsample: bool
    ) -> FeatureMaps:
        if isinstance(x, Conditioning):
            spec = ConvSpec(self.stride, self.kernel_size // 2, self.settings.precision)
            return label_conv(spec, x, kernel)
        x = x.astype(self.settings.precision)
        if upsample:
            return ops.upsampled_conv(x, kernel)
        if self.pool_output:
            return ops.pooled_conv(x, kernel)
        if self.kernel_size == 1:
            return ops.pointwise_conv(x, kernel[0, 0])
        return ops.conv(x, kernel, stride=self.stride, padding=self.kernel_size // 2)
