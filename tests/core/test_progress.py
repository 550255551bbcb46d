import sys
import time

from truepost.core import progress
from truepost.core.progress import show_progress


def test_enabled_bar_reports_count_on_stderr(capsys):
    with show_progress("Fitting", 7, enabled=True, completed=2) as set_completed:
        set_completed(5)
    captured = capsys.readouterr()
    assert "Fitting" in captured.err and "5/7" in captured.err
    assert captured.out == ""


def test_disabled_bar_does_not_import_rich(capsys, monkeypatch):
    for name in ("rich", "rich.console", "rich.progress"):
        monkeypatch.setitem(sys.modules, name, None)
    with show_progress("Fitting", 7, enabled=False) as set_completed:
        set_completed(5)
    assert capsys.readouterr().err == ""


def test_activity_appears_only_in_a_long_phase(capsys, monkeypatch):
    with progress.show_activity("Finding a reference", True):
        pass
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_ACTIVITY_DELAY_SECONDS", 0.01)
    text, deadline = "", time.monotonic() + 30
    with progress.show_activity("Finding a reference", True):
        while not text and time.monotonic() < deadline:
            text = capsys.readouterr().err
    assert text.startswith("\rFinding a reference: ")
