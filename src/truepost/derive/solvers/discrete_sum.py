"""Sum out the discrete integrated elements of a part, for a solver of continuous ones."""

from dataclasses import replace

import numpy as np
from scipy import special

from truepost.core.types import Array
from truepost.derive.conditionals.base import Conditional
from truepost.derive.conditionals.enumerated import Enumerated
from truepost.derive.conditionals.markov import MarkovNetwork
from truepost.derive.partition import Part
from truepost.derive.solvers.base import match_elements
from truepost.derive.symbolic.evaluation import iterate_chunks
from truepost.derive.symbolic.linear_combination import UnsupportedExpression
from truepost.distributions.base import Marginal
from truepost.distributions.finite import FiniteDiscrete

# Every joint state takes one evaluation of the part's conditionals at each point.
MAX_SUMMED_STATES = 20_000


def explain_infeasible_sum(part: Part) -> str | None:
    """Why `sum_out_discrete` does not apply to `part`, or None if it does."""
    discrete = part.integrated[~part.algebra.basis.properties["is_analytic"][part.integrated]]
    if np.log(part.algebra.count_states(discrete)).sum() > np.log(MAX_SUMMED_STATES):
        names = part.messages.format_names(discrete)
        return f"There are too many values of {names} to sum over at each importance draw."
    if len(discrete) == len(part.integrated):
        return "Importance sampling needs a continuous element."
    return None


def sum_out_discrete(part: Part) -> Part:
    """An equivalent part that integrates continuous elements only."""
    basis = part.algebra.basis
    is_discrete = ~basis.properties["is_analytic"][part.integrated]
    if not len(discrete := part.integrated[is_discrete]):
        return part
    members = frozenset(discrete.tolist())
    is_summed = np.array(
        [not members.isdisjoint(basis.get_dependencies(x)) for x in part.terms.basis_id], bool
    )
    return replace(
        part,
        integrated=part.integrated[~is_discrete],
        conditionals=[JointSum(part, is_summed, is_discrete)],
        terms=part.terms.select(~is_summed),
    )


