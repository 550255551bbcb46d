"""How the causes of a bad run enter its report. They never change the verdict."""

from dataclasses import replace

from truepost.core.draws import Chains
from truepost.core.findings import Finding
from truepost.diagnosis.causes import find_causes
from truepost.diagnosis.causes.evidence import Cause, Evidence
from truepost.diagnosis.component_order import ComponentOrder
from truepost.diagnosis.factors import format_items, skip_unsupported
from truepost.diagnosis.linting import interpret_graphs
from truepost.diagnosis.rules.label_switching import CODE as LABEL_SWITCHING
from truepost.lint_findings import list_defects
from truepost.probing import ModelProbe
from truepost.problem import Problem
from truepost.reparameterization import find_repairable_variables
from truepost.verdict import Report
from truepost.verdict.adequacy import DIVERGENCE_ADVICE
from truepost.verdict.comparison import assess_draws
from truepost.verdict.decision import SOME_DIVERGENCES, Assessment, Request
from truepost.verdict.messages import format_findings
from truepost.verdict.score_assessment import assess_by_score

REPAIR = " tp.reparameterize(model) can make that change."


def diagnose_run(report: Report, assessment: Assessment, problem: Problem) -> Report:
    """Add to `report`, which has lint's findings, the causes that `assessment` shows."""
    with skip_unsupported():
        # Draws of another parameterization say nothing of how this one samples.
        if report.chains.values.keys() >= set(problem.probe.free_names):
            evidence = Evidence(assessment, problem.original.pymc_model, problem.probe)
            if report.verdict == "pass" or all(x.code != LABEL_SWITCHING for x in report.findings):
                return _attach_causes(report, evidence, problem)
            # What prevented a test, such as an improper posterior, prevents that of sorted draws.
            if report.method is not None:
                return _diagnose_mixture(report, evidence, problem)
    return report


def _attach_causes(report: Report, evidence: Evidence, problem: Problem) -> Report:
    """Add the causes that `evidence` shows. Their advice replaces that on target_accept."""
    with interpret_graphs():
        if not (causes := find_causes(evidence)):
            return report
    generic_note = format_findings([SOME_DIVERGENCES.create_finding()])
    return replace(
        report,
        reason=report.reason.replace(DIVERGENCE_ADVICE, ""),
        notes=tuple(x.replace(DIVERGENCE_ADVICE, "") for x in report.notes if x != generic_note),
        findings=[*report.findings, *_create_findings(causes, problem)],
        cause_figure=causes[0].figure,
    )


def _create_findings(causes: list[Cause], problem: Problem) -> list[Finding]:
    repairable: set[str] = set()
    # `reparameterize` does not take a textbook model, whose parameterization is fixed.
    if problem.has_derived_reference and any(cause.repaired for cause in causes):
        with skip_unsupported():
            repairable = find_repairable_variables(problem.pymc_model)
    findings = []
    for cause in causes:
        repair = "" if repairable.isdisjoint(cause.repaired) else REPAIR
        message = f"{cause.description} {cause.advice}{repair}"
        findings.append(Finding(cause.code, cause.variable, "warning", message))
    return findings


def _diagnose_mixture(report: Report, evidence: Evidence, problem: Problem) -> Report:
    """Test the draws with their components sorted, and search those for further causes."""
    with interpret_graphs():
        order = ComponentOrder(evidence)
    values = {
        name: array.reshape(*evidence.chain_shape, *array.shape[1:])
        for name, array in order.sort_draws(evidence.values).items()
    }
    chains = Chains(values, report.chains.stats, problem.probe.labels, sampler=report.sampler)
    model, probe = problem.original.pymc_model, problem.probe
    request = Request(report.alpha, None, probe, list_defects(problem))
    reference = report.reference
    if reference and reference.joint is None and {*reference.names} >= values.keys():
        assessment = assess_draws(chains, order.sort_posterior(reference), request)
    else:
        model = order.build_ordered_model()
        probe = ModelProbe(lambda: model)
        assessment = assess_by_score(chains, replace(request, probe=probe))

    invariant = replace(assessment.report, **problem.report_fields)
    keys = list(dict.fromkeys(name for pair in order.pairs for name, _ in pair))
    outcome = {"pass": "pass", "fail": "fail", "inconclusive": "are inconclusive"}
    sentence = (
        f" With the components sorted by {format_items(keys)} in each draw, which removes the "
        f"labels, the free variables {outcome[invariant.verdict]}. {invariant.reason}"
    )
    findings = [
        replace(x, message=x.message + sentence) if x.code == LABEL_SWITCHING else x
        for x in report.findings
    ]
    x, y = (evidence.select_element(*element) for element in order.pairs[0])
    title = f"Label switching: exchanging {x.label} and {y.label} leaves the posterior unchanged"
    figure = evidence.create_figure(title, x, y)
    report = replace(report, findings=findings, label_invariant=invariant, cause_figure=figure)
    if invariant.verdict == "pass":
        return report
    return _attach_causes(report, Evidence(assessment, model, probe), problem)
