"""Recognize the ops that run a user's Python code."""

from pymc.ode import DifferentialEquation
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.op import HasInnerGraph, Op

_LIBRARIES = ("pytensor", "pymc", "truepost")


def is_python_op(op: Op) -> bool:
    """Whether `op` may run a user's Python code, which may be slow and not thread-safe."""
    op = getattr(op, "core_op", op)
    if isinstance(op, HasInnerGraph):
        return any(is_python_op(node.op) for node in op.fgraph.apply_nodes)
    is_library_op = type(op).__module__.partition(".")[0] in _LIBRARIES
    return isinstance(op, FromFunctionOp | DifferentialEquation) or not is_library_op
