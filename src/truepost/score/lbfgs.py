"""Maximize a function from many starts at once, with a fixed budget of evaluations."""

from collections import deque

import numpy as np

from truepost.core.types import Array
from truepost.score.sample import DensityFunction

HISTORY_LENGTH = 8
# Armijo's constant, and the factor that shortens a rejected step.
SUFFICIENT_INCREASE, BACKTRACKING_FACTOR = 1e-4, 0.25
# For whitened coordinates: half the squared gradient is about the remaining log density.
GRADIENT_TOLERANCE = 1e-2
MIN_STEP = 1e-7


@np.errstate(all="ignore")
def maximize_lbfgs(
    function: DensityFunction, starts: Array, max_evaluations: int
) -> tuple[Array, Array]:
    """L-BFGS (Nocedal 1980) with backtracking, for all rows of `starts` in lockstep.

    Returns the final points (start, coordinate) and their values (start,). Each iteration is one
    batched call of `function`, whose overhead would dominate if the starts ran separately.
    """
    points = starts.copy()
    values, gradients = function(points)
    history: deque[tuple[Array, Array, Array]] = deque(maxlen=HISTORY_LENGTH)
    norms = np.linalg.norm(gradients, axis=1)
    curvature = np.minimum(1, np.sqrt(points.shape[1]) / norms)
    lengths, directions = np.ones(len(points)), curvature[:, None] * gradients
    for _ in range(max_evaluations):
        is_active = np.linalg.norm(gradients, axis=1) > GRADIENT_TOLERANCE
        rows = np.flatnonzero(is_active & np.isfinite(values) & (lengths > MIN_STEP))
        if not rows.size:
            break
        steps, changes = lengths[:, None] * directions, np.zeros_like(points)
        new_values, new_gradients = function(points[rows] + steps[rows])
        increase = SUFFICIENT_INCREASE * (steps[rows] * gradients[rows]).sum(axis=1)
        is_accepted = (new_values >= values[rows] + increase) & np.isfinite(new_gradients).all(
            axis=1
        )
        accepted = rows[is_accepted]
        changes[accepted] = gradients[accepted] - new_gradients[is_accepted]
        points[accepted] += steps[accepted]
        values[accepted], gradients[accepted] = new_values[is_accepted], new_gradients[is_accepted]
        lengths[rows] = np.where(is_accepted, 1, lengths[rows] * BACKTRACKING_FACTOR)
        products = (steps * changes).sum(axis=1)
        is_concave = products > 0
        history.append((np.nan_to_num(steps), changes, np.where(is_concave, 1 / products, 0)))
        curvature[accepted] *= 4  # Where the function is convex, the next step is longer.
        curvature = np.where(is_concave, products / (changes * changes).sum(axis=1), curvature)
        directions[accepted] = _apply_inverse_hessian(history, curvature, gradients)[accepted]
    return points, values


def _apply_inverse_hessian(
    history: deque[tuple[Array, Array, Array]], curvature: Array, gradients: Array
) -> Array:
    result, weights = gradients.copy(), []
    for step, change, inverse_product in reversed(history):
        weights.append(inverse_product * np.einsum("ij,ij->i", step, result))
        result -= weights[-1][:, None] * change
    result *= curvature[:, None]
    for (step, change, inverse_product), weight in zip(history, reversed(weights), strict=True):
        result += (weight - inverse_product * np.einsum("ij,ij->i", change, result))[:, None] * step
    return result
