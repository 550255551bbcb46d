"""Compiled functions that call `pytensor.function`, for graphs that have no `NativeFunction`."""

import ctypes
import threading
from collections.abc import Sequence
from math import prod
from typing import Any

import numba
import numpy as np
import pytensor
from pytensor.compile.mode import get_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import graph_inputs

from truepost.compilation.function import (
    PARAMETER_CHECK_REWRITE,
    CompiledFunction,
    Shape,
    append_gradient,
    split_last_axis,
)
from truepost.compilation.index_checks import insert_index_checks
from truepost.compilation.numba_backend import compilation_context
from truepost.core.types import Array
from truepost.graph.evaluation import Givens

_DOUBLE_POINTER = ctypes.POINTER(ctypes.c_double)
# The signature of a graph, as `callbacks` describes it.
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, _DOUBLE_POINTER, _DOUBLE_POINTER, ctypes.c_void_p)
# A PyTensor function stores its arguments in itself, and several may share an op with state.
# `pm.ode` crashes the process if two threads are in its solver.
_call_lock = threading.RLock()


class PyTensorFunction:
    """A graph compiled in PyTensor's default mode, with its shared variables as extra inputs."""

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], gradient: bool
    ) -> None:
        self._dtypes = [x.dtype for x in inputs]
        self._shared = [x for x in graph_inputs(outputs) if isinstance(x, SharedVariable)]
        replacements = {x: x.type() for x in (*inputs, *self._shared)}
        arguments, outputs = list(replacements.values()), clone_replace(list(outputs), replacements)
        insert_index_checks(outputs)
        if gradient:
            outputs = append_gradient(outputs[0], arguments[: len(inputs)])
        mode = get_mode(None).including(PARAMETER_CHECK_REWRITE)
        with compilation_context():
            self._function = pytensor.function(
                arguments, outputs, mode=mode, on_unused_input="ignore", accept_inplace=True
            )

    def get_shared_values(self, givens: Givens) -> list[Any]:
        return [givens[x] if x in givens else x.get_value(borrow=True) for x in self._shared]

    def __call__(self, parameters: Sequence[Array], shared_values: Sequence[Any]) -> list[Any]:
        arguments = [x.astype(dtype) for x, dtype in zip(parameters, self._dtypes, strict=True)]
        with _call_lock, np.errstate(all="ignore"):
            return self._function(*arguments, *shared_values)


class FallbackFunction(CompiledFunction):
    """A `PyTensorFunction` behind a C callback. Its calls hold the GIL."""

    def __init__(
        self, function: PyTensorFunction, givens: Givens, shapes: Sequence[Shape], size: int
    ) -> None:
        self._function, self._shapes = function, shapes
        self._shared_values = function.get_shared_values(givens)
        self.input_size, self.output_size = sum(map(prod, shapes)), size
        self.data = [x for x in self._shared_values if isinstance(x, np.ndarray)]
        self.argument_table = np.zeros(1, dtype=np.int64)
        self._callback = _CALLBACK(self._fill_buffer)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def _fill_rows(self, rows: Array, out: Array) -> None:
        # Not through the callback, from which a KeyboardInterrupt cannot propagate.
        for row, result in zip(rows, out, strict=True):
            try:
                parameters = split_last_axis(row, self._shapes)
                values = self._function(parameters, self._shared_values)
                result[:] = np.concatenate(values, axis=None).reshape(self.output_size)
            except numba.NumbaError, NotImplementedError:
                # Numba compiles on the first call, and would fail again on every row.
                raise
            except Exception:
                result[:] = np.nan

    def _fill_buffer(self, inputs: Any, out: Any, table: int) -> int:
        try:
            self._fill_rows(
                np.ctypeslib.as_array(inputs, (1, self.input_size)),
                np.ctypeslib.as_array(out, (1, self.output_size)),
            )
        except Exception:
            # ctypes would return an undefined value.
            return 0
        return 1
