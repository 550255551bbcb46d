"""Moments and CDFs of Deterministics whose mass lies in narrow intervals or far tails."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.expressions import assert_moments, declare_beta, derive_posterior
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import truepost as tp
from truepost.cli.formatting import create_posterior_record, format_posterior
from truepost.errors import UnknownMoment


@pytest.mark.parametrize("half_width", [5e-3, 1e-7])
def test_probability_of_a_narrow_interval(half_width):
    def build_expressions():
        p = declare_beta("p", 15, 7)
        x = pm.Normal("x", [0.3, -0.4, 2], [1.5, 0.7, 3])
        return {
            "absolute": abs(p - 0.5) < half_width,
            "squared": pt.switch((p - 0.5) ** 2 < half_width**2, 1.0, 0.0),
            "bounds": (p > 0.5 - half_width) & (p < 0.5 + half_width),
            "payoff": pt.switch(abs(p - 0.5) < half_width, 5, 0),
            "difference": abs(x[0] - x[1]) < half_width,
            "vector": abs(pt.exp(x) - 2) < half_width,
        }

    posterior, ends = derive_posterior(build_expressions), np.array([-half_width, half_width])
    probability = np.diff(stats.beta.cdf(0.5 + ends, 15, 7))[0]
    for name in ("absolute", "squared", "bounds"):
        assert_moments(posterior, name, probability, np.sqrt(probability * (1 - probability)))
    assert_allclose(posterior.mean("payoff"), 5 * probability, rtol=1e-5)
    expected = np.diff(stats.norm.cdf(ends, 0.7, np.hypot(1.5, 0.7)))[0]
    assert_allclose(posterior.mean("difference"), expected, rtol=1e-5)
    cdf = stats.norm.cdf(np.log(2 + ends)[:, None], [0.3, -0.4, 2], [1.5, 0.7, 3])
    assert_allclose(posterior.mean("vector"), cdf[1] - cdf[0], rtol=1e-5)


def test_narrow_interval_inside_a_continuous_function():
    def build_expressions():
        p = declare_beta("p", 15, 7)
        return {"payoff": pt.switch(abs(p - 0.5) < 0.005, p, 0)}

    expected = 15 / 22 * np.diff(stats.beta.cdf([0.495, 0.505], 16, 7))[0]
    assert_allclose(derive_posterior(build_expressions).mean("payoff"), expected, rtol=5e-3)


@pytest.mark.parametrize("prior_sd", [3, 8, 12])
def test_odds_ratio_under_separation(prior_sd):
    def build_expressions():
        b = pm.Normal("b", 0, prior_sd)
        pm.Bernoulli("y", logit_p=b, observed=[1, 1, 1])
        return {"odds": pt.exp(b)}

    grid = np.linspace(-100, 500, 60_001)
    log_weights = special.log_softmax(-0.5 * (grid / prior_sd) ** 2 + 3 * special.log_expit(grid))
    first, second = (np.exp(special.logsumexp(log_weights + k * grid)) for k in (1, 2))
    assert_moments(derive_posterior(build_expressions), "odds", first, np.sqrt(second - first**2))


def test_lognormal_moments_of_very_different_sizes():
    sds = np.array([0.3, 4, 9])
    posterior = derive_posterior(
        lambda: {"y": pt.exp(pm.Normal("x", 1, sds)), "z": pt.exp(pm.Normal("w", 0, 20))}
    )
    assert_moments(
        posterior, "y", *np.e * np.array([stats.lognorm.mean(sds), stats.lognorm.std(sds)])
    )
    assert_allclose(posterior.mean("z"), np.exp(200), rtol=1e-4)
    with pytest.raises(UnknownMoment, match="sd of z"):
        posterior.sd("z")


def test_logs_and_logits_near_underflow():
    def build_expressions():
        p, q = declare_beta("p", 10.1, 0.1), declare_beta("q", [4, 1.5], [0.02, 1.01])
        rate = pm.Gamma("rate", 0.001, 0.01)
        pm.Poisson("counts", rate, observed=[0, 0, 0])
        return {
            "logit": pm.math.logit(p),
            "log_complement": pt.log1p(-q),
            "odds": q / (1 - q),
            "log_odds_ratio": pm.math.logit(p) - pm.math.logit(q[0]),
            "log_rate": pt.log(rate),
            "log10_rate": pt.log10(rate),
            "log_variance": pt.log(pm.InverseGamma("variance", 0.002, 3)),
        }

    posterior = derive_posterior(build_expressions)
    psi, trigamma = special.digamma, lambda x: special.polygamma(1, x)
    mean, variance = psi(10.1) - psi(0.1), trigamma(10.1) + trigamma(0.1)
    assert_moments(posterior, "logit", mean, np.sqrt(variance))
    variance += trigamma(4) + trigamma(0.02)
    assert_moments(posterior, "log_odds_ratio", mean - psi(4) + psi(0.02), np.sqrt(variance))
    a, b = np.array([[4, 1.5], [0.02, 1.01]])
    sd = np.sqrt(trigamma(b) - trigamma(a + b))
    assert_moments(posterior, "log_complement", psi(b) - psi(a + b), sd)
    assert_moments(posterior, "odds", [np.inf, 150], np.inf)
    moments = np.array([psi(0.001) - np.log(3.01), np.sqrt(trigamma(0.001))])
    assert_moments(posterior, "log_rate", *moments)
    assert_moments(posterior, "log10_rate", *moments / np.log(10))
    assert_moments(posterior, "log_variance", np.log(3) - psi(0.002), np.sqrt(trigamma(0.002)))

    def compute_density(y):
        log_kernel = 10.1 * special.log_expit(y) + 0.1 * special.log_expit(-y)
        return np.exp(log_kernel - special.betaln(10.1, 0.1))

    for y in (-0.5, 5, 60, 150):
        expected = integrate.quad(compute_density, y, 500, epsabs=0)[0]
        assert_allclose(1 - posterior.cdf("logit", y), expected, rtol=1e-6)
        assert_allclose(posterior.quantile("logit", 1 - expected), y, rtol=1e-5)


def test_log_of_a_sparse_rate_in_a_hierarchical_model():
    counts = np.array([0, 3, 0])
    with pm.Model() as model:
        rate = pm.Gamma("rate", 0.01, pm.LogNormal("b", 0.2, 0.7), shape=3)
        pm.Poisson("y", rate, observed=counts)
        pm.Deterministic("log_rate", pt.log(rate))
    u = np.linspace(-8, 8, 2001)
    log_likelihood = 0.03 * u - 3.03 * np.logaddexp(0, u)
    weights = special.softmax(stats.norm.logpdf(u, 0.2, 0.7) + log_likelihood)
    expected = special.digamma(0.01 + counts) - weights @ np.logaddexp(0, u)
    assert_allclose(tp.exact(model).mean("log_rate"), expected, rtol=1e-5)


def test_moments_of_sums_follow_from_their_terms():
    def build_expressions():
        x, t = pm.Normal("x", 0, 2, shape=4), pm.StudentT("t", nu=1.9, shape=2)
        return {
            "total": pt.exp(x).sum(),
            "no_variance": x.sum() + 1e-4 * t[0] + 5,
            "no_mean": x.sum() + 1e-6 * pm.HalfCauchy("c", 3),
            "ratio": (x[0] + t[1]) / (x[1] + x[2]),
        }

    posterior = derive_posterior(build_expressions)
    assert_moments(posterior, "total", 4 * stats.lognorm.mean(2), 2 * stats.lognorm.std(2))
    assert_moments(posterior, "no_variance", 5, np.inf)
    assert_moments(posterior, "no_mean", np.inf, np.inf)
    assert_moments(posterior, "ratio", np.nan, np.nan)


def test_moment_that_draws_cannot_estimate_is_unknown():
    posterior = derive_posterior(
        lambda: {"largest": pt.exp(pm.Normal("x", 0, [[0.2], [4]], shape=(2, 3))).max(axis=1)}
    )
    with pytest.raises(UnknownMoment, match="sd of largest"):
        posterior.sd("largest")
    record = create_posterior_record(posterior) | {"model": "maxima"}
    light, heavy = record["quantities"][-2:]
    assert 0.1 < light["exact_sd"] < 0.3
    assert heavy["exact_sd"] == "unknown"
    assert "unknown" in format_posterior(record)
    assert_allclose(heavy["median"], np.exp(4 * special.ndtri(0.5 ** (1 / 3))), rtol=0.03)
