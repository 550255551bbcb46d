"""The SIMD elementary functions, against NumPy's and SciPy's."""

import numpy as np
import pytest
from scipy import special

from truepost.numerics import elementary

rng = np.random.default_rng(3)
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 5e-324, 1.7e308, 709.7, 709.9, -745.0]
MAGNITUDES = np.append(10 ** rng.uniform(-320, 308, 5000), 10 ** rng.uniform(-3, 3, 20_000))
ARGUMENTS = np.concatenate([SPECIAL, MAGNITUDES, -MAGNITUDES])


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "log1mexp"]
)
@np.errstate(all="ignore")
def test_simd_function_matches_numpy_over_the_full_range(name):
    function = getattr(elementary, name)
    expected = np.concatenate([function(x) for x in np.array_split(ARGUMENTS, 10)])
    assert len(ARGUMENTS) / 10 < elementary.MIN_SIMD_SIZE < len(ARGUMENTS)
    np.testing.assert_allclose(function(ARGUMENTS), expected, rtol=1e-15, atol=1e-322)


@np.errstate(all="ignore")
def test_gammaln_and_power_match_scipy():
    for x in (MAGNITUDES[MAGNITUDES > 1e-300], ARGUMENTS):
        np.testing.assert_allclose(elementary.gammaln(x), special.gammaln(x), 1e-15, 2e-14)
        for exponent in np.array([[-2.0], [-1.0], [3.0], [0.37]]):
            np.testing.assert_allclose(elementary.power(x, exponent), x**exponent, 1e-13, 1e-320)


@pytest.mark.parametrize(
    "view", [np.transpose, lambda x: x[::-1, ::2], lambda x: np.broadcast_to(x[0], x.shape)]
)
def test_any_memory_layout_is_read_and_left_unchanged(view):
    x = view(np.random.default_rng(0).normal(size=(150, 40, 7)))
    original = x.copy()
    np.testing.assert_allclose(elementary.exp(x), np.exp(original), rtol=1e-15)
    np.testing.assert_array_equal(x, original)
