"""Render samples, or sweep one factor of a scene while the others stay fixed.

examples:
  python -m launch.render --control=all --out=grids
  python -m launch.render --model=runs/demo --control=rotation --range=-90,90 --out=turn.gif
  python -m launch.render --model=runs/demo --shape=1 --appearance=2 --rotation=30 --out=one.png
  python -m launch.render --model=runs/demo --count=50000 --layer=cutout --out=objects

controls:
  samples, parts (the layers), all (a directory with every control's grid)
  shape, appearance, background, background_shape, background_appearance, interpolation
  rotation, horizontal, depth, vertical, scale, circle, add (more objects, for GIRAFFE)
  elevation, azimuth, distance, truncation
  background_rotation, background_horizontal, background_depth, background_vertical
"""

import argparse
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launch.cli import command, model_flags

if TYPE_CHECKING:
    from gan_core.outputs.output_directories import OutputDirectory
    from giraffe_hd_jax.scene.scene import Scene
    from giraffe_hd_jax.visualization.batched_rendering import LazyScenes

LATENT_FLAGS = ("shape", "appearance", "background", "background_shape", "background_appearance")
SCALAR_FLAGS = {
    "rotation": "degrees",
    "horizontal": "to the right, in the scene's units",
    "depth": "towards the camera",
    "vertical": "upwards",
    "scale": "a fraction of the largest trained size",
    "elevation": "of the camera, in degrees",
    "azimuth": "of the camera, in degrees",
    "distance": "of the camera",
    "background_rotation": "degrees",
    "background_horizontal": None,
    "background_depth": None,
    "background_vertical": None,
    "truncation": "1 disables it; lower values give more typical scenes",
}


def _parse_range(text: str) -> tuple[float, float]:
    bounds = text.strip("()[]").split(",")
    if len(bounds) != 2:
        raise argparse.ArgumentTypeError(f"{text!r} must be two numbers, as in --range=-30,30")
    return command.parse_finite_float(bounds[0]), command.parse_finite_float(bounds[1])


