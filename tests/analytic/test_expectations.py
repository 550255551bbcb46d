from dataclasses import replace

import numpy as np
import pytest
from scipy import signal, special, stats

import truepost as tp
from truepost.analytic import Empirical, Posterior, Standard
from truepost.errors import UnknownMoment


def build_posterior(family, *args):
    marginal = Standard(family, *args)
    return Posterior({"x": marginal}, lambda n, rng: {"x": marginal.draw(n, rng)})


@pytest.mark.parametrize(
    ("posterior", "function", "expected"),
    [
        (build_posterior(stats.beta, 3, 2), np.log, special.digamma(3) - special.digamma(5)),
        (build_posterior(stats.beta, 3, 2), lambda x: x > 0.37, stats.beta.sf(0.37, 3, 2)),
        (build_posterior(stats.norm, 1, 2), lambda x: x > 9.1, stats.norm.sf(4.05)),
        (build_posterior(stats.norm, 1, 0.5), np.exp, np.exp(1.125)),
        (build_posterior(stats.t, 3), np.square, 3),
        (build_posterior(stats.poisson, 3.5), np.square, 3.5 + 3.5**2),
        (tp.analytic.arcsine(), lambda u: u[:, None] ** [2, 4], [1 / 2, 3 / 8]),
    ],
)
def test_scalar_expectation_uses_quadrature(posterior, function, expected):
    result = tp.expectation(posterior, function)
    np.testing.assert_allclose(result.value, expected, rtol=1e-6)
    assert np.all(np.abs(result.value - expected) <= result.error + 1e-12)


def test_divergent_expectation_is_not_finite():
    assert tp.expectation(build_posterior(stats.t, 2), np.square).value == np.inf
    assert np.isnan(tp.expectation(build_posterior(stats.cauchy), lambda x: x).value)


def test_tail_dominated_expectation_raises_unknown_moment():
    with pytest.raises(UnknownMoment):
        tp.expectation(build_posterior(stats.norm, 1, 8), np.exp)


def test_vector_expectation_reports_monte_carlo_error():
    posterior = tp.analytic.dirichlet([7, 4, 2])
    result = tp.expectation(posterior, lambda theta: theta[:, 0] > theta[:, 1])
    assert abs(result.value - stats.beta.sf(0.5, 8, 5)) < 4 * result.error < 0.003


def test_mcmc_error_accounts_for_autocorrelation():
    noise = np.random.default_rng(0).normal(size=(4, 20_000))
    draws = {"a": 2 + signal.lfilter([0.6], [1, -0.8], noise), "b": noise}
    result = tp.expectation(draws, lambda a: 3 * a)
    assert result.error == pytest.approx(3 * np.sqrt(1.8 / 0.2 / 80_000), rel=0.15)
    assert abs(result.value - 6) < 4 * result.error


@pytest.mark.parametrize("function", [lambda tau: tau, lambda mu: mu[0]])
def test_invalid_function_raises_input_error(function):
    with pytest.raises(tp.InputError, match="function"):
        tp.expectation(tp.analytic.normal_inverse_gamma([1, 2, 4]), function)


@pytest.mark.parametrize(
    ("family", "args"),
    [(stats.beta, ([3, 0.7], [2, 40])), (stats.t, (1.5, 2, 0.3)), (stats.binom, (12, 0.3))],
)
def test_entropy_matches_scipy(family, args):
    np.testing.assert_allclose(
        tp.entropy(build_posterior(family, *args), "x"), family.entropy(*args), rtol=1e-7
    )


@pytest.mark.parametrize(
    ("probabilities", "bits"),
    [([1 / 2, 1 / 4, 1 / 8, 1 / 8], 1.75), ([1 / 4] * 4, 2), ([1 / 8] * 8, 3)],
)
def test_entropy_in_bits(probabilities, bits):
    family = stats.rv_discrete(values=(0.3 * np.arange(len(probabilities)), probabilities))
    assert tp.entropy(build_posterior(family), "x") / np.log(2) == pytest.approx(bits)


