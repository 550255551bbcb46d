"""A posterior is called improper, or is returned, only where that is established."""

import numpy as np
import pymc as pm
import pytest

import truepost as tp
from truepost import derive


@pytest.mark.parametrize("has_flat_prior", [False, True])
@pytest.mark.parametrize("has_unknown_scale", [False, True])
def test_ill_conditioned_gaussian_is_not_improper(has_flat_prior, has_unknown_scale):
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 1e9), pm.Normal("b", 0, 1e9)
        sigma = pm.LogNormal("sigma", -20, 0.1) if has_unknown_scale else 1e-6
        pm.Normal("y", a + b, sigma, observed=0.3)
        if has_flat_prior:
            pm.Normal("z", pm.Flat("c") + a + b, 2, observed=1.0)
    with pytest.raises(tp.NoExactPosterior) as error:
        tp.exact(model)
    assert not isinstance(error.value, tp.ImproperPosterior)


def test_collinear_flat_coefficients_are_improper():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("a") + 3 * pm.Flat("b"), 1e-6, observed=[0.3, 0.2])
    with pytest.raises(tp.ImproperPosterior):
        tp.exact(model)


def test_shape_that_rounds_to_zero_is_not_improper():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1e-20, 2), observed=[0, 0])
    with pytest.raises(tp.NoExactPosterior) as error:
        tp.exact(model)
    assert not isinstance(error.value, tp.ImproperPosterior)


@pytest.mark.parametrize("term", ["flat", "potential"])
def test_importance_sampling_requires_established_propriety(term):
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(80, 22)), rng.integers(2, size=80)
    with pm.Model() as model:
        beta = pm.Flat("beta", shape=22) if term == "flat" else pm.Normal("beta", 0, 2, shape=22)
        pm.Bernoulli("y", logit_p=design @ beta, observed=y)
        if term == "potential":
            pm.Potential("reward", pm.math.log1pexp(beta[0] * beta[1]))
    with pytest.raises(tp.NoExactPosterior, match="too many to establish"):
        derive.importance(model, seed=1)


@pytest.mark.parametrize(("nu", "sigma"), [(0.02, 1), (1, 1e15)])
def test_flat_prior_with_a_slowly_decaying_likelihood_is_not_improper(nu, sigma):
    with pm.Model() as model:
        x = pm.Flat("x")
        pm.StudentT("z", nu=nu, mu=x, sigma=sigma, observed=1.0)
        pm.Bernoulli("y", logit_p=x, observed=[1, 1])
    with pytest.raises(tp.NoExactPosterior) as error:
        tp.exact(model)
    assert not isinstance(error.value, tp.ImproperPosterior)
