"""Sparse precisions, LKJ priors and recursions, against dense linear algebra on fixed grids."""

import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from derive.brute import GridPosterior, assert_moments, build_nodes, solve_linear_model
from scipy import linalg, sparse, stats

import truepost as tp
from truepost.derive.derivation import Derivation
from truepost.graph import structured_densities
from truepost.graph.model_graph import ModelGraph, ParameterizedGraph

pytestmark = pytest.mark.usefixtures("no_c_compiler")

rng = np.random.default_rng(11)
ROW, COLUMN = np.indices((6, 4)).reshape(2, -1)
ADJACENCY = (abs(ROW[:, None] - ROW) + abs(COLUMN[:, None] - COLUMN) == 1).astype(int)
DEGREES = np.diag(ADJACENCY.sum(axis=1))
FIELD = rng.normal(1.5 + np.sin(ROW) + COLUMN / 3, 0.5)
CURVATURE = np.diff(np.eye(24), 2, axis=0)
SERIES = rng.normal(2 + np.cumsum(rng.normal(0, 0.4, 70)), 0.6)
# Each scale has this prior, and the grid covers all but 1e-9 of its posterior.
SCALE_PRIOR, SCALE_NODES = stats.lognorm(0.3, 0, 0.7), build_nodes(0.03, 6, 90, log=True)


def declare_scale():
    return pm.LogNormal("scale", np.log(0.7), 0.3)


def assert_matches_dense(posterior, y, build_prior, name="x", log_factor=0.0, axis=None):
    """`x` has the mean and covariance `build_prior(scale)`, and `y` is `x` plus N(0, 0.6²)."""
    prior, nodes = axis or (SCALE_PRIOR, SCALE_NODES)
    fits = [solve_linear_model(np.eye(y.size), y.ravel(), 0.36, *build_prior(s)) for s in nodes[0]]
    means, covariances, evidences = map(np.array, zip(*fits, strict=True))
    grid = GridPosterior(lambda scale: evidences + prior.logpdf(scale), scale=nodes)
    grid.assert_matches(posterior, 1e-5, evidence=False)
    moments = grid.compute_moments(means, np.diagonal(covariances, axis1=1, axis2=2))
    assert_moments(posterior, name, *[x.reshape(y.shape) for x in moments], 1e-5)
    assert posterior.marginal(name).effective_size == np.inf
    if log_factor is not None:
        assert posterior.log_evidence == pytest.approx(grid.log_evidence + log_factor, abs=1e-4)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_car_with_unknown_autocorrelation_and_mean(convert):
    with pm.Model() as model:
        mean = pm.Normal("mean", 0.5, 2) * np.ones(24)
        x = pm.CAR("x", mean, convert(ADJACENCY), pm.Beta("scale", 4, 3), 1.7)
        pm.Normal("y", x, 0.6, observed=FIELD)

    def build_prior(alpha):
        return np.full(24, 0.5), 4 + np.linalg.inv(1.7 * (DEGREES - alpha * ADJACENCY))

    posterior, axis = tp.exact(model), (stats.beta(4, 3), build_nodes(0, 1, 80))
    assert_matches_dense(posterior, FIELD, build_prior, log_factor=None, axis=axis)
    # PyMC's density omits constants.
    assert posterior.log_evidence is None
    with pytest.raises(AssertionError):
        assert_matches_dense(
            posterior, FIELD, lambda alpha: build_prior(0.9 * alpha), log_factor=None, axis=axis
        )


def test_icar_with_unknown_scale():
    with pm.Model() as model:
        x = pm.Deterministic("x", declare_scale() * pm.ICAR("z", ADJACENCY, zero_sum_stdev=0.5))
        pm.Normal("y", x, 0.6, observed=FIELD)
    covariance = np.linalg.inv(DEGREES - ADJACENCY + 1 / 12**2)
    assert_matches_dense(
        tp.exact(model), FIELD, lambda s: (np.zeros(24), s**2 * covariance), log_factor=None
    )


@pytest.mark.parametrize("form", ["tau", "potential", "elementwise"])
def test_sparse_precision_with_unknown_scale(form):
    penalty = CURVATURE.T @ CURVATURE
    with pm.Model() as model:
        scale = declare_scale()
        if form == "tau":
            x = pm.MvNormal("x", np.zeros(24), tau=scale * penalty + np.eye(24) / 4)
        else:
            x = pm.Normal("x", 0, 2, shape=24)
            product = x @ penalty @ x if form == "potential" else (x * pt.dot(penalty, x)).sum()
            log_det = pt.log1p(4 * scale * np.linalg.eigvalsh(penalty)).sum()
            pm.Potential("smoothness", 0.5 * log_det - 0.5 * scale * product)
        pm.Normal("y", x, 0.6, observed=FIELD)
    assert_matches_dense(
        tp.exact(model),
        FIELD,
        lambda s: (np.zeros(24), np.linalg.inv(s * penalty + np.eye(24) / 4)),
    )


