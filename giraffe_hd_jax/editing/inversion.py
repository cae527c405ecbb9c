"""GAN inversion: optimize a scene's latents and pose to reconstruct a target image.

The optimization has several starts. Pivotal tuning (PTI) can then fine-tune the 2D renderers.
"""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from eval.networks import lpips as perceptual
from eval.networks.lpips import Lpips, load_lpips
from eval.preprocessing import as_images
from gan_core import media, read_photos
from gan_core.config.schema import check_integer
from gan_core.data.images import decoding
from gan_core.errors import require
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage.paths import as_path
from gan_core.types import FeatureMaps, Uint8Image, Variables
from giraffe_hd_jax.common.base_model import BaseModel
from giraffe_hd_jax.scene.config import Prior, SceneModelConfig
from giraffe_hd_jax.scene.scene import LATENT_FIELDS, Scene

DEFAULT_START_COUNT = 4
DEFAULT_STEP_COUNT = 150
SAMPLES_PER_START = 32
LATENT_LEARNING_RATE = 0.15
POSE_LEARNING_RATE = 0.02  # Poses are normalized to their trained ranges.
TUNING_LR_MULTIPLIER = 2.0  # relative to `training.learning_rate`
PIXEL_WEIGHT = 4.0  # the weight of the mean squared error, relative to LPIPS
MAX_LATENT_NORM_RATIO = 1.25  # relative to the expected norm
LPIPS_SIZE = 256  # Larger images are downsampled to this size for the LPIPS loss.

PoseRanges = dict[str, tuple[np.ndarray, np.ndarray]]  # (minimum, width) by field name


@dataclasses.dataclass(frozen=True)
class Inversion:
    """The result of `invert`.

    Attributes:
        scene: The optimized scene, with batch size 1.
        model: The model that renders `image` from `scene`. After tuning, it is a new model.
        photo: The target image after cropping and resizing, in [0, 1].
        image: The reconstruction, in [0, 1].
        errors: The reconstruction's "mse", and its "lpips" if LPIPS was used.
    """

    scene: Scene
    model: BaseModel
    photo: Float[np.ndarray, "size size 3"]
    image: Float[np.ndarray, "size size 3"]
    errors: dict[str, float]


class _SceneParams(NamedTuple):
    """The optimized fields of a scene."""

    latents: dict[str, Any]
    poses: dict[str, Any]  # normalized so that the trained range is [0, 1]


class _Problem(NamedTuple):
    """The constant inputs of every optimization step."""

    variables: Variables
    ranges: PoseRanges
    target: FeatureMaps
    lpips: tuple[Variables, list[FeatureMaps]] | None  # LPIPS's weights and the target's features


