"""Mesh extraction from the object's field, and export to GLB, PLY and OBJ."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int, UInt8

from gan_core import media
from gan_core.config.schema import check_integer
from gan_core.errors import require
from gan_core.outputs.output_files import stage_files
from gan_core.storage.paths import PathLike, prepare_output_path, write_bytes, write_text
from giraffe_hd_jax.common.base_model import BaseModel
from giraffe_hd_jax.common.outputs import Rendering
from giraffe_hd_jax.geometry.depth import Camera, Points, compute_box_corners
from giraffe_hd_jax.rendering import camera, volume
from giraffe_hd_jax.scene.scene import Scene

SUFFIXES = (".glb", ".ply", ".obj")
MAX_RESOLUTION = 256
VIEW_COUNT = 12
_Y_UP = [1, 2, 0]  # permutes world axes to the file formats' (right, up, towards the viewer)

View = tuple[Camera, Rendering]


@dataclasses.dataclass(frozen=True)
class Mesh:
    """A triangle mesh in world space, whose axes are (towards the camera, right, up).

    Attributes:
        vertices: The vertex positions.
        faces: Each triangle's vertex indices, counterclockwise when viewed from outside.
        colours: The sRGB vertex colors.
        camera: The camera of the scene that the mesh was extracted from.
    """

    vertices: Float[np.ndarray, "vertices 3"]
    faces: Int[np.ndarray, "faces 3"]
    colours: UInt8[np.ndarray, "vertices 3"]
    camera: Camera

    def save(self, path: PathLike) -> Path:
        """Write the mesh with y up, as viewers expect, and its camera as NAME_camera.json.

        Args:
            path: A .glb, .ply or .obj file, which is replaced atomically. A GLB file also embeds
                the camera.

        Returns:
            The path of the mesh file.

        Raises:
            InputError: `path` has another suffix.
        """
        import trimesh

        path, view = prepare_output_path(path, SUFFIXES), self.camera
        file_type, camera_to_world = path.suffix.lower()[1:], np.eye(4)
        camera_to_world[:3] = np.vstack([view.axes, view.position]).T[_Y_UP]
        surface = trimesh.Trimesh(self.vertices[:, _Y_UP], self.faces, process=False)
        if file_type == "glb":
            # trimesh stores vertex colors in 8 bits, which is too few for dark linear values.
            surface.vertex_attributes["_COLOR_0"] = _to_linear_rgb(self.colours)
            # The default name is random, which would make the file's bytes nondeterministic.
            gltf_camera = trimesh.scene.Camera(
                name="camera", resolution=[view.size] * 2, fov=[view.field_of_view] * 2
            )
            gltf_scene: Any = trimesh.Scene(
                surface, camera=gltf_camera, camera_transform=camera_to_world
            )
            encoded = gltf_scene.export(file_type=file_type, tree_postprocessor=_add_matte_material)
        else:
            surface.visual = trimesh.visual.ColorVisuals(surface, vertex_colors=self.colours)
            encoded = surface.export(file_type=file_type)
        metadata = {
            "size": view.size,
            "field_of_view": view.field_of_view,
            "focal_length": view.focal_length,
            "camera_to_world": camera_to_world.tolist(),
        }
        with stage_files(path.parent, overwrite=True) as staging:
            write_bytes(staging / path.name, encoded.encode() if file_type == "obj" else encoded)
            write_text(staging / get_camera_path(path).name, json.dumps(metadata) + "\n")
        return path


def _to_linear_rgb(colors: UInt8[np.ndarray, "vertices 3"]) -> Float[np.ndarray, "vertices 3"]:
    """Invert the sRGB transfer function, since glTF's vertex colors are linear."""
    values = colors / 255
    linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    return linear.astype(np.float32)


def _add_matte_material(gltf: dict[str, Any]) -> None:
    """Make the only primitive nonmetallic and vertex-colored. glTF's default material is metal."""
    (primitive,) = gltf["meshes"][0]["primitives"]
    primitive["attributes"]["COLOR_0"] = primitive["attributes"].pop("_COLOR_0")
    primitive["material"] = 0
    factors = {"metallicFactor": 0.0, "roughnessFactor": 1.0}
    gltf["materials"] = [{"name": "matte", "pbrMetallicRoughness": factors}]


def get_camera_path(mesh_path: Path) -> Path:
    """Return the path of the JSON camera file that `Mesh.save` writes next to `mesh_path`."""
    return mesh_path.with_name(f"{mesh_path.stem}_camera.json")


