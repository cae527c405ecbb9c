"""Tests of the GIRAFFE generator against a reference that evaluates every field at every sample."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gan_core.config.schema import override_config
from giraffe_hd_jax import GiraffeModel
from giraffe_hd_jax.giraffe.generator import Generator
from giraffe_hd_jax.giraffe.networks import smooth_upsample
from giraffe_hd_jax.rendering import camera, volume
from giraffe_hd_jax.rendering.feature_field import Field
from giraffe_hd_jax.scene.scene import OBJECT_FIELDS, Scene
from tests.support.tiny import TINY_GIRAFFE, create_random_model

GENERATOR_CONFIG = TINY_GIRAFFE.generator


@pytest.fixture(scope="module")
def model():
    return create_random_model(TINY_GIRAFFE)


def query_every_sample(field, params, rays, depths, latents, clip_to_box):
    """Return density and features at every depth, by projecting each sample with a weight of 1."""
    bound_field = Field(field, 4, True).bind({"params": params})
    hidden, density = bound_field.query_density(
        rays.at(depths), latents[0], clip_to_box=clip_to_box, key=None
    )

    def project_sample(hidden):
        inputs = hidden[:, :, None], jnp.ones((*hidden.shape[:2], 1)), latents[1], rays
        return Field(field, 4, True).apply({"params": params}, *inputs, method="project")

    return density, jax.vmap(project_sample, 2, 2)(hidden)


def render_reference_features(params, scene, key):
    world_rays = camera.generate_camera_rays(scene, 10, 16)
    depths, spacing = volume.sample_depths(world_rays, GENERATOR_CONFIG.object_field, key=key)
    rays = camera.transform_rays_to_background(world_rays, scene, position_sharing=False)
    latents = scene.background_shape, scene.background_appearance
    fields = [
        query_every_sample(
            GENERATOR_CONFIG.background_field,
            params["background_field"],
            rays,
            depths,
            latents,
            False,
        )
    ]
    for index in range(scene.objects):
        arrays = {
            name: value[:, index] if name in OBJECT_FIELDS else value
            for name, value in vars(scene).items()
        }
        object_scene = Scene(**arrays)
        rays = camera.transform_rays_to_object(world_rays, object_scene)
        latents = object_scene.shape, object_scene.appearance
        density, features = query_every_sample(
            GENERATOR_CONFIG.object_field, params["object_field"], rays, depths, latents, True
        )
        fields.append((density * object_scene.present[:, None, None], features))
    total = sum(density for density, _ in fields)
    mixed = sum(density[..., None] * features for density, features in fields)
    mixed /= jnp.where(total == 0, 1e-4, total)[..., None]
    alpha = 1 - jnp.exp(-total * spacing)
    transmittance = jnp.cumprod(jnp.roll(1 - alpha + 1e-10, 1, axis=-1).at[..., 0].set(1), axis=-1)
    return ((alpha * transmittance)[..., None] * mixed).sum(axis=2).reshape(-1, 16, 16, 4)


@pytest.mark.parametrize("jitter", [False, True])
def test_render_features_matches_dense_reference_in_value_and_gradient(model, monkeypatch, jitter):
    scene = model.sample(count=2, objects=3).replace(present=[[1, 1, 1], [1, 0, 1]])
    key = jax.random.key(5) if jitter else None
    monkeypatch.setattr(jax.random, "normal", lambda key, shape, *_: jnp.zeros(shape))

    def render_windowed(params):
        return Generator(TINY_GIRAFFE).bind({"params": params}).render_features(scene, key=key)

    def render_dense(params):
        return render_reference_features(
            params, scene, jax.random.split(key, 3)[0] if jitter else None
        )

    def compute_value_and_grad(render_fn):
        params = model.variables["params"]
        return render_fn(params), jax.grad(lambda params: jnp.sin(render_fn(params)).sum())(params)

    evaluate = jax.jit(compute_value_and_grad, static_argnums=0)
    actual = jax.tree.leaves(evaluate(render_windowed))
    expected = jax.tree.leaves(evaluate(render_dense))
    assert (model.render(scene).alpha > 0.1).sum(axis=1).max() >= 2  # The objects overlap.
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        tolerance = 2e-3 * np.abs(expected_leaf).max()
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=tolerance)


def test_field_adds_standard_normal_density_noise_in_training(model):
    field = Field(GENERATOR_CONFIG.background_field, 4, True)
    params = model.variables["params"]["background_field"]
    params = params | {"density": {"kernel": np.zeros((4, 1), "f4"), "bias": np.float32([9])}}
    inputs = np.zeros((1, 100, 100, 3), "f4"), np.zeros((1, 4), "f4")
    _, density = field.bind({"params": params}).query_density(
        *inputs, clip_to_box=False, key=jax.random.key(0)
    )
    np.testing.assert_allclose([density.mean(), density.std()], [9, 1], atol=0.03)


def test_render_is_independent_of_other_examples_with_training_noise(model):
    scenes = model.sample(seed=1, count=7)
    noise_free = model.render(scenes).image
    noisy = model.render(scenes, noise_seed=3).image
    np.testing.assert_array_equal(model.render(scenes[[6, 2]]).image, noise_free[[6, 2]])
    np.testing.assert_array_equal(model.render(scenes[:2], noise_seed=3).image, noisy[:2])
    assert np.abs(noisy - noise_free).max() > 1e-2
    assert np.abs(noisy - model.render(scenes, noise_seed=4).image).max() > 1e-2


def test_render_ignores_absent_objects_and_object_order(model):
    scene = model.sample(count=2, objects=3)

    def select_objects(*objects):
        return scene.replace(
            **{name: getattr(scene, name)[:, list(objects)] for name in OBJECT_FIELDS}
        )

    actual = model.render(scene.replace(present=[True, False, True]))
    expected = model.render(select_objects(2, 0))
    np.testing.assert_allclose(actual.image, expected.image, atol=1e-5)
    assert not actual.alpha[:, 1].any()
    assert np.abs(model.render(scene).image - expected.image).max() > 1e-2
    empty = model.render(scene.replace(present=False))
    np.testing.assert_allclose(empty.image, empty.background, atol=1e-5)
    np.testing.assert_array_equal(empty.mask, 0)


def test_render_elevation_zoom_narrows_field_of_view_by_cosine(model):
    def create_model(**overrides):
        return GiraffeModel(
            override_config(TINY_GIRAFFE, {"generator": overrides}), model.variables
        )

    scene = model.sample().replace(elevation=60)
    narrow = create_model(field_of_view=float(2 * np.degrees(np.arctan(np.tan(np.radians(5)) / 2))))
    zoomed = create_model(elevation_zoom=True).render(scene).image
    np.testing.assert_allclose(zoomed, narrow.render(scene).image, atol=1e-3)


def test_smooth_upsample_matches_bilinear_resize_and_reflected_blur():
    x = np.random.default_rng(0).standard_normal((2, 5, 5, 3)).astype(np.float32)
    upsampled = np.asarray(jax.image.resize(x, (2, 10, 10, 3), "bilinear"))
    padded = np.pad(upsampled, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    taps = (1, 2, 1)
    expected = sum(
        taps[i] * taps[j] * padded[:, i : i + 10, j : j + 10] for i, j in np.ndindex(3, 3)
    )
    np.testing.assert_allclose(smooth_upsample(x), expected / 16, atol=1e-6)


def test_replace_broadcasts_over_examples_and_objects(model):
    two_objects = model.sample(count=2)
    one_object = model.sample(objects=1)
    assert two_objects.replace(rotation=[1, 2]).rotation.tolist() == [[1, 2], [1, 2]]
    assert two_objects.replace(rotation=[[1], [2]]).rotation.tolist() == [[1, 1], [2, 2]]
    assert two_objects.replace(scale=(1, 2, 3)).scale.tolist() == [[[1, 2, 3]] * 2] * 2
    assert one_object.replace(rotation=[1, 2, 3]).rotation.tolist() == [[1], [2], [3]]
    broadcast = one_object.replace(rotation=[[1, 2, 3]])
    np.testing.assert_array_equal(broadcast.shape, one_object.shape[:, [0, 0, 0]])
    with pytest.raises(ValueError, match=r"objects differ: 2 in \w+ and 3 in rotation"):
        two_objects.replace(rotation=[1, 2, 3])
