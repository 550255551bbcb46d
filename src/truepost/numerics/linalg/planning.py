"""Choose how to factorize a batch of least-squares problems."""

from typing import TYPE_CHECKING

import numpy as np

from truepost.numerics.linalg.dense_qr import DensePlan
from truepost.numerics.linalg.factorization import MatrixTerms, Plan, QuadraticTerms

if TYPE_CHECKING:
    from truepost.numerics.linalg.sparse_cholesky import CholeskyPlan
    from truepost.numerics.linalg.sparse_qr import SparsePlan

# Numba's start-up and the loading of the sparse loops, in nominal nanoseconds.
STARTUP_WORK = 300_000_000
# Householder's method loses accuracy where the rows of a prior are far larger than those of the
# data, as for group effects with a tiny scale. So it is limited to this many columns, unless one
# row couples them all, as in a regression.
MAX_SPARSE_SIZE_AS_DENSE = 4
# The entries of one dense matrix, which take 320 MB.
MAX_DENSE_ENTRIES = 40_000_000
# A sparse factorization with less work for each column leaves a rotation little to gain.
MIN_SPECTRAL_WORK_PER_COLUMN = 100


def build_sparse_plan(terms: MatrixTerms, quadratic: QuadraticTerms) -> SparsePlan | CholeskyPlan:
    """QR, unless there are `quadratic` terms. The imports start Numba."""
    from truepost.numerics.linalg.sparse_cholesky import CholeskyPlan
    from truepost.numerics.linalg.sparse_qr import SparsePlan

    return CholeskyPlan(terms, quadratic) if len(quadratic.weight) else SparsePlan(terms)


def select_plan(terms: MatrixTerms, quadratic: QuadraticTerms, evaluation_count: int) -> Plan:
    """The cheapest accurate plan for about `evaluation_count` factorizations."""
    if len(quadratic.weight):
        return build_sparse_plan(terms, quadratic)
    size, dense_work = terms.size, DensePlan.estimate_work(terms)
    entries = np.unique((terms.row * size + terms.column)[terms.column < size])
    is_full = (
        size <= MAX_SPARSE_SIZE_AS_DENSE or np.bincount(entries // size, minlength=1).max() == size
    )
    fits_dense = max(terms.row_count, size + 1) * (size + 1) <= MAX_DENSE_ENTRIES
    if is_full and fits_dense and evaluation_count * dense_work < STARTUP_WORK:
        return DensePlan(terms)
    from truepost.numerics.linalg.spectral import find_spectral_plan

    plans: list[Plan] = [build_sparse_plan(terms, quadratic)]
    if evaluation_count > 1 and plans[0].work > MIN_SPECTRAL_WORK_PER_COLUMN * size:
        plans += filter(None, [find_spectral_plan(terms)])
    if fits_dense and dense_work < plans[0].work:
        plans.append(DensePlan(terms))
    return min(plans, key=lambda plan: plan.work)
