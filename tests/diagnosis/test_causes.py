"""Findings from the draws. The NumPy Gibbs samplers here are correct, and mix as slowly as NUTS."""

import json

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import truepost as tp
from truepost.core.draws import Chains
from truepost.plots.reports import FIGURES

CHAIN_COUNT, DRAW_COUNT = 4, 1000
GROUP_MEANS = np.array([7.0, -4, 2, 11, -1, 5, 3, -6, 9, 0, 4, 1])
PRIOR_SHAPE, PRIOR_RATE = 0.6, 0.3

pytestmark = pytest.mark.usefixtures("forbid_skipped_analyses")


def list_findings(report):
    return [(finding.code, finding.variable) for finding in report.findings]


def draw_independently(model, seed=1, draw_count=DRAW_COUNT):
    draws = tp.exact(model).sample(CHAIN_COUNT * draw_count, seed)
    return {name: x.reshape(CHAIN_COUNT, draw_count, *x.shape[1:]) for name, x in draws.items()}


def run_gibbs(update, state):
    """Iterate `update` on a dict of arrays shaped (chain, ...), and drop 200 warm-up draws."""
    rng, states = np.random.default_rng(1), []
    for _ in range(200 + DRAW_COUNT):
        states.append(state := update(rng, **state))
    return {name: np.stack([x[name] for x in states[200:]], axis=1) for name in state}


def build_groups(scale_name, noise_sd):
    with pm.Model() as model:
        if scale_name == "precision":
            sd = pm.Gamma("precision", PRIOR_SHAPE, PRIOR_RATE) ** -0.5
        else:
            sd = pm.InverseGamma("variance", PRIOR_SHAPE, PRIOR_RATE) ** 0.5
        effect = pm.Normal("effect", 2, sd, shape=GROUP_MEANS.size)
        pm.Normal("y", effect, noise_sd, observed=GROUP_MEANS)
    return model


def sample_groups(noise_sd):
    def update(rng, effect, precision):
        total = precision[:, None] + noise_sd**-2
        effect = rng.normal(2 + (GROUP_MEANS - 2) / noise_sd**2 / total, total**-0.5)
        rate = PRIOR_RATE + ((effect - 2) ** 2).sum(axis=1) / 2
        return {"effect": effect, "precision": rng.gamma(PRIOR_SHAPE + 6, 1 / rate)}

    return run_gibbs(update, {"effect": None, "precision": np.ones(CHAIN_COUNT)})


@pytest.mark.parametrize(("name", "neck"), [("precision", "high"), ("variance", "low")])
def test_funnel_names_the_scale_its_effects_and_its_neck(name, neck):
    draws = sample_groups(noise_sd=6)
    draws = {"effect": draws["effect"], name: draws["precision"] ** (1 if neck == "high" else -1)}
    report = tp.compare(draws, build_groups(name, noise_sd=6))
    assert report.verdict != "pass" and list_findings(report) == [("funnel", name)]
    for phrase in ("scale of effect", f"{name} is {neck}", "non-centered", "tp.reparameterize"):
        assert phrase in report.findings[0].message


@pytest.mark.parametrize("bias", ["shifted effect", "shifted scale", "short run", "repeated draws"])
def test_no_funnel_without_its_symptoms(bias):
    model = build_groups("variance", noise_sd=6)
    draws = draw_independently(model)
    if bias == "shifted effect":
        draws["effect"][..., 3] += 2
    elif bias == "shifted scale":
        draws["variance"] += 0.3
    elif bias == "short run":
        draws = {name: x[:, :100] for name, x in draws.items()}
    else:
        draws = {name: np.repeat(x[:, :40], 25, axis=1) for name, x in draws.items()}
    report = tp.compare(draws, model)
    assert report.verdict != "pass" and report.findings == [] and report.cause_figure is None


