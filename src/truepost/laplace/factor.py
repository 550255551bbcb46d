"""Sparse Cholesky factors of many precision matrices with one pattern."""

from contextlib import suppress

import numpy as np
from scipy import sparse

from truepost.core.types import Array
from truepost.laplace.sparsity import Sparsity, factor_symmetric
from truepost.numerics.jit import compile_loop

# The multiples of the identity that are added in turn to an indefinite matrix of unit diagonal.
DAMPINGS = (0, 1e-9, 1e-6, 1e-3, 0.03, 0.3, 3, 100, 1e4)
# LAPACK is faster than SuperLU up to this size, or above this fraction of nonzero entries.
MAX_DENSE_SIZE, MIN_DENSE_FRACTION = 160, 0.1
# Nominal seconds for each entry in a triangular solve, and each multiplication in a factorization.
SOLVE_ENTRY_WORK, FACTOR_MULTIPLICATION_WORK = 4e-10, 1e-10
# The same for a call of a factorization, and for each entry that it copies.
FACTOR_CALL_WORK, FACTOR_ENTRY_WORK = 2e-4, 4e-8


class Factors:
    """Precision matrices S⁻¹ L D Lᵀ S⁻¹, for unit lower triangular L and diagonal S and D.

    S holds the conditional sds. With them divided out, L and D are the same for centered and
    non-centered effects, and vary slowly with the hyperparameters.

    Args:
        parameters: Shaped (2 d + entry, n): log S, log D and L. Any finite values define a valid
            matrix, so they can be interpolated. With n = 1, the matrix serves every row.
    """

    def __init__(self, sparsity: Sparsity, parameters: Array) -> None:
        size, pattern = len(sparsity.colours), sparsity.factor_pattern
        self._pointers, self._rows = (x.astype(np.int64) for x in (pattern.indptr, pattern.indices))
        self._lower = np.ascontiguousarray(parameters[2 * size :])
        log_outer, log_inner = parameters[:size].T, -parameters[size : 2 * size].T / 2
        self.conditional_sds = np.exp(log_outer, order="C")
        self._inner = np.exp(log_inner, order="C")
        self.log_determinants = (log_outer + log_inner).sum(axis=1)

    def unwhiten(self, whitened: Array) -> Array:
        """A z for rows z (n, d), where A Aᵀ is the covariance and log |A| `log_determinants`."""
        return self._solve(whitened, self._inner, self.conditional_sds, is_transposed=True)

    def whiten_gradients(self, gradients: Array) -> Array:
        """Aᵀ g for rows g (n, d): the gradient with respect to z."""
        return self._solve(gradients, self.conditional_sds, self._inner, is_transposed=False)

    def _solve(self, rows: Array, before: Array, after: Array, *, is_transposed: bool) -> Array:
        vectors = np.multiply(rows.T, before.T, order="C")
        _solve_unit_triangular(self._pointers, self._rows, self._lower, vectors, is_transposed)
        return np.multiply(vectors.T, after, order="C")


def factor_precision(sparsity: Sparsity, entries: Array, sds: Array) -> tuple[Array, bool]:
    """The parameters of `Factors` for one matrix, and whether it was positive definite.

    Args:
        entries: The lower triangle, at `sparsity.rows` and `sparsity.columns`.
        sds: The conditional sds (d,) to use where the diagonal is 0.
    """
    rows, columns, size = sparsity.rows, sparsity.columns, len(sds)
    is_diagonal, diagonal = rows == columns, np.zeros(size)
    diagonal[rows[is_diagonal]] = np.abs(entries[is_diagonal])
    sds = np.where((diagonal > 0) & np.isfinite(diagonal), diagonal**-0.5, sds)
    entries = entries * sds[rows] * sds[columns]
    for damping in DAMPINGS:
        with suppress(np.linalg.LinAlgError, RuntimeError):
            pivots, lower = _decompose_matrix(sparsity, entries + damping * is_diagonal)
            if np.isfinite(parameters := np.r_[np.log(sds), np.log(pivots), lower]).all():
                return parameters, damping == 0
    return np.r_[np.log(sds), np.zeros(size + sparsity.factor_pattern.nnz)], False


def estimate_factorization_work(sparsity: Sparsity) -> float:
    counts = np.diff(sparsity.factor_pattern.indptr).astype(float)
    copying = FACTOR_ENTRY_WORK * (counts.sum() + len(sparsity.rows))
    return FACTOR_CALL_WORK + copying + FACTOR_MULTIPLICATION_WORK * (counts @ counts)


def _decompose_matrix(sparsity: Sparsity, entries: Array) -> tuple[Array, Array]:
    """The diagonal of D, and the entries of L."""
    size, pattern = len(sparsity.colours), sparsity.factor_pattern
    rows, columns = pattern.indices, np.repeat(np.arange(size), np.diff(pattern.indptr))
    if size <= MAX_DENSE_SIZE or pattern.nnz > MIN_DENSE_FRACTION * size**2:
        matrix = np.zeros((size, size))
        matrix[sparsity.rows, sparsity.columns] = entries
        cholesky = np.linalg.cholesky(matrix)
        return cholesky.diagonal() ** 2, cholesky[rows, columns] / cholesky.diagonal()[columns]
    lower = sparse.csc_array((entries, (sparsity.rows, sparsity.columns)), shape=(size, size))
    decomposition = factor_symmetric(lower + sparse.tril(lower, -1).T)
    (unit := decomposition.L).sort_indices()
    return decomposition.U.diagonal(), unit[rows, columns] if len(rows) else np.empty(0)


@compile_loop
def _solve_unit_triangular(
    pointers: Array, rows: Array, lower: Array, vectors: Array, is_transposed: bool
) -> None:
    """Overwrite `vectors` (d, n) with L⁻¹ or L⁻ᵀ times each, for entries `lower` (entry, n or 1).

    The inner loops run across the vectors, so they vectorize for any pattern.
    """
    size, count = vectors.shape
    for step in range(size):
        column = size - 1 - step if is_transposed else step
        for entry in range(pointers[column], pointers[column + 1]):
            source = vectors[rows[entry] if is_transposed else column]
            destination = vectors[column if is_transposed else rows[entry]]
            if lower.shape[1] == 1:
                value = lower[entry, 0]
                for i in range(count):
                    destination[i] -= value * source[i]
            else:
                for i in range(count):
                    destination[i] -= lower[entry, i] * source[i]
