"""Images from LMDBs and from prepared TFDS datasets."""

import json
import struct

import lmdb
import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource

from gan_core import read_photos
from tests.support.images import create_noise_images, encode_png


def write_lmdb(directory, items):
    with (
        lmdb.open(str(directory), map_size=2**24) as database,
        database.begin(write=True) as transaction,
    ):
        for key, value in items.items():
            transaction.put(key.encode(), value)
    return directory


def test_read_photos_reads_giraffe_hd_lmdb_at_stored_size_in_index_order(tmp_path):
    images_by_size = {16: create_noise_images(2, 16, 16), 32: create_noise_images(2)}
    indices = (99999, 100000)  # As text, the second sorts first.
    items = {
        f"{size}-{index:05d}": encode_png(image)
        for size, images in images_by_size.items()
        for index, image in zip(indices, images, strict=True)
    }
    write_lmdb(tmp_path, items | {"length": b"2"})
    for size, images in images_by_size.items():
        np.testing.assert_array_equal(read_photos(tmp_path, size), images)
    assert (
        np.corrcoef(read_photos(tmp_path, 64)[:, ::2, ::2].flat, images_by_size[32].flat)[0, 1]
        > 0.8
    )


def test_read_photos_reads_lsun_lmdb_and_rejects_truncated_one(tmp_path):
    images = create_noise_images(40)
    write_lmdb(tmp_path, {f"{index:040x}": encode_png(image) for index, image in enumerate(images)})
    np.testing.assert_array_equal(read_photos(tmp_path, 32), images)
    data = tmp_path / "data.mdb"
    data.write_bytes(data.read_bytes()[:40_000])
    with pytest.raises(ValueError, match=r"data\.mdb is truncated"):
        read_photos(tmp_path, 32)


class Faces(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("2.0.0")

    def _info(self):
        features = tfds.features.FeaturesDict({"photo": tfds.features.Image(), "age": np.int64})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager):
        return {"test": self._generate_examples(2), "train": self._generate_examples(5)}

    def _generate_examples(self, count):
        for index, image in enumerate(create_noise_images(count)):
            yield index, {"photo": encode_png(image), "age": 1}


@pytest.fixture
def tfds_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    Faces(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return tmp_path / "faces" / "2.0.0"


def test_read_photos_finds_tfds_dataset_by_name_or_directory(tfds_directory):
    for name in ("tfds:faces", "tfds:faces:2.0.0", tfds_directory):
        np.testing.assert_array_equal(read_photos(name, 32), create_noise_images(5))
    with pytest.raises(ValueError, match="No prepared TFDS dataset"):
        read_photos("tfds:cars")


def test_read_photos_reads_tfrecords_without_tensorflow(tfds_directory):
    (shard,) = tfds_directory.glob("*train.array_record-00000-of-00001")
    with ArrayRecordDataSource([str(shard)]) as source:
        records = [source[index] for index in range(5)]
    framed = b"".join(
        struct.pack("<Q", len(record)) + b"crc." + record + b"crc." for record in records
    )
    shard = shard.with_name(shard.name.replace("array_record", "tfrecord"))
    shard.write_bytes(framed)
    info = json.loads((tfds_directory / "dataset_info.json").read_text()) | {
        "fileFormat": "tfrecord"
    }
    (tfds_directory / "dataset_info.json").write_text(json.dumps(info))
    np.testing.assert_array_equal(read_photos(tfds_directory, 32), create_noise_images(5))
    shard.write_bytes(framed[:-100])
    with pytest.raises(ValueError, match="truncated: 4 of 5 records"):
        read_photos(tfds_directory, 32)
