"""The files of each format version must load completely in every later release.

Never rewrite a directory in fixtures/formats. `python -m tests.ctrl_sis_jax.test_formats` adds the
directories of a new version.
"""

import contextlib

import jax
import numpy as np
import pytest

import ctrl_sis_jax
from ctrl_sis_jax.directions import trainer as search_trainer
from ctrl_sis_jax.training.trainer import Trainer, replace_networks
from gan_core.checkpoint import orbax_io
from gan_core.checkpoint.formats import FORMAT_VERSION
from gan_core.checkpoint.run_directory import RunDirectory
from gan_core.training import train_step
from tests.ctrl_sis_jax.tiny import MODELS, create_search_config, get_tiny_model, sample_label_maps
from tests.support.images import FIXTURES

KINDS = [*MODELS, "ctrl_sis"]
VERSIONS = ["1-checksums", *map(str, range(1, FORMAT_VERSION + 1))]  # The first is from 0.7.0.
DIRECTORIES = [FIXTURES / "formats" / version / kind for version in VERSIONS for kind in KINDS]


def create_trainer(model, search_config):
    return (
        search_trainer.Trainer(search_config, model) if search_config else Trainer(model.settings)
    )


def generate_image(model):
    return model.generate(
        sample_label_maps(1), np.ones(3), {"sky": 1} if model.directions else None
    )


def compute_leaf_sums(state):
    return [np.abs(x).sum(dtype=float) for x in jax.tree.leaves(jax.device_get(state))]


@pytest.mark.parametrize(
    "directory", DIRECTORIES, ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_load_reproduces_stored_image_and_run_restores_complete_state(directory):
    expected = np.load(directory / "expected.npz")
    for name in ("export.safetensors", "run"):
        model = ctrl_sis_jax.load(directory / name)
        np.testing.assert_allclose(generate_image(model), expected["image"], atol=1e-4)
    trainer = create_trainer(model, model.directions and model.directions.settings)
    run = RunDirectory(directory / "run")
    run.check_config(trainer.settings)
    state = orbax_io.read_latest_checkpoint(run).to_tree(train_step.get_state_shapes(trainer))
    np.testing.assert_allclose(compute_leaf_sums(state), expected["sums"])


def write_fixture(directory):
    model = get_tiny_model(directory.name if directory.name in MODELS else "oasis")
    trainer = create_trainer(
        model, None if directory.name in MODELS else create_search_config(model)
    )
    state, run = train_step.create_initial_state(trainer), RunDirectory(directory / "run")
    if directory.name in MODELS:
        state = replace_networks(state, model.variables, model.variables, None)
    with (
        run.acquire(trainer.settings, ""),
        contextlib.closing(orbax_io.CheckpointSaver(run)) as saver,
    ):
        saver.save(1, state, state)
    stored = ctrl_sis_jax.load(run.path)
    stored.export(directory / "export.safetensors")
    np.savez_compressed(
        directory / "expected.npz", image=generate_image(stored), sums=compute_leaf_sums(state)
    )


if __name__ == "__main__":
    for directory in DIRECTORIES[-len(KINDS) :]:
        write_fixture(directory)