def test_indefinite_quadratic_form_is_refused():
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2, shape=24)
        pm.Potential("form", -0.5 * x @ ADJACENCY @ x)
    with pytest.raises(tp.NoExactPosterior):
        tp.exact(model)


def test_quadratic_form_that_cancels_to_rounding_error_is_refused():
    def build_model(mean):
        with pm.Model() as model:
            x = pm.Normal("x", mean, 2, shape=24)
            pm.Potential("form", -0.5 * x @ (DEGREES - ADJACENCY) @ x)
        return model

    expected = -np.linalg.slogdet(np.eye(24) + 4 * (DEGREES - ADJACENCY))[1] / 2
    assert tp.exact(build_model(1e3)).log_evidence == pytest.approx(expected, abs=1e-6)
    with pytest.raises(tp.NoExactPosterior, match="double precision"):
        tp.exact(build_model(1e8))


def test_matrix_normal_with_unknown_length_scale(monkeypatch):
    distances, columns = abs(np.arange(6)[:, None] - np.arange(6)), np.diag([1, 2, 3, 0.5]) + 0.4
    with pm.Model() as model:
        rows = pt.exp(-distances / declare_scale())
        x = pm.MatrixNormal("x", np.full((6, 4), 0.8), rowcov=rows, colcov=columns)
        pm.Normal("y", x, 0.6, observed=FIELD.reshape(6, 4))
    assert_matches_dense(
        tp.exact(model),
        FIELD.reshape(6, 4),
        lambda s: (np.full(24, 0.8), np.kron(np.exp(-distances / s), columns)),
    )
    monkeypatch.setattr(structured_densities, "_sum_log_diagonal", lambda matrix: 0.0)
    with pytest.raises(tp.NoExactPosterior, match="failed verification"):
        tp.exact(model)


def run_scan(step, sequences, initial, *parameters):
    return pytensor.scan(step, sequences, initial, list(parameters), return_updates=False)


def build_walk(z, scale):
    return 1.5 + (0.1 + scale * z[0]).cumsum() + z[1, 0]


def build_walk_from_constant(z, scale):
    return pt.concatenate([pt.stack([2.0, z[1, 0]]), -0.5 * scale * z[0, 1:]]).cumsum()[1:]


def build_trend(z, scale):
    return pt.cumsum(pt.cumsum(0.05 * z[1]) + scale * z[0])


def build_integrated_walk(z, scale):
    return pt.cumsum(pt.cumsum(0.3 * scale * z[0]))


def build_autoregression(z, scale):
    initial = {"initial": 2 * z[1, :2], "taps": [-2, -1]}
    return run_scan(
        lambda e, a, b, s: 0.2 + s / (1 + s) * b + 0.3 * a + s * e, z[0], initial, scale
    )


def build_trend_by_scan(z, scale):
    def step(e, level, slope, s):
        slope = 0.9 * slope + 0.05 * e[1]
        level = level + slope + s * e[0]
        return level, slope, level - 2 * slope

    return run_scan(step, z.T, [*pt.as_tensor([2.0, 0.1]).astype(float), None], scale)[2]


def build_vector_autoregression(z, scale):
    transition = np.array([[0.9, 0.3], [-0.1, 0.6]])
    return run_scan(lambda e, x, s: transition @ x + s * e, z.T, pt.ones(2), scale)[:, 0]


@pytest.mark.parametrize(
    "build_path",
    [
        build_walk,
        build_walk_from_constant,
        build_trend,
        build_integrated_walk,
        build_autoregression,
        build_trend_by_scan,
        build_vector_autoregression,
    ],
)
def test_recursion_is_a_sparse_gaussian_block(build_path):
    with pm.Model() as model:
        z, scale = pm.Normal("z", shape=(2, 70)), declare_scale()
        path = pm.Deterministic("x", build_path(z, scale))
        pm.Normal("y", path, 0.6, observed=SERIES)
    derivation = Derivation(ModelGraph(model), is_greedy=False)
    [part] = [
        x for x in derivation.partition.iterate_parts(derivation.messages) if len(x.integrated)
    ]
    assert derivation.parameterized.substitutions
    assert part.conditionals[0].plan.memory < 12 * 140
    # The path is affine in the innovations, so its images of the unit vectors give its matrix.
    units = np.vstack([np.zeros(140), np.eye(140)]).reshape(-1, 2, 70)
    graph = ParameterizedGraph(ModelGraph(model), (), ())
    leaves = [graph.latents[x].leaf for x in (z, scale)]
    evaluate = graph.graph.build_function([graph.graph.add_expression(path)], leaves)

    def build_prior(s):
        [images] = evaluate(dict(zip(leaves, [units, np.array([s])], strict=True)))
        return images[0], (images[1:] - images[0]).T @ (images[1:] - images[0])

    assert_matches_dense(tp.exact(model), SERIES, build_prior)


