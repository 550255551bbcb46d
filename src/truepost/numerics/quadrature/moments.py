"""Means and sds under a converged integral, or inf and nan where they do not exist."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from truepost.core.types import Array
from truepost.distributions.empirical import Empirical, mark_divergent
from truepost.errors import NoExactPosterior
from truepost.numerics.optimize.newton import LocalMaxima
from truepost.numerics.quadrature.convergence import (
    MOMENT_TOLERANCE,
    Solution,
    compute_relaxation,
    solve_integrals,
)
from truepost.numerics.quadrature.rule import QuadratureRule

# From points and their problems, the conditional mean and sd of each element: (n, element).
type ConditionalMoments = Callable[[Array, Array], tuple[Array, Array]]

# The number of values that a sum over nodes holds in memory at once.
_CHUNK_SIZE = 2**20
# Past this disagreement between rules, in sds, dense quasi-random points are more accurate.
_MAX_QUADRATURE_ERROR = 5e-4
# Tilting is repeated until each moment is within this factor of the estimate that weighted it.
_MAX_TILT_RATIO, _MAX_TILT_ROUNDS = 30, 5
# If tilting fails, a moment with a larger error than this, in sds, is unknown.
_MAX_UNTILTED_ERROR = 3e-4
# At a node of lower weight, a value that is not finite is attributed to overflow.
_REMOTE_WEIGHT = 1e-14
# The rounding error of a sum, relative to its origin.
_RELATIVE_ROUNDING = 1e-11
# A tail is heavy if the nodes below this log weight hold this fraction of a moment.
_TAIL_LOG_WEIGHT, _HEAVY_TAIL_FRACTION = -14, 0.01
# Within this distance of 0 in every coordinate, an infinite value is not due to overflow.
_MAX_IN_RANGE_COORDINATE = 32


class Moments:
    """The `mean` and `sd` of each element, shaped (posterior, element) and masked if unknown.

    With `may_be_discontinuous`, the sums are also compared with quasi-Monte Carlo estimates, since
    a discontinuity may lie between the nodes of every rule.
    """

    def __init__(
        self,
        solution: Solution,
        conditional: ConditionalMoments,
        may_be_discontinuous: bool = False,
    ) -> None:
        self.solution, self.conditional = solution, conditional
        rule = solution.rules[0]
        posterior_index = solution.get_posterior_index(rule.problem_index)
        order = np.lexsort((rule.log_weights, posterior_index))
        top_nodes = rule[order[np.diff(posterior_index[order], append=-1) != 0]]
        # Sums are taken about a typical value, so that a large offset costs no digits.
        typical = conditional(top_nodes.points, solution.problems[top_nodes.problem_index])[0]
        self.origin = np.nan_to_num(typical, posinf=0, neginf=0)
        self.rounding_error = _RELATIVE_ROUNDING * np.abs(self.origin)
        sums = np.array([self._compute_sums(rule, solution) for rule in solution.rules])
        self.size = np.where(np.isfinite(sums[0, 2]) & (sums[0, 2] > 0), sums[0, 2], 1)
        self.is_infinite, is_undecided = self._classify_divergence()
        is_excluded = self.is_infinite | is_undecided
        self.has_mean = ~is_excluded[2] & np.isfinite(sums[:, 0]).all(axis=0)
        self.has_sd = self.has_mean & ~is_excluded[3] & np.isfinite(sums[:, 1]).all(axis=0)

        # Rules err by truncating a tail, so the one with the largest moment is the most accurate.
        widest = self._get_highest_moment(sums.swapaxes(0, 1)).argmax(axis=0)
        best = np.take_along_axis(sums, widest[None, None], axis=0)[0]
        error = self._compute_disagreement(sums)
        if may_be_discontinuous:
            dense = self._compute_sums(solution.qmc_points, solution)
            # The standard error for independent points bounds that for quasi-random ones.
            weights = np.exp(solution.qmc_points.log_weights)
            tolerance = np.sqrt(dense[1] * (weights @ weights)) + self.rounding_error
            error = np.where(np.abs(dense[0] - best[0]) > tolerance, np.inf, error)
        remainder_sums = self._compute_sums(solution.tail_remainder, solution)
        remainder = self._get_highest_moment(remainder_sums) / self._get_highest_moment(best)
        relaxation = compute_relaxation(solution.target_error)
        error, remainder = error / relaxation, remainder / relaxation
        if (error > MOMENT_TOLERANCE).any() or (remainder > MOMENT_TOLERANCE).any():
            best = self._refine_sums(best, error, remainder)
        mean, sd = self.origin + best[0], np.sqrt((best[1] - best[0] ** 2).clip(0))
        diverges_up, diverges_down, no_mean, no_sd = self.is_infinite
        is_undefined = no_mean & ~diverges_up & ~diverges_down
        self.mean, self.sd = mark_divergent(
            np.ma.array(mean, mask=~(self.has_mean & np.isfinite(mean))),
            np.ma.array(sd, mask=~(self.has_sd & np.isfinite(sd))),
            diverges_up | is_undefined,
            diverges_down | is_undefined,
            no_sd,
        )

    def _evaluate_centered(self, points: Array, problem: Array) -> tuple[Array, Array]:
        mean, sd = self.conditional(points, problem)
        return mean - self.origin[self.solution.get_posterior_index(problem)], sd

    def _compute_sums(self, rule: QuadratureRule, source: Solution) -> Array:
        """The first, second and absolute moments about the origin."""
        sums = np.zeros((3, *self.origin.shape))
        step = max(_CHUNK_SIZE // self.origin.shape[1], 1)
        for first in range(0, len(rule.problem_index), step):
            part = rule[first : first + step]
            problem, weights = source.problems[part.problem_index], np.exp(part.log_weights)
            deviation, sd = self._evaluate_centered(part.points, problem)
            # Half of the weight goes inside the square, which could otherwise overflow.
            sqrt_weights = np.exp(part.log_weights / 2)[:, None]
            magnitude = np.abs(deviation) + np.where(np.isfinite(sd), sd, 0)
            terms = (
                sqrt_weights * deviation * sqrt_weights,
                np.square(sqrt_weights * np.hypot(deviation, sd)),
                sqrt_weights * magnitude * sqrt_weights,
            )
            # The tail profiles decide whether a moment diverges.
            is_remote = (weights < _REMOTE_WEIGHT)[:, None]
            for total, term in zip(sums, terms, strict=True):
                if not np.isfinite(term).all():
                    term = np.where(is_remote & ~np.isfinite(term), 0, term)
                if source.is_joint:
                    total += term.sum(axis=0)
                else:
                    np.add.at(total, problem, term)
        return sums

    def _classify_divergence(self) -> Array:
        """Whether each mean is infinite above, below or at all, and whether each variance is.

        Shaped (2, 4, posterior, element): what is established, then what is undecided.
        """
        tails = self.solution.tails
        is_known = tails.log_masses > -np.inf
        problem = self.solution.problems[tails.problem_index]
        posterior_index = self.solution.get_posterior_index(problem)
        result = np.zeros((2, 4, *self.origin.shape), bool)
        profile = np.nonzero(is_known)[0]
        if not len(profile):
            return result
        deviation, sd = np.zeros((2, *is_known.shape, self.origin.shape[1]))
        points = tails.points[is_known]
        deviation[is_known], sd[is_known] = self._evaluate_centered(points, problem[profile])
        magnitude = np.where(np.isfinite(sd), sd, 0)
        # A divergent sum is not a usable scale, but the magnitude near the mode is.
        size_near_mode = np.zeros(self.origin.shape)
        np.fmax.at(size_near_mode, posterior_index, np.abs(deviation[:, 0]) + magnitude[:, 0])
        size = np.where(size_near_mode > 0, np.minimum(size_near_mode, self.size), self.size)
        size = size[posterior_index, None]
        # Short of overflow, an infinite conditional moment is one that does not exist.
        is_in_range = (np.abs(tails.points).max(axis=2) < _MAX_IN_RANGE_COORDINATE)[..., None]
        factors = deviation.clip(0), (-deviation).clip(0), sd, np.hypot(deviation, sd)
        for index, (factor, power) in enumerate(zip(factors, (1, 1, 1, 2), strict=True)):
            diverges, is_undecided = tails.classify_integral(power * np.log1p(factor / size))
            # An infinite conditional sd leaves the mean alone.
            if factor is not sd:
                diverges |= (np.isinf(factor) & np.isinf(sd) & is_in_range).any(axis=1)
            np.logical_or.at(result[0, index], posterior_index, diverges)
            np.logical_or.at(result[1, index], posterior_index, is_undecided)
        # A conditional mean that is undefined, as for a Cauchy variable, makes the mean undefined.
        is_undefined = (np.isnan(deviation) & ~np.isfinite(sd) & is_in_range).any(axis=1)
        np.logical_or.at(result[0, 2], posterior_index, is_undefined)
        result[:, 2] |= result[:, 0] | result[:, 1]
        return result

    def _get_highest_moment(self, sums: Array) -> Array:
        """The highest moment that exists, in units of the element's size."""
        return np.where(self.has_sd, sums[1] / self.size**2, self.has_mean * sums[2] / self.size)

    def _compute_disagreement(self, sums: Array) -> Array:
        # Rounding of a constant is no disagreement.
        unit = np.where(self.has_sd, np.sqrt(sums[0, 1]), self.size) + self.rounding_error
        first, second = np.ptp(sums[:, 0], axis=0) / unit, np.ptp(sums[:, 1], axis=0) / unit**2
        return np.fmax(np.where(self.has_mean, first, 0), np.where(self.has_sd, second / 2, 0))

    def _refine_sums(self, best: Array, error: Array, remainder: Array) -> Array:
        """More accurate sums, for heavy tails or a function that the nodes do not resolve."""
        solution = self.solution
        rule = solution.rules[0]
        tail_sums = self._compute_sums(rule[rule.log_weights < _TAIL_LOG_WEIGHT], solution)
        tail_moment, moment = self._get_highest_moment(tail_sums), self._get_highest_moment(best)
        is_heavy_tailed = (error > MOMENT_TOLERANCE) & (tail_moment > _HEAVY_TAIL_FRACTION * moment)
        is_heavy_tailed |= remainder > MOMENT_TOLERANCE
        if is_heavy_tailed.any():
            try:
                tilted_sums = self._compute_tilted_sums(is_heavy_tailed, best)
            except NoExactPosterior:
                is_inaccurate = np.fmax(error, remainder) > _MAX_UNTILTED_ERROR
                tilted_sums = np.where(is_inaccurate, np.nan, best)
            best = np.where(is_heavy_tailed, tilted_sums, best)
        is_unresolved = ~is_heavy_tailed & (error > _MAX_QUADRATURE_ERROR)
        if is_unresolved.any() and solution.is_joint:
            best = np.where(is_unresolved, self._compute_sums(solution.qmc_points, solution), best)
            self._mark_poles(is_unresolved)
        return best

    def _mark_poles(self, is_unresolved: Array) -> None:
        """Detect divergence at a pole, as of 1/x, which the tail profiles do not cover."""
        qmc_points = self.solution.qmc_points[slice(8 * _CHUNK_SIZE // is_unresolved.size)]
        problem = self.solution.problems[qmc_points.problem_index]
        deviation, _ = self._evaluate_centered(qmc_points.points, problem)
        sample = Empirical(deviation[:, is_unresolved[0]], np.exp(qmc_points.log_weights))
        diverges_down, diverges_up = sample.tail_shapes >= 1
        no_mean, no_sd = diverges_up | diverges_down, sample.tail_shapes.max(axis=0) >= 0.5
        self.is_infinite[:, is_unresolved] |= [diverges_up, diverges_down, no_mean, no_sd]

    def _compute_tilted_sums(self, is_selected: Array, sums: Array) -> Array:
        """Sums that are accurate for the chosen elements, or nan, from an initial estimate."""
        starts = self.solution.modes
        is_needed = np.array([is_selected & self.has_sd, is_selected & self.has_mean])
        for _ in range(_MAX_TILT_ROUNDS):
            estimate = np.where(is_needed & np.isfinite(sums[1:]), sums[1:], np.inf)
            sums, starts = self._integrate_tilted(np.log(estimate), starts)
            is_far = np.abs(np.log(sums[1:] / estimate)) > np.log(_MAX_TILT_RATIO)
            if not (is_far & np.isfinite(estimate) & np.isfinite(sums[1:])).any():
                break
        sums[1:][is_far] = np.nan
        sums[0][np.isnan(sums[2])] = np.nan
        return sums

    def _integrate_tilted(self, log_sums: Array, starts: LocalMaxima) -> tuple[Array, LocalMaxima]:
        """Integrate again, with nodes placed by the density times 1 + Σ integrand / its sum.

        The mass, the absolute moments and the second moments then weigh about the same, however
        far apart their modes lie. Also returns starting points for the next such integral.
        """
        solution = self.solution

        def compute_log_tilt(points: Array, problem_index: Array) -> Array:
            problem = solution.problems[problem_index]
            log_second, log_first = log_sums[:, solution.get_posterior_index(problem)]
            deviation, sd = self._evaluate_centered(points, problem)
            log_size = np.log(np.hypot(deviation, np.where(np.isinf(sd), 0, sd)))
            first = np.logaddexp(0, 2 * (log_size - log_first)) / 2
            terms = (
                np.where(log_first < np.inf, first, -np.inf),
                np.where(log_second < np.inf, 2 * log_size - log_second, -np.inf),
            )
            return np.logaddexp.reduce(np.hstack(terms), axis=1, initial=0)

        def evaluate_tilted(points: Array, problem_index: Array) -> Array:
            log_density = solution.exact_log_density(points, problem_index)
            return log_density + compute_log_tilt(points, problem_index)

        batch_size = min(solution.target.batch_size, _CHUNK_SIZE // self.origin.shape[1] + 1)
        target = replace(
            solution.target, log_density=evaluate_tilted, evaluations=0, batch_size=batch_size
        )
        names, is_joint = solution.names, solution.is_joint
        tilted = solve_integrals(
            target, starts.points, starts.problem_index, names, is_joint, solution.target_error
        )
        rule = tilted.integrals[0].build_rule()
        rule.problem_index = tilted.problems[rule.problem_index]
        for first in range(0, len(rule.problem_index), batch_size):
            part = slice(first, first + batch_size)
            rule.log_weights[part] -= compute_log_tilt(rule.points[part], rule.problem_index[part])
        rule.log_weights -= solution.log_total[rule.problem_index]
        # For an exponential of a normal, the first moment peaks halfway to the second.
        modes = tilted.modes
        modes = replace(modes, problem_index=tilted.problems[modes.problem_index])
        main_mode = np.searchsorted(solution.modes.problem_index, modes.problem_index)
        origins = solution.modes.points[main_mode]
        starts = solution.modes + modes + replace(modes, points=(modes.points + origins) / 2)
        sums = self._compute_sums(rule[rule.log_weights > -np.inf], solution)
        return sums, starts[np.argsort(starts.problem_index, kind="stable")]
