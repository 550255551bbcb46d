"""Tune the proposal and the annealing on pilots, then weight one fresh sample."""

from dataclasses import dataclass

import numpy as np

from truepost.core.budget import get_budget
from truepost.laplace.annealing import Schedule, WeightedDraws, draw_weighted
from truepost.laplace.diagnostics import (
    Diagnostics,
    diagnose_draws,
    estimate_log_weight_variance,
)
from truepost.laplace.proposal import JointProposal
from truepost.laplace.resample_move import draw_moved
from truepost.laplace.target import METHOD_NAME, ApproximationFailure, LaplaceFailure
from truepost.numerics.importance.sampler import MAX_PARETO_K

# The error in posterior sds that is sought by default, and the largest that is accepted.
DEFAULT_ERROR, MAX_ERROR = 0.01, 0.03
# A verdict has little use for a reference with more than this multiple of its target error.
MAX_TARGET_MULTIPLE = 2.5
# Beyond the first number of nominal seconds, a sample aims only at the largest error.
PREFERRED_WORK, MAX_SAMPLE_WORK = 10.0, 60.0
PREFERRED_WORK_WITH_TARGET = 2.0
# A sample is planned for these multiples of the ESS that is sought, and of the least one.
ESS_MARGIN, MIN_ESS_MARGIN = 1.2, 1.7
MAX_DRAWS, MAX_STORED_VALUES = 200_000, 40_000_000
# A pilot takes about this many nominal seconds, within these numbers of draws.
PILOT_WORK, PILOT_SIZE_LIMITS = 0.08, (200, 1500)
CORRECTION_COUNT = 2
# Variances of the log weights: that needs no annealing, and that a sample may have at most.
GOOD_VARIANCE, MAX_VARIANCE = 0.35, 1.8
STEP_COUNTS, INITIAL_ANGLE = (3, 8, 20, 50, 120), 0.6
# Tuning gives up if more steps leave this fraction of the variance, and more than this variance.
STALL_FRACTION, HOPELESS_VARIANCE = 0.8, 5.0
# After this many steps, a variance in this range calls for resampling and moves.
MOVED_STEP_COUNT, MOVED_VARIANCE_RANGE = 50, (0.8, 3.5)
# Above the second variance, steps that are shorter by this factor are tried too.
ANGLE_FACTOR, MIN_VARIANCE_FOR_SHORTER_STEPS = 0.6, 0.7
COMPARED_QUANTILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
# A sample that fails is repeated with this many times the steps, and this fraction of the angle.
ATTEMPT_COUNT, RETRY_STEP_FACTOR, RETRY_ANGLE_FACTOR = 3, 2.5, 0.75
# A sample of over these nominal seconds is preceded by a pilot of this fraction of its size.
LARGE_SAMPLE_WORK, LARGE_PILOT_FRACTION = 15.0, 0.12
# A sample with a lower ESS than this is not repeated.
HOPELESS_ESS = 20


@dataclass(frozen=True)
class Sample:
    draws: WeightedDraws
    diagnostics: Diagnostics
    schedule: Schedule
    is_moved: bool = False


def get_max_error() -> float:
    """The largest error that is accepted under the active budget, in posterior sds."""
    return min(MAX_TARGET_MULTIPLE * (get_budget().target_error or MAX_ERROR), MAX_ERROR)


def draw_sample(proposal: JointProposal, rng: np.random.Generator) -> Sample:
    """A sample with an error of at most `get_max_error()`, and no draw that tuned the proposal."""
    schedule, variance = _tune_schedule(proposal, rng)
    sample = None
    if not _needs_moves(proposal, schedule, variance):
        sample = _draw_weighted_sample(proposal, schedule, variance, rng)
    if sample is None:
        draws, diagnostics = draw_moved(proposal, schedule, get_max_error(), rng)
        sample = Sample(draws, diagnostics, schedule, is_moved=True)
    if not (diagnostics := sample.diagnostics).error < get_max_error():
        raise LaplaceFailure(
            f"Pareto k is {diagnostics.pareto_k:.2f} (it must be under {MAX_PARETO_K}) and the "
            f"effective size is {diagnostics.effective_size:,.0f} (it must reach "
            f"{get_max_error() ** -2:,.0f})"
        )
    return sample


def _needs_moves(proposal: JointProposal, schedule: Schedule, variance: float) -> bool:
    """Whether the last kind of proposal has weights that more annealing evens out too slowly."""
    is_long = schedule.step_count >= MOVED_STEP_COUNT and proposal.approximator.is_variational
    return is_long and MOVED_VARIANCE_RANGE[0] < variance < MOVED_VARIANCE_RANGE[1]


