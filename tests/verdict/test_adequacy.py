"""Draws that no hypothesis test rejects, but that must not pass, and their correct counterparts."""

import arviz as az
import numpy as np
import pytest
from scipy import stats
from verdict.synthetic import GAMMA, NORMAL, autoregressive, simulate_lazy_chains, through

import truepost as tp
from truepost.analytic import Empirical, Standard
from truepost.core.draws import Chains
from truepost.errors import UnknownMoment
from truepost.verdict import report_diagnostics
from truepost.verdict.comparison import assess_draws
from truepost.verdict.decision import Request

Z = autoregressive(11)


def assess(draws, reference, alpha, first=None):
    return assess_draws(Chains(draws), reference, Request(alpha, first=first))


def build_posterior(marginal, **options):
    def draw(n, rng):
        return {"x": marginal.quantile(rng.random((n, *marginal.shape)))}

    return tp.Posterior({"x": marginal}, draw, joint=[], **options)


def build_sampled_posterior(distribution, count=20_000):
    marginal = Empirical(distribution.rvs(count, random_state=5))
    return build_posterior(marginal, method="importance sampling", error=count**-0.5)


def test_a_pass_needs_power_against_a_small_bias():
    report = tp.compare({"x": 3 + 2 * autoregressive(1, 0.92, draws=2000)}, {"x": NORMAL}, 1e-4)
    assert 250 < report.quantities[0].ess_bulk < 400
    assert report.verdict == "inconclusive" and "too little power" in report.reason


@pytest.mark.parametrize("seed", range(5))
def test_an_unvisited_tail_never_passes(seed):
    pit = 0.021 + 0.979 * stats.norm.cdf(autoregressive(seed, 0.75))
    report = tp.compare({"x": GAMMA.ppf(pit)}, {"x": GAMMA}, 1e-4)
    assert report.verdict != "pass" and "never enters the lowest 2." in report.reason


def test_a_pass_states_no_bound_on_a_heavy_tailed_sd():
    distribution = stats.lognorm(2.5)
    report = tp.compare({"x": through(distribution, Z)}, {"x": distribution})
    assert report.verdict == "pass" and report.quantities[0].sd < 0.7 * distribution.std()
    assert "quantiles" in report.reason and "sd off" not in report.reason
    assert any("The sd of x" in note for note in report.notes)


@pytest.mark.parametrize("fraction, verdict", [(0.005, "pass"), (0.03, "inconclusive")])
def test_divergences_without_a_model(fraction, verdict):
    diverging = np.tile(np.arange(1000) < 1000 * fraction, (4, 1))
    chains = Chains({"x": 3 + 2 * Z}, {"diverging": diverging})
    assert tp.compare(chains, {"x": NORMAL}).verdict == verdict


@pytest.mark.parametrize("distribution", [GAMMA, stats.poisson(3.5), stats.bernoulli(0.3)])
@pytest.mark.parametrize("lag", [0, 37])
def test_duplicated_chains_are_inconclusive(distribution, lag):
    draws = through(distribution, Z)
    assert tp.compare({"x": draws}, {"x": distribution}).verdict == "pass"
    draws[3] = np.roll(draws[1], lag)
    report = tp.compare({"x": draws}, {"x": distribution})
    assert report.verdict == "inconclusive" and "duplicated" in report.reason


@pytest.mark.parametrize("p, move_probability", [(0.5, 1), (0.03, 1), (0.5, 0.15)])
def test_binary_chains_do_not_look_duplicated(p, move_probability):
    draws = simulate_lazy_chains(1, stats.bernoulli(p), move_probability, draws=20_000)
    assert tp.compare({"x": draws}, {"x": stats.bernoulli(p)}, 1e-4).verdict == "pass"


def test_a_variable_that_never_moves_is_named_and_has_no_ess():
    draws = {"a": Z + 5, "b": np.repeat([[0.1], [-0.4], [0.9], [-1.0]], 1000, axis=1)}
    references = {"a": stats.norm(), "b": stats.norm()}
    for report in (tp.compare(draws, references), report_diagnostics(draws, "No reference.")):
        assert "b never moves" in report.reason
        assert report.table["ess_bulk"].isna().tolist() == [False, True]


@pytest.mark.parametrize("outlier", [-3.0, 60.0, 1e6])
@pytest.mark.parametrize("method", ["quadrature", "importance sampling"])
def test_one_outlier_fails_under_a_numerical_reference(method, outlier):
    reference = build_sampled_posterior(GAMMA)
    if method == "quadrature":
        reference = build_posterior(
            Standard(stats.gamma, 3.5, scale=0.4), method=method, error=1e-5
        )
    draws = through(GAMMA, Z)
    assert tp.compare({"x": draws}, reference).verdict == "pass"
    draws[1, 0] = outlier
    report = tp.compare({"x": draws}, reference)
    assert report.verdict == "fail" and f"as {outlier:g}" in report.reason


