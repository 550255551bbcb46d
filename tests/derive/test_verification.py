"""Unusual graphs give a correct posterior or `NoExactPosterior`, and defects are detected."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from derive.brute import (
    GridPosterior,
    assert_moments,
    build_nodes,
    build_states,
    compile_pymc_log_density,
    solve_linear_model,
)
from pymc.model.transform.optimization import freeze_model
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from scipy import sparse, special, stats

import truepost as tp
from truepost import derive
from truepost.derive.symbolic import elementwise
from truepost.graph import kernels

X = np.array([1.0, 2.0, 0.5])
Y = np.array([0.8, 1.7, 0.1])
MATRIX = np.array([[3.0, 0.4, -0.9], [1.5, 2.0, 0.2], [0.3, -0.6, 2.5]])


class Cube(Op):
    """A user's op with no `infer_shape`, which reuses the name of a built-in op."""

    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [pt.dvector()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] ** 3


Cube.__name__ = "DeepCopyOp"


def scan_growing_slice(b, reduce):
    x = pt.as_tensor(X)
    return pytensor.scan(
        lambda t, b: reduce(b * x[:t]), [pt.arange(1, 4)], non_sequences=[b], return_updates=False
    )


def build_model(compute_mean, *, is_discrete=False):
    with pm.Model() as model:
        b = pm.DiscreteUniform("b", 0, 5) if is_discrete else pm.Normal("b", 0.3, 0.7)
        pm.Normal("y", compute_mean(b), 1.3, observed=Y)
    return model


@pytest.mark.parametrize(
    "compute_mean",
    [
        lambda b: pt.linalg.solve(MATRIX, b * X, assume_a="pos", lower=True),
        lambda b: pt.linalg.solve(MATRIX, b * X, assume_a="sym"),
        lambda b: pt.linalg.solve(MATRIX, b * X, assume_a="tridiagonal"),
        lambda b: pt.linalg.solve(MATRIX + pt.exp(b) * np.eye(3), X, assume_a="pos"),
        lambda b: pt.linalg.solve_triangular(MATRIX, b * X, lower=True),
        lambda b: pt.linalg.solve_triangular(MATRIX, b * X, unit_diagonal=True),
        lambda b: pt.inc_subtensor(pt.zeros(3)[[0, 0, 2]], b * X, ignore_duplicates=True),
        lambda b: b * pt.clip(X, 1.5, 0.7),
        lambda b: b * pt.as_tensor(X + 2.0**24).astype("float32") - b * 2.0**24,
        lambda b: pt.sin(b).astype("float32") * X,
        lambda b: b * (X - pt.median(pm.Data("x", X))),
        lambda b: pytensor.ifelse(pm.Data("flag", 1), b * X, b * pt.as_tensor(X)[[7]].repeat(3)),
        lambda b: pt.real(pt.exp(1j * b * X)) + abs(b + 2j),
        lambda b: b * abs(pt.exp(1j * X).sum()),
        lambda b: Cube()(b * X) / 9,
        lambda b: pytensor.scan(
            lambda x, b, length: (b * x * pt.as_tensor(X)[:length]).mean(),
            [pt.as_tensor(X)],
            non_sequences=[b, pm.Data("length", 2).astype("int64")],
            return_updates=False,
        ),
        lambda b: pytensor.sparse.dot(sparse.csr_matrix(MATRIX), b * X),
        lambda b: pytensor.sparse.structured_dot(sparse.csc_matrix(MATRIX), b * X[:, None])[:, 0],
        lambda b: pytensor.sparse.dot(pytensor.sparse.csr_from_dense(b * MATRIX), pt.as_tensor(X)),
        lambda b: pt.einsum("ij,j->i", MATRIX, b * X) + pt.pad(b * X, 1)[:3],
    ],
)
def test_posterior_matches_integration_of_pymc_density(compute_mean):
    model = build_model(compute_mean)
    grid = GridPosterior(compile_pymc_log_density(model), b=build_nodes(-4.5, 4.5, 150))
    grid.assert_matches(tp.exact(model), 1e-5)


@pytest.mark.parametrize(
    "compute_mean",
    [
        lambda b: (b.astype("int8") * np.int8(20)) / 100,
        lambda b: (b * 60).astype("int8") / 100,
        lambda b: ~b.astype("uint8") % 4,
        lambda b: pt.stack([b > 1, b > 3]).dot(pt.stack([b > 0, b > 2])) * X,
        lambda b: pt.zeros(3, "int64")[[0, 0, 1]].inc(b) % 3,
        lambda b: pytensor.ifelse(b > 2, X * b, -pt.as_tensor(X)),
        lambda b: pt.arange(9.0)[b : b + 3] / 4,
    ],
)
def test_discrete_posterior_matches_pymc_density(compute_mean):
    model = build_model(compute_mean, is_discrete=True)
    GridPosterior(compile_pymc_log_density(model), b=build_states(range(6))).assert_matches(
        tp.exact(model)
    )


