"""Models with discrete variables or no gradient. Means are held to 5 Monte Carlo errors."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from arviz_stats.base import array_stats
from sampling.test_model_kinds import has_mean
from scipy import special, stats

import truepost as tp
from truepost.errors import SamplingError
from truepost.sampling import Sampler


def test_each_kind_of_discrete_support():
    weights = np.array([0.5, 0.0, 0.2, 0.3])
    values = np.arange(-300, 701)
    log_weights = np.logaddexp(-((values + 200) ** 2) / 800, 0.7 - (values - 500) ** 2 / 1800)
    with pm.Model() as model:
        # A Metropolis update that always flips would keep these two equal.
        pm.Bernoulli("fair", 0.5, shape=2)
        pm.Categorical("category", weights)
        bimodal = pm.DiscreteUniform("bimodal", -300, 700)
        pm.Potential("modes", pt.as_tensor(log_weights)[bimodal + 300])
        pm.Binomial("thinned", pm.Poisson("count", 140), 0.02)
        pm.Geometric("skewed", 0.15)
        pm.Multinomial("cells", 30, [0.6, 0.1, 0.3])
    draws = Sampler(model).run(seed=1).values
    assert has_mean(1.0 * (draws["fair"][..., 0] == draws["fair"][..., 1]), 0.5)
    assert has_mean(draws["category"], weights @ np.arange(4))
    assert not np.any(draws["category"] == 1)
    assert has_mean(draws["bimodal"], special.softmax(log_weights) @ values)
    assert has_mean(draws["count"], 140)
    assert has_mean((draws["count"] - 140) ** 2, 140)
    assert not has_mean((draws["count"] - 140) ** 2, 170)
    assert has_mean(draws["thinned"], 2.8)
    assert has_mean(1.0 * (draws["skewed"] == 1), 0.15)
    assert np.all(draws["cells"].sum(axis=-1) == 30)
    assert has_mean((draws["cells"][..., 1] - 3) ** 2, 2.7)


def test_zero_inflated_counts_visit_both_modes():
    with pm.Model() as model:
        pm.ZeroInflatedPoisson("count", 0.6, [80, 3])
    draws = Sampler(model).run(seed=1).values["count"]
    assert has_mean(1.0 * (draws[..., 0] == 0), 0.4)
    assert has_mean(draws[..., 0], 48)
    assert has_mean(1.0 * (draws[..., 1] == 1), 0.6 * stats.poisson.pmf(1, 3))
    assert not has_mean(1.0 * (draws[..., 0] == 0), 0.55)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_multinomial_cells_exchange_counts():
    counts = np.ma.masked_array([[5, 0, 0, 5], [8, 2, 5, 5]], [[0, 1, 1, 0], [0, 0, 0, 0]])
    with pm.Model() as model:
        pm.Multinomial("cells", 20, [0.5, 0.1, 0.3, 0.1], observed=counts)
    # PyMC's initial point does not sum to 20.
    with pytest.raises(SamplingError, match="No initial point"):
        Sampler(model).run(seed=1)
    chains = Sampler(model).run(seed=1, initial_values={"cells_unobserved": np.array([5, 5])})
    assert has_mean(chains.values["cells_unobserved"][..., 0], 2.5)


def test_a_point_of_infinite_density_does_not_absorb_the_chain():
    with pm.Model() as model:
        pm.Bernoulli("coin", 0.3)
        x = pm.Normal("x", 0.4, 1.3)
        pm.Potential("overflow", pt.where(x > 4, np.inf, 0))
    draws = Sampler(model).run(seed=1).values["x"]
    assert has_mean(draws, stats.truncnorm.mean(-np.inf, 3.6 / 1.3, 0.4, 1.3))


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_flat_density_raises_an_error_that_names_the_variable(dtype):
    with pm.Model() as model:
        pm.Bernoulli("coin", 0.3)
        pm.CustomDist("level", logp=lambda x: pt.zeros(x.shape), dtype=dtype)
    with pytest.raises(SamplingError, match="draws of level grew without bound"):
        Sampler(model).run(seed=1)


def build_shifted_normals(size, shift=lambda x: x):
    with pm.Model() as model:
        mean = 0.5 * pm.Bernoulli("coin", 0.3) + shift(pm.Normal("offset", 0.2, 0.1))
        pm.Normal("y", mean + pm.Normal("x", 0, 1.2, shape=size), 0.9, observed=np.full(size, 0.5))
    return model


@pytest.mark.parametrize(
    ("size", "has_gradient", "uses_nuts"), [(3, True, False), (35, True, True), (35, False, True)]
)
def test_continuous_variables_beside_a_discrete_one(size, has_gradient, uses_nuts):
    opaque_identity = pytensor.wrap_py([pt.dscalar], [pt.dscalar])(np.array)
    model = build_shifted_normals(size, pt.identity if has_gradient else opaque_identity)
    sampler = Sampler(model)
    chains = sampler.run(seed=1, chains=2, draws=250, tune=100)
    assert ("NUTS" in chains.sampler) == ("energy" in chains.stats) == uses_nuts
    sd = np.sqrt(0.01 + 2.25 / size)
    odds = 0.3 / 0.7 * stats.norm.pdf(0.5, 0.7, sd) / stats.norm.pdf(0.5, 0.2, sd)
    residual = 0.3 - 0.5 * odds / (1 + odds)
    assert has_mean(chains.values["coin"], odds / (1 + odds))
    assert has_mean(chains.values["x"].mean(axis=-1), 1.44 / size / sd**2 * residual)
    assert has_mean(chains.values["x"].var(axis=-1, ddof=1), 1.44 * 0.81 / 2.25)
    assert not has_mean(chains.values["x"].var(axis=-1, ddof=1), 1.44)
    one, two = (sampler.run(seed=1, chains=2, draws=5, tune=20, cores=x) for x in (1, 2))
    assert np.array_equal(one.values["x"], two.values["x"])


def test_correlated_coefficients_on_different_scales_mix():
    year = np.arange(1990, 2020)
    y = np.random.default_rng(1).normal(0.03 * (year - 2000) + (year > 2008), 0.4)
    with pm.Model() as model:
        b, change = pm.Normal("b", 0, [300, 1, 2]), pm.DiscreteUniform("change", 1995, 2015)
        pm.Normal("y", b[0] + b[1] * year + b[2] * (year > change), 0.4, observed=y)
    draws = tp.sample(model, seed=1)
    assert array_stats.ess(draws.posterior["b"].to_numpy()[..., 0]) > 1000
    assert tp.compare(draws, tp.exact(model), seed=1).verdict == "pass"


def test_a_proposed_index_that_is_out_of_range_is_rejected():
    means = np.array([0.2, 1.5, -0.7])
    with pm.Model() as model:
        index = pm.Truncated("index", pm.Poisson.dist(1.3), upper=2)
        pm.Normal("y", pt.as_tensor(means)[index], 0.8, observed=0.4)
    weights = stats.poisson.pmf(range(3), 1.3) * stats.norm.pdf(0.4, means, 0.8)
    draws = Sampler(model).run(seed=1).values["index"]
    assert set(draws.flat) == {0, 1, 2}
    assert has_mean(draws, weights @ np.arange(3) / weights.sum())


def test_calibration_refits_each_simulated_data_set():
    report = tp.calibrate(build_shifted_normals(3), simulations=100, draws=100, tune=50, seed=1)
    assert report.verdict == "pass"
