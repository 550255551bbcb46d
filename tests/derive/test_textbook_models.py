"""Each textbook model with a closed form, written in PyMC, against its reference."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.brute import assert_moments

import truepost as tp
from truepost import models

ROWS = np.random.default_rng(4).normal(size=(9, 3)) * [1, 2, 3] + [0.5, -2, 1]
X, Y, W = ROWS.T
COV = np.array([[2, 0.6, -0.3], [0.6, 1.5, 0.2], [-0.3, 0.2, 0.8]])
NOISE = {"prior_df": 5, "prior_noise_var": 0.7}


def declare_noise_sd(name, guess=0.7):
    return pt.sqrt(pm.InverseGamma(name, 2.5, 2.5 * np.array(guess)))


def declare_beta_bernoulli():
    pm.Bernoulli("k", pm.Beta("theta", 2, 3.5), observed=[1, 0, 1])
    return models.BetaBernoulli(2, 3.5), [1, 0, 1]


def declare_gaussian_mean():
    pm.Normal("x", pm.Normal("theta", 0.4, 3), 0.5, observed=X)
    return models.GaussianMean(0.4, 9, 0.25), X


def declare_gaussian():
    sigma = pm.Deterministic("sigma", declare_noise_sd("variance"))
    pm.Normal("x", pm.Normal("mu", 0.4, sigma / 3), sigma, observed=X)
    return models.Gaussian(0.4, 9, **NOISE), X


def declare_dirichlet():
    labels = np.array([0, 2, 2, 1, 2, 0])
    pm.Categorical("x", pm.Dirichlet("theta", [2, 0.3, 3]), observed=labels)
    return models.Dirichlet((2, 0.3, 3)), np.array(list("abc"))[labels]


def declare_cos_uniform():
    pm.Deterministic("u", pt.cos(2 * np.pi * pm.Uniform("w", 0, 1)))
    return models.CosUniform(), None


def declare_u_squared():
    sd = declare_noise_sd("r")
    c = pm.Normal("coefficients", [1, 2, 3], sd / np.array([2, 3, 4]))
    pm.Normal("x", c[0] + c[1] * X + c[2] * X**2, sd, observed=Y)
    return models.USquared((1, 2, 3), (4, 9, 16), **NOISE), ROWS[:, :2]


def declare_linear_pair():
    sd = declare_noise_sd("R")
    pm.Normal("y", pm.Normal("a", 0.4, sd / 3) * X, sd, observed=Y)
    return models.LinearPair(0.4, 9, **NOISE), ROWS[:, :2]


def declare_polynomial():
    weights = pm.Normal("weights", 0, 3, shape=10)
    pm.Normal("y", X[:, None] ** np.arange(10) @ weights, 0.5, observed=Y)
    return models.Polynomial(9, 9, 0.25), ROWS[:, :2]


def declare_noisy_ellipse_angles():
    sigma = pm.Deterministic("sigma", declare_noise_sd("variance", (0.7, 2)))
    mu, s = pm.Normal("mu", [1, 2], sigma / 3), pm.Normal("s", [3, 4], sigma / 3)
    pm.Normal("point", mu + s * np.c_[np.cos(W), np.sin(W)], sigma, observed=ROWS[:, :2])
    return models.NoisyEllipseAngles((1, 2), (3, 4), 9, 5, (0.7, 2)), ROWS


def declare_pca_latent():
    pm.Normal("x", np.arange(1, 4) + pm.Normal("h", shape=(9, 2)) @ COV[:2], 0.5, observed=ROWS)
    return models.PcaLatent(COV[:, :2], 0.25, (1, 2, 3)), ROWS


def declare_correlated_beliefs():
    pm.Normal("value", pm.MvNormal("theta", [1, 2, 3], COV)[[2, 0, 2]], [4, 2, 4], observed=X[:3])
    return models.CorrelatedBeliefs((1, 2, 3), COV, (4, 9, 16)), ([2, 0, 2], X[:3])


def declare_covariance():
    cov = pm.Deterministic("cov", pt.linalg.inv(pm.Wishart("precision", 9, np.linalg.inv(COV))))
    pm.MvNormal("x", pm.MvNormal("mu", [1, 2, 3], cov / 0.4), cov, observed=ROWS)
    return models.Covariance(None, (1, 2, 3), 0.4, 9, COV), ROWS


@pytest.mark.parametrize(
    "declare_model",
    [
        declare_beta_bernoulli,
        declare_gaussian_mean,
        declare_gaussian,
        declare_dirichlet,
        declare_cos_uniform,
        declare_u_squared,
        declare_linear_pair,
        declare_polynomial,
        declare_noisy_ellipse_angles,
        declare_pca_latent,
        declare_correlated_beliefs,
        declare_covariance,
    ],
)
def test_derived_posterior_matches_textbook_reference(declare_model):
    with pm.Model() as model:
        textbook, data = declare_model()
    derived, reference = tp.exact(model), textbook.posterior(data)
    assert derived.method == "closed form"
    assert derived.log_evidence == pytest.approx(reference.log_evidence, abs=1e-9)
    for name in reference.names:
        assert_moments(derived, name, reference.mean(name), reference.sd(name), 1e-8)
        # The cosine is not monotone, so its CDF comes from quasi-random points.
        tolerance = 1e-4 if name == "u" else 1e-8
        x = reference.quantile(name, 0.2)
        np.testing.assert_allclose(derived.cdf(name, x), reference.cdf(name, x), atol=tolerance)
    assert set(reference.names) <= set(derived.sample(2, seed=1))


def test_built_covariance_model_matches_reference():
    textbook = models.Covariance()
    derived, reference = tp.exact(textbook.build()), textbook.posterior()
    for name in reference.names:
        assert_moments(derived, name, reference.mean(name), reference.sd(name), 1e-4)
