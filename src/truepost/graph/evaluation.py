"""Evaluate a graph one point at a time with each op's own Python implementation.

It is the reference for verification, so it must not import the batched interpreter or its kernels.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.utils import CheckParameterValue
from pytensor import config
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.graph.utils import MethodNotDefined
from pytensor.scalar import Add, Cast, Identity, Second, Softplus, Switch
from pytensor.tensor import TensorType
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type import DenseTensorType

from truepost.core.types import Array
from truepost.graph.lowering import lower_graph

# Values that override those of a graph's variables, as in `pytensor.function`.
type Givens = Mapping[Variable, Any]
type NodeFunction = Callable[..., Sequence[Any]]

NARROW_FLOATS = ("float16", "float32")
# Enough evaluations with perturbed operands to find the rounding error within a small factor.
PERTURBATION_SEEDS = range(6)
# A larger float is often an integer only because its fraction was rounded away.
MAX_EXACT_INTEGER = 2.0**40
# Each entry keeps a model's graph alive, and one model has few ops that need compiling.
MAX_COMPILED_NODES = 32


def evaluate(outputs: Sequence[Variable], givens: Givens) -> list[Any]:
    """Evaluate a graph once, op by op, compiling only ops that have no `perform`."""
    values = dict(givens)
    for node in toposort(outputs, blockers=list(givens)):
        evaluate_node(node, values)
    return [get_value(output, values) for output in outputs]


# Both branches of a switch are computed, and the unused one often overflows.
@np.errstate(all="ignore")
def evaluate_node(node: Apply, values: dict[Variable, Any]) -> None:
    """Store the values of the node's outputs in `values`."""
    operands = [get_value(x, values) for x in node.inputs]
    results = _apply_op(node, partial(_perform_or_compile, node), *operands)
    values.update(zip(node.outputs, results, strict=True))


def get_value(x: Variable, values: Givens) -> Any:
    """The value of `x` in `values`, or else that of the constant or shared variable."""
    if x in values:
        value = values[x]
    else:
        value = x.data if isinstance(x, Constant) else x.get_value(borrow=True)
    return np.asarray(value) if isinstance(x.type, DenseTensorType) else value


def _apply_op(node: Apply, perform: NodeFunction, *operands: Any) -> Sequence[Any]:
    """The outputs of `node`, from `perform` unless that is wrong or missing for its op."""
    op = node.op
    if isinstance(op, Elemwise):
        if (dtype := np.dtype(node.outputs[0].dtype)).kind == "f":
            # NumPy would use integer arithmetic, in which the reciprocal of 2 is 0.
            operands = tuple(x.astype(dtype) if x.dtype.kind in "biu" else x for x in operands)
        if isinstance(op.scalar_op, Add) and len(operands) > 2:
            # `perform` supports at most 31 terms.
            return [np.asarray(sum(x.astype(dtype) for x in operands), dtype)]
    elif isinstance(op, CAReduce) and operands[0].ndim == 0:
        # NumPy rejects an axis for a scalar, though PyTensor's graphs may name one.
        return [operands[0].astype(node.outputs[0].dtype)]
    elif isinstance(op, AllocEmpty):
        # Uninitialized memory, as in a scan's buffer, would make a digest of the data random.
        return [np.zeros(tuple(map(int, operands)), op.dtype)]
    elif isinstance(op, OpFromGraph):
        # `perform` would call a compiler.
        return evaluate(op.inner_outputs, dict(zip(op.inner_inputs, operands, strict=True)))
    elif isinstance(op, IfElse):
        return operands[1 : 1 + op.n_outs] if operands[0] else operands[1 + op.n_outs :]
    return perform(*operands)


def _perform_or_compile(node: Apply, *operands: Any) -> list[Any]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    try:
        node.op.perform(node, list(operands), storage)
    except MethodNotDefined, NotImplementedError:
        if isinstance(node.op, RandomVariable):
            raise  # A distribution without a generator, such as Flat, does not compile either.
        pairs = zip(node.inputs, operands, strict=True)
        return _compile_node(node)(*(value for x, value in pairs if not isinstance(x, Constant)))
    return [cell[0] for cell in storage]