def test_innovations_of_a_walk_whose_scale_is_near_zero():
    y, nodes = np.random.default_rng(4).normal(0, 0.6, 70), build_nodes(0, 1.5, 200)
    with pm.Model() as model:
        steps = pm.HalfNormal("scale", 0.5) * pm.Normal("z", shape=70)
        pm.Normal("y", steps.cumsum(), 0.6, observed=y)
    fits = [solve_linear_model(s * np.tri(70), y, 0.36, np.zeros(70), np.eye(70)) for s in nodes[0]]
    means, covariances, evidences = map(np.array, zip(*fits, strict=True))
    grid = GridPosterior(
        lambda scale: evidences + stats.halfnorm.logpdf(scale, 0, 0.5), scale=nodes
    )
    posterior = tp.exact(model)
    grid.assert_matches(posterior, 1e-5)
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    assert_moments(posterior, "z", *grid.compute_moments(means, variances), 1e-4)


def test_long_cumulative_sum_takes_linear_memory():
    n = 4000
    y = np.random.default_rng(0).normal(np.sin(np.arange(n) / 40), 0.6)
    with pm.Model() as model:
        x = pm.Deterministic("x", pt.cumsum(0.2 * pm.Normal("z", shape=n)))
        pm.Normal("y", x, 0.6, observed=y)
    tracemalloc.start()
    mean = tp.exact(model).mean("x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # One dense matrix would take 128 MB.
    assert peak < 50e6
    bands = np.array([np.full(n, -25.0), np.append(np.full(n - 1, 50.0), 25.0) + 1 / 0.36])
    np.testing.assert_allclose(mean, linalg.solveh_banded(bands, y / 0.36), atol=1e-9)


@pytest.mark.parametrize(
    "sd_dist", [lambda: pm.Exponential.dist(1.3), lambda: pm.Normal.dist(0.4, 2)]
)
def test_lkj_prior_with_no_data_has_a_marginal_likelihood_of_one(sd_dist):
    with pm.Model() as model:
        pm.LKJCholeskyCov("chol", n=2, eta=2.5, sd_dist=sd_dist())
    posterior = tp.exact(model)
    assert posterior.log_evidence == pytest.approx(0, abs=1e-4)
    # The sd of the correlation is 1 / sqrt(2 eta + 1), here to within 4.5 standard errors.
    correlations = posterior.sample(4000, seed=1)["chol_corr"][:, 0, 1]
    assert correlations.std() == pytest.approx(6**-0.5, abs=0.016)


@pytest.mark.parametrize("form", ["non-centered", "centered", "correlation"])
def test_random_slopes_under_an_lkj_prior(form):
    generator = np.random.default_rng(8)
    group, t = np.repeat(np.arange(5), [2, 3, 4, 3, 1]), generator.normal(size=13)
    y = generator.normal(generator.normal(size=5)[group] * (1 + 0.8 * t), 0.6)
    with pm.Model() as model:
        sd_dist = pm.LogNormal.dist(np.log(0.7), 0.3, shape=2)
        if form == "correlation":
            chol = model.register_rv(sd_dist, "sds")[:, None] * pm.LKJCorr("corr", n=2, eta=2.5)
        else:
            chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2.5, sd_dist=sd_dist)
        if form == "centered":
            b = pm.MvNormal("b", np.zeros(2), chol=chol, shape=(5, 2))
        else:
            b = pm.Deterministic("b", pm.Normal("z", shape=(5, 2)) @ chol.T)
        pm.Normal("y", b[group, 0] + b[group, 1] * t, 0.6, observed=y)
    design = (np.eye(5)[group, :, None] * np.c_[np.ones(13), t][:, None]).reshape(13, 10)
    moments = []

    def compute_log_density(first, second, r):
        blocks = np.array([[first**2, r * first * second], [r * first * second, second**2]])
        prior = np.kron(np.eye(5), blocks.T)
        scatter = design @ prior @ design.T + 0.36 * np.eye(13)
        gain = np.linalg.solve(scatter, design @ prior).mT
        moments.extend([gain @ y, np.diagonal(prior - gain @ design @ prior, axis1=1, axis2=2)])
        evidence = np.linalg.slogdet(2 * np.pi * scatter)[1] + np.linalg.solve(scatter, y) @ y
        log_prior = SCALE_PRIOR.logpdf([first, second]).sum(axis=0)
        return log_prior + stats.beta.logpdf(r, 2.5, 2.5, -1, 2) - evidence / 2

    nodes = build_nodes(0.12, 4, 26, log=True)
    grid = GridPosterior(compute_log_density, first=nodes, second=nodes, r=build_nodes(-1, 1, 30))
    posterior = tp.exact(model)
    assert posterior.log_evidence == pytest.approx(grid.log_evidence, abs=1e-4)
    expected = [x.reshape(5, 2) for x in grid.compute_moments(*moments)]
    assert_moments(posterior, "b", *expected, 1e-3)
