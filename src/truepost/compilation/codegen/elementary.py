"""Transcendental functions without branches, for vectors. A scalar calls the C library instead.

All are correct for infinities, NaN and subnormal numbers, and accurate to 3 ulp unless they state
otherwise.
"""

import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import wraps
from math import factorial, inf, nan, pi, sqrt
from math import log as compute_log

from truepost.compilation.codegen.expressions import (
    Expression,
    Operand,
    apply,
    call,
    from_bits,
    guard,
    is_equal,
    select,
    to_bits,
    to_float,
)

type UnaryFunction = Callable[[Expression], Expression]

_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
# In a sum with this number, the last bit of the mantissa has the value 1.
_UNIT_LAST_BIT = 2.0**_MANTISSA_BITS
_LOG_2 = compute_log(2)
# The high part ends in 21 zero bits, so its product with an exponent is exact (Cody and Waite).
_LOG_2_HIGH = from_bits(to_bits(_LOG_2) >> 21 << 21)
_LOG_2_LOW = float(Decimal(2).ln() - Decimal(_LOG_2_HIGH))
# Outside this interval exp is 0 or inf, and below the last number expm1 rounds to -1.
_EXP_MIN, _EXP_MAX, _EXPM1_MIN = -746, 710, -40
# The Taylor series of (expm1(r) - r) / r**2. Its remainder is 1e-17 at |r| = log(2) / 2.
_EXP_SERIES = [1 / factorial(k) for k in range(2, 14)]
# The series of (2 atanh(s) - 2 s) / s**3 in s**2. Its remainder is 2e-17 at s = 3 - sqrt(8).
_LOG_SERIES = [2 / (2 * k + 1) for k in range(1, 10)]
# The Bernoulli numbers B2 to B14, with which Stirling's series is exact to 1e-16 from 10 on.
_BERNOULLI_NUMBERS, _STIRLING_MIN = (
    (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6),
    10,
)
# Repeated multiplication up to this exponent is as accurate as exp and log.
_MAX_INTEGER_EXPONENT = 16


def for_vectors(scalar_name: str) -> Callable[[UnaryFunction], UnaryFunction]:
    def decorate(function: UnaryFunction) -> UnaryFunction:
        return wraps(function)(lambda x: function(x) if x.is_vector else call(scalar_name, x))

    return decorate


@for_vectors("exp")
def exp(x: Expression) -> Expression:
    # With two factors, each is a normal number even if the result is subnormal or overflows.
    exponent, excess = _reduce_exponential(_clamp(x, _EXP_MIN, _EXP_MAX))
    half = _round_to_integer(exponent * 0.5)
    return (excess + 1) * _raise_two(half) * _raise_two(exponent - half)


@for_vectors("expm1")
def expm1(x: Expression) -> Expression:
    exponent, excess = _reduce_exponential(_clamp(x, _EXPM1_MIN, _EXP_MAX))
    half_scale = _raise_two(exponent - 1)
    return select(is_equal(exponent, 0), excess, (half_scale * excess + (half_scale - 0.5)) * 2)


@for_vectors("log")
def log(x: Expression) -> Expression:
    is_subnormal = x < sys.float_info.min
    normal = select(is_subnormal, x * _UNIT_LAST_BIT, x)
    # This carries into the exponent if the mantissa exceeds sqrt(2).
    shifted = apply("bits_add", normal, from_bits(to_bits(1) - to_bits(sqrt(0.5))))
    mantissa = apply("bits_and", shifted, from_bits(2**_MANTISSA_BITS - 1))
    mantissa = apply("bits_add", mantissa, sqrt(0.5))
    biased = apply("bits_lshr", shifted, from_bits(_MANTISSA_BITS))
    bias = _UNIT_LAST_BIT + _EXPONENT_BIAS
    exponent = apply("bits_add", biased, _UNIT_LAST_BIT)
    exponent -= select(is_subnormal, bias + _MANTISSA_BITS, bias)
    result = exponent * _LOG_2_HIGH + (_log1p_near_zero(mantissa - 1) + exponent * _LOG_2_LOW)
    special = select(is_equal(x, 0), -inf, select(x > 0, inf, nan))
    return select(_is_positive_and_finite(x), result, special)


@for_vectors("log1p")
def log1p(x: Expression) -> Expression:
    total = x + 1
    rounding_error = x - (total - 1)
    return log(total) + select(_is_positive_and_finite(total), rounding_error / total, 0)


@for_vectors("tanh")
def tanh(x: Expression) -> Expression:
    excess = expm1(abs(x) * -2)
    return apply("copysign", excess / (excess + 2), x)


def sigmoid(x: Expression) -> Expression:
    """It shares its exponential with `softplus`, and with both functions of -x."""
    tail = exp(-abs(x))
    return select(x < 0, tail, 1) * (1 / (tail + 1))


def softplus(x: Expression) -> Expression:
    tail = exp(-abs(x))
    if not x.is_vector:
        return select(x > 0, x, 0) + log1p(tail)
    is_large = tail > sqrt(2) - 1
    reduced = _log1p_near_zero(select(is_large, (tail - 1) * 0.5, tail))
    return select(x > 0, x, 0) + (reduced + select(is_large, _LOG_2, 0))


