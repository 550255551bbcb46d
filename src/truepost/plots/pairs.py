"""Panels of two quantities: the draws as points, with the reference's contours."""

from collections.abc import Sequence

import numpy as np
from arviz_stats.base import array_stats
from matplotlib.axes import Axes
from scipy.interpolate import interpn

from truepost.core.types import Array, Values
from truepost.plots.data import PlotVariable, compute_plot_ranges
from truepost.plots.style import ALERT_COLOR, DRAWS_COLOR, REFERENCE_COLOR
from truepost.verdict import Report
from truepost.verdict.tests.dependence import limit_reference_draws

MAX_POINTS = 2000
CONTOUR_DRAWS = 30_000
CONTOUR_PROBABILITIES = (0.95, 0.8, 0.5)
# A density estimate needs this many points, and a lower correlation than this.
MIN_CONTOUR_POINTS, MAX_CONTOUR_CORRELATION = 100, 0.998


def draw_pairs(panels: Sequence[tuple[Axes, PlotVariable, PlotVariable]], report: Report) -> None:
    """Draw each pair. Contours appear where the reference specifies their joint distribution."""
    variables = list(dict.fromkeys(variable for _, *pair in panels for variable in pair))
    ranges = dict(zip(variables, compute_plot_ranges(variables), strict=True))
    reference, rng = report.reference, np.random.default_rng(0)
    joint = [_is_joint(report, first, second) for _, first, second in panels]
    reference_draws: Values = {}
    if reference and any(joint):
        reference_draws = reference.draw(limit_reference_draws(reference, CONTOUR_DRAWS), rng)
    diverging = report.chains.stats.get("diverging")

    for (axes, *pair), is_joint in zip(panels, joint, strict=True):
        x, y = (_add_jitter(variable, variable.draws.ravel(), rng) for variable in pair)
        step = -(-len(x) // MAX_POINTS)
        points = x[::step], y[::step]
        axes.plot(*points, "o", color=DRAWS_COLOR, alpha=0.4, markersize=2.8, label="draws", mew=0)
        if diverging is not None and diverging.any():
            indices = np.flatnonzero(diverging)[:MAX_POINTS]
            points = x[indices], y[indices]
            axes.plot(*points, "x", color=ALERT_COLOR, markersize=4, label="divergence")
        limits = [_pad_range(variable, *ranges[variable]) for variable in pair]
        if is_joint:
            x, y = (_add_jitter(each, _select_element(reference_draws, each), rng) for each in pair)
            draw_contours(axes, x, y, limits, pair[0].reference_label)
        axes.locator_params(nbins=4)
        axes.set(xlabel=pair[0].label, ylabel=pair[1].label, xlim=limits[0], ylim=limits[1])


def _is_joint(report: Report, first: PlotVariable, second: PlotVariable) -> bool:
    if report.reference is None or first.marginal is None or second.marginal is None:
        return False
    names, groups = {first.quantity.variable, second.quantity.variable}, report.reference.joint
    return groups is None or any(names <= set(group) for group in groups)


def _select_element(draws_by_name: Values, variable: PlotVariable) -> Array:
    draws = draws_by_name[variable.quantity.variable]
    return np.reshape(draws, (len(draws), -1))[:, variable.quantity.index]


def _add_jitter(variable: PlotVariable, values: Array, rng: np.random.Generator) -> Array:
    """Add uniform noise to integers, to prevent overplotting."""
    is_integer = variable.discrete and np.all(variable.sorted_draws % 1 == 0)
    return values + (rng.uniform(-0.4, 0.4, len(values)) if is_integer else 0.0)


def _pad_range(variable: PlotVariable, low: float, high: float) -> tuple[float, float]:
    margin = 0.05 * (high - low) + 0.5 * variable.discrete
    return low - margin, high + margin


def draw_contours(
    axes: Axes, x: Array, y: Array, limits: list[tuple[float, float]], label: str
) -> None:
    """Draw the highest-density regions of the reference's draws `x` and `y`, within `limits`."""
    (left, right), (bottom, top) = limits
    x, y = (x - left) / (right - left), (y - bottom) / (top - bottom)
    is_inside = (np.abs(x - 0.5) < 0.5) & (np.abs(y - 0.5) < 0.5)
    x, y = x[is_inside], y[is_inside]
    if len(x) < MIN_CONTOUR_POINTS or not (x.std() > 0 and y.std() > 0):
        return
    if abs(np.corrcoef(x, y)[0, 1]) > MAX_CONTOUR_CORRELATION:
        # The contours of a nearly singular distribution coincide, so one line replaces them.
        order = np.argsort(x)[:: max(1, len(x) // 200)]
        line = left + x[order] * (right - left), bottom + y[order] * (top - bottom)
        axes.plot(*line, color=REFERENCE_COLOR, linewidth=1, label=f"{label} ridge")
        return
    probabilities = np.minimum(np.array(CONTOUR_PROBABILITIES) / is_inside.mean(), 0.995)
    density, *nodes = array_stats.kde2d(x, y, gridsize=(100, 100))
    # Zero padding closes the regions that reach an edge.
    density, nodes = np.pad(density, 1), [np.r_[t[0] - 1e-9, t, t[-1] + 1e-9] for t in nodes]
    # Quantiles of the density at the draws enclose the stated mass at any bandwidth.
    densities = interpn(nodes, density, np.column_stack([x, y]))
    levels = np.quantile(densities, 1 - probabilities)
    grid = left + nodes[0] * (right - left), bottom + nodes[1] * (top - bottom)
    axes.contour(
        *grid, density.T, np.unique(levels), colors=REFERENCE_COLOR, linewidths=1, zorder=3
    )
    axes.plot([], [], color=REFERENCE_COLOR, linewidth=1, label=f"{label} 50%, 80% and 95% regions")
