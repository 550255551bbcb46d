"""QR decompositions of sparse matrices, by the row-wise method of George and Heath (1980).

Givens rotations stay accurate where the row norms differ by many orders of magnitude. The work is
linear in the size for group effects and for Markov chains. Importing this module starts Numba.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.errors import NoExactPosterior
from truepost.numerics.linalg import sparse_loops
from truepost.numerics.linalg.factorization import Factorization, MatrixTerms

# The entries of one R factor, which take 320 MB, and the updates of them, which take some seconds.
MAX_FACTOR_ENTRIES, MAX_UPDATES = 40_000_000, 3_000_000_000
# An order of the columns needs no improvement if R has at most this many times the entries of A.
MAX_ACCEPTED_FILL = 2
# A row or column is dense with more entries than this multiple of the square root of the size.
DENSE_COUNT_FACTOR = 4
# Nominal nanoseconds for one problem of a batch.
ROTATION_WORK, UPDATE_WORK, TERM_WORK, COLUMN_WORK = 2.0, 0.5, 0.7, 4.0


class SparsePattern:
    """An order of elimination, and the pattern of R.

    Args:
        terms: A term of weight zero adds its entry to the pattern.
        order: The columns in the order of elimination, if it is not to be chosen.
    """

    def __init__(self, terms: MatrixTerms, order: Array | None = None) -> None:
        self.terms, size = terms, terms.size
        is_variable = terms.column < size
        incidence = scipy.sparse.csr_array(
            (np.ones(is_variable.sum()), (terms.row[is_variable], terms.column[is_variable])),
            (terms.row_count, size),
        )
        self.is_dense_row = np.diff(incidence.indptr) > DENSE_COUNT_FACTOR * np.sqrt(size)
        # Sparsest first is the best order for nested groups, chains and triangular matrices.
        by_count = np.argsort(np.bincount(incidence.indices, minlength=size), kind="stable")
        capacity = min(MAX_ACCEPTED_FILL * (incidence.nnz + size), MAX_FACTOR_ENTRIES)
        if not (
            self._find_pattern(by_count if order is None else order, capacity)
            or self._find_pattern(
                _order_by_minimum_degree(incidence[~self.is_dense_row]) if order is None else order,
                min((size + 1) * (size + 2) // 2, MAX_FACTOR_ENTRIES),
            )
        ):
            raise self._build_error(f"has over {MAX_FACTOR_ENTRIES:,} entries")

    def find_slots(self, first: Array, second: Array) -> Array:
        """The slots of R for pairs of columns that share a row of A."""
        a, b = self.position[first], self.position[second]
        return np.searchsorted(self._keys, np.minimum(a, b) * len(self.position) + np.maximum(a, b))

    @cached_property
    def _keys(self) -> Array:
        starts, columns = self.pattern
        rows = np.repeat(np.arange(len(self.position)), np.diff(starts))
        return rows * len(self.position) + columns

    def _find_pattern(self, order: Array, capacity: int) -> bool:
        """Set the order and the pattern. Return whether R has at most `capacity` entries."""
        size = self.terms.size
        self.order, self.position = order, np.append(np.argsort(order), size)
        ordered = replace(self.terms, column=self.position[self.terms.column])
        first = _find_first_columns(ordered)[ordered.row]
        term_order = np.lexsort((ordered.column, ordered.row, first))
        starts, columns = np.empty(size + 2, np.int64), np.empty(capacity + size + 1, np.int64)
        first_term = np.searchsorted(first[term_order], np.arange(size + 2))
        if not sparse_loops.find_pattern(
            first_term, ordered.column[term_order], starts, columns, np.full((3, size + 1), -1)
        ):
            return False
        self.pattern = starts, columns[: starts[-1]].copy()
        return True

    def _build_error(self, reason: str) -> NoExactPosterior:
        return NoExactPosterior(
            f"{self.terms.size:,} Gaussian elements are coupled by {self.terms.row_count:,} "
            f"terms, and their sparse factorization {reason}."
        )


class SparsePlan(SparsePattern):
    def __init__(self, terms: MatrixTerms, order: Array | None = None) -> None:
        super().__init__(terms, order)
        ordered = replace(terms, column=self.position[terms.column]).select(terms.weight != 0)
        first = _find_first_columns(ordered)[ordered.row]
        # A dense row comes last, so that no other row is rotated through its fill-in.
        term_order = np.lexsort((ordered.row, first, self.is_dense_row[ordered.row]))
        ordered = ordered.select(term_order)
        row_starts = np.flatnonzero(np.diff(ordered.row, prepend=-1, append=-1))
        self._matrix = (
            row_starts,
            first[term_order][row_starts[:-1]],
            ordered.column,
            ordered.weight,
            ordered.value_index.astype(np.int64),
        )
        self.pivot_thresholds = terms.pivot_thresholds[self.order]
        _, (rotation_count, update_count) = self.rotate_rows(np.empty((terms.value_count, 0)))
        if update_count > MAX_UPDATES:
            raise self._build_error(f"takes over {MAX_UPDATES:,} operations")
        self.memory = len(self.pattern[1]) + terms.size
        self.work = int(
            ROTATION_WORK * rotation_count
            + UPDATE_WORK * (update_count + self.memory)
            + TERM_WORK * len(ordered.row)
            + COLUMN_WORK * terms.size
        )

    def factorize(self, values: Array) -> SparseFactorization:
        r_factor, _ = self.rotate_rows(values)
        # A row that is fitted exactly leaves no residual, even if its constant is nan.
        residual = np.where(np.isnan(values).any(axis=0), np.nan, r_factor[-1] ** 2)
        return SparseFactorization(self, r_factor, self.pivot_thresholds @ np.abs(values), residual)

    def rotate_rows(self, values: Array) -> tuple[Array, tuple[int, int]]:
        """R, shaped (slot, n), and the numbers of rotations and of updated entries."""
        size, slot_count, n = self.terms.size, len(self.pattern[1]), values.shape[1]
        r_factor = np.zeros((slot_count, n))
        counts = sparse_loops.rotate_rows(
            self._matrix,
            self.pattern,
            np.require(values, float, ["C", "W"]),
            r_factor,
            np.zeros((size + 3, n)),
            np.zeros(slot_count + size + 1, bool),
            MAX_UPDATES,
        )
        return r_factor, counts


class SparseFactorization(Factorization):
    """`r_factor` is shaped (slot, n), and `thresholds` holds the smallest valid pivots."""

    def __init__(
        self, plan: SparsePattern, r_factor: Array, thresholds: Array, residual: Array
    ) -> None:
        self.plan, self.r_factor, self.residual, n = plan, r_factor, residual, len(residual)
        is_singular, sums = np.empty((plan.terms.size, n), bool), np.repeat([[0.0], [1.0]], n, 1)
        thresholds = np.ascontiguousarray(thresholds)
        sparse_loops.sum_log_pivots(plan.pattern[0], self.r_factor, thresholds, is_singular, sums)
        self.is_singular = is_singular[plan.position[:-1]]
        self.log_det = np.where(is_singular.any(axis=0), np.nan, sums[0] + np.log(sums[1]))

    def solve(self, noise: Array, constant: float = 1.0) -> Array:
        x = np.ascontiguousarray(noise[self.plan.order])
        batches = x.reshape(len(x), -1, self.r_factor.shape[1])
        sparse_loops.substitute_backward(self.plan.pattern, self.r_factor, constant, batches)
        return x[self.plan.position[:-1]]

    def whiten(self, x: Array) -> Array:
        starts, columns = self.plan.pattern
        extended = np.vstack([x[self.plan.order], np.ones(x.shape[1])])
        z = np.add.reduceat(self.r_factor * extended[columns], starts[:-1], axis=0)
        return z[self.plan.position[:-1]]

    def compute_sd(self) -> Array:
        return np.sqrt(self.covariance[self.plan.pattern[0][self.plan.position[:-1]]])

    @cached_property
    def covariance(self) -> Array:
        """The covariances at the slots of R, shaped (slot, n)."""
        covariance = np.zeros(self.r_factor.shape)
        sparse_loops.invert_on_pattern(self.plan.pattern, self.r_factor, covariance)
        covariance[:, np.isnan(self.log_det)] = np.nan
        return covariance


def _find_first_columns(terms: MatrixTerms) -> Array:
    first = np.full(terms.row_count, terms.size)
    np.minimum.at(first, terms.row, terms.column)
    return first


def _order_by_minimum_degree(incidence: scipy.sparse.csr_array) -> Array:
    """SuperLU's multiple minimum degree order, followed by the dense columns, which slow it."""
    graph = (incidence.T @ incidence).tocsc()
    degrees = np.diff(graph.indptr)
    is_dense = degrees > DENSE_COUNT_FACTOR * np.sqrt(len(degrees))
    sparse, dense = np.flatnonzero(~is_dense), np.flatnonzero(is_dense)
    if len(sparse):
        # SciPy gives the order only with a factorization. This one drops all but the diagonal.
        dominant = graph[sparse][:, sparse] + scipy.sparse.eye_array(len(sparse)) * (
            1 + graph.sum()
        )
        factors = scipy.sparse.linalg.spilu(
            dominant.tocsc(), 0.5, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True}
        )
        sparse = sparse[np.argsort(factors.perm_c)]
    return np.append(sparse, dense[np.argsort(degrees[dense], kind="stable")])
