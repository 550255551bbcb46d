"""The precision of recorded draws: a rounded draw represents every value that rounds to it."""

import numpy as np

from truepost.core.types import Array
from truepost.distributions.base import Marginal
from truepost.verdict.diagnostics import BLOCK_SIZE

# The relative error of a number written with six digits, as Stan writes them.
CSV_RELATIVE_PRECISION = 1e-5
# Draws count as rounded if a larger fraction of their moves lands on an earlier value.
MAX_TIE_FRACTION = 0.005
# The rounding step at a value is the smallest gap among this many distinct values on each side.
NEIGHBOR_COUNT = 4
# Unless ties are frequent, the distinct values next to an extreme are among this many draws.
END_GAP_WINDOW = 128


class Resolution:
    """The rounding of one variable's draws, shaped (chain, draw, element), inferred from ties.

    Attributes:
        move_count: How often each element changed from one draw to the next.
        distinct_count: How many different values each element took, unless it is discrete.
        step: The median distance between the values that a rounded element can take, else 0.
        extremes: The lowest and highest draw of each element, shaped (2, element).
        extreme_tolerance: How far each of those may be from its value before rounding.
    """

    def __init__(self, draws: Array, marginal: Marginal, sd: Array) -> None:
        chain_count, length, element_count = draws.shape
        flat = draws.reshape(-1, element_count)
        self._marginal, self._sd = marginal, sd
        self._steps: Array | None = None
        self.move_count, self.distinct_count, self.step = np.zeros((3, element_count))
        extremes = np.stack([flat.min(axis=0), flat.max(axis=0)])
        self.extremes = extremes.astype(float)
        self.extreme_tolerance = self._compute_float_error(extremes)
        has_point_mass = np.full(element_count, marginal.discrete)
        if marginal.has_atoms and not marginal.discrete:
            # Ties at a point mass are no sign of rounding.
            subset = flat[:: max(1, len(flat) // 64)]
            lower, upper = compute_cdf_interval(marginal, subset, self._compute_float_error(subset))
            has_point_mass = (upper - lower).mean(axis=0) > MAX_TIE_FRACTION
        width = max(1, BLOCK_SIZE // len(flat))
        for start in range(0, element_count, width):
            columns = slice(start, start + width)
            block = np.ascontiguousarray(flat[:, columns].T, dtype=float)
            by_chain = block.reshape(-1, chain_count, length)
            move_count = (by_chain[..., 1:] != by_chain[..., :-1]).sum(axis=(1, 2))
            self.move_count[columns] = move_count
            if marginal.discrete:
                continue
            gaps = np.diff(np.sort(block))
            end_gaps = np.stack([_find_end_gap(gaps), _find_end_gap(gaps[:, ::-1])])
            self.extreme_tolerance[:, columns] += end_gaps / 2
            self.distinct_count[columns] = (gaps > 0).sum(axis=1) + 1
            tie_count = move_count + 1 - self.distinct_count[columns]
            is_rounded = (tie_count > MAX_TIE_FRACTION * move_count) & ~has_point_mass[columns]
            for row in np.flatnonzero(is_rounded):
                if self._steps is None:
                    self._steps = np.zeros(flat.shape)
                self._steps[:, start + row] = steps = _compute_local_steps(block[row])
                self.step[start + row] = np.median(steps)

    def get_tolerance(self, draws: Array, rows: slice) -> Array | None:
        """How far the `draws` in `rows` may be from their values, or None if it cannot matter."""
        if self._steps is not None:
            return np.maximum(self._steps[rows] / 2, self._compute_float_error(draws))
        return self._compute_float_error(draws) if self._marginal.has_ties else None

    def _compute_float_error(self, draws: Array) -> Array:
        """A tolerance within which a draw matches a point mass that was computed another way."""
        size = np.abs(draws.astype(float))
        error = np.spacing(size) / 2 + size * np.finfo(float).eps + np.finfo(float).tiny
        if draws.dtype in (np.float16, np.float32):
            error = np.spacing(np.abs(draws)).astype(float) / 2
        if self._marginal.discrete:
            return np.maximum(error, np.fmin(CSV_RELATIVE_PRECISION * size, 1e-3 * self._sd))
        return error


def compute_cdf_interval(
    marginal: Marginal, draws: Array, tolerance: Array | None
) -> tuple[Array, Array]:
    """P(X < draw - tolerance) and P(X ≤ draw + tolerance), or the CDF twice with no tolerance."""
    values = draws.astype(float).reshape(len(draws), *marginal.shape)
    if tolerance is None:
        cdf = np.reshape(marginal.cdf(values), draws.shape)
        return cdf, cdf
    tolerance = tolerance.reshape(values.shape)
    lower, upper = marginal.compute_cdf_bounds(values - tolerance, values + tolerance)
    return np.reshape(lower, draws.shape), np.reshape(upper, draws.shape)


def _find_end_gap(gaps: Array) -> Array:
    """The smallest gap among the first few distinct values of each row, or 0 if there is none."""
    if (head := gaps[:, :END_GAP_WINDOW]).size < gaps.size and np.all(
        (head > 0).sum(axis=1) >= 2 * NEIGHBOR_COUNT
    ):
        gaps = head
    is_near = (gaps > 0) & (np.cumsum(gaps > 0, axis=1, dtype=np.int32) <= 2 * NEIGHBOR_COUNT)
    return np.nan_to_num(gaps.min(axis=1, where=is_near, initial=np.inf), posinf=0)


def _compute_local_steps(draws: Array) -> Array:
    """For each draw, the smallest gap between the distinct values around it."""
    values, positions = np.unique(draws, return_inverse=True)
    gaps = np.pad(np.diff(values), NEIGHBOR_COUNT, constant_values=np.inf)
    return np.lib.stride_tricks.sliding_window_view(gaps, 2 * NEIGHBOR_COUNT).min(axis=1)[positions]
