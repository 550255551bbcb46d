"""Elementary functions of float64 arrays: by NumPy for a small array, and SIMD for a large one."""

from collections.abc import Callable

import numpy as np
import scipy

from truepost.core.types import Array

# A computation with only smaller arrays does not repay Numba's start-up.
MIN_SIMD_SIZE = 32_768


def _dispatch_by_size(
    name: str,
    function: Callable[[Array], Array],
    is_supported: Callable[[Array], bool] = lambda _: True,
) -> Callable[[Array], Array]:
    def evaluate(x: Array) -> Array:
        if x.size < MIN_SIMD_SIZE or not is_supported(x):
            return function(x)
        from truepost.numerics import simd_math

        result = np.array(x, float, order="K")
        getattr(simd_math, f"apply_{name}")(result.ravel(order="K"))
        return result

    return evaluate


def _is_positive_finite(x: Array) -> bool:
    return bool(x.min() > 0 and x.max() < np.inf)


exp = _dispatch_by_size("exp", np.exp)
expm1 = _dispatch_by_size("expm1", np.expm1)
log = _dispatch_by_size("log", np.log)
log1p = _dispatch_by_size("log1p", np.log1p)
tanh = _dispatch_by_size("tanh", np.tanh)
sigmoid = _dispatch_by_size("sigmoid", lambda x: 1 / (1 + np.exp(-x)))
softplus = _dispatch_by_size("softplus", lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))
# The two formulas are equally accurate near -log 2.
log1mexp = _dispatch_by_size(
    "log1mexp", lambda x: np.where(x < -0.7, np.log1p(-np.exp(x)), np.log(-np.expm1(x)))
)
gammaln = _dispatch_by_size("gammaln", lambda x: scipy.special.gammaln(x), _is_positive_finite)


def power(base: Array, exponent: Array) -> Array:
    """`base ** exponent`. In a large array, the relative error is about eps × |log result|."""
    scalar = exponent.item() if exponent.size == 1 and base.dtype.kind == "f" else None
    if scalar == 2:
        return base * base
    if np.broadcast(base, exponent).size < MIN_SIMD_SIZE:
        return base**exponent
    match scalar:
        case -1:
            return 1 / base
        case -2:
            return np.square(1 / base)
        case 0.5:
            return np.sqrt(base)
    # An integer exponent keeps its exact result, which a comparison may depend on.
    if (
        _is_positive_finite(base)
        and np.isfinite(exponent).all()
        and (exponent != np.rint(exponent)).any()
    ):
        return exp(exponent * log(base))
    return base**exponent
