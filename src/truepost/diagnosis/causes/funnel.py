"""`funnel`: the width of some effects depends on a scale, and the sampler fails because of it.

A finding needs a symptom in the scale that a plain bias does not cause, and the geometry. The
centered form is a funnel where the prior determines the effects, and the non-centered form where
the data do (Papaspiliopoulos, Roberts and Sköld 2007).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy
from pymc.distributions.distribution import support_point
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.diagnosis.causes.evidence import (
    Cause,
    Evidence,
    Feature,
    correlate_columns,
)
from truepost.diagnosis.factors import format_items, skip_unsupported
from truepost.score.graph.priors import find_products
from truepost.score.graph.transforms import apply_forward
from truepost.verdict.findings import Priority

# Divergences cluster at one end of a scale if their mean normal score is this large, and this
# many standard errors from 0.
MIN_DIVERGENCE_SHIFT, MIN_DIVERGENCE_Z = 0.6, 3.5
# A missed tail counts only below this ESS per draw. Draws that mix faster are simply biased.
MAX_MISSED_TAIL_ESS_FRACTION = 0.3
# It must also be expected to hold this many effective draws, or a short run explains it.
MIN_MISSED_ESS = 5
# A centered scale mixes this many times slower than the median effect, unless all is slow.
MIN_RELATIVE_SLOWNESS = 2
# A second funnel is reported if its scale's ESS is within this factor of the lowest.
MAX_ESS_RATIO = 3
# The geometry is measured for this many elements, at this many draws in each of two regions.
MAX_CANDIDATE_COUNT, PROBE_COUNT, TAIL_PROBABILITY = 8, 16, 0.1
# From the scale's median to its tail, the prior's width shrinks by this factor, and the effects
# follow by this fraction of it.
MIN_WIDTH_RATIO, MIN_PRIOR_DOMINANCE = 1.1, 0.4
# The data fix the product of a scale and standardized effects if the two are this anticorrelated.
MAX_SPREAD_CORRELATION, MIN_GROUP_COUNT = -0.85, 3
# The log prior of n standardized effects then has an sd of about sqrt(n / 2). A flat one has 0.
MIN_LOG_PRIOR_SD = 0.4
# A smaller change of a log density is rounding error.
LOG_DENSITY_TOLERANCE = 1e-6
LOW_DIRECTIONS = ("lowest", "smallest", "missing its smallest values")
HIGH_DIRECTIONS = ("highest", "largest", "missing its largest values")

# The description and the advice.
CENTERED = (
    "{scale} sets the prior scale of {effects}, which the data constrain only weakly, so the "
    "posterior narrows into a funnel where {scale} is {end}.",
    "Use the non-centered form of {effects}.",
)
NON_CENTERED = (
    "{scale} scales the non-centered effects {effects}, but the data determine the scaled values, "
    "so the posterior narrows into a curved funnel where {scale} is {end}.",
    "Use the centered form in place of {effects}.",
)


@dataclass(frozen=True)
class Symptoms:
    """How one element is sampled. A side is -1 for its low values and 1 for its high ones.

    Attributes:
        divergence_side: Where the divergences cluster, or 0.
        missed_masses: The posterior mass beyond the draws, by side.
    """

    name: str
    index: int
    ess: float
    ess_fraction: float
    divergence_side: int
    missed_masses: dict[int, float]

    def is_obstructed(self, side: int) -> bool:
        """Whether the chains diverge at, or fail to enter, the tail on `side`."""
        is_missed = self.missed_masses.get(side, 0) * self.ess > MIN_MISSED_ESS
        is_missed &= self.ess_fraction < MAX_MISSED_TAIL_ESS_FRACTION
        return is_missed or self.divergence_side == side


def find_funnels(evidence: Evidence) -> Iterator[Cause]:
    """Yield a cause for each scale variable with symptoms and effects, the slowest first."""
    graph, continuous = evidence.graph, evidence.continuous
    children = {
        name: [x for x in graph.free if x.name in continuous and rv in graph.find_parents(x)]
        for rv in graph.free
        if (name := rv.name) in continuous
    }
    factors = {
        rv.name: [x for x in graph.free if x in effects]
        for rv, effects in find_products(graph.model)[0].items()
    }
    candidates = [
        symptoms
        for name in continuous
        if children[name] or name in factors
        for symptoms in _list_symptoms(evidence, name)
    ]
    candidates.sort(key=lambda x: (not x.divergence_side, x.ess_fraction))
    reported: dict[str, float] = {}
    for symptoms in candidates[:MAX_CANDIDATE_COUNT]:
        name, limit = symptoms.name, MAX_ESS_RATIO * min(reported.values(), default=1)
        if name in reported or (symptoms.ess_fraction > limit and not symptoms.divergence_side):
            continue
        cause = _check_centered(evidence, symptoms, children[name])
        if cause := cause or _check_product(evidence, symptoms, factors.get(name, [])):
            reported[name] = symptoms.ess_fraction
            yield cause


def _list_symptoms(evidence: Evidence, name: str) -> Iterator[Symptoms]:
    """Yield the elements of `name` that have any symptom."""
    sides, assessment = _locate_divergences(evidence, name), evidence.assessment
    is_passed = evidence.report.verdict == "pass"
    if is_passed and not sides.any():
        return
    tails = [x for x in assessment.withheld if x.kind.priority == Priority.MISSING_MASS]
    tails += [x for x in assessment.rejections if x.direction.startswith("missing")]
    for index, fraction in enumerate(evidence.get_ess_fraction(name).tolist()):
        masses = {
            side: x.effect_size
            for side, directions in ((-1, LOW_DIRECTIONS), (1, HIGH_DIRECTIONS))
            for x in tails
            if x.direction in directions and x.variable in (name, evidence.elements[name][index])
        }
        if (
            sides[index]
            or masses
            or (evidence.has_slow_quantity and fraction < evidence.slow_ess_fraction)
        ):
            yield Symptoms(
                name, index, fraction * evidence.draw_count, fraction, int(sides[index]), masses
            )


def _locate_divergences(evidence: Evidence, name: str) -> Array:
    """The side (element,) at which the divergences cluster, or 0."""
    columns = evidence.get_columns(name)
    if not evidence.report.divergences:
        return np.zeros(columns.shape[1])
    # A chain that is stuck repeats one draw, and diverges there each time: count that once.
    is_new = np.r_[True, (columns[1:] != columns[:-1]).any(axis=1)]
    rows = np.unique((np.cumsum(is_new) - 1)[evidence.report.chains.stats["diverging"].ravel() > 0])
    ranks = scipy.stats.rankdata(columns[is_new], axis=0)[rows]
    shifts = scipy.special.ndtri(ranks / (is_new.sum() + 1)).mean(axis=0)
    threshold = max(MIN_DIVERGENCE_SHIFT, MIN_DIVERGENCE_Z / np.sqrt(len(rows)))
    return np.sign(shifts) * (np.abs(shifts) > threshold)


def _check_centered(
    evidence: Evidence, symptoms: Symptoms, children: list[Variable]
) -> Cause | None:
    sides = {}
    for rv in children:
        with skip_unsupported():
            if side := _find_neck(evidence, symptoms, rv):
                sides[rv.name] = side
    if not sides:
        return None
    side = sides[max(sides, key=lambda name: len(evidence.elements[name]))]
    effects = [name for name in sides if sides[name] == side]
    typical = np.nanmedian(np.concatenate([evidence.get_ess_fraction(x) for x in effects]))
    is_slow = symptoms.ess_fraction < min(
        evidence.slow_ess_fraction, typical / MIN_RELATIVE_SLOWNESS
    )
    if not (symptoms.is_obstructed(side) or (is_slow and evidence.has_slow_quantity)):
        return None
    return _create_cause(evidence, symptoms, effects, side, CENTERED)


def _find_neck(evidence: Evidence, symptoms: Symptoms, rv: Variable) -> int:
    """The side of the element on which the draws of `rv` narrow with their prior, or 0.

    On the unconstrained space, the log density of a prior at its center is minus the log of its
    width, for any location. If the prior determines `rv`, its log density at the draws rises as
    much as that at the center. If the data determine `rv`, it falls.
    """
    model, scale = evidence.graph.model, evidence.graph.model[symptoms.name]
    log_density, center = evidence.graph.get_log_density(rv), support_point(rv)
    if (transform := model.rvs_to_transforms[rv]) is not None:
        jacobian = transform.log_jac_det(apply_forward(model, rv, rv), *rv.owner.inputs)
        log_density = log_density.sum(range(jacobian.ndim, log_density.ndim))
        log_density += jacobian.sum(range(log_density.ndim, jacobian.ndim))
    column = evidence.get_columns(scale.name)[:, symptoms.index]
    order = np.argsort(column, kind="stable")
    offsets = TAIL_PROBABILITY * (np.arange(PROBE_COUNT) + 0.5) / PROBE_COUNT
    regions = {
        side: order[(len(order) * (start + offsets)).astype(int)]
        for side, start in ((-1, 0), (0, (1 - TAIL_PROBABILITY) / 2), (1, 1 - TAIL_PROBABILITY))
    }
    origin = evidence.create_point(evidence.get_draw(regions[0][0]))

    def evaluate_center(row: int) -> Array:
        value = origin.evaluate(scale).copy()
        value.flat[symptoms.index] = column[row]
        point = origin.replace({scale: value})
        return point.replace({rv: point.evaluate(center)}).evaluate(log_density)

    def compute_mean(evaluate: Callable[[int], Array], side: int) -> Array:
        return np.mean([evaluate(row) for row in regions[side]], axis=0)

    def evaluate_draw(row: int) -> Array:
        return evidence.create_point(evidence.get_draw(row)).evaluate(log_density)

    # A parent that is no scale is dismissed after two evaluations.
    slopes = evaluate_center(regions[1][0]) - evaluate_center(regions[-1][-1])
    is_affected = np.abs(slopes) > LOG_DENSITY_TOLERANCE
    if not is_affected.any():
        return 0
    side = int(np.sign(slopes[is_affected].sum()))
    expected, actual = (
        (compute_mean(evaluate, side) - compute_mean(evaluate, 0))[is_affected].sum()
        for evaluate in (evaluate_center, evaluate_draw)
    )
    size = is_affected.mean() * len(evidence.elements[rv.name])
    is_narrowing = expected > size * np.log(MIN_WIDTH_RATIO)
    return side if is_narrowing and actual > MIN_PRIOR_DOMINANCE * expected else 0


def _check_product(evidence: Evidence, symptoms: Symptoms, factors: list[Variable]) -> Cause | None:
    """A funnel in which the spread of `factors`, which the element multiplies, follows it."""
    scale = evidence.select_element(symptoms.name, symptoms.index, use_log=True)
    sides = {}
    for rv in factors:
        draws = evidence.values[rv.name]
        if max(draws.shape[1:], default=0) >= MIN_GROUP_COUNT:
            spreads = np.log(draws.std(axis=1 + int(np.argmax(draws.shape[1:]))))
            spreads = spreads.reshape(len(draws), -1)
            if spreads.shape[1] >= MIN_GROUP_COUNT:
                spreads = np.c_[spreads, spreads.mean(axis=1)]
            correlations = correlate_columns(spreads, scale.evaluate(evidence.values))
            # The sign is positive for a precision.
            if -np.abs(correlations).max() < MAX_SPREAD_CORRELATION:
                sides[rv.name] = -int(np.sign(correlations[np.abs(correlations).argmax()]))
    if not sides:
        return None
    side, effects = next(iter(sides.values())), list(sides)
    is_slow = evidence.has_slow_quantity and symptoms.ess_fraction < evidence.slow_ess_fraction
    if not (symptoms.is_obstructed(side) or is_slow):
        return None
    graph, parent = evidence.graph, evidence.graph.model[symptoms.name]
    log_density = graph.get_log_density(graph.model[effects[0]])
    rows = np.linspace(0, evidence.draw_count - 1, PROBE_COUNT).astype(int)
    points = (evidence.create_point(evidence.get_draw(row)) for row in rows)
    if np.std([point.evaluate(log_density).sum() for point in points]) > MIN_LOG_PRIOR_SD:
        return _create_cause(evidence, symptoms, effects, side, NON_CENTERED)
    # The effects are not standardized: their prior is a Potential, in which they meet the scale.
    if any(parent in graph.find_parents(rv) for rv in graph.observed):
        return None
    return _create_cause(evidence, symptoms, effects, side, CENTERED)


def _create_cause(
    evidence: Evidence,
    symptoms: Symptoms,
    effects: list[str],
    side: int,
    templates: tuple[str, str],
) -> Cause:
    name, label = symptoms.name, evidence.elements[symptoms.name][symptoms.index]
    fields = {
        "scale": label,
        "effects": format_items(effects),
        "end": "low" if side < 0 else "high",
    }
    geometry, advice = (template.format(**fields) for template in templates)
    clauses = []
    if symptoms.divergence_side == side:
        clauses.append("the divergences cluster there")
    if side in symptoms.missed_masses:
        clauses.append(f"the draws miss {symptoms.missed_masses[side]:.1%} of the mass there")
    ess, count = symptoms.ess, evidence.draw_count
    clauses.append(f"{label} has a bulk ESS of {ess:,.0f} in {count:,} draws")
    sentence = "; ".join(clauses)
    sentence = sentence.replace("the", "The", 1) if len(clauses) > 1 else sentence

    scale = evidence.select_element(name, symptoms.index, use_log=True)
    title = f"A funnel: {label} is the scale of {format_items(effects)}"
    figure = evidence.create_figure(title, _select_effect(evidence, effects[0], scale), scale)
    description = f"{geometry} {sentence}."
    return Cause("funnel", name, description, advice, figure, [name, *effects], effects)


def _select_effect(evidence: Evidence, name: str, scale: Feature) -> Feature:
    """The difference of neighboring elements whose magnitude varies most with `scale`.

    A difference removes a shared location, and is an innovation of a time series.
    """
    columns, shape = evidence.get_columns(name), evidence.values[name].shape
    if (lag := math.prod(shape[2:])) >= columns.shape[1]:
        return evidence.select_element(name, 0)
    magnitudes = scipy.stats.rankdata(np.abs(columns[:, lag:] - columns[:, :-lag]), axis=0)
    index = int(np.abs(correlate_columns(magnitudes, scale.evaluate(evidence.values))).argmax())
    first, second = (evidence.select_element(name, i) for i in (index + lag, index))
    label = f"{first.label} − {second.label}"
    return Feature(label, name, lambda values: first.evaluate(values) - second.evaluate(values))
