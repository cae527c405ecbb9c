"""Generate images from label maps: sample latents, resample one class, or edit classes.

examples:
  python -m launch.edit --edit=tree --strength=0.4 --out=trees.png
  python -m launch.edit --model=runs/oasis_small --labels=street.png --redraw=car --out=cars.png
  python -m launch.edit --model=best_EMA.pth --labels=maps --count=1 --out=images/

with a model that has directions:
  --edit=sky:2 --edit=road:0:1.5     a direction for each class, with an optional strength
  --edit=sky                         each of the class's directions
  --edit=sky --edit=road             every pair of them, as a grid
  --edit=sky --compare=runs/sefa     several methods' directions, side by side
  --global_edits                     every class along a separate direction
  --edit=sky:2 --out=sweep.gif       from -3 to 3 times the strength, as .gif or .mp4

Without --labels, the label maps come from the model's dataset.
"""

import argparse
from typing import TYPE_CHECKING

from launch.cli import command, model_flags

if TYPE_CHECKING:
    from ctrl_sis_jax.data.label_map_inputs import LabelMapInput
    from ctrl_sis_jax.model import Model
    from ctrl_sis_jax.plans import GridSpec

DEFAULT_ROW_COUNT = 4  # Grid rows to fill when the label maps come from the model's dataset.


def _create_parser() -> command.Parser:
    parser = command.Parser("edit", __doc__)
    model_flags.add_flags(parser, package="ctrl_sis_jax", default="demo_sis")
    add_flag = parser.add_argument
    add_flag("--labels", help="a label map, or a directory or zip of them")
    add_flag("--out", default="runs/edit.png", help=".png, .gif, .mp4 or a directory/")
    add_flag("--count", type=command.parse_positive_int, help="images per label map (default: 6)")
    add_flag("--seed", type=int, default=0)
    add_exclusive_flag = parser.add_mutually_exclusive_group().add_argument
    add_exclusive_flag(
        "--redraw", action="append", default=[], metavar="CLASS", help="vary only this class"
    )
    add_exclusive_flag(
        "--edit", action="append", default=[], metavar="CLASS[:DIRECTION[:STRENGTH]]"
    )
    add_exclusive_flag(
        "--global_edits", action="store_true", help="edit all classes, --count times"
    )
    add_flag(
        "--strength",
        type=command.parse_finite_float,
        default=1.0,
        help="in units of a latent's expected norm",
    )
    add_flag(
        "--compare",
        action="append",
        default=[],
        metavar="MODEL",
        help="a model with other directions",
    )
    add_flag("--instances", help="their instance maps, for a model that uses instance edges")
    add_flag("--palette", help="the label maps' class colors (default: the model's)")
    add_flag("--void", type=int, help="the value of unlabeled pixels (default: the model's)")
    add_flag(
        "--snap_colours", action="store_true", default=None, help="use the nearest class color"
    )
    model_flags.add_encoding_flag(add_flag)
    add_flag("--size", metavar="WIDTHxHEIGHT", help="or `own` (default: as the model was trained)")
    add_flag("--plain", action="store_true", help="omit the label maps and captions")
    command.add_overwrite_flag(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _create_parser()
    flags = parser.parse_args(argv)
    keeps_size = command.normalize_name(flags.size or "") == "own"
    try:
        size = command.parse_size(flags.size) if flags.size and not keeps_size else None
    except argparse.ArgumentTypeError as error:
        parser.error(f"argument --size: {error}")

    from ctrl_sis_jax import plans, sheets
    from gan_core import media
    from gan_core.config.schema import check_seed
    from gan_core.errors import require
    from gan_core.outputs.output_directories import OutputDirectory
    from gan_core.outputs.output_files import check_output_file
    from gan_core.runtime import jax_setup
    from gan_core.storage.paths import as_path, is_directory_name, is_path_available

    check_seed(flags.seed)
    output_path = as_path(flags.out)
    is_directory = is_directory_name(flags.out)
    jax_setup.configure_process()
    model = model_flags.load_label_model(flags)
    inputs = command.get_input_files(flags, "palette", "classes")
    inputs += filter(None, (flags.labels, flags.instances))
    if not flags.labels:
        inputs += filter(is_path_available, (model.settings.data.path, model.settings.data.labels))
    if not is_directory:
        suffixes = media.STILL_SUFFIXES + media.VIDEO_SUFFIXES
        check_output_file(output_path, suffixes, overwrite=flags.overwrite, inputs=inputs)
    is_video = not is_directory and output_path.suffix.lower() in media.VIDEO_SUFFIXES
    count = flags.count or (1 if is_video and not flags.global_edits else None)
    include_unedited = not (flags.plain or is_directory or is_video)
    grid_spec = _create_grid_spec(flags, model, count, include_unedited=include_unedited)
    size = None if keeps_size else size or model.settings.size
    label_maps = _load_label_maps(flags, model, size, len(grid_spec.rows))
    for note in sheets.check_named_classes(grid_spec, label_maps):
        print(note)
    if is_directory:
        request_key = command.compute_request_key(flags)
        directory = OutputDirectory(output_path, "edit", flags.overwrite, request_key, inputs)
        image_count = sheets.write_image_files(grid_spec, label_maps, directory)
        print(f"Wrote {image_count:,} images to {output_path}")
        return
    if is_video:
        require(flags.edit or flags.global_edits, "A video sweeps an edit's strength. Add --edit.")
        latent_count = 1 if grid_spec.columns[0] == plans.UNEDITED else len(grid_spec.columns)
        z = model.sample(flags.seed, latent_count)
        sheets.write_video(
            plans.create_strength_sweep(grid_spec, z), label_maps, output_path, plain=flags.plain
        )
    else:
        media.write_image(output_path, sheets.render_grid(grid_spec, label_maps, plain=flags.plain))
    print(f"Wrote {output_path}")


def _create_grid_spec(
    flags: argparse.Namespace, model: "Model", count: int | None, *, include_unedited: bool
) -> "GridSpec":
    """Return the grid specification that --edit, --global_edits or --redraw requests."""
    from ctrl_sis_jax import load, plans
    from gan_core.errors import require

    edits = [plans.Edit.parse(text, flags.strength) for text in flags.edit]
    if any(edit.direction is None for edit in edits):
        return plans.create_direction_grid([model, *map(load, flags.compare)], flags.seed, edits)
    require(not flags.compare, "--compare needs a class without a direction, as in --edit=sky.")
    if edits:
        return plans.create_joint_edit_grid(
            model, flags.seed, count, edits, before=include_unedited
        )
    if flags.global_edits:
        return plans.create_global_edit_grid(model, flags.seed, count, flags.strength)
    return plans.create_sample_grid(model, flags.seed, count, flags.redraw)


def _load_label_maps(
    flags: argparse.Namespace, model: "Model", size: tuple[int, int] | None, rows_per_input: int
) -> list["LabelMapInput"]:
    """Return the input label maps, each of which fills `rows_per_input` rows of the grid."""
    from ctrl_sis_jax.data import label_map_inputs

    options = (flags.palette, flags.void, flags.snap_colours, flags.classes, flags.label_encoding)
    label_format = label_map_inputs.LabelMapFormat(model.classes, *options)
    if not flags.labels:
        return label_map_inputs.load_from_model_dataset(
            model.settings, max(DEFAULT_ROW_COUNT // rows_per_input, 1), size, label_format.options
        )
    return label_map_inputs.load_from_files(flags.labels, flags.instances, label_format, size)


if __name__ == "__main__":
    command.run(main)
