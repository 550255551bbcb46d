"""The figures of a calibration."""

import textwrap
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from truepost.calibration.report import Calibration
from truepost.calibration.uniformity import (
    ECDF_GRID,
    compute_confidence_band,
    compute_coverage,
    compute_ecdf_counts,
)
from truepost.core.text import escape_controls
from truepost.core.types import Array
from truepost.plots.marginals import draw_band
from truepost.plots.style import (
    ALERT_COLOR,
    DRAWS_COLOR,
    PANEL_SIZE,
    REFERENCE_COLOR,
    StyledFigure,
    add_legend,
    create_grid,
    shorten_label,
)

MAX_PANELS = 12
MAX_COLUMNS = 4
NOMINAL_COVERAGES = np.array([*np.arange(1, 10) / 10, 0.95, 0.99])


def _plot_panels(report: Calibration, kind: str) -> Figure | None:
    if not report.quantities:
        return None
    title, draw = _PANELS[kind]
    columns = report.select_worst_indices(MAX_PANELS)
    figure, panels = create_grid(len(columns), title + _format_truncation(report, columns))
    for axes, column in zip(panels, columns, strict=True):
        draw(axes, report, column)
        _set_title(axes, report, column)
    add_legend(figure)
    return figure


def _plot_overview(report: Calibration) -> Figure:
    columns = report.select_worst_indices(MAX_COLUMNS)
    figure = StyledFigure(PANEL_SIZE[0] * max(len(columns), 2), 2 * PANEL_SIZE[1] + 1.4)
    heading = escape_controls(f"{report.verdict.upper()}. {report.reason}")
    lines = textwrap.wrap(heading, int(12 * figure.get_figwidth()), max_lines=4)
    title = escape_controls(report.model) + _format_truncation(report, columns)
    figure.suptitle("\n".join([title, *lines]), fontsize=10)
    if columns:
        panels = figure.subplots(2, len(columns), squeeze=False)
        for upper_axes, lower_axes, column in zip(*panels, columns, strict=True):
            _draw_ecdf(upper_axes, report, column)
            _draw_coverage(lower_axes, report, column)
            _set_title(upper_axes, report, column)
        add_legend(figure)
    return figure


def _draw_ecdf(axes: Axes, report: Calibration, column: int) -> None:
    ranks = _get_ranks(report, column)
    ecdf = compute_ecdf_counts(ranks)[:, 0] / len(ranks)
    _draw_difference(axes, report, ECDF_GRID, ecdf, len(ranks))
    axes.set(xlabel="fractional rank of the true value", ylabel="ECDF − uniform")


def _draw_coverage(axes: Axes, report: Calibration, column: int) -> None:
    ranks = _get_ranks(report, column)
    coverage = compute_coverage(ranks, NOMINAL_COVERAGES)[:, 0]
    _draw_difference(axes, report, NOMINAL_COVERAGES, coverage, len(ranks))
    axes.set(xlabel="nominal coverage of the central interval", ylabel="empirical − nominal")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_difference(
    axes: Axes, report: Calibration, expected: Array, observed: Array, count: int
) -> None:
    x = np.r_[0, expected, 1]
    low, high = compute_confidence_band(expected, count, len(report.quantities), report.alpha)
    low, high, observed = (np.pad(fractions - expected, 1) for fractions in (low, high, observed))
    draw_band(axes, x, low, high)
    axes.plot(x, observed, color=DRAWS_COLOR, linewidth=1.4, label="simulations")
    if (is_outside := (observed < low) | (observed > high)).any():
        outliers = x[is_outside], observed[is_outside]
        axes.plot(*outliers, "o", color=ALERT_COLOR, markersize=3, label="outside")


def _get_ranks(report: Calibration, column: int) -> Array:
    ranks = report.ranks[:, column]
    return ranks[~np.isnan(ranks), None]


def _set_title(axes: Axes, report: Calibration, column: int) -> None:
    quantity = report.quantities[column]
    lines = [shorten_label(quantity.name), *textwrap.wrap(quantity.problem, 36)]
    axes.set_title("\n".join(lines), color=ALERT_COLOR if quantity.problem else REFERENCE_COLOR)


def _format_truncation(report: Calibration, columns: list[int]) -> str:
    total = len(report.quantities)
    return f": the worst {len(columns)} of {total:,} quantities" if total > len(columns) else ""


_PANELS: dict[str, tuple[str, Callable[[Axes, Calibration, int], None]]] = {
    "ecdf": ("The rank ECDF minus the uniform CDF", _draw_ecdf),
    "coverage": ("The coverage of central intervals", _draw_coverage),
}
FIGURES = {"overview": _plot_overview} | {
    kind: partial(_plot_panels, kind=kind) for kind in _PANELS
}