def invert(
    model: BaseModel,
    photo: Any,
    *,
    lpips: Lpips | bool = True,
    starts: int = DEFAULT_START_COUNT,
    steps: int = DEFAULT_STEP_COUNT,
    tuning_steps: int = 0,
    seed: int = 0,
) -> Inversion:
    """Find a scene that `model` renders as closely as possible to a target image.

    Each start is optimized for a third of `steps` with the pixel loss only, which is cheap. The
    best one is then optimized for `steps` more, with the LPIPS loss added.

    Args:
        model: A GIRAFFE HD or GIRAFFE model. It is not modified.
        photo: The target: an image file, or one RGB image as uint8 or as floats in [0, 1]. It is
            center-cropped to a square and resized to the model's image size.
        lpips: An LPIPS network, True to load the default one, or False for the pixel loss only.
        starts: The number of initial scenes, from 1 to 1000.
        steps: The number of optimization steps for the best start, at least 1.
        tuning_steps: The number of pivotal tuning (PTI) steps that then fine-tune the renderers.
        seed: The seed from which the initial scenes are sampled.

    Returns:
        The scene, its model, the target, the reconstruction and its errors.

    Raises:
        InputError: A count is out of range, or `photo` is not exactly one image.
    """
    check_integer("starts", starts, minimum=1, maximum=1000)
    check_integer("steps", steps, minimum=1)
    check_integer("tuning_steps", tuning_steps, minimum=0)
    target: Any = as_images(load_target_image(photo, model.settings.image_size))
    lpips_network = load_lpips() if lpips is True else lpips or None
    lpips_inputs = None
    if lpips_network:
        lpips_variables = lpips_network.variables
        lpips_inputs = (lpips_variables, _extract_lpips_features(lpips_variables, target))
    problem = _Problem(model.variables, _get_pose_ranges(model.prior), target, lpips_inputs)
    scene_step_fn = functools.partial(_update_scene, type(model), model.settings, problem)
    tuning_step_fn = functools.partial(_update_renderers, type(model), model.settings, problem)
    steps_per_start = -(-steps // 3)
    total_steps = starts * steps_per_start + steps + tuning_steps
    with create_progress_bar(desc="Fitting", total=total_steps) as progress_bar:

        def run_optimizer(
            step_fn: Callable[..., Any], params: Any, step_count: int, *constants: Any
        ) -> tuple[float, Any]:
            """Return the lowest loss of any step, and the parameters that gave it."""
            optimizer_state = _create_optimizer().init(params)
            best_loss, best_params = np.inf, params
            for index in range(step_count):
                # A linear warmup over 5 steps, multiplied by a cosine decay.
                lr_scale = min((index + 1) / 5, 1) * (1 + np.cos(np.pi * index / step_count)) / 2
                loss, new_params, optimizer_state = step_fn(
                    params, optimizer_state, float(lr_scale), *constants
                )
                if float(loss) < best_loss:
                    best_loss, best_params = float(loss), params
                params = new_params
                progress_bar.update()
            return best_loss, best_params

        candidates = []
        for scene in _select_initial_scenes(model, target, starts, seed):
            params = _to_scene_params(scene, problem.ranges)
            loss, params = run_optimizer(scene_step_fn, params, steps_per_start, scene, False)
            candidates.append((loss, params, scene))
        _, params, scene = min(candidates, key=lambda candidate: candidate[0])
        _, params = run_optimizer(scene_step_fn, params, steps, scene, True)
        scene = model.validate_scene(_with_scene_params(scene, params, problem.ranges))
        if tuning_steps:
            renderer_params = {
                name: tree
                for name, tree in model.variables["params"].items()
                if name.endswith("renderer")
            }
            _, renderer_params = run_optimizer(tuning_step_fn, renderer_params, tuning_steps, scene)
            model = type(model)(model.settings, _merge_params(problem, renderer_params), model.step)
    image = model.render(scene, outputs=["image"]).image
    errors = {"mse": float(((image - target) ** 2).mean())}
    if lpips_network:
        errors["lpips"] = float(lpips_network(image, target)[0])
    return Inversion(scene, model, target[0], image[0], errors)


def load_target_image(source: Any, size: int) -> Uint8Image:
    """Return an image file or array, center-cropped and resized to `size` × `size`.

    Raises:
        InputError: `source` is not exactly one image.
    """
    if isinstance(source, str | os.PathLike):
        is_image_file = as_path(source).is_file() and as_path(source).suffix.lower() != ".zip"
        require(is_image_file, f"{source} is not an image file.")
        return read_photos(source, size)[0]
    images = as_images(source)
    require(len(images) == 1, f"Inversion takes one image at a time, but got {len(images)}.")
    return decoding.resize_to_square(media.to_uint8(images[0]), size)


def _select_initial_scenes(
    model: BaseModel, target: np.ndarray, count: int, seed: int
) -> list[Scene]:
    """Return the sample nearest to `target` in each of `count` bins of rotation.

    The bins cover the rotation's local minima, which are far apart.
    """
    scenes = model.sample(seed, count * SAMPLES_PER_START)
    order = scenes.rotation.reshape(len(scenes), -1)[:, 0].argsort()

    def find_nearest(candidates: Scene) -> Scene:
        images = model.render(candidates, outputs=["image"]).image
        return candidates[((images - target) ** 2).mean((1, 2, 3)).argmin()]

    return [find_nearest(scenes[indices]) for indices in np.split(order, count)]


def _get_pose_ranges(prior: Prior) -> PoseRanges:
    return {
        name: (np.array(low, np.float32), np.subtract(high, low, dtype=np.float32))
        for name, (low, high) in prior.ranges.items()
    }


def _to_scene_params(scene: Scene, ranges: PoseRanges) -> _SceneParams:
    poses = {
        name: np.clip((getattr(scene, name) - low) / np.maximum(width, 1e-9), 0, 1)
        for name, (low, width) in ranges.items()
    }
    # One value for all three axes preserves the box's aspect ratio.
    poses["scale"] = poses["scale"].max(axis=-1, keepdims=True)
    return _SceneParams({name: getattr(scene, name) for name in LATENT_FIELDS}, poses)


def _with_scene_params(scene: Scene, params: _SceneParams, ranges: PoseRanges) -> Scene:
    def scale_to_range(name: str, fraction: Array) -> Array:
        shape = getattr(scene, name).shape
        low, width = (jnp.broadcast_to(values, shape) for values in ranges[name])
        return low + fraction * width

    poses = {name: scale_to_range(name, fraction) for name, fraction in params.poses.items()}
    return dataclasses.replace(scene, **params.latents, **poses)


def _merge_params(problem: _Problem, params: Variables) -> Variables:
    """Return the model's variables, with the top-level modules in `params` replaced."""
    return problem.variables | {"params": problem.variables["params"] | params}


def _project_to_prior(params: _SceneParams, ranges: PoseRanges) -> _SceneParams:
    """Bound the latents' norms and the poses, since controls work only within the prior."""

    def clip_norm(latent: Array) -> Array:
        rms = jnp.sqrt((latent**2).mean(axis=-1, keepdims=True))
        return latent * jnp.minimum(MAX_LATENT_NORM_RATIO / rms, 1)

    def clip_or_wrap(name: str, fraction: Array) -> Array:
        is_full_turn = ranges[name][1].max() > 359.9
        return jnp.where(is_full_turn, fraction % 1, fraction.clip(0, 1))

    poses = {name: clip_or_wrap(name, fraction) for name, fraction in params.poses.items()}
    return _SceneParams(jax.tree.map(clip_norm, params.latents), poses)


@jax.jit
def _extract_lpips_features(variables: Variables, images: FeatureMaps) -> list[FeatureMaps]:
    size = min(images.shape[1], LPIPS_SIZE)
    resized = jax.image.resize(images, (1, size, size, 3), "bilinear")
    return perceptual.LpipsEmbedding().bind(variables)(resized)


def _compute_loss_and_grad(
    problem: _Problem, use_lpips: bool, image: FeatureMaps
) -> tuple[Array, FeatureMaps]:
    """Return the reconstruction loss and its gradient with respect to `image`.

    `use_lpips` is traced, so both stages of `invert` share one compiled program.
    """

    def pixel_loss(image: FeatureMaps) -> Array:
        return PIXEL_WEIGHT * ((image - problem.target) ** 2).mean()

    def total_loss(image: FeatureMaps) -> Array:
        if problem.lpips is None:
            return pixel_loss(image)
        lpips_variables, target_features = problem.lpips
        mask = jnp.ones(image.shape[:3])
        loss = pixel_loss(image)
        features = _extract_lpips_features(lpips_variables, image)
        return loss + perceptual.compute_embedding_distances(features, target_features, mask)[0]

    return jax.lax.cond(
        use_lpips, jax.value_and_grad(total_loss), jax.value_and_grad(pixel_loss), image
    )


def _create_optimizer() -> Any:
    import optax  # Deferred, so that rendering does not pay for the import.

    return optax.scale_by_adam(b2=0.99)


def _compute_updates(
    problem: _Problem,
    render_fn: Callable[[Any], FeatureMaps],
    params: Any,
    optimizer_state: Any,
    use_lpips: bool,
) -> tuple[Array, Any, Any]:
    """Return the loss at `params`, Adam's unscaled updates, and the new optimizer state."""
    image, vjp_fn = jax.vjp(render_fn, params)
    loss, image_grad = _compute_loss_and_grad(problem, use_lpips, image)
    (grads,) = vjp_fn(image_grad)
    updates, optimizer_state = _create_optimizer().update(grads, optimizer_state)
    return loss, updates, optimizer_state


def _render_untruncated(
    model_class: type[BaseModel], config: SceneModelConfig, variables: Variables, scene: Scene
) -> FeatureMaps:
    """Render without truncation, which is always 1 here, to avoid computing the mean styles."""
    return model_class.draw(config, variables, dataclasses.replace(scene, truncation=None))["image"]


def _apply_updates(params: Any, updates: Any, learning_rate: float) -> Any:
    return jax.tree.map(lambda param, update: param - learning_rate * update, params, updates)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update_scene(
    model_class: type[BaseModel],
    config: SceneModelConfig,
    problem: _Problem,
    params: _SceneParams,
    optimizer_state: Any,
    lr_scale: float,
    scene: Scene,
    use_lpips: bool,
) -> tuple[Array, _SceneParams, Any]:
    """Take one projected Adam step on the latents and poses."""

    def render_image(params: _SceneParams) -> FeatureMaps:
        current_scene = _with_scene_params(scene, params, problem.ranges)
        return _render_untruncated(model_class, config, problem.variables, current_scene)

    loss, updates, optimizer_state = _compute_updates(
        problem, render_image, params, optimizer_state, use_lpips
    )
    new_params = _SceneParams(
        _apply_updates(params.latents, updates.latents, lr_scale * LATENT_LEARNING_RATE),
        _apply_updates(params.poses, updates.poses, lr_scale * POSE_LEARNING_RATE),
    )
    return loss, _project_to_prior(new_params, problem.ranges), optimizer_state


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update_renderers(
    model_class: type[BaseModel],
    config: SceneModelConfig,
    problem: _Problem,
    params: Variables,
    optimizer_state: Any,
    lr_scale: float,
    scene: Scene,
) -> tuple[Array, Variables, Any]:
    """Take one pivotal tuning step on the renderers' `params`, with `scene` fixed."""

    def render_image(params: Variables) -> FeatureMaps:
        return _render_untruncated(model_class, config, _merge_params(problem, params), scene)

    loss, updates, optimizer_state = _compute_updates(
        problem, render_image, params, optimizer_state, use_lpips=True
    )
    learning_rate = lr_scale * TUNING_LR_MULTIPLIER * config.training.learning_rate
    return loss, _apply_updates(params, updates, learning_rate), optimizer_state
