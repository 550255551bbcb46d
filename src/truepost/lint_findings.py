"""How a model's lint findings enter a verdict, and the error of a run that cannot start."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from truepost.errors import InputError, SamplingError
from truepost.problem import Problem
from truepost.verdict.comparison import UNTESTABLE
from truepost.verdict.findings import DrawFinding

DEFECT = replace(UNTESTABLE, template="The model has a defect. {message}")


def list_defects(problem: Problem) -> list[DrawFinding]:
    """The reason to withhold a pass, if the model has findings of severity "error"."""
    message = _describe_errors(problem)
    return [DEFECT.create_finding(message=message)] if message else []


@contextmanager
def explain_errors(problem: Problem) -> Iterator[None]:
    """Replace an error by the model's findings of severity "error", which name its cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if not (message := _describe_errors(problem)):
            raise
        kind = SamplingError if isinstance(error, SamplingError) else InputError
        raise kind(message) from error


def _describe_errors(problem: Problem) -> str:
    return " ".join(finding.message for finding in problem.findings if finding.severity == "error")
