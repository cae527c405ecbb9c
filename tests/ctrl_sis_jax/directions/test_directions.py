import dataclasses
import json

import jax
import numpy as np
import pytest

import ctrl_sis_jax
from ctrl_sis_jax.config.directions import DirectionLossConfig
from ctrl_sis_jax.direction_set import compute_expected_norm, rescale_to_expected_norm
from ctrl_sis_jax.directions import baselines, losses
from ctrl_sis_jax.directions.trainer import Trainer
from ctrl_sis_jax.networks import channels
from ctrl_sis_jax.networks.conditioning import Conditioning
from ctrl_sis_jax.networks.generator import Generator
from tests.ctrl_sis_jax.cases import (
    GRADIENT_TOLERANCE,
    assert_matches_reference,
    load_case_model,
    save_case_checkpoint,
)
from tests.ctrl_sis_jax.tiny import (
    create_perturbed_variables,
    create_search_config,
    create_tiny_config,
    get_tiny_model,
    sample_label_maps,
    with_random_directions,
)
from tests.support import torch_writer

KEY = jax.random.key(0)


@pytest.mark.usefixtures("full_precision", "reference_platform")
@pytest.mark.parametrize("variants", [("masked", "scaled"), ("bare",)])
def test_update_directions_matches_reference(variants, tmp_path, monkeypatch):
    model, case = load_case_model("ctrl_sis_loss", tmp_path, z_dim=6)
    conditioning, ones = Conditioning(np.int32(case["label"]), 7), np.ones(4, np.float32)
    pairs = [np.stack([case[f"{x}1"], case[f"{x}2"]], axis=1) for x in "kz"]
    assert_matches_reference(
        rescale_to_expected_norm(case["directions"]), case["masked.directions_used"], 5e-7
    )
    is_default, compute_original_terms = "bare" not in variants, losses.compute_loss_terms
    trainer = Trainer(
        create_search_config(model, count=3, inside_class=is_default, unit_length=is_default), model
    )
    state = trainer.init(KEY)
    state = state._replace(model=state.model | {"params": {"directions": case["directions"]}})

    @jax.jit
    def update(samples, weight, weights):
        """Record the distances, and scale diversity and consistency by `weight`, in one program."""

        def compute_reweighted_terms(*arguments):
            terms, term_weights = compute_original_terms(*arguments), (weight, weight, 1)
            jax.debug.callback(recorded_distances.append, arguments[1])
            return {name: x * terms[name] for name, x in zip(terms, term_weights, strict=True)}

        monkeypatch.setattr(losses, "compute_loss_terms", compute_reweighted_terms)
        return trainer.update_directions(state, conditioning, samples, weights)

    recorded_distances = []
    for variant in variants:
        expected_arrays = {
            key.partition(".")[2]: x for key, x in case.items() if key.startswith(variant)
        }
        strength = case["alpha"] if variant == "scaled" else ones
        samples = losses.EditSamples(case["chosen_class"], *pairs, strength, ones > 0)
        for weight, name in ((0.0, "grad_disentanglement"), (1.0, "grad")):
            new_state, metrics = update(samples, weight, model.weights)
            assert_matches_reference(
                new_state.optimiser[0].mu / 0.1, expected_arrays[name], GRADIENT_TOLERANCE
            )
        jax.effects_barrier()
        actual = metrics | dict(
            zip(("div", "con", "inside", "outside"), recorded_distances[-1], strict=True)
        )
        for name, value in actual.items():
            assert_matches_reference(value, expected_arrays[name])
        after = new_state.model["params"]["directions"]
        np.testing.assert_allclose(after, expected_arrays["directions_after"], rtol=0, atol=2e-6)
        np.testing.assert_array_equal(
            new_state.model["draws"], np.bincount(samples.class_indices, minlength=7)
        )


def test_compute_expected_norm_matches_sample_mean():
    latents = np.random.default_rng(0).normal(size=(20_000, 64))
    assert compute_expected_norm(64) == pytest.approx(
        np.linalg.norm(latents, axis=1).mean(), rel=2e-3
    )


