"""A moment is correct, nonexistent or unknown, even where draws miss what determines it."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from derive.expressions import assert_moments, declare_beta, derive_posterior
from numpy.testing import assert_allclose, assert_equal
from scipy import integrate, special, stats

from truepost.errors import NoExactPosterior, UnknownMoment


def assert_unknown(posterior, name, moments=("mean", "sd")):
    for moment in moments:
        with pytest.raises(UnknownMoment):
            getattr(posterior, moment)(name)


def test_probability_of_a_rare_event_is_unknown():
    def build_expressions():
        a, b, c = declare_beta("a", 12, 60), declare_beta("b", 40, 42), declare_beta("c", 20, 70)
        return {
            "pair": a > b,
            "triple": (a > b) & (c > a),
            "narrow": abs(a - c) < 1e-8,
            "loss": pt.maximum(a - b, 0),
            "cost": c + pt.switch(a > b + 0.1, 1e8, 0),
            "complement": a < b,
            "common": a > c,
        }

    posterior = derive_posterior(build_expressions)
    for name in ("pair", "triple", "narrow", "loss", "cost"):
        assert_unknown(posterior, name)
    assert_allclose(posterior.mean("complement"), 1, atol=1e-4)
    assert_unknown(posterior, "complement", ["sd"])
    p = integrate.quad(lambda x: stats.beta.pdf(x, 12, 60) * stats.beta.cdf(x, 20, 70), 0, 1)[0]
    assert_moments(posterior, "common", p, np.sqrt(p * (1 - p)), rtol=5e-3)


def test_pole_with_little_mass():
    def build_expressions():
        x, z = pm.Normal("x", 12, 2), pm.Normal("z", [1, 2, 3], 0.4)
        return {
            "reciprocal": 1 / x,
            "power": x**-2,
            "absolute": -3 / abs(x),
            "root": abs(x) ** -0.6,
            "sampled": z.sum() / x,
            "tangent": pt.tan(z[0] / 3),
            "vector": 1 / pm.Normal("v", [7, 100], 1),
        }

    posterior = derive_posterior(build_expressions)
    expected = {"reciprocal": np.nan, "sampled": np.nan, "power": np.inf, "absolute": -np.inf}
    for name, mean in (expected | {"tangent": np.nan}).items():
        assert_equal([posterior.mean(name), posterior.sd(name)], [mean, abs(mean)], err_msg=name)
    assert_allclose(posterior.mean("root"), 12**-0.6, rtol=0.03)
    assert posterior.sd("root") == np.inf
    # The series of E[1/x] is (1 + 1/100² + ...) / 100.
    assert_allclose(posterior.mean("vector"), [np.nan, 0.010001], rtol=1e-6)


def test_removable_singularity_has_moments():
    def build_expressions():
        x = pm.Normal("x", 0.3, 0.8)
        return {"box_cox": pt.expm1(x) / x, "sign": x / abs(x)}

    posterior, normal = derive_posterior(build_expressions), stats.norm(0.3, 0.8)
    expected = normal.expect(lambda x: np.expm1(x) / x, lb=-10, ub=11)
    assert_allclose(posterior.mean("box_cox"), expected, rtol=1e-5)
    assert_allclose(posterior.mean("sign"), 1 - 2 * normal.cdf(0), rtol=1e-3)


def test_power_law_tails_that_draws_do_not_show():
    def build_expressions():
        t = pm.StudentT("t", nu=30, sigma=0.1, shape=3)
        x, g = pm.Normal("x", 0.2, 0.1, shape=3), pm.Gamma("g", [0.7, 0.9, 1.2], 2)
        scale = pm.TruncatedNormal("scale", 6, 1, lower=0)
        return {
            "student": pt.exp(t.sum()),
            "boundary": x.sum() / scale,
            "normal": pt.exp(x.sum()),
            "polynomial": t.sum() ** 2,
            "proportion": g[0] / g.sum(),
        }

    posterior = derive_posterior(build_expressions)
    assert_unknown(posterior, "student")
    assert_unknown(posterior, "boundary")
    lognormal, beta = stats.lognorm(0.1 * 3**0.5, scale=np.exp(0.6)), stats.beta(0.7, 2.1)
    assert_moments(posterior, "normal", lognormal.mean(), lognormal.std(), rtol=0.01)
    assert_moments(posterior, "proportion", beta.mean(), beta.std(), rtol=0.01)
    assert_allclose(posterior.mean("polynomial"), 0.03 * 30 / 28, rtol=0.015)


def test_odds_ratio_with_small_shapes():
    def build_expressions():
        p, q = declare_beta("p", 9, 1.2), declare_beta("q", 4, 6)
        rate = pm.Gamma("rate", 1.5, 2)
        pm.Poisson("counts", rate, observed=[1, 0])
        return {
            "nested": (p / (1 - p)) / (q / (1 - q)),
            "flat": p * (1 - q) / (q * (1 - p)),
            "logits": pt.exp(pm.math.logit(p) - pm.math.logit(q)),
            "waiting_time": 3 * (1 - q) / rate,
            "negated": -q * rate,
        }

    posterior = derive_posterior(build_expressions)
    mean = stats.betaprime.mean(9, 1.2) * stats.betaprime.mean(6, 4)
    for name in ("nested", "flat", "logits"):
        assert_moments(posterior, name, mean, np.inf)
    first, second = (
        stats.beta.moment(k, 6, 4) * stats.invgamma.moment(k, 2.5, 0, 12) for k in (1, 2)
    )
    assert_moments(posterior, "waiting_time", first, np.sqrt(second - first**2))
    assert_allclose(posterior.mean("negated"), -0.4 * 2.5 / 4, rtol=1e-4)


def test_variable_with_no_data_inherits_tails():
    def build_expressions():
        total = pm.Gamma("g", 2, 0.001, shape=3).sum()
        pm.StudentT("forecast", nu=2, mu=total, sigma=0.01)
        pm.LogNormal("size", pm.StudentT("t", nu=30, sigma=0.1, shape=3).sum(), 0.1)
        pm.Poisson("count", total)
        return {}

    posterior = derive_posterior(build_expressions)
    assert_allclose(posterior.mean("forecast"), 6000, rtol=0.005)
    assert_unknown(posterior, "forecast", ["sd"])
    assert_unknown(posterior, "size")
    assert_moments(posterior, "count", 6000, np.sqrt(6e6 + 6000), rtol=0.01)


def test_narrow_smooth_function_has_no_infinite_moment():
    def build_expressions():
        x = pm.Normal("x", 0, 1.3, shape=3)
        return {
            "pair": pt.exp(-1e8 * (x[0] - pm.Gamma("g", 3, 5)) ** 2),
            "triple": pt.exp(-1e8 * (x**2).sum()),
        }

    posterior = derive_posterior(build_expressions)
    assert_unknown(posterior, "pair")
    assert_unknown(posterior, "triple")


def test_links_of_a_probability_that_rounds_to_one():
    def build_expressions():
        p = declare_beta("p", 10.1, 0.1)
        return {
            "probit": pm.math.probit(p),
            "cloglog": pt.log(-pt.log1p(-p)),
            "trials": 1 / (1 - p),
            "erfinv": pt.erfinv(p),
        }

    posterior, y = derive_posterior(build_expressions), np.array([1.5, 4, 12])
    complements = {"probit": special.ndtr(-y), "cloglog": np.exp(-np.exp(y[:2])), "trials": 1 / y}
    for name, complement in complements.items():
        expected = stats.beta.sf(complement, 0.1, 10.1)
        assert_allclose(posterior.cdf(name, y[: len(expected)]), expected, atol=1e-6)
    with pytest.raises(NoExactPosterior, match="rounds to infinity"):
        posterior.cdf("erfinv", 7)
