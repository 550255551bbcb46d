"""Elementwise functions, reductions and convolution."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import MulWithoutZeros
from pytensor.tensor.signal.conv import Convolve1d

from truepost.compilation.codegen.expressions import apply, select, to_boolean
from truepost.compilation.codegen.scalar_ops import get_scalar_function
from truepost.compilation.codegen.translation import Translator, register_rule
from truepost.compilation.codegen.views import Shape, UnsupportedGraphError, View

_REDUCTIONS = {ps.Add: "fadd", ps.Mul: "fmul", ps.Maximum: "maximum", ps.Minimum: "minimum"}


def validate_broadcast(variables: Sequence[Variable], views: Sequence[View], shape: Shape) -> None:
    """As in PyTensor, only a declared length of 1 broadcasts: the gradient sums over no other."""
    for x, view in zip(variables, views, strict=True):
        declared = getattr(x.type, "shape", ())
        triples = zip(declared[::-1], view.shape[::-1], shape[::-1], strict=False)
        if any(static != 1 and actual != length for static, actual, length in triples):
            raise UnsupportedGraphError(f"Shape {view.shape} of {x} does not match {shape}.")


@register_rule(Elemwise, ps.ScalarOp)
def translate_elemwise(translator: Translator, node: Apply) -> list[View]:
    op, operands = getattr(node.op, "scalar_op", node.op), translator.get_views(node.inputs)
    function = get_scalar_function(op, [x.dtype for x in node.inputs], node.outputs[0].dtype)
    shape = np.broadcast_shapes(*(view.shape for view in operands))
    validate_broadcast(node.inputs, operands, shape)
    if isinstance(op, ps.Second):
        return [operands[1].broadcast(shape)]
    return [translator.program.map(function, *operands)]


@register_rule(CAReduce)
def translate_reduction(translator: Translator, node: Apply) -> list[View]:
    (x,), op, program = translator.get_views(node.inputs), node.op.scalar_op, translator.program
    axes = range(len(x.shape)) if node.op.axis is None else node.op.axis
    is_boolean = node.outputs[0].dtype == "bool"
    if isinstance(op, ps.AND) and is_boolean:
        # A count of the failures needs one instruction for each vector, and a minimum several.
        count = program.reduce("fadd", axes, [x], operator.invert)
        return [program.map(operator.invert, count)]
    if isinstance(op, ps.OR) and is_boolean:
        return [program.map(to_boolean, program.reduce("fadd", axes, [x], to_boolean))]
    if isinstance(op, MulWithoutZeros):
        product = program.reduce("fmul", axes, [x], lambda x: select(x, x, 1))
        return [
            program.map(select, program.reduce("fadd", axes, [x], to_boolean), product, View(0.0))
        ]
    if type(op) not in _REDUCTIONS or (is_boolean and isinstance(op, ps.Add)):
        raise UnsupportedGraphError(f"The reduction {node.op} has no rule.")
    return [program.reduce(_REDUCTIONS[type(op)], axes, [x])]


@register_rule(CumOp)
def translate_cumulative(translator: Translator, node: Apply) -> list[View]:
    (x,), program = translator.get_views(node.inputs), translator.program
    axis, op = node.op.axis, {"add": "fadd", "mul": "fmul"}[node.op.mode]
    result = program.allocate(x.shape, None)
    order = [axis, *(i for i in range(len(x.shape)) if i != axis)]
    source, target = x.permute(order), result.permute(order)
    program.copy(target.slice_axis(0, slice(1)), source.slice_axis(0, slice(1)))
    with program.repeat(max(x.shape[axis] - 1, 0)) as i:
        operands = [target.select_iteration(i), source.select_iteration(i, 1)]
        program.assign(target.select_iteration(i, 1), lambda a, b: apply(op, a, b), operands)
    return [result]


@register_rule(Convolve1d)
def translate_convolution(translator: Translator, node: Apply) -> list[View]:
    kernel, signal = sorted(translator.get_views(node.inputs[:2]), key=lambda view: view.size)
    program, margin = translator.program, kernel.size - 1
    if translator.get_value(node.inputs[2]):
        padded = program.copy(program.allocate((signal.size + 2 * margin,), [signal]), View(0.0))
        program.copy(padded.slice_axis(0, slice(margin, margin + signal.size)), signal)
        signal = padded
    windows = replace(signal, shape=(signal.size - margin, kernel.size), strides=signal.strides * 2)
    reversed_kernel = kernel.slice_axis(0, slice(None, None, -1))
    return [program.reduce("fadd", [1], [windows, reversed_kernel], operator.mul)]
