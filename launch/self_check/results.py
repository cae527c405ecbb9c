"""The result of one check, and the numerical comparisons that fill it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

type NamedArrays = Mapping[str, np.ndarray]

# A tensor that is analytically zero, such as the gradient of a bias before a normalization, holds
# only rounding noise. So the denominator includes this fraction of the norm of all its group.
GROUP_NORM_FRACTION = 0.01
_LISTED_NAME_COUNT = 3


def find_nonfinite(arrays: NamedArrays) -> list[str]:
    """Return the names of the arrays that contain a NaN or an infinity."""
    return [name for name, array in arrays.items() if not np.isfinite(array).all()]


def format_names(names: list[str]) -> str:
    """Return the first few names, and the count of the others."""
    omitted_count = len(names) - _LISTED_NAME_COUNT
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:_LISTED_NAME_COUNT]) + suffix


def _compute_norm(array: np.ndarray) -> float:
    values = array.astype(np.float64)
    return float(np.linalg.norm(values))


def compute_relative_errors(actual: NamedArrays, expected: NamedArrays) -> dict[str, float]:
    """Return ‖actual − expected‖ / (‖expected‖ + a fraction of the group's norm), by name."""
    norms = {name: _compute_norm(array) for name, array in expected.items()}
    floor = GROUP_NORM_FRACTION * math.hypot(*norms.values()) + np.finfo(np.float32).tiny.item()
    return {
        name: _compute_norm(actual[name] - array) / (norms[name] + floor)
        for name, array in expected.items()
    }


@dataclasses.dataclass
class CheckResult:
    """The JSON-serializable outcome of one op's or one model's check.

    Attributes:
        errors: By quantity: the largest `relative_error`, its `tensor`, and the `tolerance`.
        measurements: Other values, such as `images_per_second`.
        failures: One sentence per failure. The check passed if there are none.
    """

    errors: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    measurements: dict[str, Any] = dataclasses.field(default_factory=dict)
    failures: list[str] = dataclasses.field(default_factory=list)

    def check_finite(self, context: str, arrays: NamedArrays) -> bool:
        """Record a failure unless all `arrays` are finite, and return whether they are."""
        if names := find_nonfinite(arrays):
            self.failures.append(f"NaN or infinity in {context}: {format_names(names)}.")
        return not names

    def compare(
        self,
        quantity: str,
        actual: NamedArrays,
        expected: NamedArrays,
        tolerance: float,
        reference_name: str,
    ) -> None:
        """Record the largest relative error of a group, and a failure if it exceeds `tolerance`.

        Args:
            quantity: The group's name, as in "float32 gradients".
            actual: The values under test.
            expected: The reference values, with the same names and shapes.
            tolerance: The largest relative error that passes.
            reference_name: The source of `expected`, for messages.
        """
        if not self.check_finite(quantity, actual):
            return
        if not self.check_finite(f"{quantity} from {reference_name}", expected):
            return
        errors = compute_relative_errors(actual, expected)
        tensor, error = max(errors.items(), key=lambda item: item[1])
        self.errors[quantity] = {"relative_error": error, "tensor": tensor, "tolerance": tolerance}
        if error > tolerance:
            self.failures.append(
                f"Mismatch with {reference_name} in {quantity}: relative error {error:.2g} at "
                f"{tensor}, tolerance {tolerance:g}."
            )
