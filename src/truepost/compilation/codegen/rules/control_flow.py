"""Ops with an inner graph: a nested graph, a scan, and an op that is mapped over batch axes."""

from contextlib import ExitStack
from functools import reduce

import numpy as np
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.graph.basic import Apply
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot
from pytensor.tensor.symbolic import FusibleSymbolicOp, FusibleSymbolicOpDerivative

from truepost.compilation.codegen.rules.arithmetic import validate_broadcast
from truepost.compilation.codegen.rules.linalg import multiply_matrices
from truepost.compilation.codegen.translation import (
    Translator,
    register_rule,
    rewrite_for_translation,
)
from truepost.compilation.codegen.views import Shape, UnsupportedGraphError, View, sort_axes

# Up to this many multiplications for each matrix of a batch, one loop is faster than BLAS.
_MAX_FUSED_PRODUCTS = 1000


@register_rule(OpFromGraph)
def translate_nested_graph(translator: Translator, node: Apply) -> list[View]:
    graph = node.op.fgraph.unfreeze()
    # As in PyTensor, the stable formulas of softmax and the like stay as they are written, and
    # no symbolic op is recognized in its own definition.
    if not isinstance(node.op, FusibleSymbolicOp | FusibleSymbolicOpDerivative):
        excluded = ["symbolic_op_recognition"] if isinstance(node.op, SymbolicOp) else []
        rewrite_for_translation(graph, *excluded)
    return translator.translate_graph(graph.inputs, graph.outputs, node.inputs)


@register_rule(Blockwise)
def translate_blockwise(translator: Translator, node: Apply) -> list[View]:
    operands, program = translator.get_views(node.inputs), translator.program
    batch_ndim = node.op.batch_ndim(node)
    batch_shape = np.broadcast_shapes(*(view.shape[:batch_ndim] for view in operands))
    for x, view in zip(node.inputs, operands, strict=True):
        validate_broadcast([x], [view], batch_shape + view.shape[batch_ndim:])
    if isinstance(node.op.core_op, Dot):
        a, b = operands
        if a.shape[-2] * a.shape[-1] * b.shape[-1] <= max(_MAX_FUSED_PRODUCTS, a.size, b.size):
            return [multiply_matrices(program, a, b)]
    # An unbatched input keeps its graph, so that a shape or a flag is known at compile time.
    core, core_inputs = node.op._create_dummy_core_node(
        node.inputs, propagate_unbatched_core_inputs=True, return_dummy_inputs=True
    )
    pairs = zip(node.inputs, operands, strict=True)
    batched = [view for x, view in pairs if not all(x.type.broadcastable[:batch_ndim])]
    results = []
    with ExitStack() as stack:
        counters = [stack.enter_context(program.repeat(length)) for length in batch_shape]

        def select_core(view: View) -> View:
            view = view.broadcast(batch_shape + view.shape[batch_ndim:])
            return reduce(View.select_iteration, counters, view)

        inputs, arguments = core_inputs + node.inputs, [*map(select_core, batched), *node.inputs]
        for value in translator.translate_graph(inputs, core.outputs, arguments):
            axis_order = _order_stacked_axes(batch_ndim, value.shape)
            results.append(program.allocate(batch_shape + value.shape, None, axis_order))
            program.copy(select_core(results[-1]), value)
    return results


@register_rule(Scan)
def translate_scan(translator: Translator, node: Apply) -> list[View]:
    """A state with taps has an array of all its values, in which the initial ones come first."""
    op, info, program = node.op, node.op.info, translator.program
    if info.as_while or info.n_untraced_sit_sot:
        raise UnsupportedGraphError("A scan has a stop condition or an untraced state.")
    step_count = int(translator.get_value(node.inputs[0]))
    sequences = translator.get_views(op.outer_seqs(node.inputs))
    states = [
        program.copy(program.allocate(x.shape, None, _order_stacked_axes(1, x.shape[1:])), x)
        for x in translator.get_views(node.inputs[1 + info.n_seqs :][: len(info.tap_array)])
    ]
    # Each is an array, and the index in it at the first step.
    reads, writes = [(x, 0) for x in sequences], list[tuple[View, int]]()
    for i, (state, taps) in enumerate(zip(states, info.tap_array, strict=True)):
        lag = -min(0, *taps)
        output_taps = info.mit_mot_out_slices[i] if i < info.n_mit_mot else [0]
        reads += [(state, lag + tap) for tap in taps]
        writes += [(state, lag + tap) for tap in output_taps]
    lengths = {int(translator.get_value(x)) for x in op.outer_nitsot(node.inputs)}
    lengths |= {x.shape[0] - shift for x, shift in writes[info.n_mit_mot_outs :]}
    is_long_enough = all(0 <= shift <= x.shape[0] - step_count for x, shift in (*reads, *writes))
    if step_count < 1 or lengths - {step_count} or not is_long_enough:
        raise UnsupportedGraphError(f"The arrays of a scan do not match its {step_count} steps.")
    graph = rewrite_for_translation(op.fgraph.unfreeze())
    with program.repeat(step_count) as step:
        arguments = [x.select_iteration(step, shift) for x, shift in reads]
        arguments += op.outer_non_seqs(node.inputs)
        values = translator.translate_graph(graph.inputs, graph.outputs, arguments)
        # A value may be a view of a state that the step is about to overwrite.
        values = [program.map(lambda x: x, value) for value in values]
        outputs = [
            program.allocate((step_count, *x.shape), None, _order_stacked_axes(1, x.shape))
            for x in values[len(writes) :]
        ]
        for (array, shift), value in zip(writes + [(x, 0) for x in outputs], values, strict=True):
            program.copy(array.select_iteration(step, shift), value)
    return states + outputs


def _order_stacked_axes(batch_ndim: int, core_shape: Shape) -> list[int]:
    """A layout in which the array of each iteration is contiguous."""
    return [*range(batch_ndim), *(batch_ndim + axis for axis in sort_axes(core_shape))]
