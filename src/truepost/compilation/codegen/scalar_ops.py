"""PyTensor's scalar ops as expressions. Integers are float64 too, and so are exact up to 2**53."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf, log

import numpy as np
import pytensor.scalar as ps

from truepost.compilation.codegen import elementary, error_functions
from truepost.compilation.codegen.expressions import (
    Expression,
    apply,
    call,
    is_equal,
    select,
    to_boolean,
)
from truepost.compilation.codegen.externals import SPECIAL_FUNCTIONS
from truepost.compilation.codegen.views import UnsupportedGraphError

type ScalarFunction = Callable[..., Expression]


def _divide(numerator: Expression, denominator: Expression) -> Expression:
    """As under PyTensor's fast-math flags, a loop multiplies by an invariant reciprocal."""
    if numerator.is_vector and not denominator.is_vector:
        return numerator * (1 / denominator)
    return numerator / denominator


def _compute_remainder(x: Expression, y: Expression) -> Expression:
    """The remainder with the sign of `y`, as in Python."""
    remainder = call("fmod", x, y)
    return select(to_boolean(remainder) & ((remainder < 0) ^ (y < 0)), remainder + y, remainder)


def _fold(function: ScalarFunction) -> ScalarFunction:
    return lambda *operands: reduce(function, operands)


_LOGICAL_FUNCTIONS: dict[type, ScalarFunction] = {
    ps.AND: _fold(operator.and_),
    ps.OR: _fold(operator.or_),
    ps.XOR: _fold(operator.xor),
    ps.Invert: operator.invert,
}
_FUNCTIONS: dict[type, ScalarFunction] = {
    ps.Add: _fold(operator.add),
    ps.Mul: _fold(operator.mul),
    ps.Sub: operator.sub,
    ps.TrueDiv: _divide,
    ps.IntDiv: lambda x, y: apply("rint", (x - _compute_remainder(x, y)) / y),
    ps.Mod: _compute_remainder,
    ps.Pow: elementary.power,
    ps.Neg: operator.neg,
    ps.Abs: abs,
    ps.Sign: lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    ps.Reciprocal: lambda x: 1 / x,
    ps.Sqr: lambda x: x * x,
    ps.Sqrt: partial(apply, "sqrt"),
    ps.Floor: partial(apply, "floor"),
    ps.Ceil: partial(apply, "ceil"),
    ps.Trunc: partial(apply, "trunc"),
    ps.RoundHalfToEven: partial(apply, "rint"),
    ps.RoundHalfAwayFromZero: partial(apply, "round"),
    ps.Maximum: _fold(partial(apply, "maximum")),
    ps.Minimum: _fold(partial(apply, "minimum")),
    ps.Clip: lambda x, lower, upper: select(x < lower, lower, select(x > upper, upper, x)),
    ps.Switch: select,
    ps.Identity: lambda x: x,
    ps.Second: lambda _, x: x,
    ps.LT: operator.lt,
    ps.LE: operator.le,
    ps.GT: operator.gt,
    ps.GE: operator.ge,
    ps.EQ: is_equal,
    ps.NEQ: partial(apply, "une"),
    ps.IsNan: lambda x: apply("uno", x, x),
    ps.IsInf: lambda x: is_equal(abs(x), inf),
    ps.Exp: elementary.exp,
    ps.Expm1: elementary.expm1,
    ps.Log: elementary.log,
    ps.Log1p: elementary.log1p,
    ps.Log1mexp: elementary.log1mexp,
    ps.Log10: lambda x: elementary.log(x) / log(10),
    ps.Sigmoid: elementary.sigmoid,
    ps.Softplus: elementary.softplus,
    ps.Tanh: elementary.tanh,
    ps.GammaLn: elementary.gammaln,
    ps.Psi: elementary.digamma,
    ps.Erf: error_functions.erf,
    ps.Erfc: error_functions.erfc,
    ps.Erfcx: error_functions.erfcx,
    ps.Exp2: partial(call, "exp2"),
    ps.Log2: partial(call, "log2"),
    ps.Sin: partial(call, "sin"),
    ps.Cos: partial(call, "cos"),
    ps.Tan: partial(call, "tan"),
    ps.Sinh: partial(call, "sinh"),
    ps.Cosh: partial(call, "cosh"),
    ps.ArcSin: partial(call, "asin"),
    ps.ArcCos: partial(call, "acos"),
    ps.ArcTan: partial(call, "atan"),
    ps.ArcTan2: partial(call, "atan2"),
    ps.ArcSinh: partial(call, "asinh"),
    ps.ArcCosh: partial(call, "acosh"),
    ps.ArcTanh: partial(call, "atanh"),
}


def get_scalar_function(op: ps.ScalarOp, input_dtypes: Sequence[str], dtype: str) -> ScalarFunction:
    """The implementation of `op` for an output of type `dtype`."""
    op_type, kind = type(op), np.dtype(dtype).kind
    is_integral = all(np.dtype(x).kind in "biu" for x in input_dtypes)
    numpy_name = getattr(op, "nfunc_spec", None) or ("",)
    if op_type is ps.Cast:
        return partial(cast, dtype=dtype)
    if op_type in _LOGICAL_FUNCTIONS and kind == "b":
        return _LOGICAL_FUNCTIONS[op_type]
    # These two must be exact, since the result may be rounded or compared.
    if op_type is ps.Pow and is_integral:
        return partial(call, "pow")
    if op_type is ps.TrueDiv and np.dtype(input_dtypes[0]).kind in "biu":
        return operator.truediv
    if function := _FUNCTIONS.get(op_type):
        return (lambda *operands: to_boolean(function(*operands))) if kind == "b" else function
    if (name := numpy_name[0].removeprefix("scipy.special.")) in SPECIAL_FUNCTIONS:
        return partial(call, name)
    raise UnsupportedGraphError(f"The scalar op {op} has no implementation for {dtype}.")


def cast(x: Expression, dtype: str) -> Expression:
    if dtype == "float64":
        return x
    if dtype == "float32":
        return apply("round_to_float32", x)
    return to_boolean(x) if dtype == "bool" else apply("trunc", x)
