"""The GANSpace and SeFa baselines. Each finds global directions, which all classes share."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from ctrl_sis_jax.config.directions import DirectionConfig
from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.directions.losses import extract_features
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.networks import channels
from ctrl_sis_jax.networks.conditioning import create_conditioning
from gan_core.errors import require
from gan_core.runtime import batched_apply, jax_setup
from gan_core.runtime.progress import create_progress_bar
from gan_core.types import Variables

SharedDirections = Float[np.ndarray, "directions z"]


def _normalize_signs(directions: SharedDirections) -> SharedDirections:
    """Negate each direction whose entry of largest magnitude is negative."""
    largest = np.take_along_axis(directions, np.abs(directions).argmax(axis=1)[:, None], axis=1)
    return (directions * np.sign(largest)).astype(np.float32)


def _compute_principal_axes(
    samples: Float[np.ndarray, "samples width"], count: int
) -> Float[np.ndarray, "count width"]:
    variances, axes = np.linalg.eigh(samples.T @ samples)
    rank = int((variances > 1e-10 * variances[-1]).sum()) if variances[-1] > 0 else 0
    require(
        count <= rank,
        f"The noise acts along only {rank} directions, but directions.count={count}.",
    )
    return axes[:, ::-1][:, :count].T


def compute_ganspace_directions(
    latents: Float[np.ndarray, "maps latents z"],
    features: Float[np.ndarray, "maps latents width"],
    count: int,
) -> SharedDirections:
    """Return the latent directions that regress onto the top `count` principal components.

    Both arrays are centered per label map. Otherwise the components of `features` would describe
    the differences between label maps.

    Raises:
        InputError: The rank of the centered features is less than `count`.
    """
    centered_latents, centered_features = (
        np.concatenate(array - array.mean(axis=1, keepdims=True, dtype=float))
        for array in (latents, features)
    )
    coordinates = centered_features @ _compute_principal_axes(centered_features, count).T
    return _normalize_signs(np.linalg.lstsq(coordinates, centered_latents)[0])


def compute_sefa_directions(
    kernels: Iterable[Float[np.ndarray, "3 3 z outputs"]], count: int
) -> SharedDirections:
    """Return the top `count` principal axes of the normalized weights of the noise input.

    Raises:
        InputError: The rank of the weights is less than `count`.
    """
    weights = np.concatenate([kernel.sum(axis=(0, 1), dtype=float).T for kernel in kernels])
    norms = np.linalg.norm(weights, axis=1)
    unit_weights = weights[norms > 0] / norms[norms > 0, None]
    return _normalize_signs(_compute_principal_axes(unit_weights, count))


def _extract_pooled_features(
    config: GanConfig, variables: Variables, inputs: dict[str, Array]
) -> Float[Array, "batch channels"]:
    """Return the spatial mean of the first layer's features."""
    with jax_setup.set_matmul_precision(config.precision):
        conditioning = create_conditioning(inputs, config.classes.channels, inputs["z"][:, None])
        return extract_features(config, variables, conditioning)[0].mean(axis=(1, 2))


def compute_baseline_directions(
    config: DirectionConfig, model: Model, batches: Iterable[dict[str, Any]]
) -> SharedDirections:
    """Return the directions of `config.method`, which is "sefa" or "ganspace".

    Args:
        config: The config of the search.
        model: The frozen generator.
        batches: Training batches. Only GANSpace reads them.
    """
    search = config.directions
    if config.method == "sefa":
        label_channels = model.settings.label_channels
        kernels = channels.get_noise_kernels(model.variables, model.z_dim, label_channels)
        return compute_sefa_directions(kernels, search.count)
    map_count, latents_per_map = search.ganspace_maps, search.ganspace_codes
    latent_batches, feature_batches = [], []
    rng = np.random.default_rng(config.seed)
    batch_count = -(-map_count // config.batch_size)
    first_batches = itertools.islice(batches, batch_count)
    for batch in create_progress_bar(first_batches, desc="GANSpace", total=batch_count):
        inputs = {
            name: batch[name].repeat(latents_per_map, axis=0) for name in batch if name != "image"
        }
        inputs["z"] = rng.standard_normal((len(inputs["labels"]), model.z_dim), np.float32)
        static_args = (config.gan_config,)
        feature_batches.append(
            batched_apply.apply_in_chunks(
                _extract_pooled_features, static_args, model.weights, inputs, latents_per_map
            )
        )
        latent_batches.append(inputs["z"])
    shape = (batch_count * config.batch_size, latents_per_map, -1)
    latents = np.concatenate(latent_batches).reshape(shape)
    features = np.concatenate(feature_batches).reshape(shape)
    return compute_ganspace_directions(latents[:map_count], features[:map_count], search.count)
