"""The adversarial losses: OASIS's segmentation loss, and the hinge loss of SPADE and SC-GAN."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ctrl_sis_jax.networks.discriminators import DiscriminatorOutput
from ctrl_sis_jax.networks.indexing import Indices, count_classes, look_up_classes, select_channels
from gan_core.config.classes import Classes
from gan_core.types import FeatureMaps, Metrics, Scalar

DiscriminatorFn = Callable[[FeatureMaps], DiscriminatorOutput]
PixelValues = Float[Array, "batch height width"]


def compute_class_weights(labels: Indices, classes: Classes) -> PixelValues:
    """Return per-pixel weights that give each class in the batch equal total weight, and void 0."""
    counts = count_classes(labels, classes.channels).sum(axis=0)
    is_present = (counts > 0) & (jnp.arange(classes.channels) != classes.void_index)
    weights = labels.size / jnp.maximum(is_present.sum() * counts.astype(jnp.float32), 1)
    return look_up_classes(jnp.where(is_present, weights, 0), labels)


def _compute_cross_entropy(logits: FeatureMaps, targets: Indices) -> PixelValues:
    return jax.nn.logsumexp(logits, axis=-1) - select_channels(logits, targets)


def balanced_loss(logits: FeatureMaps, labels: Indices, weights: PixelValues) -> Scalar:
    """Return the weighted cross-entropy of classifying each pixel as a real pixel of its class.

    Channel 0 of `logits` is "fake", so class `c` has channel `c + 1`.
    """
    return (weights * _compute_cross_entropy(logits, labels + 1)).mean()


def compute_segmentation_terms(
    discriminators: Sequence[DiscriminatorFn],
    fake: FeatureMaps,
    real: FeatureMaps,
    labels: Indices,
    weights: PixelValues,
    mix_mask: Bool[Array, "batch height width"],
) -> Metrics:
    """Return the unweighted "real", "fake" and "label_mix" losses of OASIS's discriminator.

    Args:
        discriminators: The passes on the fake, real and mixed images. Each pass has a separate
            estimate of the spectral norms.
        fake: The generated images, in [-1, 1].
        real: The real images, in [-1, 1].
        labels: The class index of each pixel.
        weights: The result of `compute_class_weights`.
        mix_mask: True where LabelMix takes the real image.
    """
    mask = mix_mask[..., None]
    images = (fake, real, jnp.where(mask, real, fake))
    fake_logits, real_logits, mixed_logits = (
        discriminator(image).scores[0]
        for discriminator, image in zip(discriminators, images, strict=True)
    )
    return {
        "real": balanced_loss(real_logits, labels, weights),
        # A GPU would write the gradient of a slice of channel 0 as a padded copy of the logits.
        "fake": _compute_cross_entropy(fake_logits, jnp.zeros_like(labels)).mean(),
        "label_mix": ((mixed_logits - jnp.where(mask, real_logits, fake_logits)) ** 2).mean(),
    }


def _average_scales(scales: Sequence[FeatureMaps]) -> Scalar:
    """Return the mean of the means, so that each scale has equal weight."""
    return jnp.stack([scale.mean() for scale in scales]).mean()


def compute_hinge_terms(
    fake_output: DiscriminatorOutput, real_output: DiscriminatorOutput
) -> Metrics:
    """Return the "real" and "fake" terms of the discriminator's hinge loss."""
    return {
        "real": _average_scales([jax.nn.relu(1 - logits) for logits in real_output.scores]),
        "fake": _average_scales([jax.nn.relu(1 + logits) for logits in fake_output.scores]),
    }


def hinge_generator_loss(fake_output: DiscriminatorOutput) -> Scalar:
    """Return the negated mean logit of the generated images."""
    return -_average_scales(fake_output.scores)


def l1_loss(prediction: FeatureMaps, target: FeatureMaps) -> Scalar:
    """Return the mean absolute error in float32. No gradient flows to `target`."""
    return jnp.abs(prediction - jax.lax.stop_gradient(target)).mean(dtype=jnp.float32)


def feature_matching_loss(
    fake_output: DiscriminatorOutput, real_output: DiscriminatorOutput, model: str
) -> Scalar:
    """Return the L1 distance between the discriminator's features of fake and real images.

    SPADE sums over the layers of a scale and averages its two scales. SC-GAN averages its levels.
    """
    pairs = zip(fake_output.features, real_output.features, strict=True)
    divisor = len(fake_output.scores if model == "spade" else fake_output.features)
    return jnp.stack([l1_loss(*pair) for pair in pairs]).sum() / divisor
