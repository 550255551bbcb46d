"""One singular value decomposition for all the problems, where only two scales of a block vary.

A block of columns qualifies if each has a row of its own, its prior, and all their other entries
are constants times one value. Rotating the block by the singular vectors of those entries leaves
each column in two rows, so a factorization takes time linear in the block's size.
"""

from dataclasses import replace

import numpy as np
import scipy

from truepost.core.threads import limit_blas_threads
from truepost.core.types import Array
from truepost.numerics.linalg.factorization import Factorization, MatrixTerms
from truepost.numerics.linalg.sparse_qr import SparseFactorization, SparsePlan

# A smaller block gains nothing, and the decomposition of a larger matrix takes over some seconds.
MIN_BLOCK_SIZE, MAX_BLOCK_ENTRIES = 16, 4_000_000
# The other columns are dense after the rotation.
MAX_BORDER_SIZE = 32
# Relative to the largest singular value, one below the first is zero. One between the two has
# too few accurate digits: unlike QR, the SVD is not invariant to the scaling of columns.
ZERO_SINGULAR_VALUE, MIN_SINGULAR_VALUE = 1e-14, 1e-5


class SpectralPlan:
    """The sparse plan of the rotated problem in u, where `x[block] = transform @ u[block]`."""

    def __init__(self, rotated: MatrixTerms, block: Array, scales: Array, vectors: Array) -> None:
        self.block, self.border = block, np.setdiff1d(np.arange(rotated.size), block)
        self.transform, self.inverse = vectors / scales[:, None], vectors.T * scales
        self.log_det = np.log(np.abs(scales)).sum()
        self.rotated = SparsePlan(rotated, np.append(self.block, self.border))
        self.memory, self.work = self.rotated.memory * 3, self.rotated.work

    def factorize(self, values: Array) -> SpectralFactorization:
        return SpectralFactorization(self, self.rotated.factorize(values))


class SpectralFactorization(Factorization):
    def __init__(self, plan: SpectralPlan, rotated: SparseFactorization) -> None:
        self.plan, self.rotated = plan, rotated
        self.log_det, self.residual = rotated.log_det + plan.log_det, rotated.residual
        self.is_singular = rotated.is_singular

    def solve(self, noise: Array, constant: float = 1.0) -> Array:
        return self._multiply_block(self.plan.transform, self.rotated.solve(noise, constant))

    def whiten(self, x: Array) -> Array:
        return self.rotated.whiten(self._multiply_block(self.plan.inverse, x.copy()))

    def compute_sd(self) -> Array:
        """Given the border, the rotated columns are independent."""
        plan, (size, n) = self.plan, self.is_singular.shape
        noise = np.zeros((size, len(plan.border), n))
        noise[plan.border, np.arange(len(plan.border))] = 1.0
        variance = np.square(self.solve(noise, 0.0)).sum(axis=1)
        pivots = self.rotated.r_factor[plan.rotated.pattern[0][: len(plan.block)]]
        with limit_blas_threads():
            variance[plan.block] += np.square(plan.transform) @ np.square(1 / pivots)
        return np.sqrt(variance)

    def _multiply_block(self, matrix: Array, x: Array) -> Array:
        with limit_blas_threads():
            x[self.plan.block] = np.tensordot(matrix, x[self.plan.block], 1)
        return x


def find_spectral_plan(terms: MatrixTerms) -> SpectralPlan | None:
    """The plan that rotates the largest qualifying block, or None if there is none."""
    block, prior_terms = _find_block(terms)
    if len(block) < max(MIN_BLOCK_SIZE, terms.size - MAX_BORDER_SIZE):
        return None
    is_block = np.isin(terms.column, block)
    prior, border = terms.select(prior_terms), terms.select(~is_block)
    data = terms.select(np.setdiff1d(np.flatnonzero(is_block), prior_terms))
    data_rows = np.setdiff1d(np.arange(terms.row_count), prior.row)
    # A border column has one column of constants for each value that multiplies it.
    keys, key_index = np.unique(
        border.column * terms.value_count + border.value_index, return_inverse=True
    )
    if len(keys) > 2 * MAX_BORDER_SIZE or len(data_rows) * len(block) > MAX_BLOCK_ENTRIES:
        return None
    constants = scipy.sparse.csr_array(
        (border.weight, (border.row, key_index)), (terms.row_count, len(keys))
    ).toarray()
    design = scipy.sparse.csr_array(
        (data.weight, (data.row, np.searchsorted(block, data.column))),
        (terms.row_count, len(block)),
    )[data_rows]
    # Rows outside the block may have another magnitude, so they are not mixed with its rows.
    is_used = np.diff(design.indptr) > 0
    with limit_blas_threads():
        left, singular, right = np.linalg.svd(
            design[is_used].toarray() / prior.weight, full_matrices=is_used.sum() < len(block)
        )
        singular[singular < ZERO_SINGULAR_VALUE * singular[0]] = 0.0
        if singular[singular > 0][-1] < MIN_SINGULAR_VALUE * singular[0]:
            return None
        used = constants[data_rows[is_used]]
        projected = left.T @ used
        remainder = np.linalg.qr(used - left @ projected, mode="r")
        parts = [right @ constants[prior.row], projected, constants[data_rows[~is_used]]]
    stacked = np.vstack([*parts, remainder] if len(left) > len(singular) else parts)
    row, key = np.nonzero(stacked)
    counts = len(block), len(singular)
    rotated = replace(
        terms,
        row=np.append(np.arange(sum(counts)), row),
        column=np.concatenate([block, block[: len(singular)], keys[key] // terms.value_count]),
        weight=np.concatenate([np.ones(len(block)), singular, stacked[row, key]]),
        value_index=np.append(
            np.repeat([prior.value_index[0], data.value_index[0]], counts),
            keys[key] % terms.value_count,
        ),
    )
    return SpectralPlan(rotated, block, prior.weight, right.T)


def _find_block(terms: MatrixTerms) -> tuple[Array, Array]:
    """The sorted columns of the largest block, and the index of each one's prior term."""
    indices = np.flatnonzero((terms.column < terms.size) & (terms.weight != 0))
    row, column, value_index = terms.row[indices], terms.column[indices], terms.value_index[indices]
    # The candidates have exactly two values: one in a single term, and one in all the others.
    pairs, first, counts = np.unique(
        column * terms.value_count + value_index, return_index=True, return_counts=True
    )
    is_candidate = np.bincount(pairs // terms.value_count)[pairs // terms.value_count] == 2
    first, counts = first[is_candidate].reshape(-1, 2), counts[is_candidate].reshape(-1, 2)
    best = np.zeros(0, int)
    for side in (0, 1):
        is_single = counts[:, side] == 1
        priors, others = first[is_single, side], first[is_single, 1 - side]
        signatures = value_index[priors] * terms.value_count + value_index[others]
        if len(priors):
            distinct, sizes = np.unique(signatures, return_counts=True)
            priors = priors[signatures == distinct[sizes.argmax()]]
            in_block = np.bincount(row, np.isin(column, column[priors]))
            best = max(best, priors[in_block[row[priors]] == 1], key=len)
    return column[best], indices[best]
