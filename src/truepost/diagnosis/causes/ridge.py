"""`ridge`: a few quantities are so collinear in the posterior that the chains move slowly."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import scipy

from truepost.core.types import Array, Values
from truepost.diagnosis.causes.evidence import (
    Cause,
    Evidence,
    Feature,
    correlate_columns,
)
from truepost.diagnosis.factors import format_items
from truepost.verdict.diagnostics import compute_bulk_ess
from truepost.verdict.gaps import has_gap

# Given its partners, a quantity keeps less than this fraction of its variance: a fifth of its sd.
MAX_RESIDUAL_VARIANCE = 0.04
# A partner must remove this fraction of the variance that the earlier ones leave.
MAX_PARTNER_COUNT, MIN_VARIANCE_REDUCTION = 4, 0.4
# Slow series correlate by chance, but their residual is then as slow. Across a true ridge, the
# ESS is at least this many times that along it.
MIN_ESS_RATIO = 3
# Of a larger variable, only this many of the slowest elements are candidates, beside the mean.
MAX_ELEMENT_COUNT = 30
MEAN_PREFIX = "the mean of "


def find_ridges(evidence: Evidence) -> Iterator[Cause]:
    """Regress the slowest quantity on the elements and means of the continuous variables."""
    if not (evidence.continuous and evidence.has_slow_quantity):
        return
    features, members = _list_features(evidence)
    columns = np.column_stack([feature.evaluate(evidence.values) for feature in features])
    ess = _compute_ess(evidence, columns)
    target = int(np.nanargmin(ess))
    is_slow = ess[target] < evidence.slow_ess_fraction * evidence.draw_count
    # Separate modes are collinear too.
    if not is_slow or has_gap(columns[:, target]):
        return
    # Normal scores straighten a curved ridge, such as that of a product.
    scores = scipy.special.ndtri(scipy.stats.rankdata(columns, axis=0) / (len(columns) + 1))
    for design in (columns, scores):
        selected, residual = _select_partners(design, members, target)
        variance = residual.var() / design[:, target].var()
        is_fast = _compute_ess(evidence, residual[:, None])[0] > MIN_ESS_RATIO * ess[target]
        if variance < MAX_RESIDUAL_VARIANCE and is_fast:
            # A variable of one element is the easier one to change.
            selected.sort(key=lambda index: len(members[index]))
            ridge = [features[index] for index in selected]
            yield _create_cause(evidence, ridge, features[target], ess[target], variance)
            return


def _list_features(evidence: Evidence) -> tuple[list[Feature], list[set[tuple[str, int]]]]:
    """The candidates, and the elements from which each is computed."""
    features, members = [], []
    for name in evidence.continuous:
        fractions = evidence.get_ess_fraction(name)
        for index in np.sort(np.argsort(fractions)[:MAX_ELEMENT_COUNT]).tolist():
            features.append(evidence.select_element(name, index))
            members.append({(name, index)})
        means = _compute_mean(name, evidence.values)
        # The mean of a simplex or of a zero-sum vector is constant.
        if fractions.size > 2 and means.std() > 1e-5 * evidence.get_columns(name).std(axis=0).max():
            features.append(Feature(MEAN_PREFIX + name, name, partial(_compute_mean, name)))
            members.append({(name, index) for index in range(fractions.size)})
    return features, members


def _compute_mean(name: str, values: Values) -> Array:
    return values[name].reshape(len(values[name]), -1).mean(axis=1)


def _compute_ess(evidence: Evidence, columns: Array) -> Array:
    return compute_bulk_ess(columns.T.reshape(-1, *evidence.chain_shape))


def _select_partners(
    columns: Array, members: list[set[tuple[str, int]]], target: int
) -> tuple[list[int], Array]:
    """Forward selection. Returns `target` and its partners, and the residual (draw,)."""
    residuals, selected = columns - columns.mean(axis=0), [target]
    while len(selected) <= MAX_PARTNER_COUNT:
        reductions = correlate_columns(residuals, residuals[:, target]) ** 2
        reductions *= [all(x.isdisjoint(members[index]) for index in selected) for x in members]
        if reductions[partner := int(reductions.argmax())] < MIN_VARIANCE_REDUCTION:
            break
        selected.append(partner)
        basis = residuals[:, partner] / np.linalg.norm(residuals[:, partner])
        residuals -= np.outer(basis, basis @ residuals)
    return selected, residuals[:, target]


def _create_cause(
    evidence: Evidence, ridge: list[Feature], slowest: Feature, ess: float, variance: float
) -> Cause:
    y, *partners = ridge
    names = f"{y.label} and {format_items([feature.label for feature in partners])}"
    description = (
        f"The posterior is a narrow ridge between {names}: the data determine only a combination "
        f"of them. Given the other{'s' * (len(partners) > 1)}, {slowest.label} keeps "
        f"{100 * np.sqrt(variance):.2g}% of its sd, and its bulk ESS is {ess:,.0f} in "
        f"{evidence.draw_count:,} draws."
    )
    advice = (
        "Make that combination a parameter: center the predictors, give group effects a "
        "pm.ZeroSumNormal prior, or drop a redundant parameter."
    )
    x = partners[0]
    if len(partners) > 1:

        def stack_partners(values: Values) -> Array:
            return np.column_stack([feature.evaluate(values) for feature in partners])

        design = stack_partners(evidence.values)
        weights = np.linalg.lstsq(design - design.mean(axis=0), y.evaluate(evidence.values))[0]
        terms = " ".join(f"{w:+.2g} × {x.label}" for w, x in zip(weights, partners, strict=True))
        x = Feature(terms, x.variable, lambda values: stack_partners(values) @ weights)
    figure = evidence.create_figure(f"A ridge between {names}", x, y)
    variables = [feature.variable for feature in ridge]
    effects = [feature.variable for feature in ridge if feature.label.startswith(MEAN_PREFIX)]
    return Cause("ridge", y.variable, description, advice, figure, variables, effects)
