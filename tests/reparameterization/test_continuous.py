"""The rewrites of continuous variables, at given points and so without a pilot run."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from rewrite_helpers import apply_lines, build_log_density, run_source

from truepost.reparameterization import find_repairable_variables
from truepost.reparameterization.candidates import find_effects, find_multivariate_effects
from truepost.reparameterization.centering import choose_centering
from truepost.reparameterization.planning import Draft, center_effects, center_multivariate
from truepost.reparameterization.points import (
    build_model_function,
    generate_initial_points,
    unconstrain,
)
from truepost.reparameterization.verification import VerificationError

HYPERPRIORS = """mu = pm.Normal("mu", 1.5, 3)
sd = pm.HalfNormal("sd", 2)
data = np.array([2.1, -0.4, 1.3, 3.8, 0.6, 1.9])
errors = np.array([0.3, 0.8, 1.4, 2.5, 0.6, 9.0])
"""
LIKELIHOOD = '\npm.Normal("y", x, errors, observed=data)'
INITIAL = "init_dist=pm.Normal.dist(0.5, 4)"
# The source of each case, and the forms that it must be given.
CASES = {
    "normal": ('x = pm.Normal("x", mu, sd, dims="group")' + LIKELIHOOD, ["partially centered"]),
    "precision": ('x = pm.Normal("x", 2 * mu, tau=sd, shape=6)', ["non-centered"]),
    "lognormal": (
        'x = pm.LogNormal("x", mu / 4, sd, shape=6)\npm.Normal("y", pt.log(x), 2, observed=data)',
        ["partially centered"],
    ),
    "student": (
        'x = pm.StudentT("x", nu=3 + sd, mu=mu, sigma=sd, shape=6)' + LIKELIHOOD,
        ["partially centered"],
    ),
    "informed": (
        'x = pm.Normal("x", dims="group")\npm.Normal("y", mu + sd * x, 0.01, observed=data)',
        ["centered"],
    ),
    "nested": (
        'u = pm.Normal("u", 0, sd, shape=3)\nx = pm.Normal("x", 0, sd / 2, shape=6)\n'
        'pm.Normal("y", mu + u[[0, 2, 1, 1, 0, 2]] + x, errors / 3, observed=data)',
        ["partially centered"] * 2,
    ),
    "matrix": (
        'beta = pm.Normal("beta", 0, 2, shape=2)\nx = pm.Normal("x", 0, sd, shape=(2, 3))\n'
        'pm.Normal("y", x.ravel() + np.c_[errors, data] @ beta, 0.4, observed=data)',
        ["partially centered"],
    ),
    "zero-sum": ('x = pm.ZeroSumNormal("x", sd, dims="group")' + LIKELIHOOD, ["non-centered"]),
    "walk": (
        f'x = pm.GaussianRandomWalk("x", mu, sd, {INITIAL}, dims="group")' + LIKELIHOOD,
        ["non-centered", "partially centered"],
    ),
    "walks": (
        f'x = pm.GaussianRandomWalk("x", 0.2, sd * np.array([1, 3]), {INITIAL}, shape=(2, 4))',
        ["non-centered"],
    ),
    "ar1": (f'x = pm.AR("x", [0.7], sd, {INITIAL}, shape=5)', ["non-centered"]),
    "ar2": (
        f'x = pm.AR("x", [0.3, 0.5, -0.2], sd, constant=True, {INITIAL}, shape=(3, 5))',
        ["non-centered"],
    ),
    "lkj": (
        'chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(0.7))\n'
        "x_cholesky_factor = chol\n"
        'x = pm.MvNormal("x", mu, chol=chol, shape=(3, 2))\n'
        'pm.Normal("y", x.ravel(), errors, observed=data)',
        ["split", "partially centered", "partially centered"],
    ),
    "vector": (
        "x_cholesky_factor = sd * np.tril(np.arange(1, 10).reshape(3, 3))\n"
        'x = pm.MvNormal("x", mu, chol=x_cholesky_factor)',
        ["non-centered"],
    ),
}


def create_draft(model):
    return Draft(model, generate_initial_points(model, [2.5] * 12))


def rewrite_model(model):
    draft = create_draft(model)
    if variables := find_multivariate_effects(model):
        return center_multivariate(draft, variables[0].name)
    return center_effects(draft, [effect.rv.name for effect in find_effects(model)])


def compute_log_jacobian(convert, point, names):
    """The log determinant of `convert`, from central differences in the value variables `names`."""
    columns, step = [], 1e-6
    for name in names:
        for shift in step * np.eye(point[name].size).reshape(-1, *point[name].shape):
            low, high = (convert(point | {name: point[name] + x}) for x in (-shift, shift))
            columns.append((np.concatenate(high, None) - np.concatenate(low, None)) / (2 * step))
    return np.linalg.slogdet(columns)[1]


@pytest.mark.parametrize("case", CASES)
def test_rewrite_and_its_lines_have_the_original_density(case):
    source, forms = HYPERPRIORS + CASES[case][0], CASES[case][1]
    model = run_source(source)
    assert "x" in find_repairable_variables(model)
    draft = rewrite_model(model)
    assert [change.form for change in draft.changes] == forms
    fixed, point = draft.model, draft.points[3]
    assert fixed["x"] in fixed.deterministics
    assert case == "precision" or "sign" not in draft.changes[-1].code
    assert fixed.named_vars_to_dims.get("x") == model.named_vars_to_dims.get("x")

    outputs = [unconstrain(model, rv, fixed[rv.name]) for rv in model.free_RVs]
    convert = build_model_function(fixed, outputs)
    old_names, new_names = ([x.name for x in m.value_vars] for m in (model, fixed))
    old_point = dict(zip(old_names, convert(point), strict=True))
    expected = build_log_density(model)(old_point) + compute_log_jacobian(convert, point, new_names)
    assert build_log_density(fixed)(point) == pytest.approx(expected, abs=1e-5)
    # The points were carried over to the new variables.
    for name, value in create_draft(model).points[3].items():
        np.testing.assert_allclose(old_point[name], value, atol=1e-8)

    arrays = {name: x for change in draft.changes for name, x in change.arrays.items()}
    rewritten = run_source(apply_lines(source, draft.changes), arrays=arrays)
    assert build_log_density(rewritten)(point) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("case", ["normal", "precision", "zero-sum", "walks", "ar1"])
def test_negative_scale_keeps_its_zero_density(case):
    source = HYPERPRIORS.replace('HalfNormal("sd", 2)', 'Normal("sd", 2.6, 4)') + CASES[case][0]
    # Weak data make the centered form unsuitable at these scales.
    source = source.replace("x, errors,", "x, 9 * errors,")
    draft = rewrite_model(run_source(source))
    assert [change.form for change in draft.changes] == CASES[case][1]
    arrays = {name: x for change in draft.changes for name, x in change.arrays.items()}
    for model in (draft.model, run_source(apply_lines(source, draft.changes), arrays=arrays)):
        log_density = build_log_density(model)
        assert np.isfinite(log_density(draft.points[0] | {"sd": 0.4}))
        assert not log_density(draft.points[0] | {"sd": -0.4}) > -np.inf


def test_rewritten_effect_does_not_depend_on_a_predictor():
    source = (
        'x = pm.Normal("x", shape=6)\n'
        'pm.Normal("y", sd * pm.Data("dose", errors) * x, 0.01, observed=data)'
    )
    draft = rewrite_model(run_source(HYPERPRIORS + source))
    [expected] = build_model_function(draft.model, [draft.model["x"]])(draft.points[0])
    pm.set_data({"dose": np.full(6, 7.0)}, model=draft.model)
    [actual] = build_model_function(draft.model, [draft.model["x"]])(draft.points[0])
    np.testing.assert_array_equal(actual, expected)


def test_partial_form_is_standard_normal_given_the_hyperparameters():
    """With a normal likelihood the conditional posterior is normal, and so is standardized."""
    draft = rewrite_model(run_source(HYPERPRIORS + CASES["normal"][0]))
    log_density, raw = build_log_density(draft.model), np.linspace(-1, 2, 6)
    for log_sd in (-6.0, 0.0, 3.0):
        point = {"mu": 0.7, "sd_log__": log_sd, "x_raw": 0 * raw}
        difference = log_density(point | {"x_raw": raw}) - log_density(point)
        assert difference == pytest.approx(-(raw**2).sum() / 2, abs=0.05)


@pytest.mark.parametrize(
    "source",
    [
        'pm.Normal("y", pm.Normal("x", mu, sd, shape=6), 0.01, observed=data)',
        'pm.Normal("y", mu + sd * pm.Normal("x", shape=6), 300, observed=data)',
    ],
    ids=["centered and informed", "non-centered and uninformed"],
)
def test_suitable_form_is_kept(source):
    model = run_source(HYPERPRIORS + source)
    points = create_draft(model).points
    if "0.01" in source:
        rng, data = np.random.default_rng(1), model.rvs_to_values[model["y"]].data
        points = [point | {"x": rng.normal(data, 0.01)} for point in points]
    assert not center_effects(Draft(model, points), ["x"]).changes


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda x, model: x + 0.01,
        lambda x, model: 1.01 * x,
        lambda x, model: x + 0.01 * model["sd"],
        lambda x, model: x + 1e-3 * x**3,
    ],
    ids=["shift", "scale", "random shift", "nonlinear"],
)
def test_wrong_rewrite_is_rejected(corrupt):
    model = run_source(HYPERPRIORS + CASES["normal"][0])
    draft, [effect] = create_draft(model), find_effects(model)
    rewrite = choose_centering(model, effect, draft.points, ())
    with pytest.raises(VerificationError):
        draft.apply(replace(rewrite, expression=corrupt(rewrite.expression, model)))


def test_user_transform_and_fixed_prior_have_no_rewrite():
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", 2)
        pm.Normal("cuts", [-1, 0, 1], sd, transform=pm.distributions.transforms.ordered)
        pm.Normal("beta", 0, 2, shape=7)
        pm.Poisson("count", 3)
    assert find_repairable_variables(model) == set()


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_imputed_data_and_user_transforms_are_kept():
    with pm.Model() as model:
        cuts = pm.Normal("cuts", [-1, 1], 2, transform=pm.distributions.transforms.ordered)
        x = pm.Normal("x", cuts[0], pm.HalfNormal("sd", 2), shape=4)
        pm.Normal("y", x, 1.7 + cuts[1] - cuts[0], observed=[0.4, np.nan, 2.2, -1.3])
    fixed = center_effects(create_draft(model), ["x"]).model
    assert [rv.name for rv in fixed.free_RVs] == ["cuts", "sd", "x_raw", "y_unobserved"]
    assert fixed.rvs_to_transforms[fixed["cuts"]] is pm.distributions.transforms.ordered
    assert fixed["y"] in fixed.deterministics
