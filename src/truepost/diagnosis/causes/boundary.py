"""`hard-boundary`: trajectories diverge where they enter a region whose log density is -inf."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Values
from truepost.diagnosis.causes.evidence import Cause, Evidence
from truepost.diagnosis.factors import format_items

# The boundary must be able to account for this fraction of the divergences.
MIN_EXPLAINED_FRACTION = 0.5
# Each examined crossing costs one evaluation of a factor for each of its variables.
MAX_CROSSING_COUNT = 8
# The elements of a larger variable are not tried one by one.
MAX_ELEMENT_COUNT = 16


def find_hard_boundaries(evidence: Evidence) -> Iterator[Cause]:
    """Name the factor that is -inf at the probe's crossings, and the variables that it bounds."""
    divergences, graph = evidence.assessment.divergences, evidence.graph
    if not divergences.boundary_fraction > MIN_EXPLAINED_FRACTION * divergences.fraction:
        return
    assert divergences.crossings is not None
    inside, outside = map(evidence.constrain_points, divergences.crossings.swapaxes(0, 1))
    factors, elements = Counter[Variable](), Counter[tuple[str, int]]()
    for row in range(min(len(divergences.crossings), MAX_CROSSING_COUNT)):
        start, end = ({name: x[row] for name, x in values.items()} for values in (inside, outside))
        for factor in [*graph.potentials, *graph.free, *graph.observed]:
            if not _is_finite(evidence, factor, end):
                factors[factor] += 1
                elements.update(_find_crossing_elements(evidence, factor, start, end))
                break
    if not elements:
        return
    ranked = [element for element, _ in elements.most_common()]
    names, factor = list(dict.fromkeys(name for name, _ in ranked)), factors.most_common(1)[0][0]
    consequence = (
        "Other divergences remain, which may bias the draws."
        if divergences.is_excessive
        else "That slows the sampler, but does not bias the draws."
    )
    description = (
        f"The log density of {factor.name} is -inf beyond a hard boundary in "
        f"{format_items(names)}. {divergences.fraction:.0%} of the transitions diverged, as one "
        f"does whenever it crosses that boundary. {consequence}"
    )
    advice = (
        "A higher target_accept does not help. Declare the bound in the prior, with pm.Truncated "
        "or a transform, so that the sampler cannot reach it."
    )
    y, *others = (evidence.select_element(*element) for element in ranked[:2])
    title = f"A hard boundary in {format_items(names)}"
    figure = evidence.create_figure(title, next(iter(others), None), y, outside, "zero density")
    yield Cause("hard-boundary", names[0], description, advice, figure, names)


def _is_finite(evidence: Evidence, factor: Variable, values: Values) -> bool:
    log_density = evidence.graph.get_log_density(factor)
    return bool(np.isfinite(evidence.create_point(values).evaluate(log_density)).all())


def _find_crossing_elements(
    evidence: Evidence, factor: Variable, start: Values, end: Values
) -> Iterator[tuple[str, int]]:
    """Yield the elements whose step from `start` to `end` is necessary to cross the boundary."""
    related = {factor, *evidence.graph.find_parents(factor)}
    for name in (rv.name for rv in evidence.graph.free if rv in related):
        if not _is_finite(evidence, factor, {**end, name: start[name]}):
            continue
        indices = np.arange(start[name].size).reshape(start[name].shape)
        necessary = [
            index
            for index in range(indices.size if indices.size <= MAX_ELEMENT_COUNT else 0)
            if _is_finite(
                evidence, factor, {**end, name: np.where(indices == index, start[name], end[name])}
            )
        ]
        yield from ((name, index) for index in necessary or [0])
