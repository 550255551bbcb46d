"""Reports that truepost 0.1.0 saved. Every later version must read these files, unmodified."""

from datetime import date
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import truepost as tp

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"


def test_format_1_comparison_loads():
    report = tp.load(FIXTURE_DIRECTORY / "comparison.zip")
    assert (report.model, report.verdict, report.seed) == ("example", "pass", 1)
    assert report.hyperparameters == {"a": (3, 5), "bound": np.inf}
    assert list(report.table.index) == ["theta[2020-01-02]", "theta[2020-01-03]", "sigma"]
    second_day = report.draws.posterior["theta"].sel(day=date(2020, 1, 3))
    assert second_day.shape == (2, 300)
    assert float(second_day.mean()) == pytest.approx(report.quantities[1].mean)

    reference = report.reference
    assert reference.log_evidence == -4.25
    assert reference.mean("theta") == pytest.approx([3 / 5, 5 / 7])
    assert reference.cdf("sigma", 1.5) == pytest.approx(stats.invgamma.cdf(2.25, 4, 0, 9), abs=1e-3)
    assert reference.sample(5, seed=0)["theta"].shape == (5, 2)
    assert len(report.plot("fit").axes[0].images) == 1


def test_format_1_calibration_loads():
    report = tp.load(FIXTURE_DIRECTORY / "calibration.zip")
    assert (report.model, report.verdict, report.simulations) == ("beta-bernoulli", "pass", 100)
    assert report.ranks.shape == (100, len(report.table))
    assert "theta" in str(report)
