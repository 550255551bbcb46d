"""Discrete elements that share factors: chains, trees and small groups, summed out exactly."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from truepost.core.types import Array
from truepost.derive.conditionals.base import Candidates, Conditional, SymbolicDensity
from truepost.derive.conditionals.enumerated import MAX_STATES
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.evaluation import BasisSums
from truepost.derive.symbolic.log_density import Terms
from truepost.distributions.base import Marginal
from truepost.distributions.finite import FiniteDiscrete
from truepost.numerics.variable_elimination import (
    Scope,
    VariableElimination,
    find_neighbors,
    order_buckets,
)

# Each entry of a factor's table takes one evaluation of its terms at each point.
MAX_TABLE_SIZE = 4096
# Up to this many joint states are left to a direct sum, which also makes the marginals of their
# Deterministics exact. The first applies if the sum is repeated for values of continuous elements.
MAX_REPEATED_SUM_STATES, MAX_SINGLE_SUM_STATES = 64, 20_000


class MarkovNetwork(Conditional):
    name = "a sum by variable elimination"

    def __init__(self, algebra: Algebra, integrated: Array, terms: Terms, elements: Array) -> None:
        self.elements, self._low = elements, algebra.basis.properties["low"][elements]
        self._state_counts = counts = algebra.count_states(elements).astype(int)
        scopes, scope_of_term = _find_scopes(algebra, terms, elements)
        groups = defaultdict(list)
        for index, scope in enumerate(scopes):
            groups[tuple(sorted(counts[list(scope)]))].append(index)
        self._tables = []
        for indices in groups.values():
            is_selected = np.isin(scope_of_term, indices)
            selected, rows = terms.select(is_selected), scope_of_term[is_selected]
            sums = BasisSums(
                algebra,
                np.concatenate([integrated, elements]),
                len(indices),
                np.searchsorted(indices, rows),
                selected.basis_id,
                selected.weight,
            )
            self._tables.append(
                _FactorTables(sums, [scopes[i] for i in indices], self._low, counts)
            )
        ordered = [scopes[index] for indices in groups.values() for index in indices]
        self._elimination = VariableElimination(counts.tolist(), ordered)
        self.size = max([self._elimination.size, *[x.size for x in self._tables]])
        self.work = self._elimination.work + sum(x.work for x in self._tables)

    @classmethod
    def find_candidates(cls, density: SymbolicDensity) -> Candidates:
        return Candidates(
            _select_elements(density),
            lambda *arguments: [cls(density.algebra, *arguments)],
            is_joint=True,
        )

    def compute_log_mass(self, points: Array) -> tuple[Array, Array]:
        log_masses = self._elimination.compute_log_mass(self._compute_log_tables(points))
        return log_masses.sum(axis=0), np.abs(log_masses).sum(axis=0)

    def build_marginal(self, points: Array, columns: Array) -> Marginal:
        marginals = self._elimination.compute_marginals(self._compute_log_tables(points))
        state_count = self._state_counts[columns].max()
        probabilities = np.moveaxis(marginals[columns, :state_count], 2, 0)
        return FiniteDiscrete(self._low[columns], probabilities)

    def draw(self, points: Array, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        log_tables = self._compute_log_tables(points)
        return self._low + self._elimination.draw_states(log_tables, n, rng, tail_inflation**2).T

    def compute_log_density(self, points: Array, x: Array) -> Array:
        states = np.clip(x - self._low, 0, self._state_counts - 1).astype(int)
        log_tables = self._compute_log_tables(points)
        log_density = self._elimination.compute_log_probability(log_tables, states.T)
        return np.where((states + self._low == x).all(axis=1), log_density, -np.inf)

    def _compute_log_tables(self, points: Array) -> Array:
        """Shaped (entry, n)."""
        return np.vstack([np.empty((0, len(points))), *[x(points) for x in self._tables]])


class _FactorTables:
    """The log tables of factors with the same state counts, as a function of points.

    Elements are colored so that no factor has two of one color, and all elements of a color take
    the same state. So K² evaluations give every table of a chain with K states, at any length.

    Args:
        sums: The value of each factor, as a function of points followed by all elements.
    """

    def __init__(self, sums: BasisSums, scopes: Sequence[Scope], low: Array, counts: Array) -> None:
        colors = _color_elements(scopes, counts)
        palette = sorted(set(colors.values()))
        shape, axis_of = (
            [count for count, _ in palette],
            {x: palette.index(c) for x, c in colors.items()},
        )
        states = np.indices(shape).reshape(len(shape), -1)
        self._sums, self._assignments = sums, np.tile(low, (states.shape[1], 1))
        self._assignments[:, list(axis_of)] += states[list(axis_of.values())].T
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        rows = []
        for index, scope in enumerate(scopes):
            table = [index * states.shape[1]]
            for x in scope:
                stride = strides[axis_of[x]]
                table = [row + stride * state for row in table for state in range(counts[x])]
            rows += table
        self._rows = np.array(rows)
        self.size = max(sums.size, len(low)) * states.shape[1]
        self.work = sums.work * states.shape[1]

    def __call__(self, points: Array) -> Array:
        """Shaped (entry, n)."""
        (n, dimension), (count, element_count) = points.shape, self._assignments.shape
        grid = np.empty((count, n, dimension + element_count))
        grid[..., :dimension], grid[..., dimension:] = points, self._assignments[:, None]
        return self._sums(grid.reshape(count * n, -1)).reshape(-1, n)[self._rows]


def _color_elements(scopes: Sequence[Scope], counts: Array) -> dict[int, tuple[int, int]]:
    """A (state count, index) for each element. Breadth-first order colors a tree with two."""
    neighbors, colors = find_neighbors(scopes), dict[int, tuple[int, int]]()
    for root in neighbors:
        queue = deque([root])
        while queue:
            if (x := queue.popleft()) not in colors:
                used = {colors.get(y) for y in neighbors[x]}
                options = ((int(counts[x]), index) for index in range(len(used) + 1))
                colors[x] = next(color for color in options if color not in used)
                queue.extend(sorted(neighbors[x]))
    return colors


def _find_scopes(algebra: Algebra, terms: Terms, elements: Array) -> tuple[list[Scope], Array]:
    """The distinct sets of indices into `elements` that terms depend on, and each term's set."""
    basis, column = algebra.basis, {element: i for i, element in enumerate(elements.tolist())}
    set_ids, inverse = np.unique(
        basis.properties["dependencies"][terms.basis_id], return_inverse=True
    )
    scopes: dict[Scope, int] = {}
    indices = [
        scopes.setdefault(
            tuple(sorted(column[x] for x in basis.sets[i] if x in column)), len(scopes)
        )
        for i in set_ids
    ]
    return list(scopes), np.array(indices, int)[inverse]


def _select_elements(density: SymbolicDensity) -> list[int]:
    """The finite elements that share a factor with another, and whose tables stay small."""
    algebra, all_counts = density.algebra, density.algebra.count_states(density.elements)
    is_finite = all_counts <= MAX_STATES
    elements, counts = density.elements[is_finite], all_counts[is_finite].astype(int).tolist()
    direct_limit = MAX_SINGLE_SUM_STATES if is_finite.all() else MAX_REPEATED_SUM_STATES
    if np.log(counts).sum() <= np.log(direct_limit):
        return []
    scopes = _find_scopes(algebra, density.terms, elements)[0]
    excluded = {
        x for scope in scopes if math.prod(counts[x] for x in scope) > MAX_TABLE_SIZE for x in scope
    }
    scopes = [tuple(x for x in scope if x not in excluded) for scope in scopes]
    if not (coupled := {x for scope in scopes if len(scope) > 1 for x in scope}):
        return []
    buckets = order_buckets(counts, scopes, MAX_TABLE_SIZE)
    return elements[sorted(coupled & {bucket.variable for bucket in buckets})].tolist()
