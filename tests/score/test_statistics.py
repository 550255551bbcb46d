"""The statistics on densities that are written in NumPy, with exact draws."""

import numpy as np
import pytest
import scipy
from score_synthetic import GaussianPosterior, make_sample, run_statistics
from score_verdicts import assess_result, list_rejections

from truepost.score.lbfgs import maximize_lbfgs
from truepost.score.mode_search import find_local_modes
from truepost.score.mode_weights import weigh_modes
from truepost.score.rounding import estimate_rounding_steps
from truepost.score.skewed_mean import run_mean_test
from truepost.score.smoothness import analyze_smoothness

# Each test of correct draws below fails by chance for at most 1% of seeds.


@pytest.fixture(scope="module")
def posterior():
    return GaussianPosterior(30, np.random.default_rng(0))


@pytest.fixture(scope="module")
def draws(posterior):
    return posterior.draw(2000, np.random.default_rng(1))


def test_correct_draws_pass_with_the_standard_errors_of_a_known_marginal(posterior, draws):
    result = run_statistics(posterior, draws)
    errors = result.standard_errors["x"]
    assert assess_result(result).verdict == "pass"
    assert np.median(errors.mean) == pytest.approx(2000**-0.5, rel=0.15)
    assert np.median(errors.log_sd) == pytest.approx(4000**-0.5, rel=0.15)
    assert sum(family.alpha_fraction for family in result.families) == pytest.approx(1)


def test_a_shifted_mean_is_blamed_and_its_correlated_neighbours_are_not(posterior, draws):
    shifted = draws.copy()
    shifted[:, 7] -= 0.3 * posterior.sd[7]
    rejections = list_rejections(run_statistics(posterior, shifted))
    (rejection,) = (one for one in rejections if one.family == "mean")
    assert (rejection.element, rejection.direction) == (7, "too low")
    assert rejection.effect_size == pytest.approx(0.3, abs=0.07)


@pytest.mark.parametrize(("ratio", "direction"), [(0.85, "too narrow"), (1.15, "too wide")])
def test_a_wrong_sd_is_blamed_with_its_ratio(posterior, draws, ratio, direction):
    scaled = draws.copy()
    scaled[:, 4] = posterior.mean[4] + ratio * (draws[:, 4] - posterior.mean[4])
    rejections = list_rejections(run_statistics(posterior, scaled))
    (rejection,) = (one for one in rejections if one.family == "sd")
    assert (rejection.element, rejection.direction) == (4, direction)
    assert rejection.effect_size == pytest.approx(ratio, abs=0.05)


def test_the_mean_field_optimum_fails_as_too_narrow(posterior):
    sd = np.diag(posterior.precision) ** -0.5
    draws = np.random.default_rng(2).normal(posterior.mean, sd, (1000, 30))
    worst = list_rejections(run_statistics(posterior, draws))[0]
    assert worst.direction == "too narrow"
    assert worst.effect_size == pytest.approx((sd / posterior.sd)[worst.element], rel=0.1)


def test_correct_marginals_without_their_dependence_fail(posterior, draws):
    shuffled = np.random.default_rng(3).permuted(draws, axis=0)
    families = {one.family for one in list_rejections(run_statistics(posterior, shuffled))}
    assert "conditional" in families
    assert not families & {"mean", "sd"}


def test_a_spurious_correlation_fails():
    posterior = GaussianPosterior(12, np.random.default_rng(4), correlation=0)
    z = np.random.default_rng(5).normal(size=(2000, 12))
    z[:, 3] = 0.3 * z[:, 9] + np.sqrt(1 - 0.3**2) * z[:, 3]
    worst = list_rejections(run_statistics(posterior, posterior.mean + posterior.sd * z))[0]
    assert (worst.family, worst.direction) == ("dependence", "too positively correlated with x")
    assert worst.element in (3, 9)


def test_more_coordinates_than_draws():
    posterior = GaussianPosterior(700, np.random.default_rng(6))
    draws = posterior.draw(600, np.random.default_rng(7))
    draws[:, 123] += 0.5 * posterior.sd[123]
    result = run_statistics(posterior, draws)
    assert [one.element for one in list_rejections(result) if one.family == "mean"] == [123]
    assert result.compute_detectable_bias(0.01)["x"][0].max() < 0.45


def test_a_gaussian_fit_to_a_skewed_density_fails():
    def log_gamma_density(x):
        return (2 * x - np.exp(x))[:, 0], 2 - np.exp(x)

    rng = np.random.default_rng(8)
    exact = np.log(rng.gamma(2, size=(4000, 1)))
    fitted = rng.normal(exact.mean(), exact.std(), exact.shape)
    assert assess_result(run_statistics(log_gamma_density, exact)).verdict == "pass"
    assert assess_result(run_statistics(log_gamma_density, fitted)).verdict == "fail"


def test_p_values_of_skewed_series_hold_in_the_tail():
    series = np.random.default_rng(9).standard_normal((10_000, 200)) ** 2 - 1
    plain = scipy.stats.ttest_1samp(series, 0, axis=1).pvalue
    # 5 are expected, and a valid test exceeds 13 with probability 0.001.
    assert np.sum(run_mean_test(series).p_value < 5e-4) <= 13 < np.sum(plain < 5e-4)


def test_a_series_without_a_variance_is_flagged_and_not_rejected():
    series = np.random.default_rng(10).pareto(1.2, (200, 2000)) - 5
    test = run_mean_test(series)
    plain = scipy.stats.ttest_1samp(series, 0, axis=1).pvalue
    assert np.median(test.is_heavy_tailed) == 1
    assert np.sum(test.p_value < 1e-3) <= 2 < np.sum(plain < 1e-3)


