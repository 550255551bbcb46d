"""Collect the tests into families, and the standard errors by variable."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from truepost.core.types import Array
from truepost.score.mode_weights import VisitedPair
from truepost.score.sample import Layout, Sample
from truepost.verdict.score_result import Family, HypothesisTests, StandardErrors

# Each family's relative weight in alpha, and whether its rejections are about their own elements.
FAMILIES = {
    "mean": (0.42, True),
    "sd": (0.34, True),
    "tail": (0.06, True),
    "funnel": (0.02, True),
    "mode": (0.04, True),
    "discrete": (0.25, False),
    "conditional": (0.12, False),
    "dependence": (0.04, False),
}


def build_families(
    tests: Mapping[str, Sequence[HypothesisTests]],
    names: Sequence[str],
    gaps: Mapping[str, Array],
) -> tuple[Family, ...]:
    """The families that have a test on one of the variables in `names`.

    `gaps` has the elements of each ordered variable whose coordinate is a distance.
    """
    tables = {key: HypothesisTests.concatenate(tests[key]) for key in FAMILIES if tests.get(key)}
    tables = {
        key: _describe_gaps(table.select_rows(np.isin(table.variable, names)), gaps)
        for key, table in tables.items()
    }
    weights = {key: FAMILIES[key][0] for key, table in tables.items() if len(table)}
    # The directions of the continuous coordinates hold the discrete ones fixed.
    total, is_conditional = sum(weights.values()), "discrete" in tests
    return tuple(
        Family(key, weight / total, FAMILIES[key][1] and not is_conditional, tables[key])
        for key, weight in weights.items()
    )


def _describe_gaps(table: HypothesisTests, gaps: Mapping[str, Array]) -> HypothesisTests:
    """An error in the distance between two elements need not be an error in the second one."""
    is_gap = np.zeros(len(table), dtype=bool)
    for name, elements in gaps.items():
        is_gap |= (table.variable == name) & np.isin(table.element, elements)
    is_gap &= np.isin(table.kind, ["mean", "sd"])
    suffixes = np.where(is_gap, " relative to the previous element", "")
    return replace(table, direction=table.direction + suffixes)


def combine_mode_errors(sample: Sample, pairs: Sequence[VisitedPair], errors: Array) -> None:
    """Adjust `errors`, shaped (3, coordinate), in place for draws that visit separated modes.

    The scores bound a bias within the modes, and the weight tests bound the rest.
    """
    if not pairs:
        return
    labels = np.unique([pair.is_target for pair in pairs], axis=1, return_inverse=True)[1].ravel()
    groups = [sample.points[labels == label] for label in range(labels.max() + 1)]
    variance = np.maximum(sample.points.var(axis=0), np.finfo(float).tiny)
    within = sum(len(group) * group.var(axis=0) for group in groups) / sample.draw_count / variance
    shifts = [
        pair.weight_error
        * np.abs(
            sample.points[pair.is_target].mean(axis=0) - sample.points[~pair.is_target].mean(axis=0)
        )
        for pair in pairs
    ]
    weight_error = np.max(shifts, axis=0) / np.sqrt(variance)
    is_separated = (within < 0.5) & ~sample.layout.is_discrete
    errors[:2] = np.where(is_separated, np.hypot(errors[:2] * within, weight_error), errors[:2])


def map_errors_to_elements(layout: Layout, name: str, size: int, errors: Array) -> StandardErrors:
    """The rows of `errors` (3, coordinate) for the `size` elements of one variable.

    Under a constraint such as a zero sum, an element may have no coordinate of its own. It gets
    the worst values of the others.
    """
    columns = layout.get_coordinates(name)
    mean, log_sd, degrees_of_freedom = errors[:, columns]
    worst = [mean.max(initial=0), log_sd.max(initial=0), degrees_of_freedom.min(initial=1e6)]
    result = np.tile(np.array(worst)[:, None], size)
    columns = columns[np.argsort(mean)]  # Where coordinates share an element, the worst is last.
    result[:, layout.element[columns]] = errors[:, columns]
    return StandardErrors(*result)
