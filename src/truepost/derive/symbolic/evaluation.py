"""Evaluate basis functions and graph variables on a batch of points."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial, reduce

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.basis_functions import ONE
from truepost.derive.symbolic.qr_compression import SparseRows
from truepost.numerics import elementary

# Arrays of about this many numbers stay in the processor's cache.
CHUNK_SIZE = 2**18
# A chunk may be this many times larger, to amortize Python's overhead over MIN_CHUNK_POINTS.
MAX_CHUNK_FACTOR, MIN_CHUNK_POINTS = 16, 32


def iterate_chunks(n: int, size: int) -> Iterator[slice]:
    """Slices of `n` points that fit the cache, if each point needs `size` values."""
    step = max(
        1,
        CHUNK_SIZE // max(size, 1),
        min(MIN_CHUNK_POINTS, MAX_CHUNK_FACTOR * CHUNK_SIZE // max(size, 1)),
    )
    return (slice(start, start + step) for start in range(0, max(n, 1), step))


class ExpressionFunction:
    """Graph variables as a function of points shaped (n, element).

    The other elements stay at their base values.
    """

    def __init__(self, algebra: Algebra, variables: Sequence[Variable], elements: Array) -> None:
        self._input_layout = []
        for latent, basis_ids in algebra.elements.items():
            first = int(basis_ids.flat[0]) if basis_ids.size else 0
            columns = np.flatnonzero((elements >= first) & (elements < first + basis_ids.size))
            if len(columns) and any(latent.leaf in algebra.graph.leaves[x] for x in variables):
                self._input_layout.append((latent, columns, elements[columns] - first))
        leaves = [latent.leaf for latent, _, _ in self._input_layout]
        self._function = algebra.graph.build_function(variables, leaves)
        self.work, self.size = algebra.graph.estimate_cost(variables, leaves)

    def __call__(self, points: Array) -> list[Array]:
        values = {}
        for latent, columns, indices in self._input_layout:
            flat = np.empty((len(points), latent.size), int if latent.is_discrete else float)
            flat[:], flat[:, indices] = latent.initial_value.ravel(), points[:, columns]
            values[latent.leaf] = flat.reshape(len(points), *latent.shape)
        with np.errstate(all="ignore"):
            results = self._function(values)
        return [np.broadcast_to(x, (len(points), *x.shape[1:])) for x in results]


class BasisSums:
    """Weighted sums of basis functions, as a function of points shaped (n, element).

    Entry i of `row`, `basis_id` and `weight` adds one term to that row of the result.
    """

    def __init__(
        self,
        algebra: Algebra,
        elements: Array,
        count: int,
        row: Array,
        basis_id: Array,
        weight: Array,
    ) -> None:
        self._basis = basis = algebra.basis
        levels = self._sort_into_levels(np.unique(basis_id))
        self._ids = ids = np.unique(np.concatenate([[ONE], *levels])).astype(int)
        is_input = np.isin(ids, elements)
        order = np.argsort(elements)
        self._input_slots = (
            np.flatnonzero(is_input),
            order[np.searchsorted(elements[order], ids[is_input])],
        )
        self._reads, variables = [], []
        source_indices = np.where(is_input, -1, basis.properties["source"][ids])
        for source_index in np.unique(source_indices[source_indices >= 0]):
            if (source := basis.sources[source_index]).variable is not None:
                slots = np.flatnonzero(source_indices == source_index)
                indices = ids[slots] - source.start if len(slots) < source.size else slice(None)
                self._reads.append((slice(slots[0], slots[-1] + 1), indices, source.squared))
                variables.append(source.variable)
        self._expressions = ExpressionFunction(algebra, variables, elements)
        self._stages = [
            stage for level in reversed(levels) for stage in self._plan_level(np.array(level))
        ]
        self._matrix = scipy.sparse.csr_array(
            (weight, (row, self._find_slots(basis_id))), (count, len(ids))
        )
        self.size = max(self._expressions.size, len(ids), count)
        self.work = self._expressions.work + 3 * len(ids) + len(basis_id)

    def __call__(self, points: Array) -> Array:
        """Shaped (count, n)."""
        return self._matrix @ self._evaluate_basis(points)

    def evaluate_with_magnitudes(self, points: Array) -> tuple[Array, Array]:
        """The sums, and those of their terms' absolute values, which bound their rounding."""
        values = self._evaluate_basis(points)
        return self._matrix @ values, self._absolute @ np.abs(values, out=values)

    @cached_property
    def _absolute(self) -> Array:
        return abs(self._matrix)

    def _evaluate_basis(self, points: Array) -> Array:
        values = np.empty((len(self._ids), len(points)))
        values[ONE], values[self._input_slots[0]] = 1.0, points.T[self._input_slots[1]]
        with np.errstate(all="ignore"):
            for (destination, indices, squared), x in zip(
                self._reads, self._expressions(points), strict=True
            ):
                values[destination] = x.reshape(len(points), -1).T[indices]
                if squared is not None:
                    values[destination] **= 2
            for slots, compute in self._stages:
                values[slots] = compute(values)
        return values

    def _find_slots(self, basis_ids: Array) -> Array:
        return np.searchsorted(self._ids, basis_ids)

    def _sort_into_levels(self, output_ids: Array) -> list[list[int]]:
        """All required basis ids, each in a later level than every id computed from it."""
        basis, depth = self._basis, {}
        level, level_index = output_ids.tolist(), 0
        while level:
            depth.update(dict.fromkeys(level, level_index))
            parts = {base for basis_id in level for base, _ in basis.products.get(basis_id, ())}
            parts.update(
                basis.logs[basis_id].basis_id for basis_id in level if basis_id in basis.logs
            )
            for _, rows in self._iterate_rows(np.array(level)):
                parts.update(rows.basis_id.tolist())
            level, level_index = list(parts), level_index + 1
        levels = defaultdict(list)
        for basis_id, level_index in depth.items():
            levels[level_index].append(basis_id)
        return [levels[level_index] for level_index in sorted(levels)]

    def _iterate_rows(self, level: Array) -> Iterator[tuple[Array, SparseRows]]:
        source_indices = self._basis.properties["source"][level]
        for source_index in np.unique(source_indices[source_indices >= 0]):
            if (source := self._basis.sources[source_index]).rows is not None:
                row_ids = level[source_indices == source_index]
                yield row_ids, source.rows.select_rows(row_ids - source.start)

    def _plan_level(self, level: Array) -> Iterator[tuple[Array, Callable[[Array], Array]]]:
        basis = self._basis
        for row_ids, rows in self._iterate_rows(level):
            matrix = rows.to_matrix(self._find_slots(rows.basis_id), len(self._ids))
            shift = np.bincount(rows.row, rows.weight * rows.origin, rows.count)[:, None]
            yield self._find_slots(row_ids), partial(_evaluate_squares, matrix, shift)
        if logs := [basis_id for basis_id in level.tolist() if basis_id in basis.logs]:
            inner, origin = np.array([basis.logs[basis_id] for basis_id in logs]).T
            arguments = self._find_slots(inner.astype(int))
            yield (
                self._find_slots(np.array(logs)),
                lambda values: np.log(np.abs(values[arguments] - origin[:, None])),
            )
        by_powers = defaultdict(list)
        for basis_id in level.tolist():
            if basis_id in basis.products:
                bases, powers = zip(*basis.products[basis_id], strict=True)
                by_powers[powers].append((basis_id, *bases))
        for powers, members in by_powers.items():
            slots, *columns = self._find_slots(np.array(members).T)
            yield (
                slots,
                partial(
                    _evaluate_products, [x[:1] if (x == x[0]).all() else x for x in columns], powers
                ),
            )


def _evaluate_squares(matrix: Array, shift: Array, values: Array) -> Array:
    return np.square(matrix @ values - shift)


def _evaluate_products(bases: Sequence[Array], powers: Sequence[float], values: Array) -> Array:
    factors = (
        values[slots] if p == 1 else elementary.power(values[slots], np.array(p))
        for slots, p in zip(bases, powers, strict=True)
    )
    return reduce(np.multiply, factors)