@lru_cache(maxsize=MAX_COMPILED_NODES)
def _compile_node(node: Apply) -> Callable[..., list[Any]]:
    """A function of the node's non-constant inputs, for an op with no Python implementation."""
    inputs = [x if isinstance(x, Constant) else x.type() for x in node.inputs]
    return pytensor.function(
        [x for x in inputs if not isinstance(x, Constant)],
        node.clone_with_new_inputs(inputs).outputs,
        on_unused_input="ignore",
        allow_input_downcast=True,
    )


class PointwiseFunction:
    """`outputs` as a function of `inputs`, in double precision and without compilation.

    Args:
        definitions: Variables to replace, such as each random variable by its value.

    Attributes:
        has_single_precision: Whether a result can carry float32 rounding error.
        call_count: The number of Python-level op calls for each point.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        definitions: Mapping[Variable, Variable],
    ) -> None:
        self._graph = _rebuild_graph(inputs, outputs, definitions, widen=True)
        if any(hasattr(x.type, "dims") for x in ancestors(self._graph[1])):
            lowered = lower_graph(*_rebuild_graph(inputs, outputs, definitions, widen=False))
            self._graph = _rebuild_graph(*lowered, {}, widen=True)
        self._program = _Program(*self._graph)
        self.call_count = len(self._program.varying_steps)
        self.has_single_precision = any(
            _rounds_to_single_precision(node) for node, _ in self._program.varying_steps
        )

    def iterate_evaluations(self, point: Sequence[Array]) -> Iterator[tuple[list[Array], bool]]:
        """Yield the outputs at `point`, and whether operands were perturbed, cheapest first.

        The graph as written comes first, then the graph after PyTensor's stabilizing rewrites,
        which PyMC's densities rely on. Each is followed by evaluations with operands changed in
        their last bits, whose spread measures its rounding error. An output that depends on an
        op that raised is a scalar nan.
        """
        for is_stabilized in (False, True):
            program = self._stabilized_program if is_stabilized else self._program
            yield program.evaluate(point), False
            for seed in PERTURBATION_SEEDS:
                yield program.evaluate(point, perturbation_seed=seed), True

    @cached_property
    def _stabilized_program(self) -> _Program:
        inputs, outputs = _rebuild_graph(*self._graph, {}, widen=False)
        outputs = rewrite_graph(outputs, include=("canonicalize", "stabilize"), clone=False)
        return _Program(*_rebuild_graph(inputs, outputs, {}, widen=True))


class _Failure:
    """The value of a variable whose op raised. Only an `IfElse` can discard it."""


class _Program:
    """The nodes of a graph in topological order, with the constant ones evaluated once."""

    def __init__(self, inputs: list[Variable], outputs: list[Variable]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.steps = [(node, _build_node_function(node)) for node in toposort(outputs)]
        self.roots = {
            x: get_value(x, {})
            for x in ancestors(outputs)
            if isinstance(x, Constant | SharedVariable)
        }
        self.last_reader = {x: node for node, _ in self.steps for x in node.inputs}
        varying, constant_steps, self.varying_steps = set(inputs), [], []
        for node, function in self.steps:
            if varying.isdisjoint(node.inputs):
                constant_steps.append((node, function))
            else:
                varying.update(node.outputs)
                self.varying_steps.append((node, function))
        retained = {x for node, _ in self.varying_steps for x in node.inputs if x not in varying}
        for x in (*retained, *outputs):
            self.last_reader.pop(x, None)
        self.constants = self._run_steps(constant_steps, dict(self.roots), None)

    def evaluate(self, point: Sequence[Array], perturbation_seed: int | None = None) -> list[Array]:
        is_perturbed = perturbation_seed is not None
        values = dict(self.roots if is_perturbed else self.constants)
        for x, value in zip(self.inputs, point, strict=True):
            values[x] = np.asarray(value, x.type.dtype)
        steps = self.steps if is_perturbed else self.varying_steps
        self._run_steps(steps, values, perturbation_seed)
        return [np.asarray(np.nan if values[x] is _Failure else values[x]) for x in self.outputs]

    @np.errstate(all="ignore")
    def _run_steps(
        self, steps: list[tuple[Apply, NodeFunction]], values: dict[Variable, Any], seed: int | None
    ) -> dict[Variable, Any]:
        for node, function in steps:
            operands = [values[x] for x in node.inputs]
            if seed is not None and _has_rounding_error(node):
                operands = [perturb_last_bits(x, seed) for x in operands]
            values.update(zip(node.outputs, function(*operands), strict=True))
            for x in node.inputs:
                if self.last_reader.get(x) is node:
                    values.pop(x, None)
        return values


def _build_node_function(node: Apply) -> NodeFunction:
    """The op's Python implementation, as a function from input values to output values."""
    count, scalar_op = len(node.outputs), getattr(node.op, "scalar_op", None)
    # `Elemwise.perform` calls these scalar ops once for each element, which is too slow.
    function: NodeFunction
    if isinstance(scalar_op, Second):
        function = lambda *operands: np.broadcast_arrays(*operands)[1:]  # noqa: E731
    elif isinstance(scalar_op, Softplus):
        function = lambda x: [np.asarray(scalar_op.impl(x.astype(float)))]  # noqa: E731
    else:
        function = partial(_apply_op, node, _wrap_thunk(node))
    # An `IfElse` needs only its condition, and may select a branch that did not fail.
    required_count = 1 if isinstance(node.op, IfElse) else len(node.inputs)

    def call_or_fail(*operands: Any) -> Sequence[Any]:
        for operand in operands[:required_count]:
            if operand is _Failure:
                return [_Failure] * count
        try:
            return function(*operands)
        except Exception:  # A user's op can raise anything at a point far in the tail.
            return [_Failure] * count

    return call_or_fail


