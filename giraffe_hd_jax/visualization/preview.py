"""The preview image grid that a run writes during training."""

import numpy as np

from gan_core.types import Uint8Image
from giraffe_hd_jax.common.base_model import BaseModel
from giraffe_hd_jax.visualization import batched_rendering

PREVIEW_SCENE_COUNT = 16
PREVIEW_OUTPUTS = ("image", "on_white", "background", "mask")


def render_preview_grid(model: BaseModel) -> Uint8Image:
    """Render fixed scenes, with one column per scene and one row per name in `PREVIEW_OUTPUTS`."""
    count = PREVIEW_SCENE_COUNT if model.settings.image_size <= 256 else PREVIEW_SCENE_COUNT // 4
    scene = model.sample(model.settings.seed, count)
    columns = batched_rendering.iter_rendered_images(model, [scene], PREVIEW_OUTPUTS)
    return np.hstack([np.concatenate(images) for images in columns])
