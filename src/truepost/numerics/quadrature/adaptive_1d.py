"""Adaptive Gauss-Lobatto quadrature, vectorized over many 1-D integrals ("lines").

The substitution x = center + scale * sinh(t) compresses the tails, and t is divided into panels.
The Lobatto nodes include the endpoints, so no discontinuity between panels goes undetected.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
from numpy.polynomial import legendre

from truepost.core.grouping import find_run_starts
from truepost.core.types import Array
from truepost.distributions.interpolation import ArcsinhTransform

ORDER = 13
_LEGENDRE = legendre.Legendre.basis(ORDER - 1)
NODES = np.concatenate([[-1], np.sort(_LEGENDRE.deriv().roots().real), [1]])
WEIGHTS = 2 / (ORDER * (ORDER - 1) * _LEGENDRE(NODES) ** 2)
# Values at the nodes, times this matrix, are Legendre coefficients.
TO_LEGENDRE = np.linalg.inv(legendre.legvander(NODES, ORDER - 1)).T
# sinh(150) is 1e65. A density that is not negligible there does not converge.
_MAX_T = 150
_MAX_ROUNDS = 80
# The nodes of a narrower panel would coincide after rounding.
_MIN_RELATIVE_WIDTH = 1e-14
# A local maximum is unresolved if the log density drops by more than this to the next node.
_MAX_RESOLVED_DROP = 4
# A node whose log density is this far below the line's log mass is outside its effective support.
_MAX_SUPPORT_DEFICIT = 30
# A panel that cannot be divided may exceed the log tolerance by this much.
_MAX_INDIVISIBLE_EXCESS = 3
# One step between nodes is a discontinuity if it holds this fraction of a panel's variation.
# At the ends a smooth density can be steep too, so the threshold is higher.
_INTERIOR_JUMP_FRACTION, _END_JUMP_FRACTION = 0.7, 0.95
# A new tail panel has at least this width in t, and at least this fraction of |t|.
_MIN_TAIL_WIDTH, _TAIL_GROWTH = 0.8, 0.5


class ConvergenceError(Exception):
    """Refinement ended before the error reached the tolerance."""


@dataclass
class Panels:
    """Intervals [left, right] in t, sorted by line and then by position.

    Attributes:
        values: The log density per unit of t, shaped (panel, ORDER).
        child_indices: The index of each node's inner integral, in nested quadrature.
    """

    line: Array
    left: Array
    right: Array
    values: Array
    child_indices: Array

    def __getitem__(self, index: Array) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    @classmethod
    def concatenate_sorted(cls, parts: Sequence[Self]) -> Self:
        joined = cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))
        return joined[np.lexsort((joined.left, joined.line))]

    @property
    def half_widths(self) -> Array:
        return (self.right - self.left) / 2

    def map_nodes(self, nodes: Array = NODES) -> Array:
        """Map nodes in [-1, 1] to t in each panel, shaped (panel, node)."""
        return _map_to_interval(self.left, self.right, nodes)

    def compute_relative_densities(self) -> tuple[Array, Array]:
        """The density at the nodes relative to each panel's maximum, and the log maximum."""
        log_max = self.values.max(axis=1)
        return np.exp(self.values - np.where(log_max > -np.inf, log_max, 0)[:, None]), log_max


@dataclass
class LineIntegrals:
    """Converged 1-D integrals: their sinh substitutions, panels and log values."""

    center: Array
    scale: Array
    panels: Panels
    log_mass: Array

    def to_x(self, line: Array, t: Array) -> Array:
        return self.center[line] + self.scale[line] * np.sinh(t)

    @cached_property
    def support(self) -> Array:
        """The first and last node of each line with non-negligible mass, shaped (line, 2)."""
        panels, starts = self.panels, find_run_starts(self.panels.line)
        is_significant = panels.values > self.log_mass[panels.line, None] - _MAX_SUPPORT_DEFICIT
        x = np.where(is_significant, self.to_x(panels.line[:, None], panels.map_nodes()), np.nan)
        ends = [end.reduceat(end.reduce(x, axis=1), starts) for end in (np.fmin, np.fmax)]
        return np.column_stack(ends)


@dataclass
class Accuracy:
    """The tolerances of a panel, which is accepted if its error is below either.

    Attributes:
        relative: The tolerance as a fraction of the line's integral.
        log_floor: The log of the absolute tolerance, shaped (line,).
        tail: The fraction of the tolerance below which a tail is truncated.
    """

    relative: float
    log_floor: Array
    tail: float


