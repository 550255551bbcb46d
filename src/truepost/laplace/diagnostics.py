"""The accuracy of a weighted sample, and the checks that it must pass."""

from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.laplace.annealing import WeightedDraws
from truepost.numerics.importance.sampler import MAX_PARETO_K
from truepost.numerics.importance.weighted_sample import estimate_pareto_k

# Above this Pareto shape the weights have infinite variance, and the sample overestimates its ESS.
FINITE_VARIANCE_K, ESS_PENALTY = 0.5, 10
# The Pareto shape is at most this multiple of Hill's estimate.
HILL_FACTOR = 2.5
# Below this bound the largest weights are equal but for rounding, and have no shape to fit.
MIN_FITTED_K = 1e-6
# Bins of each hyperparameter's normal score, from the center outward.
SCORE_EDGES = np.array([0, 0.7, 1.3, 1.8, 2.3, 2.8, 3.3, 3.8, 4.4, 5])
# The field is unresolved in a bin if the median and the 84% quantile of the log weights are this
# far apart. The mean weight of the bin then rests on draws that are too rare to have been seen.
MAX_LOG_WEIGHT_SPREAD, MIN_BIN_SIZE = 3.0, 12
BLOCK_VALUES = 500_000


@dataclass(frozen=True)
class Diagnostics:
    """The quality of a weighted sample.

    Attributes:
        effective_size: The lowest over the location and the scale of every coordinate. It
            includes the bias from unresolved tails.
        log_mass: The log integral of the density.
    """

    pareto_k: float
    effective_size: float
    log_mass: float
    log_mass_error: float

    @property
    def error(self) -> float:
        """In posterior sds. It is infinite if the weights are too heavy-tailed to estimate it."""
        return self.effective_size**-0.5 if self.pareto_k < MAX_PARETO_K else np.inf


def diagnose_draws(draws: WeightedDraws) -> Diagnostics:
    weights, count = draws.weights, len(draws.points)
    pareto_k = _bound_pareto_k(weights)
    inflation = 1 + ESS_PENALTY * max(pareto_k - FINITE_VARIANCE_K, 0)
    bias, missing_mass = estimate_unresolved_tails(draws)
    variance = inflation * max(float(weights @ weights), _compute_max_variance(draws))
    return Diagnostics(
        pareto_k,
        float(1 / (variance + bias**2)),
        float(np.logaddexp.reduce(draws.log_ratios) - np.log(count)),
        float(np.sqrt(inflation * max(weights @ weights - 1 / count, 0) + missing_mass**2)),
    )


def estimate_log_weight_variance(log_ratios: Array) -> float:
    """The variance v of log-normal weights whose roots have the same ESS. The efficiency is e⁻ᵛ.

    This is usable where the ESS of a pilot's weights is not. Where even the roots degenerate, the
    upper quantiles take over.
    """
    if not (spread := _compute_upper_spread(log_ratios)) < np.inf:
        return np.inf
    roots = scipy.special.softmax(log_ratios / 2)
    return float(max(4 * np.log(len(roots) * (roots @ roots)), spread**2))


def _compute_upper_spread(values: Array) -> float:
    """The sd of a normal distribution with the same median and 84% quantile."""
    return float(np.diff(np.quantile(values, [0.5, 0.84], method="nearest"))[0])


def _bound_pareto_k(weights: Array) -> float:
    """The PSIS diagnostic, limited by the estimator of Hill (1975) on the same 3 √n weights."""
    if not np.isfinite(weights).all():
        return np.inf
    tail = np.sort(weights)[-int(3 * np.sqrt(len(weights))) - 1 :]
    if not tail[0]:
        return np.inf
    # The shape of the excesses is irrelevant while they are small beside the weights. Hill's
    # estimate accounts for that, and agrees with the shape in a tail that matters.
    bound = float(HILL_FACTOR * np.log(tail[1:] / tail[0]).mean())
    return min(bound, estimate_pareto_k(weights)) if bound > MIN_FITTED_K else bound


def _compute_max_variance(draws: WeightedDraws) -> float:
    """The largest delta-method variance of a coordinate's location or scale, in its own sds."""
    rows = np.flatnonzero(draws.weights > 0)
    weights, maximum = draws.weights[rows], 0.0
    block_size = max(1, BLOCK_VALUES // max(len(rows), 1))
    for start in range(0, draws.points.shape[1], block_size):
        block = draws.points[rows, start : start + block_size]
        block -= weights @ block
        for statistic in (block, np.abs(block)):
            squares = np.square(statistic - (mean := weights @ statistic))
            # The error of a scale is relative to that scale.
            variances = weights**2 @ squares / np.maximum(weights @ squares, mean**2)
            maximum = np.maximum(maximum, variances.max())
    return float(maximum)


def estimate_unresolved_tails(draws: WeightedDraws) -> tuple[float, float]:
    """The bias in sds, and the missing mass, from hyperparameters at which the proposal fails.

    There, as in the neck of a funnel, all weights that were drawn are small, so neither their
    variance nor their tail shows it. The mass is extrapolated from the bins before the failure.
    """
    bias = missing_mass = 0.0
    for scores in (*draws.scores.T, *-draws.scores.T):
        bins = np.searchsorted(SCORE_EDGES, scores)
        masses = np.bincount(bins, draws.weights, len(SCORE_EDGES) + 1)
        for index in range(1, len(SCORE_EDGES)):
            corrections = draws.log_corrections[bins == index]
            if len(corrections) < MIN_BIN_SIZE:
                break
            # Either may vary with the other hyperparameters, but a failed field spreads both.
            spreads = map(_compute_upper_spread, (corrections, draws.log_ratios[bins == index]))
            if not any(spread < MAX_LOG_WEIGHT_SPREAD for spread in spreads):
                inner, outer = masses[index - 2 : index] if index > 2 else (1, 1)
                mass = outer * min(outer / inner, 1) if outer else 0.0
                bias, missing_mass = bias + mass * SCORE_EDGES[index], missing_mass + mass
                break
    return bias, missing_mass
