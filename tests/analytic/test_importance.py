"""Importance sampling, and the distribution of a weighted sample.

The tolerance is 4.5 reported standard errors, for a false positive rate of 1 in 150,000.
"""

import json

import numpy as np
import pytest
from scipy import special, stats

from truepost import analytic
from truepost.errors import ImproperPosterior, NoExactPosterior, UnknownMoment
from truepost.numerics.importance.proposal import Proposal
from truepost.numerics.importance.surrogate import fit_surrogate
from truepost.numerics.importance.weighted_sample import draw_weighted, resample_systematically
from truepost.numerics.polynomials import build_monomials

pytestmark = pytest.mark.filterwarnings("error")

MAX_STANDARD_ERRORS = 4.5


def run_importance_sampling(log_density, dimension, values=lambda points: points, **options):
    start = np.zeros(dimension)
    return analytic.importance_sample(log_density, start, lambda p: {"x": values(p)}, **options)


def test_skewed_ill_conditioned_target_is_accurate():
    shapes, rng = np.linspace(3, 30, 15), np.random.default_rng(0)
    mixing = rng.normal(size=(15, 15)) * np.geomspace(1e-3, 1e3, 15)[:, None]

    def log_density(points):
        logs = points @ mixing - 2
        return (shapes * logs - np.exp(logs) - special.gammaln(shapes)).sum(axis=1)

    posterior = run_importance_sampling(log_density, 15, lambda p: np.exp(p @ mixing - 2), seed=1)
    distribution, tolerance = stats.gamma(shapes), MAX_STANDARD_ERRORS * posterior.error
    assert posterior.method == "importance sampling"
    assert posterior.effective_size > 5000
    assert (
        np.abs((posterior.mean("x") - distribution.mean()) / distribution.std()).max() < tolerance
    )
    assert np.abs(posterior.cdf("x", distribution.ppf(0.9)) - 0.9).max() < 0.5 * tolerance
    assert posterior.log_evidence == pytest.approx(-np.linalg.slogdet(mixing)[1], abs=tolerance)
    draws = posterior.sample(1000, seed=0)["x"]
    assert stats.kstest(draws[:, 0], stats.gamma(3).cdf).pvalue > 1e-4


def test_second_mode_has_correct_mass():
    def log_density(points):
        first_component = stats.norm.logpdf(points, 1, 0.5).sum(axis=1)
        return np.logaddexp(
            first_component, np.log(3) + stats.norm.logpdf(points, -4, 0.8).sum(axis=1)
        )

    posterior = run_importance_sampling(log_density, 6, seed=1, proper=False)
    assert posterior.cdf("x", -1)[0] == pytest.approx(
        0.75, abs=0.5 * MAX_STANDARD_ERRORS * posterior.error
    )
    assert posterior.log_evidence is None


def test_garch_matches_published_means(published_data_directory):
    directory = published_data_directory / "posteriordb"
    data = json.loads((directory / "garch.json").read_text())
    summary = json.loads((directory / "reference_summaries.json").read_text())["garch-garch11"]

    def constrain_points(p):
        alpha1 = special.expit(p[:, 2])
        return np.array([p[:, 0], np.exp(p[:, 1]), alpha1, (1 - alpha1) * special.expit(p[:, 3])])

    def log_density(points):
        mu, alpha0, alpha1, beta1 = constrain_points(points)
        total = np.log(alpha0 * alpha1 * beta1 * (1 - alpha1 - beta1))
        variance = data["sigma1"] ** 2
        for y in data["y"]:
            total -= (np.log(variance) + (y - mu) ** 2 / variance) / 2
            variance = alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance
        return total

    posterior = run_importance_sampling(log_density, 4, lambda p: constrain_points(p).T, seed=1)
    published_means = summary["mean_value"]
    error = np.hypot(published_means["mcse_mean"], posterior.error * posterior.sd("x"))
    assert (
        np.abs(posterior.mean("x") - published_means["mean_value"]) < MAX_STANDARD_ERRORS * error
    ).all()


def test_banana_is_estimated_or_rejected():
    def log_density(points):
        x, y = points.T[:2]
        return -(x**2) / 8 - 2 * (y - x**2) ** 2 - (points[:, 2:] ** 2).sum(axis=1) / 2

    try:
        posterior = run_importance_sampling(log_density, 5, seed=1)
    except NoExactPosterior as error:
        assert "Pareto k" in str(error)
    else:
        assert abs(posterior.mean("x")[1] - 4) < MAX_STANDARD_ERRORS * posterior.error * np.sqrt(32)


def test_rejects_improper_or_high_dimensional_density():
    with pytest.raises(ImproperPosterior):
        run_importance_sampling(
            lambda p: -(p[:, 1:] ** 2).sum(axis=1) - np.logaddexp(0, p[:, 0]), 5, seed=1
        )
    with pytest.raises(NoExactPosterior, match="at most 80"):
        run_importance_sampling(lambda p: -(p**2).sum(axis=1), 81)