def test_sample_edits_is_uniform_over_present_target_classes():
    config = create_search_config(
        get_tiny_model("oasis"), count=3, classes="Sky, 2", strength=(1, 3), random_sign=True
    )
    labels = np.array([[[0, 0, 0, 0, 1, 2]]] * 3000 + [[[1, 1, 1, 3, 3, 3]]])
    samples = jax.device_get(jax.jit(losses.sample_edits, static_argnums=0)(config, labels, KEY))
    assert samples.is_valid.tolist() == [True] * 3000 + [False]
    np.testing.assert_allclose(
        np.bincount(samples.class_indices[:-1]) / 3000, [0.5, 0, 0.5], atol=0.03
    )
    pairs = np.bincount(samples.direction_indices @ [3, 1], minlength=9).reshape(3, 3) / 3001
    np.testing.assert_allclose(pairs, (1 - np.eye(3)) / 6, atol=0.03)
    assert 1 <= np.abs(samples.strength).min() < 1.1 and abs(samples.strength.mean()) < 0.15
    assert create_search_config(get_tiny_model("oasis")).target_classes == [0, 1, 2]


@pytest.mark.parametrize(
    ("model", "upsampling", "blocks"),
    [("spade", "normal", [0, 2, 3, 4, 5]), ("scgan", "more", [1, 2, 3, 4, 5])],
)
def test_extract_features_has_oasis_resolutions_for_other_generators(model, upsampling, blocks):
    config = create_tiny_config(model, image_size=64, generator={"upsampling": upsampling})
    weights = {"params": create_perturbed_variables(config)["params"]}
    conditioning = Conditioning(
        sample_label_maps(1, 64, 64, range(4)), 4, np.zeros((1, 1, 3), np.float32)
    )

    def compute_differences():
        all_blocks = Generator(config).apply(weights, conditioning).blocks
        actual = losses.extract_features(config, weights, conditioning)
        assert [x.shape[1] for x in actual] == [2, 4, 8, 16, 32, 64]
        return [abs(x - all_blocks[block]).max() for x, block in zip(actual, blocks, strict=False)]

    assert not any(jax.jit(compute_differences)())


def sample_orthonormal_directions(count=3, z_dim=8):
    return np.linalg.qr(np.random.default_rng(0).normal(size=(z_dim, z_dim)))[0][:count]


def assert_recovered(actual, directions):
    unit = actual / np.linalg.norm(actual, axis=1, keepdims=True)
    np.testing.assert_allclose(np.abs(unit @ directions.T), np.eye(len(actual)), atol=0.1)
    assert (actual.max(axis=1) > -actual.min(axis=1)).all()


def test_compute_ganspace_directions_ignores_per_map_offsets():
    rng, directions = np.random.default_rng(1), sample_orthonormal_directions()
    z, axes = rng.normal(size=(300, 10, 8)), sample_orthonormal_directions(3, 20)
    map_offsets = 50 * rng.normal(size=(300, 1, 20))
    features = np.tanh(0.5 * z @ directions.T) * [9, 3, 1] @ axes + map_offsets
    assert_recovered(baselines.compute_ganspace_directions(z, features, 3), directions)
    with pytest.raises(ValueError, match="only 3 directions"):
        baselines.compute_ganspace_directions(z, features, 4)


def test_compute_baseline_directions_recovers_planted_direction():
    model, direction = get_tiny_model("scgan"), sample_orthonormal_directions(1, 3)
    projection = np.float32(0.01 * np.eye(3) + direction.T @ direction)
    variables = jax.tree.map(np.array, model.variables)
    kernels = channels.get_noise_kernels(variables, 3, 4)
    assert len(kernels) == 1 + 6 + 1  # The stem, the routing levels, and one shortcut.
    for kernel in kernels:
        kernel[:] = np.einsum("ijzo,zy->ijyo", kernel, projection)
    planted_model = ctrl_sis_jax.Model(model.settings, variables)
    batch = {"labels": sample_label_maps(16, values=range(4))}
    for method in ("sefa", "ganspace"):
        config = dataclasses.replace(
            create_search_config(planted_model, count=2, ganspace_maps=64), method=method
        )
        assert_recovered(
            baselines.compute_baseline_directions(config, planted_model, [batch] * 4)[:1], direction
        )


