"""The score test, for a model with no reference. `truepost.score` computes its statistics."""

from dataclasses import replace
from functools import partial

import numpy as np

from truepost.core.types import Array
from truepost.verdict.draw_test import DrawTestResult, Effect, Effects, Hypotheses, Run
from truepost.verdict.findings import (
    CORRELATION_DISTANCE,
    LOG_SD_DISTANCE,
    SHIFT_DISTANCE,
    DrawFinding,
    FindingKind,
    Priority,
)
from truepost.verdict.score_result import HypothesisTests, Reason, ScoreResult
from truepost.verdict.variable_summary import Variable, create_generator

PASS = FindingKind(
    "The draws agree with the model's log density, and the score test would have caught any tested "
    "free variable shifted by {shift:ceil .2f} sd or stretched by {stretch:ceil .0%}, on the "
    "unconstrained scale. That is weaker than a pass against a reference, because it can miss a "
    "region that neither the draws nor its search for other modes reached"
)
_SHIFT = "{variable} is {direction} by about {effect_size:nonzero .2f} sd"
_MASS = "about {effect_size:nonzero .0%} of the posterior mass"
# By `HypothesisTests.kind`.
REJECTION_KINDS = {
    "mean": FindingKind(_SHIFT, Priority.LOCATION_OR_SCALE, True, SHIFT_DISTANCE),
    "sd": FindingKind(
        "{variable} is {direction} by about {error:nonzero .0%}",
        Priority.LOCATION_OR_SCALE,
        distance_per_effect=LOG_SD_DISTANCE,
    ),
    "funnel": FindingKind("{variable} is {direction}, " + _MASS, Priority.LOCATION_OR_SCALE),
    "mode": FindingKind("{variable} is {direction}", Priority.LOCATION_OR_SCALE),
    "tail": FindingKind(_SHIFT, Priority.SHAPE, True, SHIFT_DISTANCE),
    "conditional": FindingKind(_SHIFT, Priority.DEPENDENCE, True, SHIFT_DISTANCE),
    "dependence": FindingKind(
        "{variable} is {direction}, by about {effect_size:nonzero .2f}",
        Priority.DEPENDENCE,
        distance_per_effect=CORRELATION_DISTANCE,
    ),
}
UNTESTABLE = FindingKind("{message}", Priority.UNTESTABLE, is_retryable=False)
# By `Reason.code`; any other is UNTESTABLE. None marks those that `adequacy` reports for any test.
REASON_KINDS = {
    "too_few_draws": None,
    "not_finite": None,
    "constant_draws": FindingKind("{variable} never moves", Priority.DEGENERATE),
    "outside_support": FindingKind("{message}", Priority.IMPOSSIBLE_VALUE),
    "zero_density": FindingKind("{message}", Priority.IMPOSSIBLE_VALUE),
    "unvisited_mode": FindingKind(
        "{variable} has a mode that the draws miss, with " + _MASS, Priority.MISSING_MASS
    ),
    "unvisited_funnel": FindingKind(
        "{variable} is missing its {direction} values in a funnel, " + _MASS, Priority.MISSING_MASS
    ),
    "heavy_tailed_score": FindingKind("{message}", Priority.WEAK_EVIDENCE),
}


def get_alpha_weight(run: Run) -> float:
    return 1 if run.reference is None and run.probe else 0


