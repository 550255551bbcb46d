"""Find the exponentials in an expression."""

import numpy as np
from pytensor.graph.basic import Variable

from truepost.graph.interpreter import BatchedGraph

EXPONENTIAL_OPS = ("Exp", "Exp2", "Expm1", "Sinh", "Cosh")


def find_exponent_leaves(graph: BatchedGraph, variable: Variable) -> set[Variable]:
    """The leaves on which the exponent of any exponential or power in `variable` depends."""
    steps = graph.plan_steps([variable], graph.leaves[variable])
    exponents = [step.inputs[-1] for step in steps if step.name in (*EXPONENTIAL_OPS, "Pow")]
    return {leaf for exponent in exponents for leaf in graph.leaves[exponent]}


def match_exponent(graph: BatchedGraph, variable: Variable) -> Variable | None:
    """The x for which `variable` is exp(x). For c**t with a constant c > 0, that is t log c."""
    if inputs := graph.match_inputs(variable, "Exp"):
        return inputs[0]
    if inputs := graph.match_inputs(variable, "Exp2"):
        return graph.apply_function(lambda t: t * np.log(2), inputs[0])
    match graph.match_inputs(variable, "Pow"):
        case [c, t] if not graph.leaves[c] and np.all(graph.base_values[c] > 0):
            log_base = np.log(graph.base_values[c].astype(float))
            return graph.apply_function(lambda t: t * log_base, t)
    return None
