import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ctrl_sis_jax.networks import indexing, layers
from ctrl_sis_jax.networks.conditioning import Conditioning, compute_instance_edges
from ctrl_sis_jax.networks.label_conv import ConvSpec, label_conv
from ctrl_sis_jax.training.trainer import Trainer
from gan_core import ops
from gan_core.config.classes import Classes
from gan_core.data.datasets.input_pipeline import get_batch_shapes
from tests.ctrl_sis_jax.tiny import MODELS, create_tiny_config

RNG = np.random.default_rng(0)
LABELS = RNG.integers(0, 5, (2, 8, 12))
EDGES = RNG.random((2, 8, 12)) < 0.3
NOISE_SHAPES = {
    "none": (2, 1, 0),
    "global": (2, 1, 3),
    "by class": (2, 5, 3),
    "dense": (2, 8, 12, 3),
}


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def build_dense_channels(noise, edges):
    """Return the dense conditioning tensor, as the papers define it."""
    if noise.ndim == 3:
        noise = jnp.broadcast_to(noise, (2, 5, noise.shape[-1]))[
            np.arange(2)[:, None, None], LABELS
        ]
    edge_channels = [EDGES[..., None]] if edges else []
    return jnp.concatenate([noise, np.eye(5)[LABELS], *edge_channels], axis=-1)


@pytest.mark.parametrize("kind", NOISE_SHAPES)
@pytest.mark.parametrize(
    ("kernel_size", "stride", "edges"), [(3, 1, False), (3, 1, True), (4, 2, True)]
)
def test_label_conv_matches_dense_conv_in_value_and_gradient(
    kind, kernel_size, stride, edges, platform, full_precision
):
    def apply_label_conv(noise, kernel):
        conditioning = Conditioning(LABELS, 5, noise, EDGES if edges else None)
        return label_conv(ConvSpec(stride, kernel_size // 2), conditioning, kernel)

    def apply_dense_conv(noise, kernel):
        padding = [(kernel_size // 2,) * 2] * 2
        axes = ("NHWC", "HWIO", "NHWC")
        x = build_dense_channels(noise, edges)
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=axes)

    def compute_value_and_grads(function, *inputs):
        y, vjp_fn = jax.vjp(function, *inputs)
        return y, *vjp_fn(sample_normal(*y.shape))

    noise = sample_normal(*NOISE_SHAPES[kind])
    kernel = sample_normal(kernel_size, kernel_size, noise.shape[-1] + 5 + edges, 4)
    results = [
        jax.jit(compute_value_and_grads, static_argnums=0)(f, noise, kernel)
        for f in (apply_label_conv, apply_dense_conv)
    ]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("kind", NOISE_SHAPES)
@pytest.mark.parametrize("window", [2, 3])
def test_average_pool_excludes_padding_from_window_means(kind, window):
    noise = sample_normal(*NOISE_SHAPES[kind])
    dense, padding = np.asarray(build_dense_channels(noise, True)), window - 2
    actual = np.asarray(
        jax.jit(lambda x: x.average_pool(window))(Conditioning(LABELS, 5, noise, EDGES))
    )
    for i, j in np.ndindex(4, 6):
        inside = dense[:, max(2 * i - padding, 0) : 2 * i + 2, max(2 * j - padding, 0) : 2 * j + 2]
        np.testing.assert_allclose(actual[:, i, j], inside.mean(axis=(1, 2)), atol=1e-5)


def test_compute_instance_edges_marks_both_sides_but_not_image_border():
    actual = compute_instance_edges(np.array([[[7, 7, 7, 300], [7, 7, 7, 7], [7, 7, 7, 7]]]))
    assert actual.astype(int).tolist() == [[[0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]]]


@pytest.mark.parametrize("resample", [ops.upsample_nearest, ops.average_pool])
def test_resample_vjp_is_transpose(resample):
    x = sample_normal(2, 4, 6, 3)
    y, vjp_fn = jax.vjp(resample, x)
    dy = sample_normal(*y.shape)
    assert float((vjp_fn(dy)[0] * x).sum()) == pytest.approx(float((y * dy).sum()), rel=1e-4)


def test_indexing_equals_numpy(platform):
    table, values = sample_normal(5), sample_normal(2, 8, 12, 5)
    expected_counts = [np.bincount(x.ravel(), minlength=6) for x in LABELS]
    np.testing.assert_array_equal(indexing.count_classes(LABELS, 6), expected_counts)
    for entries in (table, table > 0):
        actual = indexing.look_up_classes(jnp.asarray(entries), LABELS)
        np.testing.assert_array_equal(actual, entries[LABELS], strict=True)
    expected = np.take_along_axis(values, LABELS[..., None], axis=-1)[..., 0]
    np.testing.assert_array_equal(indexing.select_channels(values, LABELS), expected)


@pytest.mark.parametrize("mean", [0, 20])
def test_instance_norm_in_bfloat16_has_only_rounding_error(mean):
    x = jnp.bfloat16(sample_normal(2, 16, 16, 3) + mean)
    exact = np.asarray(x, np.float64)
    expected = (exact - exact.mean((1, 2), keepdims=True)) / exact.std((1, 2), keepdims=True)
    np.testing.assert_allclose(np.float32(layers.instance_norm(x)), expected, rtol=2**-7, atol=1e-3)


def trace_step(model, platform):
    config = dataclasses.replace(create_tiny_config(model), classes=Classes.from_count(37))
    trainer, key = Trainer(config), jax.random.key(0)
    state = jax.eval_shape(trainer.init, key)
    with ops.force_platform(platform):
        return str(jax.make_jaxpr(trainer.step)(state, get_batch_shapes(config), key, 0))


@pytest.mark.parametrize("model", MODELS)
def test_step_on_cpu_has_no_one_hot_tensor_at_image_size(model):
    jaxpr = trace_step(model, "cpu")
    assert "[2,32,32,3]" in jaxpr and " scatter-add[" in jaxpr and " gather[" in jaxpr
    assert "[2,32,32,37]" not in jaxpr and "[2,32,32,40]" not in jaxpr


@pytest.mark.parametrize(
    "model", [pytest.param(x, marks=() if x == "oasis" else pytest.mark.long) for x in MODELS]
)
@pytest.mark.parametrize("accelerator", ["cuda", "tpu"])
def test_step_has_no_scatter_on_accelerator_and_no_gather_on_tpu(model, accelerator):
    jaxpr = trace_step(model, accelerator)
    assert " scatter" not in jaxpr
    assert accelerator == "cuda" or " gather[" not in jaxpr
