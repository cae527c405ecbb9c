"""End-to-end tests of the commands, as users run them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import giraffe_hd_jax
from launch import __main__ as listing
from launch import data, export, main
from launch.cli import command
from tests.launch.runs import DEMO, read_metrics
from tests.support.images import FIXTURES, read_clean_image
from tests.support.processes import ROOT, start_process, wait_for_output

STORED_FORMAT_DIRECTORY = FIXTURES / "formats" / "1"
DATA_FLAG = f"--config.data.path={FIXTURES / 'photos'}"


def run_python(directory, *arguments, **environment):
    """Run Python in `directory`, independent of the checkout and without the tests' XLA flags."""
    return wait_for_output(
        start_process(*arguments, cwd=directory, **{"XLA_FLAGS": ""} | environment)
    )


def train_demo(total_images, *flags):
    flags = ("-m", "launch.main", *DEMO, f"--config.total_images={total_images}", *flags)
    return run_python(Path.cwd(), *flags)


@pytest.mark.long
def test_main_trains_demo_and_dry_run_only_reports(tmp_path):
    assert "runs/demo/turntable.gif" in train_demo(16)
    assert Image.open(tmp_path / "runs/demo/turntable.gif").n_frames > 1
    assert Image.open(tmp_path / "runs/demo/samples/00000002.png").size == (16 * 32, 4 * 32)
    report = train_demo(32, "--workdir=dry", "--dry_run")
    assert "Steps: 4 of 8 images" in report and "Memory per device" in report
    assert not (tmp_path / "dry").exists()


@pytest.mark.long
def test_main_resumes_demo_exactly(tmp_path):
    train_demo(16)
    assert "Resuming at step 2" in train_demo(32)
    train_demo(32, "--workdir=uninterrupted")
    expected = read_metrics(tmp_path / "uninterrupted")
    assert len(expected) == 4 and read_metrics(tmp_path / "runs/demo") == expected


@pytest.mark.parametrize("name", listing.COMMANDS)
def test_main_help_has_example_and_command_is_listed(tmp_path, name):
    assert f"  python -m launch.{name} " in run_python(tmp_path, "-m", f"launch.{name}", "--help")
    assert f"launch.{name}" in run_python(tmp_path, "-m", "launch")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=configs/ffhq.py"], "ffhq needs FFHQ.*\n.*--config.data.path"),
        (["--config=configs/fhq.py"], "Did you mean configs/ffhq.py"),
        (["--config=configs/ffhq.py:smal"], "Did you mean small"),
        (["--config=configs/demo.py:small"], "has no variants"),
        ([*DEMO, "--config.bach_size=8"], "Did you mean batch_size"),
        ([*DEMO, "--config.learning_rate=1"], "Did you mean training.learning_rate"),
        ([*DEMO, "--batch_size=8"], "--batch_size=8 is not a flag"),
        ([*DEMO, "--config.batch_size=6"], "batch_size=6 .* such as 8"),
        ([*DEMO, "--config.batch_size=0"], "batch_size=0 must be at least 1"),
        ([*DEMO, "--config.batch_size=many"], "batch_size=many must be a value like 8"),
        ([*DEMO, "--config.image_size=100"], "image_size=100 is not supported"),
        ([*DEMO, "--config.image_size=1024"], "generator.channels=.* needs 7 values"),
        ([*DEMO, "--config.precision=float16"], "Did you mean bfloat16"),
        ([*DEMO, "--config.prior.rotation=5"], "must be a tuple"),
        ([*DEMO, "--config.prior.rotation=(9,1)"], r"must be \(lowest, highest\)"),
        ([*DEMO, "--config.data.path=nowhere"], "nowhere does not exist"),
        ([*DEMO, f"--config.data.path={ROOT / 'launch'}"], "contains no images"),
        ([*DEMO, f"--config.data.path={FIXTURES / 'broken'}"], "truncated.jpg.*\n.*zero_bytes.jpg"),
        ([*DEMO, DATA_FLAG, f"--workdir={FIXTURES / 'photos/run'}"], "is inside the dataset"),
        ([*DEMO, "--config.generator.mapping_layers=1e9"], "must be at most 100"),
        (
            [*DEMO, DATA_FLAG, f"--workdir={STORED_FORMAT_DIRECTORY / 'run'}"],
            "contains a run with a different config",
        ),
    ],
)
def test_main_rejects_invalid_flags_before_creating_files(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=f"^Error: (.|\n)*{message}"):
        command.run(lambda: main.main(flags))
    assert not list(tmp_path.iterdir())


def test_data_main_reports_statistics_and_writes_preview(capsys):
    data.main([str(FIXTURES / "photos.zip"), "--size=64", "--encoding=png", "--out=a.png"])
    report = capsys.readouterr().out
    assert "20 images" in report and "64×64 (18)" in report and "center square: 2" in report
    np.testing.assert_array_equal(np.asarray(Image.open("a.png"))[:64, :64], read_clean_image())
    data.main([str(FIXTURES / "broken"), "--skip_broken"])
    report = capsys.readouterr().out
    assert "1 image in" in report and "truncated.jpg" in report and "zero_bytes.jpg" in report


def test_export_main_replaces_file_only_with_overwrite():
    flags = [f"--model={STORED_FORMAT_DIRECTORY / 'run'}", "--out=a.safetensors"]
    Path("a.safetensors").write_text("old")
    with pytest.raises(ValueError, match="Add --overwrite"):
        export.main(flags)
    export.main([*flags, "--overwrite"])
    assert giraffe_hd_jax.load("a.safetensors").step == 2
