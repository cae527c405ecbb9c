import jax
import numpy as np
import pytest

import ctrl_sis_jax
import giraffe_hd_jax
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.networks import channels, spectral_norm
from ctrl_sis_jax.networks.conditioning import Conditioning
from ctrl_sis_jax.networks.generator import Generator
from gan_core import media
from tests.ctrl_sis_jax.tiny import (
    MODELS,
    create_perturbed_variables,
    create_tiny_config,
    get_tiny_model,
    sample_label_maps,
)
from tests.support.transfers import measure_transfers, record_compilations


@pytest.mark.parametrize("name", MODELS)
def test_generate_matches_unfolded_generator_with_per_pixel_noise(name):
    model, labels = get_tiny_model(name), sample_label_maps(2)
    z = np.random.default_rng(1).normal(size=(2, 4, 3)).astype(np.float32)
    indices = np.where(labels == 255, 3, labels)
    conditioning = Conditioning(indices, 4, z[np.arange(2)[:, None, None], indices])
    stored = model.variables
    variables = {
        "params": spectral_norm.normalize_kernels(stored["params"], stored["spectral"]),
        "stats": stored["stats"],
    }
    expected = (jax.jit(Generator(model.settings).apply)(variables, conditioning).image + 1) / 2
    actual = model.generate(labels, z)
    assert actual.dtype == np.float32 and actual.std() > 0.02
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_insert_noise_channels_preserves_images(name):
    noiseless_config, noisy_model = (
        create_tiny_config(name, generator={"z_dim": 0}),
        get_tiny_model(name),
    )
    variables = create_perturbed_variables(noiseless_config)
    widened = Model(noisy_model.settings, channels.insert_noise_channels(variables, 3, 4))
    expected = Model(noiseless_config, variables).generate(sample_label_maps(2))
    np.testing.assert_allclose(
        widened.generate(sample_label_maps(2), noisy_model.sample(count=2)), expected, atol=1e-5
    )


def test_generate_is_independent_of_other_examples():
    model, labels = get_tiny_model("oasis"), sample_label_maps(7)
    z = model.sample(3, 7)
    batch_images = model.generate(labels, z)
    np.testing.assert_array_equal(
        model.generate(labels[5], model.sample(3, first=5))[0], batch_images[5]
    )
    np.testing.assert_array_equal(model.generate(labels[5], z)[5], batch_images[5])
    np.testing.assert_array_equal(
        model.generate(labels, z[:, None].repeat(4, axis=1)), batch_images
    )


def test_generate_pads_and_crops_indivisible_sizes():
    model, labels = get_tiny_model("oasis"), sample_label_maps(1, 20, 27)
    padded = np.pad(labels, ((0, 0), (0, 12), (0, 5)), "edge")
    np.testing.assert_array_equal(model.generate(labels), model.generate(padded)[:, :20, :27])


def test_generate_rounds_on_the_device_without_compiling_the_generator_again(caplog):
    model, labels = get_tiny_model("oasis"), sample_label_maps(5)
    expected = media.to_uint8(model.generate(labels))
    with measure_transfers() as transfers, record_compilations(caplog) as messages:
        actual = model.generate(labels, dtype=np.uint8)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert transfers.fetched == expected.size
    assert all("_quantize_arrays" in line or "_split_examples" in line for line in messages)
    with pytest.raises(ValueError, match="dtype='int32' is not supported"):
        model.generate(labels, dtype="int32")


def test_with_class_codes_changes_only_named_classes():
    model = get_tiny_model("oasis")
    z, replacements = model.sample(0), model.sample(1, 2)
    latents = model.with_class_codes(z, ["Car", 255], replacements)
    np.testing.assert_array_equal(latents[:, :2], np.broadcast_to(z, (2, 2, 3)))
    np.testing.assert_array_equal(latents[:, 2:], replacements[:, None].repeat(2, axis=1))
    labels = sample_label_maps(1, values=(0, 1))
    np.testing.assert_array_equal(model.generate(labels, latents)[1], model.generate(labels, z)[0])


@pytest.mark.parametrize(
    ("labels", "z", "message"),
    [
        (sample_label_maps(1, values=(0, 3)), None, r"value 3 \(\d+ pixels\) is outside 0 to 2"),
        (sample_label_maps(1, values=(0, -1)), None, "value -1"),
        (sample_label_maps(1) / 2, None, "integer dtype"),
        (sample_label_maps(1)[..., None], None, r"shape \[count, height, width\]"),
        ([sample_label_maps(1)[0], sample_label_maps(1, 8)[0]], None, "one size"),
        (sample_label_maps(2), np.zeros((3, 3)), "labels has 2, z has 3"),
        (sample_label_maps(1), np.zeros((1, 3, 3)), r"needs \[count, 3\] or \[count, 4, 3\]"),
        (sample_label_maps(1), np.full((1, 3), np.nan), "finite"),
    ],
)
def test_generate_rejects_invalid_input(labels, z, message):
    with pytest.raises(ValueError, match=message):
        get_tiny_model("oasis").generate(labels, z)


def test_export_preserves_classes_and_images(tmp_path):
    model = get_tiny_model("scgan")
    loaded = ctrl_sis_jax.load(model.export(tmp_path / "a.safetensors"))
    assert (loaded.classes.names, loaded.classes.void) == (("sky", "road", "car"), 255)
    np.testing.assert_array_equal(
        loaded.generate(sample_label_maps(1)), model.generate(sample_label_maps(1))
    )
    with pytest.raises(ValueError, match=r"launch\.edit"):
        giraffe_hd_jax.load(tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=r"launch\.render"):
        ctrl_sis_jax.load(giraffe_hd_jax.DEMO)


def test_generate_in_bfloat16_approximates_float32():
    model = get_tiny_model("scgan")
    bfloat16_model = Model(create_tiny_config("scgan", precision="bfloat16"), model.variables)
    labels = sample_label_maps(2)
    assert 0 < np.abs(bfloat16_model.generate(labels) - model.generate(labels)).mean() < 0.02