def _wrap_thunk(node: Apply) -> NodeFunction:
    """As `perform`, but an op with an inner graph also runs without compilation."""
    storage: dict[Variable, list[Any]] = {x: [None] for x in (*node.inputs, *node.outputs)}
    input_cells, output_cells = ([storage[x] for x in xs] for xs in (node.inputs, node.outputs))
    computed = {x: [True] for x in storage}
    # An op with an inner graph links it to C, even for `impl="py"`, if a compiler is configured.
    with config.change_flags(cxx="") if _has_inner_graph(node) else nullcontext():
        thunk = node.op.make_thunk(node, storage, computed, [], impl="py")
    overwrites_inputs = bool(node.op.destroy_map)

    def call_thunk(*operands: Any) -> list[Any]:
        for cell, operand in zip(input_cells, operands, strict=True):
            cell[0] = copy.deepcopy(operand) if overwrites_inputs else operand
        thunk()
        results = [cell[0] for cell in output_cells]
        for cell in storage.values():
            cell[0] = None
        return results

    return call_thunk


def _has_inner_graph(node: Apply) -> bool:
    return isinstance(getattr(node.op, "core_op", node.op), HasInnerGraph)


def _has_rounding_error(node: Apply) -> bool:
    op = node.op
    if isinstance(op, Elemwise):
        is_selection = isinstance(op.scalar_op, Switch | Second | Cast)
        return node.outputs[0].dtype == "float64" and not is_selection
    is_linear_algebra = type(op).__module__.startswith("pytensor.tensor.linalg")
    return is_linear_algebra or isinstance(op, Blockwise | CAReduce | Dot | HasInnerGraph)


def perturb_last_bits(x: Any, seed: int) -> Any:
    """Change non-integers by a few ulps. Equal values stay equal, so ties and symmetry hold."""
    if not isinstance(x, np.ndarray) or x.dtype != np.float64:
        return x
    multiplier = np.random.default_rng(seed).integers(2**63) | 1
    noise = (x.view(np.int64) * multiplier) >> 61
    is_exact = (x == np.round(x)) & (np.abs(x) < MAX_EXACT_INTEGER)
    return np.where(is_exact, x, x * (1 + np.finfo(float).eps * noise))


