"""Annealed importance sampling (Neal 2001) of the field, by unadjusted Hamiltonian steps.

Each draw keeps its hyperparameters, and is independent of the others. Its whitened field z starts
standard normal. A step rotates z and a momentum, which is the exact dynamics of that distribution,
and then adds a growing fraction of the gradient of the log weight to the momentum. Every step
preserves volume, so the weight is exact for any step size (Geffner and Domke 2021).
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy

from truepost.core.budget import Budget, get_budget, use_budget
from truepost.core.parallel import map_in_threads
from truepost.core.types import Array
from truepost.laplace.proposal import Conditionals, JointProposal
from truepost.laplace.target import Target

# The momentum decays at this rate per radian, to remove errors in the scale. Friction also slows
# the draws, so the decay over a whole trajectory is limited to the second number.
FRICTION, MAX_TOTAL_DECAY = 0.3, 2.0
# Limits the gradient of the log weight, so that a draw beside a steep wall is not lost.
MAX_FORCE = 12.0
# The draws of one batch: few enough for their factors to stay in the cache, within these limits.
BATCH_VALUES, BATCH_SIZE_LIMITS = 300_000, (32, 512)


@dataclass(frozen=True)
class Schedule:
    """The number of gradients of each draw, and the angle between them. One is plain weighting."""

    step_count: int = 1
    angle: float = 0.0

    def estimate_work(self, proposal: JointProposal) -> float:
        """The nominal seconds of one draw."""
        step_work = self.step_count * proposal.approximator.step_work
        return proposal.draw_work + proposal.refit_work + step_work


@dataclass(frozen=True)
class WeightedDraws:
    """Independent draws, whose mean weight is an unbiased estimate of the density's integral.

    Attributes:
        points: Shaped (n, coordinate).
        scores: The hyperparameters' normal scores, shaped (n, h).
        log_ratios: The log weights.
        log_corrections: The log estimate of the integral over the field, less its Laplace value.
        whitened: The last z of each draw, shaped (n, d). Empty except in a pilot.
        residuals: The gradient of the log weight at `whitened`.
    """

    points: Array
    scores: Array
    log_ratios: Array
    log_corrections: Array
    whitened: Array
    residuals: Array

    @cached_property
    def weights(self) -> Array:
        return scipy.special.softmax(self.log_ratios)


class FieldState(NamedTuple):
    """The whitened and the actual field (n, d), the log weight (n,), and its gradient (n, d)."""

    whitened: Array
    field: Array
    log_ratios: Array
    residuals: Array


def draw_weighted(
    proposal: JointProposal,
    schedule: Schedule,
    count: int,
    rng: np.random.Generator,
    *,
    is_pilot: bool = False,
) -> WeightedDraws:
    """`count` draws. Each batch has its own generator, so threads do not change the result."""
    proposal.target.charge_work(0, count * (schedule.estimate_work(proposal) - proposal.refit_work))
    batch_size = choose_batch_size(proposal)
    points, starts = np.empty((count, proposal.target.size)), range(0, count, batch_size)
    refit_work = np.zeros(len(starts))

    def fill_batch(item: tuple[int, np.random.Generator]) -> list[Array]:
        start, generator = item
        # Threads would race to charge a shared budget.
        with use_budget(Budget()) as budget:
            batch = _anneal_batch(proposal, schedule, min(batch_size, count - start), generator)
        refit_work[start // batch_size] = budget.spent
        points[start : start + batch_size] = batch.points
        arrays = [getattr(batch, x.name) for x in fields(batch)[1:]]
        return arrays if is_pilot else [*arrays[:-2], np.empty(0), np.empty(0)]

    batches = map_in_threads(fill_batch, zip(starts, rng.spawn(len(starts)), strict=True))
    # That work is done, so it is charged only as far as the budget allows.
    proposal.target.charge_work(0, max(min(refit_work.sum(), get_budget().remaining), 0))
    proposal.refit_work = refit_work.sum() / count
    return WeightedDraws(points, *map(np.concatenate, zip(*batches, strict=True)))


def choose_batch_size(proposal: JointProposal) -> int:
    width = proposal.mode.center.parameters.size if proposal.size else 4 * proposal.target.size
    return int(np.clip(BATCH_VALUES // width, *BATCH_SIZE_LIMITS))


@np.errstate(all="ignore")
def _anneal_batch(
    proposal: JointProposal, schedule: Schedule, count: int, rng: np.random.Generator
) -> WeightedDraws:
    scores = proposal.draw_scores(count, rng)
    conditionals, target = proposal.build_conditionals(scores), proposal.target
    whitened = rng.standard_normal(conditionals.means.shape)
    state, log_integrals = _anneal_field(
        partial(evaluate_field, target, conditionals), whitened, schedule, rng
    )
    log_integrals[~np.isfinite(log_integrals)] = -np.inf
    return WeightedDraws(
        target.join_points(conditionals.hyperparameters, state.field),
        scores,
        log_integrals - proposal.compute_log_density(scores),
        log_integrals - conditionals.log_laplace,
        state.whitened,
        np.nan_to_num(state.residuals),
    )


def evaluate_field(target: Target, conditionals: Conditionals, whitened: Array) -> FieldState:
    factors, scales = conditionals.factors, conditionals.scales
    field = conditionals.means + factors.unwhiten(scales * whitened)
    values, gradients = target.evaluate(conditionals.hyperparameters, field)
    residuals = scales * factors.whiten_gradients(gradients) + whitened
    residuals[values == -np.inf] = 0
    log_proposal = -(np.vecdot(whitened, whitened) + whitened.shape[1] * np.log(2 * np.pi)) / 2
    return FieldState(whitened, field, values + conditionals.log_volumes - log_proposal, residuals)


def _anneal_field(
    evaluate: Callable[[Array], FieldState],
    whitened: Array,
    schedule: Schedule,
    rng: np.random.Generator,
) -> tuple[FieldState, Array]:
    """The last state, and the log estimate (n,) of the integral over the field."""
    shape, angle, step_count = whitened.shape, schedule.angle, schedule.step_count
    decay = min(FRICTION * angle, MAX_TOTAL_DECAY / step_count)
    persistence, log_integrals = np.exp(-decay), np.zeros(len(whitened))
    momentum = rng.standard_normal(shape) if angle else np.zeros(shape)
    for step in range(1, step_count + 1):
        whitened, momentum = rotate_phase(whitened, momentum, angle)
        state = evaluate(whitened)
        # One impulse on each side of the refreshment. This length is exact for a constant force.
        impulse = (
            np.tan(angle / 2) * step / step_count * state.residuals.clip(-MAX_FORCE, MAX_FORCE)
        )
        log_integrals -= apply_impulse(momentum, impulse)
        if step < step_count:
            momentum *= persistence
            momentum += np.sqrt(1 - persistence**2) * rng.standard_normal(shape)
            log_integrals -= apply_impulse(momentum, impulse)
    return state, log_integrals + state.log_ratios


def rotate_phase(position: Array, momentum: Array, angle: Array | float) -> tuple[Array, Array]:
    cosine, sine = np.cos(angle), np.sin(angle)
    return cosine * position + sine * momentum, cosine * momentum - sine * position


def apply_impulse(momentum: Array, impulse: Array) -> Array:
    """Add `impulse` to `momentum` (n, d) in place, and return the change in kinetic energy (n,)."""
    momentum += impulse
    return np.vecdot(impulse, momentum) - np.vecdot(impulse, impulse) / 2
