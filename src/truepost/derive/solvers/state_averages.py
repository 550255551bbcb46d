"""Rao-Blackwellized marginals of discrete elements, for a solver that samples.

Averaging conditional probabilities also resolves states that are too rare to be drawn.
"""

from collections.abc import Callable

import numpy as np

from truepost.core.types import Array
from truepost.derive.conditionals.base import Conditional
from truepost.derive.solvers.base import Solver
from truepost.derive.solvers.discrete_sum import compute_probabilities, find_finite_columns
from truepost.derive.symbolic.evaluation import iterate_chunks
from truepost.distributions.finite import FiniteDiscrete

# The average takes about a second, within this range of draws.
MAX_AVERAGING_WORK, DRAW_LIMITS = 2e8, (4000, 40_000)
# The variance of the conditional probabilities is estimated from the first draws, so it counts as
# this many times larger.
VARIANCE_MARGIN = 2


class StateAverages:
    """`draw_points(n, rng)` gives draws (n, d) of the solver's integrated elements."""

    def __init__(
        self,
        solver: Solver,
        draw_points: Callable[[int, np.random.Generator], Array],
        has_target_error: bool,
    ) -> None:
        self._solver, self._draw_points = solver, draw_points
        self._averages: dict[Conditional, Array] = {}
        self._has_target_error = has_target_error
        self._draw_count = int(np.clip(MAX_AVERAGING_WORK / solver.part.work, *DRAW_LIMITS))

    def find_marginal(self, conditional: Conditional, columns: Array) -> FiniteDiscrete | None:
        """The marginals of `conditional.elements[columns]`, if it gives their probabilities."""
        covered = find_finite_columns(conditional)
        if not np.isin(columns, covered).all():
            return None
        if conditional not in self._averages:
            self._averages[conditional] = self._average_probabilities(conditional, covered)
        return FiniteDiscrete(
            self._solver.algebra.basis.properties["low"][conditional.elements[columns]],
            self._averages[conditional][np.searchsorted(covered, columns)],
            1 / (1 / self._draw_count + 1 / self._solver.effective_size),
        )

    def _average_probabilities(self, conditional: Conditional, columns: Array) -> Array:
        """Shaped (column, state), and as accurate as the frequencies in `_draw_count` draws.

        A conditional probability varies less than an indicator, so under a target error fewer
        draws are averaged.
        """
        rng, count = np.random.default_rng(0), self._draw_count
        if not self._has_target_error:
            return self._sum_powers(conditional, columns, count, rng)[0] / count
        pilot_count = DRAW_LIMITS[0]
        mean, square = self._sum_powers(conditional, columns, pilot_count, rng) / pilot_count
        variance_ratio = np.max((square - mean**2) / (mean * (1 - mean) + 1 / count))
        extra_count = int(count * np.fmin(VARIANCE_MARGIN * variance_ratio, 1)) - pilot_count
        if extra_count <= 0:
            return mean
        total = pilot_count * mean + self._sum_powers(conditional, columns, extra_count, rng)[0]
        return total / (pilot_count + extra_count)

    def _sum_powers(
        self, conditional: Conditional, columns: Array, count: int, rng: np.random.Generator
    ) -> Array:
        """The probabilities and their squares, summed over `count` draws: (2, column, state)."""
        points, sums = self._draw_points(count, rng), np.zeros(())
        for chunk in iterate_chunks(count, conditional.size):
            values = compute_probabilities(conditional, points[chunk], columns)
            sums = sums + np.array([values.sum(axis=0), np.square(values).sum(axis=0)])
        return sums
