"""Search the support of discrete elements, such as a change point, for mass that no draw has."""

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.score.conditionals import DiscreteElements
from truepost.score.mode_weights import MIN_MISSED_MASS, MIN_VISIT_COUNT, create_missed_mode_reason
from truepost.score.sample import Sample, split_into_blocks
from truepost.verdict.score_result import Reason

# The elements of variables up to this size are scanned, at most MAX_SCANNED_COUNT in all.
MAX_SCANNED_SIZE, MAX_SCANNED_COUNT = 4, 8
# A scan covers at least this distance on each side of the draws, in at most MAX_GRID_SIZE values.
SCAN_RADIUS, MAX_GRID_SIZE = 2048, 4608
# The range of the number of draws that are scanned, and the evaluated terms that decide it.
DRAW_COUNT_RANGE, MAX_TERM_COUNT = (4, 32), 20_000_000
# A value is unvisited if it is further from every draw than 1 and than this many scales.
MIN_DISTANCE = 0.25
# The continuous variables are refitted for at most this many values that the draws lack, of
# elements with at most MAX_CATEGORY_COUNT possible values.
MAX_REFITTED_COUNT, MAX_CATEGORY_COUNT = 16, 12


def list_unvisited_categories(sample: Sample, elements: DiscreteElements) -> list[tuple[int, int]]:
    """Pairs of a coordinate and a value that it almost never takes, smallest variables first."""
    pairs = []
    for index in np.argsort(sample.layout.variable_size[elements.columns], kind="stable"):
        column, (low, high) = int(elements.columns[index]), elements.limits[:, index].astype(int)
        if high - low < MAX_CATEGORY_COUNT:
            counts = np.bincount(
                sample.points[:, column].astype(int) - low, minlength=high - low + 1
            )
            pairs += [(column, int(low + x)) for x in np.flatnonzero(counts < MIN_VISIT_COUNT)]
    return pairs[:MAX_REFITTED_COUNT]


def find_unvisited_values(sample: Sample, elements: DiscreteElements) -> list[Reason]:
    """A reason for each variable whose conditional distribution has mass that the draws miss."""
    is_small = sample.layout.variable_size[elements.columns] <= MAX_SCANNED_SIZE
    modes: dict[str, tuple[float, Array]] = {}
    for index in np.flatnonzero(is_small)[:MAX_SCANNED_COUNT].tolist():
        column = elements.columns[index]
        by_draw, point = _find_unvisited_masses(sample, elements, column, elements.limits[:, index])
        name = str(sample.layout.variable[column])
        # One draw in the tail of the other variables is no evidence, so the largest is left out.
        is_missed = np.sort(by_draw)[:-1].mean() > MIN_MISSED_MASS
        if is_missed and (name not in modes or by_draw.mean() > modes[name][0]):
            modes[name] = by_draw.mean(), point
    return [create_missed_mode_reason(name, *mode) for name, mode in modes.items()]


def _find_unvisited_masses(
    sample: Sample, elements: DiscreteElements, column: int, limits: Array
) -> tuple[Array, Array]:
    """The conditional probability (draw,) of the unvisited values, on a grid through each draw.

    Also returns the grid point (coordinate,) with the most probable unvisited value.
    """
    low, high = limits
    stride = (high - low) // MAX_GRID_SIZE + 1
    term_count = elements.compute_terms(sample.points[:1]).shape[1]
    draw_count = np.clip(
        MAX_TERM_COUNT * stride // (term_count * (high - low + 1)), *DRAW_COUNT_RANGE
    )
    visited = np.unique(sample.points[:, column])
    distance, masses = max(MIN_DISTANCE * sample.scale[column], 1), []
    max_weight, mode = 0.0, sample.center
    for point in sample.points[sample.select_evenly(int(draw_count))]:
        grid = np.arange(low + (point[column] - low) % stride, high + 1, stride)
        log_weights = np.empty(len(grid))
        for block in split_into_blocks(len(grid), max(len(point), term_count)):
            rows = np.tile(point, (len(grid[block]), 1))
            rows[:, column] = grid[block]
            log_weights[block] = elements.compute_terms(rows).sum(axis=1)
        weights = scipy.special.softmax(np.where(np.isfinite(log_weights), log_weights, -np.inf))
        first = np.searchsorted(visited, grid - distance)
        weights *= first == np.searchsorted(visited, grid + distance, "right")
        masses.append(weights.sum())
        if weights.max() > max_weight:
            max_weight, mode = weights.max(), point.copy()
            mode[column] = grid[weights.argmax()]
    return np.array(masses), mode
