"""Tests that each control changes only its factor, apart from the model's intended couplings."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import giraffe_hd_jax
from benchmarks import demo_quality
from gan_core.config.schema import override_config
from giraffe_hd_jax import adjust, load
from giraffe_hd_jax.editing import controls
from giraffe_hd_jax.editing.controls import SweepOptions, slerp
from giraffe_hd_jax.editing.factors import describe_out_of_range_factors
from giraffe_hd_jax.giraffe import presets
from giraffe_hd_jax.hd.generator import Generator
from giraffe_hd_jax.loading.loader import parse_config
from giraffe_hd_jax.scene.scene import LATENT_FIELDS, OBJECT_FIELDS
from tests.support.processes import ROOT
from tests.support.tiny import (
    TINY,
    TINY_GIRAFFE,
    create_random_model,
    create_tiny_config,
    find_changed_fields,
)

OBJECT_OUTPUTS = {"initial_foreground", "residual_foreground", "foreground", "mask"}
BACKGROUND_OUTPUTS = {"background"}
REFINED_OUTPUTS = {"residual_foreground", "foreground"}
# The scene fields and the GIRAFFE HD outputs that each control changes.
EFFECTS = {
    "shape": ({"shape"}, OBJECT_OUTPUTS),
    "appearance": ({"appearance"}, OBJECT_OUTPUTS),
    "rotation": ({"rotation"}, OBJECT_OUTPUTS),
    "depth": ({"translation 0"}, OBJECT_OUTPUTS),
    "horizontal": ({"translation 1"}, OBJECT_OUTPUTS),
    "vertical": ({"translation 2"}, OBJECT_OUTPUTS),
    "circle": ({"translation 0", "translation 1"}, OBJECT_OUTPUTS),
    "scale": ({"scale 0", "scale 1", "scale 2"}, OBJECT_OUTPUTS),
    "background": (
        {"background_shape", "background_appearance"},
        BACKGROUND_OUTPUTS | REFINED_OUTPUTS,
    ),
    "background_shape": ({"background_shape"}, BACKGROUND_OUTPUTS),
    "background_appearance": ({"background_appearance"}, BACKGROUND_OUTPUTS | REFINED_OUTPUTS),
    "background_rotation": ({"background_rotation"}, BACKGROUND_OUTPUTS),
    "background_depth": ({"background_translation 0"}, BACKGROUND_OUTPUTS),
    "background_horizontal": ({"background_translation 1"}, BACKGROUND_OUTPUTS),
    "background_vertical": ({"background_translation 2"}, BACKGROUND_OUTPUTS),
    "elevation": ({"elevation"}, OBJECT_OUTPUTS | BACKGROUND_OUTPUTS),
    "azimuth": ({"azimuth"}, OBJECT_OUTPUTS | BACKGROUND_OUTPUTS),
    "distance": ({"distance"}, OBJECT_OUTPUTS | BACKGROUND_OUTPUTS),
    "interpolation": (set(LATENT_FIELDS), OBJECT_OUTPUTS | BACKGROUND_OUTPUTS),
    "truncation": ({"truncation"}, OBJECT_OUTPUTS | BACKGROUND_OUTPUTS),
}


@functools.cache
def create_hd_model(**generator):
    # The background is semitransparent, so that every sample along a ray affects the output.
    generator = {"mask_from": "foreground", "background_field": {"samples": 16}} | generator
    return create_random_model(create_tiny_config(generator=generator))


@pytest.fixture(scope="module")
def giraffe():
    return create_random_model(TINY_GIRAFFE)


def apply_sweep(model, control, scene, **options):
    sweep = controls.create_sweep(model, control, SweepOptions(**options))
    return [step.edit_fn(scene) for step in sweep.steps]


def find_changed_outputs(model, first_scene, second_scene):
    """Return the outputs that differ, after asserting that the others are bitwise equal."""
    before, after = model.render(first_scene), model.render(second_scene)
    differences = {
        name: np.abs(getattr(before, name) - getattr(after, name)).max() for name in model.layers
    }
    for name, difference in differences.items():
        assert difference == 0 or difference > 1e-4, name
    assert differences.pop("image") > 0
    return {name for name, difference in differences.items() if difference > 0}


def test_effects_table_covers_every_control():
    assert set(controls.CONTROLS) - set(EFFECTS) == {"samples", "parts", "add"}


@pytest.mark.parametrize("control", EFFECTS)
def test_create_sweep_changes_only_expected_giraffe_hd_fields_and_outputs(control):
    model = create_hd_model()
    first, second, _ = apply_sweep(model, control, model.sample(count=2), steps=3)
    actual = (find_changed_fields(first, second), find_changed_outputs(model, first, second))
    assert actual == EFFECTS[control]


@pytest.mark.parametrize("control", EFFECTS)
def test_create_sweep_changes_one_giraffe_object_without_refinement(giraffe, control):
    first, second, _ = apply_sweep(giraffe, control, giraffe.sample(count=2), steps=3, which=0)
    expected_fields, expected_outputs = EFFECTS[control]
    if "mask" not in expected_outputs:
        expected_outputs = BACKGROUND_OUTPUTS
    expected_outputs = expected_outputs & {"foreground", "mask", "background"}
    if control == "appearance":
        expected_outputs = expected_outputs - {"mask"}
    assert find_changed_fields(first, second) == expected_fields
    assert find_changed_outputs(giraffe, first, second) == expected_outputs
    for name in OBJECT_FIELDS:
        np.testing.assert_array_equal(getattr(first, name)[:, 1], getattr(second, name)[:, 1])
    if control not in ("elevation", "azimuth", "distance", "truncation"):
        np.testing.assert_array_equal(
            *(giraffe.render(scene).alpha[:, 1] for scene in (first, second))
        )


def test_create_sweep_with_position_sharing_couples_only_vertical_translation():
    model = create_hd_model(position_sharing=True)
    for control, expected in [
        ("vertical", OBJECT_OUTPUTS | BACKGROUND_OUTPUTS),
        ("horizontal", OBJECT_OUTPUTS),
        ("depth", OBJECT_OUTPUTS),
    ]:
        endpoints = apply_sweep(model, control, model.sample(), steps=2)
        assert find_changed_outputs(model, *endpoints) == expected
    with pytest.raises(ValueError, match="follows the object"):
        apply_sweep(model, "background_vertical", model.sample())


def test_create_sweep_of_background_appearance_changes_refine_renderer_mask():
    model = create_hd_model(mask_from="refine")
    endpoints = apply_sweep(model, "background_appearance", model.sample(), steps=2)
    expected = BACKGROUND_OUTPUTS | REFINED_OUTPUTS | {"mask"}
    assert find_changed_outputs(model, *endpoints) == expected


def test_create_sweep_add_preserves_existing_objects_and_background(giraffe):
    scene = giraffe.sample(count=2)
    steps = apply_sweep(giraffe, "add", scene, steps=4)
    renderings = [giraffe.render(step) for step in steps]
    np.testing.assert_array_equal(steps[0].shape[:, 0], scene.shape[:, -1])
    for count, rendering in enumerate(renderings, start=1):
        assert (rendering.alpha.max(axis=(0, 2, 3)) > 0).tolist() == [i < count for i in range(4)]
        np.testing.assert_array_equal(rendering.alpha[:, :count], renderings[-1].alpha[:, :count])
        np.testing.assert_array_equal(rendering.background, renderings[-1].background)
    with pytest.raises(ValueError, match="GIRAFFE HD draws one object"):
        apply_sweep(create_hd_model(), "add", create_hd_model().sample())


def test_compute_object_layout_uses_fractions_of_trained_ranges(giraffe):
    def apply_layout(preset, layout):
        prior = parse_config(presets.preset(preset).to_dict()).prior
        model = create_random_model(override_config(TINY_GIRAFFE, {"prior": vars(prior)}))
        steps = apply_sweep(model, "add", giraffe.sample(), layout=layout)
        return [int(step.present.sum()) for step in steps], steps[-1]

    counts, cars = apply_layout("cars", "cars")
    assert counts == [1, 2, 3, 4, 5, 6]
    np.testing.assert_allclose(
        cars.translation[0, [0, 5]], [[-0.528, -0.312, 0], [0.44, 0.312, 0]], 1e-6
    )
    np.testing.assert_allclose(cars.scale[0, 0], [0.15, 0.12, 0.12], 1e-6)
    counts, clevr = apply_layout("clevr2345", "clevr10")
    assert counts == [2, 4, 6, 8, 10, 12]
    np.testing.assert_allclose(clevr.translation[0, 1], [-0.71, -0.142, 0.1665], 1e-5)


def test_create_sweep_covers_trained_range_and_marks_out_of_range_values():
    model = create_random_model(
        create_tiny_config(prior={"rotation": (-180, 180), "scale_min": (0.168,) * 3})
    )

    def get_captions(control, **options):
        sweep = controls.create_sweep(model, control, SweepOptions(steps=3, **options))
        return [step.caption for step in sweep.steps]

    assert get_captions("rotation") == ["-180°", "-60°", "60°"]  # ±180° are the same pose.
    assert get_captions("rotation", span=(0, 500)) == ["0°", "250°", "500°"]
    assert get_captions("elevation", span=(0, 18)) == ["0°", "9°", "18°*"]
    assert get_captions("horizontal") == ["-0.08*", "0", "0.08*"]  # It is constant in training.
    sizes = [scene.scale[0, 0] for scene in apply_sweep(model, "scale", model.sample(), steps=3)]
    np.testing.assert_allclose(sizes, [0.168, 0.189, 0.21], 1e-6)
    assert describe_out_of_range_factors(model, model.sample(count=500)) == []
    assert describe_out_of_range_factors(
        model, adjust(model, model.sample(), scale=2, azimuth=360)
    ) == ["scale was trained on 0.8 to 1 only."]


def test_adjust_sets_factors_from_seeds_indices_and_scenes():
    model = create_hd_model()
    base, other = model.sample(count=3), model.sample(seed=9, count=3)
    scene = adjust(
        model, base, shape=1, appearance="2:300", background=other, rotation=30, depth=[1, 2, 3]
    )
    expected = base.replace(
        shape=model.sample(seed=1).shape,
        appearance=model.sample(seed=2, count=301).appearance[300],
        background_shape=other.background_shape,
        background_appearance=other.background_appearance,
        rotation=30,
        translation=[[1, 0, 0], [2, 0, 0], [3, 0, 0]],
    )
    jax.tree.map(np.testing.assert_array_equal, scene, expected)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"rotaton": 1}, "Did you mean rotation"),
        ({"rotation": [1, 2]}, "2 values for 3 rows"),
        ({"shape": "round"}, "does not specify a latent"),
        ({"shape": -1}, "seed=-1"),
        ({"scale": 0}, "scale must be above 0"),
        ({"which": 1, "rotation": 0}, "object=1 must be an integer from 0 to 0"),
    ],
)
def test_adjust_rejects_invalid_factors(factors, message):
    with pytest.raises(ValueError, match=message):
        adjust(create_hd_model(), create_hd_model().sample(count=3), **factors)


@given(st.integers(0, 1000), st.floats(0, 1))
def test_slerp_has_constant_angular_velocity(seed, fraction):
    start, end = np.random.default_rng(seed).standard_normal((2, 16))
    angle = np.arccos(start @ end / np.linalg.norm(start) / np.linalg.norm(end))
    weighted_sum = np.sin((1 - fraction) * angle) * start + np.sin(fraction * angle) * end
    expected = weighted_sum / np.sin(angle)
    np.testing.assert_allclose(slerp(start, end, fraction), expected, atol=1e-5)
    np.testing.assert_allclose(slerp(start, start, fraction), start, atol=1e-5)
    assert np.isfinite([slerp(start, -start, fraction), slerp(start, 0 * start, fraction)]).all()


def test_create_sweep_latent_video_is_continuous_loop():
    model = create_hd_model()
    scene = model.sample()
    frames = apply_sweep(model, "shape", scene, video=True, seed=4)
    latents = np.concatenate([frame.shape for frame in frames])
    keyframes = [scene.shape[0], *(model.sample(seed).shape[0] for seed in range(5, 10))]
    np.testing.assert_array_equal(latents[::16], keyframes)
    assert np.linalg.norm(latents - np.roll(latents, 1, axis=0), axis=1).max() < 0.8


def test_render_truncation_moves_giraffe_hd_styles_towards_mean():
    model = create_random_model(TINY)
    scene = model.sample(count=3).replace(rotation=0, elevation=0, truncation=[0, 0, 1])
    image = model.render(scene).image
    np.testing.assert_allclose(image[0], image[1], atol=1e-4)
    np.testing.assert_array_equal(image[2:], model.render(scene[2]).image)
    generator = Generator(TINY).bind(model.variables)
    styles = np.asarray(generator.object_mapping(model.sample(seed=1, count=4000).shape))
    error = np.abs(generator.compute_mean_styles()["object_mapping"] - styles.mean(axis=0))
    assert (error < 0.1 * styles.std(axis=0)).all()


@pytest.mark.long
def test_draw_applies_truncation_with_stored_variables():
    model = create_random_model(TINY)
    scene = model.sample(count=3).replace(truncation=[0, 0.5, 1])
    actual = jax.jit(model.draw, static_argnums=0)(model.settings, model.variables, scene)["image"]
    expected = model.render(scene).image
    assert np.abs(expected - model.render(scene.replace(truncation=1)).image).max() > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_render_truncation_scales_giraffe_latents(giraffe):
    scene = giraffe.sample(count=2)
    scaled_scene = scene.replace(**{name: 0.65 * getattr(scene, name) for name in LATENT_FIELDS})
    actual = giraffe.render(scene.replace(truncation=0.65)).image
    np.testing.assert_allclose(actual, giraffe.render(scaled_scene).image, atol=1e-5)


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.setattr(demo_quality, "SCENES", 128)
    return load(giraffe_hd_jax.DEMO)


@pytest.mark.parametrize("control", demo_quality.STATISTIC_BY_CONTROL)
@pytest.mark.long
def test_adjust_moves_and_scales_demo_object_like_ground_truth(demo, control):
    actual, expected, sign_agreement = demo_quality.measure_response(demo, control)
    assert expected > 0 and 0.7 < actual / expected < 1.3 and sign_agreement > 0.9


@pytest.mark.long
def test_render_demo_pose_correlates_with_rotation():
    assert demo_quality.compute_pose_correlation(giraffe_hd_jax.load(giraffe_hd_jax.DEMO)) >= 0.8


@pytest.mark.long
def test_render_pretrained_cat_mask_centroid_shifts_with_rotation():
    model = giraffe_hd_jax.load(ROOT / "models/afhq_cat_small.safetensors")
    scenes = model.sample(count=16)

    # The head lies behind the eyes, which are on the axis of rotation, so the mask moves sideways.
    def compute_centroids(angle):
        columns = model.render(scenes.replace(rotation=angle)).mask.sum(axis=(1, 3))
        return columns @ np.arange(64) / columns.sum(axis=1)

    assert (compute_centroids(30) > compute_centroids(-30) + 1).all()
