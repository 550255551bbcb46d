"""Discrete latent variables beside importance sampling, against sums over their joint states.

The continuous variables are Gaussian given the states, so each state has a closed form. Estimates
are held to 5 stated errors, which a correct one exceeds less than once in a million.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.brute import assert_moments, build_nodes, solve_linear_model
from derive.test_markov import compute_moments, enumerate_states
from scipy import special, stats

import truepost as tp
from truepost import derive
from truepost.core.budget import Budget, use_budget
from truepost.derive.conditionals.gaussian import Gaussian
from truepost.derive.conditionals.markov import MarkovNetwork


@pytest.fixture(autouse=True)
def coarse_target_error():
    with use_budget(Budget(target_error=0.02)):
        yield


@pytest.fixture
def no_gaussian_conditional(monkeypatch):
    """Makes the coefficients non-conjugate for the derivation, but not for the test."""
    find_candidates = Gaussian.find_candidates

    def find_no_candidates(density):
        candidates = find_candidates(density)
        candidates.elements = []
        return candidates

    monkeypatch.setattr(Gaussian, "find_candidates", find_no_candidates)


def assert_linear_mixture(posterior, name, states, log_priors, fits):
    """`fits` holds the mean, covariance and log evidence of `b` for each row of `states`."""
    means, covariances, log_evidences = map(np.array, zip(*fits, strict=True))
    weights, tolerance = special.softmax(log_priors + log_evidences), 5 * posterior.error
    mean, spread = compute_moments(means, weights)
    variance = weights @ np.diagonal(covariances, axis1=1, axis2=2)
    assert posterior.method == "importance sampling"
    assert posterior.error < 0.03
    assert_moments(posterior, "b", mean, np.sqrt(spread**2 + variance), 1.5 * tolerance)
    mean, sd = compute_moments(states, weights)
    error = posterior.marginal(name).effective_size ** -0.5
    assert np.all(np.abs(posterior.mean(name) - mean) < 5 * error * sd)
    expected = special.logsumexp(log_priors + log_evidences)
    assert abs(posterior.log_evidence - expected) < 5 * posterior.log_evidence_error < 0.1


@pytest.mark.usefixtures("no_gaussian_conditional")
def test_several_missing_binary_covariates_in_a_row():
    rng = np.random.default_rng(1)
    x = rng.binomial(1, 0.3, (25, 5))
    y = rng.normal(x @ [2.0, -1.5, 0.5, 1.0, 0.0], 0.7)
    rows, columns = [0, 0, 0, 3, 3, 7, 9, 9], [0, 1, 3, 0, 2, 1, 1, 4]
    with pm.Model() as model:
        imputed = pt.as_tensor(x)[rows, columns].set(pm.Bernoulli("missing", 0.3, shape=8))
        pm.Normal("y", imputed @ pm.Normal("b", 0.2, 1.5, shape=5), 0.7, observed=y)
    posterior, states, fits = derive.importance(model, 1), enumerate_states(*[2] * 8), []
    assert MarkovNetwork.name in posterior.explain()
    for state in states:
        x = x.copy()
        x[rows, columns] = state
        fits.append(solve_linear_model(x, y, 0.49, np.full(5, 0.2), 2.25 * np.eye(5)))
    log_priors = stats.bernoulli.logpmf(states, 0.3).sum(axis=1)
    assert_linear_mixture(posterior, "missing", states, log_priors, fits)


@pytest.mark.usefixtures("no_gaussian_conditional")
def test_label_switching_with_unequal_priors():
    y = np.array([-4.1, -3.8, 0.2, -0.1, 0.3, 4.4, 3.9])
    probabilities, prior_mean = np.array([0.25, 0.45, 0.3]), np.array([-1.0, 0.0, 1.5])
    with pm.Model() as model:
        labels = pm.Categorical("labels", probabilities, shape=len(y))
        pm.Normal("y", pm.Normal("b", prior_mean, 3)[labels], 0.3, observed=y)
    states = enumerate_states(*[3] * len(y))
    fits = [solve_linear_model(np.eye(3)[x], y, 0.09, prior_mean, 9 * np.eye(3)) for x in states]
    log_priors = np.log(probabilities[states]).sum(axis=1)
    assert_linear_mixture(derive.importance(model, 1), "labels", states, log_priors, fits)


@pytest.mark.usefixtures("no_gaussian_conditional")
def test_label_switching_among_too_many_labels_is_refused():
    y = np.repeat([-8.0, -4.0, 0.5, 4.0, 9.0], 2)
    with pm.Model() as model:
        labels = pm.Categorical("labels", np.full(5, 0.2), shape=len(y))
        pm.Normal("y", pm.Normal("b", 0, 6, shape=5)[labels], 0.4, observed=y)
    with pytest.raises(tp.NoExactPosterior, match="Permuting the labels of labels"):
        tp.find_reference(model, seed=1)


def test_change_point_that_a_gaussian_conditional_depends_on():
    time = np.arange(14)
    y = np.random.default_rng(2).normal(0.4 + 1.6 * (time >= 6), 0.8)
    with pm.Model() as model:
        change, b = pm.DiscreteUniform("change", 2, 11), pm.Normal("b", 0.2, 1.5, shape=2)
        pm.Normal("y", b[0] + b[1] * (time >= change), pm.LogNormal("sd", 0, 0.3), observed=y)
    posterior = derive.importance(model, 1)
    assert "a sum over the values of change, with b jointly Gaussian" in posterior.explain()
    changes, (sds, weights) = np.arange(2, 12), build_nodes(0.1, 8, 60, log=True)
    fits = [
        solve_linear_model(
            np.c_[np.ones(14), time >= x], y, sd**2, np.full(2, 0.2), 2.25 * np.eye(2)
        )
        for x in changes
        for sd in sds
    ]
    log_priors = np.tile(np.log(0.1 * weights * stats.lognorm.pdf(sds, 0.3)), len(changes))
    assert_linear_mixture(posterior, "change", changes.repeat(len(sds)), log_priors, fits)


@pytest.mark.usefixtures("no_gaussian_conditional")
def test_inclusion_indicators():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(12, 3))
    y = rng.normal(x @ [1.2, 0.4, 0], 0.7)
    with pm.Model() as model:
        b = pm.Bernoulli("included", 0.3, shape=3) * pm.Normal("b", 0.2, 0.8, shape=3)
        pm.Normal("y", x @ b, 0.7, observed=y)
    states = enumerate_states(2, 2, 2)
    fits = [solve_linear_model(x * s, y, 0.49, np.full(3, 0.2), 0.64 * np.eye(3)) for s in states]
    log_priors = stats.bernoulli.logpmf(states, 0.3).sum(axis=1)
    assert_linear_mixture(derive.importance(model, 1), "included", states, log_priors, fits)
