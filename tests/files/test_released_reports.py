"""Format 1 archives of each reference method, beside the JSON that truepost 0.1.0 gave for them."""

import json
from pathlib import Path

import numpy as np
import pytest

import truepost as tp

FORMAT_1 = Path(__file__).parent / "format_1"
NAMES = sorted(path.stem for path in FORMAT_1.glob("*.json"))


def assert_contains(actual, expected):
    """Later releases may add keys, and must keep every saved value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", NAMES)
def test_report_loads_with_every_saved_value(name):
    report = tp.load(FORMAT_1 / f"{name}.zip")
    expected = json.loads((FORMAT_1 / f"{name}.json").read_text())
    assert_contains(json.loads(json.dumps(report.to_dict())), expected)
    assert report.verdict.upper() in str(report)


@pytest.mark.parametrize("name", ["failure", "failed_calibration"])
def test_report_survives_saving_in_the_current_format(name, tmp_path):
    report = tp.load(FORMAT_1 / f"{name}.zip")
    report.save(tmp_path)
    assert tp.load(tmp_path).to_dict() == report.to_dict()


@pytest.mark.parametrize("name", ["closed_form", "quadrature", "importance_sampling"])
def test_loaded_reference_still_tests_draws(name):
    report = tp.load(FORMAT_1 / f"{name}.zip")
    variable = report.reference.names[0]
    draws = report.draws.posterior[variable].to_numpy()
    assert tp.compare(report.draws, report.reference).verdict != "fail"
    shifted = {variable: draws + 0.5 * np.asarray(report.reference.sd(variable))}
    assert tp.compare(shifted, report.reference).verdict == "fail"
