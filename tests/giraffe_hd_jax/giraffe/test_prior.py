import itertools

import jax
import numpy as np
import pytest

from gan_core.config.schema import override_config
from giraffe_hd_jax import GiraffeModel
from giraffe_hd_jax.giraffe import presets
from giraffe_hd_jax.giraffe.prior import sample_object_scenes
from giraffe_hd_jax.giraffe.trainer import Trainer
from giraffe_hd_jax.loading.loader import parse_config

CLEVR = parse_config(presets.preset("clevr2345").to_dict())


@pytest.fixture(scope="module")
def scenes():
    return GiraffeModel(CLEVR, {}).sample(count=4000)


def test_sample_clevr_has_two_to_five_objects_at_any_index(scenes):
    probabilities = [0, 0, 0.194568, 0.243550, 0.252695, 0.309187]
    np.testing.assert_allclose(
        np.bincount(scenes.present.sum(axis=1)) / 4000, probabilities, atol=0.02
    )
    np.testing.assert_allclose(
        scenes.present.mean(axis=0), np.dot(probabilities, range(6)) / 5, atol=0.025
    )


def test_sample_clevr_has_separated_boxes_and_independent_latents(scenes):
    for a, b in itertools.combinations(range(5), 2):
        distances = np.abs(scenes.translation[:, a] - scenes.translation[:, b]).max(axis=-1)
        assert 0.44 - 1e-6 <= distances.min() < 0.45
    np.testing.assert_allclose(scenes.translation[..., 2], 0.1665)
    assert 0.7 < np.abs(scenes.translation).max() <= 0.71
    latents = np.hstack(
        [scenes.shape[:, :, 0], scenes.appearance[:, :, 0], scenes.background_shape[:, :1]]
    )
    np.testing.assert_allclose(latents.T @ latents / 4000, np.eye(11), atol=0.08)


def test_from_config_rejects_unavoidable_collisions(monkeypatch):
    monkeypatch.setattr("giraffe_hd_jax.giraffe.prior.MAX_SAMPLING_ATTEMPTS", 100)
    config = override_config(CLEVR, {"objects": {"collision_gap": 5}})
    with pytest.raises(ValueError, match="No collision-free positions for 5 objects"):
        Trainer.from_config(config)


def test_sample_object_scenes_takes_complete_rows_of_positions():
    positions = np.arange(3 * 5 * 3, dtype=np.float32).reshape(3, 5, 3)
    actual = np.asarray(sample_object_scenes(CLEVR, jax.random.key(0), 300, positions).translation)
    rows, counts = np.unique(actual, axis=0, return_counts=True)
    np.testing.assert_array_equal(rows, positions)
    assert counts.min() > 75


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "is not a file"),
        ({"other": np.zeros((4, 5, 3))}, "must be an .npz with `coordinates`"),
        ({"coordinates": np.array([None])}, "must be an .npz with `coordinates`"),
        ({"coordinates": np.zeros((4, 2, 3))}, r"shape \[4, 2, 3\].*\[M, 5, 3\]"),
    ],
)
def test_from_config_reports_invalid_positions_file(tmp_path, arrays, message):
    if arrays:
        np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=rf"a\.npz .*{message}"):
        Trainer.from_config(
            override_config(CLEVR, {"objects": {"positions": str(tmp_path / "a.npz")}})
        )
