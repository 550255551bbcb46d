"""`check` from end to end. The nominal false positive rate of each check is 1e-4."""

import subprocess
import sys
import traceback
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from verdict.synthetic import autoregressive

import truepost as tp
from truepost import comparison
from truepost.analytic import Empirical
from truepost.core.draws import Chains

Y = np.array([2.9, 4.4, 1.7, 3.8, 5.1])
PRECISION = 1 / 2.5**2 + len(Y) / 1.5**2
TRUTH = stats.norm((0.7 / 2.5**2 + Y.sum() / 1.5**2) / PRECISION, PRECISION**-0.5)


def build_normal_model(noise_sd=1.5):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0.7, 2.5), noise_sd, observed=Y)
    return model


def create_shifted_sampler(shifts):
    """A sampler of the true posterior, moved by the next of the shifts on each call."""
    lengths = []

    def sampler(model, seed, draws, chains):
        lengths.append(draws)
        return {"mu": TRUTH.rvs((chains, draws), random_state=seed) + shifts[len(lengths) - 1]}

    return sampler, lengths


def test_a_pymc_model_passes_and_is_reproducible():
    report = tp.check(build_normal_model(), seed=1)
    assert (report.verdict, report.method) == ("pass", "closed form")
    assert report.reference.mean("mu") == pytest.approx(TRUTH.mean())
    assert report.draws.posterior["mu"].shape == (4, 1000)
    assert tp.check(build_normal_model(), seed=1).to_dict() == report.to_dict()


def test_a_generated_seed_is_recorded():
    report = tp.check(build_normal_model())
    assert tp.check(build_normal_model(), seed=report.seed).to_dict() == report.to_dict()


def test_a_variance_typed_as_an_sd_fails_against_the_users_reference():
    assert tp.check(build_normal_model(), reference={"mu": TRUTH}, seed=1).verdict == "pass"
    report = tp.check(build_normal_model(noise_sd=1.5**2), reference={"mu": TRUTH}, seed=1)
    assert report.verdict == "fail"
    assert "too wide" in report.reason
    assert any("fresh, longer chains" in note for note in report.notes)


@pytest.mark.parametrize("jacobian", [True, False])
def test_a_missing_jacobian_fails(jacobian):
    with pm.Model() as model:
        log_rate = pm.Flat("log_rate")
        rate = pm.Deterministic("rate", pm.math.exp(log_rate))
        pm.Potential("prior", pm.logp(pm.Gamma.dist(3, 2), rate) + np.float64(jacobian) * log_rate)
    report = tp.check(model, reference={"rate": stats.gamma(3, scale=0.5)}, seed=1)
    assert report.verdict == ("pass" if jacobian else "fail")


@pytest.mark.parametrize(
    ("shifts", "verdict", "lengths"),
    [
        ([0.0], "pass", [1000]),
        ([0.2, 0.0], "pass", [1000, 4000]),
        ([0.2, 0.2], "fail", [1000, 4000]),
    ],
)
def test_only_a_suspicious_run_is_repeated_and_the_second_decides(shifts, verdict, lengths):
    sampler, actual_lengths = create_shifted_sampler(shifts)
    assert tp.check(build_normal_model(), sampler=sampler, alpha=1e-4, seed=1).verdict == verdict
    assert actual_lengths == lengths


@pytest.mark.parametrize(("rho", "longer"), [(0.96, True), (0.9999, False)])
def test_slow_chains_get_a_longer_second_run_unless_they_are_stuck(rho, longer):
    lengths = []

    def sample_slowly(model, seed, draws):
        lengths.append(draws)
        return {"mu": TRUTH.mean() + TRUTH.std() * autoregressive(seed, rho, draws=draws)}

    report = tp.check(build_normal_model(), sampler=sample_slowly, alpha=1e-4, seed=1)
    assert (lengths[1] > 4000, report.verdict == "pass") == (longer, longer)


def test_an_improper_posterior_is_inconclusive_and_says_why():
    with pm.Model() as model:
        pm.Flat("mu")
    report = tp.check(model, sampler=create_shifted_sampler([0.0])[0], seed=1)
    assert report.verdict == "inconclusive"
    assert "improper" in report.reason
    assert report.quantities[0].r_hat < 1.01


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (("beta-bernoulli",), {}, "got str"),
        ((tp.models.Gaussian,), {}, "Call it"),
        ((build_normal_model(), Y), {}, "its own data"),
        ((build_normal_model(),), {"alpha": 5}, "alpha"),
        ((build_normal_model(),), {"reference": {"mu": 3.0}}, "mu"),
        ((build_normal_model(),), {"sampler": "nuts"}, "sampler"),
    ],
)
def test_bad_arguments_are_named(arguments, options, cause):
    with pytest.raises(tp.InputError, match=cause):
        tp.check(*arguments, **options)


