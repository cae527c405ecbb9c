"""Health checks that warn when a metric stays out of range for `WARNING_STEPS` steps.

Training continues after a warning, because a run may recover.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gan_core.types import FeatureMaps, Scalar

WARNING_STEPS = 1000


class HealthCheck(NamedTuple):
    """The healthy range of one metric.

    Attributes:
        metric: The name of the metric.
        meaning: What a value outside the range indicates, as a sentence without a period.
        advice: The config changes to try.
        minimum: The inclusive lower bound.
        maximum: The inclusive upper bound.
    """

    metric: str
    meaning: str
    advice: str
    minimum: float = -math.inf
    maximum: float = math.inf


def create_discriminator_dominance_check(metric: str, minimum: float, advice: str) -> HealthCheck:
    """Return a check that the discriminator loss `metric` stays at or above `minimum`."""
    return HealthCheck(metric, "The discriminator always wins", advice, minimum)


def create_mode_collapse_check(advice: str) -> HealthCheck:
    """Return a check on the metric "variety", the result of `compute_diversity_ratio`."""
    return HealthCheck("variety", "The samples have lost their diversity", advice, minimum=0.25)


def compute_diversity_ratio(fake: FeatureMaps, real: FeatureMaps) -> Scalar:
    """Return the sample diversity of a generated batch relative to a real one, without gradients.

    Diversity is the standard deviation over the batch, averaged over channels and subsampled
    pixels. A ratio near 0 indicates mode collapse.

    Args:
        fake: Generated NHWC images.
        real: Real NHWC images, of the same size and value range.
    """
    stride = max(fake.shape[1] // 32, 1)
    fake_std, real_std = (
        jnp.std(images[:, ::stride, ::stride], axis=0).mean() + 1e-6 for images in (fake, real)
    )
    return jax.lax.stop_gradient(fake_std / real_std)


class HealthMonitor:
    """Reports a failing check once, and again only after its metric has recovered and failed."""

    def __init__(self, checks: Sequence[HealthCheck]) -> None:
        self._checks = checks
        self._first_failure_steps: dict[HealthCheck, int] = {}
        self._reported: set[HealthCheck] = set()

    def collect_warnings(self, step: int, values: Mapping[str, float]) -> list[str]:
        """Record the metric `values` of `step`, and return the warnings that are now due."""
        warnings = []
        for check in self._checks:
            if check.metric not in values:
                continue
            value = values[check.metric]
            if check.minimum <= value <= check.maximum:
                self._first_failure_steps.pop(check, None)
                self._reported.discard(check)
                continue
            first_step = self._first_failure_steps.setdefault(check, step)
            if step - first_step >= WARNING_STEPS and check not in self._reported:
                self._reported.add(check)
                warnings.append(
                    f"Step {step}: {check.meaning}, since step {first_step} ({check.metric} is "
                    f"{value:.2g}). {check.advice}"
                )
        return warnings