def test_no_funnel_where_the_data_determine_the_effects():
    model = build_groups("variance", noise_sd=0.2)
    draws = draw_independently(model)
    diverging = draws["variance"] < np.quantile(draws["variance"], 0.03)
    report = tp.compare(Chains(draws, {"diverging": diverging}), model)
    assert report.findings == [] and "raise target_accept" in report.reason


def test_funnel_from_divergences_replaces_the_advice_on_target_accept(tmp_path, monkeypatch):
    for kind in ("density", "ecdf", "pairs", "trace"):
        monkeypatch.setitem(FIGURES, kind, lambda report: None)
    model = build_groups("variance", noise_sd=6)
    draws = draw_independently(model)
    diverging = draws["variance"] < np.quantile(draws["variance"], 0.03)
    report = tp.compare(Chains(draws, {"diverging": diverging}), model)
    assert list_findings(report) == [("funnel", "variance")]
    assert "diverged" in report.reason and "target_accept" not in str(report)

    page = report.save(tmp_path).read_text("utf-8")
    assert "sets the prior scale of effect" in page and (tmp_path / "cause.png").exists()
    loaded = tp.load(tmp_path)
    assert json.dumps(loaded.to_dict()) == json.dumps(report.to_dict())
    assert loaded.findings == report.findings
    axes = loaded.plot("cause").axes[0]
    assert axes.get_ylabel() == "log(variance)" and axes.collections
    (markers,) = (line for line in axes.lines if line.get_label() == "divergence")
    np.testing.assert_allclose(markers.get_ydata(), np.log(draws["variance"][diverging]))


def test_prior_in_a_potential_is_centered():
    with pm.Model() as model:
        sd, effect = pm.LogNormal("sd", 0.5, 1), pm.Flat("effect", shape=6)
        pm.Potential("prior", pm.logp(pm.Normal.dist(0, sd), effect))
    rng = np.random.default_rng(1)
    sds = rng.lognormal(0.5, 1, (4, 1000))
    draws = {"sd": sds, "effect": rng.normal(0, sds[..., None], (4, 1000, 6))}
    chains = Chains(draws, {"diverging": sds < 0.25})
    (finding,) = tp.compare(
        chains, model, reference={"sd": stats.lognorm(1, 0, np.e**0.5)}
    ).findings
    assert finding.variable == "sd" and "Use the non-centered form of effect" in finding.message


def test_clean_pass_runs_no_rule(monkeypatch):
    monkeypatch.setattr("truepost.draw_findings.diagnose_run", None)
    model = build_groups("variance", noise_sd=6)
    report = tp.compare(draw_independently(model), model, alpha=1e-4)
    assert report.verdict == "pass" and report.findings == []
    with pytest.raises(tp.InputError, match="no data for kind='cause'"):
        report.plot("cause")


def test_check_names_the_scale_of_neals_funnel():
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3) / 2), shape=9)
    assert list_findings(tp.check(model, seed=1)) == [("funnel", "v")]


def test_funnel_of_a_random_walk():
    y = np.random.default_rng(1).normal(3, 2, 30)
    differences = np.diff(np.eye(30), axis=0)

    def update(rng, level, precision):
        matrix = precision[:, None, None] * (differences.T @ differences) + np.eye(30) / 4
        matrix[:, 0, 0] += 1 / 25
        noise = np.linalg.cholesky(matrix) @ rng.normal(size=(CHAIN_COUNT, 30, 1))
        level = np.linalg.solve(matrix, y[:, None] / 4 + noise)[..., 0]
        rate = 0.02 + (np.diff(level) ** 2).sum(axis=1) / 2
        return {"level": level, "precision": rng.gamma(1 + 29 / 2, 1 / rate)}

    with pm.Model() as model:
        sd, initial = pm.Gamma("precision", 1, 0.02) ** -0.5, pm.Normal.dist(0, 5)
        level = pm.GaussianRandomWalk("level", sigma=sd, init_dist=initial, shape=30)
        pm.Normal("y", level, 2, observed=y)
    draws = run_gibbs(update, {"level": None, "precision": np.ones(CHAIN_COUNT)})
    assert list_findings(tp.compare(draws, model)) == [("funnel", "precision")]


