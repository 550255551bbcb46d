"""Correct and biased draws of each kind of distribution, at a nominal alpha of 1e-4."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from verdict.synthetic import GAMMA, NORMAL, autoregressive, through

import truepost as tp
from truepost.analytic import Empirical, Standard

Z = autoregressive(7)
SCALE = np.array([[2.0, 0.9], [0.9, 1.5]])
TWO_MODES = stats.Mixture(
    [stats.Normal(mu=-4, sigma=0.7), stats.Normal(mu=3, sigma=1.2)], weights=[0.3, 0.7]
)


def compare_strictly(draws, distribution):
    return tp.compare({"x": draws}, {"x": distribution}, alpha=1e-4)


def draw_independent(distribution, seed=1):
    draws = np.asarray(distribution.rvs(size=4000, random_state=seed))
    return draws.reshape(4, 1000, *draws.shape[1:])


def build_posterior(marginals, draw=None, **options):
    return tp.Posterior(marginals, draw, joint=None if draw else [], **options)


@pytest.mark.parametrize(
    "distribution",
    [
        GAMMA,
        stats.cauchy(2, 3),
        stats.levy(),
        stats.arcsine(-1, 2),
        stats.beta(0.02, 0.01),  # most draws round to exactly 1
        stats.gamma(0.002),  # and here many underflow to 0
        stats.norm(1e6, 1e-6),
        stats.norm(0, 1e-150),
        stats.bernoulli(0.3),
        stats.poisson(3.5),
        stats.rv_discrete(values=([-1, 2, 7], [0.2, 0.5, 0.3])),
    ],
)
def test_shift_is_detected_for_each_distribution(distribution):
    assert compare_strictly(through(distribution, Z), distribution).verdict == "pass"
    biased = compare_strictly(through(distribution, Z + 0.4), distribution)
    assert biased.verdict == "fail" and "x is too high" in biased.reason


@pytest.mark.parametrize(
    "draws, message",
    [
        (3 + 2 * (Z - Z.mean() - 0.3), "x is too low by 0.30 sd: its mean is 2.40"),
        (
            3 + 1.6 * Z / Z.std(),
            "x is too narrow by 20%: its sd is 1.60, against the reference's 2.00",
        ),
        (3 + 8 * Z / Z.std(), "x is 4.00 times too wide"),
        (NORMAL.ppf(0.95 * stats.norm.cdf(Z)), "never enters the highest 5."),
        (np.where(np.abs(Z) < 0.25, 3 + 0.5 * np.sign(Z) + Z, 3 + 2 * Z), "draws between the"),
        (np.where(Z.max() == Z, 40, 3 + 2 * Z), "x has a draw as high as 40"),
        (np.full((4, 1000), 3.0), "x never moves"),
    ],
)
def test_a_failure_names_the_direction_and_size(draws, message):
    report = compare_strictly(draws, NORMAL)
    assert report.verdict == "fail" and report.suspicious
    assert message in report.reason


def test_a_missed_mode_fails_though_the_chains_agree():
    report = compare_strictly(3 + 1.2 * Z, TWO_MODES)
    assert report.verdict == "fail" and report.quantities[0].r_hat < 1.01
    assert "never enters the lowest 30.0%" in report.reason
    both = np.where(autoregressive(8) < stats.norm.ppf(0.3), -4 + 0.7 * Z, 3 + 1.2 * Z)
    assert compare_strictly(both, TWO_MODES).verdict == "pass"


def test_chains_in_different_modes_do_not_pass():
    separated = np.where(np.arange(4)[:, None] == 0, -4 + 0.7 * Z, 3 + 1.2 * Z)
    report = compare_strictly(separated, TWO_MODES)
    assert (report.verdict, report.suspicious) == ("inconclusive", True)
    assert "R-hat" in report.reason


@pytest.mark.parametrize("distribution, outlier", [(GAMMA, -0.05), (stats.poisson(3.5), 2.5)])
def test_one_draw_outside_the_support_fails(distribution, outlier):
    draws = through(distribution, Z)
    draws[2, 17] = outlier
    assert compare_strictly(draws, distribution).verdict == "fail"


@pytest.mark.parametrize("p, verdict", [(1e-6, "pass"), (0.02, "inconclusive"), (0.4, "fail")])
def test_an_event_that_is_never_drawn(p, verdict):
    assert compare_strictly(np.zeros((4, 1000), dtype=bool), stats.bernoulli(p)).verdict == verdict


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_draws_that_are_not_finite_never_pass(bad):
    draws = autoregressive(1, shape=(2,))
    draws[1, 5, 1] = bad
    report = compare_strictly(draws, stats.multivariate_normal([0, 0]))
    assert (report.verdict, report.suspicious) == ("inconclusive", False)
    assert "x[1] is NaN or infinite in 1 of its 4,000 draws" in report.reason
    draws[..., 0] += 1
    assert compare_strictly(draws, stats.norm()).verdict == "fail"


@pytest.mark.parametrize("shape", [(1, 1), (4, 3), (1000, 1), (2, 5)])
def test_a_few_draws_are_inconclusive(shape):
    report = compare_strictly(
        autoregressive(1, chains=shape[0], draws=shape[1], shape=(2,)),
        stats.multivariate_normal([0, 0]),
    )
    assert report.verdict == "inconclusive" and "too short" in report.reason


def round_to_six_digits(draws):
    return np.char.mod("%.6g", draws).astype(float)


@pytest.mark.parametrize(
    "distribution, rounded",
    [
        (stats.expon(scale=3), np.round),
        (stats.norm(3e5, 3), round_to_six_digits),
        (stats.beta(3, 0.15), round_to_six_digits),
        (stats.norm(1e6, 0.4), np.float32),
    ],
)
def test_rounding_neither_causes_nor_masks_a_rejection(distribution, rounded):
    normal = autoregressive(3, draws=5000)
    assert compare_strictly(rounded(through(distribution, normal)), distribution).verdict == "pass"
    assert (
        compare_strictly(rounded(through(distribution, 0.85 * normal)), distribution).verdict
        == "fail"
    )


def test_coarsely_rounded_draws_are_inconclusive():
    report = compare_strictly(np.round(0.7 * Z), stats.norm(0, 0.7))
    assert report.verdict == "inconclusive" and "rounded too coarsely" in report.reason


def test_point_mass_in_a_continuous_distribution():
    exact = np.maximum(np.random.default_rng(1).normal(0.5, 1, 200_000), 0)
    reference = build_posterior({"x": Empirical(exact)})
    assert tp.compare({"x": np.maximum(Z + 0.5, 0)}, reference, 1e-4).verdict == "pass"
    assert tp.compare({"x": np.abs(Z + 0.5)}, reference, 1e-4).verdict == "fail"


def test_constants_and_sums_that_are_zero_but_for_rounding():
    def draw(n, rng):
        x = rng.standard_normal((n, 5))
        x -= x.mean(axis=1, keepdims=True)
        return {"x": x[:, 0], "sum": x.sum(axis=1), "one": 1 + x.sum(axis=1)}

    exact = draw(50_000, np.random.default_rng(1))
    reference = build_posterior({name: Empirical(values) for name, values in exact.items()}, draw)
    draws = {name: x.reshape(4, -1) for name, x in draw(4000, np.random.default_rng(2)).items()}
    assert tp.compare(draws | {"sum": 2 * draws["sum"]}, reference, 1e-4).verdict == "pass"
    report = tp.compare(draws | {"one": draws["one"] + 0.001}, reference, 1e-4)
    assert report.reason == "one should always be 1, but one draw is 1.001."


@pytest.mark.parametrize(
    "distribution",
    [
        stats.multivariate_normal([1, -2], SCALE),
        stats.multivariate_t([1, -2], SCALE, df=1),
        stats.matrix_normal(np.ones((2, 3)), SCALE),
        stats.dirichlet([0.5, 2, 4]),
        stats.multinomial(9, [0.2, 0.3, 0.5]),
        stats.wishart(4.5, SCALE),
        stats.invwishart(2.5, SCALE),
        stats.multivariate_hypergeom([9, 5, 14], 8),
    ],
    ids=lambda distribution: type(distribution).__name__,
)
def test_lost_dependence_fails_for_a_multivariate_distribution(distribution):
    draws = draw_independent(distribution)
    assert compare_strictly(draws, distribution).verdict == "pass"
    first = (..., *[0] * (draws.ndim - 2))
    draws[first] = np.roll(draws[first], 1, axis=0)
    report = compare_strictly(draws, distribution)
    assert report.verdict == "fail" and "dependence between" in report.reason
    assert "too weak" in report.reason


def test_scale_that_depends_on_another_variable():
    distribution = stats.multivariate_t([0, 0], df=2)
    independent = through(stats.t(2), autoregressive(1, shape=(2,)))
    assert (
        "the spread of x[0] and the spread of x[1] is too weak"
        in compare_strictly(independent, distribution).reason
    )


def test_one_lost_correlation_among_many():
    covariance = np.eye(150)
    covariance[17, 93] = covariance[93, 17] = 0.5
    report = compare_strictly(
        autoregressive(1, shape=(150,)), stats.multivariate_normal(cov=covariance)
    )
    assert {row.name for row in report.quantities if row.verdict == "fail"} == {"x[17]", "x[93]"}


def test_a_dict_states_no_dependence_between_names_or_elements():
    draws = {"a": Z, "b": np.stack([Z, -Z], axis=-1)}
    report = tp.compare(draws, {"a": stats.norm(), "b": stats.norm([0, 0])}, 1e-4)
    assert report.verdict == "pass"
    assert any("Dependence was not tested" in note for note in report.notes)


def test_the_reference_error_enters_the_verdict():
    draws = {"x": autoregressive(1, draws=20_000) + 0.05}
    reference = build_posterior({"x": Standard(stats.norm)})
    assert tp.compare(draws, reference).verdict == "fail"
    assert tp.compare(draws, replace(reference, error=0.04)).verdict == "pass"
    rough = tp.compare(draws, replace(reference, error=0.2))
    assert (rough.verdict, rough.suspicious) == ("inconclusive", False)
    reference.marginals["x"].effective_size = 600
    assert tp.compare(draws, reference).verdict == "pass"


def test_the_same_draws_give_the_same_report():
    distribution = stats.multinomial(9, [0.2, 0.3, 0.5])
    assert (
        compare_strictly(draw_independent(distribution), distribution).to_dict()
        == compare_strictly(draw_independent(distribution), distribution).to_dict()
    )


def test_draws_beyond_the_support_are_named_first():
    matched_moments = through(stats.uniform(-(1.5**0.5), 6**0.5), Z)
    report = compare_strictly(matched_moments, stats.arcsine(-1, 2))
    assert report.verdict == "fail"
    assert report.reason.startswith("x leaves its range, -1.00 to 1.00, in 1")
