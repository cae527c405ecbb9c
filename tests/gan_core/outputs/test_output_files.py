"""Markers and manifests. tests/launch/test_outputs.py runs the commands that use them."""

import json
import os
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from gan_core import media
from gan_core.outputs import output_files
from gan_core.outputs.output_directories import OutputDirectory
from gan_core.storage import markers, paths
from tests.gan_core.storage.test_gcs import objects  # noqa: F401
from tests.support.images import create_noise_images


def write_outputs(directory, texts):
    with directory.stage(list(texts)) as staging:
        for name, text in texts.items():
            (staging / name).write_text(text)


def read_outputs(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_text()
        for path in directory.rglob("*.txt")
    }


def test_has_valid_marker_rejects_edited_png_that_keeps_its_metadata():
    path = Path("a.png")
    media.write_image(path, create_noise_images(1)[0])
    assert markers.has_valid_marker(path)
    with Image.open(path) as image:
        image.verify()  # It checks every chunk's CRC.
    with Image.open(path) as image:
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("Comment", image.text["Comment"])
        image.resize((1, 1)).save("b.png", pnginfo=metadata)
    assert b"gan-controls sha256:" in Path("b.png").read_bytes()
    assert not markers.has_valid_marker(Path("b.png"))


def test_write_report_adds_only_one_key():
    output_files.write_report(Path("a.json"), {"scores": {"fid": 1.5}})
    document = json.loads(Path("a.json").read_text())
    assert document.pop("written_by").startswith("gan-controls")
    assert document == {"scores": {"fid": 1.5}}


@pytest.mark.parametrize("create", [Path.touch, os.mkfifo, lambda path: path.symlink_to("missing")])
def test_check_output_file_rejects_empty_file_pipe_and_dangling_link(create):
    create(Path("a.png"))
    with pytest.raises(ValueError, match="Add --overwrite"):
        output_files.check_output_file("a.png", (".png",), overwrite=False)


def test_stage_keeps_edited_file_that_is_no_longer_written():
    directory = OutputDirectory(Path("out"), "test", overwrite=True)
    write_outputs(directory, {"a.txt": "1", "b.txt": "1", "day 2/c.txt": "1"})
    Path("out/b.txt").write_text("edited")
    write_outputs(directory, {"a.txt": "2"})
    assert read_outputs(Path("out")) == {"a.txt": "2", "b.txt": "edited"}


def test_stage_keeps_file_created_during_staging():
    directory = OutputDirectory(Path("out"), "test", overwrite=True)
    with pytest.raises(ValueError, match=r"a\.txt exists"), directory.stage(["a.txt"]) as staging:
        (staging / "a.txt").write_text("ours")
        Path("out/a.txt").write_text("the user's")
    assert read_outputs(Path("out")) == {"a.txt": "the user's"}


def test_stage_removes_new_directory_after_interrupt():
    with pytest.raises(KeyboardInterrupt), OutputDirectory(Path("out"), "test").stage(["a.txt"]):
        raise KeyboardInterrupt
    assert not Path("out").exists()


def test_stage_completes_interrupted_commit(monkeypatch):
    directory = OutputDirectory(Path("out"), "test", overwrite=True)
    write_outputs(directory, {"a.txt": "1", "b.txt": "1", "c.txt": "1"})
    move_file = paths.move_file

    def move_or_fail(source, target):
        if target.name == "b.txt":
            raise OSError("I/O error")
        move_file(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="I/O error"):
        patch.setattr(paths, "move_file", move_or_fail)
        write_outputs(directory, {"a.txt": "2", "b.txt": "2"})
    write_outputs(directory, {"b.txt": "3"})
    assert read_outputs(Path("out")) == {"b.txt": "3"}


def test_stage_ignores_manifest_entry_outside_directory():
    directory = OutputDirectory(Path("out"), "test", overwrite=True)
    write_outputs(directory, {"a.txt": "1"})
    Path("out/a.txt").rename("a.txt")
    manifest = Path("out/.gan-controls-test.jsonl")
    manifest.write_text(manifest.read_text().replace("a.txt", "../a.txt"))
    write_outputs(directory, {"b.txt": "2"})
    assert Path("a.txt").exists()


@pytest.mark.parametrize("text", ["", "[1]", '{"request_key": null}\n{"name": 1}', "{"])
def test_check_names_corrupt_manifest(text):
    Path(".gan-controls-test.jsonl").write_text(text)
    with pytest.raises(ValueError, match=r"test\.jsonl is corrupt"):
        OutputDirectory(Path(), "test").check(["a.txt"])


def test_stage_replaces_only_listed_objects_in_bucket(objects):  # noqa: F811
    objects["set/mine.txt"] = (0, b"the user's")
    directory = OutputDirectory(paths.as_path("gs://bucket/set"), "test", overwrite=True)
    write_outputs(directory, {"a.txt": "1", "b/c.txt": "1"})
    write_outputs(directory, {"a.txt": "2"})
    with pytest.raises(ValueError, match=r"mine\.txt exists"):
        directory.check(["mine.txt"])
    actual = {name: content for name, (_, content) in objects.items() if name.endswith(".txt")}
    assert actual == {"set/mine.txt": b"the user's", "set/a.txt": b"2"}


def test_check_output_file_reads_marker_in_bucket(objects):  # noqa: F811
    url = "gs://bucket/a.png"
    media.write_image(paths.as_path(url), create_noise_images(1)[0])
    assert str(output_files.check_output_file(url, (".png",), overwrite=False)) == url
    objects["a.png"] = (0, b"x" + objects["a.png"][1][1:])
    with pytest.raises(ValueError, match="Add --overwrite"):
        output_files.check_output_file(url, (".png",), overwrite=False)
