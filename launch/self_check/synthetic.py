"""Seeded weights and inputs. They are made in NumPy, since `jax.random` is slow to compile."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gan_core.checkpoint import orbax_io
from gan_core.config.schema import RunConfig, SegmentationRunConfig
from gan_core.training import train_step
from gan_core.training.trainer import Trainable
from giraffe_hd_jax.rendering.stylegan2_layers import MAPPING_LR_MULTIPLIER
from giraffe_hd_jax.scene.config import MODEL_NAME as GIRAFFE_HD
from giraffe_hd_jax.scene.config import Prior
from giraffe_hd_jax.scene.scene import Scene

_BIAS_STDDEV = 0.1
_DENSITY_BIASES = {"object_field": 3.0, "background_field": 0.5}  # Both fields are then visible.


def _map_by_name[T](function: Callable[[str, Any], np.ndarray], tree: T) -> T:
    leaves = [function(*item) for item in orbax_io.flatten_by_path(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def create_batch(config: RunConfig, block_size: int = 4) -> Any:
    """Return a global training batch: noise images, and label maps of random square blocks."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(config.batch_size, *config.size, 3), dtype=np.uint8)
    if not isinstance(config, SegmentationRunConfig):
        return images
    shape = (config.batch_size, *(side // block_size for side in config.size))
    blocks = rng.integers(config.classes.channels, size=shape, dtype=np.int32)
    labels = blocks.repeat(block_size, axis=1).repeat(block_size, axis=2)
    return {"image": images} | dict.fromkeys(config.data.maps, labels)


def sample_scene_like(scene_shapes: Scene, prior: Prior) -> Scene:
    """Return scenes within the ranges of `prior`, with every object present."""
    rng = np.random.default_rng(0)
    constants = {"distance": prior.distance, "truncation": 1, "present": True}

    def sample_field(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if name in constants:
            return np.full(like.shape, constants[name], like.dtype)
        if name in prior.ranges:
            return rng.uniform(*prior.ranges[name], size=like.shape).astype(like.dtype)
        return rng.standard_normal(like.shape, np.float32)

    return _map_by_name(sample_field, scene_shapes)


def create_scene_model_state(trainer: Trainable) -> Any:
    """Return a GIRAFFE HD or GIRAFFE state whose layers keep activations at about unit scale."""
    rng = np.random.default_rng(0)

    def sample_array(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        path = name.split("/")
        if "params" not in path and "noise" not in path:
            return np.zeros(like.shape, like.dtype)
        mean, stddev = 0.0, 1.0
        field = next((part for part in path if part in _DENSITY_BIASES), None)
        if path[-1] == "kernel":
            # GIRAFFE HD's StyleGAN2 layers scale their stored kernels at run time.
            if field or trainer.settings.model != GIRAFFE_HD:
                stddev = math.prod(like.shape[:-1]) ** -0.5
            elif "mapping" in name:
                stddev = 1 / MAPPING_LR_MULTIPLIER
        elif "params" in path:
            stddev = _BIAS_STDDEV
            if field and "density" in path:
                mean = _DENSITY_BIASES[field]
            elif "modulation" in path:
                mean = 1.0
        return rng.normal(mean, stddev, like.shape).astype(like.dtype)

    return _map_by_name(sample_array, train_step.get_state_shapes(trainer))


def add_noise_to_constant_params[T](tree: T) -> T:
    """Add noise to the biases and tables whose initial zeros would hide faults."""
    rng = np.random.default_rng(0)

    def add_noise(name: str, array: np.ndarray) -> np.ndarray:
        if "params" not in name.split("/") or np.ptp(array) > 0:
            return array
        noise = rng.normal(0, _BIAS_STDDEV, array.shape)
        return array + noise.astype(array.dtype)

    return _map_by_name(add_noise, tree)
