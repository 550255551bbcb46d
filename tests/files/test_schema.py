import json
import math
import zipfile
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import truepost as tp
from truepost.core.draws import Chains
from truepost.core.findings import Finding
from truepost.core.serialization import convert_to_json
from truepost.reporting import schema

SCHEMAS = [value for value in vars(schema).values() if isinstance(value, schema.Schema)]
FINDING = Finding("broadcast", "y", "error", "<y> broadcasts to shape (5, 5).")


@pytest.fixture
def report(monkeypatch):
    monkeypatch.setattr("truepost.reporting.save._render_figures", lambda report: {})
    draws = np.random.default_rng(1).normal(3, 2, (2, 500))
    chains = Chains({"x": draws}, sampler="nutpie 0.16.11")
    return replace(tp.compare(chains, {"x": stats.norm(3, 2)}), findings=[FINDING])


def render_all_formats(report, directory):
    page = report.save(directory).read_text(encoding="utf-8")
    return [" ".join(text.split()) for text in (str(report), report._repr_html_(), page)]


@pytest.mark.parametrize("stored", SCHEMAS, ids=lambda stored: stored.record_type.__name__)
def test_schema_covers_every_field(stored):
    expected = {field.name for field in fields(stored.record_type)} - {"fit"}
    assert set(stored.attributes.values()) == expected


def test_renamed_attribute_keeps_its_stored_key():
    @dataclass
    class Record:
        new_name: int
        added: str

    stored = schema.Schema(Record, "old_name", {"old_name": "new_name"}, {"added": "default"})
    assert stored.load({"old_name": 3}) == Record(3, "default")
    assert stored.dump(Record(3, "value")) == {"old_name": 3, "added": "value"}


def test_format_1_gets_defaults_for_new_keys():
    report = tp.load(Path(__file__).parent / "format_1" / "failure.zip")
    assert (report.sampler, report.chains.sampler, report.findings) == ("", "", [])
    assert math.isnan(report.detectable_bias)


def test_sampler_and_findings_appear_in_every_format(report, tmp_path):
    for text in render_all_formats(report, tmp_path):
        assert text.index("broadcasts to shape") < text.index("MCSE") < text.index("nutpie 0.16.11")
    assert "<y>" not in report._repr_html_() + (tmp_path / "report.html").read_text("utf-8")
    record, loaded = report.to_dict(), tp.load(tmp_path)
    assert (record["sampler"], record["findings"]) == ("nutpie 0.16.11", [vars(FINDING)])
    assert (loaded.findings, loaded.chains.sampler) == ([FINDING], "nutpie 0.16.11")
    with zipfile.ZipFile(tmp_path / "report.zip") as archive:
        assert json.loads(archive.read("report.json"))["format"] == 2


def test_score_test_report_has_no_reference_columns(report, tmp_path):
    quantities = tuple(replace(q, exact_mean=np.nan, exact_sd=np.nan) for q in report.quantities)
    report = replace(report, method="score test", reference=None, quantities=quantities)
    for text in render_all_formats(report, tmp_path):
        assert "exact" not in text and "regions that they never visit" in text
    assert "exact_mean" not in report.table and "p_value" in report.table
    loaded = tp.load(tmp_path)
    assert (str(loaded), loaded.to_dict()) == (str(report), report.to_dict())
    assert loaded.to_dict()["quantities"][0]["exact_mean"] is None


def test_importance_sampling_is_labelled_an_estimate(report, tmp_path):
    for text in render_all_formats(replace(report, method="importance sampling"), tmp_path):
        assert "exact" not in text and "ref. mean (est.)" in text


def test_json_conversion_handles_numpy_and_non_finite_values():
    value = {1: np.array([[1.5, np.inf]]), "b": (np.int8(2), np.array(np.nan), Path("p"), np.True_)}
    assert json.dumps(convert_to_json(value)) == '{"1": [[1.5, null]], "b": [2, null, "p", true]}'
