"""`var_names`, the rows of the table, and draws from approximate inference."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from verdict.synthetic import GAMMA, NORMAL, autoregressive, through

import truepost as tp
from truepost.analytic import Standard

DRAWS = {"a": 3 + 2 * autoregressive(1), "b": through(GAMMA, autoregressive(2) + 0.5)}
REFERENCE = {"a": NORMAL, "b": GAMMA}


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Deterministic("padded", pm.math.stack([1.0, 2 * pm.Normal("a", 3, 2)]))
        pm.Gamma("b", 3.5, 2.5)
    return model


@pytest.mark.parametrize("var_names, verdict", [(["a"], "pass"), ("a", "pass"), (["b"], "fail")])
def test_var_names_selects_the_tests_and_the_rows(var_names, verdict):
    report = tp.compare(DRAWS, REFERENCE, var_names=var_names)
    assert (report.verdict, list(report.table.index)) == (verdict, list(var_names))
    assert report.unjudged == () and report.notes == ()


@pytest.mark.parametrize("var_names", [["a", "sigma"], [], 3])
def test_invalid_var_names_raise(model, var_names):
    for reference in (REFERENCE, model):
        with pytest.raises(tp.InputError, match="var_names"):
            tp.compare(DRAWS, reference, var_names=var_names)
    with pytest.raises(tp.InputError, match="var_names"):
        tp.check(model, var_names=var_names)


def test_an_unselected_marginal_is_never_computed(tmp_path):
    class LazyMarginals(dict):
        def __getitem__(self, name):
            assert name == "a"
            return super().__getitem__(name)

        def values(self):
            return [self[name] for name in self]

    def draw(count, rng):
        return {"a": rng.normal(size=(count, 2)), "b": rng.normal(size=count)}

    reference = tp.Posterior(LazyMarginals(a=Standard(stats.norm, [0, 0]), b=None), draw)
    draws = {"a": autoregressive(1, shape=(2,)), "b": DRAWS["b"]}
    report = tp.compare(draws, reference, var_names=["a"])
    report.save(tmp_path)
    assert report.verdict == "pass" and tp.load(tmp_path).reference.names == ("a",)


def test_only_a_selected_free_variable_must_have_draws(model):
    draws = {"a": DRAWS["a"]}
    assert tp.compare(draws, model, var_names=["a"]).verdict == "pass"
    for var_names in (None, ["a", "b"]):
        report = tp.compare(draws, model, var_names=var_names)
        assert report.verdict == "inconclusive" and "omit the free variable b" in report.reason


def test_check_takes_var_names(model):
    report = tp.check(model, sampler=lambda model: DRAWS, var_names=["a"], seed=1)
    assert (report.verdict, list(report.table.index)) == ("pass", ["a"])


@pytest.mark.parametrize("scale, verdict", [(2, "pass"), (1.6, "fail")])
def test_one_chain_with_transformed_variables_and_no_statistics(model, scale, verdict):
    rng = np.random.default_rng(3)
    a, b = rng.normal(3, scale, (1, 2000)), GAMMA.rvs((1, 2000), random_state=rng)
    padded = np.stack([np.ones_like(a), 2 * a], axis=-1)
    report = tp.compare({"padded": padded, "b_log__": np.log(b), "a": a, "b": b}, model, 1e-4)
    assert (report.verdict, report.divergences, report.unjudged) == (verdict, None, ())
    assert list(report.table.index) == ["a", "b", "padded[1]"]
    assert "b_log__" not in str(report)
