"""Elementary functions as branch-free loops that LLVM vectorizes.

Without AVX-512, NumPy calls libm for each element, which is several times slower. Each public
function overwrites a contiguous float64 vector with its result. The relative error is a few ulps.
"""

import math

import numpy as np

from truepost.core.types import Array
from truepost.numerics.jit import compile_inline, compile_loop

# log 2, split so that the product of the first part and any exponent is exact.
LOG2_HIGH = round(math.log(2) * 2**32) / 2**32
LOG2_LOW = -4.2009150726810846e-11
# Adding this to a float rounds it to an integer, which is then in the low bits of the sum.
ROUNDING_SHIFT = 1.5 * 2.0**52
ROUNDING_SHIFT_BITS = int(np.float64(ROUNDING_SHIFT).view(np.int64))
SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
MANTISSA_BITS, EXPONENT_BIAS = 52, 1023
# exp underflows to 0 below the first, and overflows above the second.
MIN_EXP_ARGUMENT, MAX_EXP_ARGUMENT = -746.0, 710.0
# Beyond this magnitude, the smaller of exp(x) and 1 is below the rounding error of the larger.
SATURATION_ARGUMENT = 40.0
# A smaller argument of log may be subnormal, and is first multiplied by 2 ** SUBNORMAL_EXPONENT.
MIN_UNSCALED_ARGUMENT, SUBNORMAL_EXPONENT = 1e-300, 64.0
# Series coefficients, highest order first, each truncated below 1e-16 on its reduced range.
EXPM1_SERIES = tuple(1 / math.factorial(k) for k in range(13, 1, -1))
ATANH_SERIES = tuple(2 / k for k in range(21, 1, -2))
STIRLING_SERIES = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
MIN_STIRLING_ARGUMENT = 10


@compile_inline
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@compile_inline
def _build_power_of_two(exponent: int) -> float:
    return np.int64((exponent + EXPONENT_BIAS) << MANTISSA_BITS).view(np.float64)


@compile_inline
def _reduce_exponential(x: float) -> tuple[float, float, float]:
    """p and two powers of two, where exp(x) = (1 + p) × their product. Neither overflows."""
    x = MIN_EXP_ARGUMENT if x < MIN_EXP_ARGUMENT else x
    x = MAX_EXP_ARGUMENT if x > MAX_EXP_ARGUMENT else x
    shifted = x * (1 / math.log(2)) + ROUNDING_SHIFT
    exponent = np.float64(shifted).view(np.int64) - ROUNDING_SHIFT_BITS
    rounded = shifted - ROUNDING_SHIFT
    r = (x - rounded * LOG2_HIGH) - rounded * LOG2_LOW
    half = exponent >> 1
    p = r + r * r * _evaluate_polynomial(EXPM1_SERIES, r)
    return p, _build_power_of_two(half), _build_power_of_two(exponent - half)


@compile_inline
def _compute_exp(x: float) -> float:
    p, first, second = _reduce_exponential(x)
    return (1 + p) * first * second


@compile_inline
def _compute_expm1(x: float) -> float:
    p, first, second = _reduce_exponential(x)
    scale = first * second
    return (1 + p) * first * second if x > SATURATION_ARGUMENT else p * scale + (scale - 1)


@compile_inline
def _compute_log(x: float) -> float:
    """x = m × 2^k with m in [√½, √2), and log m = 2 atanh((m - 1) / (m + 1))."""
    is_tiny = x < MIN_UNSCALED_ARGUMENT
    bits = np.float64(x * 2.0**SUBNORMAL_EXPONENT if is_tiny else x).view(np.int64)
    exponent = (bits - SQRT_HALF_BITS) >> MANTISSA_BITS
    f = np.int64(bits - (exponent << MANTISSA_BITS)).view(np.float64) - 1
    k = np.int64(exponent + ROUNDING_SHIFT_BITS).view(np.float64) - ROUNDING_SHIFT
    k = k - SUBNORMAL_EXPONENT if is_tiny else k
    s = f / (2 + f)
    log_mantissa = f - s * (f - s * s * _evaluate_polynomial(ATANH_SERIES, s * s))
    result = k * LOG2_HIGH + (log_mantissa + k * LOG2_LOW)
    result = result if x < np.inf else x
    result = -np.inf if x == 0 else result
    return np.nan if x < 0 else result


@compile_inline
def _compute_log1p(x: float) -> float:
    total = 1 + x
    correction = (x - (total - 1)) / total
    return _compute_log(total) + (correction if abs(correction) < 1 else 0.0)


@compile_loop
def apply_exp(x: Array) -> None:
    for i in range(len(x)):
        x[i] = _compute_exp(x[i])


@compile_loop
def apply_expm1(x: Array) -> None:
    for i in range(len(x)):
        x[i] = _compute_expm1(x[i])


@compile_loop
def apply_log(x: Array) -> None:
    for i in range(len(x)):
        x[i] = _compute_log(x[i])


@compile_loop
def apply_log1p(x: Array) -> None:
    for i in range(len(x)):
        x[i] = _compute_log1p(x[i])


@compile_loop
def apply_sigmoid(x: Array) -> None:
    for i in range(len(x)):
        x[i] = 1 / (1 + _compute_exp(-x[i]))


@compile_loop
def apply_softplus(x: Array) -> None:
    for i in range(len(x)):
        x[i] = (x[i] if x[i] > 0 else 0.0) + _compute_log1p(_compute_exp(-abs(x[i])))


@compile_loop
def apply_log1mexp(x: Array) -> None:
    """log(1 - exp(x)). `correction` restores the digits that rounding 1 - exp(x) to 1 loses."""
    for i in range(len(x)):
        complement = -_compute_expm1(x[i])
        correction = ((1 - complement) - _compute_exp(x[i])) / complement
        x[i] = _compute_log(complement) + (correction if complement > 0.5 else 0.0)


@compile_loop
def apply_tanh(x: Array) -> None:
    for i in range(len(x)):
        decay = _compute_expm1(-2 * abs(x[i]))
        x[i] = math.copysign(decay / (decay + 2), x[i])


@compile_loop
def apply_gammaln(x: Array) -> None:
    """Stirling's series after a shift, for finite x > 0. Near 1 and 2, the error is 1e-14."""
    for i in range(len(x)):
        product = 1.0
        for k in range(MIN_STIRLING_ARGUMENT):
            product *= x[i] + k
        is_small = x[i] < MIN_STIRLING_ARGUMENT
        z = x[i] + MIN_STIRLING_ARGUMENT if is_small else x[i]
        inverse = 1 / z
        series = inverse * _evaluate_polynomial(STIRLING_SERIES, inverse * inverse)
        stirling = (z - 0.5) * _compute_log(z) - z + (math.log(2 * math.pi) / 2 + series)
        x[i] = stirling - _compute_log(product if is_small else 1.0)
