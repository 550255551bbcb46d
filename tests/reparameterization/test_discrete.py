"""Summing out discrete variables, against a brute-force sum of PyMC's log density."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from rewrite_helpers import build_log_density, run_source
from scipy import special, stats

import truepost as tp
from truepost.reparameterization import dequantization, enumeration
from truepost.reparameterization.marginalization import marginalize
from truepost.reparameterization.points import (
    build_function,
    build_model_function,
    generate_initial_points,
)
from truepost.reparameterization.verification import VerificationError, verify_marginalization

PRIORS = """p = pm.Beta("p", 2, 3)
mu = pm.Normal("mu", [-1, 0.5, 2], 1.5)
y_data = np.array([1.9, -0.8, 0.3, 2.4])
"""
# The prior of z, its values, the mean of y, and a Potential.
CASES = {
    "change point": (
        "DiscreteUniform({}3, 12)",
        range(3, 13),
        "mu[1 * (np.arange(4, 12, 2) < z)]",
        "",
    ),
    "labels": ("Categorical({}[p / 2, p / 2, 1 - p], shape=4)", range(3), "mu[z]", ""),
    "groups": ("Binomial({}2, p, shape=3)", range(3), "mu[0] * z[[2, 0, 0, 1]]", ""),
    "chain": ("Bernoulli({}p, shape=4)", range(2), "mu[z]", "p * (z[1:] > z[:-1])"),
    "joint": ("Bernoulli({}p, shape=3)", range(2), "(mu * z).sum() * np.arange(4)", ""),
}


def write_source(case, is_named=True):
    prior, _, mean, potential = CASES[case]
    if not is_named:
        source = f"z = pm.{prior.format('').replace('(', '.dist(', 1)}\n"
        return PRIORS + source + f"y = pm.Normal.dist({mean}, 0.9)\nlink = {potential or 0}\n"
    source = f"z = pm.{prior.format('"z", ')}\npm.Normal('y', {mean}, 0.9, observed=y_data)\n"
    return PRIORS + source + f"pm.Potential('link', {potential})" * bool(potential)


def enumerate_log_densities(model, point, supports):
    """The joint states of the variables in `supports`, and the log density of each."""
    log_density, shapes = build_log_density(model), {x: np.shape(point[x]) for x in supports}
    grids = [
        [np.reshape(state, shapes[x]) for state in product(support, repeat=np.size(point[x]))]
        for x, support in supports.items()
    ]
    states = [dict(zip(supports, state, strict=True)) for state in product(*grids)]
    return states, np.array([log_density(point | state) for state in states])


def assert_marginal_density(model, supports):
    """Return the new model, its changes, a point of both models, and the brute-force table."""
    fixed, changes = marginalize(model)
    verify_marginalization(model, fixed)
    assert not fixed.discrete_value_vars
    point = generate_initial_points(model, [0.7])[0]
    new_names = [x.name for x in fixed.value_vars if x.name not in point]
    noise = {name: generate_initial_points(fixed, [1])[0][name] for name in new_names}
    states, table = enumerate_log_densities(model, point, supports)
    expected = special.logsumexp(table) + sum(stats.norm.logpdf(x).sum() for x in noise.values())
    assert build_log_density(fixed)(point | noise) == pytest.approx(expected, abs=1e-7)
    return fixed, changes, point | noise, states, table


@pytest.mark.parametrize("case", CASES)
def test_density_lines_and_draws_match_enumeration(case):
    model = run_source(write_source(case))
    fixed, [change], point, states, table = assert_marginal_density(model, {"z": CASES[case][1]})
    by_hand = run_source(write_source(case, is_named=False) + change.code, arrays=change.arrays)
    assert build_log_density(by_hand)(point) == pytest.approx(special.logsumexp(table), abs=1e-7)

    # The mean of each element is within 4.5 standard errors: a false positive rate below 2e-4.
    draw, rng, name = (
        build_model_function(fixed, [fixed["z"]]),
        np.random.default_rng(2),
        "z_dequantized_quantile__",
    )
    draws = [draw(point | {name: rng.normal(size=point[name].shape)})[0] for _ in range(300)]
    values, weights = np.array([state["z"] for state in states]), special.softmax(table)
    mean = weights @ values
    error = np.sqrt(weights @ (values - mean) ** 2 / len(draws))
    assert (np.abs(np.mean(draws, axis=0) - mean) < 4.5 * error + 1 / len(draws)).all()


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_covariates_that_share_a_row():
    with pm.Model() as model:
        p, beta = pm.Beta("p", 2, 3), pm.Normal("beta", 0, 2, shape=2)
        first = pm.Bernoulli("first", p, observed=[1, np.nan, 0, np.nan, 1])
        second = pm.Bernoulli("second", 0.3 + 0.4 * first, observed=[np.nan, np.nan, 1, 0, 0])
        mean = 1 + beta[0] * first + beta[1] * second
        pm.Normal("y", mean, 0.7, observed=[1.2, 2.5, -0.3, 0.8, 1.6])
    assert_marginal_density(model, {"first_unobserved": range(2), "second_unobserved": range(2)})


def test_prior_of_a_continuous_variable_depends_on_the_state():
    with pm.Model() as model:
        included = pm.Bernoulli("included", 0.3, shape=2)
        beta = pm.Normal("beta", 0, pm.math.where(included, 3, 0.4))
        pm.Normal("y", beta.sum(), 0.8, observed=1.7)
    assert_marginal_density(model, {"included": range(2)})


@pytest.mark.parametrize("indices", [[1], [0, 1, 2]], ids=["independent", "joint"])
def test_impossible_state_leaves_the_gradient_finite(indices):
    with pm.Model() as model:
        occupied = pm.Bernoulli("occupied", pm.Beta("psi", 2, 2), shape=3)
        rate = pm.Gamma("rate", 2, 5) * occupied[indices].sum()
        pm.Potential("detected", pm.math.log(-pt.expm1(-rate)))
    fixed, _, point, _, _ = assert_marginal_density(model, {"occupied": range(2)})
    assert np.isfinite(build_function(fixed.value_vars, [fixed.dlogp()])(point)[0]).all()


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_imputed_count_is_drawn_by_its_inverse_cdf():
    with pm.Model() as model:
        switchpoint, rate = pm.DiscreteUniform("switchpoint", 0, 4), pm.Gamma("rate", 30, 2)
        mean = pm.math.switch(np.arange(4) < switchpoint, rate, 2.5)
        pm.Poisson("counts", mean, observed=[13, np.nan, 17, 2])
    fixed, _ = marginalize(model)
    verify_marginalization(model, fixed)
    function = build_model_function(fixed, [fixed[x] for x in ("counts_unobserved", "switchpoint")])
    point = generate_initial_points(fixed, [0])[0] | {"switchpoint_dequantized_quantile__": 0.0}
    for noise in (-2.0, 0.3, 3.0):
        count, index = function(point | {"counts_unobserved_noise": np.array([noise])})
        assert index == 3
        assert count == stats.poisson.ppf(stats.norm.cdf(noise), 15)


@pytest.mark.parametrize(
    "count", [lambda x: pm.Poisson("z", x), lambda x: pm.ZeroInflatedPoisson("z", 0.7, x)]
)
def test_count_is_kept_if_its_rate_can_be_negative(count):
    with pm.Model() as model:
        count(pm.Normal("rate", 5, 4))
    with pytest.raises(enumeration.NotSummableError, match="can be negative"):
        marginalize(model)
    with pm.Model() as model:
        count(pt.exp(pm.Normal("rate", 1.5, 0.4)))
    assert not marginalize(model)[0].discrete_value_vars


def test_new_responses_are_accepted_and_a_new_group_index_is_rejected():
    with pm.Model() as model:
        group, y = pm.Data("group", [0, 0, 1, 2, 2]), pm.Data("y_data", [0.2, -0.4, 2.5, 3.1, 2.7])
        mean = pm.Normal("mean", 3, 1.5) * pm.Bernoulli("z", 0.4, shape=3)[group]
        pm.Normal("y", mean, 0.7, observed=y)
    fixed = tp.reparameterize(model, verbose=False)
    for x in (model, fixed.reparameterization.original):
        pm.set_data({"y_data": [2.9, 3.3, 0.1, -0.5, 2.2]}, model=x)
    verify_marginalization(model, fixed)
    pm.set_data({"group": [0, 1, 2, 0, 1]}, model=fixed)
    with pytest.raises(tp.InputError, match="group has changed"):
        tp.sample(fixed, draws=10, seed=1)


def test_wrong_table_is_rejected(monkeypatch):
    model = run_source(write_source("labels"))
    monkeypatch.setattr(enumeration, "_floor_table", lambda table: 1.01 * table)
    with pytest.raises(VerificationError):
        verify_marginalization(model, marginalize(model)[0])


def test_wrong_draw_is_rejected(monkeypatch):
    model, restore_shape = run_source(write_source("labels")), dequantization._restore_shape
    monkeypatch.setattr(dequantization, "_restore_shape", lambda x, y: restore_shape(x[::-1], y))
    with pytest.raises(VerificationError):
        verify_marginalization(model, marginalize(model)[0])


@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        (lambda: pm.Poisson("z", 3), "no fixed, finite support"),
        (lambda: pm.Bernoulli("z", 0.4, shape=30), "2^30 joint states"),
    ],
)
def test_unsummable_variable_is_named(prior, cause):
    with pm.Model() as model:
        pm.Normal("y", prior().sum(), pm.HalfNormal("sd", 2), observed=4.2)
    record = tp.reparameterize(model, verbose=False).reparameterization
    assert not record.changes
    assert record.notes[0].startswith("z cannot be summed out") and cause in record.notes[0]
