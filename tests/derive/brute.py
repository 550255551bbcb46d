"""Posteriors by Gauss-Legendre sums on fixed grids, with densities written in SciPy."""

import numpy as np
import pytensor
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import special


def build_nodes(low, high, n=200, log=False):
    """Points and weights between two ends, spaced in the log if asked."""
    z, weights = special.roots_legendre(n)
    a, b = np.log([low, high]) if log else (low, high)
    u, weights = a + (b - a) * (z + 1) / 2, weights * (b - a) / 2
    return (np.exp(u), weights * np.exp(u)) if log else (u, weights)


def build_states(states):
    return np.asarray(states), np.ones(len(states))


class GridPosterior:
    """`log_density` takes one flat array for each axis, and gives one value a point."""

    def __init__(self, log_density, **axes):
        grids = [np.meshgrid(*part, indexing="ij") for part in zip(*axes.values(), strict=True)]
        self.points = {name: grid.ravel() for name, grid in zip(axes, grids[0], strict=True)}
        with np.errstate(all="ignore"):
            logs = log_density(**self.points) + np.log(grids[1]).sum(axis=0).ravel()
        self.log_evidence = special.logsumexp(logs)
        self.weights = np.exp(logs - self.log_evidence)

    def compute_moments(self, mean, variance=0.0):
        """Of a quantity with this mean and variance at each point."""
        centre = self.weights @ mean
        return centre, np.sqrt(self.weights @ ((mean - centre) ** 2 + variance))

    def assert_matches(self, posterior, tolerance=1e-6, evidence=True):
        for name, x in self.points.items():
            assert_moments(posterior, name, *self.compute_moments(x), tolerance)
        if evidence:
            assert posterior.log_evidence == pytest.approx(self.log_evidence, abs=10 * tolerance)


def assert_moments(posterior, name, mean, sd, tolerance=1e-6):
    """Both to within `tolerance` sds."""
    for actual, expected in ((posterior.mean(name), mean), (posterior.sd(name), sd)):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose((actual - expected) / sd, 0, atol=tolerance, err_msg=name)


def assert_draws_agree(posterior, n=4000):
    """Joint draws follow the marginals. A correct posterior fails 1 time in 100,000 an element."""
    for name, draws in posterior.sample(n, seed=1).items():
        for probability in (0.1, 0.6):
            x = posterior.quantile(name, probability)
            np.testing.assert_allclose(
                (draws <= x).mean(axis=0), posterior.cdf(name, x), atol=2.3 / np.sqrt(n)
            )


def solve_linear_model(design, y, noise_var, prior_mean, prior_cov):
    """The mean, covariance and log evidence of a linear model, by the dense textbook formulas."""
    scatter = design @ prior_cov @ design.T + np.diag(np.broadcast_to(noise_var, len(y)))
    gain, residual = np.linalg.solve(scatter, design @ prior_cov).T, y - design @ prior_mean
    evidence = (
        -(np.linalg.slogdet(2 * np.pi * scatter)[1] + residual @ np.linalg.solve(scatter, residual))
        / 2
    )
    return prior_mean + gain @ residual, prior_cov - gain @ design @ prior_cov, evidence


def compile_pymc_log_density(model):
    """PyMC's log density on the variables' own scales, as a function for `GridPosterior`."""
    free = remove_value_transforms(model)
    with pytensor.config.change_flags(cxx=""):
        function = free.compile_fn(free.logp(), inputs=free.value_vars, mode="FAST_COMPILE")

    def evaluate_points(**axes):
        points = zip(*axes.values(), strict=True)
        results = [function(dict(zip(axes, map(np.asarray, x), strict=True))) for x in points]
        return np.nan_to_num(np.array(results), nan=-np.inf, neginf=-np.inf)

    return evaluate_points
