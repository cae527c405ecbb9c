"""The diversity, consistency and disentanglement losses, on the features of a frozen generator.

Reference: Schönfeld et al., "Discovering Class-Specific GAN Controls for Semantic Image
Synthesis", arXiv 2212.01455.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ctrl_sis_jax.config.directions import DirectionConfig, DirectionLossConfig
from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.networks.conditioning import Conditioning
from ctrl_sis_jax.networks.generator import Generator
from ctrl_sis_jax.networks.indexing import Indices, count_classes
from gan_core.types import FeatureMaps, Metrics, Variables

LayerDistances = Float[Array, "layers batch"]


class EditSamples(NamedTuple):
    """The random variables of one training step."""

    class_indices: Int[Array, " batch"]  # The class that is edited in each label map.
    direction_indices: Int[Array, "batch 2"]  # Two distinct directions.
    latents: Float[Array, "batch 2 z"]
    strength: Float[Array, " batch"]
    is_valid: Bool[Array, " batch"]  # False if the label map contains no target class.


class Distances(NamedTuple):
    """Squared feature distances, averaged over the pixels of a mask."""

    between_directions: LayerDistances  # Inside the class, with one latent and two directions.
    between_latents: LayerDistances  # Inside the class, with two latents and one direction.
    inside: LayerDistances  # Inside the class, between edited and unedited features.
    outside: LayerDistances  # Outside the class, between edited and unedited features.


def sample_edits(config: DirectionConfig, labels: Indices, key: PRNGKeyArray) -> EditSamples:
    """Sample a class, two directions, two latents and a strength for each label map.

    The class is uniform over the target classes that occur in the label map.
    """
    search = config.directions
    batch_size = len(labels)
    keys = jax.random.split(key, 6)
    class_count = config.classes.channels
    is_present = count_classes(labels, class_count) > 0
    is_target = jnp.zeros(class_count, bool).at[jnp.array(config.target_classes)].set(True)
    is_eligible = is_present & is_target[None]
    first = jax.random.randint(keys[0], (batch_size,), 0, search.count)
    second = (first + jax.random.randint(keys[1], (batch_size,), 1, search.count)) % search.count
    strength = jax.random.uniform(keys[2], (batch_size,), float, *search.strength)
    if search.random_sign:
        strength = strength * jax.random.rademacher(keys[5], (batch_size,))
    return EditSamples(
        class_indices=jax.random.categorical(keys[3], jnp.where(is_eligible, 0.0, -1e9)),
        direction_indices=jnp.stack([first, second], axis=1),
        latents=jax.random.normal(keys[4], (batch_size, 2, config.network.z_dim)),
        strength=strength,
        is_valid=is_eligible.any(axis=1),
    )


def extract_features(
    config: GanConfig, variables: Variables, conditioning: Conditioning
) -> list[FeatureMaps]:
    """Return the float32 outputs of six generator blocks, from coarse to fine.

    Where SPADE or SC-GAN has two blocks at one resolution, the second is used. XLA eliminates the
    blocks whose outputs the caller does not need.
    """
    blocks = Generator(config).bind(variables)(conditioning).blocks
    if not config.is_oasis:
        blocks_by_height = {block.shape[1]: block for block in blocks}
        blocks = list(blocks_by_height.values())[-6:]
    return [block.astype(jnp.float32) for block in blocks]


def _compute_masked_distance(
    a: FeatureMaps, b: FeatureMaps, mask: Bool[Array, "batch height width"], epsilon: float
) -> Float[Array, " batch"]:
    squared_distances = ((a - b) ** 2).sum(axis=-1)
    return (mask * squared_distances).sum(axis=(1, 2)) / (mask.sum(axis=(1, 2)) + epsilon)


def compute_distances(
    config: DirectionConfig,
    variables: Variables,
    vectors: Float[Array, "classes directions z"],
    conditioning: Conditioning,
    samples: EditSamples,
) -> Distances:
    """Return the feature distances of one unedited pass and three edited passes.

    The edited passes run as one batch.

    Args:
        config: The config of the search.
        variables: The frozen generator's variables, with its normalization folded in.
        vectors: The directions.
        conditioning: The label maps. Their noise is replaced.
        samples: The edit of each label map.
    """
    search, gan_config = config.directions, config.gan_config
    batch_size = len(samples.class_indices)
    directions = vectors[samples.class_indices[:, None], samples.direction_indices]
    shifts = samples.strength[:, None, None] * directions
    if search.inside_class:
        class_mask = jax.nn.one_hot(samples.class_indices, conditioning.class_count)
    else:
        class_mask = jnp.ones((batch_size, 1))
    # The (latent, direction) pairs of the edited passes are (0, 0), (0, 1) and (1, 0).
    latents = samples.latents[:, (0, 0, 1), None]
    shifts = shifts[:, (0, 1, 0), None]
    noise = latents + class_mask[:, None, :, None] * shifts
    # The copies of an example are adjacent in the batch, so they stay on its device.
    repeated = jax.tree.map(lambda x: x.repeat(3, axis=0), conditioning)
    repeated = repeated.replace(noise=jax.lax.collapse(noise, 0, 2))
    edited = extract_features(gan_config, variables, repeated)
    unedited = extract_features(
        gan_config, variables, conditioning.replace(noise=samples.latents[:, :1])
    )
    layer_distances = []
    for layer in search.layers:
        passes = edited[layer].reshape(batch_size, 3, *unedited[layer].shape[1:])
        anchor, other_direction, other_latent = jnp.unstack(passes, axis=1)
        labels = conditioning.downsample_nearest(anchor.shape[1]).labels
        mask = labels == samples.class_indices[:, None, None]
        distances = [
            _compute_masked_distance(anchor, other_direction, mask, 1e-6),
            _compute_masked_distance(anchor, other_latent, mask, 1e-6),
            _compute_masked_distance(anchor, unedited[layer], mask, 1e-3),
            _compute_masked_distance(anchor, unedited[layer], ~mask, 1e-3),
        ]
        layer_distances.append(jnp.stack(distances))
    return Distances(*jnp.stack(layer_distances, axis=1))


def compute_loss_terms(
    config: DirectionLossConfig, distances: Distances, is_valid: Bool[Array, " batch"]
) -> Metrics:
    """Return the three weighted losses. An example that is not valid contributes zero."""

    def transform(distance: LayerDistances) -> LayerDistances:
        return jnp.log1p(distance / 1e-3) if config.logarithmic else distance

    log_ratio = jnp.log(distances.outside + 1e-3) - jnp.log(distances.inside + 1e-3)
    terms = {
        "diversity": -transform(distances.between_directions),
        "consistency": config.consistency * transform(distances.between_latents),
        "disentanglement": config.disentanglement * log_ratio,
    }
    return {name: (term * is_valid[None]).mean() for name, term in terms.items()}
