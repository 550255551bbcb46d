"""What the tests find, as data. `truepost.verdict.messages` formats it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

# The total variation distance between two normal distributions, to first order, per unit of each
# effect size: a shift in sds, the logarithm of a ratio of sds, and a difference of correlations.
SHIFT_DISTANCE, LOG_SD_DISTANCE, CORRELATION_DISTANCE = 0.40, 0.48, 0.32


class Priority(IntEnum):
    """Of the findings on one element, only those with the earliest priority are reported."""

    # Explanations of a rejection.
    DEGENERATE = auto()
    LOCATION_OR_SCALE = auto()
    IMPOSSIBLE_VALUE = auto()
    SHAPE = auto()
    OUTLIER = auto()
    DEPENDENCE = auto()
    # Reasons to withhold a pass.
    UNTESTABLE = auto()
    TOO_FEW_DRAWS = auto()
    STUCK = auto()
    NOT_MIXED = auto()
    MISSING_MASS = auto()
    DIVERGENCES = auto()
    LOW_ESS = auto()
    WEAK_EVIDENCE = auto()
    LOW_RESOLUTION = auto()
    LOW_POWER = auto()
    NOT_RULED_OUT = auto()
    NOTE = auto()


@dataclass(frozen=True)
class FindingKind:
    """A kind of finding. Each module declares the kinds that it reports.

    Attributes:
        template: A clause for `messages.format_findings`, over the fields of a `DrawFinding`.
        is_retryable: Whether fresh, longer chains could remove the finding.
        distance_per_effect: Converts the effect size to a total variation distance.
    """

    template: str
    priority: Priority = Priority.NOTE
    is_retryable: bool = True
    distance_per_effect: float = 1.0

    def create_finding(
        self,
        variable: str = "",
        index: int | None = None,
        direction: str = "",
        effect_size: float = 0.0,
        **details: Any,
    ) -> DrawFinding:
        return DrawFinding(self, variable, index, direction, float(effect_size), details)


@dataclass(frozen=True)
class DrawFinding:
    """One discrepancy, reason to withhold a pass, or note.

    Attributes:
        variable: The element or variable that it concerns, such as `theta[Bush]`.
        index: The element's index among all tested elements, or None for the run as a whole.
        direction: How the draws differ from the posterior, such as "high" or "narrow".
        effect_size: Non-negative, in the unit of its kind.
        details: The other values that the kind's template names.
    """

    kind: FindingKind
    variable: str
    index: int | None
    direction: str
    effect_size: float
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def distance(self) -> float:
        """The effect size on a scale from 0 to 1 that is comparable between kinds."""
        return -math.expm1(-self.kind.distance_per_effect * self.effect_size)


def select_top_priority(findings: list[DrawFinding]) -> list[DrawFinding]:
    """The first finding of each kind that has the earliest priority among `findings`."""
    priority = min(finding.kind.priority for finding in findings)
    by_kind: dict[FindingKind, DrawFinding] = {}
    for finding in findings:
        if finding.kind.priority == priority:
            by_kind.setdefault(finding.kind, finding)
    return list(by_kind.values())
