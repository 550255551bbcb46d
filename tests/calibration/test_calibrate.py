"""Each expected pass has a false positive rate of at most 1%, on a fixed seed."""

import json

import numpy as np
import pymc as pm
import pytest
from calibration.cases import (
    NOISE_SD,
    POINTS,
    PRIOR_MEAN,
    PRIOR_SD,
    conjugate,
    custom_normal,
    normal_mean,
    observed,
)

import truepost as tp
from truepost.core.draws import Chains

OPTIONS = {"simulations": 60, "seed": 1, "cores": 1, "draws": 100}


def get_failures(report):
    return {x.name: x.problem for x in report.quantities if x.problem}


def test_correct_model_passes_and_states_detectable_bias():
    squares = {"squares": lambda parameters, data: (data["y"][:2] - parameters["mu"]) ** 2}
    report = tp.calibrate(normal_mean(), quantities=squares, **OPTIONS)
    assert report.verdict == "pass"
    assert f"a bias of {report.detectable_bias:.2f} sd" in report.reason
    assert list(report.table.index) == ["mu", "log_likelihood", "squares[0]", "squares[1]"]
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["failed"] == 0


@pytest.mark.parametrize(
    ("bias", "problem"),
    [({"shift": 1}, "biased high"), ({"scale": 0.4}, "too narrow"), ({"scale": 2.5}, "too wide")],
)
def test_biased_sampler_fails_with_its_failure_type(bias, problem):
    report = tp.calibrate(normal_mean(), sampler=conjugate(**bias), **OPTIONS)
    assert report.verdict == "fail"
    assert f"The posterior of mu is {problem}" in report.reason


def test_log_likelihood_detects_posterior_equal_to_prior():
    def sample_prior(model, seed):
        return {"mu": np.random.default_rng(seed).normal(PRIOR_MEAN, PRIOR_SD, (2, 100))}

    report = tp.calibrate(normal_mean(), sampler=sample_prior, **OPTIONS | {"simulations": 100})
    assert get_failures(report)["log_likelihood"].startswith("biased low")


def test_density_that_ignores_data_has_data_dependent_ranks():
    report = tp.calibrate(custom_normal(logp_slope=0.0), **OPTIONS)
    assert get_failures(report) == {"mu": "out of step with the data"}


def test_constant_chains_fail():
    def sample_constant(model):
        return {"mu": np.full((2, 100), PRIOR_MEAN)}

    assert tp.calibrate(normal_mean(), sampler=sample_constant, **OPTIONS).verdict == "fail"


def test_custom_dist_fails_when_random_and_logp_disagree():
    assert tp.calibrate(custom_normal(), **OPTIONS).verdict == "pass"
    assert get_failures(tp.calibrate(custom_normal(logp_sd=1.2), **OPTIONS))["mu"].startswith(
        "too narrow"
    )


def test_failed_fits_are_counted_and_prevent_pass():
    data_means = []

    def sample_or_fail(model, seed):
        data_means.append(observed(model).mean())
        if data_means[-1] > 4:
            raise RuntimeError("too far")
        return {
            "mu": conjugate()(model, seed, 2, 100)["mu"] + (np.nan if data_means[-1] < -1 else 0)
        }

    report = tp.calibrate(normal_mean(), sampler=sample_or_fail, **OPTIONS)
    is_failed = (np.array(data_means) > 4) | (np.array(data_means) < -1)
    assert (report.verdict, report.failed) == ("inconclusive", is_failed.sum())
    assert np.array_equal(np.isnan(report.ranks).all(axis=1), is_failed)
    assert "RuntimeError: too far" in str(report)
    assert "NaN" in str(report)


def test_sampler_that_always_raises_gives_complete_report():
    report = tp.calibrate(normal_mean(), sampler=lambda model: 1 / 0, simulations=5)
    assert (report.verdict, report.failed, len(report.table)) == ("inconclusive", 5, 0)
    assert "ZeroDivisionError" in report._repr_html_()
    assert report.to_dict()["detectable_bias"] is None


@pytest.mark.parametrize(("divergence_rate", "is_excessive"), [(0.01, False), (0.03, True)])
def test_divergent_fits_are_counted_and_excess_prevents_pass(divergence_rate, is_excessive):
    def sample_divergent(model, seed):
        diverging = np.tile(np.arange(100) < 100 * divergence_rate, (2, 1))
        return Chains(conjugate()(model, seed, 2, 100), {"diverging": diverging})

    report = tp.calibrate(normal_mean(), sampler=sample_divergent, **OPTIONS | {"simulations": 5})
    assert report.divergent == 5
    assert report.reason.startswith("5 of 5 fits diverged" if is_excessive else "Too few")


