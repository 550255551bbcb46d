"""Arrays whose elements are linear combinations of basis functions, and their arithmetic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.derive.symbolic.basis_functions import ONE, BasisTable

# The weights of one array of this many terms take 1 GB.
MAX_TERMS = 120_000_000
# Each new product takes a Python call and an entry in the table. So does each latent element, so
# a large model may make this many products for each.
MAX_NEW_PRODUCTS, MAX_PRODUCTS_PER_ELEMENT = 60_000, 8
# Merging like terms in a larger array, such as a design matrix, would only copy it.
MAX_MERGED_SIZE = 100_000
# Up to this many terms, one shared row of basis ids is cheaper than a sparse layout.
MAX_DENSE_TERMS = 8
# A sum below this fraction of its terms' magnitude, about 9 ulps, is rounding error.
CANCELLATION_TOLERANCE = 2e-15


class UnsupportedExpression(Exception):
    """No rewrite rule applies to an expression, or the result would be too large."""


@dataclass(frozen=True, eq=False)
class LinearCombination:
    """Each element is the sum, along a last axis of terms, of weight × basis function × square.

    The three arrays broadcast to (*shape, term_count), and stay as small as broadcasting allows:
    a regression has one row of ids. Squares are basis functions too. They are stored separately
    so that scaling a million of them creates no new products.
    """

    shape: tuple[int, ...]
    weight: Array
    basis_id: Array
    square: Array

    @classmethod
    def from_arrays(
        cls, shape: tuple[int, ...], weight: Any, basis_id: Any, square: Any = ONE
    ) -> LinearCombination:
        """Build from arrays that may lack leading axes."""
        arrays = [
            np.asarray(weight, float),
            np.asarray(basis_id, np.int32),
            np.asarray(square, np.int32),
        ]
        arrays = [x.reshape((1,) * (len(shape) + 1 - x.ndim) + x.shape) for x in arrays]
        term_count = max(x.shape[-1] for x in arrays)
        return cls(shape, *[_broadcast_to(x, (*x.shape[:-1], term_count)) for x in arrays])

    @classmethod
    def from_constant(cls, value: Array) -> LinearCombination:
        return cls.from_arrays(value.shape, value[..., None], ONE)

    @classmethod
    def from_ids(cls, basis_ids: Array) -> LinearCombination:
        return cls.from_arrays(basis_ids.shape, 1.0, basis_ids[..., None])

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.weight, self.basis_id, self.square

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def term_count(self) -> int:
        return self.weight.shape[-1]

    @cached_property
    def is_varying(self) -> Array:
        """Which terms are not constant."""
        return (self.weight != 0) & ((self.basis_id != ONE) | (self.square != ONE))

    def get_offset(self) -> Array:
        """The constant part of each element."""
        constant = (self.basis_id == ONE) & (self.square == ONE)
        return np.broadcast_to(np.where(constant, self.weight, 0).sum(-1), self.shape)

    def get_rows(self) -> list[Array]:
        """The arrays shaped (size, term_count), or (1, term_count) if all rows are equal."""
        return [
            x.reshape(1, -1)
            if x.size == self.term_count
            else _broadcast_to(x, (*self.shape, self.term_count)).reshape(
                self.size, self.term_count
            )
            for x in self.arrays
        ]

    def get_dense_rows(self) -> list[Array]:
        """The weights and basis ids of a flat combination, each shaped (size, term_count)."""
        return [np.broadcast_to(x, (self.size, self.term_count)) for x in self.arrays[:2]]

    def broadcast(self, shape: tuple[int, ...]) -> LinearCombination:
        return self if shape == self.shape else LinearCombination.from_arrays(shape, *self.arrays)

    def scale(self, factor: Array | float) -> LinearCombination:
        factor = np.asarray(factor)
        shape = np.broadcast_shapes(self.shape, factor.shape)
        if factor.size == 1 and factor.item() == 1:
            return self.broadcast(shape)
        _check_size(np.broadcast_shapes(self.weight.shape, (*factor.shape, 1)))
        return LinearCombination.from_arrays(
            shape, self.weight * factor[..., None], self.basis_id, self.square
        )

    def mask_elements(self, keep: Array) -> LinearCombination:
        """Zero outside `keep`, even where a weight is not finite."""
        shape = np.broadcast_shapes(self.shape, keep.shape)
        return LinearCombination.from_arrays(
            shape, np.where(keep[..., None], self.weight, 0), self.basis_id, self.square
        )

    def take(self, indices: Array) -> LinearCombination:
        _check_size((*indices.shape, self.term_count))
        rows = [x[0] if len(x) == 1 else x[indices] for x in self.get_rows()]
        return LinearCombination.from_arrays(indices.shape, *rows)

    def sum(self, axes: Sequence[int]) -> LinearCombination:
        kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        weight, summed = self.weight, []
        for axis in axes:
            if self.basis_id.shape[axis] == self.square.shape[axis] == 1:
                copy_count = self.shape[axis] if weight.shape[axis] == 1 else 1
                weight = weight.sum(axis, keepdims=True) * copy_count
            else:
                summed.append(axis)
        arrays = []
        for x in (weight, self.basis_id, self.square):
            full = [self.shape[a] if a in summed else n for a, n in enumerate(x.shape)]
            _check_size(full)
            moved = _broadcast_to(x, tuple(full)).transpose(*kept, *axes, -1)
            arrays.append(moved.reshape(*moved.shape[: len(kept)], -1))
        return LinearCombination(tuple(self.shape[axis] for axis in kept), *arrays).merge_terms()

    def merge_terms(self) -> LinearCombination:
        """Merge like terms, and drop the columns that no element needs."""
        if self.term_count == 1 or self.square.any():
            return self
        if self.basis_id.size == self.term_count:
            basis_ids, inverse = np.unique(self.basis_id, return_inverse=True)
            weight = self.weight
            if len(basis_ids) < self.term_count:
                order = np.argsort(inverse.ravel(), kind="stable")
                starts = np.searchsorted(inverse.ravel()[order], np.arange(len(basis_ids)))
                merged = np.add.reduceat(weight[..., order], starts, axis=-1)
                sizes = np.add.reduceat(np.abs(weight[..., order]), starts, axis=-1)
                weight = zero_cancelled(merged, sizes)
            else:
                basis_ids = self.basis_id.ravel()
            is_nonzero = (weight != 0).reshape(-1, len(basis_ids))
            if (used := is_nonzero.any(0)).sum() <= max(
                MAX_DENSE_TERMS, 2 * is_nonzero.sum(1).max(initial=0)
            ):
                used[0] |= not used.any()
                return LinearCombination.from_arrays(
                    self.shape, weight if used.all() else weight[..., used], basis_ids[used]
                )
        return from_matrix(self.to_matrix(), self.shape)

    def to_matrix(self) -> Any:
        """The weights as a sparse matrix shaped (element, basis id). Requires no squares."""
        weight, basis_id = (
            _broadcast_to(x, (self.size, self.term_count)) for x in self.get_rows()[:2]
        )
        row, term = np.nonzero(weight)
        coordinates, shape = (
            (row, basis_id[row, term]),
            (self.size, int(self.basis_id.max(initial=0)) + 1),
        )
        matrix = scipy.sparse.csr_array((weight[row, term], coordinates), shape=shape)
        if matrix.nnz < len(row):
            sizes = scipy.sparse.csr_array((np.abs(weight[row, term]), coordinates), shape=shape)
            matrix.data = zero_cancelled(matrix.data, sizes.data)
            matrix.eliminate_zeros()
        return matrix


def from_matrix(matrix: Any, shape: tuple[int, ...]) -> LinearCombination:
    counts = np.diff(matrix.indptr)
    full = (len(counts), max(1, counts.max(initial=0)))
    _check_size(full)
    is_nonzero = np.arange(full[1]) < counts[:, None]
    weight, basis_id = np.zeros(full), np.zeros(full, np.int32)
    weight[is_nonzero], basis_id[is_nonzero] = matrix.data, matrix.indices
    return LinearCombination.from_arrays(
        shape, weight.reshape(*shape, full[1]), basis_id.reshape(*shape, full[1])
    )


def add(*operands: LinearCombination) -> LinearCombination:
    shape = np.broadcast_shapes(*[operand.shape for operand in operands])
    arrays = []
    for parts in zip(*[operand.broadcast(shape).arrays for operand in operands], strict=True):
        if any(x.any() for x in parts):
            leading_shape = np.broadcast_shapes(*[x.shape[:-1] for x in parts])
            _check_size((*leading_shape, sum(x.shape[-1] for x in parts)))
            arrays.append(
                np.concatenate([_broadcast_to(x, (*leading_shape, x.shape[-1])) for x in parts], -1)
            )
        else:
            arrays.append(np.zeros(sum(x.shape[-1] for x in parts)))
    total = LinearCombination.from_arrays(shape, *arrays)
    return total.merge_terms() if total.weight.size < MAX_MERGED_SIZE else total


def concatenate(operands: Sequence[LinearCombination]) -> LinearCombination:
    """Concatenate the flattened elements."""
    if len(operands) == 1:
        return operands[0]
    size, term_count = (
        sum(operand.size for operand in operands),
        max(operand.term_count for operand in operands),
    )
    _check_size((size, term_count))
    arrays, start = (
        [np.zeros((size, term_count), dtype) for dtype in (float, np.int32, np.int32)],
        0,
    )
    for operand in operands:
        for destination, part in zip(arrays, operand.get_rows(), strict=True):
            destination[start : start + operand.size, : operand.term_count] = part
        start += operand.size
    return LinearCombination((size,), *arrays)


def multiply(basis: BasisTable, a: LinearCombination, b: LinearCombination) -> LinearCombination:
    if a.square.any() and b.square.any():
        b = fold_squares(basis, b)
    shape = np.broadcast_shapes(a.shape, b.shape)
    (weight_a, id_a, square_a), (weight_b, id_b, square_b) = (
        [x[..., :, None] for x in a.broadcast(shape).arrays],
        [x[..., None, :] for x in b.broadcast(shape).arrays],
    )
    _check_size(np.broadcast_shapes(weight_a.shape, weight_b.shape, id_a.shape, id_b.shape))
    weight = weight_a if b.weight.size == 1 and b.weight.item() == 1 else weight_a * weight_b
    arrays = weight, multiply_ids(basis, id_a, id_b), square_a + square_b
    product = LinearCombination.from_arrays(shape, *[x.reshape(*x.shape[:-2], -1) for x in arrays])
    return product if 1 in (a.term_count, b.term_count) else product.merge_terms()


def multiply_ids(basis: BasisTable, a: Array, b: Array) -> Array:
    """The ids of the elementwise products of two arrays of ids."""
    product = a + b
    if (both := (a != ONE) & (b != ONE)).any():
        pairs = ((a.astype(np.int64) << 32) | b)[both]
        product[both] = map_distinct(
            lambda pair: basis.add_product(
                basis.get_factors(pair >> 32) + basis.get_factors(pair % 2**32)
            ),
            pairs,
            max(MAX_NEW_PRODUCTS, MAX_PRODUCTS_PER_ELEMENT * basis.element_count),
        )
    return product


def map_distinct(
    function: Callable[[Any], Any], values: Array, limit: int = MAX_NEW_PRODUCTS
) -> Array:
    """A Python function of each value, called once for each distinct one."""
    distinct, inverse = np.unique(values, return_inverse=True)
    if len(distinct) > limit:
        raise UnsupportedExpression
    results = np.array([function(value) for value in distinct.tolist()])
    return results[inverse.reshape(values.shape)]


def fold_squares(basis: BasisTable, x: LinearCombination) -> LinearCombination:
    """Multiply the squares into the basis functions."""
    if not x.square.any():
        return x
    return LinearCombination.from_arrays(
        x.shape, x.weight, multiply_ids(basis, x.basis_id, x.square)
    )


def get_single_terms(basis: BasisTable, x: LinearCombination) -> tuple[Array, Array]:
    """The weights and basis ids, if no element has more than one term."""
    x = fold_squares(basis, x).merge_terms()
    is_nonzero = x.weight != 0
    if (is_nonzero.sum(-1) > 1).any():
        raise UnsupportedExpression
    if x.term_count == 1 and is_nonzero.all():
        return x.weight[..., 0], x.basis_id[..., 0]
    return x.weight.sum(-1), np.where(is_nonzero, x.basis_id, ONE).sum(-1, dtype=np.int32)


def apply_matrix(
    basis: BasisTable, matrix: Any, x: LinearCombination, shape: tuple[int, ...]
) -> LinearCombination:
    """The product of a sparse matrix and the flattened elements."""
    return from_matrix(scipy.sparse.csr_array(matrix @ fold_squares(basis, x).to_matrix()), shape)


def expand_dims(operand: LinearCombination, axis: int) -> LinearCombination:
    """A new axis of length one, counted from the end."""
    shape = np.expand_dims(np.broadcast_to(0, operand.shape), axis).shape
    return LinearCombination(shape, *[np.expand_dims(x, axis - 1) for x in operand.arrays])


def compute_bounds(basis: BasisTable, x: LinearCombination) -> tuple[Array, Array]:
    """Lower and upper bounds on each element, by interval arithmetic."""
    low, high = (basis.properties["low"][x.basis_id], basis.properties["high"][x.basis_id])
    if x.square.any():
        squared = x.square != ONE
        low = np.where(squared, np.where(low >= 0, 0, -np.inf), low)
        high = np.where(squared, np.where(high <= 0, 0, np.inf), high)
    extremes = np.where(x.weight == 0, 0, [x.weight * low, x.weight * high])
    return extremes.min(0).sum(-1), extremes.max(0).sum(-1)


def has_property(basis: BasisTable, x: LinearCombination, name: str) -> Array:
    """Whether all basis functions of each element have a boolean property."""
    is_satisfied = basis.properties[name][x.basis_id] & basis.properties[name][x.square]
    return is_satisfied.all(-1) if is_satisfied.all() else (is_satisfied | (x.weight == 0)).all(-1)


def find_dependencies(basis: BasisTable, operand: LinearCombination) -> Array:
    """For each element, the id of the set of latent elements that it depends on."""
    arrays = [operand.basis_id, operand.square] if operand.square.any() else [operand.basis_id]
    sets = [basis.properties["dependencies"][x] for x in arrays]
    if ((operand.weight == 0) & np.any(np.broadcast_arrays(*sets), axis=0)).any():
        sets = [np.where(operand.weight != 0, x, 0) for x in sets]
    return basis.unite_sets(np.concatenate(np.broadcast_arrays(*sets), axis=-1))


def zero_cancelled(total: Array, magnitude: Array) -> Array:
    """Zero for a sum that is only the rounding error of its terms."""
    return np.where(np.abs(total) < CANCELLATION_TOLERANCE * magnitude, 0, total)


def _broadcast_to(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_TERMS:
        raise UnsupportedExpression