def integrate_lines(
    evaluate: Callable[[Array, Array, Array], tuple[Array, Array]],
    find_edges: bool,
    center: Array,
    scale: Array,
    breakpoints: Array,
    bounds: Array,
    accuracy: Accuracy,
) -> LineIntegrals:
    """Integrate each line, subdividing and extending its panels as needed.

    Args:
        evaluate: From lines (p,), positions (p, ORDER) and the log of dx/dt there, gives the log
            density and a child index for each node.
        find_edges: Whether to locate the edges of the support point by point.
        breakpoints: The ends of the initial panels, shaped (line, any), in any order.
        bounds: The minimum and maximum positions that may be evaluated, shaped (line, 2).
    """
    transform = ArcsinhTransform(center[:, None], scale[:, None])
    limits = transform.forward(bounds).clip(-_MAX_T, _MAX_T)
    cuts = transform.forward(breakpoints).clip(limits[:, :1], limits[:, 1:])
    # A line that starts out of bounds is searched from one bound to the other.
    is_outside = ~(np.fmax.reduce(cuts, axis=1) > np.fmin.reduce(cuts, axis=1))
    cuts[is_outside, :2] = limits[is_outside]
    line, left, right = _split_at(np.arange(len(center)), cuts)
    log_mass = np.full(len(center), -np.inf)
    finished: list[Panels] = []
    kept: list[Panels] = []

    def evaluate_in_t(line: Array, t: Array) -> tuple[Array, Array]:
        log_jacobian = np.log(scale[line, None] * np.cosh(t))
        x = center[line, None] + scale[line, None] * np.sinh(t)
        values, child_indices = evaluate(line, x, log_jacobian)
        return values + log_jacobian, child_indices

    for _ in range(_MAX_ROUNDS):
        t = _map_to_interval(left, right, NODES)
        new_panels = Panels(line, left, right, *evaluate_in_t(line, t))
        panels = Panels.concatenate_sorted([*kept, new_panels])
        densities, log_max = panels.compute_relative_densities()
        log_unit = log_max + np.log(panels.half_widths)
        starts = find_run_starts(panels.line)
        panel_log_masses = log_unit + np.log(densities @ WEIGHTS)
        log_mass[panels.line[starts]] = np.logaddexp.reduceat(panel_log_masses, starts)
        log_tolerance = np.maximum(log_mass + np.log(accuracy.relative), accuracy.log_floor)
        log_tolerance = log_tolerance[panels.line]

        excess = log_unit + np.log(_estimate_rule_error(densities)) - log_tolerance
        peak = _find_unresolved_peaks(panels, starts, log_tolerance)
        jacobian = scale[panels.line] * np.cosh(panels.left)
        min_width = _MIN_RELATIVE_WIDTH * (np.abs(center[panels.line]) + jacobian)
        is_divisible = panels.half_widths * jacobian > min_width
        if (excess[~is_divisible] > _MAX_INDIVISIBLE_EXCESS).any():
            raise ConvergenceError
        needs_split = ((excess > 0) | (peak >= 0)) & is_divisible
        has_edge = needs_split & find_edges & (peak < 0) & (panels.values.min(axis=1) == -np.inf)
        is_interior = needs_split & ~has_edge
        cuts = _choose_cuts(panels[is_interior], densities[is_interior], peak[is_interior])
        intervals = [
            _split_at(panels.line[is_interior], cuts),
            _extend_tails(panels, starts, log_tolerance + np.log(accuracy.tail), limits),
        ]
        if has_edge.any():
            intervals.append(_bracket_edges(evaluate_in_t, panels[has_edge], accuracy.relative))
        line, left, right = (np.concatenate(parts) for parts in zip(*intervals, strict=True))

        is_active = np.zeros(len(center), bool)
        is_active[line] = True
        finished.append(panels[~is_active[panels.line]])
        if not len(line):
            return LineIntegrals(center, scale, Panels.concatenate_sorted(finished), log_mass)
        kept = [panels[is_active[panels.line] & ~needs_split]]
    raise ConvergenceError


def _map_to_interval(left: Array, right: Array, nodes: Array) -> Array:
    return left[:, None] * (1 - nodes) / 2 + right[:, None] * (1 + nodes) / 2


def _split_at(line: Array, cuts: Array) -> tuple[Array, Array, Array]:
    """The panels between the cuts in each row."""
    cuts = np.sort(cuts, axis=1)
    row, column = np.nonzero(cuts[:, 1:] > cuts[:, :-1])
    return line[row], cuts[row, column], cuts[row, column + 1]


