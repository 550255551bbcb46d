"""Test each element's most extreme draws: outliers, impossible values and unvisited tails.

The p-values hold for any dependence between the draws: one of n draws lies in a region of
probability p with a probability of at most n p.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import scipy

from truepost.core.types import Array, Values
from truepost.distributions.posterior import Posterior
from truepost.verdict.compared_variable import ComparedVariable
from truepost.verdict.draw_test import DrawTestResult, Effect, Effects, Hypotheses, Run
from truepost.verdict.findings import DrawFinding, FindingKind, Priority
from truepost.verdict.mean_test import FROZEN_ESS
from truepost.verdict.probe import Probe
from truepost.verdict.rounding import CSV_RELATIVE_PRECISION

ALPHA_WEIGHT = 0.017
# The smallest tail probability that a CDF resolves, in closed form and by numerical integration.
CLOSED_FORM_ACCURACY, NUMERICAL_ACCURACY = 2e-16, 1e-8
# A tail is extrapolated from the quantile that has this many reference draws beyond it, with
# the tail probability kept in this range.
THRESHOLD_DRAWS, THRESHOLD_PROBABILITY_RANGE = 20, (1e-6, 0.02)
# Added to the fitted Pareto shape: about three standard errors, given THRESHOLD_DRAWS.
SHAPE_MARGIN = 0.15
MAX_PROBED_DRAWS = 20
# A probed draw first moves at least this fraction of the way to the mean of the draws, so that
# rounding onto a boundary does not count as leaving the support.
MIN_SHRINKAGE = 1e-3
# The range of the limit on the mass beyond all draws. A correct chain visits its far tails in rare
# clusters, so the lower value is tolerated at any ESS. The strict range applies where divergences
# at a boundary could mask those of a funnel.
UNVISITED_MASS_RANGE, STRICT_UNVISITED_MASS_RANGE = (0.005, 0.02), (0.001, 0.01)
# How often correct, independent draws exceed a limit inside that range, over all elements.
UNVISITED_FALSE_POSITIVE_RATE = 0.002
# A second run must give a tail that the first one missed at least this fraction of its mass.
MIN_TAIL_FRACTION = 0.5
# A smaller fraction of draws outside the support is reported as an outlier.
MIN_OUTSIDE_FRACTION = 0.01
MAX_REPORTED_MASS = 0.999  # so that it is not printed as 100%

NOT_CONSTANT = FindingKind(
    "{variable} should always be {expected:.7g}, but one draw is {actual:.7g}", Priority.DEGENERATE
)
OUTSIDE_RANGE = FindingKind(
    "{variable} leaves its range, {low:number} to {high:number}, in {effect_size:.0%} of the draws",
    Priority.LOCATION_OR_SCALE,
)
ZERO_PROBABILITY = FindingKind(
    "{variable} takes values that the posterior never does, in {count:,} of its draws",
    Priority.IMPOSSIBLE_VALUE,
)
ZERO_DENSITY = FindingKind(
    "{variable} is {value:.6g} in a draw that is outside the model's support",
    Priority.IMPOSSIBLE_VALUE,
)
OUTLIER = FindingKind(
    "{variable} has a draw as {direction} as {value:.6g}, where the posterior's tail probability "
    "is {probability:.1g} (retained warm-up draws can cause this)",
    Priority.OUTLIER,
)
UNVISITED_TAIL = FindingKind(
    "{variable} never enters the {direction} {effect_size:nonzero .1%} of the posterior",
    Priority.MISSING_MASS,
)


def get_alpha_weight(run: Run) -> float:
    return ALPHA_WEIGHT if run.compared_variables else 0


def run_test(run: Run, alpha: float, retested: Effects) -> DrawTestResult:
    assert run.reference is not None
    result = DrawTestResult()
    for variable in run.compared_variables:
        p_values = _compute_p_values(variable, run.reference) * run.element_count
        explain = partial(_explain_extreme_draw, variable)
        result.hypotheses.append(Hypotheses(variable.indices, p_values, explain, is_exact=True))
        _check_tails(variable, run, retested, result)
    if run.probe and (findings := _find_impossible_draws(run.compared_variables, run.probe)):
        result.hypotheses.append(Hypotheses.create_certain(findings, is_exact=True))
    return result


def _check_tails(
    variable: ComparedVariable, run: Run, retested: Effects, result: DrawTestResult
) -> None:
    """Add to `result` the elements with too much mass beyond their draws, and retest such tails.

    For n independent draws, n times the mass outside their range has a Gamma(2) distribution.
    """
    ess = np.minimum(variable.get_ess("bulk"), variable.get_ess("decile"))
    limit = scipy.special.gammainccinv(2, UNVISITED_FALSE_POSITIVE_RATE / run.element_count)
    limit *= 1 / ess + 1 / variable.marginal.effective_size
    bounds = (
        STRICT_UNVISITED_MASS_RANGE if run.divergences.is_due_to_boundary else UNVISITED_MASS_RANGE
    )
    masses, is_varying = variable.pit.unvisited_mass, ~variable.is_constant
    is_missed = is_varying & (masses.sum(axis=0) > np.clip(limit, *bounds))
    for index in np.flatnonzero(is_missed).tolist():
        side = masses[:, index].argmax()
        mass, direction = masses[side, index], ("lowest", "highest")[side]
        finding = variable.create_finding(
            UNVISITED_TAIL, index, direction=direction, effect_size=min(mass, MAX_REPORTED_MASS)
        )
        result.withheld.append(finding)
        key = variable.name, index, side, variable.resolution.extremes[side, index]
        result.effects[key] = Effect(finding.variable, finding.index, mass, 0, True)
    for key, effect in retested.items():
        name, index, side, threshold = key
        if name == variable.name and index < len(is_varying) and is_varying[index]:
            draws = variable.draws[..., index]
            fraction = np.mean(draws > threshold if side else draws < threshold)
            deficit = MIN_TAIL_FRACTION * effect.value - fraction
            result.effects[key] = replace(effect, index=variable.offset + index, value=deficit)


def _compute_p_values(variable: ComparedVariable, reference: Posterior) -> Array:
    """One p-value for each element, not adjusted for any other test."""
    finest = CLOSED_FORM_ACCURACY if reference.method == "closed form" else NUMERICAL_ACCURACY
    accuracy = max(1 / variable.marginal.effective_size, reference.error, finest)
    computed = variable.pit.tail_probability
    tails = np.maximum(computed, accuracy)
    is_unresolved = (computed <= NUMERICAL_ACCURACY) & ~variable.is_constant
    if accuracy > CLOSED_FORM_ACCURACY and is_unresolved.any():
        extrapolated = np.maximum(_extrapolate_tails(variable, reference.error), computed)
        tails = np.where(is_unresolved, np.fmin(tails, extrapolated), tails)
    # A value with no mass is impossible, unless the reference is a finite sample.
    unseen = max(1 / variable.marginal.effective_size, CLOSED_FORM_ACCURACY)
    tails = np.where(variable.pit.impossible_count > 0, np.fmin(tails, unseen), tails)
    p_values = 2 * variable.draw_count * tails.min(axis=0)
    for index in np.flatnonzero(variable.is_constant).tolist():
        p_values[index] = _test_constant(variable, index)
    return np.where(np.isnan(variable.summary["mean"]), np.nan, p_values)


def _extrapolate_tails(variable: ComparedVariable, error: float) -> Array:
    """A conservative probability beyond the lowest and the highest draw, shaped (2, element).

    Each tail of the reference is continued as a generalized Pareto distribution, whose shape is
    the estimate of Pickands (1975) from three quantiles, raised to at least SHAPE_MARGIN. It is
    nan where these quantiles are tied, as for an event that the reference never saw.
    """
    marginal, resolution = variable.marginal, variable.resolution
    tail = max(THRESHOLD_DRAWS / marginal.effective_size, min(THRESHOLD_DRAWS * error, 1e-3))
    tail = float(np.clip(tail, *THRESHOLD_PROBABILITY_RANGE))
    ratio = min(10, np.sqrt(0.4 / tail))  # Keeps the innermost quantile on its side of the median.
    tails = tail * ratio ** np.arange(3)
    quantiles = variable.compute_quantiles(np.concatenate([tails, 1 - tails])).reshape(2, 3, -1)
    outward = np.array([[-1], [1]])
    outer, middle, inner = outward * quantiles.swapaxes(0, 1)
    spacing = np.where((outer > middle) & (middle > inner), outer - middle, np.nan)
    shape = np.maximum(np.log(spacing / (middle - inner)) / np.log(ratio), 0) + SHAPE_MARGIN
    # The quantiles of a discrete distribution are rounded to integers.
    scale = (spacing + marginal.discrete) * shape / (1 - ratio**-shape)
    excess = outward * resolution.extremes - resolution.extreme_tolerance - outer
    return tail * (1 + shape * np.maximum(excess, 0) / scale) ** (-1 / shape)


def _test_constant(variable: ComparedVariable, index: int) -> float:
    """The p-value of an element that is constant in the reference.

    A finite reference sample may have missed a rare event. If both samples have one distribution,
    each independent occurrence falls among the draws in proportion to their effective size.
    """
    deviations = np.abs(variable.draws[..., index] - variable.center_and_scale[0][index])
    fraction = np.mean(deviations > variable.constant_tolerance[index])
    ess = FROZEN_ESS if variable.is_frozen[index] else variable.get_ess("bulk")[index]
    return float((ess / (ess + variable.marginal.effective_size)) ** (fraction * ess))


def _explain_extreme_draw(variable: ComparedVariable, index: int) -> list[DrawFinding]:
    create, pit = partial(variable.create_finding, index=index), variable.pit
    extremes, tails = variable.resolution.extremes[:, index], pit.tail_probability[:, index]
    if variable.is_constant[index]:
        expected = variable.center_and_scale[0][index]
        actual = extremes[np.abs(extremes - expected).argmax()]
        return [create(NOT_CONSTANT, effect_size=1, expected=expected, actual=actual)]
    if variable.marginal.effective_size == np.inf:
        if tails.min() <= 0:
            (low, high), draws = variable.reported_quantiles[[0, -1], index], variable.draws
            fraction = np.mean((draws[..., index] < low) | (draws[..., index] > high))
            if fraction >= MIN_OUTSIDE_FRACTION:
                return [create(OUTSIDE_RANGE, effect_size=fraction, low=low, high=high)]
        if count := int(pit.impossible_count[index]):
            return [create(ZERO_PROBABILITY, effect_size=count / variable.draw_count, count=count)]
    side = tails.argmin()
    fields = {"value": extremes[side], "probability": max(tails[side], 0)}
    return [create(OUTLIER, direction=("low", "high")[side], **fields)]


def _find_impossible_draws(
    variables: Sequence[ComparedVariable], probe: Probe
) -> list[DrawFinding]:
    """The extreme draws at which the model has no density.

    A numerical reference cannot distinguish a small tail from an empty one, but the model can.
    """
    by_name = {variable.name: variable for variable in variables}
    if not by_name.keys() >= set(probe.free_names):
        return []
    free, findings = [by_name[name] for name in probe.free_names], []
    candidates = [candidate for variable in free for candidate in _find_candidates(variable)]
    candidates.sort(key=lambda candidate: -candidate[0])
    for _, variable, index, row, shrinkage in candidates[:MAX_PROBED_DRAWS]:
        # Draws in another parameterization than the model's would be rejected at any row.
        control_row = (row + variable.draw_count // 2) % variable.draw_count
        is_possible = probe.is_in_support(_get_point(free, row, shrinkage))
        if not is_possible and probe.is_in_support(_get_point(free, control_row, shrinkage)):
            value = variable.draws[..., index].flat[row]
            findings.append(variable.create_finding(ZERO_DENSITY, index, value=value))
    return findings


def _find_candidates(
    variable: ComparedVariable,
) -> list[tuple[float, ComparedVariable, int, int, float]]:
    """Draws with no reference mass, as: distance in sds, variable, element, row, shrinkage."""
    candidates, mean, sd = [], variable.summary["mean"], variable.summary["sd"]
    is_usable, resolution = np.isfinite(mean) & (sd > 0), variable.resolution
    is_unresolved = variable.pit.tail_probability <= NUMERICAL_ACCURACY
    for side, index in np.argwhere(is_unresolved & is_usable):
        value = resolution.extremes[side, index]
        distance, precision = abs(value - mean[index]), CSV_RELATIVE_PRECISION * abs(value)
        tolerance = max(resolution.extreme_tolerance[side, index], precision)
        row = int((np.argmin, np.argmax)[side](variable.draws[..., index]))
        shrinkage = np.clip(2 * tolerance / distance, MIN_SHRINKAGE, 1)
        candidates.append((distance / sd[index], variable, index, row, shrinkage))
    for index in np.flatnonzero((variable.pit.impossible_count > 0) & is_usable):
        if (fractions := variable.draws[..., index] % 1.0).any():
            candidates.append((np.inf, variable, index, int(fractions.argmax()), MIN_SHRINKAGE))
    return candidates


def _get_point(free: Sequence[ComparedVariable], row: int, shrinkage: float) -> Values:
    """One draw, with its continuous variables moved by `shrinkage` of the way to their means."""
    point = {}
    for variable in free:
        value = variable.draws[divmod(row, variable.draws.shape[1])].astype(float)
        if not variable.marginal.discrete:
            value += shrinkage * np.nan_to_num(variable.summary["mean"] - value)
        point[variable.name] = value.reshape(variable.marginal.shape)
    return point
