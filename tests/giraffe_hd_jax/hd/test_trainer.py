import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gan_core.training.trainer import compute_linear_schedule
from giraffe_hd_jax.common.optimizer import TrainState, compute_ema_decay
from giraffe_hd_jax.hd.discriminator import Discriminator, compute_minibatch_stddev
from giraffe_hd_jax.hd.generator import Generator
from giraffe_hd_jax.hd.trainer import State, Trainer, sample_inject_indices
from giraffe_hd_jax.rendering import camera, volume
from giraffe_hd_jax.scene.config import GiraffeHdConfig
from giraffe_hd_jax.scene.scene import sample_scenes
from tests.support.images import create_noise_images
from tests.support.tiny import (
    TINY,
    create_random_variables,
    create_tiny_config,
    sample_variables_like,
)

assert_allclose = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-6)


def create_trained_state(trainer):
    """Return a late-training state, whose second moments of 1 make updates linear in gradients."""
    shapes = jax.eval_shape(trainer.init, jax.random.key(0))
    model = create_random_variables(TINY)

    def create_train_state(template, seed):
        params = sample_variables_like(template.params, seed)
        ones = jax.tree.map(np.ones_like, params)
        return TrainState(
            params, template.optimiser._replace(count=np.int32(9999), mu=ones, nu=ones)
        )

    return State(
        create_train_state(shapes.generator, 1),
        create_train_state(shapes.discriminator, 2),
        model,
        np.float32(0),
    )


def generate_images(params, key):
    scene_key, mixing_key, noise_key = jax.random.split(key, 3)
    scene = sample_scenes(TINY, scene_key, 4, training=True)
    index = sample_inject_indices(TINY, mixing_key)
    return Generator(TINY).apply({"params": params}, scene, index, key=noise_key), scene


def compute_logits(params, images):
    return Discriminator(TINY).apply({"params": params}, images)


@jax.jit
@jax.grad
def compute_discriminator_grads(params, real, fake):
    return jnp.mean(
        jnp.logaddexp(0, -compute_logits(params, real))
        + jnp.logaddexp(0, compute_logits(params, fake))
    )


@jax.jit
@jax.grad
def compute_r1_grads(params, real):
    image_grads = jax.grad(lambda images: compute_logits(params, images).sum())(real)
    return 10 / 2 * 16 * (image_grads**2).sum((1, 2, 3)).mean()


@jax.jit
@functools.partial(jax.grad, has_aux=True)
def compute_generator_grads(params, discriminator, key, padding):
    output, scene = generate_images(params, key)
    rays = camera.transform_rays_to_object(camera.generate_camera_rays(scene, 10, 16), scene)
    box = volume.render_box_mask(rays, TINY.generator.object_field, padding, 32)
    loss = (
        jnp.logaddexp(0, -compute_logits(discriminator, output.image)).mean()
        + 14 * ((1 - box) * output.mask).mean()
    )
    loss += (
        14 * jnp.maximum(0, 0.9 - output.mask.mean()) + 4 * (0.5 - abs(output.mask - 0.5)).mean()
    )
    return loss, output.image


def apply_reference_adam(params, moments, grads):
    moments = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * np.square(g), moments, grads)
    updates = jax.tree.map(lambda v, g: 5e-4 * np.asarray(g) / (v**0.5 + 1e-8), moments, grads)
    return jax.tree.map(np.subtract, params, updates), moments


@pytest.mark.parametrize("shared", [False, True])
def test_step_matches_reference_update(shared):
    trainer = Trainer(
        create_tiny_config(loss={"min_coverage": 0.9}, training={"shared_generator_pass": shared})
    )
    state = create_trained_state(trainer)
    batch = create_noise_images(4)
    key = jax.random.key(3)
    step = jax.jit(trainer.step)
    real = np.float32(batch / 127.5 - 1)
    first_key, second_key = jax.random.split(key)
    old_generator, generator_adam = state.generator
    old_discriminator, discriminator_adam = state.discriminator
    _, fake = compute_generator_grads(
        old_generator, old_discriminator, second_key if shared else first_key, 0.0
    )
    for index, padding, is_r1_step in [(4800, 0.048, True), (20_001, 0.1, False)]:
        grads = compute_discriminator_grads(old_discriminator, real, fake)
        discriminator, moments = apply_reference_adam(
            old_discriminator, discriminator_adam.nu, grads
        )
        if is_r1_step:
            grads = compute_r1_grads(discriminator, real)
            discriminator, _ = apply_reference_adam(discriminator, moments, grads)
        grads, _ = compute_generator_grads(old_generator, discriminator, second_key, padding)
        params, _ = apply_reference_adam(old_generator, generator_adam.nu, grads)
        beta = 0.5 ** (32 / 10_000)
        ema_params = jax.tree.map(
            lambda ema, value, decay=beta: decay * ema + (1 - decay) * value,
            state.model["params"],
            params,
        )

        new_state, metrics = step(state, batch, key, index)
        assert (metrics["r1"] > 0) == is_r1_step and metrics["coverage"] > 0
        jax.tree.map(np.testing.assert_array_equal, new_state.model["noise"], state.model["noise"])
        for actual, expected, initial in [
            (new_state.discriminator.params, discriminator, old_discriminator),
            (new_state.generator.params, params, old_generator),
            (new_state.model["params"], ema_params, state.model["params"]),
        ]:
            jax.tree.map(assert_same_update, actual, expected, initial)


