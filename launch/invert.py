"""Fit a scene to an image (GAN inversion), so that every control applies to it.

examples:
  python -m launch.invert --model=models/afhq_cat_small.safetensors --image=cat.jpg --out=my_cat
  python -m launch.render --model=models/afhq_cat_small.safetensors --scene=my_cat/scene.json \\
      --control=rotation --out=my_cat.gif

Frame the image like the model's training images. It is center-cropped to a square.
"""

import json
import shlex

from launch.cli import command, model_flags

SCENE_FILE = "scene.json"
ERRORS_FILE = "error.json"
IMAGE_FILES = ("photo.png", "reconstruction.png", "error.png")
TUNED_MODEL_FILE = "tuned.safetensors"


def main(argv: list[str] | None = None) -> None:
    parser = command.Parser("invert", __doc__)
    model_flags.add_flags(parser, package="giraffe_hd_jax")
    add_flag = parser.add_argument
    add_flag("--image", required=True, help="the target image")
    add_flag("--out", required=True, help="the output directory")
    add_flag("--starts", type=command.parse_positive_int, help="default: 4")
    add_flag("--steps", type=command.parse_positive_int, help="default: 150")
    add_flag(
        "--tuning_steps",
        type=command.parse_positive_int,
        help=f"then fine-tune the generator (PTI), and write {TUNED_MODEL_FILE}",
    )
    add_flag("--seed", type=int, default=0)
    add_loss_flag = parser.add_mutually_exclusive_group().add_argument
    add_loss_flag("--weights", metavar="FILE", help="local VGG16 weights, instead of a download")
    add_loss_flag("--pixels_only", action="store_true", help="omit the LPIPS loss and its download")
    command.add_overwrite_flag(parser)
    flags = parser.parse_args(argv)

    from eval import load_lpips
    from gan_core import media
    from gan_core.outputs.output_directories import OutputDirectory
    from gan_core.runtime import fingerprints, jax_setup
    from gan_core.storage import paths
    from giraffe_hd_jax import save_scene
    from giraffe_hd_jax.editing import inversion

    output_path = paths.as_path(flags.out)
    jax_setup.configure_process()
    model = model_flags.load_scene_model(flags)
    target_image = inversion.load_target_image(flags.image, model.settings.image_size)
    # Without --overwrite, only an inversion of the same pixels with the same weights is replaced.
    digest = fingerprints.compute_tree_digest((target_image, model.variables))
    directory = OutputDirectory(
        output_path,
        "invert",
        overwrite=flags.overwrite,
        request_key=command.compute_request_key(flags, digest),
        inputs=command.get_input_files(flags, "image", "model", "weights"),
    )
    file_names = [SCENE_FILE, *IMAGE_FILES, ERRORS_FILE]
    if flags.tuning_steps:
        file_names.append(TUNED_MODEL_FILE)
    directory.check(file_names)
    options = command.get_explicit_flags(flags, "starts", "steps", "tuning_steps", "seed")
    lpips = not flags.pixels_only and load_lpips(flags.weights)
    result = inversion.invert(model, target_image, lpips=lpips, **options)
    with directory.stage(file_names) as staging:
        save_scene(result.scene, staging / SCENE_FILE)
        images = (result.photo, result.image, abs(result.image - result.photo))
        for name, image in zip(IMAGE_FILES, images, strict=True):
            media.write_image(staging / name, media.to_uint8(image))
        paths.write_text(staging / ERRORS_FILE, json.dumps(result.errors) + "\n")
        if flags.tuning_steps:
            result.model.export(staging / TUNED_MODEL_FILE)
    print(", ".join(f"{name} {value:.4f}" for name, value in result.errors.items()))
    model_flag = (
        shlex.quote(f"--model={output_path / TUNED_MODEL_FILE}")
        if flags.tuning_steps
        else "the same --model"
    )
    scene_flag = shlex.quote(f"--scene={output_path / SCENE_FILE}")
    print(f"Wrote {output_path}. Use it with {model_flag} and {scene_flag}")


if __name__ == "__main__":
    command.run(main)