def test_seed_is_reproducible():
    first, second = (
        run_importance_sampling(lambda p: -np.cosh(p).sum(axis=1), 2, seed=3) for _ in range(2)
    )
    np.testing.assert_array_equal(first.mean("x"), second.mean("x"))


def test_weighted_sample_matches_target():
    x = np.random.default_rng(0).normal(0, 2, (50_000, 1)) * [1, -3]
    weights = stats.norm.pdf(x[:, 0], 1) / stats.norm.pdf(x[:, 0], 0, 2)
    marginal, distribution = analytic.Empirical(x, weights), stats.norm([1, -3], [1, 3])
    error = marginal.effective_size**-0.5
    assert marginal.effective_size == pytest.approx(weights.sum() ** 2 / (weights @ weights))
    assert not marginal.discrete
    assert (
        np.abs((marginal.mean() - distribution.mean()) / distribution.std()).max()
        < MAX_STANDARD_ERRORS * error
    )
    assert (
        np.abs(distribution.cdf(marginal.quantile(0.2)) - 0.2).max()
        < 0.5 * MAX_STANDARD_ERRORS * error
    )
    np.testing.assert_allclose(
        marginal.density(distribution.ppf(0.3)), distribution.pdf(distribution.ppf(0.3)), rtol=0.1
    )


def test_integer_values_and_point_masses():
    counts = analytic.Empirical([0, 2, 2, 5], [1, 2, 3, 4])
    assert counts.discrete
    np.testing.assert_allclose(counts.density([0, 1, 2, 5]), [0.1, 0, 0.5, 0.4])
    np.testing.assert_array_equal(counts.quantile([0, 0.1, 0.11, 0.6, 1]), [0, 0, 2, 2, 5])

    clipped = analytic.Empirical(np.linspace(-1, 3, 400).clip(0))
    assert not clipped.discrete
    assert (clipped.cdf_below(0), clipped.cdf(0)) == pytest.approx((0, 0.25))


@pytest.mark.parametrize(
    ("distribution", "has_mean", "has_sd"),
    [
        (stats.cauchy(), False, False),
        (stats.invgamma(1), False, False),
        (stats.t(2), True, False),
        (stats.t(8), True, True),
        (stats.expon(), True, True),
    ],
)
def test_tail_shape_determines_known_moments(distribution, has_mean, has_sd):
    marginal = analytic.Empirical(distribution.rvs(50_000, random_state=0))
    for name, is_known, expected in (
        ("mean", has_mean, distribution.mean()),
        ("sd", has_sd, distribution.std()),
    ):
        if is_known:
            assert getattr(marginal, name)() == pytest.approx(expected, abs=0.06)
        else:
            with pytest.raises(UnknownMoment):
                getattr(marginal, name)()


def test_small_distant_mode_is_not_classified_as_heavy_tail():
    rng = np.random.default_rng(0)
    x = rng.normal(2, 3, 8000) + 21 * (np.arange(8000) < 35)
    assert analytic.Empirical(x).sd() == pytest.approx(x.std())


def test_draws_repeat_as_seldom_as_the_weights_allow():
    weights = np.random.default_rng(0).dirichlet(np.full(500, 3.0))
    indices = resample_systematically(weights, 300, np.random.default_rng(1))
    assert (np.abs(np.bincount(indices, minlength=500) - 300 * weights) < 1).all()
    assert abs(stats.spearmanr(np.arange(300), indices).statistic) < 0.25


def test_monomials_are_all_products_up_to_the_degree():
    expected = [2**i * 3**j * 5**k for i, j, k in np.ndindex(5, 5, 5) if i + j + k <= 4]
    assert sorted(build_monomials(np.array([[2.0, 3, 5]]), 4)[:, 0]) == sorted(expected)


@pytest.mark.parametrize("ripple", [0, 0.1])
def test_surrogate_is_rejected_unless_it_matches_held_out_points(ripple):
    def log_density(x):
        return (40 * x - 15 * np.exp(x) + ripple * np.sin(200 * x)).sum(axis=1)

    rng = np.random.default_rng(0)
    proposal = Proposal(np.ones(1), np.ones((1, 3)), 0.16 * np.eye(3)[None])
    pilot = draw_weighted(log_density, proposal, 2500, rng)
    surrogate = fit_surrogate(log_density, proposal, pilot, 0.01)
    if ripple:
        assert surrogate is None
    else:
        points = proposal.draw(2000, rng)
        np.testing.assert_allclose(surrogate(points), log_density(points), atol=1e-3)


def test_distant_mode_off_every_axis_is_found():
    centers = np.array([np.full(7, 0.3), [9, -4, 7, -8, 5, 6, -3]])

    def log_density(points):
        return np.logaddexp.reduce(stats.norm.logpdf(points, centers[:, None], 0.6).sum(axis=2))

    posterior = run_importance_sampling(log_density, 7, seed=1)
    assert posterior.log_evidence == pytest.approx(
        np.log(2), abs=MAX_STANDARD_ERRORS * posterior.log_evidence_error
    )
