"""Measure the mass of a funnel that lies beyond every draw of its scale.

Rescaling the group effects with their scale traces a curve through each draw. The posterior along
that curve is known up to a constant, so each draw gives the probability of the unvisited part.
"""

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.score.hierarchy import Funnel, Hierarchy
from truepost.score.mode_weights import MIN_MISSED_MASS, create_missed_mode_reason
from truepost.score.sample import Sample
from truepost.score.skewed_mean import estimate_variance_of_mean
from truepost.verdict.score_result import HypothesisTests, Reason

MAX_FUNNEL_COUNT = 16
CURVE_COUNT = 96
# Each curve is evaluated on a grid with this spacing, this far beyond the draws, in scales. The
# grid passes through the draw, so the probabilities on it are exact however coarse it is.
GRID_SPACING, GRID_MARGIN = 0.8, 4.0
MAX_GRID_SIZE = 32
# The mode search holds scales fixed, so a few curves extend this far on the unconstrained space: a
# factor of 3,000, within which log densities are still accurate.
LONG_CURVE_COUNT, LONG_CURVE_MARGIN, MAX_LONG_GRID_SIZE = 8, 8.0, 256
# Correct draws leave a mass of about Exponential(1) / ESS beyond their extreme. A pass is refused
# above MISSED_MASS_FACTOR / ESS, within these limits.
MISSED_MASS_FACTOR, MISSED_MASS_LIMITS = 6.0, (0.01, 0.03)
# The ESS in the far tail is taken to be this fraction of the ESS at TAIL_PROBABILITY.
TAIL_PROBABILITY, TAIL_ESS_FRACTION = 0.1, 0.5


def run_funnel_tests(
    sample: Sample, hierarchy: Hierarchy
) -> tuple[list[HypothesisTests], list[Reason]]:
    tests, reasons = [], {}
    for funnel in hierarchy.funnels[:MAX_FUNNEL_COUNT]:
        column = funnel.coordinate
        if sample.is_censored[:, column].any():
            continue
        name, element = str(sample.layout.variable[column]), sample.layout.element[column]
        mass, point = _find_distant_mass(sample, hierarchy, funnel)
        if mass > MIN_MISSED_MASS:
            reasons[name] = create_missed_mode_reason(name, mass, point)
        for side, masses in _compute_missed_masses(sample, hierarchy, funnel).items():
            position = side * sample.points[:, column]
            in_tail = (position >= np.quantile(position, 1 - TAIL_PROBABILITY)).astype(float)
            variance = max(estimate_variance_of_mean(in_tail[None])[0], 1e-300)
            ess = min(in_tail.var() / variance, sample.draw_count)
            mass = masses.mean()
            lower_bound = max(mass - 2 * masses.std() / np.sqrt(len(masses)), 0)
            # The probability that independent draws all miss a region of that mass.
            log_p_value = TAIL_ESS_FRACTION * ess * np.log1p(-min(lower_bound, 0.999))
            end = "smallest" if side * sample.layout.sign[column] < 0 else "largest"
            statistic = -scipy.special.ndtri_exp(log_p_value - np.log(2))
            tests.append(
                HypothesisTests.from_columns(
                    name, element, "funnel", f"missing its {end} values", mass,
                    np.exp(log_p_value), statistic,
                )
            )  # fmt: skip
            if mass > np.clip(MISSED_MASS_FACTOR / max(ess, 1), *MISSED_MASS_LIMITS):
                message = (
                    f"The draws miss the {end} values of {name}, which hold about {mass:.0%} of "
                    "the posterior mass in a funnel."
                )
                reasons[name] = Reason(
                    "unvisited_funnel", name, message, direction=end, effect_size=mass
                )
    return tests, list(reasons.values())


def _compute_missed_masses(
    sample: Sample, hierarchy: Hierarchy, funnel: Funnel
) -> dict[int, Array]:
    """The probability (curve,) below the smallest (-1) and above the largest (1) draw."""
    margin = GRID_MARGIN * sample.scale[funnel.coordinate]
    weights, excess = _weigh_curves(sample, hierarchy, funnel, CURVE_COUNT, margin, MAX_GRID_SIZE)
    return {side: (weights * (side * excess > 0)).sum(axis=0) for side in (-1, 1)}


def _find_distant_mass(sample: Sample, hierarchy: Hierarchy, funnel: Funnel) -> tuple[float, Array]:
    """The probability beyond the grids of `_compute_missed_masses`, in the median curve.

    Also returns the draws' center, with the scale at its most probable value in that region.
    """
    column, point = funnel.coordinate, sample.center.copy()
    margin = GRID_MARGIN * sample.scale[column]
    if margin >= LONG_CURVE_MARGIN:
        return 0.0, point
    weights, excess = _weigh_curves(
        sample, hierarchy, funnel, LONG_CURVE_COUNT, LONG_CURVE_MARGIN, MAX_LONG_GRID_SIZE
    )
    weights = weights * (np.abs(excess) > margin)
    distance = excess.flat[weights.argmax()]
    point[column] = distance + (np.max if distance > 0 else np.min)(sample.points[:, column])
    return float(np.median(weights.sum(axis=0))), point


@np.errstate(over="ignore", invalid="ignore")
def _weigh_curves(
    sample: Sample,
    hierarchy: Hierarchy,
    funnel: Funnel,
    curve_count: int,
    margin: float,
    max_grid_size: int,
) -> tuple[Array, Array]:
    """The probability of each grid point on its curve, and its signed distance beyond the draws.

    Both are shaped (grid point, curve). The grids extend `margin` beyond the draws.
    """
    column, members = funnel.coordinate, funnel.members
    low, high = sample.points[:, column].min(), sample.points[:, column].max()
    spacing = max(GRID_SPACING * sample.scale[column], (high - low + 2 * margin) / max_grid_size)
    rows = sample.select_evenly(curve_count)
    origins, locations = sample.points[rows], hierarchy.locations[np.ix_(rows, members)]
    first = np.ceil((low - margin - origins[:, column]) / spacing)
    shifts = spacing * (first + np.arange(int((high - low + 2 * margin) / spacing))[:, None])
    log_weights = np.empty_like(shifts)
    for index, shift in enumerate(shifts):
        points = origins.copy()
        points[:, column] += shift
        factors = np.exp(shift[:, None] * funnel.powers)
        points[:, members] = locations + factors * (origins[:, members] - locations)
        log_weights[index] = sample.log_density(points)[0] + shift * funnel.powers.sum()
    weights = np.nan_to_num(scipy.special.softmax(log_weights, axis=0))
    grid = origins[:, column] + shifts
    return weights, grid - np.clip(grid, low, high)
