"""The verdict on one set of draws of a problem."""

import textwrap
from dataclasses import replace
from math import inf
from typing import Any

from truepost.core.budget import Budget, BudgetExceeded, use_budget
from truepost.core.draws import Chains
from truepost.core.progress import show_activity
from truepost.core.types import Seed
from truepost.errors import ImproperPosterior, InputError, NoExactPosterior
from truepost.lint_findings import list_defects
from truepost.problem import Problem
from truepost.references import REFERENCE_ACTIVITY, create_verdict_budget, solve_problem
from truepost.score.repeats import group_repeated_draws
from truepost.verdict import Report, as_posterior
from truepost.verdict.adequacy import DUPLICATED, NOT_FINITE, TOO_FEW_DRAWS
from truepost.verdict.comparison import UNTESTABLE, assess_diagnostics, assess_draws
from truepost.verdict.decision import Assessment, Request
from truepost.verdict.findings import DrawFinding, FindingKind
from truepost.verdict.score_assessment import assess_by_score
from truepost.verdict.selection import VarNames, validate_var_names

# The error of a missing reference reports on every solver, so a note has only its beginning.
MAX_CAUSE_LENGTH = 240
TESTING_ACTIVITY = "Testing the draws"
# A pass has a cause to name only if it has enough divergences to locate.
MIN_DIVERGENCE_COUNT = 3
# The ESS and R-hat of such draws say nothing of the posterior's geometry.
UNRELIABLE_KINDS = (TOO_FEW_DRAWS, DUPLICATED, NOT_FINITE)

NO_REFERENCE = replace(UNTESTABLE, template="There is no reference posterior. {error}")
NO_REFERENCE_NOTE = FindingKind("No reference was found (find_reference has the details): {cause}")
OVER_BUDGET_NOTE = FindingKind(
    "A reference would give a stronger test, but exceeds the work budget. Raise `work_budget` to "
    "search further"
)
OMITTED = replace(UNTESTABLE, template="The draws omit the free variable{plural} {names:names 20}")


def compare_to_problem(
    chains: Chains,
    problem: Problem,
    reference: Any,
    alpha: float,
    seed: int | None,
    var_names: VarNames = None,
    work_budget: float | None = None,
    progress: bool | None = None,
) -> Report:
    """The report of `compare`. `seed` is for the reference, if none is given."""
    # Draws from elsewhere do not have the parameterization in which a textbook model is built.
    probe = problem.probe if problem.has_derived_reference else None
    selection = validate_var_names(
        var_names, [*chains.values, *(probe.free_names if probe else ())]
    )
    if probe is not None:
        chains = group_repeated_draws(chains, probe.free_names)
        if work_budget is None and not chains.values.keys() >= set(probe.free_names):
            work_budget = inf  # The score test needs every free variable, so it is no alternative.
    budget = create_verdict_budget(chains.draw_count, work_budget)
    reference = resolve_reference(problem, reference, seed or 0, budget, progress)
    with show_activity(TESTING_ACTIVITY, progress):
        assessment = assess_chains(chains, problem, reference, Request(alpha, selection, probe))
        return annotate_report(assessment, problem, seed)


def resolve_reference(
    problem: Problem, user_reference: Any, seed: Seed, budget: Budget, progress: bool | None
) -> Any:
    """The user's reference, validated; else the problem's; else the NoExactPosterior."""
    if user_reference is not None:
        as_posterior(user_reference)
        return user_reference
    try:
        with use_budget(budget), show_activity(REFERENCE_ACTIVITY, progress):
            return solve_problem(problem, seed)
    except NoExactPosterior as error:
        return error
    except InputError:
        raise
    except Exception as error:
        return NoExactPosterior(f"Its computation raised {type(error).__name__}: {error}")


def assess_chains(chains: Chains, problem: Problem, reference: Any, request: Request) -> Assessment:
    """Test `chains` against the result of `resolve_reference`, or else by the score test."""
    request = replace(request, findings=[*request.findings, *list_defects(problem)])
    chains = problem.drop_auxiliary_draws(chains)
    omitted = _find_omitted_variables(chains, problem, reference, request)
    if not isinstance(reference, NoExactPosterior):
        request = replace(request, findings=[*request.findings, *omitted])
        return assess_draws(chains, reference, request)
    if isinstance(reference, ImproperPosterior) or not problem.has_derived_reference:
        request = replace(request, findings=[*request.findings, *omitted])
        return assess_diagnostics(chains, request, NO_REFERENCE.create_finding(error=reference))
    if omitted:
        assessment = assess_diagnostics(chains, request, omitted[0])
    else:
        assessment = assess_by_score(chains, request)
    if isinstance(reference, BudgetExceeded):
        return assessment.update_report([OVER_BUDGET_NOTE.create_finding()])
    first_sentence = str(reference).partition(". ")[0]
    cause = textwrap.shorten(first_sentence, MAX_CAUSE_LENGTH, placeholder=" ...")
    return assessment.update_report([NO_REFERENCE_NOTE.create_finding(cause=cause)])


def annotate_report(
    assessment: Assessment, problem: Problem, seed: int | None, *notes: str
) -> Report:
    """The report, with the model's name, description, notes, figure and findings."""
    report = replace(assessment.report, findings=list(problem.findings))
    is_clean = report.verdict == "pass" and (report.divergences or 0) < MIN_DIVERGENCE_COUNT
    if not (is_clean or any(x.kind in UNRELIABLE_KINDS for x in assessment.withheld)):
        from truepost.draw_findings import diagnose_run

        report = diagnose_run(report, assessment, problem)
    notes = (*report.notes, *problem.notes, *notes)
    return replace(report, **problem.report_fields, notes=notes, fit=problem.plot_fit, seed=seed)


def _find_omitted_variables(
    chains: Chains, problem: Problem, reference: Any, request: Request
) -> list[DrawFinding]:
    """A finding if the draws omit a free variable. With a reference, only a selected one counts."""
    if (probe := request.probe) is None:
        return []
    # A textbook model's free variables may only parameterize those of its reference.
    is_textbook = not (problem.has_derived_reference or isinstance(reference, NoExactPosterior))
    if is_textbook and chains.values.keys() >= set(as_posterior(reference).names):
        return []
    names = [name for name in probe.free_names if name not in chains.values]
    if request.selection is not None and not isinstance(reference, NoExactPosterior):
        names = [name for name in names if name in request.selection]
    return [OMITTED.create_finding(names=names, plural="s" * (len(names) > 1))] if names else []
