import numpy as np
import pytest
from scipy import integrate, stats

from truepost.distributions.wishart import InverseWishart, Wishart

SCIPY_FAMILIES = {Wishart: stats.wishart, InverseWishart: stats.invwishart}


def build_scale(correlation):
    return np.array(
        [
            [4, 6 * correlation, 1],
            [6 * correlation, 9, 1.5 * correlation],
            [1, 1.5 * correlation, 2],
        ]
    )


@pytest.mark.parametrize("family", SCIPY_FAMILIES)
@pytest.mark.parametrize(("df", "correlation"), [(3.5, 0.5), (12, -0.9), (1e5, 0.99999)])
def test_element_marginals_match_scipy_draws(family, df, correlation):
    scale = build_scale(correlation)
    distribution, scipy_distribution = family(df, scale), SCIPY_FAMILIES[family](df, scale)
    draws = scipy_distribution.rvs(20_000, random_state=0)
    assert stats.kstest(distribution.cdf(draws), "uniform").pvalue.min() > 1e-6
    bartlett_draws = distribution.draw(20_000, np.random.default_rng(0))
    assert stats.kstest(distribution.cdf(bartlett_draws), "uniform").pvalue.min() > 1e-6
    biased = family(df + np.sqrt(df) / 2, build_scale(correlation))
    assert stats.kstest(biased.cdf(draws), "uniform").pvalue.max() < 1e-6
    assert distribution.log_joint_density(draws[:1]) == pytest.approx(
        scipy_distribution.logpdf(draws[0]), rel=1e-4
    )


@pytest.mark.parametrize("family", SCIPY_FAMILIES)
def test_tabulated_cdf_reproduces_exact_moments(family):
    scale = build_scale(-0.6)
    distribution, scipy_distribution = family(14, scale), SCIPY_FAMILIES[family](14, scale)
    np.testing.assert_allclose(
        [distribution.mean(), distribution.sd() ** 2],
        [scipy_distribution.mean(), scipy_distribution.var()],
    )
    z = np.linspace(-6, 6, 2001)[:, None, None]
    x, weights = distribution.quantile(stats.norm.cdf(z)), stats.norm.pdf(z)
    mean = np.sum(x * weights, axis=0) / weights.sum()
    sd = np.sqrt(np.sum((x - mean) ** 2 * weights, axis=0) / weights.sum())
    errors = np.array([mean - distribution.mean(), sd - distribution.sd()]) / distribution.sd()
    assert np.abs(errors).max() < 1e-4
    np.testing.assert_allclose(
        integrate.trapezoid(distribution.density(x), x, axis=0), 1, rtol=1e-4
    )


def test_off_diagonal_with_two_degrees_of_freedom_is_laplace():
    x = np.linspace(-40, 40, 81)
    result = Wishart(2, np.diag([4.0, 9.0])).cdf(x[:, None, None])[:, 0, 1]
    np.testing.assert_allclose(result, stats.laplace.cdf(x, scale=6), atol=1e-4)


def test_undefined_moments_are_not_finite():
    assert not np.isfinite(InverseWishart(4, build_scale(0.5)).mean()).any()
    assert not np.isfinite(InverseWishart(6, build_scale(0.5)).sd()).any()
