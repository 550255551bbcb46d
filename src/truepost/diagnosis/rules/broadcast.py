"""`broadcast`: a column of shape (n, 1) is combined with a vector of shape (n,)."""

from collections.abc import Iterator

import numpy as np
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.simulator import SimulatorRV
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.special import XLog1PY, XLogY

from truepost.core.findings import Finding
from truepost.diagnosis.evaluation import get_op, is_random_variable
from truepost.diagnosis.factors import FactorGraph, is_data, skip_unsupported

type Shapes = dict[Variable, tuple[int, ...]]

CUSTOM_OPS = (CustomDistRV, CustomSymbolicDistRV, SimulatorRV)
ELEMENTWISE_OPS = (Elemwise, XLogY, XLog1PY)
REPAIR = "Flatten the column with .ravel(), or select it as df['x'] in place of df[['x']]."


def find_broadcasts(graph: FactorGraph) -> Iterator[Finding]:
    """Report likelihoods that pair every row of the data with every row of a parameter."""
    shapes: Shapes = {}
    for factor in graph.likelihoods:
        with skip_unsupported():
            # The parameters of a CustomDist or a Simulator need not broadcast against its data.
            is_builtin = is_random_variable(factor) and not isinstance(factor.owner.op, CUSTOM_OPS)
            check = _check_parameter_shapes if is_builtin else _check_log_density
            if description := check(graph, factor, shapes):
                yield Finding("broadcast", factor.name, "error", f"{description} {REPAIR}")


def _check_parameter_shapes(graph: FactorGraph, rv: Variable, shapes: Shapes) -> str | None:
    shape = graph.data_point.evaluate(rv).shape
    batch_shape = shape[: len(shape) - rv.owner.op.ndim_supp]
    if len(batch_shape) < 2 or batch_shape[-1] != 1 or (n := batch_shape[-2]) < 2:
        return None
    for parameter_shape in _find_batch_shapes(graph, rv, shapes):
        if parameter_shape[-1:] == (n,):
            return (
                f"The data of {rv.name} have shape {shape}, and broadcast against a parameter of "
                f"shape {parameter_shape} to {np.broadcast_shapes(batch_shape, parameter_shape)}."
            )
    return None


def _check_log_density(graph: FactorGraph, factor: Variable, shapes: Shapes) -> str | None:
    if not (column := _find_summed_outer_product(graph, graph.get_log_density(factor), shapes)):
        return None
    n = _get_shape(graph, column[0], shapes)[0]
    return (
        f"In {factor.name}, {column[0].name or 'a column'} of shape ({n}, 1) broadcasts against a "
        f"vector of shape ({n},), so the sum has {n * n} terms in place of {n} and pairs each row "
        "with every other."
    )


def _get_shape(graph: FactorGraph, variable: Variable, shapes: Shapes) -> tuple[int, ...]:
    """Return the run-time shape, without computing elementwise results, which may be (n, n)."""
    if variable not in shapes:
        node = variable.owner
        if None not in variable.type.shape:
            shape = variable.type.shape
        elif node and isinstance(node.op, ELEMENTWISE_OPS):
            shape = np.broadcast_shapes(*(_get_shape(graph, x, shapes) for x in node.inputs))
        elif node and isinstance(node.op, DimShuffle):
            source = _get_shape(graph, node.inputs[0], shapes)
            shape = tuple(1 if axis == "x" else source[axis] for axis in node.op.new_order)
        elif node and isinstance(node.op, ViewOp | CheckAndRaise):
            shape = _get_shape(graph, node.inputs[0], shapes)
        else:
            shape = graph.point.evaluate(variable).shape
        shapes[variable] = shape
    return shapes[variable]


def _find_batch_shapes(
    graph: FactorGraph, rv: Variable, shapes: Shapes
) -> Iterator[tuple[int, ...]]:
    """Yield the shape of each parameter of `rv` and of its components, less the core axes."""
    op = rv.owner.op
    for x, core_ndim in zip(op.dist_params(rv.owner), op.ndims_params or (), strict=False):
        is_component = is_random_variable(x) and x not in graph.model.basic_RVs
        if is_component and x.owner.op.ndim_supp == 0:
            candidates = list(_find_batch_shapes(graph, x, shapes))
        else:
            candidates = [_get_shape(graph, x, shapes)]
        yield from (shape[: max(0, len(shape) - core_ndim)] for shape in candidates)


def _find_summed_outer_product(
    graph: FactorGraph, log_density: Variable, shapes: Shapes
) -> list[Variable]:
    """Return the column, if an accidental (n, n) array reaches `log_density` only to be summed.

    A deliberate (n, n) array is used after a reduction along one axis, factorized, indexed, or
    combined with a matrix of data or weights.
    """
    columns: dict[Variable, list[Variable]] = {}
    for node in toposort([log_density], blockers=graph.model.basic_RVs):
        output = node.outputs[0]
        inherited = [column for x in node.inputs for column in columns.get(x, [])][:1]
        if isinstance(node.op, ELEMENTWISE_OPS) and output.ndim == 2:
            others = [x for x in node.inputs if not columns.get(x)]
            if all(1 in _get_shape(graph, x, shapes) for x in others if x.ndim == 2):
                columns[output] = inherited or _find_mismatched_column(graph, node.inputs, shapes)
        elif isinstance(node.op, Sum) or (isinstance(node.op, Elemwise) and output.ndim == 0):
            columns[output] = inherited
        elif isinstance(node.op, Alloc | ViewOp | CheckAndRaise):
            columns[output] = columns.get(node.inputs[0], [])
    return columns.get(log_density, [])


def _find_mismatched_column(
    graph: FactorGraph, operands: list[Variable], shapes: Shapes
) -> list[Variable]:
    by_shape = [(x, _get_shape(graph, x, shapes)) for x in operands]
    for column, shape in by_shape:
        if len(shape) != 2 or shape[0] < 2 or shape[1] != 1:
            continue
        for row in (x for x, other in by_shape if other in (shape[::-1], shape[:1])):
            # Equal dependencies indicate a deliberate pairwise term, such as x[:, None] - x.
            if graph.find_dependencies(column) != graph.find_dependencies(row):
                sources = _find_column_sources(graph, column, shapes)
                return sorted(sources, key=lambda x: not is_data(x))[:1]
    return []


def _find_column_sources(graph: FactorGraph, column: Variable, shapes: Shapes) -> list[Variable]:
    """Return the origins of the (n, 1) shape of `column`, other than an explicit `x[:, None]`."""
    if column.owner and isinstance(column.owner.op, (*ELEMENTWISE_OPS, ViewOp)):
        shape = _get_shape(graph, column, shapes)
        operands = [x for x in column.owner.inputs if _get_shape(graph, x, shapes) == shape]
        return [source for x in operands for source in _find_column_sources(graph, x, shapes)]
    return [] if isinstance(get_op(column), DimShuffle) else [column]
