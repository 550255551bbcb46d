"""Linear-Gaussian blocks, against the dense formulas and NIST's certified values."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from derive.brute import (
    GridPosterior,
    assert_draws_agree,
    assert_moments,
    build_nodes,
    solve_linear_model,
)
from pytensor import sparse
from pytensor.tensor.signal import convolve1d
from scipy import stats
from scipy.sparse import csr_matrix

import truepost as tp

rng = np.random.default_rng(5)
X = rng.normal(size=(30, 3))
# A first coefficient of exactly 1, and an offset of 0, look like special cases of the design.
X[0] = 1.0, 0.0, 1.0
GROUP = rng.integers(0, 7, 30)
Y = X @ [1.0, -2.0, 0.5] + rng.normal(0, 1.2, 7)[GROUP] + rng.normal(0, 0.7, 30)
MEANS, SDS = np.array([0.0, 1.0, -0.5]), np.array([2.0, 0.8, 3.0])


def build_mean_by_increments(b):
    return pt.zeros(30)[:10].inc(X[:10] @ b)[np.arange(10, 30)].set(X[10:] @ b)


@pytest.mark.parametrize(
    "mean",
    [
        lambda b: X @ b,
        lambda b: pm.math.dot(b, X.T),
        lambda b: (X * b).sum(1),
        lambda b: 3 * (b * pm.Data("X", X)).mean(axis=-1),
        lambda b: sum(b[j] * X[:, j] for j in range(3)),
        lambda b: b[0] * X[:, 0] - (-X[:, 1:] @ b[1:] * 4) / 4,
        lambda b: pt.einsum("ij,j->i", X, b),
        lambda b: (X @ b[:, None]).ravel(),
        lambda b: pt.concatenate([X[:4] @ b, X[4:] @ b]),
        lambda b: (X * b).cumsum(axis=1)[:, -1],
        lambda b: pt.where(GROUP > 2, X @ b, (X * b).sum(1)),
        lambda b: sparse.structured_dot(sparse.as_sparse(csr_matrix(X)), b[:, None])[:, 0],
        lambda b: convolve1d(X.ravel(), b[::-1], mode="valid")[::3],
        build_mean_by_increments,
    ],
)
def test_regression_is_closed_form_in_every_formulation(mean):
    with pm.Model() as model:
        fit = pm.Deterministic("fit", mean(pm.Normal("b", MEANS, SDS)))
        pm.Normal("y", fit, 0.7, observed=Y)
    posterior = tp.exact(model)
    centre, cov, evidence = solve_linear_model(X, Y, 0.49, MEANS, np.diag(SDS**2))
    assert posterior.method == "closed form"
    assert_moments(posterior, "b", centre, np.sqrt(np.diag(cov)))
    assert_moments(posterior, "fit", X @ centre, np.sqrt(np.diag(X @ cov @ X.T)))
    assert posterior.log_evidence == pytest.approx(evidence)


def test_numerically_zero_column_keeps_its_prior():
    design = np.c_[X[:, :2], np.sin(np.pi * np.arange(30))]
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("b", MEANS, SDS), 0.7, observed=Y)
    mean, cov, _ = solve_linear_model(design, Y, 0.49, MEANS, np.diag(SDS**2))
    assert_moments(tp.exact(model), "b", mean, np.sqrt(np.diag(cov)))


def test_slice_of_a_multivariate_normal():
    prior = np.array([[12.0, 6, 3], [6, 7, 4], [3, 4, 15]])
    with pm.Model() as model:
        theta = pm.MvNormal("theta", [20.0, 16, 22], prior)
        pm.Normal("y", theta[2], 3, observed=19)
    posterior = tp.exact(model)
    assert_moments(posterior, "theta", [19.625, 15.5, 20.125], np.sqrt([11.625, 19 / 3, 5.625]))
    draws = posterior.sample(20_000, seed=1)["theta"]
    assert np.cov(draws.T)[0, 1] == pytest.approx(5.5, abs=0.35)


def integrate_over_scales(log_prior, build, **axes):
    """Integrate the dense formulas: the scales' posterior, and each Gaussian element's moments."""
    fits = []

    def compute_log_density(**scales):
        fits.extend(
            solve_linear_model(*build(*point)) for point in zip(*scales.values(), strict=True)
        )
        return log_prior(**scales) + np.array([fit[2] for fit in fits])

    grid = GridPosterior(compute_log_density, **axes)
    means, variances = np.array([(fit[0], np.diag(fit[1])) for fit in fits]).swapaxes(0, 1)
    return grid, *grid.compute_moments(means, variances)


@pytest.fixture(scope="module")
def intercepts():
    design = np.c_[np.eye(7)[GROUP], X]

    def build(tau, sigma):
        cov = np.diag(np.r_[np.full(7, tau**2), SDS**2])
        cov[:7, :7] += 25
        return design, Y, sigma**2, np.r_[np.zeros(7), MEANS], cov

    def log_prior(tau, sigma):
        return stats.halfnorm.logpdf(tau, 0, 1.5) + stats.expon.logpdf(sigma, 0, 2)

    return integrate_over_scales(
        log_prior, build, tau=build_nodes(0, 9, 70), sigma=build_nodes(0.25, 3, 50, log=True)
    )


@pytest.mark.parametrize("formulation", ["centred", "not centred", "one-hot", "dims"])
def test_random_intercepts(intercepts, formulation):
    with pm.Model(coords={"group": list("abcdefg"), "row": range(30)}) as model:
        fixed = X @ pm.Normal("b", MEANS, SDS)
        kind = pmd if formulation == "dims" else pm
        mu, tau = kind.Normal("mu", 0, 5), kind.HalfNormal("tau", 1.5)
        sigma = kind.Exponential("sigma", 0.5)
        if formulation == "not centred":
            a = pm.Deterministic("a", mu + tau * pm.Normal("z", dims="group"), dims="group")
        else:
            a = kind.Normal("a", mu, tau, dims="group")
        if formulation == "dims":
            group, fixed, y = (pmd.as_xtensor(x, dims=("row",)) for x in (GROUP, fixed, Y))
            pmd.Normal("y", a.isel(group=group) + fixed, sigma, observed=y)
        else:
            group_effects = np.eye(7)[GROUP] @ a if formulation == "one-hot" else a[GROUP]
            pm.Normal("y", group_effects + fixed, sigma, observed=Y)
    posterior, (grid, mean, sd) = tp.exact(model), intercepts
    grid.assert_matches(posterior, 1e-5)
    assert_moments(posterior, "a", mean[:7], sd[:7], 1e-5)
    assert_moments(posterior, "b", mean[7:], sd[7:], 1e-5)
    assert posterior.labels.format_element_names("a", (7,))[1] == "a[b]"
    assert "jointly Gaussian, given tau, sigma" in posterior.explain()


@pytest.mark.parametrize("formulation", ["distribution", "cumulative sum", "gp"])
def test_latent_random_walk(formulation):
    steps = np.arange(30.0)
    kernel = 1 + np.minimum(steps[:, None], steps)
    with pm.Model() as model:
        q = pm.Gamma("q", 4, 6)
        if formulation == "distribution":
            path = pm.GaussianRandomWalk("path", sigma=q, init_dist=pm.Normal.dist(0, q), steps=29)
        elif formulation == "cumulative sum":
            path = pm.Deterministic("path", (q * pm.Normal("z", shape=30)).cumsum())
        else:
            path = pm.MvNormal("path", np.zeros(30), q**2 * kernel)
        pm.Normal("y", path, 1.5, observed=Y)
    posterior = tp.exact(model)
    grid, mean, sd = integrate_over_scales(
        lambda q: stats.gamma.logpdf(q, 4, 0, 1 / 6),
        lambda q: (np.eye(30), Y, 2.25, np.zeros(30), q**2 * kernel),
        q=build_nodes(0, 7, 100),
    )
    grid.assert_matches(posterior)
    assert_moments(posterior, "path", mean, sd)
    assert_draws_agree(posterior, 1000)


@pytest.mark.parametrize("whitened", [True, False])
def test_latent_gp_with_unknown_lengthscale(whitened):
    x, y = X[:10, :1], Y[:10]
    with pm.Model() as model:
        process = pm.gp.Latent(cov_func=4 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 6, 8)))
        pm.Normal("y", process.prior("f", x, reparameterize=whitened, jitter=1e-4), 1.3, observed=y)
    grid, mean, sd = integrate_over_scales(
        lambda length: stats.gamma.logpdf(length, 6, 0, 1 / 8),
        lambda length: (
            np.eye(10),
            y,
            1.69,
            np.zeros(10),
            4 * np.exp(-(((x - x.T) / length) ** 2) / 2) + 1e-4 * np.eye(10),
        ),
        length=build_nodes(0.002, 5, 300),
    )
    posterior = tp.exact(model)
    grid.assert_matches(posterior, 1e-5)
    assert_moments(posterior, "f", mean, sd, 1e-5)


def test_zero_sum_effects():
    with pm.Model() as model:
        pm.Normal("y", pm.ZeroSumNormal("a", 2.0, shape=7)[GROUP], 1.5, observed=Y)
    posterior = tp.exact(model)
    mean, cov, evidence = solve_linear_model(
        np.eye(7)[GROUP], Y, 2.25, np.zeros(7), 4 * (np.eye(7) - 1 / 7)
    )
    assert_moments(posterior, "a", mean, np.sqrt(np.diag(cov)))
    assert posterior.log_evidence == pytest.approx(evidence)


def test_bounds_are_ignored_only_where_no_mass_lies_beyond_them():
    design = np.c_[X, X**2]

    def declare(low):
        with pm.Model() as model:
            pm.Normal("y", design @ pm.Uniform("b", low, 50, shape=6), 1.2, observed=Y)
        return model

    cov = 1.44 * np.linalg.inv(design.T @ design)
    posterior = tp.exact(declare(-50))
    assert_moments(posterior, "b", np.linalg.lstsq(design, Y)[0], np.sqrt(np.diag(cov)))
    with pytest.raises(tp.NoExactPosterior, match="6 scalars"):
        tp.exact(declare(-2.5))


def test_memory_is_linear_in_the_rows_and_the_groups():
    group = rng.integers(0, 1000, 50_000)
    y = rng.normal(size=1000)[group] + rng.normal(size=len(group))
    with pm.Model() as model:
        a = pm.Deterministic("a", pm.Flat("mu") + 1.5 * pm.Normal("z", shape=1000))
        pm.Normal("y", a[group], 2, observed=y)
    tracemalloc.start()
    sd = tp.exact(model).sd("a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One matrix of rows by groups would take 400 MB.
    assert peak < 60e6
    np.testing.assert_allclose(sd, (1 / 2.25 + np.bincount(group) / 4) ** -0.5, rtol=1e-4)


def build_reference_prior_model(design, y):
    with pm.Model() as model:
        sigma = pm.HalfFlat("sigma")
        pm.Potential("reference", -pt.log(sigma))
        pm.Normal("y", design @ pm.Flat("beta", shape=design.shape[1]), sigma, observed=y)
    return model


def load_nist(published_data_directory, name):
    certified = json.loads((published_data_directory / "nist" / "certified.json").read_text())[name]
    table = np.loadtxt(published_data_directory / "nist" / f"{name}.csv", delimiter=",", skiprows=1)
    y, x, size = table[:, 0], table[:, 1:], len(certified["estimate"])
    if name.startswith("NoInt"):
        return certified, x, y
    return certified, np.c_[np.ones(len(y)), x] if x.shape[1] > 1 else x ** np.arange(size), y


def count_digits(actual, certified):
    certified = np.array(certified, float)
    return -np.log10(np.max(np.abs(actual / certified - 1)) + 1e-14)


NIST_DIGITS = dict.fromkeys(["Norris", "Pontius", "NoInt1", "NoInt2", "Longley"], 9)
NIST_DIGITS |= {"Filip": 6, "Wampler3": 7, "Wampler4": 5, "Wampler5": 5}


@pytest.mark.parametrize("name", NIST_DIGITS)
def test_nist_regressions_keep_as_many_digits_as_the_closed_form(published_data_directory, name):
    certified, design, y = load_nist(published_data_directory, name)
    posterior = tp.exact(build_reference_prior_model(design, y))
    reference = tp.analytic.linear_model_unknown_noise(design, y)
    derived_digits, reference_digits = (
        count_digits(x.mean("beta"), certified["estimate"]) for x in (posterior, reference)
    )
    assert derived_digits >= max(NIST_DIGITS[name], reference_digits - 0.3)
    width = np.diff(posterior.quantile("beta", [[0.5], [0.9]]), axis=0)[0]
    assert (
        count_digits(
            width / stats.t.ppf(0.9, certified["residual_df"]), certified["sd_of_estimate"]
        )
        > 6
    )


@pytest.mark.parametrize("name", ["Wampler1", "Wampler2"])
def test_exact_fit_is_improper(published_data_directory, name):
    with pytest.raises(tp.ImproperPosterior, match="sigma"):
        tp.exact(build_reference_prior_model(*load_nist(published_data_directory, name)[1:]))


def test_small_sd_with_large_mean_is_accurate(published_data_directory):
    y = pd.read_csv(published_data_directory / "nist" / "NumAcc4.csv").to_numpy(float)[:, 0]
    posterior = tp.exact(build_reference_prior_model(np.ones((len(y), 1)), y))
    assert posterior.sd("beta")[0] == pytest.approx(0.1 / np.sqrt(1001 * 998 / 1000), rel=1e-7)


def test_random_walk_increments_have_moments_when_the_scale_is_near_zero():
    y = np.tile(Y[:12], 5)
    with pm.Model() as model:
        q, initial = pm.HalfNormal("q", 0.05), pm.Normal.dist(0, 2)
        path = pm.GaussianRandomWalk("path", sigma=q, init_dist=initial, shape=60)
        pm.Deterministic("increments", path[1:] - path[:-1])
        pm.Normal("y", path, 1.5, observed=y)
    # The same model in terms of the initial value and the increments.
    _, mean, sd = integrate_over_scales(
        lambda q: stats.halfnorm.logpdf(q, 0, 0.05),
        lambda q: (np.tri(60), y, 2.25, np.zeros(60), np.diag(np.r_[4, np.full(59, q**2)])),
        q=build_nodes(0, 0.6, 100),
    )
    assert_moments(tp.exact(model), "increments", mean[1:], sd[1:], 1e-5)
