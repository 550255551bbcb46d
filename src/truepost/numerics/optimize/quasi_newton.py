"""Batched BFGS ascent, whose iterations take d evaluations where Newton's method takes d²."""

from collections.abc import Callable

import numpy as np

from truepost.core.types import Array
from truepost.numerics.optimize.newton import LocalMaxima
from truepost.numerics.target import BatchedLogDensity, replace_nan_with_neg_inf

# The multiples of the step that the line search evaluates.
_STEP_LENGTHS = np.array([3, 1, 0.35, 0.08, 0.01])
# The forward difference, in sds: above the rounding error, and below the scale of the curvature.
_DIFFERENCE_STEP = 1e-3
# The iterations allowed: this many, and four for each coordinate.
_BASE_ITERATIONS = 20
# An ascent ends when it gains less than this.
_MIN_GAIN = 0.01


def ascend_bfgs(
    density: BatchedLogDensity,
    starts: LocalMaxima,
    cov_factor: Array,
    max_steps: Array,
    should_stop: Callable[[LocalMaxima], Array],
) -> LocalMaxima:
    """Move each start uphill until it stalls or `should_stop` is true. No scale is changed.

    Args:
        cov_factor: A square root of the initial inverse Hessian, shaped (d, d). It defines the sds.
        max_steps: The maximum length of a step from each start, in sds, shaped (n,).
    """
    state = starts[np.arange(len(starts))]
    count, dimension = state.points.shape
    inverse_hessians = np.tile(np.eye(dimension), (count, 1, 1))
    last_gradients, last_steps = np.zeros((2, count, dimension))
    active = np.flatnonzero(np.isfinite(state.log_densities))
    for _ in range(_BASE_ITERATIONS + 4 * dimension):
        if not len(active):
            break
        current = state[active]
        x, factors = current.points[:, None], cov_factor.T
        values = density(x + _DIFFERENCE_STEP * factors, current.problem_index)
        gradients = (values - current.log_densities[:, None]) / _DIFFERENCE_STEP
        inverse_hessians[active] = _update_inverse_hessians(
            inverse_hessians[active], last_steps[active], last_gradients[active] - gradients
        )
        steps = np.nan_to_num(np.matvec(inverse_hessians[active], gradients), posinf=0, neginf=0)
        steps /= np.maximum(np.hypot.reduce(steps, axis=1) / max_steps[active], 1)[:, None]
        trials = _STEP_LENGTHS[:, None] * steps[:, None]
        points = x + trials @ factors
        values = replace_nan_with_neg_inf(density(points, current.problem_index))
        best = np.arange(len(active)), values.argmax(axis=1)
        has_gained = values[best] > current.log_densities + _MIN_GAIN
        last_gradients[active], last_steps[active] = gradients, trials[best]
        active = active[has_gained]
        state.points[active] = points[best][has_gained]
        state.log_densities[active] = values[best][has_gained]
        active = active[~should_stop(state[active])]
    return state


def _update_inverse_hessians(matrices: Array, steps: Array, changes: Array) -> Array:
    """The BFGS update, or the identity where the curvature along the step is not positive."""
    curvatures, identity = np.vecdot(steps, changes)[:, None, None], np.eye(steps.shape[1])
    projections = identity - steps[:, :, None] * changes[:, None] / curvatures
    updated = projections @ matrices @ projections.mT
    updated += steps[:, :, None] * steps[:, None] / curvatures
    is_valid = (curvatures > 0) & np.isfinite(updated).all(axis=(1, 2), keepdims=True)
    return np.where(is_valid, updated, identity)
