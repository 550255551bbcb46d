"""The dense, sparse and spectral QR plans, against NumPy's dense linear algebra."""

import numpy as np
import pytest

from truepost.numerics.linalg.dense_qr import DensePlan
from truepost.numerics.linalg.factorization import MatrixTerms
from truepost.numerics.linalg.sparse_qr import SparsePlan
from truepost.numerics.linalg.spectral import find_spectral_plan


def build_terms(layers):
    """From constants shaped (value, row, column), whose last column is the constant."""
    value_index, row, column = np.nonzero(layers)
    return MatrixTerms(
        row, column, layers[layers != 0], value_index, layers.shape[2] - 1, len(layers)
    )


def assert_matches_dense(plan, layers, rng):
    values = rng.uniform(0.3, 3, (len(layers), 5))
    qr, noise = plan.factorize(values), rng.normal(size=(layers.shape[2] - 1, 5))
    for i, matrix in enumerate(np.tensordot(values.T, layers, 1)):
        design, target = matrix[:, :-1], -matrix[:, -1]
        solution, covariance = np.linalg.lstsq(design, target)[0], np.linalg.inv(design.T @ design)
        factor = qr.compute_covariance_factor()[..., i]
        np.testing.assert_allclose(qr.mean[:, i], solution, atol=1e-9)
        assert qr.residual[i] == pytest.approx(np.sum((design @ solution - target) ** 2))
        assert 2 * qr.log_det[i] == pytest.approx(-np.linalg.slogdet(covariance)[1])
        np.testing.assert_allclose(qr.compute_sd()[:, i] ** 2, np.diag(covariance))
        np.testing.assert_allclose(factor @ factor.T, covariance, atol=1e-9)
    np.testing.assert_allclose(qr.whiten(qr.solve(noise)), noise, atol=1e-9)
    single = plan.factorize(values[:, :1])
    np.testing.assert_allclose(single.whiten(single.solve(noise)), noise, atol=1e-9)


@pytest.mark.parametrize("plan_type", [DensePlan, SparsePlan])
@pytest.mark.parametrize("seed", range(6))
def test_random_sparse_pattern(plan_type, seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 90)
    shape = 3, 2 * size + 3, size + 1
    layers = rng.normal(size=shape) * (rng.random(shape) < 1 / (size + 1))
    layers[0, np.arange(size), rng.permutation(size)] += 4.0
    layers[1, ::3, 0], layers[2, ::2, -1], layers[0, -1] = 1.3, -0.8, seed % 2
    assert_matches_dense(plan_type(build_terms(layers)), layers, rng)


@pytest.mark.parametrize("row_count", [12, 70])
def test_spectral_plan_of_a_regression_with_two_scales(row_count):
    rng, size = np.random.default_rng(row_count), 33
    layers = np.zeros((3, row_count + size, size + 1))
    layers[0, :row_count] = rng.normal(size=(row_count, size + 1))
    layers[0, :, 7] = layers[0, :, 9]
    layers[1, row_count:, :-1] = np.diag(rng.uniform(0.5, 4, size))
    # Column 2 is the prior mean of the others, and has a prior with its own scale.
    layers[1, row_count:, 2], layers[1, row_count + 2] = -0.6, 0.0
    layers[2, row_count + 2, [2, -1]] = 0.4, 1.1
    plan = find_spectral_plan(build_terms(layers))
    assert plan.border.tolist() == [2]
    assert_matches_dense(plan, layers, rng)
    layers[0, :, 4] *= 1e8
    assert find_spectral_plan(build_terms(layers)) is None


def test_sparse_plan_finds_collinear_columns_and_tolerates_stiff_rows():
    layers = np.zeros((2, 11, 7))
    layers[0, :5, :6] = np.diff(np.eye(6), axis=0)
    layers[1, 5:] = np.c_[np.eye(6), -np.arange(6)]
    with np.errstate(all="ignore"):
        qr = SparsePlan(build_terms(layers)).factorize(np.array([[1.7, 1e10], [0.0, 2.0]]))
    assert qr.is_singular.any(axis=0).tolist() == [True, False]
    assert np.isnan(qr.log_det[0])
    np.testing.assert_allclose(qr.mean[:, 1], 2.5)
    np.testing.assert_allclose(qr.compute_sd()[:, 1], 24**-0.5)
