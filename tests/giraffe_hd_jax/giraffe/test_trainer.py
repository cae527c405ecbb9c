import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gan_core.config.schema import override_config
from giraffe_hd_jax.giraffe import presets
from giraffe_hd_jax.giraffe.generator import Generator
from giraffe_hd_jax.giraffe.networks import Discriminator
from giraffe_hd_jax.giraffe.prior import sample_object_scenes
from giraffe_hd_jax.giraffe.trainer import Trainer
from giraffe_hd_jax.loading.loader import parse_config
from tests.support.images import create_noise_images
from tests.support.tiny import TINY_GIRAFFE


@pytest.fixture(scope="module")
def state():
    state = jax.device_get(jax.jit(Trainer(TINY_GIRAFFE).init)(jax.random.key(0)))
    # Nonzero second moments make updates nearly linear in the gradients. The EMA is negated so
    # that it differs from the parameters.
    generator, discriminator = (
        network._replace(optimiser=jax.tree.map(lambda moment: moment + 1e-4, network.optimiser))
        for network in state[:2]
    )
    return state._replace(
        generator=generator,
        discriminator=discriminator,
        model=jax.tree.map(np.negative, state.model),
    )


def generate_images(params, key):
    scene_key, noise_key = jax.random.split(key)
    scene = sample_object_scenes(TINY_GIRAFFE, scene_key, 4, training=True)
    return Generator(TINY_GIRAFFE).apply({"params": params}, scene, key=noise_key)


def compute_logits(params, images):
    return Discriminator(TINY_GIRAFFE).apply({"params": params}, images)


def get_params(state):
    return state.generator.params, state.discriminator.params, state.model["params"]


def apply_reference_rmsprop(params, grads, learning_rate):
    return jax.tree.map(
        lambda param, grad: (
            param - learning_rate * grad / (jnp.sqrt(0.99e-4 + 0.01 * grad**2) + 1e-8)
        ),
        params,
        grads,
    )


@pytest.mark.parametrize("shared", [False, True])
def test_step_matches_reference_update(state, shared):
    batch = create_noise_images(4)
    key = jax.random.key(3)
    real = np.float32(batch / 255)
    first_key, second_key = jax.random.split(key)

    @jax.jit
    def run_reference_step(old_generator, old_discriminator, ema_params):
        def generator_loss_fn(params):
            fake_logits = compute_logits(old_discriminator, generate_images(params, first_key))
            return jnp.logaddexp(0, -fake_logits).mean()

        params = apply_reference_rmsprop(
            old_generator, jax.grad(generator_loss_fn)(old_generator), 5e-4
        )
        fake = (
            generate_images(old_generator, first_key)
            if shared
            else generate_images(params, second_key)
        )

        def discriminator_loss_fn(discriminator):
            image_grads = jax.grad(lambda images: compute_logits(discriminator, images).sum())(real)
            real_logits = compute_logits(discriminator, real)
            fake_logits = compute_logits(discriminator, fake)
            terms = jnp.logaddexp(0, -real_logits) + jnp.logaddexp(0, fake_logits)
            return (terms + 10 * (image_grads**2).sum((1, 2, 3))).mean()

        discriminator = apply_reference_rmsprop(
            old_discriminator, jax.grad(discriminator_loss_fn)(old_discriminator), 1e-4
        )
        ema_params = jax.tree.map(
            lambda ema, value: 0.999 * ema + 0.001 * value, ema_params, params
        )
        return params, discriminator, ema_params

    trainer = Trainer(
        override_config(TINY_GIRAFFE, {"training": {"shared_generator_pass": shared}})
    )
    new_state, _ = jax.jit(trainer.step)(state, batch, key, 7)
    initial_params = get_params(state)
    trees = (initial_params, get_params(new_state), run_reference_step(*initial_params))
    for initial, actual, expected in zip(*map(jax.tree.leaves, trees), strict=True):
        tolerance = 3 * np.spacing(np.abs(initial).max())
        np.testing.assert_allclose(actual - initial, expected - initial, rtol=5e-3, atol=tolerance)


def test_init_samples_each_layer_uniformly_within_inverse_sqrt_fan_in():
    state = jax.jit(Trainer(parse_config(presets.preset("cats").to_dict())).init)(jax.random.key(0))
    layers = jax.tree.leaves(
        [network.params for network in state[:2]], is_leaf=lambda node: "kernel" in node
    )
    for layer in layers:
        bound = np.prod(layer["kernel"].shape[:-1]) ** -0.5
        values = np.concatenate([np.ravel(param) for param in layer.values()]) / bound
        assert np.abs(values).max() <= 1 + 1e-6 and abs(values.std() - 3**-0.5) < 0.1
    assert len(layers) == 16 + 10 + 5 + 5


@pytest.mark.parametrize("name", [*presets.VARIANTS, "small"])
def test_preset_parameter_counts_match_paper(name):
    config = parse_config(presets.preset(name).to_dict())
    state = jax.eval_shape(Trainer(config).init, jax.random.key(0))
    counts = [sum(leaf.size for leaf in jax.tree.leaves(network.params)) for network in state[:2]]
    if name == "small" or name.startswith("clevr2345"):
        assert counts[0] < 411_595
    else:
        assert counts == {64: [411_595, 2_763_776], 256: [748_497, 2_802_432]}[config.image_size]


@pytest.mark.long
def test_step_in_bfloat16_keeps_float32_params_and_approximates_losses(state):
    inputs = state, create_noise_images(4), jax.random.key(0), 0
    trainer = Trainer(override_config(TINY_GIRAFFE, {"precision": "bfloat16"}))
    new_state, actual = jax.jit(trainer.step)(*inputs)
    _, expected = jax.jit(Trainer(TINY_GIRAFFE).step)(*inputs)
    assert {leaf.dtype for leaf in jax.tree.leaves(new_state)} == {np.dtype("float32")}
    for name in ("generator", "discriminator", "r1"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=0.03)
