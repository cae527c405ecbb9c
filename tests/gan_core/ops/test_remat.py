import jax
import jax.numpy as jnp
import numpy as np

from gan_core.ops.remat import map_microbatches

WEIGHTS, BATCH = np.random.default_rng(0).normal(0, 0.2, (2, 64, 64)).astype(np.float32)


def create_penalty_gradient_fn(microbatch_count):
    """Return the jitted gradient of an R1-like penalty on a network with large activations."""

    def apply_network(weights, batch):
        def apply_to_microbatch(x):
            hidden = jnp.tanh(x[:, :, None] * weights[None])
            return jnp.tanh(hidden @ weights).sum(axis=(1, 2)), hidden.mean()

        logits, mean = map_microbatches(apply_to_microbatch, microbatch_count, batch)
        return logits @ jnp.arange(64.0) + mean

    return jax.jit(
        jax.grad(lambda weights: (jax.grad(apply_network, 1)(weights, BATCH) ** 2).mean())
    )


def test_map_microbatches_matches_full_batch_gradient_in_less_memory():
    full_batch, microbatched = (
        create_penalty_gradient_fn(count).lower(WEIGHTS).compile() for count in (1, 16)
    )
    actual, expected = microbatched(WEIGHTS), full_batch(WEIGHTS)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
    full_batch_bytes = full_batch.memory_analysis().temp_size_in_bytes
    assert microbatched.memory_analysis().temp_size_in_bytes < full_batch_bytes / 4


def test_map_microbatches_uses_distinct_key_per_microbatch():
    samples, _ = map_microbatches(
        lambda x, key: (jax.random.normal(key, x.shape), None), 4, BATCH, jax.random.key(0)
    )
    assert len(np.unique(samples[:, 0])) == 64
