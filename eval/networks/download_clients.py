"""Network transfers that retry and resume: from the Hugging Face Hub, and from a plain URL."""

import os
import time
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
import requests
from huggingface_hub import constants as hub_constants
from huggingface_hub.errors import HfHubHTTPError, XetDownloadError
from huggingface_hub.utils import httpx
from requests.adapters import HTTPAdapter, Retry

from gan_core.errors import require
from gan_core.runtime.progress import create_progress_bar

CONNECT_TIMEOUT_SECONDS = 4
READ_TIMEOUT_SECONDS = 10.0
BACKOFF_SECONDS = 0.5
MAX_RETRIES = 4
MAX_BYTES = 2**31
_BLOCK_BYTES = 2**16
_MAX_HUB_TIMEOUT_SECONDS = 24 * 60 * 60


class TransferError(Exception):
    """The host is unreachable, or did not deliver the file. The message is the cause."""


def _check_online() -> None:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise TransferError("HF_HUB_OFFLINE is set")


def download_hub_file(repository: str, filename: str) -> Path:
    """Return the file's path in the Hugging Face cache, and download it if it is not there.

    Raises:
        TransferError: It is not cached, and the download failed or `HF_HUB_OFFLINE` is set.
    """
    cached_path = huggingface_hub.try_to_load_from_cache(repository, filename)
    if isinstance(cached_path, str):
        return Path(cached_path)
    _check_online()
    _configure_hub_client()
    try:
        _check_hub_reachable(huggingface_hub.hf_hub_url(repository, filename))
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except (httpx.HTTPError, XetDownloadError, OSError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise TransferError(f"{type(error).__name__}: {first_line}") from error


def _configure_hub_client() -> None:
    hub_constants.HF_HUB_DISABLE_TELEMETRY = True
    # The client raises OverflowError for a timeout of over 2**31 milliseconds.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(hub_constants, name, min(getattr(hub_constants, name), _MAX_HUB_TIMEOUT_SECONDS))


def _check_hub_reachable(url: str) -> None:
    """Raise at once without a network, where `hf_hub_download` retries for up to six minutes."""
    try:
        huggingface_hub.get_hf_file_metadata(url, timeout=hub_constants.HF_HUB_ETAG_TIMEOUT)
    except (HfHubHTTPError, httpx.ReadError, httpx.ReadTimeout, httpx.RemoteProtocolError):
        return  # The connection was accepted, so the download's own retries apply.


def download_url(url: str, partial_path: Path, description: str) -> None:
    """Download `url` into `partial_path`, continuing after the bytes that it already contains.

    Args:
        url: An HTTP or HTTPS URL.
        partial_path: Is kept after a `TransferError`, so that a later call can resume.
        description: The label of the progress bar.

    Raises:
        TransferError: The retries are exhausted, or `HF_HUB_OFFLINE` is set.
        InputError: The file is larger than `MAX_BYTES`.
    """
    _check_online()
    retry = Retry(
        total=MAX_RETRIES,
        connect=1,  # Without a network, fail within seconds.
        read=1,
        backoff_factor=BACKOFF_SECONDS,
        status_forcelist=(408, 429, 500, 502, 503, 504),
        raise_on_status=False,
        respect_retry_after_header=False,  # It can ask for hours.
    )
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        # Retry only covers a request up to its response headers. This loop covers the body.
        largest_size, stall_count = _get_size(partial_path), 0
        while not _download_remainder(session, url, partial_path, description):
            size = _get_size(partial_path)
            stall_count = 0 if size > largest_size else stall_count + 1
            largest_size = max(largest_size, size)
            if stall_count >= MAX_RETRIES:
                raise TransferError(f"the connection keeps failing after {size:,} bytes")
            time.sleep(BACKOFF_SECONDS * 2**stall_count)


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _download_remainder(
    session: requests.Session, url: str, partial_path: Path, description: str
) -> bool:
    """Request the bytes that `partial_path` lacks. Return False if the body was interrupted."""
    offset = _get_size(partial_path)
    headers = {"Accept-Encoding": "identity"}  # A range refers to the encoded bytes.
    if offset:
        headers["Range"] = f"bytes={offset}-"
    timeout = (CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
    try:
        response = session.get(url, headers=headers, stream=True, timeout=timeout)
    except requests.RequestException as error:
        raise TransferError(type(error).__name__) from error
    with response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return True  # No bytes remain.
        if not response.ok:
            raise TransferError(f"the server answered {response.status_code}")
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0  # The server ignored the range.
        body_size = int(response.headers.get("Content-Length", 0))
        total = offset + body_size if body_size else None
        bar = create_progress_bar(
            desc=description, initial=offset, total=total, unit="B", unit_scale=True, delay=0
        )
        with partial_path.open("ab" if offset else "wb") as file, bar:
            try:
                for block in response.iter_content(_BLOCK_BYTES):
                    bar.update(file.write(block))
                    require(file.tell() <= MAX_BYTES, f"it is over {MAX_BYTES >> 30} GiB")
            except requests.RequestException:
                return False
    return True
