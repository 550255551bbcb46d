"""Slices, gathers and scatters. Indices from the data are validated once, in the setup."""

import operator
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.extra_ops import Repeat
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)

from truepost.compilation.codegen.expressions import Expression, apply, select
from truepost.compilation.codegen.program import Program
from truepost.compilation.codegen.rules.arithmetic import validate_broadcast
from truepost.compilation.codegen.translation import Translator, register_rule
from truepost.compilation.codegen.views import UnsupportedGraphError, View, create_literal

type Index = slice | View


@register_rule(Subtensor, AdvancedSubtensor)
def translate_gather(translator: Translator, node: Apply) -> list[View]:
    (x,), program = translator.get_views(node.inputs[:1]), translator.program
    selection = index_view(program, x, _get_indices(translator, node, node.inputs[1:], x))
    return [selection if selection.indirect is None else program.map(lambda x: x, selection)]


@register_rule(IncSubtensor, AdvancedIncSubtensor)
def translate_scatter(translator: Translator, node: Apply) -> list[View]:
    (x, y), program = translator.get_views(node.inputs[:2]), translator.program
    indices = _get_indices(translator, node, node.inputs[2:], x)
    sources = [x, y, *(index for index in indices if isinstance(index, View))]
    result = program.copy(program.allocate(x.shape, sources), x)
    target = index_view(program, result, indices)
    if isinstance(node.op, AdvancedIncSubtensor):
        validate_broadcast(node.inputs[1:2], [y], target.shape)
    if node.op.set_instead_of_inc:
        program.copy(target, y)
    elif getattr(node.op, "ignore_duplicates", False):
        program.assign(target, operator.add, [index_view(program, x, indices), y])
    else:
        program.copy(target, y, "fadd")
    return [result]


@register_rule(Repeat)
def translate_repeat(translator: Translator, node: Apply) -> list[View]:
    (x,), axis, program = translator.get_views(node.inputs[:1]), node.op.axis, translator.program
    indices: list[Index] = [slice(None)] * len(x.shape)
    indices[axis] = create_literal(
        np.arange(x.shape[axis]).repeat(translator.get_value(node.inputs[1]))
    )
    return [program.map(lambda x: x, index_view(program, x, indices))]


def _get_indices(
    translator: Translator, node: Apply, variables: list[Variable], x: View
) -> list[Index]:
    """One index for each axis of `x`. A boolean mask becomes the indices of its true elements."""
    indices: list[Index] = []
    for entry in unflatten_index_variables(variables, node.op.idx_list):
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            indices.append(
                slice(*(b if b is None else int(translator.get_value(b)) for b in bounds))
            )
        elif entry.dtype == "bool":
            mask = translator.get_value(entry)
            if mask.shape != x.shape[len(indices) :][: mask.ndim]:
                raise UnsupportedGraphError(f"A mask of shape {mask.shape} indexes {x.shape}.")
            indices += map(create_literal, np.nonzero(mask))
        else:
            indices += translator.get_views([entry])
    return indices + [slice(None)] * (len(x.shape) - len(indices))


def index_view(program: Program, x: View, indices: list[Index]) -> View:
    """`x[indices]`, by NumPy's rules."""
    arrays = {axis: index for axis, index in enumerate(indices) if isinstance(index, View)}
    sliced = [axis for axis in range(len(indices)) if axis not in arrays]
    for axis, index in enumerate(indices):
        if isinstance(index, slice):
            x = x.slice_axis(axis, index)
    if not arrays:
        return x
    index_shape = np.broadcast_shapes(*(index.shape for index in arrays.values()))
    # The axes of the index arrays replace adjacent axes, and otherwise come first.
    start = min(arrays) if max(arrays) - min(arrays) < len(arrays) else 0
    result = x.permute([*sliced[:start], *[None] * len(index_shape), *sliced[start:]])
    result = result.broadcast(
        (*result.shape[:start], *index_shape, *result.shape[start + len(index_shape) :])
    )
    terms = []
    for axis, index in arrays.items():
        length, stride = x.shape[axis], x.strides[axis]
        if isinstance(index.buffer, float) and -length <= index.buffer < length:
            result = replace(result, offset=result.offset + int(index.buffer) % length * stride)
        elif not length and index.size:
            raise UnsupportedGraphError("An axis of length 0 is indexed.")
        else:
            flag = program.setup_failed if index.is_constant else program.main_failed
            program.fail_if(flag, partial(_is_out_of_bounds, length=length), index)
            terms.append(program.map(partial(_compute_offset, length=length, stride=stride), index))
    if not terms or isinstance(x.buffer, float):
        return result
    offsets = program.map(lambda *terms: apply("to_offset", reduce(operator.add, terms)), *terms)
    trailing = [None] * (len(sliced) - start)
    offsets = offsets.permute([*range(len(offsets.shape)), *trailing])
    return replace(result, indirect=offsets.broadcast(result.shape))


def _is_out_of_bounds(index: Expression, length: int) -> Expression:
    return ~((index >= -length) & (index < length))


def _compute_offset(index: Expression, length: int, stride: int) -> Expression:
    """An index that is out of bounds reads element 0, and the program then reports a failure."""
    wrapped = select(index < 0, index + length, index)
    return select(_is_out_of_bounds(index, length), 0, wrapped) * stride
