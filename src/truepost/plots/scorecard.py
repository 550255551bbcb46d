"""The figure of a scorecard."""

from matplotlib.figure import Figure

from truepost.core.report import VERDICT_COLORS, BaseReport
from truepost.plots.style import StyledFigure, shorten_label


def _plot_ess(report: BaseReport) -> Figure:
    table = report.table
    figure = StyledFigure(7, 1.2 + 0.3 * len(table))
    figure.suptitle(f"{report.verdict.upper()}. {report.reason}")
    axes = figure.subplots()
    colors = [VERDICT_COLORS.get(verdict, "none") for verdict in table["verdict"]]
    bars = axes.barh(range(len(table)), table["ess_bulk"].fillna(0), color=colors)
    axes.bar_label(bars, table["verdict"], padding=3)
    axes.set_yticks(range(len(table)), map(shorten_label, table.index))
    axes.set(xlabel="smallest bulk ESS", ylabel="model", yinverted=True, xmargin=0.15)
    return figure


FIGURES = {"overview": _plot_ess, "ess": _plot_ess}
