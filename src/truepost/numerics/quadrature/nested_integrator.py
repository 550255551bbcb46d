"""Iterated adaptive quadrature over several coordinates."""

from dataclasses import replace

import numpy as np
import scipy

from truepost.core.grouping import find_run_starts, rank_within
from truepost.core.types import Array
from truepost.numerics.optimize.mode_search import deduplicate_modes, pair_by_problem
from truepost.numerics.optimize.newton import LocalMaxima, maximize_newton
from truepost.numerics.quadrature.adaptive_1d import (
    Accuracy,
    LineIntegrals,
    Panels,
    integrate_lines,
)
from truepost.numerics.quadrature.rule import NestedIntegral
from truepost.numerics.tail_analysis import TailProfiles, triangularize
from truepost.numerics.target import Target, replace_nan_with_neg_inf

# The initial breakpoints of a line, in sds. They differ with the outermost coordinate, so that no
# two orders share nodes, and they avoid the mode, which may be a singularity.
_INITIAL_BREAKPOINTS = np.array(
    [[-5.4, 0.03, 5.4], [-5.3, 0.31, 5.6], [-5.6, -0.26, 5.3], [-5.5, 0.17, 5.5]]
)
_INITIAL_BREAKPOINTS_1D = np.linspace(-5.7, 5.8, 7)
# The sinh substitution is nearly linear within this many sds.
_SINH_SCALE = 3.5
# An inner line's log tolerance is this much lower, since the errors of several nodes add up.
_INNER_LOG_MARGIN = 1.5
# The fraction of the tolerance at which a tail is truncated, on an outermost and an inner line.
_OUTER_TAIL_FRACTION, _INNER_TAIL_FRACTION = 0.01, 0.3
# The distance between the search keys of different problems, in sds.
_PROBLEM_KEY_SPACING = 1e3
# An empty line is retried this often, with breakpoints in quarters of its neighbor's support.
_MAX_RETRIES, _RETRY_BREAKPOINTS = 3, np.array([-4, -2, 2, 4])


