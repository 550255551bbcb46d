"""Verdicts by the score test, on exact draws. The search for a reference is made to fail."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats
from verdict.synthetic import GAMMA, autoregressive, through

import truepost as tp

MEANS, TOWNS = np.array([-3.0, 1.0, 6.0]), ["Oslo", "Rome", "Bern"]


@pytest.fixture(autouse=True)
def remove_reference(monkeypatch):
    def solve_problem(*_):
        raise tp.NoExactPosterior("The term " + "switch(isinf(x)) " * 100)

    monkeypatch.setattr("truepost.comparison.solve_problem", solve_problem)


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"town": TOWNS}) as model:
        pm.Deterministic("total", pm.Normal("mu", MEANS, 2, dims="town").sum())
        pm.Gamma("rate", 3.5, 2.5)
    return model


def simulate(seed=1, shift=0.0, scale=1.0, **options):
    """Draws of the model, with mu[Rome] shifted by `shift` sds and its sd multiplied by `scale`."""
    scores = autoregressive(seed, shape=(4,), **options)
    scores[..., 1] = shift + scale * (scores[..., 1] - scores[..., 1].mean())
    mu = MEANS + 2 * scores[..., :3]
    return {"total": mu.sum(axis=-1), "mu": mu, "rate": through(GAMMA, scores[..., 3])}


def test_a_pass_states_its_bound_and_its_weakness(model, tmp_path):
    report = tp.compare(simulate(), model)
    assert (report.verdict, report.method, report.reference) == ("pass", "score test", None)
    assert 0.05 < report.detectable_bias < 0.25 and 0.05 < report.detectable_spread < 0.25
    assert f"{np.ceil(100 * report.detectable_bias) / 100:.2f} sd" in report.reason
    assert "weaker than a pass against a reference" in report.reason
    assert "switch" not in report.reason and max(map(len, report.notes)) < 320
    assert list(report.table.index) == ["mu[Oslo]", "mu[Rome]", "mu[Bern]", "rate"]
    assert report.unjudged == ("total",)
    report.save(tmp_path)
    assert tp.load(tmp_path).to_dict() == report.to_dict()


@pytest.mark.parametrize(
    "bias, prefix",
    [
        ({"shift": -0.35}, "mu[Rome] is too low by about 0.3"),
        ({"scale": 0.75}, "mu[Rome] is too narrow by about 2"),
        ({"scale": 0}, "mu[Rome] never moves."),
    ],
)
def test_a_failure_names_the_element_direction_and_size(model, bias, prefix):
    report = tp.compare(simulate(**bias), model)
    assert report.verdict == "fail" and report.reason.startswith(prefix)
    assert [row.name for row in report.quantities if row.verdict == "fail"] == ["mu[Rome]"]


def test_draws_are_matched_by_label(model):
    for shift, failing in ((0, []), (0.4, [("mu[Rome]", 2)])):
        draws = {"posterior": simulate(shift=shift)}
        tree = az.from_dict(draws, dims={"mu": ["town"]}, coords={"town": TOWNS})
        report = tp.compare(tree["posterior"].to_dataset().isel(town=[2, 0, 1]), model)
        assert [(x.name, x.index) for x in report.quantities if x.verdict != "pass"] == failing


def test_var_names_selects_free_variables_and_a_deterministic_needs_all(model):
    report = tp.compare(simulate(shift=0.4), model, var_names=["rate"])
    assert (report.verdict, list(report.table.index)) == ("pass", ["rate"])
    report = tp.compare(simulate(shift=0.4), model, var_names=["total"])
    assert report.verdict == "fail" and report.table.verdict["total"] == "inconclusive"


@pytest.mark.parametrize(
    "options, message",
    [({"draws": 20}, "too short"), ({"rho": 0.99}, "have not mixed"), ({"rho": 0.86}, "power")],
)
def test_inadequate_chains_are_inconclusive(model, options, message):
    report = tp.compare(simulate(**options), model, 1e-4)
    assert (report.verdict, report.suspicious) == ("inconclusive", True)
    assert message in report.reason


def test_invalid_draws_never_pass(model):
    draws = simulate()
    duplicated = {name: array[[0, 1, 2, 1]] for name, array in draws.items()}
    assert "duplicated" in tp.compare(duplicated, model).reason
    assert "omit the free variable rate" in tp.compare({"mu": draws["mu"]}, model).reason
    for value, verdict in ((np.nan, "inconclusive"), (-1, "fail")):
        draws["rate"][2, 7] = value
        report = tp.compare(draws, model)
        assert report.verdict == verdict and "rate" in report.reason
        assert "pass" not in set(report.table.verdict)


def test_a_missed_mode_is_inconclusive():
    with pm.Model() as model:
        pm.NormalMixture("x", [0.7, 0.3], [0, 20], [1, 1.5])
    report = tp.compare({"x": stats.norm.rvs(size=(4, 1000), random_state=1)}, model)
    assert report.verdict == "inconclusive"
    assert (
        report.reason == "x has a mode that the draws miss, with about 30% of the posterior mass."
    )


@pytest.mark.parametrize(
    "shifts, draw_counts, verdict",
    [
        ([0.25, 0], [1000, 4000], "pass"),
        ([0.25, 0.25], [1000, 4000], "fail"),
        ([0.05, 0], [10_000, 250], "inconclusive"),
    ],
)
def test_check_confirms_with_a_second_run(model, shifts, draw_counts, verdict):
    runs = iter(zip(shifts, draw_counts, strict=True))

    def sampler(model, seed):
        shift, count = next(runs)
        return simulate(seed, shift, rho=0, draws=count)

    report = tp.check(model, sampler=sampler, seed=1)
    assert (report.verdict, report.method, report.alpha) == (verdict, "score test", 1e-4)
    assert ("does not rule out" in report.reason) == (verdict == "inconclusive")


def test_an_unexpected_error_is_inconclusive(model, monkeypatch):
    monkeypatch.setattr("truepost.score.run.run_stein_tests", lambda *_: 1 / 0)
    report = tp.compare(simulate(), model)
    assert (report.verdict, report.method, report.suspicious) == ("inconclusive", None, False)
    assert "ZeroDivisionError" in report.reason


def test_a_selected_variable_that_the_model_does_not_compute_forbids_a_pass(model):
    draws = simulate()
    assert tp.compare(draws, model, var_names=["total"]).verdict == "pass"
    for name in ("total", "unknown"):
        report = tp.compare(draws | {name: draws["total"] + 0.5}, model, var_names=[name])
        assert report.verdict == "inconclusive"
        assert report.reason.startswith(f"The model does not compute the draws of {name} ")


def test_resampled_draws_have_the_ess_of_their_copies(model):
    rows = np.random.default_rng(2).integers(1200, size=(1, 6000))
    draws = {name: x[0][rows] for name, x in simulate(rho=0, draws=1200).items()}
    report = tp.compare(draws, model)
    assert report.verdict == "pass"
    # Kish's effective sample size of the multiplicities.
    expected = rows.size**2 / np.sum(np.bincount(rows[0]) ** 2)
    assert np.median([x.ess_bulk for x in report.quantities]) == pytest.approx(expected, rel=0.2)
