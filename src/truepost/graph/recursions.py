"""A `cumsum` or a `scan` as a system of equations in all its states at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace, vectorize_graph

from truepost.core.types import Array
from truepost.graph.capabilities import get_op_name

# A shorter cumulative sum is cheap as a dense matrix, which stays accurate for a tiny step size.
MIN_CUMSUM_LENGTH = 64


@dataclass
class Recursion:
    """The node's states solve `states == update`, where each update reads only earlier states.

    Attributes:
        states: A placeholder for the flattened states of all steps.
        update: Each state as a function of `states` and the node's inputs, shaped as `states`.
        outputs: Each output of the node, as such a function.
        base_states: The solution at the base point.
    """

    states: Variable
    update: Variable
    outputs: dict[Variable, Variable]
    base_states: Array


@dataclass
class Substitution:
    """A change of variables, in which the states of a recursion replace its innovations.

    Attributes:
        leaves: For each free variable with innovations, its new leaf and initial value.
        definitions: Each replaced leaf, as a function of the new ones.
        outputs: Each output of the recursion, as a function of the new leaves with no loop.
    """

    leaves: dict[Variable, tuple[Variable, Array]]
    definitions: dict[Variable, Variable]
    outputs: dict[Variable, Variable]
    log_jacobian: Variable


def build_recursion(node: Apply, get_value: Callable[[Variable], Array]) -> Recursion | None:
    """The equations of `node`, or None if it is no recursion or a short sum."""
    if any(getattr(x.type, "dtype", None) != "float64" for x in node.outputs):
        return None
    match get_op_name(node):
        case "CumOp" if node.op.mode == "add":
            return _build_cumulative_sum(node, get_value(node.outputs[0]))
        case "Scan" if not node.op.info.n_untraced_sit_sot:
            return _build_scan(
                node, [get_value(x) for x in node.outputs], get_value(node.inputs[0])
            )
    return None


def _build_cumulative_sum(node: Apply, value: Array) -> Recursion | None:
    axis = node.op.axis % value.ndim
    if value.shape[axis] < MIN_CUMSUM_LENGTH:
        return None
    states = pt.vector(shape=(value.size,), dtype="float64")
    sums = states.reshape(value.shape)
    first = np.zeros(value.take([0], axis).shape)
    previous = pt.concatenate([first, sums[*[slice(None)] * axis, :-1]], axis)
    update = (previous + node.inputs[0]).ravel()
    return Recursion(states, update, {node.outputs[0]: sums}, value.ravel())


def _build_scan(node: Apply, values: list[Array], step_count: Array) -> Recursion | None:
    op, n = node.op, int(step_count)
    taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
    # The output for a state is a buffer that begins with its initial values.
    paths = [x[-min(lags) :] for x, lags in zip(values, taps, strict=False)]
    if not paths or any(len(x) != n for x in (*paths, *values[len(taps) :])):
        return None
    base_states = np.concatenate([x.ravel() for x in paths])
    states, start = pt.vector(shape=base_states.shape, dtype="float64"), 0
    body = op.fgraph.unfreeze()
    arguments, buffers = [x[:n] for x in op.outer_seqs(node.inputs)], []
    placeholders: list[Variable] = []
    replacements = {}
    for path, lags, initial in zip(paths, taps, node.inputs[1 + op.info.n_seqs :], strict=False):
        current, depth = states[start : start + path.size].reshape(path.shape), -min(lags)
        buffers.append(pt.concatenate([initial[:depth], current]))
        arguments += [buffers[-1][depth + lag : depth + lag + n] for lag in lags]
        placeholders.append(body.outputs[len(placeholders)].type())
        replacements[placeholders[-1]] = current
        start += path.size
    replacements |= zip(body.inputs, [*arguments, *op.outer_non_seqs(node.inputs)], strict=True)
    # An output that reads another one of its step reads that state, and not its innovation.
    new_states = dict(zip(body.outputs, placeholders, strict=False))
    updates = [
        graph_replace(x, {k: v for k, v in new_states.items() if k is not x}, strict=False)
        for x in body.outputs
    ]
    results = [
        pt.broadcast_to(x, (n, *value.shape[1:]))
        for x, value in zip(vectorize_graph(updates, replacements), values, strict=True)
    ]
    update = pt.concatenate([x.ravel() for x in results[: len(taps)]])
    outputs = dict(zip(node.outputs, [*buffers, *results[len(taps) :]], strict=True))
    return Recursion(states, update, outputs, base_states)
