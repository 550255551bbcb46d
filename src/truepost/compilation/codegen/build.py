"""Generate the machine code of a graph."""

from collections.abc import Sequence
from functools import partial
from math import prod

from pytensor.graph.fg import FunctionGraph

import truepost.compilation.codegen.rules  # noqa: F401
from truepost.compilation.codegen.emitter import emit_module
from truepost.compilation.codegen.jit import compile_object
from truepost.compilation.codegen.memory import ConstantLayout
from truepost.compilation.codegen.scalar_ops import cast
from truepost.compilation.codegen.translation import Translator
from truepost.compilation.codegen.views import Buffer, Shape, UnsupportedGraphError, create_view
from truepost.core.types import Array


def generate_code(
    graph: FunctionGraph, shapes: Sequence[Shape], data: Sequence[Array], output_size: int
) -> tuple[bytes, ConstantLayout, list[int]]:
    """Object code, the layout of its constants, and the indices of the data that it has fixed.

    The inputs of `graph` are parameters with the given `shapes`, followed by `data`. The code reads
    the parameters from one flat vector, and writes the outputs to another.
    """
    parameters, data_inputs = graph.inputs[: len(shapes)], graph.inputs[len(shapes) :]
    if any(array.dtype.kind == "c" for array in data):
        raise UnsupportedGraphError("The data are complex.")
    translator = Translator(dict(zip(data_inputs, data, strict=True)))
    program, arguments, offset = translator.program, [], 0
    for x, shape in zip(parameters, shapes, strict=True):
        view = create_view(Buffer(prod(shape), "inputs", offset), shape, range(len(shape)))
        is_double = x.dtype == "float64"
        arguments.append(view if is_double else program.map(partial(cast, dtype=x.dtype), view))
        offset += view.size
    for index, array in enumerate(data):
        arguments.append(create_view(Buffer(array.size, "constants", source=index), array.shape))
    offset = 0
    for value in translator.translate_graph(graph.inputs, graph.outputs, arguments):
        buffer = Buffer(value.size, "outputs", offset)
        program.copy(create_view(buffer, value.shape, range(len(value.shape))), value)
        offset += value.size
    if offset != output_size:
        raise UnsupportedGraphError(f"The outputs have {offset} elements, not {output_size}.")
    source, layout = emit_module(program)
    return compile_object(source), layout, sorted(translator.fixed_data)
