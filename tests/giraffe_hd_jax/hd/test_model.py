import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from giraffe_hd_jax import Model, load
from giraffe_hd_jax.hd.generator import Generator
from giraffe_hd_jax.rendering import volume
from tests.support.tiny import TINY, create_random_variables, create_tiny_config


@pytest.fixture(scope="module")
def model():
    return Model(TINY, create_random_variables(TINY), step=7)


def test_render_returns_unit_range_outputs_that_composite_to_image(model):
    output = model.render(model.sample(seed=0, count=3))
    for array in vars(output).values():
        assert array.dtype == np.float32 and 0 <= array.min() < array.max() <= 1
    expected = output.mask * output.foreground + (1 - output.mask) * output.background
    np.testing.assert_allclose(output.image, expected, atol=1e-6)


def test_render_is_independent_of_other_examples(model):
    scenes = model.sample(seed=1, count=19)
    scenes = scenes.replace(scale=scenes.scale * np.where(np.arange(19) == 4, 2, 1)[:, None])
    expected = model.render(scenes).image
    for indices in (4, 18, [17, 2, 4]):
        actual = model.render(scenes[indices]).image
        np.testing.assert_array_equal(actual, expected[np.r_[indices]])


def test_sample_is_prefix_stable_across_counts(model):
    scenes = model.sample(seed=2, count=300)
    jax.tree.map(np.testing.assert_array_equal, model.sample(seed=2, count=3), scenes[:3])
    jax.tree.map(np.testing.assert_array_equal, model.sample(2, 50, first=250), scenes[250:])
    assert len(np.unique(scenes.rotation)) == 300
    assert not scenes.background_translation.any()


def test_render_does_not_clip_large_object(model):
    scene = model.sample(count=2).replace(scale=0.42)
    assert volume.compute_window_length(TINY.generator.object_field, scene.scale) == 20
    unwindowed = jax.jit(lambda: Generator(TINY).apply(model.variables, scene, 2, window=64))()
    np.testing.assert_allclose(model.render(scene).image, unwindowed.image / 2 + 0.5, atol=1e-4)


def test_render_ignores_appearance_at_maximum_inject_index(model):
    scene = model.sample(count=2)
    expected = model.render(scene, inject_index=4).image
    actual = model.render(scene.replace(appearance=1), inject_index=4).image
    np.testing.assert_array_equal(actual, expected)


def test_render_mask_anchor_aligns_mask_with_opacity():
    config = create_tiny_config(generator={"mask_anchor": 100, "object_field": {"samples": 256}})
    variables = create_random_variables(config)
    variables["params"]["object_field"]["density"]["bias"] += 1000
    model = Model(config, variables)
    scene = model.sample().replace(rotation=0, elevation=0, scale=0.05, translation=(0, 0.1, 0.1))
    rows, columns = np.nonzero(model.render(scene).mask[0, ..., 0] > 0.5)
    offset = 15 * 0.1 / (2.732 * np.tan(np.radians(5)))  # The outer rays are 30 pixels apart.
    np.testing.assert_allclose(
        [rows.mean(), columns.mean()], [15.5 - offset, 15.5 + offset], atol=1
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.sample(count=0), "count=0"),
        (lambda model: model.sample(seed=-1), "seed=-1"),
        (lambda model: model.render(model.sample(), inject_index=5), "from 0 to 4"),
        (
            lambda model: model.render(model.sample().replace(rotation=np.nan)),
            "rotation must be finite",
        ),
        (lambda model: model.render(model.sample().replace(scale=0)), "scale must be above 0"),
        (
            lambda model: model.render(dataclasses.replace(model.sample(), shape=np.ones((1, 9)))),
            "needs",
        ),
    ],
)
def test_sample_and_render_report_invalid_arguments(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


def test_export_renders_identically_in_float32_and_closely_in_bfloat16(model, tmp_path):
    path, scene = model.export(tmp_path / "a.safetensors"), model.sample(count=4)
    expected = model.render(scene).image
    loaded = load(path)
    assert (loaded.settings, loaded.step) == (TINY, 7)
    np.testing.assert_array_equal(loaded.render(scene).image, expected)
    assert 0 < np.abs(load(path, precision="bfloat16").render(scene).image - expected).mean() < 0.01


def test_export_omits_dataset_directory(model, tmp_path):
    private_model = Model(
        create_tiny_config(data={"path": "/home/me/secret/cats.zip"}), model.variables
    )
    assert b"secret" not in private_model.export(tmp_path / "a.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda header, tensors: header.update(format_version=99), "version 99.*Upgrade"),
        (lambda header, tensors: header.clear(), "is not from gan-controls"),
        (
            lambda header, tensors: header["settings"].update(model="oasis"),
            "model='oasis' is not known",
        ),
        (lambda header, tensors: tensors.popitem(), "is missing"),
        (lambda header, tensors: tensors[min(tensors)].fill(np.nan), "is not finite"),
    ],
)
def test_load_rejects_invalid_export(model, tmp_path, corrupt, message):
    path = model.export(tmp_path / "a.safetensors")
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["gan-controls"])
    tensors = safetensors.numpy.load(path.read_bytes())
    corrupt(header, tensors)
    path.write_bytes(safetensors.numpy.save(tensors, {"gan-controls": json.dumps(header)}))
    with pytest.raises(ValueError, match=rf"a\.safetensors.*{message}"):
        load(path)


def test_load_reports_path_that_is_not_a_model(model, tmp_path):
    path = model.export(tmp_path / "a.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    cases = {path: "truncated", tmp_path: "not a run directory", tmp_path / "b": "does not exist"}
    for invalid_path, message in cases.items():
        with pytest.raises(ValueError, match=message):
            load(invalid_path)
