"""The constraints that a variable with no observed descendants places on its parents.

Its density integrates to one where its parameters are valid, and to zero elsewhere.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from truepost.derive.symbolic import elementwise
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.linear_combination import LinearCombination
from truepost.graph import kernels
from truepost.graph.interpreter import BatchedGraph, Step
from truepost.graph.model_graph import ParameterizedGraph

# Outside these intervals of its first input, an op returns nan.
DOMAINS = {
    **dict.fromkeys(["Log", "Log2", "Log10", "Sqrt", "Pow"], (0.0, np.inf)),
    **dict.fromkeys(["ArcSin", "ArcCos", "ArcTanh", "Erfinv"], (-1.0, 1.0)),
    **dict.fromkeys(["Log1mexp", "NdtriExp"], (-np.inf, 0.0)),
    "Log1p": (-1.0, np.inf),
    "ArcCosh": (1.0, np.inf),
    "Erfcinv": (0.0, 2.0),
}
# Ops whose output has a nan wherever an input has one.
PROPAGATING_OPS = {*elementwise.ANALYTIC, "Neg", "Abs", "DimShuffle", "Dot", "ReduceAdd"} - {"Pow"}
# Ops that return a number almost everywhere. Any op in neither table is assumed to return nan.
TOTAL_OPS = {
    *elementwise.FINITE_ON_REALS,
    *kernels.REARRANGING_OPS,
    *kernels.BILINEAR_OPS,
    *kernels.REDUCTIONS,
    *kernels.MATRIX_KERNELS.keys() - {"Cholesky"},
    *["Neg", "Abs", "Sign", "TrueDiv", "Reciprocal", "IntDiv", "Mod", "Maximum", "Minimum", "Clip"],
    *["Floor", "Ceil", "Trunc", "RoundHalfToEven", "Cast", "Switch", "IfElse", "Second"],
    *["Exp2", "Tan", "Sinh", "Cosh", "ArcTan", "ArcTan2", "ArcSinh", "Erfcx", "GammaLn"],
    *["DimShuffle", "IncSubtensor", "CumOp", "SortOp"],
}


def build_parameter_barriers(
    parameterized: ParameterizedGraph,
    algebra: Algebra,
    rv: Variable,
    parameters: Sequence[Variable],
) -> list[Variable]:
    """Log density terms that are 0 where the parameters of `rv` are valid, and -inf elsewhere.

    Conditions that the algebra proves are omitted, so they do not prevent a closed form.
    """
    return [
        parameterized.graph.apply_function(
            lambda is_valid: pt.switch(is_valid, 0.0, -np.inf), condition
        )
        for condition in _iterate_conditions(parameterized, algebra, rv, parameters)
        if not elementwise.is_constant_equal(algebra.to_symbolic(condition), 1)
    ]


def _iterate_conditions(
    parameterized: ParameterizedGraph,
    algebra: Algebra,
    rv: Variable,
    parameters: Sequence[Variable],
) -> Iterator[Variable]:
    """PyMC's own parameter checks, and a test for nan on each parameter that could be one."""
    graph = parameterized.graph
    for step in graph.plan_steps([parameterized.terms[rv]], [parameterized.latents[rv].leaf]):
        if step.name == "Check":
            yield from step.inputs[1:]
    for parameter in parameters:
        steps = graph.plan_steps([parameter], graph.leaves[parameter])
        for step in steps:
            if _can_return_nan(algebra, step):
                yield from _build_nan_conditions(graph, step, steps, parameter)


def _build_nan_conditions(
    graph: BatchedGraph, source: Step, steps: list[Step], parameter: Variable
) -> list[Variable]:
    """Conditions that no nan from `source` reaches `parameter`, which `steps` compute."""
    affected = set(source.node.outputs)
    for step in steps:
        if not affected.isdisjoint(step.inputs):
            if step.name not in PROPAGATING_OPS:
                return [graph.apply_function(lambda x: ~pt.isnan(x), parameter)]
            affected.update(step.node.outputs)
    if source.name not in DOMAINS or source.name == "Pow":
        return [graph.apply_function(lambda x: ~pt.isnan(x), x) for x in source.node.outputs]
    # A comparison can become a bound of a variable, which quadrature handles exactly.
    return [
        graph.apply_function(
            compare, source.inputs[0], graph.add_expression(pt.as_tensor(np.float64(bound)))
        )
        for compare, bound in zip((pt.ge, pt.le), DOMAINS[source.name], strict=True)
        if np.isfinite(bound)
    ]


def _can_return_nan(algebra: Algebra, step: Step) -> bool:
    if step.name in TOTAL_OPS or algebra.graph.base_values[step.node.outputs[0]].dtype.kind in "bi":
        return False
    if step.name not in DOMAINS:
        return True
    if step.name == "Pow":
        exponent = algebra.to_symbolic(step.inputs[1])
        if not isinstance(exponent, LinearCombination) and not np.any(exponent % 1):
            return False
    low, high = linear.compute_bounds(algebra.basis, algebra.to_combination(step.inputs[0]))
    return not np.all((low >= DOMAINS[step.name][0]) & (high <= DOMAINS[step.name][1]))
