"""Means are held to 5 Monte Carlo errors, so a correct sampler fails once in a million."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from arviz_stats.base import array_stats
from pytensor.graph.op import Op
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import truepost as tp
from truepost.compilation import LogDensity
from truepost.core.threads import limit_blas_threads
from truepost.errors import InputError, SamplingError
from truepost.sampling import Sampler

Y = np.array([2.9, 4.4, 1.7, 3.8, 5.1])


def build_normal_mean(y=Y, prior_sd=2.5, **options):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0.7, prior_sd, **options)
        pm.Normal("y", mu, 1.5, observed=y)
    return model


def compute_posterior_mean(y=Y, prior_sd=2.5):
    return (0.7 / prior_sd**2 + y.sum() / 1.5**2) / (1 / prior_sd**2 + len(y) / 1.5**2)


def has_mean(draws, mean):
    return abs(draws.mean() - mean) < 5 * array_stats.mcse(draws)


def test_draws_match_posterior_mean_and_reject_another():
    draws = tp.sample(build_normal_mean(), seed=1).posterior["mu"].to_numpy()
    assert draws.shape == (4, 1000)
    assert has_mean(draws, compute_posterior_mean())
    assert not has_mean(draws, compute_posterior_mean(prior_sd=2.5**0.5))


def test_seed_gives_same_draws_on_any_core_count():
    one, two, other = (
        Sampler(build_normal_mean()).run(seed=seed, cores=cores).values["mu"]
        for seed, cores in [(3, 1), (3, 2), (4, 2)]
    )
    assert np.array_equal(one, two)
    assert not np.array_equal(one, other)
    assert not np.array_equal(one[0], one[1])


def test_observed_values_are_replaced_for_one_run_only():
    sampler = Sampler(build_normal_mean(initval=0.3))
    swapped = sampler.run(seed=1, observed={"y": Y - 9})
    assert has_mean(swapped.values["mu"], compute_posterior_mean(Y - 9))
    assert has_mean(sampler.run(seed=1).values["mu"], compute_posterior_mean())
    with pytest.raises(InputError, match="shape"):
        sampler.run(observed={"y": Y[:3]})


def test_log_likelihood_matches_scipy():
    mu = np.array([-1.2, 3.4])
    actual = (
        LogDensity(build_normal_mean())
        .replace_observed({"y": 2 * Y})
        .compute_log_likelihood({"mu": mu})
    )
    np.testing.assert_allclose(actual, stats.norm.logpdf(2 * Y, mu[:, None], 1.5).sum(axis=1))


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0.0), (1.0, 1e6), (1e6, 0.0)])
def test_sampling_is_invariant_to_units(scale, shift):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0.7, 2.5e9)
        pm.Normal("y", mu, 1.5 * scale, observed=Y * scale + shift)
    draws = (Sampler(model).run(seed=1).values["mu"] - shift) / scale
    assert has_mean(draws, Y.mean())
    assert array_stats.ess(draws) > 1000


def test_ill_conditioned_regression_takes_short_trajectories():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=500)
    design, y = np.vander(x, 8), np.sin(6 * x) + 0.25 * rng.normal(size=500)
    with pm.Model() as model:
        weights = pm.Normal("w", 0, 300, shape=8)
        pm.Normal("y", design @ weights, 0.25, observed=y)
    chains = Sampler(model).run(seed=1)
    mean = np.linalg.solve(design.T @ design + (0.25 / 300) ** 2 * np.eye(8), design.T @ y)
    assert all(has_mean(chains.values["w"][..., i], mean[i]) for i in range(8))
    assert chains.stats["n_steps"].mean() < 16


def test_hundreds_of_collinear_columns_take_short_trajectories():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(300, 1)) + 0.01 * rng.normal(size=(300, 270))
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("w", 0, 3, shape=270), 0.5, observed=design[:, 0])
    assert Sampler(model).run(seed=1, draws=50, tune=200, chains=1).stats["n_steps"].mean() < 40


def test_blas_has_one_thread_until_the_last_run_ends():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    first, second = limit_blas_threads(), limit_blas_threads()
    with threadpool_limits(2):
        before = get_thread_counts()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == before


def test_car_gradient_matches_precision_matrix():
    adjacency, x = np.eye(3, k=1) + np.eye(3, k=-1), np.array([0.3, -1.2, 0.8])
    with pm.Model() as model:
        pm.CAR("phi", np.zeros(3), adjacency, alpha=0.6, tau=2.5)
    precision = 2.5 * (np.diag(adjacency.sum(axis=0)) - 0.6 * adjacency)
    assert LogDensity(model).value_and_gradient(x)[0, 1:] == pytest.approx(-precision @ x)


def test_dims_transforms_and_deterministics_are_labeled():
    with pm.Model(coords={"fruit": ["fig", "plum", "pear"]}) as model:
        weights = pm.Dirichlet("weights", [2.0, 3.5, 0.8], dims="fruit")
        pm.Deterministic("best", weights.argmax())
        pm.Multinomial("count", 12, weights, observed=[7, 1, 4])
    tree = tp.sample(model, seed=1)
    assert set(tree.posterior.data_vars) == {"weights", "best"}
    assert has_mean(tree.posterior["weights"].sel(fruit="plum").to_numpy(), 4.5 / 18.3)
    assert np.array_equal(tree.posterior["best"], tree.posterior["weights"].argmax("fruit"))
    assert tree.posterior["best"].dtype.kind == "i"
    assert tree.observed_data["count"].to_numpy().tolist() == [7, 1, 4]


def test_pymc_dims_model_is_sampled():
    with pm.Model(coords={"row": range(5)}) as model:
        y = pmd.Data("data", Y, dims=("row",))
        mu = pmd.Normal("mu", 0.7, 2.5)
        pmd.Deterministic("residual", y - mu)
        pmd.Normal("y", mu, 1.5, observed=y)
    sampler = Sampler(model)
    values = sampler.run(seed=1).values
    assert has_mean(values["mu"], compute_posterior_mean())
    np.testing.assert_allclose(values["residual"], Y - values["mu"][..., None])
    actual = sampler.density.compute_log_likelihood({"mu": np.array([0.4])})
    np.testing.assert_allclose(actual, stats.norm.logpdf(Y, 0.4, 1.5).sum())


def test_a_discrete_variable_is_sampled():
    with pm.Model() as model:
        coin = pm.Bernoulli("coin", 0.3)
        pm.Normal("y", pm.Normal("mu", 2.0 * coin, 1.2), 0.9, observed=0.0)
    sampler = Sampler(model)
    first, again = (sampler.run(seed=1, chains=2, tune=300, observed={"y": 1.8}) for _ in range(2))
    odds = 0.3 / 0.7 * stats.norm.pdf(1.8, 2, 1.5) / stats.norm.pdf(1.8, 0, 1.5)
    assert has_mean(first.values["coin"], odds / (1 + odds))
    assert not has_mean(first.values["coin"], 0.3)
    assert first.values["coin"].dtype.kind == "i"
    assert first.stats["diverging"].shape == (2, 1000)
    assert np.array_equal(first.values["mu"], again.values["mu"])


def test_model_with_over_30_arguments_compiles():
    with pm.Model() as model:
        total = sum(pm.Flat(f"x{i}") for i in range(32))
        pm.Potential("total", 2.5 * total)
    assert LogDensity(model).value_and_gradient(np.arange(32.0))[0].tolist() == [1240] + [2.5] * 32


def test_a_scan_is_differentiated():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0.7, 2.5)
        path = pytensor.scan(
            lambda last, mu: 0.5 * (last + mu),
            outputs_info=[mu],
            non_sequences=[mu],
            n_steps=5,
            return_updates=False,
        )
        pm.Normal("y", path, 1.5, observed=Y)
    assert has_mean(Sampler(model).run(seed=1).values["mu"], compute_posterior_mean())


def test_two_python_ops_of_one_class_do_not_share_code():
    class Shift(Op):
        __props__ = ()
        itypes = otypes = (pt.dscalar,)

        def __init__(self, offset):
            self.offset = offset

        def __eq__(self, other):
            return self is other

        def __hash__(self):
            return id(self)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = np.asarray(inputs[0] + self.offset)

        def pullback(self, inputs, outputs, cotangents):
            return cotangents

    for offset in (3.0, -4.0):
        with pm.Model() as model:
            pm.Normal("y", Shift(offset)(pm.Flat("mu")), 1.5, observed=Y)
        draws = Sampler(model).run(seed=1, draws=300, chains=2, cores=1).values["mu"]
        assert has_mean(draws, Y.mean() - offset)


def test_impossible_data_raise_sampling_error():
    with pm.Model() as model:
        pm.Exponential("y", pm.Gamma("rate", 2, 3), observed=[0.5, -2.0])
    with pytest.raises(SamplingError, match=r"y are outside the support.*-2") as raised:
        tp.sample(model, seed=1)
    assert "finite log density" in str(raised.value.__cause__)


def test_minibatch_is_rejected():
    with pm.Model() as model:
        batch = pm.Minibatch(Y, batch_size=2)
        pm.Normal("y", pm.Normal("mu", 0.7, 2.5), 1.5, observed=batch, total_size=5)
    with pytest.raises(InputError, match="Minibatch"):
        tp.sample(model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"draws": 0}, "draws"),
        ({"chains": 2.5}, "chains"),
        ({"target_accept": 1.2}, "target_accept"),
        ({"seed": -1}, "seed"),
        ({"draws": 10**9}, "limit"),
        ({"draws": 2, "chains": 10**6}, r"chains must be an integer in \[1, 1,024\]"),
    ],
)
def test_invalid_option_is_named_in_error(options, cause):
    with pytest.raises(InputError, match=cause):
        tp.sample(build_normal_mean(), **options)


def test_ctrl_c_stops_the_chains_after_showing_progress():
    script = (
        "import pymc as pm, truepost as tp\n"
        "with pm.Model() as model:\n"
        "    pm.Normal('y', pm.Normal('mu', 0.7, 2.5), 1.5, observed=[2.9, 4.4, 1.7, 3.8, 5.1])\n"
        "try:\n"
        "    tp.sample(model, draws=5_000_000, chains=2, progress=True)\n"
        "except KeyboardInterrupt:\n"
        "    print('stopped')\n"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A job started in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        output = b""
        while not re.search(rb"Sampling.*[1-9]\d*/10000800", output):
            assert process.poll() is None
            output += process.stderr.read1()
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == b"stopped\n"
    assert process.returncode == 0


def test_exception_in_a_deterministic_raises_in_place_of_nan_draws():
    with pm.Model() as model:
        x = pm.Normal("x", 1, 2)
        pm.Deterministic("checked", pytensor.raise_op.Assert("x is positive")(2 * x, x > 0))
    with pytest.raises(tp.SamplingError, match="Deterministic raised"):
        tp.sample(model, seed=1, draws=50)


def test_atypical_mode_gives_no_dense_mass_matrix(published_data_directory):
    """With the curvature at its mode, stochastic volatility takes about 1,000 steps a draw."""
    from applied import MODELS

    idata = tp.sample(MODELS["volatility_100"](), seed=2, chains=1, draws=100)
    assert idata["sample_stats"]["n_steps"].mean() < 200
