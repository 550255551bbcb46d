"""The Laplace marginal density of the hyperparameters: its maximum, and a profile along each axis.

The joint density has no usable mode in a hierarchical model, but this marginal does (Tierney and
Kadane 1986).
"""

from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.laplace.conditional import Approximations, Approximator
from truepost.laplace.target import FitFailure, LaplaceFailure

MAX_SCAN_STEPS, MAX_NEWTON_ITERATIONS, MAX_FAILED_ITERATIONS = 5, 30, 3
INITIAL_DIFFERENCE_STEP = 0.2
# Later differences span this fraction of a conditional sd, far above the noise of the fits.
STEP_FRACTION = 0.8
# Newton's method ends at this predicted gain, which is within half an sd of the maximum.
GAIN_TOLERANCE = 0.1
LINE_SEARCH_FRACTIONS = np.array([1.0, 0.4, 0.1])
# The smallest eigenvalue of a precision with unit diagonal that finite differences can resolve.
MIN_EIGENVALUE = 0.01
# A step of a logarithm or of log odds is at most this, so that the last mode is a usable start.
MAX_LOG_STEP = 2.0
# A profile ends this far below its maximum. One that a failed fit ends must reach the second.
PROFILE_DROP, MIN_PROFILE_DROP = 20.0, 10.0
MAX_PROFILE_STEPS, MAX_PROFILE_FAILURES = 50, 4
# A step from the bulk to this drop is too long, or its fit is rounding error. It counts as failed.
MAX_STEP_DROP = 100.0
# Below this correlation, a profile holds the other hyperparameters fixed.
MIN_CORRELATION = 0.15
# Without a proper prior, a profile continues to this drop, or this distance on the log scale or
# in sds. Beyond a few sds, the log density of the log of the value must fall at this slope.
PROPRIETY_DROP, MAX_LOG_DISTANCE, MAX_SD_DISTANCE, MIN_DECAY_SLOPE = 1e5, 22.0, 1e8, 0.2
MIN_DECAY_DISTANCE = 3.0
# Where its prior and the data conflict, a scale has a second mode beyond a deep valley. So each
# logarithm is scanned to this drop or this distance, in steps of this length.
SCAN_DROP, SCAN_DISTANCE, SCAN_STEP = 300.0, 12.0, 1.0
# A step that rises by more than the error of a fit marks a mode. Its peak may lie as far again
# above the step, and is refused if that is within the second number of the maximum.
MIN_RISE, MAX_PEAK_DROP = 2.0, 30.0


@dataclass(frozen=True)
class MarginalMode:
    """One approximation at the maximum, and the covariance (h, h) that the curvature implies."""

    center: Approximations
    covariance: Array

    @property
    def sds(self) -> Array:
        return np.sqrt(self.covariance.diagonal())

    @property
    def correlation(self) -> Array:
        return self.covariance / np.outer(self.sds, self.sds)

    @property
    def log_mass(self) -> float:
        return self.center.log_marginals[0] + np.linalg.slogdet(2 * np.pi * self.covariance)[1] / 2


def scan_scales(approximator: Approximator, center: Approximations) -> Approximations:
    """Lower all scales together while that helps, since vague priors start them far too high."""
    target = approximator.target
    step = MAX_LOG_STEP * target.is_constrained[target.hyperparameters]
    for _ in range(MAX_SCAN_STEPS if step.any() else 0):
        trial = approximator.fit_fields(center.hyperparameters - step, center)
        if (
            not trial.log_marginals[0] > center.log_marginals[0]
            and center.log_marginals[0] > -np.inf
        ):
            break
        center = trial
    return center