@pytest.mark.parametrize("solve", [derive.exact, derive.importance])
@pytest.mark.parametrize(
    ("compute_mean", "is_discrete"),
    [
        (lambda b: scan_growing_slice(b, pt.mean), False),
        (lambda b: scan_growing_slice(b, pt.sum), False),
        (lambda b: pt.as_tensor(X)[b > X].size, False),
        # The shape changes only where no probe point or quadrature node is likely to lie.
        (lambda b: pt.as_tensor(X)[abs(b - X) < 1e-9].size + b, False),
        (lambda b: pt.arange(b).sum(), True),
        (lambda b: pt.ones(b + 1).shape[0], True),
        (lambda b: pytensor.ifelse(b > 2, pt.arange(2.0 + 0 * b), pt.arange(3.0)).size, True),
        (
            lambda b: pytensor.scan(
                lambda x: x / 2, outputs_info=[X[0]], n_steps=b + 1, return_updates=False
            )[-1],
            True,
        ),
    ],
)
def test_variable_shape_raises(solve, compute_mean, is_discrete):
    with pytest.raises(tp.NoExactPosterior, match=r"shape|fixed length") as raised:
        solve(build_model(compute_mean, is_discrete=is_discrete))
    assert "could not be analysed" not in str(raised.value)


@pytest.mark.parametrize(
    "compute_mean",
    [
        lambda b: b * pt.as_tensor(np.int32([70_000, 1, 2])) ** np.int32(2) / 1e9,
        lambda b: b.astype("int8") * np.int8(60) / 100,
        lambda b: (b.astype("uint8") - np.uint8(2)) / 200,
    ],
)
def test_integer_overflow_raises(compute_mean):
    with pytest.raises(tp.NoExactPosterior, match="overflows its dtype"):
        tp.exact(build_model(compute_mean, is_discrete=True))


def test_verification_of_a_scan_compiles_nothing(monkeypatch):
    monkeypatch.delattr("pytensor.link.c.basic.CLinker.make_thunk")
    monkeypatch.delattr("pytensor.link.basic.JITLinker.make_all")

    def compute_mean(b):
        return pytensor.scan(
            lambda x, last, b: pt.logaddexp(b * x, last) / 3,
            [pt.as_tensor(X)],
            [pt.zeros(())],
            [b],
            return_updates=False,
        )

    def compute_log_density(b):
        mean, total = 0, stats.norm.logpdf(b, 0.3, 0.7)
        for x, y in zip(X, Y, strict=True):
            mean = np.logaddexp(b * x, mean) / 3
            total += stats.norm.logpdf(y, mean, 1.3)
        return total

    GridPosterior(compute_log_density, b=build_nodes(-5, 5)).assert_matches(
        tp.exact(build_model(compute_mean))
    )


def test_unknown_op_property_raises(monkeypatch):
    cumulative_op = type(pt.cumsum(pt.vector()).owner.op)
    monkeypatch.setattr(cumulative_op, "__props__", ("axis", "mode", "reverse"))
    with pytest.raises(tp.NoExactPosterior, match="not implemented: reverse"):
        tp.exact(build_model(lambda b: pt.cumsum(b * X)))


def test_user_op_exception_becomes_no_exact_posterior(monkeypatch):
    monkeypatch.setattr(Cube, "perform", lambda *_: {}["missing"])
    with pytest.raises(tp.NoExactPosterior, match="KeyError"):
        tp.exact(build_model(lambda b: Cube()(b * X)))


@pytest.mark.parametrize("compute_mean", [lambda b: pt.tanh(b * X), lambda b: b * pt.tanh(X)])
def test_defective_kernel_fails_verification(monkeypatch, compute_mean):
    monkeypatch.setitem(kernels.ELEMENTWISE, "Tanh", lambda x: np.tanh(x) * (1 + 1e-5))
    with pytest.raises(tp.NoExactPosterior, match="failed verification"):
        tp.exact(build_model(compute_mean))


