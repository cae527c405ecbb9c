"""Write a scene's object as a colored mesh, with its camera, image and depth map.

examples:
  python -m launch.mesh --model=demo --seed=3 --out=truck.glb
  python -m launch.mesh --model=runs/cats --scene=my_cat/scene.json --out=cat.ply

NAME_camera.json, NAME_picture.png and NAME_depth.npy are written beside NAME.glb. The geometry is
coarse, because training renders it with only 16 × 16 rays.
"""

import io

from launch.cli import command, model_flags


def main(argv: list[str] | None = None) -> None:
    parser = command.Parser("mesh", __doc__)
    model_flags.add_flags(parser, package="giraffe_hd_jax", default="demo")
    add_flag = parser.add_argument
    add_flag("--out", required=True, help="a .glb, .ply or .obj")
    add_exclusive_flag = parser.add_mutually_exclusive_group().add_argument
    add_exclusive_flag(
        "--seed", default="0", metavar="SEED[:ROW]", help="as on launch.render's grids"
    )
    add_exclusive_flag("--scene", metavar="FILE.json[:ROW]", help="a saved scene")
    add_flag("--resolution", type=command.parse_positive_int, help="cells per side (default: 64)")
    add_flag(
        "--level",
        type=command.parse_finite_float,
        help="the surface's opacity threshold (default: 0.5); lower gives a larger mesh",
    )
    command.add_overwrite_flag(parser)
    flags = parser.parse_args(argv)

    import numpy as np

    from gan_core import media
    from gan_core.outputs import output_files
    from gan_core.runtime import jax_setup
    from gan_core.storage import markers, paths
    from giraffe_hd_jax import depth_maps
    from giraffe_hd_jax.editing.factors import resolve_latent_source
    from giraffe_hd_jax.geometry import meshes

    mesh_path = output_files.check_output_file(flags.out, meshes.SUFFIXES, overwrite=True)
    image_path = mesh_path.with_name(f"{mesh_path.stem}_picture.png")
    depth_path = mesh_path.with_name(f"{mesh_path.stem}_depth.npy")
    # An earlier mesh passes this check. `stage_files` then refuses it unless it is identical.
    overwrite = flags.overwrite or markers.has_valid_marker(image_path)
    inputs = command.get_input_files(flags, "model", "scene", "seed")
    for path in (mesh_path, meshes.get_camera_path(mesh_path), image_path, depth_path):
        output_files.check_output_file(
            path, (path.suffix.lower(),), overwrite=overwrite, inputs=inputs
        )
    jax_setup.configure_process()
    model = model_flags.load_scene_model(flags)
    scene = resolve_latent_source(model, flags.scene or flags.seed)
    mesh = meshes.mesh_of(model, scene, **command.get_explicit_flags(flags, "resolution", "level"))
    image = model.render(scene, outputs=["image"], dtype=np.uint8).image[0]
    depth_buffer = io.BytesIO()  # np.save reports a full disk without the cause.
    np.save(depth_buffer, depth_maps(model, scene)[0, ..., 0])
    with output_files.stage_files(mesh_path.parent, overwrite=flags.overwrite) as staging:
        mesh.save(staging / mesh_path.name)
        media.write_image(staging / image_path.name, image)
        paths.write_bytes(staging / depth_path.name, depth_buffer.getvalue())
    print(
        f"Wrote {mesh_path}, with {len(mesh.faces):,} faces, and its camera, image and depth map."
    )


if __name__ == "__main__":
    command.run(main)
