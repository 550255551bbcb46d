"""Find where Stein's identity fails: at bounds, at discontinuities, and with a wrong gradient."""

from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.score.sample import Sample, evaluate_replaced, split_into_blocks

# Bisection locates a bound to 2⁻⁴⁰ of the scale.
BOUND_BISECTION_COUNT = 40
# A bound is constant if it holds, to BOUND_TOLERANCE scales, at this many other draws.
BOUND_CHECK_COUNT = 12
BOUND_TOLERANCE = 1e-7
GRADIENT_CHECK_COUNT = 8
# Steps of the central differences, in scales. The gradient is correct if any step agrees, since
# a long step has truncation error and a short one has rounding error.
GRADIENT_STEPS = (1e-2, 1e-4, 1e-6)
# A relative error of the gradient that biases a statistic by under a fifth of its standard error.
GRADIENT_TOLERANCE = 3e-3
# Segments of about 0.7 sd in every coordinate: a discontinuity that biases a statistic by 0.02 sd
# is crossed about 5 times.
SEGMENT_COUNT = 400
SEGMENT_LENGTH = 0.5
# The smallest jump of the log density that is searched for, above the noise of ODE solvers.
MIN_JUMP = 2e-3
# Relative to the log density, which is huge off the axis of a narrow funnel.
ROUNDING_ERROR = 1e-7
JUMP_BISECTION_COUNT = 24
# In scales: far longer than the final bracket, so that one coordinate can cross the discontinuity.
CROSSING_STEP = 1e-5
MAX_SEARCH_ROUNDS = 12
JUMPS_PER_ROUND = 8


@dataclass(frozen=True)
class Smoothness:
    """Arrays shaped (coordinate,).

    Attributes:
        lower, upper: Constant bounds of the support near the draws, or infinities.
        has_wrong_gradient: The gradient disagrees with finite differences.
        is_irregular: The gradient is wrong or missing, or the log density is discontinuous.
    """

    lower: Array
    upper: Array
    has_wrong_gradient: Array
    is_irregular: Array


@np.errstate(invalid="ignore", over="ignore")
def analyze_smoothness(sample: Sample, rng: np.random.Generator) -> Smoothness:
    # Beyond a censored draw, the log density is infinite only through underflow.
    is_probed = ~sample.layout.is_discrete & ~sample.is_censored.any(axis=0)
    lower, upper = (_find_constant_bounds(sample, is_probed, side) for side in (-1, 1))
    is_missing = ~sample.layout.is_discrete & ~np.isfinite(sample.scores).all(axis=0)
    is_wrong = _find_wrong_gradients(sample, is_probed & ~is_missing, rng)
    is_irregular = is_missing | is_wrong
    for _ in range(MAX_SEARCH_ROUNDS):
        is_movable = is_probed & ~is_irregular
        brackets = _bracket_jumps(sample, is_movable, lower, upper, rng)
        crossing = [_find_crossing(sample, point, is_movable) for point in brackets]
        if not np.any(crossing):
            break
        is_irregular |= np.any(crossing, axis=0)
    else:
        affected = np.isin(sample.layout.variable, sample.layout.variable[is_irregular])
        is_irregular |= affected & is_probed
    return Smoothness(lower, upper, is_wrong, is_irregular)


def _find_constant_bounds(sample: Sample, is_probed: Array, side: int) -> Array:
    """The lower (`side` -1) or upper bounds within one scale of the most extreme draws."""
    bounds = np.full(len(is_probed), side * np.inf)
    columns = np.flatnonzero(is_probed)
    rows = (side * sample.points).argmax(axis=0)[columns]

    def is_inside(origins: Array, values: Array) -> Array:
        return np.isfinite(evaluate_replaced(sample.log_density, origins, columns, values))

    inner = sample.points[rows, columns]
    outer = inner + side * sample.scale[columns]
    is_bounded = ~is_inside(sample.points[rows], outer)
    columns, rows, inner, outer = (a[is_bounded] for a in (columns, rows, inner, outer))
    for _ in range(BOUND_BISECTION_COUNT):
        middle = (inner + outer) / 2
        inside = is_inside(sample.points[rows], middle)
        inner, outer = np.where(inside, middle, inner), np.where(inside, outer, middle)
    margin = side * BOUND_TOLERANCE * sample.scale[columns]
    is_constant = np.ones(len(columns), dtype=bool)
    for origin in sample.points[sample.select_evenly(BOUND_CHECK_COUNT)]:
        is_constant &= is_inside(origin, inner - margin) & ~is_inside(origin, outer + margin)
    bounds[columns[is_constant]] = outer[is_constant]
    return bounds