class NestedIntegrator:
    """Integrates in one coordinate order. Each line is centered on its conditional modes."""

    def __init__(
        self,
        target: Target,
        modes: LocalMaxima,
        initial_points: LocalMaxima,
        tails: TailProfiles,
        order: Array,
    ) -> None:
        """The search for conditional modes starts from `initial_points`, which include `modes`."""
        self.target, self.tails, self.order = target, tails, order
        self.modes = _permute_axes(modes, order)
        self.initial_points = _permute_axes(initial_points, order)
        self.bounds = tails.numerical_limits.reshape(-1, len(order), 2)[:, order]

    def integrate(self, tolerance: float, log_total: Array) -> NestedIntegral:
        """Integrate each problem to `tolerance` times the estimate exp(`log_total`)."""
        self._lines_by_depth: list[list[LineIntegrals]] = [[] for _ in self.order]
        self._keys_by_depth: list[list[Array]] = [[] for _ in self.order]
        self._tolerance = tolerance
        problem_index = np.arange(len(log_total))
        center, sd, breakpoints = self._build_initial_panels(self.modes)
        breakpoints = np.column_stack([breakpoints, self._find_mass_extent(log_total)])
        outer = np.empty((len(problem_index), 0))
        log_floor = log_total + np.log(tolerance)
        self._integrate_rows(outer, problem_index, log_floor, center, sd, breakpoints)
        return NestedIntegral(self.order, list(map(_concatenate_lines, self._lines_by_depth)))

    def _evaluate_target(self, points: Array, problem_index: Array) -> Array:
        values = self.target(points[..., np.argsort(self.order)], problem_index)
        return replace_nan_with_neg_inf(values)

    def _integrate_rows(
        self,
        outer: Array,
        problem_index: Array,
        log_floor: Array,
        center: Array,
        sd: Array,
        breakpoints: Array,
    ) -> tuple[Array, Array]:
        """Integrate one line for each row of `outer`, and return its log mass and index."""
        depth = outer.shape[1]
        is_innermost = depth == len(self.order) - 1

        def evaluate(line: Array, x: Array, log_jacobian: Array) -> tuple[Array, Array]:
            parent = np.repeat(line, x.shape[1])
            points = np.column_stack([outer[parent], x.ravel()])
            if is_innermost:
                values = self._evaluate_target(points, problem_index[parent])
                return values.reshape(x.shape), np.empty((len(x), 0), int)
            inner_floor = log_floor[parent] - log_jacobian.ravel() - _INNER_LOG_MARGIN
            values, children = self._integrate_inner(points, problem_index[parent], inner_floor)
            return values.reshape(x.shape), children.reshape(x.shape)

        tail_fraction = _INNER_TAIL_FRACTION if depth else _OUTER_TAIL_FRACTION
        accuracy = Accuracy(self._tolerance, log_floor, tail_fraction)
        bounds = self.bounds[problem_index, depth]
        lines = integrate_lines(
            evaluate, is_innermost, center, _SINH_SCALE * sd, breakpoints, bounds, accuracy
        )
        first = sum(len(part.center) for part in self._lines_by_depth[depth])
        self._lines_by_depth[depth].append(lines)
        self._keys_by_depth[depth].append(self._compute_search_keys(outer, problem_index))
        return lines.log_mass.copy(), first + np.arange(len(problem_index))

    def _compute_search_keys(self, outer: Array, problem_index: Array) -> Array:
        """Scaled coordinates for the nearest-neighbor search over lines."""
        main_mode = np.searchsorted(self.modes.problem_index, problem_index)
        scales = self.modes.scales[main_mode, : outer.shape[1]]
        return np.column_stack([outer / scales, _PROBLEM_KEY_SPACING * problem_index])

    def _integrate_inner(
        self, outer: Array, problem_index: Array, log_floor: Array
    ) -> tuple[Array, Array]:
        modes = self._find_conditional_modes(outer, problem_index)
        center, sd, breakpoints = self._build_initial_panels(modes)
        # One panel suffices for a line whose total mass is below the tolerance.
        is_negligible = modes.log_masses[find_run_starts(modes.problem_index)] < log_floor - 1
        breakpoints[is_negligible, 1::3] = np.nan
        log_mass, child_indices = self._integrate_rows(
            outer, problem_index, log_floor, center, sd, breakpoints
        )
        # Near a corner the nodes can miss a narrow support, so an empty line is retried on the
        # support of its nearest neighbor.
        empty = np.flatnonzero(log_mass == -np.inf)
        for _ in range(_MAX_RETRIES if len(empty) else 0):
            support = self._find_nearest_support(outer[empty], problem_index[empty])
            if support is None:
                break
            center, sd = support.mean(axis=1), np.ptp(support, axis=1) / 4
            breakpoints = center[:, None] + sd[:, None] * _RETRY_BREAKPOINTS
            retry = self._integrate_rows(
                outer[empty], problem_index[empty], log_floor[empty], center, sd, breakpoints
            )
            log_mass[empty], child_indices[empty] = retry
            is_still_empty = retry[0] == -np.inf
            if is_still_empty.all() or not is_still_empty.any():
                break
            empty = empty[is_still_empty]
        return log_mass, child_indices

    def _find_nearest_support(self, outer: Array, problem_index: Array) -> Array | None:
        """The ends of the support of the nearest line that has mass, shaped (n, 2)."""
        depth = outer.shape[1]
        supports = np.concatenate([lines.support for lines in self._lines_by_depth[depth]])
        has_mass = supports[:, 1] > supports[:, 0]
        if not has_mass.any():
            return None
        keys = np.concatenate(self._keys_by_depth[depth])[has_mass]
        tree = scipy.spatial.KDTree(keys, balanced_tree=False)
        return supports[has_mass][tree.query(self._compute_search_keys(outer, problem_index))[1]]

    def _find_conditional_modes(self, outer: Array, problem_index: Array) -> LocalMaxima:
        """The modes of the remaining coordinates, given each row of the outer ones."""
        depth = outer.shape[1]
        row, initial_index = pair_by_problem(problem_index, self.initial_points)
        initial_points = self.initial_points[initial_index]

        def evaluate_conditional(inner: Array, row: Array) -> Array:
            fixed = outer[row].reshape(len(row), *[1] * (inner.ndim - 2), depth)
            fixed = np.broadcast_to(fixed, (*inner.shape[:-1], depth))
            points = np.concatenate([fixed, inner], axis=-1)
            return self._evaluate_target(points, problem_index[row])

        differences = outer[row] - initial_points.points[:, :depth]
        z = np.linalg.solve(initial_points.cov_factors[:, :depth, :depth], differences[..., None])
        unshifted = initial_points.points[:, depth:]
        cov_factors = initial_points.cov_factors[:, depth:, depth:]
        shifted = unshifted + (initial_points.cov_factors[:, depth:, :depth] @ z)[..., 0]
        starts = np.stack([shifted, unshifted], axis=1)
        start = starts[np.arange(len(row)), evaluate_conditional(starts, row).argmax(axis=1)]
        maxima = maximize_newton(
            evaluate_conditional, start, cov_factors, row, iterations=25, step_size=1, min_gain=0.4
        )
        limits = self.bounds[problem_index[row], depth:]
        is_within = (maxima.points > limits[..., 0]) & (maxima.points < limits[..., 1])
        is_valid = is_within.all(axis=1) & np.isfinite(maxima.log_masses)
        is_valid &= maxima.is_converged | (len(cov_factors[0]) == 1)
        maxima.points[~is_valid] = start[~is_valid]
        maxima.cov_factors[~is_valid] = cov_factors[~is_valid]
        if len(row) == len(problem_index):
            return maxima
        maxima.log_densities[~is_valid] = -1e300
        return deduplicate_modes(maxima)

    def _build_initial_panels(self, modes: LocalMaxima) -> tuple[Array, Array, Array]:
        """The center and sd of each line, and breakpoints around each of its modes."""
        # Each line's list of modes is padded with copies of its largest.
        rank = rank_within(modes.problem_index)
        index = np.repeat(find_run_starts(modes.problem_index)[:, None], rank.max() + 1, axis=1)
        index[modes.problem_index, rank] = np.arange(len(modes))
        centers, sds = modes.points[index, 0], modes.scales[index, 0]
        is_nested = len(self.order) > 1
        offsets = _INITIAL_BREAKPOINTS[self.order[0]] if is_nested else _INITIAL_BREAKPOINTS_1D
        breakpoints = (centers[..., None] + sds[..., None] * offsets).reshape(len(index), -1)
        return centers[:, 0], sds[:, 0], breakpoints

    def _find_mass_extent(self, log_total: Array) -> Array:
        """The farthest positions on the outermost lines where the tail profiles have mass."""
        tails = self.tails
        profiles = tails.axis == self.order[0]
        log_fraction = np.log(_OUTER_TAIL_FRACTION * self._tolerance)
        log_threshold = log_total[tails.problem_index[profiles]] + log_fraction
        is_significant = tails.log_masses[profiles] > log_threshold[:, None]
        last = np.where(is_significant, tails.distances[profiles], 0).argmax(axis=1)
        extent = tails.positions[profiles][np.arange(len(last)), last]
        return np.where((last > 1).reshape(-1, 2), extent.reshape(-1, 2), np.nan)


def _permute_axes(maxima: LocalMaxima, order: Array) -> LocalMaxima:
    """The maxima with their coordinates in `order`, and triangular covariance factors."""
    cov_factors = triangularize(maxima.cov_factors[:, order])
    return replace(maxima, points=maxima.points[:, order], cov_factors=cov_factors)


def _concatenate_lines(parts: list[LineIntegrals]) -> LineIntegrals:
    firsts = np.cumsum([0, *(len(part.center) for part in parts[:-1])])
    panels = [
        replace(part.panels, line=part.panels.line + first)
        for part, first in zip(parts, firsts, strict=True)
    ]
    center, scale, log_mass = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("center", "scale", "log_mass")
    )
    return LineIntegrals(center, scale, Panels.concatenate_sorted(panels), log_mass)
