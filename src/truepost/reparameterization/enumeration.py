"""Tabulate the factors that depend on a finite discrete array, over the states of its elements."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors

from truepost.core.types import Array, Values
from truepost.reparameterization.conditionals import Conditional, Independent, Joint, MarkovChain
from truepost.reparameterization.points import build_function
from truepost.reparameterization.sparsity import NO_INPUT, find_sole_inputs

# Log densities that one gradient may evaluate: about 20 ms, or ten minutes for a default run.
MAX_TABLE_SIZE = 2_000_000
# Stands for log(0), whose differences and gradients would be nan.
LOG_ZERO = -1e100
# Dependence is probed at this many evenly spaced states, the first and the last among them.
MAX_PROBE_STATES = 8
# More patterns than this save little over the whole table. Equal terms may differ by rounding.
MAX_REPRESENTATIVES, EQUALITY_TOLERANCE = 4, 1e-13


class NotSummableError(Exception):
    """The message says why a discrete variable cannot be summed out."""


@dataclass(frozen=True)
class Enumeration:
    """A `Conditional` class and its argument.

    Attributes:
        owners: For each term of the flattened factors, the row of `table` that includes it, or
            NO_INPUT if it does not depend on the variable.
    """

    conditional_type: Callable[[Variable], Conditional]
    table: Variable
    owners: Array


class Enumerator:
    """Finds by probing how `factors` depend on the elements of the input `value`.

    A dependence that the probes miss leaves the posterior exact, since any conditional gives a
    valid transform. It would make the density discontinuous, which verification rejects.

    Args:
        factors: Elementwise log densities, as functions of the named `inputs`.
        points: Values of `inputs`, with random states.
        dim_lengths: The shared variables that are no data, but the lengths of dimensions.
    """

    def __init__(
        self,
        value: Variable,
        support: range,
        factors: Sequence[Variable],
        inputs: Sequence[Variable],
        points: Sequence[Values],
        dim_lengths: Collection[Variable],
    ) -> None:
        self._lengths = dim_lengths
        self.value, self.support, self.points = value, support, points
        self.factors = [factor.ravel() for factor in factors]
        self.shape, self.size = points[0][value.name].shape, points[0][value.name].size
        self._inputs, self._function = inputs, build_function(inputs, self.factors)
        self._baselines = [np.concatenate(self._function(point), axis=None) for point in points]
        self._splits = np.cumsum([x.size for x in self._function(points[0])])[:-1]
        self._has_impossible_state = not np.isfinite(self._baselines).all()

    def enumerate_states(self) -> Enumeration:
        """Raises NotSummableError if no supported structure has a table of a feasible size."""
        count, term_count = len(self.support), len(self._baselines[0])
        if count * term_count > MAX_TABLE_SIZE:
            raise NotSummableError(
                f"its {count:,} values and {term_count:,} terms exceed the limit of "
                f"{MAX_TABLE_SIZE:,} log densities for each gradient"
            )
        elements = np.arange(self.size)
        if (owners := self._find_owners(elements)) is not None:
            return self._tabulate_independent(owners)
        if count**2 * term_count <= MAX_TABLE_SIZE and self.size > 2:
            even, odd = self._find_owners(elements[::2]), self._find_owners(elements[1::2])
            if even is not None and odd is not None:
                is_pair = (even != NO_INPUT) & (odd != NO_INPUT)
                if (np.abs(even - odd)[is_pair] == 1).all():
                    return self._tabulate_chain(even, odd)
        if self.size * np.log(count) + np.log(term_count) <= np.log(MAX_TABLE_SIZE):
            return self._tabulate_joint()
        raise NotSummableError(
            f"its {self.size:,} elements are neither independent given the other variables nor a "
            f"Markov chain, and their {count}^{self.size} joint states are too many"
        )

    def _find_owners(self, elements: Array) -> Array | None:
        """For each term, the one of `elements` that it depends on, or NO_INPUT."""
        name, count = self.value.name, len(self.support)
        probe_states = np.linspace(0, count - 1, min(count, MAX_PROBE_STATES)).astype(int)

        def find_changed(mask: Array) -> Array:
            is_changed = np.zeros(len(self._baselines[0]), dtype=bool)
            pairs = zip(self.points, self._baselines, strict=True)
            for (point, baseline), state in product(pairs, probe_states):
                values = np.array(point[name])
                values.flat[elements[mask]] = self.support[state]
                terms = np.concatenate(self._function(point | {name: values}), axis=None)
                if terms.shape != baseline.shape:
                    raise NotSummableError("the shape of a log density depends on it")
                self._has_impossible_state |= not np.isfinite(terms).all()
                is_changed |= (terms != baseline) & ~(np.isnan(terms) & np.isnan(baseline))
            return is_changed

        indices = find_sole_inputs(find_changed, len(elements))
        if len(elements) == self.size == 1:
            # Every term may depend on a scalar, such as a change point, at states not probed.
            return np.zeros(len(self._baselines[0]), dtype=int)
        return None if indices is None else np.where(indices < 0, NO_INPUT, elements[indices])

    def _evaluate_factors(self, states: Variable | Array) -> list[Variable]:
        """The factors (pattern, term) at `states` (pattern, element)."""
        values = pt.as_tensor(states + self.support.start).astype(self.value.dtype)
        values = values.reshape((states.shape[0], *self.shape))
        values = pt.specify_shape(values, (None, *self.value.type.shape))
        tables = vectorize_graph(self.factors, {self.value: values})
        # A factor that reads only the variable's shape has no batch axis.
        return [x if x.ndim == 2 else pt.tile(x, (states.shape[0], 1)) for x in tables]

    def _sum_by_owner(self, tables: Sequence[Variable], owners: Array, size: int) -> Variable:
        """Add the terms of `tables` (pattern, term) to an array (pattern, size)."""
        total = pt.zeros((tables[0].shape[0], size))
        for table, indices in zip(tables, np.split(owners, self._splits), strict=True):
            columns = np.flatnonzero(indices != NO_INPUT)
            if size == 1 and len(columns) == len(indices):
                total += table.sum(axis=1, keepdims=True)
            elif np.array_equal(indices, np.arange(size)):
                total += table
            elif len(columns):
                total = pt.inc_subtensor(total.T[indices[columns]], table.T[columns]).T
        return total

    def _tabulate_sums(self, states: Array, owners: Array, size: int) -> Variable:
        """As `_sum_by_owner` at `states`, but a term that many patterns share is evaluated once.

        Under a change point each term has only two values, which the first and the last state give.
        """
        tables = self._evaluate_factors(states)
        if size > 1 or len(states) <= 2 * MAX_REPRESENTATIVES or self._has_impossible_state:
            return self._sum_by_owner(tables, owners, size)
        function, sums = build_function(self._inputs, tables), []
        values = zip(*map(function, self.points), strict=True)
        for index, (table, value) in enumerate(zip(tables, values, strict=True)):
            # Which terms are equal could change with `pm.set_data`.
            roots = ancestors([self.factors[index]])
            has_data = any(isinstance(x, SharedVariable) and x not in self._lengths for x in roots)
            if has_data or (cover := _find_representatives(np.array(value))) is None:
                sums.append(table.sum(axis=1))
            else:
                terms = self._evaluate_factors(states[cover[0]])[index]
                sums.append(pt.dot(cover[1], terms.ravel()))
        return pt.add(0.0, *sums)[:, None]

    def _tabulate_independent(self, owners: Array) -> Enumeration:
        states = np.repeat(np.arange(len(self.support))[:, None], self.size, axis=1)
        table = self._tabulate_sums(states, owners, self.size)
        if self._has_impossible_state:
            is_possible, states = _avoid_impossible(table, states)
            table = self._sum_by_owner(self._evaluate_factors(states), owners, self.size)
            table = pt.where(is_possible, table, LOG_ZERO)
        return Enumeration(Independent, _floor_table(table).T, owners)

    def _tabulate_joint(self) -> Enumeration:
        shape, owners = (len(self.support),) * self.size, np.zeros(len(self._baselines[0]), int)
        states = np.indices(shape).reshape(self.size, -1).T
        table = self._tabulate_sums(states, owners, 1)
        if self._has_impossible_state:
            is_possible, rows = _avoid_impossible(table, np.arange(len(states))[:, None])
            factors = self._evaluate_factors(pt.as_tensor(states)[rows[:, 0]])
            table = pt.where(is_possible, self._sum_by_owner(factors, owners, 1), LOG_ZERO)
        return Enumeration(Joint, _floor_table(table).reshape(shape), owners)

    def _tabulate_chain(self, even: Array, odd: Array) -> Enumeration:
        """`even` and `odd` give each term's element of that parity."""
        count, last = len(self.support), np.maximum(even, odd)
        # Each pattern gives one state to all even elements, and one to all odd elements.
        states = np.indices((count, count)).reshape(2, -1).T[:, np.arange(self.size) % 2]
        owners = np.where(last > 0, last - 1, last)
        pairs = self._sum_by_owner(self._evaluate_factors(states), owners, self.size - 1)
        pairs = pairs.T.reshape((self.size - 1, count, count))
        starts_even = (np.arange(self.size - 1) % 2 == 0)[:, None, None]
        transitions = pt.where(starts_even, pairs, pairs.transpose(0, 2, 1))
        return Enumeration(MarkovChain, _floor_table(transitions), owners)


