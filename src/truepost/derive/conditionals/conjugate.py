"""Elements and simplexes that are conditionally independent, each with a conjugate family."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy import special, stats

from truepost.core.types import Array
from truepost.derive.conditionals.base import (
    EMPTY_POINT,
    Candidates,
    Conditional,
    ElementwiseConditional,
    Factorized,
    SymbolicDensity,
)
from truepost.derive.families import FAMILIES, Family, Kernel
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.evaluation import BasisSums
from truepost.derive.symbolic.log_density import Terms
from truepost.distributions.base import Marginal, Standard

EXPONENTS = "abcd"
# The operation count of one log gamma function.
LOG_GAMMA_WORK = 20


@dataclass
class Usage:
    """How one element enters a log density.

    Attributes:
        terms: The term index, the index in `EXPONENTS`, and the factor that holds the element.
        powers: The powers of the element that occur outside a log.
    """

    terms: list[tuple[int, int, int]] = field(default_factory=list)
    powers: set[float] = field(default_factory=set)

    @property
    def power(self) -> float:
        return min(self.powers, default=1.0)

    @property
    def exponents(self) -> set[str]:
        return {EXPONENTS[exponent] for _, exponent, _ in self.terms}


def find_usages(algebra: Algebra, terms: Terms) -> tuple[dict[int, Usage], dict[int, int]]:
    """Each element's usage, and a non-conjugate basis function of each that fits no `Kernel`."""
    basis, count = algebra.basis, len(algebra.variable_of)
    low, high = (basis.properties[bound][:count].tolist() for bound in ("low", "high"))
    usages: dict[int, Usage] = defaultdict(Usage)
    is_opaque = (basis.properties["source"][terms.basis_id] >= 0) & (terms.basis_id >= count)
    non_conjugate = terms.basis_id[is_opaque].tolist()
    for term in np.flatnonzero(~is_opaque).tolist():
        visited = set()
        for factor, power in basis.get_factors(int(terms.basis_id[term])):
            x, origin = basis.logs.get(factor, (factor, None))
            if x >= count or x in visited or (origin is not None and power != 1):
                non_conjugate.append(factor)
            elif origin is None:
                usages[x].terms.append((term, EXPONENTS.index("c"), factor))
                usages[x].powers.add(power)
            elif origin in (low[x], high[x], 0):
                exponent = "a" if origin == low[x] else "b" if origin == high[x] else "d"
                usages[x].terms.append((term, EXPONENTS.index(exponent), factor))
            else:
                non_conjugate.append(factor)
            visited.add(x)
    return usages, basis.map_elements_to_ids(non_conjugate)


def find_family(algebra: Algebra, element: int, usage: Usage) -> Family | None:
    """The first entry of `FAMILIES` that matches an element's bounds and usage."""
    low, high, is_analytic, *_ = algebra.basis.properties[element].item()
    if not is_analytic or len(usage.powers) > 1:
        return None
    exponents = usage.exponents
    matches = (x for x in FAMILIES if exponents <= set(x.uses) and x.fits(low, high, usage.power))
    return next(matches, None)


class Conjugate(ElementwiseConditional):
    """Elements of one family, with one power."""

    draw_order, has_log_marginals = 1, True

    def __init__(
        self,
        algebra: Algebra,
        integrated: Array,
        terms: Terms,
        usages: dict[int, Usage],
        family: Family,
    ) -> None:
        self.elements, self.family = np.array(list(usages)), family
        self.power = next(iter(usages.values())).power
        self.name = family.name if self.power == 1 else f"{family.name} in its power {self.power:g}"
        self.low, self.high = (algebra.basis.properties[x][self.elements] for x in ("low", "high"))
        self._exponents = _build_exponents(algebra, integrated, terms, usages.values())
        self.size = self._exponents.size
        self.work = self._exponents.work + 2 * LOG_GAMMA_WORK * len(usages)

    @classmethod
    def find_candidates(cls, density: SymbolicDensity) -> Candidates:
        algebra = density.algebra
        usages, non_conjugate = find_usages(algebra, density.terms)

        def is_conjugate(x: int) -> bool:
            if algebra.simplex[x, 1]:
                return usages[x].exponents <= {"a"}
            return find_family(algebra, x, usages[x]) is not None

        def build(integrated: Array, _: Terms, selected: Array) -> Iterator[Conditional]:
            groups: dict[tuple[Family | None, float], dict[int, Usage]] = defaultdict(dict)
            for x in selected.tolist():
                usage, length = usages[x], algebra.simplex[x, 1]
                key = (None, length) if length else (find_family(algebra, x, usage), usage.power)
                groups[key][x] = usage
            for (family, _power), group in groups.items():
                arguments = algebra, integrated, density.terms, group
                yield cls(*arguments, family) if family else Dirichlet(*arguments)

        elements = [
            x for x in density.elements.tolist() if x not in non_conjugate and is_conjugate(x)
        ]
        return Candidates(elements, build, non_conjugate=non_conjugate)

    def compute_log_mass(self, points: Array) -> tuple[Array, Array]:
        kernel = self._build_kernel(points)
        log_masses = np.where(self.family.is_proper(kernel), self.family.log_mass(kernel), np.nan)
        return log_masses.sum(axis=1), np.abs(log_masses).sum(axis=1)

    def find_improper(self, points: Array) -> Array:
        return ~self.family.is_proper(self._build_kernel(points))

    def build_marginal(self, points: Array, columns: Array) -> Marginal:
        return self.family.law(self._build_kernel(points, columns))

    def _build_kernel(self, points: Array, columns: Array | slice = slice(None)) -> Kernel:
        exponents = self._exponents(points).reshape(len(self.elements), len(EXPONENTS), -1)
        a, b, c, d = exponents[columns].transpose(1, 2, 0)
        return Kernel(a, b, c, d, self.power, self.low[columns], self.high[columns])


