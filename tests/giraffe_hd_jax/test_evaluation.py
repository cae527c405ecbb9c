import numpy as np
import pytest

import giraffe_hd_jax
from giraffe_hd_jax import load
from giraffe_hd_jax.evaluation import compute_mbs, with_other_objects
from tests.support.tiny import TINY_GIRAFFE, create_random_model, find_changed_fields


@pytest.fixture(scope="module", params=["giraffe_hd", "giraffe"])
def model(request):
    if request.param == "giraffe":
        return create_random_model(TINY_GIRAFFE)
    return load(giraffe_hd_jax.DEMO)


def test_with_other_objects_changes_object_fields_except_height(model):
    scene, other = (model.sample(seed, 2) for seed in (0, 1))
    expected = {"shape", "appearance", "rotation", "translation 0", "translation 1"}
    expected |= {f"scale {axis}" for axis in range(3)}
    assert find_changed_fields(scene, with_other_objects(scene, other)) == expected


class ChromaKeySegmenter:
    """A segmenter that labels every reddish pixel as a car."""

    protocol = {"network": "keyed"}  # noqa: RUF012

    def segment(self, images):
        return np.where(images[..., 0] > images[..., 2] + 0.02, 7, 3)


@pytest.mark.parametrize("segmenter", [None, ChromaKeySegmenter()], ids=["own mask", "segmenter"])
def test_compute_mbs_matches_pairwise_definition(model, segmenter):
    scenes = model.sample(seed=5, count=38)
    changed_fractions, common_fractions = [], []
    for index in range(0, 38, 2):
        first = model.render(scenes[index])
        second = model.render(with_other_objects(scenes[index], scenes[index + 1]))
        backgrounds = [
            segmenter.segment(output.image) != 7 if segmenter else output.mask[..., 0] <= 0.5
            for output in (first, second)
        ]
        common = backgrounds[0] & backgrounds[1]
        common_fractions.append(common.mean())
        if common.any():
            difference = np.abs(first.image - second.image).max(axis=-1)
            changed_fractions.append(np.mean(difference[common] >= 1 / 255))
    actual = compute_mbs(model, 19, 5, segmenter, 7)
    assert actual.value == pytest.approx(100 * np.mean(changed_fractions), abs=0.05)
    assert actual.value > 0
    assert actual.protocol["common_background"] == pytest.approx(
        np.mean(common_fractions), abs=1e-3
    )
    assert actual.protocol["pairs_without_common_background"] == 19 - len(changed_fractions)


def test_compute_mbs_returns_none_without_common_background(model):
    class AllObjectSegmenter(ChromaKeySegmenter):
        def segment(self, images):
            return np.full(images.shape[:-1], 7)

    assert compute_mbs(model, 2, 0, AllObjectSegmenter(), 7).value is None