def run_test(run: Run, alpha: float, retested: Effects) -> DrawTestResult:
    assert run.probe is not None
    variables = {variable.name: variable for variable in run.variables}
    scores = run.probe.run_score_test(
        run.chains.values, list(variables), create_generator(run.variables)
    )
    result = DrawTestResult(pass_kind=PASS)
    for name, bounds in scores.compute_detectable_bias(alpha).items():
        bound = np.nan_to_num(np.stack(bounds, axis=1), nan=np.inf, posinf=np.inf)
        result.detectable[name] = np.where(variables[name].is_constant[:, None], 0, bound)

    rejected_funnels = set()
    if scores.families:
        tests, p_values = adjust_families(scores, alpha)
        offsets = np.array([variables[name].offset for name in tests.variable.tolist()])
        explain = partial(_explain_test, tests, variables)
        result.hypotheses = [
            Hypotheses(offsets + np.maximum(tests.element, 0), p_values, explain),
            # Under a constraint such as a zero sum, the other elements' tests cover an element.
            Hypotheses(np.arange(run.element_count), np.ones(run.element_count), lambda row: []),
        ]
        is_rejected, is_funnel = p_values < alpha, tests.kind == "funnel"
        rejected_funnels = set(tests.variable[is_rejected & is_funnel].tolist())
        is_retested = np.isin(tests.variable, [key[0] for key in retested])
        # A funnel's statistic is no ratio to a standard error. Each run bounds its missing mass.
        is_estimated = (is_rejected | is_retested) & (tests.statistic > 0) & ~is_funnel
        for row in np.flatnonzero(is_estimated).tolist():
            (finding,), key = explain(row), (tests.variable[row], tests.element[row])
            size, error = finding.effect_size, finding.effect_size / tests.statistic[row]
            effect = Effect(finding.variable, finding.index, size, error, is_rejected[row])
            result.effects[*key, finding.direction] = effect

    for reason in scores.reasons:
        if reason.code == "unvisited_funnel" and reason.variable in rejected_funnels:
            continue
        _add_reason(reason, run, variables.get(reason.variable or ""), result)
    return result


def adjust_families(scores: ScoreResult, alpha: float) -> tuple[HypothesisTests, Array]:
    """All tests, without the rejections that another element explains, and adjusted p-values."""
    families = scores.families
    tests = HypothesisTests.concatenate([family.tests for family in families])
    sizes = [len(family.tests) for family in families]
    p_values = tests.p_value / np.repeat([family.compute_level(1) for family in families], sizes)
    is_marginal = np.repeat([family.is_marginal for family in families], sizes)
    is_rejected = p_values < alpha
    is_kept = is_marginal | ~is_rejected
    if is_rejected.any() and not (is_rejected & is_marginal).any():
        row = np.where(is_rejected, tests.statistic, -1).argmax()
        is_kept |= (tests.variable == tests.variable[row]) & (tests.element == tests.element[row])
    return tests.select_rows(is_kept), p_values[is_kept]


def _explain_test(
    tests: HypothesisTests, variables: dict[str, Variable], row: int
) -> list[DrawFinding]:
    variable, index = variables[tests.variable[row]], int(tests.element[row])
    size = float(tests.effect_size[row])
    finding = variable.create_finding(
        REJECTION_KINDS[tests.kind[row]],
        max(index, 0),
        direction=str(tests.direction[row]),
        effect_size=abs(np.log(size)) if tests.kind[row] == "sd" else size,
        error=abs(size - 1),
    )
    return [replace(finding, variable=variable.name) if index < 0 else finding]


def _add_reason(
    reason: Reason, run: Run, variable: Variable | None, result: DrawTestResult
) -> None:
    """Add `reason` to `result`, for the elements of `variable` that it may concern."""
    if (kind := REASON_KINDS.get(reason.code, UNTESTABLE)) is None:
        return
    assert run.probe is not None
    details = {"message": reason.message, "point": reason.point}
    finding = kind.create_finding(
        reason.variable or "", None, reason.direction, reason.effect_size, **details
    )
    is_unselected = variable is None and reason.variable in run.probe.free_names
    if is_unselected and reason.verdict == "fail":
        # It stopped the test of the selected variables, but is no evidence against them.
        result.withheld.append(replace(finding, kind=UNTESTABLE))
    elif variable and reason.code == "constant_draws":
        _add_rejections(
            variable.flag_elements(kind, variable.is_frozen, effect_size=np.inf), result
        )
    elif reason.verdict == "fail":
        indices = variable.indices.tolist() if variable else range(run.element_count)
        _add_rejections([replace(finding, index=index) for index in indices], result)
    elif variable is None:
        result.withheld.append(finding)
    else:
        result.withheld += [replace(finding, index=index) for index in variable.indices.tolist()]


def _add_rejections(findings: list[DrawFinding], result: DrawTestResult) -> None:
    is_exact = all(finding.kind.priority == Priority.IMPOSSIBLE_VALUE for finding in findings)
    result.hypotheses.append(Hypotheses.create_certain(findings, is_exact))
