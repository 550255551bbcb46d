"""Evaluate a model's graphs at a point, op by op, with no compilation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.utils import CheckParameterValue
from pymc.ode import DifferentialEquation
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable

from truepost.graph.evaluation import evaluate_node, get_value

# An accidental (n, n) broadcast must not exhaust memory: 160 MB of float64.
MAX_ARRAY_SIZE = 20_000_000
# An interpreted scan step costs about 0.2 ms, and a rule evaluates a graph several times.
MAX_SCAN_STEPS = 500


def is_random_variable(variable: Variable) -> bool:
    """Return whether `variable` is the output of a distribution."""
    return isinstance(get_op(variable), RandomVariable | SymbolicRandomVariable)


def get_op(variable: Variable) -> Any:
    """Return the op that computes `variable`, or its scalar op if that is an Elemwise."""
    op = variable.owner.op if variable.owner else None
    return op.scalar_op if isinstance(op, Elemwise) else op


class Point:
    """Values for a model's random variables, and a cache of the graph values that follow."""

    def __init__(self, values: Mapping[Variable, Any], base: Point | None = None) -> None:
        self._givens = dict(values)
        self._base_cache: dict[Variable, Any] = base._cache if base else {}
        self._cache: dict[Variable, Any] = dict(values)
        # Deriving a log density may clone the random variables, which keep only their names.
        self._named_values = {x.name: value for x, value in values.items() if is_random_variable(x)}
        self._named_values.pop(None, None)

    def replace(self, values: Mapping[Variable, Any]) -> Point:
        """Return a point with other `values`. It reuses every result that they do not affect."""
        return Point(self._givens | dict(values), base=self)

    def evaluate(self, output: Variable) -> Any:
        """Return the value of `output`. A continuous random variable with no value is NaN."""
        cache, stack = self._cache, [output]
        while stack:
            variable = stack[-1]
            if variable in cache:
                stack.pop()
            elif variable.name in self._named_values and is_random_variable(variable):
                cache[variable] = self._named_values[variable.name]
            elif (node := variable.owner) is None:
                previous = self._base_cache.get(variable)
                cache[variable] = get_value(variable, {}) if previous is None else previous
            elif pending := [x for x in node.inputs if x not in cache]:
                stack.extend(pending)
            else:
                for result, value in zip(node.outputs, self._compute_outputs(node), strict=True):
                    cache.setdefault(result, value)
        return cache[output]

    def _compute_outputs(self, node: Apply) -> Sequence[Any]:
        arguments = [self._cache[x] for x in node.inputs]
        previous = self._base_cache
        if all(x in previous for x in (*node.inputs, *node.outputs)) and all(
            previous[x] is value for x, value in zip(node.inputs, arguments, strict=True)
        ):
            return [previous[x] for x in node.outputs]
        return perform_node(node, arguments)


def perform_node(node: Apply, arguments: Sequence[Any]) -> Sequence[Any]:
    """Return the values of the outputs of `node`. Invalid parameters give a log density of -inf."""
    op = node.op
    if isinstance(op, CheckParameterValue):
        return [arguments[0] if all(arguments[1:]) else np.full(np.shape(arguments[0]), -np.inf)]
    if isinstance(op, Elemwise) and np.broadcast(*arguments[:32]).size > MAX_ARRAY_SIZE:
        raise NotImplementedError(f"{op} exceeds {MAX_ARRAY_SIZE} elements")
    if isinstance(op, FromFunctionOp | DifferentialEquation) or not (
        isinstance(op, OpFromGraph) or type(op).__module__.startswith(("pytensor.", "pymc."))
    ):
        raise NotImplementedError(f"{op} runs the user's code, whose cost is unbounded")
    if isinstance(op, Scan):
        return _perform_scan(node, arguments)
    if isinstance(op, OpFromGraph):
        results = _evaluate_inner_graph(op, arguments)
    else:
        evaluate_node(node, values := dict(zip(node.inputs, arguments, strict=True)))
        results = [get_value(output, values) for output in node.outputs]
    if is_random_variable(node.outputs[0]):
        # Only the shape of a draw is meaningful.
        return [x * np.nan if np.asarray(x).dtype.kind == "f" else x for x in results]
    return results


def _evaluate_inner_graph(op: Any, arguments: Sequence[Any]) -> list[Any]:
    point = Point(dict(zip(op.inner_inputs, arguments, strict=True)))
    return [point.evaluate(output) for output in op.inner_outputs]


def _perform_scan(node: Apply, arguments: Sequence[Any]) -> list[np.ndarray]:
    """Run a forward scan. `Scan.perform` would compile the inner graph."""
    op, info, step_count = node.op, node.op.info, int(arguments[0])
    if info.as_while or info.n_mit_mot or info.n_untraced_sit_sot or step_count > MAX_SCAN_STEPS:
        raise NotImplementedError(f"Cannot interpret {op} over {step_count} steps")
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    sequences = arguments[1 : 1 + info.n_seqs]
    buffers = arguments[1 + info.n_seqs :][: len(taps)]
    histories = [list(buffer[: -min(lags)]) for buffer, lags in zip(buffers, taps, strict=True)]
    histories += [[] for _ in range(info.n_nit_sot)]
    non_sequences = arguments[len(arguments) - info.n_non_seqs :]
    for step in range(step_count):
        states = [past[lag] for past, lags in zip(histories, taps, strict=False) for lag in lags]
        inputs = [*(sequence[step] for sequence in sequences), *states, *non_sequences]
        for history, value in zip(histories, _evaluate_inner_graph(op, inputs), strict=True):
            history.append(value)
    return [np.stack(history) for history in histories]