def test_non_centered_funnel_under_informative_data():
    def update(rng, z, tau):
        total = 1 + (tau[:, None] / 0.4) ** 2
        z = rng.normal(tau[:, None] * GROUP_MEANS / 0.4**2 / total, total**-0.5)
        total = 1 / 8**2 + (z**2).sum(axis=1) / 0.4**2
        return {"z": z, "tau": rng.normal(z @ GROUP_MEANS / 0.4**2 / total, total**-0.5)}

    with pm.Model() as model:
        effect = pm.HalfNormal("tau", 8) * pm.Normal("z", shape=GROUP_MEANS.size)
        pm.Normal("y", effect, 0.4, observed=GROUP_MEANS)
    report = tp.compare(run_gibbs(update, {"z": None, "tau": np.full(CHAIN_COUNT, 5.0)}), model)
    assert list_findings(report) == [("funnel", "tau")]
    assert "Use the centered form in place of z" in report.findings[0].message


def test_ridge_between_an_intercept_and_the_mean_of_a_vector():
    def update(rng, intercept, effect, other):
        total = 1 / 3**2 + 1 / 0.3**2
        effect = rng.normal((GROUP_MEANS - intercept[:, None]) / 0.3**2 / total, total**-0.5)
        total = 1 / 20**2 + GROUP_MEANS.size / 0.3**2
        intercept = rng.normal((GROUP_MEANS - effect).sum(axis=1) / 0.3**2 / total, total**-0.5)
        return {"intercept": intercept, "effect": effect, "other": rng.normal(1, 2, CHAIN_COUNT)}

    with pm.Model() as model:
        pm.Normal("other", 1, 2)
        mean = pm.Normal("effect", 0, 3, shape=GROUP_MEANS.size) + pm.Normal("intercept", 0, 20)
        pm.Normal("y", mean, 0.3, observed=GROUP_MEANS)
    state = {"intercept": np.full(CHAIN_COUNT, 2.5), "effect": None, "other": None}
    report = tp.compare(run_gibbs(update, state), model)
    (finding,) = (x for x in report.findings if x not in tp.lint(model))
    assert (finding.code, finding.variable) == ("ridge", "intercept")
    assert "between intercept and the mean of effect:" in finding.message

    # A sampler that is as slow across the ridge as along it is not slowed by the ridge.
    draws = draw_independently(model, draw_count=40)
    report = tp.compare({name: np.repeat(x, 25, axis=1) for name, x in draws.items()}, model)
    assert report.verdict != "pass" and report.findings == tp.lint(model)


@pytest.fixture(scope="module")
def bimodal_model():
    """rate is near 2 or 8, with the masses 0.61 and 0.39 that the prior's density gives them."""
    with pm.Model() as model:
        rate = pm.Exponential("rate", 0.075)
        pm.Normal("y", (rate - 5) ** 2, 0.5, observed=9)
    return model


@pytest.mark.parametrize("has_reference", [True, False])
def test_missed_mode_is_located(bimodal_model, has_reference, request):
    draws = draw_independently(bimodal_model, draw_count=3000)["rate"]
    if not has_reference:
        request.getfixturevalue("force_score_test")
    report = tp.compare({"rate": draws[draws < 5][:4000].reshape(4, -1)}, bimodal_model)
    assert list_findings(report) == [("missed-mode", "rate")]
    words = report.findings[0].message.replace(",", "").split()
    assert float(words[words.index("=") + 1]) == pytest.approx(8, abs=0.05)
    assert float(words[words.index("about") + 1][:-1]) == pytest.approx(39, abs=3)
    assert np.exp(report.cause_figure.y.marked) == pytest.approx([8], abs=0.05)
    assert report.plot("cause").axes


