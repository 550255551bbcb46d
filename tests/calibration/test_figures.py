import io

import numpy as np
import pytest

import truepost as tp
from truepost.calibration.results import ResultAccumulator, SimulationResult
from truepost.core.labels import Labels
from truepost.plots import figures


def create_report(ranks):
    accumulator = ResultAccumulator(len(ranks) + 1)
    for i, row in enumerate(ranks):
        accumulator.add(SimulationResult(i, {"$x_{": row}, ess=200, kept=100))
    accumulator.add(SimulationResult(len(ranks), error="no fit"))
    return accumulator.create_report(Labels(), alpha=0.01)


def test_failing_quantity_is_plotted_and_marked_outside_band():
    ranks = np.random.default_rng(1).random((300, 50))
    ranks[:, 37] = np.random.default_rng(2).beta(0.5, 0.5, 300)
    report = create_report(ranks)
    for figure in figures(report).values():
        figure.savefig(io.BytesIO())
        marked = [x for x in figure.axes if "outside" in x.get_legend_handles_labels()[1]]
        assert [axes.get_title() for axes in marked] == ["$x_{[37]\ntoo narrow"]
        assert len(figure.axes) == 12
    assert "FAIL" in report.plot().get_suptitle()


def test_report_without_ranks_has_only_overview():
    report = create_report([])
    assert figures(report) == {}
    assert "INCONCLUSIVE" in report.plot().get_suptitle()
    with pytest.raises(tp.InputError, match="no data"):
        report.plot("ecdf")
