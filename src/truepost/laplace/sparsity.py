"""The sparsity pattern of the field's Hessian, and a colouring of its columns.

Columns of one colour share no row, so one difference of the gradient gives them all (Curtis, Powell
and Reid 1974). Dense columns have a colour each, and give their rows by symmetry. The pattern only
shapes a proposal, so a missed entry costs efficiency and not correctness.
"""

from dataclasses import dataclass
from itertools import count
from math import isqrt

import numpy as np
import scipy
from scipy import sparse

from truepost.core.types import Array
from truepost.laplace.target import LaplaceFailure, Target

# Group testing: each of these partitions of the coordinates is perturbed bucket by bucket.
PARTITION_COUNT, MIN_BUCKET_COUNT = 6, 64
# A row that responds to a larger fraction of the buckets cannot be decoded, and is probed alone.
MAX_RESPONSE_FRACTION = 0.3
PERTURBATION = 1e-3
# The entries of one triangular factor, and of the gradients of one batch.
MAX_FACTOR_SIZE, MAX_BATCH_VALUES = 1_500_000, 2_000_000


@dataclass(frozen=True)
class Sparsity:
    """Coordinates are in elimination order.

    Attributes:
        colours: Shaped (d,).
        rows, columns: The entries of the Hessian's lower triangle.
        sources: The flat index of each entry in the gradient differences (colour, d).
        perturbed: The coordinate whose step divides each entry's difference.
        factor_pattern: The strictly lower entries of the Cholesky factor, in CSC format.
    """

    colours: Array
    rows: Array
    columns: Array
    sources: Array
    perturbed: Array
    factor_pattern: sparse.csc_array

    @property
    def colour_count(self) -> int:
        return int(self.colours.max()) + 1


def analyze_sparsity(target: Target, point: Array, rng: np.random.Generator) -> Sparsity:
    """Find the pattern at `point` (coordinate,), and sort `target.field` in elimination order."""
    pattern = _detect_pattern(target, point, rng)
    is_dense = _select_dense_columns(pattern)
    order = _find_elimination_order(pattern, is_dense)
    target.field, pattern, is_dense = target.field[order], pattern[order][:, order], is_dense[order]
    colours = _colour_columns(pattern, is_dense)
    rows, columns = (x.astype(np.int64) for x in sparse.tril(pattern).coords)
    perturbed = np.where(is_dense[rows], rows, columns)
    sources = colours[perturbed] * len(colours) + rows + columns - perturbed
    return Sparsity(colours, rows, columns, sources, perturbed, _find_factor_pattern(pattern))


def factor_symmetric(matrix: sparse.sparray, order: str = "NATURAL") -> sparse.linalg.SuperLU:
    """An LU decomposition without pivoting, so that L is the unit factor of L D Lᵀ."""
    return scipy.sparse.linalg.splu(
        matrix.tocsc(), order, diag_pivot_thresh=0, options={"SymmetricMode": True}
    )


def _detect_pattern(target: Target, point: Array, rng: np.random.Generator) -> sparse.csr_array:
    """The symmetric pattern, from O(√d) gradients and one for each dense row."""
    hyperparameters, field = point[None, target.hyperparameters], point[target.field]
    size = len(field)
    steps = PERTURBATION * rng.uniform(1, 2, size) * (1 + np.abs(field))
    baseline = target.evaluate(hyperparameters, field[None])[1]

    def find_responses(buckets: Array) -> Array:
        """Whether each bucket changes each entry of the gradient, shaped (bucket, d)."""
        labels = np.arange(buckets.max() + 1)[:, None]
        target.charge_work(len(labels))
        return np.concatenate(
            [
                target.evaluate(hyperparameters, field + steps * (buckets == batch))[1] != baseline
                for batch in np.array_split(labels, 1 + len(labels) * size // MAX_BATCH_VALUES)
            ]
        )

    indices, bucket_count = np.arange(size), max(MIN_BUCKET_COUNT, isqrt(size) + 1)
    if size <= PARTITION_COUNT * bucket_count:
        pattern = sparse.csr_array(find_responses(indices))
        return pattern + pattern.T + sparse.eye_array(size, dtype=bool)
    partitions = [rng.permutation(size) % bucket_count for _ in range(PARTITION_COUNT)]
    responses = [find_responses(partitions[0])]
    is_dense = responses[0].mean(axis=0) > MAX_RESPONSE_FRACTION
    _require_factor_size(is_dense.sum() ** 2 / 2, size)
    responses += map(find_responses, partitions[1:])
    members = sparse.csr_array((np.ones(size, bool), (partitions[0], indices)))
    rows, columns = (sparse.csr_array(responses[0].T & ~is_dense[:, None]) @ members).nonzero()
    for buckets, response in zip(partitions, responses, strict=True):
        is_possible = response[buckets[columns], rows] & response[buckets[rows], columns]
        is_possible &= ~is_dense[columns]
        rows, columns = rows[is_possible], columns[is_possible]
    if is_dense.any():
        ranks, dependents = find_responses(np.where(is_dense, is_dense.cumsum() - 1, -1)).nonzero()
        rows, columns = np.r_[rows, indices[is_dense][ranks]], np.r_[columns, dependents]
    pattern = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(size, size))
    return pattern + pattern.T + sparse.eye_array(size, dtype=bool)


