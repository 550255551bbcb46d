"""The figures of each kind of report, by name."""

from collections.abc import Callable, Mapping
from typing import Any

from matplotlib.figure import Figure

from truepost.core.report import BaseReport
from truepost.errors import InputError
from truepost.plots import calibration, reports, scorecard
from truepost.plots.style import apply_style

# A function returns None if the report has no data for its figure.
_FIGURES: dict[str, Mapping[str, Callable[[Any], Figure | None]]] = {
    "comparison": reports.FIGURES,
    "calibration": calibration.FIGURES,
    "scorecard": scorecard.FIGURES,
}


@apply_style()
def figures(report: BaseReport) -> dict[str, Figure]:
    """Every figure that applies to the report, except the overview, by kind.

    A Report has "cause", "fit", "density", "ecdf", "pairs", "trace" and "energy", a Calibration
    "ecdf" and "coverage", and a Scorecard "ess".
    """
    functions = _FIGURES[report.kind].items()
    return {kind: fig for kind, plot in functions if kind != "overview" and (fig := plot(report))}


@apply_style()
def create_figure(report: BaseReport, kind: str = "overview") -> Figure:
    """One of `figures`, or an overview of the verdict and the worst quantities."""
    functions = _FIGURES[report.kind]
    if kind not in functions:
        raise InputError(f"kind must be one of {', '.join(functions)}, got {kind!r}.")
    if (figure := functions[kind](report)) is None:
        raise InputError(f"The report has no data for kind={kind!r}. {report.reason}")
    return figure
