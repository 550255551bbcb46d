"""Assess draws against a reference, or report their diagnostics alone."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from truepost.core.draws import Chains
from truepost.core.validation import validate_alpha
from truepost.distributions.scipy_adapter import as_posterior
from truepost.errors import InputError
from truepost.verdict.compared_variable import ComparedVariable, compare_variables
from truepost.verdict.decision import Assessment, Request, decide_verdict
from truepost.verdict.draw_test import Run
from truepost.verdict.draws import as_chains
from truepost.verdict.findings import DrawFinding, FindingKind, Priority
from truepost.verdict.messages import format_findings
from truepost.verdict.probe import ModelPosterior
from truepost.verdict.report import Report
from truepost.verdict.selection import VarNames, select_variables, validate_var_names
from truepost.verdict.tests.dependence import list_untested_notes
from truepost.verdict.variable_summary import flatten_elements, summarize_variables

UNTESTABLE = FindingKind("{message}", Priority.UNTESTABLE, is_retryable=False)
REFERENCE_ERROR = replace(
    UNTESTABLE, template="The reference could not be evaluated: {error_type}: {error}"
)
NO_COMMON_VARIABLE = replace(
    UNTESTABLE,
    template="The reference covers no variable of the draws: it has {expected:names}, and the "
    "draws have {actual:names}",
)
NOT_TESTED = FindingKind("Not tested, for lack of {missing}: {names:names 20}")
HEAVY_TAILS = FindingKind(
    "The pass bounds quantiles, not moments. The sd of {names:names} depends on far tails that "
    "the draws estimate poorly"
)
PARTIAL_PASS = FindingKind("It says nothing of {names:names}")


def compare(draws: Any, reference: Any, alpha: float = 0.01, var_names: VarNames = None) -> Report:
    """Test whether MCMC draws from any sampler follow a reference.

    Args:
        draws: An ArviZ DataTree, or a dict from names to arrays shaped (chain, draw, ...).
        reference: A Posterior, or a dict from names to frozen SciPy distributions.
        alpha: The false positive rate, over all quantities together.
        var_names: The variables to test; by default all.
    """
    validate_alpha(alpha)
    chains = as_chains(draws)
    request = Request(float(alpha), validate_var_names(var_names, chains.values))
    return assess_draws(chains, reference, request).report


def report_diagnostics(draws: Any, reason: str) -> Report:
    """An inconclusive report that holds the diagnostics alone."""
    finding = UNTESTABLE.create_finding(message=reason)
    return assess_diagnostics(as_chains(draws), Request(), finding).report


def assess_draws(chains: Chains, reference: Any, request: Request) -> Assessment:
    """Test `chains` against a `reference`, as `compare` takes it."""
    shapes = {name: array.shape[2:] for name, array in chains.values.items()}
    posterior, selection = as_posterior(reference, shapes), request.selection
    if request.probe is None and isinstance(posterior, ModelPosterior):
        request = replace(request, probe=posterior.probe)
    covered = [name for name in posterior.names if selection is None or name in selection]
    selected = select_variables(chains, selection, covered)
    untested = [name for name in selected if name not in covered]
    if not (names := [name for name in selected if name in covered and all(shapes[name])]):
        finding = NO_COMMON_VARIABLE.create_finding(expected=posterior.names, actual=selected)
        return assess_diagnostics(chains, request, finding)
    try:
        # Biased draws evaluate a marginal far outside its support, and moments need not exist.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            if selection is not None:
                marginals = {name: posterior.marginal(name) for name in covered}
                posterior = replace(posterior, marginals=marginals)
            run = Run(chains, compare_variables(chains, posterior, names), posterior, request.probe)
            assessment = decide_verdict(run, request, untested)
            notes = _find_heavy_tails(run.compared_variables, assessment.report.detectable_spread)
            notes += list_untested_notes(run)
    except InputError:
        raise
    except Exception as error:
        # Marginals are computed on first use, so their errors are raised here.
        finding = REFERENCE_ERROR.create_finding(error_type=type(error).__name__, error=error)
        return assess_diagnostics(chains, request, finding)

    undrawn = [name for name in covered if name not in shapes]
    for missing, omitted in (("a reference", untested), ("draws", undrawn)):
        if omitted:
            notes.append(NOT_TESTED.create_finding(missing=missing, names=omitted))
    reason = assessment.report.reason
    if untested and assessment.report.verdict == "pass":
        reason += " " + format_findings([PARTIAL_PASS.create_finding(names=untested)])
    return assessment.update_report(notes, reason=reason, method=posterior.method)


@np.errstate(all="ignore")
def assess_diagnostics(chains: Chains, request: Request, cause: DrawFinding) -> Assessment:
    """An inconclusive assessment. `cause` says why no test applies."""
    names = select_variables(chains, request.selection)
    variables = summarize_variables({name: flatten_elements(chains, name) for name in names})
    request = replace(request, findings=[cause, *request.findings])
    return decide_verdict(Run(chains, variables, None, request.probe), request, names, tests=[])


def _find_heavy_tails(variables: Sequence[ComparedVariable], stretch: float) -> list[DrawFinding]:
    """A note on the elements whose sd is further off than their quantiles can be."""
    names = [
        variable.elements[index]
        for variable in variables
        for index in np.flatnonzero(
            np.abs(variable.summary["sd"] / variable.exact_moments[1] - 1) > stretch
        )
        if not (variable.is_constant[index] or variable.marginal.discrete)
    ]
    return [HEAVY_TAILS.create_finding(names=names)] if names else []
