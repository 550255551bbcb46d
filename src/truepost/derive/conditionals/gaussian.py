"""Elements that are jointly Gaussian, given the integrated elements."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.derive.conditionals.base import (
    CANCELLED_SD,
    EMPTY_POINT,
    Candidates,
    Conditional,
    Factorized,
    NormalExpressions,
    NormalMoments,
    SymbolicDensity,
)
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.basis_functions import ONE, BasisTable
from truepost.derive.symbolic.evaluation import BasisSums, iterate_chunks
from truepost.derive.symbolic.linear_combination import LinearCombination
from truepost.derive.symbolic.log_density import Terms
from truepost.derive.symbolic.qr_compression import SparseRows
from truepost.distributions.base import Marginal, Standard
from truepost.errors import NoExactPosterior
from truepost.graph.model_graph import ModelGraph
from truepost.numerics.linalg.factorization import Factorization, MatrixTerms, QuadraticTerms
from truepost.numerics.linalg.planning import build_sparse_plan, select_plan

# The dense covariance is cheap up to the first number of elements, and feasible up to the second.
SMALL_DENSE_SIZE, MAX_DENSE_SIZE = 48, 1000
# The covariances of an expression in more elements would fill in the sparse factor.
MAX_SPARSE_EXPRESSION_SIZE = 32
# The factorizations that a solver typically needs, by the number of integrated elements.
EVALUATION_COUNTS = (1, 1_000, 10_000, 100_000)
# The cache of moments takes at most 160 MB. An entry's overhead is that of this many elements.
MAX_CACHED_ELEMENTS, CACHE_ENTRY_OVERHEAD = 10_000_000, 20
# A smaller correlation is rounding error.
NEGLIGIBLE_CORRELATION = 1e-12
# A sum below this fraction of the magnitudes of its terms is rounding error.
CANCELLATION_TOLERANCE = 64 * np.finfo(float).eps


class Gaussian(Conditional):
    """The terms are -scale × row² / 2, where each row is affine in the elements, and monomials.

    A monomial is a function of the integrated elements times a product of one or two elements.

    Attributes:
        scales: The basis id of each row's scale.
        has_constant_matrix: Whether the integrated elements enter through the scales alone.
    """

    name, ignores_bounds = "jointly Gaussian", True
    improper_message = (
        "the prior is flat along a direction that involves {names}, and the likelihood is too."
    )

    def __init__(self, algebra: Algebra, integrated: Array, terms: Terms, elements: Array) -> None:
        self.algebra, self.integrated, self.elements = algebra, integrated, elements
        self.column = {x: i for i, x in enumerate(elements.tolist())} | {ONE: len(elements)}
        basis = algebra.basis
        is_square = np.array(
            [_find_square(basis, x) is not None for x in terms.basis_id.tolist()], bool
        )
        basis_ids, monomials = terms.basis_id[is_square].tolist(), terms.select(~is_square)
        squares = np.array([_find_square(basis, x) for x in basis_ids], int)
        self.scales = np.array(
            [*map(basis.remove_factor, basis_ids, squares.tolist(), strict=True)], int
        )
        rows = _select_rows(basis, squares)
        # An element that only the data constrain is measured from its least-squares estimate, for
        # accuracy. With a prior, that estimate may be huge along an unidentified direction.
        self.origin = np.zeros(len(elements))
        is_shifted = np.isin(rows.basis_id, np.setdiff1d(elements, rows.basis_id[rows.origin == 0]))
        shifted_columns = [self.column[x] for x in rows.basis_id[is_shifted].tolist()]
        self.origin[shifted_columns] = rows.origin[is_shifted] if is_square.all() else 0.0
        row, column, factor, weight = self._split_terms(rows)
        self.has_constant_matrix = bool((factor == ONE).all() and is_square.all())
        first, second, monomial_factor = self._split_monomials(monomials)
        # An entry is a constant times one of few values: a factor times the root of a scale.
        keys = np.append(factor << 32 | self.scales[row], monomial_factor << 32 | ONE)
        pairs, value_index = np.unique(keys, return_inverse=True)
        self._factors, self._factor_index = self._build_basis_function(pairs >> 32)
        self._scales, self._scale_index = self._build_basis_function(pairs % 2**32)
        self.matrix = MatrixTerms(
            row, column, weight, value_index[: len(row)], len(elements), len(pairs)
        )
        self.quadratic = QuadraticTerms(
            first, second, -2 * monomials.weight, value_index[len(row) :]
        )
        evaluation_count = EVALUATION_COUNTS[min(len(integrated), len(EVALUATION_COUNTS) - 1)]
        self.plan = select_plan(self.matrix, self.quadratic, evaluation_count)
        self._moments: dict[bytes, Array] = {}
        self.size = max(self.plan.memory, self._factors.size, self._scales.size, len(pairs))
        self.work = self.plan.work + self._factors.work + self._scales.work + 4 * len(pairs)

    @classmethod
    def find_candidates(cls, density: SymbolicDensity) -> Candidates:
        """The unbounded continuous elements that enter only monomials and, linearly, squares."""
        algebra, basis = density.algebra, density.algebra.basis
        element_count, squares, nonlinear = len(algebra.variable_of), [], list[int]()
        properties, monomials = basis.properties[:element_count], []
        is_continuous = properties["is_analytic"] & (algebra.simplex[:, 1] == 0)
        is_unbounded = is_continuous & np.isinf(properties["low"]) & np.isinf(properties["high"])
        unbounded = set(np.flatnonzero(is_unbounded).tolist())
        for basis_id in density.terms.basis_id.tolist():
            if (square := _find_square(basis, basis_id)) is None:
                factors = basis.get_factors(basis_id)
                if degrees := {x: p for x, p in factors if x in unbounded and p in (1, 2)}:
                    monomials.append((basis_id, degrees))
                    nonlinear.extend(x for x, _ in factors if x not in degrees)
                else:
                    nonlinear.append(basis_id)
            else:
                squares.append(square)
                nonlinear.extend(factor for factor, _ in basis.get_factors(basis_id)[:-1])
        # A product of two elements is linear in either, but not in both.
        conflicts: dict[int, list[Hashable]] = defaultdict(list)
        for basis_id in np.unique(_select_rows(basis, np.array(squares, int)).basis_id).tolist():
            for factor, power in basis.get_factors(basis_id):
                if factor < element_count and power == 1:
                    conflicts[factor].append(("product", basis_id))
                else:
                    nonlinear.append(basis.add_power(factor, power))
        rejected = basis.map_elements_to_ids(nonlinear)
        squared = {*conflicts, *[x for _, powers in monomials for x in powers if powers[x] == 2]}
        for basis_id, degrees in monomials:
            kept = [x for x in degrees if x not in rejected and x in squared]
            # Of a product of higher degree, the elements of the largest variables are Gaussian.
            while sum(degrees[x] for x in kept) > 2:
                kept.remove(min(kept, key=lambda x: algebra.variable_of[x].size))
            rejected |= {x: basis_id for x in degrees if x not in kept and x not in rejected}
        is_real = is_continuous if density.ignore_bounds else is_unbounded
        return Candidates(
            [x for x in density.elements.tolist() if is_real[x] and x not in rejected],
            lambda *arguments: [cls(algebra, *arguments)],
            is_joint=True,
            conflicts=conflicts,
            non_conjugate={x: basis_id for x, basis_id in rejected.items() if is_real[x]},
        )

    @np.errstate(all="ignore")
    def factorize(self, points: Array) -> Factorization:
        """The QR decomposition at each point."""
        return self.plan.factorize(self._compute_values(points))

    def compute_log_mass(self, points: Array) -> tuple[Array, Array]:
        qr = self.factorize(points)
        magnitude = np.abs(qr.log_det) + np.abs(qr.residual) + qr.cancellation
        return -self._compute_log_peak(qr) - qr.residual / 2, magnitude

    def find_improper(self, points: Array) -> Array:
        return self.factorize(points).is_singular.T

    @np.errstate(all="ignore")
    def confirm_improper(self, model_graph: ModelGraph, points: Array) -> bool:
        """An element with a proper prior is in no flat direction, however diffuse that prior."""
        names = {rv.name for rv in model_graph.free if not model_graph.has_proper_prior(rv)}
        is_flat = np.array([self.algebra.variable_of[x].name in names for x in self.elements])
        # A Cholesky factor is lost to rounding at a condition number that QR resolves.
        if not is_flat.any() or len(self.quadratic.weight):
            return False
        flat = self.matrix.select(np.append(is_flat, False)[self.matrix.column])
        flat = replace(flat, column=np.cumsum(is_flat)[flat.column] - 1, size=int(is_flat.sum()))
        qr = select_plan(flat, self.quadratic, len(points)).factorize(self._compute_values(points))
        return bool(qr.is_singular.any(axis=0).all())

    def build_marginal(self, points: Array, columns: Array) -> Marginal:
        return Standard(scipy.stats.norm, *self.build_moments(columns)(points))

    def draw(self, points: Array, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        noise = tail_inflation * rng.standard_normal((len(self.elements), n))
        return self.factorize(points).solve(noise).T + self.origin

    def compute_log_density(self, points: Array, x: Array) -> Array:
        qr = self.factorize(points)
        return (
            self._compute_log_peak(qr) - np.square(qr.whiten((x - self.origin).T)).sum(axis=0) / 2
        )

    def label_components(self) -> Array:
        if len(self.elements) > MAX_DENSE_SIZE:
            return super().label_components()
        factor = self.factorize(EMPTY_POINT).compute_covariance_factor()[..., 0]
        factor = factor / np.linalg.norm(factor, axis=1, keepdims=True)
        is_correlated = np.abs(factor @ factor.T) > NEGLIGIBLE_CORRELATION
        return self.elements[scipy.sparse.csgraph.connected_components(is_correlated)[1]]

    def factorize_pair(self, columns: Array) -> Factorized | None:
        if len(self.elements) > MAX_DENSE_SIZE:
            raise NoExactPosterior(f"A dense covariance is limited to {MAX_DENSE_SIZE} elements.")
        qr = self.factorize(EMPTY_POINT)
        factor = np.linalg.qr(qr.compute_covariance_factor()[columns, :, 0].T, mode="r")
        mean = qr.mean[columns, 0] + self.origin[columns]
        return Standard(scipy.stats.norm, np.zeros(2)), lambda z: mean + z @ factor

    def find_normal_expressions(self, combination: LinearCombination) -> NormalExpressions | None:
        basis = self.algebra.basis
        elements = set(self.elements.tolist())
        allowed = elements | set(self.integrated.tolist())

        def find_factor(basis_id: int) -> int:
            factor = _find_linear_factor(basis, basis_id, elements)
            return (
                factor if factor is not None and basis.get_dependencies(basis_id) <= allowed else -1
            )

        weight, basis_id = combination.get_dense_rows()
        factors = np.where(weight != 0, linear.map_distinct(find_factor, combination.basis_id), ONE)
        selected = np.flatnonzero((factors >= 0).all(-1) & (factors > 0).any(-1))
        row, term = np.nonzero(weight[selected])
        entries = selected[row], term
        rows = SparseRows(
            row, basis_id[entries].astype(int), weight[entries], np.zeros(len(row)), len(selected)
        )
        has_divisor = any(
            power < 0 for x in set(rows.basis_id.tolist()) for _, power in basis.get_factors(x)
        )
        if not len(selected) or (moments := self._build_affine_moments(rows, has_divisor)) is None:
            return None
        is_analytic = ((factors > 0) & basis.properties["is_analytic"][basis_id]).any(-1)[selected]
        has_constant_weights = bool((factors[entries] == rows.basis_id).all())
        return NormalExpressions(
            selected, moments, has_constant_weights, not is_analytic.all(), has_divisor
        )

    def build_moments(self, columns: Array) -> NormalMoments:
        """The means and sds of `elements[columns]`, as a function of the points."""

        def compute_moments(points: Array) -> tuple[Array, Array]:
            # All variables are evaluated at the same nodes, so one decomposition serves them all.
            keys = [point.tobytes() for point in points]
            if (
                len(self._moments) * (len(self.elements) + CACHE_ENTRY_OVERHEAD)
                > MAX_CACHED_ELEMENTS
            ):
                self._moments.clear()
            if missing := [i for i, key in enumerate(keys) if key not in self._moments]:
                qr = self.factorize(points[missing])
                moments = np.stack([qr.mean + self.origin[:, None], qr.compute_sd()])
                self._moments.update(
                    zip([keys[i] for i in missing], moments.transpose(2, 0, 1), strict=True)
                )
            cached = np.array([self._moments[key] for key in keys])
            mean, sd = cached[..., columns].transpose(1, 2, 0)
            return mean, sd

        size = self.size + min(len(self.elements), SMALL_DENSE_SIZE) ** 2
        return _apply_in_chunks(compute_moments, size)

    def _build_affine_moments(self, rows: SparseRows, has_divisor: bool) -> NormalMoments | None:
        """The moments of rows that are affine in the elements, or None if too expensive.

        With `has_divisor`, as in `(x - mu) / tau`, the rounding error of a difference grows without
        bound in a tail, and would make a moment infinite. Where it dominates, a mean is replaced
        by zero and an sd by `CANCELLED_SD`.
        """
        size = len(self.elements)
        term_row, term_column, factor, weight = self._split_terms(rows)
        keys, entry = np.unique(term_row * (size + 1) + term_column, return_inverse=True)
        row, column = np.divmod(keys, size + 1)
        entries = BasisSums(self.algebra, self.integrated, len(keys), entry, factor, weight)
        row_sum = scipy.sparse.csr_array(
            (np.ones(len(row)), (row, np.arange(len(row)))), (rows.count, len(row))
        )
        slopes = np.flatnonzero(column < size)
        is_dense = size <= SMALL_DENSE_SIZE or np.bincount(row).max() > MAX_SPARSE_EXPRESSION_SIZE
        if is_dense and size > MAX_DENSE_SIZE:
            return None

        def compute_mean(qr: Factorization, values: Array) -> Array:
            terms = values * np.vstack([qr.mean, np.ones(values.shape[1])])[column]
            mean = row_sum @ terms
            if has_divisor:
                mean[np.abs(mean) <= CANCELLATION_TOLERANCE * (row_sum @ np.abs(terms))] = 0
            return mean

        def compute_dense_moments(points: Array) -> tuple[Array, Array]:
            qr, values = self.factorize(points), entries(points)
            design = np.zeros((len(points), rows.count, size))
            design[:, row[slopes], column[slopes]] = values[slopes].T
            factor = np.ascontiguousarray(np.moveaxis(qr.compute_covariance_factor(), 2, 0))
            loadings = design @ factor
            sd = np.sqrt(np.vecdot(loadings, loadings))
            if has_divisor:
                magnitude = np.matvec(np.abs(design), np.linalg.norm(factor, axis=2))
                sd[sd <= CANCELLATION_TOLERANCE * magnitude] = CANCELLED_SD
            return compute_mean(qr, values), sd.T

        if is_dense:
            return _apply_in_chunks(compute_dense_moments, self.size + size * (size + rows.count))
        # Rows of zeros make the elimination keep the covariances that are needed.
        zeros = np.zeros(len(slopes), int)
        plan = build_sparse_plan(
            self.matrix.append(row[slopes], column[slopes], zeros, zeros), self.quadratic
        )
        pairs = scipy.sparse.triu(row_sum[:, slopes].T @ row_sum[:, slopes], format="coo")
        first, second = slopes[pairs.row], slopes[pairs.col]
        pair_sum = (row_sum[:, first] * np.where(first == second, 1.0, 2.0)).tocsr()
        slots = plan.find_slots(column[first], column[second])

        def compute_sparse_moments(points: Array) -> tuple[Array, Array]:
            qr, values = plan.factorize(self._compute_values(points)), entries(points)
            products = qr.covariance[slots]
            products *= values[first]
            products *= values[second]
            variance, magnitude = pair_sum @ products, pair_sum @ np.abs(products)
            # A variance may cancel to its rounding error, but zero is not a valid scale.
            sd = np.sqrt(np.maximum(variance, np.finfo(float).eps * magnitude))
            if has_divisor:
                sd[variance <= CANCELLATION_TOLERANCE * magnitude] = CANCELLED_SD
            return compute_mean(qr, values), sd

        return _apply_in_chunks(compute_sparse_moments, self.size + plan.memory + len(first))

    def _build_basis_function(self, basis_ids: Array) -> tuple[BasisSums, Array]:
        """The function that evaluates each distinct id, and the row of each id in its result."""
        distinct, inverse = np.unique(basis_ids, return_inverse=True)
        count = len(distinct)
        function = BasisSums(
            self.algebra, self.integrated, count, np.arange(count), distinct, np.ones(count)
        )
        return function, inverse

    def _compute_values(self, points: Array) -> Array:
        """The values of `matrix`, shaped (value, n)."""
        roots = np.sqrt(self._scales(points))
        return self._factors(points)[self._factor_index] * roots[self._scale_index]

    def _split_monomials(self, monomials: Terms) -> Array:
        """The two columns of each monomial, and the basis id of its other factors."""
        basis, parts = self.algebra.basis, []
        for basis_id in monomials.basis_id.tolist():
            factors = basis.get_factors(basis_id)
            members = [x for x, power in factors if x in self.column for _ in range(int(power))]
            first, second, *_ = (self.column[x] for x in (*members, ONE))
            parts.append(
                (first, second, basis.add_product(f for f in factors if f[0] not in members))
            )
        return np.array(parts, int).reshape(-1, 3).T

    def _split_terms(self, rows: SparseRows) -> tuple[Array, Array, Array, Array]:
        """The row, column, basis id and weight of each term of [A, c]."""
        basis, size, elements = self.algebra.basis, len(self.elements), set(self.elements.tolist())
        distinct, inverse = np.unique(rows.basis_id, return_inverse=True)
        linear_factors = [_find_linear_factor(basis, x, elements) or ONE for x in distinct.tolist()]
        column = np.array([self.column[x] for x in linear_factors], int)[inverse]
        factor = np.array(
            [*map(basis.remove_factor, distinct.tolist(), linear_factors, strict=True)], int
        )[inverse]
        shift = np.append(self.origin, 0.0)[column]
        # weight × (factor × (x + shift) - origin), with the two constants merged where possible.
        is_constant = factor == ONE
        offsets = (
            rows.weight * np.where(is_constant, shift - rows.origin, shift),
            rows.weight * -rows.origin * ~is_constant,
        )
        row, last = np.tile(rows.row, 3), np.full(len(column), size)
        column, weight = (
            np.concatenate([column, last, last]),
            np.concatenate([rows.weight, *offsets]),
        )
        factor = np.concatenate([factor, factor, np.full(len(factor), ONE)])
        is_used = weight != 0
        return row[is_used], column[is_used], factor[is_used], weight[is_used]

    def _compute_log_peak(self, qr: Factorization) -> Array:
        return qr.log_det - len(self.elements) / 2 * np.log(2 * np.pi)


def _find_square(basis: BasisTable, basis_id: int) -> int | None:
    """The compressed square among a term's factors. It has the highest id, so it comes last."""
    factor = basis.get_factors(basis_id)[-1][0] if basis_id != ONE else ONE
    source_index = basis.properties["source"][factor]
    return factor if source_index >= 0 and basis.sources[source_index].rows is not None else None


def _select_rows(basis: BasisTable, squares: Array) -> SparseRows:
    if not len(squares):
        return SparseRows(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0), 0)
    source = basis.sources[basis.properties["source"][squares[0]]]
    return source.rows.select_rows(squares - source.start)


def _find_linear_factor(basis: BasisTable, basis_id: int, elements: Collection[int]) -> int | None:
    """The one element that a basis function is linear in, ONE if it has none, or else None."""
    match [
        (factor, power)
        for factor, power in basis.get_factors(basis_id)
        if any(x in elements for x in basis.get_dependencies(factor))
    ]:
        case []:
            return ONE
        case [(factor, 1)] if factor in elements:
            return factor
    return None


def _apply_in_chunks(compute_moments: NormalMoments, size: int) -> NormalMoments:
    """`compute_moments` returns arrays shaped (quantity, n), which this transposes."""

    @np.errstate(all="ignore")
    def compute_in_chunks(points: Array) -> tuple[Array, Array]:
        chunks = iterate_chunks(len(points), size)
        means, sds = zip(*[compute_moments(points[chunk]) for chunk in chunks], strict=True)
        return np.hstack(means).T, np.hstack(sds).T

    return compute_in_chunks
