"""The choice between reference solvers and the score test, by their counted work."""

import numpy as np
import pymc as pm
import pytest

import truepost as tp
from truepost import references
from truepost.core.budget import Budget, BudgetExceeded, get_budget, use_budget
from truepost.problem import create_problem


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 1, 4), pm.HalfNormal("sigma", 3)
        pm.StudentT("y", 5, mu, sigma=sigma, observed=[2.1, 3.4, 1.7, 2.9, 4.2, 2.5, 3.3, 0.8])
    return model


@pytest.fixture(scope="module")
def draws(model):
    return {name: x.reshape(4, -1) for name, x in tp.exact(model).sample(4000, 1).items()}


def test_an_exhausted_budget_leaves_the_score_test(model, draws):
    assert tp.compare(draws, model).method == "quadrature"
    report = tp.compare(draws, model, work_budget=0)
    assert (report.method, report.verdict, report.reference) == ("score test", "pass", None)
    assert any("work_budget" in note for note in report.notes)
    biased = draws | {"mu": draws["mu"] + 0.3 * draws["mu"].std()}
    assert tp.compare(biased, model, work_budget=0).verdict == "fail"
    with pytest.raises(tp.NoExactPosterior, match="budget"):
        tp.find_reference(model, work_budget=0)


def test_draws_without_a_free_variable_have_no_default_limit(model, draws, monkeypatch):
    monkeypatch.setattr(references, "DEFAULT_VERDICT_WORK", 0)
    report = tp.compare({"mu": draws["mu"]}, model, var_names=["mu"])
    assert (report.method, report.verdict) == ("quadrature", "pass")


@pytest.mark.parametrize("work_budget", [-1, np.nan, "long"])
def test_an_invalid_budget_is_refused(model, draws, work_budget):
    with pytest.raises(tp.InputError, match="work_budget must be"):
        tp.compare(draws, model, work_budget=work_budget)


def test_a_costly_solver_yields_and_then_runs_again(model):
    calls, posterior, problem = [], tp.exact(model), create_problem(model)

    def solve_slowly(problem, seed):
        calls.append("slow")
        get_budget().spend(7, "The slow method")
        return posterior

    def refuse_problem(problem, seed):
        calls.append("refusal")
        raise tp.NoExactPosterior("It does not apply.")

    solvers = [references.ScheduledSolver(solve_slowly, first_attempt_work=3), refuse_problem]
    with use_budget(Budget(9)) as budget:
        references.solve_problem(problem, 1, solvers)
    assert (calls, budget.spent) == (["slow", "refusal", "slow"], 7)
    with use_budget(Budget(6)), pytest.raises(BudgetExceeded, match=r"slow method.*not apply"):
        references.solve_problem(problem, 1, solvers)
    calls.clear()
    with use_budget(Budget(3)), pytest.raises(BudgetExceeded):
        references.solve_problem(problem, 1, solvers)
    assert calls == ["slow", "refusal"]

    def spend_and_refuse(problem, seed):
        get_budget().spend(6.5, "The other method")
        return refuse_problem(problem, seed)

    calls.clear()
    with use_budget(Budget(9)), pytest.raises(BudgetExceeded):
        references.solve_problem(problem, 1, [solvers[0], spend_and_refuse])
    assert calls == ["slow", "refusal"]