def test_divergences_at_hard_boundary_do_not_prevent_pass():
    with pm.Model() as model:
        mu = pm.Uniform("mu", -20, 30)
        pm.Uniform("y", mu - 4, mu + 4, observed=np.zeros(2))

    def sample_with_divergences(model, seed):
        y = observed(model)
        low, high = max(y.max() - 4, -20), min(y.min() + 4, 30)
        draws = np.random.default_rng(seed).uniform(low, high, (2, 100))
        return Chains({"mu": draws}, {"diverging": np.tile(np.arange(100) < 20, (2, 1))})

    report = tp.calibrate(model, sampler=sample_with_divergences, **OPTIONS | {"simulations": 5})
    assert report.divergent == 5 and report.reason.startswith("Too few")


def test_low_ess_lengthens_chains_or_prevents_pass():
    def sample_autocorrelated(model, seed, draws):
        return {"mu": conjugate()(model, seed, 2, draws // 20)["mu"].repeat(20, axis=1)}

    lengthened = tp.calibrate(normal_mean(), sampler=sample_autocorrelated, **OPTIONS)
    assert (lengthened.verdict, lengthened.unmixed) == ("pass", 0)
    short = tp.calibrate(
        normal_mean(), sampler=lambda m, seed: sample_autocorrelated(m, seed, 100), **OPTIONS
    )
    assert short.verdict == "inconclusive"
    assert short.unmixed > 50


def test_few_simulations_are_inconclusive():
    report = tp.calibrate(normal_mean(), sampler=conjugate(), **OPTIONS | {"simulations": 15})
    assert report.verdict == "inconclusive"


def test_model_is_not_modified():
    with pm.Model() as model:
        mu = pm.Normal("mu", PRIOR_MEAN, PRIOR_SD, initval=0.5)
        pm.Potential("constant", pm.math.constant(2.0))
        pm.Normal("y", mu, NOISE_SD, observed=pm.Data("y_data", np.zeros(POINTS)))
    assert tp.calibrate(model, sampler=conjugate(), **OPTIONS).verdict == "pass"
    assert not observed(model).any()


def test_data_that_exclude_default_initial_point_are_fitted():
    with pm.Model() as model:
        center = pm.Normal("center", 0, 50)
        pm.Uniform("y", center - 4, center + 4, observed=np.zeros(2))
    assert tp.calibrate(model, **OPTIONS | {"simulations": 4, "tune": 50}).failed == 0


def build_flat_prior_model():
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pm.Potential("prior", pm.logp(pm.Normal.dist(PRIOR_MEAN, PRIOR_SD), mu))
        pm.Normal("y", mu, NOISE_SD, observed=np.zeros(POINTS))
    return model


@pytest.mark.parametrize(("mean", "verdict"), [(PRIOR_MEAN, "pass"), (7, "fail")])
def test_simulator_replaces_prior_predictive(mean, verdict):
    def simulate(rng):
        mu = rng.normal(mean, PRIOR_SD)
        return {"mu": mu, "y": rng.normal(mu, NOISE_SD, POINTS)}

    report = tp.calibrate(
        build_flat_prior_model(), simulator=simulate, sampler=conjugate(), **OPTIONS
    )
    assert report.verdict == verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulations": 0}, "simulations"),
        ({"alpha": 1.5}, "alpha"),
        ({"draws": -1}, "draws"),
        ({"quantities": [len]}, "dict from names"),
        ({"quantities": {"mu": max}, "sampler": conjugate()}, "another name"),
        ({"quantities": {"q": 3}}, r"quantities\['q'\] must be callable, got 3"),
        ({"executor": 4}, "Executor"),
        ({"simulator": lambda rng: {"mu": 0.0}}, "also return y"),
        ({"simulator": lambda rng: {"mu": 0.0, "y": np.zeros(3)}}, r"y has shape \(6,\)"),
        ({"sampler": lambda model: {"nu": np.zeros((2, 50))}}, "no draws of mu"),
        ({"sampler": lambda model: {"mu": np.zeros((2, 50, 3))}}, "shape"),
    ],
)
def test_invalid_argument_raises_input_error(options, message):
    with pytest.raises(tp.InputError, match=message):
        tp.calibrate(normal_mean(), **options)


def test_quantity_names_are_escaped():
    quantities = {"<script>\x1b[2J": lambda parameters, data: parameters["mu"]}
    report = tp.calibrate(normal_mean(), sampler=conjugate(), quantities=quantities, simulations=3)
    assert "<script>" not in report._repr_html_()
    assert "\x1b" not in str(report)
