"""`out-of-support`: observations that have zero probability for all parameter values.

The log density is evaluated by abstract interpretation, with NaN standing for any value that
depends on a free variable. An element that is still -inf is -inf for all parameter values.
"""

from collections.abc import Iterator

import numpy as np
from pytensor import scalar as ps
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.special import LogAddExp, LogSumExp

from truepost.core.findings import Finding
from truepost.diagnosis.evaluation import get_op
from truepost.diagnosis.factors import FactorGraph, format_items, get_family, skip_unsupported

INTERPRETED_OPS = (
    *(ps.Switch, ps.AND, ps.OR, ps.Add, ps.Sub, ps.Mul, ps.Identity),
    *(Sum, LogSumExp, LogAddExp, Join, Alloc, DimShuffle, ViewOp, CheckAndRaise),
)
# The density of these is 0 or infinite at the listed values, for almost all parameter values.
OPEN_BOUNDARIES = {
    "gamma": (0,),
    "invgamma": (0,),
    "weibull": (0,),
    "beta": (0, 1),
    "kumaraswamy": (0, 1),
    "dirichlet": (0,),
}


def find_data_out_of_support(graph: FactorGraph) -> Iterator[Finding]:
    """Report observed variables and Potentials whose density is zero everywhere."""
    for factor in graph.likelihoods:
        with skip_unsupported():
            log_density = graph.get_log_density(factor)
            is_invalid = ~np.isfinite(graph.point.evaluate(log_density))
            if not is_invalid.any():
                continue
            is_excluded = _evaluate_partially(graph, log_density) == -np.inf
            if factor in graph.observed:
                yield from _describe_observations(graph, factor, is_invalid, is_excluded)
            elif is_excluded.any():
                message = (
                    f"The Potential {factor.name} is -inf for all parameter values (index "
                    f"{format_items(np.flatnonzero(is_excluded))}). Correct the data that lie "
                    "outside its support, or use a distribution that covers them."
                )
                yield Finding("out-of-support", factor.name, "error", message)


def _describe_observations(
    graph: FactorGraph, rv: Variable, is_invalid: np.ndarray, is_excluded: np.ndarray
) -> Iterator[Finding]:
    data, family = graph.data_point.evaluate(graph.get_observations(rv)), get_family(rv)
    core_axes = tuple(range(is_invalid.ndim, data.ndim))
    on_boundary = np.isinf(data) | np.isin(data, OPEN_BOUNDARIES.get(family, ()))
    is_excluded = is_excluded | (is_invalid & on_boundary.any(axis=core_axes))
    # NaN has its own rule.
    offending = data[is_excluded & ~np.isnan(data).any(axis=core_axes)]
    if not offending.size:
        return
    repair = "Correct or drop them, or use a likelihood whose support covers them."
    if family == "categorical":
        count = graph.point.evaluate(rv.owner.inputs[-1]).shape[-1]
        is_one_based = data.min() >= 1 and data.max() == count
        repair = f"The labels must be 0 to {count - 1}, and are {data.min():g} to {data.max():g}. "
        repair += "Subtract 1 from them." if is_one_based else "Recode them, or add categories."
    message = (
        f"{len(offending)} of the {is_excluded.size} observations of {rv.name} are outside the "
        f"support of its distribution ({family}): {format_items(np.unique(offending, axis=0))}. "
    )
    yield Finding("out-of-support", rv.name, "error", message + repair)


def _evaluate_partially(graph: FactorGraph, output: Variable) -> np.ndarray:
    """Return the value of `output`, with NaN in the elements that depend on a free variable."""
    values: dict[Variable, np.ndarray] = {}

    def get_value(variable: Variable) -> np.ndarray:
        if variable in values:
            return values[variable]
        value = np.asarray(graph.point.evaluate(variable), dtype=float)
        return np.full(value.shape, np.nan) if graph.find_dependencies(variable) else value

    for node in toposort([output], blockers=graph.model.basic_RVs):
        if graph.find_dependencies(node.outputs[0]) and isinstance(
            get_op(node.outputs[0]), INTERPRETED_OPS
        ):
            values[node.outputs[0]] = _interpret_node(node, [get_value(x) for x in node.inputs])
    return get_value(output)


def _interpret_node(node: Apply, arguments: list[np.ndarray]) -> np.ndarray:
    op = get_op(node.outputs[0])
    match op:
        case DimShuffle():
            transposed = arguments[0].transpose([*op.drop, *op.shuffle])
            return np.expand_dims(transposed[(0,) * len(op.drop)], op.augment)
        case Alloc():
            return np.broadcast_to(arguments[0], [int(length) for length in arguments[1:]])
        case Join():
            return np.concatenate(arguments, axis=op.axis)
        case Sum():
            return _add_terms(arguments[0], op.axis)
        case LogSumExp():
            return np.where((arguments[0] == -np.inf).all(axis=op.axis), -np.inf, np.nan)
        case ViewOp() | CheckAndRaise() | ps.Identity():
            return arguments[0]
    operands = np.stack(np.broadcast_arrays(*arguments))
    match op:
        case ps.Switch():
            condition, first, second = operands
            is_unknown = np.isnan(condition) & (first != second)
            return np.where(is_unknown, np.nan, np.where(condition != 0, first, second))
        case ps.AND() | ps.OR():
            absorbing = float(isinstance(op, ps.OR))
            is_boolean = node.outputs[0].dtype == "bool"
            return np.where(is_boolean & (operands == absorbing).any(axis=0), absorbing, np.nan)
        case ps.Add():
            return _add_terms(operands, 0)
        case ps.Sub():
            return _add_terms(np.stack([operands[0], -operands[1]]), 0)
        case ps.Mul() if node.outputs[0].dtype == "bool":
            return np.where((operands == 0).any(axis=0), 0, np.nan)
        case ps.Mul():
            return operands.prod(axis=0)
    return np.where((operands == -np.inf).all(axis=0), -np.inf, np.nan)


def _add_terms(terms: np.ndarray, axis: int | tuple[int, ...] | None) -> np.ndarray:
    return np.where((terms == -np.inf).any(axis=axis), -np.inf, terms.sum(axis=axis))
