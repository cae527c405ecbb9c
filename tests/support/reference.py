"""Loads the reference cases: upstream outputs for seeded weights (fixtures/reference)."""

import json
import zlib
from pathlib import Path

import numpy as np

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "reference"


def read_arrays(name):
    """Return the case's inputs and outputs as they are stored."""
    return dict(np.load(REFERENCE_DIRECTORY / name / "case.npz"))


def read_case(name):
    """Return the case's description, and its arrays with NCHW tensors transposed to NHWC."""
    arrays = {
        key: np.moveaxis(value, 1, -1) if value.ndim == 4 else value
        for key, value in read_arrays(name).items()
    }
    return json.loads((REFERENCE_DIRECTORY / name / "case.json").read_text()), arrays


def sample_tensor(key, seed, shape, mean, std):
    # NumPy guarantees RandomState's stream across releases, unlike Generator's.
    rng = np.random.RandomState((zlib.crc32(key.encode()) + seed) % 2**32)
    return np.asarray(mean + std * rng.standard_normal(shape), dtype=np.float32)


def create_state_dict(name):
    """Return the case's weights under their PyTorch keys, in PyTorch's axis order."""
    directory = REFERENCE_DIRECTORY / name
    description = json.loads((directory / "weights.json").read_text())
    stored = np.load(directory / "stored.npz") if (directory / "stored.npz").exists() else {}
    seed = description["seed"]
    return {
        key: stored[key] if entry.get("stored") else sample_tensor(key, seed, **entry)
        for key, entry in description["tensors"].items()
    }
