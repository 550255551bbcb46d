"""The figure that shows the cause of a bad run."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from truepost.core.findings import CauseFigure, FigureAxis
from truepost.core.text import escape_controls
from truepost.core.types import Array
from truepost.plots.data import RANGE_PROBABILITIES, compute_plot_range
from truepost.plots.marginals import BIN_COUNT
from truepost.plots.pairs import MAX_POINTS, draw_contours
from truepost.plots.style import (
    ALERT_COLOR,
    DRAWS_COLOR,
    PALETTE,
    REFERENCE_COLOR,
    StyledFigure,
    add_legend,
    shorten_label,
)
from truepost.verdict import Report
from truepost.verdict.gaps import has_gap

# Without the orange hues, which mark divergences, and black, which marks the reference.
CHAIN_COLORS = [PALETTE[index] for index in (0, 2, 5, 7, 3)]
# More divergences would hide the draws.
MAX_DIVERGENCES = 300
MAX_LABEL_LENGTH, MAX_TITLE_LENGTH = 80, 90


def plot_cause(report: Report) -> Figure | None:
    """The draws and divergences over the reference's contours, beside the marginal of y."""
    if (cause := report.cause_figure) is None:
        return None
    figure = StyledFigure(8.4, 4.8)
    figure.suptitle(textwrap.fill(escape_controls(cause.title), MAX_TITLE_LENGTH, max_lines=2))
    axes, marginal_axes = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    limits = _compute_limits(cause.y)
    _draw_points(axes, cause, report.chains.stats.get("diverging"))
    axes.set(xlabel="draw", ylabel=shorten_label(cause.y.label, MAX_LABEL_LENGTH), ylim=limits)
    label = "estimated" if report.is_reference_estimated else "exact"
    if cause.x is not None:
        x_limits = _compute_limits(cause.x)
        if cause.x.reference is not None and cause.y.reference is not None:
            _draw_reference(axes, cause.x.reference, cause.y.reference, [x_limits, limits], label)
        axes.set(xlabel=shorten_label(cause.x.label, MAX_LABEL_LENGTH), xlim=x_limits)
    _draw_marginal(marginal_axes, cause.y, limits, label)
    add_legend(figure, column_width=1.6)
    return figure


def _compute_limits(axis: FigureAxis) -> tuple[float, float]:
    samples = [x[np.isfinite(x)] * 1.0 for x in (axis.draws, axis.reference) if x is not None]
    low, high = compute_plot_range([np.quantile(x, RANGE_PROBABILITIES) for x in samples])
    if axis.marked is not None:
        center = float(np.median(axis.marked))
        low, high = min(low, center), max(high, center)
    return low - 0.05 * (high - low), high + 0.05 * (high - low)


def _draw_points(axes: Axes, cause: CauseFigure, diverging: Array | None) -> None:
    y = cause.y.draws
    x = np.broadcast_to(np.arange(y.shape[1]), y.shape) if cause.x is None else cause.x.draws
    step = -(-y.size // (2 * MAX_POINTS))
    for chain in range(len(y)):
        color = CHAIN_COLORS[chain % len(CHAIN_COLORS)]
        axes.plot(x[chain, ::step], y[chain, ::step], "o", color=color, alpha=0.5, ms=2.6, mew=0)
        if len(y) <= len(CHAIN_COLORS):
            axes.plot([], [], "o", color=color, markersize=4, label=f"chain {chain}")
    if diverging is not None and diverging.any():
        rows = np.flatnonzero(diverging)
        rows = rows[:: -(-len(rows) // MAX_DIVERGENCES)]
        axes.plot(x.flat[rows], y.flat[rows], "x", color=ALERT_COLOR, ms=5, label="divergence")
    if (marked := cause.y.marked) is not None:
        positions = np.linspace(0, y.shape[1], len(marked) + 2)[1:-1]
        positions = positions if cause.x is None or cause.x.marked is None else cause.x.marked
        size = 12 if len(marked) == 1 else 5
        axes.plot(positions, marked, "*", color=REFERENCE_COLOR, ms=size, label=cause.marker_label)


def _draw_reference(
    axes: Axes, x: Array, y: Array, limits: list[tuple[float, float]], label: str
) -> None:
    """Contours, or points if the modes are so far apart that one bandwidth would distort them."""
    if not (has_gap(x) or has_gap(y)):
        draw_contours(axes, x, y, limits, label)
        return
    points = x[:MAX_POINTS], y[:MAX_POINTS]
    axes.plot(*points, ".", color=REFERENCE_COLOR, ms=1.5, zorder=1, label="reference draws")


def _draw_marginal(axes: Axes, axis: FigureAxis, limits: tuple[float, float], label: str) -> None:
    edges = np.linspace(*limits, BIN_COUNT + 1)
    if np.all(axis.draws % 1 == 0):
        width = np.ceil(edges[1] - edges[0])
        edges = np.arange(np.floor(limits[0]) - 0.5, limits[1] + width, width)
    styles: list[tuple[Array | None, dict[str, Any]]] = [
        (axis.draws, {"fill": True, "color": DRAWS_COLOR, "alpha": 0.55, "label": "all draws"}),
        (axis.reference, {"color": REFERENCE_COLOR, "label": f"{label} marginal"}),
    ]
    for values, style in styles:
        if values is not None:
            density = np.histogram(values * 1.0, edges)[0] / values.size / np.diff(edges)
            axes.stairs(density, edges, orientation="horizontal", **style)
    axes.set(xlabel="density", xticks=[])
