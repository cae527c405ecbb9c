"""Tests of gs:// paths, with the real clients against a local fake of Cloud Storage."""

import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import ctrl_sis_jax
import giraffe_hd_jax
from ctrl_sis_jax.data.synthetic import get_synthetic_dataset
from gan_core import read_photos
from gan_core.checkpoint import lock
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.config.schema import DataConfig, SegmentationDataConfig
from gan_core.data.datasets import image_dataset
from gan_core.data.datasets.segmentation_dataset import SegmentationFiles
from gan_core.data.images import decoding, file_sources
from gan_core.data.images.scan import DatasetScanner
from gan_core.runtime.fingerprints import UNREADABLE, get_file_digests
from gan_core.storage import gcs
from gan_core.storage.paths import as_path, fetch_to_local
from gan_core.training.evaluation import CheckpointEvaluator
from launch import edit, main, render, tpu
from tests.support import fake_storage
from tests.support.images import FIXTURES, create_noise_images, encode_png, write_image_directory
from tests.support.summing import read_logged_metric, read_saved_total_and_step, train

FORMAT_FIXTURES = FIXTURES / "formats" / "1"


@pytest.fixture(scope="module")
def objects():
    with fake_storage.serve_bucket() as (objects, variables), pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setattr("fsspec.config.conf", {"gs": {"token": "anon"}})
        patch.setattr(lock, "RENEWAL_SECONDS", 0.2)
        yield objects


def upload_path(objects, name, path):
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    for file in files:
        objects[f"{name}/{file.relative_to(path)}".removesuffix("/.")] = (1, file.read_bytes())
    return f"gs://bucket/{name}"


@pytest.mark.parametrize("name", ["photos", "photos.zip"])
def test_read_photos_from_bucket_matches_local_files(objects, name):
    url = upload_path(objects, name, FIXTURES / name)
    np.testing.assert_array_equal(read_photos(url, 16), read_photos(FIXTURES / name, 16))


def test_prepare_reads_class_list_and_changed_label_map_from_bucket(objects):
    objects["set/classes.txt"] = (1, b"sky\nroad\n")
    objects["set/images/a.png"] = (1, encode_png(create_noise_images(1)[0]))
    for generation, value in enumerate([0, 1]):
        objects["set/labels/a.png"] = (generation, encode_png(np.full((32, 32), value, np.uint8)))
        dataset = SegmentationFiles(SegmentationDataConfig("gs://bucket/set")).prepare((32, 32))
        assert dataset.classes.names == ("sky", "road") and dataset.pixels == {value: 1024}


def test_train_in_bucket_resumes_keeps_best_and_skips_corrupt_checkpoints(objects, tmp_path):
    image_directory = write_image_directory(tmp_path / "photos", create_noise_images(4, 8, 8))
    url, run = upload_path(objects, "few", image_directory), as_path("gs://bucket/run")
    evaluator = CheckpointEvaluator(
        lambda model: {
            "distance": abs(float(model["total"]) / create_noise_images(4, 8, 8).sum() - 2)
        },
        {},
    )
    train(run, url, steps=6, evaluator=evaluator)
    objects["run/checkpoints/7/default/_METADATA"] = (1, b"An interrupted save")
    for name in [key for key in objects if key.startswith("run/checkpoints/6/") and "/d/" in key]:
        objects[name] = (1, b"")
    train(run, url, steps=8)
    train(tmp_path / "uninterrupted", image_directory, steps=8)
    assert (
        read_saved_total_and_step(run) == read_saved_total_and_step(tmp_path / "uninterrupted")
        and read_saved_total_and_step(run / "best")[1] == 4
    )
    assert read_logged_metric(run, "walk") == read_logged_metric(tmp_path / "uninterrupted", "walk")
    assert {key.split("/")[1] for key in objects if key.startswith("run/")} == {
        *("best", "checkpoints", "config.json", "damaged_6_1", "metrics.jsonl", "parameters.txt"),
        *("samples", "scores.jsonl", "tensorboard"),
    }
    assert {key.split("/")[2] for key in objects if key.startswith("run/checkpoints/")} == {
        "4",
        "8",
    }
    assert json.loads(objects["run/config.json"][1])["settings"]["data"]["path"] == url


