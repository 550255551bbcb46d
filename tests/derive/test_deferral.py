"""When the derivation of a reference for a verdict defers to the Laplace proposal."""

import numpy as np
import pymc as pm
import pytest

import truepost as tp
from truepost import references
from truepost.core.budget import use_budget
from truepost.derive.derivation import Derivation
from truepost.graph.model_graph import ModelGraph
from truepost.problem import create_problem

RNG = np.random.default_rng(5)
GROUP, DESIGN = np.arange(60) % 10, RNG.normal(size=(60, 3))
COUNTS = RNG.poisson(np.exp(0.4 + 0.3 * DESIGN[:, 0] + RNG.normal(0, 0.6, 10)[GROUP]))
DEFAULTS = {
    "beta": lambda: pm.Normal("beta", 0, 2, shape=3),
    "effect": lambda: pm.HalfNormal("sigma", 1.5) * pm.Normal("z", shape=10),
    "rate": pm.math.exp,
}


def build_model(**changes):
    parts = DEFAULTS | changes
    with pm.Model() as model:
        eta = pm.Normal("intercept", 0, 2) + DESIGN @ parts["beta"]() + parts["effect"]()[GROUP]
        pm.Poisson("y", parts["rate"](eta), observed=COUNTS)
    return model


def scale_effect(create_scale):
    return {"effect": lambda: create_scale() * pm.Normal("z", shape=10)}


CASES = {
    "non-centered": (True, {}),
    "centered": (True, {"effect": lambda: pm.Normal("z", 0, pm.HalfCauchy("sigma", 2), shape=10)}),
    "heavy-tailed effects": (False, {"effect": lambda: pm.StudentT("z", 3, shape=10)}),
    "heavy-tailed coefficients": (False, {"beta": lambda: pm.Cauchy("beta", 0, 2, shape=3)}),
    "flat prior": (False, {"beta": lambda: pm.Flat("beta", shape=3)}),
    "signed scale": (False, scale_effect(lambda: pm.Normal("sigma", 0.2, 1))),
    "remote prior": (False, scale_effect(lambda: pm.HalfCauchy("sigma", 1e-7))),
    "tiny slope": (False, scale_effect(lambda: 1e-7 * pm.HalfCauchy("sigma", 2))),
    "folded scale": (False, scale_effect(lambda: pm.math.abs(pm.HalfNormal("sigma", 4) - 3))),
    "other link": (False, {"rate": lambda eta: eta**2}),
}


@pytest.mark.parametrize("case", CASES)
def test_only_log_concave_fields_defer(case):
    expected, changes = CASES[case]
    derivation = Derivation(ModelGraph(build_model(**changes)), is_greedy=True)
    with use_budget(references.create_verdict_budget(4000, None)):
        assert derivation._prefers_laplace() == expected
    assert not derivation._prefers_laplace()


def test_the_derivation_runs_if_the_proposal_fails():
    def refuse_problem(problem, seed):
        calls.append("refusal")
        raise tp.NoExactPosterior("It does not apply.")

    calls, problem = [], create_problem(build_model())
    with use_budget(references.create_verdict_budget(4000, None)):
        proposed = references.solve_problem(problem, 1)
    with use_budget(references.create_verdict_budget(4000, None)):
        solvers = [references.REFERENCE_SOLVERS[0], refuse_problem]
        derived = references.solve_problem(problem, 1, solvers)
    assert calls == ["refusal"]
    assert "Laplace" in proposed.explain() and "quadrature over 10 groups" in derived.explain()
    for name in ("sigma", "beta", "z"):
        z_scores = (proposed.mean(name) - derived.mean(name)) / derived.sd(name)
        assert np.abs(z_scores).max() < 4.5 * np.hypot(proposed.error, derived.error)
