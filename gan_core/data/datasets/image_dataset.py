"""Images as a cached TFDS dataset, which is prepared again only when the files change."""

import dataclasses
from pathlib import Path
from typing import Any

from PIL import Image

from gan_core.config.schema import DataConfig
from gan_core.data.datasets import tfds_cache
from gan_core.data.images import decoding, image_reader
from gan_core.data.images.file_sources import Source
from gan_core.data.images.scan import DatasetScanner
from gan_core.runtime import distributed

VERSION = "2.0.0"  # Increment it when the same files would produce different records.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A prepared dataset.

    Attributes:
        records: Random access to {"image": uint8 [height, width, 3]}, in the source's order. Each
            image is the result of `decoding.resize_and_crop`.
        origin: The absolute path of the source files.
        directory: The directory of the TFDS files.
        kind: The source's format, such as "zip".
        digest: A SHA-256 digest of the source images' bytes, independent of their location.
        sizes: (width, height, image count) of the source images, most common first.
        corrupt_files: The name and the error of each file that was skipped.
    """

    records: Any
    origin: Path
    directory: Path
    kind: str
    digest: str
    sizes: list[tuple[int, int, int]]
    corrupt_files: list[str]

    def __len__(self) -> int:
        return len(self.records)


def prepare_dataset(
    data: DataConfig, size: int, skip_option: str = "--config.data.skip_broken=True"
) -> Dataset:
    """Validate and convert the images, or reuse the cached records of the same files.

    Args:
        data: The dataset's path and preprocessing.
        size: The side of the square images, in pixels. With `data.crop="random"`, it is the
            shorter side.
        skip_option: How the user would set `skip_broken`, for the error message.

    Raises:
        InputError: `data.path` has no valid images, or a file is corrupt and `data.skip_broken`
            is false.
    """
    origin = image_reader.resolve_dataset_path(data.path)
    source = image_reader.open_source(origin, size, data)
    preprocessing = (VERSION, decoding.VERSION, data.crop, data.centre_pixels, data.resampling)
    directory, metadata = tfds_cache.get_cached_dataset(
        f"{size}-{data.encoding}",
        (preprocessing, distributed.run_and_broadcast(source.compute_fingerprint)),
        lambda output_directory: _write_records(output_directory, source, size, data),
    )
    valid_count = sum(count for *_, count in metadata["sizes"])
    image_reader.check_corrupt_files(
        data.path, metadata["broken"], valid_count, data.skip_broken, skip_option
    )
    return Dataset(
        records=tfds_cache.open_records(directory, "train"),
        origin=origin,
        directory=directory,
        kind=source.kind,
        digest=metadata["digest"],
        sizes=metadata["sizes"],
        corrupt_files=metadata["broken"],
    )


def _write_records(
    directory: Path, source: Source, size: int, data: DataConfig
) -> tfds_cache.Metadata:
    def create_record(image: Image.Image) -> dict[str, bytes]:
        resized_image = decoding.resize_and_crop(image, size, data)
        return {"image": decoding.encode_image(resized_image, data.encoding)}

    scanner = DatasetScanner()
    side = None if data.crop == "random" else size
    image_feature = tfds_cache.features.Image(shape=(side, side, 3), encoding_format=data.encoding)
    records = scanner.load_images(source, create_record)
    tfds_cache.write_records(directory, "photos", {"image": image_feature}, {"train": records})
    return scanner.metadata