def test_kl_divergence_matches_closed_form():
    p, q = build_posterior(stats.norm, 1, 2), build_posterior(stats.norm, -0.5, 0.7)
    assert tp.kl_divergence(p, q, "x") == pytest.approx(np.log(0.35) + 6.25 / 0.98 - 0.5)
    assert tp.kl_divergence(q, p, "x") == pytest.approx(-np.log(0.35) + 2.74 / 8 - 0.5)
    assert tp.kl_divergence(p, p, "x") == 0
    assert tp.kl_divergence(p, build_posterior(stats.expon), "x") == np.inf
    assert tp.kl_divergence(build_posterior(stats.cauchy), p, "x") == np.inf


def build_sampled_posterior(values):
    return Posterior({"x": Empirical(values)}, lambda n, rng: {"x": rng.choice(values, n)})


@pytest.mark.parametrize(
    "distribution",
    [stats.norm([1, -40], [0.2, 7]), stats.gamma(0.4), stats.t(1.5), stats.poisson(3.5)],
)
def test_empirical_entropy_matches_scipy(distribution):
    values = distribution.rvs((100_000, *np.shape(distribution.median())), random_state=0)
    # The Monte Carlo standard error is at most 0.007.
    entropy = tp.entropy(build_sampled_posterior(values), "x")
    np.testing.assert_allclose(entropy, distribution.entropy(), atol=0.025)


@pytest.mark.parametrize(("is_p_sampled", "is_q_sampled"), [(1, 0), (0, 1), (1, 1)])
def test_empirical_kl_divergence_matches_closed_form(is_p_sampled, is_q_sampled):
    rng = np.random.default_rng(0)
    p, q = (
        build_sampled_posterior(rng.normal(*args, 100_000))
        if is_sampled
        else build_posterior(stats.norm, *args)
        for args, is_sampled in (((-0.5, 0.7), is_p_sampled), ((1, 2), is_q_sampled))
    )
    expected = -np.log(0.35) + 2.74 / 8 - 0.5
    assert tp.kl_divergence(p, q, "x") == pytest.approx(expected, abs=0.025)
    assert tp.kl_divergence(p, p, "x") == 0
    if is_p_sampled:
        with pytest.raises(tp.NoExactPosterior, match="outside the sample"):
            tp.kl_divergence(q, p, "x")


def test_entropy_rejects_mixed_discrete_continuous_sample():
    with pytest.raises(tp.NoExactPosterior, match="point mass"):
        tp.entropy(build_sampled_posterior(np.linspace(-1, 3, 4000).clip(0)), "x")


def test_function_annotations_are_not_evaluated():
    def square(x: ImportedForTypeChecking) -> ImportedForTypeChecking:  # noqa: F821
        return x**2

    assert tp.expectation(build_posterior(stats.norm, 1, 2), square).value == pytest.approx(5)


def test_model_probabilities_follow_marginal_likelihoods():
    posteriors = {a: tp.analytic.beta_bernoulli([1], a=a, b=1) for a in (1, 3)}
    np.testing.assert_allclose(tp.compare_evidence(posteriors).probability, [0.4, 0.6])
    np.testing.assert_allclose(
        tp.compare_evidence(posteriors, {1: 3, 3: 2}).probability, [0.5, 0.5]
    )
    with pytest.raises(tp.InputError, match="improper"):
        tp.compare_evidence({"flat": tp.analytic.normal_inverse_gamma([1, 2, 4])})


def test_bayes_factors_carry_the_errors_of_both_models():
    exact = tp.analytic.beta_bernoulli([1], a=1, b=1)
    assert "log_evidence_error" not in tp.compare_evidence({"exact": exact})
    table = tp.compare_evidence(
        {
            "worse": replace(exact, log_evidence=-7.0, log_evidence_error=0.04),
            "best": replace(exact, log_evidence=-0.2, log_evidence_error=0.03),
            "exact": exact,
        }
    )
    np.testing.assert_allclose(table.log_evidence_error, [0.04, 0.03, 0])
    np.testing.assert_allclose(table.log_bayes_factor_error, [0.05, 0, 0.03])


def test_blocks_of_a_large_weighted_sample_keep_its_point_masses():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(3, 2, (3000, 50)), rng.random(3000)
    assert not Empirical(values, weights).has_ties
    values[:2, -1] = 2.5
    sample, points = Empirical(values, weights), np.full((1400, 50), 2.5)
    assert sample.has_ties
    for cdf, is_counted in ((sample.cdf, values <= 2.5), (sample.cdf_below, values < 2.5)):
        np.testing.assert_allclose(cdf(points)[-1], weights @ is_counted / weights.sum())
