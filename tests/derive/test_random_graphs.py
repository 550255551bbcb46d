"""Property test: on seeded random expressions, every evaluator agrees with PyTensor's linker."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.signal import convolve1d

from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.evaluation import BasisSums
from truepost.graph.evaluation import PointwiseFunction
from truepost.graph.interpreter import BatchedGraph
from truepost.graph.model_graph import LatentVariable

pytestmark = pytest.mark.usefixtures("no_c_compiler")

SHAPE = (3, 3)
DOMINANT_DIAGONAL = 6 * np.eye(3)


def make_well_conditioned(a):
    """Not symmetric, but positive definite whichever triangle is read."""
    return pt.tanh(a) + DOMINANT_DIAGONAL


def make_integers(a, dtype):
    return pt.floor(5 * pt.tanh(a) + 5.3).astype(dtype)


def draw_flag(rng):
    return bool(rng.integers(2))


def draw_option(rng, *options):
    return options[rng.integers(len(options))]


def reduce_axis(a, rng):
    function = draw_option(rng, pt.sum, pt.prod, pt.max, pt.min, pt.mean, pt.argmax, pt.logsumexp)
    return function(a, axis=draw_option(rng, 0, -1, None), keepdims=True)


def combine_integers(a, b, rng):
    dtype = draw_option(rng, "int8", "uint8", "int16", "int32")
    combine = draw_option(rng, pt.add, pt.mul, pt.dot, pt.bitwise_xor, lambda i, j: ~i // (j + 1))
    return combine(make_integers(a, dtype), make_integers(b, dtype)) % 7 / 3


# Each takes two matrices of `SHAPE`, and a generator from which it draws the op's properties.
OPERATIONS = [
    lambda a, b, rng: draw_option(rng, pt.add, pt.sub, pt.mul, pt.maximum, pt.arctan2)(a, b),
    lambda a, b, rng: draw_option(rng, pt.sin, pt.sigmoid, pt.softplus, pt.abs, pt.sqr, pt.erf)(a),
    lambda a, b, rng: pt.log1mexp(-abs(a) - 0.1) + pt.log(1 - pt.sigmoid(pt.tanh(b))),
    lambda a, b, rng: pt.clip(a, b + 0.01, rng.normal()),
    lambda a, b, rng: pt.switch(a > 0.123, a, b) + ((a > 0.21) + (b > 0.37)),
    lambda a, b, rng: pytensor.ifelse(a[0, 1] > 0.123, a, b),
    lambda a, b, rng: reduce_axis(a, rng) + b,
    lambda a, b, rng: pt.sum(3.1 * pt.tanh(a), axis=0, dtype="int64") + b,
    lambda a, b, rng: draw_option(rng, pt.cumsum, pt.cumprod)(a, axis=int(rng.integers(2))),
    lambda a, b, rng: a.T @ b,
    lambda a, b, rng: a[rng.integers(-3, 3, 3)][:, :: draw_option(rng, 1, -1)],
    lambda a, b, rng: a[pt.argmax(b[0] + np.array([0.01, 0.02, 0.04]))] + b,
    lambda a, b, rng: pt.inc_subtensor(
        a[rng.integers(3, size=3)],
        b,
        set_instead_of_inc=draw_flag(rng),
        ignore_duplicates=draw_flag(rng),
    ),
    lambda a, b, rng: a[1:, 0].inc(b[0, 0]),
    lambda a, b, rng: pt.concatenate([a, b], axis=int(rng.integers(2))).reshape((6, 3))[1:4],
    lambda a, b, rng: pt.repeat(pt.diagonal(a, draw_option(rng, 1, -1)), 2)[1:] + b,
    lambda a, b, rng: pt.linalg.solve(
        make_well_conditioned(a),
        b,
        assume_a=draw_option(rng, "gen", "sym", "pos", "tridiagonal", "banded"),
        lower=draw_flag(rng),
    ),
    lambda a, b, rng: pt.linalg.solve_triangular(
        make_well_conditioned(a), b, lower=draw_flag(rng), unit_diagonal=draw_flag(rng)
    ),
    lambda a, b, rng: pt.linalg.cholesky(make_well_conditioned(a), lower=draw_flag(rng)),
    lambda a, b, rng: pt.linalg.inv(make_well_conditioned(a)) * pt.linalg.det(b),
    lambda a, b, rng: convolve1d(a, b[0], mode=draw_option(rng, "full", "same"))[:, :3],
    lambda a, b, rng: pt.imag(pt.exp(1j * pt.tanh(a)) * b),
    combine_integers,
]


@pytest.mark.parametrize("seed", range(3 * len(OPERATIONS)))
def test_evaluators_agree_with_pytensor(seed):
    rng = np.random.default_rng(seed)
    x = pt.matrix("x", shape=SHAPE)
    constant = pt.as_tensor(rng.normal(size=SHAPE))
    # Each operation comes first with a varying left operand, a varying right one, and both.
    arrangement, index = divmod(seed, len(OPERATIONS))
    operands = [(x, constant), (constant, x), (x, x.T / 2)][arrangement % 3]
    output = OPERATIONS[index](*operands, rng)
    for _ in range(2):
        operands = [
            pt.specify_shape(output.astype("float64"), SHAPE),
            draw_option(rng, x, constant),
        ]
        output = draw_option(rng, *OPERATIONS)(*operands[:: draw_option(rng, 1, -1)], rng)
    output = output + x
    points = rng.normal(size=(4, *SHAPE))
    linked = pytensor.function([x], output, mode=pytensor.compile.Mode("py", None))
    expected = np.array([linked(point) for point in points])

    pointwise = PointwiseFunction([x], [output], {})
    actual = {"pointwise": [next(pointwise.iterate_evaluations([p]))[0][0] for p in points]}
    graph, latent = BatchedGraph(), LatentVariable("x", x, np.zeros(SHAPE))
    graph.add_leaf(x, latent.initial_value)
    variable = graph.add_expression(output)
    [actual["interpreter"]] = graph.build_function([variable], [x])({x: points})
    algebra = Algebra(graph, [latent])
    combination = linear.fold_squares(algebra.basis, algebra.to_combination(variable))
    matrix = combination.to_matrix().tocoo()
    elements = algebra.elements[latent].ravel()
    sums = BasisSums(algebra, elements, combination.size, matrix.row, matrix.col, matrix.data)
    actual["algebra"] = sums(points.reshape(len(points), -1)).T.reshape(points.shape)
    # The linker computes the quotients of small integers in float32.
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-6, err_msg=name)
