"""Supports that a child's parameter checks or a transform restrict."""

from functools import partial

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from derive.brute import GridPosterior, assert_draws_agree, assert_moments, build_nodes
from pymc.distributions import transforms
from scipy import special, stats

import truepost as tp
from truepost import derive
from truepost.derive import verification


def declare_parent():
    x = pm.Normal("x", 0.2, 2)
    pm.Normal("y", x, 0.8, observed=0.5)
    return x


def compute_parent_log_density(x):
    return stats.norm.logpdf(x, 0.2, 2) + stats.norm.logpdf(0.5, x, 0.8)


@pytest.mark.parametrize(
    ("declare_child", "low", "high"),
    [
        (lambda x: pm.Poisson("child", x), 0, 8),
        (lambda x: pm.Bernoulli("child", x), 0, 1),
        (lambda x: pm.Binomial("child", 7, (x + 1) / 3), -1, 2),
        (lambda x: pm.Normal("child", 0, x), 0, 8),
        (lambda x: pm.Normal("child", 0, tau=1 - x), -8, 1),
        (lambda x: pm.StudentT("child", 4, mu=0, sigma=x), 0, 8),
        (lambda x: pm.Gamma("child", 2, x - 0.3), 0.3, 8),
        (lambda x: pm.Exponential("child", x), 0, 8),
        (lambda x: pm.Beta("child", x + 1, 2 - x), -1, 2),
        (lambda x: pm.Uniform("child", x, 1.5), -8, 1.5),
        (lambda x: pm.Poisson("child", 1 + x * np.array([1, -2])), -1, 0.5),
        (lambda x: pm.Poisson("child", 1 - x**2), -1, 1),
        (lambda x: pm.Laplace("child", pt.log(x), 1), 0, 8),
        (lambda x: pm.Normal("child", pt.log(x), 1), 0, 8),
        (lambda x: pm.Poisson("child", pt.sqrt(x)), 0, 8),
        (lambda x: pm.Laplace("child", pt.arcsin(x), 1), -1, 1),
        (lambda x: pm.Laplace("child", pt.switch(x > -1, pt.log(x), 0), 1), None, None),
    ],
)
def test_unobserved_child_restricts_its_parent(declare_child, low, high):
    with pm.Model() as model:
        declare_child(declare_parent())
    intervals = [(-8, -1), (0, 8)] if low is None else [(low, high)]
    axis = np.concatenate([build_nodes(*interval) for interval in intervals], axis=1)
    GridPosterior(compute_parent_log_density, x=axis).assert_matches(tp.exact(model), 1e-4)


@pytest.mark.parametrize("solve", [derive.exact, partial(derive.importance, seed=1)])
def test_forecast_is_a_mixture_over_the_restricted_parent(solve):
    with pm.Model() as model:
        pm.Poisson("forecast", 1 - declare_parent() ** 2)
    grid, posterior = GridPosterior(compute_parent_log_density, x=build_nodes(-1, 1)), solve(model)
    rate = 1 - grid.points["x"] ** 2
    # Importance sampling has an effective size of at least 2,000, so 0.1 sd is 4 standard errors.
    tolerance = 1e-3 if solve is derive.exact else 0.1
    assert_moments(posterior, "forecast", *grid.compute_moments(rate, rate), tolerance)


def test_unobserved_child_of_a_wishart_diagonal_keeps_the_closed_form():
    with pm.Model() as model:
        precision = pm.Wishart("precision", 5, np.diag([1.0, 2.0, 0.5]))
        pm.Exponential("forecast", precision[1, 1])
    posterior = tp.exact(model)
    assert posterior.method == "closed form"
    assert posterior.mean("precision")[1, 1] == pytest.approx(10)


def test_child_restricts_an_unobserved_parent_and_its_ancestors():
    with pm.Model() as model:
        pm.Poisson("child", pm.Laplace("rate", pm.Normal("x", -0.5, 2), 0.7))

    def compute_log_density(x):
        return stats.norm.logpdf(x, -0.5, 2) + stats.laplace.logsf(0, x, 0.7)

    posterior = tp.exact(model)
    axis = np.concatenate([build_nodes(-15, 0), build_nodes(0, 15)], axis=1)
    GridPosterior(compute_log_density, x=axis).assert_matches(posterior, 1e-4)
    assert posterior.sample(500, seed=1)["rate"].min() >= 0


