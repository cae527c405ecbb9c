import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from eval.metrics.miou import ClassMapping, compute_miou
from eval.networks.drn import CityscapesSegmenter
from gan_core import InputError
from gan_core.data.labels.pairing import pair_files
from tests.support.images import create_noise_images, write_image_directory


@given(st.integers(0, 99), st.sampled_from([(255, 0), (0, 1)]))
def test_compute_miou_averages_dataset_iou_over_labeled_classes(seed, convention):
    rng, (void, first_label) = np.random.default_rng(seed), convention
    shapes = [(4, 6), (4, 6), (5, 3)]
    label_maps = [
        rng.choice([first_label, first_label + 1, first_label + 3, void], shape) for shape in shapes
    ]
    predictions = [rng.integers(0, 5, shape) for shape in shapes]
    pairs = [
        (np.uint8(predicted)[..., None], label_map)
        for predicted, label_map in zip(predictions, label_maps, strict=True)
    ]
    actual = compute_miou(
        lambda x, size: x[..., 0].astype(int), pairs, ClassMapping(5, void, first_label)
    )
    target, predicted = (np.concatenate(x, axis=None) for x in (label_maps, predictions))
    target, predicted = target[target != void] - first_label, predicted[target != void]
    class_ious = [
        ((target == c) & (predicted == c)).sum() / ((target == c) | (predicted == c)).sum()
        for c in (0, 1, 3)
    ]
    assert actual.value == pytest.approx(100 * np.mean(class_ious))
    assert (actual.protocol["pairs"], actual.protocol["classes"]) == (3, 3)


def test_compute_miou_maps_cityscapes_label_ids_to_train_ids():
    # labelIds: road, car, car, bicycle, then unlabeled, parking and caravan, which are ignored.
    label_map = np.array([[7, 26, 26, 33, 0, 9, 29]])
    train_ids = np.array([[[0, 13, 0, 18, 13, 13, 13]]])
    classes = ClassMapping.from_segmenter(CityscapesSegmenter)
    score = compute_miou(
        lambda images, size: train_ids, [(create_noise_images(1, 1, 7)[0], label_map)], classes
    )
    assert score.protocol["iou"] == {7: 50, 26: 50, 33: 100}


def test_compute_miou_resizes_label_maps_to_smaller_segmentation():
    label_map = np.zeros((8, 16), int)
    label_map[2::4, 2::4] = expected = np.array([[1, 2, 1, 1], [2, 2, 1, 2]])  # Block centers.
    score = compute_miou(
        lambda images, size: expected[None],
        [(create_noise_images(1, 2, 4)[0], label_map)],
        ClassMapping(3),
    )
    assert score.protocol["iou"] == {1: 100, 2: 100}


def test_to_indices_rejects_cityscapes_train_ids():
    with pytest.raises(InputError, match=r"value 255 .* labelIds .* not trainIds"):
        ClassMapping.from_segmenter(CityscapesSegmenter).to_indices(np.array([[0, 13, 255]]))


def test_pair_files_matches_by_name_and_lists_unpaired_files(tmp_path):
    image_directory = write_image_directory(tmp_path / "photos", create_noise_images(3))
    label_directory = tmp_path / "maps" / "inner"
    label_directory.mkdir(parents=True)
    for name in ("000.PNG", "001.bmp", "002.png"):
        Image.new("L", (4, 4)).save(label_directory / name)
    names = [
        [path.rpartition("/")[2] for path, _ in pair]
        for pair in pair_files([image_directory, label_directory.parent])
    ]
    assert names == [["000.png", "000.PNG"], ["001.png", "001.bmp"], ["002.png", "002.png"]]
    (label_directory / "002.png").rename(label_directory / "other.png")
    with pytest.raises(ValueError, match=r"no partner.*\n.*photos/002\.png\n.*inner/other\.png"):
        pair_files([image_directory, label_directory.parent])