def _find_wrong_gradients(sample: Sample, is_probed: Array, rng: np.random.Generator) -> Array:
    """Check one random direction for each variable, then the coordinates of those that fail."""
    rows = sample.select_evenly(GRADIENT_CHECK_COUNT)
    points, scores = sample.points[rows], np.where(is_probed, sample.scores[rows], 0)

    def is_mismatched(directions: Array) -> bool:
        expected = (scores * directions).sum(axis=1)
        tolerance = GRADIENT_TOLERANCE * (np.abs(expected) + np.linalg.norm(directions[0] / scale))
        disagrees = np.ones(len(rows), dtype=bool)
        for step in GRADIENT_STEPS:
            ahead, behind = (sample.log_density(points + h * directions)[0] for h in (step, -step))
            disagrees &= np.abs((ahead - behind) / (2 * step) - expected) > tolerance
            disagrees &= np.isfinite(ahead - behind)
            if disagrees.sum() < 2:  # One draw may lie on a kink.
                return False
        return True

    scale = sample.scale
    is_wrong = np.zeros(len(is_probed), dtype=bool)
    for name in np.unique(sample.layout.variable[is_probed]):
        is_member = is_probed & (sample.layout.variable == name)
        if is_mismatched(rng.choice([-1.0, 1.0], points.shape) * scale * is_member):
            for coordinate in np.flatnonzero(is_member):
                direction = scale * (np.arange(len(scale)) == coordinate)
                is_wrong[coordinate] = is_mismatched(np.broadcast_to(direction, points.shape))
    return is_wrong


def _bracket_jumps(
    sample: Sample, is_movable: Array, lower: Array, upper: Array, rng: np.random.Generator
) -> Array:
    """Points (jump, coordinate) that lie inside the support, next to a discontinuity.

    On a segment, Simpson's rule on the gradient gives the change of the log density. Bisection
    reduces its error 32-fold where the density is smooth, and not at all at a jump.
    """
    if not is_movable.any():
        return sample.points[:0]
    starts, first, second = sample.points[rng.integers(sample.draw_count, size=(3, SEGMENT_COUNT))]
    steps = SEGMENT_LENGTH * (first - second) * is_movable
    steps[(starts + steps <= lower) | (starts + steps >= upper)] = 0

    def evaluate(positions: Array) -> Array:
        values, gradients = sample.log_density(starts + positions[:, None] * steps)
        return np.stack([values, (gradients * steps)[:, is_movable].sum(axis=1)])

    def compute_error(left: Array, middle: Array, right: Array, width: float) -> Array:
        error = np.abs(right[0] - left[0] - width * (left[1] + 4 * middle[1] + right[1]) / 6)
        error -= ROUNDING_ERROR * np.abs(middle[0])
        is_crossing = np.isfinite(left[0]) != np.isfinite(right[0])
        return np.where(is_crossing, np.inf, np.nan_to_num(error, nan=0, posinf=0))

    position, width = np.zeros(SEGMENT_COUNT), 1.0
    nodes = np.stack([evaluate(position + offset) for offset in (0, 0.5, 1)])
    error = compute_error(nodes[0], nodes[1], nodes[2], width)
    for _ in range(JUMP_BISECTION_COUNT):
        active = np.flatnonzero(error > MIN_JUMP)[: SEGMENT_COUNT if width > 1e-3 else 64]
        starts, steps, position = starts[active], steps[active], position[active]
        if not active.size:
            return starts
        left, middle, right = nodes[..., active]
        width /= 2
        low = np.stack([left, evaluate(position + width / 2), middle])
        high = np.stack([middle, evaluate(position + 3 * width / 2), right])
        errors = [compute_error(half[0], half[1], half[2], width) for half in (low, high)]
        is_high = errors[1] > errors[0]
        nodes, error = np.where(is_high, high, low), np.maximum(*errors)
        position = position + width * is_high
    position = position + width * ~np.isfinite(nodes[0, 0])
    return (starts + position[:, None] * steps)[error > MIN_JUMP][:JUMPS_PER_ROUND]


def _find_crossing(sample: Sample, point: Array, is_movable: Array) -> Array:
    """Which coordinates cross the discontinuity next to `point`, shaped (coordinate,)."""
    is_crossing, columns = np.zeros(len(point), dtype=bool), np.flatnonzero(is_movable)
    value, gradient = sample.log_density(point[None])
    for block in split_into_blocks(len(columns), len(point)):
        moved, rows = columns[block], np.arange(len(columns[block]))
        for step in np.outer([-1, 1], CROSSING_STEP * sample.scale[moved]):
            points = np.tile(point, (len(moved), 1))
            points[rows, moved] += step
            values, gradients = sample.log_density(points)
            slopes = np.stack([gradient[0, moved], gradients[rows, moved]])
            error = np.abs(values - value - step * slopes.mean(axis=0))
            # A kink changes the slope, and explains an error of up to half of that change.
            tolerance = MIN_JUMP / 2 + np.abs(step * (slopes[1] - slopes[0])) / 2
            is_crossing[moved] |= np.isinf(values) | (
                error > tolerance + ROUNDING_ERROR * abs(value)
            )
    return is_crossing
