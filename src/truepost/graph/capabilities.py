"""The ops, op properties and dtypes that the kernels and the rewrite rules implement.

Both dispatch on `get_op_name(node)`. A node that they do not implement exactly gets a name that
matches no rule, and is evaluated by the op's own `perform`.
"""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.exceptions import ShapeError

from truepost.errors import NoExactPosterior

# The suffix on the name of a node that no kernel or rewrite rule may handle.
GENERIC = ":generic"
ANY_VALUE = None
_REDUCTION = dict.fromkeys(
    [
        "scalar_op",
        "axis",
        "dtype",
        "acc_dtype",
        "upcast_discrete_output",
        "no_zeros_in_input",
        "initial",
    ]
)
_SUBTENSOR = dict.fromkeys(
    ["idx_list", "inplace", "set_instead_of_inc", "destroyhandler_tolerate_aliased"]
)
_SOLVE = dict.fromkeys(["lower", "b_ndim", "overwrite_a", "overwrite_b"])
_MATRIX_PROPERTIES: dict[str, dict[str, Any]] = {
    "Dot": {},
    "Det": {},
    "MatrixInverse": {},
    "Cholesky": dict.fromkeys(["lower", "overwrite_a"]),
    "Solve": _SOLVE | {"assume_a": ("gen", "sym", "her", "pos")},
    "SolveTriangular": _SOLVE | {"unit_diagonal": ANY_VALUE},
}
_BILINEAR_PROPERTIES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("SparseDot", "StructuredDot", "Convolve1d", "BlockwiseConvolve1d")},
    "BlockwiseConvolve2d": {"method": ANY_VALUE},
}
# For each name, every entry of the op's `__props__`, with the values that are implemented.
IMPLEMENTED_PROPERTIES: dict[str, dict[str, Container[Any] | None]] = {
    **_MATRIX_PROPERTIES,
    **_BILINEAR_PROPERTIES,
    **{f"Reduce{x}": _REDUCTION for x in ("Add", "Mul", "AND", "OR", "Maximum", "Minimum")},
    **{name: {"axis": ANY_VALUE} for name in ("Argmax", "Join", "Repeat")},
    **{name: {} for name in ("Alloc", "Shape", "SpecifyShape", "DeepCopyOp")},
    **{name: {} for name in ("ScalarFromTensor", "TensorFromScalar")},
    "Subtensor": {"idx_list": ANY_VALUE},
    "AdvancedSubtensor": {"idx_list": ANY_VALUE},
    "SetSubtensor": _SUBTENSOR | {"ignore_duplicates": ANY_VALUE},
    "IncSubtensor": _SUBTENSOR | {"ignore_duplicates": (False,)},
    "Check": dict.fromkeys(["msg", "exc_type", "can_be_replaced_by_ninf"]),
    "CumOp": {"axis": ANY_VALUE, "mode": ("add", "mul")},
    "DimShuffle": dict.fromkeys(["input_ndim", "new_order"]),
    "ExtractDiag": dict.fromkeys(["offset", "axis1", "axis2", "view"]),
    "IfElse": dict.fromkeys(["as_view", "n_outs"]),
    "MakeVector": {"dtype": ANY_VALUE},
    "Reshape": {"ndim": ANY_VALUE},
    "Shape_i": {"i": ANY_VALUE},
    "Split": dict.fromkeys(["len_splits", "axis"]),
}
_ELEMWISE_PROPERTIES = dict.fromkeys(["scalar_op", "inplace_pattern"])
_BLOCKWISE_PROPERTIES = dict.fromkeys(["core_op", "signature"])
# Ops whose kernels accumulate in float64 or int64, and so cannot reproduce integer overflow.
_ACCUMULATING = {"ReduceAdd", "ReduceMul", "CumOp", "Dot"}
_FLOAT_ONLY = {"IncSubtensor", *_BILINEAR_PROPERTIES}


def get_op_name(node: Apply) -> str:
    """The dispatch name of a node: that of its scalar op, its core op or its op.

    Raises:
        NoExactPosterior: An op that has a kernel has a property that is not listed here.
    """
    op, name = node.op, get_base_name(node)
    parts = (op, getattr(op, "core_op", op), getattr(op, "scalar_op", op))
    if not all(map(is_library_op, parts)):
        return name + GENERIC
    if isinstance(op, Elemwise):
        # Composite scalar ops hold an inner graph, and may have several outputs.
        scalar_properties = set(getattr(op.scalar_op, "__props__", ())) - {"o_type"}
        is_implemented = _has_implemented_values(op, _ELEMWISE_PROPERTIES) and not scalar_properties
    elif name in IMPLEMENTED_PROPERTIES and not hasattr(node.outputs[0].type, "dims"):
        is_implemented = _has_implemented_values(parts[1], IMPLEMENTED_PROPERTIES[name])
        if isinstance(op, Blockwise):
            is_implemented &= _has_implemented_values(op, _BLOCKWISE_PROPERTIES)
    else:
        return name
    return name if is_implemented and _has_implemented_dtypes(node, name) else name + GENERIC


