"""Finds and reads the images of a file, a directory, a zip, an LMDB or a TFDS dataset."""

import os
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from gan_core.config.schema import DataConfig
from gan_core.data.images import decoding, file_sources, image_selection
from gan_core.data.images.scan import DatasetScanner
from gan_core.errors import InputError, require
from gan_core.storage import gcs
from gan_core.storage.paths import PathLike, as_path, to_absolute_path

TFDS_PREFIX = "tfds:"
MAX_SIZE = 8192
_MAX_LISTED_FILES = 50


def resolve_dataset_path(path: PathLike) -> Path:
    """Return the absolute path of a dataset, which is given as a path or as "tfds:NAME".

    Raises:
        InputError: `path` is empty or does not exist.
    """
    text = os.fspath(path)
    require(text != "", "The dataset path is empty.")
    if text.startswith(TFDS_PREFIX):
        # Imported lazily, because TFDS is slow to import.
        from gan_core.data.images.tfds_source import find_prepared_dataset

        return find_prepared_dataset(text.removeprefix(TFDS_PREFIX)).resolve()
    dataset_path = as_path(text)
    require(
        file_sources.is_existing_path(dataset_path),
        f"{text} does not exist. Give a directory or zip of images.",
    )
    return to_absolute_path(dataset_path)


def check_outside_dataset(output_path: PathLike, dataset_path: Path, flag: str) -> None:
    """Raise an `InputError` that names `flag` if `output_path` is inside `dataset_path`."""
    require(
        not to_absolute_path(as_path(output_path)).is_relative_to(dataset_path),
        f"{output_path} is inside the dataset {dataset_path}, so the output images would be read "
        f"as training images. Set {flag} to a path outside the dataset.",
    )


def _is_tfds(path: Path) -> bool:
    return (path / "dataset_info.json").is_file() and (path / "features.json").is_file()


def is_database(path: Path) -> bool:
    """Return whether `path` is an LMDB or a TFDS dataset, whose records have no file names."""
    is_lmdb_file = path.suffix.lower() in (".mdb", ".lmdb") and path.is_file()
    return is_lmdb_file or (path / "data.mdb").is_file() or _is_tfds(path)


def check_has_images(path: Path, image_count: int) -> None:
    """Raise an `InputError` that states why `path` has no images, if `image_count` is 0."""
    if image_count == 0:
        require(
            path.suffix.lower() == ".zip" or not path.is_file(),
            f"{path} is not an image, directory, zip or LMDB. If it is another archive, unpack it.",
        )
        raise InputError(f"{path} contains no images (JPEG, PNG, WebP or a similar format).")


def _open_database(path: Path, size: int) -> file_sources.Source:
    require(
        not gcs.is_gcs_path(path),
        f"{path} is a database, which must be on a local disk. In a bucket, use a zip or a "
        "directory.",
    )
    if _is_tfds(path):
        from gan_core.data.images.tfds_source import open_tfds_source

        return open_tfds_source(path)
    from gan_core.data.images.lmdb_source import open_lmdb_source

    return open_lmdb_source(path if path.is_file() else path / "data.mdb", size)


def open_source(path: Path, size: int, data: DataConfig | None = None) -> file_sources.Source:
    """Return the training images at `path`, and print which other files were excluded.

    Args:
        path: From `resolve_dataset_path`.
        size: The image size, which selects among the sizes that an LMDB stores.
        data: Its `split` and `subset` select among the directories of `path`.

    Raises:
        InputError: `size` is out of range, or `path` has no training images.
    """
    require(
        isinstance(size, int | np.integer) and 1 <= size <= MAX_SIZE,
        f"size={size!r} is not possible. Use an integer from 1 to {MAX_SIZE}.",
    )
    if is_database(path):
        source = _open_database(path, size)
    else:
        tree = file_sources.open_tree(path)
        names, exclusions = image_selection.select_images(tree, data or DataConfig())
        for line in exclusions:
            print(line)
        source = tree.to_source(names)
    check_has_images(path, source.count)
    return source


def describe_corrupt_files(
    dataset_path: PathLike,
    corrupt_files: list[str],
    item_name: str = "images",
    limit: int | None = _MAX_LISTED_FILES,
) -> str:
    """Return a message that lists the corrupt files of a dataset.

    Args:
        dataset_path: The dataset's path, as the user gave it.
        corrupt_files: The name and the error of each corrupt file.
        item_name: The plural noun for the dataset's examples, such as "pairs".
        limit: The maximum number of files to list, or None for all.
    """
    listed_files = corrupt_files[:limit]
    heading = f"{len(corrupt_files)} of the {item_name} in {dataset_path} cannot be read:"
    lines = [heading, *listed_files]
    if unlisted_count := len(corrupt_files) - len(listed_files):
        lines.append(
            f"and {unlisted_count} more. `python -m launch.data PATH --skip_broken` lists them all."
        )
    return "\n  ".join(lines)


def check_corrupt_files(
    dataset_path: PathLike,
    corrupt_files: list[str],
    valid_count: int,
    skip_broken: bool,
    skip_option: str,
    item_name: str = "images",
) -> None:
    """Check that a dataset has no corrupt files, or that they may be skipped.

    Args:
        dataset_path: The dataset's path, as the user gave it.
        corrupt_files: The name and the error of each corrupt file.
        valid_count: The number of examples that were read successfully.
        skip_broken: Whether corrupt files may be skipped.
        skip_option: How the user would set `skip_broken`, for the error message.
        item_name: The plural noun for the dataset's examples, such as "pairs".

    Raises:
        InputError: There are corrupt files, and `skip_broken` is false or `valid_count` is 0.
    """
    if corrupt_files and not (skip_broken and valid_count):
        description = describe_corrupt_files(dataset_path, corrupt_files, item_name)
        hint = f"Fix or remove them, or skip them with {skip_option}." if valid_count else ""
        raise InputError(f"{description}\n{hint}".rstrip())


def read_photos(
    path: PathLike, size: int = 64, *, skip_broken: bool = False
) -> UInt8[np.ndarray, "count size size 3"]:
    """Read a dataset's images, resized and center-cropped to squares.

    These are the images that training reads: no label maps, and no validation or test split.

    Args:
        path: A file, a directory, a zip, an LMDB, or a prepared TFDS dataset as its directory or
            as "tfds:NAME".
        size: The side of the images in pixels, from 1 to 8192.
        skip_broken: Whether to skip corrupt files instead of raising an error.

    Returns:
        RGB images, uint8 [count, size, size, 3], sorted by path.

    Raises:
        InputError: `path` has no valid images, or a file is corrupt and `skip_broken` is false.
            It is a `ValueError`, and its message names the corrupt files.
    """
    source = open_source(resolve_dataset_path(path), size)
    scanner = DatasetScanner()
    resized_images = scanner.load_images(
        source, lambda image: np.asarray(decoding.resize_and_crop(image, size, DataConfig()))
    )
    images = np.empty((source.count, size, size, 3), np.uint8)
    count = 0
    for count, image in enumerate(resized_images, start=1):
        images[count - 1] = image
    check_corrupt_files(path, scanner.corrupt_files, count, skip_broken, "skip_broken=True")
    return images[:count]
