"""The location and scale of each group's density, by a safeguarded Newton iteration.

Arrays end in the axes (group, point), so that arithmetic on vectors and matrices of up to three
dimensions is elementwise. `optimize.newton` calls LAPACK for each problem, which is far slower.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol, Self

import numpy as np

from truepost.core.types import Array

# The iterations in all, and those in which a finite value must be found.
MAX_ITERATIONS, MAX_SUPPORT_ITERATIONS = 30, 6
# Bounds on the whitened curvature: a scale grows at most 8-fold and shrinks at most 4-fold. It may
# grow by up to the inverse root of the third where the density is nearly constant.
MIN_CURVATURE, MAX_CURVATURE, MIN_FLAT_CURVATURE = 1 / 64, 16.0, 1e-6
# A drop is an edge if the opposite difference is below the first, and smaller by the second factor.
MAX_EDGE_RISE, MIN_EDGE_RATIO = 0.1, 50
# A log density beyond this has too few digits for differences of order one.
MAX_LOG_DENSITY = 1e11
# The longest step in sds, and the length above which a step does not shrink the scale.
MAX_STEP, LONG_STEP = 4.0, 1.5
# The iteration ends after a step below this many sds and a change in log scale below this.
STEP_TOLERANCE, LOG_SCALE_TOLERANCE = 1.0, 0.55
# A step is undone if it ends this far below the best log density that was seen.
MAX_DECREASE = 1.0
# The bound on a multiplier in the decomposition of a matrix that may be indefinite.
MAX_MULTIPLIER = 8.0
# The distances, in sds, at which a plateau is sought. Past the last, terms may cancel to noise.
PLATEAU_DISTANCES = 8.0 ** np.arange(1, 14)
# A plateau has this log mass over the density at the center: about twice that of a normal.
MIN_PLATEAU_LOG_MASS = 1.5
# The mean and sd of a plateau, as fractions of the distance that holds most of its mass.
PLATEAU_MEAN, PLATEAU_SD = 0.8, 0.6


class Integrand(Protocol):
    """The log densities of all groups, at some outer points."""

    def __call__(self, x: Array, /) -> Array:
        """From values shaped (dimension, node, group, point) to (node, group, point)."""

    def select_points(self, indices: Array | slice) -> Self: ...


@dataclass
class Frame:
    """The map z → center + factor @ z of each group, at each point.

    Attributes:
        center: Shaped (dimension, group, point).
        factor: Lower triangular with a positive diagonal, (dimension, dimension, group, point).
    """

    center: Array
    factor: Array

    def __getitem__(self, points: Array | slice) -> Frame:
        return Frame(self.center[..., points], self.factor[..., points])

    def __setitem__(self, points: Array | slice, other: Frame) -> None:
        self.center[..., points], self.factor[..., points] = other.center, other.factor

    @property
    def log_determinant(self) -> Array:
        return np.log(np.einsum("ii...->i...", self.factor)).sum(axis=0)

    def transform(self, z: Array) -> Array:
        """From (dimension, node) or (dimension, node, group, point) to the latter shape."""
        z = z[..., None, None] if z.ndim == 2 else z
        x = self.factor[:, 0, None] * z[0]
        x += self.center[:, None]
        for axis in range(1, len(z)):
            x[axis:] += self.factor[axis:, axis, None] * z[axis]
        return x

    def compose(self, inner: Frame) -> Frame:
        """The map z → self(inner(z))."""
        factor = np.einsum("ij...,jk...->ik...", self.factor, inner.factor)
        return Frame(self.transform(inner.center[:, None])[:, 0], factor)

    def replace_where(self, mask: Array, other: Frame) -> Frame:
        return Frame(
            np.where(mask, other.center, self.center), np.where(mask, other.factor, self.factor)
        )


def conjugate_axes(matrix: Array, limit: Callable[[Array], Array]) -> tuple[Array, Array]:
    """A unit lower triangular V for which V' `matrix` V is diagonal, and that diagonal.

    `limit` is applied to each multiplier of the Gram-Schmidt process.
    """
    size = len(matrix)
    axes, diagonal = np.zeros(matrix.shape), np.empty(matrix.shape[1:])
    for j in reversed(range(size)):
        axes[j, j] = 1
        for k in range(j + 1, size):
            axes[:, j] -= limit((matrix[j] * axes[:, k]).sum(axis=0) / diagonal[k]) * axes[:, k]
        diagonal[j] = (matrix[j] * axes[:, j]).sum(axis=0)
    return axes, diagonal


def factorize_covariance(covariance: Array) -> Array:
    """The Cholesky factor, with nan where a matrix is not positive definite."""
    factor = np.zeros(covariance.shape)
    for j in range(len(factor)):
        column = covariance[j:, j] - (factor[j:, :j] * factor[j, :j]).sum(axis=1)
        factor[j:, j] = column / np.sqrt(column[0])
    return factor


def select_frame(integrand: Integrand, first: Frame, second: Frame) -> Frame:
    """For each group, the frame with the higher variational bound on the log integral."""
    stencil = _build_stencil(len(first.center))[:, 1:]
    bounds = [
        np.fmax(integrand(x.transform(stencil)).mean(axis=0) + x.log_determinant, -np.inf)
        for x in (first, second)
    ]
    return first.replace_where(bounds[1] > bounds[0], second)


def find_frames(integrand: Integrand, start: Frame) -> tuple[Frame, Array]:
    """Normal approximations near `start`, and whether each converged, shaped (group, point).

    Derivatives are central differences over one sd, so a kink or an edge gets a finite scale.
    """
    dimension, *shape = start.center.shape
    result, is_converged = Frame(start.center.copy(), start.factor.copy()), np.zeros(shape, bool)
    stencil, active = _build_stencil(dimension), np.arange(shape[1])
    frame, best_center, best_value = start, start.center, np.full(shape, -np.inf)
    damping, last_growth, is_done = np.ones(shape), np.zeros(shape), is_converged.copy()
    for iteration in range(MAX_ITERATIONS):
        x = frame.transform(stencil)
        values = np.fmax(integrand(x), -np.inf)
        step, axes, growth = _compute_step(values, dimension)
        is_rejected = ~(values[0] > best_value - MAX_DECREASE)
        is_near = (np.abs(step) < STEP_TOLERANCE).all(axis=0) & ~is_rejected
        # Where the density falls faster than a normal one, the undamped scale would oscillate.
        total_growth = growth.sum(axis=0)
        damping = np.where(is_near, damping / (1 + (total_growth * last_growth < 0)), 1)
        growth, last_growth = growth * damping, total_growth * is_near
        proposed = frame.compose(Frame((axes * step).sum(axis=1), axes * np.exp(growth)))
        is_final = is_near & (np.abs(growth) < LOG_SCALE_TOLERANCE).all(axis=0)
        if not (is_final | is_done).all():
            previous = best_value
            for node, value in enumerate(values):
                best_center = np.where(value > best_value, x[:, node], best_center)
                best_value = np.maximum(best_value, value)
            has_support = best_value > -np.inf
            is_final |= (best_value < -MAX_LOG_DENSITY) & (best_value / previous > 1 / 2)
            # With no finite value yet, the stencil grows until it meets the support.
            retreat = Frame(best_center, frame.factor * np.where(has_support, 1 / 4, 4))
            proposed = proposed.replace_where(is_rejected, retreat)
        frame = proposed.replace_where(is_done, frame)
        is_converged[:, active] |= is_final & ~is_done
        is_done = is_done | is_final
        if iteration >= MAX_SUPPORT_ITERATIONS:
            is_done |= best_value == -np.inf
        result[active] = frame
        if not len(pending := np.flatnonzero(~is_done.all(axis=0))):
            break
        if len(pending) < len(active):
            integrand, frame = integrand.select_points(pending), frame[pending]
            active, is_done = active[pending], is_done[:, pending]
            best_center, best_value = best_center[..., pending], best_value[:, pending]
            damping, last_growth = damping[:, pending], last_growth[:, pending]
    return result, is_converged


def screen_plateaus(integrand: Integrand, frame: Frame) -> Array:
    """Whether `widen_frames` may change a frame at each point, from its first distance alone."""
    axes = PLATEAU_DISTANCES[0] * np.eye(len(frame.center))
    values = integrand(frame.transform(np.hstack([0 * axes[:, :1], axes, -axes])))
    return (values[1:] - values[0] + np.log(PLATEAU_DISTANCES[0]) > 0).any(axis=(0, 1))


def widen_frames(integrand: Integrand, frame: Frame) -> tuple[Frame, Array]:
    """Frames that cover any plateau along their axes, and which have changed, (group, point).

    Under a wide prior, the density of a separated group is level far beyond the scale that the
    curvature at its mode implies. A frame is nan if the plateau outlasts `PLATEAU_DISTANCES`.
    """
    dimension, *shape = frame.center.shape
    frame, is_changed = Frame(frame.center.copy(), frame.factor.copy()), np.zeros(shape, bool)
    offsets = np.concatenate([[0], PLATEAU_DISTANCES, -PLATEAU_DISTANCES])
    for axis in range(dimension):
        values = integrand(frame.transform(np.outer(np.eye(dimension)[axis], offsets)))
        log_masses = values[1:] - values[0] + np.log(np.abs(offsets[1:, None, None]))
        log_masses = np.nan_to_num(log_masses, nan=-np.inf, posinf=-np.inf)
        # A plateau starts beside the mode, unlike a region where the density is rounding error.
        sides = log_masses.reshape(2, -1, *shape)
        sides[~np.logical_and.accumulate(sides > 0, axis=1)] = -np.inf
        has_plateau = log_masses.max(axis=0) > MIN_PLATEAU_LOG_MASS
        offset = offsets[1:][log_masses.argmax(axis=0)]
        offset[np.abs(offset) == PLATEAU_DISTANCES[-1]] = np.nan
        frame.center += np.where(has_plateau, PLATEAU_MEAN * offset, 0) * frame.factor[:, axis]
        frame.factor[:, axis] *= np.where(has_plateau, PLATEAU_SD * np.abs(offset), 1)
        is_changed |= has_plateau
    return frame, is_changed


def _compute_step(values: Array, dimension: int) -> tuple[Array, Array, Array]:
    """Along conjugate axes in whitened coordinates: the step, the axes and the log scale change."""
    differences = (values[1:] - values[0]).reshape(2, -1, *values.shape[1:])
    # The depth of a steep drop says nothing about the location of the mode.
    higher = differences.max(axis=0)
    floor = -MAX_CURVATURE / 2 - 3 * np.maximum(higher.max(axis=0), 0)
    # Beside an edge, the other side alone sets the scale.
    is_edge = (differences < floor - MIN_EDGE_RATIO * np.abs(higher)) & (higher < MAX_EDGE_RISE)
    forward, backward = np.maximum(np.where(is_edge, higher, differences), floor)
    slope, curvature = (forward - backward)[:dimension] / 2, -forward - backward
    variation = np.abs(slope).max(axis=0) + np.abs(curvature).max(axis=0)
    axes = np.ones((1, *slope.shape))
    if dimension > 1:
        hessian = np.empty((dimension, *slope.shape))
        first, second = np.triu_indices(dimension, 1)
        hessian[np.diag_indices(dimension)] = curvature[:dimension]
        cross = curvature[dimension:] - (curvature[first] + curvature[second]) / 2
        hessian[first, second] = hessian[second, first] = cross * ~is_edge.any(axis=(0, 1))
        axes, curvature = conjugate_axes(
            hessian, lambda x: np.nan_to_num(x).clip(-MAX_MULTIPLIER, MAX_MULTIPLIER)
        )
        slope = (axes * slope[:, None]).sum(axis=0)
    curvature = np.maximum(curvature, np.minimum(variation + MIN_FLAT_CURVATURE, MIN_CURVATURE))
    step = slope / curvature
    length, growth = np.abs(step), -0.5 * np.log(np.minimum(curvature, MAX_CURVATURE))
    min_growth = np.where(length > LONG_STEP, np.log(2) * (length > MAX_STEP), -np.inf)
    return np.minimum(np.maximum(step, -MAX_STEP), MAX_STEP), axes, np.maximum(growth, min_growth)


@cache
def _build_stencil(dimension: int) -> Array:
    """The origin, then unit vectors along axes and diagonals, then their opposites."""
    axes = np.eye(dimension)
    first, second = np.triu_indices(dimension, 1)
    half = np.concatenate([axes, (axes[first] + axes[second]) / np.sqrt(2)])
    return np.concatenate([np.zeros((1, dimension)), half, -half]).T
