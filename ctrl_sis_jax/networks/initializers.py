"""Variable shapes and initial values. Sampling them in NumPy avoids a long compilation."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ctrl_sis_jax.config.gan import GanConfig
from ctrl_sis_jax.networks import channels, spectral_norm
from ctrl_sis_jax.networks.conditioning import Conditioning
from ctrl_sis_jax.networks.discriminators import create_discriminator
from ctrl_sis_jax.networks.generator import Generator
from gan_core.types import Variables

# With random vectors the estimate of a spectral norm is arbitrary, and may even be negative.
POWER_ITERATIONS = 3


def _create_dummy_conditioning(config: GanConfig, z_dim: int) -> Conditioning:
    labels = jnp.zeros((1, *config.size), jnp.int32)
    edges = labels > 0 if config.data.instance_edges else None
    return Conditioning(labels, config.classes.channels, jnp.zeros((1, 1, z_dim)), edges)


@functools.cache
def get_generator_shapes(config: GanConfig) -> Variables:
    """Return the shapes and dtypes of the collections "params", "spectral" and "stats"."""

    def init() -> Any:
        conditioning = _create_dummy_conditioning(config, config.generator.z_dim)
        return Generator(config).init(jax.random.key(0), conditioning)

    return jax.eval_shape(init)


@functools.cache
def get_discriminator_shapes(config: GanConfig) -> Variables:
    """Return the shapes and dtypes of the collections "params" and "spectral"."""

    def init() -> Any:
        image = jnp.zeros((1, *config.size, 3))
        conditioning = _create_dummy_conditioning(config, z_dim=0)
        return create_discriminator(config).init(jax.random.key(0), image, conditioning)

    return jax.eval_shape(init)


def initialize_generator(config: GanConfig, rng: np.random.Generator) -> Variables:
    """Sample the initial variables of the generator."""
    shapes = get_generator_shapes(config)
    variables = _sample_variables(shapes, rng, config, uniform_spectral=config.model == "spade")
    params = channels.scale_noise_channels(
        variables["params"],
        config.training.noise_gain,
        config.generator.z_dim,
        config.label_channels,
    )
    return _run_power_iterations(variables | {"params": params})


def initialize_discriminator(config: GanConfig, rng: np.random.Generator) -> Variables:
    """Sample the initial variables of the discriminator."""
    shapes = get_discriminator_shapes(config)
    variables = _sample_variables(shapes, rng, config, uniform_spectral=not config.is_oasis)
    return _run_power_iterations(variables)


def _sample_variables(
    shapes: Variables, rng: np.random.Generator, config: GanConfig, uniform_spectral: bool
) -> Variables:
    """Sample variables of these `shapes`, with Xavier normal kernels.

    With `uniform_spectral`, spectrally normalized kernels get PyTorch's default uniform values
    instead, because the upstream Xavier initialization does not reach them.
    """
    flat_shapes = flatten_dict(shapes)

    def sample_array(path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        if path[-1] == "u":
            return rng.standard_normal(shape, np.float32)
        if path[-1] != "kernel":
            return np.full(shape, 1 if path[-1] == "variance" else 0, np.float32)
        tap_count = math.prod(shape[-4:-2])
        input_count, output_count = shape[-2:]
        if uniform_spectral and ("spectral", *path[1:-1], "u") in flat_shapes:
            return (2 * rng.random(shape, np.float32) - 1) / math.sqrt(tap_count * input_count)
        if path[-2] == "modulation":  # This kernel concatenates two upstream convolutions.
            output_count //= 2
        fan_sum = tap_count * (input_count + output_count)
        stddev = config.training.init_gain * math.sqrt(2 / fan_sum)
        return stddev * rng.standard_normal(shape, np.float32)

    return unflatten_dict(
        {path: sample_array(path, leaf.shape) for path, leaf in sorted(flat_shapes.items())}
    )


def _run_power_iterations(variables: Variables) -> Variables:
    for _ in range(POWER_ITERATIONS):
        variables["spectral"] = spectral_norm.run_power_iteration(
            variables["params"], variables["spectral"]
        )
    return variables
