"""Candidate modes, read from the model's expressions, that a scan could miss as too narrow."""

from collections.abc import Callable, Iterator

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.grouping import rank_within
from truepost.core.types import Array
from truepost.derive.partition import Part
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.evaluation import ExpressionFunction, iterate_chunks
from truepost.derive.symbolic.linear_combination import LinearCombination
from truepost.numerics.bijectors import IntervalBijector
from truepost.numerics.optimize.newton import build_initial_factors, maximize_newton

_MAX_ROOTS_PER_ELEMENT = 5_000
# More components than this for each element come from data rows, which are too costly to maximize.
_MAX_COMPONENTS_PER_ELEMENT = 32
_MAX_JOINT_COMPONENTS, _MAX_JOINT_DIMENSION = 16, 12
# A component is maximized jointly under a normal penalty of this sd around the starting point,
# since it has no maximum in its own scale parameter.
_PENALTY_SD = 2.0
# Operands with more terms in all are not a function of one element.
_MAX_OPERAND_TERMS = 4
_MAX_NEWTON_ITERATIONS = 30
_INEQUALITIES = ("LT", "LE", "GT", "GE")


class BreakpointFinder:
    """Candidate modes in the unconstrained coordinates of a part.

    Args:
        continuous: The indices of the continuous elements in `part.integrated`.
        constrain: From coordinates to the values of `part.integrated`.
        start: A point with all the coordinates, shaped (d,).
    """

    def __init__(
        self,
        part: Part,
        continuous: Array,
        bijector: IntervalBijector,
        constrain: Callable[[Array], Array],
        start: Array,
    ) -> None:
        self.algebra, self.integrated = part.algebra, part.integrated
        self.elements = part.integrated[continuous]
        self.bijector, self.constrain, self.start = bijector, constrain, start
        with np.errstate(all="ignore"):
            self._components = list(self._find_components())

    @np.errstate(all="ignore")
    def build_table(self) -> Array | None:
        """Values to try for each coordinate, shaped (coordinate, any) and padded with nan."""
        axis, threshold = self._find_roots(*_INEQUALITIES).T
        midpoints = np.c_[axis[1:], (threshold[1:] + threshold[:-1]) / 2][axis[1:] == axis[:-1]]
        maxima = [self._maximize_along_axes(*component) for component in self._components]
        axis, value = np.unique(np.vstack([self._find_roots("Sub"), midpoints, *maxima]), axis=0).T
        if not len(axis):
            return None
        rank = rank_within(axis)
        table = np.full((len(self.elements), rank.max() + 1), np.nan)
        table[axis.astype(int), rank] = value
        return table

    @np.errstate(all="ignore")
    def find_joint_maxima(self) -> Array:
        """The maxima of components that depend on several coordinates, shaped (any, coordinate)."""
        points = [np.empty((0, len(self.elements)))]
        for function, indices, axes in self._components:
            counts = np.bincount(indices)
            selected = np.flatnonzero((counts > 1) & (counts <= _MAX_JOINT_DIMENSION))
            if len(selected) <= _MAX_JOINT_COMPONENTS:
                points += [
                    self._maximize_jointly(function, i, axes[indices == i])
                    for i in selected.tolist()
                ]
        return np.vstack(points)

    def _find_roots(self, *names: str) -> Array:
        """Sorted rows (axis, coordinate) at which the operands of a step with such a name agree."""
        roots = [np.empty((0, 2))]
        for variable in list(self.algebra.values):
            size = np.size(self.algebra.graph.base_values[variable])
            operands = self.algebra.graph.match_inputs(variable, *names)
            if not operands or size > _MAX_ROOTS_PER_ELEMENT * len(self.elements):
                continue
            left, right = (self.algebra.to_combination(x) for x in operands)
            if left.term_count + right.term_count <= _MAX_OPERAND_TERMS:
                difference = linear.add(left, right.scale(-1.0))
                is_sole_term = difference.is_varying & (
                    difference.is_varying.sum(-1, keepdims=True) == 1
                )
                slope, basis_id, offset = np.broadcast_arrays(
                    (difference.weight * is_sole_term).sum(-1),
                    (difference.basis_id * is_sole_term).sum(-1),
                    difference.get_offset(),
                )
                is_integrated = np.isin(basis_id, self.elements)
                axis = np.searchsorted(self.elements, basis_id[is_integrated])
                value = self.bijector[axis].unconstrain(
                    -offset[is_integrated] / slope[is_integrated]
                )
                roots.append(np.c_[axis, value][np.isfinite(value)])
        return np.unique(np.vstack(roots), axis=0)

    def _find_components(self) -> Iterator[tuple[ExpressionFunction, Array, Array]]:
        """The log densities of mixture components, with the (index, axis) pairs that interact.

        They are the operands of a maximum, which every log-sum-exp takes, and the exponents that
        are bounded above, as in a hand-written mixture or bump.
        """
        graph, basis = self.algebra.graph, self.algebra.basis
        operands: dict[Variable, bool] = {}
        for variable in self.algebra.values:
            operands |= dict.fromkeys(graph.match_inputs(variable, "Exp"), False)
            operands |= dict.fromkeys(
                graph.match_inputs(variable, "Maximum", "ReduceMaximum"), True
            )
        axis_of = {element: axis for axis, element in enumerate(self.elements.tolist())}
        for variable, is_maximized in operands.items():
            value = self.algebra.to_symbolic(variable)
            if not isinstance(
                value, LinearCombination
            ) or value.size > _MAX_COMPONENTS_PER_ELEMENT * len(axis_of):
                continue
            if is_maximized or np.all(linear.compute_bounds(basis, value)[1] < np.inf):
                set_ids = np.broadcast_to(
                    linear.find_dependencies(basis, value), value.shape
                ).ravel()
                pairs = [
                    (index, axis_of[element])
                    for index, set_id in enumerate(set_ids)
                    for element in sorted(basis.sets[set_id])
                    if element in axis_of
                ]
                if 0 < len(pairs) <= _MAX_COMPONENTS_PER_ELEMENT * len(axis_of):
                    indices, axes = np.transpose(pairs)
                    yield (
                        ExpressionFunction(self.algebra, [variable], self.integrated),
                        indices,
                        axes,
                    )

    def _evaluate(self, function: ExpressionFunction, points: Array) -> Array:
        chunk_slices = iterate_chunks(len(points), function.size)
        values = np.concatenate(
            [function(self.constrain(points[part]))[0] for part in chunk_slices]
        )
        return values.reshape(len(points), -1)

    def _maximize_along_axes(
        self, function: ExpressionFunction, indices: Array, axes: Array
    ) -> Array:
        """Rows (axis, coordinate) that maximize one element, with the other coordinates held."""
        is_elementwise = len(np.unique(indices)) == len(indices)

        def compute_log_density(x: Array, pair: Array) -> Array:
            # Elements that each depend on one coordinate can share the rows of a batch.
            row = rank_within(axes[pair]) if is_elementwise else np.arange(len(pair))
            points = np.tile(self.start, (int(row.max()) + 1, 1))
            points[row, axes[pair]] = x[:, 0]
            jacobian = self.bijector[axes[pair]].compute_log_jacobian(x[:, 0])
            return self._evaluate(function, points)[row, indices[pair]] + jacobian

        maxima, is_converged = _maximize(compute_log_density, self.start[axes, None])
        return np.c_[axes, maxima][is_converged]

    def _maximize_jointly(self, function: ExpressionFunction, index: int, axes: Array) -> Array:
        def embed(x: Array) -> Array:
            points = np.tile(self.start, (len(x), 1))
            points[:, axes] = x
            return points

        def compute_log_density(x: Array, _: Array) -> Array:
            penalty = np.square((x - self.start[axes]) / _PENALTY_SD).sum(axis=1) / 2
            return self._evaluate(function, embed(x))[:, index] - penalty

        maxima, is_converged = _maximize(compute_log_density, self.start[None, axes])
        return embed(maxima[is_converged])[:, : len(self.elements)]


def _maximize(function: Callable[[Array, Array], Array], starts: Array) -> tuple[Array, Array]:
    """From each start, the maximum of function(points, start indices), and whether it converged."""

    def evaluate(points: Array, start_index: Array) -> Array:
        flat = points.reshape(-1, starts.shape[1])
        values = function(flat, np.repeat(start_index, len(flat) // len(start_index)))
        return np.where(values < np.inf, values, np.nan).reshape(points.shape[:-1])

    maxima = maximize_newton(
        evaluate,
        starts,
        build_initial_factors(starts),
        np.arange(len(starts)),
        iterations=_MAX_NEWTON_ITERATIONS,
    )
    return maxima.points, maxima.is_converged
