"""The quadrature driver: integrate in every coordinate order, and refine until they agree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from truepost.core.grouping import find_run_starts
from truepost.core.types import Array
from truepost.errors import NoExactPosterior, UnresolvedMass
from truepost.numerics.optimize.mode_search import find_modes
from truepost.numerics.optimize.newton import LocalMaxima
from truepost.numerics.quadrature.adaptive_1d import ConvergenceError
from truepost.numerics.quadrature.nested_integrator import NestedIntegrator
from truepost.numerics.quadrature.rule import NestedIntegral, QuadratureRule
from truepost.numerics.quadrature.surrogate import build_surrogate
from truepost.numerics.tail_analysis import TailProfiles, profile_tails
from truepost.numerics.target import (
    BatchedLogDensity,
    Target,
    estimate_rounding_noise,
)

# The tolerance of a panel, by the number of coordinates.
_PANEL_TOLERANCES = {1: 1e-9, 2: 2e-6, 3: 2e-5, 4: 4e-5}
# The maximum disagreement between orders in the log mass. Moments, in sds, may differ 5 times as
# much in `solve_integrals`.
MOMENT_TOLERANCE = 6e-5
# A target error raises all tolerances in proportion, until that one is this fraction of it, but
# at most by the factor beyond which the panels' error estimates are unreliable.
_TARGET_FRACTION, _MAX_RELAXATION = 0.1, 20
# The number of quasi-Monte Carlo points, unless fewer independent ones would reach a target error.
_QMC_SIZE = 2**16
# The fraction of the mass that the bound of the rejection sampler may truncate.
_MAX_REJECTION_LOSS = 2e-4
# The candidate bounds on the importance weight, and the Sobol points that select one.
_REJECTION_BOUNDS, _PILOT_SIZE = np.geomspace(1, 30, 60), 2**12
# A batch has a 5% surplus of proposals, so that one usually suffices, and fits in memory.
_PROPOSAL_SURPLUS, _MAX_BATCH_SIZE = 1.05, 100_000
# Nodes are dropped below these log weights: from a rule, from the tail remainder (near
# underflow), from the error estimate, and from the initial points of a refinement.
_MIN_LOG_WEIGHT, _MIN_TAIL_LOG_WEIGHT = -300, -700
_MIN_ERROR_LOG_WEIGHT, _MIN_BOUNDARY_LOG_WEIGHT = -17, -9
# A discrete state whose modes are this far below the largest log mass is not integrated.
_MAX_STATE_DEFICIT = 100
# The z-scores of the error estimate saturate at this value, so that their moments exist.
_MAX_Z_SCORE = 5
# The reported error is at least the tightest panel tolerance.
_MIN_ERROR = _PANEL_TOLERANCES[1]
# Each further attempt divides the panel tolerance by this.
_MAX_ATTEMPTS, _TOLERANCE_DIVISOR = 3, 8


@dataclass
class Solution:
    """The converged integrals of several problems.

    Attributes:
        target: The density as it was integrated, possibly through a surrogate.
        exact_log_density: The density without the surrogate.
        problems: The caller's index of each problem that has mass. Problem indices refer to this.
        integrals: The same integral with each coordinate outermost in turn.
        is_joint: Whether the problems are the discrete states of one posterior, or independent.
        target_error: The error that suffices, in sds, or None for full accuracy.
    """

    target: Target
    exact_log_density: BatchedLogDensity
    names: Sequence[str]
    problems: Array
    modes: LocalMaxima
    tails: TailProfiles
    integrals: list[NestedIntegral]
    is_joint: bool
    target_error: float | None = None

    def get_posterior_index(self, problem_index: Array) -> Array:
        """The posterior that each problem belongs to."""
        return np.zeros_like(problem_index) if self.is_joint else problem_index

    @cached_property
    def log_total(self) -> Array:
        """The log mass of the posterior that each problem belongs to."""
        return _pool_log_masses(self.integrals[0].log_mass, self.is_joint)

    @cached_property
    def rules(self) -> list[QuadratureRule]:
        """Rules with different nodes, whose disagreement measures their error."""
        rules = [integral.build_rule() for integral in self.integrals]
        if len(rules) == 1:
            rules.append(self.integrals[0].build_rule(subdivisions=2))
        return [self.normalize_rule(rule) for rule in rules]

    def normalize_rule(self, rule: QuadratureRule) -> QuadratureRule:
        log_weights = rule.log_weights - self.log_total[rule.problem_index]
        rule = replace(rule, log_weights=log_weights)[log_weights > _MIN_LOG_WEIGHT]
        posterior_index = self.get_posterior_index(rule.problem_index)
        totals = np.bincount(posterior_index, np.exp(rule.log_weights))
        rule.log_weights -= np.log(totals)[posterior_index]
        return rule

    @cached_property
    def error(self) -> float:
        """The disagreement of the rules on the log mass and on tanh-bounded moments."""
        rule = self.rules[0][self.rules[0].log_weights > _MIN_ERROR_LOG_WEIGHT]
        index = self.get_posterior_index(rule.problem_index)
        main_modes = self.modes.points[find_run_starts(self.modes.problem_index)]
        deviations = rule.points - main_modes[index]
        shift = self._compute_means(rule, deviations)
        sds = np.sqrt(self._compute_means(rule, (deviations - shift[index]) ** 2))
        moments = []
        for rule in self.rules:
            index = self.get_posterior_index(rule.problem_index)
            deviations = rule.points - main_modes[index] - shift[index]
            z = _MAX_Z_SCORE * np.tanh(deviations / (_MAX_Z_SCORE * sds[index]))
            moments.append(self._compute_means(rule, np.hstack([z, z**2 / 4])))
        return float(max(np.ptp(moments, axis=0).max(), self.mass_error, _MIN_ERROR))

    def _compute_means(self, rule: QuadratureRule, values: Array) -> Array:
        """The weighted means of values shaped (node, column), shaped (posterior, column)."""
        index, weights = self.get_posterior_index(rule.problem_index), np.exp(rule.log_weights)
        return np.column_stack([np.bincount(index, weights * column) for column in values.T])

    @property
    def mass_error(self) -> float:
        log_masses = [_pool_log_masses(each.log_mass, self.is_joint) for each in self.integrals]
        return np.ptp(log_masses, axis=0).max()

    @property
    def problem_probabilities(self) -> Array:
        return np.exp(self.integrals[0].log_mass - self.log_total)

    def propose_points(self, uniforms: Array) -> QuadratureRule:
        """Map uniforms shaped (n, 1 + d) to points, with importance weights."""
        problem_index = np.searchsorted(np.cumsum(self.problem_probabilities)[:-1], uniforms[:, 0])
        points, log_density = self.integrals[0].transform_uniforms(problem_index, uniforms[:, 1:])
        if points.shape[1] == 1:
            return QuadratureRule(points, problem_index, np.zeros(len(problem_index)))
        unlimited = replace(self.target, evaluations=0, max_evaluations=len(points))
        log_mass = self.integrals[0].log_mass[problem_index]
        log_weights = unlimited(points, problem_index) - log_mass - log_density
        log_weights = np.where(log_weights < np.inf, log_weights, -np.inf)
        return QuadratureRule(points, problem_index, log_weights)

    def draw(self, n: int, rng: np.random.Generator) -> QuadratureRule:
        """Independent draws, by rejection from the interpolated density."""
        dimension = len(self.names)
        draws = QuadratureRule(np.empty((0, dimension)), np.empty(0, int), np.empty(0))
        while (remaining := n - len(draws.problem_index)) > 0:
            size = int(_PROPOSAL_SURPLUS * self._rejection_bound * remaining) + 10
            size = min(size, _MAX_BATCH_SIZE)
            batch = self.propose_points(rng.random((size, 1 + dimension)))
            draws += batch[rng.random(size) * self._rejection_bound < np.exp(batch.log_weights)]
        return draws[np.arange(n)]

    @cached_property
    def _rejection_bound(self) -> float:
        """A bound on the importance weights that truncates a negligible fraction of the mass."""
        if len(self.names) == 1:
            return 1.0
        weights = np.exp(self.propose_points(self._generate_sobol(_PILOT_SIZE)).log_weights)
        truncated_mass = np.maximum(weights - _REJECTION_BOUNDS[:, None], 0).mean(axis=1)
        index = (truncated_mass > _MAX_REJECTION_LOSS).sum()
        return float(_REJECTION_BOUNDS.take(index, mode="clip"))

    @cached_property
    def qmc_points(self) -> QuadratureRule:
        """Weighted Sobol points, for functions that the quadrature nodes do not resolve."""
        size = _QMC_SIZE
        if self.target_error:
            size = int(np.clip(2 ** np.ceil(-2 * np.log2(self.target_error)), _PILOT_SIZE, size))
        qmc_points = self.propose_points(self._generate_sobol(size))
        qmc_points.log_weights -= np.logaddexp.reduce(qmc_points.log_weights)
        return qmc_points[qmc_points.log_weights > -np.inf]

    def _generate_sobol(self, size: int) -> Array:
        return scipy.stats.qmc.Sobol(1 + len(self.names), rng=0).random(size) + 2.0**-31

    def iterate_refined_rules(self) -> Iterator[QuadratureRule]:
        """Rules of increasing resolution, each to be checked against the next."""
        yield from self.rules[:2]
        if len(self.names) == 1:
            for subdivisions in (8, 32, 128):
                if subdivisions * len(self.rules[0].problem_index) < 4 * _QMC_SIZE:
                    yield self.normalize_rule(self.integrals[0].build_rule(subdivisions))

    @cached_property
    def tail_remainder(self) -> QuadratureRule:
        """A coarse rule for the mass outside the nodes, from the boundary and tail profiles."""
        tails, parts = self.tails, []
        for axis, integral in enumerate(self.integrals):
            lines = integral.levels[0]
            starts = find_run_starts(lines.panels.line)
            line_index = np.arange(len(starts))
            low = lines.to_x(line_index, lines.panels.left[starts])[tails.problem_index, None]
            high = lines.to_x(line_index, lines.panels.right[np.roll(starts, -1) - 1])
            high = high[tails.problem_index, None]
            is_outside = (tails.positions < low) | (tails.positions > high)
            profile, step = np.nonzero(is_outside & (tails.axis == axis)[:, None])
            points, log_weights = tails.points[profile, step], tails.log_masses[profile, step]
            profile_rule = QuadratureRule(points, tails.problem_index[profile], log_weights)
            parts.append(integral.build_rule(boundary_only=True) + profile_rule)
        rule = sum(parts[1:], parts[0])
        rule.log_weights -= self.log_total[rule.problem_index]
        return rule[rule.log_weights > _MIN_TAIL_LOG_WEIGHT]


def compute_relaxation(target_error: float | None) -> float:
    """The factor by which `target_error` raises the tolerances."""
    factor = _TARGET_FRACTION * (target_error or 0) / MOMENT_TOLERANCE
    return float(np.clip(factor, 1, _MAX_RELAXATION))


def solve_integrals(
    target: Target,
    starts: Array,
    problem_index: Array,
    names: Sequence[str],
    is_joint: bool,
    target_error: float | None = None,
) -> Solution:
    """Integrate every problem, or raise NoExactPosterior."""
    modes, is_complete = find_modes(target, starts, problem_index)
    if is_joint and modes.is_converged.all():
        modes = modes[modes.log_masses > modes.log_masses.max() - _MAX_STATE_DEFICIT]
    problems, modes.problem_index = np.unique(modes.problem_index, return_inverse=True)
    unindexed_density = target.log_density
    target = replace(
        target, log_density=lambda x, index: unindexed_density(x, problems[index]), breakpoints=None
    )
    starts = find_run_starts(modes.problem_index)
    main_modes = modes[starts]
    tails = profile_tails(target, main_modes)
    tails.require_finite_mass(names, is_joint=is_joint)
    if not is_complete:
        raise UnresolvedMass(f"The density of {target.label} has too many modes to find all.")

    noise = estimate_rounding_noise(
        target, main_modes.points, main_modes.scales, main_modes.problem_index
    )[main_modes.is_converged].max(initial=0)
    relaxation = compute_relaxation(target_error)
    max_error = relaxation * MOMENT_TOLERANCE
    if noise > max_error:
        raise NoExactPosterior(
            f"The log density of {target.label} has rounding errors of {noise:.0e}, "
            "too large to integrate accurately."
        )
    log_masses = np.logaddexp.reduceat(modes.log_masses, starts)
    log_masses = np.where(main_modes.is_converged, log_masses, -np.inf)
    log_totals = _estimate_log_totals(log_masses, is_joint)
    exact_log_density, target = target.log_density, build_surrogate(target, modes)
    tolerance, initial_points = relaxation * _PANEL_TOLERANCES[len(names)], modes
    for _ in range(_MAX_ATTEMPTS):
        integrals = _integrate_all_orders(
            target, modes, initial_points, tails, max(tolerance, noise), log_totals, is_joint
        )
        if not integrals:
            break
        solution = Solution(
            target,
            exact_log_density,
            names,
            problems,
            modes,
            tails,
            integrals,
            is_joint,
            target_error,
        )
        tails.require_negligible_remainder(solution.log_total, names)
        if solution.mass_error <= max_error and solution.error <= 5 * max_error:
            return solution
        if solution.mass_error > 5 * tolerance:
            initial_points = _add_boundary_points(modes, solution)
        log_totals = _estimate_log_totals(integrals[0].log_mass, is_joint)
        tolerance /= _TOLERANCE_DIVISOR
    raise NoExactPosterior(
        f"Quadrature over {target.label} did not converge to the tolerance {max_error:.0e}."
    )


def _integrate_all_orders(
    target: Target,
    modes: LocalMaxima,
    initial_points: LocalMaxima,
    tails: TailProfiles,
    tolerance: float,
    log_totals: Array,
    is_joint: bool,
) -> list[NestedIntegral]:
    """The integral with each coordinate outermost in turn, or [] if one does not converge."""
    axes, integrals = np.arange(modes.points.shape[1]), []
    try:
        for axis in axes:
            # One order may use at most 1.5 times an equal part of the remaining evaluations.
            fraction = min(1.5 / (len(axes) - axis), 1)
            remaining = target.max_evaluations - target.evaluations
            target.reserved_evaluations = int(remaining * (1 - fraction))
            order = np.roll(axes, -axis)
            integrator = NestedIntegrator(target, modes, initial_points, tails, order)
            integral = integrator.integrate(tolerance, log_totals)
            new_totals = _estimate_log_totals(integral.log_mass, is_joint)
            if not np.isfinite(new_totals).all():
                return []
            # An overestimate of the mass makes the absolute tolerance too large.
            if (log_totals > new_totals + 1).any():
                integral = integrator.integrate(tolerance, new_totals)
            integrals.append(integral)
            log_totals = new_totals
    except ConvergenceError:
        return []
    finally:
        target.reserved_evaluations = 0
    return integrals


def _add_boundary_points(modes: LocalMaxima, solution: Solution) -> LocalMaxima:
    """The modes and the extreme nodes with mass, as initial points that reach every branch."""
    points = modes
    for axis, integral in enumerate(solution.integrals):
        rule = integral.build_rule()
        thresholds = integral.log_mass[rule.problem_index] + _MIN_BOUNDARY_LOG_WEIGHT
        rule = rule[rule.log_weights > thresholds]
        for sign in (-1, 1):
            extremes = rule[np.lexsort((sign * rule.points[:, axis], rule.problem_index))]
            extremes = extremes[find_run_starts(extremes.problem_index)]
            main_modes = modes[np.searchsorted(modes.problem_index, extremes.problem_index)]
            points += replace(main_modes, points=extremes.points)
    return points[np.argsort(points.problem_index, kind="stable")]


def _pool_log_masses(log_masses: Array, is_joint: bool) -> Array:
    return np.full(len(log_masses), np.logaddexp.reduce(log_masses)) if is_joint else log_masses


def _estimate_log_totals(log_masses: Array, is_joint: bool) -> Array:
    """The mass against which each problem's error is measured."""
    return np.maximum(log_masses, _pool_log_masses(log_masses, is_joint) - np.log(len(log_masses)))
