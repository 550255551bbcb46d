"""`run_score_test` on PyMC models, with exact draws from NumPy and SciPy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy
from pytensor.graph.op import Op
from score_verdicts import ScoredDraws, assess_result, list_rejections

from truepost.errors import InputError
from truepost.score.run import run_score_test

# Each test of correct draws below fails by chance for at most 1% of seeds.
DRAW_COUNT = 2000


def score_draws(model, draws, **options):
    values = {name: x[None] for name, x in draws.items()}
    return ScoredDraws(**vars(run_score_test(model, values, seed=1, **options)), values=values)


def list_codes(result):
    return [(reason.code, reason.variable) for reason in result.reasons]


@pytest.fixture(scope="module")
def constrained():
    with pm.Model() as model:
        limit = pm.Gamma("limit", 3, 2)
        pm.Uniform("inside", -limit, 2 * limit, shape=2)
        pm.Dirichlet("weights", [2, 3, 0.7, 5])
        pm.ZeroSumNormal("contrast", 2, shape=3)
        pm.Normal(
            "cuts", 0, 3, shape=3, transform=pm.distributions.transforms.ordered, initval=[0, 1, 2]
        )
        pm.VonMises("angle", 3, 2)
        pm.HalfNormal("untransformed", 3, default_transform=None)
        pm.Beta("extreme", 0.05, 0.05)
    rng, n = np.random.default_rng(0), DRAW_COUNT
    limit, normal = rng.gamma(3, 1 / 2, n), rng.normal(0, 2, (n, 3))
    return model, {
        "limit": limit,
        "inside": limit[:, None] * rng.uniform(-1, 2, (n, 2)),
        "weights": rng.dirichlet([2, 3, 0.7, 5], n),
        "contrast": normal - normal.mean(axis=1, keepdims=True),
        "cuts": np.sort(rng.normal(0, 3, (n, 3))),
        "angle": rng.vonmises(3, 2, n),
        "untransformed": np.abs(rng.normal(0, 3, n)),
        "extreme": rng.beta(0.05, 0.05, n),
    }


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_constrained_draws_pass_though_some_underflow(constrained, dtype):
    model, draws = constrained
    assert np.mean(draws["extreme"] == 1) > 0.05
    result = score_draws(model, {name: x.astype(dtype) for name, x in draws.items()})
    assert assess_result(result).verdict == "pass"
    assert result.standard_errors["weights"].mean.shape == (4,)


@pytest.mark.parametrize(
    ("name", "change", "code"),
    [
        ("limit", -1.0, "outside_support"),
        ("weights", 0.05, "outside_support"),
        ("contrast", 0.5, "outside_support"),
        ("untransformed", -0.5, "zero_density"),
    ],
)
def test_draws_outside_the_support_fail(constrained, name, change, code):
    model, draws = constrained
    result = score_draws(model, draws | {name: draws[name] + change})
    assert assess_result(result).verdict == "fail"
    assert (code, name) in list_codes(result)


def test_var_names_selects_the_tests(constrained):
    model, draws = constrained
    biased = draws | {"untransformed": 1.3 * draws["untransformed"]}
    assert list_rejections(score_draws(model, biased))[0].variable == "untransformed"
    selected = score_draws(model, biased, var_names=["weights"])
    assert assess_result(selected).verdict == "pass"
    assert list(selected.standard_errors) == ["weights"]


def test_unusable_draws_are_reported(constrained):
    model, draws = constrained
    with pytest.raises(InputError, match=r"missing: \['limit'\]"):
        score_draws(model, {name: x for name, x in draws.items() if name != "limit"})
    with pytest.raises(InputError, match=r"draws of cuts have shape \(1, 2000, 2\)"):
        score_draws(model, draws | {"cuts": draws["cuts"][:, :2]})
    short = {name: x[:50] for name, x in draws.items()}
    assert list_codes(score_draws(model, short)) == [("too_few_draws", None)]
    rounded = draws | {"untransformed": np.ceil(draws["untransformed"])}
    assert list_codes(score_draws(model, rounded)) == [("coarse_rounding", "untransformed")]


def test_a_funnel_in_122_dimensions_passes_only_with_its_neck():
    with pm.Model() as model:
        pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 2), shape=120)
    rng = np.random.default_rng(1)
    mu, tau = rng.normal(0, 5, DRAW_COUNT), np.abs(rng.normal(0, 2, DRAW_COUNT))
    theta = rng.normal(mu[:, None], tau[:, None], (DRAW_COUNT, 120))
    draws = {"mu": mu, "tau": tau, "theta": theta}
    assert assess_result(score_draws(model, draws)).verdict == "pass"

    is_kept = tau > scipy.stats.halfnorm(scale=2).ppf(0.08)
    result = score_draws(model, {name: x[is_kept] for name, x in draws.items()})
    assert ("unvisited_funnel", "tau") in list_codes(result)
    (rejection,) = (one for one in list_rejections(result) if one.family == "funnel")
    assert rejection.direction == "missing its smallest values"
    assert rejection.effect_size == pytest.approx(0.08, abs=0.015)


@pytest.mark.filterwarnings("ignore:The `pymc.dims` module is experimental")
def test_a_funnel_with_named_dimensions():
    import pymc.dims as pmd

    with pm.Model(coords={"group": range(4)}) as model:
        pmd.Normal("effect", 7, pmd.HalfNormal("scale", 2), dims="group")
    rng = np.random.default_rng(6)
    scale = np.abs(rng.normal(0, 2, 2 * DRAW_COUNT))
    draws = {"scale": scale, "effect": rng.normal(7, scale[:, None], (len(scale), 4))}
    assert assess_result(score_draws(model, draws)).verdict == "pass"
    truncated = score_draws(model, {name: x[scale > 0.2] for name, x in draws.items()})
    assert ("unvisited_funnel", "scale") in list_codes(truncated)


def test_a_noncentered_model_with_strong_data_passes_only_with_its_upper_tail():
    y, noise = np.array([-3.1, 0.4, 2.2, 5.0, -1.7, 0.9]), 0.1
    with pm.Model() as model:
        effects = pt.exp(pm.Normal("log_scale", 1, 2)) * pm.Normal("z", shape=6)
        pm.Normal("y", effects, noise, observed=y)
    grid, rng = np.linspace(-1, 5, 60_000), np.random.default_rng(8)
    likelihood = scipy.stats.norm.pdf(y, 0, np.hypot(np.exp(grid), noise)[:, None]).prod(axis=1)
    weights = likelihood * scipy.stats.norm.pdf(grid, 1, 2)
    log_scale = rng.choice(grid, DRAW_COUNT, p=weights / weights.sum())
    scale = np.exp(log_scale)[:, None]
    sd = np.hypot(scale, noise)
    draws = {"log_scale": log_scale, "z": rng.normal(scale * y / sd**2, noise / sd)}
    assert assess_result(score_draws(model, draws)).verdict == "pass"
    is_kept = log_scale < np.quantile(log_scale, 0.93)
    truncated = score_draws(model, {name: x[is_kept] for name, x in draws.items()})
    assert ("unvisited_funnel", "log_scale") in list_codes(truncated)


def test_two_modes_in_110_dimensions_pass_only_with_their_weights():
    rng = np.random.default_rng(2)
    first, second = rng.normal(3, 1, (2, 110))
    with pm.Model() as model:
        x = pm.Flat("x", shape=110)
        main = np.log(0.8) + pm.logp(pm.Normal.dist(first, 0.5), x).sum()
        other = np.log(0.2) + pm.logp(pm.Normal.dist(second, 0.6), x).sum()
        pm.Potential("mixture", pt.logaddexp(main, other))

    def run_with_weight(weight):
        z, is_second = rng.normal(size=(DRAW_COUNT, 110)), rng.random((DRAW_COUNT, 1)) < weight
        return score_draws(model, {"x": np.where(is_second, second + 0.6 * z, first + 0.5 * z)})

    assert assess_result(run_with_weight(0.2)).verdict == "pass"
    (reason,) = run_with_weight(0).reasons
    assert reason.code == "unvisited_mode"
    assert "about 20%" in reason.message
    (rejection,) = (one for one in list_rejections(run_with_weight(0.35)) if one.family == "mode")
    assert rejection.effect_size == pytest.approx(0.15, abs=0.04)


def test_an_unvisited_labelling_of_a_mixture_forbids_a_pass():
    rng = np.random.default_rng(3)
    groups = rng.normal([[-4], [9]], 0.5, (2, 20))
    with pm.Model() as model:
        means = pm.Normal("means", 0, 10, shape=2)
        pm.NormalMixture("y", [0.5, 0.5], means, 0.5, observed=groups.ravel())
    precision = 20 / 0.25 + 1 / 100
    draws = rng.normal(groups.sum(axis=1) / 0.25 / precision, precision**-0.5, (DRAW_COUNT, 2))
    result = score_draws(model, {"means": draws})
    assert list_codes(result) == [("unvisited_mode", "means")]
    assert assess_result(result).verdict == "inconclusive"
    assert (
        assess_result(score_draws(model, {"means": rng.permuted(draws, axis=1)})).verdict == "pass"
    )


def test_discrete_variables_follow_their_conditionals():
    probabilities, centers = [0.2, 0.5, 0.29, 0.01], np.array([0, 1, 3.0, 2])
    with pm.Model() as model:
        pm.Poisson("count", pm.Gamma("rate", 200, 1))
        label = pm.Categorical("label", probabilities, shape=25)
        pm.Normal("x", pt.as_tensor(centers)[label], 0.8)
    rng = np.random.default_rng(4)
    rate, label = rng.gamma(200, 1, DRAW_COUNT), rng.choice(4, (DRAW_COUNT, 25), p=probabilities)
    x = rng.normal(centers[label], 0.8)
    draws = {"rate": rate, "count": rng.poisson(rate), "label": label, "x": x}
    assert not list_rejections(score_draws(model, draws))

    stuck = np.where(np.arange(25) == 6, 1, label)
    changes = {"count": draws["count"] + 5, "label": stuck, "x": rng.normal(centers[stuck], 0.8)}
    rejections = [
        one
        for one in list_rejections(score_draws(model, draws | changes))
        if one.family == "discrete"
    ]
    assert {(one.variable, one.element) for one in rejections} - {("label", -1)} == {
        ("count", 0),
        ("label", 6),
    }


class BlackBox(Op):
    """The log density of N(0, 2²), with no gradient."""

    itypes, otypes = [pt.dvector], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array(-(inputs[0] ** 2).sum() / 8)


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_a_model_without_a_gradient_is_tested_by_finite_differences():
    with pm.Model() as model:
        pm.Potential("density", BlackBox()(pm.Flat("x", shape=2)))
    x = np.random.default_rng(5).normal(0, 2, (DRAW_COUNT, 2))
    assert assess_result(score_draws(model, {"x": x})).verdict == "pass"
    worst = list_rejections(score_draws(model, {"x": x * [1, 0.8]}))[0]
    assert (worst.element, worst.direction) == (1, "too narrow")


class WrongGradient(BlackBox):
    def pullback(self, inputs, outputs, cotangents):
        return [-cotangents[0] * inputs[0] / 4 * np.array([1, 1.5])]


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_a_wrong_gradient_forbids_a_pass_but_does_not_fail_correct_draws():
    with pm.Model() as model:
        pm.Potential("density", WrongGradient()(pm.Flat("x", shape=2)))
    result = score_draws(model, {"x": np.random.default_rng(7).normal(0, 2, (DRAW_COUNT, 2))})
    assert list_codes(result) == [("wrong_gradient", "x")]
    assert assess_result(result).verdict == "inconclusive"


def test_constrained_elements_are_blamed_in_their_own_terms(constrained):
    model, draws = constrained
    cuts = draws["cuts"].copy()
    cuts[:, 1] += 0.4 * (cuts[:, 2] - cuts[:, 1])
    weights = np.random.default_rng(9).dirichlet([2, 3, 0.7, 7], DRAW_COUNT)
    changes = {"cuts": cuts, "weights": weights, "contrast": draws["contrast"] + [-0.2, -0.2, 0.4]}
    means = [x for x in list_rejections(score_draws(model, draws | changes)) if x.family == "mean"]
    blamed = {(one.variable, one.element): one.direction for one in means}
    assert blamed["weights", 3] == blamed["contrast", 2] == "too high"
    assert blamed["cuts", 2] == "too low relative to the previous element"


@pytest.fixture(scope="module")
def two_modes():
    with pm.Model() as model:
        pm.NormalMixture("x", pm.Data("weights", [0.5, 0.5]), [2, 60], [1.5, 0.5])
        pm.Normal("other", 3, 2)
    return model


@pytest.mark.parametrize(
    ("weight", "visit_count", "is_biased"),
    [(1e-30, 60, True), (1e-30, 2, True), (0.03, 60, False), (0.001, 2, False)],
)
def test_draws_in_a_mode_of_negligible_mass_fail(two_modes, weight, visit_count, is_biased):
    pm.set_data({"weights": [1 - weight, weight]}, model=two_modes)
    rng = np.random.default_rng(10)
    x = rng.normal(2, 1.5, DRAW_COUNT)
    x[rng.choice(DRAW_COUNT, visit_count, replace=False)] = rng.normal(60, 0.5, visit_count)
    report = assess_result(score_draws(two_modes, {"x": x, "other": rng.normal(3, 2, DRAW_COUNT)}))
    assert (report.verdict == "fail") == is_biased
    assert " 0%" not in report.reason


def test_a_missed_mode_of_a_group_scale_forbids_a_pass():
    with pm.Model() as model:
        log_scale = pm.NormalMixture("log_scale", [0.7, 0.3], [-1, 4], 0.2)
        pm.Normal("effects", 3, pt.exp(log_scale), shape=6)
    rng = np.random.default_rng(15)
    log_scale = rng.normal(-1, 0.2, DRAW_COUNT)
    effects = rng.normal(3, np.exp(log_scale)[:, None], (DRAW_COUNT, 6))
    (reason,) = score_draws(model, {"log_scale": log_scale, "effects": effects}).reasons
    assert (reason.code, reason.variable) == ("unvisited_mode", "log_scale")
    assert reason.effect_size == pytest.approx(0.3, abs=0.02)


def test_a_change_point_passes_only_with_both_of_its_modes():
    y = np.repeat([0, 1, 0, 1.0], [20, 140, 140, 20])
    times, rng = np.arange(len(y)), np.random.default_rng(11)
    with pm.Model() as model:
        start = pm.DiscreteUniform("start", 0, len(y))
        pm.Normal("y", pt.switch(times < start, 0, 1), 0.5, observed=y)
    log_weights = [-2 * np.sum((y - (times >= k)) ** 2) for k in range(len(y) + 1)]
    draws = rng.choice(len(y) + 1, 2 * DRAW_COUNT, p=scipy.special.softmax(log_weights))
    assert assess_result(score_draws(model, {"start": draws})).verdict == "pass"
    (reason,) = score_draws(model, {"start": draws[draws < 160]}).reasons
    assert (reason.code, reason.variable) == ("unvisited_mode", "start")
    assert reason.effect_size == pytest.approx(0.5, abs=0.01)


def test_draws_that_rounding_puts_beyond_a_boundary_do_not_fail():
    with pm.Model() as model:
        x = pm.Normal("x", 100.5, 0.05, shape=2)
        pm.Potential("order", pt.switch(x[0] < x[1], 0, -np.inf))
        pm.Uniform("bounded", 200.0004, 200.1004)
    rng = np.random.default_rng(12)
    draws = {
        "x": np.sort(rng.normal(100.5, 0.05, (DRAW_COUNT, 2))).round(3),
        "bounded": rng.uniform(200.0004, 200.1004, DRAW_COUNT).round(3),
    }
    assert (np.diff(draws["x"]) == 0).any()
    assert draws["bounded"].min() < 200.0004
    assert assess_result(score_draws(model, draws)).verdict == "pass"
    for name, value, code in (
        ("x", [100.502, 100.5], "zero_density"),
        ("bounded", 199.999, "outside_support"),
    ):
        impossible = draws[name].copy()
        impossible[7] = value
        assert score_draws(model, draws | {name: impossible}).reasons[0].code == code


def test_an_indicator_that_is_stuck_with_its_continuous_variable_forbids_a_pass():
    centers, sds = np.array([0, 25, -40.0]), np.array([1, 3, 2.0])
    with pm.Model() as model:
        label = pm.Categorical("label", pm.Data("probabilities", [0.7, 0.3, 0]))
        pm.Normal("x", pt.as_tensor(centers)[label], pt.as_tensor(sds)[label], shape=3)
    x = np.random.default_rng(13).normal(size=(DRAW_COUNT, 3))
    draws = {"label": np.zeros(DRAW_COUNT, int), "x": x}
    (reason,) = score_draws(model, draws).reasons
    assert reason.code == "unvisited_mode"
    assert reason.effect_size == pytest.approx(0.3, abs=0.02)
    pm.set_data({"probabilities": [1 - 2e-6, 1e-6, 1e-6]}, model=model)
    assert assess_result(score_draws(model, draws)).verdict == "pass"


def test_a_noncentered_horseshoe_passes_only_with_its_effects_unbiased():
    y, rng = np.array([0.1, -0.5, 0.3, 1.0, -0.8, 0.2, 0, 6]), np.random.default_rng(14)
    with pm.Model() as model:
        effects = pm.HalfCauchy("local", 0.1, shape=len(y)) * pm.Normal("z", shape=len(y))
        pm.Normal("y", effects, 1, observed=y)
    grid = np.geomspace(1e-6, 1e5, 100_000)
    prior = grid * scipy.stats.halfcauchy.pdf(grid, scale=0.1)
    weights = prior * scipy.stats.norm.pdf(y[:, None], 0, np.hypot(grid, 1))
    local = np.stack([rng.choice(grid, 2 * DRAW_COUNT, p=row / row.sum()) for row in weights], 1)
    z = rng.normal(local * y / (1 + local**2), 1 / np.hypot(local, 1))
    assert assess_result(score_draws(model, {"local": local, "z": z})).verdict == "pass"
    z[:, 2] += 0.2
    worst = list_rejections(score_draws(model, {"local": local, "z": z}))[0]
    assert (worst.variable, worst.element, worst.direction) == ("z", 2, "too high")