def test_acquire_lock_rejects_active_lease_and_replaces_expired_lease(objects):
    directory = as_path("gs://bucket/leased")
    with (
        lock.acquire_lock(directory),
        pytest.raises(ValueError, match="Another process is training"),
    ):
        lock.acquire_lock(directory).__enter__()
    objects["leased/.lock"] = (1, b"lease of a preempted machine")
    with lock.acquire_lock(directory) as verify_lock:
        verify_lock()
        objects["leased/.lock"] = (2, b"lease of another process")
        with pytest.raises(ValueError, match="Another process is training"):
            verify_lock()


def test_export_and_load_round_trip_through_bucket(objects):
    model = giraffe_hd_jax.load(FORMAT_FIXTURES / "run")
    model.export("gs://bucket/out/a.safetensors")
    reloaded = giraffe_hd_jax.load("gs://bucket/out/a.safetensors")
    jax.tree.map(np.testing.assert_array_equal, reloaded.variables, model.variables)


def test_get_file_digests_follows_object_content_not_generation(objects):
    def get_digests(*names):
        return get_file_digests([as_path(f"gs://bucket/digests/{name}") for name in names])

    objects.update(
        {"digests/a": (1, b"same"), "digests/b": (2, b"same"), "digests/c": (1, b"diff")}
    )
    first, second, third, missing = get_digests("a", "b", "c", "missing")
    assert first == second == get_digests("a")[0] != third
    assert missing == get_digests("missing")[0] == UNREADABLE


def test_fetch_to_local_refetches_changed_object_and_truncated_copy(objects):
    for content in (b"first", b"other", b"other"):
        objects["fetched.pt"] = (1, content)
        copy = fetch_to_local("gs://bucket/fetched.pt")
        assert copy.read_bytes() == content
        copy.write_bytes(content[:2])


def test_read_photos_reports_invalid_bucket_missing_path_and_lmdb(objects):
    with pytest.raises(ValueError, match="gs://buckit cannot be listed"):
        read_photos("gs://buckit/photos")
    with pytest.raises(ValueError, match="gs://bucket/none does not exist"):
        read_photos("gs://bucket/none")
    objects["lsun/data.mdb"] = (1, b"")
    with pytest.raises(ValueError, match="must be on a local disk"):
        read_photos("gs://bucket/lsun")


@pytest.mark.long
def test_main_edit_and_render_read_and_write_bucket(objects):
    input_paths = {"generator": ctrl_sis_jax.DEMO, "data.path": get_synthetic_dataset(8, (64, 64))}
    flags = [
        f"--config.{name}={upload_path(objects, path.name, path)}"
        for name, path in input_paths.items()
    ]
    flags += [
        "--config=configs/ctrl_sis.py:demo",
        "--config.method=sefa",
        "--workdir=gs://bucket/sefa",
    ]
    for _ in range(2):
        main.main(flags)
    edit.main(["--model=gs://bucket/sefa", "--edit=sky:1", "--out=gs://bucket/edits/"])
    render.main(
        [
            f"--model={giraffe_hd_jax.DEMO}",
            "--count=1",
            "--control=rotation",
            "--out=gs://bucket/a.gif",
        ]
    )
    assert objects["a.gif"][1].startswith(b"GIF") and "sefa/samples/00000001.png" in objects
    assert read_photos("gs://bucket/edits").std() > 10


@pytest.fixture
def prepare_on_new_machine(objects, tmp_path, monkeypatch):
    """Return a function that prepares gs://bucket/source with an empty local cache.

    It returns the images, and whether any source file was decoded.
    """
    for name in [key for key in objects if key.startswith(("cache/", "source/"))]:
        del objects[name]
    url = upload_path(
        objects, "source", write_image_directory(tmp_path / "source", create_noise_images(3, 8, 8))
    )
    monkeypatch.setenv("GAN_CONTROLS_BUCKET_CACHE", "gs://bucket/cache")
    machine_indices = itertools.count()

    def prepare():
        monkeypatch.setenv("GAN_CONTROLS_CACHE", str(tmp_path / f"{next(machine_indices)}"))
        with mock.patch.object(decoding, "decode_image", wraps=decoding.decode_image) as decode:
            records = image_dataset.prepare_dataset(DataConfig(url, encoding="png"), 8).records
        return np.stack([record["image"] for record in records]), decode.called

    return prepare