def mesh_of(model: BaseModel, scene: Scene, *, resolution: int = 64, level: float = 0.5) -> Mesh:
    """Extract a closed, vertex-colored mesh of one scene's objects with marching cubes.

    The surface encloses the points where the object's field is dense. For GIRAFFE HD, they must
    also project into the masks rendered across the trained rotations.

    Args:
        model: A GIRAFFE HD or GIRAFFE model.
        scene: A scene with batch size 1.
        resolution: The number of voxels along the longest side, from 8 to `MAX_RESOLUTION`.
        level: The isosurface's opacity over one of training's ray steps, in (0, 1).

    Returns:
        The mesh in world space, with the scene's camera.

    Raises:
        InputError: An argument is invalid, or no voxel's opacity exceeds `level`.
    """
    from skimage.measure import marching_cubes

    check_integer("resolution", resolution, minimum=8, maximum=MAX_RESOLUTION)
    require(0 < level < 1, f"level={level} must lie between 0 and 1.")
    scene, scene_camera = model.validate_scene(scene), Camera.of(model, scene)
    corners = compute_box_corners(scene)
    extent = np.ptp(corners, axis=0)
    voxel_size = extent.max() / resolution
    # A border of empty voxels closes the surface.
    grid_origin = corners.min(axis=0) - voxel_size
    grid_shape = (np.ceil(extent / voxel_size) + 3).astype(int)
    points = grid_origin + voxel_size * np.moveaxis(np.indices(grid_shape), 0, -1)
    step = volume.compute_depth_step(model.settings.generator.object_field)
    occupancy = -np.expm1(-step * model.density(scene, points)) - level  # positive inside
    views = _render_views(model, scene)
    if not model.has_object_axis:  # GIRAFFE's mask is its field's opacity, so it adds nothing.
        is_dense = occupancy > 0
        mask_values = [
            _sample_image(view, rendering.mask, points[is_dense], fill_value=1)[:, 0]
            for view, rendering in views
        ]
        occupancy[is_dense] = occupancy[is_dense].clip(max=np.min(mask_values, axis=0) - 0.5)
    require(
        bool(occupancy.max() > 0),
        f"Nothing in this scene is as opaque as level={level}. Lower it, or use another scene.",
    )
    vertices, faces, normals, _ = marching_cubes(occupancy, 0, gradient_direction="ascent")
    vertices = grid_origin + voxel_size * vertices
    return Mesh(vertices, faces, _compute_vertex_colors(vertices, normals, views), scene_camera)


def _render_views(model: BaseModel, scene: Scene) -> list[View]:
    """Render `scene` and rotations of it, each with the equivalent orbiting camera."""
    scene_camera = Camera.of(model, scene)
    outputs = ["foreground"] if model.has_object_axis else ["foreground", "mask"]
    views = [(scene_camera, model.render(scene, outputs=outputs))]
    if (scene.objects or 1) > 1:  # Several objects have no common axis of rotation.
        return views
    center = scene.translation.ravel()
    for angle in np.unique(np.linspace(*model.prior.rotation, VIEW_COUNT + 1)):
        vectors: Any = np.vstack([scene_camera.position - center, scene_camera.axes])[None]
        (rotated,) = np.asarray(camera.rotate_about_z(vectors, angle - scene.rotation.ravel()))
        view = dataclasses.replace(scene_camera, position=rotated[0] + center, axes=rotated[1:])
        views.append((view, model.render(scene.replace(rotation=angle), outputs=outputs)))
    return views


def _sample_image(
    view: Camera,
    images: Float[np.ndarray, "1 size size channels"],
    points: Float[np.ndarray, "points 3"],
    fill_value: float | None = None,
) -> Float[np.ndarray, "points channels"]:
    """Sample `images[0]` bilinearly at the projections of `points`.

    Points outside the image get `fill_value`, or the nearest pixel's value if it is None.
    """
    from scipy.ndimage import map_coordinates

    coordinates = view.project(points)[:, 1::-1].T  # (row, column)
    values = [
        map_coordinates(channel, coordinates - 0.5, order=1, mode="nearest")
        for channel in images[0].transpose(2, 0, 1)
    ]
    if fill_value is None:
        return np.transpose(values)
    is_in_image = ((coordinates >= 0) & (coordinates <= view.size)).all(axis=0)
    return np.transpose(np.where(is_in_image, values, fill_value))


def _compute_vertex_colors(
    vertices: Points, normals: Points, views: list[View]
) -> UInt8[np.ndarray, "vertices 3"]:
    """Blend the colors of `views`, weighting those that each vertex faces most.

    The field cannot be queried for colors, since it outputs features.
    """
    alignment = np.stack([normals @ view.axes[2] for view, _ in views])
    weights = np.exp(30 * alignment)[..., None]
    colors = np.stack(
        [_sample_image(view, rendering.foreground, vertices) for view, rendering in views]
    )
    return media.to_uint8((weights * colors).sum(axis=0) / weights.sum(axis=0))
