"""The pinhole camera of a rendered image, and depth maps of its objects."""

import dataclasses
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from eval.preprocessing import resize_bilinear
from giraffe_hd_jax.common.base_model import BaseModel, Masks
from giraffe_hd_jax.rendering import camera, volume
from giraffe_hd_jax.scene.config import Range
from giraffe_hd_jax.scene.scene import Scene

MAX_RAYS_PER_SIDE = 64  # Larger depth maps are upsampled from this size.
SAMPLES_PER_RAY = 64
Points = Float[np.ndarray, "*points 3"]
DepthMap = Float[np.ndarray, "size size 1"]
DepthMaps = Float[np.ndarray, "count size size 1"]


@dataclasses.dataclass(frozen=True)
class Camera:
    """A pinhole camera in world space.

    Attributes:
        position: The center of projection.
        axes: The camera's right, up and back unit vectors, as rows.
        field_of_view: The angle in degrees between opposite edges of the image.
        size: The image's width and height in pixels.
    """

    position: Float[np.ndarray, "3"]
    axes: Float[np.ndarray, "3 3"]
    field_of_view: float
    size: int

    @classmethod
    def of(cls, model: BaseModel, scene: Scene) -> "Camera":
        """Return the camera with which `model` renders `scene`, whose batch size must be 1."""
        scene, config = model.validate_single_scene(scene), model.settings.generator
        axes = np.concatenate(camera.compute_camera_axes(scene))
        # The outermost rays pass through the centers of the feature map's border pixels.
        tangent = math.tan(math.radians(config.field_of_view) / 2) / (1 - 1 / config.feature_size)
        if config.elevation_zoom:
            tangent *= math.cos(math.radians(scene.elevation[0]))
        field_of_view = 2 * math.degrees(math.atan(tangent))
        position = axes[2] * float(scene.distance[0])
        return cls(position, axes, field_of_view, model.settings.image_size)

    @property
    def focal_length(self) -> float:
        """The focal length in pixels."""
        return self.size / 2 / math.tan(math.radians(self.field_of_view) / 2)

    def project(self, points: Points) -> Points:
        """Project world-space `points` to (column, row, depth).

        The top-left pixel spans 0 to 1 in both image coordinates. Depth is measured along the
        camera's axis.
        """
        right, up, back = np.moveaxis((points - self.position) @ self.axes.T, -1, 0)
        scale = self.focal_length / -back
        return np.stack([self.size / 2 + right * scale, self.size / 2 - up * scale, -back], -1)

    def compute_ray_directions(self, grid_size: int) -> Float[np.ndarray, "rows rows 3"]:
        """Return the displacement per unit of depth through each cell center of a square grid."""
        offsets = ((np.arange(grid_size) + 0.5) / grid_size - 0.5) * self.size / self.focal_length
        right, up, back = self.axes
        return offsets[None, :, None] * right - offsets[:, None, None] * up - back


def compute_box_corners(scene: Scene) -> Float[np.ndarray, "corners 3"]:
    """Return the world-space corners of the boxes outside which the objects have no density.

    `scene` has batch size 1. Absent objects are omitted, unless no object is present.
    """
    signs = np.array(list(np.ndindex(2, 2, 2))) * 2 - 1
    local_corners = volume.BOX_LIMIT * scene.scale.reshape(-1, 1, 3) * signs
    rotated_corners = np.array(camera.rotate_about_z(local_corners, -scene.rotation.ravel()))
    corners = rotated_corners + scene.translation.reshape(-1, 1, 3)
    present = scene.arrays().get("present", np.ones(1, bool)).ravel()
    return corners[present if present.any() else ~present].reshape(-1, 3)


def depth_maps(model: BaseModel, scene: Scene) -> DepthMaps:
    """Return the depth of the objects at each pixel of `model.render(scene)`.

    Returns:
        Depths along the camera's axis in world units, with shape [count, size, size, 1]. They are
        NaN where the mask is at most 0.5 or the object's field is transparent.

    Raises:
        InputError: `scene` is invalid for `model`.
    """
    masks = model.render(scene, outputs=["mask"]).mask
    return np.stack([depth_map for depth_map, _ in _iter_depth_maps(model, scene, masks)])


def render_shaded_depth_maps(model: BaseModel, scene: Scene, masks: Masks) -> DepthMaps:
    """Return depth as gray levels: 1 at the boxes' front, 0.1 at their back, 0 outside `masks`."""
    images = [
        np.interp(depth_map, depth_range, (1, 0.1))
        for depth_map, depth_range in _iter_depth_maps(model, scene, masks)
    ]
    return np.nan_to_num(images)


def _iter_depth_maps(
    model: BaseModel, scene: Scene, masks: Masks
) -> Iterator[tuple[DepthMap, Range]]:
    """Yield each example's masked depth map, and the depth range of its boxes."""
    scene = model.validate_scene(scene)
    for index, mask in enumerate(masks):
        example = scene[index]
        view = Camera.of(model, example)
        corner_depths = view.project(compute_box_corners(example))[:, 2]
        depth_range = max(corner_depths.min(), 0), corner_depths.max()
        depth_map = _compute_expected_depth(model, example, view, depth_range)
        yield np.where(mask > 0.5, depth_map, np.nan), depth_range


def _compute_expected_depth(
    model: BaseModel, scene: Scene, view: Camera, depth_range: Range
) -> DepthMap:
    """Return each ray's expected termination depth within `depth_range`."""
    directions = view.compute_ray_directions(min(view.size, MAX_RAYS_PER_SIDE))
    depths, step = np.linspace(*depth_range, SAMPLES_PER_RAY, retstep=True)
    density = model.density(scene, view.position + depths[:, None] * directions[:, :, None])
    spacing = step * np.linalg.norm(directions, axis=-1, keepdims=True)
    spacing = np.broadcast_to(spacing, density.shape)
    weights = np.asarray(volume.compute_alpha_weights(jnp.asarray(density), jnp.asarray(spacing)))
    sums = np.stack([weights @ depths, weights.sum(-1)], -1)
    sums = resize_bilinear(sums[None], (view.size, view.size))[0]
    weighted_depth, opacity = np.split(sums.astype(np.float32), 2, axis=-1)
    # The 2D renderer's mask may extend beyond the field, where the depth is undefined.
    return weighted_depth / np.where(opacity > 1e-3, opacity, np.nan)
