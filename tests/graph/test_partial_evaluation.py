import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pytensor.tensor.optimize import root_scalar
from scipy import sparse, stats

from truepost.graph.evaluation import evaluate
from truepost.graph.partial_evaluation import GraphTemplate

# Integers become int8 constants, on which NumPy's arithmetic is wrong or overflows.
DISTRIBUTIONS = {
    "gamma": (lambda: pm.Gamma.dist(3, 2), stats.gamma(3, scale=0.5), 1.7),
    "exponential": (lambda: pm.Exponential.dist(4), stats.expon(scale=0.25), 0.3),
    "normal": (lambda: pm.Normal.dist(100, tau=4), stats.norm(100, 0.5), 99.2),
    "beta": (lambda: pm.Beta.dist(120, 110), stats.beta(120, 110), 0.45),
    "student": (lambda: pm.StudentT.dist(5, mu=-3, sigma=12), stats.t(5, -3, 12), 8.1),
    "half cauchy": (lambda: pm.HalfCauchy.dist(5), stats.halfcauchy(scale=5), 2.2),
    "weibull": (lambda: pm.Weibull.dist(3, 7), stats.weibull_min(3, scale=7), 6.4),
    "uniform": (lambda: pm.Uniform.dist(-100, 90), stats.uniform(-100, 190), 3.3),
}


def bind_graph(inputs, outputs):
    return GraphTemplate(inputs, outputs).bind({})


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_partially_evaluated_log_density_matches_scipy(name):
    create_distribution, reference, point = DISTRIBUTIONS[name]
    for _ in range(2):
        x = pt.dscalar()
        graph = bind_graph([x], [pm.logp(create_distribution(), x)])
        inputs, outputs = graph.clone_graph()
        (actual,) = evaluate(outputs, dict(zip(inputs, [point, *graph.data.values()], strict=True)))
        assert actual == pytest.approx(reference.logpdf(point), rel=1e-6)


def test_evaluate_adds_over_31_terms():
    terms = [pt.dscalar() for _ in range(40)]
    assert evaluate([pt.add(*terms)], dict(zip(terms, np.arange(40.0), strict=True))) == [780]


def test_digest_depends_on_structure_and_not_on_data():
    def compute_digest(function):
        x, y = pt.dvector(), pt.dvector()
        return bind_graph([x, y], [function(x, y)]).digest

    assert compute_digest(lambda x, y: 3.3 * x - y) == compute_digest(lambda x, y: 4.7 * x - y)
    different = [
        lambda x, y: 3.3 * x - y,
        lambda x, y: 3.3 * y - x,
        lambda x, y: 3.3 * x + y,
        lambda x, y: x[1:] - y,
        lambda x, y: x[2:] - y,
        lambda x, y: pt.outer(x, y).sum(0),
        lambda x, y: pt.outer(x, y).sum(1),
    ]
    assert len({compute_digest(function) for function in different}) == len(different)


def test_digest_covers_attributes_outside_props():
    def bind_root(max_iterations):
        x, a = pt.dscalars("x", "a")
        options = {"maxiter": max_iterations}
        root, _ = root_scalar(x**2 - a, x, method="secant", optimizer_kwargs=options)
        return bind_graph([x, a], [root])

    assert bind_root(1).digest == bind_root(1).digest != bind_root(50).digest


def test_digest_is_unchanged_after_evaluation():
    x = pt.dmatrix()
    output = pt.logsumexp(pt.linalg.cholesky(x)) + pt.erfcx(x).prod()
    before = bind_graph([x], [output])
    evaluate([output, pt.grad(output, x)], {x: np.diag([2.0, 3.5])})
    assert not before.opaque_objects
    assert bind_graph([x], [output]).digest == before.digest


def test_digest_is_unchanged_after_a_scan_has_run():
    x = pt.dscalar()
    output = pytensor.scan(lambda y: 0.3 * y, outputs_info=[x], n_steps=4, return_updates=False)
    expected = bind_graph([x], [output]).digest
    pytensor.function([x], output, mode="FAST_COMPILE")(1.5)
    evaluate([output], {x: 1.5})
    assert bind_graph([x], [output]).digest == expected


def test_user_function_is_opaque():
    x = pt.dscalar()
    double = pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda value: 2 * value)
    assert bind_graph([x], [double(x)]).opaque_objects


def test_digest_covers_in_place_change_to_sparse_matrix():
    x, matrix = pt.dvector(), sparse.csr_matrix([[1.5, 0], [0, 2.5], [3.5, 4.5]])
    output = pytensor.sparse.dot(pytensor.shared(matrix, borrow=True), x)
    before = bind_graph([x], [output]).digest
    matrix.data[2] = -7.0
    assert bind_graph([x], [output]).digest != before
