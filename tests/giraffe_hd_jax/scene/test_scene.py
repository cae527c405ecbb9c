import jax
import numpy as np
import pytest

from giraffe_hd_jax.rendering import camera
from giraffe_hd_jax.scene.scene import sample_scenes
from tests.support.tiny import create_tiny_config

CONFIG = create_tiny_config(
    prior={
        "rotation": (-180, 180),
        "azimuth": (10, 20),
        "elevation": (0, 90),
        "scale_min": (0.2, 0.16, 0.16),
        "scale_max": (0.25, 0.2, 0.2),
        "translation_min": (-0.2, -0.1, 0),
        "translation_max": (0.2, 0.1, 0.3),
        "background_rotation": (0, 90),
    }
)


@pytest.fixture(scope="module")
def scenes():
    sample_fn = jax.jit(lambda key: sample_scenes(CONFIG, key, 4000, training=True))
    return jax.device_get(sample_fn(jax.random.key(0)))


def test_sample_scenes_gives_independent_uniform_poses_with_tied_scale_axes(scenes):
    scale = (scenes.scale - [0.2, 0.16, 0.16]) / [0.05, 0.04, 0.04]
    fractions = np.column_stack(
        [
            scenes.rotation / 360 + 0.5,
            scenes.azimuth / 10 - 1,
            np.sin(np.radians(scenes.elevation)),
            (scenes.translation - [-0.2, -0.1, 0]) / [0.4, 0.2, 0.3],
            scale[:, 0],
            scenes.background_rotation / 90,
            scenes.background_translation[:, :2] / 0.4 + 0.5,
        ]
    )
    assert np.abs(np.sort(fractions, axis=0) - np.linspace(0, 1, 4000)[:, None]).max() < 0.035
    np.testing.assert_allclose(np.corrcoef(fractions.T), np.eye(10), atol=0.06)
    assert np.ptp(scale, axis=1).max() < 1e-5
    assert not scenes.background_translation[:, 2].any()


def test_sample_scenes_gives_independent_standard_normal_latents(scenes):
    latents = [
        scenes.shape,
        scenes.appearance,
        scenes.background_shape,
        scenes.background_appearance,
    ]
    np.testing.assert_allclose(
        np.hstack(latents).T @ np.hstack(latents) / 4000, np.eye(20), atol=0.08
    )


def test_replace_broadcasts_scalar_and_per_example_values(scenes):
    changed = scenes[:3].replace(rotation=30, scale=(1, 2, 3), elevation=[4, 5, 6], translation=0)
    assert changed.rotation.tolist() == [30] * 3
    assert changed.scale.tolist() == [[1, 2, 3]] * 3
    assert changed.elevation.tolist() == [4, 5, 6]
    assert changed.translation.tolist() == [[0, 0, 0]] * 3
    sweep = scenes[7].replace(rotation=[0, 10, 20, 30])
    np.testing.assert_array_equal(sweep.shape, scenes.shape[[7] * 4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rotaton": 1}, "Did you mean rotation"),
        ({"rotation": [1, 2, 3]}, r"rows differ: 2 in .* and 3 in rotation"),
        ({"scale": [1, 2]}, r"scale has shape \(2,\)"),
        ({"rotation": "left"}, "must be a number"),
    ],
)
def test_replace_rejects_invalid_changes(scenes, change, message):
    with pytest.raises(ValueError, match=message):
        scenes[:2].replace(**change)


def test_transform_rays_to_background_translates_then_rotates(scenes):
    scene = scenes[0].replace(
        background_rotation=90, background_translation=(1, 2, 3), translation=(7, 8, 9)
    )
    rays = camera.generate_camera_rays(scene, 10, 2)
    for position_sharing, height in [(False, 3), (True, 9)]:
        local_rays = camera.transform_rays_to_background(
            rays, scene, position_sharing=position_sharing
        )
        depths = np.full((1, 4, 1), 2, np.float32)
        x, y, z = np.moveaxis(np.asarray(rays.at(depths)) - [1, 2, height], -1, 0)
        np.testing.assert_allclose(local_rays.at(depths), np.stack([-y, x, z], -1), atol=1e-5)
