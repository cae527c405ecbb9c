import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

from ctrl_sis_jax import presets
from ctrl_sis_jax.config.gan import parse_gan_config
from ctrl_sis_jax.data import synthetic
from ctrl_sis_jax.networks import initializers, spectral_norm
from ctrl_sis_jax.training import losses
from ctrl_sis_jax.training.trainer import Trainer, TrainState
from eval.networks import vgg_loss
from gan_core import read_classes
from gan_core.config.classes import Classes
from gan_core.data.datasets.input_pipeline import get_batch_shapes
from tests.ctrl_sis_jax.tiny import MODELS, create_tiny_config, sample_label_maps

KEY = jax.random.key(0)
BATCH = {
    "image": np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8),
    "labels": sample_label_maps(2, values=range(4)),
}
assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def create_initial_state(trainer):
    return jax.device_get(trainer.init_on_host(KEY))


def count_params(variables):
    return sum(x.size for x in jax.tree.leaves(variables["params"]))


@pytest.mark.parametrize(
    ("model", "variant", "generator", "discriminator"),
    [
        ("oasis", "ade20k", 74_314_691, 22_258_904),
        ("spade", "ade20k_stock", 96_492_483, 5_836_930),
        ("scgan", "ade20k_stock", 60_854_662, 5_190_593),
        ("scgan", "coco_stock", 41_846_838, None),
    ],
)
def test_preset_has_upstream_parameter_counts(model, variant, generator, discriminator):
    config = parse_gan_config(presets.preset(model, variant).to_dict())
    config = dataclasses.replace(config, classes=read_classes(config.data.classes))
    assert count_params(initializers.get_generator_shapes(config)) == generator
    assert discriminator in (None, count_params(initializers.get_discriminator_shapes(config)))


@pytest.mark.parametrize(("model", "is_uniform"), [("oasis", False), ("spade", True)])
def test_initialize_generator_follows_upstream_distributions(model, is_uniform):
    overrides = {"width": 2, "max_channels": 32, "hidden": 64}
    config = create_tiny_config(model, generator=overrides, training={"init_gain": 0.02})
    variables = initializers.initialize_generator(config, np.random.default_rng(0))
    block, xavier = variables["params"]["block_0"], lambda fans: 0.02 * np.sqrt(2 / (9 * fans))
    expected = np.sqrt(1 / (3 * 9 * 32)) if is_uniform else xavier(32 + 32)
    assert block["conv_0"]["kernel"].std() == pytest.approx(expected, rel=0.03)
    assert block["norm_0"]["modulation"]["kernel"].std() == pytest.approx(xavier(64 + 32), rel=0.03)
    normalized = spectral_norm.normalize_kernels(variables["params"], variables["spectral"])
    conv = normalized["block_0"]["conv_0"]
    assert 1 <= np.linalg.norm(conv["kernel"].reshape(-1, 32), 2) < 1.2
    assert not conv["bias"].any()


def test_compute_class_weights_balances_classes_and_ignores_void():
    labels = jnp.array([[[0, 0, 0, 2]]])
    assert_close(
        losses.compute_class_weights(labels, Classes.from_count(3)), [[[2 / 3, 2 / 3, 2 / 3, 2]]]
    )
    assert_close(
        losses.compute_class_weights(0 * labels, Classes.from_count(3, void=0)), 0 * labels
    )


@pytest.mark.parametrize(
    ("epoch", "factor"), [(1, 1), (101, 1), (102, 0.99), (200, 0.01), (300, 0.01)]
)
def test_apply_gradients_decays_learning_rate_once_per_epoch(epoch, factor):
    trainer = Trainer(create_tiny_config("spade", training={"decay_images": (1000, 2000)}))
    params = jnp.zeros(())
    train_state = TrainState(params, trainer.adam.init(params), {})
    assert_close(
        trainer._apply_gradients(train_state, 1.0, jnp.ones(()), jnp.array(5 * epoch - 3)).params,
        -factor,
        1e-4,
    )


def test_step_updates_params_ema_and_spectral_vectors():
    overrides = {"shared_generator_pass": False, "average_decay": 0.75}
    trainer = Trainer(create_tiny_config("oasis", training=overrides))
    old, training = create_initial_state(trainer), trainer.settings.training
    new, metrics = jax.device_get(jax.jit(trainer.step)(old, BATCH, KEY, 0))
    # Adam's first step moves each weight by the learning rate.
    for before, after, learning_rate in zip(
        old, new, (training.learning_rate, training.discriminator_rate), strict=False
    ):
        deltas = jax.tree.leaves(
            jax.tree.map(lambda a, b: np.abs(a - b), before.params, after.params)
        )
        assert np.median(np.concatenate(deltas, axis=None)) == pytest.approx(
            learning_rate, rel=0.05
        )
    compute_ema = functools.partial(jax.tree.map, lambda a, b: 0.75 * a + 0.25 * b)
    jax.tree.map(
        assert_close, new.model["params"], compute_ema(old.generator.params, new.generator.params)
    )
    jax.tree.map(
        assert_close,
        new.averaged_buffers,
        compute_ema(old.generator.buffers, new.generator.buffers),
    )
    vectors = old.discriminator.spectral
    for _ in range(4):
        vectors = spectral_norm.run_power_iteration(old.discriminator.params, vectors)
    jax.tree.map(assert_close, new.discriminator.spectral, vectors)
    vectors = spectral_norm.run_power_iteration(old.generator.params, old.generator.spectral)
    jax.tree.map(
        assert_close,
        new.generator.spectral,
        spectral_norm.run_power_iteration(new.generator.params, vectors),
    )
    assert_close(metrics["discriminator"], metrics["real"] + metrics["fake"] + metrics["label_mix"])