@pytest.mark.parametrize(
    "declare_child",
    [
        lambda x, s: pm.Poisson("child", pt.exp(x)),
        lambda x, s: pm.Poisson("child", abs(x) + pt.maximum(x, 0.1)),
        lambda x, s: pm.Bernoulli("child", logit_p=x),
        lambda x, s: pm.Bernoulli("child", pt.clip(x, 0.1, 0.9)),
        lambda x, s: pm.Bernoulli("child", pm.math.invprobit(x)),
        lambda x, s: pm.Binomial("child", pm.Poisson("n", s), pm.Beta("p", 2, s)),
        lambda x, s: pm.NegativeBinomial("child", mu=pt.exp(x), alpha=s),
        lambda x, s: pm.StudentT("child", s, mu=x, sigma=pt.sqrt(s)),
        lambda x, s: pm.LogNormal("child", x, tau=s),
        lambda x, s: pm.Gamma("child", mu=pt.exp(x), sigma=s),
        lambda x, s: pm.Beta("child", mu=pt.sigmoid(x), nu=s),
        lambda x, s: pm.Weibull("child", s, pt.softplus(x)),
        lambda x, s: pm.Uniform("child", x - s, x + s),
        lambda x, s: pm.Laplace("child", pt.log(s) + x, s**1.5),
    ],
)
def test_child_with_valid_parameters_keeps_the_closed_form(declare_child):
    with pm.Model() as model:
        declare_child(declare_parent(), pm.Gamma("s", 9, 3))
    posterior = tp.exact(model)
    assert posterior.method == "closed form"
    GridPosterior(compute_parent_log_density, x=build_nodes(-8, 8)).assert_matches(posterior)


@pytest.mark.parametrize(
    ("declare_latent", "compute_log_likelihood", "low", "high"),
    [
        (
            lambda x: pm.Poisson("z", pm.Gamma("u", 3, x), observed=4),
            lambda x: stats.nbinom.logpmf(4, 3, x / (1 + x)),
            0,
            8,
        ),
        (
            lambda x: pm.Binomial("z", 9, pm.Beta("u", x + 1, 2 - x), observed=4),
            lambda x: stats.betabinom.logpmf(4, 9, x + 1, 2 - x),
            -1,
            2,
        ),
        (
            lambda x: pm.Normal("z", pm.Normal("u", 0, x), 0.7, observed=1.2),
            lambda x: stats.norm.logpdf(1.2, 0, np.hypot(x, 0.7)),
            0,
            8,
        ),
        (
            lambda x: pm.Normal("z", pm.Normal("u", 0, pt.sqrt(x)), 0.7, observed=1.2),
            lambda x: stats.norm.logpdf(1.2, 0, np.sqrt(x + 0.49)),
            0,
            8,
        ),
        (
            lambda x: pm.Normal("z", 2 * pm.Bernoulli("u", x), 0.7, observed=1.2),
            lambda x: np.log(
                x * stats.norm.pdf(1.2, 2, 0.7) + (1 - x) * stats.norm.pdf(1.2, 0, 0.7)
            ),
            0,
            1,
        ),
        (
            lambda x: pm.Categorical("z", pm.Dirichlet("u", pt.stack([x, 2, 3])), observed=1),
            lambda x: np.log(2 / (x + 5)),
            0,
            8,
        ),
    ],
)
def test_eliminated_variable_restricts_its_parent(
    declare_latent, compute_log_likelihood, low, high
):
    with pm.Model() as model:
        declare_latent(declare_parent())
    grid = GridPosterior(
        lambda x: compute_parent_log_density(x) + compute_log_likelihood(x),
        x=build_nodes(low, high),
    )
    grid.assert_matches(tp.exact(model), 1e-4)


