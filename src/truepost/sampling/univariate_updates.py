"""Gibbs and slice updates along one direction at a time, as machine code that serves every model.

They call the compiled log density through its address, and hold no GIL. A point has one float
for each coordinate, discrete ones included. A log density of NaN or inf counts as -inf.
"""

import ctypes
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from truepost.compilation import CompiledFunction
from truepost.compilation.numba_backend import FunctionSource, get_function_address
from truepost.core.types import Array

# The kinds of update, which are described in `Updates`.
GIBBS, INTEGER_SLICE, INTEGER_TRANSFER, UNIFORM_JUMP, LOG_UNIFORM_JUMP = range(5)
AXIS_SLICE, DIRECTION_SLICE = range(5, 7)
# Stepping out extends an interval to at most this many widths. Shrinkage stops after this many
# rejections, by when the interval is narrower than the spacing of floats.
_MAX_STEP_COUNT, _MAX_SHRINK_COUNT = 32, 200
# During warm-up, a width follows this multiple of the distance moved, at this rate. That takes
# about the fewest evaluations on a normal distribution.
_WIDTH_PER_DISTANCE, _ADAPTATION_RATE = 3.0, 0.1
# An interval of this width can cross one value that is outside the support.
MIN_INTEGER_WIDTH = 3.0
# On a flat density, this keeps a step finite, so that the other coordinates do not become NaN.
_MAX_WIDTH = 1e200
# Log-uniform proposals reach this multiple of the largest warm-up value, and at least the minimum.
_JUMP_WIDTH_FACTOR, _MIN_JUMP_WIDTH = 4.0, 64.0


@dataclass
class Updates:
    """A sequence of updates, each of which leaves the posterior invariant.

    | Kind | Update of coordinate `index` |
    |---|---|
    | `GIBBS` | a draw from its conditional over the integers from `low` to `high` |
    | `INTEGER_SLICE` | a slice update of an integer between those bounds |
    | `INTEGER_TRANSFER` | the same, keeping its sum with a random coordinate in `low` to `high` |
    | `UNIFORM_JUMP` | a Metropolis update, with a uniform proposal between the bounds |
    | `LOG_UNIFORM_JUMP` | the same for a count, with a log-uniform proposal from 0 to `width` |
    | `AXIS_SLICE` | a slice update of a real number |
    | `DIRECTION_SLICE` | a slice update along row `index` of `directions` |

    Attributes:
        table: Rows (kind, index, low, high, width). Warm-up adapts the widths in place.
        directions: Shaped (direction, coordinate).
    """

    table: Array
    directions: Array

    def run_sweeps(
        self,
        density: CompiledFunction,
        point: Array,
        rng: np.random.Generator,
        draw_count: int,
        sweeps_per_draw: int,
        is_adapting: bool,
    ) -> Array:
        """Advance `point` in place. Each returned row is a draw followed by its log density."""
        out, generator = np.empty((draw_count, len(point) + 1)), rng.bit_generator.ctypes
        function_address = ctypes.cast(generator.next_double, ctypes.c_void_p).value
        addresses: list[int | None] = [density.address, density.argument_table.ctypes.data]
        addresses += [function_address, generator.state_address]
        addresses += [x.ctypes.data for x in (point, self.table, self.directions, out)]
        sizes = [len(point), len(self.table), len(self.directions), draw_count, sweeps_per_draw]
        context = np.array([*addresses, *sizes, is_adapting], dtype=np.int64)
        _load_sweep_function()(context.ctypes.data)
        return out


@cache
def _load_sweep_function() -> Any:
    source = FunctionSource(_run_sweeps, types.int64(types.CPointer(types.int64)))
    address = get_function_address(Path(__file__).read_text(encoding="utf-8"), lambda: source)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)


@intrinsic
def _to_doubles(typing_context: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.DoubleType().as_pointer())

    return types.CPointer(types.float64)(types.int64), generate_code


def _define_indirect_call(return_type: Any) -> Any:
    """An intrinsic that calls the C function at an address, with a tuple of addresses."""

    @intrinsic
    def call_address(typing_context: Any, address: Any, operands: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = [builder.extract_value(arguments[1], i) for i in range(len(operands))]
            function_type = ir.FunctionType(
                context.get_value_type(return_type), [x.type for x in values]
            )
            return builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), values)

        return return_type(address, operands), generate_code

    return call_address


_call_for_integer, _call_for_double = map(_define_indirect_call, (types.int64, types.float64))
_compile_helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@_compile_helper
def _draw_uniform(context: Any) -> float:
    return _call_for_double(context[2], (context[3],))


@_compile_helper
def _compute_log_density(context: Any) -> float:
    """The log density at the current point. The last value of `out` is the buffer."""
    address = context[7] + 8 * (context[11] * (context[8] + 1) - 1)
    if not _call_for_integer(context[0], (context[4], address, context[1])):
        return -math.inf
    value = _to_doubles(address)[0]
    return value if value < math.inf else -math.inf


