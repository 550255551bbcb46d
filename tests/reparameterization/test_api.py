"""`tp.reparameterize` from end to end."""

import numpy as np
import pymc as pm
import pytest

import truepost as tp
from truepost.problem import ReparameterizedProblem, create_problem
from truepost.reparameterization import pilot, planning
from truepost.reparameterization.points import generate_initial_points

ERRORS, EFFECTS = [15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]


@pytest.fixture(scope="module")
def schools():
    """Eight schools with a name prefix, dims, data, initvals and a Potential, and its rewrite."""
    with pm.Model("study", coords={"school": list("ABCDEFGH")}) as model:
        errors = pm.Data("errors", np.array(ERRORS, float), dims="school")
        mu, tau = pm.Flat("mu"), pm.HalfCauchy("tau", 5, initval=3.0)
        pm.Potential("mu_prior", pm.logp(pm.Normal.dist(0, 5), mu))
        with pm.Model("effects"):
            theta = pm.Normal("theta", mu, tau, dims="school", initval=np.arange(8.0))
        pm.Deterministic("best", theta.max())
        pm.Normal("y", theta, errors, observed=EFFECTS, dims="school")
    return model, tp.reparameterize(model, verbose=False)


def test_variables_are_kept_and_the_original_is_untouched(schools):
    model, fixed = schools
    assert type(fixed) is pm.Model and fixed.coords == model.coords
    assert fixed.named_vars.keys() - model.named_vars.keys() == {"study::effects::theta_raw"}
    assert model.named_vars_to_dims.items() <= fixed.named_vars_to_dims.items()
    assert model["study::effects::theta"] in model.free_RVs
    assert set(model.named_vars.values()).isdisjoint(fixed.named_vars.values())
    assert not hasattr(model, "reparameterization")
    [point] = generate_initial_points(fixed, [0])
    initial = planning.build_model_function(fixed, [fixed["study::effects::theta"]])(point)[0]
    np.testing.assert_allclose(initial, np.arange(8.0), atol=1e-10)


def test_draws_pass_against_the_original_reference(schools):
    model, fixed = schools
    report = tp.check(fixed, seed=1)
    assert (report.verdict, report.method) == ("pass", "quadrature")
    assert "study::effects::theta" in report.reference.names
    assert "says nothing" not in report.reason
    idata = tp.sample(fixed, seed=2)
    assert "study::effects::theta_raw" in idata["posterior"]
    assert tp.compare(idata, model, reference=report.reference).verdict == "pass"


def test_result_is_reproducible_and_printed(schools, capsys):
    model, fixed = schools
    assert tp.reparameterize(model).reparameterization == fixed.reparameterization
    assert capsys.readouterr().out == f"{fixed.reparameterization}\n"
    assert "theta: partially centered" in str(fixed.reparameterization)


def test_change_without_a_gain_is_not_applied(schools, monkeypatch):
    monkeypatch.setattr(pilot.Pilot, "is_better_than", lambda *_: False)
    fixed = tp.reparameterize(schools[0], verbose=False)
    assert fixed.named_vars.keys() == schools[0].named_vars.keys()
    assert str(fixed.reparameterization).startswith("The model is unchanged.\nNot applied")


def test_original_follows_the_data_and_is_dropped_after_an_addition(capsys):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 3), 4, observed=pm.Data("data", 5.0))
    fixed = tp.reparameterize(model)
    assert "unchanged" in capsys.readouterr().out
    pm.set_data({"data": 10.0}, model=fixed)
    assert tp.exact(fixed).mean("mu") == pytest.approx(3.6)
    assert tp.exact(model).mean("mu") == pytest.approx(1.8)
    assert isinstance(create_problem(fixed), ReparameterizedProblem)
    pm.Potential("tilt", 0.5 * fixed["mu"], model=fixed)
    assert tp.exact(fixed).mean("mu") == pytest.approx(3.6 + 0.5 * 2.4**2)
