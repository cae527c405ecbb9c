"""The checks before a run resumes, and reads of a run that is still training."""

import dataclasses
import errno
import json
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest

from gan_core.checkpoint import orbax_io
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.checkpoint.run_inputs import ChangedInputError
from gan_core.config.schema import DataConfig, RunConfig
from gan_core.data.datasets.image_dataset import prepare_dataset
from gan_core.errors import InputError
from gan_core.training.evaluation import CheckpointEvaluator
from tests.support import summing
from tests.support.images import create_noise_images, encode_png, write_image_directory

EVERY_STEP = (1, 10**6, 0.0)


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """A directory with images/, and with run/, which has the checkpoints 2 and 3 and a best/."""
    directory = tmp_path_factory.mktemp("project")
    images = write_image_directory(directory / "images", create_noise_images(4, 8, 8))
    evaluator = CheckpointEvaluator(lambda model: {"total": float(model["total"])}, {})
    summing.train(directory / "run", images, 3, every=EVERY_STEP, evaluator=evaluator)
    return directory


@pytest.fixture
def run(trained_project, tmp_path):
    shutil.copytree(trained_project, tmp_path / "project")
    return RunDirectory(tmp_path / "project/run")


def prepare_images(run):
    return prepare_dataset(DataConfig(str(run.path.with_name("images")), encoding="png"), 8)


def test_check_data_refuses_overwritten_images_unless_allowed(run, capsys):
    images = run.path.with_name("images")
    summing.train(run.path, images, 3)  # It records the new location.
    (images / "000.png").write_bytes(encode_png(create_noise_images(1, 8, 8)[0]))
    with pytest.raises(ChangedInputError, match="add --allow_changed_data"):
        summing.train(run.path, images, 4)
    run.check_data(prepare_images(run), allow_changes=True)
    assert "continues on the new data" in capsys.readouterr().out


def test_check_data_refuses_same_files_with_smaller_training_split(run):
    dataset = prepare_images(run)
    with pytest.raises(ChangedInputError):
        run.check_data(dataclasses.replace(dataset, records=[None] * 3))


def test_read_header_finds_data_of_moved_project(run, trained_project):
    def get_data_path(directory):
        return RunDirectory(directory).read_header()["settings"]["data"]["path"]

    assert get_data_path(run.path) == str(trained_project / "images")
    hidden_project = trained_project.rename(trained_project.with_suffix(".hidden"))
    try:
        expected = str(run.path.with_name("images"))
        assert get_data_path(run.path) == get_data_path(run.path / "best") == expected
    finally:
        hidden_project.rename(trained_project)


@dataclasses.dataclass(frozen=True)
class ConfigWithWeights(RunConfig):
    weights: str = dataclasses.field(default="", metadata={"is_path": True})


def start_run(config, *, is_released_format=False):
    run = RunDirectory(Path("started"))
    with run.acquire(config, ""):
        (run.checkpoints / "1").mkdir(parents=True)
    if is_released_format:
        header = json.loads(run.config_path.read_text())
        keys = ("format", "format_version", "data_digest", "settings")
        run.config_path.write_text(json.dumps({key: header[key] for key in keys}))
    return run


@pytest.mark.parametrize("is_released_format", [False, True])
@pytest.mark.parametrize("name", ["start_from", "weights"])
def test_check_config_compares_input_file_by_content(tmp_path, name, is_released_format):
    def create_config(path):
        return ConfigWithWeights(**{name: str(tmp_path / path) if path else ""})

    for file_name, content in {"a.pt": "1", "copy.pt": "1", "other.pt": "2"}.items():
        Path(file_name).write_text(content)
    run = start_run(create_config("a.pt"), is_released_format=is_released_format)
    run.check_config(create_config("copy.pt"))
    for path in ("other.pt", "missing.pt", ""):
        with pytest.raises(InputError, match=name):
            run.check_config(create_config(path))
    Path("a.pt").unlink()
    run.check_config(create_config("moved_and_deleted/a.pt"))


def test_check_config_refuses_start_from_that_trained_further(run):
    config = RunConfig(start_from=str(run.path))
    fine_tuned = start_run(config)
    fine_tuned.check_config(RunConfig(start_from=str(shutil.copytree(run.path, "copy"))))
    summing.train(run.path, run.path.with_name("images"), 4)
    with pytest.raises(ChangedInputError, match=r"--config\.start_from=started"):
        fine_tuned.check_config(config)
    with fine_tuned.acquire(RunConfig(start_from="started"), ""), pytest.raises(ChangedInputError):
        fine_tuned.check_config(config)


def test_read_latest_checkpoint_follows_checkpoints_pruned_during_read(run, monkeypatch, capsys):
    read = orbax_io.read_checkpoint

    def read_after_pruning(*arguments):
        monkeypatch.setattr(orbax_io, "read_checkpoint", read)
        summing.train(run.path, run.path.with_name("images"), 6, every=EVERY_STEP)
        return read(*arguments)

    monkeypatch.setattr(orbax_io, "read_checkpoint", read_after_pruning)
    checkpoint = orbax_io.read_latest_checkpoint(run)
    assert (checkpoint.step, checkpoint.arrays["model/total"]) == (
        6,
        3 * create_noise_images(4, 8, 8).sum(),
    )
    assert "is corrupt" not in capsys.readouterr().err


@pytest.mark.long
def test_read_latest_checkpoint_reads_run_that_saves_every_step(run, capsys):
    arguments = (run.path, run.path.with_name("images"), 20)
    writer = threading.Thread(target=summing.train, args=arguments, kwargs={"every": EVERY_STEP})
    writer.start()
    steps = []
    try:
        while writer.is_alive():
            steps.append(orbax_io.read_latest_checkpoint(run).step)
    finally:
        writer.join()
    assert steps == sorted(steps) and len(set(steps)) > 1
    assert "is corrupt" not in capsys.readouterr().err


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_read_resume_checkpoint_keeps_checkpoint_after_transient_read_failure(run, capsys):
    expected = read_files(run.path)
    effects = [ValueError("UNAVAILABLE: Connection reset"), mock.DEFAULT]
    flatten_mock = mock.Mock(wraps=orbax_io.flatten_by_path, side_effect=effects)
    with mock.patch.object(orbax_io, "flatten_by_path", flatten_mock):
        assert orbax_io.read_resume_checkpoint(run).step == 3
    assert read_files(run.path) == expected and not capsys.readouterr().err


def test_read_resume_checkpoint_keeps_checkpoint_that_cannot_be_opened(run):
    expected = read_files(run.path)
    with (
        mock.patch.object(orbax_io, "flatten_by_path", side_effect=ValueError("PERMISSION_DENIED")),
        mock.patch.object(Path, "open", side_effect=OSError(errno.EACCES, "Permission denied")),
        pytest.raises(InputError, match=r"checkpoints/3 cannot be read .*Permission denied"),
    ):
        orbax_io.read_resume_checkpoint(run)
    assert read_files(run.path) == expected
    assert orbax_io.read_resume_checkpoint(run).step == 3
