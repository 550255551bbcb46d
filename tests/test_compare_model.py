"""`compare` with a model in place of a reference: its data, its findings and its sampler."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import truepost as tp

X = np.array([0.5, 1.1, 1.9, 2.4, 3.2, 3.8, 4.5, 5.3])
Y = np.array([1.9, 2.4, 4.1, 4.2, 5.9, 6.1, 7.6, 8.4])


def build_regression():
    with pm.Model() as model:
        slope = pm.Normal("slope", 0, 5)
        pm.Normal("y", slope * pm.Data("x", X), 0.7, observed=pm.Data("y_data", Y))
        pm.Deterministic("prediction", slope * pm.Data("grid", [1.5, 6.0]))
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_data": Y + (X > 4)}, r"y has 7.6 in the draws and 8.6 .* index 6 \(2 of 8"),
        ({"x": X[::-1]}, r"x has 0.5 in the draws and 5.3 in the model"),
        ({"x": X[:5], "y_data": Y[:5]}, r"y has shape \(8,\) in the draws and \(5,\)"),
    ],
)
def test_draws_from_other_data_raise(change, message):
    model = build_regression()
    idata = tp.sample(model, seed=1)
    assert tp.compare(idata, model, 1e-4).verdict == "pass"
    pm.set_data(change, model=model)
    with pytest.raises(tp.InputError, match=f"other data.*{message}"):
        tp.compare(idata, model)


def test_rounded_data_and_a_changed_prediction_grid_are_the_same_data():
    model = build_regression()
    idata = tp.sample(model, seed=1)
    idata["observed_data"] = idata["observed_data"].to_dataset().astype("float32")
    idata["posterior"] = idata["posterior"].to_dataset().drop_vars("prediction")
    pm.set_data({"grid": [7.0, 8.0]}, model=model)
    assert tp.compare(idata, model, 1e-4).verdict == "pass"


def test_textbook_model_takes_its_data_and_rejects_draws_of_other_data():
    coin, flips = tp.models.BetaBernoulli(), [1, 0, 1, 1, 1, 0, 1]
    idata = tp.sample(coin, flips, seed=1)
    assert tp.compare(idata, coin, 1e-4, data=flips).verdict == "pass"
    assert tp.compare(idata["posterior"], coin, data=[0] * 7).verdict == "fail"
    with pytest.raises(tp.InputError, match="other data"):
        tp.compare(idata, coin, data=[0] * 7)


def test_report_names_the_sampler():
    model = build_regression()
    idata = tp.sample(model, seed=1)
    assert "nutpie" in tp.compare(idata, model).sampler
    attrs = {"posterior": {"inference_library": "numpyro", "inference_library_version": "0.23"}}
    draws = {"slope": idata["posterior"]["slope"].values}
    report = tp.compare(az.from_dict({"posterior": draws}, attrs=attrs), model)
    assert report.sampler == "numpyro 0.23" and "numpyro 0.23" in str(report)

    def replay_draws(model):
        return draws

    assert tp.check(model, sampler=replay_draws, alpha=1e-4, seed=1).sampler == "replay_draws"


def test_lint_error_withholds_a_pass(tmp_path):
    with pm.Model() as model:
        slope = pm.Normal("slope", 0, 5)
        pm.Potential("fit", -0.5 * ((Y[:, None] - slope * X) ** 2).sum())
    report = tp.check(model, seed=1)
    assert report.verdict == "inconclusive" and report.findings == tp.lint(model)
    assert [(x.code, x.severity) for x in report.findings] == [("broadcast", "error")]
    report.save(tmp_path)
    assert tp.load(tmp_path).findings == report.findings


def test_lint_error_explains_why_sampling_cannot_start():
    with pm.Model() as model:
        pm.Categorical("rating", pm.Dirichlet("p", [2, 3, 4]), observed=[1, 3, 2, 3])
    with pytest.raises(tp.SamplingError, match=r"rating.*Subtract 1"):
        tp.check(model, seed=1)
