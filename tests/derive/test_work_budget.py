"""`find_posterior` selects a method by predicted work, and its stated errors are calibrated.

Tolerances are 4.5 stated errors, for a false positive rate of 1 in 150,000 for each quantity.
"""

import numpy as np
import pymc as pm
import pytest
import reference_calibration as calibration
from scipy import special, stats

import truepost as tp
from truepost import derive
from truepost.core.budget import Budget, BudgetExceeded, use_budget
from truepost.derive.solvers.importance import ImportanceSolver

MAX_STANDARD_ERRORS = 4.5


def find_posterior(model, limit=np.inf, target_error=0.01, seed=1):
    with use_budget(Budget(limit, target_error)) as budget:
        return derive.find_posterior(model, seed), budget.spent


def build_two_scale_model():
    rng = np.random.default_rng(5)
    group = np.repeat(np.arange(9), 4)
    y = rng.normal(rng.normal(3, 1.5, 9)[group], 0.7)
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2), shape=9)
        pm.Normal("y", a[group], pm.HalfNormal("sigma", 1.5), observed=y)
    return model


def test_two_scalars_use_quadrature_within_the_target_error():
    model = build_two_scale_model()
    exact, (posterior, _) = tp.exact(model), find_posterior(model)
    assert posterior.method == "quadrature"
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=1e-3)
    assert 0 < posterior.log_evidence_error < 0.005
    probabilities = np.array([0.01, 0.3, 0.9])
    for name in exact.names:
        error = max(posterior.error, posterior.marginal(name).effective_size ** -0.5, 1e-4)
        assert error < 0.005
        cdf = posterior.cdf(name, exact.quantile(name, probabilities)).reshape(3, -1).T
        scores = (cdf - probabilities) / np.sqrt(probabilities * (1 - probabilities))
        assert np.abs(scores).max() < MAX_STANDARD_ERRORS * error
        np.testing.assert_allclose(posterior.sd(name), exact.sd(name), rtol=2e-3)


def test_closed_form_needs_no_budget():
    with pm.Model() as model:
        tau, mu = pm.Gamma("tau", 3, 2), pm.Flat("mu")
        pm.Deterministic("shifted", 2 * mu + 1)
        pm.Normal("y", mu, tau=tau, observed=[0.5, 1.5, 4.0])
    posterior, _ = find_posterior(model, limit=0)
    assert posterior.method == "closed form"
    assert posterior.mean("shifted") == pytest.approx(5)


def test_costly_integral_is_sampled_and_charged_deterministically():
    model = calibration.build_logistic()
    (first, work), (second, repeated_work) = (find_posterior(model) for _ in range(2))
    assert first.method == "importance sampling"
    assert "polynomial" in first.explain()
    assert first.error < 0.012
    assert (work, first.log_evidence) == (repeated_work, second.log_evidence)
    assert find_posterior(model, target_error=0.005)[0].error < 0.006
    with pytest.raises(BudgetExceeded):
        find_posterior(model, limit=work / 2)


def test_predicted_work_is_refused_before_any_evaluation():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        logit = rng.normal(size=(400, 40)) @ pm.Normal("b", 0, 0.7, shape=40)
        pm.Bernoulli("y", logit_p=logit, observed=rng.integers(2, size=400))
    with use_budget(Budget(1.0)) as budget, pytest.raises(BudgetExceeded, match="nominal seconds"):
        derive.find_posterior(model, 1)
    assert budget.spent == 0


def test_quadrature_is_the_fallback_of_importance_sampling(monkeypatch):
    def raise_error(*_):
        raise tp.NoExactPosterior("The weights are degenerate.")

    monkeypatch.setattr(ImportanceSolver, "solve", raise_error)
    assert find_posterior(calibration.build_logistic())[0].method == "quadrature"


def test_improper_posterior_is_reported_under_a_budget():
    x = np.linspace(-1, 2, 30)
    design = np.column_stack([x - 0.4, np.ones(30), np.cos(5 * x)])
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=design @ pm.Flat("b", shape=3), observed=x > 0.4)
    with pytest.raises(tp.ImproperPosterior):
        find_posterior(model, limit=8)


@pytest.mark.parametrize("is_separated", [False, True])
def test_one_flat_prior_among_many_parameters_is_profiled(is_separated):
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(40, 22)), is_separated | (rng.random(40) < 0.4)
    with pm.Model() as model:
        logit = pm.Flat("a") + design @ pm.Normal("b", 0, 0.15, shape=22)
        pm.Bernoulli("y", logit_p=logit, observed=y)
    if is_separated:
        with pytest.raises(tp.ImproperPosterior, match="a rises"):
            find_posterior(model)
        return
    draws = find_posterior(model)[0].sample(8000, seed=2)
    # Under the true posterior, the derivative of the log density in `a` has mean 0.
    score = (y - special.expit(draws["a"][:, None] + draws["b"] @ design.T)).sum(axis=1)
    assert abs(score.mean()) < MAX_STANDARD_ERRORS * score.std() * np.hypot(0.012, 8000**-0.5)


def test_conditional_with_infinite_variance_is_not_averaged():
    rng = np.random.default_rng(6)
    with pm.Model() as model:
        scale = pm.HalfCauchy("scale", 2)
        effect = pm.Normal("effect", 0, scale)
        pm.Bernoulli("y", p=0.3 + 0.4 * pm.math.tanh(scale), observed=rng.random(5) < 0.6)
        pm.Potential("offset", 0 * effect)
    sd = derive.importance(model, seed=1).marginal("effect").get_moment("sd")
    assert not np.isfinite(sd.filled(np.nan))


def test_stated_errors_are_calibrated():
    """Each bound on 12 squared z-scores has a false positive rate of at most 1e-4."""
    scores = calibration.compute_z_scores(calibration.build_logistic(), range(12))
    low, high = stats.chi2.ppf([1e-4, 1 - 1e-4], 12) / 12
    for z in scores.values():
        assert low < np.mean(z**2) < high


def test_mixtures_over_a_weighted_sample_match_quadrature():
    model = build_two_scale_model()
    assert not derive.importance(model, seed=1).marginal("a").has_atoms
    scores = calibration.compute_z_scores(model, [3])
    assert max(np.abs(z).max() for z in scores.values()) < MAX_STANDARD_ERRORS
