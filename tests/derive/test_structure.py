"""Independent parts, missing values, prior-only variables and Deterministics."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.brute import GridPosterior, assert_draws_agree, assert_moments, build_nodes
from scipy import special, stats

import truepost as tp

Y = np.array([1.3, -0.4, 2.2, 0.9, 1.8, 0.1])


def test_independent_parts_use_separate_solvers():
    with pm.Model(name="inner") as model:
        fraction = pm.Beta("fraction", 2, [3, 5], initval=[0.2, 0.3])
        pm.Binomial("k", 10, fraction, observed=pm.Data("counts", [4, 9]))
        pm.Bernoulli("more", fraction[0], observed=[1, 1, 0])
        pm.StudentT("y", 4, mu=pm.Normal("mu", 0, 3), observed=Y)
        pm.Potential("constant", pt.as_tensor(2.5))
    posterior = tp.exact(model)
    distribution = stats.beta([8, 11], [10, 6])
    assert_moments(posterior, "inner::fraction", distribution.mean(), distribution.std())
    grid = GridPosterior(
        lambda mu: stats.norm.logpdf(mu, 0, 3) + stats.t.logpdf(Y, 4, mu[:, None]).sum(1),
        mu=build_nodes(-12, 12, 300),
    )
    assert_moments(posterior, "inner::mu", *grid.compute_moments(grid.points["mu"]))
    weights = special.betaln([8, 11], [10, 6]) - special.betaln(2, [3, 5])
    evidence = grid.log_evidence + weights.sum() + np.log(210 * 10) + 2.5
    assert posterior.log_evidence == pytest.approx(evidence)


def test_normal_gamma_posterior_per_group():
    group = np.array([0, 1, 0, 1, 1, 0])
    with pm.Model() as model:
        tau = pm.Gamma("tau", 3, 2, shape=2)
        pm.Normal("y", pm.Normal("mu", 0.5, tau=0.4 * tau)[group], tau=tau[group], observed=Y)
    posterior, y = tp.exact(model), np.array([Y[group == g] for g in (0, 1)])
    rate = 2 + 1.5 * y.var(1) + 0.6 / 3.4 * (y.mean(1) - 0.5) ** 2
    distribution = stats.t(9, (0.2 + y.sum(1)) / 3.4, np.sqrt(rate / (4.5 * 3.4)))
    assert posterior.method == "closed form"
    np.testing.assert_allclose(posterior.quantile("mu", 0.03), distribution.ppf(0.03))
    np.testing.assert_allclose(posterior.mean("tau"), 4.5 / rate)
    assert_draws_agree(posterior)


def test_new_data_in_the_same_model_give_a_new_posterior():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 3), observed=pm.Data("counts", [1, 4]))
        assert tp.exact(model).mean("rate") == pytest.approx(7 / 5)
        pm.set_data({"counts": [2, 0, 9]})
        assert tp.exact(model).mean("rate") == pytest.approx(13 / 6)


@pytest.mark.filterwarnings("ignore")
def test_missing_values_follow_the_posterior_predictive():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 2), 1.5, observed=np.r_[Y, np.nan])
        pm.Poisson("k", pm.Gamma("rate", 2, 3), observed=np.array([4, np.nan, 1]))
    posterior, variance = tp.exact(model), 1 / (1 / 4 + 6 / 2.25)
    np.testing.assert_allclose(posterior.mean("y"), np.r_[Y, variance * Y.sum() / 2.25])
    np.testing.assert_allclose(posterior.sd("y"), np.r_[0 * Y, np.sqrt(variance + 2.25)])
    distribution, k = stats.nbinom(7, 5 / 6), np.arange(6)
    np.testing.assert_allclose(posterior.cdf("k", k[:, None])[:, 1], distribution.cdf(k), atol=1e-5)
    assert posterior.marginal("k_unobserved").discrete
    assert_draws_agree(posterior)


def test_prior_only_children_preserve_conjugacy():
    with pm.Model() as model:
        fraction = pm.Beta("fraction", 2, 3, shape=6)
        pm.Binomial("k", 8, fraction, observed=np.arange(6))
        pm.Normal("noisy", fraction.sum(), 0.5)
        pm.Binomial("next", 5, fraction[2])
        pm.StudentT("apart", 1.5, mu=2, sigma=3)
    posterior, distribution = tp.exact(model), stats.beta(2 + np.arange(6), 11 - np.arange(6))
    assert_moments(posterior, "fraction", distribution.mean(), distribution.std())
    assert_moments(
        posterior,
        "noisy",
        distribution.mean().sum(),
        np.sqrt(distribution.var().sum() + 0.25),
        0.01,
    )
    assert_moments(posterior, "next", stats.betabinom.mean(5, 4, 9), stats.betabinom.std(5, 4, 9))
    assert posterior.sd("apart") == np.inf
    assert posterior.quantile("apart", 0.9) == pytest.approx(stats.t.ppf(0.9, 1.5, 2, 3))


@pytest.fixture(scope="module")
def functions():
    with pm.Model() as model:
        p, rate = pm.Beta("p", 4, 7), pm.Gamma("rate", 9, 4, shape=2)
        z = pm.MvNormal("z", [1.0, -2.0], [[0.5, 0.3], [0.3, 0.4]])
        pm.Potential("keep", 0 * p + 0 * rate.sum())
        pm.Deterministic("complement", 3 - 2 * p)
        pm.Deterministic("scale", 2 / pt.sqrt(rate))
        pm.Deterministic("growth", pt.exp(-z))
        pm.Deterministic("odds", p / (1 - p))
        pm.Deterministic("ratio", rate[0] / rate[1])
        pm.Deterministic("product", z[0] * z[1])
        pm.Deterministic("exceeds", rate[0] > 2 * rate[1])
        pm.Deterministic("everything", p * rate.sum() + z[0])
    return tp.exact(model)


@pytest.mark.parametrize(
    ("name", "distribution", "tolerance"),
    [
        ("complement", stats.beta(7, 4, 1, 2), 1e-12),
        ("scale", stats.gengamma([9, 9], -2, 0, 4), 1e-12),
        ("growth", stats.lognorm(np.sqrt([0.5, 0.4]), 0, np.exp([-1, 2])), 1e-5),
        ("odds", stats.betaprime(4, 7), 1e-4),
        ("ratio", stats.betaprime(9, 9), 1e-3),
    ],
)
def test_deterministics_with_known_distributions(functions, name, distribution, tolerance):
    assert_moments(functions, name, distribution.mean(), distribution.std(), min(tolerance, 1e-5))
    for probability in (0.02, 0.7):
        np.testing.assert_allclose(
            functions.cdf(name, distribution.ppf(probability)), probability, atol=tolerance
        )


def test_deterministics_of_dependent_and_of_many_elements(functions):
    variance = 0.5 * 0.4 + 0.3**2 + 0.4 + 4 * 0.5 - 4 * 0.3
    assert_moments(functions, "product", -1.7, np.sqrt(variance), 1e-5)
    assert functions.mean("exceeds") == pytest.approx(stats.betaprime.sf(2, 9, 9), abs=1e-3)
    size = functions.marginal("everything").effective_size
    assert 1e5 < size < np.inf
    error = (functions.mean("everything") - 4 / 11 * 4.5 - 1) / functions.sd("everything")
    assert abs(error) < 4.5 / np.sqrt(size)
    assert_draws_agree(functions)


def test_custom_log_density():
    def declare(log_prior):
        with pm.Model() as model:
            mu = pm.CustomDist("mu", logp=log_prior)
            pm.Potential("y", -0.5 * pt.sum((Y - mu) * (Y - mu)) / 2.25)
        return tp.exact(model)

    normalised = declare(lambda x: -(x**2) / 8 - np.log(8 * np.pi) / 2)
    grid = GridPosterior(
        lambda mu: stats.norm.logpdf(mu, 0, 2) - ((Y - mu[:, None]) ** 2).sum(1) / 4.5,
        mu=build_nodes(-9, 9),
    )
    assert normalised.method == "closed form"
    grid.assert_matches(normalised)
    assert declare(lambda x: 0 * x).log_evidence is None
