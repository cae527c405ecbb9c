"""Writing a control's images as a captioned grid, a video, or a directory of single images."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import UInt8

from gan_core import media
from gan_core.config.schema import check_choice, check_integer
from gan_core.errors import require
from gan_core.outputs.output_directories import OutputDirectory
from gan_core.reporting.captions import (
    add_column_captions,
    add_heading,
    add_row_captions,
    compute_font_size,
    compute_zoom_factor,
)
from gan_core.runtime.progress import create_progress_bar
from gan_core.storage.paths import PathLike, as_path, is_directory_name, prepare_output_path
from gan_core.types import Uint8Image, Uint8Images
from giraffe_hd_jax.common.base_model import SAMPLE_BLOCK_SIZE, BaseModel
from giraffe_hd_jax.editing import controls
from giraffe_hd_jax.editing.factors import describe_out_of_range_factors
from giraffe_hd_jax.scene.scene import Scene, concatenate_scenes
from giraffe_hd_jax.visualization import batched_rendering
from giraffe_hd_jax.visualization.batched_rendering import LazyScenes

SUFFIXES = media.STILL_SUFFIXES + media.VIDEO_SUFFIXES
MAX_PIXELS = 2**30  # of an image grid, or of all of a video's frames
MANIFEST_OWNER = "render"  # of a directory of single images


@dataclasses.dataclass(frozen=True)
class _Figure:
    """A grid with one row per scene, and one column per sweep step or, for "parts", per layer."""

    control: str
    model: BaseModel
    render_options: dict[str, Any]  # keywords of `model.render`
    scenes: LazyScenes
    sweep: controls.Sweep
    layers: tuple[str, ...]
    notes: list[str]
    zoom: int
    font_size: int  # 0 disables captions

    @property
    def column_captions(self) -> list[str]:
        if self.control == "parts":
            return [name.replace("_", " ") for name in self.layers]
        return [step.caption for step in self.sweep.steps]

    def iter_images(self) -> Iterator[tuple[int, int, Uint8Images]]:
        """Iterate over (row, step, layer images), in the order that is fastest to render."""
        steps, row_count, group_size = self.sweep.steps, self.scenes.count, self.model.group
        batch_size = group_size * max(SAMPLE_BLOCK_SIZE // (len(steps) * group_size), 1)

        def compute_order(scene_count: int) -> np.ndarray:
            return batched_rendering.compute_render_order(scene_count, len(steps), group_size)

        def iter_cell_indices() -> Iterator[tuple[int, int]]:
            for first_row in range(0, row_count, batch_size):
                scene_count = min(batch_size, row_count - first_row)
                for index in compute_order(scene_count).tolist():
                    yield first_row + index % scene_count, index // scene_count

        scenes = (
            concatenate_scenes([step.edit_fn(scene) for step in steps])[compute_order(len(scene))]
            for scene in self.scenes.iter_batches(batch_size)
        )
        stream = batched_rendering.iter_rendered_images(
            self.model, scenes, self.layers, **self.render_options
        )
        progress_bar = create_progress_bar(stream, desc=self.control, total=row_count * len(steps))
        return (
            (row, step, images)
            for (row, step), images in zip(iter_cell_indices(), progress_bar, strict=True)
        )

    def render_cells(self) -> UInt8[np.ndarray, "rows steps layers size size channels"]:
        """Render every image, without upscaling."""
        stream = self.iter_images()
        first = next(stream)
        cells = np.empty((self.scenes.count, len(self.sweep.steps), *first[2].shape), np.uint8)
        for row, step, images in itertools.chain([first], stream):
            cells[row, step] = images
        return cells

    def create_grid(self, cells: np.ndarray, column_count: int) -> Uint8Image:
        images = cells.reshape(-1, *cells.shape[-3:])
        return media.grid(media.enlarge(images, self.zoom), column_count)

    def add_heading(self, image: Uint8Image, title: str, *notes: str) -> Uint8Image:
        return add_heading(image, [title, *notes], self.font_size) if self.font_size else image

    def add_column_captions(self, grid: Uint8Image, captions: list[str]) -> Uint8Image:
        return add_column_captions(grid, captions, self.font_size) if self.font_size else grid


def write_control(
    model: BaseModel,
    control: str,
    path: PathLike | OutputDirectory,
    scenes: Scene | LazyScenes,
    *,
    layer: str = "image",
    zoom: int | None = None,
    captions: bool = True,
    overwrite: bool = False,
    inject_index: int | None = None,
    **options: Any,
) -> list[str]:
    """Write a control's images as a grid, a video, or a directory of single images.

    Args:
        model: Renders the scenes.
        control: One of `controls.CONTROLS`.
        path: A .png, .gif or .mp4 file, which is replaced atomically, or a directory.
        scenes: The scenes that the control changes, one for each row.
        layer: The output to show.
        zoom: The upscaling factor.
        captions: Whether to label rows and columns.
        overwrite: Whether to replace the images that an earlier call wrote to a directory.
        inject_index: As in `model.render`.
        **options: The fields of `controls.SweepOptions`.

    Returns:
        A note for each factor that is outside its trained range.

    Raises:
        InputError: An argument is invalid, or a file in the directory would be lost.
    """
    if not isinstance(path, OutputDirectory) and is_directory_name(path):
        path = OutputDirectory(as_path(path), MANIFEST_OWNER, overwrite)
    target = path if isinstance(path, OutputDirectory) else prepare_output_path(path, SUFFIXES)
    is_directory, size = isinstance(target, OutputDirectory), model.settings.image_size
    is_video = not isinstance(target, OutputDirectory) and is_video_path(target)
    if not isinstance(scenes, LazyScenes):
        scenes = LazyScenes.from_scene(model.validate_scene(scenes))
    sweep = controls.create_sweep(model, control, controls.SweepOptions(**options, video=is_video))
    first_batch = next(scenes.iter_batches(SAMPLE_BLOCK_SIZE))
    endpoints = (model.validate_scene(sweep.steps[index].edit_fn(first_batch)) for index in (0, -1))
    notes = [note for scene in endpoints for note in describe_out_of_range_factors(model, scene)]
    notes = list(dict.fromkeys(notes))
    layers = _resolve_layers(model, control, layer, first_batch, is_video)
    if zoom is None:
        zoom = 1 if is_directory else compute_zoom_factor(size)
    check_integer("zoom", zoom, minimum=1, maximum=8192 // size)
    image_count = scenes.count * len(sweep.steps) * len(layers)
    require(
        is_directory or image_count * (size * zoom) ** 2 <= MAX_PIXELS,
        f"{image_count:,} images of size {size * zoom} are over the limit of {MAX_PIXELS:,} pixels "
        "for one file. Write to a directory instead, or lower the count, the steps or the zoom.",
    )
    font_size = compute_font_size(size * zoom) if captions else 0
    require(
        inject_index is None or not model.has_object_axis,
        f"{model.title} has no style mixing, so it takes no inject_index.",
    )
    render_options = {} if inject_index is None else {"inject_index": inject_index}
    figure = _Figure(control, model, render_options, scenes, sweep, layers, notes, zoom, font_size)
    if isinstance(target, OutputDirectory):
        _write_directory(figure, target)
    elif is_video:
        media.write_video(target, _iter_frames(figure))
    else:
        media.write_image(target, _render_grid(figure))
    return notes


def is_video_path(path: PathLike) -> bool:
    """Return whether `path` names a file with a video suffix."""
    return not is_directory_name(path) and as_path(path).suffix.lower() in media.VIDEO_SUFFIXES


def write_every_control(
    model: BaseModel, directory: OutputDirectory, scenes: Scene | LazyScenes, **options: Any
) -> list[str]:
    """Write the image grid CONTROL.png to `directory` for each control that `model` supports.

    `options` are keywords of `write_control`. Each control receives those that apply to it.

    Returns:
        A note for each factor that is outside its trained range.
    """
    notes = []
    filenames = {control: f"{control}.png" for control in controls.list_available_controls(model)}
    with directory.stage(list(filenames.values())) as staging:
        for control in create_progress_bar(list(filenames), desc="Controls"):
            excluded = {"parts": ["layer"], "add": ["steps"]}.get(control, [])
            excluded += controls.list_unsupported_options(control)
            control_options = {name: options[name] for name in options if name not in excluded}
            path = staging / filenames[control]
            notes += write_control(model, control, path, scenes, **control_options)
    return list(dict.fromkeys(notes))


def _resolve_layers(
    model: BaseModel, control: str, layer: str, scene: Scene, is_video: bool
) -> tuple[str, ...]:
    """Validate `layer`, and return the layers to render for each scene and step."""
    check_choice("layer", layer, (*model.layers, "cutout", "depth_map"))
    if control != "parts":
        return ("on_white" if is_video and layer == "cutout" else layer,)
    require(layer == "image", f"The control parts shows every layer. Omit layer={layer!r}.")
    object_count = scene.objects or 1
    if object_count == 1:
        return model.layers
    return (*model.layers, *(f"object_{index}" for index in range(object_count)))


def _render_grid(figure: _Figure) -> Uint8Image:
    scenes = figure.scenes
    scene_captions = [f"{scenes.prefix}{index}" for index in scenes.indices]
    cells = figure.render_cells()
    if figure.control == "samples":
        column_count = _compute_column_count(scenes.count)
        row_count = -(-scenes.count // column_count)
        rows = np.split(figure.create_grid(cells, column_count), row_count)
        scene_captions += [""] * column_count  # The last row may be incomplete.
        captioned_rows = [
            figure.add_column_captions(row, scene_captions[index * column_count :][:column_count])
            for index, row in enumerate(rows)
        ]
        return figure.add_heading(np.vstack(captioned_rows), "samples", *figure.notes)
    grid = figure.create_grid(cells, len(figure.column_captions))
    image = figure.add_column_captions(grid, figure.column_captions)
    if figure.font_size:
        caption_height = len(image) - len(grid)
        image = add_row_captions(image, scene_captions, figure.font_size, top=caption_height)
    notes = figure.notes
    if any(caption.endswith("*") for caption in figure.column_captions):
        notes = [f"* {note}" for note in notes]
    return figure.add_heading(image, figure.control.replace("_", " "), *notes)


def _iter_frames(figure: _Figure) -> Iterator[Uint8Image]:
    """Yield a video's frames: one per scene for "samples" and "parts", and otherwise a loop.

    A sweep that is not itself a loop plays forwards and then backwards.
    """
    scenes, sweep = figure.scenes, figure.sweep
    if figure.control in ("samples", "parts"):
        for row, _, images in figure.iter_images():
            scene_caption = f"{scenes.prefix}{scenes.indices[row]}"
            captions = figure.column_captions if figure.control == "parts" else [scene_caption]
            yield figure.add_column_captions(figure.create_grid(images, len(images)), captions)
        return
    cells, captions = figure.render_cells(), figure.column_captions
    frame_steps = [step for step in range(len(captions)) for _ in range(sweep.frames_per_step)]
    if not sweep.is_loop:
        frame_steps.extend(range(len(captions) - 2, 0, -1))
    for step in frame_steps:
        caption = f"{figure.control.replace('_', ' ')}: {captions[step]}"
        grid = figure.create_grid(cells[:, step], _compute_column_count(scenes.count))
        yield figure.add_column_captions(grid, [caption])


def _compute_column_count(image_count: int) -> int:
    """Return the columns of a landscape grid, preferring a nearby divisor of `image_count`."""
    min_count = math.ceil(math.sqrt(image_count))
    divisors = (count for count in range(min_count, 2 * min_count) if image_count % count == 0)
    return next(divisors, min_count)


def _write_directory(figure: _Figure, directory: OutputDirectory) -> None:
    def get_filename(row: int, step: int, layer: str) -> str:
        suffix = {"samples": "", "parts": f"_{layer}"}.get(figure.control, f"_{step:04d}")
        return f"{figure.scenes.indices[row]:06d}{suffix}.png"

    filenames = [
        get_filename(row, step, layer)
        for row in range(figure.scenes.count)
        for step in range(len(figure.sweep.steps))
        for layer in figure.layers
    ]
    with directory.stage(filenames) as staging:
        media.write_images(
            (staging / get_filename(row, step, layer), image)
            for row, step, images in figure.iter_images()
            for layer, image in zip(figure.layers, media.enlarge(images, figure.zoom), strict=True)
        )
