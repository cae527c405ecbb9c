"""GIRAFFE HD and GIRAFFE: 3D-aware GANs with control over object pose, shape and appearance."""

from giraffe_hd_jax.common.outputs import Rendering
from giraffe_hd_jax.editing.factors import adjust
from giraffe_hd_jax.editing.inversion import invert
from giraffe_hd_jax.geometry.depth import Camera, depth_maps
from giraffe_hd_jax.geometry.meshes import mesh_of
from giraffe_hd_jax.giraffe.model import Model as GiraffeModel
from giraffe_hd_jax.hd.model import Model
from giraffe_hd_jax.loading.loader import load
from giraffe_hd_jax.presets import DEMO
from giraffe_hd_jax.scene.scene import Scene
from giraffe_hd_jax.scene.serialization import load_scene, save_scene
from giraffe_hd_jax.visualization.grids import write_control

__all__ = [
    "DEMO",
    "Camera",
    "GiraffeModel",
    "Model",
    "Rendering",
    "Scene",
    "adjust",
    "depth_maps",
    "invert",
    "load",
    "load_scene",
    "mesh_of",
    "save_scene",
    "write_control",
]
