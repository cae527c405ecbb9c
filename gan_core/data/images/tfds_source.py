"""Images from a TFDS dataset that is already prepared. Nothing is downloaded."""

import functools
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2

from gan_core.data.images.file_sources import Entry, Source
from gan_core.errors import InputError, require
from gan_core.runtime.fingerprints import get_file_digests
from gan_core.storage.paths import compute_cache_key


def find_prepared_dataset(name: str) -> Path:
    """Return the directory of a prepared dataset in $TFDS_DATA_DIR or ~/tensorflow_datasets.

    Args:
        name: "name", "name/config" or "name/config:1.0.0". The default version is the newest.

    Raises:
        InputError: The dataset is not prepared, or `name` lacks a required config.
    """
    root = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    directory = root / name.replace(":", "/")
    if (directory / "dataset_info.json").is_file():
        return directory
    versions = [info_file.parent for info_file in directory.glob("*/dataset_info.json")]
    versions = [path for path in versions if tfds.core.Version.is_valid(path.name)]
    if not versions:
        config_names = sorted(
            {info_file.parent.parent.name for info_file in directory.glob("*/*/dataset_info.json")}
        )
        raise InputError(
            f"Name one of its configs, as in tfds:{name}/{config_names[0]}: "
            f"{', '.join(config_names)}."
            if config_names
            else f"No prepared TFDS dataset is in {directory}. Prepare it, or set TFDS_DATA_DIR."
        )
    return max(versions, key=lambda path: tfds.core.Version(path.name))


def open_tfds_source(directory: Path) -> Source:
    """Return the images of the dataset's train split, or of its only split.

    Raises:
        InputError: The dataset is corrupt, incomplete or in an unsupported file format, or its
            split or image feature is ambiguous.
    """
    try:
        info = tfds.builder_from_directory(directory).info
    except Exception as error:  # TFDS propagates its parsers' exceptions.
        raise InputError(f"{directory} cannot be read as a TFDS dataset ({error}).") from None
    features = info.features if isinstance(info.features, tfds.features.FeaturesDict) else {}
    image_features = [
        name
        for name, feature_type in features.items()
        if isinstance(feature_type, tfds.features.Image)
    ]
    feature = _select_name(directory, "image feature", "image", image_features)
    split = info.splits[_select_name(directory, "split", "train", list(info.splits))]
    shards = [directory / name for name in split.filenames]
    file_format = info.file_format.value if info.file_format else "tfrecord"
    require(
        file_format in _READERS,
        f"{directory} is in {file_format} format. Use {' or '.join(_READERS)}.",
    )
    for shard in shards:
        require(shard.is_file(), f"{shard} is missing. Copy or prepare the dataset again.")

    def iterate_entries() -> Iterator[Entry]:
        for shard, expected_count in zip(shards, split.shard_lengths, strict=True):
            record_count = 0
            for record_count, record in enumerate(_READERS[file_format](shard), start=1):
                yield (
                    f"{shard.name}, record {record_count}",
                    functools.partial(_extract_image, record, feature),
                )
            require(
                record_count == expected_count,
                f"{shard} is truncated: {record_count} of {expected_count} records.",
            )

    def compute_fingerprint() -> str:
        return compute_cache_key((feature, split.filenames, get_file_digests(shards)))

    return Source("TFDS data set", split.num_examples, iterate_entries, compute_fingerprint)


def _select_name(directory: Path, description: str, default_name: str, names: list[str]) -> str:
    """Return `default_name` if it is among `names`, and otherwise the only one of `names`."""
    require(
        default_name in names or len(names) == 1,
        f"{directory} needs one {description}, or one named {default_name!r}. "
        f"It has: {', '.join(names) or 'none'}.",
    )
    return default_name if default_name in names else names[0]


def _extract_image(record: bytes, feature: str) -> bytes:
    try:
        example = tf_example_pb2.Example.FromString(record)
        return example.features.feature[feature].bytes_list.value[0]
    except (DecodeError, IndexError):
        raise InputError("the record is truncated or corrupt") from None


def _read_array_records(shard: Path) -> Iterator[bytes]:
    try:
        with ArrayRecordDataSource([str(shard)]) as records:
            yield from (records[index] for index in range(len(records)))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{shard} is truncated or corrupt ({error}).") from None


def _read_tfrecords(shard: Path) -> Iterator[bytes]:
    """Parse a TFRecord file, which TFDS itself can read only with TensorFlow.

    Each record consists of a length, a CRC, the data and another CRC.
    """
    size = shard.stat().st_size
    with shard.open("rb") as file:
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if file.tell() + length + 4 > size:
                return
            yield file.read(length + 4)[:-4]


_READERS = {"array_record": _read_array_records, "tfrecord": _read_tfrecords}
