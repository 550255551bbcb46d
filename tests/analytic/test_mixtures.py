"""Variables that depend on the integrated ones, through a conditional or a function."""

import numpy as np
import pytest
from scipy import stats

from truepost import analytic
from truepost.analytic import Standard
from truepost.distributions.composite import ConcatenatedMarginal
from truepost.distributions.mixture import FiniteMixture

pytestmark = pytest.mark.filterwarnings("error")

PROBABILITIES = np.array([1e-4, 0.02, 0.3, 0.5, 0.9, 0.999])


def integrate_log_gamma(shape, rate):
    return analytic.integrate(lambda p: shape * p[:, 0] - rate * np.exp(p[:, 0]), [0])


@pytest.fixture(scope="module")
def two_normals():
    return analytic.integrate(lambda p: -((p - 1) ** 2).sum(axis=1) / 8, [0, 0])


@pytest.mark.parametrize("df", [1, 2, 2.5, 9])
def test_normal_with_gamma_precision_is_student_t(df):
    locs, distribution = np.array([-3, 1e6]), stats.t(df, [-3, 1e6])
    mixture = integrate_log_gamma(df / 2, df / 2).mixture(
        lambda p: Standard(stats.norm, locs, np.exp(-p / 2))
    )
    np.testing.assert_allclose(mixture.mean(), locs if df > 1 else np.nan, rtol=1e-10)
    np.testing.assert_allclose(mixture.sd(), distribution.std(), rtol=1e-4)
    x = distribution.rvs((4000, 2), random_state=0)
    np.testing.assert_allclose(mixture.cdf(x), distribution.cdf(x), atol=2e-5)
    np.testing.assert_allclose(mixture.density(x[:50]), distribution.pdf(x[:50]), rtol=1e-3)
    np.testing.assert_allclose(
        distribution.cdf(mixture.quantile(PROBABILITIES[:, None])).T, [PROBABILITIES] * 2, atol=2e-5
    )
    assert mixture.effective_size == np.inf


def test_poisson_with_gamma_rate_is_negative_binomial():
    mixture = integrate_log_gamma(5, 0.5).mixture(
        lambda p: Standard(stats.poisson, np.exp(p[:, 0]))
    )
    distribution = stats.nbinom(5, 1 / 3)
    x = distribution.rvs(4000, random_state=0)
    assert mixture.discrete
    assert (mixture.mean(), mixture.sd()) == pytest.approx(
        (distribution.mean(), distribution.std())
    )
    np.testing.assert_allclose(mixture.cdf(x), distribution.cdf(x), atol=1e-6)
    np.testing.assert_allclose(mixture.cdf_below(x), distribution.cdf(x - 1), atol=1e-6)
    np.testing.assert_array_equal(mixture.quantile(PROBABILITIES), distribution.ppf(PROBABILITIES))


def test_gamma_with_gamma_rate_is_beta_prime():
    mixture = integrate_log_gamma(7, 2).mixture(
        lambda p: Standard(stats.gamma, 0.3, scale=np.exp(-p[:, 0]))
    )
    distribution = stats.betaprime(0.3, 7, scale=2)
    x = np.append(distribution.rvs(4000, random_state=0), [-1, 0, np.inf, np.nan])
    np.testing.assert_allclose(mixture.cdf(x), distribution.cdf(x), atol=2e-5)
    np.testing.assert_allclose(
        mixture.quantile(PROBABILITIES), distribution.ppf(PROBABILITIES), rtol=1e-4
    )


def test_infinite_conditional_variance_propagates():
    mixture = integrate_log_gamma(40, 2).mixture(lambda p: Standard(stats.t, 1.5 + np.exp(p[:, 0])))
    assert (mixture.mean(), mixture.sd()) == (0, np.inf)


@pytest.mark.parametrize("sd", [1, 0.1, 1e-6])
def test_narrow_conditional_has_smooth_cdf(two_normals, sd):
    mixture = two_normals.mixture(lambda p: Standard(stats.norm, p.sum(axis=1), sd))
    distribution = stats.norm(2, np.hypot(np.sqrt(8), sd))
    x = distribution.rvs(1000, random_state=0)
    tolerance = 1e-5 + 0.25 / np.sqrt(mixture.effective_size)
    np.testing.assert_allclose(mixture.cdf(x), distribution.cdf(x), atol=tolerance)
    assert mixture.effective_size > 50_000


def test_high_dimensional_mixture_is_accurate(two_normals):
    slopes, sds = np.random.default_rng(0).uniform(-0.1, 0.1, (2, 300)), np.linspace(0.5, 3, 300)
    mixture = two_normals.mixture(lambda p: Standard(stats.norm, p @ slopes, sds))
    distribution = stats.norm(slopes.sum(axis=0), np.sqrt(4 * (slopes**2).sum(axis=0) + sds**2))
    x = distribution.rvs((1000, 300), random_state=0)
    np.testing.assert_allclose(mixture.sd(), distribution.std(), rtol=1e-5)
    np.testing.assert_allclose(mixture.cdf(x), distribution.cdf(x), atol=2e-5)


