import json
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from truepost.cli import main


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def records(self):
        def reject_constant(constant):
            raise AssertionError(f"{constant} is not JSON")

        return [json.loads(line, parse_constant=reject_constant) for line in self.out.splitlines()]

    def is_rejected(self, *substrings):
        """Whether the command exited with status 2 and one message that has every substring."""
        assert (self.status, self.out, self.err.count("truepost: ")) == (2, "", 1), self
        assert "Traceback" not in self.err
        return all(substring in self.err for substring in substrings)


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_command(command):
        capsys.readouterr()
        return CommandResult(main(command.split()), *capsys.readouterr())

    return run_command


@pytest.fixture
def write_file(run_cli):
    def write_text(name, text):
        Path(name).write_text(textwrap.dedent(text), encoding="utf-8")

    return write_text
