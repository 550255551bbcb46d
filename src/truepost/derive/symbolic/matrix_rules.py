"""Rewrite rules for matrix ops. Each raises `UnsupportedExpression` if it does not apply."""

from collections.abc import Callable

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.derive.symbolic import elementwise
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.basis_functions import ONE, BasisTable
from truepost.derive.symbolic.elementwise import Value
from truepost.derive.symbolic.linear_combination import LinearCombination, UnsupportedExpression

# For a product with fewer terms, broadcasting is faster than a sparse matrix.
MAX_BROADCAST_TERMS = 100_000


def factor_scalar(basis: BasisTable, x: LinearCombination) -> tuple[Array, int]:
    """Factor `x` as a constant array times one basis function."""
    weight, basis_id = np.broadcast_arrays(
        *linear.get_single_terms(basis, x), np.empty(x.shape, bool)
    )[:2]
    distinct = np.unique(basis_id[weight != 0])
    if len(distinct) != 1:
        raise UnsupportedExpression
    return weight, int(distinct[0])


def compute_matrix_power(
    basis: BasisTable, x: LinearCombination, function: Callable[[Array], Array], power: float
) -> Value:
    """The Cholesky factor or the inverse of a diagonal matrix, or of a multiple of a fixed one."""
    on_diagonal = np.eye(x.shape[-1], dtype=bool)
    if not np.any((x.weight != 0).any(-1) & ~on_diagonal):
        filled = elementwise.select_constant(basis, on_diagonal, x, np.ones(()))
        raised = elementwise.raise_power(basis, filled, power)
        return elementwise.select_constant(basis, on_diagonal, raised, np.zeros(()))
    weight, basis_id = factor_scalar(basis, x)
    if not basis.has_positive_factors(basis_id):
        raise UnsupportedExpression
    return LinearCombination.from_arrays(
        x.shape, function(weight)[..., None], basis.add_power(basis_id, power)
    )


def matmul(basis: BasisTable, a: Value, b: Value) -> Value:
    if not isinstance(a, LinearCombination):
        return _multiply_by_constant(basis, a, b) if isinstance(b, LinearCombination) else a @ b
    if not isinstance(b, LinearCombination):
        return transpose(_multiply_by_constant(basis, b.mT, transpose(a)))
    try:
        weight, basis_id = factor_scalar(basis, a)
    except UnsupportedExpression:
        products = linear.multiply(basis, linear.expand_dims(a, -1), linear.expand_dims(b, -3))
        return products.sum([len(products.shape) - 2])
    return linear.multiply(
        basis,
        _multiply_by_constant(basis, weight, b),
        LinearCombination.from_arrays((), 1.0, basis_id),
    )


def transpose(x: LinearCombination) -> LinearCombination:
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    return LinearCombination(shape, *[array.swapaxes(-2, -3) for array in x.arrays])


def compute_cumulative_sum(basis: BasisTable, x: LinearCombination, axis: int) -> LinearCombination:
    before, length, after = np.prod(x.shape[:axis]), x.shape[axis], np.prod(x.shape[axis + 1 :])
    if x.size * length * x.term_count > linear.MAX_TERMS / 4:
        raise UnsupportedExpression
    accumulator = scipy.sparse.kron(np.tri(length), scipy.sparse.eye_array(int(after)))
    matrix = scipy.sparse.kron(scipy.sparse.eye_array(int(before)), accumulator, format="csr")
    return linear.apply_matrix(basis, matrix, x, x.shape)


def _multiply_by_constant(
    basis: BasisTable, matrix: Array, x: LinearCombination
) -> LinearCombination:
    x = linear.fold_squares(basis, x)
    shape = (*np.broadcast_shapes(matrix.shape[:-2], x.shape[:-2]), matrix.shape[-2], x.shape[-1])
    x = x.broadcast((1,) * (len(shape) - len(x.shape)) + x.shape)
    if x.basis_id.shape[-3] == 1:
        weight = np.broadcast_to(x.weight, (*x.shape, x.term_count))
        product = matrix @ weight.reshape(*x.shape[:-2], x.shape[-2], -1)
        return LinearCombination.from_arrays(
            shape, product.reshape(*shape, x.term_count), x.basis_id
        )
    if (
        x.term_count == 1
        or matrix.size * x.size * x.term_count < MAX_BROADCAST_TERMS
        or len(shape) > 2
    ):
        if (
            x.weight.size == 1
            and x.weight.item() == 1
            and x.shape[-1] == 1
            and ONE not in x.basis_id
        ):
            # A design matrix times its coefficients: the matrix is the array of weights.
            return LinearCombination.from_arrays(
                shape, matrix[..., None, :], x.basis_id[..., None, None, :, 0, 0]
            ).merge_terms()
        return linear.expand_dims(x, -3).scale(matrix[..., None]).sum([len(shape) - 1])
    operator = scipy.sparse.kron(matrix, scipy.sparse.eye_array(x.shape[-1]), format="csr")
    return linear.apply_matrix(basis, operator, x, shape)
