"""Every later release must load the complete contents of each format version.

Never rewrite a directory in fixtures/formats. For a new version, add one with `python -m
tests.giraffe_hd_jax.loading.test_formats`, and a migration in gan_core/checkpoint/formats.py.
"""

import json
import shutil

import jax
import numpy as np
import pytest

from gan_core.checkpoint.formats import FORMAT_VERSION
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.config.schema import override_config
from gan_core.data.datasets.image_dataset import prepare_dataset
from gan_core.training import loop
from giraffe_hd_jax import Scene, load, load_scene, save_scene
from giraffe_hd_jax.training.trainers import create_trainer
from tests.support.images import FIXTURES
from tests.support.tiny import TINY, TINY_GIRAFFE

VERSIONS = [FIXTURES / "formats" / str(version) for version in range(1, FORMAT_VERSION + 1)]
DIRECTORIES = [
    # Release 0.7.0 wrote these two. They have format version 1, with checksums in the checkpoints.
    *(FIXTURES / "formats" / "1-checksums" / name for name in ("giraffe_hd", "giraffe")),
    *(directory for version in VERSIONS for directory in (version, version / "giraffe")),
]


def train(config, directory):
    data_config = override_config(config.data, {"path": str(FIXTURES / "photos.zip")})
    dataset = prepare_dataset(data_config, 32)
    return loop.train(create_trainer(config), dataset, RunDirectory(directory))


@pytest.mark.parametrize("directory", DIRECTORIES)
@pytest.mark.parametrize("name", ["run", "export.safetensors"])
def test_load_renders_stored_image_for_each_format(directory, name):
    stored = dict(np.load(directory / "expected.npz"))
    expected = stored.pop("image")
    for scene in [Scene(**stored), *map(load_scene, directory.glob("scene.json"))]:
        actual = load(directory / name).render(scene).image
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("directory", DIRECTORIES)
def test_train_resumes_complete_state_for_each_format(directory, tmp_path):
    run = shutil.copytree(directory / "run", tmp_path / "run")
    original = load(run)
    assert train(override_config(original.settings, {"total_images": 12}), run) == 3
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [2, 3]
    if original.settings.model == "giraffe_hd":
        assert lines[1]["r1"] == pytest.approx(lines[0]["r1"])  # Computed only in the first step.
    changes = jax.tree.map(
        lambda a, b: np.abs(a - b).max(), original.variables, load(run).variables
    )
    assert 0 < max(jax.tree.leaves(changes)) < 1e-3


def write_fixture(config, directory):
    directory.mkdir(parents=True)
    fields = {"object_field": {"init": "he", "density_bias": 4}}
    data = {"path": "photos.zip", "encoding": "png"}
    train(
        override_config(config, {"total_images": 8, "data": data, "generator": fields}),
        directory / "run",
    )
    shutil.rmtree(directory / "run" / "tensorboard")  # The event file's name has the hostname.
    model = load(directory / "run")
    model.export(directory / "export.safetensors")
    scene = model.sample()
    save_scene(scene, directory / "scene.json")
    np.savez_compressed(
        directory / "expected.npz", image=model.render(scene).image, **scene.arrays()
    )


if __name__ == "__main__":
    write_fixture(TINY, DIRECTORIES[-2])
    write_fixture(TINY_GIRAFFE, DIRECTORIES[-1])
