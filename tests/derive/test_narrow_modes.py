"""Narrow components of mixtures are found, and a proper posterior is not reported as improper."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import truepost as tp
from truepost import derive
from truepost.errors import ImproperPosterior

# Each spike has a negligible width at 0.23.
SPIKES = {
    "beta": lambda: pm.Beta.dist(2.3e7, 7.7e7),
    "uniform": lambda: pm.Uniform.dist(0.22999, 0.23001),
    "logit-normal": lambda: pm.LogitNormal.dist(special.logit(0.23), 1e-5),
}


def compute_mean_with_spike(spike_weight):
    masses = np.array([(1 - spike_weight) / 11, spike_weight * stats.binom.pmf(4, 10, 0.23)])
    return masses @ [5 / 12, 0.23] / masses.sum()


@pytest.mark.parametrize("family", SPIKES)
def test_narrow_component_of_any_family(family):
    with pm.Model() as model:
        components = [pm.Beta.dist(1, 1), SPIKES[family]()]
        p = pm.Mixture(
            "p", [0.6, 0.4], components, default_transform=pm.distributions.transforms.logodds
        )
        pm.Binomial("y", 10, p, observed=4)
    assert_allclose(tp.exact(model).mean("p"), compute_mean_with_spike(0.4), rtol=1e-4)


def test_narrow_component_with_an_unknown_weight():
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", [3.0, 2.0])
        p = pm.Mixture("p", weights, [pm.Beta.dist(1, 1), SPIKES["beta"]()])
        pm.Binomial("y", 10, p, observed=4)
    assert_allclose(tp.exact(model).mean("p"), compute_mean_with_spike(0.4), rtol=1e-4)


@pytest.mark.parametrize("is_log_space", [True, False])
def test_spike_in_a_potential(is_log_space):
    with pm.Model() as model:
        p = pm.Uniform("p", 0, 1)
        spike = -0.5 * (pt.log(p / 0.23) / 1e-5) ** 2 - np.log(0.23e-5 * np.sqrt(2 * np.pi))
        pm.Potential("prior", pt.logaddexp(0, spike) if is_log_space else pt.log(1 + pt.exp(spike)))
        pm.Binomial("y", 10, p, observed=4)
    assert_allclose(tp.exact(model).mean("p"), compute_mean_with_spike(0.5), rtol=1e-4)


def test_vector_of_narrow_gamma_components():
    counts, shapes, rates = np.array([1, 6, 3]), np.array([2, 3.7e8]), np.array([0.5, 1e8])
    with pm.Model() as model:
        rate = pm.Mixture("rate", [0.7, 0.3], pm.Gamma.dist(shapes, rates), shape=3)
        pm.Poisson("y", rate, observed=counts)
        pm.Deterministic("root", pt.sqrt(rate))
    masses = [0.7, 0.3] * stats.nbinom.pmf(counts[:, None], shapes, rates / (rates + 1))
    masses /= masses.sum(axis=1, keepdims=True)
    posterior, shapes = tp.exact(model), shapes + counts[:, None]
    assert_allclose(posterior.mean("rate"), (masses * shapes / (rates + 1)).sum(1), rtol=1e-4)
    roots = special.poch(shapes, 0.5) / np.sqrt(rates + 1)
    assert_allclose(posterior.mean("root"), (masses * roots).sum(1), rtol=1e-4)


def compute_gaussian_mixture_moments(design, y, components):
    """The posterior mean and sd under a prior of (weight, mean, sds) components and unit noise."""
    log_masses, means, squares = [], [], []
    for weight, mean, sds in components:
        covariance = np.diag(np.square(sds))
        marginal = design @ covariance @ design.T + np.eye(len(y))
        gain = covariance @ design.T @ np.linalg.inv(marginal)
        log_masses.append(
            np.log(weight) + stats.multivariate_normal.logpdf(y, design @ mean, marginal)
        )
        means.append(mean + gain @ (y - design @ mean))
        squares.append(means[-1] ** 2 + np.diag(covariance - gain @ design @ covariance))
    mean, square = (special.softmax(log_masses) @ np.array(x) for x in (means, squares))
    return mean, np.sqrt(square - mean**2)


def test_narrow_multivariate_component():
    centre, y = np.array([1.37, -0.62]), np.array([0.9, 0.4])
    components = [(0.7, np.zeros(2), [2, 3]), (0.3, centre, [1e-4, 2e-4])]
    with pm.Model() as model:
        dists = [pm.MvNormal.dist(mean, np.diag(np.square(sds))) for _, mean, sds in components]
        pm.Normal("y", pm.Mixture("b", [0.7, 0.3], dists), 1, observed=y)
    posterior = tp.exact(model)
    mean, sd = compute_gaussian_mixture_moments(np.eye(2), y, components)
    assert_allclose([posterior.mean("b"), posterior.sd("b")], [mean, sd], rtol=1e-3)


@pytest.mark.parametrize(
    ("column_count", "spike_centre", "spike_weight", "effect"),
    [(2, 0.4, 0.3, 0.9), (5, 0.4, 0.3, 0.9), (5, 0, 0.95, 0)],
)
def test_spike_and_slab_regression(column_count, spike_centre, spike_weight, effect):
    rng = np.random.default_rng(4)
    design = rng.normal(size=(12, column_count))
    y = rng.normal(design @ np.linspace(0.2 * effect, effect, column_count))
    centres, sds, weights = np.array(
        [[spike_centre, 0], [5e-3, 2], [spike_weight, 1 - spike_weight]]
    )
    with pm.Model() as model:
        b = pm.NormalMixture("b", weights, centres, sds, shape=column_count)
        pm.Normal("y", design @ b, 1, observed=y)
    choices = map(list, product(range(2), repeat=column_count))
    components = [(weights[i].prod(), centres[i], sds[i]) for i in choices]
    mean, sd = compute_gaussian_mixture_moments(design, y, components)
    posterior = tp.exact(model) if column_count < 4 else derive.importance(model, seed=1)
    tolerance = 5 * posterior.error + 1e-4
    assert_allclose((posterior.mean("b") - mean) / sd, 0, atol=tolerance)
    assert_allclose(posterior.sd("b"), sd, rtol=2 * tolerance)


def declare_funnel(intercept):
    effects = pm.Normal("effects", 0, pm.HalfCauchy("sigma", 1), shape=8)
    pm.Binomial("y", 20, logit_p=intercept + effects, observed=np.arange(8) % 3 + 8)


PROPER_MODELS = {
    "funnel": lambda: declare_funnel(pm.Normal("a", 0, 2)),
    "diffuse gamma": lambda: pm.Bernoulli("y", logit_p=pm.Gamma("a", 1e-6, 2), observed=[0, 1]),
    "diffuse gamma, continuous data": lambda: pm.StudentT(
        "y", nu=4, mu=pm.Gamma("a", 1e-6, 2), observed=[0.3, -0.5]
    ),
}


@pytest.mark.parametrize("name", PROPER_MODELS)
@pytest.mark.parametrize("solve", [tp.exact, lambda model: derive.importance(model, seed=1)])
def test_proper_posterior_is_not_reported_as_improper(name, solve):
    with pm.Model() as model:
        PROPER_MODELS[name]()
    try:
        assert np.isfinite(solve(model).quantile("a", 0.5))
    except tp.NoExactPosterior as error:
        assert not isinstance(error, ImproperPosterior)
        assert "improper" not in str(error)


def test_unbounded_likelihood_can_make_a_proper_prior_improper():
    with pm.Model() as model:
        pm.StudentT("y", nu=4, mu=2, sigma=pm.HalfCauchy("sigma", 3), observed=[2, 2, 2])
    with pytest.raises(ImproperPosterior, match="sigma falls"):
        tp.exact(model)
