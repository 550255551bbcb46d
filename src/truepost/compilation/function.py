"""The interface of a compiled graph: a C function of one flat vector."""

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from math import prod

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Variable

from truepost.compilation import callbacks
from truepost.core.parallel import get_thread_count, map_in_threads
from truepost.core.types import Array

type Shape = tuple[int, ...]

# Makes an invalid parameter give a log density of -inf, in place of an exception.
PARAMETER_CHECK_REWRITE = "local_check_parameter_to_ninf_switch"
_MAP_ROWS_SIGNATURE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)
# Starting a thread takes about a tenth of this.
MIN_THREAD_SECONDS = 0.002


def split_last_axis(flat: Array, shapes: Sequence[Shape]) -> list[Array]:
    """Split `flat` (..., total size) into one array (..., *shape) for each shape."""
    parts = np.split(flat, np.cumsum([prod(shape) for shape in shapes])[:-1], axis=-1)
    return [x.reshape(flat.shape[:-1] + shape) for x, shape in zip(parts, shapes, strict=True)]


class CompiledFunction(ABC):
    """A compiled graph that is bound to its data. Threads may share one.

    Attributes:
        address: Of a C function with the signature that `callbacks` describes.
        argument_table: The last argument of that function.
        data: The arrays that the function reads.
    """

    address: int
    argument_table: Array
    input_size: int
    output_size: int
    data: Sequence[Array]

    def __call__(self, rows: Array) -> Array:
        """Map (..., input_size) to (row, output_size). A row that raises an error gives NaN."""
        rows = np.ascontiguousarray(rows, dtype=np.float64).reshape(-1, self.input_size)
        out = np.empty((len(rows), self.output_size))
        if out.size:
            self._fill_rows(rows, out)
        return out

    @abstractmethod
    def _fill_rows(self, rows: Array, out: Array) -> None: ...


class NativeFunction(CompiledFunction):
    """Machine code that runs without the GIL."""

    def _fill_rows(self, rows: Array, out: Array) -> None:
        # Rows are independent, so the clock affects only how many threads compute them.
        start = time.perf_counter()
        self._fill_block(rows[:1], out[:1])
        seconds = (time.perf_counter() - start) * (len(rows) - 1)
        count = min(int(seconds / MIN_THREAD_SECONDS), get_thread_count())
        if count < 2:
            return self._fill_block(rows[1:], out[1:])
        blocks = zip(np.array_split(rows[1:], count), np.array_split(out[1:], count), strict=True)
        map_in_threads(lambda block: self._fill_block(*block), blocks)

    def _fill_block(self, rows: Array, out: Array) -> None:
        table, inputs, outputs = self.argument_table.ctypes.data, rows.ctypes.data, out.ctypes.data
        if len(rows):
            _get_map_rows()(
                self.address, table, len(rows), inputs, rows.shape[1], outputs, out.shape[1]
            )


def append_gradient(value: Variable, parameters: Sequence[Variable]) -> list[Variable]:
    """The scalar `value`, then its gradient in each parameter. This rewrites its graph in place."""
    value = rewrite_pregrad(value)
    return [value, *pt.grad(value, list(parameters), disconnected_inputs="ignore")]


@cache
def _get_map_rows() -> Callable[..., int]:
    return _MAP_ROWS_SIGNATURE(callbacks.get_callback_address("map_rows"))
