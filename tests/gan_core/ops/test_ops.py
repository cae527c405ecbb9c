"""Compares each optimized op with a reference implementation: value, gradient and R1 gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gan_core import ops
from gan_core.ops import convolution, convolution_kernels, winograd
from gan_core.ops.convolution_kernels import ConvSpec
from gan_core.runtime.sharding import create_mesh
from tests.support.plain_ops import (
    apply_reference_fir,
    assert_matches_reference,
    compute_derivatives,
    reference_conv,
    sample_normal,
)


@pytest.mark.parametrize(
    ("shape", "kernel_size", "stride", "padding", "uses_winograd"),
    [
        ((2, 12, 16, 16), 3, 1, 1, True),
        ((2, 7, 10, 5), 3, 1, 1, False),
        ((2, 7, 10, 30), 3, 1, 1, False),  # Fewer outputs than inputs.
        ((2, 4, 5, 128), 3, 1, 1, False),  # Few pixels and many channels.
        ((2, 8, 8, 3), 4, 2, 1, False),
        ((2, 9, 13, 4), 3, 2, 0, False),
        ((2, 8, 10, 4), 3, 2, 0, False),  # The last row and column are never read.
        ((1, 9, 8, 3), 4, 2, 2, False),
        ((2, 6, 7, 3), 1, 2, 0, False),
    ],
)
def test_conv_matches_xla(shape, kernel_size, stride, padding, uses_winograd):
    kernel = sample_normal(kernel_size, kernel_size, shape[-1], 24) / (
        kernel_size * shape[-1] ** 0.5
    )
    assert ConvSpec(shape, kernel.shape, stride, padding).supports_winograd == uses_winograd
    op_fn = functools.partial(ops.conv, stride=stride, padding=padding)
    reference_fn = functools.partial(reference_conv, stride=stride, padding=(padding, padding))
    assert_matches_reference(op_fn, reference_fn, sample_normal(*shape), kernel)


def test_conv_with_winograd_strips_matches_xla(monkeypatch):
    x, kernel = sample_normal(3, 24, 8, 16), sample_normal(3, 3, 16, 16) / 12
    monkeypatch.setattr(winograd, "MAX_STRIP_ELEMENTS", x.size // 3)
    op_fn = functools.partial(ops.conv, padding=1)
    assert "scan" in str(jax.make_jaxpr(op_fn)(x, kernel))
    assert_matches_reference(op_fn, functools.partial(reference_conv, padding=(1, 1)), x, kernel)


def test_conv_transpose_matches_flipped_kernel_on_dilated_input():
    def reference_fn(x, kernel):
        return reference_conv(x, kernel[::-1, ::-1], padding=(2, 2), spread=2)

    assert_matches_reference(
        ops.conv_transpose, reference_fn, sample_normal(2, 5, 6, 4), sample_normal(3, 3, 4, 7) / 4
    )


def test_upsampled_conv_matches_conv_of_repeated_pixels():
    def reference_fn(x, kernel):
        return reference_conv(x.repeat(2, axis=1).repeat(2, axis=2), kernel, padding=(1, 1))

    assert_matches_reference(
        ops.upsampled_conv, reference_fn, sample_normal(2, 5, 6, 4), sample_normal(3, 3, 4, 7) / 6
    )


@pytest.mark.parametrize(
    ("op_fn", "reference_fn"),
    [
        (lambda x: ops.blur(x, 1), lambda x: apply_reference_fir(x, (1, 1))),
        (lambda x: ops.blur(x, 2), lambda x: apply_reference_fir(x, (2, 2))),
        (ops.downsample, lambda x: apply_reference_fir(x, (1, 1), stride=2)),
        (ops.upsample, lambda x: 4 * apply_reference_fir(x, (2, 2), spread=2)),
    ],
    ids=["blur 1", "blur 2", "downsample", "upsample"],
)
def test_resampling_ops_match_depthwise_filter(op_fn, reference_fn, platform):
    x = sample_normal(2, 6, 8, 3)
    assert_matches_reference(
        lambda x, w: op_fn(x * w), lambda x, w: reference_fn(x * w), x, x[::-1]
    )


@pytest.mark.parametrize(("kernel_size", "padding"), [(3, 0), (4, 1)])
def test_conv_with_per_tap_matmuls_matches_xla(monkeypatch, kernel_size, padding):
    monkeypatch.setattr(convolution_kernels, "PER_TAP_MIN_PATCH_ELEMENTS", 1)
    op_fn = functools.partial(ops.conv, stride=2, padding=padding)
    reference_fn = functools.partial(reference_conv, stride=2, padding=(padding, padding))
    assert_matches_reference(
        op_fn,
        reference_fn,
        sample_normal(2, 10, 9, 32),
        sample_normal(kernel_size, kernel_size, 32, 33) / 20,
    )


def test_pooled_conv_matches_average_pool_of_conv(platform):
    def reference_fn(x, kernel):
        return reference_conv(x, kernel, padding=(1, 1)).reshape(2, 3, 2, 4, 2, 7).mean(axis=(2, 4))

    assert_matches_reference(
        ops.pooled_conv, reference_fn, sample_normal(2, 6, 8, 4), sample_normal(3, 3, 4, 7) / 6
    )


@pytest.mark.parametrize(
    ("width", "channels", "packing"), [(8, 5, 4), (4, 32, 4), (6, 5, 1), (8, 33, 1)]
)
def test_conv_on_tpu_packs_narrow_layers_and_matches_xla(width, channels, packing):
    x = sample_normal(2, 5, width, channels)
    kernel = sample_normal(3, 3, channels, 6) / (3 * channels**0.5)
    op_fn = functools.partial(ops.conv, padding=1)
    with ops.force_platform("tpu"):
        program = jax.jit(op_fn).lower(x, kernel).as_text()
        assert_matches_reference(
            op_fn, functools.partial(reference_conv, padding=(1, 1)), x, kernel
        )
    assert f"tensor<3x3x{packing * channels}x{packing * 6}xf32>" in program


def test_conv_with_flattened_large_kernel_matches_xla(monkeypatch):
    monkeypatch.setattr(convolution, "LARGE_KERNEL_SIZE", 1)
    op_fn = functools.partial(ops.conv, padding=1)
    x, kernel = sample_normal(2, 3, 3, 4), sample_normal(3, 3, 4, 5)
    with ops.force_platform("cuda"):
        assert "optimization_barrier" in jax.jit(op_fn).lower(x, kernel).as_text()
        assert_matches_reference(
            op_fn, functools.partial(reference_conv, padding=(1, 1)), x, kernel / 6
        )


@pytest.mark.parametrize(
    ("op", "kernel_shape"),
    [
        (ops.pointwise_conv, (6, 5)),
        (ops.expand_channels, (1, 3, 8)),
        (ops.expand_channels, (2, 3, 8)),
        (ops.contract_channels, (2, 8, 3)),
    ],
)
def test_pointwise_ops_match_matmul(op, kernel_shape, platform):
    def reference_fn(x, kernels):
        return jnp.einsum("bhwi,bio->bhwo", x, jnp.broadcast_to(kernels, (2, *kernel_shape[-2:])))

    assert_matches_reference(
        op, reference_fn, sample_normal(2, 3, 4, kernel_shape[-2]), sample_normal(*kernel_shape) / 3
    )


@pytest.mark.parametrize(
    ("op_fn", "reference_fn"),
    [
        (lambda x: ops.leaky_relu(x, 1.5), lambda x: 1.5 * jax.nn.leaky_relu(x, 0.2)),
        (ops.relu, jax.nn.relu),
    ],
    ids=["leaky_relu", "relu"],
)
def test_activation_ops_match_jax(op_fn, reference_fn):
    x = sample_normal(5, 6)
    assert_matches_reference(
        lambda x, w: op_fn(x * w), lambda x, w: reference_fn(x * w), x, x[::-1]
    )


@pytest.mark.parametrize(("forced", "expected"), [(None, 1), ("cuda", 2), ("tpu", 3)])
def test_specialize_for_traces_one_implementation_and_defers_to_force_platform(forced, expected):
    traced = []

    def create_implementation(value):
        def add_value(x):
            traced.append(value)
            return x + value

        return add_value

    @jax.jit
    def add_platform_value(x):
        cpu, default, tpu = map(create_implementation, (1, 2, 3))
        with ops.specialize_for(create_mesh(jax.devices("cpu"))):
            return ops.dispatch(x, cpu=cpu, tpu=tpu, default=default)

    with ops.force_platform(forced):
        assert add_platform_value(0) == expected
    assert traced == [expected]


def test_conv_in_bfloat16_has_only_output_rounding_error():
    x, kernel = (
        jnp.bfloat16(array)
        for array in (sample_normal(2, 16, 16, 16), sample_normal(3, 3, 16, 16) / 12)
    )
    actual = ops.conv(x, kernel, padding=1)
    expected = reference_conv(jnp.float32(x), jnp.float32(kernel), padding=(1, 1))
    assert actual.dtype == jnp.bfloat16
    np.testing.assert_allclose(jnp.float32(actual), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(("platform", "is_native"), [("cpu", False), ("cuda", True), ("tpu", True)])
def test_conv_lowers_to_native_convolution_only_on_accelerators(platform, is_native):
    derivatives_fn = jax.jit(
        functools.partial(compute_derivatives, functools.partial(ops.conv, padding=1))
    )
    with ops.force_platform(ops.ALL_PLATFORMS):
        exported = jax.export.export(derivatives_fn, platforms=[platform])(
            sample_normal(2, 16, 16, 16), sample_normal(3, 3, 16, 16)
        )
    assert ("stablehlo.convolution" in exported.mlir_module()) == is_native
    assert ("stablehlo.dot_general" in exported.mlir_module()) != is_native
