"""Test each element's marginal distribution: its location, scale, tails and shape."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from truepost.core.types import Array
from truepost.verdict import mean_test
from truepost.verdict.adequacy import MIN_BULK_ESS
from truepost.verdict.compared_variable import ComparedVariable
from truepost.verdict.draw_test import DrawTestResult, Effect, Effects, Hypotheses, Run
from truepost.verdict.findings import FindingKind, Priority
from truepost.verdict.marginal_findings import explain_marginal
from truepost.verdict.mean_test import FROZEN_ESS, MAX_DEGREES_OF_FREEDOM, POWER_Z, Estimate
from truepost.verdict.pit import FIRST_REGION, LOCATION, REGION_MASSES, SCALE, SERIES_COUNT, SLOPES

ALPHA_WEIGHT = 0.833
# The fraction of an element's alpha for each series: location, scale, four tails, eight deciles.
SERIES_WEIGHTS = np.array([0.3, 0.3, 0.15, 0.15, 0.02, 0.02, *[0.005] * 8]) / 0.98
# A chain can stay in a tail for longer than its other diagnostics show.
TAIL_VARIANCE_INFLATION = 1.35
# A chain that avoids the tails has a steady scale, so these fractions of the variances that the
# bulk ESS and the tail ESS imply are floors for that of the scale.
BULK_VARIANCE_FLOOR, TAIL_VARIANCE_FLOOR = 0.7, 0.85
# Draws that never move have at least this autocorrelation time.
FROZEN_AUTOCORRELATION_TIME = 80
# A slow chain may by chance miss tails that carry this many effective draws' part of the scale.
# It is slow to the extent that its autocorrelation time exceeds FAST_AUTOCORRELATION_TIME.
MISSED_SCALE_DRAWS, FAST_AUTOCORRELATION_TIME = 90, 2.5
# A drift is hardest to see in the location, whose test has the power to spare for a higher level.
LOCATION_DRIFT_LEVEL = 0.006
# Unequal weights make the variance of a reference's scale and tails this many times its mean's.
WEIGHT_VARIANCE_INFLATION = 2
MAX_ROUNDING_STEP = 0.5  # in sds

PASS = FindingKind(
    "The draws agree with the reference. The test would have caught the quantiles of any {scope} "
    "shifted by {shift:ceil .2f} sd or stretched by {stretch:ceil .0%}, in normal scores"
    "{correlation:clauses}"
)
NO_CDF = FindingKind("The reference has no CDF for {variable}", Priority.UNTESTABLE, False)
POSSIBLE_BIAS = FindingKind(
    "{findings:clauses}, but its tails are visited too rarely to rule out chance",
    Priority.WEAK_EVIDENCE,
)
COARSE_ROUNDING = FindingKind(
    "The draws of {variable} are rounded too coarsely to test: they move in steps of {step:.3g}, "
    "and their sd is {sd:.3g}",
    Priority.LOW_RESOLUTION,
    is_retryable=False,
)
IMPRECISE_REFERENCE = replace(
    COARSE_ROUNDING,
    template="The reference for {variable} is too imprecise: its ESS is {ess}, and a pass needs "
    f"{MIN_BULK_ESS}",
)
LIMITING_REFERENCE = FindingKind(
    "The reference has an ESS of {ess:,.0f}, which limits the power more than the draws do"
)


@dataclass(frozen=True)
class SeriesMeans:
    """Estimates of the mean of each series, shaped (element, series).

    Attributes:
        adjusted: With allowances for a rare event and for tails that were missed by chance.
        unadjusted: Significant too often to fail a run, but it withholds a pass.
        expected: The location and scale only, with the errors that determine the power.
    """

    adjusted: Estimate
    unadjusted: Estimate
    expected: Estimate


def get_alpha_weight(run: Run) -> float:
    return ALPHA_WEIGHT if run.compared_variables else 0


def run_test(run: Run, alpha: float, retested: Effects) -> DrawTestResult:
    assert run.reference is not None
    result, weights = DrawTestResult(pass_kind=PASS), SERIES_WEIGHTS / run.element_count
    retested_names = {effect.variable for effect in retested.values()}
    for variable in run.compared_variables:
        reference_variance = max(1 / variable.marginal.effective_size, run.reference.error**2)
        means = _estimate_means(variable, reference_variance, run)
        unadjusted, is_varying = means.unadjusted, ~variable.is_constant
        p_values = means.adjusted.compute_p_value() / weights
        p_values[~is_varying | (variable.is_duplicated & ~variable.is_frozen)] = 1 / weights
        p_values[np.isnan(variable.summary["mean"])] = np.nan
        is_rejected, is_suspect = p_values < alpha, unadjusted.compute_p_value() < alpha * weights
        explain = partial(explain_marginal, variable, means.adjusted, is_rejected)
        smallest = np.fmin.reduce(p_values, axis=1)
        result.hypotheses.append(Hypotheses(variable.indices, smallest, explain))
        result.detectable[variable.name] = _compute_detectable_bias(
            variable, means, alpha * weights[:FIRST_REGION], reference_variance
        )

        is_significant = is_rejected | is_suspect
        for index, name in enumerate(variable.elements):
            if is_varying[index] and (name in retested_names or is_significant[index].any()):
                columns = (
                    unadjusted.value[index],
                    unadjusted.standard_error[index],
                    is_significant[index],
                )
                for series, row in enumerate(zip(*columns, strict=True)):
                    result.effects[name, series] = Effect(name, variable.offset + index, *row)

        has_no_cdf = np.isnan(p_values).any(axis=1) & np.isfinite(variable.summary["mean"])
        result.withheld += variable.flag_elements(NO_CDF, is_varying & has_no_cdf)
        is_unproven = is_varying & is_suspect.any(axis=1) & (smallest >= alpha)
        for index in np.flatnonzero(is_unproven).tolist():
            findings = explain_marginal(variable, unadjusted, is_suspect, index)
            result.withheld.append(variable.create_finding(POSSIBLE_BIAS, index, findings=findings))
        step, sd = variable.resolution.step, variable.summary["sd"]
        is_coarse = is_varying & (step > MAX_ROUNDING_STEP * sd)
        result.withheld += variable.flag_elements(COARSE_ROUNDING, is_coarse, step=step, sd=sd)
        if reference_variance * MIN_BULK_ESS > 1:
            ess = int(1 / reference_variance)
            result.withheld += variable.flag_elements(IMPRECISE_REFERENCE, is_varying, ess=ess)
        elif (reference_variance * variable.get_ess("bulk")[is_varying] > 1).any():
            result.notes = [LIMITING_REFERENCE.create_finding(ess=1 / reference_variance)]
    return result


def _compute_detectable_bias(
    variable: ComparedVariable, means: SeriesMeans, levels: Array, reference_variance: float
) -> Array:
    """The larger of the size that the test has power against, and the upper confidence bound."""
    sizes = means.expected.compute_detectable_value(levels)
    upper = (np.abs(means.unadjusted.value) + POWER_Z * means.unadjusted.standard_error)[
        :, :FIRST_REGION
    ]
    sizes = np.where(_is_rare(variable), sizes, np.fmax(sizes, upper))
    shift, log_stretch = (sizes / SLOPES).T
    # Wider draws have a noisier scale, which enlarges the draws' part of the error.
    total_variance = means.expected.standard_error[:, SCALE] ** 2
    draws_fraction = 1 - WEIGHT_VARIANCE_INFLATION * reference_variance / total_variance
    stretch = np.expm1(log_stretch * (1 + draws_fraction * log_stretch / 2))
    return np.where(variable.is_constant[:, None], 0, np.stack([shift, stretch], axis=1))


def _is_rare(variable: ComparedVariable) -> Array:
    """Which discrete elements move too rarely to estimate their error, shaped (element, 1)."""
    move_count = variable.resolution.move_count[:, None]
    return variable.marginal.discrete & (move_count < 2 * MAX_DEGREES_OF_FREEDOM)


def _estimate_means(variable: ComparedVariable, reference_variance: float, run: Run) -> SeriesMeans:
    count, is_frozen = variable.draw_count, variable.is_frozen[:, None]
    bulk, folded, tail = (1 / variable.get_ess(kind) for kind in ("bulk", "folded", "decile"))
    slowest = np.maximum.reduce([bulk, folded, tail])
    implied = np.repeat(TAIL_VARIANCE_INFLATION * slowest[:, None], SERIES_COUNT, axis=1)
    implied[:, LOCATION] = bulk
    implied[:, SCALE] = np.max([folded, BULK_VARIANCE_FLOOR * bulk, TAIL_VARIANCE_FLOOR * tail], 0)
    floor = np.where(is_frozen, max(1 / FROZEN_ESS, FROZEN_AUTOCORRELATION_TIME / count), implied)

    sums = variable.pit.batch_sums.copy()
    value = sums.sum(axis=2, dtype=float) / count
    # A region that expects λ effective draws is empty with probability exp(-λ), not exp(-λ/2).
    is_empty = value[:, FIRST_REGION:] < 1e-6 - np.sqrt(REGION_MASSES / (1 - REGION_MASSES))
    floor[:, FIRST_REGION:] /= 1 + (is_empty & ~is_frozen)
    # Draws that are too wide also have a noisier scale, which must not lower the statistic.
    sums[:, SCALE] /= np.clip(1 + 0.75 * value[:, SCALE, None], 1, 1.2)
    max_freedom = np.minimum(variable.degrees_of_freedom, run.max_degrees_of_freedom)[:, None]

    def estimate_series(series: slice, *options: Any) -> Estimate:
        return mean_test.estimate_means(
            sums[:, series], count, floor[:, series], max_freedom, *options
        )

    location = estimate_series(np.s_[:SCALE], LOCATION_DRIFT_LEVEL)
    others = estimate_series(np.s_[SCALE:])
    missed = MISSED_SCALE_DRAWS * np.maximum(slowest - FAST_AUTOCORRELATION_TIME / count, 0)
    adjusted = value.copy()
    adjusted[:, SCALE] -= np.clip(value[:, SCALE], -missed, 0)
    added = np.full(SERIES_COUNT, WEIGHT_VARIANCE_INFLATION * reference_variance)
    added[LOCATION] = reference_variance
    error = np.sqrt(np.hstack([location.standard_error, others.standard_error]) ** 2 + added)
    freedom = np.hstack([location.degrees_of_freedom, others.degrees_of_freedom])
    is_rare, implied_error = _is_rare(variable), np.sqrt(implied + added)

    moments = np.s_[:FIRST_REGION]
    largest = estimate_series(moments, mean_test.DRIFT_LEVEL, run.element_count)
    return SeriesMeans(
        Estimate(adjusted, error, freedom),
        Estimate(
            value,
            np.where(is_frozen, implied_error, error),
            np.where(is_rare, MAX_DEGREES_OF_FREEDOM, freedom),
        ),
        Estimate(
            value[:, moments],
            np.where(
                is_rare,
                implied_error[:, moments],
                np.sqrt(largest.standard_error**2 + added[moments]),
            ),
            np.where(is_rare, MAX_DEGREES_OF_FREEDOM, largest.degrees_of_freedom),
        ),
    )
