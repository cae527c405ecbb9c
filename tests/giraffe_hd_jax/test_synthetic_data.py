import numpy as np
import pytest

from gan_core import read_photos
from giraffe_hd_jax import synthetic_data
from tests.launch.runs import load_preset_config

DEMO = load_preset_config("configs/demo.py", "--config.drawn_photos=64")


def test_write_synthetic_dataset_chroma_key_matches_ground_truth_mask():
    path = synthetic_data.write_synthetic_dataset(DEMO)
    actual = synthetic_data.compute_chroma_key_mask(read_photos(path, 32) / 255)
    expected = synthetic_data.generate_dataset(DEMO, 64)
    assert (actual & expected.masks).sum() / (actual | expected.masks).sum() > 0.95
    assert np.ptp(expected.scenes.rotation) > 320


def test_render_scenes_projects_truck_according_to_pose():
    scene = synthetic_data.generate_dataset(DEMO, 64).scenes[0]
    scene = scene.replace(elevation=0, translation=0, scale=(0.18, 0.1, 0.1))
    images, masks = map(
        np.asarray, synthetic_data.render_scenes(DEMO, scene.replace(rotation=[90, -90]))
    )
    expected_width = 32 * 0.18 / (2.732 * np.tan(np.radians(5)))
    assert masks[0].any(axis=0).sum() == pytest.approx(expected_width, abs=1.5)
    is_cab = synthetic_data.compute_chroma_key_mask(images / 255) & (images.argmax(axis=-1) == 2)
    # The cab faces the camera at rotation 0, and a clockwise rotation moves it to the left.
    assert np.nonzero(is_cab[0])[1].max() < 16 <= np.nonzero(is_cab[1])[1].min()
