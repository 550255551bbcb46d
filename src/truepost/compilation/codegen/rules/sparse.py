"""The product of a constant sparse matrix and a dense one, as a gather and a scatter."""

import operator

from pytensor.graph.basic import Apply
from pytensor.sparse.math import StructuredDot
from pytensor.tensor.type import DenseTensorType

from truepost.compilation.codegen.rules.indexing import index_view
from truepost.compilation.codegen.translation import Translator, register_rule
from truepost.compilation.codegen.views import UnsupportedGraphError, View, create_literal


@register_rule(StructuredDot)
def translate_sparse_product(translator: Translator, node: Apply) -> list[View]:
    (dense,), program = translator.get_views(node.inputs[1:]), translator.program
    matrix = translator.get_value(node.inputs[0]).tocoo()
    is_real = matrix.dtype.kind in "biuf" and isinstance(node.outputs[0].type, DenseTensorType)
    if not is_real or matrix.shape[1] != dense.shape[0]:
        raise UnsupportedGraphError(f"{node.op} has no rule for {matrix!r} and {dense.shape}.")
    rows, columns, values = map(create_literal, (*matrix.coords, matrix.data))
    result = program.copy(program.allocate((matrix.shape[0], dense.shape[1]), [dense]), View(0.0))
    operands = [index_view(program, dense, [columns, slice(None)]), values.permute([0, None])]
    program.assign(index_view(program, result, [rows, slice(None)]), operator.mul, operands, "fadd")
    return [result]