def test_an_impossible_discrete_value_fails_under_quadrature():
    reference = build_posterior(Standard(stats.bernoulli, 0.3), method="quadrature", error=1e-5)
    draws = through(stats.bernoulli(0.3), Z)
    assert tp.compare({"x": draws}, reference).verdict == "pass"
    draws[1, 0] = 2
    assert tp.compare({"x": draws}, reference).verdict == "fail"


@pytest.mark.parametrize("distribution", [stats.cauchy(), stats.lognorm(2), stats.nbinom(1, 0.2)])
def test_draws_beyond_a_small_reference_sample_pass(distribution):
    draws = distribution.rvs((4, 10_000), random_state=2)
    reference = build_sampled_posterior(distribution, 2000)
    assert draws.max() > reference.quantile("x", 1)
    assert tp.compare({"x": draws}, reference, 1e-3).verdict == "pass"


@pytest.mark.parametrize("event_count, verdict", [(2, "pass"), (60, "fail")])
def test_an_event_that_a_reference_sample_never_saw(event_count, verdict):
    draws = (np.random.default_rng(1).permutation(4000) < event_count).reshape(4, 1000)
    assert tp.compare({"x": draws}, build_posterior(Empirical(np.zeros(20_000)))).verdict == verdict


def test_a_weak_second_run_does_not_clear_a_failure():
    def standardize(draws):
        return (draws - draws.mean()) / draws.std()

    reference = {"x": stats.norm()}
    biased = standardize(autoregressive(1, draws=8000)) + 0.05
    first = assess({"x": biased}, reference, 0.01)
    assert first.report.verdict == "fail"
    for length, verdict in ((500, "inconclusive"), (8000, "pass")):
        draws = {"x": standardize(autoregressive(2, draws=length))}
        assert tp.compare(draws, reference, 1e-4).verdict == "pass"
        assert assess(draws, reference, 1e-4, first=first).report.verdict == verdict


def test_a_second_run_must_enter_the_tail_that_the_first_missed():
    reference = {"x": stats.uniform()}
    pit = stats.norm.cdf(autoregressive(1, 0.95))
    first = assess({"x": 0.025 + 0.975 * pit}, reference, 0.01)
    pit = stats.norm.cdf(autoregressive(2, 0.7))
    thinned = np.where((pit > 0.005) & (pit < 0.025), pit + 0.025, pit)
    assert tp.compare({"x": thinned}, reference, 1e-4).verdict == "pass"
    assert assess({"x": thinned}, reference, 1e-4, first=first).report.verdict == "inconclusive"
    assert assess({"x": pit}, reference, 1e-4, first=first).report.verdict == "pass"


def test_a_weak_second_run_does_not_clear_a_wrong_correlation():
    reference = {"x": stats.multivariate_normal(cov=[[1, 0.05], [0.05, 1]])}
    first = assess({"x": autoregressive(1, 0, draws=10_000, shape=(2,))}, reference, 0.01)
    assert first.report.verdict == "fail"
    draws = {"x": autoregressive(2, 0, draws=300, shape=(2,))}
    assert tp.compare(draws, reference, 1e-4).verdict == "pass"
    assert assess(draws, reference, 1e-4, first=first).report.verdict == "inconclusive"


class UnknownSd(Standard):
    def sd(self):
        raise UnknownMoment("The integral of x**2 did not converge.")


def test_an_unknown_moment_changes_no_verdict_and_survives_saving(tmp_path):
    reference = build_posterior(UnknownSd(stats.norm, 3, 2))
    assert tp.compare({"x": 3 + 1.5 * Z}, reference).verdict == "fail"
    report = tp.compare({"x": 3 + 2 * Z}, reference)
    assert report.verdict == "pass" and "unknown" in str(report)
    assert "unknown" in report.save(tmp_path).read_text()
    loaded = tp.load(tmp_path)
    assert str(loaded) == str(report) and loaded.reference.mean("x") == 3
    with pytest.raises(UnknownMoment):
        loaded.reference.sd("x")


class BrokenCdf(Standard):
    def cdf(self, x):
        raise FloatingPointError("overflow in the integrand")


def test_an_error_in_a_marginal_is_inconclusive():
    report = tp.compare({"x": Z}, build_posterior(BrokenCdf(stats.norm)))
    assert (report.verdict, report.suspicious) == ("inconclusive", False)
    assert "overflow in the integrand" in report.reason


def test_tail_ess_follows_arviz_settings_and_p_values_do_not():
    default = tp.compare({"x": Z}, {"x": stats.norm()})
    with az.rc_context({"stats.ci_prob": 0.95}):
        report = tp.compare({"x": Z}, {"x": stats.norm()})
        expected = az.summary(az.from_dict({"posterior": {"x": Z}}), round_to="none")
    assert report.quantities[0].ess_tail == pytest.approx(expected["ess_tail"].iloc[0])
    assert report.quantities[0].ess_tail != default.quantities[0].ess_tail
    assert report.p_value == default.p_value
