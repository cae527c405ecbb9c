"""The local cache: content digests, eviction, rebuilding, and a full disk."""

import errno
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ctrl_sis_jax.data.synthetic import get_synthetic_dataset
from ctrl_sis_jax.evaluation.result_cache import ResultCache
from eval.features.cache import open_features
from eval.features.image_sets import GeneratedImageSet
from gan_core.config.schema import DataConfig
from gan_core.data.datasets import tfds_cache
from gan_core.data.datasets.image_dataset import prepare_dataset
from gan_core.data.images import decoding
from gan_core.errors import InputError
from gan_core.runtime import fingerprints
from gan_core.runtime.fingerprints import UNREADABLE, compute_tree_digest, get_file_digests
from gan_core.storage import cache
from tests.support.images import create_noise_images, write_image_directory

PINNING_PROGRAM = """
import pathlib, sys
from gan_core.storage import cache
cache.pin_entry(pathlib.Path(sys.argv[1]))
print("pinned", flush=True)
sys.stdin.read()
"""
requires_dev_full = pytest.mark.skipif(not Path("/dev/full").exists(), reason="Requires /dev/full.")


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("GAN_CONTROLS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GAN_CONTROLS_CACHE_GB", raising=False)
    return tmp_path / "cache"


def compute_sha256(content):
    return hashlib.sha256(content).hexdigest()


def test_get_file_digests_hashes_only_files_with_new_metadata(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_TIMESTAMP_RESOLUTION_NS", -(10**9))
    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_text(path.name)
    expected = [compute_sha256(b"a"), compute_sha256(b"b")]
    compute = mock.Mock(wraps=fingerprints.compute_file_digest)
    monkeypatch.setattr(fingerprints, "compute_file_digest", compute)
    assert get_file_digests(paths) == get_file_digests(paths) == expected
    assert compute.call_count == 2
    os.utime(paths[0], (0, 0))
    paths[0].chmod(0o600)
    assert get_file_digests(paths) == get_file_digests(paths) == expected
    assert compute.call_count == 3


def test_get_file_digests_detects_rewrite_with_identical_metadata(tmp_path):
    """A file system with coarse timestamps gives two quick writes the same metadata."""
    path = tmp_path / "a"
    path.write_bytes(b"old")
    frozen_stats, real_stat = {str(path): path.stat()}, os.stat
    with mock.patch(
        "os.stat", lambda name, **kwargs: frozen_stats.get(name) or real_stat(name, **kwargs)
    ):
        get_file_digests([path])
        path.write_bytes(b"new")
        assert get_file_digests([path]) == [compute_sha256(b"new")]


def test_get_file_digests_marks_missing_and_special_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert get_file_digests([tmp_path / "missing", tmp_path / "pipe", tmp_path]) == [UNREADABLE] * 3


def test_compute_tree_digest_depends_on_keys_shapes_dtypes_and_values():
    zeros = np.zeros((2, 3), np.float32)
    trees = [{"b": zeros}, *({"a": x} for x in (zeros, zeros.T, zeros.view(np.int32), zeros + 1))]
    assert len(set(map(compute_tree_digest, trees))) == 5
    assert compute_tree_digest({"b": np.asfortranarray(zeros)}) == compute_tree_digest(trees[0])


def write_entries(cache_root, count):
    """Return `count` dataset entries of 1,000 bytes, least recently used first."""
    entries = [cache_root / "datasets" / f"8-png-{9 - index:016x}" for index in range(count)]
    for index, entry in enumerate(entries):
        entry.mkdir(parents=True)
        (entry / "shard").write_bytes(bytes(1000))
        os.utime(entry, (index, index))
    return entries


@pytest.mark.parametrize(("limit", "remaining_count"), [("inf", 4), ("2.5e-6", 2), ("0", 1)])
def test_evict_entries_removes_least_recently_used(cache_root, monkeypatch, limit, remaining_count):
    entries = write_entries(cache_root, 4)
    monkeypatch.setenv("GAN_CONTROLS_CACHE_GB", limit)
    cache.evict_entries(cache_root)
    assert [entry for entry in entries if entry.exists()] == entries[-remaining_count:]


def test_evict_entries_keeps_foreign_files_and_weights(cache_root, monkeypatch):
    paths = [
        cache_root / name for name in ("datasets/ffhq/a.png", "features/a.f32", "weights/a.pth")
    ]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_bytes(b"content")
        os.utime(path.parent, (0, 0))
    entries = write_entries(cache_root, 3)
    monkeypatch.setenv("GAN_CONTROLS_CACHE_GB", "0")
    cache.evict_entries(cache_root)
    assert all(path.exists() for path in paths) and not entries[1].exists()


def test_evict_entries_keeps_entry_until_pinning_process_is_killed(cache_root, monkeypatch):
    pinned_elsewhere, pinned_here, unpinned, last_used = write_entries(cache_root, 4)
    monkeypatch.setenv("GAN_CONTROLS_CACHE_GB", "0")
    cache.pin_entry(pinned_here)
    command = [sys.executable, "-c", PINNING_PROGRAM, str(pinned_elsewhere)]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(cache.__file__).parents[2], **options) as process:
        assert process.stdout.readline() == b"pinned\n"
        assert pinned_elsewhere.stat().st_mtime > last_used.stat().st_mtime
        for entry in (pinned_elsewhere, pinned_here):
            os.utime(entry, (0, 0))
        cache.evict_entries(cache_root)
        assert pinned_elsewhere.exists() and not unpinned.exists()
        process.kill()
    cache.evict_entries(cache_root)
    assert set(last_used.parent.iterdir()) == {pinned_here, last_used}


