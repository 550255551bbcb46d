"""Models that `pm.sample` runs. Means are held to 5 Monte Carlo standard errors."""

import time
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from arviz_stats.base import array_stats
from pymc.model.transform.optimization import freeze_model
from pytensor.conditional.op import ifelse
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_funcify, numba_njit
from scipy import sparse, stats

import truepost as tp
from truepost.compilation import LogDensity, compiler
from truepost.compilation.fallback import FallbackFunction
from truepost.compilation.function import NativeFunction
from truepost.sampling import Sampler

Y = np.array([2.9, 4.4, 1.7, 3.8, 5.1])
X = np.array([0.4, -1.3, 2.2, 0.0, 3.1])
COLUMN = sparse.csr_matrix(X[:, None])


class NumbaOnlyTriple(Op):
    __props__ = ()
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        raise NotImplementedError


@numba_funcify.register(NumbaOnlyTriple)
def compile_triple(op, **_):
    return numba_njit(lambda x: 3 * x)


def build_regression(get_mean):
    with pm.Model() as model:
        pm.Normal("y", get_mean(pm.Normal("b", 0.7, 2.5)), 1.5, observed=Y)
    return model


def compute_posterior_mean(x, y=Y):
    return (0.7 / 2.5**2 + x @ y / 1.5**2) / (1 / 2.5**2 + x @ x / 1.5**2)


def has_mean(draws, expected):
    draws = np.asarray(draws)
    return abs(draws.mean() - expected) < 5 * array_stats.mcse(draws)


def assert_regression_density(function, x):
    b = np.array([[1.3], [-0.6]])
    value = stats.norm.logpdf(b[:, 0], 0.7, 2.5) + stats.norm.logpdf(Y, b * x, 1.5).sum(axis=1)
    gradient = (0.7 - b[:, 0]) / 2.5**2 + (Y - b * x) @ x / 1.5**2
    np.testing.assert_allclose(function(b), np.column_stack([value, gradient]), rtol=1e-6)


# The mean as a function of b, and the predictor that it multiplies b by.
MEANS = {
    "sparse": (lambda b: pytensor.sparse.dot(pytensor.sparse.as_sparse(COLUMN), b[None]), X),
    "median": (lambda b: b * (pt.median(pm.Data("x", X)) - X), np.median(X) - X),
    "ifelse": (
        lambda b: b * ifelse(pm.Data("c", np.array(0)), pt.as_tensor(Y), pt.as_tensor(X)),
        X,
    ),
    "complex": (lambda b: b * pt.real(pt.exp(1j * pm.Data("x", X))), np.cos(X)),
    "float32": (lambda b: b * pt.constant(X.astype("float32")), X),
    "no perform": (lambda b: b * NumbaOnlyTriple()(pm.Data("x", X)), 3 * X),
    "shape of a draw": (
        lambda b: b * X * pm.Normal.dist(shape=pm.Data("n", np.array(3))).shape[0],
        3 * X,
    ),
    "zero size": (lambda b: b * X + pm.HalfNormal("empty", shape=0).sum(), X),
}


@pytest.mark.parametrize("name", MEANS)
def test_the_native_density_matches_scipy(name):
    get_mean, x = MEANS[name]
    function = LogDensity(build_regression(get_mean)).value_and_gradient
    assert isinstance(function, NativeFunction)
    assert_regression_density(function, x)


def test_the_fallback_has_the_same_interface_when_native_compilation_fails(monkeypatch):
    def fail_compilation(*args, **kwargs):
        raise NotImplementedError

    monkeypatch.setattr(compiler, "bind_kernel", fail_compilation)
    model = build_regression(lambda b: pm.Deterministic("fit", b * pm.Data("x", X)))
    function = LogDensity(model).value_and_gradient
    assert isinstance(function, FallbackFunction)
    assert_regression_density(function, X)

    sampler = Sampler(model)
    one, two = (
        sampler.run(seed=1, draws=300, chains=2, cores=cores, observed={"y": Y - 9})
        for cores in (1, 2)
    )
    assert "n_steps" in one.stats
    assert has_mean(one.values["b"], compute_posterior_mean(X, Y - 9))
    assert not has_mean(one.values["b"], compute_posterior_mean(X))
    assert np.array_equal(one.values["b"], two.values["b"])
    np.testing.assert_allclose(one.values["fit"], one.values["b"][..., None] * X)
    log_likelihood = sampler.density.compute_log_likelihood({"b": np.array([0.4])})
    np.testing.assert_allclose(log_likelihood, stats.norm.logpdf(Y, 0.4 * X, 1.5).sum())


def test_an_op_without_a_gradient_is_sampled():
    multiply = pytensor.wrap_py([pt.dscalar], [pt.dvector])(lambda b: b * X)
    draws = tp.sample(build_regression(multiply), seed=1, draws=300, tune=100, chains=2)
    assert has_mean(draws.posterior["b"], compute_posterior_mean(X))


def test_a_frozen_model_is_sampled():
    draws = tp.sample(freeze_model(build_regression(lambda b: b * X)), seed=1)
    assert has_mean(draws.posterior["b"], compute_posterior_mean(X))