class JointSum(Conditional):
    """The discrete integrated elements of `part`, and its conditionals for each joint state.

    It takes the terms `is_summed`.

    Attributes:
        original_part: The part, in which those discrete elements are integrated.
        summed_columns: The indices of those discrete elements in `elements`.
        nested: Each conditional, with the indices of its elements.
    """

    def __init__(self, part: Part, is_summed: Array, is_discrete: Array) -> None:
        self.original_part, part = part, replace(part, terms=part.terms.select(is_summed))
        self._part, self._is_discrete = part, is_discrete
        discrete = part.integrated[is_discrete]
        self.elements = np.sort(
            np.concatenate([discrete, *[x.elements for x in part.conditionals]])
        )
        self.summed_columns = np.searchsorted(self.elements, discrete)
        self.nested = [(x, np.searchsorted(self.elements, x.elements)) for x in part.conditionals]
        self._low = part.algebra.basis.properties["low"][discrete]
        self._shape = tuple(part.algebra.count_states(discrete).astype(int))
        self._states = self._low + np.indices(self._shape).reshape(len(discrete), -1).T
        self.size, self.work = part.size + len(self._states), part.work * len(self._states)
        self.name = f"a sum over the values of {part.messages.format_names(discrete)}"
        self.name += "".join(
            f", with {part.messages.format_names(x.elements)} {x.name}" for x in part.conditionals
        )

    def compute_log_mass(self, points: Array) -> tuple[Array, Array]:
        log_weights, magnitudes = self._compute_log_weights(points)
        log_mass = np.logaddexp.reduce(log_weights, axis=1)
        weights = np.exp(log_weights - log_mass[:, None])
        return log_mass, np.sum(weights * magnitudes, axis=1, where=weights > 0)

    def build_marginal(self, points: Array, columns: Array) -> Marginal:
        if not np.isin(columns, find_finite_columns(self)).all():
            raise UnsupportedExpression
        algebra, elements = self._part.algebra, self.elements[columns]
        weights = special.softmax(self._compute_log_weights(points)[0], axis=1)
        probabilities = np.zeros(
            (len(points), len(columns), int(algebra.count_states(elements).max()))
        )
        for index, axis in zip(*match_elements(columns, self.summed_columns), strict=True):
            others = tuple(1 + x for x in range(len(self._shape)) if x != axis)
            sums = weights.reshape(-1, *self._shape).sum(axis=others)
            probabilities[:, index, : self._shape[axis]] = sums
        for conditional, members in self.nested:
            indices, nested_columns = match_elements(columns, members)
            for state, weight in zip(self._states, weights.T, strict=True) if len(indices) else ():
                joined = self._join_points(points, np.tile(state, (len(points), 1)))
                given = compute_probabilities(conditional, joined, nested_columns)
                # They are nan given an impossible state, whose weight is 0.
                weighted = weight[:, None, None] * np.nan_to_num(given)
                probabilities[:, indices, : given.shape[2]] += weighted[
                    ..., : probabilities.shape[2]
                ]
        return FiniteDiscrete(algebra.basis.properties["low"][elements], probabilities)

    def draw_points(
        self, points: Array, n: int, rng: np.random.Generator, tail_inflation: float = 1.0
    ) -> Array:
        """`points` with a draw of the joint state: the integrated elements of `original_part`."""
        noise = tail_inflation**2 * rng.gumbel(size=(n, len(self._states)))
        states = self._states[np.argmax(self._compute_log_weights(points)[0] + noise, axis=1)]
        return self._join_points(points, states)

    def draw(self, points: Array, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        joined = self.draw_points(points, n, rng, tail_inflation)
        x = np.empty((n, len(self.elements)))
        x[:, self.summed_columns] = joined[:, self._is_discrete]
        for conditional, columns in self.nested:
            x[:, columns] = conditional.draw(joined, n, rng, tail_inflation)
        return x

    def compute_log_density(self, points: Array, x: Array) -> Array:
        joined = self._join_points(points, x[:, self.summed_columns])
        total = self._part.compute_log_mass(joined)[0] - self.compute_log_mass(points)[0]
        return total + sum(c.compute_log_density(joined, x[:, i]) for c, i in self.nested)

    def _join_points(self, points: Array, states: Array) -> Array:
        """Values of all the integrated elements of the original part."""
        joined = np.empty((len(states), len(self._is_discrete)))
        joined[:, ~self._is_discrete], joined[:, self._is_discrete] = points, states
        return joined

    def _compute_log_weights(self, points: Array) -> Array:
        """The log weights and their magnitudes, shaped (2, n, joint state)."""
        count = len(self._states)
        pairs = np.arange(len(points) * count)
        chunks = (pairs[chunk] for chunk in iterate_chunks(len(pairs), self._part.size))
        sums = [
            self._part.compute_log_mass(
                self._join_points(points[x // count], self._states[x % count])
            )
            for x in chunks
        ]
        return np.hstack(sums).reshape(2, len(points), count)


def find_finite_columns(conditional: Conditional) -> Array:
    """The sorted indices of the elements whose marginals are a `FiniteDiscrete`."""
    if isinstance(conditional, JointSum):
        nested = [members[find_finite_columns(x)] for x, members in conditional.nested]
        return np.sort(np.concatenate([conditional.summed_columns, *nested]))
    return np.arange(
        len(conditional.elements) * isinstance(conditional, Enumerated | MarkovNetwork)
    )


def compute_probabilities(conditional: Conditional, points: Array, columns: Array) -> Array:
    """Shaped (n, column, state), for some of `find_finite_columns(conditional)`."""
    marginal = conditional.build_marginal(points, columns)
    assert isinstance(marginal, FiniteDiscrete)
    return marginal.probabilities
