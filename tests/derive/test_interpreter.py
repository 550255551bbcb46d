"""The batched interpreter, against PyTensor's own evaluation of one point at a time."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.signal import convolve1d

import truepost as tp
from truepost.graph.interpreter import BatchedGraph

pytestmark = pytest.mark.usefixtures("no_c_compiler")

rng = np.random.default_rng(2)
FIXED = rng.normal(size=(3, 4))
LARGE = np.random.default_rng(3).normal(size=(45, 45))


def build_recurrence(x):
    outputs = pytensor.scan(
        lambda row, older, old, total, rate: (
            pt.tanh(row + rate * old - older),
            total + old.sum(),
            row.max(),
        ),
        sequences=[x],
        outputs_info=[{"initial": x[:2] / 2, "taps": [-2, -1]}, pt.zeros(()), None],
        non_sequences=[x[0, 0]],
        return_updates=False,
    )
    return outputs[0] + outputs[1][:, None] * outputs[2][:, None]


def build_gram_matrix(x):
    return x @ x.T + np.eye(3)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: pt.special.softmax(x, axis=0)[::-1, [2, 0]],
        lambda x: pt.logsumexp(x * FIXED, axis=1) / pt.prod(x.shape),
        lambda x: pt.zeros((3, 4))[[0, 0, 2]].inc(x)[1].set(x[2] ** 3),
        lambda x: pt.sort(x, axis=1).cumsum(axis=0).reshape((2, 6)),
        lambda x: pt.as_tensor(FIXED)[pt.argmax(x[:, 0]), (x[0] > 0).astype(int)],
        lambda x: pt.linalg.solve_triangular(
            pt.linalg.cholesky(build_gram_matrix(x)), FIXED, lower=True
        ),
        lambda x: (
            pt.linalg.solve(build_gram_matrix(x), x[:, 0]) * pt.linalg.det(build_gram_matrix(x))
        ),
        lambda x: pt.diag(pt.linalg.inv(build_gram_matrix(x))) + pt.stack([x[0, 1], 2.0, x.mean()]),
        lambda x: (
            pt.log(1 - pt.sigmoid(x)) + pt.log1p(pt.exp(x)) + pt.erfcx(x) + pt.log1mexp(-abs(x))
        ),
        lambda x: (
            pt.linalg.cholesky(build_gram_matrix(x), lower=False) * x.argmax() + x.min(axis=1)
        ),
        lambda x: convolve1d(x, FIXED[0, :2], mode="valid") + convolve1d(FIXED[1], x[0, :2])[:3],
        lambda x: pytensor.ifelse(x[0, 0] > 0, x**2, FIXED * x),
        lambda x: pt.switch(FIXED > 0, pt.log(pt.sigmoid(x)), pt.log1p(-pt.sigmoid(x))),
        lambda x: pt.clip(x, FIXED, 0.5) + pt.clip(x, -0.3, 0.8) + pt.all(x > -1, axis=0),
        lambda x: pt.switch(np.ones(4), (x - 0.0) / 1.0, pt.neg(-x)) + (x[0] - np.zeros((3, 1))),
        lambda x: pt.concatenate([x[::-1, 1:3], FIXED[:, :2]], axis=-1).T[1:].set(x[:, -1]),
        lambda x: pt.linalg.solve_triangular(
            LARGE + 9 * np.eye(45) * pt.exp(x[0, 0]), LARGE[:, :4] * x[1], lower=False
        ),
        lambda x: pt.linalg.solve_triangular(
            LARGE * x[0, 0] / 9, LARGE[0], lower=True, unit_diagonal=True
        ),
        build_recurrence,
    ],
)
def test_batched_evaluation_matches_pointwise(expression):
    x, points = pt.matrix("x", shape=(3, 4)), rng.normal(size=(5, 3, 4))
    graph, output = BatchedGraph(), expression(x)
    graph.add_leaf(x, FIXED)
    [actual] = graph.build_function([graph.add_expression(output)], [x])({x: points})
    one_point = pytensor.function([x], output, mode=pytensor.compile.Mode("py", None))
    np.testing.assert_allclose(actual, [one_point(point) for point in points], rtol=1e-10)


def test_ode_model_is_refused_by_its_cost_before_it_is_integrated(monkeypatch):
    times, calls = np.arange(1, 16) / 2, []
    ode = pm.ode.DifferentialEquation(
        lambda y, t, p: p[0] - p[1] * y[0], times, n_states=1, n_theta=2
    )

    def simulate(y0, theta):
        calls.append(theta)
        return -np.expm1(-theta[1] * times[:, None]) * theta[0] / theta[1], np.zeros((15, 1, 3))

    monkeypatch.setattr(ode, "_simulate", simulate)
    with pm.Model() as model:
        path = ode(y0=[0.0], theta=[pm.LogNormal("inflow", 0, 0.3), pm.LogNormal("decay", 0, 0.3)])
        pm.Normal("y", path[:, 0], pm.HalfNormal("sigma", 0.5), observed=np.tanh(times))
    with pytest.raises(tp.NoExactPosterior, match=r"costly|budget"):
        tp.exact(model)
    assert len(calls) < 50


def test_invalid_matrix_gives_nan_only_at_its_point():
    x, graph = pt.scalar("x"), BatchedGraph()
    graph.add_leaf(x, np.ones(()))
    root = graph.add_expression(pt.linalg.cholesky(x * np.eye(2))[0, 0])
    [actual] = graph.build_function([root], [x])({x: np.array([4.0, -1.0, 9.0])})
    np.testing.assert_array_equal(actual, [2, np.nan, 3])
