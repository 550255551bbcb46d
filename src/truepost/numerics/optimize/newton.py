"""Batched Newton maximization with finite-difference derivatives and adaptive scaling."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Self

import numpy as np

from truepost.core.types import Array
from truepost.numerics.target import BatchedLogDensity, replace_nan_with_neg_inf

# The multiples of the Newton step that the line search evaluates.
_STEP_LENGTHS = np.array([30, 8, 2.5, 1, 0.4, 0.1, 0.02, 0.002])
# Bounds on the whitened curvature: a scale grows at most 8-fold and shrinks at most 100-fold.
_MIN_CURVATURE, _MAX_CURVATURE = 1 / 64, 1e4
# The covariance factor has converged when no log scale changes by more than this.
_LOG_SCALE_TOLERANCE = 0.4
# An iterate or a scale above this has diverged.
_MAX_MAGNITUDE = 1e60
# The fraction of the log density below which a finite difference is rounding error.
_RELATIVE_RESOLUTION = 1e-10
# A covariance factor that oscillates has converged once its damping is below this.
_MIN_DAMPING = 0.1
# Beside a deficit above the first value, a gain below the second fraction of it is negligible.
_MIN_DEFICIT, _SLOW_GAIN = 30, 0.01


@dataclass
class LocalMaxima:
    """The end points of n maximizations in d dimensions.

    Attributes:
        points: Shaped (n, d).
        cov_factors: Square roots of the Laplace covariance, shaped (n, d, d).
    """

    points: Array
    cov_factors: Array
    log_densities: Array
    problem_index: Array
    is_converged: Array

    def __len__(self) -> int:
        return len(self.problem_index)

    def __getitem__(self, index: Array | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def __add__(self, other: Self) -> Self:
        names = (field.name for field in fields(self))
        return type(self)(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    @property
    def scales(self) -> Array:
        """The sd of each coordinate."""
        return np.linalg.norm(self.cov_factors, axis=-1)

    @property
    def log_masses(self) -> Array:
        """The Laplace approximation of the log mass of each mode."""
        log_det = np.linalg.slogdet(self.cov_factors)[1]
        log_volume = log_det + self.points.shape[1] * np.log(2 * np.pi) / 2
        return replace_nan_with_neg_inf(self.log_densities + log_volume)


def build_initial_factors(points: Array) -> Array:
    """Diagonal covariance factors, shaped (n, d, d), for points with unknown scales."""
    return np.maximum(0.5, 1e-6 * np.abs(points))[:, None] * np.eye(points.shape[1])


def maximize_newton(
    density: BatchedLogDensity,
    points: Array,
    cov_factors: Array,
    problem_index: Array,
    iterations: int = 60,
    step_size: float = 0.5,
    min_gain: float = 0.01,
    should_stop: Callable[[LocalMaxima], Array] | None = None,
    ceilings: Array | None = None,
) -> LocalMaxima:
    """Maximize from each of the points, shaped (n, d), by Newton's method with a line search.

    Each iteration whitens the covariance factor by the local Hessian. Derivatives are central
    differences over `step_size` sds, so a kink or a boundary gets a finite scale. A maximization
    converges when it gains less than `min_gain`, and is abandoned where `should_stop` is true.

    If it only matters whether a maximum reaches its entry of `ceilings`, shaped (n,), then a
    maximization also converges when its gains are negligible beside a large remaining deficit.
    """
    points, cov_factors = points.copy(), cov_factors.copy()
    log_densities = replace_nan_with_neg_inf(density(points, problem_index))
    is_converged = np.zeros(len(points), bool)
    # The iterations update these arrays in place.
    maxima = LocalMaxima(points, cov_factors, log_densities, problem_index, is_converged)
    damping, last_growth = np.ones(len(points)), np.zeros(len(points))
    active = np.flatnonzero(np.isfinite(log_densities))
    stencil = step_size * _build_stencil(points.shape[1])
    for _ in range(iterations):
        if not len(active):
            break
        x, cov_factor, log_density = points[active], cov_factors[active], log_densities[active]
        stencil_points = x[:, None] + stencil @ cov_factor.mT
        values = replace_nan_with_neg_inf(density(stencil_points, problem_index[active]))
        differences = values - log_density[:, None]
        gradient, hessian = _estimate_derivatives(differences, x.shape[1], step_size)
        curvatures, axes = np.linalg.eigh(hessian)
        # Far from the mode, a difference of 1 is below the rounding error of the log density.
        unit = np.maximum(1, _RELATIVE_RESOLUTION * np.abs(log_density))[:, None]
        scale_factors = np.clip(np.abs(curvatures) / unit, _MIN_CURVATURE, _MAX_CURVATURE) ** -0.5
        eigen_gradient = (gradient[:, None] @ axes)[:, 0]
        eigen_step = eigen_gradient / np.maximum(np.abs(curvatures), unit * _MIN_CURVATURE)
        step = (cov_factor @ axes @ eigen_step[..., None])[..., 0]
        line_points = x[:, None] + _STEP_LENGTHS[:, None] * step[:, None]
        candidates = np.concatenate([x[:, None], stencil_points, line_points], axis=1)
        needs_search = (eigen_step * eigen_gradient).sum(axis=1) / 2 > min_gain / 2
        line_values = np.full(line_points.shape[:2], -np.inf)
        if needs_search.any():
            searched = density(line_points[needs_search], problem_index[active[needs_search]])
            line_values[needs_search] = replace_nan_with_neg_inf(searched)
        values = np.column_stack([log_density, values, line_values])
        best = np.arange(len(x)), values.argmax(axis=1)
        points[active], log_densities[active] = candidates[best], values[best]

        is_stalled = values[best] - log_density < min_gain
        growth = np.log(scale_factors).sum(axis=1)
        # Next to a boundary, the undamped covariance factor would oscillate indefinitely.
        is_oscillating = growth * last_growth[active] < 0
        damping[active] = np.where(is_stalled, damping[active] / (1 + is_oscillating), 1)
        last_growth[active] = growth
        cov_factors[active] = cov_factor @ axes * (scale_factors ** damping[active, None])[:, None]
        is_whitened = (np.abs(np.log(scale_factors)) < _LOG_SCALE_TOLERANCE).all(axis=1)
        is_whitened |= damping[active] < _MIN_DAMPING
        is_converged[active] = is_stalled & is_whitened
        if ceilings is not None:
            deficit = ceilings[active] - values[best]
            is_slow = (deficit > _MIN_DEFICIT) & (values[best] - log_density < _SLOW_GAIN * deficit)
            # A scale that grows at its maximum rate may not yet have reached the length of a ridge.
            is_converged[active] |= is_slow & (np.abs(curvatures) > unit * _MIN_CURVATURE).all(
                axis=1
            )
        magnitude = np.abs(cov_factors[active]).max(axis=(1, 2))
        magnitude += np.abs(candidates[best]).max(axis=1)
        active = active[~is_converged[active] & (magnitude < _MAX_MAGNITUDE)]
        if should_stop:
            active = active[~should_stop(maxima[active])]
    return maxima


@cache
def _build_stencil(dimension: int) -> Array:
    axes = np.eye(dimension)
    first, second = np.triu_indices(dimension, 1)
    half = np.concatenate([axes, axes[first] + axes[second]])
    return np.concatenate([half, -half])


def _estimate_derivatives(
    differences: Array, dimension: int, step_size: float
) -> tuple[Array, Array]:
    """The whitened gradient and Hessian. A value outside the support copies its opposite."""
    half = differences.shape[1] // 2
    forward, backward = differences[:, :half], differences[:, half:]
    is_inside = np.isfinite(forward) & np.isfinite(backward)
    mirrored = np.maximum(forward, backward)
    mirrored = np.where(np.isfinite(mirrored), mirrored, -8 * step_size**2)
    forward, backward = (
        np.where(is_inside, side, mirrored).clip(-1e150, 1e150) for side in (forward, backward)
    )
    curvatures = (forward + backward) / step_size**2
    hessian = curvatures[:, :dimension, None] * np.eye(dimension)
    if dimension > 1:
        first, second = np.triu_indices(dimension, 1)
        cross = (curvatures[:, dimension:] - curvatures[:, first] - curvatures[:, second]) / 2
        cross *= is_inside[:, dimension:] & is_inside[:, first] & is_inside[:, second]
        hessian[:, first, second] = hessian[:, second, first] = cross
    return (forward - backward)[:, :dimension] / (2 * step_size), hessian
