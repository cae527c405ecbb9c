"""Tests of depth maps and meshes against solid boxes of known geometry and the demo's masks."""

import dataclasses
import json
import struct

import jax
import numpy as np
import pytest
import trimesh
from skimage.color import rgb2xyz

import giraffe_hd_jax
from benchmarks import mesh_quality
from giraffe_hd_jax import Camera, depth_maps, mesh_of
from giraffe_hd_jax.geometry import meshes
from giraffe_hd_jax.geometry.depth import compute_box_corners
from giraffe_hd_jax.rendering import camera
from tests.support.tiny import TINY_GIRAFFE, create_random_model


@pytest.fixture(scope="module")
def demo():
    return giraffe_hd_jax.load(giraffe_hd_jax.DEMO)


@pytest.fixture(scope="module")
def boxes():
    """A model and a scene with two opaque objects that fill their bounding boxes."""
    model = create_random_model(TINY_GIRAFFE)
    variables = jax.device_get(model.variables)
    density_params = variables["params"]["object_field"]["density"]
    density_params.update(kernel=0 * density_params["kernel"], bias=np.float32([2000]))
    model = type(model)(model.settings, variables)
    positions = [[[0.1, -0.09, 0], [-0.2, 0.11, 0.05]]]
    return model, model.sample().replace(translation=positions, scale=0.06, rotation=0, elevation=0)


def test_camera_project_maps_feature_rays_to_cell_centers(demo):
    scene = demo.sample().replace(azimuth=40, elevation=25)
    rays = camera.generate_camera_rays(scene, demo.settings.generator.field_of_view, 16)
    actual = Camera.of(demo, scene).project(np.asarray(rays.origin[0] + 2.5 * rays.direction[0]))
    expected = [(2 * column + 1, 2 * row + 1, 2.5) for row, column in np.ndindex(16, 16)]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_compute_box_corners_matches_rotated_box(demo):
    scene = demo.sample().replace(rotation=30)
    object_corners = camera.transform_points_to_object(
        np.float32(compute_box_corners(scene))[None], scene
    )
    np.testing.assert_allclose(np.abs(object_corners), 1.1, atol=1e-4)


def test_render_views_camera_is_equivalent_to_rotating_object(demo):
    scene = demo.sample(3)
    view, _ = meshes._render_views(demo, scene)[3]
    rotated_corners = compute_box_corners(scene.replace(rotation=-120))
    expected = Camera.of(demo, scene).project(rotated_corners)
    np.testing.assert_allclose(view.project(compute_box_corners(scene)), expected, atol=1e-3)


def test_depth_maps_gives_front_faces_and_nan_outside_boxes(boxes):
    model, scene = boxes
    (depths,), view = depth_maps(model, scene), Camera.of(model, scene)
    for center in scene.translation[0]:
        column, row, _ = view.project(center).astype(int)
        assert depths[row, column, 0] == pytest.approx(2.732 - center[0] - 0.066, abs=0.01)
    assert np.isnan(depths[0]).all() and np.isnan(depths[-1]).all()


def test_mesh_of_is_watertight_with_volume_of_present_boxes(boxes, tmp_path):
    model, scene = boxes
    for present in ([True, True], [False, True]):
        mesh = mesh_of(model, scene.replace(present=present))
        loaded = trimesh.load_mesh(mesh.save(tmp_path / "a.ply"))
        assert loaded.is_watertight
        assert loaded.volume == pytest.approx(sum(present) * 0.132**3, rel=0.15)
    np.testing.assert_allclose(loaded.center_mass, [0.11, 0.05, -0.2], atol=0.01)
    with pytest.raises(ValueError, match="Nothing in this scene is as opaque"):
        mesh_of(model, scene.replace(present=False))


def read_glb(path):
    """Return the material and the COLOR_0 values of the only primitive, without trimesh."""
    content = path.read_bytes()
    (json_length,) = struct.unpack_from("<I", content, 12)
    gltf = json.loads(content[20 : 20 + json_length])
    (primitive,) = gltf["meshes"][0]["primitives"]
    accessor = gltf["accessors"][primitive["attributes"]["COLOR_0"]]
    assert (accessor["type"], accessor["componentType"]) == ("VEC3", 5126)  # float32
    offset = 28 + json_length + gltf["bufferViews"][accessor["bufferView"]]["byteOffset"]
    colors = np.frombuffer(content, "<f4", 3 * accessor["count"], offset).reshape(-1, 3)
    return gltf["materials"][primitive["material"]], colors


def test_save_gives_glb_matte_material_and_linear_colors(demo, tmp_path):
    colors = np.array([[0, 5, 10], [64, 128, 188], [255, 255, 255]], np.uint8)
    mesh = meshes.Mesh(np.eye(3), np.array([[0, 1, 2]]), colors, Camera.of(demo, demo.sample()))
    material, actual = read_glb(mesh.save(tmp_path / "a.glb"))
    assert material["pbrMetallicRoughness"] == {"metallicFactor": 0, "roughnessFactor": 1}
    # The Y of CIE XYZ is a gray's linear value.
    expected = rgb2xyz(colors[..., None].repeat(3, axis=-1))[..., 1]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(("row", "suffix"), list(enumerate(meshes.SUFFIXES)))
def test_mesh_of_demo_covers_mask_and_has_blue_cab(demo, tmp_path, row, suffix):
    path = tmp_path / f"truck{suffix}"
    assert mesh_quality.compute_mesh_iou(demo, demo.sample(first=row), path) > 0.7
    if suffix == ".glb":
        red, _, blue = 255 * read_glb(path)[1].T
    else:
        red, _, blue, _ = trimesh.load_mesh(path).visual.vertex_colors.T.astype(int)
    assert 0.2 < (blue > red + 60).mean() < 0.8


def test_save_embeds_camera_in_glb(demo, tmp_path):
    mesh = mesh_of(demo, demo.sample(), resolution=8)
    mesh = dataclasses.replace(mesh, camera=dataclasses.replace(mesh.camera, field_of_view=20))
    loaded = trimesh.load_scene(mesh.save(tmp_path / "a.glb"))
    assert loaded.camera.fov[1] == pytest.approx(20)
    np.testing.assert_allclose(loaded.camera_transform[:3, 3], mesh.camera.position[[1, 2, 0]])
