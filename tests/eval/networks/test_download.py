"""Downloads, against a test server on loopback that also acts as the Hugging Face Hub."""

import concurrent.futures
import errno
import hashlib
import http.server
import socket
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from huggingface_hub import constants as hub_constants

from eval import load_dinov2
from eval.networks import download_clients
from eval.networks.download import WeightSource, WeightsUnavailableError, fetch_weights
from eval.networks.pretrained import read_state
from gan_core import InputError
from tests.support.pretrained import load_pretrained_or_skip

# The hub's client discards an incomplete block, so the tests lower its block size to this.
PART_SIZE = 2**16
BODY = hashlib.shake_128(b"weights").digest(8 * PART_SIZE)
SHA256 = hashlib.sha256(BODY).hexdigest()
HUB_SOURCE = WeightSource.from_hub("owner/network", SHA256)


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `BODY`. Each GET request consumes one of `server.faults`, while there are any."""

    def do_HEAD(self):
        self.send_response(self.server.head_statuses.pop(0) if self.server.head_statuses else 200)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", SHA256)
        self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()

    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.server.offsets.append(offset)
        self.server.authorization = self.headers.get("Authorization")
        if isinstance(fault, int) or offset >= len(BODY):
            self.send_error(fault or 416)
            return
        offset = offset if self.server.supports_ranges else 0
        body = BODY[offset:]
        self.send_response(206 if offset else 200)
        if offset:
            self.send_header("Content-Range", f"bytes {offset}-{len(BODY) - 1}/{len(BODY)}")
        if fault != "unsized":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if fault in ("disconnect", "stall", "unsized"):
            body = body[:PART_SIZE]
        self.wfile.write(body[::-1] if fault == "corrupt" else body)
        if fault == "stall":
            self.rfile.read()  # Returns when the client times out and closes the connection.

    def log_message(self, *_):
        pass


def set_hub_endpoint(monkeypatch, url):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(hub_constants, "ENDPOINT", url)
    monkeypatch.setattr(hub_constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def weights_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GAN_CONTROLS_WEIGHTS", str(tmp_path / "weights"))
    (tmp_path / "weights").mkdir()
    return tmp_path / "weights"


@pytest.fixture
def server(tmp_path, monkeypatch, weights_directory):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub_constants, "DOWNLOAD_CHUNK_SIZE", PART_SIZE)
    monkeypatch.setattr(download_clients, "BACKOFF_SECONDS", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.head_statuses, server.offsets = [], [], []
        server.supports_ranges = True
        url = f"http://127.0.0.1:{server.server_port}"
        server.source = WeightSource.from_url(f"{url}/w.pth", SHA256[:8])
        set_hub_endpoint(monkeypatch, url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def list_files(directory):
    return [path.name for path in directory.iterdir() if path.suffix != ".lock"]


def test_fetch_weights_downloads_once_with_progress_bar(server, weights_directory, capsys):
    expected = (weights_directory / "w.pth", SHA256)
    assert (
        fetch_weights(server.source, Path.stat)
        == fetch_weights(server.source, Path.stat)
        == expected
    )
    assert (list_files(weights_directory), server.offsets) == (["w.pth"], [0])
    assert "Fetching w.pth" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("faults", "expected_parts"),
    [
        ([503, 429], [0, 0, 0]),
        (["stall"], [0, 1]),
        (["disconnect", 502], [0, 1, 1]),
        (["disconnect"] * 7, range(8)),  # More than MAX_RETRIES, but each attempt makes progress.
    ],
)
def test_fetch_weights_retries_from_last_received_byte(server, monkeypatch, faults, expected_parts):
    if "stall" in faults:
        monkeypatch.setattr(download_clients, "READ_TIMEOUT_SECONDS", 1)
    server.faults += faults
    assert fetch_weights(server.source, Path.stat)[0].read_bytes() == BODY
    assert server.offsets == [part * PART_SIZE for part in expected_parts]


def test_fetch_weights_restarts_when_server_ignores_range(server):
    server.faults, server.supports_ranges = ["disconnect"], False
    assert fetch_weights(server.source, Path.stat)[0].read_bytes() == BODY


@pytest.mark.parametrize("size", [1000, len(BODY)])
def test_fetch_weights_resumes_partial_file_of_killed_process(server, weights_directory, size):
    (weights_directory / ".partial.w.pth").write_bytes(BODY[:size])
    assert fetch_weights(server.source, Path.stat)[0].read_bytes() == BODY
    assert (list_files(weights_directory), server.offsets) == (["w.pth"], [size])


@pytest.mark.parametrize(
    ("faults", "cause"),
    [([404], "answered 404"), ([503] * 5, "answered 503"), (["disconnect"] * 5, "keeps failing")],
)
def test_fetch_weights_raises_unavailable_with_manual_instructions(
    server, weights_directory, faults, cause
):
    server.faults, server.supports_ranges = list(faults), False
    path = weights_directory / "w.pth"
    with pytest.raises(WeightsUnavailableError, match=rf"(?s){cause}.*{server.source.url}.*{path}"):
        fetch_weights(server.source, Path.stat)
    assert len(server.offsets) == len(faults) and not path.exists()
    assert fetch_weights(server.source, Path.stat) == (path, SHA256)


@pytest.mark.parametrize(
    ("is_on_hub", "fault"), [(False, "corrupt"), (False, "unsized"), (True, "corrupt")]
)
def test_fetch_weights_rejects_wrong_checksum_without_skipping_tests(
    server, weights_directory, is_on_hub, fault
):
    server.faults = [fault]
    source = HUB_SOURCE if is_on_hub else server.source
    # A skip is not an InputError, and would otherwise pass through `raises` unnoticed.
    with pytest.raises((InputError, pytest.skip.Exception), match="checksum") as raised:
        load_pretrained_or_skip(lambda: fetch_weights(source, Path.stat))
    assert raised.type is InputError
    assert list_files(weights_directory) == []


def test_fetch_weights_rejects_unreadable_file_without_checksum(server, weights_directory):
    with pytest.raises(InputError, match=r"not a \.pth or \.safetensors") as raised:
        fetch_weights(WeightSource.from_url(server.source.url), read_state)
    assert (raised.type, list_files(weights_directory)) == (InputError, [])


def test_fetch_weights_rejects_download_over_size_limit(server, weights_directory, monkeypatch):
    monkeypatch.setattr(download_clients, "MAX_BYTES", PART_SIZE)
    with pytest.raises(InputError, match=r"it is over \d+ GiB"):
        fetch_weights(server.source, Path.stat)
    assert list_files(weights_directory) == []


def test_fetch_weights_names_and_keeps_wrong_file_in_weights_directory(server, weights_directory):
    (weights_directory / "w.pth").write_text("mine")
    with pytest.raises(InputError, match=r"w\.pth has the wrong checksum"):
        fetch_weights(server.source, Path.stat)
    assert (weights_directory / "w.pth").read_text() == "mine"


def test_fetch_weights_shares_one_download_between_concurrent_callers(server):
    def check_slowly(_path):
        time.sleep(0.3)

    source = WeightSource.from_url(server.source.url)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(fetch_weights, [source] * 2, [check_slowly] * 2))
    assert ([digest for _, digest in results], server.offsets) == ([SHA256] * 2, [0])


def test_fetch_weights_sends_token_only_to_hub(server):
    fetch_weights(HUB_SOURCE, Path.stat)
    assert server.authorization == "Bearer hf_test"
    fetch_weights(server.source, Path.stat)
    assert server.authorization is None


def test_fetch_weights_retries_and_resumes_hub_download(server):
    server.head_statuses, server.faults = [503, 503], ["disconnect"]
    assert fetch_weights(HUB_SOURCE, Path.stat)[0].read_bytes() == BODY
    assert server.offsets == [0, PART_SIZE]


def test_fetch_weights_accepts_very_long_hub_timeouts(server, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(hub_constants, name, 10**9)
    assert fetch_weights(HUB_SOURCE, Path.stat)[1] == SHA256


@pytest.mark.parametrize("can_link", [True, False])
def test_fetch_weights_reuses_hub_cache_offline(server, monkeypatch, can_link):
    path, _ = fetch_weights(HUB_SOURCE, Path.stat)
    path.unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if not can_link:
        monkeypatch.setattr(Path, "hardlink_to", mock.Mock(side_effect=OSError(errno.EXDEV, "")))
    assert fetch_weights(HUB_SOURCE, Path.stat) == (path, SHA256)
    assert (server.offsets, path.stat().st_nlink) == ([0], 2 if can_link else 1)


def test_fetch_weights_uses_hub_file_in_weights_directory_without_requests(
    server, weights_directory
):
    path = weights_directory / "network.safetensors"
    path.write_bytes(BODY)
    assert (fetch_weights(HUB_SOURCE, Path.stat), server.offsets) == ((path, SHA256), [])


def test_fetch_weights_fails_without_backoff_when_host_is_unreachable(server, monkeypatch):
    monkeypatch.setattr(download_clients, "BACKOFF_SECONDS", 1)
    sleep = mock.Mock()
    monkeypatch.setattr(time, "sleep", sleep)
    with socket.socket() as closed:  # Bound, so that it is ours, but not listening.
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        set_hub_endpoint(monkeypatch, url)
        with pytest.raises(
            WeightsUnavailableError, match=r"(?s)huggingface\.co/facebook/dinov2-small.*save"
        ):
            load_dinov2()
        with pytest.raises(WeightsUnavailableError, match=r"(?s)ConnectionError.*save it as"):
            fetch_weights(WeightSource.from_url(f"{url}/w.pth"), Path.stat)
    sleep.assert_not_called()


def test_fetch_weights_sends_no_request_when_offline(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for source in (HUB_SOURCE, server.source):
        with pytest.raises(WeightsUnavailableError, match="HF_HUB_OFFLINE is set"):
            fetch_weights(source, Path.stat)
    assert server.offsets == []


def test_fetch_weights_never_requests_manual_source(server, weights_directory):
    source = WeightSource(server.source.url, "w.pth", "", is_manual=True)
    with pytest.raises(WeightsUnavailableError, match=r"(?s)no direct download link.*save it as"):
        fetch_weights(source, Path.stat)
    (weights_directory / "w.pth").write_bytes(BODY)
    assert (fetch_weights(source, Path.stat)[1], server.offsets) == (SHA256, [])
