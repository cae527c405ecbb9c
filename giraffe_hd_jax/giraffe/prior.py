"""GIRAFFE's prior over multi-object scenes: the number of objects and their positions."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gan_core.config.schema import override_config
from gan_core.errors import InputError, require
from gan_core.storage.paths import fetch_to_local
from giraffe_hd_jax.giraffe.config import GiraffeConfig, ObjectsConfig
from giraffe_hd_jax.scene.scene import OBJECT_FIELDS, Scene, sample_scenes

MAX_SAMPLING_ATTEMPTS = 20_000  # The limit of rejection sampling for one scene's positions.
MAX_POSITIONS_BYTES = 2**28

Positions = Float[Array, "rows objects 3"]
Vectors = Float[Array, "objects 3"]


def sample_object_scenes(
    config: GiraffeConfig,
    key: PRNGKeyArray,
    count: int,
    positions: Positions | None = None,
    *,
    training: bool = False,
) -> Scene:
    """Sample multi-object scenes from the prior.

    Args:
        config: Supplies `prior`, `objects` and the latent sizes.
        key: The random key. The scene at a given index does not depend on `count`.
        count: The number of scenes.
        positions: If given, each scene takes its translations from a random row of this table.
        training: Whether to sample the background translation too, as `sample_scenes` does.

    Returns:
        A `Scene` whose object fields have shape [count, objects, ...]. A scene's translations are
        NaN if collision avoidance failed, which `check_collision_free` detects.
    """
    objects_config = config.objects
    object_key, position_key, presence_key = jax.random.split(key, 3)

    def sample_single_object(key: PRNGKeyArray) -> Scene:
        return sample_scenes(config, key, count, training=training)

    object_keys = jax.random.split(object_key, objects_config.count)
    arrays = jax.vmap(sample_single_object, out_axes=1)(object_keys).arrays()
    # The camera and the background are those sampled with the first object.
    scene = Scene(
        **{name: value if name in OBJECT_FIELDS else value[:, 0] for name, value in arrays.items()}
    )
    translation = scene.translation
    if positions is not None:
        translation = positions[jax.random.randint(position_key, (count,), 0, len(positions))]
    elif objects_config.avoid_collisions:
        keys = jax.random.split(position_key, count)
        resample = functools.partial(_resample_until_collision_free, config)
        translation = jax.vmap(resample)(keys, translation, scene.scale)
    present = _sample_presence(objects_config, presence_key, count)
    return dataclasses.replace(scene, translation=translation, present=present)


def has_collision(translation: Vectors, scale: Vectors, gap: float) -> Bool[Array, ""]:
    """Return whether any two boxes are closer than `gap` along all three axes."""
    distance = jnp.abs(translation[:, None] - translation[None])
    is_separated = distance >= scale[:, None] + scale[None] + gap
    return ~(is_separated.any(axis=-1) | np.eye(len(scale), dtype=bool)).all()


def _resample_until_collision_free(
    config: GiraffeConfig, key: PRNGKeyArray, initial_translation: Vectors, scale: Vectors
) -> Vectors:
    """Rejection-sample all translations of a scene. Return NaN after `MAX_SAMPLING_ATTEMPTS`."""
    gap = config.objects.collision_gap
    low = np.array([config.prior.translation_min], np.float32)
    high = np.array([config.prior.translation_max], np.float32)

    def should_resample(carry: tuple[Array, Vectors]) -> Bool[Array, ""]:
        attempt, translation = carry
        return (attempt < MAX_SAMPLING_ATTEMPTS) & has_collision(translation, scale, gap)

    def resample(carry: tuple[Array, Vectors]) -> tuple[Array, Vectors]:
        attempt, _ = carry
        uniform = jax.random.uniform(jax.random.fold_in(key, attempt), scale.shape)
        return attempt + 1, uniform * (high - low) + low

    initial_carry = (jnp.int32(0), initial_translation)
    _, translation = jax.lax.while_loop(should_resample, resample, initial_carry)
    return jnp.where(has_collision(translation, scale, gap), jnp.nan, translation)


def check_collision_free(scene: Scene) -> Scene:
    """Return `scene`, or raise `InputError` if its sampling could not avoid collisions."""
    require(
        bool(np.isfinite(np.asarray(scene.translation)).all()),
        f"No collision-free positions for {scene.objects} objects were found in "
        f"{MAX_SAMPLING_ATTEMPTS:,} attempts. Use fewer objects, widen the range from "
        "prior.translation_min to prior.translation_max, or lower objects.collision_gap.",
    )
    return scene


def _sample_presence(
    config: ObjectsConfig, key: PRNGKeyArray, count: int
) -> Bool[Array, "count objects"]:
    """Sample an object count from `count_shares`, and then a random subset of that size."""
    if not config.count_shares:
        return jnp.ones((count, config.count), bool)
    uniform = jax.random.uniform(key, (count, 1 + config.count))
    cdf = np.cumsum(config.count_shares, dtype=np.float32)[None, :-1]
    present_count = (uniform[:, :1] >= cdf).sum(axis=1, keepdims=True)
    return uniform[:, 1:].argsort(axis=1) < present_count


def with_position_count(config: GiraffeConfig) -> GiraffeConfig:
    """Return `config` with `objects.positions_rows` set from the positions file, or to 0."""
    row_count = len(read_positions(config.objects)) if config.objects.positions else 0
    return override_config(config, {"objects": {"positions_rows": row_count}})


def read_positions(config: ObjectsConfig) -> Float[np.ndarray, "rows objects 3"]:
    """Read the file `config.positions`, and return its coordinates in world units.

    Raises:
        InputError: The file is not an .npz with finite `coordinates` [M, `config.count`, 3] of at
            most `MAX_POSITIONS_BYTES`.
    """
    path = fetch_to_local(config.positions)
    require(path.is_file(), f"objects.positions: {path} is not a file.")
    try:
        with np.load(path) as archive:
            size = archive.zip.getinfo("coordinates.npy").file_size
            require(size <= MAX_POSITIONS_BYTES, f"it is over {MAX_POSITIONS_BYTES >> 20} MiB")
            coordinates = archive["coordinates"].astype(np.float32)
    except Exception as error:  # zipfile, zlib and NumPy raise unrelated exception types.
        raise InputError(f"{path} must be an .npz with `coordinates` ({error}).") from None
    has_valid_shape = coordinates.shape[1:] == (config.count, 3) and len(coordinates) > 0
    require(
        has_valid_shape and bool(np.isfinite(coordinates).all()),
        f"{path} has coordinates of shape {list(coordinates.shape)}, but objects.count="
        f"{config.count} requires finite coordinates of shape [M, {config.count}, 3].",
    )
    return coordinates * np.float32(config.positions_scale)
