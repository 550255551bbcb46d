import arviz as az
import numpy as np
import pytest
from scipy import stats
from verdict.synthetic import autoregressive

import truepost as tp
from truepost.analytic import Standard
from truepost.core.labels import Labels

MEANS = np.array([[0.0, 10, 20], [30, 40, 50]])
DRAWS = autoregressive(1, shape=(2, 3)) + MEANS
DIMS, COORDS = {"x": ["sex", "town"]}, {"sex": ["f", "m"], "town": ["Oslo", "Rome", "Bern"]}
REFERENCE = tp.Posterior(
    {"x": Standard(stats.norm, MEANS)}, None, labels=Labels(DIMS, COORDS), joint=[]
)
TREE = az.from_dict({"posterior": {"x": DRAWS}}, dims=DIMS, coords=COORDS)


def test_draws_are_matched_by_label():
    shuffled = TREE["posterior"].to_dataset().isel(town=[2, 0, 1], sex=[1, 0])
    shuffled = shuffled.transpose("town", "draw", "sex", "chain")
    expected = tp.compare(TREE, REFERENCE)
    assert expected.verdict == "pass"
    assert expected.table.loc["x[m, Rome]", "exact_mean"] == 40
    for draws in (shuffled, {"x": shuffled["x"]}, {"x": DRAWS}, {"x": DRAWS.tolist()}):
        assert tp.compare(draws, REFERENCE).to_dict() == expected.to_dict()


def test_draws_with_swapped_labels_fail():
    swapped = TREE["posterior"].to_dataset().assign_coords(sex=["m", "f"])
    assert tp.compare(swapped, REFERENCE).verdict == "fail"


def test_numbered_axes_are_matched_by_position():
    numbered = TREE["posterior"].to_dataset().assign_coords(sex=[1, 2], town=[1, 2, 3])
    assert tp.compare(numbered, REFERENCE).verdict == "pass"
    assert tp.compare(az.from_dict({"posterior": {"x": DRAWS}}), REFERENCE).verdict == "pass"


def test_the_draws_name_the_elements_where_the_reference_does_not():
    report = tp.compare(TREE, {"x": stats.norm(MEANS)})
    assert report.quantities[5].name == "x[m, Bern]"
    assert report.draws["posterior"].to_dataset().equals(TREE["posterior"].to_dataset())


def test_untested_variables_are_named():
    noise = autoregressive(2)
    report = tp.compare({"a": noise, "b": noise}, {"a": stats.norm(), "c": stats.norm()})
    assert report.verdict == "pass" and report.unjudged == ("b",)
    assert "It says nothing of b." in report.reason
    assert "Not tested, for lack of draws: c." in report.notes


@pytest.mark.parametrize("reference", [{"y": stats.norm()}, {}])
def test_a_reference_that_covers_nothing_is_inconclusive(reference):
    report = tp.compare({"x": DRAWS}, reference)
    assert (report.verdict, report.suspicious) == ("inconclusive", False)
    assert "covers no variable" in report.reason
    assert report.table["ess_bulk"].min() > 1000


def test_divergences_are_counted():
    diverging = np.arange(4000).reshape(4, 1000) < 3
    tree = az.from_dict({"posterior": {"x": DRAWS}, "sample_stats": {"diverging": diverging}})
    assert tp.compare(tree, REFERENCE).divergences == 3
    assert tp.compare(TREE, REFERENCE).divergences is None


@pytest.mark.parametrize(
    "draws, reference, message",
    [
        ({"x": DRAWS[..., :2]}, REFERENCE, r"shape \(2, 2\), but its reference has shape \(2, 3\)"),
        ({"x": DRAWS.swapaxes(2, 3)}, REFERENCE, r"shape \(3, 2\)"),
        ({"x": DRAWS}, {"x": stats.norm([1, 2])}, r"reference has shape \(2,\)"),
        (TREE["posterior"].to_dataset().assign_coords(sex=["f", "x"]), REFERENCE, "labels of x"),
        ({"x": np.zeros(9)}, REFERENCE, r"shaped \(chain, draw"),
        ({"x": [[1, 2], [3]]}, REFERENCE, "differ in length"),
        ({"x": [["a"]]}, REFERENCE, "real numbers"),
        ({"x": DRAWS, "y": DRAWS[:2]}, REFERENCE, "same chains and draws"),
        ({}, REFERENCE, "no variable"),
        (DRAWS, REFERENCE, "these are a ndarray"),
        (az.from_dict({"prior": {"x": DRAWS}}), REFERENCE, "no posterior group"),
        (TREE, stats.norm(), "a Posterior or a dict of SciPy"),
        (TREE, {"x": stats.beta}, "must be a frozen"),
        (TREE, {"x": stats.multivariate_normal}, "must be a frozen"),
        (TREE, {"x": 3.0}, "must be a frozen"),
        (TREE, {"x": stats.norm(0, -1)}, "outside their range"),
    ],
)
def test_bad_input_is_named(draws, reference, message):
    with pytest.raises(tp.InputError, match=message):
        tp.compare(draws, reference)


@pytest.mark.parametrize("alpha", [0, 1, np.nan, "0.01"])
def test_alpha_is_a_probability(alpha):
    with pytest.raises(tp.InputError, match="alpha"):
        tp.compare(TREE, REFERENCE, alpha)