def test_random_and_complex_deterministics():
    with build_regression(lambda b: b * X) as model:
        pm.Deterministic("noisy", model["b"] + pm.Normal.dist(4, 3, shape=2))
        pm.Deterministic("phase", pt.exp(1j * model["b"]))
    sampler = Sampler(model)
    values, repeated = (sampler.run(seed=1, draws=250).values for _ in range(2))
    noise = values["noisy"] - values["b"][..., None]
    assert stats.kstest(noise.ravel(), stats.norm(4, 3).cdf).pvalue > 1e-6
    assert np.array_equal(values["noisy"], repeated["noisy"])
    np.testing.assert_allclose(values["phase"], np.exp(1j * values["b"]))


def test_transposed_dims_keep_their_labels():
    data = np.array([[0.0, 10, 20], [30, 40, 50]])
    with pm.Model(coords={"g": ["a", "b"], "k": [5, 6, 7]}) as model:
        means = pmd.as_xtensor(data, dims=("g", "k"))
        pmd.Normal("y", pmd.Normal("mu", means, 2, dims=("k", "g")), 3, observed=means)
    tree = tp.sample(model, seed=1)
    assert has_mean(tree.posterior["mu"].sel(g="b", k=5), 30)
    assert tree.observed_data["y"].sel(g="b", k=5) == 30


def test_an_initial_point_that_is_finite_only_after_jitter():
    with pm.Model() as model:
        # At the initial value of 0 for `scale`, the initial value of log(x) is -inf.
        pm.HalfNormal("x", pt.abs(pm.Normal("scale", 0, 2.5)))
    assert np.isfinite(Sampler(model).run(seed=1, draws=20, tune=20).stats["lp"]).all()


def test_a_support_that_covers_little_of_the_jitter_interval():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2.5)
        pm.Potential("support", pt.switch(pt.abs(x - 0.6) < 0.005, 0, -np.inf))
    sampler = Sampler(model)
    # 1,550 attempts each succeed with probability 0.005, so a run fails once in 2,000.
    for seed in range(5):
        draws = sampler.run(seed=seed, draws=5, tune=5, chains=1).values["x"]
        assert np.all(np.abs(draws - 0.6) < 0.005)


def test_the_tree_has_the_data_groups_that_pymc_and_arviz_need():
    with pm.Model(coords={"row": list("abcde")}) as model:
        mean = pm.Normal("b", 0.7, 2.5) * pm.Data("x", X + 2, dims="row")
        pm.Normal("y", mean, 1.5, observed=pm.Data("y_data", Y, dims="row"), dims="row")
    tree = tp.sample(model, seed=1, draws=200)
    assert list(tree.constant_data.data_vars) == ["x"]
    assert tree.constant_data["x"].dims == tree.observed_data["y"].dims == ("row",)
    assert np.array_equal(tree.constant_data["x"], X + 2)
    assert np.array_equal(tree.observed_data["y"], Y)
    pm.compute_log_likelihood(tree, model=model, progressbar=False)
    assert np.isfinite(az.loo(tree).elpd)


def test_multi_index_coordinates():
    with pm.Model(coords={"cell": pd.MultiIndex.from_product([["a", "b"], [7]])}) as model:
        pm.Normal("b", 0.7, 2.5, dims="cell")
    tree = tp.sample(model, seed=1, draws=5, tune=5)
    assert tree.posterior["cell"].to_numpy().tolist() == [("a", 7), ("b", 7)]


@pytest.mark.parametrize("has_discrete_variable", [False, True])
def test_a_term_that_is_finite_only_after_stabilizing_rewrites(has_discrete_variable):
    with build_regression(lambda b: b * X) as model:
        pm.Bernoulli("rare", logit_p=pm.Data("offset", 50.0), observed=0)
        if has_discrete_variable:
            pm.Bernoulli("coin", 0.3)
    draws = tp.sample(model, seed=1, draws=200, tune=100, chains=2)
    assert has_mean(draws.posterior["b"], compute_posterior_mean(X))


class ExclusiveScale(Op):
    """Multiplies by `X`, and records whether two threads were in `perform` together."""

    itypes, otypes = (pt.dscalar,), (pt.dvector,)

    def __init__(self):
        self.active_count = self.max_active_count = 0

    def perform(self, node, inputs, outputs):
        self.active_count += 1
        self.max_active_count = max(self.max_active_count, self.active_count)
        time.sleep(1e-5)  # releases the GIL
        outputs[0][0] = inputs[0] * X
        self.active_count -= 1

    def grad(self, inputs, gradients):
        return [gradients[0] @ X]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_a_python_op_is_entered_by_one_thread_at_a_time():
    """The solver of `pm.ode` crashes the process otherwise."""
    sampler = Sampler(build_regression(op := ExclusiveScale()))
    function = sampler.density.value_and_gradient
    assert_regression_density(function, X)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(function, np.zeros((2, 200, 1))))
    draws = sampler.run(seed=1, draws=150, tune=100, chains=2, cores=2).values["b"]
    assert has_mean(draws, compute_posterior_mean(X))
    assert op.max_active_count == 1