def test_recalibrate_batch_stats_starts_from_ema_and_is_idempotent():
    trainer = Trainer(
        create_tiny_config("oasis", generator={"z_dim": 0}, training={"refresh_batches": 51})
    )
    state = jax.device_put(trainer.init_on_host(KEY))
    recalibrated = trainer.recalibrate_batch_stats(state, iter([BATCH] * 60), KEY)
    jax.tree.map(
        np.testing.assert_array_equal,
        trainer.recalibrate_batch_stats(recalibrated, iter([BATCH] * 60), KEY),
        recalibrated,
    )
    # At 32 pixels the stem sees each map's first pixel, through its central tap.
    stems = np.asarray(state.model["params"]["stem"]["kernel"])[1, 1, BATCH["labels"][:, 0, 0]]
    actual, initial_weight = recalibrated.model["stats"]["block_0"]["norm_0"], 0.9**51
    assert_close(actual["mean"], (1 - initial_weight) * stems.mean(axis=0))
    assert_close(
        actual["variance"], initial_weight + (1 - initial_weight) * stems.var(axis=0, ddof=1)
    )


def create_random_vgg19(directory):
    rng, state, inputs = np.random.default_rng(0), {}, 3
    for index, outputs in ((0, 64), (2, 64), (5, 128)):
        state[f"features.{index}.weight"] = rng.normal(0, 0.05, (outputs, inputs, 3, 3))
        state[f"features.{index}.bias"], inputs = rng.normal(0, 0.05, outputs), outputs
    safetensors.numpy.save_file(jax.tree.map(np.float32, state), directory / "vgg.safetensors")
    return vgg_loss.load_perceptual_network("vgg19", directory / "vgg.safetensors", layers=2), state


def test_perceptual_loss_weights_first_layer_of_each_stage(tmp_path):
    vgg, state = create_random_vgg19(tmp_path)
    fake, real = np.random.default_rng(1).uniform(-1, 1, (2, 1, 8, 8, 3)).astype(np.float32)

    def apply_layer(x, index):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(x, ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1)
        )
        y = np.einsum("hwcij,ocij->hwo", windows, state[f"features.{index}.weight"])
        return np.maximum(y + state[f"features.{index}.bias"], 0)

    first = [apply_layer(x[0], 0) for x in (fake, real)]
    second = [
        apply_layer(apply_layer(x, 2).reshape(4, 2, 4, 2, 64).max(axis=(1, 3)), 5) for x in first
    ]
    expected = np.abs(np.subtract(*first)).mean() / 32 + np.abs(np.subtract(*second)).mean() / 16
    assert_close(vgg_loss.perceptual_loss(vgg.module, vgg.variables, fake, real), expected)


@pytest.mark.long
def test_step_lowers_scgan_in_bfloat16_and_keeps_float32_state(tmp_path):
    changes = {"loss": {"vgg": 1, "aux_by_vgg": True}, "data": {"instance_edges": True}}
    changes |= {"image_size": 64, "generator": {"upsampling": "more"}}
    trainer = Trainer(
        create_tiny_config("scgan", precision="bfloat16", **changes),
        vgg=create_random_vgg19(tmp_path)[0],
    )
    state = jax.eval_shape(trainer.init, KEY)
    inputs = (state, get_batch_shapes(trainer.settings), KEY, 0, *trainer.frozen)
    lowered = jax.jit(trainer.step).trace(*inputs).lower(lowering_platforms=("tpu", "cuda"))
    new, metrics = lowered.out_info
    assert jax.tree.map(lambda x: x.dtype, new) == jax.tree.map(lambda x: x.dtype, state)
    assert {x.dtype.name for x in metrics.values()} == {"float32"}
    assert {"vgg", "aux", "pixels"} < set(metrics)
    assert "bf16" in lowered.as_text()


@pytest.mark.parametrize("model", MODELS)
def test_preset_small_has_generator_under_five_megabytes(model):
    config = parse_gan_config(presets.preset(model, "small").to_dict())
    shapes = initializers.get_generator_shapes(
        dataclasses.replace(config, classes=Classes.from_count(12))
    )
    assert 4 * sum(x.size for x in flatten_dict(shapes).values()) < 4.95e6


def test_render_scene_colors_each_class_by_its_blend_weights():
    scenes = [synthetic.render_scene(index, (32, 48)) for index in range(40)]
    for image, labels, blend_weights in scenes:
        for label in np.unique(labels):
            blend = (blend_weights[label] @ synthetic.BASE_COLORS[label]).clip(0, 255)
            assert np.abs(image[labels == label].mean(axis=0) - blend).max() < 25
    assert np.std([scene.blend_weights for scene in scenes], axis=0).min() > 0.1


def test_trainer_applies_noise_gain_and_noise_rate():
    default_trainer, noise_trainer = (
        Trainer(create_tiny_config("oasis", training=training))
        for training in ({}, {"noise_gain": 0.5, "noise_rate": 0})
    )
    old = create_initial_state(default_trainer).generator
    train_state = create_initial_state(noise_trainer).generator
    grads = jax.tree.map(np.ones_like, train_state.params)
    new = noise_trainer._apply_gradients(train_state, 0.1, grads, jnp.array(0), noise_rate=0)
    stems = [np.asarray(x.params["stem"]["kernel"]) for x in (old, train_state, new)]
    is_noise = np.broadcast_to((np.arange(3 + 4) < 3)[:, None], stems[0].shape)
    assert_close(stems[1], np.where(is_noise, 0.5, 1) * stems[0])
    assert_close(stems[2] - stems[1], np.where(is_noise, 0, -0.1))