def test_derived_handles_smooth_discontinuous_and_singular_functions(two_normals):
    def evaluate_functions(points):
        x, y = points.T
        return np.column_stack([x + y, x > y + 1, x / y])

    derived = two_normals.derived(evaluate_functions)
    total, probability = stats.norm(2, 8**0.5), stats.norm.sf(8**-0.5)
    assert (derived.mean()[0], derived.sd()[0]) == pytest.approx((2, total.std()), rel=1e-5)
    assert derived.cdf(4.0)[0] == pytest.approx(total.cdf(4), abs=1e-3)
    assert derived.mean()[1] == pytest.approx(probability, abs=1e-3)
    assert not np.isfinite(derived.mean()[2])


def test_three_dimensional_mixture_resolves_cusp():
    """The gammas sum to an exponential variance, so the normal mixture is a Laplace variable."""
    shapes = np.array([0.25, 0.35, 0.4])
    integral = analytic.integrate(lambda p: (shapes * p - np.exp(p)).sum(axis=1), np.zeros(3))
    mixture = integral.mixture(lambda p: Standard(stats.norm, 0, np.exp(p).sum(axis=1) ** 0.5))
    x = np.random.default_rng(0).normal(0, 1.5, 3000)
    np.testing.assert_allclose(mixture.cdf(x), stats.laplace.cdf(x, 0, 0.5**0.5), atol=1e-4)


@pytest.mark.parametrize(
    "components",
    [
        Standard(stats.beta, [[0.02], [0.05], [3.0]], [[4.0], [2.0], [1.5]]),
        Standard(stats.gamma, [[0.02], [0.05], [30.0]], scale=1e6),
        Standard(stats.t, [[0.05], [2.0], [30.0]], [[-3.0], [1.0], [40.0]]),
    ],
)
def test_quantile_inverts_cdf_across_hundreds_of_orders_of_magnitude(components):
    mixture = FiniteMixture(components, np.array([0.2, 0.5, 0.3]))
    probabilities = np.array([[1e-4], [0.03], [0.45], [0.9], [0.999]])
    cdf = mixture.evaluate(mixture.quantile(probabilities))
    np.testing.assert_allclose(cdf, probabilities, rtol=1e-7)


def build_scale_mixture():
    """Three elements, the last with a cusp, and their CDF by a direct sum."""
    rng = np.random.default_rng(5)
    locs = rng.normal([2, -40, 0.3], [0.4, 3, 1e-3], (300, 3))
    scales = np.exp(rng.normal(-0.5, [0.1, 0.7, 2.5], (300, 3)))
    weights = rng.dirichlet(np.ones(300))
    mixture = FiniteMixture(Standard(stats.norm, locs, scales), weights, 1e-3)
    x = rng.normal(locs, scales, (5, 300, 3)).reshape(-1, 3)
    return mixture, x, lambda x: weights @ stats.norm.cdf(x[:, None], locs, scales)


@pytest.mark.parametrize("stretch", [1, 30])
def test_interpolated_cdf_is_accurate_and_independent_of_earlier_calls(stretch):
    mixture, x, compute_cdf = build_scale_mixture()
    x = x.mean(axis=0) + stretch * (x - x.mean(axis=0))
    x[:2] = [[-1e5], [1e5]]
    actual, expected = mixture.cdf(x), compute_cdf(x).clip(0, 1)
    assert (np.abs(actual - expected) < 1e-3 * np.sqrt(expected * (1 - expected)) + 1e-6).all()
    used_mixture = build_scale_mixture()[0]
    used_mixture.cdf(x[:100])
    used_mixture.cdf(np.tile(x, (5, 1)) / 3)
    np.testing.assert_array_equal(used_mixture.cdf(x), actual)


def test_quantile_inverts_the_cdf_of_a_scale_mixture():
    mixture, _, compute_cdf = build_scale_mixture()
    q = np.outer(PROBABILITIES, np.ones(3))
    np.testing.assert_allclose(compute_cdf(mixture.quantile(q)), q, rtol=1e-8)


def test_cdf_bounds_of_a_sample_count_the_values_at_both_ends():
    rng = np.random.default_rng(3)
    values, weights = rng.normal(size=(500, 3)).round(1), rng.dirichlet(np.ones(500))
    sample = ConcatenatedMarginal(
        (3,),
        [
            (np.array([2, 0]), analytic.Empirical(values[:, [2, 0]], weights)),
            (np.array([1]), analytic.Empirical(values[:, [1]], weights)),
        ],
    )
    low = rng.normal(0, 3, (200, 3)).round(2)
    high = low + rng.choice([0, 0.25], low.shape)
    lower, upper = sample.compute_cdf_bounds(low, high)
    np.testing.assert_allclose(lower, weights @ (values < low[:, None]), atol=1e-12)
    np.testing.assert_allclose(upper, weights @ (values <= high[:, None]), atol=1e-12)
