"""Which findings a reason states, and in which order."""

import re

import numpy as np
from scipy import stats
from verdict.synthetic import GAMMA, autoregressive, through

import truepost as tp
from truepost.verdict.marginal_findings import MEAN, SMALL_SCALE_ERROR
from truepost.verdict.messages import format_findings


def count_sentences(text):
    return len(re.findall(r"\.(?: |$)", text))


def test_the_largest_effect_leads_although_another_is_more_significant():
    precise = autoregressive(1, 0, draws=40_000) + 0.06
    noisy = autoregressive(2, 0.98, draws=40_000) + 0.25
    report = tp.compare({"a": precise, "b": noisy}, {"a": stats.norm(), "b": stats.norm()})
    assert report.table.p_value["a"] < report.table.p_value["b"] < 0.01
    assert report.reason.startswith("b is too high") and report.reason.endswith("Also failing: a.")
    assert report.select_worst(1)[0].name == "b"


def test_missing_mass_leads_a_small_rejected_shift():
    effect = autoregressive(1, 0, draws=10_000) + 0.04
    scale = GAMMA.ppf(0.08 + 0.92 * stats.norm.cdf(autoregressive(2, 0.999, draws=10_000)))
    report = tp.compare({"a": effect, "scale": scale}, {"a": stats.norm(), "scale": GAMMA})
    assert report.table.verdict.tolist() == ["fail", "inconclusive"]
    assert re.fullmatch(r"scale never enters the lowest 8\..*\. a is too high .*", report.reason)
    assert report.select_worst(1)[0].name == "scale"


def test_a_high_r_hat_leads_an_inconclusive_reason():
    draws = 0.9 * autoregressive(1) + np.array([[-0.4], [-0.4], [0.4], [0.4]])
    report = tp.compare(
        {"x": draws, "y": autoregressive(2, 0.95)}, dict.fromkeys("xy", stats.norm())
    )
    assert report.verdict == "inconclusive" and 1.08 < report.quantities[0].r_hat < 1.15
    assert report.reason.startswith("The chains have not mixed: x has R-hat 1.")
    assert count_sentences(report.reason) <= 2


def test_a_reason_has_at_most_two_sentences():
    draws = {"x": 0.5 * autoregressive(1, shape=(9,)) + 2, "y": np.zeros((4, 1000))}
    report = tp.compare(draws, dict.fromkeys(draws, stats.norm()))
    assert report.verdict == "fail" and count_sentences(report.reason) == 2


def test_a_tiny_effect_is_not_printed_as_zero():
    fields = {"actual": 1.004, "expected": 1.0, "scale": 1.0, "measure": "sd", "error": 0.004}
    shift = MEAN.create_finding("x", 0, "high", 0.004, **fields)
    text = format_findings([shift, SMALL_SCALE_ERROR.create_finding("x", 0, "wide", **fields)])
    assert re.match(r"x is too high by 0\.004 sd.*; it is too wide by 0\.4%", text)


def test_an_element_is_not_blamed_for_its_pairing_with_a_biased_one():
    distribution = stats.multivariate_normal(cov=[[1, 0.8], [0.8, 1]])
    draws = distribution.rvs((4, 1000), random_state=1)
    draws[..., 0] += 1.5 * autoregressive(2, 0)
    report = tp.compare({"x": draws}, {"x": distribution})
    assert report.table.verdict.tolist() == ["fail", "pass"] and "x[1]" not in report.reason


def test_a_shift_that_a_heavy_tail_hides_from_the_mean_is_stated_by_the_median():
    distribution = stats.lognorm(2.5)
    report = tp.compare({"x": through(distribution, autoregressive(1) + 0.3)}, {"x": distribution})
    assert report.reason.startswith("x is too high: its median is 2.")
