"""Select the findings that a report's reason states, in at most two sentences."""

from collections.abc import Sequence

from truepost.verdict.findings import DrawFinding, FindingKind, Priority
from truepost.verdict.messages import format_findings

ALSO = FindingKind("Also {direction}: {names:names}")


def compose_reason(
    rejections: Sequence[list[DrawFinding]], withheld: Sequence[DrawFinding]
) -> tuple[str, list[DrawFinding]]:
    """The reason of a verdict other than a pass, and the findings on the run that it omits.

    A failure leads with the largest effect. That may be missing mass in an element that mixes too
    slowly to be rejected, as a funnel's scale does, which then explains the smaller rejections.

    Args:
        rejections: The findings of each rejected element.
        withheld: The reasons to withhold a pass.
    """
    ranked = sorted(withheld, key=lambda finding: (finding.kind.priority, -finding.effect_size))
    groups = sorted(rejections, key=measure_effect, reverse=True) or [[x] for x in ranked]
    lead = groups[0]
    is_explained = {finding.kind.priority for finding in lead}
    candidates = [
        [finding]
        for finding in ranked
        if finding.kind.priority <= Priority.DIVERGENCES and finding not in lead
        if finding.index is None or finding.kind.priority not in is_explained
    ]
    missing = [[x] for x in ranked if x.kind.priority == Priority.MISSING_MASS]
    if rejections and missing and measure_effect(missing[0]) > measure_effect(lead):
        lead, candidates = missing[0], [lead]
    if names := [
        findings[0].variable
        for findings in groups
        if findings[0].index is not None and findings[0].variable != lead[0].variable
        if findings[0].kind.priority != Priority.TOO_FEW_DRAWS
    ]:
        direction = "failing" if rejections else "inconclusive"
        candidates.append([ALSO.create_finding(direction=direction, names=[*dict.fromkeys(names)])])
    second = candidates[0] if candidates else []
    omitted = [x for x in ranked if x.index is None and x not in lead + second]
    return f"{format_findings(lead)} {format_findings(second)}".strip(), omitted


def measure_effect(findings: Sequence[DrawFinding]) -> float:
    """The largest of the findings' effect sizes, on their common scale."""
    return max((finding.distance for finding in findings), default=0.0)
