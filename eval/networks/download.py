"""Upstream weight files: their sources, and the directory that holds the verified ones."""

import dataclasses
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from gan_core.errors import InputError, require
from gan_core.storage.paths import get_cache_directory

_HUB_FILENAME = "model.safetensors"


class WeightsUnavailableError(InputError):
    """The weights are not cached, and their host did not deliver them. Never a wrong file."""


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """An upstream weight file.

    Attributes:
        url: Where a user can download it.
        name: Its filename in the weights directory.
        sha256: Its digest, or the prefix that upstream publishes. Empty if there is none.
        hub_repository: Its Hugging Face repository, if it has one.
        is_manual: Whether `url` is a web page instead of the file, so only a user can download it.
    """

    url: str
    name: str
    sha256: str
    hub_repository: str = ""
    is_manual: bool = False

    @classmethod
    def from_hub(cls, repository: str, sha256: str) -> "WeightSource":
        """Return the source of model.safetensors in a Hugging Face `repository`."""
        url = f"https://huggingface.co/{repository}/resolve/main/{_HUB_FILENAME}"
        return cls(url, f"{repository.partition('/')[2]}.safetensors", sha256, repository)

    @classmethod
    def from_url(cls, url: str, sha256: str = "") -> "WeightSource":
        """Return the source of a direct download, whose filename is the last part of `url`."""
        return cls(url, url.rpartition("/")[2], sha256)


def get_weights_directory() -> Path:
    """Return `GAN_CONTROLS_WEIGHTS` if it is set, or else the cache's weights directory."""
    directory = os.environ.get("GAN_CONTROLS_WEIGHTS")
    return Path(directory).expanduser().absolute() if directory else get_cache_directory("weights")


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch_weights(source: WeightSource, check: Callable[[Path], object]) -> tuple[Path, str]:
    """Return the path of `source` in the weights directory, and its SHA-256.

    Args:
        source: Is downloaded unless the directory contains it.
        check: Raises `InputError` for a file that it cannot read. It validates a download that
            has no published checksum.

    Raises:
        WeightsUnavailableError: The file could not be downloaded.
        InputError: The cached or downloaded file has the wrong contents.
    """
    path = get_weights_directory() / source.name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if source.is_manual:
            raise WeightsUnavailableError(
                _format_failure(source, path, "it has no direct download link")
            )
        with filelock.FileLock(f"{path}.lock"):
            if not path.exists():  # Another process may have fetched it meanwhile.
                _download(source, path, check)
    return path, _verify_cached_file(source, path)


def _verify_cached_file(source: WeightSource, path: Path) -> str:
    digest = compute_sha256(path)
    require(
        digest.startswith(source.sha256),
        f"{path} has the wrong checksum: its SHA-256 is {digest}, and should start with "
        f"{source.sha256}. Remove it, to have it fetched from {source.url}",
    )
    return digest


def _format_failure(source: WeightSource, path: Path, cause: str) -> str:
    return (
        f"{source.name} could not be fetched ({cause.rstrip('.')}). Download it from\n"
        f"  {source.url}\nand save it as\n  {path}"
    )


def _download(source: WeightSource, path: Path, check: Callable[[Path], object]) -> None:
    from eval.networks import download_clients  # The HTTP libraries are slow to import.

    # The caller's lock protects this name, so a later process can resume the file.
    partial_path = path.with_name(f".partial.{path.name}")
    try:
        if source.hub_repository:
            hub_path = download_clients.download_hub_file(source.hub_repository, _HUB_FILENAME)
            _verify_cached_file(source, hub_path.resolve())
            _link_or_copy(hub_path.resolve(), partial_path)
        else:
            download_clients.download_url(source.url, partial_path, f"Fetching {path.name}")
            if source.sha256:
                require(
                    compute_sha256(partial_path).startswith(source.sha256), "its checksum is wrong"
                )
            else:
                check(partial_path)
    except download_clients.TransferError as error:
        raise WeightsUnavailableError(_format_failure(source, path, str(error))) from None
    except InputError as error:
        partial_path.unlink(missing_ok=True)
        raise InputError(_format_failure(source, path, str(error))) from None
    partial_path.replace(path)


def _link_or_copy(source_path: Path, target_path: Path) -> None:
    """Keep the weights directory complete by itself, for hosts that share only that directory."""
    target_path.unlink(missing_ok=True)
    try:
        target_path.hardlink_to(source_path)
    except OSError:  # They are on different file systems.
        shutil.copyfile(source_path, target_path)
