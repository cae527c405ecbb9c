import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval import frechet_distance, kernel_distance
from eval.metrics import distances
from eval.metrics.reference_statistics import read_statistics
from tests.support.plain_ops import sample_normal
from tests.support.torch_writer import CallOnUnpickle


@given(st.integers(1, 30), st.integers(1, 12), st.floats(0, 3), st.floats(-2, 2))
def test_frechet_distance_of_scaled_and_shifted_copy_matches_closed_form(
    count, width, scale, shift
):
    x = sample_normal(count, width).astype(float)
    mean, total_variance = x.mean(axis=0), x.var(axis=0, ddof=min(count - 1, 1)).sum()
    expected = width * shift**2 + (1 - scale) ** 2 * total_variance
    assert frechet_distance(x, mean + shift + scale * (x - mean)) == pytest.approx(
        expected, abs=1e-6
    )


def test_statistics_from_features_is_accurate_in_blocks_far_from_origin(monkeypatch):
    monkeypatch.setattr(distances, "_BLOCK_ROW_COUNT", 7)
    x = 1e7 + sample_normal(50, 4).astype(float)
    mean, covariance_factor = distances.Statistics.from_features(x)
    np.testing.assert_allclose(mean, x.mean(axis=0), rtol=1e-14)
    np.testing.assert_allclose(covariance_factor @ covariance_factor.T, np.cov(x.T), atol=1e-8)


def test_kernel_distance_is_seeded_and_approximates_mmd_of_full_sets(monkeypatch):
    monkeypatch.setattr(distances, "KID_SUBSET_SIZE", 100)
    x, y = sample_normal(400, 8).astype(float), 1 + sample_normal(401, 8)[:400].astype(float)
    assert kernel_distance(x, y) == pytest.approx(distances.compute_squared_mmd(x, y), rel=0.05)
    assert kernel_distance(x, y) == kernel_distance(x, y) != kernel_distance(x, y, seed=1)


@pytest.mark.parametrize(
    ("distance", "features", "message"),
    [
        (frechet_distance, [], "is empty"),
        (frechet_distance, sample_normal(5, 3), "differ in width: 3 and 4"),
        (frechet_distance, sample_normal(5, 4) * np.nan, "not finite"),
        (kernel_distance, sample_normal(1, 4), "at least 2"),
    ],
)
def test_distances_reject_invalid_features(distance, features, message):
    with pytest.raises(ValueError, match=message):
        distance(features, sample_normal(5, 4))


@pytest.mark.parametrize("form", [("mu", "sigma"), ("m", "s"), 2, 3, 4, 5])
def test_read_statistics_accepts_formats_of_other_tools(tmp_path, form):
    x, y = sample_normal(200, 100), sample_normal(150, 100)
    mean, covariance = x.mean(axis=0), np.asfortranarray(np.cov(x.T))
    path = tmp_path / ("a.npz" if isinstance(form, tuple) else "a.pkl")
    if isinstance(form, tuple):
        np.savez_compressed(path, **dict(zip(form, (mean, covariance), strict=True)))
    else:
        path.write_bytes(
            pickle.dumps({"mean": mean, "cov": covariance, "size": 256, "path": "x"}, form)
        )
    assert frechet_distance(read_statistics(path), y) == pytest.approx(frechet_distance(x, y))


def test_read_statistics_rejects_invalid_file_without_executing_it(tmp_path):
    valid_pickle = pickle.dumps({"mean": np.zeros(3), "cov": np.eye(3)})
    for data, message in [
        (
            pickle.dumps({"mean": CallOnUnpickle(os.mkdir, str(tmp_path / "made"))}),
            "names 'posix.mkdir'",
        ),
        (valid_pickle[:-20], "truncated"),
        (pickle.dumps({"mu": np.zeros(3)}), "none of mu and sigma"),
        (pickle.dumps({"m": np.zeros(3), "s": np.eye(4)}), r"has \[3\] and \[4, 4\]"),
        (pickle.dumps({"m": np.array([None]), "s": np.eye(1)}), "not floats"),
    ]:
        (tmp_path / "a.pkl").write_bytes(data)
        with pytest.raises(ValueError, match=rf"a\.pkl .*{message}"):
            read_statistics(tmp_path / "a.pkl")
    assert not (tmp_path / "made").exists()
