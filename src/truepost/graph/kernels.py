"""NumPy kernels for PyTensor ops, on arrays with a leading batch axis.

Every input has that axis, of length one if it is constant over the batch. A kernel does not
raise at an invalid point: it returns nan there.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import scipy
from pytensor import config
from pytensor.graph.basic import Apply
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import unflatten_index_variables
from pytensor.tensor.utils import import_func_from_string

from truepost.core.types import Array
from truepost.errors import NoExactPosterior
from truepost.graph.capabilities import GENERIC, can_overflow, get_op_name
from truepost.numerics import elementary

type KernelFunction = Callable[..., Array | list[Array]]

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Pow": elementary.power,
    "Switch": np.where,
    "Clip": lambda x, low, high: _clip_elements(x, low, high),
    "Second": lambda like, x: np.broadcast_to(x, np.broadcast_shapes(like.shape, x.shape)),
    "Identity": lambda x: x,
    "Reciprocal": lambda x: 1 / x,
}
TRANSCENDENTAL = {
    "Exp": elementary.exp,
    "Expm1": elementary.expm1,
    "Log": elementary.log,
    "Log1p": elementary.log1p,
    "Tanh": elementary.tanh,
    "Sigmoid": elementary.sigmoid,
    "Softplus": elementary.softplus,
    "Log1mexp": elementary.log1mexp,
    "GammaLn": elementary.gammaln,
}
# Ops with any number of inputs that broadcast against each other.
ARITHMETIC = {"Add": np.add, "Mul": np.multiply, "Sub": np.subtract, "TrueDiv": np.divide}
REDUCTIONS: dict[str, np.ufunc] = {
    "ReduceAdd": np.add,
    "ReduceMul": np.multiply,
    "ReduceAND": np.logical_and,
    "ReduceOR": np.logical_or,
    "ReduceMaximum": np.maximum,
    "ReduceMinimum": np.minimum,
}
# Ops that only rearrange elements, with the number of leading inputs that hold the elements.
REARRANGING_OPS = {
    **dict.fromkeys(["Subtensor", "AdvancedSubtensor", "Reshape", "ExtractDiag", "Split"], 1),
    **dict.fromkeys(["Repeat", "Alloc"], 1),
    **dict.fromkeys(["SetSubtensor"], 2),
    **dict.fromkeys(["Join", "MakeVector"], None),
}
# Ops that are linear in each of their first two inputs. Unit vectors give their matrix.
BILINEAR_OPS = {
    "SparseDot",
    "StructuredDot",
    "Convolve1d",
    "BlockwiseConvolve1d",
    "BlockwiseConvolve2d",
}
# Finding the matrix of a linear op takes one call for each input element.
MAX_PROBED_SIZE = 20_000
# Up to these sizes, a Python loop over one axis is faster than NumPy's reduction and LAPACK.
MAX_UNROLLED_REDUCTION, MAX_UNROLLED_CHOLESKY, MAX_UNROLLED_SOLVE = 6, 12, 40
# With a last axis up to this length, such as a mixture's components, the batch axis is contiguous.
MAX_SHORT_AXIS = 8


def widen_dtype(value: Any) -> Any:
    """Numbers as float64 or int64. PyTensor stores small constants in narrow types."""
    if not isinstance(value, np.ndarray | np.generic | int | float):
        return value
    value = np.asarray(value)
    if value.dtype == np.uint64 and value.max(initial=0) > np.iinfo(np.int64).max:
        raise NoExactPosterior("uint64 values above the range of int64 are not implemented.")
    wide_dtype = {"f": np.float64, "i": np.int64, "u": np.int64}.get(value.dtype.kind)
    return value if wide_dtype is None else value.astype(wide_dtype, copy=False)


def broadcast_batch(x: Array, shape: tuple[int, ...]) -> Array:
    """A batch of arrays, each broadcast to a shape."""
    padded = x.reshape(len(x), *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:])
    return np.broadcast_to(padded, (len(x), *shape))


def perform_node(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """The op's own Python implementation, at one point."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    if isinstance(node.op, Blockwise) and not hasattr(node.tag, "gufunc"):
        # By default, the first call would compile the core op to C.
        with config.change_flags(cxx=""):
            node.op.prepare_node(node, None, None, "py")
    node.op.perform(node, copy.deepcopy(inputs) if node.op.destroy_map else list(inputs), storage)
    return [widen_dtype(entry[0]) for entry in storage]