def test_closed_forms_and_compare_do_not_import_pymc():
    script = (
        "import sys, numpy as np, truepost as tp\n"
        "draws = {'theta': np.random.default_rng(1).beta(3, 2, (4, 500))}\n"
        "tp.compare(draws, tp.models.BetaBernoulli().posterior([1]))\n"
        "assert not {'pymc', 'pytensor'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("options", [{"drawz": 10}, {"draws": 0}, {"target_accept": 2}])
@pytest.mark.parametrize("sampler", [None, lambda model, **kwargs: pytest.fail("sampled")])
def test_a_bad_option_is_rejected_before_any_work(monkeypatch, options, sampler):
    monkeypatch.setattr("truepost.comparison.solve_problem", lambda *_: pytest.fail("derived"))
    with pytest.raises(tp.InputError, match=next(iter(options))):
        tp.check(build_normal_model(), sampler=sampler, **options)


def test_a_sampler_receives_options_in_kwargs_despite_unresolved_annotations():
    received = {}

    def sampler(model: OnlyForTypeCheckers, **kwargs):  # noqa: F821
        received.update(kwargs)
        return {"mu": TRUTH.rvs((kwargs["chains"], kwargs["draws"]), random_state=kwargs["seed"])}

    assert (
        tp.check(build_normal_model(), sampler=sampler, draws=700, tune=50, seed=1).verdict
        == "pass"
    )
    assert received.keys() == {"seed", "draws", "chains", "tune"}


@pytest.mark.parametrize("shuffle", [False, True])
def test_repeated_draws_do_not_clear_a_failure(shuffle):
    noise = np.random.default_rng(1).standard_normal((4, 1000))
    draws = TRUTH.mean() + TRUTH.std() * (noise - noise.mean() + 0.06)
    assert 1e-4 < tp.compare({"mu": draws}, {"mu": TRUTH}).p_value < 0.01

    def sampler(model, seed):
        return {"mu": np.random.default_rng(seed).permuted(draws, axis=1) if shuffle else draws}

    report = tp.check(build_normal_model(), sampler=sampler, seed=1)
    assert report.verdict == "inconclusive" and "repeated draws" in report.reason


def test_an_impossible_draw_is_not_cleared_by_a_second_run():
    sampler, lengths = create_shifted_sampler([np.pad([[1e3]], [(0, 3), (0, 999)]), 0.0])
    assert tp.check(build_normal_model(), sampler=sampler, seed=1).verdict == "fail"
    assert lengths == [1000]


def test_an_omitted_free_variable_is_inconclusive():
    with build_normal_model() as model:
        pm.HalfNormal("scale", 3)
    report = tp.check(model, sampler=create_shifted_sampler([0.0])[0], seed=1)
    assert report.verdict == "inconclusive" and "omit the free variable scale" in report.reason


def test_an_unexpected_error_in_the_derivation_falls_back_to_the_score_test(monkeypatch):
    monkeypatch.setattr("truepost.derive.find_posterior", lambda model, seed, **_: 1 / 0)
    report = tp.check(build_normal_model(), sampler=create_shifted_sampler([0.0])[0], seed=1)
    assert (report.verdict, report.method) == ("pass", "score test")
    assert any("ZeroDivisionError" in note for note in report.notes)


def test_the_model_rejects_a_draw_that_a_reference_sample_cannot():
    with pm.Model() as model:
        pm.Gamma("rate", 6, 2)
    distribution = stats.gamma(6, scale=0.5)
    reference = tp.Posterior({"rate": Empirical(distribution.rvs(5000, random_state=1))}, None)
    draws = distribution.rvs((4, 1000), random_state=2)
    for value, verdict in ((0.05, "pass"), (-0.05, "fail")):
        draws[2, 7] = value
        assert tp.compare({"rate": draws}, model, reference=reference).verdict == verdict


def test_divergences_at_a_hard_boundary_pass():
    with pm.Model() as model:
        middle = pm.Normal("middle", 0, 10)
        pm.Uniform("y", middle - 4, middle + 4, observed=[1.2, 3.1, -2.2])
    report = tp.check(model, seed=1)
    assert report.verdict == "pass" and report.divergences > 1000
    assert tp.compare(report.draws, tp.exact(model), 1e-4).verdict == "pass"


@pytest.mark.parametrize(
    ("bound", "log_variance_sd", "verdict"),
    [(-1, 0.3, "pass"), (-30, 0.3, "inconclusive"), (-1, 3, "inconclusive")],
)
def test_a_boundary_excuses_divergences_unless_distant_or_in_a_funnel(
    bound, log_variance_sd, verdict
):
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, log_variance_sd) / 2))
        pm.Potential("bound", pm.math.switch(pm.Normal("w") > bound, 0, -np.inf))
    rng = np.random.default_rng(1)
    v = rng.normal(0, log_variance_sd, (4, 1000))
    w = stats.truncnorm(bound, np.inf).rvs(v.shape, random_state=rng)
    values = {"v": v, "x": rng.normal(0, np.exp(v / 2)), "w": w}
    chains = Chains(values, {"diverging": rng.random(v.shape) < 0.3})
    assert (
        tp.compare(chains, model, reference={"v": stats.norm(0, log_variance_sd)}).verdict
        == verdict
    )


def test_a_funnel_does_not_pass():
    with pm.Model() as model:
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3) / 2))
    for seed in range(3):
        assert tp.check(model, reference={"v": stats.norm(0, 3)}, seed=seed).verdict != "pass"


def test_the_reference_is_found_while_the_chains_run(monkeypatch):
    """With `cores`, it is found first. The report is the same, and an interrupt propagates."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 1, 3), 2, observed=[0.4, 2.9, 1.7])
    callers, solve_problem = [], comparison.solve_problem

    def record_callers(*arguments):
        callers.append({frame.name for frame in traceback.extract_stack()})
        return solve_problem(*arguments)

    monkeypatch.setattr(comparison, "solve_problem", record_callers)
    concurrent, serial = tp.check(model, seed=3), tp.check(model, seed=3, cores=1)
    assert ["run_nuts" in names for names in callers] == [True, False]
    assert concurrent.quantities == serial.quantities

    monkeypatch.setattr(comparison, "solve_problem", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        tp.check(model, seed=3, draws=200_000)


@pytest.mark.skipif(not find_spec("jax"), reason="ArviZ registers JAX only if it is installed")
def test_a_pareto_k_does_not_import_jax():
    code = (
        "import sys, numpy as np\n"
        "from truepost.numerics.importance.weighted_sample import estimate_pareto_k\n"
        "assert estimate_pareto_k(np.random.default_rng(1).uniform(size=500)) < 0.5\n"
        "assert 'jax._src' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
