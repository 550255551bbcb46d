"""Discrete elements that are conditionally independent, each summed over its support."""

import numpy as np
from scipy import special

from truepost.core.types import Array
from truepost.derive.conditionals.base import Candidates, ElementwiseConditional, SymbolicDensity
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.evaluation import BasisSums
from truepost.derive.symbolic.log_density import Terms
from truepost.distributions.base import Marginal
from truepost.distributions.finite import FiniteDiscrete

# Every state takes one evaluation of the element's terms at each quadrature node.
MAX_STATES = 1000


class Enumerated(ElementwiseConditional):
    name = "a sum over its values"

    def __init__(self, algebra: Algebra, integrated: Array, terms: Terms, elements: Array) -> None:
        self.elements = elements
        self.low, self.high = (algebra.basis.properties[x][elements] for x in ("low", "high"))
        self._state_count = int((self.high - self.low).max()) + 1
        self._terms = sum_terms_by_element(algebra, integrated, terms, elements)
        self.size = self._terms.size * self._state_count
        self.work = self._terms.work * self._state_count

    @classmethod
    def find_candidates(cls, density: SymbolicDensity) -> Candidates:
        algebra, elements = density.algebra, density.elements
        return Candidates(
            elements[algebra.count_states(elements) <= MAX_STATES].tolist(),
            lambda *arguments: [cls(algebra, *arguments)],
        )

    def compute_log_mass(self, points: Array) -> tuple[Array, Array]:
        log_masses = np.logaddexp.reduce(self._compute_log_weights(points), axis=2)
        return log_masses.sum(axis=1), np.abs(log_masses).sum(axis=1)

    def build_marginal(self, points: Array, columns: Array) -> Marginal:
        log_weights = self._compute_log_weights(points)[:, columns]
        return FiniteDiscrete(self.low[columns], special.softmax(log_weights, axis=2))

    def _compute_log_weights(self, points: Array) -> Array:
        """Shaped (n, element, state)."""
        states = self.low + np.arange(self._state_count)[:, None]
        clipped = np.tile(np.minimum(states, self.high), (len(points), 1))
        grid = np.hstack([points.repeat(self._state_count, axis=0), clipped])
        log_weights = self._terms(grid).reshape(len(self.elements), len(points), -1).swapaxes(0, 1)
        return np.where(self.high[:, None] < states.T, -np.inf, log_weights)


def sum_terms_by_element(
    algebra: Algebra, integrated: Array, terms: Terms, elements: Array
) -> BasisSums:
    """The sum of each element's terms, as a function of `integrated` followed by `elements`."""
    basis, column = algebra.basis, {element: i for i, element in enumerate(elements.tolist())}
    set_ids, inverse = np.unique(
        basis.properties["dependencies"][terms.basis_id], return_inverse=True
    )
    rows = np.array([next(column[x] for x in basis.sets[i] if x in column) for i in set_ids], int)
    inputs = np.concatenate([integrated, elements])
    return BasisSums(algebra, inputs, len(elements), rows[inverse], terms.basis_id, terms.weight)