@_compile_helper
def _update_gibbs(context: Any, x: Array, index: int, low: int, high: int, current: float) -> float:
    """Each state replaces the selected one with its fraction of the mass so far."""
    origin, selected, log_total = x[index], x[index], current
    for state in range(low, high + 1):
        if state != origin:
            x[index] = state
            log_density = _compute_log_density(context)
            if log_density > -math.inf:
                log_total = np.logaddexp(log_total, log_density)
                if _draw_uniform(context) < math.exp(log_density - log_total):
                    selected, current = state, log_density
    x[index] = selected
    return current


@_compile_helper
def _update_uniform(
    context: Any, x: Array, index: int, low: int, high: int, current: float
) -> float:
    origin = x[index]
    x[index] = low + math.floor(_draw_uniform(context) * (high - low + 1))
    log_density = _compute_log_density(context)
    if _draw_uniform(context) < math.exp(log_density - current):
        return log_density
    x[index] = origin
    return current


@_compile_helper
def _update_log_uniform(context: Any, x: Array, index: int, width: float, current: float) -> float:
    """Propose k in `range(width)` with a probability proportional to log((k + 2) / (k + 1))."""
    origin = x[index]
    if not 0 <= origin < width:
        return current
    x[index] = np.floor(math.expm1(_draw_uniform(context) * math.log1p(width)))
    proposal_ratio = math.log1p(1 / (origin + 1)) / math.log1p(1 / (x[index] + 1))
    log_density = _compute_log_density(context)
    if _draw_uniform(context) < proposal_ratio * math.exp(log_density - current):
        return log_density
    x[index] = origin
    return current


@_compile_helper
def _move_point(context: Any, line: Any, position: float) -> float:
    """Set the point to `origin + position * direction`, and return its log density."""
    x, origin, direction, low, high, is_integer = line
    step = np.floor(position) if is_integer else position
    if not low <= step <= high:
        return -math.inf
    for i in range(len(x)):
        x[i] = origin[i] + step * direction[i]
    return _compute_log_density(context)


@_compile_helper
def _update_slice(context: Any, line: Any, width: float, current: float) -> tuple[float, float]:
    """The new log density and the distance moved, by stepping out and shrinkage (Neal 2003).

    An integer is the floor of a real position, whose density is constant between integers.
    """
    start = _draw_uniform(context) if line[5] else 0.0
    threshold = current + math.log1p(-_draw_uniform(context))
    left = start - width * _draw_uniform(context)
    right = left + width
    left_count = int(_MAX_STEP_COUNT * _draw_uniform(context))
    for _ in range(left_count):
        if not _move_point(context, line, left) > threshold:
            break
        left -= width
    for _ in range(_MAX_STEP_COUNT - 1 - left_count):
        if not _move_point(context, line, right) > threshold:
            break
        right += width
    for _ in range(_MAX_SHRINK_COUNT):
        position = left + (right - left) * _draw_uniform(context)
        log_density = _move_point(context, line, position)
        if log_density > threshold:
            return log_density, abs(position - start)
        left, right = (position, right) if position < start else (left, position)
    return _move_point(context, line, start), 0.0


def _run_sweeps(context: Any) -> int:
    """`context` holds the addresses and sizes that `Updates.run_sweeps` lists."""
    size, draw_count, is_adapting = context[8], context[11], context[13]
    x = numba.carray(_to_doubles(context[4]), size)
    table = numba.carray(_to_doubles(context[5]), (context[9], 5))
    directions = numba.carray(_to_doubles(context[6]), (context[10], size))
    out = numba.carray(_to_doubles(context[7]), (draw_count, size + 1))
    origin, direction, current = np.empty(size), np.empty(size), _compute_log_density(context)
    for draw in range(draw_count):
        for step in range(context[12] * len(table)):
            row = step % len(table)
            kind, index, low, high = table[row, 0], int(table[row, 1]), table[row, 2], table[row, 3]
            if kind == GIBBS:
                current = _update_gibbs(context, x, index, int(low), int(high), current)
                continue
            if kind == UNIFORM_JUMP:
                current = _update_uniform(context, x, index, int(low), int(high), current)
                continue
            if kind == LOG_UNIFORM_JUMP:
                if is_adapting:
                    width = max(_JUMP_WIDTH_FACTOR * x[index], _MIN_JUMP_WIDTH)
                    table[row, 4] = max(table[row, 4], width)
                current = _update_log_uniform(context, x, index, table[row, 4], current)
                continue
            for i in range(size):
                origin[i] = x[i]
                direction[i] = directions[index, i] if kind == DIRECTION_SLICE else i == index
            min_step, max_step = -math.inf, math.inf
            if kind == INTEGER_SLICE:
                min_step, max_step = low - x[index], high - x[index]
            elif kind == INTEGER_TRANSFER:
                partner = int(low + _draw_uniform(context) * (high - low))
                direction[partner + (partner >= index)] = -1
            is_integer = kind < UNIFORM_JUMP
            line = x, origin, direction, min_step, max_step, is_integer
            current, distance = _update_slice(context, line, table[row, 4], current)
            if is_adapting:
                table[row, 4] += _ADAPTATION_RATE * (_WIDTH_PER_DISTANCE * distance - table[row, 4])
                table[row, 4] = min(max(table[row, 4], MIN_INTEGER_WIDTH * is_integer), _MAX_WIDTH)
        for i in range(size):
            out[draw, i] = x[i]
        out[draw, size] = current
    return 0
