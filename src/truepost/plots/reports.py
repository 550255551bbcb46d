"""The figures of a Report."""

import textwrap
from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from truepost.core.text import escape_controls
from truepost.plots.causes import plot_cause
from truepost.plots.data import PlotVariable, select_variables
from truepost.plots.marginals import draw_densities, draw_ecdfs
from truepost.plots.mixing import MAX_CHAINS, draw_energy, draw_ranks, draw_traces
from truepost.plots.pairs import draw_pairs
from truepost.plots.style import ALERT_COLOR, PANEL_SIZE, StyledFigure, add_legend, create_grid
from truepost.verdict import Report

MAX_PANELS = 12
MAX_ROWS = 4
MAX_FIT_DRAWS = 4000


def _plot_overview(report: Report) -> Figure:
    variables, suffix = _select_with_suffix(report, MAX_ROWS)
    has_reference = all(variable.marginal for variable in variables)
    heading = f"{report.verdict.upper()}. {report.reason}"
    lines = textwrap.wrap(escape_controls(heading), 115, max_lines=4)
    figure = StyledFigure(3 * PANEL_SIZE[0] + 0.4, 2 * len(variables) + 0.9 + 0.2 * len(lines))
    title = f"{escape_controls(report.model)}{suffix}".lstrip(": ")
    figure.suptitle("\n".join(filter(None, [title, *lines])), fontsize=10)
    if not variables:
        return figure
    panels = figure.subplots(len(variables), 2 + has_reference, squeeze=False)
    draw_densities(list(panels[:, 0]), variables)
    draw_traces(list(panels[:, -1]), variables, report.chains.stats.get("diverging"))
    if has_reference:
        # An ECDF cannot show a discrepancy in dependence, so a pair plot replaces it.
        by_name = {variable.quantity.name: variable for variable in variables}
        pairs, ecdf_panels, ecdf_variables = [], [], []
        for axes, variable in zip(panels[:, 1], variables, strict=True):
            if variable.quantity.partner in by_name:
                pairs.append((axes, variable, by_name[variable.quantity.partner]))
            else:
                ecdf_panels.append(axes)
                ecdf_variables.append(variable)
        draw_pairs(pairs, report)
        draw_ecdfs(ecdf_panels, ecdf_variables, _compute_band_alpha(report))
    return _mark_failures(figure, list(panels[:, 0]), variables)


def _plot_fit(report: Report) -> Figure | None:
    if report.fit is None:
        return None
    draws = {}
    for name, values in report.chains.values.items():
        thinned = values[:, :: -(-values.shape[0] * values.shape[1] // MAX_FIT_DRAWS)]
        draws[name] = thinned.reshape(thinned.shape[0] * thinned.shape[1], *values.shape[2:])
    if not all(np.isfinite(values).all() for values in draws.values()):
        return None
    figure = StyledFigure()
    report.fit(figure, draws)
    return figure if figure.axes else None


def _plot_density(report: Report) -> Figure | None:
    variables, suffix = _select_with_suffix(report, MAX_PANELS)
    if not variables:
        return None
    title = "The draws"
    if variables[0].marginal:
        title += f" and the {variables[0].reference_label} density"
    figure, panels = create_grid(len(variables), title + suffix)
    draw_densities(panels, variables)
    return _mark_failures(figure, panels, variables)


def _plot_ecdf(report: Report) -> Figure | None:
    variables, suffix = _select_with_suffix(report, MAX_PANELS)
    if not variables or not variables[0].marginal:
        return None
    title = f"The ECDF minus the {variables[0].reference_label} CDF{suffix}"
    figure, panels = create_grid(len(variables), title)
    draw_ecdfs(panels, variables, _compute_band_alpha(report))
    return _mark_failures(figure, panels, variables)


def _plot_pairs(report: Report) -> Figure | None:
    variables, suffix = _select_with_suffix(report, MAX_ROWS)
    if len(variables) < 2:
        return None
    pairs = list(combinations(variables, 2))
    figure, panels = create_grid(len(pairs), f"Pair plots of the draws{suffix}", columns=3)
    figure.set_figheight(1.2 * figure.get_figheight())
    draw_pairs([(axes, *pair) for axes, pair in zip(panels, pairs, strict=True)], report)
    add_legend(figure)
    return figure


def _plot_trace(report: Report) -> Figure | None:
    variables, suffix = _select_with_suffix(report, MAX_ROWS)
    if not variables:
        return None
    if (chains := len(variables[0].draws)) > MAX_CHAINS:
        suffix += f" (the first {MAX_CHAINS} of {chains:,} chains)"
    figure = StyledFigure(3 * PANEL_SIZE[0], 1.9 * len(variables) + 0.9)
    figure.suptitle(f"Traces and ranks{suffix}" if chains > 1 else f"Traces{suffix}")
    widths = [2, 1] if chains > 1 else [1]
    panels = figure.subplots(len(variables), len(widths), squeeze=False, width_ratios=widths)
    draw_traces(list(panels[:, 0]), variables, report.chains.stats.get("diverging"))
    if chains > 1:
        for axes, variable in zip(panels[:, 1], variables, strict=True):
            draw_ranks(axes, variable, _compute_band_alpha(report))
    add_legend(figure)
    return figure


def _plot_energy(report: Report) -> Figure | None:
    energy = report.chains.stats.get("energy")
    if energy is None or energy.shape[1] < 10 or not np.all(energy.std(axis=1) > 0):
        return None
    figure = StyledFigure(7, 3.4)
    figure.suptitle("Energy: the marginal and transition distributions should have similar scales")
    density_axes, bfmi_axes = figure.subplots(1, 2, width_ratios=[5, 2])
    draw_energy(density_axes, bfmi_axes, energy)
    add_legend(figure)
    return figure


FIGURES: dict[str, Callable[[Report], Figure | None]] = {
    "overview": _plot_overview,
    "cause": plot_cause,
    "fit": _plot_fit,
    "density": _plot_density,
    "ecdf": _plot_ecdf,
    "pairs": _plot_pairs,
    "trace": _plot_trace,
    "energy": _plot_energy,
}


def _select_with_suffix(report: Report, max_count: int) -> tuple[list[PlotVariable], str]:
    """The quantities to draw, and a suffix for the title if some are omitted."""
    variables = select_variables(report, max_count + 1)
    if len(variables) > max_count:
        suffix = f": the worst {max_count} of {len(report.quantities):,} quantities"
        return variables[:max_count], suffix
    order = {quantity.name: index for index, quantity in enumerate(report.quantities)}
    return sorted(variables, key=lambda variable: order[variable.quantity.name]), ""


def _compute_band_alpha(report: Report) -> float:
    """Bonferroni's correction. It counts all quantities, since the worst are the ones shown."""
    return report.alpha / len(report.quantities)


def _mark_failures(
    figure: Figure, panels: Sequence[Axes], variables: Sequence[PlotVariable]
) -> Figure:
    for axes, variable in zip(panels, variables, strict=True):
        if variable.quantity.verdict == "fail":
            axes.set_title("fails", loc="right", color=ALERT_COLOR, fontweight="bold", pad=2)
    add_legend(figure)
    return figure
