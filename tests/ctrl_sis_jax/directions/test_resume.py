"""A Ctrl-SIS run resumes by the content of its generator and label maps."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from ctrl_sis_jax import Model, load
from ctrl_sis_jax.directions import job
from ctrl_sis_jax.evaluation import paper_tables
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.checkpoint.run_inputs import ChangedInputError
from launch import main
from tests.ctrl_sis_jax.tiny import get_tiny_model, sample_label_maps
from tests.support.images import FIXTURES, create_noise_images, write_image_directory

RELEASED = FIXTURES / "formats/1"


def export_with_changed_weights(model, path):
    Path(path).unlink(missing_ok=True)
    variables = jax.tree.map(lambda array: array * np.float32(1.001), model.variables)
    return Model(model.settings, variables).export(path)


def test_load_generator_compares_released_run_by_weights(tmp_path):
    run = RunDirectory(RELEASED / "ctrl_sis/run")
    stored = load(run.path)
    for path in (RELEASED / "oasis/export.safetensors", run.path, tmp_path / "deleted"):
        np.testing.assert_equal(job._load_generator(run, str(path)).variables, stored.variables)
    with pytest.raises(ChangedInputError, match=r"another --workdir.*--config\.generator="):
        job._load_generator(run, str(export_with_changed_weights(stored, "new.safetensors")))


def write_data(directory):
    write_image_directory(directory / "images", create_noise_images(4))
    write_image_directory(directory / "labels", sample_label_maps(4).astype(np.uint8))


def run_search(run, generator, method, *flags):
    assignments = [
        f"generator={generator}",
        f"method={method}",
        "batch_size=2",
        "directions.count=2",
    ]
    assignments += ["total_images=2"]
    overrides = [f"--config.{assignment}" for assignment in assignments]
    main.main(["--config=configs/ctrl_sis.py", f"--workdir={run}", *overrides, *flags])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with data/ and with generator/, a run that was trained on it."""
    directory = tmp_path / "project"
    write_data(directory / "data")
    generator = RunDirectory(shutil.copytree(RELEASED / "oasis/run", directory / "generator"))
    header = generator.read_header()
    header["settings"]["data"]["path"] = str(directory / "data")
    generator.write_header(header)
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.long
def test_main_resumes_search_in_copied_and_moved_project(project, monkeypatch, capsys):
    run_search("search", "generator", "random")
    for relocate, name in ((shutil.copytree, "copied"), (shutil.move, "moved")):
        monkeypatch.chdir(relocate(project, project.with_name(name)))
        run_search("search", "generator", "random")
        assert "search is already complete" in capsys.readouterr().out
    stored = json.loads(Path("search/config.json").read_text())["settings"]
    assert stored["data"]["path"] == str(project.with_name("moved") / "data")


@pytest.mark.long
def test_main_refuses_other_label_maps_unless_allowed(project, capsys):
    run_search("search", "generator", "random")
    write_image_directory(project / "data/labels", sample_label_maps(4, seed=1).astype(np.uint8))
    with pytest.raises(ChangedInputError, match="The data differs"):
        run_search("search", "generator", "random")
    run_search("search", "generator", "random", "--allow_changed_data")
    assert "continues on the new data" in capsys.readouterr().out


@pytest.mark.long
def test_run_first_search_keeps_runs_of_earlier_generator(project):
    def search(run, generator, method):
        run_search(run, generator, method, "--config.data.path=data")

    def run_first_search(generator):
        return paper_tables.run_first_search(Path("tables/oasis"), str(generator), search)

    old = get_tiny_model("oasis").export("old.safetensors")
    current = shutil.copy(old, "current.safetensors")
    assert run_first_search(current) == Path("tables/oasis/random")
    export_with_changed_weights(get_tiny_model("oasis"), current)
    assert run_first_search(current) == run_first_search(current) == Path("tables/oasis_v2/random")
    assert run_first_search(old) == Path("tables/oasis/random")
    np.testing.assert_equal(load("tables/oasis_v2/random").variables, load(current).variables)


@pytest.mark.long
def test_run_remaining_searches_uses_first_runs_generator(project, monkeypatch):
    monkeypatch.setattr(paper_tables, "METHODS", ["random", "sefa"])
    expected = load("generator").variables
    first_run = paper_tables.run_first_search(Path("oasis"), "generator", run_search)
    shutil.rmtree("generator")
    runs = paper_tables.run_remaining_searches(first_run, run_search)
    assert [load(run).directions.title for run in runs] == ["Random", "SeFa"]
    np.testing.assert_equal(load(runs[1]).variables, expected)
