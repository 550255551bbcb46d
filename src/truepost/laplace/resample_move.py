"""The resample-move step of sequential Monte Carlo (Gilks and Berzuini 2001).

It serves where annealed weights are even in the bulk, but too heavy-tailed to reach the error on
their own. The draws are resampled, and the copies then diverge by Metropolis moves that keep the
posterior invariant. The descendants of each draw are an independent replicate, and the spread of
those families gives the error (Chan and Lai 2013), however well the moves mix.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import scipy

from truepost.core.budget import Budget, get_budget, use_budget
from truepost.core.parallel import map_in_threads
from truepost.core.types import Array
from truepost.laplace.annealing import (
    FieldState,
    Schedule,
    WeightedDraws,
    apply_impulse,
    choose_batch_size,
    draw_weighted,
    evaluate_field,
    rotate_phase,
)
from truepost.laplace.diagnostics import Diagnostics, diagnose_draws, estimate_unresolved_tails
from truepost.laplace.proposal import Conditionals, JointProposal
from truepost.laplace.target import METHOD_NAME, LaplaceFailure
from truepost.numerics.importance.weighted_sample import resample_systematically

# The annealed draws that are resampled, the least ESS of their weights, and the most bias in sds
# that unresolved tails may cause.
ANNEALED_COUNT, MIN_ANNEALED_ESS, MAX_BIAS = 2000, 80, 0.025
# How often stationary moves are refused for a drift, over all coordinates.
DRIFT_LEVEL = 0.002
# The particles for each unit of the ESS that is required. Each gives about 5 of those.
PARTICLES_PER_ESS = 0.46
# The sweeps that are discarded while the copies diverge, and those that are kept.
DISCARDED_SWEEPS, KEPT_SWEEPS = 6, 20
# A sweep has this many independence proposals for the hyperparameters, and Hamiltonian
# trajectories of so many steps for the field.
PROPOSAL_COUNT, TRAJECTORY_COUNT, TRAJECTORY_LENGTH = 2, 3, 6
# Each trajectory draws its angle from this range, so that some suit a narrow region.
ANGLE_RANGE = (0.1, 0.5)


def draw_moved(
    proposal: JointProposal, schedule: Schedule, max_error: float, rng: np.random.Generator
) -> tuple[WeightedDraws, Diagnostics]:
    """Equally weighted draws. The log integral is that of the annealed draws before the moves."""
    particle_count = round(PARTICLES_PER_ESS / max_error**2)
    move_work = particle_count * _estimate_particle_work(proposal)
    work = ANNEALED_COUNT * schedule.estimate_work(proposal) + move_work
    get_budget().require(work, METHOD_NAME)
    annealed = draw_weighted(proposal, schedule, ANNEALED_COUNT, rng, is_pilot=True)
    diagnostics, size = diagnose_draws(annealed), 1 / (annealed.weights @ annealed.weights)
    # Moves cannot enter a range of the hyperparameters in which the proposal fails.
    bias = estimate_unresolved_tails(annealed)[0]
    if not (size > MIN_ANNEALED_ESS and bias < MAX_BIAS):
        raise LaplaceFailure(
            f"the weights are too uneven to resample: their effective size is {size:,.0f} in "
            f"{ANNEALED_COUNT:,} draws, and they may miss mass worth {bias:.2g} sd"
        )
    proposal.refit_hyperparameters(annealed.scores, annealed.weights)
    proposal.target.charge_work(0, move_work)
    points, ancestors = _resample_and_move(proposal, annealed, particle_count, rng)
    error, drift = estimate_family_error(points, ancestors)
    if not drift < -scipy.special.ndtri(DRIFT_LEVEL / (4 * proposal.target.size)):
        raise LaplaceFailure(f"the resampled draws still drift, with a z-score of {drift:.1f}")
    points, empty = np.concatenate(points), np.empty(0)
    log_ratios = np.full(len(points), diagnostics.log_mass)
    return (
        WeightedDraws(points, empty, log_ratios, empty, empty, empty),
        replace(diagnostics, pareto_k=0.0, effective_size=1 / (error**2 + bias**2)),
    )


def _estimate_particle_work(proposal: JointProposal) -> float:
    """The nominal seconds of all sweeps of one particle."""
    step_work = proposal.approximator.step_work
    work = (PROPOSAL_COUNT + 1) * (proposal.draw_work + proposal.refit_work + step_work)
    work += TRAJECTORY_COUNT * TRAJECTORY_LENGTH * step_work
    return (DISCARDED_SWEEPS + KEPT_SWEEPS) * work


def _resample_and_move(
    proposal: JointProposal, draws: WeightedDraws, particle_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Equally weighted points (sweep, particle, coordinate), and each particle's ancestor.

    `draws` must hold their whitened fields.
    """
    ancestors = np.sort(resample_systematically(draws.weights, particle_count, rng))
    batches = np.array_split(ancestors, -(-particle_count // choose_batch_size(proposal)))

    def move_batch(item: tuple[Array, np.random.Generator]) -> Array:
        rows, generator = item
        # Threads would race to charge a shared budget.
        with use_budget(Budget()), np.errstate(all="ignore"):
            return _run_sweeps(proposal, draws.scores[rows], draws.whitened[rows], generator)

    points = map_in_threads(move_batch, zip(batches, rng.spawn(len(batches)), strict=True))
    return np.concatenate(points, axis=1), ancestors


def estimate_family_error(points: Array, ancestors: Array) -> tuple[float, float]:
    """The largest standard error of a location or a scale in sds, and the largest drift.

    The drift is a z-score of the change from the first half of the sweeps to the second. It shows
    mass that the weighted draws missed, and that the moves are still finding.
    """
    particle_count = points.shape[1]
    membership = scipy.sparse.csr_array(
        (np.full(particle_count, 1 / particle_count), (ancestors, np.arange(particle_count)))
    )

    def compute_standard_error(values: Array) -> Array:
        return np.linalg.norm(membership @ (values - values.mean(axis=0)), axis=0)

    error = drift = 0.0
    deviations = points - points.mean(axis=(0, 1))
    for statistic in (deviations, np.abs(deviations)):
        # The error of a scale is relative to that scale.
        unit = np.maximum(statistic.std(axis=(0, 1)), statistic.mean(axis=(0, 1)))
        first, second = (half.mean(axis=0) for half in np.array_split(statistic, 2))
        error = np.maximum(error, np.max(compute_standard_error((first + second) / 2) / unit))
        change = second - first
        drift = np.maximum(drift, np.max(abs(change.mean(axis=0)) / compute_standard_error(change)))
    return float(error), float(drift)


def _run_sweeps(
    proposal: JointProposal, scores: Array, whitened: Array, rng: np.random.Generator
) -> Array:
    """The points of the kept sweeps, shaped (sweep, particle, coordinate)."""
    target, points = proposal.target, []
    conditionals = proposal.build_conditionals(scores)
    state = evaluate_field(target, conditionals, whitened)
    for _ in range(DISCARDED_SWEEPS + KEPT_SWEEPS):
        log_weights = state.log_ratios - proposal.compute_log_density(scores)
        for _ in range(PROPOSAL_COUNT):
            trials = proposal.draw_scores(len(scores), rng)
            trial = evaluate_field(target, proposal.build_conditionals(trials), state.whitened)
            trial_weights = trial.log_ratios - proposal.compute_log_density(trials)
            is_accepted = log_weights - trial_weights < rng.standard_exponential(len(scores))
            scores[is_accepted] = trials[is_accepted]
            log_weights[is_accepted] = trial_weights[is_accepted]
        conditionals = proposal.build_conditionals(scores)
        state = evaluate_field(target, conditionals, state.whitened)
        for _ in range(TRAJECTORY_COUNT):
            _move_field(proposal, conditionals, state, rng)
        points.append(target.join_points(conditionals.hyperparameters, state.field))
    return np.array(points[DISCARDED_SWEEPS:])


def _move_field(
    proposal: JointProposal, conditionals: Conditionals, state: FieldState, rng: np.random.Generator
) -> None:
    """Update `state` in place by one Metropolis-adjusted trajectory."""
    evaluate, count = partial(evaluate_field, proposal.target, conditionals), len(state.whitened)
    angles, momentum = rng.uniform(*ANGLE_RANGE, (count, 1)), rng.normal(size=state.whitened.shape)
    trial, energy_change, length = state, state.log_ratios.copy(), np.tan(angles / 2)
    for _ in range(TRAJECTORY_LENGTH):
        energy_change += apply_impulse(momentum, length * trial.residuals)
        whitened, momentum = rotate_phase(trial.whitened, momentum, angles)
        trial = evaluate(whitened)
        energy_change += apply_impulse(momentum, length * trial.residuals)
    is_accepted = energy_change - trial.log_ratios < rng.standard_exponential(count)
    for current, proposed in zip(state, trial, strict=True):
        current[is_accepted] = proposed[is_accepted]