def _find_representatives(values: Array) -> tuple[list[int], Array] | None:
    """A few patterns among whose terms are all of `values` (point, pattern, term), if they exist.

    The matrix (pattern, representative * term) that comes with them selects each pattern's terms.
    """
    is_missing, masks = np.ones(values.shape[1:], dtype=bool), []
    rows: list[int] = []
    while np.isfinite(values).all() and len(rows) < MAX_REPRESENTATIVES:
        rows.append(int(is_missing.sum(axis=1).argmax()))
        is_equal = np.isclose(values, values[:, rows[-1:]], rtol=EQUALITY_TOLERANCE, atol=0)
        masks.append(is_missing & is_equal.all(axis=0))
        is_missing &= ~masks[-1]
        if not is_missing.any():
            return rows, np.hstack(masks, dtype=float)
    return None


def _avoid_impossible(table: Variable, states: Array) -> tuple[Variable, Variable]:
    """Replace each impossible state by a possible one, at which the gradient is not nan."""
    # A comparison's gradient is zero, which times an infinite derivative would be nan.
    table = disconnected_grad(table)
    is_possible = table > LOG_ZERO
    last_possible = pt.where(is_possible, states, 0).max(axis=0)
    return is_possible, pt.where(is_possible, states, last_possible)


def _floor_table(table: Variable) -> Variable:
    return pt.where(table > LOG_ZERO, table, LOG_ZERO)
