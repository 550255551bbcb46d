"""The quantiles of many smooth densities that are tabulated at the integers, as a compiled loop."""

import numpy as np

from truepost.core.types import Array
from truepost.numerics.jit import compile_loop

# A linear density with a steeper relative slope would be negative within its cell.
MAX_SLOPE = 2.0


@compile_loop
def apply_quantiles(probabilities: Array, ends: Array, p: Array) -> None:
    """Replace each of `p` (point, draw) by that quantile of `probabilities` (cell, group, point).

    The density is linear within a cell, and a cell's mass is corrected for the curvature. The
    draws of group g end before the index `ends[g]`.
    """
    size, group_count, point_count = probabilities.shape
    edges, slopes = np.zeros(size + 1), np.empty(size)
    for group in range(group_count):
        for point in range(point_count):
            for cell in range(size):
                before = probabilities[max(cell - 1, 0), group, point]
                after = probabilities[min(cell + 1, size - 1), group, point]
                mass = (before + after + 22 * probabilities[cell, group, point]) / 24
                edges[cell + 1] = edges[cell] + mass
                slope = (after - before) / (2 * mass) if mass > 0 else 0.0
                slopes[cell] = min(max(slope, -MAX_SLOPE), MAX_SLOPE)
            for draw in range(ends[group - 1] if group else 0, ends[group]):
                target, cell, width = p[point, draw] * edges[size], 0, size
                # A binary search with no unpredictable branch.
                while width > 1:
                    half = width // 2
                    cell += half * (edges[cell + half] < target)
                    width -= half
                fraction = (target - edges[cell]) / (edges[cell + 1] - edges[cell])
                left = 1 - slopes[cell] / 2
                root = left + np.sqrt(max(left * left + 2 * slopes[cell] * fraction, 0.0))
                p[point, draw] = cell - 0.5 + (2 * fraction / root if fraction > 0 else 0.0)
