"""Convolution, resampling and activation on NHWC feature maps, tuned for each platform."""

from gan_core.ops.activation import apply_leaky_relu_slope, leaky_relu, relu
from gan_core.ops.convolution import conv, conv_transpose, pooled_conv, upsampled_conv
from gan_core.ops.platforms import (
    ALL_PLATFORMS,
    dispatch,
    force_platform,
    materialize,
    specialize_for,
)
from gan_core.ops.pointwise import contract_channels, expand_channels, pointwise_conv
from gan_core.ops.resampling import average_pool, blur, downsample, upsample, upsample_nearest

__all__ = [
    "ALL_PLATFORMS",
    "apply_leaky_relu_slope",
    "average_pool",
    "blur",
    "contract_channels",
    "conv",
    "conv_transpose",
    "dispatch",
    "downsample",
    "expand_channels",
    "force_platform",
    "leaky_relu",
    "materialize",
    "pointwise_conv",
    "pooled_conv",
    "relu",
    "specialize_for",
    "upsample",
    "upsample_nearest",
    "upsampled_conv",
]
