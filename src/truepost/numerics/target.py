"""The target log density, with a limit on its evaluations."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.errors import NoExactPosterior

MAX_EVALUATIONS = 10_000_000
# Maps points shaped (n, d) and their problem indices, shaped (n,), to log densities.
type BatchedLogDensity = Callable[[Array, Array], Array]
# The estimated rounding error at which a log density is no longer usable.
MAX_ROUNDING_NOISE = 0.02


@dataclass
class Target:
    """A log density over one or more problems, such as the states of a discrete variable.

    It returns nan where the computation fails, and -inf outside the support. `label` names the
    variables in messages. `reserved_evaluations` is the part of the limit that is not yet
    available.
    """

    log_density: BatchedLogDensity
    max_evaluations: int
    batch_size: int
    label: str
    # Candidate locations of narrow modes, shaped (problem or 1, d, any) and padded with nan.
    breakpoints: Array | None = None
    evaluations: int = 0
    reserved_evaluations: int = 0

    def __call__(self, points: Array, problem_index: Array) -> Array:
        """Evaluate points shaped (n, ..., d), whose problem indices are shaped (n,)."""
        flat = points.reshape(int(np.prod(points.shape[:-1])), points.shape[-1])
        flat_indices = np.repeat(problem_index, len(flat) // max(len(problem_index), 1))
        self.evaluations += len(flat)
        if self.evaluations > self.max_evaluations - self.reserved_evaluations:
            raise NoExactPosterior(
                f"The integral over {self.label} did not converge within the limit of "
                f"{self.max_evaluations:,} evaluations of the density."
            )
        values = np.empty(len(flat))
        with np.errstate(all="ignore"):
            for first in range(0, len(flat), self.batch_size):
                chunk = slice(first, first + self.batch_size)
                values[chunk] = self.log_density(flat[chunk], flat_indices[chunk])
        values[values == np.inf] = np.nan
        return values.reshape(points.shape[:-1])


def replace_nan_with_neg_inf(log_values: Array) -> Array:
    """Treat a log density that could not be computed as zero mass."""
    return np.fmax(log_values, -np.inf)


def estimate_rounding_noise(
    density: BatchedLogDensity, points: Array, scales: Array, problem_index: Array
) -> Array:
    """Estimate the rounding error of the log density at points shaped (n, d).

    Over a step of 1e-4 `scales`, the fourth difference of a smooth function is rounding error
    alone. The divisor 8 approximates its gain on independent errors, sqrt(70).
    """
    step = np.maximum(1e-4 * scales, 1e-13 * np.abs(points))
    step = step / np.sqrt(np.arange(points.shape[1]) + 1.3)
    values = density(points[:, None] + np.arange(-3, 4)[:, None] * step[:, None], problem_index)
    differences = np.abs(np.diff(values, 4)) / 8
    return np.where(np.isfinite(differences), differences, 0).max(axis=1)


def is_near_exp_overflow(x: Array) -> Array:
    """Whether x is near 355 or 710, where exp(x)² and exp(x) leave the range of a float."""
    return (np.abs(np.abs(x) - 355) < 26) | (np.abs(np.abs(x) - 725) < 36)
