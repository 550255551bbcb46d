"""Compile a graph with Numba, which is slower than `kernel` but implements every op."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numba
import numpy as np
import pytensor
from numba import types
from numba.extending import intrinsic
from pytensor.compile.maker import FunctionMaker
from pytensor.compile.mode import NUMBA
from pytensor.graph.basic import Variable

from truepost.compilation import numba_backend
from truepost.compilation.codegen.memory import ELEMENT_BYTES
from truepost.compilation.function import (
    PARAMETER_CHECK_REWRITE,
    NativeFunction,
    Shape,
    append_gradient,
)
from truepost.compilation.index_checks import insert_index_checks
from truepost.core.types import Array
from truepost.graph.partial_evaluation import BoundGraph

_SIGNATURE = types.int64(types.int64, types.CPointer(types.float64), types.CPointer(types.int64))


class NumbaFunction(NativeFunction):
    """A graph compiled by PyTensor's Numba backend, which reads its data through pointers.

    With `gradient`, the graph's scalar output is followed by its gradient. A graph with opaque
    objects shares code only within this process, and only under the same `owner_id`.
    """

    def __init__(
        self,
        graph: BoundGraph,
        shapes: Sequence[Shape],
        output_size: int,
        gradient: bool,
        owner_id: str,
    ) -> None:
        scope = [owner_id, *map(id, graph.opaque_objects)] if graph.opaque_objects else []
        self.address = numba_backend.get_function_address(
            f"{graph.digest}{gradient}{scope}",
            lambda: _generate_source(graph, gradient),
            persistent=not scope,
        )
        self.input_size, self.output_size = sum(map(prod, shapes)), output_size
        self.data = list(graph.data.values())
        # Each argument is a location followed by a shape: an offset for an input, and an address
        # for a data array.
        table, offset = [output_size], 0
        for shape in shapes:
            table += [offset, *shape]
            offset += prod(shape)
        for array in self.data:
            table += [array.ctypes.data, *array.shape]
        self.argument_table = np.array(table, dtype=np.int64)


def _generate_source(graph: BoundGraph, gradient: bool) -> numba_backend.FunctionSource:
    from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key

    (inputs, outputs), parameter_count = graph.clone_graph(), len(graph.inputs)
    insert_index_checks(outputs)
    if gradient:
        outputs = append_gradient(outputs[0], inputs[:parameter_count])
    mode = NUMBA.including(PARAMETER_CHECK_REWRITE)
    with numba_backend.compilation_context():
        borrowed = [pytensor.Out(output, borrow=True) for output in outputs]
        immutable = [pytensor.In(x) for x in inputs]
        rewritten = FunctionMaker(immutable, borrowed, mode, on_unused_input="ignore").fgraph
        function, key = numba_funcify_and_cache_key(rewritten)
    wrapper = _generate_wrapper(function, inputs, parameter_count, outputs)
    return numba_backend.FunctionSource(wrapper, _SIGNATURE, key is not None)


def _generate_wrapper(
    function: Any, inputs: Sequence[Variable], parameter_count: int, outputs: Sequence[Variable]
) -> Callable[..., int]:
    """Generate `wrapper(x, out, table)`, which unpacks the arguments and packs the results."""
    arguments, index = [], 1
    for i, variable in enumerate(inputs):
        shape = "".join(f"table[{index + 1 + axis}], " for axis in range(variable.ndim))
        if i < parameter_count:
            address = f"x + {ELEMENT_BYTES} * table[{index}]"
            cast = "" if variable.dtype == "float64" else f".astype(np.{variable.dtype})"
            arguments.append(f"carray(to_pointer({address}), ({shape}), np.float64){cast}")
        else:
            dtype = variable.dtype.replace("bool", "bool_")
            arguments.append(f"carray(to_pointer(table[{index}]), ({shape}), np.{dtype})")
        index += 1 + variable.ndim
    lines = [
        "def wrapper(x, out, table):",
        # Numba cannot compile a call with over 30 arguments written out inside a `try`.
        *(f"    a{i} = {argument}" for i, argument in enumerate(arguments)),
        f"    arguments = ({''.join(f'a{i}, ' for i in range(len(arguments)))})",
        "    try:",
        "        results = function(*arguments)",
        "    except Exception:",
        "        return 0",
        "    end = 0",
    ]
    for i, output in enumerate(outputs):
        # Numba's `flat` yields nothing for some 0-d arrays.
        packer, suffix = ("pack_array", "") if output.ndim else ("pack_scalar", ".item()")
        lines.append(f"    end = {packer}(results[{i}]{suffix}, out, end, table[0])")
    lines.append("    return 1 if end == table[0] else 0")
    scope = {"function": function, "carray": numba.carray, "to_pointer": _to_pointer}
    scope |= {"np": np, "pack_array": _pack_array, "pack_scalar": _pack_scalar}
    scope["__name__"] = __name__
    exec("\n".join(lines), scope)
    return scope["wrapper"]


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _pack_array(array: Array, out: Any, start: int, size: int) -> int:
    if start + array.size <= size:
        for i, value in enumerate(array.flat):
            out[start + i] = value
    return start + array.size


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _pack_scalar(value: float, out: Any, start: int, size: int) -> int:
    if start < size:
        out[start] = value
    return start + 1


@intrinsic
def _to_pointer(typing_context: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate_code