def _draw_weighted_sample(
    proposal: JointProposal, schedule: Schedule, variance: float, rng: np.random.Generator
) -> Sample | None:
    """The best of a few samples, or None if a costly one fails or is projected to."""
    goal = min(get_budget().target_error or DEFAULT_ERROR, get_max_error())
    preferred_work = PREFERRED_WORK_WITH_TARGET if get_budget().target_error else PREFERRED_WORK
    max_count = min(MAX_DRAWS, MAX_STORED_VALUES // proposal.target.size)
    efficiency, spent = _predict_efficiency(variance), 0.0
    samples: list[Sample] = []
    for _ in range(ATTEMPT_COUNT):
        work = schedule.estimate_work(proposal)
        min_count = min(MIN_ESS_MARGIN / get_max_error() ** 2 / efficiency, max_count)
        if spent + min_count * work > MAX_SAMPLE_WORK and samples:
            break
        affordable = min(preferred_work, 0.9 * get_budget().remaining) / work
        count = int(
            np.clip(min(ESS_MARGIN / goal**2 / efficiency, affordable), min_count, max_count)
        )
        is_large = count * work > LARGE_SAMPLE_WORK
        if is_large and not _project_ess(proposal, schedule, count, rng) > get_max_error() ** -2:
            return None
        draws = draw_weighted(proposal, schedule, count, rng)
        samples.append(Sample(draws, diagnose_draws(draws), schedule))
        samples = [min(samples[::-1], key=lambda x: x.diagnostics.error)]
        error, spent = samples[0].diagnostics.error, spent + count * work
        is_costly = RETRY_STEP_FACTOR * spent > min(preferred_work, get_budget().remaining)
        if error < min(ESS_MARGIN * goal, get_max_error()) or (
            error < get_max_error() and is_costly
        ):
            break
        if not samples[0].diagnostics.effective_size > HOPELESS_ESS:
            break
        proposal.refit_hyperparameters(draws.scores, draws.weights)
        # Moves even out heavy-tailed weights more surely than a costly repetition does.
        if not error < get_max_error() and RETRY_STEP_FACTOR * spent > LARGE_SAMPLE_WORK:
            return None
        schedule = Schedule(
            max(STEP_COUNTS[0], int(RETRY_STEP_FACTOR * schedule.step_count)),
            RETRY_ANGLE_FACTOR * schedule.angle or INITIAL_ANGLE,
        )
    return samples[0]


def _project_ess(
    proposal: JointProposal, schedule: Schedule, count: int, rng: np.random.Generator
) -> float:
    """The ESS of `count` draws, from a part of them. It shows large weights that pilots missed."""
    part_count = int(LARGE_PILOT_FRACTION * count)
    draws = draw_weighted(proposal, schedule, part_count, rng)
    proposal.refit_hyperparameters(draws.scores, draws.weights)
    return diagnose_draws(draws).effective_size * count / part_count


def _predict_efficiency(variance: float) -> float:
    """The ESS of the worst coordinate for each draw. It is measured to fall faster than Kish's."""
    return float(np.exp(-variance * (1 + variance / 2)))


def _tune_schedule(proposal: JointProposal, rng: np.random.Generator) -> tuple[Schedule, float]:
    """The schedule with the least work for each effective draw, and its log weight variance."""

    def estimate_cost(schedule: Schedule, variance: float) -> float:
        if not variance < MAX_VARIANCE:
            return np.inf
        work = schedule.estimate_work(proposal) / _predict_efficiency(variance)
        return work * MIN_ESS_MARGIN / get_max_error() ** 2

    for _ in range(CORRECTION_COUNT):
        pilot = _draw_pilot(proposal, Schedule(), rng)
        proposal.correct_moments(pilot.scores, pilot.whitened, pilot.residuals)
    proposal.widen_field(estimate_log_weight_variance(pilot.log_ratios))
    schedule = Schedule()
    variance = estimate_log_weight_variance(_draw_pilot(proposal, schedule, rng).log_ratios)
    best = schedule, variance
    for step_count in STEP_COUNTS:
        # At best, the variance falls in proportion to the steps.
        product = variance * (schedule.step_count + 1)
        forecasts = [(Schedule(x), product / (x + 1)) for x in STEP_COUNTS if x >= step_count]
        forecast = min(estimate_cost(*x) for x in forecasts)
        if variance < GOOD_VARIANCE or forecast > min(estimate_cost(*best), MAX_SAMPLE_WORK):
            break
        if estimate_cost(*best) == np.inf:
            get_budget().require(forecast, METHOD_NAME)
        previous, (schedule, variance) = (
            variance,
            _select_angle(proposal, Schedule(step_count, schedule.angle or INITIAL_ANGLE), rng),
        )
        if _needs_moves(proposal, schedule, variance):
            return schedule, variance
        best = min((schedule, variance), best, key=lambda x: estimate_cost(*x))
        if (
            variance > max(STALL_FRACTION * previous, HOPELESS_VARIANCE)
            and step_count > STEP_COUNTS[1]
        ):
            break
    if not estimate_cost(*best) < MAX_SAMPLE_WORK:
        raise ApproximationFailure(
            f"the posterior is too far from Gaussian for its cost: the log weights have a variance "
            f"of {variance:.2g} after {schedule.step_count} gradients for each draw"
        )
    return best


def _select_angle(
    proposal: JointProposal, schedule: Schedule, rng: np.random.Generator
) -> tuple[Schedule, float]:
    """`schedule` or one with shorter steps, and its log weight variance.

    Both have the same mean weight, so the better has the higher quantiles of the log weights.
    Those are far less noisy than the variance.
    """
    pilots = {schedule: _draw_pilot(proposal, schedule, rng)}
    if estimate_log_weight_variance(pilots[schedule].log_ratios) > MIN_VARIANCE_FOR_SHORTER_STEPS:
        shorter = Schedule(schedule.step_count, ANGLE_FACTOR * schedule.angle)
        pilots[shorter] = _draw_pilot(proposal, shorter, rng)
        schedule = max(
            pilots,
            key=lambda x: np.quantile(
                pilots[x].log_corrections, COMPARED_QUANTILES, method="lower"
            ).mean(),
        )
    return schedule, estimate_log_weight_variance(pilots[schedule].log_ratios)


def _draw_pilot(
    proposal: JointProposal, schedule: Schedule, rng: np.random.Generator
) -> WeightedDraws:
    count = int(np.clip(PILOT_WORK / schedule.estimate_work(proposal), *PILOT_SIZE_LIMITS))
    pilot = draw_weighted(proposal, schedule, count, rng, is_pilot=True)
    proposal.refit_hyperparameters(pilot.scores, pilot.weights)
    return pilot
