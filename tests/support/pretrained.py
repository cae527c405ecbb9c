"""Load the evaluation networks with seeded weights from a file, or with pretrained weights."""

import functools
import tempfile
from pathlib import Path

# It reads HF_HUB_OFFLINE once. If a test that sets the variable imported it first, every later
# download would fail, and its test would be skipped.
import huggingface_hub.constants  # noqa: F401
import numpy as np
import pytest
import safetensors.numpy

from eval.networks.download import WeightsUnavailableError
from tests.support.reference import create_state_dict


def write_seeded_weights(name, directory=Path()):
    """Write the weights of the reference case `name` as safetensors, and return the path."""
    path = directory / f"{name}.safetensors"
    tensors = {key: np.array(tensor) for key, tensor in create_state_dict(name).items()}
    safetensors.numpy.save_file(tensors, path)
    return path


def load_seeded(load, name, **options):
    """Return `load(path, **options)` for a file with the weights of the reference case `name`."""
    with tempfile.TemporaryDirectory() as directory:
        return load(write_seeded_weights(name, Path(directory)), **options)


@functools.cache
def load_pretrained_or_skip(load):
    """Return `load()`. Skip the test if the host is unavailable; a wrong file fails it."""
    try:
        return load()
    except WeightsUnavailableError as error:
        pytest.skip(str(error))
