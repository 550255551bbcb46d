"""Format findings and numbers as text."""

import math
from collections.abc import Sequence
from string import Formatter
from typing import Any

from truepost.verdict.findings import DrawFinding

MAX_LISTED_NAMES = 5


def format_number(value: float, scale: float = math.nan) -> str:
    """A number to three digits, or to as many more as show a hundredth of `scale`."""
    if not (math.isfinite(value) and 0 < scale < math.inf):
        if 99.95 <= abs(value) < 1e6 or value == 0:
            return f"{value:.0f}"
        return f"{value:#.3g}"
    decimals = 2 - math.floor(math.log10(scale))
    if -3 <= decimals <= 7 and abs(value) < 1e12:
        return f"{round(value, decimals) + 0.0:.{max(decimals, 0)}f}"
    digits = decimals + 1 + math.floor(math.log10(abs(value) or scale))
    return f"{value:.{min(max(3, digits), 16)}g}"


def format_findings(findings: Sequence[DrawFinding]) -> str:
    """One sentence from the findings on one element, or "" if there is none."""
    text = _format_clauses(findings)
    return text + "." * (text[-1:] not in ".")


def _format_clauses(findings: Sequence[DrawFinding]) -> str:
    return "; ".join(
        _FindingFormatter().format(
            _lower_initial(finding.kind.template) if position else finding.kind.template,
            variable="it" if position else finding.variable,
            direction=finding.direction,
            effect_size=finding.effect_size,
            **finding.details,
        )
        for position, finding in enumerate(findings)
    )


def _lower_initial(template: str) -> str:
    return template[0].lower() + template[1:]


class _FindingFormatter(Formatter):
    """Adds the format specifications that the templates use."""

    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec.split():
            case ["number", *scale]:
                return format_number(value, *map(float, scale))
            case ["names", *limit]:
                return _format_list(value, *map(int, limit))
            case ["clauses"]:
                return _format_clauses(value)
            case ["ceil", spec]:  # A bound is rounded up, to hundredths.
                return format(math.ceil(100 * value) / 100 if value < math.inf else value, spec)
            case ["nonzero", spec]:  # With more decimals than `spec` where it would print 0.
                size = abs(value) * (100 if spec[-1] == "%" else 1)
                decimals = -math.floor(math.log10(size)) if 0 < size < math.inf else 0
                return f"{value:.{max(decimals, int(spec[1:-1]))}{spec[-1]}}"
        return format(value, format_spec)


def _format_list(names: Sequence[str], limit: int = MAX_LISTED_NAMES) -> str:
    """`a, b and c`, or the first `limit` names and a count of the rest."""
    if len(names) > limit:
        return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "nothing"
