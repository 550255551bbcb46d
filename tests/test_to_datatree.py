"""Independent draws from a reference, in the layout that ArviZ and PyMC read."""

from dataclasses import replace

import arviz as az
import numpy as np
import pymc as pm
import pytest

import truepost as tp

X, Y = np.array([0.5, 1.5, -2.0, 3.0, 0.2]), np.array([1.9, 4.2, -3.1, 7.4, 0.3])
PRIOR_SD, NOISE_SD = 2.5, 0.7


@pytest.fixture
def model():
    with pm.Model(coords={"term": ["intercept", "slope"], "row": list("abcde")}) as model:
        x, beta = pm.Data("x", X, dims="row"), pm.Normal("beta", 0, PRIOR_SD, dims="term")
        mu = pm.Deterministic("mu", beta[0] + beta[1] * x, dims="row")
        pm.Normal("y", mu, NOISE_SD, observed=Y, dims="row")
    return model


def test_draws_are_independent_labelled_and_follow_the_posterior(model):
    idata = tp.find_reference(model, seed=1).to_datatree(draws=900, chains=3, seed=2)
    beta, design = idata["posterior"]["beta"], np.column_stack([np.ones(5), X])
    assert dict(beta.sizes) == {"chain": 3, "draw": 900, "term": 2}
    assert list(beta["term"].values) == ["intercept", "slope"]
    covariance = np.linalg.inv(design.T @ design / NOISE_SD**2 + np.eye(2) / PRIOR_SD**2)
    errors = beta.mean(("chain", "draw")) - covariance @ design.T @ Y / NOISE_SD**2
    assert np.all(np.abs(errors) < 4 * np.sqrt(np.diag(covariance) / 2700))
    np.testing.assert_allclose(idata["posterior"]["mu"], beta.values @ design.T)
    assert az.ess(idata)["beta"].min() > 2000
    assert tp.compare(idata, model).verdict == "pass"
    idata["posterior"]["beta"] = beta + 0.3 * np.sqrt(np.diag(covariance))
    assert tp.compare(idata, model).verdict == "fail"


def test_data_are_those_of_the_reference_and_serve_posterior_prediction(model):
    posterior = tp.exact(model)
    pm.set_data({"x": 2 * X}, model)
    idata = posterior.to_datatree(draws=200, seed=1)
    np.testing.assert_array_equal(idata["constant_data"]["x"], X)
    np.testing.assert_array_equal(idata["observed_data"]["y"].sel(row=["d"]), Y[[3]])
    pm.set_data({"x": X}, model)
    predictive = pm.sample_posterior_predictive(
        idata, model, random_seed=1, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    residuals = predictive["posterior_predictive"]["y"] - idata["posterior"]["mu"]
    assert float(residuals.std()) == pytest.approx(NOISE_SD, rel=0.06)


def test_a_textbook_posterior_is_reproducible_and_has_its_data():
    posterior = tp.exact(tp.models.BetaBernoulli())
    first, second = (posterior.to_datatree(50, 2, seed=3) for _ in range(2))
    assert first.equals(second)
    assert "observed_data" in first


def test_more_draws_than_the_effective_size_warn(model):
    with pytest.warns(UserWarning, match="effective size of 1,500"):
        replace(tp.exact(model), effective_size=1500).to_datatree(seed=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"draws": 0}, "draws must"), ({"chains": 1.5}, "chains must"), ({"draws": 10**9}, "limit")],
)
def test_invalid_sizes_are_refused(model, options, message):
    with pytest.raises(tp.InputError, match=message):
        tp.exact(model).to_datatree(**options)
