"""Reference implementations of the ops, and their comparison with the optimized ones."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
FIR_KERNEL = np.outer([1, 3, 3, 1], [1, 3, 3, 1]).astype(np.float32) / 64


def sample_normal(*shape):
    """Return float32 standard normal values, seeded by `shape`."""
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def reference_conv(x, kernel, stride=1, padding=(0, 0), spread=1):
    """Convolve NHWC `x` with HWIO `kernel` at full precision. `spread` is the input dilation."""
    return lax.conv_general_dilated(
        x,
        kernel,
        [stride] * 2,
        [padding] * 2,
        [spread] * 2,
        None,
        DIMENSION_NUMBERS,
        precision="highest",
    )


def apply_reference_fir(x, padding, **options):
    """Filter each channel of `x` with `FIR_KERNEL`. `options` go to `reference_conv`."""
    kernel = FIR_KERNEL[:, :, None, None] * np.eye(x.shape[-1], dtype=np.float32)
    return reference_conv(x, kernel, padding=padding, **options)


def compute_derivatives(op, x, weights):
    """Return `op(x, weights)`, and the gradients of a loss and of two gradient penalties."""

    def loss_fn(x, weights):
        return jnp.sin(op(x, weights)).sum()

    def r1_penalty(x, weights):
        return jnp.sum(jax.grad(loss_fn)(x, weights) ** 2)

    def weight_penalty(x, weights):
        return jnp.sum(jax.grad(loss_fn, 1)(x, weights) ** 2)

    losses = (loss_fn, r1_penalty, weight_penalty)
    return op(x, weights), [jax.grad(loss, (0, 1))(x, weights) for loss in losses]


def assert_matches_reference(optimized_op, reference_op, x, weights):
    """Assert that both ops have the same outputs, and the same first and second derivatives."""
    with jax.default_matmul_precision("highest"):
        actual, expected = (
            jax.jit(compute_derivatives, static_argnums=0)(op, x, weights)
            for op in (optimized_op, reference_op)
        )
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, atol=1e-4 * np.abs(expected_leaf).max()
        )
