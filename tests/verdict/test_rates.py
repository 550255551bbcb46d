"""The false positive rate and the power, on fewer seeds than benchmarks/power.py uses."""

from functools import partial

import numpy as np
import pytest
from scipy import stats
from verdict.synthetic import GAMMA, NORMAL, autoregressive, simulate_lazy_chains, through

import truepost as tp

RUN_COUNT = 100
RARE = stats.bernoulli(0.02)


def count_verdicts(verdict, simulate, distribution, run_count=RUN_COUNT, alpha=0.01):
    reports = (
        tp.compare({"x": simulate(seed)}, {"x": distribution}, alpha) for seed in range(run_count)
    )
    return sum(report.verdict == verdict for report in reports)


def compute_max_count(rate, run_count=RUN_COUNT):
    """A count that events of this rate exceed once in 1,000 times."""
    return stats.binom(run_count, rate).ppf(0.999)


CORRECT = {
    "autocorrelated": (lambda seed: 3 + 2 * autoregressive(seed, 0.95), NORMAL),
    "antithetic": (lambda seed: 3 + 2 * autoregressive(seed, -0.8), NORMAL),
    "one chain": (lambda seed: 3 + 2 * autoregressive(seed, 0.9, chains=1), NORMAL),
    "discrete": (
        lambda seed: simulate_lazy_chains(seed, stats.poisson(1.5), 0.3),
        stats.poisson(1.5),
    ),
    "rare event": (lambda seed: simulate_lazy_chains(seed, RARE, 0.02), RARE),
}


@pytest.mark.parametrize("case", CORRECT)
def test_correct_draws_fail_in_at_most_alpha_of_runs(case):
    assert count_verdicts("fail", *CORRECT[case], alpha=0.05) <= compute_max_count(0.05)


def test_correct_draws_that_mix_well_pass():
    passes = count_verdicts("pass", lambda seed: 3 + 2 * autoregressive(seed), NORMAL)
    assert RUN_COUNT - passes <= compute_max_count(0.02)


def test_many_quantities_share_alpha():
    distribution = stats.multivariate_normal(np.zeros(30))
    assert count_verdicts(
        "fail", lambda seed: autoregressive(seed, shape=(30,)), distribution, 15
    ) <= compute_max_count(0.01, 15)


BIASED = {
    "mean": lambda normal: normal + 0.15,
    "narrow": lambda normal: 0.9 * normal,
    "wide": lambda normal: 1.1 * normal,
    "tail": lambda normal: stats.norm.ppf(0.97 * stats.norm.cdf(normal)),
}


@pytest.mark.parametrize("case", BIASED)
def test_small_biases_fail(case):
    failures = count_verdicts(
        "fail", lambda seed: 3 + 2 * BIASED[case](autoregressive(seed)), NORMAL, 50
    )
    assert 50 - failures <= compute_max_count(0.02, 50)


def test_an_sd_off_by_five_percent_fails_on_long_chains():
    assert (
        count_verdicts("fail", lambda seed: 3 + 1.9 * autoregressive(seed, draws=10_000), NORMAL, 5)
        == 5
    )


@pytest.mark.parametrize("options", [{"draws": 100}, {"rho": 0.99}, {"chains": 1, "draws": 300}])
def test_short_or_unmixed_chains_never_pass(options):
    assert (
        count_verdicts("pass", lambda seed: 3 + 2 * autoregressive(seed, **options), NORMAL, 30)
        == 0
    )


@pytest.mark.parametrize("rho, draws", [(0.4, 400), (0.7, 1000)])
def test_the_stated_bias_does_not_pass(rho, draws):
    def simulate(seed, shift=0.0, scale=1.0):
        return through(GAMMA, shift + scale * autoregressive(seed, rho, draws=draws))

    report = tp.compare({"x": simulate(0)}, {"x": GAMMA})
    shift, stretch = report.detectable_bias, report.detectable_spread
    assert report.verdict == "pass" and shift <= 0.35 and stretch <= 0.25
    for bias in ({"shift": shift}, {"scale": 1 + stretch}, {"scale": 1 - stretch}):
        assert count_verdicts("pass", partial(simulate, **bias), GAMMA, 30) <= compute_max_count(
            0.02, 30
        )


def test_a_large_bias_is_detected_at_a_very_small_alpha():
    assert (
        count_verdicts(
            "fail", lambda seed: through(GAMMA, 0.8 * autoregressive(seed)), GAMMA, 10, 1e-9
        )
        == 10
    )