@pytest.mark.parametrize("text", ["50GB", "-1", "nan"])
def test_get_limit_bytes_rejects_invalid_variable(tmp_path, monkeypatch, text):
    monkeypatch.setenv("GAN_CONTROLS_CACHE_GB", text)
    with pytest.raises(InputError, match=f"GAN_CONTROLS_CACHE_GB={text} must be a number"):
        cache.get_limit_bytes(tmp_path)


@pytest.mark.parametrize(("disk_bytes", "expected"), [(80e9, 20e9), (4e12, 100e9)])
def test_get_limit_bytes_defaults_to_fraction_of_disk(tmp_path, disk_bytes, expected):
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(total=disk_bytes)):
        assert cache.get_limit_bytes(tmp_path) == expected


@pytest.fixture
def prepare_images(tmp_path):
    directory = write_image_directory(tmp_path / "images", create_noise_images(3, 8, 8))
    return lambda: prepare_dataset(DataConfig(str(directory), encoding="png"), 8)


def extract_features(*, keep):
    """Return the cached features of a network whose only feature is an image's pixel sum."""
    network = mock.Mock(width=1, protocol={}, prepare=np.sum, embed=np.float32)
    images = GeneratedImageSet(lambda: create_noise_images(3, 8, 8), {"count": 3})
    with open_features(images, [network], keep=keep) as (features,):
        return features[:, 0]


@pytest.mark.parametrize("keep", [True, False])
def test_open_features_persists_features_only_with_keep(cache_root, keep):
    for _ in range(2):
        np.testing.assert_array_equal(
            extract_features(keep=keep), create_noise_images(3, 8, 8).sum((1, 2, 3))
        )
        paths = list(cache_root.glob("features/*"))
        assert len(paths) == keep
        for path in paths:
            os.truncate(path, 4)


def test_evict_entries_recognizes_every_writers_entries(cache_root, prepare_images, monkeypatch):
    monkeypatch.setattr(fingerprints, "_TIMESTAMP_RESOLUTION_NS", -(10**9))
    prepare_images()
    get_synthetic_dataset(2, (8, 8))
    extract_features(keep=True)
    ResultCache("edit_scores", 1).add("a", [1])
    paths = {entry.path for entry in cache._list_entries(cache_root)}
    assert paths == set(cache_root.glob("*/*"))
    expected = {"datasets", "digests", "drawn", "edit_scores", "features"}
    assert {path.parent.name for path in paths} == expected


def test_prepare_dataset_evicts_older_datasets(cache_root, prepare_images, monkeypatch):
    entries = write_entries(cache_root, 2)
    monkeypatch.setenv("GAN_CONTROLS_CACHE_GB", "0")
    assert len(prepare_images()) == 3 and not any(entry.exists() for entry in entries)


CORRUPTIONS = {
    "missing": Path.unlink,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "same_size": lambda path: path.write_bytes(path.read_bytes()[::-1]),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_prepare_dataset_rebuilds_entry_with_any_corrupt_file(prepare_images, corruption):
    paths = list(prepare_images().directory.iterdir())
    assert any("array_record" in path.name for path in paths)
    for path in paths:
        CORRUPTIONS[corruption](path)
        for expected_count in (3, 0):
            with mock.patch.object(decoding, "decode_image", wraps=decoding.decode_image) as decode:
                images = [record["image"] for record in prepare_images().records]
            np.testing.assert_array_equal(images, create_noise_images(3, 8, 8))
            assert decode.call_count == expected_count


@requires_dev_full
@pytest.mark.parametrize("file_name", ["photos-train.array_record-00000", "dataset_info.json"])
def test_prepare_dataset_reports_full_disk_and_leaves_no_entry(
    cache_root, prepare_images, file_name
):
    write = tfds_cache.write_records

    def write_to_full_disk(directory, *arguments):
        (directory / file_name).symlink_to("/dev/full")
        write(directory, *arguments)

    message = f"cache in {cache_root} .*No space left.*GAN_CONTROLS_CACHE=DIRECTORY"
    with (
        mock.patch.object(tfds_cache, "write_records", write_to_full_disk),
        pytest.raises(InputError, match=message),
    ):
        prepare_images()
    assert not any(path.is_dir() for path in cache_root.glob("datasets/*"))
    assert len(prepare_images()) == 3


def test_translate_full_disk_passes_other_errors(tmp_path):
    with pytest.raises(PermissionError), cache.translate_full_disk(tmp_path):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def test_get_cached_archive_rebuilds_truncated_archive():
    path = get_synthetic_dataset(2, (8, 8))
    expected_size = path.stat().st_size
    os.truncate(path, expected_size // 2)
    assert get_synthetic_dataset(2, (8, 8)).stat().st_size == expected_size
