"""Tests of the windowed field against a reference that runs every layer on every sample."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from giraffe_hd_jax.rendering import camera, volume
from giraffe_hd_jax.rendering.feature_field import Field, positional_encoding
from giraffe_hd_jax.scene.config import FieldConfig
from giraffe_hd_jax.scene.scene import sample_scenes
from tests.support.tiny import TINY, sample_variables_like

FIELD_CONFIG = FieldConfig(width=8, blocks=2, skips=(0,), frequencies=3)
DEPTHS = np.linspace(0.5, 6, 64, dtype=np.float32)


@functools.cache
def sample_single_scene():
    return jax.device_get(jax.jit(lambda key: sample_scenes(TINY, key, 1))(jax.random.key(0)))


@jax.jit
def generate_object_rays(scene):
    return camera.transform_rays_to_object(camera.generate_camera_rays(scene, 30, 6), scene)


def compute_reference_encoding(x, frequencies):
    sinusoids = [f(2**n * np.pi * x) for n in range(frequencies) for f in (jnp.sin, jnp.cos)]
    return jnp.concatenate(sinusoids, axis=-1)


def apply_reference_field(params, rays, latents, *, field, clip_to_box, view_directions):
    def apply_dense(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    points = rays.origin[0] + DEPTHS[:, None, None] * rays.direction[0]
    field_points = points.at[..., 1].set(jnp.abs(points[..., 1])) if field.mirrored else points
    encoded = compute_reference_encoding(field_points / 2, 3)
    hidden = jax.nn.relu(apply_dense("position", encoded) + apply_dense("code", latents[0]))
    hidden = jax.nn.relu(apply_dense("block_0", hidden))
    hidden += apply_dense("code_skip_0", latents[0]) + apply_dense("position_skip_0", encoded)
    hidden = jax.nn.relu(apply_dense("block_1", hidden))
    falloff = (points - np.array(field.density_centre)) ** 2 @ np.array(field.density_falloff)
    raw_density = apply_dense("density", hidden)[..., 0] - falloff
    density = jax.nn.relu(raw_density) * ((jnp.abs(points) <= 1.1).all(-1) if clip_to_box else 1)
    features = apply_dense("feature_hidden", hidden) + apply_dense("feature_code", latents[1])
    if view_directions:
        direction = rays.direction / jnp.linalg.norm(rays.direction, axis=-1, keepdims=True)
        features = jax.nn.relu(
            features + apply_dense("feature_view", compute_reference_encoding(direction / 2, 4))
        )
    alpha = 1 - jnp.exp(
        -density * np.append(np.diff(DEPTHS), np.float32(1e10))[:, None] * rays.length
    )
    transmittance = jnp.cumprod(
        jnp.vstack([jnp.ones_like(alpha[:1]), 1 - alpha[:-1] + 1e-10]), axis=0
    )
    return ((alpha * transmittance)[..., None] * apply_dense("feature_out", features)).sum(0)[None]


@pytest.mark.parametrize(
    ("clip_to_box", "view_directions", "depth", "options"),
    [
        (True, False, 0.1, {}),
        (True, False, -3.2, {}),  # The box contains the last sample.
        (
            True,
            True,
            0.1,
            {"mirrored": True, "density_falloff": (3, 2, 1), "density_centre": (0.5, 0, 0.2)},
        ),
        (False, False, 0.1, {}),
    ],
)
def test_field_matches_reference_in_value_and_gradient(
    clip_to_box, view_directions, depth, options
):
    scene = sample_single_scene().replace(
        scale=(0.5, 0.3, 0.4), translation=(depth, 0.1, 0), elevation=2
    )
    rays, latents = generate_object_rays(scene), (scene.shape, scene.appearance)
    config = dataclasses.replace(FIELD_CONFIG, **options)
    field = Field(config, 5, view_directions)
    window = volume.compute_window_length(FIELD_CONFIG, scene.scale)
    shapes = jax.eval_shape(field.init, jax.random.key(0), rays, *latents)
    params = sample_variables_like(shapes)["params"]

    def apply_optimized(params):
        return field.apply(
            {"params": params}, rays, *latents, window=window if clip_to_box else None
        )[0]

    def apply_reference(params):
        with jax.numpy_rank_promotion("allow"):
            return apply_reference_field(
                params,
                rays,
                latents,
                field=config,
                clip_to_box=clip_to_box,
                view_directions=view_directions,
            )

    def compute_value_and_grad(apply_fn):
        return apply_fn(params), jax.grad(lambda params: jnp.sin(apply_fn(params)).sum())(params)

    actual, expected = (
        jax.tree.leaves(jax.jit(compute_value_and_grad, static_argnums=0)(apply_fn))
        for apply_fn in (apply_optimized, apply_reference)
    )
    assert window < 24 and np.abs(expected[0]).max() > 0.1
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, atol=2e-3 * np.abs(expected_leaf).max()
        )


@given(
    st.tuples(*[st.floats(0.0625, 2)] * 3),
    st.tuples(st.floats(-4, 3), st.floats(-0.5, 0.5), st.floats(-0.5, 0.5)),
    st.floats(-180, 180),
    st.floats(-90, 90),
)
def test_compute_window_start_covers_every_jittered_sample_in_box(
    scale, translation, rotation, elevation
):
    scene = sample_single_scene().replace(
        scale=scale, translation=translation, rotation=rotation, elevation=elevation
    )
    rays = jax.device_get(generate_object_rays(scene))
    window = volume.compute_window_length(FIELD_CONFIG, scale)
    start = np.asarray(volume.compute_window_start(rays, FIELD_CONFIG, window))[0, :, None]
    index = np.arange(64)
    for jitter in np.linspace(-0.499, 0.499, 5):
        depths = 0.5 + np.clip(index + jitter, 0, 63) * 5.5 / 63
        is_inside = (np.abs(rays.at(depths[None, None])[0]) <= 1.1).all(-1)
        assert ((start <= index) & (index < start + window))[is_inside].all()


def test_sample_depths_jitters_uniformly_between_midpoints():
    count, field = 3000, FieldConfig(samples=3, depths=(1.0, 3.0))
    rays = camera.Rays(jnp.zeros((1, 1, 3)), jnp.ones((1, count, 3)), jnp.full((1, count), 2.0))
    depths, spacing = jax.jit(lambda key: volume.sample_depths(rays, field, key=key))(
        jax.random.key(0)
    )
    depths = np.asarray(depths)[0]
    expected = np.linspace([1, 1.5, 2.5], [1.5, 2.5, 3], count)
    np.testing.assert_allclose(np.sort(depths, axis=0), expected, atol=0.03)
    np.testing.assert_allclose(spacing[0, :, :2], 2 * np.diff(depths), atol=1e-5)


@pytest.mark.parametrize("sample_count", [1, 7, 64])
def test_compute_alpha_weights_sums_to_opacity_of_uniform_density(sample_count):
    shape = (1, 1, sample_count)
    weights = volume.compute_alpha_weights(
        jnp.full(shape, 0.8), jnp.full(shape, 2.5 / sample_count)
    )
    np.testing.assert_allclose(weights.sum(), 1 - np.exp(-0.8 * 2.5), rtol=1e-5)


def test_positional_encoding_has_float32_accuracy_at_every_octave():
    x = np.random.default_rng(0).uniform(-2, 2, (500, 3)).astype(np.float32)
    expected = [f(2**n * np.pi * x.astype(float)) for n in range(10) for f in (np.sin, np.cos)]
    np.testing.assert_allclose(
        jax.jit(positional_encoding, static_argnums=1)(x, 10), np.hstack(expected), atol=5e-7
    )
