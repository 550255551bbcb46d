"""Correct models get no findings, and lint neither compiles, raises nor changes the model."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from applied import MODELS
from pytensor.link.basic import JITLinker
from pytensor.link.c.basic import CLinker

from truepost import models
from truepost.diagnosis import lint
from truepost.diagnosis.evaluation import Point
from truepost.problem import create_problem

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.usefixtures("published_data_directory")
@pytest.mark.parametrize("name", MODELS)
def test_applied_models_have_no_findings_and_need_no_compiler(name, lint_strictly, monkeypatch):
    model = create_problem(MODELS[name]()).pymc_model
    for linker in (JITLinker, CLinker):
        monkeypatch.setattr(linker, "make_thunk", None)
    assert lint_strictly(model) == []


@pytest.mark.parametrize("name", models.NAMES)
def test_textbook_models_have_no_findings(name):
    assert lint(models.named(name)().build()) == []


def test_a_user_op_is_not_run_and_other_factors_are_still_analysed():
    calls = []

    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def run_simulator(x):
        calls.append(x)
        return x

    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Normal("y", run_simulator(x), observed=[1.0, 2.0])
        pm.LogNormal("z", x, observed=[-1.0])
    assert [finding.variable for finding in lint(model)] == ["z"]
    assert calls == []


def test_empty_and_prior_only_models(lint_strictly):
    assert lint_strictly(pm.Model()) == []
    with pm.Model() as funnel:
        pm.Normal("x", 0, pt.exp(pm.Normal("v", 0, 3) / 2), shape=9)
    assert lint_strictly(funnel) == []


def test_interpreted_scan_matches_the_recurrence():
    shocks = np.array([0.3, -1.2, 0.5, 2.0])
    states, squares = pytensor.scan(
        lambda shock, older, newer, rho: (shock + rho * newer - 0.2 * older, newer**2),
        sequences=[pt.as_tensor(shocks)],
        outputs_info=[{"initial": pt.as_tensor(np.array([1.0, 3.0])), "taps": [-2, -1]}, None],
        non_sequences=[rho := pt.dscalar()],
        return_updates=False,
    )
    expected = [1.0, 3.0]
    for shock in shocks:
        expected.append(shock + 0.7 * expected[-1] - 0.2 * expected[-2])
    point = Point({rho: np.array(0.7)})
    np.testing.assert_allclose(point.evaluate(states), expected[2:])
    np.testing.assert_allclose(point.evaluate(squares), np.square(expected[1:-1]))
