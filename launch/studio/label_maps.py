"""The page of OASIS, SPADE and SC-GAN: paint a label map, and edit its classes."""

import base64
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from ctrl_sis_jax import Model
from ctrl_sis_jax.data import label_map_inputs
from gan_core import media
from gan_core.config.classes import format_hex_color
from gan_core.config.schema import LABEL_ENCODINGS
from gan_core.data.images.decoding import encode_image
from gan_core.errors import InputError
from gan_core.storage import paths
from gan_core.types import LabelMap, Uint8Image
from launch.studio import parts

EXAMPLE_COUNT = 8
DEFAULT_STRENGTH = 0.5
UNDO_STEPS = 20
_CANVAS_TEMPLATE = '<img alt="map" draggable="false" src="data:image/png;base64,${value.png}">'


@dataclasses.dataclass(frozen=True)
class Session:
    """The state of one browser session."""

    label_maps: tuple[LabelMap, ...]  # The last is shown, and the others are the undo history.
    z: np.ndarray
    edits: Mapping[int, tuple[int, float]]  # (direction, strength) by class index.
    class_index: int  # The class that is painted and edited.
    seed: int = 0  # The seed of the last resampling.
    example_index: int = 0

    def with_label_map(self, labels: LabelMap) -> "Session":
        return dataclasses.replace(self, label_maps=(*self.label_maps[-UNDO_STEPS:], labels))

    def with_edit(self, direction: int | None, strength: float) -> "Session":
        """Return a copy with the selected class's edit set, or removed if `direction` is None."""
        edits = {index: edit for index, edit in self.edits.items() if index != self.class_index}
        new_edit = {} if direction is None else {self.class_index: (direction, strength)}
        return dataclasses.replace(self, edits=edits | new_edit)


def rasterize_stroke(labels: LabelMap, value: int, points: ArrayLike, width: float) -> LabelMap:
    """Return a copy of `labels` with one stroke of a round brush.

    Args:
        labels: The label map, of shape (height, width).
        value: The label value to write.
        points: The stroke's (x, y) points, as fractions of the width and height from the top left.
        width: The brush diameter, as a fraction of the label map's width.
    """
    canvas = Image.fromarray(labels.astype(np.int32))
    diameter = width * labels.shape[1]
    pen = ImageDraw.Draw(canvas)
    path = np.clip(points, -1, 2) * labels.shape[::-1] - 0.5
    pen.line(path.ravel().tolist(), value, max(round(diameter), 1))
    for point in path.tolist():
        pen.circle(point, diameter / 2, value)
    return np.asarray(canvas)


def generate_images(model: Model, sessions: list[Session]) -> np.ndarray:
    """Return one uint8 image for each of `sessions`, which may differ only in their edits."""
    z = np.concatenate([_compute_latents(model, session) for session in sessions])
    return model.generate(sessions[0].label_maps[-1], z, dtype=np.uint8)


def _compute_latents(model: Model, session: Session) -> np.ndarray:
    edits = {int(model.classes.values[index]): edit for index, edit in session.edits.items()}
    return model.edited(session.z, edits) if model.directions else session.z


def _load_examples(model: Model) -> list[LabelMap]:
    """Return label maps from the model's dataset, or else horizontal bands of its first classes."""
    size = model.settings.size
    try:
        return [
            example.read()[0]
            for example in label_map_inputs.load_from_model_dataset(
                model.settings, EXAMPLE_COUNT, size
            )
        ]
    except InputError:
        values = np.array(
            [value for value in model.classes.indices_by_value if value != model.classes.void][:4]
        )
        height, width = size
        band_indices = np.arange(height) * len(values) // height
        return [np.tile(values[band_indices, None], (1, width))]


def _encode_canvas(model: Model, session: Session) -> dict[str, str]:
    """Return the value that the canvas template and brush.js read."""
    png = encode_image(model.classes.colorize(session.label_maps[-1]), "png")
    color = format_hex_color(model.classes.palette[session.class_index])
    return {"png": base64.b64encode(png).decode(), "colour": color}


def _render_thumbnails(
    model: Model, session: Session, strength: float
) -> list[tuple[Uint8Image, str]]:
    """Return captioned images of the selected class, unedited and along each direction."""
    directions = model.directions
    if directions is None or session.class_index not in directions.class_indices:
        return []
    choices = [None, *range(directions.count)]
    images = generate_images(
        model, [session.with_edit(direction, strength) for direction in choices]
    )
    return [
        (image, "none" if direction is None else str(direction))
        for image, direction in zip(images, choices, strict=True)
    ]


def _format_edits(model: Model, session: Session) -> str:
    """Format the edits as CLASS:DIRECTION:STRENGTH, the syntax of launch.edit's --edit."""
    return ", ".join(
        f"{model.classes.get_name(index)}:{direction}:{strength:g}"
        for index, (direction, strength) in session.edits.items()
    )


def _save_files(model: Model, directory: Path, session: Session) -> list[str]:
    """Write the image and its label map under `directory`, and return their paths."""
    path = parts.create_temporary_path(directory, "picture.png")
    labels = session.label_maps[-1]
    media.write_image(path, generate_images(model, [session])[0])
    ids = labels.astype(np.min_scalar_type(labels.max()))
    # The user painted it, so it gets no marker, and no command replaces it without --overwrite.
    paths.write_bytes(path.with_name("map.png"), encode_image(ids, "png"))
    return [str(path), str(path.with_name("map.png"))]


def _resample_latents(model: Model, session: Session, *, all_classes: bool) -> Session:
    z = model.sample(session.seed + 1)
    if not all_classes:
        z = model.with_class_codes(session.z, model.classes.values[session.class_index], z)
    return dataclasses.replace(session, z=z, seed=session.seed + 1)


