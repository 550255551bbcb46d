"""A moment that diverges where no draw reaches is not reported as finite."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import stats

import truepost as tp
from truepost.laplace import estimate_posterior

SOLVERS = [tp.exact, lambda model: estimate_posterior(model, seed=3)]
SUCCESSES = [9, 4, 3, 5, 0, 4]


def find_finite_moments(posterior, name):
    """A boolean array shaped (moment, element)."""
    marginal = posterior.marginal(name)
    return np.isfinite([marginal.get_moment(x).filled(np.nan).ravel() for x in ("mean", "sd")])


@pytest.mark.parametrize("solve", SOLVERS, ids=["derived", "laplace"])
def test_exponential_of_a_student_t_effect(solve):
    # With f failures, the likelihood decays as exp(-f t), so E exp(p t) is finite for p ≤ f.
    with pm.Model() as model:
        t = pm.StudentT("t", nu=15, sigma=pm.Gamma("s", 10, 100), shape=6)
        pm.Binomial("y", 9, logit_p=t, observed=SUCCESSES)
        pm.Deterministic("odds", pt.exp(t))
        pm.Deterministic("power", 1.5**t)
        pm.Deterministic("probability", pt.exp(t) / (1 + pt.exp(t)))
    posterior = solve(model)
    for name in ("odds", "power"):
        assert_equal(find_finite_moments(posterior, name), [np.less(SUCCESSES, 9)] * 2)
    assert find_finite_moments(posterior, "probability").all()


@pytest.mark.parametrize("solve", SOLVERS, ids=["derived", "laplace"])
def test_exponential_of_a_normal_effect_under_an_exponential_scale(solve):
    with pm.Model() as model:
        t = pm.Normal("t", 0, pm.Exponential("s", 5), shape=6)
        pm.Binomial("y", 4, logit_p=t, observed=[4, 2, 1, 3, 0, 2])
        pm.Deterministic("odds", pt.exp(t))
    is_finite = find_finite_moments(solve(model), "odds")
    assert not is_finite[:, 0].any()
    assert is_finite[0, [1, 2, 4, 5]].all()


@pytest.mark.parametrize("solve", SOLVERS, ids=["derived", "laplace"])
def test_divisor_that_touches_zero(solve):
    # The reciprocal of a noncentral chi-square with k degrees has the moments below k / 2.
    with pm.Model() as model:
        x = pm.Normal("x", 1.8, 0.6, shape=4)
        pm.Deterministic("touching", 1 / (x**2).sum())
        pm.Deterministic("shifted", 1 / (2 + (x**2).sum()))
        pm.Deterministic("distant", 1 / ((x + 20) ** 2).sum())
        pm.Deterministic("direction", x / pt.sqrt((x**2).sum()))
    posterior = solve(model)
    assert_equal(find_finite_moments(posterior, "touching"), [[True], [False]])
    expected = stats.ncx2(4, 36, scale=0.36).expect(lambda y: 1 / y)
    assert_allclose(posterior.mean("touching"), expected, rtol=0.02)
    for name in ("shifted", "distant", "direction"):
        assert find_finite_moments(posterior, name).all()