def perform_with_declared_dtypes(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    """`perform_node`, with integers in their declared dtypes, to overflow as in PyTensor."""
    narrowed = [
        value.astype(x.dtype) if can_overflow(x) and isinstance(value, np.ndarray) else value
        for x, value in zip(node.inputs, inputs, strict=True)
    ]
    results = perform_node(node, narrowed)
    for x, value in zip(node.outputs, results, strict=True):
        # `CumOp.perform` returns int64 whatever its output type.
        if isinstance(value, np.ndarray) and value.dtype.kind == "i":
            _require_no_overflow(node, value, x.dtype)
    return results


def _require_no_overflow(node: Apply, value: Array, dtype: Any) -> None:
    """Whether an integer wraps around in a compiled graph depends on the rewrites applied."""
    if np.any(value.astype(dtype) != value):
        raise NoExactPosterior(f"The result of {node.op} overflows its dtype, {dtype}.")


def compute_source_indices(node: Apply, values: Sequence[Any]) -> list[Array]:
    """For REARRANGING_OPS: each output element's index in the concatenated flat inputs."""
    data_inputs = values[: REARRANGING_OPS[get_op_name(node)]]
    ends = np.cumsum([np.size(value) for value in data_inputs])
    flat_indices = [
        np.arange(end - np.size(value), end).reshape(np.shape(value))
        for value, end in zip(data_inputs, ends, strict=True)
    ]
    match get_op_name(node):
        case "MakeVector":
            return [np.array(flat_indices)]
        case "Join":
            return [np.concatenate(flat_indices, axis=node.op.axis)]
    return perform_node(node, [*flat_indices, *values[len(data_inputs) :]])


def build_scatter_matrix(node: Apply, values: Sequence[Any]) -> Any:
    """For `x[index].inc(y)`: the sparse matrix that takes the elements of y to those of x."""
    x, y, *index = values
    flat_indices = np.arange(x.size).reshape(x.shape)
    targets = flat_indices[tuple(unflatten_index_variables(index, node.op.idx_list))]
    sources = np.broadcast_to(np.arange(y.size).reshape(y.shape), np.shape(targets))
    entries = (np.ones(sources.size), (np.ravel(targets), sources.ravel()))
    return scipy.sparse.csr_array(entries, shape=(x.size, y.size))


def find_linear_operator(
    node: Apply, values: Sequence[Any], varying: Sequence[bool]
) -> tuple[Any, tuple[int, ...]] | None:
    """For a node that is linear in its one varying input: its sparse matrix, and its shape."""
    if get_op_name(node) not in BILINEAR_OPS or sum(varying) != 1 or not any(varying[:2]):
        return None
    input_index = varying.index(True)
    x, columns = values[input_index], []
    if not isinstance(x, np.ndarray) or x.size > MAX_PROBED_SIZE:
        return None
    for entry in range(x.size):
        unit = np.eye(1, x.size, entry).reshape(x.shape)
        [image] = perform_node(node, [*values[:input_index], unit, *values[input_index + 1 :]])
        columns.append(scipy.sparse.csr_array(image.reshape(1, -1)))
    return scipy.sparse.vstack(columns).T.tocsr(), image.shape


def _apply_matrix(matrix: Any, input_index: int, shape: tuple[int, ...], *inputs: Array) -> Array:
    x = inputs[input_index]
    return (matrix @ x.reshape(len(x), -1).T).T.reshape(len(x), *shape)


def _select_branches(condition: Array, *branches: Array) -> list[Array]:
    pairs = zip(branches[: len(branches) // 2], branches[len(branches) // 2 :], strict=True)
    return [np.where(broadcast_batch(condition, a.shape[1:]), a, b) for a, b in pairs]


def get_reduced_axes(node: Apply) -> tuple[int, ...]:
    ndim, axes = node.inputs[0].ndim, node.op.axis
    return tuple(range(ndim)) if axes is None or not ndim else tuple(a % ndim for a in axes)


def shuffle_axes(op: Any, x: Array, *, before: int = 0) -> Array:
    """Apply a DimShuffle, skipping `before` leading axes and any trailing axes."""
    axes = [before + axis for axis in (*op.shuffle, *op.drop)]
    x = x.transpose(*range(before), *axes, *range(before + len(axes), x.ndim))
    x = x.squeeze(tuple(range(before + len(op.shuffle), before + len(axes))))
    return np.expand_dims(x, tuple(before + axis for axis in op.augment))


def build_kernel(
    node: Apply, values: Sequence[Any], varying: Sequence[bool]
) -> KernelFunction | None:
    """A node's kernel or None, given its inputs at one point and which of them vary."""
    op, name = node.op, get_op_name(node)
    if isinstance(op, Elemwise):
        return _build_elementwise_kernel(node, name, values)
    if name in REDUCTIONS:
        return _build_reduction_kernel(node)
    if name == "DimShuffle":
        return _build_shuffle_kernel(op)
    if name == "Check":
        return _apply_check
    if name in MATRIX_KERNELS:
        return partial(MATRIX_KERNELS[name], getattr(op, "core_op", op))
    if (matrix := find_linear_operator(node, values, varying)) is not None:
        return partial(_apply_matrix, matrix[0], varying.index(True), matrix[1])
    if name == "IfElse":
        shapes = [np.shape(x) for x in values[1:]]
        if shapes[: op.n_outs] != shapes[op.n_outs :]:
            raise NoExactPosterior(f"The branches of {op} have different shapes.")
        return _select_branches
    if name == "Argmax":
        return partial(_compute_argmax, [axis + 1 for axis in get_reduced_axes(node)])
    if name == "CumOp":
        accumulate = np.cumsum if op.mode == "add" else np.cumprod
        return partial(accumulate, axis=op.axis % node.inputs[0].ndim + 1)
    if not any(varying):
        return None
    if name in REARRANGING_OPS and not any(varying[REARRANGING_OPS[name] or len(varying) :]):
        return _build_rearranging_kernel(node, name, values)
    if name == "IncSubtensor" and not any(varying[2:]):
        scatter, shape = build_scatter_matrix(node, values), values[0].shape
        return lambda x, y, *_: x + (scatter @ y.reshape(len(y), -1).T).T.reshape(-1, *shape)
    if name in ("Subtensor", "AdvancedSubtensor") and is_leading_integer_index(op, values):
        return _index_leading_axes
    return None


def is_leading_integer_index(op: Any, values: Sequence[Any]) -> bool:
    """Whether an indexing operation has only integer indices, on its leading axes."""
    is_integer = all(np.asarray(index).dtype.kind == "i" for index in values[1:])
    return is_integer and tuple(op.idx_list) == tuple(range(len(values) - 1))


def _build_shuffle_kernel(op: Any) -> KernelFunction:
    order = (0, *[axis + 1 for axis in (*op.shuffle, *op.drop)])
    kept = [None if axis == "x" else slice(None) for axis in op.new_order]
    index = (slice(None), *kept, *[0] * len(op.drop))
    return lambda x: x.transpose(order)[index]


def _build_rearranging_kernel(node: Apply, name: str, values: Sequence[Any]) -> KernelFunction:
    """A view or a block copy where one suffices, and otherwise a gather."""
    source_indices = compute_source_indices(node, values)
    shape = source_indices[0].shape
    if name == "Alloc":
        return lambda x, *_: broadcast_batch(x, shape)
    if name == "Reshape":
        return lambda x, *_: x.reshape(len(x), *shape)
    if name == "Subtensor":
        index = (slice(None), *unflatten_index_variables(values[1:], node.op.idx_list))
        index = tuple(i if isinstance(i, slice) else int(i) for i in index)
        return lambda x, *_: x[index]
    if name == "Join":
        return partial(_join_arrays, node.op.axis % len(shape) + 1)
    if name == "SetSubtensor":
        sources = source_indices[0].ravel() - values[0].size
        return partial(_set_elements, np.flatnonzero(sources >= 0), sources[sources >= 0])
    return partial(_gather_elements, REARRANGING_OPS[name], source_indices)


def _join_arrays(axis: int, *inputs: Array) -> Array:
    n = max(map(len, inputs))
    return np.concatenate([np.broadcast_to(x, (n, *x.shape[1:])) for x in inputs], axis=axis)


def _set_elements(targets: Array, sources: Array, x: Array, y: Array, *_: Array) -> Array:
    result = np.empty((max(len(x), len(y)), x[0].size), np.result_type(x, y))
    result[:] = x.reshape(len(x), -1)
    result[:, targets] = y.reshape(len(y), -1)[:, sources]
    return result.reshape(len(result), *x.shape[1:])


def _clip_elements(x: Array, low: Array, high: Array) -> Array:
    """Unlike NumPy, PyTensor ignores a nan bound, and applies `low` first if they cross."""
    if np.all(low <= high):
        return np.clip(x, low, high)
    return np.where(x < low, low, np.where(x > high, high, x))


def _build_arithmetic_kernel(function: np.ufunc, values: Sequence[Any]) -> KernelFunction:
    shape = np.broadcast_shapes(*map(np.shape, values))
    if len(values) == 2 and not (len(shape) and 1 < shape[-1] <= MAX_SHORT_AXIS):
        return function
    last_length = shape[-1] if len(shape) and shape[-1] <= MAX_SHORT_AXIS else np.inf

    def kernel(result: Array, *others: Array) -> Array:
        for x in others:
            # NumPy's inner loop runs along the contiguous axis, which should be a long one.
            is_batch_longer = len(result) > last_length or len(x) > last_length
            result = function(result, x, order="F" if is_batch_longer else "K")
        return result

    return kernel


def _build_elementwise_kernel(
    node: Apply, name: str, values: Sequence[Any]
) -> KernelFunction | None:
    if len(node.outputs) > 1:
        return None
    scalar_op, declared = node.op.scalar_op, np.dtype(node.outputs[0].dtype)
    dtype = {"f": np.float64, "i": np.int64, "u": np.int64}.get(declared.kind, declared)
    if name == "Cast":
        return lambda x: x.astype(declared).astype(dtype, copy=False)
    spec = getattr(scalar_op, "nfunc_spec", None)
    function = ELEMENTWISE.get(name) or TRANSCENDENTAL.get(name)
    if name in ARITHMETIC:
        function = _build_arithmetic_kernel(ARITHMETIC[name], values)
    if not function and spec and spec[1] == len(node.inputs):
        function = import_func_from_string(spec[0])
    if function and declared.kind == "f" and all(x.dtype == dtype for x in values):
        return function
    function = function or np.vectorize(scalar_op.impl, otypes=[dtype])
    keeps_inputs = declared.kind == "b" or name in ("Switch", "Second") or name.endswith(GENERIC)
    is_narrow = can_overflow(node.outputs[0])

    def kernel(*inputs: Array) -> Array:
        result = function(*(inputs if keeps_inputs else [np.asarray(x, dtype) for x in inputs]))
        if is_narrow and name == "Invert":
            return widen_dtype(result.astype(declared))
        if is_narrow:
            _require_no_overflow(node, result, declared)
        return result.astype(dtype, copy=False)

    return kernel


def _build_reduction_kernel(node: Apply) -> KernelFunction:
    axes = tuple(axis + 1 for axis in get_reduced_axes(node))
    function = REDUCTIONS[get_op_name(node)]
    leading: Any = (slice(None),) * min(axes, default=0)
    dtype = bool if function in (np.logical_and, np.logical_or) else float

    def kernel(x: Array) -> Array:
        # NumPy is very slow to reduce a short axis, such as a mixture's components.
        if len(axes) == 1 and 1 < x.shape[axes[0]] <= MAX_UNROLLED_REDUCTION and x.dtype == dtype:
            return reduce(function, [x[*leading, i] for i in range(x.shape[axes[0]])])
        if getattr(node.op, "initial", False):
            return function.reduce(
                x, axis=axes, initial=node.op.initial_value(node.outputs[0].dtype)
            )
        return function.reduce(x, axis=axes)

    return kernel


def _compute_argmax(axes: list[int], x: Array) -> Array:
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    return x.reshape(*x.shape[: x.ndim - len(axes)], -1).argmax(axis=-1)


def _apply_check(value: Array, *conditions: Array) -> Array:
    is_valid = reduce(np.logical_and, conditions)
    if is_valid.all():
        return value
    return np.where(is_valid.reshape(-1, *[1] * (value.ndim - 1)), value, -np.inf)


def _gather_elements(count: int | None, source_indices: list[Array], *inputs: Array) -> list[Array]:
    flat = [x.reshape(len(x), -1) for x in inputs[:count]]
    if len(flat) > 1:
        n = max(map(len, flat))
        flat = [np.concatenate([np.broadcast_to(x, (n, x.shape[1])) for x in flat], axis=1)]
    return [flat[0].take(indices, axis=1) for indices in source_indices]


def _index_leading_axes(x: Array, *indices: Array) -> Array:
    ndim = max(index.ndim for index in indices)
    padded = [i.reshape(len(i), *[1] * (ndim - i.ndim), *i.shape[1:]) for i in indices]
    # An index out of range belongs to a point with no mass.
    clipped = [np.clip(i, -size, size - 1) for i, size in zip(padded, x.shape[1:], strict=False)]
    return x[(np.arange(len(x)).reshape(-1, *[1] * (ndim - 1)), *clipped)]


def _map_matrices(function: Callable[[Array], Array], matrices: Array) -> Array:
    """NumPy raises for a full stack if one matrix is invalid, so bisect the stack."""
    try:
        return function(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full(matrices.shape, np.nan)
        return np.concatenate(
            [_map_matrices(function, half) for half in np.array_split(matrices, 2)]
        )


def _compute_cholesky(op: Any, a: Array) -> Array:
    a, size = a if op.lower else a.mT, a.shape[-1]
    if size > MAX_UNROLLED_CHOLESKY:
        factor = _map_matrices(np.linalg.cholesky, a)
    else:
        # An invalid matrix gives nan.
        factor = np.zeros(a.shape)
        for j in range(size):
            update = np.einsum("...ik,...k->...i", factor[..., j:, :j], factor[..., j, :j])
            column = a[..., j:, j] - update
            pivot = column[..., :1]
            factor[..., j:, j] = column / np.sqrt(np.where(pivot > 0, pivot, np.nan))
    return factor if op.lower else factor.mT


def _multiply_matrices(_: Any, a: Array, b: Array) -> Array:
    if len(a) == 1 and a.ndim == 3 and b.shape[-1] == 1:
        return (b[..., 0] @ a[0].T)[..., None]
    if a.shape[-1] == 1:
        return a * b
    return a @ b


def _solve_system(op: Any, a: Array, b: Array) -> Array:
    if op.assume_a != "gen":
        a = np.where(np.tri(a.shape[-1], dtype=bool) == op.lower, a, a.mT)
    inverse = _map_matrices(np.linalg.inv, a)
    if op.assume_a == "pos":
        inverse = np.where(
            np.isnan(_compute_cholesky(op, a)).any((-2, -1), keepdims=True), np.nan, inverse
        )
    return inverse @ b if op.b_ndim == 2 else (inverse @ b[..., None])[..., 0]


def _solve_triangular(op: Any, a: Array, b: Array) -> Array:
    b = b[..., None] if op.b_ndim == 1 else b
    size = a.shape[-1]
    x = np.zeros(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    if x.size and size > MAX_UNROLLED_SOLVE:
        a, b = np.broadcast_to(a, (*x.shape[:-1], size)), np.broadcast_to(b, x.shape)
        for index in np.ndindex(x.shape[:-2]):
            # The transpose of a C-ordered matrix reaches BLAS without a copy.
            x[index] = scipy.linalg.blas.dtrsm(
                1.0, a[index].T, b[index], lower=not op.lower, trans_a=True, diag=op.unit_diagonal
            )
        return x[..., 0] if op.b_ndim == 1 else x
    for i in range(size) if op.lower else reversed(range(size)):
        solved = slice(0, i) if op.lower else slice(i + 1, size)
        x[..., i, :] = b[..., i, :] - np.einsum(
            "...j,...jk->...k", a[..., i, solved], x[..., solved, :]
        )
        if not op.unit_diagonal:
            x[..., i, :] /= a[..., i, i, None]
    return x[..., 0] if op.b_ndim == 1 else x


MATRIX_KERNELS: dict[str, Callable[..., Array]] = {
    "Dot": _multiply_matrices,
    "Cholesky": _compute_cholesky,
    "MatrixInverse": lambda _, a: _map_matrices(np.linalg.inv, a),
    "Det": lambda _, a: np.linalg.det(a),
    "Solve": _solve_system,
    "SolveTriangular": _solve_triangular,
}
