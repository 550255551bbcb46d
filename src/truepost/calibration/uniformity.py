"""Four exact tests of uniformity for each quantity, under one Bonferroni correction.

Rank statistics lie in (0, 1), and are shaped (simulation, quantity). Under a correct posterior
each column is exactly uniform, so its normal scores are independent standard normals. Three tests
examine the scores' mean, their variance, and the ECDF. The ranks are uniform conditional on the
data too, so the fourth tests that summaries of the data do not predict them.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import scipy

from truepost.core.types import Array

# The ECDF is tested at these points, which are symmetric about 0.5.
ECDF_GRID = np.array([0.005, 0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99, 0.995])
# The probability of detecting an effect of the size that a pass states.
POWER = 0.9
# Four tests, each with two tails.
_TAILS_PER_QUANTITY = 8
# The F test uses at most one summary for this many simulations, which keeps it powerful.
_SIMULATIONS_PER_SUMMARY = 4
# A smaller singular value, relative to the largest, belongs to collinear summaries.
_RANK_TOLERANCE = 1e-8
# With k draws, the detectable effects grow by 1 + penalty / k. These bounds are empirical.
_BIAS_PENALTY, _SD_PENALTY = 1.5, 8


class FailureType(StrEnum):
    """How a posterior is miscalibrated. Reports show and store the values."""

    BIASED_HIGH = "biased high"
    BIASED_LOW = "biased low"
    TOO_NARROW = "too narrow"
    TOO_WIDE = "too wide"
    DATA_DEPENDENT = "out of step with the data"
    NON_UNIFORM = "misshapen"


@dataclass(frozen=True)
class RankStatistics:
    """What the rank statistics of one quantity show about its posterior.

    Attributes:
        bias: The mean excess of the posterior over the true value, in posterior sds.
        sd_ratio: The posterior's sd over the correct one. Both understate a large effect.
        coverage_50: How often the central 50% interval contained the true value.
        coverage_90: The same for the 90% interval.
        p_value: Adjusted for every test of every quantity, so it compares with alpha directly.
        problem: The failure types as text, or "" if there are none.
    """

    name: str
    bias: float
    sd_ratio: float
    coverage_50: float
    coverage_90: float
    p_value: float
    problem: str


class RankTestResult(NamedTuple):
    statistics: RankStatistics
    failure_types: tuple[FailureType, ...]


def run_rank_tests(
    ranks: Array, names: list[str], alpha: float, summaries: Array | None = None
) -> list[RankTestResult]:
    """Test each column, at a family-wise error rate `alpha`. `summaries` is (simulation, k)."""
    count, scores = len(ranks), scipy.special.ndtri(ranks)
    bias, variance = -scores.mean(axis=0), scores.var(axis=0, ddof=1)
    chi2, binom, sum_of_squares = scipy.stats.chi2, scipy.stats.binom, (count - 1) * variance
    below, points = compute_ecdf_counts(ranks), ECDF_GRID[:, None]
    ecdf_tails = np.minimum(binom.cdf(below, count, points), binom.sf(below - 1, count, points))
    tails = [
        scipy.special.ndtr(-abs(bias) * np.sqrt(count)),
        np.minimum(chi2.cdf(sum_of_squares, count - 1), chi2.sf(sum_of_squares, count - 1)),
        len(ECDF_GRID) * ecdf_tails.min(axis=0),
        _test_data_dependence(scores, np.empty((count, 0)) if summaries is None else summaries) / 2,
    ]
    p_values = np.minimum(_TAILS_PER_QUANTITY * len(names) * np.array(tails), 1)
    coverages, results = compute_coverage(ranks, np.array([0.5, 0.9])), []
    for i, name in enumerate(names):
        types = _classify_failure(bias[i], variance[i], p_values[:, i] < alpha)
        statistics = RankStatistics(
            name,
            bias=float(bias[i]),
            sd_ratio=float(variance[i] ** -0.5),
            coverage_50=float(coverages[0, i]),
            coverage_90=float(coverages[1, i]),
            p_value=float(p_values[:, i].min()),
            problem=" and ".join(types),
        )
        results.append(RankTestResult(statistics, types))
    return results


def _test_data_dependence(scores: Array, summaries: Array) -> Array:
    """The p-values (quantity,) of an F test for the regression of the scores on the summaries.

    A density that ignores the data has the prior as its posterior, and a constant log likelihood.
    All its ranks are uniform, so only this test detects it.
    """
    count = len(scores)
    # A rank transform bounds the heavy tails of data from a wide prior.
    summaries = summaries[:, : count // _SIMULATIONS_PER_SUMMARY]
    design = scipy.stats.rankdata(summaries, axis=0) - (count + 1) / 2
    if not design.any():
        return np.ones(scores.shape[1])
    vectors, singular_values, _ = np.linalg.svd(design, full_matrices=False)
    basis = vectors[:, singular_values > _RANK_TOLERANCE * singular_values[0]]
    centered, rank = scores - scores.mean(axis=0), basis.shape[1]
    r_squared = ((basis.T @ centered) ** 2).sum(axis=0) / (centered**2).sum(axis=0)
    return np.asarray(scipy.stats.beta.sf(r_squared, rank / 2, (count - 1 - rank) / 2))


def _classify_failure(bias: float, variance: float, is_rejected: Array) -> tuple[FailureType, ...]:
    rejects_mean, rejects_variance, _, rejects_independence = is_rejected
    types = []
    if rejects_mean:
        types.append(FailureType.BIASED_HIGH if bias > 0 else FailureType.BIASED_LOW)
    # A bias over 1 sd concentrates the ranks at one end, which lowers their variance too.
    if rejects_variance and (variance > 1 or abs(bias) < 1):
        types.append(FailureType.TOO_NARROW if variance > 1 else FailureType.TOO_WIDE)
    if is_rejected.any() and not types:
        return (FailureType.DATA_DEPENDENT if rejects_independence else FailureType.NON_UNIFORM,)
    return tuple(types)


def compute_ecdf_counts(ranks: Array) -> Array:
    """The number of ranks at or below each point of GRID, shaped (point, quantity)."""
    return np.array([(ranks <= point).sum(axis=0) for point in ECDF_GRID])


def compute_coverage(ranks: Array, probabilities: Array) -> Array:
    """The coverage of the central interval of each probability, shaped (interval, quantity)."""
    distance = 2 * abs(ranks - 0.5)
    return np.array([(distance <= probability).mean(axis=0) for probability in probabilities])


def compute_confidence_band(
    probabilities: Array, count: int, columns: int, alpha: float
) -> tuple[Array, Array]:
    """Lower and upper limits on a binomial proportion of `count` trials, for each probability.

    They hold simultaneously for all the probabilities and for `columns` quantities. On GRID, an
    ECDF leaves them exactly when the ECDF test rejects it.
    """
    tail = alpha / (_TAILS_PER_QUANTITY * columns * len(probabilities))
    distribution = scipy.stats.binom(count, probabilities)
    return distribution.ppf(tail) / count, distribution.isf(tail) / count


def compute_detectable_effects(
    count: int, quantity_count: int, kept_draws: int, alpha: float
) -> tuple[float, float]:
    """The bias in sds, and the relative error of an sd, that `count` simulations detect at POWER.

    They hold for an effect on one continuous quantity that is the same in every simulation.
    """
    tail = alpha / (_TAILS_PER_QUANTITY * quantity_count)
    norm, chi2 = scipy.stats.norm, scipy.stats.chi2
    bias = (norm.isf(tail) + norm.ppf(POWER)) / np.sqrt(count)
    # An sd that is too large is harder to detect than one that is too small.
    sd_error = np.sqrt(chi2.ppf(POWER, count - 1) / chi2.ppf(tail, count - 1)) - 1
    bias_factor, sd_factor = 1 + _BIAS_PENALTY / kept_draws, 1 + _SD_PENALTY / kept_draws
    return float(bias * bias_factor), float(sd_error * sd_factor)