def assert_same_update(actual, expected, initial):
    rounding = 2 * np.spacing(np.abs(initial).max())
    np.testing.assert_allclose(
        actual - initial, expected - initial, rtol=5e-3, atol=rounding + 2e-8
    )


@pytest.mark.long
def test_step_in_bfloat16_keeps_float32_params_and_approximates_gradient():
    trainer = Trainer(create_tiny_config(precision="bfloat16", loss={"min_coverage": 0.9}))
    key = jax.random.key(3)
    state = create_trained_state(trainer)
    new_state, _ = jax.jit(trainer.step)(state, create_noise_images(4), key, 16_000)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, new_state, state))
    expected_grads, _ = compute_generator_grads(
        state.generator.params, new_state.discriminator.params, jax.random.split(key)[1], 0.1
    )
    # With beta1 = 0, the first moment is the gradient.
    actual_grads = new_state.generator.optimiser.mu
    actual, expected = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(grads)])
        for grads in (actual_grads, expected_grads)
    )
    assert 0 < np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_apply_gradients_scales_field_learning_rate_and_decays():
    trainer = Trainer(create_tiny_config(training={"field_rate": 0.2, "decay_images": (400, 800)}))
    zeros = {"object_field": jnp.zeros(()), "object_mapping": jnp.zeros(())}
    train_state = TrainState(zeros, trainer.adam.init(zeros))
    for step, factor in [(100, 1), (150, 0.55), (900, 0.1)]:
        params, _ = trainer.apply_gradients(train_state, jax.tree.map(jnp.ones_like, zeros), step)
        assert_allclose(
            [params["object_mapping"], params["object_field"]], [-5e-4 * factor, -1e-4 * factor]
        )


def test_compute_linear_schedule_and_ema_decay_warmup():
    assert_allclose(
        compute_linear_schedule(jnp.array([0, 10, 20, 50, 99]), 10, 50), [0, 0, 0.25, 1, 1]
    )
    assert compute_linear_schedule(jnp.array(0), 0, 0) == 1
    config = create_tiny_config(training={"average_half_life": 500, "average_ramp": 0.05}).training
    assert_allclose(
        [compute_ema_decay(config, 199) ** 10, compute_ema_decay(config, 10**6) ** 500], 0.5
    )


def test_sample_inject_indices_is_independent_per_example():
    indices = sample_inject_indices(create_tiny_config(batch_size=8000), jax.random.key(0))
    np.testing.assert_allclose(np.bincount(indices) / 8000, [0.2] * 5, atol=0.02)


def test_generator_training_noise_differs_between_examples():
    @jax.jit
    def render_duplicates(key):
        scene = sample_scenes(TINY, key, 1).replace(rotation=jnp.zeros(2))
        return Generator(TINY).apply(create_random_variables(TINY), scene, 2, key=key)

    output = render_duplicates(jax.random.key(0))
    assert np.ptp(output.foreground, axis=0).mean() > 1e-3
    assert np.ptp(output.background, axis=0).mean() > 1e-3


def test_compute_minibatch_stddev_strides_groups_over_batch():
    x = create_noise_images(8, 4, 4).astype(np.float32)
    assert_allclose(
        compute_minibatch_stddev(x), [x[index % 2 :: 2].std(axis=0).mean() for index in range(8)]
    )


@pytest.mark.parametrize(
    ("size", "generator", "discriminator"),
    [
        (64, 9_743_844, 26_488_833),
        (256, 12_665_464, 28_864_129),
        (512, 12_747_970, 28_982_849),
        (1024, 12_789_228, 29_012_513),
    ],
)
def test_init_parameter_counts_match_upstream(size, generator, discriminator):
    shapes = jax.eval_shape(Trainer(GiraffeHdConfig(image_size=size)).init, jax.random.key(0))
    counts = [sum(leaf.size for leaf in jax.tree.leaves(network.params)) for network in shapes[:2]]
    unused_view_param_count = (24 + 1) * (128 + 64)
    assert counts == [generator - unused_view_param_count, discriminator]
