import numpy as np
import pytest
import scipy.signal
import scipy.stats

from truepost.calibration import ranking
from truepost.calibration.uniformity import (
    ECDF_GRID,
    POWER,
    FailureType,
    compute_confidence_band,
    compute_detectable_effects,
    compute_ecdf_counts,
    run_rank_tests,
)


def simulate_ranks(shift=0.0, scale=1.0, *, simulations=500, quantities=1, kept=100, seed=0):
    """Ranks of standard normal true values among `kept` draws from N(shift, scale²)."""
    rng = np.random.default_rng(seed)
    true_value = rng.standard_normal((simulations, quantities))
    below = rng.binomial(kept, scipy.stats.norm.cdf(true_value, shift, scale))
    return (below + rng.random(true_value.shape)) / (kept + 1)


def classify_ranks(ranks, alpha=0.01, summaries=None):
    names = [str(i) for i in range(ranks.shape[1])]
    return [test.statistics.problem for test in run_rank_tests(ranks, names, alpha, summaries)]


@pytest.mark.parametrize(("simulations", "quantities"), [(20, 1), (300, 12)])
def test_family_wise_false_positive_rate_is_below_alpha(simulations, quantities):
    runs = [
        simulate_ranks(simulations=simulations, quantities=quantities, seed=i) for i in range(500)
    ]
    false_positives = sum(any(classify_ranks(ranks, alpha=0.1)) for ranks in runs)
    assert 10 < false_positives <= scipy.stats.binom.isf(1e-3, 500, 0.1)


@pytest.mark.parametrize(
    ("shift", "scale", "problem"),
    [
        (0.4, 1, "biased high"),
        (-0.4, 1, "biased low"),
        (0, 0.7, "too narrow"),
        (0, 1.4, "too wide"),
        (0.4, 0.6, "biased high and too narrow"),
        (8, 1, "biased high"),
    ],
)
def test_failure_type_matches_shift_and_scale(shift, scale, problem):
    assert classify_ranks(simulate_ranks(shift, scale)) == [problem]


def test_effect_sizes_are_estimated():
    ((actual, types),) = run_rank_tests(
        simulate_ranks(0.3, 1.25, simulations=20_000, kept=200), ["x"], 0.01
    )
    assert types == (FailureType.BIASED_HIGH, FailureType.TOO_WIDE)
    assert actual.bias == pytest.approx(0.3 / 1.25, abs=0.03)
    assert actual.sd_ratio == pytest.approx(1.25, abs=0.03)
    expected_coverage = np.diff(
        scipy.stats.norm.cdf(scipy.stats.norm.interval(0.9, 0.3, 1.25))
    ).item()
    assert actual.coverage_90 == pytest.approx(expected_coverage, abs=0.01)


def test_bimodal_scores_with_correct_moments_fail():
    rng = np.random.default_rng(1)
    scores = rng.choice([-0.95, 0.95], (500, 1)) + rng.normal(0, 0.31, (500, 1))
    assert classify_ranks(scipy.stats.norm.cdf(scores)) == ["misshapen"]


@pytest.mark.parametrize(("simulations", "kept"), [(60, 30), (500, 10), (500, 200)])
def test_detectable_effects_have_stated_power(simulations, kept):
    trials = 1000
    # Each trial is a column, so alpha is shared as if among that many quantities.
    bias, sd_error = compute_detectable_effects(simulations, trials, kept, alpha=0.5)

    def estimate_power(shift, scale):
        ranks = simulate_ranks(shift, scale, simulations=simulations, quantities=trials, kept=kept)
        return np.mean(np.array(classify_ranks(ranks, alpha=0.5)) != "")

    for effect in [(bias, 1), (0, 1 + sd_error), (0, 1 - min(sd_error, 0.9))]:
        assert estimate_power(*effect) > POWER - 0.03
    assert estimate_power(bias / 2, 1) < 0.5


def test_ecdf_outside_band_fails():
    ranks = simulate_ranks(0.15, simulations=400, quantities=200)
    low, high = compute_confidence_band(ECDF_GRID, 400, 200, alpha=0.5)
    ecdf = compute_ecdf_counts(ranks).T / 400
    outside = ((ecdf < low) | (ecdf > high)).any(axis=1)
    assert 0 < outside.sum() < 200
    assert all(np.array(classify_ranks(ranks, alpha=0.5))[outside])


def test_data_dependence_test_has_power_and_nominal_size():
    ranks = simulate_ranks(simulations=100, quantities=1000)
    data = np.random.default_rng(5).standard_cauchy((100, 6))
    data = np.column_stack([data, data[:, 0], np.zeros(100), np.exp(9 * ranks[:, 0])])
    assert classify_ranks(ranks, summaries=data)[0] == "out of step with the data"
    # An alpha of 0.2 gives each of the four tests a level of 5%, and this failure is named only
    # where the first two find nothing.
    failures = [classify_ranks(column[:, None], 0.2, data)[0] for column in ranks.T[1:]]
    flagged = np.mean([problem.startswith("out of step") for problem in failures])
    assert flagged == pytest.approx(0.05 * 0.95**2, abs=0.02)


def test_ties_are_broken_at_random():
    rng = np.random.default_rng(2)
    true_value, *draws = rng.poisson(0.3, (8, 5000))
    assert classify_ranks(ranking.compute_ranks(true_value, np.array(draws), rng)[:, None]) == [""]
    assert classify_ranks(
        ranking.compute_ranks(true_value, rng.poisson(0.5, (7, 5000)), rng)[:, None]
    ) != [""]


def test_rounding_error_is_a_tie():
    ranks = ranking.compute_ranks(
        np.ones(500), np.full((50, 500), 1 - 2e-16), np.random.default_rng(3)
    )
    assert classify_ranks(ranks[:, None]) == [""]


def test_thinning_makes_ranks_of_autocorrelated_chain_uniform():
    rng, rho = np.random.default_rng(4), 0.97
    noise = rng.normal(0, np.sqrt(1 - rho**2), (1500, 2, 700))
    runs = scipy.signal.lfilter([1], [1, -rho], noise)[..., 300:].reshape(1500, -1)
    thinned, unthinned = [], []
    for draws in runs:
        true_value = rng.standard_normal(())
        kept = ranking.select_thinned_indices(len(draws), ranking.compute_min_ess([draws], 2))
        thinned.append([ranking.compute_ranks(true_value, draws[kept], rng)])
        unthinned.append([ranking.compute_ranks(true_value, draws, rng)])
    assert classify_ranks(np.array(thinned)) == [""]
    assert classify_ranks(np.array(unthinned)) == ["too narrow"]
