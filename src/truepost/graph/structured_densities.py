"""Log densities whose Gaussian structure PyMC's graphs hide, in an equal form that shows it.

The verification evaluates PyMC's own graphs, so it checks these on every call.
"""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from truepost.graph.capabilities import is_library_op
from truepost.graph.interpreter import BatchedGraph

# A precision matrix is sparse if at most this fraction of its entries are nonzero.
MAX_PRECISION_DENSITY = 0.25


def build_structured_density(graph: BatchedGraph, rv: Variable) -> Variable | None:
    """The log density of `rv`, added to `graph`, or None if PyMC's form is as good."""
    op = rv.owner.op
    build = BUILDERS.get(type(op).__name__)
    if build is None or not is_library_op(op):
        return None
    return build(graph, *map(graph.add_expression, [rv, *op.dist_params(rv.owner)]))


def _build_matrix_normal(graph: BatchedGraph, *inputs: Variable) -> Variable:
    """A sum of squares, where PyMC takes the trace of a product of four matrices."""
    row_count, column_count = graph.base_values[inputs[0]].shape[-2:]

    def compute(value: Variable, mean: Variable, rows: Variable, columns: Variable) -> Variable:
        whitened = pt.linalg.solve_triangular(rows, value - mean, lower=True, b_ndim=2)
        whitened = pt.linalg.solve_triangular(columns, whitened.mT, lower=True, b_ndim=2)
        return (
            -(pt.square(whitened) + np.log(2 * np.pi)).sum(axis=(-2, -1)) / 2
            - column_count * _sum_log_diagonal(rows)
            - row_count * _sum_log_diagonal(columns)
        )

    return graph.apply_function(compute, *inputs)


def _build_precision_normal(
    graph: BatchedGraph, value: Variable, mean: Variable, covariance: Variable
) -> Variable | None:
    """A quadratic form in a sparse `tau`, where PyMC factorizes its dense inverse."""
    # A batch of values adds leading axes to the covariance.
    while inputs := graph.match_inputs(covariance, "DimShuffle"):
        [covariance] = inputs
    if not (inputs := graph.match_inputs(covariance, "MatrixInverse")):
        return None
    matrix = graph.base_values[inputs[0]]
    if matrix.ndim != 2 or np.mean(matrix != 0) > MAX_PRECISION_DENSITY:
        return None

    def compute(value: Variable, mean: Variable, precision: Variable) -> Variable:
        deviation = value - mean
        products = deviation * (deviation @ precision)
        factor = pt.linalg.cholesky(precision)
        log_det = _sum_log_diagonal(factor)
        log_density = log_det - (products + np.log(2 * np.pi)).sum(axis=-1) / 2
        return pt.switch(pt.all(pt.diagonal(factor) > 0), log_density, -np.inf)

    return graph.apply_function(compute, value, mean, inputs[0])


def _sum_log_diagonal(matrix: Variable) -> Variable:
    return pt.log(pt.diagonal(matrix, axis1=-2, axis2=-1)).sum(axis=-1)


BUILDERS: dict[str, Callable[..., Variable | None]] = {
    "MatrixNormalRV": _build_matrix_normal,
    "MvNormalRV": _build_precision_normal,
}
