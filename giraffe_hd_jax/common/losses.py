"""The unweighted GAN losses, R1 penalty and mask losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gan_core.ops.remat import map_microbatches
from gan_core.types import FeatureMaps, Metrics, Scalar, Variables

Logits = Float[Array, " batch"]


def compute_logits(discriminator: Any, params: Variables, images: FeatureMaps) -> Logits:
    """Apply `discriminator` to `images`, in `settings.accumulation` microbatches."""

    def apply_discriminator(microbatch: FeatureMaps) -> tuple[Logits, None]:
        return discriminator.apply({"params": params}, microbatch), None

    return map_microbatches(apply_discriminator, discriminator.settings.accumulation, images)[0]


def discriminator_loss(real_logits: Logits, fake_logits: Logits) -> Scalar:
    """Return the discriminator's logistic loss."""
    return jax.nn.softplus(-real_logits).mean() + jax.nn.softplus(fake_logits).mean()


def compute_discriminator_objective(
    discriminator_fn: Callable[[FeatureMaps], Logits],
    real_images: FeatureMaps,
    fake_images: FeatureMaps,
) -> tuple[Scalar, Metrics]:
    """Return the discriminator's loss, and the metrics to log.

    The metric "real_sign", the mean sign of the real logits, is ADA's overfitting heuristic.
    """
    real_logits, fake_logits = discriminator_fn(real_images), discriminator_fn(fake_images)
    loss = discriminator_loss(real_logits, fake_logits)
    return loss, {
        "discriminator": loss,
        "real_score": real_logits.mean(),
        "fake_score": fake_logits.mean(),
        "real_sign": jnp.sign(real_logits).mean(),
    }


def generator_loss(fake_logits: Logits) -> Scalar:
    """Return the generator's non-saturating logistic loss."""
    return jax.nn.softplus(-fake_logits).mean()


def r1_penalty(
    discriminator_fn: Callable[[FeatureMaps], Logits], real_images: FeatureMaps
) -> Scalar:
    """Return the batch mean of the squared norm of the logits' gradient at `real_images`."""
    grads = jax.grad(lambda images: discriminator_fn(images).sum())(real_images)
    return jnp.sum(grads**2) / len(real_images)


def count_mask_crossings(mask: FeatureMaps) -> Scalar:
    """Return the mean number of times that a pixel row crosses the mask's boundary.

    It is at most 2 for a convex mask, and much larger for a noisy one.
    """
    is_foreground = mask > 0.5
    return (is_foreground[:, :, 1:] != is_foreground[:, :, :-1]).sum(axis=2).mean()


def compute_mask_losses(mask: FeatureMaps, box: FeatureMaps, min_coverage: float) -> Metrics:
    """Return GIRAFFE HD's bounding-box, coverage and binarization losses.

    Args:
        mask: The generated masks, in [0, 1].
        box: The projected bounding boxes, in [0, 1]. Mask values outside them are penalized.
        min_coverage: The mean mask value over the batch below which coverage is penalized.
    """
    return {
        "box": jnp.mean((1 - box) * mask),
        "coverage": jax.nn.relu(min_coverage - mask.mean()),
        "binarisation": jnp.minimum(mask, 1 - mask).mean(),
    }
