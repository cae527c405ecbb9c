import dataclasses
import itertools
import shutil

import numpy as np
import pytest
from PIL import Image

from gan_core import read_photos
from gan_core.config.schema import DataConfig, RunConfig
from gan_core.data.datasets import input_pipeline
from gan_core.data.datasets.image_dataset import prepare_dataset
from gan_core.data.images import decoding
from tests.support.images import FIXTURES, create_noise_images, encode_png, write_image_directory


def prepare_images(directory, **options):
    return prepare_dataset(DataConfig(str(directory), encoding="png", **options), 32)


def read_images(dataset):
    return np.stack([dataset.records[index]["image"] for index in range(len(dataset))])


def test_prepare_dataset_keeps_image_order_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("gan_core.data.datasets.tfds_cache.RECORDS_PER_SHARD", 5)
    dataset = prepare_images(write_image_directory(tmp_path, create_noise_images(12)))
    assert len(list(dataset.directory.glob("*.array_record*"))) == 3
    np.testing.assert_array_equal(read_images(dataset), create_noise_images(12))
    np.testing.assert_array_equal(read_photos(dataset.directory, 32), create_noise_images(12))


def test_prepare_dataset_restarts_after_interruption(tmp_path, monkeypatch):
    write_image_directory(tmp_path, create_noise_images(3))
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(decoding, "encode_image")
        prepare_images(tmp_path)
    np.testing.assert_array_equal(read_images(prepare_images(tmp_path)), create_noise_images(3))


def test_prepare_dataset_decodes_again_only_if_images_change(tmp_path, monkeypatch):
    first = prepare_images(write_image_directory(tmp_path, create_noise_images(3)))
    with monkeypatch.context() as patch:
        patch.delattr(decoding, "decode_image")
        assert prepare_images(tmp_path).directory == first.directory
    (tmp_path / "001.png").write_bytes(encode_png(create_noise_images(1)[0]))
    np.testing.assert_array_equal(
        read_images(prepare_images(tmp_path))[1], create_noise_images(1)[0]
    )
    (tmp_path / "002.png").unlink()
    assert len(prepare_images(tmp_path)) == 2


def test_prepare_dataset_digest_depends_on_content_but_not_path(tmp_path):
    directory = write_image_directory(tmp_path / "here", create_noise_images(3))
    archive = shutil.make_archive(tmp_path / "copy", "zip", directory)
    reordered_directory = write_image_directory(tmp_path / "other", create_noise_images(3)[::-1])
    assert (
        prepare_images(directory).digest
        == prepare_images(archive).digest
        != prepare_images(reordered_directory).digest
    )


def test_prepare_dataset_reports_corrupt_files_that_were_skipped_earlier():
    assert len(prepare_images(FIXTURES / "broken", skip_broken=True)) == 1
    with pytest.raises(ValueError, match=r"(?s)truncated\.jpg.*zero_bytes\.jpg.*skip_broken"):
        prepare_images(FIXTURES / "broken")


def read_batches(config, step_count, first_step=0):
    records = [{"image": np.array([[[index], [-1]]])} for index in range(10)]
    stream = input_pipeline.iterate_batches(records, config, first_step)
    return np.concatenate(list(itertools.islice(stream, step_count))).reshape(-1, 2)


def test_iterate_batches_reshuffles_each_epoch_and_flips_half():
    examples = read_batches(RunConfig(batch_size=4), 100)
    epochs = examples.max(axis=1).reshape(-1, 10)
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len(np.unique(epochs, axis=0)) > 30
    assert np.mean(examples[:, 0] == -1) == pytest.approx(0.5, abs=0.08)
    assert (
        read_batches(RunConfig(batch_size=4, data=DataConfig(flip=False)), 10)[:, 1] == -1
    ).all()


def test_iterate_batches_resumes_exactly_and_depends_on_seed():
    config = RunConfig(batch_size=4)
    np.testing.assert_array_equal(
        read_batches(config, 5, first_step=7), read_batches(config, 12)[28:]
    )
    assert (read_batches(config, 5) != read_batches(dataclasses.replace(config, seed=1), 5)).any()


def test_prepare_dataset_squashes_and_center_crops_like_pillow(tmp_path):
    image = Image.fromarray(np.vstack(create_noise_images(2))[:60, :31])
    image.save(tmp_path / "a.png")
    for options, region in [({}, image), ({"centre_pixels": 21}, image.crop((5, 20, 26, 41)))]:
        actual = read_images(
            prepare_images(tmp_path, crop="squash", resampling="bilinear", **options)
        )
        np.testing.assert_array_equal(actual[0], region.resize((32, 32), Image.Resampling.BILINEAR))
    with pytest.raises(ValueError, match=r"a\.png: it is smaller than data\.centre_pixels=40"):
        prepare_images(tmp_path, centre_pixels=40)


def test_iterate_batches_samples_every_crop_of_longer_side(tmp_path):
    wide_image = np.hstack(create_noise_images(2))[:, :35]
    (tmp_path / "a.png").write_bytes(encode_png(wide_image))
    config = RunConfig(batch_size=64, data=DataConfig(flip=False, crop="random"))
    batch = next(
        input_pipeline.iterate_batches(prepare_images(tmp_path, crop="random").records, config)
    )
    assert {crop.tobytes() for crop in batch} == {
        wide_image[:, left : left + 32].tobytes() for left in range(4)
    }


def test_prepare_dataset_reads_arrays_only_without_image_files(tmp_path):
    for index, image in enumerate(create_noise_images(2)):
        np.save(tmp_path / f"{index}.npy", image.transpose(2, 0, 1)[None])
    np.testing.assert_array_equal(read_images(prepare_images(tmp_path)), create_noise_images(2))
    np.save(tmp_path / "labels.npy", np.arange(3))
    with pytest.raises(ValueError, match=r"labels\.npy: it contains int64 \[3\], not uint8"):
        prepare_images(tmp_path)
    assert len(prepare_images(write_image_directory(tmp_path, create_noise_images(5)))) == 5
