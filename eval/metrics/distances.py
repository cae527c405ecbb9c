"""Distances between two feature sets, computed with NumPy in bounded memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from gan_core.errors import require

KID_SUBSET_COUNT = 100
KID_SUBSET_SIZE = 1000
_BLOCK_ROW_COUNT = 2048

Features = Any  # [count, width]: an array, or any object with `shape` and row indexing
Matrix = Float[np.ndarray, "rows width"]


class Statistics(NamedTuple):
    """The mean and the factored covariance of a feature set, in float64."""

    mean: Float[np.ndarray, " width"]
    covariance_factor: Float[np.ndarray, "width rank"]  # F, where F @ F.T is the covariance

    @classmethod
    def from_covariance(cls, mean: np.ndarray, covariance: np.ndarray) -> "Statistics":
        """Factor `covariance` by eigendecomposition, clipping negative eigenvalues to 0."""
        eigenvalues, eigenvectors = np.linalg.eigh(np.asarray(covariance, np.float64))
        return cls(np.asarray(mean, np.float64), eigenvectors * np.sqrt(eigenvalues.clip(0)))

    @classmethod
    def from_features(cls, features: Features) -> "Statistics":
        """Compute the statistics of [count, width] features. One row has zero covariance."""
        features = _validate_features(features, min_count=1)
        count, width = features.shape
        mean = sum(block.sum(axis=0) for block in _iterate_blocks(features)) / count
        centered = (
            (block - mean) / np.sqrt(max(count - 1, 1)) for block in _iterate_blocks(features)
        )
        if count <= width:  # This factor is cheaper, and exact for a singular covariance.
            return cls(mean, np.concatenate(list(centered)).T)
        covariance = sum((block.T @ block for block in centered), np.zeros((width, width)))
        return cls.from_covariance(mean, covariance)


def _validate_features(features: Features, min_count: int) -> Features:
    features = features if hasattr(features, "shape") else np.asarray(features)
    shape = list(features.shape)
    require(0 not in shape[:1], "A set of features is empty.")
    require(len(shape) == 2, f"Features must have shape [count, width], not {shape}.")
    require(shape[0] >= min_count, f"This distance needs at least {min_count} rows in each set.")
    return features


def _read_rows(features: Features, rows: Any, dtype: type = np.float64) -> Matrix:
    values: Matrix = np.asarray(features[rows], dtype)
    require(bool(np.isfinite(values).all()), "Some features are not finite.")
    return values


def _iterate_blocks(features: Features) -> Iterator[Matrix]:
    for start in range(0, features.shape[0], _BLOCK_ROW_COUNT):
        yield _read_rows(features, slice(start, start + _BLOCK_ROW_COUNT))


def _check_widths(first: int, second: int) -> None:
    require(first == second, f"The features differ in width: {first} and {second}.")


def frechet_distance(a: Features | Statistics, b: Features | Statistics) -> float:
    """Return the Fréchet distance between Gaussians fitted to two feature sets.

    The value is ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 (Σ₁Σ₂)^½), which is FID for Inception features. It is
    real and finite for any row count. Small sets bias it upward, so compare only equal counts.

    Args:
        a: Features, [count, width], or their statistics.
        b: Likewise, with the same width. The counts may differ.

    Raises:
        InputError: A set is empty or not finite, or the widths differ.
    """
    first, second = (
        features if isinstance(features, Statistics) else Statistics.from_features(features)
        for features in (a, b)
    )
    _check_widths(len(first.mean), len(second.mean))
    # The singular values of this product sum to tr((Σ₁Σ₂)^½).
    factor_product = first.covariance_factor.T @ second.covariance_factor
    cross_trace = np.linalg.svd(factor_product, compute_uv=False).sum()
    total_variance = (first.covariance_factor**2).sum() + (second.covariance_factor**2).sum()
    squared_mean_distance = ((first.mean - second.mean) ** 2).sum()
    return max(float(squared_mean_distance + total_variance - 2 * cross_trace), 0.0)


def compute_squared_mmd(x: Matrix, y: Matrix) -> float:
    """Return the unbiased squared MMD under KID's kernel, (x·y / width + 1)³.

    `x` and `y` must have the same number of rows.
    """

    def compute_kernel_mean(left: Matrix, right: Matrix) -> float:
        products = left @ right.T / left.shape[1]
        values = ((products + 3) * products + 3) * products  # Omits the + 1, which cancels.
        if left is right:
            off_diagonal_sum = values.sum(dtype=float) - values.trace(dtype=float)
            return off_diagonal_sum / (values.size - len(values))
        return values.mean(dtype=float)

    return float(
        compute_kernel_mean(x, x) + compute_kernel_mean(y, y) - 2 * compute_kernel_mean(x, y.view())
    )


def kernel_distance(a: Features, b: Features, seed: int = 0) -> float:
    """Return KID: the mean squared MMD over 100 random subsets of at most 1,000 rows.

    The estimate is unbiased, so it can be negative.

    Args:
        a: Features, [count, width], with at least 2 rows.
        b: Likewise, with the same width. The counts may differ.
        seed: Selects the subsets.

    Raises:
        InputError: A set has under 2 rows or is not finite, or the widths differ.
    """
    feature_sets = (_validate_features(a, min_count=2), _validate_features(b, min_count=2))
    rng = np.random.default_rng(seed)
    _check_widths(*(features.shape[1] for features in feature_sets))
    row_counts = [features.shape[0] for features in feature_sets]
    subset_size = min(KID_SUBSET_SIZE, *row_counts)

    def sample_subset(features: Features) -> Matrix:
        rows = np.sort(rng.choice(features.shape[0], subset_size, replace=False))
        return _read_rows(features, rows, np.float32)  # Only the sums need float64.

    # If a subset contains every row of both sets, all subsets are identical.
    subset_count = KID_SUBSET_COUNT if max(row_counts) > subset_size else 1
    estimates = [
        compute_squared_mmd(*map(sample_subset, feature_sets)) for _ in range(subset_count)
    ]
    return float(np.mean(estimates))
