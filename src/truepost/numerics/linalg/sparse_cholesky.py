"""The Cholesky factor of a sum of squares plus a sparse quadratic form.

The form need not be positive by itself, so it has no rows for a QR decomposition. Forming the
precision matrix squares the condition number, and the rounding error is estimated accordingly.
"""

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.numerics.linalg import sparse_loops
from truepost.numerics.linalg.factorization import MatrixTerms, QuadraticTerms
from truepost.numerics.linalg.sparse_qr import (
    COLUMN_WORK,
    TERM_WORK,
    UPDATE_WORK,
    SparseFactorization,
    SparsePattern,
)

# A squared pivot below this fraction of its diagonal entry has under six accurate digits.
SQUARED_PIVOT_TOLERANCE = 1e-10
# The result is nan if its rounding error may exceed this, plus the above fraction of the minimum.
MAX_ROUNDING_ERROR = 1e-4


class CholeskyPlan(SparsePattern):
    """For |A x + c|² plus `quadratic`.

    Args:
        terms: A term of weight zero adds its entry to the pattern.
    """

    def __init__(self, terms: MatrixTerms, quadratic: QuadraticTerms) -> None:
        index = np.tile(np.arange(len(quadratic.weight)), 2)
        columns = np.append(quadratic.first, quadratic.second)
        super().__init__(terms.append(index, columns, 0.0 * index, 0 * index))
        count = terms.value_count
        keys, key_index = np.unique(terms.column * count + terms.value_index, return_inverse=True)
        constants = scipy.sparse.csr_array(
            (terms.weight, (terms.row, key_index)), (terms.row_count, len(keys))
        )
        gram = (constants.T @ constants).tocoo()
        is_upper = keys[gram.row] // count <= keys[gram.col] // count
        (first, first_value), (second, second_value) = (
            np.divmod(keys[x[is_upper]], count) for x in (gram.row, gram.col)
        )
        pairs, pair_index = np.unique(first_value * count + second_value, return_inverse=True)
        self._value_pairs = np.divmod(pairs, count)
        is_diagonal = quadratic.first == quadratic.second
        entries = np.append(gram.data[is_upper], quadratic.weight * np.where(is_diagonal, 1, 0.5))
        slots = self.find_slots(
            np.append(first, quadratic.first), np.append(second, quadratic.second)
        )
        self._assembly = scipy.sparse.csr_array(
            (entries, (slots, np.append(count + pair_index, quadratic.value_index))),
            (len(self.pattern[1]), count + len(pairs)),
        )
        self._diagonal_magnitudes = abs(self._assembly[self.pattern[0][:-1]])
        self.memory = max(len(self.pattern[1]) + 3 * terms.size, self._assembly.shape[1])
        self.work = int(
            UPDATE_WORK * (np.square(np.diff(self.pattern[0])).sum() / 2 + 3 * self.memory)
            + TERM_WORK * (self._assembly.nnz + 3 * len(pairs))
            + 3 * COLUMN_WORK * terms.size
        )

    def factorize(self, values: Array) -> SparseFactorization:
        first, second = self._value_pairs
        products = np.vstack([values, values[first] * values[second]])
        r_factor = np.ascontiguousarray(self._assembly @ products)
        sparse_loops.factorize_cholesky(self.pattern, r_factor)
        diagonal = self._diagonal_magnitudes @ np.abs(products)
        thresholds = np.sqrt(SQUARED_PIVOT_TOLERANCE * diagonal[:-1])
        factorization = SparseFactorization(self, r_factor, thresholds, r_factor[-1])
        # A relative error in a diagonal entry moves its log pivot, and the minimum, by these.
        sensitivity = 1 / r_factor[self.pattern[0][:-2]] ** 2 + factorization.mean[self.order] ** 2
        factorization.cancellation = diagonal[-1] + (diagonal[:-1] * sensitivity).sum(axis=0)
        tolerance = MAX_ROUNDING_ERROR + SQUARED_PIVOT_TOLERANCE * np.abs(factorization.residual)
        is_inaccurate = np.finfo(float).eps * factorization.cancellation > tolerance
        factorization.is_singular[:, is_inaccurate] = True
        factorization.log_det[is_inaccurate] = np.nan
        return factorization