def _estimate_rule_error(densities: Array) -> Array:
    """The error of each panel's rule, from how its last Legendre coefficients decay."""
    series = densities @ TO_LEGENDRE[:, -6:]
    early, middle, late = np.hypot(series[:, ::2], series[:, 1::2]).T + 1e-300
    decay = np.maximum(late / middle, middle / early)
    return np.maximum(late, middle * np.minimum(decay, 1) / 2) * np.clip(1.5 * decay, 0.1, 1) ** 3


def _find_unresolved_peaks(panels: Panels, starts: Array, log_tolerance: Array) -> Array:
    """In each panel, the index of a local maximum that the nodes do not resolve, or -1."""
    values = panels.values
    before, after = np.roll(values[:, -2], 1), np.roll(values[:, 1], -1)
    before[starts] = after[starts - 1] = np.inf
    steps = np.diff(np.column_stack([before, values, after]), axis=1)
    row, node = np.nonzero((steps[:, :-1] > 0) & (steps[:, 1:] <= 0))
    drops = np.stack([steps[row, node], -steps[row, node + 1]])
    drop = np.where(np.isfinite(drops), drops, 0).max(axis=0)
    is_significant = values[row, node] + 3 * drop > log_tolerance[row]
    is_unresolved = (drop > _MAX_RESOLVED_DROP) & is_significant
    peak = np.full(len(values), -1)
    peak[row[is_unresolved]] = node[is_unresolved]
    return peak


def _choose_cuts(panels: Panels, densities: Array, peak: Array) -> Array:
    """Cut points in t: around an unresolved peak, an edge or a jump, or else at the midpoint."""
    jumps = np.abs(np.diff(densities, axis=1))
    edges = np.diff(np.isfinite(panels.values), axis=1)
    node = (jumps + edges).argmax(axis=1)
    is_inside = (node > 0) & (node < ORDER - 2)
    min_fraction = np.where(is_inside, _INTERIOR_JUMP_FRACTION, _END_JUMP_FRACTION)
    is_abrupt = edges.any(axis=1) | (jumps.max(axis=1) > min_fraction * jumps.sum(axis=1))
    low = np.where(peak >= 0, peak - 1, np.where(is_abrupt, node, ORDER // 2))
    high = np.where(peak >= 0, peak + 1, np.where(is_abrupt, node + 1, ORDER // 2))
    ends = np.zeros(len(peak), int)
    node_indices = np.column_stack([ends, low, high, ends + ORDER - 1]).clip(0, ORDER - 1)
    return np.take_along_axis(panels.map_nodes(), node_indices, axis=1)


def _bracket_edges(
    evaluate_in_t: Callable[[Array, Array], tuple[Array, Array]], panels: Panels, tolerance: float
) -> tuple[Array, Array, Array]:
    """Locate an edge of the support in each panel by trisection, and split the panel there."""
    rows, is_inside = np.arange(len(panels.line)), panels.values > -np.inf
    node = np.diff(is_inside, axis=1).argmax(axis=1)
    low, high = panels.map_nodes()[rows, node], panels.map_nodes()[rows, node + 1]
    for _ in range(int(np.log(tolerance) / np.log(1 / 3))):
        t = _map_to_interval(low, high, np.linspace(-1, 1, 4))
        is_same_side = (evaluate_in_t(panels.line, t[:, 1:3])[0] > -np.inf) == is_inside[:, :1]
        passed = is_same_side.cumprod(axis=1).sum(axis=1)
        low, high = t[rows, passed], t[rows, passed + 1]
    sides = np.column_stack([panels.left, low, high, panels.right]).reshape(-1, 2)
    return _split_at(np.repeat(panels.line, 2), sides)


def _extend_tails(
    panels: Panels, starts: Array, log_threshold: Array, limits: Array
) -> tuple[Array, Array, Array]:
    """A further panel at each end of a line where the density is rising or not yet negligible."""
    lasts = np.append(starts[1:], len(panels.line))[: len(starts)] - 1
    rows = np.concatenate([starts, lasts])
    side = np.repeat([0, 1], len(starts))
    t = np.where(side, panels.right[rows], panels.left[rows])
    end, inner = panels.values[rows, -side], panels.values[rows, 1 - 3 * side]
    is_significant = end > log_threshold[rows]
    if (is_significant & (np.abs(t) >= _MAX_T)).any():
        raise ConvergenceError
    line = panels.line[rows]
    next_t = t + (2 * side - 1) * np.maximum(_MIN_TAIL_WIDTH, _TAIL_GROWTH * np.abs(t))
    cuts = np.column_stack([t, next_t.clip(limits[line, 0], limits[line, 1])])
    needs_extension = is_significant | (end > inner)
    return _split_at(line[needs_extension], cuts[needs_extension])
