"""Rewrite rules for array ops. Each raises `UnsupportedExpression` if it does not apply."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.symbolic import elementwise, matrix_rules
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.basis_functions import ONE, BasisTable
from truepost.derive.symbolic.elementwise import Value, as_combination, simplify_constant
from truepost.derive.symbolic.linear_combination import LinearCombination, UnsupportedExpression
from truepost.graph import kernels
from truepost.graph.interpreter import BatchedGraph, Step

# Indexing by a latent variable builds one branch for each index value.
MAX_BRANCHES = 32
# For up to this many rows, an explicit symbolic inverse is cheap.
MAX_INVERSE_SIZE = 4


class Rewriter(Protocol):
    """The part of `Algebra` that the rules call back."""

    graph: BatchedGraph
    basis: BasisTable
    simplex: Array

    def to_symbolic(self, variable: Variable) -> Value: ...
    def build_barrier(self, condition: Variable, truth: bool) -> Value: ...
    def build_indicator(
        self, variable: Variable, comparison: Any, value: int
    ) -> LinearCombination: ...
    def add_opaque(
        self, variable: Variable, dependencies: Array, *, bounds: Any
    ) -> LinearCombination: ...


def rewrite_step(algebra: Rewriter, step: Step, inputs: list[Any]) -> Sequence[Value]:
    name, node, x = step.name, step.node, inputs[0]
    op = getattr(node.op, "core_op", node.op)
    varying = [isinstance(value, LinearCombination) for value in inputs]
    values = [algebra.graph.base_values[variable] for variable in step.inputs]
    # An input that the algebra proved constant may have another value at the base point.
    for index, variable in enumerate(step.inputs):
        if algebra.graph.leaves[variable] and not varying[index]:
            values[index] = np.asarray(inputs[index], values[index].dtype)
    data_count = kernels.REARRANGING_OPS.get(name) or len(inputs)
    if name == "Alloc" and not any(isinstance(size, LinearCombination) for size in inputs[1:]):
        shape = algebra.graph.base_values[node.outputs[0]].shape
        return [elementwise.rearrange(x, partial(LinearCombination.broadcast, shape=shape))]
    if name in kernels.REARRANGING_OPS and not any(
        isinstance(i, LinearCombination) for i in inputs[data_count:]
    ):
        joined = linear.concatenate([as_combination(part) for part in inputs[:data_count]])
        takes = [
            partial(LinearCombination.take, indices=x)
            for x in kernels.compute_source_indices(node, values)
        ]
        return [elementwise.rearrange(joined, take) for take in takes]
    if operator := kernels.find_linear_operator(node, values, varying):
        return [
            linear.apply_matrix(
                algebra.basis, operator[0], inputs[varying.index(True)], operator[1]
            )
        ]
    match name:
        case "DimShuffle":
            return [elementwise.rearrange(x, partial(_shuffle_axes, op))]
        case "Check":
            barriers = [algebra.build_barrier(condition, True) for condition in step.inputs[1:]]
            barriers = [
                barrier for barrier in barriers if not elementwise.is_constant_equal(barrier, 0)
            ]
            return [elementwise.add(algebra.basis, x, *barriers) if barriers else x]
        case "ReduceAdd":
            return [_collapse_simplex(algebra, x.sum(kernels.get_reduced_axes(node)))]
        case "IncSubtensor" if not any(
            isinstance(index, LinearCombination) for index in inputs[2:]
        ):
            scatter = kernels.build_scatter_matrix(node, values)
            added = linear.apply_matrix(algebra.basis, scatter, as_combination(inputs[1]), x.shape)
            return [elementwise.add(algebra.basis, x, added)]
        case "Subtensor" | "AdvancedSubtensor":
            return [_rewrite_indexing(algebra, step, inputs, values)]
        case "CumOp" if op.mode == "add":
            return [matrix_rules.compute_cumulative_sum(algebra.basis, x, op.axis % len(x.shape))]
        case "Dot":
            return [matrix_rules.matmul(algebra.basis, *inputs)]
        case "Cholesky" | "MatrixInverse":
            power = 0.5 if name == "Cholesky" else -1.0
            with suppress(UnsupportedExpression):
                function = partial(kernels.MATRIX_KERNELS[name], op)
                return [matrix_rules.compute_matrix_power(algebra.basis, x, function, power)]
        case "Solve" | "SolveTriangular":
            return [_rewrite_solve(algebra, step, op, inputs[1])]
    raise UnsupportedExpression


def _rewrite_indexing(
    algebra: Rewriter, step: Step, inputs: list[Value], values: list[Array]
) -> Value:
    """Indexing by a latent variable is a `Choice` among the slices of the array."""
    x, output = inputs[0], step.node.outputs[0]
    varying = [i for i in range(1, len(inputs)) if isinstance(inputs[i], LinearCombination)]
    if len(varying) > 1 or not kernels.is_leading_integer_index(step.node.op, values):
        raise UnsupportedExpression
    input_index, new_axes = varying[0], (None,) * (len(x.shape) + 1 - len(inputs))
    if not isinstance(x, LinearCombination):
        set_ids = linear.find_dependencies(algebra.basis, as_combination(inputs[input_index]))
        return algebra.add_opaque(output, set_ids[..., *new_axes], bounds=(x.min(), x.max()))
    if (length := x.shape[input_index - 1]) > MAX_BRANCHES:
        raise UnsupportedExpression
    index = algebra.graph.apply_function(
        lambda i: (i % length)[..., *new_axes], step.inputs[input_index]
    )
    branches = []
    for k in range(length):
        operands = [
            *values[:input_index],
            np.full((1,) * values[input_index].ndim, k),
            *values[input_index + 1 :],
        ]
        branches.append(
            simplify_constant(x.take(kernels.compute_source_indices(step.node, operands)[0]))
        )
    indicators = [algebra.build_indicator(index, pt.eq, k) for k in range(length)]
    return elementwise.build_choice(algebra.basis, indicators, branches)


def _rewrite_solve(algebra: Rewriter, step: Step, op: Any, b: Value) -> Value:
    if getattr(op, "unit_diagonal", False):
        raise UnsupportedExpression
    graph, matrix = algebra.graph, step.inputs[0]
    lower = np.tri(graph.base_values[matrix].shape[-1], dtype=bool)
    # All but the general solver read only one triangle of the matrix.
    triangle = lower if op.lower else lower.T
    if step.name == "Solve" and op.assume_a != "gen":
        matrix = graph.apply_function(lambda a: pt.switch(triangle, a, a.mT), matrix)
    elif step.name == "SolveTriangular" and not graph.match_inputs(matrix, "Cholesky"):
        matrix = graph.apply_function(lambda a: pt.switch(triangle, a, 0.0), matrix)
    elif step.name == "SolveTriangular":
        cholesky = graph.steps[matrix].node.op
        if getattr(cholesky, "core_op", cholesky).lower != op.lower:
            raise UnsupportedExpression
    inverse = algebra.to_symbolic(graph.apply_function(pt.linalg.inv, matrix))
    if step.name == "SolveTriangular":
        inverse = elementwise.select_constant(algebra.basis, triangle, inverse, np.zeros(()))
    if not isinstance(b, LinearCombination) and b.size == b.shape[-1] > MAX_INVERSE_SIZE:
        # One vector of data gains nothing from the inverse, unless that has structure.
        matrix_rules.factor_scalar(algebra.basis, as_combination(inverse))
    if op.b_ndim == 2:
        return matrix_rules.matmul(algebra.basis, inverse, b)
    product = as_combination(
        matrix_rules.matmul(algebra.basis, inverse, linear.expand_dims(as_combination(b), -1))
    )
    return LinearCombination(product.shape[:-1], *[array[..., 0, :] for array in product.arrays])


def _collapse_simplex(algebra: Rewriter, x: LinearCombination) -> LinearCombination:
    """Use the fact that the elements of a simplex add up to one."""
    if not algebra.simplex.any() or x.square.any():
        return x
    weight, basis_id = np.broadcast_arrays(x.weight, x.basis_id)
    first, length = np.moveaxis(
        algebra.simplex[np.where(basis_id < len(algebra.simplex), basis_id, ONE)], -1, 0
    )
    is_same = (first == first[..., :1]) & (weight == weight[..., :1])
    is_full_sum = (is_same & (length == x.term_count)).all(-1, keepdims=True)
    if not is_full_sum.any():
        return x
    return linear.add(
        x.mask_elements(~is_full_sum[..., 0]),
        LinearCombination.from_constant(np.where(is_full_sum, weight, 0)[..., 0]),
    )


def _shuffle_axes(op: Any, x: LinearCombination) -> LinearCombination:
    shape = kernels.shuffle_axes(op, np.broadcast_to(0, x.shape)).shape
    return LinearCombination(shape, *[kernels.shuffle_axes(op, array) for array in x.arrays])
