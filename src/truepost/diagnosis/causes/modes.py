"""`missed-mode`: the draws, or single chains, miss a region that a low density separates."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from truepost.core.types import Array, Values
from truepost.diagnosis.causes.evidence import Cause, Evidence
from truepost.verdict.adequacy import MAX_R_HAT
from truepost.verdict.diagnostics import compute_bulk_ess
from truepost.verdict.messages import format_number

# A density is estimated from the widths of this many intervals of equal probability. Between two
# modes it falls below both peaks by this factor, which the noise of the widths does not reach.
INTERVAL_COUNT, MIN_VALLEY_DEPTH = 200, 8
# A mode is missed if it has this many times less than its share of the draws.
UNDERSAMPLING_FACTOR = 4
# Draws that are shifted, unlike draws that miss a mode, leave the other modes too.
MODE_TAIL_PROBABILITY, MIN_OCCUPIED_FRACTION = 0.005, 0.9
# The reference is searched in this many of the worst elements.
MAX_SEARCHED_COUNT = 24
# Two chains are in different modes if their means are this many sds apart, each mixes with this
# ESS, and the log density between them falls this far below both.
MIN_CHAIN_SEPARATION, MIN_CHAIN_ESS, MIN_BARRIER = 6, 20, 2
BARRIER_POSITIONS = (0.25, 0.5, 0.75)
ADVICE = (
    "Longer chains rarely cross between modes. Remove the symmetry or the ambiguity from the "
    "model, or use a tempered sampler such as pm.sample_smc."
)


def _find_valleys(draws: Array, min_width: float) -> list[float]:
    """The points that separate the modes of one element. No interval is below `min_width`."""
    quantiles = np.quantile(draws.astype(float), np.linspace(0, 1, INTERVAL_COUNT + 1))
    widths = np.maximum(np.diff(quantiles), min_width)
    # A peak spans three intervals, since resampled draws have ties.
    smoothed = np.maximum.reduce([widths, np.roll(widths, 1), np.roll(widths, -1)])
    peaks = np.maximum(np.minimum.accumulate(smoothed), np.minimum.accumulate(smoothed[::-1])[::-1])
    is_valley = np.pad(widths > MIN_VALLEY_DEPTH * peaks, 1)
    runs = np.flatnonzero(np.diff(is_valley)).reshape(-1, 2)
    indices = [start + widths[start:stop].argmax() for start, stop in runs]
    return [quantiles[index : index + 2].mean() for index in indices]


def find_separated_chains(evidence: Evidence) -> Iterator[Cause]:
    """Yield a cause if the chains mix well within different modes."""
    report = evidence.report
    if evidence.chain_shape[0] < 2 or not any(x.r_hat > MAX_R_HAT for x in report.quantities):
        return
    candidates = []
    for name in evidence.continuous:
        draws = evidence.get_columns(name).reshape(*evidence.chain_shape, -1)
        order = np.argsort(means := draws.mean(axis=1), axis=0)
        means, sds = (np.take_along_axis(x, order, axis=0) for x in (means, draws.std(axis=1)))
        separations = np.nan_to_num(np.diff(means, axis=0) / np.maximum(sds[1:], sds[:-1]))
        rank, index = divmod(int(separations.argmax()), separations.shape[1])
        groups = np.split(order[:, index], [rank + 1])
        candidates.append((separations[rank, index], name, index, groups))
    if not candidates:
        return
    separation, name, index, groups = max(candidates, key=lambda candidate: candidate[0])
    element = evidence.select_element(name, index)
    draws, chains = element.evaluate(evidence.values), [groups[0][-1], groups[1][0]]
    draws = draws.reshape(evidence.chain_shape)
    if not (
        separation > MIN_CHAIN_SEPARATION
        and compute_bulk_ess(draws[chains, None]).min() > MIN_CHAIN_ESS
        and _has_barrier(evidence, [(chain + 1) * draws.shape[1] - 1 for chain in chains])
    ):
        return
    low, high = (
        f"{format_number(np.median(draws[group]))} in chain{'s' * (len(group) > 1)} "
        + ", ".join(map(str, sorted(group)))
        for group in groups
    )
    description = (
        f"Each chain stays in one mode and misses another: {element.label} is near {low}, and "
        f"near {high}. The number of chains in a mode says nothing of its mass."
    )
    title = f"The chains are in different modes of {element.label}"
    figure = evidence.create_figure(title, None, element)
    # Every element that differs between the modes has a low ESS.
    yield Cause("missed-mode", name, description, ADVICE, figure, list(evidence.values))


def find_missed_modes(evidence: Evidence) -> Iterator[Cause]:
    """Yield the largest mode that the reference or the score test has and the draws lack."""
    modes = _list_score_modes(evidence) + _list_reference_modes(evidence)
    if not modes:
        return
    mass, name, index, location = max(modes, key=lambda mode: round(mode[0], 2))
    element = evidence.select_element(name, index)
    draws, value = element.evaluate(evidence.values), element.evaluate(location)[0]
    format_value = "{:.0f}".format if name in evidence.discrete else format_number
    description = (
        f"The draws miss a mode near {element.label} = {format_value(value)}, which holds about "
        f"{min(mass, 0.99):.0%} of the posterior mass. Their median is "
        f"{format_value(np.median(draws))}."
    )
    advice = "Sum out the discrete variable." if name in evidence.discrete else ADVICE
    element = evidence.select_element(name, index, use_log=True)
    title = f"A missed mode of {evidence.elements[name][index]}"
    figure = evidence.create_figure(title, None, element, location, "missed mode")
    repaired = [name] * (name in evidence.discrete)
    yield Cause("missed-mode", name, description, advice, figure, [name], repaired)


def _has_barrier(evidence: Evidence, rows: list[int]) -> bool:
    """Whether the log density dips on the line between two draws."""
    (first, second), log_densities = map(evidence.get_draw, rows), []
    for position in (0, 1, *BARRIER_POSITIONS):
        values = {name: (1 - position) * first[name] + position * second[name] for name in first}
        values |= {name: np.round(values[name]) for name in evidence.discrete}
        log_densities.append(evidence.compute_log_density(values))
    return bool(np.min(log_densities[2:]) < np.min(log_densities[:2]) - MIN_BARRIER)


def _list_score_modes(evidence: Evidence) -> list[tuple[float, str, int, Values]]:
    """The mass, variable, most shifted element and location of each mode of the score test."""
    modes = []
    for finding in {x.variable: x for x in evidence.assessment.withheld}.values():
        if (point := finding.details.get("point")) is not None:
            name, location = finding.variable, evidence.constrain_points(point[None])
            columns = evidence.get_columns(name)
            distances = np.abs(location[name].ravel() - np.median(columns, axis=0))
            index = int(np.nan_to_num(distances / columns.std(axis=0)).argmax())
            modes.append((finding.effect_size, name, index, location))
    return modes


def _list_reference_modes(evidence: Evidence) -> list[tuple[float, str, int, Values]]:
    """The same for each mode in a marginal of the reference."""
    report, modes = evidence.report, []
    worst = [
        x for x in report.select_worst(len(report.quantities)) if x.variable in evidence.values
    ]
    for quantity in worst[:MAX_SEARCHED_COUNT]:
        name, index = quantity.variable, quantity.index
        if not quantity.effect_size or name not in evidence.reference_draws:
            continue
        element = evidence.select_element(name, index, use_log=True)
        draws, reference = map(element.evaluate, (evidence.values, evidence.reference_draws))
        valleys = _find_valleys(reference, name in evidence.discrete)
        missed, occupied_fraction = [], 0.0
        for low, high in pairwise([-np.inf, *valleys, np.inf]):
            members = reference[(low <= reference) & (reference < high)]
            mass, fraction = len(members) / len(reference), np.mean((low <= draws) & (draws < high))
            tail = MODE_TAIL_PROBABILITY
            start, median, stop = np.quantile(members, [tail, 0.5, 1 - tail], method="nearest")
            occupied_fraction += np.mean((start <= draws) & (draws <= stop))
            if UNDERSAMPLING_FACTOR * fraction < mass:
                rows = np.flatnonzero(reference == median)[:1]
                location: Values = {key: x[rows] for key, x in evidence.reference_draws.items()}
                missed.append((mass, name, index, location))
        modes += missed * bool(occupied_fraction > MIN_OCCUPIED_FRACTION)
    return modes
