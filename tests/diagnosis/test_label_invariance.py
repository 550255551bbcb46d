"""The test of a mixture's draws with their components sorted."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import truepost as tp
from truepost.diagnosis.causes.evidence import Evidence
from truepost.diagnosis.component_order import ComponentOrder
from truepost.probing import ModelProbe
from truepost.verdict import report_diagnostics
from truepost.verdict.decision import Assessment

NOISE = stats.norm.ppf((np.arange(12) + 0.5) / 12, scale=0.7)
TWO_CLUSTERS = np.r_[NOISE - 3, NOISE[::2] + 5]
# Two components fit these in two ways, with the middle cluster in either one.
THREE_CLUSTERS = np.r_[NOISE - 6, NOISE, NOISE + 6]

pytestmark = pytest.mark.usefixtures("forbid_skipped_analyses")


def build_mixture(y, is_vector=True):
    with pm.Model() as model:
        if is_vector:
            mu = pm.Normal("mu", 0, 6, shape=2)
        else:
            mu = pt.stack([pm.Normal("first", 0, 6), pm.Normal("second", 0, 6)])
        pm.NormalMixture("y", [0.5, 0.5], mu, 0.7, observed=y)
    return model


def draw_from_grid(y, is_selected):
    """Independent draws (chain, draw, 2) of the increasing means that `is_selected` accepts."""
    rng, grid = np.random.default_rng(1), np.arange(-9, 9, 0.02)
    terms = stats.norm.logpdf(y, grid[:, None], 0.7)
    pairs = np.argwhere((grid[:, None] < grid) & is_selected(grid[:, None], grid))
    log_density = np.logaddexp(*terms[pairs.T]).sum(axis=1) - (grid[pairs] ** 2).sum(axis=1) / 72
    means = grid[rng.choice(pairs, (4, 1000), p=special.softmax(log_density))]
    return means + rng.uniform(-0.01, 0.01, means.shape)


def compare_means(means, y, method, request):
    """Compare with the labels of two chains exchanged."""
    means = np.concatenate([means[:2], means[2:, :, ::-1]])
    if method != "reference":
        request.getfixturevalue("force_score_test")
    if method == "score test of scalars":
        draws = {"first": means[..., 0], "second": means[..., 1]}
        return tp.compare(draws, build_mixture(y, is_vector=False), alpha=1e-4)
    return tp.compare({"mu": means}, build_mixture(y), alpha=1e-4)


@pytest.fixture(scope="module")
def correct_means():
    return draw_from_grid(TWO_CLUSTERS, lambda low, high: (low < 0) & (high > 2))


METHODS = ["reference", "score test", "score test of scalars"]


@pytest.mark.parametrize("method", METHODS)
def test_correct_draws_pass_up_to_their_labels(correct_means, method, request):
    report = compare_means(correct_means, TWO_CLUSTERS, method, request)
    assert report.verdict != "pass" and report.label_invariant.verdict == "pass"
    assert (report.label_invariant.method == "score test") == (method != "reference")
    (finding,) = report.findings
    assert finding.code == "label-switching" and "the free variables pass" in finding.message


@pytest.mark.parametrize("method", METHODS)
def test_biased_component_fails(correct_means, method, request):
    means = correct_means + np.array([0, 0.3 * correct_means[..., 1].std()])
    report = compare_means(means, TWO_CLUSTERS, method, request)
    assert report.label_invariant.verdict == "fail"
    assert "the free variables fail" in report.findings[0].message


@pytest.mark.parametrize("method", METHODS)
def test_missed_mode_that_is_no_relabelling_does_not_pass(method, request):
    means = draw_from_grid(THREE_CLUSTERS, lambda low, high: (low < -4.5) & (abs(high - 3) < 1.5))
    report = compare_means(means, THREE_CLUSTERS, method, request)
    assert "pass" not in (report.verdict, report.label_invariant.verdict)
    assert [finding.code for finding in report.findings] == ["label-switching", "missed-mode"]


def test_label_invariant_report_is_saved(correct_means, request, tmp_path, monkeypatch):
    monkeypatch.setattr("truepost.reporting.save._render_figures", lambda report: {})
    report = compare_means(correct_means, TWO_CLUSTERS, "reference", request)
    assert "the free variables pass" in report.save(tmp_path).read_text("utf-8")
    loaded = tp.load(tmp_path)
    assert loaded.to_dict() == report.to_dict()
    assert loaded.to_dict()["label_invariant"]["verdict"] == "pass"


def test_sorting_moves_weights_and_assignments_with_their_components():
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 6, shape=4), pm.HalfNormal("sigma", 2, shape=4)
        z = pm.Categorical("z", pm.Dirichlet("w", np.full(4, 2.0)), shape=TWO_CLUSTERS.size)
        pm.Normal("y", mu[z], sigma[z], observed=TWO_CLUSTERS)
    rng = np.random.default_rng(1)
    values = {name: rng.random((200, 4)) for name in ("mu", "sigma")}
    values["w"] = rng.dirichlet(np.ones(4), 200)
    values["z"] = rng.integers(4, size=(200, TWO_CLUSTERS.size))
    report = report_diagnostics({name: x[None] for name, x in values.items()}, "Not tested.")
    evidence = Evidence(Assessment(report), model, ModelProbe(lambda: model))
    result = ComponentOrder(evidence).sort_draws(values)
    order = np.argsort(values["mu"], axis=1)
    for name in ("mu", "sigma", "w"):
        np.testing.assert_array_equal(result[name], np.take_along_axis(values[name], order, 1))
    np.testing.assert_array_equal(np.take_along_axis(order, result["z"], 1), values["z"])