def test_chains_in_different_modes(bimodal_model):
    draws = draw_independently(bimodal_model, draw_count=3000)["rate"]
    chains = np.r_[draws[draws > 5][:1000], draws[draws < 5][:3000]].reshape(4, -1)
    (finding,) = tp.compare({"rate": chains}, bimodal_model).findings
    assert finding.code == "missed-mode"
    assert "in chains 1, 2, 3" in finding.message and "in chain 0" in finding.message


def test_shifted_chain_is_no_missed_mode():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 5), 2, observed=[1.0, 4.0])
    draws = draw_independently(model)
    draws["mu"][0] += 20
    report = tp.compare(draws, model)
    assert report.verdict == "fail" and report.findings == []


def test_slow_change_point():
    counts = np.random.default_rng(2).poisson(np.where(np.arange(80) < 30, 2.4, 1.6))
    terms = stats.poisson.logpmf(counts, 2.4) - stats.poisson.logpmf(counts, 1.6)
    log_mass = np.r_[0, np.cumsum(terms)[:-1], -np.inf]

    def update(rng, change):
        proposal = change + rng.choice([-1, 1], CHAIN_COUNT)
        is_accepted = np.log(rng.random(CHAIN_COUNT)) < log_mass[proposal] - log_mass[change]
        return {"change": np.where(is_accepted, proposal, change)}

    with pm.Model() as model:
        is_early = np.arange(80) < pm.DiscreteUniform("change", 0, 79)
        pm.Poisson("y", pm.math.switch(is_early, 2.4, 1.6), observed=counts)
    report = tp.compare(run_gibbs(update, {"change": np.full(CHAIN_COUNT, 30)}), model)
    assert ("discrete-mixing", "change") in list_findings(report)
    assert "tp.reparameterize" in report.findings[-1].message and report.plot("cause").axes

    draws = draw_independently(model)
    report = tp.compare({"change": np.minimum(draws["change"] + 5, 79)}, model)
    assert report.verdict == "fail" and report.findings == []


def test_hard_boundary_names_the_factor_and_the_bounded_variables():
    with pm.Model() as model:
        pm.Normal("other", 1, 2)
        low, high = pm.Normal("low", 0, 2), pm.Normal("high", 0.5, 3)
        pm.Potential("order", pm.math.switch(low < high, 0, -np.inf))
    samples = np.random.default_rng(1).normal([1, 0, 0.5], [2, 2, 3], (10_000, 3))
    samples = samples[samples[:, 1] < samples[:, 2]][:4000].reshape(4, 1000, 3)
    draws = dict(zip(("other", "low", "high"), np.moveaxis(samples, 2, 0), strict=True))
    diverging = np.random.default_rng(2).random((4, 1000)) < 0.3
    report = tp.compare(Chains(draws, {"diverging": diverging}), model, alpha=1e-4)
    (finding,) = report.findings
    assert report.verdict == "pass" and finding.code == "hard-boundary"
    assert "density of order is -inf" in finding.message
    figure = report.cause_figure
    marked = {axis.label: axis.marked for axis in (figure.x, figure.y)}
    assert (marked["low"] > marked["high"]).all() and report.plot("cause").axes


def test_labels_that_move_often_but_whose_count_mixes_slowly():
    label_count = 40

    def update(rng, weight, labels):
        labels = rng.binomial(1, weight[:, None], (CHAIN_COUNT, label_count))
        total = labels.sum(axis=1)
        return {"weight": rng.beta(3 + total, 4 + label_count - total), "labels": labels}

    with pm.Model() as model:
        pm.Bernoulli("labels", pm.Beta("weight", 3, 4), shape=label_count)
    start = {"weight": np.full(CHAIN_COUNT, 0.4), "labels": np.zeros((CHAIN_COUNT, label_count))}
    report = tp.compare(run_gibbs(update, start), model)
    assert list_findings(report) == [("discrete-mixing", "labels")]
    assert "sum(labels)" in report.findings[0].message
