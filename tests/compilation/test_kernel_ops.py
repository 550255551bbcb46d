"""Each op of the code generator, and its gradient, against PyTensor's Python implementation."""

import numpy as np
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.raise_op import Assert
from pytensor.tensor.signal import convolve1d
from scipy import sparse

from truepost.compilation import GraphCompiler, kernel
from truepost.compilation.codegen import scalar_ops
from truepost.compilation.kernel import KernelFunction
from truepost.graph.partial_evaluation import GraphTemplate

# A scalar loop, a narrow vector loop and a wide one, both of which end in an overlap.
SHAPE = (3, 7, 37)
ROWS, COLUMNS = np.array([2, -1, 0, 2, 2, 1]), np.array([5, 0, 5, -7, 5, 3])
LONG_INDEX = np.random.default_rng(0).integers(-37, 37, 45)
SPARSE = sparse.csr_matrix(np.triu(np.arange(35.0).reshape(5, 7) % 4))


def create_covariance(x):
    return x @ x.mT + 0.7 * pt.eye(x.shape[-2])


def scan(function, **options):
    return pytensor.scan(function, return_updates=False, **options)


GRAPHS = {
    "arithmetic": lambda x: [
        *(x[0] / x[1, :, :1], x**3, x**-2, abs(x) ** x[0], 1.5**x, x % 0.3, x % -0.3, x // 0.3),
        *(pt.sign(x), pt.clip(x, -0.4, x[0] ** 2), pt.maximum(x, x[1]), pt.minimum(0.2, x)),
        *(pt.floor(3 * x), pt.ceil(3 * x), pt.round(3 * x), (5 * x).astype("int32") % 3),
        pt.switch(((x > 0) & (x[0] < 0.5)) ^ ~(x[1] >= 0), x, -2 * x),
    ],
    "integer powers": lambda x: [x[0] ** 7, (x[1] ** 3) ** 2, x[2, 0, 0] ** 5, (x[2] + 9) ** -4],
    "special functions": lambda x: [
        function(pt.sigmoid(x[0, :2, :5]))
        for function in (
            *(pt.sin, pt.tan, pt.arcsin, pt.arctanh, pt.sinh, pt.log2, pt.log10, pt.exp2),
            *(pt.erf, pt.erfc, pt.erfcx, pt.erfinv, pt.erfcinv, pt.gamma, pt.i0, pt.j0),
            *(lambda u: pt.log1mexp(-u), lambda u: pt.arctan2(u, -0.3)),
            *(lambda u: pt.gammainc(2.5, u), lambda u: pt.gammaincc(2.5, u)),
            *(lambda u: pt.betainc(2.5, 1.5, u), lambda u: pt.owens_t(u, 0.4)),
        )
    ],
    "reductions": lambda x: [
        *(x.sum(axis) for axis in (0, 1, 2, (0, 2), None)),
        *(x.max(2), x.min(0), x.prod(1), (x > -2).all(2), (x > 2).any(1), x[:, :0].sum(1)),
        *(x.cumsum(0), x.cumsum(2), x.cumprod(1), pt.logsumexp(x, 1), pt.special.softmax(x, 0)),
    ],
    "shapes": lambda x: [
        *(x.transpose(2, 0, 1).reshape((-1, 21)), x[::-1, 1:, ::3].ravel(), pt.tile(x[0, 0], 2)),
        *(pt.concatenate([x, x[:, :2] ** 2], 1), pt.stack([x[0, 0, 0], 2.5, x[1, 2, 3]])),
        *(pt.diagonal(x, 2, 1, 2), pt.diagonal(x, -1, 0, 2), pt.diag(x[0, :, 0]), pt.tril(x[1])),
        *(pt.broadcast_to(x[0, 0], (2, 37)), pt.repeat(x[0], 2, 0), pt.roll(x, 2, 1)),
    ],
    "gathers": lambda x: [
        *(x[ROWS], x[:, COLUMNS], x[ROWS, COLUMNS], x[ROWS, :, COLUMNS], x[1, :, LONG_INDEX]),
        *(x[:, COLUMNS[:, None], LONG_INDEX], x[ROWS[:, None], 2, COLUMNS], x[..., LONG_INDEX]),
        *(x[:, COLUMNS[[0, 1, 2, 3, 4, 5, 0]] > 0], x[(x[0, 0] > 0).astype(int), 1, :3]),
        *(x[(x[0, 0, 0] > 0).astype(int)], pt.repeat(x, [2, 0, 3], 0)),
    ],
    "scatters": lambda x: [
        *(x[1:, ::2].set(x[0, 0]), x[-1, 2].inc(x[0, 0] ** 2), x[ROWS].inc(x[0])),
        *(x[..., LONG_INDEX].inc(x[..., :1]), x[[2, 0], :, [1, 4]].set(x[:2, :, 0] ** 2)),
        x[0, 0][LONG_INDEX].inc(0.5, ignore_duplicates=True),
    ],
    "products": lambda x: [
        *(x[0] @ x[1].T, x @ x[0, 0], x[0, :, 0] @ x[1], x @ x.mT, x[0].T @ x[1]),
        *(x.reshape((21, 37)) @ x.reshape((37, 21)), pt.tile(x[0], (5, 1)) @ x[1, 0]),
        *(x[0, :, :5].ravel() @ pt.tile(x[1], (5, 1)), pt.einsum("ijk,ljk->il", x, x**2)),
        *(convolve1d(x[0], x[1, :, :4], "full"), convolve1d(x[0, 0, :3], x[1, 0], "valid")),
    ],
    "sparse products": lambda x: [
        pytensor.sparse.structured_dot(SPARSE, dense) for dense in (x[0], x[1, :, :1])
    ],
    "linear algebra": lambda x: [
        pt.linalg.cholesky(create_covariance(x)),
        pt.linalg.cholesky(create_covariance(x[0]), lower=False),
        pt.linalg.solve_triangular(x[0, :, :7] + 9 * pt.eye(7), x[1], lower=True),
        pt.linalg.solve_triangular(x[0, :, :7].T, x[1, :, 0], unit_diagonal=True),
        pt.linalg.cho_solve((pt.linalg.cholesky(create_covariance(x[2])), True), x[1]),
        pt.linalg.solve(create_covariance(x[1]), x[0, :, :2], assume_a="pos"),
        pt.linalg.solve(x[:, :, :7] + 9 * pt.eye(7), x[:, :, 9], b_ndim=1),
        pt.linalg.inv(x[2, :, 7:14] + 9 * pt.eye(7)),
    ],
    "scans": lambda x: [
        *scan(
            lambda row, before, last, scale: (
                pt.tanh(row + before * scale) - 0.3 * last,
                row @ last,
            ),
            sequences=[x[0]],
            outputs_info=[{"initial": x[1, :2], "taps": [-2, -1]}, None],
            non_sequences=[x[2, 0, 0]],
        ),
        *scan(lambda a, b: (b, pt.sin(a)), outputs_info=[x[0, 0, 0], x[0, 0, 1]], n_steps=5),
        scan(lambda last: last.T * 0.9, outputs_info=[x[0, :, :7]], n_steps=3)[-1],
    ],
}


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEPOST_CACHE", str(tmp_path))
    monkeypatch.setattr(kernel, "_entries", {})


def bind_graph(x, outputs, shape, output_size):
    graph = GraphTemplate([x], outputs).bind({})
    return kernel.bind_kernel(graph, [shape], output_size, gradient=False)


@pytest.mark.parametrize("name", GRAPHS)
def test_values_and_gradient_match_pytensor(name):
    x, rng = pt.tensor(shape=SHAPE), np.random.default_rng(1)
    outputs = GRAPHS[name](x)
    total = sum(pt.sin(y + i).sum() for i, y in enumerate(outputs))
    outputs.append(pt.grad(total, x))
    point = rng.normal(size=SHAPE)
    with pytensor.config.change_flags(cxx=""):
        expected = pytensor.function([x], outputs, mode=Mode("py", None))(point)
    expected = np.concatenate(expected, axis=None)
    function = bind_graph(x, outputs, SHAPE, expected.size)
    assert isinstance(function, KernelFunction)
    np.testing.assert_allclose(function(point.ravel())[0], expected, rtol=1e-9, atol=1e-9)


def test_failed_assertion_or_index_gives_a_row_of_nan():
    x = pt.dvector()
    value = Assert("x[0] < 5")(x[x[1].astype(int)], x[0] < 5)
    function = bind_graph(x, [value], (3,), 1)
    assert isinstance(function, KernelFunction)
    rows = [[1.5, -1, 7.5], [6, 0, 7.5], [1.5, 3, 7.5], [1.5, -4, 7.5], [1.5, np.nan, 7.5]]
    np.testing.assert_array_equal(function(np.array(rows))[:, 0], [7.5, *[np.nan] * 4])


@pytest.mark.parametrize("native", [True, False])
def test_numba_reads_no_index_out_of_bounds(native):
    x, indices = pt.dvector(), pt.lvector()
    # Only Numba compiles `argmax`.
    compiler = GraphCompiler([x, indices], [(x[indices] ** 2).sum() + x.argmax()])
    function = compiler.bind({}, [(3,), (2,)], 1, native=native)
    assert not isinstance(function, KernelFunction)
    rows = [[2, 3, 5, 0, index] for index in (-2, 3, -4)]
    np.testing.assert_array_equal(function(np.array(rows))[:, 0], [15, np.nan, np.nan])


def test_index_in_the_data_out_of_bounds_raises():
    x = pt.dvector()
    with pytest.raises(IndexError, match="out of bounds"):
        bind_graph(x, [x[pytensor.shared(np.array([0, 3]))]], (3,), 2)


def test_failed_factorization_gives_nan():
    x = pt.dmatrix()
    function = bind_graph(x, [pt.linalg.cholesky(x + 3 * pt.eye(2))], (2, 2), 4)
    assert isinstance(function, KernelFunction)
    np.testing.assert_allclose(function(np.array([1.0, 2, 2, 7]))[0], [2, 0, 1, 3])
    assert np.isnan(function(np.array([1.0, 9, 9, 7]))).all()


def test_data_that_were_compiled_in_are_part_of_the_key():
    x, length = pt.dvector(), pytensor.shared(np.array(2))
    compiler = GraphCompiler([x], [x[:length].sum()])
    for _ in range(2):
        for value, expected in [(2, 5), (3, 10)]:
            function = compiler.bind({length: value}, [(4,)], 1)
            assert isinstance(function, KernelFunction)
            assert function(np.array([2.0, 3, 5, 7]))[0, 0] == expected
        kernel._entries.clear()


def test_axis_of_length_zero_and_data_in_any_layout():
    x, values = pt.dmatrix(), np.arange(90).reshape(5, 18)[::-1, ::2].astype("int16")
    outputs = [
        (x.sum() * pytensor.shared(array)).sum(0) for array in (values, values.T, values[:0])
    ]
    expected = 7.5 * np.concatenate([values.sum(0), values.sum(1), np.zeros(9)])
    function = bind_graph(x, outputs, (1, 2), expected.size)
    np.testing.assert_array_equal(function(np.array([3, 4.5]))[0], expected)


def test_undeclared_broadcast_is_not_compiled():
    x = pt.dvector()
    outputs = [x + pytensor.shared(np.arange(3.0))]
    assert bind_graph(x, outputs, (3,), 3) is not None
    assert bind_graph(x, outputs, (1,), 3) is None


def test_kernel_that_disagrees_with_pytensor_is_discarded(monkeypatch):
    monkeypatch.setitem(scalar_ops._FUNCTIONS, pytensor.scalar.Tanh, lambda x: x)
    x = pt.dscalar()
    function = GraphCompiler([x], [pt.tanh(x)]).bind({}, [()], 1)
    assert not isinstance(function, KernelFunction)
    assert function(np.array([0.7]))[0, 0] == pytest.approx(np.tanh(0.7))


def test_new_code_generator_compiles_again(monkeypatch):
    x = pt.dscalar()
    first = bind_graph(x, [pt.tanh(x)], (), 1)
    assert bind_graph(x, [pt.tanh(x)], (), 1).address == first.address
    monkeypatch.setattr(kernel, "describe_code_generator", lambda: "edited")
    assert bind_graph(x, [pt.tanh(x)], (), 1).address != first.address
