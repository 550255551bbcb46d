"""Fit a proposal to a density: first its bulk, by EM, and then the regions that it undersamples."""

import numpy as np

from truepost.core.budget import get_budget
from truepost.distributions.base import ArrayFunction
from truepost.numerics.importance.proposal import Proposal
from truepost.numerics.importance.unsampled_mass import search_unsampled_mass
from truepost.numerics.importance.weighted_sample import WeightedSample, draw_weighted

_MAX_ROUNDS, _MAX_BULK_COMPONENTS, _MAX_PILOT_DRAWS = 30, 12, 20_000
# The bulk is fitted once the ESS per draw exceeds the first value. Above the second, it is fitted
# well enough to wait less for an improvement, and above the third to add components.
_ADEQUATE_EFFICIENCY, _FAIR_EFFICIENCY, _MIN_GROWTH_EFFICIENCY = 0.45, 0.25, 0.1
# A proposal that is still poor in this round takes about this many further evaluations.
_SLOW_ROUND, _SLOW_EVALUATIONS = 4, 600_000
# The total weight of the bulk components that one round adds.
_GROWTH_WEIGHT = 0.25
# Tail components are added, in at most this many rounds, until a pilot has a lower Pareto k.
_MAX_TAIL_ROUNDS, _ADEQUATE_PARETO_K = 3, 0.35
# The tail components of one round, their total weight, and the EM steps that fit them.
_TAIL_COMPONENT_COUNT, _TAIL_WEIGHT, _TAIL_EM_STEPS = 4, 0.15, 5


def count_pilot_draws(dimension: int, component_count: int = 1) -> int:
    """Enough draws to estimate the covariance of each component."""
    count = (2000 + 150 * dimension + 2 * dimension**2) * (3 + component_count) // 4
    return min(count, _MAX_PILOT_DRAWS)


def adapt_bulk(
    log_density: ArrayFunction, proposal: Proposal, rng: np.random.Generator, point_cost: float
) -> tuple[Proposal, WeightedSample]:
    """Refit the proposal until it is adequate or stops improving. Also return its last pilot.

    `point_cost` is the nominal seconds of one evaluation, from which the work is predicted.
    """
    batches: list[WeightedSample] = []
    best, stall_count = 0.0, 0
    for round_index in range(_MAX_ROUNDS):
        draw_count = count_pilot_draws(proposal.means.shape[1], len(proposal.mixture_weights))
        batches = [*batches[-3:], draw_weighted(log_density, proposal, draw_count, rng)]
        efficiency = batches[-1].efficiency
        # While the weights are degenerate, the tempering power measures progress.
        progress = efficiency + 0.1 * batches[-1].tempering_power
        stall_count = 0 if progress > 1.1 * best else stall_count + 1
        best = max(best, progress)
        is_adequate = efficiency > _ADEQUATE_EFFICIENCY
        has_stalled = stall_count >= (3 if efficiency > _FAIR_EFFICIENCY else 5)
        if is_adequate or has_stalled or round_index == _MAX_ROUNDS - 1:
            break
        if round_index == _SLOW_ROUND and best < 2 * _MIN_GROWTH_EFFICIENCY:
            get_budget().require(_SLOW_EVALUATIONS * point_cost, "A slowly converging proposal")
        grow = stall_count > 0 or (round_index > 0 and efficiency > _MIN_GROWTH_EFFICIENCY)
        proposal = _refit(proposal, batches, grow, rng)
    return proposal, batches[-1]


def adapt_tails(
    log_density: ArrayFunction, proposal: Proposal, pilot: WeightedSample, rng: np.random.Generator
) -> tuple[Proposal, WeightedSample]:
    """Add components until the ratios have a light tail. `pilot` holds draws of `proposal`."""
    for _ in range(_MAX_TAIL_ROUNDS):
        if pilot.pareto_k < _ADEQUATE_PARETO_K:
            break
        unsampled = search_unsampled_mass(log_density, proposal, pilot, rng, stage_count=1)
        proposal = add_tail_components(proposal, unsampled.states, rng)
        pilot = draw_weighted(log_density, proposal, count_pilot_draws(pilot.points.shape[1]), rng)
    return proposal, pilot


def add_tail_components(
    proposal: Proposal, states: WeightedSample, rng: np.random.Generator
) -> Proposal:
    """Add components that are fitted to `states`, which follow the target at its largest ratios.

    Weighting them by their ratios fits p²/q, whose integral is the variance of the weights.
    """
    weights = states.compute_weights(states.tempering_power / 2)
    locations = states.points[rng.choice(len(weights), _TAIL_COMPONENT_COUNT, p=weights)]
    components = proposal.build_nearby_components(locations)
    for _ in range(_TAIL_EM_STEPS):
        components = components.refit(states.points, weights)
    return proposal.mix(components, _TAIL_WEIGHT)


def _refit(
    proposal: Proposal, batches: list[WeightedSample], grow: bool, rng: np.random.Generator
) -> Proposal:
    """Fit to tempered weights, which interpolate between the proposal and the target."""
    powers = [batch.tempering_power for batch in batches]
    # Earlier samples are reused only if they are tempered to nearly the same density.
    pairs = [(b, p) for b, p in zip(batches, powers, strict=True) if p > 0.6 or b is batches[-1]]
    points = np.concatenate([batch.points for batch, _ in pairs])
    weights = np.concatenate(
        [batch.compute_weights(power) * batch.compute_ess(power) for batch, power in pairs]
    )
    # Low-weight points are thinned without bias, since they cost as much as the others.
    threshold = 0.5 * (weights @ weights) / weights.sum() * max(1, weights.sum() / 10_000)
    kept = rng.random(len(weights)) * threshold < weights
    points, weights = points[kept], np.maximum(weights[kept], threshold)
    capacity = _MAX_BULK_COMPONENTS - len(proposal.mixture_weights)
    if grow := grow and capacity > 0:
        undersampled = rng.choice(len(points), min(capacity, 2), p=weights**2 / (weights @ weights))
        proposal = proposal.mix(
            proposal.build_nearby_components(points[undersampled]), _GROWTH_WEIGHT
        )
    for _ in range(4 if grow else 2):
        proposal = proposal.refit(points, weights)
    return proposal