class Dirichlet(Conditional):
    """Simplexes of one length, whose elements enter only through their logs."""

    name, draw_order, has_log_marginals = "Dirichlet", 1, True

    def __init__(
        self, algebra: Algebra, integrated: Array, terms: Terms, usages: dict[int, Usage]
    ) -> None:
        self.elements = np.array(list(usages))
        self.length = int(algebra.simplex[self.elements[0], 1])
        self._exponents = _build_exponents(algebra, integrated, terms, usages.values())
        self.size = self._exponents.size
        self.work = self._exponents.work + LOG_GAMMA_WORK * len(usages)

    def compute_log_mass(self, points: Array) -> tuple[Array, Array]:
        alpha = self._compute_concentration(points)
        numerator = special.gammaln(np.where(alpha > 0, alpha, np.nan)).sum(axis=(1, 2))
        return numerator - special.gammaln(alpha.sum(axis=2)).sum(axis=1), np.abs(numerator)

    def find_improper(self, points: Array) -> Array:
        return self._compute_concentration(points).reshape(len(points), -1) <= 0

    def build_marginal(self, points: Array, columns: Array) -> Marginal:
        alpha = self._compute_concentration(points)
        parameters = alpha, alpha.sum(axis=2, keepdims=True) - alpha
        return Standard(stats.beta, *[x.reshape(len(points), -1)[:, columns] for x in parameters])

    def draw(self, points: Array, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        alpha = self._compute_concentration(points)
        shape = (n, *alpha.shape[1:])
        # Gamma draws in log space, since they underflow for a small concentration.
        logs = np.log(rng.gamma(alpha + 1, size=shape)) - rng.exponential(size=shape) / alpha
        logs = np.log(alpha) + tail_inflation * (logs - np.log(alpha))
        return special.softmax(logs, axis=2).reshape(n, -1)

    def compute_log_density(self, points: Array, x: Array) -> Array:
        powers = self._compute_concentration(points).reshape(len(points), -1) - 1
        return special.xlogy(powers, x).sum(axis=1) - self.compute_log_mass(points)[0]

    def factorize_pair(self, columns: Array) -> Factorized | None:
        (first, second), indices = np.divmod(columns, self.length)
        if first != second:
            return None
        # Two stick-breaking steps. In a simplex of length two, the second takes the remainder.
        alpha = self._compute_concentration(EMPTY_POINT)[0, first]
        remainder = alpha.sum() - np.cumsum(alpha[indices]) + [0, self.length == 2]
        fractions = Standard(stats.beta, alpha[indices], remainder)
        return fractions, lambda x: np.c_[x[:, 0], (1 - x[:, 0]) * x[:, 1] ** (self.length > 2)]

    def _compute_concentration(self, points: Array) -> Array:
        """Shaped (n, simplex, element)."""
        powers = self._exponents(points)[:: len(EXPONENTS)]
        return powers.T.reshape(len(points), -1, self.length) + 1


def _build_exponents(
    algebra: Algebra, integrated: Array, terms: Terms, usages: Collection[Usage]
) -> BasisSums:
    """The exponents of each element's kernel, as a function of the integrated elements."""
    remove_factor = algebra.basis.remove_factor
    entries = [
        (len(EXPONENTS) * i + exponent, remove_factor(int(terms.basis_id[term]), factor), term)
        for i, usage in enumerate(usages)
        for term, exponent, factor in usage.terms
    ]
    row, basis_id, term = np.array(entries, int).reshape(-1, 3).T
    row_count = len(EXPONENTS) * len(usages)
    return BasisSums(algebra, integrated, row_count, row, basis_id, terms.weight[term])