def add_page(model: Model, directory: Path) -> None:
    """Add the page of `model` to the current Gradio context. Saved files go under `directory`."""
    classes = model.classes
    examples = _load_examples(model)
    has_directions = bool(model.directions)
    class_choices = [
        (classes.get_name(index), index) for index in classes.indices_by_value.values()
    ]
    initial_session = Session((examples[0],), model.sample(), {}, class_choices[0][1])
    state = gr.State(initial_session)
    with gr.Row():
        with gr.Column():
            canvas = gr.HTML(
                _encode_canvas(model, initial_session),
                html_template=_CANVAS_TEMPLATE,
                js_on_load=Path(__file__).with_name("brush.js").read_text(),
                elem_classes="map",
                brush=0.1,
            )
            with gr.Row():
                undo_button, next_button = (
                    gr.Button(label, size="md", min_width=80) for label in ("Undo", "Next map")
                )
                upload_button = gr.UploadButton("Open a map", size="md", min_width=80)
            encoding = gr.Dropdown(
                LABEL_ENCODINGS, value="auto", label="label_encoding, to open a map"
            )
            brush = gr.Slider(0.01, 0.5, 0.1, step=0.01, label="brush", buttons=[])
        with gr.Column():
            result = parts.create_image("result", generate_images(model, [initial_session])[0])
            with gr.Row():
                resample_all_button, resample_class_button = (
                    gr.Button(label, size="md", min_width=80, visible=model.z_dim > 0)
                    for label in ("Redraw all", "Redraw class")
                )
                save_button = gr.Button("Save", size="md", min_width=80)
            file = parts.create_download_link()
        with gr.Column():
            class_selector = gr.Dropdown(
                class_choices,
                value=initial_session.class_index,
                label="class, to paint and to edit",
            )
            with gr.Group(visible=has_directions):
                gallery = gr.Gallery(
                    _render_thumbnails(model, initial_session, DEFAULT_STRENGTH),
                    label="direction",
                    columns=3,
                    height=270,
                    format="png",
                    allow_preview=False,
                    interactive=False,
                    buttons=[],
                    elem_classes="directions",
                )
                strength = gr.Slider(
                    -2, 2, DEFAULT_STRENGTH, step=0.05, label="strength", buttons=[]
                )
                summary = gr.Textbox(label="edits", interactive=False)
                clear_button = gr.Button("Clear edits", size="md")

    def get_result_updates(session: Session) -> list[Any]:
        return [session, generate_images(model, [session])[0], _format_edits(model, session)]

    def get_all_updates(session: Session, slider_strength: float) -> list[Any]:
        edit_strength = session.edits.get(session.class_index, (0, slider_strength))[1]
        return [
            *get_result_updates(session),
            _encode_canvas(model, session),
            _render_thumbnails(model, session, edit_strength),
            edit_strength,
        ]

    result_outputs = [state, result, summary]
    all_outputs = [state, result, summary, canvas, gallery, strength]

    def add_session_handler(
        event: Callable[..., Any], update_fn: Callable[..., Session], *inputs: Any
    ) -> None:
        parts.add_handler(
            event,
            lambda session, slider_strength, *values: get_all_updates(
                update_fn(session, *values), slider_strength
            ),
            [state, strength, *inputs],
            all_outputs,
        )

    def handle_stroke(
        session: Session, slider_strength: float, width: float, event: gr.EventData
    ) -> list[Any]:
        labels = rasterize_stroke(
            session.label_maps[-1], int(classes.values[session.class_index]), event.points, width
        )
        return get_all_updates(session.with_label_map(labels), slider_strength)

    def handle_thumbnail(session: Session, edit_strength: float, event: gr.SelectData) -> list[Any]:
        direction = event.index - 1 if event.index else None  # Thumbnail 0 is unedited.
        return get_result_updates(session.with_edit(direction, edit_strength))

    def handle_strength(session: Session, edit_strength: float) -> list[Any]:
        direction = session.edits.get(session.class_index, (None,))[0]
        return get_result_updates(session.with_edit(direction, edit_strength))

    def open_label_map(session: Session, path: str, label_encoding: str) -> Session:
        return session.with_label_map(model.read_labels(path, label_encoding=label_encoding))

    def select_next_example(session: Session) -> Session:
        index = (session.example_index + 1) % len(examples)
        return dataclasses.replace(session.with_label_map(examples[index]), example_index=index)

    parts.add_handler(
        canvas.stroke, handle_stroke, [state, strength, brush], all_outputs, trigger_mode="multiple"
    )
    parts.add_handler(gallery.select, handle_thumbnail, [state, strength], result_outputs)
    parts.add_handler(strength.input, handle_strength, [state, strength], result_outputs)
    parts.add_handler(
        strength.release, functools.partial(_render_thumbnails, model), [state, strength], [gallery]
    )
    parts.add_handler(brush.input, lambda width: gr.HTML(brush=width), [brush], [canvas])
    add_session_handler(
        class_selector.input,
        lambda session, index: dataclasses.replace(session, class_index=index),
        class_selector,
    )
    add_session_handler(upload_button.upload, open_label_map, upload_button, encoding)
    add_session_handler(
        undo_button.click,
        lambda session: dataclasses.replace(
            session, label_maps=session.label_maps[:-1] or session.label_maps
        ),
    )
    add_session_handler(next_button.click, select_next_example)
    add_session_handler(
        resample_all_button.click, functools.partial(_resample_latents, model, all_classes=True)
    )
    add_session_handler(
        resample_class_button.click, functools.partial(_resample_latents, model, all_classes=False)
    )
    add_session_handler(clear_button.click, lambda session: dataclasses.replace(session, edits={}))
    parts.add_save_handler(
        save_button, functools.partial(_save_files, model, directory), [state], file
    )
