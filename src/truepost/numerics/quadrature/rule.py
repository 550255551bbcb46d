"""Nested 1-D integrals, and the quadrature rules and draws that they yield."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truepost.core.types import Array
from truepost.numerics.quadrature.adaptive_1d import NODES, WEIGHTS, LineIntegrals
from truepost.numerics.quadrature.piecewise_cdf import PiecewiseCdf, interpolate_density

# The cells per panel of a CDF table, and the Newton steps that invert it, on the outermost level
# and on the inner ones. Only the outermost level is a marginal; the others are proposals.
_OUTER_CELL_COUNT, _INNER_CELL_COUNT = 32, 8
_OUTER_NEWTON_STEPS, _INNER_NEWTON_STEPS = 6, 3


@dataclass
class QuadratureRule:
    """Nodes shaped (n, d), with the problem index and the log weight of each."""

    points: Array
    problem_index: Array
    log_weights: Array

    def __getitem__(self, index: Array | slice) -> QuadratureRule:
        return QuadratureRule(*(array[index] for array in vars(self).values()))

    def __add__(self, other: QuadratureRule) -> QuadratureRule:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return QuadratureRule(*map(np.concatenate, pairs))


@dataclass
class NestedIntegral:
    """An iterated integral. Each node's child index refers to a line of the next level.

    Attributes:
        order: The coordinate of each level, outermost first.
        levels: The integrals at each nesting depth. The outermost has one line for each problem.
    """

    order: Array
    levels: list[LineIntegrals]

    @property
    def log_mass(self) -> Array:
        return self.levels[0].log_mass

    @cached_property
    def tables(self) -> list[PiecewiseCdf]:
        cell_counts = [_OUTER_CELL_COUNT] + [_INNER_CELL_COUNT] * (len(self.levels) - 1)
        return list(map(PiecewiseCdf, self.levels, cell_counts, strict=True))

    def build_rule(self, subdivisions: int = 1, boundary_only: bool = False) -> QuadratureRule:
        """The nodes, with each innermost panel subdivided by interpolation.

        With `boundary_only`, only the ends of each outermost line, weighted by the tail remainder.
        """
        problem_index = children = np.arange(len(self.log_mass))
        points, log_weights = np.empty((len(children), 0)), np.zeros(len(children))
        for depth, lines in enumerate(self.levels):
            parent = np.full(len(lines.center), -1)
            parent[children] = np.arange(len(children))
            panels = lines.panels[parent[lines.panels.line] >= 0]
            nodes, values = NODES, panels.values
            weights = panels.half_widths[:, None] * WEIGHTS
            is_innermost = depth == len(self.levels) - 1
            if is_innermost and subdivisions > 1:
                offsets = 2 * np.arange(subdivisions)[:, None]
                nodes = ((NODES + 1 + offsets) / subdivisions - 1).ravel()
                values = np.log(interpolate_density(panels, nodes)) + values.max(axis=1)[:, None]
                weights = np.tile(weights, subdivisions) / subdivisions
            if boundary_only and depth == 0:
                weights = np.zeros(values.shape)
                weights[:, 0] = np.diff(panels.line, prepend=-1) != 0
                weights[:, -1] = np.diff(panels.line, append=-1) != 0
                log_drops = np.abs(values[:, [1, -2]] - values[:, [0, -1]])
                tail_lengths = 4 * panels.half_widths[:, None] * (NODES[1] + 1) / log_drops
                weights[:, [0, -1]] *= np.fmin(tail_lengths, 1)
            row, node = np.nonzero((values > -np.inf) & (weights > 0))
            line, t = panels.line[row], panels.map_nodes(nodes)[row, node]
            points = np.column_stack([points[parent[line]], lines.to_x(line, t)])
            factor = values[row, node] if is_innermost else np.log(lines.scale[line] * np.cosh(t))
            log_weights = log_weights[parent[line]] + np.log(weights[row, node]) + factor
            problem_index = problem_index[parent[line]]
            if not is_innermost:
                children = panels.child_indices[row, node]
        return QuadratureRule(points[:, np.argsort(self.order)], problem_index, log_weights)

    def transform_uniforms(self, problem_index: Array, uniforms: Array) -> tuple[Array, Array]:
        """The inverse Rosenblatt transform of uniforms shaped (n, d), and its log density.

        A conditional quantile is interpolated between the lines at the neighboring outer nodes.
        """
        line, weights = problem_index[:, None], np.ones((len(problem_index), 1))
        points, log_density = np.empty(uniforms.shape), np.zeros(len(problem_index))
        for depth, (axis, table) in enumerate(zip(self.order, self.tables, strict=True)):
            probabilities = np.broadcast_to(uniforms[:, depth, None], line.shape)
            steps = _INNER_NEWTON_STEPS if depth else _OUTER_NEWTON_STEPS
            x, density, panel, offset = table.invert(line, probabilities, steps)
            points[:, axis] = (weights * x).sum(axis=1)
            log_density -= np.log(np.where(weights > 0, weights / density, 0).sum(axis=1))
            if depth == len(self.levels) - 1:
                break
            node = (np.searchsorted(NODES, offset) - 1).clip(0, len(NODES) - 2)
            sides = panel[..., None], node[..., None] + np.arange(2)
            t = table.panels.map_nodes()[sides]
            low, high = np.moveaxis(table.lines.to_x(line[..., None], t), -1, 0)
            upper_weight = np.nan_to_num((x - low) / (high - low)).clip(0, 1)
            has_mass = table.panels.values[sides] > -np.inf
            side_weights = np.stack([1 - upper_weight, upper_weight], axis=-1)
            weights = (weights[..., None] * side_weights * has_mass).reshape(len(problem_index), -1)
            weights /= weights.sum(axis=1, keepdims=True)
            line = table.panels.child_indices[sides].reshape(len(problem_index), -1)
        return points, log_density