def maximize_marginal(approximator: Approximator, center: Approximations) -> MarginalMode | None:
    """Newton's method on differences of about one sd. None if it does not converge."""
    size = center.hyperparameters.shape[1]
    if center.log_marginals[0] == -np.inf:
        return None
    if not size:
        return MarginalMode(center, np.empty((0, 0)))
    steps, identity = np.full(size, INITIAL_DIFFERENCE_STEP), np.eye(size)
    first, second = np.triu_indices(size, 1)
    offsets = np.r_[identity, -identity, identity[first] + identity[second]]
    normalized, has_converged, failure_count = identity, False, 0
    for iteration in range(MAX_NEWTON_ITERATIONS):
        # The mixed differences are most of the work, so most iterations reuse them.
        is_full = size <= 3 or has_converged or iteration % 4 == 3
        position = center.hyperparameters[0]
        stencil = approximator.fit_fields(
            position + steps * offsets[: None if is_full else 2 * size], center
        )
        changes = stencil.log_marginals - center.log_marginals
        ahead, behind, mixed = np.split(changes, [size, 2 * size])
        if not np.isfinite(changes).all():
            if (failure_count := failure_count + 1) > MAX_FAILED_ITERATIONS:
                break
            steps /= 3
            center = Approximations.concatenate([center, stencil]).select_best()
            continue
        max_move = np.maximum(MAX_LOG_STEP, np.abs(position))
        curvatures = np.maximum(-(ahead + behind), (steps / max_move) ** 2)
        if is_full:
            normalized = identity.copy()
            normalized[first, second] = normalized[second, first] = (
                ahead[first] + ahead[second] - mixed
            ) / np.sqrt(curvatures[first] * curvatures[second])
        eigenvalues, vectors = np.linalg.eigh(normalized)
        sds, gradient = steps / np.sqrt(curvatures), (ahead - behind) / (2 * steps)
        inverse = (vectors / np.abs(eigenvalues).clip(MIN_EIGENVALUE)) @ vectors.T
        covariance = inverse * np.outer(sds, sds)
        move = covariance @ gradient
        has_converged = move @ gradient / 2 < GAIN_TOLERANCE
        if not has_converged:
            move /= max(1, (np.abs(move) / max_move).max())
            trials = approximator.fit_fields(
                position + np.outer(LINE_SEARCH_FRACTIONS, move), center
            )
            best = Approximations.concatenate([center, stencil, trials]).select_best()
            has_converged = best.log_marginals[0] < center.log_marginals[0] + GAIN_TOLERANCE / 2
            center = best
        previous, steps = (
            steps,
            np.clip(STEP_FRACTION * sds, steps / 30, np.minimum(5 * steps, max_move / 4)),
        )
        if has_converged and is_full and np.all(np.abs(np.log(steps / previous)) < 1.3):
            return MarginalMode(center, covariance)
    return None


class Profile:
    """Approximations at increasing distances from the mode, along one hyperparameter.

    At each step, the others either stay or follow their regression on it, whichever is higher.
    """

    def __init__(
        self, approximator: Approximator, mode: MarginalMode, axis: int, sign: int
    ) -> None:
        self._target = target = approximator.target
        coordinate = target.hyperparameters[axis]
        self.axis, self.sign, self.path = axis, sign, mode.center
        self._name, self._is_logarithm = target.names[coordinate], target.is_constrained[coordinate]
        self._may_diverge, self._sd = target.may_diverge[coordinate], mode.sds[axis]
        self._step, self._failure_count = self._sd, 0
        if self._is_logarithm:
            self._step = min(self._sd, MAX_LOG_STEP / 2)
        directions = [np.eye(len(mode.sds))[axis]]
        if (np.abs(mode.correlation[axis]) > MIN_CORRELATION).sum() > 1:
            directions.append(mode.covariance[axis] / mode.covariance[axis, axis])
        self._directions = sign * np.array(directions)

    @property
    def positions(self) -> Array:
        return self.path.hyperparameters[:, self.axis]

    @property
    def distances(self) -> Array:
        return np.abs(self.positions - self.positions[0])

    @property
    def drops(self) -> Array:
        return self.path.log_marginals.max() - self.path.log_marginals

    @property
    def is_complete(self) -> bool:
        if self._failure_count >= MAX_PROFILE_FAILURES or self.drops[-1] > PROPRIETY_DROP:
            return True
        max_distance = MAX_LOG_DISTANCE if self._is_logarithm else MAX_SD_DISTANCE * self._sd
        return self.drops[-1] > PROFILE_DROP and (
            not self._may_diverge or self.distances[-1] > max_distance
        )

    def propose_starts(self) -> Approximations:
        """The candidates for the next step, with conditional sds that continue their trend."""
        starts = self.path[[-1] * len(self._directions)]
        starts.hyperparameters += self._step * self._directions
        if len(self.path) > 1:
            size, ratio = starts.means.shape[1], self._step / np.diff(self.distances)[-1]
            log_ratios = ratio * np.diff(self.path.parameters[-2:, :size], axis=0)
            starts.parameters[:, :size] += log_ratios
            # Non-centered effects that the data determine scale with their conditional sds.
            scaled = starts.means * np.exp(log_ratios)
            self._target.charge_work(2 * len(starts))
            old, new = (
                self._target.evaluate(starts.hyperparameters, x)[0] for x in (starts.means, scaled)
            )
            starts.means[new > old] = scaled[new > old]
        return starts

    def append_best(self, candidates: Approximations) -> None:
        drop = self.path.log_marginals.max() - candidates.log_marginals.max()
        if drop >= (MAX_STEP_DROP if self.drops[-1] < MIN_PROFILE_DROP else np.inf):
            self._step, self._failure_count = self._step / 3, self._failure_count + 1
            return
        self.path = Approximations.concatenate([self.path, candidates.select_best()])
        if self.drops[-1] > PROFILE_DROP:
            self._step *= 3
        else:
            # The root of twice the drop is a normal score. Steps of it grow from 1 to about 2.
            previous, score = np.sqrt(2 * self.drops[-2:])
            self._step *= np.clip((0.8 + score / 5) / abs(score - previous), 0.5, 2)
        # Any small value may be a logarithm, whose plateau a long step would skip.
        if self._may_diverge and (self._is_logarithm or abs(self.positions[-1]) < MAX_LOG_DISTANCE):
            self._step = min(self._step, max(MAX_LOG_STEP, self._sd))

    def require_decay(self) -> None:
        """Raise unless the profile covers the mass, and shows that it is finite."""
        is_decaying = self.drops[-1] >= MIN_PROFILE_DROP
        if is_decaying and self._may_diverge:
            scale = min(self._sd, 1) if self._is_logarithm else self._sd
            first = min(np.sum(self.distances < MIN_DECAY_DISTANCE * scale), len(self.path) - 2)
            distances, drops = self.distances[first:], self.drops[first:]
            if not self._is_logarithm:
                distances = np.log(distances + self._sd)
                drops = drops - distances
            is_decaying = np.all(np.diff(drops) > MIN_DECAY_SLOPE * np.diff(distances))
        if not is_decaying:
            is_unfitted = self._failure_count >= MAX_PROFILE_FAILURES
            raise (FitFailure if is_unfitted else LaplaceFailure)(
                f"the marginal density of {self._name} does not decay in its "
                f"{'upper' if self.sign > 0 else 'lower'} tail, as far as it can be approximated. "
                "The posterior may be improper, or have a hard boundary"
            )


