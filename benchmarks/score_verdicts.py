"""The rejections and the verdict of a ScoreResult, for the score test's tests and benchmark."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from truepost.core.draws import Chains
from truepost.core.labels import Labels
from truepost.verdict.decision import Request
from truepost.verdict.score_assessment import assess_by_score
from truepost.verdict.score_result import ScoreResult

ALPHA = 0.01


@dataclass(frozen=True)
class ScoredDraws(ScoreResult):
    """A result with the draws that were tested, by variable, shaped (chain, draw, ...)."""

    values: dict


@dataclass(frozen=True)
class Rejection:
    family: str
    variable: str
    element: int
    direction: str
    effect_size: float
    statistic: float


def list_rejections(result, alpha=ALPHA):
    """The rejected tests: those of marginal families first, each part by decreasing statistic."""
    rows = []
    for family in result.families:
        tests = family.tests
        for i in np.flatnonzero(tests.p_value < family.compute_level(alpha)):
            columns = tests.variable, tests.element, tests.direction, tests.effect_size
            rejection = Rejection(
                family.name, *(column[i].item() for column in columns), float(tests.statistic[i])
            )
            rows.append((not family.is_marginal, -rejection.statistic, rejection))
    return [row[2] for row in sorted(rows, key=lambda row: row[:2])]


def assess_result(result, alpha=ALPHA):
    """The report that `compare` gives for the `ScoredDraws` in `result`."""
    probe = SimpleNamespace(
        free_names=list(result.values),
        free_shapes={name: draws.shape[2:] for name, draws in result.values.items()},
        labels=Labels(),
        run_score_test=lambda *arguments: result,
    )
    request = Request(alpha, tuple(result.standard_errors) or None, probe)
    return assess_by_score(Chains(result.values), request).report
