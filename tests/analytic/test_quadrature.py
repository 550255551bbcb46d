"""Quadrature against distributions that are known in closed form."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate as scipy_integrate
from scipy import special, stats

from truepost import analytic
from truepost.errors import ImproperPosterior, NoExactPosterior

pytestmark = pytest.mark.filterwarnings("error")

PROBABILITIES = np.array([1e-4, 0.01, 0.2, 0.37, 0.5, 0.8, 0.99, 1 - 1e-4])
LOG_TRANSFORM = {"forward": np.exp, "inverse": np.log}
# The false-positive rate of each hypothesis test.
FALSE_POSITIVE_RATE = 1e-4


def normal_logpdf(x, mean=0.0, sd=1.0):
    return -(((x - mean) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi))


def assert_marginal_matches(marginal, distribution):
    x = distribution.ppf(PROBABILITIES)
    assert marginal.mean() == pytest.approx(
        distribution.mean(), rel=0, abs=1e-4 * distribution.std()
    )
    assert marginal.sd() == pytest.approx(distribution.std(), rel=1e-4)
    np.testing.assert_allclose(marginal.cdf(x), PROBABILITIES, atol=1e-5)
    np.testing.assert_allclose(
        distribution.cdf(marginal.quantile(PROBABILITIES)), PROBABILITIES, atol=1e-5
    )
    np.testing.assert_allclose(marginal.density(x), distribution.pdf(x), rtol=5e-3)


@pytest.mark.parametrize(
    "distribution",
    [
        stats.norm(3, 2),
        stats.norm(1e6, 1e-3),
        stats.norm(3e-9, 1e-9),
        stats.norm(-3e9, 1e9),
        stats.t(2.3, 5, 2),
        stats.laplace(2, 0.3),
        stats.truncnorm(1.3, np.inf),
        stats.truncnorm(-np.inf, -0.3, 410, 30),
        stats.uniform(2, 500),
    ],
    ids=lambda distribution: f"{distribution.dist.name}{distribution.args}",
)
def test_univariate_quadrature_from_distant_start(distribution):
    integral = analytic.integrate(lambda p: distribution.logpdf(p[:, 0]) + 7, [0])
    assert integral.log_mass == pytest.approx(7, abs=1e-6)
    assert 0 < integral.error < 1e-5
    assert_marginal_matches(integral.marginal(0), distribution)


@pytest.mark.parametrize(
    "distribution",
    [stats.gamma(0.05, scale=3), stats.lognorm(3), stats.invgamma(2.2), stats.pareto(3, 0, 7)],
)
def test_log_transformed_marginal_matches_distribution(distribution):
    integral = analytic.integrate(lambda p: distribution.logpdf(np.exp(p[:, 0])) + p[:, 0], [0])
    marginal = integral.marginal(0, **LOG_TRANSFORM)
    assert_marginal_matches(marginal, distribution)
    assert marginal.cdf([-1, 0, np.inf]) == pytest.approx([0, 0, 1])


def test_decreasing_transform_reverses_quantiles():
    integral = analytic.integrate(lambda p: 5 * p[:, 0] - 2 * np.exp(p[:, 0]), [0])
    marginal = integral.marginal(0, lambda x: np.exp(-x), lambda y: -np.log(y))
    assert_marginal_matches(marginal, stats.invgamma(5, scale=2))
    assert marginal.quantile([0, 1]).tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("distribution", "transform", "mean", "sd"),
    [
        (stats.cauchy(5, 2), {}, np.nan, np.nan),
        (stats.t(2, 5, 2), {}, 5, np.inf),
        (stats.invgamma(0.05), LOG_TRANSFORM, np.inf, np.inf),
        (stats.invgamma(1, scale=3), LOG_TRANSFORM, np.inf, np.inf),
        (stats.invgamma(2, scale=3), LOG_TRANSFORM, 3, np.inf),
    ],
)
def test_divergent_moment_is_inf_or_nan(distribution, transform, mean, sd):
    def log_density(points):
        x = points[:, 0]
        return distribution.logpdf(np.exp(x)) + x if transform else distribution.logpdf(x)

    marginal = analytic.integrate(log_density, [0]).marginal(0, **transform)
    np.testing.assert_allclose([marginal.mean(), marginal.sd()], [mean, sd], rtol=1e-4)
    np.testing.assert_allclose(
        marginal.cdf(distribution.ppf(PROBABILITIES)), PROBABILITIES, atol=1e-6
    )


def test_mode_search_finds_distant_modes_of_unequal_scale():
    def log_density(p):
        narrow = normal_logpdf(p[:, 0], -7, 0.1) + normal_logpdf(p[:, 1], 12, 0.3)
        return np.logaddexp(
            narrow, np.log(3) + normal_logpdf(p[:, 0], 5) + normal_logpdf(p[:, 1], 1, 0.01)
        )

    integral = analytic.integrate(log_density, [5, 1])
    assert integral.log_mass == pytest.approx(np.log(4), abs=1e-5)
    assert integral.marginal(0).cdf(0) == pytest.approx(0.25, abs=1e-5)


def test_spike_and_slab_has_correct_mass():
    def log_density(p):
        return np.logaddexp(normal_logpdf(p[:, 0], 0, 3), normal_logpdf(p[:, 0], 1.7, 0.05) - 2)

    integral = analytic.integrate(log_density, [0])
    assert integral.log_mass == pytest.approx(np.logaddexp(0, -2), abs=1e-7)


GEOMETRIES = {
    "ridge": (
        lambda x, y: normal_logpdf(x, 3, 2) + normal_logpdf(y, 1e3 * x, 1e-3),
        1,
        stats.norm(3e3, 2e3),
    ),
    "funnel": (
        lambda v, x: normal_logpdf(v, 0, 3) + normal_logpdf(x, 0, np.exp(v / 2)),
        0,
        stats.norm(0, 3),
    ),
    "banana": (
        lambda x, y: normal_logpdf(x, 0, 2) + normal_logpdf(y, x**2, 0.1),
        0,
        stats.norm(0, 2),
    ),
    "triangle": (
        lambda x, y: np.where((x > 0) & (y > 0) & (x + y < 1), np.log(2), -np.inf),
        1,
        stats.beta(1, 2),
    ),
    "chain": (
        lambda x, y, z: normal_logpdf(x, 3, 2) + normal_logpdf(y, x, 0.1) + normal_logpdf(z, -y),
        2,
        stats.norm(-3, np.sqrt(5.01)),
    ),
    "four dimensions": (
        lambda w, x, y, z: (
            normal_logpdf(w, 1, 2)
            + normal_logpdf(x, w)
            + normal_logpdf(y, 0, 9)
            + normal_logpdf(z, x, 2)
        ),
        3,
        stats.norm(1, 3),
    ),
}


@pytest.mark.parametrize("name", GEOMETRIES)
def test_non_gaussian_geometries(name):
    log_density, column, distribution = GEOMETRIES[name]
    start = np.full(log_density.__code__.co_argcount, 0.2)
    integral = analytic.integrate(lambda p: log_density(*p.T), start)
    assert integral.log_mass == pytest.approx(0, abs=2e-5)
    assert_marginal_matches(integral.marginal(column), distribution)
    draws = integral.draw(4000, np.random.default_rng(1))
    assert np.isfinite(log_density(*draws.T)).all()
    assert stats.kstest(draws[:, column], distribution.cdf).pvalue > FALSE_POSITIVE_RATE


def test_draws_preserve_funnel_dependence():
    integral = analytic.integrate(lambda p: GEOMETRIES["funnel"][0](*p.T), [0, 0])
    v, x = integral.draw(40_000, np.random.default_rng(2)).T
    assert stats.kstest(x / np.exp(v / 2), "norm").pvalue > FALSE_POSITIVE_RATE
    assert stats.kstest(x / np.exp(v / 2), stats.norm(0, 1.1).cdf).pvalue < FALSE_POSITIVE_RATE
    assert integral.marginal(1).sd() == pytest.approx(np.exp(9 / 4), rel=1e-4)


@pytest.mark.parametrize(("n", "center", "sd"), [(7, 0, 2), (30, 1e6, 3), (10**6, 5, 1e-6)])
def test_normal_posterior_is_accurate_at_any_location_and_scale(n, center, sd):
    def log_density(p):
        squares = n * (p[:, 0] - center) ** 2 + (n - 1) * sd**2
        return -n * p[:, 1] - squares * np.exp(-2 * p[:, 1]) / 2

    integral = analytic.integrate(log_density, [0, 0])
    assert_marginal_matches(integral.marginal(0), stats.t(n - 1, center, sd / np.sqrt(n)))
    variance = integral.marginal(1, lambda x: np.exp(2 * x), lambda v: np.log(v) / 2)
    assert_marginal_matches(variance, stats.invgamma((n - 1) / 2, scale=(n - 1) * sd**2 / 2))


def test_surrogate_limits_evaluation_count():
    shapes, calls = np.array([300, 800, 2000]), []

    def log_density(points):
        calls.append(len(points))
        return (shapes * points - np.exp(points)).sum(axis=1)

    integral = analytic.integrate(log_density, np.zeros(3))
    assert_marginal_matches(integral.marginal(0, **LOG_TRANSFORM), stats.gamma(300))
    assert sum(calls) < 25_000


def test_change_point_model_matches_closed_form():
    counts = np.random.default_rng(0).poisson(np.where(np.arange(30) < 12, 4, 1.5))
    days = np.arange(31)
    shapes = 2 + np.stack(
        [np.append(0, counts.cumsum()), np.append(counts[::-1].cumsum()[::-1], 0)]
    )
    rates = 0.5 + np.stack([days, 30 - days])
    log_masses = (special.gammaln(shapes) - shapes * np.log(rates)).sum(axis=0)
    probabilities = special.softmax(log_masses)

    def log_density(p):
        day, logs = p[:, 2].astype(int), p[:, :2].T
        return (shapes[:, day] * logs - rates[:, day] * np.exp(logs)).sum(axis=0)

    integral = analytic.integrate(log_density, [0, 0], discrete=[days])
    assert integral.log_mass == pytest.approx(special.logsumexp(log_masses), abs=1e-5)
    np.testing.assert_allclose(integral.marginal(2).density(days), probabilities, atol=1e-5)
    early = integral.marginal(0, **LOG_TRANSFORM)
    assert early.mean() == pytest.approx(probabilities @ (shapes[0] / rates[0]), rel=1e-5)
    cdf = probabilities @ stats.gamma.cdf(early.quantile(0.3), shapes[0], scale=1 / rates[0])
    assert cdf == pytest.approx(0.3, abs=1e-5)
    is_early = integral.draw(4000, np.random.default_rng(0))[:, 2] <= 11
    assert (
        stats.binomtest(is_early.sum(), 4000, probabilities[:12].sum()).pvalue > FALSE_POSITIVE_RATE
    )


def test_purely_discrete_posterior_is_enumerated():
    def log_density(p):
        return stats.binom.logpmf(p[:, 0], 6, 0.3) + stats.binom.logpmf(p[:, 1], p[:, 0], 0.5)

    integral = analytic.integrate(log_density, [], discrete=[np.arange(7), np.arange(8)])
    assert integral.log_mass == pytest.approx(0, abs=1e-12)
    np.testing.assert_allclose(integral.marginal(1).cdf([0, 2]), stats.binom.cdf([0, 2], 6, 0.15))
    noisy = integral.mixture(lambda p: analytic.Standard(stats.norm, p[:, 0], 2))
    assert noisy.sd() == pytest.approx(np.sqrt(6 * 0.3 * 0.7 + 4))


IMPROPER = {
    "flat": lambda x: 0 * x,
    "deep plateau": lambda x: np.logaddexp(normal_logpdf(x), -200 - np.logaddexp(0, x)),
    "1/x tail": lambda x: -np.log1p(x**2) / 2,
    "unbounded": lambda x: -5 * np.log(np.exp(x) ** 2),
    "non-identified sum": lambda x, y: normal_logpdf(x + y, 3, 2),
    "non-identified product": lambda x, y: normal_logpdf(x * y, 2, 0.05),
    "no residual": lambda mu, log_sd: 5 * normal_logpdf(3.3, mu, np.exp(log_sd)),
    "separation": lambda a, b: special.log_expit(a + b) + special.log_expit(b - a),
}


@pytest.mark.parametrize("name", IMPROPER)
def test_quadrature_rejects_improper_posterior(name):
    count = IMPROPER[name].__code__.co_argcount
    with pytest.raises(ImproperPosterior, match=r"improper.* (first|second) (rises|falls)"):
        analytic.integrate(
            lambda p: IMPROPER[name](*p.T), np.ones(count), names=["first", "second"][:count]
        )


@pytest.mark.parametrize(
    "log_density",
    [
        lambda x: stats.gamma.logpdf(np.exp(x), 0.001) + x,
        lambda x: 3 * special.log_expit(x) + special.log_expit(-x) - np.log1p(-special.expit(x)),
        lambda x: np.where(x < -14, np.nan, -np.logaddexp(0, 3 * x)),
    ],
    ids=["underflow", "saturation", "nan"],
)
def test_quadrature_rejects_mass_outside_float_range(log_density):
    with pytest.raises(NoExactPosterior):
        analytic.integrate(lambda p: log_density(p[:, 0]), [0])


def test_quadrature_enforces_limits():
    def log_density(points):
        return normal_logpdf(points).sum(axis=1)

    with pytest.raises(NoExactPosterior, match="limit of 2,000 evaluations"):
        analytic.integrate(log_density, np.zeros(3), limit=2000)
    with pytest.raises(NoExactPosterior, match="at most 4 scalars"):
        analytic.integrate(log_density, np.zeros(5))
    with pytest.raises(NoExactPosterior, match="finite density"):
        analytic.integrate(lambda p: np.full(len(p), -np.inf), np.zeros(2))


def test_rat_tumor_hyperparameters_have_infinite_means(published_data_directory):
    tumours, rats = np.sort(
        pd.read_csv(published_data_directory / "bda3" / "rat_tumours.csv").values[:, -2:]
    ).T

    def log_density(points, power=2.5):
        a, b = np.exp(points).T[..., None]
        fit = special.betaln(a + tumours, b + rats - tumours) - special.betaln(a, b)
        return fit.sum(axis=1) - power * np.logaddexp(*points.T) + points.sum(axis=1)

    integral = analytic.integrate(log_density, [0, 0])
    alpha = integral.marginal(0, **LOG_TRANSFORM)
    assert alpha.mean() == alpha.sd() == np.inf

    log_a, log_b = np.linspace(-2, 7, 181), np.linspace(-1, 10, 111)
    grid = np.stack(np.meshgrid(log_a, log_b, indexing="ij"), axis=-1).reshape(-1, 2)
    densities = np.exp(log_density(grid) - integral.log_mass).reshape(181, 111).sum(axis=1) * 0.1
    brute_force = scipy_integrate.cumulative_simpson(densities, x=log_a, initial=0)
    np.testing.assert_allclose(alpha.cdf(np.exp(log_a[::2])), brute_force[::2], atol=1e-5)

    with pytest.raises(ImproperPosterior):
        analytic.integrate(lambda points: log_density(points, power=2), [0, 0])


def test_integrate_each_matches_independent_posteriors():
    shapes, scales = np.array([[0.7, 1.5, 2.1], [3, 40, 1e5]]), np.array([1e-6, 2, 3e4])
    distribution = stats.invgamma(shapes, scale=scales)

    def log_density(x, element):
        shape, scale = shapes.ravel()[element], scales[element % 3]
        return stats.invgamma.logpdf(np.exp(x), shape, scale=scale) + x + element

    integrals = analytic.integrate_each(log_density, np.zeros(6))
    marginal = integrals.marginal(**LOG_TRANSFORM, shape=(2, 3))
    np.testing.assert_allclose(integrals.log_mass, np.arange(6), atol=1e-6)
    np.testing.assert_allclose(marginal.mean(), distribution.mean(), rtol=1e-5)
    np.testing.assert_allclose(marginal.sd(), distribution.std(), rtol=1e-4)
    probabilities = PROBABILITIES[:, None, None]
    np.testing.assert_allclose(
        marginal.quantile(probabilities), distribution.ppf(probabilities), rtol=1e-4
    )
    draws = np.exp(integrals.draw(2000, np.random.default_rng(0))).reshape(-1, 2, 3)
    np.testing.assert_allclose(marginal.cdf(draws), distribution.cdf(draws), atol=1e-6)
    assert stats.kstest(distribution.cdf(draws).ravel(), "uniform").pvalue > FALSE_POSITIVE_RATE
