"""The vectorized functions, against mpmath and against NumPy's special values."""

import mpmath
import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special

from truepost.compilation import GraphCompiler
from truepost.compilation.kernel import KernelFunction

MAGNITUDES = [0, 5e-324, 1e-310, 3e-308, 1e-200, 1e-17, 0.5, 1, 2, 3, 37, 709.7, 709.8, 745, 746]
EXTREMES = np.outer([1, -1], [*MAGNITUDES, 1e17, 1e300, 1.7e308, np.inf, np.nan]).ravel()
# The op, its definition in mpmath, its NumPy version, and the lower end of its domain.
FUNCTIONS = {
    "exp": (pt.exp, mpmath.exp, np.exp, -np.inf),
    "expm1": (pt.expm1, mpmath.expm1, np.expm1, -np.inf),
    "log": (pt.log, mpmath.log, np.log, 0),
    "log1p": (pt.log1p, mpmath.log1p, np.log1p, -1),
    "tanh": (pt.tanh, mpmath.tanh, np.tanh, -np.inf),
    "sigmoid": (pt.sigmoid, mpmath.sigmoid, lambda x: np.exp(special.log_expit(x)), -np.inf),
    "softplus": (pt.softplus, lambda x: mpmath.log1p(mpmath.exp(x)), special.softplus, -np.inf),
    "gammaln": (pt.gammaln, mpmath.loggamma, special.gammaln, 0),
    "digamma": (pt.psi, mpmath.digamma, special.psi, 0),
}


def evaluate_kernel(op, *arrays):
    inputs = [pt.dvector() for _ in arrays]
    shapes = [array.shape for array in arrays]
    function = GraphCompiler(inputs, [op(*inputs)]).bind({}, shapes, arrays[0].size)
    assert isinstance(function, KernelFunction)
    return function(np.concatenate(arrays))[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_the_documented_bound(name):
    op, exact_function, _, lower = FUNCTIONS[name]
    rng = np.random.default_rng(1)
    x = np.concatenate([rng.uniform(-3, 12, 500), rng.normal(1, 1e-4, 50)])
    x = np.concatenate([x, rng.choice([-1, 1], 451) * np.exp(rng.uniform(-30, 6.5, 451))])
    x = x[x > lower]
    with mpmath.workdps(40):
        expected = np.array([float(exact_function(mpmath.mpf(value))) for value in x])
    absolute_error = 2e-14 * (x < 10) if name in ("gammaln", "digamma") else 0
    error = np.abs(evaluate_kernel(op, x) - expected) - absolute_error
    assert np.max(error / np.spacing(np.abs(expected))) <= 3


@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_extreme_arguments_match_numpy(name):
    op, _, numpy_function, _ = FUNCTIONS[name]
    # Alone among ordinary numbers, so that no other lane sends its vector to a scalar function.
    x = np.column_stack([EXTREMES, np.full((EXTREMES.size, 7), 1.7)]).ravel()
    absolute_error = 2e-14 if name in ("gammaln", "digamma") else 5e-324
    np.testing.assert_allclose(evaluate_kernel(op, x), numpy_function(x), 2e-15, absolute_error)


@np.errstate(all="ignore")
def test_power_matches_numpy_for_all_pairs_of_extremes():
    base, exponent = (np.repeat(x.ravel(), 8) for x in np.meshgrid(EXTREMES, EXTREMES))
    np.testing.assert_allclose(
        evaluate_kernel(pt.pow, base, exponent), base**exponent, 3e-13, 1e-323
    )


@pytest.mark.parametrize(
    ("op", "exact_function", "scipy_function"),
    [
        (pt.erf, mpmath.erf, special.erf),
        (pt.erfc, mpmath.erfc, special.erfc),
        (pt.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), special.erfcx),
    ],
)
@np.errstate(all="ignore")
def test_error_functions_are_within_the_documented_bound(op, exact_function, scipy_function):
    rng = np.random.default_rng(2)
    x = np.concatenate([rng.uniform(-26, 26, 200), rng.normal(0, 2, 400)])
    x = np.concatenate([x, np.exp(rng.uniform(-30, 3, 100))])
    with mpmath.workdps(40):
        expected = np.array([float(exact_function(mpmath.mpf(value))) for value in x])
    error = np.abs(evaluate_kernel(op, x) / expected - 1)
    assert np.all(error < 4e-15 + x**2 * np.finfo(float).eps)
    np.testing.assert_allclose(
        evaluate_kernel(op, EXTREMES), scipy_function(EXTREMES), 6e-15, 1e-323
    )
