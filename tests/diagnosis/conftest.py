import logging

import pytest

from truepost.diagnosis import lint
from truepost.errors import NoExactPosterior


@pytest.fixture
def lint_strictly(caplog):
    """Return a `lint` that fails if a rule skipped an analysis, so that no finding means clean."""

    def run_lint(model):
        with caplog.at_level(logging.DEBUG, "truepost.diagnosis"):
            findings = lint(model)
        assert not [record for record in caplog.records if record.exc_info], caplog.text
        return findings

    return run_lint


@pytest.fixture
def assert_finding():
    """Return an assertion that a model has exactly one finding, with the given fields and text."""

    def check_finding(model, code, variable, severity, *phrases):
        findings = lint(model)
        assert [(x.code, x.variable, x.severity) for x in findings] == [(code, variable, severity)]
        for phrase in phrases:
            assert phrase in findings[0].message

    return check_finding


@pytest.fixture
def forbid_skipped_analyses(caplog):
    """Fail if a rule raised, so that no finding means that none applies."""
    with caplog.at_level(logging.DEBUG, "truepost.diagnosis"):
        yield
    skipped = [record for record in caplog.get_records("call") if record.exc_info]
    assert not skipped, "\n".join(map(logging.Formatter().format, skipped))


@pytest.fixture
def force_score_test(monkeypatch):
    error = NoExactPosterior("The test disables the reference.")
    monkeypatch.setattr("truepost.comparison.resolve_reference", lambda *arguments: error)