def test_prepare_dataset_reuses_bucket_cache_until_source_changes(objects, prepare_on_new_machine):
    expected = np.array(create_noise_images(3, 8, 8))
    for should_decode in (True, False):
        snapshot = dict(objects)
        images, was_decoded = prepare_on_new_machine()
        np.testing.assert_array_equal(images, expected)
        assert was_decoded == should_decode == (objects != snapshot)
    expected[0] = 255 - expected[0]
    objects[min(key for key in objects if key.startswith("source/"))] = (2, encode_png(expected[0]))
    np.testing.assert_array_equal(prepare_on_new_machine()[0], expected)


@pytest.mark.parametrize("pattern", ["manifest.json", "array_record"])
@pytest.mark.parametrize("is_missing", [True, False])
def test_prepare_dataset_replaces_incomplete_entry(
    objects, prepare_on_new_machine, pattern, is_missing
):
    prepare_on_new_machine()
    (name,) = (key for key in objects if key.startswith("cache/") and pattern in key)
    generation, content = objects.pop(name)
    if not is_missing:
        objects[name] = (generation, content[::-1])
    for should_decode in (True, False):
        images, was_decoded = prepare_on_new_machine()
        np.testing.assert_array_equal(images, create_noise_images(3, 8, 8))
        assert was_decoded == should_decode


def test_prepare_dataset_continues_after_failed_upload(objects, prepare_on_new_machine, capsys):
    with mock.patch.object(
        gcs.get_filesystem(), "put_file", side_effect=[None, OSError("Forbidden")]
    ):
        np.testing.assert_array_equal(prepare_on_new_machine()[0], create_noise_images(3, 8, 8))
    assert "failed (OSError: Forbidden)" in capsys.readouterr().out
    assert not any(name.startswith("cache/") for name in objects)


def test_prepare_dataset_rejects_local_bucket_cache(monkeypatch):
    monkeypatch.setenv("GAN_CONTROLS_BUCKET_CACHE", "cache")
    with pytest.raises(ValueError, match="GAN_CONTROLS_BUCKET_CACHE=cache must have the form gs:"):
        image_dataset.prepare_dataset(DataConfig(str(FIXTURES / "photos")), 8)


def test_zip_source_does_not_report_failed_download_as_corrupt_file(objects, tmp_path):
    images = write_image_directory(tmp_path / "images", create_noise_images(2))
    url = upload_path(objects, "images.zip", Path(shutil.make_archive("images", "zip", images)))
    tree = file_sources.open_tree(as_path(url))
    source = tree.to_source(tree.get_image_names())
    with (
        mock.patch("gcsfs.core.GCSFile.read", side_effect=OSError("Service unavailable")),
        pytest.raises(ConnectionError, match=r"gs://bucket/images\.zip failed .*unavailable"),
    ):
        list(DatasetScanner().load_images(source, np.asarray))


def test_default_cache_is_ignored_by_run_directory_and_dataset(objects, tmp_path, monkeypatch):
    """The default cache is inside --workdir or data.path when one of them is a bucket's root."""
    monkeypatch.setenv("GAN_CONTROLS_BUCKET_CACHE", f"gs://bucket/root/{tpu.DEFAULT_CACHE_NAME}")
    image_dataset.prepare_dataset(
        DataConfig(str(write_image_directory(tmp_path / "images", create_noise_images(2)))), 8
    )
    assert any(name.startswith("root/") for name in objects)
    RunDirectory(as_path("gs://bucket/root")).check_directory("giraffe_hd")
    objects["root/a.png"] = (1, encode_png(create_noise_images(1)[0]))
    np.testing.assert_array_equal(read_photos("gs://bucket/root", 32), create_noise_images(1))
