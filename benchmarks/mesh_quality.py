"""Measure the IoU of exported meshes, projected by their cameras, with the rendered masks.

python -m benchmarks.mesh_quality giraffe_hd_jax/demo.safetensors
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image, ImageDraw

import giraffe_hd_jax
from giraffe_hd_jax.geometry.meshes import get_camera_path

SCENE_COUNT = 20
SUPERSAMPLING = 8


def rasterize_silhouette(path: Path) -> np.ndarray:
    """Rasterize the mesh at `path` from the exported files alone, as another program would."""
    mesh, camera = trimesh.load_mesh(path), json.loads(get_camera_path(path).read_text())
    camera_points = trimesh.transform_points(
        mesh.vertices, np.linalg.inv(camera["camera_to_world"])
    )
    pixels = (
        camera["size"] / 2
        + camera["focal_length"] * camera_points[:, :2] * [-1, 1] / camera_points[:, 2:]
    )
    canvas = Image.new("L", [camera["size"] * SUPERSAMPLING] * 2)
    draw = ImageDraw.Draw(canvas)
    for corners in SUPERSAMPLING * pixels[mesh.faces].reshape(-1, 6):
        draw.polygon(corners.tolist(), 255)
    return np.asarray(canvas.reduce(SUPERSAMPLING)) > 127


def compute_mesh_iou(model: giraffe_hd_jax.Model, scene: giraffe_hd_jax.Scene, path: Path) -> float:
    """Export the mesh of `scene` to `path`, and return its silhouette's IoU with the mask."""
    silhouette = rasterize_silhouette(giraffe_hd_jax.mesh_of(model, scene).save(path))
    mask = model.render(scene, outputs=["mask"]).mask[0, ..., 0] > 0.5
    return (silhouette & mask).sum() / (silhouette | mask).sum()


if __name__ == "__main__":
    loaded_model = giraffe_hd_jax.load(sys.argv[1])
    with tempfile.TemporaryDirectory() as directory:
        ious = [
            compute_mesh_iou(
                loaded_model, loaded_model.sample(first=index), Path(directory, "a.glb")
            )
            for index in range(SCENE_COUNT)
        ]
    print(f"IoU of {SCENE_COUNT} scenes: median {np.median(ious):.2f}, lowest {min(ious):.2f}")
