import json
from dataclasses import replace

import pytest
from scipy import stats
from verdict.synthetic import autoregressive, through

import truepost as tp
from truepost.verdict.messages import format_number


def test_json_holds_null_for_moments_that_do_not_exist():
    distribution = stats.cauchy()
    record = tp.compare(
        {"x": through(distribution, autoregressive(1))}, {"x": distribution}
    ).to_dict()
    record = json.loads(json.dumps(record, allow_nan=False))
    assert (record["verdict"], record["method"]) == ("pass", "closed form")
    (row,) = record["quantities"]
    assert (row["name"], row["exact_mean"], row["exact_sd"]) == ("x", None, None)
    assert row["ess_bulk"] > 1000 and row["r_hat"] < 1.01


def test_names_stay_text():
    name = "<script>\x1b[2J$θ$"
    report = tp.compare({name: autoregressive(1) + 1}, {name: stats.norm()})
    report = replace(report, model="<b>", notes=("<img>",))
    assert "\x1b" not in str(report) and "<script>\\x1b[2J$θ$ is too high" in str(report)
    html = report._repr_html_()
    assert "&lt;script&gt;" in html and "&lt;b&gt;" in html
    assert "<script>" not in html and "<img>" not in html


def test_a_wide_report_prints_its_worst_rows():
    draws = autoregressive(1, shape=(60,))
    draws[..., 41] *= 1.5
    lines = str(tp.compare({"x": draws}, {"x": stats.norm()})).splitlines()
    assert lines[0].startswith("FAIL. x[41] is too wide")
    assert lines[3].startswith("x[41]") and lines[3].endswith("fail")
    assert len(lines) < 35 and max(map(len, lines)) <= 100
    assert any("worst 20 of 60" in line for line in lines)
    assert any(line.startswith("Reference: closed form") for line in lines)


@pytest.mark.parametrize(
    "value, scale, text",
    [
        (1000000.123, 0.5, "1000000.123"),
        (0.44586, 0.0158, "0.4459"),
        (-1e-9, 1, "0.00"),
        (1.23456e-12, 1e-14, "1.2346e-12"),
        (2, float("inf"), "2.00"),
        (1234.5, float("nan"), "1234"),
    ],
)
def test_number_precision_follows_the_scale(value, scale, text):
    assert format_number(value, scale) == text