def _require_factor_size(entry_count: float, size: int) -> None:
    if entry_count > MAX_FACTOR_SIZE:
        raise LaplaceFailure(
            f"the Hessian of {size:,} latent scalars is dense: its factor has at least "
            f"{entry_count:,.0f} entries, and the limit is {MAX_FACTOR_SIZE:,}"
        )


def _select_dense_columns(pattern: sparse.csr_array) -> Array:
    """A mask of the columns above the degree that minimizes an estimate of the colour count."""
    degrees = np.diff(pattern.indptr)

    def estimate_colour_count(threshold: int) -> int:
        is_sparse = degrees <= threshold
        max_degree = (pattern @ is_sparse.astype(int))[is_sparse].max(initial=0)
        return (~is_sparse).sum() + min(max_degree**1.3, is_sparse.sum())

    thresholds = np.unique(np.r_[0, degrees])
    thresholds = thresholds[np.unique(np.geomspace(1, len(thresholds), 40).round().astype(int)) - 1]
    return degrees > min(thresholds, key=estimate_colour_count)


def _build_dominant_matrix(pattern: sparse.csr_array) -> sparse.sparray:
    """A positive definite matrix with this pattern, in whose factor no entries cancel."""
    return sparse.diags_array(np.diff(pattern.indptr) + 1e-3) - pattern.astype(float)


def _find_elimination_order(pattern: sparse.csr_array, is_dense: Array) -> Array:
    """Minimum degree order, followed by the dense columns."""
    first, last = np.flatnonzero(~is_dense), np.flatnonzero(is_dense)
    if len(first):
        matrix = _build_dominant_matrix(pattern[first][:, first])
        first = first[np.argsort(factor_symmetric(matrix, "MMD_AT_PLUS_A").perm_c)]
    return np.r_[first, last[np.argsort(np.diff(pattern.indptr)[last], kind="stable")]]


def _find_factor_pattern(pattern: sparse.csr_array) -> sparse.csc_array:
    """Symbolic Cholesky factorization: a column passes its rows on to the first of them."""
    size, lower = pattern.shape[0], sparse.tril(pattern, -1, format="csc")
    columns, entry_count = np.split(lower.indices, lower.indptr[1:-1]), 0
    for rows in columns:
        rows.sort()
        if len(rows) > 1:
            columns[rows[0]] = np.union1d(columns[rows[0]], rows[1:])
        _require_factor_size(entry_count := entry_count + len(rows), size)
    pointers = np.cumsum([0, *map(len, columns)])
    entries = np.ones(entry_count, bool), np.concatenate(columns), pointers
    return sparse.csc_array(entries, shape=(size, size))


def _colour_columns(pattern: sparse.csr_array, is_dense: Array) -> Array:
    """A greedy distance-2 colouring of the sparse columns, and a new colour for each dense one."""
    colours, indices = np.full(len(is_dense), -1), np.flatnonzero(~is_dense)
    block = pattern[indices][:, indices]
    row_colours: list[set[int]] = [set() for _ in indices]
    for column, rows in zip(indices, np.split(block.indices, block.indptr[1:-1]), strict=False):
        used = set().union(*(row_colours[row] for row in rows))
        colours[column] = colour = next(x for x in count() if x not in used)
        for row in rows:
            row_colours[row].add(colour)
    colours[is_dense] = colours.max() + 1 + np.arange(is_dense.sum())
    return colours
