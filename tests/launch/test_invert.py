"""Tests of launch.invert and launch.mesh, on images whose scenes are known."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import giraffe_hd_jax
from eval import load_lpips
from gan_core import media
from giraffe_hd_jax import load_scene
from giraffe_hd_jax.editing import factors
from launch import invert, mesh, render
from tests.support.images import FIXTURES
from tests.support.pretrained import load_pretrained_or_skip
from tests.support.tiny import TINY_GIRAFFE, create_random_model

BASE_FLAGS = ["--model=demo", "--image=photo.png", "--out=fit", "--pixels_only"]


@pytest.fixture
def model():
    model = giraffe_hd_jax.load(giraffe_hd_jax.DEMO)
    image = model.render(model.sample(7).replace(rotation=100)).image[0]
    media.write_image(Path("photo.png"), media.to_uint8(image))
    return model


def read_float_image(name):
    return np.asarray(Image.open(name)) / 255


@pytest.mark.long
def test_invert_main_recovers_rotation_and_scene_renders_reconstruction(model):
    invert.main(BASE_FLAGS)
    scene, errors = load_scene("fit/scene.json"), json.loads(Path("fit/error.json").read_text())
    assert scene.rotation[0] == pytest.approx(100, abs=5)
    assert not factors.describe_out_of_range_factors(model, scene)
    render.main(["--scene=fit/scene.json", "--zoom=1", "--no_captions", "--out=again.png"])
    np.testing.assert_array_equal(
        read_float_image("again.png"), read_float_image("fit/reconstruction.png")
    )
    difference = read_float_image("again.png") - read_float_image("photo.png")
    np.testing.assert_allclose(
        read_float_image("fit/error.png"), np.abs(difference), atol=1.1 / 255
    )
    assert errors == {"mse": pytest.approx((difference**2).mean(), rel=0.1)}
    with pytest.raises(ValueError, match="Add --overwrite"):
        invert.main([*BASE_FLAGS, "--seed=1"])


@pytest.mark.long
def test_invert_main_tuning_lowers_error_and_preserves_fields(model):
    flags = [*BASE_FLAGS, f"--image={FIXTURES / 'clean/colour.png'}", "--steps=9", "--overwrite"]
    invert.main([*flags, "--tuning_steps=30"])
    tuned, scene = giraffe_hd_jax.load("fit/tuned.safetensors"), load_scene("fit/scene.json")
    errors = [
        ((generator.render(scene).image - read_float_image("fit/photo.png")) ** 2).mean()
        for generator in (model, tuned)
    ]
    assert errors[1] < 0.7 * errors[0]
    points = np.random.default_rng(0).normal(0, 0.1, (50, 3))
    np.testing.assert_array_equal(tuned.density(scene, points), model.density(scene, points))
    with pytest.raises(ValueError, match="is an input"):
        invert.main([*flags, "--model=fit/tuned.safetensors"])
    invert.main(flags)
    assert not Path("fit/tuned.safetensors").exists()


@pytest.mark.long
def test_invert_lowers_lpips_for_multiple_objects():
    model, lpips = create_random_model(TINY_GIRAFFE), load_pretrained_or_skip(load_lpips)
    target_image = model.render(model.sample(1)).image
    short_fit, long_fit = (
        giraffe_hd_jax.invert(model, target_image, lpips=lpips, starts=1, steps=steps)
        for steps in (1, 20)
    )
    assert long_fit.errors["lpips"] < 0.8 * short_fit.errors["lpips"]
    assert long_fit.errors["lpips"] == pytest.approx(lpips(long_fit.image, long_fit.photo)[0])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("none.png", "none.png is not an image file"),
        (FIXTURES / "photos", "not an image file"),
        ("cut.png", "cut.png.*truncated"),
    ],
)
def test_invert_main_rejects_invalid_image_before_writing(model, image, message):
    Path("cut.png").write_bytes(Path("photo.png").read_bytes()[:100])
    with pytest.raises(ValueError, match=message):
        invert.main([*BASE_FLAGS, f"--image={image}"])
    assert not Path("fit").exists()


def test_mesh_main_writes_image_and_depths_that_match_rendered_depth_map(model):
    mesh.main(["--seed=2:1", "--resolution=16", "--out=truck.obj"])
    rendering, depths = model.render(model.sample(2, first=1)), np.load("truck_depth.npy")
    np.testing.assert_allclose(
        read_float_image("truck_picture.png"), rendering.image[0], atol=1 / 255
    )
    assert np.isfinite(depths[rendering.mask[0, ..., 0] > 0.5]).mean() > 0.9
    render.main(["--seed=2", "--first=1", "--count=1", "--layer=depth_map", "--out=maps"])
    intensities, is_visible = read_float_image("maps/000001.png")[..., 0], np.isfinite(depths)
    assert (
        np.corrcoef(intensities[is_visible], depths[is_visible])[0, 1] < -0.99
        and not intensities[~is_visible].any()
    )
    with pytest.raises(ValueError, match=r"truck_camera\.json exists"):
        mesh.main(["--resolution=16", "--out=truck.glb"])
