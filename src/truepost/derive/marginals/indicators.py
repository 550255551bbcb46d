"""The probability of an event that is an elementwise condition on one continuous expression.

The ends of the event's intervals are located by bisection, and its probability is read from the
CDF of that expression, so an interval may be arbitrarily narrow.
"""

from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise
from scipy import special, stats

from truepost.core.types import Array
from truepost.derive.marginals.closed_form import Strategies
from truepost.derive.symbolic.elementwise import COMPARISONS
from truepost.distributions.base import Standard
from truepost.distributions.composite import IndexedMarginal, Pieces
from truepost.distributions.empirical import Empirical
from truepost.distributions.mixture import compute_float_midpoint
from truepost.graph.interpreter import Step

# Sign changes are searched for between these quantiles, on a grid of about _GRID_VALUES values.
_PROBABILITIES = special.ndtr(np.linspace(-7, 7, 9))
_GRID_VALUES, _MIN_GRID_POINTS = 20_000, 200
# A condition with more roots is left to the numerical strategies.
_MAX_ROOTS = 16
# Bisection on the bit pattern reaches adjacent floats in this many steps.
_FLOAT_BITS = 64


class IndicatorStrategies(Strategies):
    def find_probabilities(self, variable: Variable, indices: Array) -> Pieces:
        argument, steps = self._find_argument(variable)
        if not steps:
            return
        marginal = self.find_marginal(argument)
        if marginal.has_atoms or marginal.effective_size < np.inf:
            return
        column = (-1, *[1] * len(marginal.shape))
        quantiles = marginal.quantile(_PROBABILITIES.reshape(column))
        shape = self.graph.base_values[variable].shape
        count = max(_GRID_VALUES // int(np.prod(shape)), _MIN_GRID_POINTS) // len(_PROBABILITIES)
        grid = np.linspace(quantiles[:-1], quantiles[1:], count).reshape(-1, *marginal.shape)
        grid = np.concatenate([grid, np.clip(0, quantiles[:1], quantiles[-1:])])
        grid = np.sort(np.broadcast_to(_expand_dims(grid, len(shape)), (len(grid), *shape)), axis=0)
        # Like the argument's own root at 0, those of each step join the grid, where they
        # separate the roots of later steps.
        for end in range(1, len(steps) + 1):
            if (brackets := self._bracket_roots(argument, steps[:end], grid)) is None:
                return
            grid = np.sort(np.concatenate([grid, *brackets]), axis=0)
        values = self._evaluate_steps(argument, steps, grid)
        is_binary = np.isin(values, (0, 1)).all()
        if not (np.isfinite(grid).all() and (is_binary or values[0].size == 1)):
            return
        rows = np.sort(_find_rows(values[1:] != values[:-1]), axis=0)
        cdf = roots = np.take_along_axis(grid, rows, axis=0)
        if len(rows):
            positions = np.arange(int(np.prod(marginal.shape))).reshape(marginal.shape)
            cdf = IndexedMarginal(marginal, np.broadcast_to(positions, shape)).cdf(roots)
        masses = np.diff(cdf, axis=0, prepend=0, append=1).clip(0)
        values = np.concatenate([np.take_along_axis(values, rows, axis=0), values[-1:]])
        if is_binary:
            probability = np.ravel((masses * values).sum(axis=0)).clip(0, 1)[indices]
            yield np.arange(len(indices)), Standard(stats.bernoulli, probability)
        else:
            yield indices, Empirical(values.reshape(-1, 1), masses.ravel(), np.inf)

    def _find_argument(self, variable: Variable) -> tuple[Variable, list[Step]]:
        """The innermost expression of which `variable` is an elementwise step function.

        Also returns the steps from one to the other, or none if there is no such expression.
        """
        frontier, steps = {variable}, list[Step]()
        result: tuple[Variable, list[Step]] = variable, []
        while producers := [self.graph.steps[x] for x in frontier if x in self.graph.steps]:
            step = max(producers, key=lambda producer: producer.index)
            if not isinstance(step.node.op, Elemwise) or len(step.node.outputs) > 1:
                break
            frontier = frontier - {*step.node.outputs} | {
                x for x in step.inputs if self.graph.leaves[x]
            }
            steps = [step, *steps]
            if len(frontier) == 1:
                result = next(iter(frontier)), steps
        continuous = {result[0]}
        for step in result[1]:
            if step.name not in COMPARISONS and not continuous.isdisjoint(step.inputs):
                continuous.update(step.node.outputs)
        return (variable, []) if variable in continuous else result

    def _evaluate_steps(self, argument: Variable, steps: Sequence[Step], x: Array) -> Array:
        """The last step's output where the argument is x, in the shape of x."""
        values = {argument: x}
        for step in steps:
            inputs = [
                values.get(v, np.asarray(self.graph.base_values[v])[None]) for v in step.inputs
            ]
            result = step.run(*inputs)
            values[step.node.outputs[0]] = result[0] if isinstance(result, list) else result
        return np.broadcast_to(values[steps[-1].node.outputs[0]], x.shape)

    def _bracket_roots(
        self, argument: Variable, steps: Sequence[Step], grid: Array
    ) -> tuple[Array, Array] | None:
        """Adjacent floats around each sign change of the last step, or None if too many."""
        is_positive = self._evaluate_steps(argument, steps, grid) > 0
        rows = _find_rows(is_positive[1:] != is_positive[:-1])
        if len(rows) > _MAX_ROOTS:
            return None
        low, high, is_low_positive = (
            np.take_along_axis(x, rows, axis=0) for x in (grid, grid[1:], is_positive)
        )
        for _ in range(_FLOAT_BITS if len(rows) else 0):
            middle = compute_float_midpoint(low, high)
            is_below = (self._evaluate_steps(argument, steps, middle) > 0) == is_low_positive
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        return low, high


def _expand_dims(batch: Array, ndim: int) -> Array:
    return np.expand_dims(batch, tuple(range(1, ndim + 2 - batch.ndim)))


def _find_rows(is_selected: Array) -> Array:
    """The selected rows of each column, padded with other rows to one length."""
    return np.argsort(~is_selected, axis=0, kind="stable")[: is_selected.sum(axis=0).max()]
