"""Real datasets for the few tests that need them. Their terms keep them out of the repository."""

import os
from pathlib import Path

import pytest


def get_dataset_path(name):
    """Return `name` under $GAN_CONTROLS_TEST_DATA, or skip the test if it is not there."""
    directory = os.environ.get("GAN_CONTROLS_TEST_DATA")
    if not directory or not (path := Path(directory, name)).exists():
        pytest.skip(f"$GAN_CONTROLS_TEST_DATA does not contain {name}")
    return path
