"""Rewrite a Scan whose iterations are independent as array operations.

The log density of a Markov chain that is drawn by a Scan has this form. As arrays, it shows the
bounds of each state, and the states that each term depends on.
"""

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar import ScalarType
from pytensor.tensor.basic import MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor


def vectorize_scan(node: Apply, step_count: int) -> list[Variable] | None:
    """The outputs of a Scan, or None if it has a recurrent state or an op with no array form."""
    op, info = node.op, node.op.info
    if info.as_while or len(node.outputs) != info.n_nit_sot:
        return None
    body = op.fgraph.unfreeze()
    sequences = [x[:step_count] for x in op.outer_seqs(node.inputs)]
    values = dict(zip(body.inputs, [*sequences, *op.outer_non_seqs(node.inputs)], strict=True))
    for inner in toposort(body.outputs):
        inputs = [values.get(x, x) for x in inner.inputs]
        if (outputs := _vectorize_node(inner, inputs, step_count)) is None:
            return None
        values.update(zip(inner.outputs, outputs, strict=True))
    return [_add_step_axis(values.get(x, x), x, step_count) for x in body.outputs]


def _vectorize_node(node: Apply, inputs: list[Variable], step_count: int) -> list[Variable] | None:
    """The node's outputs. An input or output that varies by step has one more leading axis."""
    op, pairs = node.op, list(zip(inputs, node.inputs, strict=True))
    is_batched = [getattr(x, "ndim", 0) > getattr(core, "ndim", 0) for x, core in pairs]
    if not any(is_batched):
        return op.make_node(*inputs).outputs
    match op:
        case ScalarFromTensor() | TensorFromScalar():
            return inputs
        case Shape():
            return [inputs[0].shape[1:]]
        case Shape_i():
            return [inputs[0].shape[op.i + 1]]
        case MakeVector():
            return [pt.stack([_add_step_axis(*pair, step_count) for pair in pairs], axis=1)]
        case CheckParameterValue():
            value = _add_step_axis(*pairs[0], step_count)
            for condition in map(pt.as_tensor, inputs[1:]):
                value = pt.switch(
                    pt.atleast_Nd(condition, n=value.ndim, left=False), value, -np.inf
                )
            return [value]
        case Subtensor() | AdvancedSubtensor() if any(is_batched[1:]):
            return _vectorize_indexing(node, inputs, is_batched, step_count)
    if any(
        isinstance(x.type, ScalarType)
        for x, core in zip(node.inputs, is_batched, strict=True)
        if core
    ):
        return None
    placeholders = [core.type() for core in node.inputs]
    clone = node.clone_with_new_inputs(placeholders)
    outputs = vectorize_graph(clone.outputs, dict(zip(placeholders, inputs, strict=True)))
    added = (x.owner.op for x in ancestors(outputs, blockers=inputs) if x.owner and x not in inputs)
    is_looped = not isinstance(op, Blockwise) and any(isinstance(x, Blockwise) for x in added)
    return None if is_looped else outputs


def _vectorize_indexing(
    node: Apply, inputs: list[Variable], is_batched: list[bool], step_count: int
) -> list[Variable] | None:
    """Integer indices of the leading axes, some of which vary by step."""
    x, *indices = map(pt.as_tensor, inputs)
    is_integer = all(index.dtype != "bool" for index in indices)
    if not is_integer or tuple(node.op.idx_list) != tuple(range(len(indices))):
        return None
    ndim = max(core.ndim for core in node.inputs[1:])
    indices = [
        pt.expand_dims(index, tuple(range(1, ndim + 2 - index.ndim))) if has_steps else index
        for index, has_steps in zip(indices, is_batched[1:], strict=True)
    ]
    steps = [np.arange(step_count).reshape(-1, *[1] * ndim)] if is_batched[0] else []
    return [x[*steps, *indices]]


def _add_step_axis(x: Variable, core: Variable, step_count: int) -> Variable:
    x = pt.as_tensor(x)
    return x if x.ndim > core.ndim else pt.alloc(x, step_count, *x.shape)