class ScaleScan(Profile):
    """A search for a distant mode of a logarithm, in even steps from the bulk of `profile`.

    Its fits in the far tails may be poor, so the proposal does not use them.
    """

    def __init__(self, approximator: Approximator, mode: MarginalMode, profile: Profile) -> None:
        super().__init__(approximator, mode, profile.axis, profile.sign)
        self.path = profile.path[: np.argmax(np.r_[profile.drops, np.inf] > MIN_PROFILE_DROP) or 1]
        self._step = SCAN_STEP

    @property
    def is_complete(self) -> bool:
        is_near = self.drops[-1] < SCAN_DROP and self.distances[-1] < SCAN_DISTANCE
        return bool(self._failure_count) or not (self._is_logarithm and is_near)

    def append_best(self, candidates: Approximations) -> None:
        if candidates.log_marginals.max() == -np.inf:
            self._failure_count += 1
            return
        self.path = Approximations.concatenate([self.path, candidates.select_best()])
        values = self.path.log_marginals
        # One fit that did not converge is too low, so a rise must exceed both earlier steps.
        rise = values[-1] - values[-3:-1].max()
        is_beyond_valley = values[0] - values.min() > MIN_PROFILE_DROP
        if is_beyond_valley and rise > MIN_RISE and values[0] - values[-1] < MAX_PEAK_DROP + rise:
            raise LaplaceFailure(f"the posterior is multimodal: {self._name} has a distant mode")


def trace_profiles(approximator: Approximator, mode: MarginalMode) -> list[Profile]:
    """The lower and the upper profile of each hyperparameter in turn."""
    axes = range(len(mode.sds))
    profiles = [Profile(approximator, mode, axis, sign) for axis in axes for sign in (-1, 1)]
    _extend_profiles(approximator, profiles)
    for profile in profiles:
        profile.require_decay()
    _extend_profiles(approximator, [ScaleScan(approximator, mode, x) for x in profiles])
    return profiles


def _extend_profiles(approximator: Approximator, profiles: list[Profile]) -> None:
    for _ in range(MAX_PROFILE_STEPS):
        if not (active := [x for x in profiles if not x.is_complete]):
            break
        batches = [x.propose_starts() for x in active]
        owners = np.repeat(np.arange(len(active)), list(map(len, batches)))
        starts = Approximations.concatenate(batches)
        fits = approximator.fit_fields(starts.hyperparameters, starts)
        for index, profile in enumerate(active):
            profile.append_best(fits[owners == index])
