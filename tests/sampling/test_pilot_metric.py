"""The mass matrix from pilot chains."""

import numpy as np
import pymc as pm
from arviz_stats.base import array_stats

from truepost.sampling import Sampler
from truepost.sampling.pilot_metric import estimate_basis

SDS = np.array([1e-3, 2.5, 400])
COVARIANCE = np.array([[1, 0.7, -0.3], [0.7, 1, 0.2], [-0.3, 0.2, 1]]) * np.outer(SDS, SDS)


def draw_gaussian(covariance):
    points = np.random.default_rng(0).normal(size=(2, 200, 3)) @ np.linalg.cholesky(covariance).T
    return points + 50, -points @ np.linalg.inv(covariance)


def test_basis_is_a_factor_of_a_gaussian_covariance():
    basis = estimate_basis(*draw_gaussian(COVARIANCE))
    np.testing.assert_allclose(basis @ basis.T, COVARIANCE, rtol=0.02)


def test_uncorrelated_or_stuck_chains_give_no_basis():
    assert estimate_basis(*draw_gaussian(np.diag(SDS**2))) is None
    points, gradients = draw_gaussian(COVARIANCE)
    points[1], gradients[1] = 3, -2
    assert estimate_basis(points, gradients) is None


def test_correlated_funnel_gives_no_basis():
    rng = np.random.default_rng(0)
    log_sd, z = rng.normal(0, 1.5, (2, 200, 1)), rng.normal(size=(2, 200, 2))
    factor = np.array([[1, 0], [0.9, 0.4]])
    points = np.concatenate([log_sd, np.exp(log_sd) * z @ factor.T], axis=2)
    scale_gradient = -log_sd / 1.5**2 - 2 + (z**2).sum(axis=2, keepdims=True)
    gradients = np.concatenate(
        [scale_gradient, -z @ np.linalg.inv(factor) / np.exp(log_sd)], axis=2
    )
    assert estimate_basis(points, gradients) is None


def test_one_correlated_pair_among_many_coordinates_mixes_as_if_independent():
    """The rule for the curvature at a mode averages over coordinates, and so misses it."""
    with pm.Model() as model:
        x = pm.Normal("x", 0.5, 2.5, shape=20)
        pm.Normal("y", x[0], 1.2)
    chains = Sampler(model).run(seed=1)
    y, sd = chains.values["y"], np.hypot(2.5, 1.2)
    assert array_stats.ess(y) > 3000
    assert abs(y.mean() - 0.5) < 5 * array_stats.mcse(y)
    assert abs(y.std() - sd) < 5 * array_stats.mcse(y, method="sd")
    assert not chains.stats["diverging"].any()
