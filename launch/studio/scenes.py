"""The page of GIRAFFE HD and GIRAFFE: a slider for each factor, and a button for each latent."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np

from gan_core import media
from gan_core.reporting import captions
from gan_core.types import Uint8Image
from giraffe_hd_jax import Scene, adjust, mesh_of, save_scene, write_control
from giraffe_hd_jax.common.base_model import BaseModel
from giraffe_hd_jax.editing import controls, factors
from giraffe_hd_jax.scene.scene import LATENT_FIELDS
from giraffe_hd_jax.visualization import batched_rendering
from launch.studio import parts

LAYERS = ("foreground", "background", "mask")
MAIN_FACTORS = ("rotation", "elevation", "horizontal", "depth", "vertical", "scale", "truncation")


@dataclasses.dataclass(frozen=True)
class Session:
    """The state of one browser session."""

    scene: Scene
    seed: int = 0  # The seed of the last resampling.
    object_index: int = 0  # The object that the controls change.


def render_views(model: BaseModel, session: Session) -> tuple[Uint8Image, Uint8Image]:
    """Return the rendered image, and a captioned strip of the outputs in `LAYERS`."""
    (images,) = batched_rendering.iter_rendered_images(model, [session.scene], ("image", *LAYERS))
    layers = media.enlarge(images[1:], captions.compute_zoom_factor(len(images[0])))
    strip = media.grid(layers, len(LAYERS))
    return images[0], captions.add_column_captions(
        strip, LAYERS, captions.compute_font_size(len(layers[0]))
    )


def adjust_factors(model: BaseModel, session: Session, **values: Any) -> Session:
    """Return `session` with the factors in `values` set on its selected object."""
    return dataclasses.replace(
        session, scene=adjust(model, session.scene, which=session.object_index, **values)
    )


def resample_latents(model: BaseModel, session: Session, latent_names: list[str]) -> Session:
    """Return `session` with the latents in `latent_names` sampled from the next seed."""
    seed = session.seed + 1
    return dataclasses.replace(
        adjust_factors(model, session, **dict.fromkeys(latent_names, seed)), seed=seed
    )


def get_slider_value(model: BaseModel, session: Session, name: str) -> float:
    """Return the factor `name`, rounded and clipped to the range of its slider."""
    values = factors.FACTORS[name].read(model, session.scene).ravel()
    low, high = _get_slider_range(model, name)
    value = float(values[min(session.object_index, len(values) - 1)])
    return float(np.clip(round(value, 3), low, high))


def save_file(
    model: BaseModel, directory: Path, file_name: str, session: Session, control: str
) -> str:
    """Write the scene to a new file under `directory`, and return the file's path.

    The suffix of `file_name` selects an image, a scene, a mesh or a video. A video sweeps `control`
    and is named after it.
    """
    scene = session.scene
    path = parts.create_temporary_path(directory, file_name.replace("video", control))
    if path.suffix == ".png":
        media.write_image(path, model.render(scene, outputs=["image"], dtype=np.uint8).image[0])
    elif path.suffix == ".json":
        save_scene(scene, path)
    elif path.suffix == ".glb":
        mesh_of(model, scene).save(path)
    else:
        write_control(model, control, path, scene, captions=False, which=session.object_index)
    return str(path)


def _get_slider_range(model: BaseModel, name: str) -> tuple[float, float]:
    low, high = factors.FACTORS[name].get_sweep_range(model)
    return round(low, 3), round(high, 3)


def _format_label(name: str) -> str:
    return name.replace("_", " ")


def _create_slider(model: BaseModel, initial_session: Session, name: str) -> gr.Slider:
    factor = factors.FACTORS[name]
    is_fixed = factor.get_trained_range(model) != factor.get_sweep_range(model)
    label = f"{_format_label(name)} (fixed in training)" if is_fixed else _format_label(name)
    step = 0.1 if factor.unit else 0.001
    return gr.Slider(
        *_get_slider_range(model, name),
        get_slider_value(model, initial_session, name),
        step=step,
        label=label,
        buttons=[],
    )


def _create_object_selector(session: Session) -> gr.Radio:
    count = session.scene.objects or 1
    return gr.Radio(
        list(range(count)), value=session.object_index, label="object", visible=count > 1
    )


def add_page(model: BaseModel, directory: Path) -> None:
    """Add the page of `model` to the current Gradio context. Saved files go under `directory`."""
    initial_session = Session(model.sample())
    # Compile the truncated variant now, so that no slider waits for a compilation.
    render_views(model, adjust_factors(model, initial_session, truncation=0.5))
    state = gr.State(initial_session)
    sliders: dict[str, gr.Slider] = {}
    with gr.Row():
        with gr.Column(scale=4):
            views = list(
                map(parts.create_image, ("result", "layers"), render_views(model, initial_session))
            )
        with gr.Column(scale=3):
            object_selector = _create_object_selector(initial_session)
            sliders |= {name: _create_slider(model, initial_session, name) for name in MAIN_FACTORS}
            with gr.Accordion("Camera and background", open=False):
                other_factors = (
                    name
                    for name in factors.FACTORS
                    if name not in sliders and factors.is_adjustable(model, name)
                )
                sliders |= {
                    name: _create_slider(model, initial_session, name) for name in other_factors
                }
        with gr.Column(scale=3):
            _add_latent_controls(model, state, views)
            _add_save_controls(model, directory, state)
            upload_button = gr.UploadButton("Open a scene")

    def handle_slider(name: str, session: Session, value: float) -> list[Any]:
        session = adjust_factors(model, session, **{name: value})
        return [session, *render_views(model, session)]

    def get_all_updates(session: Session) -> list[Any]:
        values = (get_slider_value(model, session, name) for name in sliders)
        return [session, *render_views(model, session), _create_object_selector(session), *values]

    def handle_upload(session: Session, path: str) -> list[Any]:
        return get_all_updates(Session(factors.load_validated_scenes(model, path)[0], session.seed))

    for name, slider in sliders.items():
        parts.add_handler(
            slider.input, functools.partial(handle_slider, name), [state, slider], [state, *views]
        )
    all_outputs = [state, *views, object_selector, *sliders.values()]
    parts.add_handler(upload_button.upload, handle_upload, [state, upload_button], all_outputs)
    parts.add_handler(
        object_selector.input,
        lambda session, index: get_all_updates(dataclasses.replace(session, object_index=index)),
        [state, object_selector],
        all_outputs,
    )


def _add_latent_controls(model: BaseModel, state: gr.State, views: list[gr.Image]) -> None:
    def handle_resample(latent_names: tuple[str, ...], session: Session, *locks: bool) -> list[Any]:
        unlocked_names = [
            name
            for name, lock in zip(LATENT_FIELDS, locks, strict=True)
            if name in latent_names and not lock
        ]
        session = resample_latents(model, session, unlocked_names)
        return [session, *render_views(model, session)]

    buttons: dict[tuple[str, ...], gr.Button] = {
        LATENT_FIELDS: gr.Button("Redraw all", variant="primary")
    }
    locks = []
    for name in LATENT_FIELDS:
        with gr.Row(equal_height=True):
            buttons[name,] = gr.Button(f"Redraw {_format_label(name)}", size="md", scale=3)
            locks.append(gr.Checkbox(label="lock", container=False, min_width=60))
        parts.add_handler(
            locks[-1].input,
            lambda is_locked: gr.Button(interactive=not is_locked),
            locks[-1:],
            [buttons[name,]],
        )
    for latent_names, button in buttons.items():
        parts.add_handler(
            button.click,
            functools.partial(handle_resample, latent_names),
            [state, *locks],
            [state, *views],
        )


def _add_save_controls(model: BaseModel, directory: Path, state: gr.State) -> None:
    sweeps = [
        (_format_label(name), name)
        for name in controls.list_available_controls(model)
        if name not in ("samples", "parts")
    ]
    control = gr.Dropdown(sweeps, value="rotation", label="a video sweeps")
    with gr.Row():
        file_names = ("picture.png", "video.mp4", "scene.json", "mesh.glb")
        buttons = {
            name: gr.Button(f"Save {Path(name).stem}", size="md", min_width=120)
            for name in file_names
        }
    file = parts.create_download_link()
    for file_name, button in buttons.items():
        save = functools.partial(save_file, model, directory, file_name)
        parts.add_save_handler(button, save, [state, control], file)