def is_library_op(op: Any) -> bool:
    """Whether PyTensor or PyMC defines the op. A user's op may reuse any class name."""
    return type(op).__module__.startswith(("pytensor.", "pymc."))


def can_overflow(variable: Variable) -> bool:
    """Whether an integer variable's dtype wraps around where int64 does not."""
    return _get_kind(variable) in ("i", "u") and variable.type.dtype != "int64"


def has_variable_shape(node: Apply, values: Sequence[Any], varying: Sequence[bool]) -> bool:
    """Whether an output's shape may depend on the values of the inputs marked as `varying`.

    A user's op with no `infer_shape` is assumed to have a fixed shape. The interpreter checks
    that assumption at every evaluation.
    """
    shapes = [
        tuple(map(pt.as_tensor, np.shape(value))) if hasattr(x.type, "ndim") else None
        for x, value in zip(node.inputs, values, strict=True)
    ]
    try:
        inferred = node.op.infer_shape(node, shapes)
    except AttributeError, NotImplementedError, ShapeError, TypeError:
        is_builtin = type(node.op).__module__.startswith("pytensor.tensor.")
        return is_builtin and any(None in getattr(x.type, "shape", ()) for x in node.outputs)
    lengths = [n for shape in inferred for n in shape or () if isinstance(n, Variable)]
    sources = {
        *node.outputs,
        *[x for x, is_varying in zip(node.inputs, varying, strict=True) if is_varying],
    }
    shape_queries = [
        x for x in ancestors(lengths, node.inputs) if x.owner and _is_shape_of(x.owner, node.inputs)
    ]
    return not sources.isdisjoint(ancestors(lengths, [*node.inputs, *shape_queries]))


def _is_shape_of(node: Apply, variables: Sequence[Variable]) -> bool:
    return type(node.op).__name__ in ("Shape", "Shape_i") and node.inputs[0] in variables


def get_base_name(node: Apply) -> str:
    op = node.op
    if isinstance(op, Elemwise):
        return type(op.scalar_op).__name__
    if isinstance(op, Blockwise):
        name = type(op.core_op).__name__
        return name if name in _MATRIX_PROPERTIES else f"Blockwise{name}"
    if isinstance(op, CAReduce):
        return f"Reduce{type(op.scalar_op).__name__.removeprefix('Scalar')}"
    if hasattr(op, "set_instead_of_inc"):
        return "SetSubtensor" if op.set_instead_of_inc else "IncSubtensor"
    if type(op).__name__ == "Dot" and type(op).__module__.startswith("pytensor.sparse"):
        return "SparseDot"
    return "Check" if isinstance(op, CheckParameterValue) else type(op).__name__


def _has_implemented_values(op: Any, implemented: dict[str, Any]) -> bool:
    properties = getattr(op, "__props__", ())
    if unknown := set(properties) - implemented.keys():
        raise NoExactPosterior(
            f"The op {type(op).__name__} has properties that are not implemented: "
            f"{', '.join(sorted(unknown))}."
        )
    return all(implemented[x] is ANY_VALUE or getattr(op, x) in implemented[x] for x in properties)


def _get_kind(variable: Variable) -> str | None:
    dtype = getattr(variable.type, "dtype", None)
    return None if dtype is None else np.dtype(dtype).kind


def _has_implemented_dtypes(node: Apply, name: str) -> bool:
    input_kinds, output = [_get_kind(x) for x in node.inputs], node.outputs[0]
    kind = _get_kind(output)
    if name in ("Shape", "Shape_i", "IfElse"):
        return True
    if "c" in (*input_kinds, kind):
        return False
    if name in ("ReduceAND", "ReduceOR"):
        return kind == "b"
    if name in _ACCUMULATING:
        dtypes = {np.dtype(x) for x in (output.dtype, getattr(node.op, "acc_dtype", None)) if x}
        is_integer = dtypes == {np.dtype("int64")} and "f" not in input_kinds
        return is_integer or all(dtype.kind == "f" for dtype in dtypes)
    if name == "SetSubtensor":
        return kind == "f" or np.can_cast(node.inputs[1].dtype, output.dtype)
    return kind == "f" or name not in _FLOAT_ONLY