def test_hierarchical_beta_by_mean_and_sd(monkeypatch):
    monkeypatch.setattr(verification, "CALL_BUDGET", 10**9)
    rng = np.random.default_rng(798)
    trials = np.array([3, 5, 10, 15, 20, 100, 200, 300, 500, 1000, 1200, 1300, 1500, 2000, 3000])
    successes = rng.binomial(trials, rng.beta(8, 2, 15))
    with pm.Model() as model:
        p = pm.Beta("p", mu=pm.Beta("mu", 1, 1), sigma=pm.HalfCauchy("sd", 1), shape=15)
        pm.Binomial("y", trials, p, observed=successes)

    def compute_log_density(mu, sd):
        count = (mu * (1 - mu) / sd**2 - 1)[:, None]
        terms = stats.betabinom.logpmf(
            successes, trials, mu[:, None] * count, (1 - mu[:, None]) * count
        )
        return np.nan_to_num(terms.sum(1), nan=-np.inf) + stats.halfcauchy.logpdf(sd)

    grid = GridPosterior(
        compute_log_density, mu=build_nodes(0.3, 0.97, 120), sd=build_nodes(0.01, 0.45, 120)
    )
    grid.assert_matches(tp.exact(model), 1e-4)


@pytest.mark.parametrize(
    ("distribution", "options"),
    [
        (pm.Normal, {"mu": 0.4, "sigma": 1.5, "shape": 2}),
        (pm.HalfNormal, {"sigma": 1.5, "shape": 2}),
        (pm.Normal, {"mu": [0.9, -0.3], "sigma": 1.5}),
        (pm.Gamma, {"alpha": [2, 5], "beta": 1.5}),
    ],
)
def test_ordered_prior_has_unit_mass(distribution, options):
    with pm.Model() as model:
        distribution("x", **options, transform=transforms.ordered, initval=[1.5, 2.5])
    assert tp.exact(model).log_evidence == pytest.approx(0, abs=1e-4)


def test_log_evidence_under_ordering_with_a_shared_parent():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 2)
        x = pm.Normal("x", mu, 1.5, shape=2, transform=transforms.ordered, initval=[-1, 1])
        pm.Normal("y", x.sum(), 0.7, observed=0.3)
    expected = stats.norm.logpdf(0.3, 0, np.sqrt(16 + 4.5 + 0.49))
    assert tp.exact(model).log_evidence == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("transform", "low", "high"),
    [
        (transforms.Interval(-0.5, 1.5), -0.5, 1.5),
        (transforms.log, 0, 30),
        (transforms.logodds, 0, 1),
        (transforms.Chain([transforms.log, transforms.Interval(-1, 1)]), np.exp(-1), np.e),
    ],
)
def test_log_evidence_is_that_of_the_truncated_prior(transform, low, high):
    with pm.Model() as model:
        x = pm.Normal("x", 0.2, 2, transform=transform, initval=0.7)
        pm.Normal("y", x, 0.8, observed=0.5)
    log_mass = np.log(np.diff(special.ndtr((np.array([low, high]) - 0.2) / 2)))
    grid = GridPosterior(
        lambda x: compute_parent_log_density(x) - log_mass, x=build_nodes(low, high)
    )
    posterior = tp.exact(model)
    grid.assert_matches(posterior, 1e-5)
    assert_draws_agree(posterior)


def test_log_evidence_is_none_if_the_prior_mass_cannot_be_integrated(monkeypatch):
    def raise_error(model_graph):
        raise tp.NoExactPosterior("too many scalars")

    monkeypatch.setattr("truepost.derive.normalization.derive_exact", raise_error)
    with pm.Model() as model:
        pm.Normal("x", 0.2, 2, transform=transforms.log, initval=0.7)
    assert tp.exact(model).log_evidence is None


def test_default_transforms_of_dims_variables_need_no_normalization(monkeypatch):
    monkeypatch.delattr("truepost.derive.normalization.derive_exact")
    with pm.Model(coords={"g": range(3)}) as model:
        rate = pmd.Gamma("rate", 3, 2, dims="g")
        pm.Poisson("y", rate.values, observed=[1, 4, 0])
    posterior, counts = tp.exact(model), np.array([1, 4, 0])
    assert posterior.log_evidence == pytest.approx(stats.nbinom.logpmf(counts, 3, 2 / 3).sum())
    assert_moments(posterior, "rate", (3 + counts) / 3, np.sqrt(3 + counts) / 3)
