"""The work of one node at one point of a batch, in nominal nanoseconds of one core.

It depends only on the op and the shapes, so a prediction is the same on any machine.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import Elemwise

# The nominal seconds of one unit of work.
OPERATION_COST = 1.5e-9
# For each element of the result. A view is free, and an op that is not listed costs 1.
ELEMENT_WORK = {
    **dict.fromkeys(["DimShuffle", "Second", "Alloc", "Subtensor", "Reshape", "Check"], 0),
    **dict.fromkeys(["Exp", "Expm1", "Log", "Sigmoid", "Switch", "CumOp"], 2),
    **dict.fromkeys(["Log1p", "Tanh", "Pow"], 3),
    **dict.fromkeys(["Softplus", "Log1mexp", "GammaLn"], 7),
    **dict.fromkeys(["Sin", "Cos", "Tan", "ArcTan", "Erf", "Erfc", "Erfcx", "Psi"], 15),
    **dict.fromkeys(["GammaInc", "GammaIncC", "BetaInc", "Iv", "Ive", "Kve", "Hyp2F1"], 200),
}
# For each element of a scalar op that has no ufunc, and so is called from Python.
PYTHON_SCALAR_WORK = 500
# Multiply-adds for each nanosecond, in a matrix product and in a LAPACK factorization.
PRODUCT_RATE, FACTORIZATION_RATE = 8, 4
# One call of an op's `perform`, including the interpreter's conversions.
PERFORM_CALL_WORK = 20_000
# `pm.ode` integrates the states and their sensitivities by LSODA, through a Python callback.
# It takes about 100 calls of 20 µs, and a few more for each output time.
ODE_SOLVE_WORK, ODE_OUTPUT_WORK = 2_000_000, 50_000


def estimate_kernel_work(node: Apply, name: str, values: Sequence[Any], output_size: int) -> int:
    """The work of a batched kernel, given the node's inputs at one point."""
    if name in ELEMENT_WORK:
        return ELEMENT_WORK[name] * output_size
    if isinstance(node.op, Elemwise):
        is_ufunc = hasattr(node.op.scalar_op, "nfunc_spec") or name == "Clip"
        return output_size * (1 if is_ufunc else PYTHON_SCALAR_WORK)
    if name == "Dot":
        return output_size * (1 + values[0].shape[-1] // PRODUCT_RATE)
    if name == "SolveTriangular":
        return output_size * (20 + values[0].shape[-1] // 2)
    if name in ("Cholesky", "MatrixInverse", "Solve", "Det"):
        # An inverse takes six times the arithmetic of a Cholesky factor's n³ / 6.
        order = values[0].shape[-1] // (6 if name == "Cholesky" else 1)
        return values[0].size * (3 + order // FACTORIZATION_RATE)
    return max(output_size, np.size(values[0]) if name.startswith("Reduce") else 0)


def estimate_perform_work(node: Apply, values: Sequence[Any]) -> int:
    """The work of an op with no batched kernel. That of a user's op is a lower bound."""
    module = type(getattr(node.op, "core_op", node.op)).__module__
    if module.startswith("pymc.ode"):
        return ODE_SOLVE_WORK + ODE_OUTPUT_WORK * node.op.n_times
    size = sum(x.size for x in values if isinstance(x, np.ndarray))
    order = max(np.shape(values[0]), default=1) if ".linalg" in module else 1
    return PERFORM_CALL_WORK + size * order