def _is_narrow_float(x: Variable) -> bool:
    return isinstance(x.type, TensorType) and x.type.dtype in NARROW_FLOATS


def _rounds_to_single_precision(node: Apply) -> bool:
    op = getattr(node.op, "core_op", node.op)
    inner = ancestors(op.inner_outputs) if isinstance(op, HasInnerGraph) else ()
    return any(_is_narrow_float(x) and x.owner for x in (*node.inputs, *inner))


def _widen_type(x: Variable, widen: bool) -> Any:
    return x.type.clone(dtype="float64") if widen and _is_narrow_float(x) else x.type


def _rebuild_graph(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    definitions: Mapping[Variable, Variable],
    *,
    widen: bool,
) -> tuple[list[Variable], list[Variable]]:
    """Copy a graph, with `definitions` and nested graphs inlined.

    With `widen`, float32 variables become float64. PyTensor stores the constant 3 as int8, and
    would compute its log in float32.
    """
    definitions = dict(definitions)
    copies = {x: _widen_type(x, widen)() for x in inputs}
    pending = list(outputs)
    while pending:
        x = pending[-1]
        if x in copies:
            pending.pop()
        elif x in definitions:
            if definitions[x] in copies:
                copies[x] = copies[definitions[x]]
            else:
                pending.append(definitions[x])
        elif x.owner is None:
            copies[x] = x
            if widen and _is_narrow_float(x):
                copies[x] = _widen_type(x, widen).make_constant(get_value(x, {}).astype(float))
        elif expansion := _expand_node(x.owner):
            definitions = expansion | definitions
        elif missing := [operand for operand in x.owner.inputs if operand not in copies]:
            pending.extend(missing)
        else:
            results = _copy_node(x.owner, [copies[operand] for operand in x.owner.inputs], widen)
            for output, result in zip(x.owner.outputs, results, strict=True):
                if output not in definitions:
                    copies[output] = result
    return [copies[x] for x in inputs], [copies[x] for x in outputs]


def _expand_node(node: Apply) -> dict[Variable, Variable]:
    """Definitions for the outputs of a node that is not to be run itself, or an empty dict."""
    op = node.op
    if isinstance(op, RandomVariable | SymbolicRandomVariable):
        # Only the shape of a draw enters a density, and a flat prior cannot be drawn.
        shapes = [tuple(x.shape) if isinstance(x.type, TensorType) else None for x in node.inputs]
        return {
            x: pt.NoneConst if shape is None else pt.zeros(shape, x.dtype)
            for x, shape in zip(node.outputs, op.infer_shape(node, shapes), strict=True)
        }
    if isinstance(op, OpFromGraph):
        body = op.fgraph.unfreeze()
        pairs = zip([*body.inputs, *node.outputs], [*node.inputs, *body.outputs], strict=True)
        return dict(pairs)
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, Identity):
        return {node.outputs[0]: node.inputs[0]}
    if isinstance(op, CheckParameterValue):
        # The rewrite that PyMC applies when it compiles a log density.
        value, *conditions = node.inputs
        is_valid = conditions[0] if len(conditions) == 1 else pt.all(conditions)
        return {node.outputs[0]: pt.switch(is_valid, value, -np.inf)}
    return {}


def _copy_node(node: Apply, operands: list[Variable], widen: bool) -> list[Variable]:
    op = node.op
    has_inner_graph = _has_inner_graph(node)
    if has_inner_graph:
        # Such an op caches its linked function, and its inner graph fixes the dtypes.
        op = copy.copy(op)
        if isinstance(op, Blockwise):
            op.core_op = copy.copy(op.core_op)
        operands = [
            pt.cast(operand, x.dtype) if _is_narrow_float(x) else operand
            for operand, x in zip(operands, node.inputs, strict=True)
        ]
    if not (has_inner_graph or isinstance(getattr(op, "scalar_op", None), Cast)):
        return Apply(op, operands, [_widen_type(x, widen)() for x in node.outputs]).outputs
    results = Apply(op, operands, [x.type() for x in node.outputs]).outputs
    return [pt.cast(x, "float64") if widen and _is_narrow_float(x) else x for x in results]
