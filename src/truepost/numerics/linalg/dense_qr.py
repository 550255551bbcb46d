"""QR decompositions of dense matrices, by LAPACK's Householder reflections."""

import numpy as np
import scipy

from truepost.core.threads import limit_blas_threads
from truepost.core.types import Array
from truepost.numerics.linalg.factorization import Factorization, MatrixTerms


class DensePlan:
    def __init__(self, terms: MatrixTerms) -> None:
        self.terms, width = terms, terms.size + 1
        self.height = max(terms.row_count, width)
        self.memory, self.work = self.height * width, self.estimate_work(terms)
        self._assembly = scipy.sparse.csr_array(
            (terms.weight, (terms.column * self.height + terms.row, terms.value_index)),
            (self.memory, terms.value_count),
        )

    @staticmethod
    def estimate_work(terms: MatrixTerms) -> int:
        width = terms.size + 1
        return 60 * width + max(terms.row_count, width) * width * (6 + width // 12)

    def factorize(self, values: Array) -> DenseFactorization:
        matrices = (self._assembly @ values).reshape(-1, self.height, values.shape[1]).T
        return DenseFactorization(matrices, self.terms.pivot_thresholds @ np.abs(values))


class DenseFactorization(Factorization):
    def __init__(self, matrices: Array, pivot_thresholds: Array) -> None:
        with limit_blas_threads():
            self.r_factor = np.linalg.qr(matrices, mode="r")
        diagonal = np.abs(np.diagonal(self.r_factor, axis1=1, axis2=2)).T
        self.is_singular = ~(diagonal[:-1] > pivot_thresholds)
        self.log_det = np.log(np.where(self.is_singular, np.nan, diagonal[:-1])).sum(axis=0)
        # A row that is fitted exactly leaves no residual, even if its constant is nan.
        self.residual = np.where(np.isnan(matrices).any(axis=(1, 2)), np.nan, diagonal[-1] ** 2)

    def solve(self, noise: Array, constant: float = 1.0) -> Array:
        x = np.empty(noise.shape)
        for k in reversed(range(len(x))):
            row = self.r_factor[:, k].T
            partial_sum = np.einsum("jn,j...n->...n", row[k + 1 : -1], x[k + 1 :])
            x[k] = (noise[k] - constant * row[-1] - partial_sum) / row[k]
        return x

    def whiten(self, x: Array) -> Array:
        rows = self.r_factor[:, :-1]
        return ((rows[..., :-1] @ x.T[..., None])[..., 0] + rows[..., -1]).T
