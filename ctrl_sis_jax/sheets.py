"""Rendering of a grid specification as one image, as a video, or as one file per image."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_sis_jax import plans
from ctrl_sis_jax.data.label_map_inputs import LabelMapInput
from ctrl_sis_jax.model import Model
from ctrl_sis_jax.plans import GridRow, GridSpec
from gan_core import media
from gan_core.errors import require
from gan_core.outputs.output_directories import OutputDirectory
from gan_core.reporting import captions
from gan_core.runtime import batched_apply
from gan_core.runtime.progress import create_progress_bar
from gan_core.types import LabelMap, Uint8Image, Uint8Images

PREVIEW_LATENT_COUNT = 4
MAX_GRID_PIXELS = 2**27

Record = Mapping[str, Any]


def _generate_row(row: GridRow, maps: list[LabelMap]) -> Iterator[Uint8Image]:
    """Yield the images of `row`. `maps` is a label map, followed by its instance map if any."""
    instances = maps[1] if len(maps) > 1 else None
    batch_size = batched_apply.get_stream_batch_size()
    for start in range(0, len(row.z), batch_size):
        z = row.z[start : start + batch_size]
        yield from row.model.generate(maps[0], z, instances=instances, dtype=np.uint8)


def check_named_classes(spec: GridSpec, inputs: Sequence[LabelMapInput]) -> list[str]:
    """Return a warning for each class of `spec` that is missing from some of `inputs`.

    Raises:
        InputError: A class is missing from all of `inputs`.
    """
    classes = spec.rows[0].model.classes
    present_values = set().union(*(item.values for item in inputs))
    present_names = [
        classes.get_name(index)
        for index, value in enumerate(classes.values)
        if value in present_values
    ]
    location = "any of the maps" if len(inputs) > 1 else "the map"
    messages = []
    for index in spec.classes:
        name = classes.get_name(index)
        missing_from = [item.name for item in inputs if classes.values[index] not in item.values]
        require(
            len(missing_from) < len(inputs),
            f"There is no {name} in {location}, only {', '.join(present_names)}.",
        )
        if missing_from:
            messages.append(
                f"{len(missing_from):,} of the maps have no {name}, such as {missing_from[0]}."
            )
    return messages


def render_grid(
    spec: GridSpec, inputs: Sequence[LabelMapInput], *, plain: bool, quiet: bool = False
) -> Uint8Image:
    """Render the rows of `spec` for each input label map, as one image.

    Args:
        spec: The latents and captions.
        inputs: The label maps, whose sizes may differ.
        plain: Whether to omit the captions, the label map column and the upscaling.
        quiet: Whether to hide the progress bar.

    Raises:
        InputError: The grid would have more than `MAX_GRID_PIXELS` pixels.
    """
    column_count = len(spec.columns) if plain else len(spec.columns) + 1
    row_count = len(inputs) * len(spec.rows)
    rows: list[Uint8Images] = []
    for item in create_progress_bar(inputs, desc="Maps", disable=quiet):
        maps = item.read()
        zoom = 1 if plain else captions.compute_zoom_factor(min(maps[0].shape))
        require(
            maps[0].size * zoom**2 * column_count * row_count <= MAX_GRID_PIXELS,
            f"{row_count:,} × {column_count:,} images exceed a grid's limit of "
            f"{MAX_GRID_PIXELS:,} pixels. Set --out to a directory.",
        )
        for row in spec.rows:
            cells = [] if plain else [row.model.classes.colorize(maps[0])]
            cells.extend(_generate_row(row, maps))
            rows.append(media.enlarge(np.stack(cells), zoom))
    height = max(images.shape[1] for images in rows)
    width = max(images.shape[2] for images in rows)
    padded_rows = []
    for images in rows:
        padding = [(0, 0), (0, height - images.shape[1]), (0, width - images.shape[2]), (0, 0)]
        padded_rows.append(np.pad(images, padding, constant_values=255))
    grid = media.grid(np.concatenate(padded_rows), column_count)
    if plain:
        return grid
    font_size = captions.compute_font_size(width)
    row_titles = [row.title for row in spec.rows]
    column_titles = [spec.label_map_caption, *spec.columns]
    captioned = captions.add_column_captions(grid, column_titles, font_size)
    if not any(row_titles):
        return captioned
    header_height = len(captioned) - len(grid)
    return captions.add_row_captions(
        captioned, row_titles * len(inputs), font_size, top=header_height
    )


def write_video(
    frames: Sequence[GridSpec], inputs: Sequence[LabelMapInput], path: Path, *, plain: bool
) -> None:
    """Write a video to `path` that has one grid per element of `frames`."""
    images = (
        render_grid(spec, inputs, plain=plain, quiet=True)
        for spec in create_progress_bar(frames, desc="Frames")
    )
    media.write_video(path, images)


def write_image_files(
    spec: GridSpec, inputs: Sequence[LabelMapInput], directory: OutputDirectory
) -> int:
    """Write each image as a file in `directory`, and return the file count.

    A label map's only image takes its name, so that `launch.evaluate` can pair the two.
    """
    image_count = len(spec.rows) * len(spec.columns)
    suffixes = [f"_{index}.png" for index in range(image_count)] if image_count > 1 else [".png"]
    names = [item.name + suffix for item in inputs for suffix in suffixes]

    def generate_images() -> Iterator[Uint8Image]:
        for item in create_progress_bar(inputs, desc="Maps"):
            maps = item.read()
            for row in spec.rows:
                yield from _generate_row(row, maps)

    with directory.stage(names) as staging:
        paths = (staging / name for name in names)
        media.write_images(zip(paths, generate_images(), strict=True))
    return len(names)


def _render_preview_cells(row: GridRow, record: Record) -> list[Uint8Image]:
    maps = [record[name] for name in row.model.settings.data.maps]
    return [row.model.classes.colorize(maps[0]), record["image"], *_generate_row(row, maps)]


def render_preview_rows(rows: Sequence[tuple[GridRow, Record]]) -> Uint8Image:
    """Render each record's label map, its real image and the generated images of its row."""
    return np.vstack([np.hstack(_render_preview_cells(row, record)) for row, record in rows])


def render_preview_grid(model: Model, records: Sequence[Record]) -> Uint8Image:
    """Render the training preview, which uses the same latents for every record."""
    row = plans.create_sample_grid(model, 0, PREVIEW_LATENT_COUNT if model.z_dim else 1).rows[0]
    return render_preview_rows([(row, record) for record in records])
