"""Allocate alpha among the draw tests by Bonferroni's bound, and decide the verdict."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from truepost.core.types import Array
from truepost.verdict import adequacy
from truepost.verdict.confirmation import find_persistent_effects
from truepost.verdict.diagnostics import COLUMNS
from truepost.verdict.divergences import Divergences
from truepost.verdict.draw_test import DrawTest, DrawTestResult, Effects, Hypotheses, Run
from truepost.verdict.findings import DrawFinding, FindingKind, Priority, select_top_priority
from truepost.verdict.messages import format_findings
from truepost.verdict.probe import Probe
from truepost.verdict.reasons import compose_reason, measure_effect
from truepost.verdict.report import Quantity, Report, Verdict
from truepost.verdict.selection import Selection
from truepost.verdict.tests import DRAW_TESTS
from truepost.verdict.variable_summary import Variable

type ElementFindings = Mapping[int | None, DrawFinding]

CONSTANT_PASS = FindingKind("The draws equal the constant values of the reference")
CORRELATION_BOUND = FindingKind(", or a rank correlation off by {effect_size:ceil .2f}")
BOUNDARY = FindingKind(
    "The model has a hard boundary, beyond which its log density is -inf. That accounts for the "
    "divergences, and does not bias the draws"
)
SOME_DIVERGENCES = FindingKind(
    "Divergences mark regions where the sampler's integrator is unstable. A higher target_accept "
    "may remove them"
)


@dataclass(frozen=True)
class Assessment:
    """A report, and what a confirmation run needs to know of it.

    Attributes:
        effects: By test, the significant effects, which a second run has to rule out.
        exact_p_value: The smallest adjusted p-value that no second run can overturn.
        withheld: The reasons to withhold a pass, also those on rejected elements.
        rejections: The findings of the rejected elements.
    """

    report: Report
    effects: Mapping[DrawTest, Effects] = field(default_factory=dict)
    exact_p_value: float = 1.0
    withheld: Sequence[DrawFinding] = ()
    rejections: Sequence[DrawFinding] = ()
    divergences: Divergences = field(default_factory=lambda: Divergences(0.0))

    def update_report(self, notes: Sequence[DrawFinding], **fields: Any) -> Assessment:
        """A copy whose report has these `fields` and further `notes`."""
        texts = (*self.report.notes, *(format_findings([note]) for note in notes))
        return replace(self, report=replace(self.report, notes=texts, **fields))


@dataclass(frozen=True)
class Request:
    """What a caller asks of a verdict, whichever tests apply.

    Attributes:
        alpha: The family-wise false positive rate.
        findings: The caller's reasons to withhold a pass. One is required if no test applies.
        first: An earlier run, whose significant effects these draws must rule out to pass.
    """

    alpha: float = 0.01
    selection: Selection = None
    probe: Probe | None = None
    findings: Sequence[DrawFinding] = ()
    first: Assessment | None = None


def decide_verdict(
    run: Run, request: Request, untested: Sequence[str], tests: Sequence[DrawTest] = DRAW_TESTS
) -> Assessment:
    """Run the `tests` that apply. Fail if one rejects; else pass unless a finding withholds it.

    `untested` names the selected variables of the draws that no test covers.
    """
    alpha, first = request.alpha, request.first
    weights = {test: weight for test in tests if (weight := test.get_alpha_weight(run))}
    withheld = [finding for x in run.variables for finding in adequacy.check_mixing(x)]
    results, tables, effects = [], [], {}
    for test, weight in weights.items():
        fraction = weight / sum(weights.values())
        retested = first.effects.get(test, {}) if first else {}
        results.append(result := test.run_test(run, alpha * fraction, retested))
        tables += [replace(x, p_values=x.p_values / fraction) for x in result.hypotheses]
        withheld += result.withheld + find_persistent_effects(retested, result.effects)
        effects[test] = {key: x for key, x in result.effects.items() if x.is_significant}
    detectable = _collect_detectable_bias(run, results)
    for variable in run.variables:
        if variable.name in detectable:
            withheld += adequacy.check_power(variable, detectable[variable.name])

    on_run = [*request.findings, *(x for x in withheld if x.index is None)]
    on_run += adequacy.check_divergences(run)
    by_element = defaultdict(list)
    for finding in withheld:
        if finding.index is not None:
            by_element[finding.index].append(finding)
    missing = {x.index: x for x in withheld if x.kind.priority == Priority.MISSING_MASS}
    p_values, rejections = _apply_hypotheses(tables, alpha, run.element_count, missing)
    inconclusive = {index: select_top_priority(x)[0] for index, x in by_element.items()}
    quantities = _create_table(run, p_values, rejections, inconclusive, missing)
    stuck_elements = [
        row.name
        for row in quantities
        if np.isnan(row.ess_bulk) and np.isfinite(row.mean + row.p_value) and row.verdict != "pass"
    ]
    degenerate = {
        x[0].variable for x in rejections.values() if x[0].kind.priority == Priority.DEGENERATE
    }
    stuck_elements = [name for name in stuck_elements if name not in degenerate]
    can_pass = not (rejections or inconclusive or on_run)
    on_run += adequacy.check_movement(run, untested, stuck_elements, can_pass)

    diverging = run.chains.stats.get("diverging")
    report = Report(
        verdict="pass",
        reason="",
        chains=run.chains,
        reference=run.reference,
        quantities=tuple(quantities),
        alpha=alpha,
        p_value=float(np.fmin.reduce(p_values, initial=np.nan)),
        divergences=None if diverging is None else int(np.count_nonzero(diverging)),
        unjudged=tuple(untested),
    )
    notes = [note for result in results for note in result.notes]
    if run.divergences.is_due_to_boundary:
        notes.append(BOUNDARY.create_finding())
    elif report.divergences and not run.divergences.is_excessive:
        notes.append(SOME_DIVERGENCES.create_finding())
    reasons = on_run + [
        x
        for index, x in inconclusive.items()
        if index not in rejections or x.kind.priority == Priority.NOT_MIXED
    ]
    reasons += [finding for index, finding in missing.items() if index not in rejections]
    if rejections or reasons:
        reason, omitted = compose_reason(list(rejections.values()), reasons)
        is_retryable = bool(rejections) or all(finding.kind.is_retryable for finding in reasons)
        verdict: Verdict = "fail" if rejections else "inconclusive"
        report = replace(report, verdict=verdict, reason=reason, suspicious=is_retryable)
        notes = omitted + notes
    else:
        report = _state_bound(report, run, results, detectable)
    exact = [np.fmin.reduce(table.p_values, initial=1) for table in tables if table.is_exact]
    rejected = [finding for findings in rejections.values() for finding in findings]
    return Assessment(
        report, effects, min(exact, default=1.0), withheld, rejected, run.divergences
    ).update_report(notes)


def create_quantities(variable: Variable) -> list[Quantity]:
    """Rows with no verdict yet. An element that should move and does not has no ESS or MCSE."""
    is_stuck = variable.is_stuck & ~variable.is_constant
    diagnostics = [
        np.where(is_stuck & column.startswith(("ess", "mcse")), np.nan, variable.summary[column])
        for column in COLUMNS
    ]
    mean, sd, is_unknown = variable.exact_moments
    rows = np.stack([mean, sd, *diagnostics], axis=1).tolist()
    return [
        replace(Quantity(name, variable.name, i, *rows[i]), has_unknown_moment=bool(is_unknown[i]))
        for i, name in enumerate(variable.elements)
    ]


def _apply_hypotheses(
    tables: Sequence[Hypotheses], alpha: float, element_count: int, missing: ElementFindings
) -> tuple[Array, dict[int, list[DrawFinding]]]:
    """Each element's smallest p-value, and the findings of each rejected element.

    A pair is charged to both of its elements, unless just one of them has a rejected marginal or
    `missing` mass: a biased marginal distorts its dependence on every other element.
    """
    is_biased = np.array([index in missing for index in range(element_count)], dtype=bool)
    for table in tables:
        if table.partners is None:
            is_biased[table.elements[table.p_values < alpha]] = True
    p_values = np.full(element_count, np.nan)
    findings: dict[int, list[DrawFinding]] = defaultdict(list)
    for table in tables:
        adjusted = np.minimum(table.p_values, 1)
        if table.partners is not None:
            adjusted[is_biased[table.partners] & ~is_biased[table.elements]] = 1
        np.fmin.at(p_values, table.elements, adjusted)
        for row in np.flatnonzero(adjusted < alpha).tolist():
            findings[int(table.elements[row])] += table.explain(row)
    rejections = {index: select_top_priority(findings[index]) for index in sorted(findings)}
    for index, selected in rejections.items():
        if index in missing and (priority := selected[0].kind.priority) > Priority.DEGENERATE:
            selected.insert(len(selected) if priority < Priority.SHAPE else 0, missing[index])
    return p_values, rejections


def _create_table(
    run: Run,
    p_values: Array,
    rejections: Mapping[int, list[DrawFinding]],
    inconclusive: Mapping[int, DrawFinding],
    missing: ElementFindings,
) -> list[Quantity]:
    """A row for each element, free variables first. Constant elements that pass are left out."""
    rows: list[Quantity] = []
    constant_rows: list[Quantity] = []
    free_names = run.probe.free_names if run.probe else ()
    for variable in sorted(run.variables, key=lambda variable: variable.name not in free_names):
        for index, row in enumerate(create_quantities(variable), variable.offset):
            verdict: Verdict = "inconclusive" if np.isnan(p_values[index]) else "pass"
            findings = effects = rejections.get(index, [])
            if findings:
                verdict = "fail"
            elif index in inconclusive:
                verdict, findings = "inconclusive", [inconclusive[index]]
                effects = [missing[index]] if index in missing else []
            is_omitted = verdict == "pass" and variable.is_constant[row.index]
            (constant_rows if is_omitted else rows).append(
                replace(
                    row,
                    p_value=float(p_values[index]),
                    verdict=verdict,
                    finding=format_findings(findings),
                    partner=findings[0].details.get("partner", "") if findings else "",
                    effect_size=measure_effect(effects),
                )
            )
    return rows or constant_rows


def _collect_detectable_bias(run: Run, results: Sequence[DrawTestResult]) -> dict[str, Array]:
    """The tests' bounds. Those on the free variables suffice, since they determine the rest."""
    bounds = {name: bound for result in results for name, bound in result.detectable.items()}
    if bounds and run.probe and bounds.keys() >= set(run.probe.free_names):
        return {name: bounds[name] for name in run.probe.free_names}
    return bounds


def _state_bound(
    report: Report, run: Run, results: Sequence[DrawTestResult], detectable: dict[str, Array]
) -> Report:
    """Add to a pass the largest bias that could have gone undetected."""
    bounds = np.concatenate(list(detectable.values()))
    shift, stretch = np.fmax.reduce(bounds, initial=0).tolist()
    correlation = max(result.detectable_correlation for result in results)
    kind = next(result.pass_kind for result in results if result.pass_kind)
    finding = (kind if shift else CONSTANT_PASS).create_finding(
        shift=shift,
        stretch=stretch,
        scope="quantity" if len(detectable) == len(run.variables) else "free variable",
        correlation=[CORRELATION_BOUND.create_finding(effect_size=correlation)] * bool(correlation),
    )
    reason = format_findings([finding])
    return replace(report, reason=reason, detectable_bias=shift, detectable_spread=stretch)
