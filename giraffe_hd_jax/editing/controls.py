"""Controls: sweeps that vary a scene across the columns of an image grid or a video's frames."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gan_core.config.schema import check_choice, check_integer, check_seed
from gan_core.errors import require
from giraffe_hd_jax.common.base_model import BaseModel
from giraffe_hd_jax.editing import factors
from giraffe_hd_jax.editing.factors import FACTORS, LATENT_FACTORS, adjust
from giraffe_hd_jax.editing.object_layouts import compute_object_layout
from giraffe_hd_jax.scene.config import Range
from giraffe_hd_jax.scene.scene import LATENT_FIELDS, Scene, concatenate_scenes

_LATENT_CONTROLS = LATENT_FACTORS | {"interpolation": LATENT_FIELDS}
CONTROLS = ("samples", "parts", *_LATENT_CONTROLS, *FACTORS, "circle", "add")
MAX_STEPS = 10_000
LOOP_LATENT_COUNT = 6  # the number of keyframes in a latent interpolation video


class SweepStep(NamedTuple):
    """One column or frame: its caption, and the function that edits a batch of scenes."""

    caption: str
    edit_fn: Callable[[Scene], Scene]


class Sweep(NamedTuple):
    """The steps of one control."""

    steps: list[SweepStep]
    is_loop: bool = True  # whether the last step is continuous with the first
    frames_per_step: int = 1  # in a video

    def apply(self, scene: Scene) -> Scene:
        """Return the scene of every image: all steps of example 0, then of example 1, and so on."""
        by_step = concatenate_scenes([step.edit_fn(scene) for step in self.steps])
        return by_step[np.arange(len(by_step)).reshape(len(self.steps), -1).T.ravel()]


@dataclasses.dataclass(frozen=True)
class SweepOptions:
    """The options of a control. None selects the control's default.

    Attributes:
        steps: The number of columns or frames.
        span: The first and last value of a scalar factor.
        smooth: Whether to interpolate latents in an image grid, as a video always does.
        layout: The arrangement of added objects: "fit", or a key of `object_layouts.LAYOUTS`.
        which: The index of the object to edit.
        seed: New latents are sampled from the seeds that follow this one.
        video: Whether the steps are video frames.
    """

    steps: int | None = None
    span: Range | None = None
    smooth: bool = False
    layout: str | None = None
    which: int | None = None
    seed: int = 0
    video: bool = False

    def get_step_count(self, video_default: int = 48) -> int:
        """Return `steps`, which defaults to `video_default` for a video and to 8 otherwise."""
        return self.steps or (video_default if self.video else 8)

    def get_seed(self, offset: int) -> int:
        """Return `seed + offset`, wrapped to the range of valid seeds."""
        return (self.seed + offset) % 2**31


def list_available_controls(model: BaseModel) -> list[str]:
    """Return the names in `CONTROLS` that `model` supports."""
    names = (name for name in CONTROLS if factors.is_adjustable(model, name))
    return [name for name in names if name != "add" or model.has_object_axis]


def list_unsupported_options(control: str) -> list[str]:
    """Return the fields of `SweepOptions` that `control` rejects."""
    is_supported = {
        "steps": control not in ("samples", "parts"),
        "span": control in FACTORS,
        "smooth": control in _LATENT_CONTROLS,
        "layout": control == "add",
    }
    return [name for name in is_supported if not is_supported[name]]


def create_sweep(model: BaseModel, control: str, options: SweepOptions) -> Sweep:
    """Return the steps of `control`. "samples" and "parts" have one step, the identity.

    Raises:
        InputError: `model` does not support `control`, or an option is invalid for `control`.
    """
    _check_options(model, control, options)
    if control in FACTORS:
        return _create_factor_sweep(model, control, options)
    if control in _LATENT_CONTROLS:
        return _create_latent_sweep(model, control, options)
    if control == "circle":
        return _create_circle_sweep(model, options)
    if control == "add":
        return _create_add_sweep(model, options)
    return Sweep([SweepStep("", lambda scene: scene)])


def _check_options(model: BaseModel, control: str, options: SweepOptions) -> None:
    check_choice("control", control, CONTROLS)
    check_seed(options.seed)
    factors.check_adjustable(model, control)
    require(
        control in list_available_controls(model),
        f"{model.title} draws one object. The control {control} needs a GIRAFFE model.",
    )
    for name in list_unsupported_options(control):
        flag_name = "range" if name == "span" else name
        require(not getattr(options, name), f"The control {control} takes no {flag_name}.")
    if options.steps is not None:
        check_integer("steps", options.steps, minimum=1, maximum=MAX_STEPS)


def _create_factor_sweep(model: BaseModel, name: str, options: SweepOptions) -> Sweep:
    """Sweep a scalar factor. A 360° sweep omits its endpoint, which repeats the first pose."""
    factor = FACTORS[name]
    low, high = options.span or factor.get_sweep_range(model)
    is_full_turn = bool(factor.unit) and math.isclose(abs(high - low), 360)

    def create_step(value: float) -> SweepStep:
        caption = factor.format_value(value)
        if factor.is_out_of_range(model, value):
            caption += "*"
        edit_fn = functools.partial(adjust, model, which=options.which, **{name: value})
        return SweepStep(caption, edit_fn)

    values = np.linspace(low, high, options.get_step_count(), endpoint=not is_full_turn).tolist()
    return Sweep([create_step(value) for value in values], is_full_turn)


def _create_circle_sweep(model: BaseModel, options: SweepOptions) -> Sweep:
    """Translate the object around an ellipse in the ground plane."""

    def create_step(degrees: float) -> SweepStep:
        unit_position = {
            "depth": math.cos(math.radians(degrees)),
            "horizontal": math.sin(math.radians(degrees)),
        }
        position = {
            name: np.interp(coordinate, (-1, 1), FACTORS[name].get_sweep_range(model))
            for name, coordinate in unit_position.items()
        }
        edit_fn = functools.partial(adjust, model, which=options.which, **position)
        return SweepStep(f"{degrees:.0f}°", edit_fn)

    angles = np.linspace(0, 360, options.get_step_count(), endpoint=False).tolist()
    return Sweep([create_step(angle) for angle in angles])


def slerp(start: np.ndarray, end: np.ndarray, fraction: float) -> np.ndarray:
    """Interpolate spherically, which preserves the expected norm of a Gaussian latent.

    Args:
        start: The result at `fraction=0`. The last axis is the latent's.
        end: The result at `fraction=1`.
        fraction: The interpolation parameter, in [0, 1].
    """
    norm_product = np.linalg.norm(start, axis=-1) * np.linalg.norm(end, axis=-1)
    cosine = (start * end).sum(axis=-1, dtype=float) / np.maximum(norm_product, 1e-30)
    # Clip, since antiparallel latents have no unique great circle. sinc handles parallel ones.
    angle_over_pi = np.arccos(np.clip(cosine, -0.999, 1))[..., None] / np.pi
    start_weight, end_weight = (
        t * np.sinc(t * angle_over_pi) / np.sinc(angle_over_pi) for t in (1 - fraction, fraction)
    )
    if fraction == 0:
        return start
    return (start_weight * start + end_weight * end).astype(np.float32)


def _create_latent_sweep(model: BaseModel, name: str, options: SweepOptions) -> Sweep:
    """Sweep through keyframe latents.

    Keyframe 0 is each scene's latent. Keyframe i is sampled from `options.seed + i`, and is the
    same for all scenes.
    """
    step_count, which = options.get_step_count(16 * LOOP_LATENT_COUNT), options.which

    @functools.lru_cache(LOOP_LATENT_COUNT)
    def sample_keyframe(index: int) -> Scene:
        return model.sample(options.get_seed(index))

    def format_label(index: int) -> str:
        return f"seed {options.get_seed(index)}" if index else "own"

    def create_step(start: int, end: int, fraction: float) -> SweepStep:
        def edit_scene(scene: Scene) -> Scene:
            def get_latent(index: int, field: str) -> Any:
                return factors.get_latent(sample_keyframe(index) if index else scene, field, which)

            latents = {
                field: slerp(get_latent(start, field), get_latent(end, field), fraction)
                for field in _LATENT_CONTROLS[name]
            }
            return factors.replace_for_object(scene, latents, which)

        caption = f"{fraction:.0%} to {format_label(end)}" if fraction else format_label(start)
        return SweepStep(caption, edit_scene)

    if options.video:
        steps = []
        for index in range(step_count):
            start, remainder = divmod(index * LOOP_LATENT_COUNT, step_count)
            end = (start + 1) % LOOP_LATENT_COUNT
            steps.append(create_step(start, end, remainder / step_count))
        return Sweep(steps)
    if options.smooth or name == "interpolation":
        steps = [create_step(0, 1, index / (step_count - 1)) for index in range(step_count - 1)]
        return Sweep([*steps, create_step(1, 1, 0)])
    return Sweep([create_step(index, index, 0) for index in range(step_count)])


def _create_add_sweep(model: BaseModel, options: SweepOptions) -> Sweep:
    """Keep one object of each scene, and add objects sampled from the following seeds."""
    layout_fields, object_counts = compute_object_layout(
        model, options.layout or "fit", options.steps
    )
    max_count = object_counts[-1]
    source_scenes = [model.sample(options.get_seed(index)) for index in range(1, max_count)]

    def edit_scene(present_count: int, scene: Scene) -> Scene:
        def concatenate_objects(field: str) -> np.ndarray:
            original = factors.get_latent(scene, field, options.which)
            added = (
                np.broadcast_to(factors.get_latent(source, field, options.which), original.shape)
                for source in source_scenes
            )
            return np.concatenate([original, *added], axis=1)

        fields = {name: concatenate_objects(name) for name in ("shape", "appearance", "rotation")}
        fields |= layout_fields
        fields["translation"] = layout_fields["translation"][None]
        return scene.replace(**fields, present=np.arange(max_count)[None] < present_count)

    def create_step(count: int) -> SweepStep:
        caption = f"{count} objects" if count > 1 else f"{count} object"
        return SweepStep(caption, functools.partial(edit_scene, count))

    return Sweep([create_step(count) for count in object_counts], frames_per_step=10)
