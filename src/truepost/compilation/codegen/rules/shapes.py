"""Ops that move, repeat or measure elements. Most give a view and copy nothing."""

import operator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import (
    Alloc,
    AllocEmpty,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from truepost.compilation.codegen.rules.arithmetic import validate_broadcast
from truepost.compilation.codegen.translation import Translator, register_rule
from truepost.compilation.codegen.views import UnsupportedGraphError, View, compute_strides
from truepost.core.types import Array


@register_rule(TypeCastingOp, DeepCopyOp, ScalarFromTensor, TensorFromScalar)
def translate_identity(translator: Translator, node: Apply) -> list[View]:
    return translator.get_views(node.inputs[:1])


@register_rule(CheckAndRaise)
def translate_assertion(translator: Translator, node: Apply) -> list[View]:
    (value, *conditions), program = translator.get_views(node.inputs), translator.program
    for condition in conditions:
        program.fail_if(program.main_failed, operator.invert, condition)
    return [value]


@register_rule(SpecifyShape)
def translate_shape_assertion(translator: Translator, node: Apply) -> list[View]:
    (x,), lengths = (
        translator.get_views(node.inputs[:1]),
        map(translator.get_value, node.inputs[1:]),
    )
    if any(a is not None and a != b for a, b in zip(lengths, x.shape, strict=True)):
        raise UnsupportedGraphError(f"Shape {x.shape} differs from the specified one.")
    return [x]


@register_rule(Shape, Shape_i)
def translate_shape(translator: Translator, node: Apply) -> list[Array]:
    shape = np.array(translator.get_views(node.inputs)[0].shape, dtype=np.int64)
    return [shape if isinstance(node.op, Shape) else np.asarray(shape[node.op.i])]


@register_rule(DimShuffle)
def translate_dimshuffle(translator: Translator, node: Apply) -> list[View]:
    (x,) = translator.get_views(node.inputs)
    if any(x.shape[axis] != 1 for axis in node.op.drop):
        raise UnsupportedGraphError(f"{node.op} drops a long axis of shape {x.shape}.")
    return [x.permute([None if axis == "x" else axis for axis in node.op.new_order])]


@register_rule(Alloc, AllocEmpty)
def translate_allocation(translator: Translator, node: Apply) -> list[View]:
    value_count = int(isinstance(node.op, Alloc))
    shape = tuple(int(translator.get_value(x)) for x in node.inputs[value_count:])
    if min(shape, default=0) < 0:
        raise UnsupportedGraphError(f"Shape {shape} has a negative length.")
    values = translator.get_views(node.inputs[:value_count])
    validate_broadcast(node.inputs[:value_count], values, shape)
    return [(values[0] if values else View(0.0)).broadcast(shape)]


@register_rule(Reshape, JoinDims, SplitDims)
def translate_reshape(translator: Translator, node: Apply) -> list[View]:
    (x,), program = translator.get_views(node.inputs[:1]), translator.program
    # The op itself gives the new shape, from an array that takes no memory.
    storage: list[list[Array]] = [[np.empty(0)]]
    operands = [np.broadcast_to(False, x.shape), *map(translator.get_value, node.inputs[1:])]
    node.op.perform(node, operands, storage)
    shape, row_major = storage[0][0].shape, range(len(x.shape))
    if not x.has_layout(row_major):
        x = program.copy(program.allocate(x.shape, [x], row_major), x)
    return [replace(x, shape=shape, strides=compute_strides(shape, range(len(shape))))]


@register_rule(Join, MakeVector)
def translate_concatenation(translator: Translator, node: Apply) -> list[View]:
    parts, axis = translator.get_views(node.inputs), getattr(node.op, "axis", 0)
    if isinstance(node.op, MakeVector):
        parts = [part.permute([None]) for part in parts]
    if len({(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise UnsupportedGraphError(f"The operands of {node.op} differ in shape.")
    lengths, shape = [part.shape[axis] for part in parts], parts[0].shape
    result = translator.program.allocate((*shape[:axis], sum(lengths), *shape[axis + 1 :]), parts)
    for target, part in zip(_split_view(result, axis, lengths), parts, strict=True):
        translator.program.copy(target, part)
    return [result]


@register_rule(Split)
def translate_split(translator: Translator, node: Apply) -> list[View]:
    (x,), lengths = translator.get_views(node.inputs[:1]), translator.get_value(node.inputs[1])
    if lengths.sum() != x.shape[node.op.axis] or (lengths < 0).any():
        raise UnsupportedGraphError(f"The lengths {lengths} do not split shape {x.shape}.")
    return _split_view(x, node.op.axis, lengths.tolist())


@register_rule(ExtractDiag)
def translate_diagonal(translator: Translator, node: Apply) -> list[View]:
    (x,), op = translator.get_views(node.inputs), node.op
    x = x.slice_axis(op.axis2 if op.offset > 0 else op.axis1, slice(abs(op.offset), None))
    rest = x.permute([i for i in range(len(x.shape)) if i not in (op.axis1, op.axis2)])
    length = min(x.shape[op.axis1], x.shape[op.axis2])
    stride = x.strides[op.axis1] + x.strides[op.axis2]
    return [replace(rest, shape=(*rest.shape, length), strides=(*rest.strides, stride))]


def _split_view(x: View, axis: int, lengths: list[int]) -> list[View]:
    ends = np.cumsum([0, *lengths]).tolist()
    return [x.slice_axis(axis, slice(*bounds)) for bounds in pairwise(ends)]