def test_generate_shifts_edited_latents_by_multiples_of_expected_norm():
    model, labels = with_random_directions(get_tiny_model("oasis")), sample_label_maps(2)
    z, vectors = model.sample(count=2), model.directions.vectors
    units = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    latents = z[:, None].repeat(4, axis=1)
    latents[:, 0] += compute_expected_norm(3) * units[0, 2]
    latents[:, 1] -= 1.5 * compute_expected_norm(3) * units[1, 0]
    edits, expected = {"Sky": 2, 1: (0, -1.5)}, model.generate(labels, latents)
    dense = np.broadcast_to(z[:, None, None], (2, 32, 32, 3))
    for noise in (z, dense):
        np.testing.assert_allclose(model.generate(labels, noise, edits=edits), expected, atol=1e-5)
    with pytest.warns(UserWarning, match="No label map contains car"):
        model.generate(sample_label_maps(1, values=(0, 1)), edits={"car": 0})


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"skye": 0}, "Did you mean sky"),
        ({"sky": 3}, "directions 0 to 2, and not 3"),
        ({"sky": -1}, "not -1"),
        ({"sky": (0, np.inf)}, "finite"),
        ({"sky": 0, 0: 1}, "twice"),
        ({"car": 0}, "No directions were found for car, only for sky, road"),
    ],
)
def test_generate_rejects_invalid_edit(edits, message):
    with pytest.raises(ValueError, match=message):
        with_random_directions(get_tiny_model("oasis"), classes="sky,road").generate(
            sample_label_maps(1), edits=edits
        )
    with pytest.raises(ValueError, match="no directions"):
        get_tiny_model("oasis").generate(sample_label_maps(1), edits=edits)


def test_export_preserves_directions_and_generator(tmp_path):
    model = with_random_directions(get_tiny_model("oasis"))
    loaded = ctrl_sis_jax.load(model.export(tmp_path / "a.safetensors"))
    np.testing.assert_array_equal(
        *(x.generate(sample_label_maps(1), edits={"sky": 1}) for x in (model, loaded))
    )


@pytest.mark.parametrize("prefix", ["generator.", "oasis.netEMA."])
def test_load_reads_upstream_directions_checkpoint(prefix, tmp_path):
    generator, state = save_case_checkpoint(tmp_path, "oasis_generator", 247)
    vectors = np.random.default_rng(0).standard_normal((183, 5, 64), np.float32)
    state = {prefix + key: array + key.endswith("running_mean") for key, array in state.items()}
    path = torch_writer.save_as_float32(
        state | {"learned_directions": vectors}, tmp_path / "combi.pth"
    )
    (tmp_path / "args.json").write_text(json.dumps({"optim_classes": [1, 3]}))
    model, original = ctrl_sis_jax.load(path), ctrl_sis_jax.load(path, generator=generator)
    assert [model.classes.get_name(i) for i in model.directions.class_indices] == ["person", "car"]
    np.testing.assert_array_equal(original.directions.vectors[[0, 182]], vectors[[1, 0]])
    means = [x.variables["stats"]["block_0"]["norm_0"]["mean"] for x in (model, original)]
    np.testing.assert_allclose(np.subtract(*means), 1, atol=1e-5)
    for extra in ({"learned_directions": np.tile(vectors, 7)}, {"learned_matrix": vectors}):
        with pytest.raises(ValueError, match=r"one finite direction for all layers|not supported"):
            ctrl_sis_jax.load(torch_writer.save_as_float32(state | extra, path))


def test_compute_loss_terms_is_weighted_and_scale_invariant_if_logarithmic():
    config = DirectionLossConfig(consistency=0.2, disentanglement=0.5, logarithmic=True)
    is_valid = np.ones(3)
    distances = losses.Distances(*np.random.default_rng(0).uniform(10, 99, (4, 2, 3)))

    def compute_grads(scales):
        def loss_fn(distances):
            scaled = jax.tree.map(lambda x: x * np.float32(scales)[:, None], distances)
            return sum(losses.compute_loss_terms(config, scaled, is_valid).values())

        return np.array(jax.grad(loss_fn)(distances))

    expected = np.reshape([-1, 0.2, -0.5, 0.5], (4, 1, 1)) / np.array(distances) / 6
    for scales in ([1, 1], [1, 1000]):
        np.testing.assert_allclose(compute_grads(scales), expected, rtol=1e-3)
