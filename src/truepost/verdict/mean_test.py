"""A t test that the mean of an autocorrelated series is zero."""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import scipy

from truepost.core.types import Array

BATCH_COUNT = 128
# Capping the degrees of freedom costs little at the usual levels, and guards the very small ones.
MAX_DEGREES_OF_FREEDOM = 64
# Effective draws needed for each degree of freedom, so that a variance is not biased low.
ESS_PER_DEGREE_OF_FREEDOM = 6
# The fractions of the cosines, slowest first, from which a variance is estimated.
BANDWIDTHS = np.array([1, 1 / 2, 1 / 4, 1 / 8, 1 / 16])
# The significance level of the test for a drift, and the degrees of freedom once one is found.
DRIFT_LEVEL, DRIFT_DEGREES_OF_FREEDOM = 0.002, 24
# The normal quantile of 98%, the power at which a pass states the bias that it would detect.
POWER_Z = 2.054
# The largest ESS that is attributed to draws that never move.
FROZEN_ESS = 50


@dataclass(frozen=True)
class Estimate:
    """Means that are zero for correct draws, with standard errors and their degrees of freedom."""

    value: Array
    standard_error: Array
    degrees_of_freedom: Array

    def compute_p_value(self) -> Array:
        return 2 * scipy.special.stdtr(
            self.degrees_of_freedom, -np.abs(self.value) / self.standard_error
        )

    def compute_detectable_value(self, alpha: Array | float) -> Array:
        """The true value that a test at level `alpha` rejects with 98% power."""
        return (
            POWER_Z - scipy.special.stdtrit(self.degrees_of_freedom, alpha / 2)
        ) * self.standard_error


def compute_batch_edges(draw_count: int) -> Array:
    """The index at which each batch of a series starts, followed by `draw_count`."""
    return np.linspace(0, draw_count, min(BATCH_COUNT, draw_count) + 1).astype(int)


def compute_degrees_of_freedom(ess: Array) -> Array:
    return np.clip(ess / ESS_PER_DEGREE_OF_FREEDOM, 1, MAX_DEGREES_OF_FREEDOM).astype(int)


def estimate_means(
    sums: Array,
    draw_count: int,
    min_variance: Array,
    max_freedom: Array,
    drift_level: float = DRIFT_LEVEL,
    element_count: int | None = None,
) -> Estimate:
    """The mean of each series, from its batch `sums` shaped (..., batch), chains end to end.

    This is the equal-weighted cosine estimator: the projections of a series on
    slow cosines are nearly independent, and each has the variance of the mean. `min_variance` is
    what the ESS implies: a floor, for a series that missed a rare event. A slow drift that the ESS
    overlooks shows as an excess in the slowest cosines, which then give the estimate.

    With `element_count`, the variances are discounted by what chance adds to the largest of that
    many. Their maximum then estimates the largest true variance, which is what limits power.
    """
    lengths = np.diff(compute_batch_edges(draw_count))
    mean = sums.sum(axis=-1, dtype=float) / draw_count
    centered = sums - mean[..., None] * lengths
    squares = (centered @ _compute_cosine_basis(len(lengths)) / draw_count) ** 2
    running_means = np.cumsum(squares, axis=-1) / np.arange(1, squares.shape[-1] + 1)

    freedom = np.broadcast_to(np.minimum(max_freedom, squares.shape[-1]), mean.shape)
    last = np.ceil(freedom[..., None] * BANDWIDTHS).astype(int) - 1
    variances, floor = np.take_along_axis(running_means, last, axis=-1), min_variance[..., None]
    if element_count:
        drift_level /= element_count
        inflation = _compute_critical_ratios(1 / (element_count + 1))[last[..., 0]]
        variances[..., 0] /= np.maximum(inflation, 1)
    is_significant = variances > floor * _compute_critical_ratios(drift_level)[last]
    is_significant[..., 0] = True
    variances = np.where(is_significant, np.maximum(variances, floor), floor)
    has_drift = variances.argmax(axis=-1) > 0
    freedom = np.where(has_drift, np.minimum(freedom, DRIFT_DEGREES_OF_FREEDOM), freedom)
    return Estimate(mean, np.sqrt(variances.max(axis=-1)), freedom)


@cache
def _compute_cosine_basis(batch_count: int) -> Array:
    frequencies = np.arange(1, np.clip(batch_count - 1, 1, MAX_DEGREES_OF_FREEDOM) + 1)
    phases = np.pi * np.outer(np.arange(batch_count) + 0.5, frequencies) / batch_count
    return np.sqrt(2) * np.cos(phases)


@lru_cache(maxsize=16)
def _compute_critical_ratios(probability: float) -> Array:
    """The upper quantile of the mean of 1, 2, ... squared standard normal variables."""
    count = np.arange(1, MAX_DEGREES_OF_FREEDOM + 1)
    return scipy.special.chdtri(count, probability) / count
