"""Reduce a long sum of squares to a short one with the same value, by QR decomposition."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from truepost.analytic.least_squares import LeastSquares
from truepost.core.types import Array
from truepost.derive.symbolic.basis_functions import ONE, find_distinct_rows

# A residual below this fraction of the response's norm is rounding error.
EXACT_FIT_TOLERANCE = 8 * np.finfo(float).eps


@dataclass
class SquaredRows:
    """The sum over rows of scale × (Σ weight × (basis function - origin))².

    `weight` is shaped (row, term). `basis_id` and `origin` may have a single row, and `scale`,
    which holds basis ids, a single entry.
    """

    weight: Array
    basis_id: Array
    scale: Array
    origin: Array | float = 0.0


@dataclass
class SparseRows:
    """Sums of weight × (basis function - origin) in coordinate format, one entry a term."""

    row: Array
    basis_id: Array
    weight: Array
    origin: Array
    count: int

    def select_rows(self, rows: Array) -> SparseRows:
        new_index = np.full(self.count, -1)
        new_index[rows] = np.arange(len(rows))
        kept = new_index[self.row] >= 0
        parts = self.basis_id[kept], self.weight[kept], self.origin[kept]
        return SparseRows(new_index[self.row[kept]], *parts, len(rows))

    def to_matrix(self, column: Array, columns: int) -> Any:
        return scipy.sparse.csr_array((self.weight, (self.row, column)), (self.count, columns))


def compress_squares(batches: Sequence[SquaredRows]) -> tuple[SparseRows, Array]:
    """Few rows with the same sum of squares, and the scale of each."""
    compressed = [part for batch in batches for part in _compress_batch(batch)]
    columns: list[list[Array]] = [[np.zeros(0, dtype)] for dtype in (int, int, float, float, int)]
    count = 0
    for batch in compressed:
        weight = batch.weight[batch.weight.any(axis=1)]
        basis_id, origin, scale = (
            np.broadcast_to(x, batch.weight.shape)[batch.weight.any(axis=1)]
            for x in (batch.basis_id, batch.origin, batch.scale[:, None])
        )
        is_nonzero = weight != 0
        row = count + np.nonzero(is_nonzero)[0]
        parts = row, basis_id[is_nonzero], weight[is_nonzero], origin[is_nonzero], scale[:, 0]
        for column, part in zip(columns, parts, strict=True):
            column.append(part)
        count += len(weight)
    row, basis_id, weight, origin, scale = map(np.concatenate, columns)
    return SparseRows(row, basis_id, weight, origin, count), scale


def _compress_batch(batch: SquaredRows) -> list[SquaredRows]:
    """Decompose each group of rows with the same basis ids, then pool the shared rows."""
    count, terms = batch.weight.shape
    if not batch.weight.size:
        return []
    if (batch.basis_id == batch.basis_id[0]).all() and (batch.scale == batch.scale[0]).all():
        return [_compress_regression(batch) if count > terms else batch]
    basis_id = np.broadcast_to(batch.basis_id, batch.weight.shape)
    scale = np.broadcast_to(batch.scale, count)
    first, group = find_distinct_rows(np.column_stack([basis_id, scale]))
    sizes = np.bincount(group)
    is_singleton = sizes[group] == 1
    compressed = [
        SquaredRows(batch.weight[is_singleton], basis_id[is_singleton], scale[is_singleton])
    ]
    if is_singleton.all():
        return compressed
    # With the most varied columns first, the lower rows of each R hold only shared ids.
    distinct_counts = np.array(
        [len(np.unique(column)) * column.any() for column in basis_id[first].T]
    )
    columns = np.argsort(-distinct_counts, kind="stable")
    unshared_count = (
        int((distinct_counts == distinct_counts.max()).sum())
        if distinct_counts.max() > 1
        else terms
    )
    by_group, starts, lower = np.argsort(group, kind="stable"), np.cumsum(sizes) - sizes, []
    for size in np.unique(sizes[sizes > 1]):
        groups = np.flatnonzero(sizes == size)
        rows = by_group[starts[groups, None] + np.arange(size)]
        r_factors = _compute_r_factors(batch.weight[rows][..., columns], distinct_counts.min() == 0)
        basis_ids, scales = basis_id[first[groups]][:, columns], scale[first[groups]]
        compressed.append(_stack_factors(r_factors[:, :unshared_count], basis_ids, scales))
        lower.append(
            _stack_factors(
                r_factors[:, unshared_count:, unshared_count:],
                basis_ids[:, unshared_count:],
                scales,
            )
        )
    pooled = zip(*[(part.weight, part.basis_id, part.scale) for part in lower], strict=True)
    return compressed + _compress_batch(SquaredRows(*map(np.concatenate, pooled)))


def _stack_factors(r_factors: Array, basis_ids: Array, scales: Array) -> SquaredRows:
    groups, height, terms = r_factors.shape
    weight = r_factors.reshape(groups * height, terms)
    return SquaredRows(weight, basis_ids.repeat(height, axis=0), scales.repeat(height))


def _compress_regression(batch: SquaredRows) -> SquaredRows:
    basis_ids, weight = _merge_columns(batch.basis_id[0], batch.weight)
    if basis_ids[0] != ONE:
        return SquaredRows(_compute_r_factors(weight, False), basis_ids[None], batch.scale[:1])
    if len(basis_ids) == 1:
        return SquaredRows(
            np.linalg.norm(weight, axis=0, keepdims=True), basis_ids[None], batch.scale[:1]
        )
    fit = LeastSquares.fit_rows(weight[:, 1:], -weight[:, 0])
    rows = np.zeros((len(basis_ids), len(basis_ids)))
    rows[:-1, 1:], rows[:-1, 0] = fit.r_factor, -fit.offset
    rows[-1, 0] = 0.0 if fit.is_exact else np.sqrt(fit.rss)
    return SquaredRows(rows, basis_ids[None], batch.scale[:1], np.append(0.0, fit.origin))


def _merge_columns(basis_ids: Array, weight: Array) -> tuple[Array, Array]:
    """Sorted distinct basis ids, with one column of weights for each."""
    distinct, inverse = np.unique(basis_ids, return_inverse=True)
    if len(distinct) == len(basis_ids):
        return distinct, weight.take(np.argsort(basis_ids), axis=1)
    return distinct, weight @ np.eye(len(distinct))[inverse]


def _compute_r_factors(weights: Array, is_last_constant: bool) -> Array:
    r_factors = np.linalg.qr(weights, mode="r")
    # A perfect fit must leave no residual, for then the posterior may be improper.
    if is_last_constant and r_factors.shape[-2] == r_factors.shape[-1]:
        rounding = EXACT_FIT_TOLERANCE * np.linalg.norm(r_factors[..., -1], axis=-1)
        r_factors[..., -1, -1] *= np.abs(r_factors[..., -1, -1]) > rounding
    return r_factors
