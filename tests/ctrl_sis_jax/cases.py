"""The reference cases as checkpoints and models, and the comparison with their outputs."""

import numpy as np

import ctrl_sis_jax
from tests.support import reference, torch_writer


def save_case_checkpoint(tmp_path, case, input_channels=None, name="weights.pth", **changes):
    """Save the weights of `case`, optionally with other `input_channels`. Return path and dict."""
    state_dict = reference.create_state_dict(case)
    rng = np.random.default_rng(0)
    for key, array in state_dict.items():
        if input_channels and key.endswith(("fc.weight", "mlp_shared.0.weight")):
            state_dict[key] = rng.normal(0, 0.05, (len(array), input_channels, 3, 3)).astype(
                np.float32
            )
    return torch_writer.save_as_float32(state_dict | changes, tmp_path / name), state_dict


GRADIENT_TOLERANCE = 2e-3


def assert_matches_reference(actual, expected, tolerance=1e-4):
    """Assert that the largest error is within `tolerance` of the largest expected magnitude."""
    actual = np.asarray(actual)
    if actual.shape != expected.shape:  # The case stores its first example and every third pixel.
        actual = actual[: len(expected)]
        actual = actual if actual.shape == expected.shape else actual[:, ::3, ::3]
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def load_case_model(name, directory, **overrides):
    """Load a case's weights through a checkpoint file. Return the model and the case's arrays."""
    torch_writer.save_as_float32(reference.create_state_dict(name), directory / "weights.pth")
    return ctrl_sis_jax.load(directory / "weights.pth", **overrides), reference.read_case(name)[1]
