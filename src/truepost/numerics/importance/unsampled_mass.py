"""A Metropolis search for mass that a proposal undersamples.

The weights cannot reveal a narrow region that no draw entered. So Markov chains start at the draws
with the largest ratios, and are restricted to ratios at least as large.
"""

from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.distributions.base import ArrayFunction
from truepost.numerics.importance.proposal import Proposal
from truepost.numerics.importance.weighted_sample import WeightedSample
from truepost.numerics.target import replace_nan_with_neg_inf

# The chains, the steps of one stage, and the stages of a complete search.
CHAIN_COUNT, STAGE_STEP_COUNT, STAGE_COUNT = 60, 30, 4
# The search ends early if the Pareto k is below the first value, and no chain has exceeded the
# largest log ratio of the draws by the second. The ratios then have a maximum near the draws'.
_MAX_SETTLED_PARETO_K, _MAX_SETTLED_EXCESS = 0.3, 0.3
# The range of the squared z-score by which unsampled mass is assumed to move a mean or sd.
_SENSITIVITY_RANGE = (3, 20)
# The estimate of the unsampled fraction is capped, so that its odds are finite.
_MAX_FRACTION = 0.95
# One state in this many is kept for fitting, since consecutive ones are nearly equal.
_THINNING = 5


@dataclass
class UnsampledMass:
    """The result of a search.

    Attributes:
        mass: The posterior mass at ratios above those of all draws.
        bias: The resulting error of a mean or sd, in sds.
        states: Points of the chains' last stage.
    """

    mass: float
    bias: float
    states: WeightedSample


def search_unsampled_mass(
    log_density: ArrayFunction,
    proposal: Proposal,
    sample: WeightedSample,
    rng: np.random.Generator,
    stage_count: int = STAGE_COUNT,
) -> UnsampledMass:
    """Estimate the mass from the fraction of states whose ratio exceeds that of every draw."""
    heaviest = np.argsort(sample.log_ratios)[-CHAIN_COUNT:]
    min_ratio, max_ratio = sample.log_ratios[heaviest[[0, -1]]]
    current = WeightedSample(
        sample.points[heaviest], sample.log_densities[heaviest], sample.log_ratios[heaviest]
    )
    for _ in range(stage_count):
        history = []
        for step in proposal.draw_steps(current.points, STAGE_STEP_COUNT, rng):
            history.append(
                current := _move_chains(log_density, proposal, current, step, min_ratio, rng)
            )
        ratios = np.array([state.log_ratios for state in history])
        if (
            sample.pareto_k < _MAX_SETTLED_PARETO_K
            and ratios.max() < max_ratio + _MAX_SETTLED_EXCESS
        ):
            break
    states = sum(history[-1 - _THINNING :: -_THINNING], current)
    unsampled = np.array([state.points for state in history])[ratios > max_ratio]
    if not len(unsampled):
        return UnsampledMass(0.0, 0.0, states)
    weights, fraction = sample.compute_weights(), min(len(unsampled) / ratios.size, _MAX_FRACTION)
    center = weights @ sample.points
    squares = (unsampled - center) ** 2 / (weights @ (sample.points - center) ** 2)
    # The chains have not converged, so the full squared z-score is used in place of half of it.
    sensitivity = np.clip(squares.mean(axis=0).max(), *_SENSITIVITY_RANGE)
    mass = float(weights[heaviest].sum() * fraction / (1 - fraction))
    return UnsampledMass(mass, float(sensitivity * mass), states)


def _move_chains(
    log_density: ArrayFunction,
    proposal: Proposal,
    current: WeightedSample,
    step: Array,
    min_log_ratio: float,
    rng: np.random.Generator,
) -> WeightedSample:
    points = current.points + step
    log_densities = replace_nan_with_neg_inf(log_density(points))
    log_ratios = log_densities - proposal.log_density(points)
    is_accepted = log_densities - current.log_densities > np.log(rng.random(len(points)))
    is_accepted &= log_ratios >= min_log_ratio
    return WeightedSample(
        np.where(is_accepted[:, None], points, current.points),
        np.where(is_accepted, log_densities, current.log_densities),
        np.where(is_accepted, log_ratios, current.log_ratios),
    )
