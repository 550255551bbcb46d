"""A t test that the mean of a skewed, autocorrelated series is 0, valid at very small levels."""

from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.verdict import mean_test
from truepost.verdict.diagnostics import compute_bulk_ess

# The ESS is computed from this many batch means, which bounds its cost for long chains.
ESS_BATCH_COUNT = 500
# A series whose variance comes from fewer terms than this, (Σy²)² / Σy⁴, may have no variance.
MIN_VARIANCE_TERM_COUNT = 12
# Up to this count the largest terms may be absent by chance, so the shape of the tail is estimated
# from TAIL_TERM_COUNT terms. A Pareto tail with a shape above 1/2 has no variance.
SAFE_VARIANCE_TERM_COUNT, TAIL_TERM_COUNT, MAX_TAIL_SHAPE = 40, 30, 0.5
# The skewness of the mean above which Hall's transformation is inaccurate.
MAX_SKEWNESS = 0.3
# A sample that lacks its long tail underestimates the skewness, and autocorrelation multiplies
# the skewness of a mean by up to 1.5. This factor applies where the correction lowers a statistic.
SKEWNESS_INFLATION = 1.25
# The largest skewness that may raise a statistic: that of a chi-squared mean at an ESS of 800.
MAX_RAISING_SKEWNESS = 0.1
# A test widens its error for any sign of a slow drift, which chance shows in 1 of 200 series. The
# reported error does so only at this level, or the worst of thousands would always be widened.
REPORTED_DRIFT_LEVEL = 1e-6
# The variance is the larger of two estimates, so it is too low less often than either. With no
# drift and this ESS, twice the degrees of freedom still gives half the nominal rate at 1e-6.
DOUBLED_DEGREES_OF_FREEDOM_ESS = 1000


@dataclass(frozen=True)
class MeanTest:
    """Arrays shaped (series,). `is_heavy_tailed` marks series whose variance is unreliable."""

    mean: Array
    standard_error: Array
    degrees_of_freedom: Array
    statistic: Array
    p_value: Array
    is_heavy_tailed: Array


@np.errstate(divide="ignore", invalid="ignore")
def run_mean_test(series: Array, min_variance: Array | None = None) -> MeanTest:
    """Test each row of `series`, shaped (series, draw) with the chains end to end.

    The statistic is corrected for skewness by the cubic transformation of Hall (1992), "On the
    removal of skewness by transformation". A heavy-tailed series gets the p-value 1, unless
    `min_variance` is given: a lower bound on the variance of each mean, for bounded series.
    """
    draw_count = series.shape[1]
    mean = series.mean(axis=1)
    centered = series - mean[:, None]
    squares = centered * centered
    second = squares.sum(axis=1)
    variance = estimate_variance_of_mean(centered)
    ess = np.nan_to_num(second / draw_count / variance, nan=draw_count, posinf=draw_count)
    arguments = (
        np.add.reduceat(series, mean_test.compute_batch_edges(draw_count)[:-1], axis=1),
        draw_count,
        variance if min_variance is None else np.maximum(variance, min_variance),
        mean_test.compute_degrees_of_freedom(ess),
    )
    estimate = mean_test.estimate_means(*arguments)
    reported = mean_test.estimate_means(*arguments, REPORTED_DRIFT_LEVEL)
    skewness = np.einsum("ij,ij->i", squares, centered) / second**1.5
    skewness = np.nan_to_num(skewness * np.sqrt(np.maximum(draw_count / ess, 1)))
    is_heavy_tailed = np.zeros(len(series), dtype=bool)
    if min_variance is None:
        term_count = second**2 / np.einsum("ij,ij->i", squares, squares)
        is_heavy_tailed = (term_count < MIN_VARIANCE_TERM_COUNT) | (np.abs(skewness) > MAX_SKEWNESS)
        rows = np.flatnonzero(~is_heavy_tailed & (term_count < SAFE_VARIANCE_TERM_COUNT))
        is_heavy_tailed[rows] = _estimate_tail_shape(centered[rows]) > MAX_TAIL_SHAPE
    t = np.nan_to_num(mean / estimate.standard_error, posinf=1e6, neginf=-1e6)
    aligned, size = skewness * np.sign(t), np.abs(t)
    aligned = np.where(aligned < 0, aligned * SKEWNESS_INFLATION, aligned)
    aligned = np.clip(aligned, -MAX_SKEWNESS * SKEWNESS_INFLATION, MAX_RAISING_SKEWNESS)
    statistic = np.maximum(size + aligned * size**2 / 3 + aligned**2 * size**3 / 27, 0)
    # The cubic term is there to keep the transformation monotonic, and must not dominate.
    statistic = np.minimum(statistic, np.where(aligned < 0, size, 1.5 * size))
    # An error of many sds is no accident of the tails, whatever their weight.
    statistic = np.where(is_heavy_tailed & (mean**2 * draw_count < second), 0, statistic)
    factor = np.clip(2 * ess / DOUBLED_DEGREES_OF_FREEDOM_ESS, 1, 2)
    tested, stated = (
        one.degrees_of_freedom * np.where(one.degrees_of_freedom == arguments[-1], factor, 1)
        for one in (estimate, reported)
    )
    p_value = 2 * scipy.special.stdtr(tested, -statistic)
    return MeanTest(mean, reported.standard_error, stated, statistic, p_value, is_heavy_tailed)


def _estimate_tail_shape(centered: Array) -> Array:
    """The estimator of Hill (1975) for each row, from at most its largest 2% of terms."""
    count = min(TAIL_TERM_COUNT, centered.shape[1] // 50)
    largest = np.sort(np.abs(centered), axis=1)[:, -count - 1 :]
    return np.log(largest[:, 1:] / largest[:, :1]).mean(axis=1)


def estimate_variance_of_mean(series: Array) -> Array:
    """The variance of the mean of each row of `series`, shaped (series, draw)."""
    batch_size = max(series.shape[1] // ESS_BATCH_COUNT, 1)
    batch_count = series.shape[1] // batch_size
    means = series[:, : batch_count * batch_size].reshape(-1, batch_count, batch_size).mean(axis=2)
    return means.var(axis=1) / np.nan_to_num(compute_bulk_ess(means[:, None, :]), nan=1)
