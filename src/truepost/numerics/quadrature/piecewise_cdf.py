"""Piecewise cubic Hermite CDFs of converged 1-D integrals."""

import numpy as np
from numpy.polynomial import legendre

from truepost.core.types import Array
from truepost.distributions.interpolation import ArcsinhTransform
from truepost.numerics.quadrature.adaptive_1d import (
    ORDER,
    TO_LEGENDRE,
    WEIGHTS,
    LineIntegrals,
    Panels,
)

# Finite substitutes for a log density of -inf, and for the t of an infinite x.
_MIN_LOG_DENSITY, _INFINITE_T = -1e9, 1e3
# A floor on the relative slope, which bounds a Newton step where the density vanishes.
_MIN_NEWTON_SLOPE = 0.2


def interpolate_density(panels: Panels, nodes: Array) -> Array:
    """The density at nodes in [-1, 1] of each panel, relative to the panel's maximum."""
    densities, log_max = panels.compute_relative_densities()
    interpolation_matrix = TO_LEGENDRE @ legendre.legvander(nodes, ORDER - 1).T
    logs = np.fmax(panels.values - log_max[:, None], _MIN_LOG_DENSITY)
    log_error = np.abs(logs @ TO_LEGENDRE[:, -2:]).sum(axis=1)
    linear_error = np.abs(densities @ TO_LEGENDRE[:, -2:]).sum(axis=1)
    # The log of a density is usually the smoother, and it keeps the tails' relative accuracy.
    uses_log = (log_error < 3 * linear_error + 1e-6) & (log_max > -np.inf)
    result = (densities @ interpolation_matrix).clip(0)
    result[uses_log] = np.exp(logs[uses_log] @ interpolation_matrix)
    return result


class PiecewiseCdf:
    """The CDF of each line, as a monotone cubic on `cell_count` cells per panel.

    Methods take a line index and a value, as arrays of equal shape.
    """

    def __init__(self, lines: LineIntegrals, cell_count: int) -> None:
        panels = self.panels = lines.panels
        self.lines, self.cell_count = lines, cell_count
        densities, log_max = panels.compute_relative_densities()
        max_densities = np.exp(log_max - lines.log_mass[panels.line])
        panel_masses = max_densities * panels.half_widths * (densities @ WEIGHTS)
        grid = interpolate_density(panels, np.linspace(-1, 1, 2 * cell_count + 1))
        left, middle, right = grid[:, :-1:2], grid[:, 1::2], grid[:, 2::2]
        simpson = (left + 4 * middle + right) / 6
        masses = np.nan_to_num(simpson * (panel_masses / simpson.sum(axis=1))[:, None])
        self.masses = masses.ravel()
        # Slopes of at most 3 keep the cubic monotone (Fritsch and Carlson, 1980).
        self.slopes = [np.nan_to_num(end / simpson).clip(0, 3).ravel() for end in (left, right)]
        totals = masses.sum(axis=1)
        before = np.cumsum(totals) - totals
        before -= before[np.searchsorted(panels.line, panels.line)]
        self.cdf_values = (before[:, None] + np.cumsum(masses, axis=1) - masses).ravel()
        # Complex numbers sort by their real part first, so one search serves every line.
        self._position_keys = panels.line + 1j * panels.left
        self._nonempty_cells = np.flatnonzero(self.masses > 0)
        cell_lines = panels.line[self._nonempty_cells // cell_count]
        self._probability_keys = cell_lines + 1j * self.cdf_values[self._nonempty_cells].clip(0)

    def evaluate(self, line: Array, x: Array) -> tuple[Array, Array]:
        """The CDF and the density at x."""
        transform = ArcsinhTransform(self.lines.center[line], self.lines.scale[line])
        t = transform.forward(x).clip(-_INFINITE_T, _INFINITE_T)
        panel = _search_keys(self._position_keys, line, np.nan_to_num(t))
        half_width = self.panels.half_widths[panel]
        offset = (t - self.panels.left[panel]) / half_width * self.cell_count / 2
        cell_in_panel = np.nan_to_num(offset).clip(0, self.cell_count - 1).astype(int)
        cell = panel * self.cell_count + cell_in_panel
        cell_cdf, slope = self._evaluate_cubic(cell, (offset - cell_in_panel).clip(0, 1))
        cdf = np.where(t == _INFINITE_T, 1, self.cdf_values[cell] + self.masses[cell] * cell_cdf)
        is_outside = (offset < 0) | (offset > self.cell_count)
        return cdf.clip(0, 1), np.where(is_outside, 0, self._compute_density(line, cell, t, slope))

    def invert(
        self, line: Array, probability: Array, steps: int = 8
    ) -> tuple[Array, Array, Array, Array]:
        """The quantile by Newton's method, its density, its panel and its offset in [-1, 1]."""
        cell = self._nonempty_cells[_search_keys(self._probability_keys, line, probability)]
        target_cdf = ((probability - self.cdf_values[cell]) / self.masses[cell]).clip(0, 1)
        fraction = target_cdf
        for _ in range(steps):
            cell_cdf, slope = self._evaluate_cubic(cell, fraction)
            step = (cell_cdf - target_cdf) / np.maximum(slope, _MIN_NEWTON_SLOPE)
            fraction = (fraction - step).clip(0, 1)
        panel, cell_in_panel = np.divmod(cell, self.cell_count)
        offset = 2 * (cell_in_panel + fraction) / self.cell_count
        t = self.panels.left[panel] + offset * self.panels.half_widths[panel]
        density = self._compute_density(line, cell, t, slope)
        return self.lines.to_x(line, t), density, panel, offset - 1

    def is_unbounded(self, line: Array) -> tuple[Array, Array]:
        """Whether each line's density extends past its first node, and past its last."""
        first = np.searchsorted(self.panels.line, line)
        last = np.searchsorted(self.panels.line, line, side="right") - 1
        return self.panels.values[first, 0] > -np.inf, self.panels.values[last, -1] > -np.inf

    def _evaluate_cubic(self, cell: Array, u: Array) -> tuple[Array, Array]:
        first, last = self.slopes[0][cell], self.slopes[1][cell]
        square, cube = 3 - 2 * first - last, first + last - 2
        return u * (first + u * (square + u * cube)), first + u * (2 * square + 3 * u * cube)

    def _compute_density(self, line: Array, cell: Array, t: Array, slope: Array) -> Array:
        width = 2 * self.panels.half_widths[cell // self.cell_count] / self.cell_count
        return self.masses[cell] * slope / (width * self.lines.scale[line] * np.cosh(t))


def _search_keys(keys: Array, line: Array, value: Array) -> Array:
    """The last key of each line that is at most the value, or else the line's first."""
    if keys[0].real == keys[-1].real:
        return (np.searchsorted(keys.imag, value, side="right") - 1).clip(0)
    index = (np.searchsorted(keys, line + 1j * value, side="right") - 1).clip(0)
    return np.minimum(index + (keys[index].real < line), len(keys) - 1)