def log1mexp(x: Expression) -> Expression:
    """log(1 - exp(x)), by the two formulas of Mächler (2012)."""
    return select(x < -_LOG_2, log1p(-exp(x)), log(-expm1(x)))


def power(base: Expression, exponent: Expression) -> Expression:
    """For a vector, the error grows to |log(result)| ulp, as that of a rounded exponent does."""
    value = exponent.constant_value
    if value is not None and abs(value) <= _MAX_INTEGER_EXPONENT and value == int(value):
        result = to_float(1)
        for _ in range(abs(int(value))):
            result *= base
        return 1 / result if value < 0 else result
    exact = call("pow", base, exponent)
    if not exact.is_vector:
        return exact
    is_valid = _is_positive_and_finite(base) & (abs(exponent) < inf)
    return guard(is_valid, exp(exponent * log(base)), exact)


@for_vectors("gammaln")
def gammaln(x: Expression) -> Expression:
    """Stirling's series. Below 10 its error is absolute, and under 2e-14."""
    shifted, product, _ = _shift_gamma_argument(x)
    inverse = 1 / shifted
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI_NUMBERS, start=1)]
    series = inverse * evaluate_polynomial(inverse * inverse, terms)
    value = (shifted - 0.5) * (log(shifted) - 1) + (series + (compute_log(2 * pi) - 1) / 2)
    value -= log(product * select(x < _STIRLING_MIN, x, 1))
    return guard(_is_normal_and_positive(x), value, call("gammaln", x))


@for_vectors("psi")
def digamma(x: Expression) -> Expression:
    """The derivative of Stirling's series. Below 10 its error is absolute, as for `gammaln`."""
    shifted, product, derivative = _shift_gamma_argument(x)
    inverse = 1 / shifted
    terms = [b / (2 * k) for k, b in enumerate(_BERNOULLI_NUMBERS, start=1)]
    series = inverse * (inverse * evaluate_polynomial(inverse * inverse, terms) + 0.5)
    value = log(shifted) - series - derivative / product - select(x < _STIRLING_MIN, 1 / x, 0)
    return guard(_is_normal_and_positive(x), value, call("psi", x))


def _shift_gamma_argument(x: Expression) -> tuple[Expression, Expression, Expression]:
    """An argument y >= 10, the product (x + 1) ... (y - 1), and its derivative in x."""
    middle = _STIRLING_MIN // 2
    # The factors x + k and x + 10 - k have the product `pair + k * (10 - k)`.
    pair, slope = x * (x + _STIRLING_MIN), x * 2 + _STIRLING_MIN
    product, derivative = x + middle, to_float(1)
    for k in range(1, middle):
        factor = pair + k * (_STIRLING_MIN - k)
        product, derivative = product * factor, derivative * factor + product * slope
    is_small = x < _STIRLING_MIN
    return (
        select(is_small, x + _STIRLING_MIN, x),
        select(is_small, product, 1),
        select(is_small, derivative, 0),
    )


def _reduce_exponential(x: Expression) -> tuple[Expression, Expression]:
    """An integer n and a number q with exp(x) = 2**n * (1 + q)."""
    exponent = _round_to_integer(x * (1 / _LOG_2))
    remainder = (x - exponent * _LOG_2_HIGH) - exponent * _LOG_2_LOW
    series = evaluate_polynomial(remainder, _EXP_SERIES)
    return exponent, remainder + remainder * remainder * series


def _log1p_near_zero(x: Expression) -> Expression:
    """log(1 + x) = 2 atanh(x / (2 + x)), for 1 + x between sqrt(1/2) and sqrt(2)."""
    ratio = x / (x + 2)
    square = ratio * ratio
    return x - ratio * (x - square * evaluate_polynomial(square, _LOG_SERIES))


def evaluate_polynomial(x: Expression, coefficients: Sequence[Operand]) -> Expression:
    """Estrin's scheme, whose chain of dependent operations is shorter than Horner's."""
    if len(coefficients) == 1:
        return to_float(coefficients[0])
    pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
    terms: list[Operand] = [x * high + low for low, high in pairs]
    return evaluate_polynomial(x * x, [*terms, *coefficients[2 * len(terms) :]])


def _round_to_integer(x: Expression) -> Expression:
    return apply("rint", x)


def _raise_two(exponent: Expression) -> Expression:
    biased = exponent + (_UNIT_LAST_BIT + _EXPONENT_BIAS)
    return apply("bits_shl", biased, from_bits(_MANTISSA_BITS))


def _clamp(x: Expression, lower: float, upper: float) -> Expression:
    """NaN stays NaN."""
    x = select(x < lower, lower, x)
    return select(x > upper, upper, x)


def _is_positive_and_finite(x: Expression) -> Expression:
    return (x > 0) & (x < inf)


def _is_normal_and_positive(x: Expression) -> Expression:
    return (x >= sys.float_info.min) & (x < inf)
