"""Image sets that are streamed from files or from a generating function."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from PIL import Image

from gan_core.config.schema import DataConfig
from gan_core.data.images import decoding, image_reader
from gan_core.data.images.decoding import resize_to_square
from gan_core.data.images.file_sources import get_evenly_spaced_indices
from gan_core.data.images.scan import DatasetScanner
from gan_core.runtime import distributed
from gan_core.storage import cache
from gan_core.storage.paths import PathLike, compute_cache_key, get_cache_directory, write_text
from gan_core.types import Uint8Image


class ImageSet(Protocol):
    """A stream of images, sharded across processes."""

    @property
    def protocol(self) -> dict[str, Any]:
        """The set's metadata. With a `digest`, it identifies the pixels and can key a cache."""

    def map_images[T](self, convert: Callable[[Uint8Image], T]) -> Iterator[T]:
        """Yield `convert(image)` for each image in this process's shard."""


@dataclasses.dataclass(frozen=True)
class GeneratedImageSet:
    """Images that a function produces on demand.

    Attributes:
        generate_images: Returns this process's shard of the images.
        protocol: The set's metadata, including the total `count`.
        size: If set, each image is resized to a square of this size.
    """

    generate_images: Callable[[], Iterable[Uint8Image]]
    protocol: dict[str, Any]
    size: int | None = None

    def map_images[T](self, convert: Callable[[Uint8Image], T]) -> Iterator[T]:
        return (convert(resize_to_square(image, self.size)) for image in self.generate_images())


class FileImageSet:
    """Images from a dataset on disk.

    The constructor decodes every file, so that a corrupt one is reported before any long
    computation. Images are unchanged unless `size` or `training_preprocessing` is set.

    Args:
        path: The dataset.
        limit: The maximum image count. A larger dataset is subsampled at even intervals.
        size: If set, each image is resized to a square of this size.
        training_preprocessing: A model's image size and data config, to resize and crop the images
            as in its training.
        skip_broken: Whether to skip corrupt files.
        skip_option: How the user would set `skip_broken`, for the error message.

    Raises:
        InputError: The dataset cannot be opened, or has a corrupt file without `skip_broken`.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        limit: int | None = None,
        size: int | None = None,
        training_preprocessing: tuple[int, DataConfig] | None = None,
        skip_broken: bool = False,
        skip_option: str = "--skip_broken",
    ) -> None:
        self.size = size
        self.training_preprocessing = training_preprocessing
        dataset_path = image_reader.resolve_dataset_path(path)
        full_source = image_reader.open_source(
            dataset_path, *(training_preprocessing or (size or image_reader.MAX_SIZE, None))
        )
        self.source = full_source.select_entries(
            get_evenly_spaced_indices(full_source.count, limit)
        )
        count = self.source.count
        preprocessing: dict[str, Any] = {"size": size, "decoding_version": decoding.VERSION}
        if training_preprocessing:
            trained_size, data_config = training_preprocessing
            preprocessing |= {
                "size": size or trained_size,
                "trained_size": trained_size,
                "crop": data_config.crop,
                "centre_pixels": data_config.centre_pixels,
                "resampling": data_config.resampling,
            }
        metadata = distributed.run_and_broadcast(
            lambda: self._validate_files((full_source.compute_fingerprint(), count, preprocessing))
        )
        valid_count = count - len(metadata["broken"])
        image_reader.check_corrupt_files(
            path, metadata["broken"], valid_count, skip_broken, skip_option
        )
        self.protocol = {
            "path": str(dataset_path),
            "count": valid_count,
            **preprocessing,
            **metadata,
        }
        self.protocol["broken"] = len(metadata["broken"])

    def map_images[T](self, convert: Callable[[Uint8Image], T]) -> Iterator[T]:
        shard = self.source.select_entries(distributed.get_process_shard(self.source.count))
        return DatasetScanner().load_images(
            shard, lambda image: convert(self._preprocess_image(image)), quiet=True
        )

    def _preprocess_image(self, image: Image.Image) -> Uint8Image:
        if not self.training_preprocessing:
            return resize_to_square(np.asarray(image), self.size)
        pixels = np.asarray(decoding.resize_and_crop(image, *self.training_preprocessing))
        # Seed the random crop from the pixels, so that the same images give the same features.
        return resize_to_square(
            decoding.crop_random_square(pixels, np.random.default_rng(pixels.sum())), self.size
        )

    def _validate_files(self, identity: object) -> dict[str, Any]:
        """Decode every file and return the set's metadata, which is cached until a file changes."""
        path = get_cache_directory("surveys") / f"{compute_cache_key(identity)}.json"
        cache.pin_entry(path)
        with contextlib.suppress(FileNotFoundError, ValueError):
            return json.loads(path.read_text())
        scanner = DatasetScanner()
        for _ in scanner.load_images(self.source, self._preprocess_image):
            pass
        metadata = scanner.metadata
        sizes = [f"{width}x{height}" for width, height, _ in metadata.pop("sizes")[:5]]
        metadata["commonest_sizes"] = sizes
        with cache.create_entry(path):
            write_text(path, json.dumps(metadata))
        return metadata
