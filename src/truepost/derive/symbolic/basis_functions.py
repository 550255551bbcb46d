"""The scalar functions of the latent variables of which a log density is a weighted sum.

A basis function is identified by an integer. Id 0 is the constant 1, and the next ids are the
elements of the latent variables. Later ids are logs, products of powers, and the elements of
graph variables that no rewrite rule covers.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from truepost.core.types import Array

ONE = 0
type Factors = tuple[tuple[int, float], ...]

# Powers this close to a half-integer differ from it by rounding error only.
POWER_TOLERANCE = 1e-13
PROPERTIES = np.dtype(
    [
        ("low", float),
        ("high", float),
        # Analytic in continuous elements, so it equals any given value with probability 0.
        ("is_analytic", bool),
        # Finite almost everywhere.
        ("is_finite", bool),
        # The id of the set of elements that it depends on.
        ("dependencies", np.int32),
        ("source", np.int32),
    ]
)


@dataclass(eq=False)
class Source:
    """Consecutive basis functions, from id `start`, that are the elements of a graph variable.

    Attributes:
        squared: If they are the squares of those elements, the combination that was squared.
        condition: If they are 0 or -inf, the condition and its truth value that gives 0.
        rows: If they are squared rows from the QR compression, with no variable, those rows.
    """

    variable: Any
    start: int
    size: int
    squared: Any = None
    condition: tuple[Any, bool] | None = None
    rows: Any = None


class Log(NamedTuple):
    """log |basis function - origin|"""

    basis_id: int
    origin: float


class BasisTable:
    """The table of basis functions, with the bounds and other properties of each."""

    def __init__(self) -> None:
        self.properties = np.zeros(256, PROPERTIES)
        self.count = self.element_count = 0
        self.sources: list[Source] = []
        self.logs: dict[int, Log] = {}
        self.products: dict[int, Factors] = {}
        self.sets: list[frozenset[int]] = []
        self._ids: dict[Any, int] = {(): ONE}
        self._set_ids: dict[frozenset[int], int] = {}
        self._append_rows(1, 1.0, 1.0, True, True, self.intern_set(frozenset()))

    def add_source(
        self,
        variable: Any,
        shape: tuple[int, ...],
        dependencies: ArrayLike,
        bounds: tuple[ArrayLike, ArrayLike] = (-np.inf, np.inf),
        is_analytic: ArrayLike = False,
        is_finite: bool = False,
    ) -> Array:
        """Add a basis function for each element of `variable`. Returns ids shaped `shape`."""
        size = int(np.prod(shape))
        properties = [
            np.broadcast_to(x, shape).ravel()
            for x in (*bounds, is_analytic, is_finite, dependencies)
        ]
        start = self._append_rows(size, *properties, source=len(self.sources))
        self.sources.append(Source(variable, start, size))
        return np.arange(start, start + size, dtype=np.int32).reshape(shape)

    def get_factors(self, basis_id: int) -> Factors:
        return () if basis_id == ONE else self.products.get(basis_id) or ((basis_id, 1.0),)

    def add_product(self, factors: Iterable[tuple[int, float]]) -> int:
        """The id of a product of powers of basis functions that are not products."""
        powers: dict[int, float] = {}
        for base, power in factors:
            powers[base] = powers.get(base, 0.0) + power
        key = tuple(
            sorted([(base, rounded) for base, p in powers.items() if (rounded := _round_power(p))])
        )
        if len(key) == 1 and key[0][1] == 1:
            return key[0][0]
        if key not in self._ids:
            low, high, is_analytic, is_finite, set_ids = 1.0, 1.0, True, True, []
            for base, power in key:
                a, b, base_is_analytic, base_is_finite, set_id, _ = self.properties[base].item()
                a, b = _compute_power_range(a, b, power)
                low, high = _multiply_ranges(low, high, a, b)
                is_analytic &= base_is_analytic
                is_finite &= base_is_finite and (base_is_analytic or power > 0)
                set_ids.append(set_id)
            basis_id = self._append_rows(
                1, low, high, is_analytic, is_finite, self.intern_union(set_ids)
            )
            self._ids[key], self.products[basis_id] = basis_id, key
        return self._ids[key]

    def add_power(self, basis_id: int, power: float) -> int:
        return self.add_product((base, p * power) for base, p in self.get_factors(basis_id))

    def remove_factor(self, basis_id: int, base: int) -> int:
        return self.add_product(
            factor for factor in self.get_factors(basis_id) if factor[0] != base
        )

    def add_log(self, basis_id: int, origin: float = 0.0) -> int:
        key = ("log", basis_id, origin)
        if key not in self._ids:
            _, _, is_analytic, is_finite, dependencies, _ = self.properties[basis_id].item()
            self._ids[key] = self._append_rows(
                1, -np.inf, np.inf, is_analytic, is_finite and is_analytic, dependencies
            )
            self.logs[self._ids[key]] = Log(basis_id, origin)
        return self._ids[key]

    def has_positive_factors(self, basis_id: int) -> bool:
        return all(self.properties["low"][base] >= 0 for base, _ in self.get_factors(basis_id))

    def get_dependencies(self, basis_id: int) -> frozenset[int]:
        """The latent elements that a basis function depends on."""
        return self.sets[self.properties["dependencies"][basis_id]]

    def map_elements_to_ids(self, basis_ids: list[int]) -> dict[int, int]:
        """For each element that any of `basis_ids` depends on, one id that does."""
        examples = dict(
            zip(self.properties["dependencies"][basis_ids].tolist(), basis_ids, strict=True)
        )
        return {x: basis_id for set_id, basis_id in examples.items() for x in self.sets[set_id]}

    def get_elements(self, sets: Array) -> Array:
        """The sorted union of the sets with these ids."""
        return np.array(sorted(frozenset().union(*[self.sets[s] for s in np.unique(sets)])), int)

    def intern_set(self, elements: frozenset[int]) -> int:
        if elements not in self._set_ids:
            self._set_ids[elements] = len(self.sets)
            self.sets.append(elements)
        return self._set_ids[elements]

    def intern_union(self, set_ids: Collection[int]) -> int:
        """The id of a union. A large set that contains the others is not copied."""
        largest = max(set_ids, key=lambda i: len(self.sets[i]), default=0)
        others = [self.sets[i] for i in set_ids if i != largest]
        if all(map(self.sets[largest].issuperset, others)):
            return largest
        return self.intern_set(self.sets[largest].union(*others))

    def unite_sets(self, sets: Array) -> Array:
        """The ids of the unions of sets along the last axis."""
        if sets.shape[-1] == 1:
            return sets[..., 0]
        rows = sets.reshape(int(np.prod(sets.shape[:-1])), sets.shape[-1])
        first, inverse = find_distinct_rows(rows)
        unions = [self.intern_union(set(row)) for row in rows[first].tolist()]
        return np.array(unions, dtype=np.int32)[inverse].reshape(sets.shape[:-1])

    def _append_rows(self, size: int, *properties: Any, source: int = -1) -> int:
        start, self.count = self.count, self.count + size
        if self.count > len(self.properties):
            self.properties = np.concatenate([self.properties, np.zeros(self.count, PROPERTIES)])
        if not isinstance(properties[0], np.ndarray):
            self.properties[start] = (*properties, source)
        else:
            for name, values in zip(PROPERTIES.names or (), (*properties, source), strict=True):
                self.properties[name][start : self.count] = values
        return start


def find_distinct_rows(rows: Array) -> tuple[Array, Array]:
    """The index of each distinct row of an integer matrix, and the inverse mapping."""
    if len(rows) == 1:
        return np.zeros(1, int), np.zeros(1, int)
    # Sorting 64-bit hashes is many times faster than sorting rows.
    keys = np.einsum("ij,j->i", rows, _generate_multipliers(rows.shape[1]))
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first, inverse


@lru_cache
def _generate_multipliers(count: int) -> Array:
    return np.random.default_rng(0).integers(-(2**63), 2**63, count) | 1


@lru_cache
def _multiply_ranges(low: float, high: float, a: float, b: float) -> tuple[float, float]:
    products = [x * y if x and y else 0.0 for x in (low, high) for y in (a, b)]
    return min(products), max(products)


@lru_cache
def _round_power(power: float) -> float:
    """Undo the rounding in a power such as (1 / 1.7) * 1.7."""
    nearest = round(2 * power) / 2
    return nearest if abs(power - nearest) < POWER_TOLERANCE else power


@lru_cache
def _compute_power_range(low: float, high: float, power: float) -> tuple[float, float]:
    if power == 1:
        return low, high
    if low < 0:
        return (0.0 if power % 2 == 0 else -np.inf), np.inf
    a, b = np.power([abs(low), high], power).tolist()
    return min(a, b), max(a, b)
