"""Chebyshev interpolation of a smooth, unimodal log density.

With much data a density is expensive to evaluate, but its log is then nearly quadratic, and a few
thousand values determine it to many digits.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import chebyshev

from truepost.core.budget import get_budget
from truepost.core.types import Array
from truepost.numerics.optimize.newton import LocalMaxima
from truepost.numerics.target import MAX_EVALUATIONS, Target

# Half-widths of the boxes, in sds, and the nodes along each side by the number of coordinates.
_RADII = (4.5, 8, 16)
_NODE_COUNTS = {2: 20, 3: 13}
# The tolerances, relative to the density at the point and to the density at the mode.
_LOCAL_ERROR = 3e-3
_PEAK_ERROR = 1e-6
_BATCH_SIZE = 1024
# The nominal seconds of one interpolated value, with the integrator's own work.
_POINT_COST = 2e-6
# The random points at which the error is measured. Half lie in the inner half of the box.
_TEST_POINTS_PER_AXIS = 60


@dataclass
class _ChebyshevInterpolant:
    radius: float
    coefficients: Array
    error: float = np.inf

    def __call__(self, z: Array) -> Array:
        size, values = len(self.coefficients), np.empty(len(z))
        for first in range(0, len(z), _BATCH_SIZE):
            batch = slice(first, first + _BATCH_SIZE)
            basis = chebyshev.chebvander(z[batch].T / self.radius, size - 1).mT
            total = self.coefficients.reshape(-1, size) @ basis[-1]
            for terms in basis[-2::-1]:
                total = np.einsum("ijp,jp->ip", total.reshape(-1, *terms.shape), terms)
            values[batch] = total[0]
        return values


def build_surrogate(target: Target, modes: LocalMaxima) -> Target:
    """The same density, from interpolation wherever that is accurate enough."""
    if len(modes) > 1 or not modes.is_converged[0] or modes.points.shape[1] not in _NODE_COUNTS:
        return target
    mode, cov_factor = modes.points[0], modes.cov_factors[0]
    whitening, max_log_density = np.linalg.inv(cov_factor).T, modes.log_densities[0]

    def evaluate_whitened(z: Array) -> Array:
        return target(mode + z @ cov_factor.T, np.zeros(len(z), int)) - max_log_density

    interpolants = []
    for radius in _RADII:
        interpolant = _fit_interpolant(evaluate_whitened, radius, len(mode))
        if not interpolant.error < _LOCAL_ERROR:
            break
        interpolants.append(interpolant)

    def log_density(points: Array, problem_index: Array) -> Array:
        get_budget().spend(_POINT_COST * len(points), f"The quadrature of {target.label}")
        z = (points - mode) @ whitening
        max_norm, values = np.abs(z).max(axis=1), np.full(len(z), np.nan)
        for interpolant in interpolants:
            inside = np.flatnonzero(np.isnan(values) & (max_norm <= interpolant.radius))
            estimate = interpolant(z[inside])
            is_accurate = interpolant.error * np.exp(estimate) < _PEAK_ERROR
            values[inside] = np.where(is_accurate, estimate + max_log_density, np.nan)
        if (missing := np.isnan(values)).any():
            values[missing] = target.log_density(points[missing], problem_index[missing])
        # The limit is sized for the exact density, so an interpolated value counts as a fraction.
        discount = max(1 - target.max_evaluations / MAX_EVALUATIONS, 0)
        surrogate.evaluations -= int((~missing).sum() * discount)
        return values

    surrogate = replace(target, log_density=log_density)
    return surrogate if interpolants else target


def _fit_interpolant(
    density: Callable[[Array], Array], radius: float, dimension: int
) -> _ChebyshevInterpolant:
    """Interpolate at Chebyshev points, and measure the error at points in between."""
    nodes = chebyshev.chebpts2(_NODE_COUNTS[dimension])
    grid = np.stack(np.meshgrid(*[radius * nodes] * dimension, indexing="ij"), axis=-1)
    coefficients = density(grid.reshape(-1, dimension)).reshape(grid.shape[:-1])
    to_chebyshev = np.linalg.inv(chebyshev.chebvander(nodes, len(nodes) - 1))
    for _ in range(dimension):
        coefficients = np.tensordot(coefficients, to_chebyshev, axes=(0, 1))
    interpolant = _ChebyshevInterpolant(radius, coefficients)
    shape = _TEST_POINTS_PER_AXIS * dimension, dimension
    test_points = radius * np.random.default_rng(0).uniform(-1, 1, shape)
    test_points[::2] /= 2
    interpolant.error = float(np.abs(interpolant(test_points) - density(test_points)).max())
    return interpolant
