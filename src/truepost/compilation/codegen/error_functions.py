"""erf, erfc and erfcx without branches, for the vectors of probit and censored likelihoods.

The relative error is below 4e-15, plus x² ulp wherever the result has the factor exp(±x²).
"""

from functools import cache
from math import factorial, pi, sqrt

import scipy
from numpy.polynomial import chebyshev

from truepost.compilation.codegen.elementary import evaluate_polynomial, exp, for_vectors
from truepost.compilation.codegen.expressions import Expression, apply, select

# (1 + 2x) erfcx(x) is a polynomial of this degree in t = (x - scale) / (x + scale), to within
# rounding error, for all x ≥ 0 (Shepherd and Laframboise 1981).
_ERFCX_DEGREE, _ERFCX_SCALE = 23, 3.75
# Below this, 1 - erfc would cancel. The series of erf(x) / x in x² is exact to 1e-17 there.
_MAX_SERIES_ARGUMENT = 0.5
_ERF_SERIES = [(-1) ** k * 2 / sqrt(pi) / (factorial(k) * (2 * k + 1)) for k in range(12)]


@for_vectors("erfcx")
def erfcx(x: Expression) -> Expression:
    scaled_tail = _compute_positive_erfcx(abs(x))
    return select(x < 0, exp(x * x) * 2 - scaled_tail, scaled_tail)


@for_vectors("erfc")
def erfc(x: Expression) -> Expression:
    tail = _compute_positive_erfc(abs(x))
    return select(x < 0, 2 - tail, tail)


@for_vectors("erf")
def erf(x: Expression) -> Expression:
    complement = apply("copysign", 1 - _compute_positive_erfc(abs(x)), x)
    return select(
        abs(x) < _MAX_SERIES_ARGUMENT, x * evaluate_polynomial(x * x, _ERF_SERIES), complement
    )


def _compute_positive_erfc(x: Expression) -> Expression:
    return exp(-(x * x)) * _compute_positive_erfcx(x)


def _compute_positive_erfcx(x: Expression) -> Expression:
    t = 1 - 2 * _ERFCX_SCALE / (x + _ERFCX_SCALE)
    return evaluate_polynomial(t, _fit_erfcx()) / (x + 0.5)


@cache
def _fit_erfcx() -> list[float]:
    """The coefficients of (x + 1/2) erfcx(x) in t, lowest order first."""
    t = chebyshev.chebpts1(8 * _ERFCX_DEGREE)
    x = _ERFCX_SCALE * (1 + t) / (1 - t)
    series = chebyshev.chebfit(t, (x + 0.5) * scipy.special.erfcx(x), _ERFCX_DEGREE)
    return [float(coefficient) for coefficient in chebyshev.cheb2poly(series)]
