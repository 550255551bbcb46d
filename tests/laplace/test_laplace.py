"""Importance sampling from a Laplace approximation: correct, or refused.

A bound of 4 stated errors is exceeded by a correct result with probability under 1e-4.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from laplace_cases import (
    build_binomial_glmm,
    compute_z_scores,
    integrate_binomial_glmm,
    simulate_successes,
)
from scipy import special, stats

import truepost as tp
from truepost.compilation.log_density import LogDensity
from truepost.core.budget import Budget, BudgetExceeded, use_budget
from truepost.core.parallel import limit_cores
from truepost.laplace import estimate_posterior
from truepost.laplace.annealing import Schedule
from truepost.laplace.conditional import Approximator
from truepost.laplace.graph import DensityGraph
from truepost.laplace.resample_move import estimate_family_error
from truepost.laplace.sparsity import analyze_sparsity
from truepost.laplace.target import Target


def estimate_coarsely(model, seed=1):
    with use_budget(Budget(target_error=0.025)):
        return estimate_posterior(model, seed)


@pytest.mark.parametrize(("group_sd", "is_centered"), [(0.0, True), (1.5, True), (1.5, False)])
def test_glmm_matches_brute_force(group_sd, is_centered):
    successes = simulate_successes(25, group_sd)
    posterior = estimate_posterior(build_binomial_glmm(successes, is_centered), 1)
    known = integrate_binomial_glmm(successes)
    assert posterior.method == "importance sampling" and posterior.error < 0.013
    assert np.abs(compute_z_scores(posterior, known)).max() < 4
    assert posterior.sd("sigma") == pytest.approx(known.moments["sigma"][1], 4 * posterior.error)
    other = integrate_binomial_glmm(np.r_[successes[1:], 6 - successes[0] + 1].clip(0, 6))
    assert np.abs(compute_z_scores(posterior, other)).max() > 4


def test_annealed_errors_are_calibrated(monkeypatch):
    monkeypatch.setattr(
        "truepost.laplace.sampler._tune_schedule", lambda *_: (Schedule(4, 0.6), 0.3)
    )
    successes = simulate_successes(25, 1.5)
    model, known = build_binomial_glmm(successes, True), integrate_binomial_glmm(successes)
    z_scores = [compute_z_scores(estimate_coarsely(model, seed), known) for seed in range(8)]
    # Each sum of squares is at most chi-squared. That of the evidence is exactly so.
    low, high = stats.chi2.ppf([1e-3, 1 - 1e-3], len(z_scores))
    sums = np.square(z_scores).sum(axis=0)
    assert sums.max() < high and sums[-1] > low


def test_crossed_gaussian_effects_match_quadrature():
    rng = np.random.default_rng(3)
    row, column = rng.integers(9, size=70), rng.integers(6, size=70)
    y = rng.normal(2 + rng.normal(0, 1.3, 9)[row] + rng.normal(0, 0.6, 6)[column], 0.7)
    with pm.Model() as model:
        first = pm.Normal("first", pm.Normal("mu", 0, 5), pm.HalfNormal("first_sd", 2), shape=9)
        second = pm.HalfNormal("second_sd", 1.5) * pm.Normal("z", shape=6)
        pm.Deterministic("contrast", first[0] - second[1])
        pm.Normal("y", first[row] + second[column], 0.7, observed=y)
    exact, posterior = tp.exact(model), estimate_posterior(model, 1)
    assert set(posterior.names) == set(exact.names)
    for name in exact.names:
        errors = (posterior.mean(name) - exact.mean(name)) / exact.sd(name)
        assert np.abs(errors).max() < 4 * posterior.error
    assert abs(posterior.log_evidence - exact.log_evidence) < 4 * posterior.log_evidence_error


def test_evidence_is_normalized_over_an_ordered_support():
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        x = pm.Normal("x", 0, 3, shape=2, transform=ordered, initval=[-1, 1])
        pm.Normal("y", x, 0.4, observed=[-2.0, 3.0])
    posterior = estimate_coarsely(model)
    expected = np.log(2) + stats.norm.logpdf([-2, 3], 0, np.hypot(3, 0.4)).sum()
    assert abs(posterior.log_evidence - expected) < 4 * posterior.log_evidence_error


def test_draws_rarely_repeat_and_do_not_depend_on_threads():
    model = build_binomial_glmm(simulate_successes(25, 1.5), False)
    with limit_cores(1):
        serial = estimate_coarsely(model).sample(300, 2)
    draws = estimate_coarsely(model).sample(300, 2)
    np.testing.assert_array_equal(draws["effect"], serial["effect"])
    np.testing.assert_allclose(draws["effect"].T, draws["mu"] + draws["sigma"] * draws["z"].T)
    assert len(np.unique(draws["mu"])) > 290


def test_sparse_hessian_takes_few_gradients_and_is_exact():
    size, rng = 600, np.random.default_rng(0)
    with pm.Model() as model:
        x, mu = pm.Flat("x", shape=size), pm.Normal("mu", 0, 3)
        pm.Potential("walk", -2 * (pt.diff(x) ** 2).sum() - 0.35 * ((x - mu) ** 2).sum())
    target = Target(model)
    sparsity = analyze_sparsity(target, rng.normal(size=size + 1), rng)
    assert sparsity.colour_count <= 6 and sparsity.factor_pattern.nnz < 3 * size
    approximator = Approximator(target, sparsity, rng, is_variational=False)
    start = approximator.create_starts(np.zeros((1, size + 1)))
    differences, residuals = np.diff(np.eye(size + 1))[:, :-1], np.c_[np.eye(size), -np.ones(size)]
    precision = 4 * differences @ differences.T + 0.7 * residuals.T @ residuals
    precision[-1, -1] += 1 / 9
    expected = stats.norm.logpdf(0, 0, 3) - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    fit = approximator.fit_fields(start.hyperparameters, start)
    assert fit.log_marginals[0] == pytest.approx(expected, abs=1e-3)


def test_an_infinite_variance_is_unknown():
    """With three groups, a half-Cauchy scale has a tail of order 3, so its square has no sd."""
    with pm.Model() as model:
        sigma = pm.HalfCauchy("sigma", 2)
        pm.Deterministic("variance", sigma**2)
        pm.Normal("y", pm.Normal("effect", 0, sigma, shape=3), 0.3, observed=[1.0, -2.0, 0.5])
    posterior = estimate_coarsely(model)
    assert np.isfinite(posterior.mean("sigma")) and np.isfinite(posterior.sd("effect")).all()
    with pytest.raises(tp.UnknownMoment):
        posterior.sd("variance")


def declare_logistic_regression(separation):
    rng = np.random.default_rng(2)
    design = rng.normal(size=(200, 6))
    y = rng.binomial(1, special.expit(0.5 * design[:, 0]))
    if separation == "complete":
        y = (design @ rng.normal(size=6) > 0).astype(int)
    elif separation == "quasi-complete":
        design[:, 3] = design[:, 4] + (rng.random(200) < 0.08) * y
    elif separation == "collinear":
        design[:, 3] = design[:, 4] + design[:, 5]
    pm.Bernoulli("y", logit_p=design @ pm.Flat("beta", shape=6), observed=y)


def declare_log_uniform_scale():
    """The marginal density of the log scale levels off, far below its maximum."""
    effect = pm.Normal("effect", 0, pt.exp(pm.Flat("log_sigma")), shape=20)
    pm.Binomial("y", n=60, logit_p=effect, observed=np.arange(10, 50, 2))


def declare_two_groups():
    effect = pm.Flat("mu") + pm.HalfFlat("sigma") * pm.Normal("z", shape=2)
    pm.Binomial("y", n=30, logit_p=effect, observed=[9, 17])


def declare_label_switching():
    y = np.random.default_rng(1).normal([-2, -2, 2], 1, (40, 3)).ravel()
    weights, means = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", 0, 5, shape=2)
    pm.NormalMixture("y", w=weights, mu=means, sigma=0.9, observed=y)


def declare_sign_symmetry():
    rng = np.random.default_rng(1)
    y = rng.normal(rng.normal(size=(40, 1)) * [1, 0.8, -1.2, 0.5], 0.5)
    pm.Normal("y", pm.Normal("f", shape=(40, 1)) * pm.Normal("loading", shape=4), 0.5, observed=y)


def declare_minor_mode():
    pm.Normal("other", 1, 2, shape=20)
    pm.NormalMixture("x", w=[0.99, 0.01], mu=[0, 40], sigma=[1, 0.7], initval=0)


@pytest.mark.parametrize(
    ("declare", "arguments", "reason"),
    [
        (declare_logistic_regression, ["complete"], "improper"),
        (declare_logistic_regression, ["quasi-complete"], "improper"),
        (declare_logistic_regression, ["collinear"], "improper"),
        (declare_log_uniform_scale, [], "improper"),
        (declare_two_groups, [], "improper"),
        (declare_label_switching, [], "multimodal"),
        (declare_sign_symmetry, [], "multimodal"),
        (declare_minor_mode, [], "multimodal"),
    ],
)
def test_refusals(declare, arguments, reason, monkeypatch):
    # Mixtures are refused by their graph, but here they test the search for modes.
    monkeypatch.setattr("truepost.laplace.target.find_multimodal_term", lambda _: None)
    with pm.Model() as model:
        declare(*arguments)
    with pytest.raises(tp.NoExactPosterior, match=reason):
        estimate_coarsely(model)


def test_flat_priors_without_separation_have_no_evidence():
    with pm.Model() as model:
        declare_logistic_regression(None)
    posterior = estimate_coarsely(model)
    assert posterior.log_evidence is None and posterior.error < 0.03


def test_hard_boundary():
    with pm.Model() as model:
        x = pm.Normal("x", 1, 2, shape=5)
        pm.Potential("positive", pt.switch(x[0] > 0, 0, -np.inf))
    posterior, expected = estimate_coarsely(model), stats.truncnorm(-0.5, np.inf, 1, 2)
    assert abs(posterior.mean("x")[0] - expected.mean()) < 4 * posterior.error * expected.std()
    assert abs(posterior.log_evidence - stats.norm.logcdf(0.5)) < 4 * posterior.log_evidence_error


def test_a_wrong_compiled_density_is_refused(monkeypatch):
    initialize = Target.__init__

    def initialize_with_error(target, model):
        initialize(target, model)
        function = target._function
        target._function = lambda points: 1.01 * function(points)

    monkeypatch.setattr(Target, "__init__", initialize_with_error)
    with pytest.raises(tp.NoExactPosterior, match="differs from PyTensor"):
        estimate_coarsely(build_binomial_glmm(simulate_successes(25, 1.5), True))


def test_work_is_charged_and_grows_with_the_data():
    small, large = (build_binomial_glmm(simulate_successes(n, 1.5), True) for n in (25, 2500))
    small_work, large_work = (
        DensityGraph(model, LogDensity(model)).estimate_gradient_work() for model in (small, large)
    )
    assert large_work > 10 * small_work
    with use_budget(Budget(0.02)), pytest.raises(BudgetExceeded):
        estimate_posterior(small, 1)


def test_resampled_and_moved_draws_match_brute_force(monkeypatch):
    monkeypatch.setattr("truepost.laplace.sampler._needs_moves", lambda *_: True)
    successes = simulate_successes(25, 1.5)
    posterior = estimate_posterior(build_binomial_glmm(successes, True), 1)
    assert "moved the copies" in posterior.explain() and posterior.error < 0.02
    known = integrate_binomial_glmm(successes)
    assert np.abs(compute_z_scores(posterior, known)).max() < 4
    assert posterior.sd("sigma") == pytest.approx(known.moments["sigma"][1], 4 * posterior.error)


def test_family_error_counts_copies_once_and_detects_a_drift():
    rng, ancestors = np.random.default_rng(1), np.arange(600) // 3
    frozen = np.tile(2.5 * rng.normal(size=(200, 1))[ancestors], (8, 1, 1))
    error, _ = estimate_family_error(frozen + 1e-3 * rng.normal(size=frozen.shape), ancestors)
    assert error == pytest.approx(200**-0.5, rel=0.02)
    mixed = 2.5 * rng.normal(size=frozen.shape)
    error, drift = estimate_family_error(mixed, ancestors)
    assert error == pytest.approx(4800**-0.5, rel=0.2) and drift < 4
    assert estimate_family_error(mixed + 0.2 * np.arange(8)[:, None, None], ancestors)[1] > 6