def _create_parser() -> command.Parser:
    parser = command.Parser("render", __doc__)
    model_flags.add_flags(parser, package="giraffe_hd_jax", default="demo")
    parser.add_argument(
        "--control", type=command.normalize_name, default="samples", help="default: samples"
    )
    parser.add_argument("--out", required=True, help="a .png, .gif or .mp4, or a directory")

    add_flag = parser.add_argument_group("scenes").add_argument
    add_flag("--seed", type=int, default=0)
    add_flag("--count", type=command.parse_positive_int, help="default: 16 samples, or 8 rows")
    add_flag("--first", type=int, default=0, help="the index of the first row")
    add_flag(
        "--objects",
        type=command.parse_positive_int,
        help="the object count, for GIRAFFE (default: as trained)",
    )
    add_flag("--scene", metavar="FILE.json", help="use saved scenes")
    add_flag("--save_scene", metavar="FILE.json", help="save the scene of every image")

    add_flag = parser.add_argument_group("factors, set in every scene").add_argument
    for name in LATENT_FLAGS:
        help_text = "or SEED:ROW, or FILE.json" if name == "shape" else ""
        add_flag(f"--{name}", metavar="SEED", help=help_text)
    for name, description in SCALAR_FLAGS.items():
        add_flag(f"--{name}", type=command.parse_finite_float, metavar="X", help=description)
    add_flag("--object", type=int, help="the index of the object to change (default: the last)")

    add_flag = parser.add_argument_group("sweeps").add_argument
    add_flag(
        "--steps", type=command.parse_positive_int, help="default: 8 columns, or 48 to 96 frames"
    )
    add_flag("--range", type=_parse_range, metavar="FROM,TO", help="default: as trained")
    add_flag("--smooth", action="store_true", help="interpolate between latents in a grid too")
    add_flag(
        "--layout",
        type=command.normalize_name,
        help="of added objects: fit, cars, clevr6 or clevr10",
    )

    add_flag = parser.add_argument_group("images").add_argument
    add_flag(
        "--layer",
        type=command.normalize_name,
        default="image",
        help="or cutout (RGBA), mask, depth_map, …",
    )
    add_flag(
        "--inject_index",
        type=int,
        help="style mixing: the first style index that uses the appearance latent",
    )
    add_flag(
        "--zoom",
        type=command.parse_positive_int,
        help="default: up to 128 pixels; in a directory, 1",
    )
    add_flag("--no_captions", action="store_true")
    command.add_overwrite_flag(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _create_parser()
    flags = parser.parse_args(argv)
    factors = command.get_explicit_flags(flags, *LATENT_FLAGS, *SCALAR_FLAGS)
    if flags.control in SCALAR_FLAGS and flags.control in factors:
        parser.error(f"--{flags.control} fixes what the control sweeps. Give --range=FROM,TO")
    if flags.control == "all" and flags.range:
        parser.error("--range belongs to one control, such as --control=rotation")
    if flags.scene and flags.objects:
        parser.error("--objects cannot be used with --scene, which stores its object count")

    from gan_core.config.schema import check_choice
    from gan_core.outputs import output_files
    from gan_core.runtime import jax_setup
    from gan_core.storage.paths import as_path
    from giraffe_hd_jax.editing import controls
    from giraffe_hd_jax.scene import serialization
    from giraffe_hd_jax.visualization import grids

    check_choice("--control", flags.control, (*controls.CONTROLS, "all"))
    inputs = command.get_input_files(flags, "model", "scene", *LATENT_FLAGS)
    target = _check_output(flags, inputs)
    if flags.save_scene:  # An existing file is checked below, once the new content is known.
        scene_path = output_files.check_output_file(
            flags.save_scene, serialization.SUFFIXES, overwrite=True, inputs=inputs
        )
    jax_setup.configure_process()
    model = model_flags.load_scene_model(flags)
    scenes = _create_scenes(model, flags, factors)
    sweep_options = {
        "steps": flags.steps,
        "span": flags.range,
        "smooth": flags.smooth,
        "layout": flags.layout,
        "which": flags.object,
        "seed": flags.seed,
    }
    options: dict[str, Any] = sweep_options | {
        "layer": flags.layer,
        "zoom": flags.zoom,
        "captions": not flags.no_captions,
        "inject_index": flags.inject_index,
    }
    with contextlib.ExitStack() as stack:
        if flags.save_scene:  # Staged first, so that a failure of either output keeps both.
            staging = stack.enter_context(
                output_files.stage_files(scene_path.parent, overwrite=flags.overwrite)
            )
            rendered = _get_rendered_scenes(model, flags, scenes, sweep_options)
            staged_path = serialization.save_scene(rendered, staging / scene_path.name)
            if not flags.overwrite:
                output_files.check_replacement(staged_path, scene_path)
        if flags.control == "all":
            assert not isinstance(target, Path)
            notes = grids.write_every_control(model, target, scenes, **options)
        else:
            notes = grids.write_control(model, flags.control, target, scenes, **options)
    for note in notes:
        print(f"Note: {note}")
    if flags.save_scene:
        print(f"Saved the scenes in {scene_path}")
    print(f"Wrote {as_path(flags.out)}")


def _check_output(flags: argparse.Namespace, inputs: list[str]) -> "Path | OutputDirectory":
    """Return the file or directory of --out. A directory is checked once its names are known."""
    from gan_core.errors import require
    from gan_core.outputs.output_directories import OutputDirectory
    from gan_core.outputs.output_files import check_output_file
    from gan_core.storage.paths import as_path, is_directory_name
    from giraffe_hd_jax.visualization import grids

    path, is_directory = as_path(flags.out), is_directory_name(flags.out)
    if flags.control == "all":
        require(is_directory, f"--control=all writes a directory, and {path} names a file.")
        # A constant key: like a single grid, these are replaced whatever the other flags are.
        return OutputDirectory(path, "controls", flags.overwrite, "all", inputs)
    if is_directory:
        request_key = command.compute_request_key(flags)
        return OutputDirectory(path, grids.MANIFEST_OWNER, flags.overwrite, request_key, inputs)
    return check_output_file(path, grids.SUFFIXES, overwrite=flags.overwrite, inputs=inputs)


def _get_rendered_scenes(
    model: Any, flags: argparse.Namespace, scenes: "LazyScenes", sweep_options: dict[str, Any]
) -> "Scene":
    """Return the scene of every image, or for --control=all those of samples.png."""
    from gan_core.errors import require
    from giraffe_hd_jax.editing import controls
    from giraffe_hd_jax.scene import serialization
    from giraffe_hd_jax.visualization import grids

    if flags.control == "all":
        sweep = controls.create_sweep(model, "samples", controls.SweepOptions())
    else:
        options = controls.SweepOptions(**sweep_options, video=grids.is_video_path(flags.out))
        sweep = controls.create_sweep(model, flags.control, options)
    count = scenes.count * len(sweep.steps)
    require(
        count <= serialization.MAX_SCENES,
        f"--save_scene stores at most {serialization.MAX_SCENES:,} scenes, and this command "
        f"renders {count:,}. Lower --count or --steps.",
    )
    return sweep.apply(scenes.make(scenes.first, scenes.count))


def _create_scenes(model: Any, flags: argparse.Namespace, factors: dict[str, Any]) -> "LazyScenes":
    """Return the sampled or saved scenes with `factors` applied, to be created on demand."""
    from gan_core.errors import require
    from giraffe_hd_jax.editing.factors import adjust, load_validated_scenes, resolve_latent_source
    from giraffe_hd_jax.scene.scene import Scene
    from giraffe_hd_jax.visualization.batched_rendering import LazyScenes

    factors = {
        name: resolve_latent_source(model, value) if name in LATENT_FLAGS else value
        for name, value in factors.items()
    }
    saved_scenes = load_validated_scenes(model, flags.scene) if flags.scene else None
    objects = {"objects": flags.objects} if flags.objects else {}
    require(model.has_object_axis or not objects, f"{model.title} draws one object.")

    def create_batch(first: int, count: int) -> Scene:
        if saved_scenes is None:
            scene = model.sample(flags.seed, count, first=first, **objects)
        else:
            scene = saved_scenes[first : first + count]
        return adjust(model, scene, which=flags.object, **factors)

    if saved_scenes is None:
        count = flags.count or (16 if flags.control == "samples" else 8)
        return LazyScenes(create_batch, count, flags.first, f"{flags.seed}:")
    count = flags.count or len(saved_scenes) - flags.first
    require(
        0 <= flags.first < flags.first + count <= len(saved_scenes),
        f"{flags.scene} has rows 0 to {len(saved_scenes) - 1} only. Lower --first or --count.",
    )
    return LazyScenes(create_batch, count, flags.first, "row ")


if __name__ == "__main__":
    command.run(main)
