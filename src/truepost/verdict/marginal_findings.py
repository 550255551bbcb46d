"""The direction and size of a rejected marginal's discrepancy, in the variable's own units."""

from dataclasses import replace

import numpy as np

from truepost.core.types import Array
from truepost.verdict.compared_variable import REPORTED_PROBABILITIES, ComparedVariable
from truepost.verdict.findings import (
    LOG_SD_DISTANCE,
    SHIFT_DISTANCE,
    DrawFinding,
    FindingKind,
    Priority,
)
from truepost.verdict.mean_test import Estimate
from truepost.verdict.pit import FIRST_REGION, LOCATION, REGION_MASSES, REGIONS, SCALE, SLOPES

# A ratio of scales is reported if it is this many times 1 / sqrt(ESS) from 1. A shift inflates the
# statistic of the scale, so the ratio of a shifted element must be significant by itself.
MIN_SCALE_ERROR, MIN_SHIFTED_SCALE_ERROR = 0.7, 2

FROZEN = FindingKind(
    "{variable} never moves: every draw is {value:z.6g}, but the posterior's central 80% runs "
    "from {low:number} to {high:number}",
    Priority.DEGENERATE,
)
MEAN = FindingKind(
    "{variable} is too {direction} by {effect_size:nonzero .2f} sd: its mean is "
    "{actual:number {scale}}, against the reference's {expected:number {scale}}",
    Priority.LOCATION_OR_SCALE,
    distance_per_effect=SHIFT_DISTANCE,
)
MEDIAN = replace(
    MEAN,
    template="{variable} is too {direction}: its median is {actual:number {scale}}, against the "
    "reference's {expected:number {scale}}",
)
_SCALES = ": its {measure} is {actual:number}, against the reference's {expected:number}"
SMALL_SCALE_ERROR = FindingKind(
    "{variable} is too {direction} by {error:nonzero .0%}" + _SCALES,
    Priority.LOCATION_OR_SCALE,
    distance_per_effect=LOG_SD_DISTANCE,
)
LARGE_SCALE_ERROR = replace(
    SMALL_SCALE_ERROR, template="{variable} is {ratio:number} times too wide" + _SCALES
)
_MASSES = ": {actual:.1%} of them, where {expected:.1%} belong"
TAIL_MASS = FindingKind(
    "{variable} has too {direction} draws in its {side} tail" + _MASSES, Priority.SHAPE
)
DECILE_MASS = replace(
    TAIL_MASS,
    template="{variable} has too {direction} draws between the posterior's {low:.0%} and "
    "{high:.0%} quantiles" + _MASSES,
)


def explain_marginal(
    variable: ComparedVariable, means: Estimate, is_rejected: Array, index: int
) -> list[DrawFinding]:
    """The findings on element `index`. `means` and `is_rejected` are shaped (element, series)."""
    if variable.is_frozen[index]:
        value, (low, high) = variable.draws[0, 0, index], variable.reported_quantiles[[1, 3], index]
        fields = {"effect_size": np.inf, "value": float(value), "low": low, "high": high}
        return [variable.create_finding(FROZEN, index, **fields)]
    findings, is_shifted = [], is_rejected[index, LOCATION]
    if is_shifted:
        findings.append(_explain_location(variable, means, index))
    if is_shifted or is_rejected[index, SCALE]:
        findings += _explain_scale(variable, means, index, is_shifted)
    return findings or [_explain_shape(variable, means, is_rejected[index], index)]


def _explain_location(variable: ComparedVariable, means: Estimate, index: int) -> DrawFinding:
    score_shift = means.value[index, LOCATION] / SLOPES[LOCATION]
    actual = variable.summary["mean"][index]
    expected, scale, _ = (moment[index] for moment in variable.exact_moments)
    kind, shift = MEAN, (actual - expected) / scale
    # Heavy tails can hide a shift of the quantiles from the mean. A discrete median is too coarse.
    if not shift / score_shift > (0 if variable.marginal.discrete else 0.5):
        (_, actual, _), (low, expected, high) = _compute_quantiles(variable, index)
        kind, shift, scale = MEDIAN, score_shift, (high - low) / 2
    fields = {"actual": actual, "expected": expected, "scale": scale}
    direction = "high" if shift > 0 else "low"
    return variable.create_finding(
        kind, index, direction=direction, effect_size=abs(shift), **fields
    )


def _explain_scale(
    variable: ComparedVariable, means: Estimate, index: int, is_shifted: bool
) -> list[DrawFinding]:
    measure, actual = "sd", variable.summary["sd"][index]
    expected = variable.exact_moments[1][index]
    is_consistent = is_shifted or (actual > expected) == (means.value[index, SCALE] > 0)
    # The sd of a heavy-tailed sample is noisy, so the central range replaces it.
    is_precise = (
        variable.summary["mcse_sd"][index] <= 2 * means.standard_error[index, SCALE] * actual
    )
    if not (np.isfinite(expected) and is_precise and is_consistent):
        ranges = np.ptp(_compute_quantiles(variable, index), axis=1)
        if ranges[1] > 0:
            measure, (actual, expected) = "central 80% range", ranges
    ratio, threshold = actual / expected, MIN_SHIFTED_SCALE_ERROR if is_shifted else MIN_SCALE_ERROR
    if not abs(ratio - 1) > threshold / np.sqrt(variable.get_ess("folded")[index]):
        return []
    kind = SMALL_SCALE_ERROR if ratio < 2 else LARGE_SCALE_ERROR
    fields = {"measure": measure, "actual": actual, "expected": expected, "ratio": ratio}
    fields |= {"direction": "wide" if ratio > 1 else "narrow", "error": abs(ratio - 1)}
    return [variable.create_finding(kind, index, effect_size=abs(np.log(ratio)), **fields)]


def _explain_shape(
    variable: ComparedVariable, means: Estimate, is_rejected: Array, index: int
) -> DrawFinding:
    """The region whose mass is most significantly wrong, among the rejected ones if any."""
    values = means.value[index, FIRST_REGION:]
    statistics = np.abs(values) / means.standard_error[index, FIRST_REGION:]
    region = np.lexsort((statistics, is_rejected[FIRST_REGION:]))[-1]
    (low, high), expected = REGIONS[region], REGION_MASSES[region]
    actual = abs(expected + values[region] * np.sqrt(expected * (1 - expected)))
    return variable.create_finding(
        TAIL_MASS if low == 0 or high == 1 else DECILE_MASS,
        index,
        direction="many" if actual > expected else "few",
        effect_size=abs(actual - expected),
        side="lower" if low == 0 else "upper",
        low=low,
        high=high,
        actual=actual,
        expected=expected,
    )


def _compute_quantiles(variable: ComparedVariable, index: int) -> Array:
    """The 10%, 50% and 90% quantiles of the draws and of the reference, shaped (2, 3)."""
    actual = np.quantile(variable.draws[..., index].astype(float), REPORTED_PROBABILITIES[1:-1])
    return np.stack([actual, variable.reported_quantiles[1:-1, index]])