def log_constrained_density(x):
    """N(0, 2²) with x₀ > -1, x₁ + x₂ < 0.5, a jump at x₃ = 1 and a kink at x₄ = 0."""
    value = -(x**2).sum(axis=1) / 8 + (x[:, 3] > 1) - np.abs(x[:, 4])
    gradient = -x / 4
    gradient[:, 4] -= np.sign(x[:, 4])
    return np.where((x[:, 0] > -1) & (x[:, 1] + x[:, 2] < 0.5), value, -np.inf), gradient


@pytest.fixture(scope="module")
def constrained_draws():
    rng = np.random.default_rng(11)
    x = rng.normal(0, 2, (80_000, 5))
    log_ratio = log_constrained_density(x)[0] + (x**2).sum(axis=1) / 8 - 1
    return x[np.log(rng.random(len(x))) < log_ratio][:4000]


def test_bounds_and_jumps_are_located(constrained_draws):
    sample = make_sample(log_constrained_density, constrained_draws)
    smoothness = analyze_smoothness(sample, np.random.default_rng(12))
    assert smoothness.lower == pytest.approx([-1, *[-np.inf] * 4])
    assert smoothness.is_irregular.tolist() == [False, True, True, True, False]
    assert not smoothness.has_wrong_gradient.any()


def test_bounds_and_jumps_do_not_fail_correct_draws(constrained_draws):
    assert (
        assess_result(run_statistics(log_constrained_density, constrained_draws)).verdict == "pass"
    )


def test_draws_that_ignore_a_jump_fail(constrained_draws):
    draws = constrained_draws.copy()
    draws[:, 3] = np.random.default_rng(13).normal(0, 2, len(draws))
    worst = list_rejections(run_statistics(log_constrained_density, draws))[0]
    assert worst.element == 3


def test_a_wrong_gradient_is_found_and_replaced(posterior, draws):
    def log_density(x):
        value, gradient = posterior(x)
        gradient[:, 2] *= 1.3
        return value, gradient

    smoothness = analyze_smoothness(make_sample(log_density, draws), np.random.default_rng(14))
    assert np.flatnonzero(smoothness.has_wrong_gradient).tolist() == [2]
    assert not list_rejections(run_statistics(log_density, draws))


def test_lbfgs_reaches_the_maximum_of_the_rosenbrock_function():
    def function(x):
        return -scipy.optimize.rosen(x.T), -scipy.optimize.rosen_der(x.T).T

    points, _ = maximize_lbfgs(function, np.array([[-1.2, 1], [3, -2], [0, 4]]), 150)
    assert points == pytest.approx(np.ones((3, 2)), abs=0.03)


def test_rounding_steps_are_recognized():
    x = np.random.default_rng(15).uniform(20, 30, 200)
    assert not estimate_rounding_steps(x).any()
    assert estimate_rounding_steps(x.round(2)) == pytest.approx(0.01)
    assert estimate_rounding_steps(x.astype("f").astype(float)) == pytest.approx(2**-19)


@pytest.mark.parametrize(("size", "draw_count"), [(60, 2000), (300, 1000)])
def test_the_element_of_a_zero_sum_without_a_coordinate_is_tested(size, draw_count):
    """The sizes select the regression and the inverse Hessian."""
    # The reflection that maps the constant vector to the last axis gives orthonormal coordinates.
    normal = np.full(size, size**-0.5) + np.eye(size)[-1]
    basis = (np.eye(size) - 2 * np.outer(normal, normal) / (normal @ normal))[:, :-1]
    noise = np.random.default_rng(16).normal(0, 3, (draw_count, size))

    def list_marginal_rejections(shift, ratio):
        draws = np.column_stack([noise[:, :-1], 3 * shift + ratio * noise[:, -1]])
        values = draws - draws.mean(axis=1, keepdims=True)
        result = run_statistics(
            lambda x: (-(x**2).sum(axis=1) / 18, -x / 9), values @ basis, values=values
        )
        rejections = list_rejections(result)
        return [one for one in rejections if one.family in ("mean", "sd")]

    assert not list_marginal_rejections(0, 1)
    shifted, widened = list_marginal_rejections(-0.3, 1)[0], list_marginal_rejections(0, 1.25)[0]
    assert (shifted.element, shifted.direction) == (size - 1, "too low")
    assert shifted.effect_size == pytest.approx(0.3, abs=0.1)
    assert (widened.element, widened.direction) == (size - 1, "too wide")
    assert widened.effect_size == pytest.approx(1.25, abs=0.1)


def test_a_distant_mode_that_no_map_can_weigh_forbids_a_pass():
    """The modes have opposite skews in 150 coordinates, which neither map matches."""

    def log_density(x):
        first, second = (
            np.log(weight) + (2 * z - np.exp(z)).sum(axis=1)
            for weight, z in ((0.98, x), (0.02, 30 - x))
        )
        gradients = np.where((first > second)[:, None], 2 - np.exp(x), np.exp(30 - x) - 2)
        return np.logaddexp(first, second), gradients

    rng = np.random.default_rng(17)
    draws = np.log(rng.gamma(2, size=(2000, 150)))
    draws[::30] = 30 - draws[::30]
    sample = make_sample(log_density, draws)
    with np.errstate(all="ignore"):
        maps = find_local_modes(sample, draws[:0], [], rng)
        (reason,) = weigh_modes(sample, maps, np.ones(150, bool))[2]
    assert reason.code == "unweighed_mode"
    assert reason.message.startswith("3.4% of the draws")