def test_deterministic_that_fails_verification_is_omitted(monkeypatch):
    monkeypatch.setitem(kernels.ELEMENTWISE, "Tanh", np.arctan)
    with build_model(lambda b: b * X) as model:
        pm.Deterministic("defective", pt.tanh(model["b"]))
        pm.Deterministic("unsupported", scan_growing_slice(model["b"], pt.mean))
        pm.Deterministic("complex", model["b"] * 1j)
        pm.Deterministic("doubled", 2 * model["b"])
    posterior = tp.exact(model)
    assert posterior.names == tuple(posterior.sample(2, seed=1)) == ("b", "doubled")
    assert posterior.mean("doubled") == pytest.approx(2 * posterior.mean("b"))
    for name in ("defective", "unsupported", "complex"):
        assert f"{name} is omitted" in posterior.explain()
        with pytest.raises(tp.NoExactPosterior, match=f"{name} is omitted"):
            posterior.mean(name)


def test_defective_algebra_rule_in_a_deterministic_is_detected(monkeypatch):
    monkeypatch.setitem(elementwise.RULES, "Tanh", lambda basis, x: x)
    with build_model(lambda b: b * X) as model:
        pm.Deterministic("defective", pt.tanh(model["b"]))
    with pytest.raises(tp.NoExactPosterior, match="algebraic form"):
        tp.exact(model).mean("defective")


def test_density_that_needs_stabilizing_rewrites_is_verified():
    with pm.Model() as model:
        p = pm.Deterministic("p", pt.sigmoid(pm.Normal("b", 60, 0.5)))
        pm.Bernoulli("y", p, observed=0)
    grid = GridPosterior(
        lambda b: -2 * (b - 60) ** 2 + special.log_expit(-b), b=build_nodes(55, 65)
    )
    grid.assert_matches(tp.exact(model), evidence=False)


def test_ill_conditioned_constant_covariance_is_verified():
    x = np.linspace(0, 1, 11)
    covariance = np.exp(-((x - x[:, None]) ** 2)) + 1e-11 * np.eye(11)
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("b", 0, 2) * np.ones(11), covariance, observed=np.sin(x))
    precision = np.linalg.solve(covariance, np.ones(11))
    variance = 1 / (precision.sum() + 0.25)
    mean = variance * precision @ np.sin(x)
    assert_moments(tp.exact(model), "b", mean, np.sqrt(variance), 1e-3)


def test_single_precision_model():
    with pytensor.config.change_flags(floatX="float32"):
        posterior = tp.exact(build_model(lambda b: b * X.astype("float32")))
    expected = tp.exact(build_model(lambda b: b * X))
    assert_moments(posterior, "b", expected.mean("b"), expected.sd("b"), 1e-5)


def test_frozen_model():
    model = build_model(lambda b: b * pm.Data("x", X))
    mean, variance, log_evidence = solve_linear_model(
        X[:, None], Y, 1.69, np.array([0.3]), 0.49 * np.eye(1)
    )
    posterior = tp.exact(freeze_model(model))
    assert_moments(posterior, "b", mean[0], np.sqrt(variance[0, 0]))
    assert posterior.log_evidence == pytest.approx(log_evidence)


def test_transposed_dims():
    means, counts = np.arange(6.0).reshape(2, 3), np.array([[1.0, 2, 4], [3, 5, 9]])
    with pm.Model(coords={"g": range(2), "k": range(3)}) as model:
        prior_mean, prior_count = (pmd.as_xtensor(x, dims=("g", "k")) for x in (means, counts))
        mu = pmd.Normal("mu", prior_mean, 2, dims=("k", "g"))
        pmd.Normal("y", mu, 3, observed=prior_count)
        pmd.Gamma("rate", prior_count, 2, dims=("k", "g"))
        pmd.Normal("forecast", prior_mean, 2, dims=("k", "g"))
        pmd.Deterministic("doubled", 2 * mu, dims=("g", "k"))
    posterior, mean, sd = (
        tp.exact(model),
        (9 * means + 4 * counts) / 13,
        np.full((2, 3), 6 / 13**0.5),
    )
    assert_moments(posterior, "mu", mean.T, sd.T)
    assert_moments(posterior, "doubled", 2 * mean, 2 * sd)
    assert_moments(posterior, "rate", counts.T / 2, np.sqrt(counts.T) / 2)
    assert_moments(posterior, "forecast", means.T, np.full((3, 2), 2))


def test_transposed_simplex():
    counts = np.array([[1.5, 2], [3, 9]])
    with pm.Model(coords={"g": range(2), "k": range(2)}) as model:
        pmd.Dirichlet("p", pmd.as_xtensor(counts, dims=("g", "k")), core_dims="k", dims=("k", "g"))
    expected = counts / counts.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(tp.exact(model).mean("p"), expected.T, rtol=1e-4)
