"""`degenerate-likelihood`: one mixture component can collapse onto tied observations.

With m observations tied at its location, a component of scale s contributes s^-m. Integrating
over a free location leaves s^-(m - 1). If the prior density of log s behaves like s^a as s tends
to 0, the posterior has infinite mass whenever that exponent is at least a.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.transforms import Ordered
from pytensor import scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.special import LogAddExp, LogSumExp

from truepost.core.findings import Finding
from truepost.diagnosis.evaluation import Point, get_op
from truepost.diagnosis.factors import (
    FactorGraph,
    get_family,
    is_continuous,
    skip_unsupported,
    strip_views,
)

# Families whose last two parameters are a location and a scale.
LOCATION_SCALE_FAMILIES = ("normal", "t", "cauchy", "laplace", "logistic", "gumbel")
# Equally spaced on a log scale, and far enough out that a power law is exact to rounding.
PROBE_VALUES = np.array([1e-20, 1e-40, 1e-60])
EXPONENT_TOLERANCE = 1e-6
# A few ties make the posterior improper only at scales that no sampler reaches. Ties of this
# extent are a point mass in the data, and attract the sampler.
MIN_ERROR_TIE_FRACTION = 0.1
MIN_ERROR_TIE_COUNT = 5
# Each probed element of a scale variable costs several evaluations of the prior.
MAX_PROBED_ELEMENTS = 5


@dataclass(frozen=True)
class Components:
    """Location-scale components that compete for the same `data`."""

    data: Variable
    locations: list[Variable]
    scales: list[Variable]


def find_collapsing_scales(graph: FactorGraph) -> Iterator[Finding]:
    """Report mixtures whose scale prior does not offset the likelihood of tied observations."""
    for factor in graph.likelihoods:
        with skip_unsupported():
            if components := _find_components(graph, factor):
                yield from _check_components(graph, factor, components)


def _find_components(graph: FactorGraph, factor: Variable) -> Components | None:
    if factor in graph.potentials:
        return _match_standardized_residuals(graph, factor)
    data = graph.data_point.evaluate(factor)
    is_mixture = isinstance(factor.owner.op, MixtureRV)
    has_labels = any(
        get_family(rv) in ("bernoulli", "categorical")
        and graph.point.evaluate(rv).size == data.size
        for rv in graph.find_parents(factor)
    )
    if data.ndim != 1 or not (is_mixture or has_labels):
        return None
    distributions = factor.owner.inputs[2:] if is_mixture else [factor]
    pairs = [x.owner.inputs[-2:] for x in distributions if get_family(x) in LOCATION_SCALE_FAMILIES]
    # Where the parameters vary by row, tied observations need not share a component.
    sizes = [graph.point.evaluate(x).size for pair in pairs for x in pair]
    if not pairs or (is_mixture and max(sizes) >= data.size):
        return None
    return Components(graph.get_observations(factor), *map(list, zip(*pairs, strict=True)))


def _match_standardized_residuals(graph: FactorGraph, potential: Variable) -> Components | None:
    """Match `(data - location) / scale` under a log-sum-exp."""
    sums = [
        x for x in graph.find_ancestors([potential]) if isinstance(get_op(x), LogSumExp | LogAddExp)
    ]
    matches = []
    for x in graph.find_ancestors(sums):
        if isinstance(get_op(x), ps.TrueDiv):
            residual, scale = x.owner.inputs
            if isinstance(get_op(residual), ps.Sub):
                data, location = residual.owner.inputs
                if not graph.find_dependencies(data):
                    matches.append((strip_views(data), location, scale))
    if not matches or any(graph.point.evaluate(x).squeeze().ndim != 1 for x, _, _ in matches):
        return None
    return Components(matches[0][0], [x[1] for x in matches], [x[2] for x in matches])


def _evaluate_components(components: Components, point: Point) -> np.ndarray:
    """Return the locations and scales, shaped (2, entry)."""
    pairs = zip(components.locations, components.scales, strict=True)
    arrays = [np.broadcast_arrays(point.evaluate(a), point.evaluate(b)) for a, b in pairs]
    return np.hstack([np.reshape(pair, (2, -1)) for pair in arrays])


def _check_components(
    graph: FactorGraph, factor: Variable, components: Components
) -> Iterator[Finding]:
    data = graph.data_point.evaluate(components.data)
    values, counts = np.unique(data[np.isfinite(data)], return_counts=True)
    if counts.max() < 2:
        return
    parents = frozenset().union(*map(graph.find_dependencies, components.locations))
    moved = graph.point.replace(
        {rv: 0.9 * graph.point.evaluate(rv) for rv in parents if is_continuous(rv)}
    )
    locations = _evaluate_components(components, graph.point)[0]
    is_free = locations != _evaluate_components(components, moved)[0]
    for rv, is_collapsed, exponent in _find_collapses(graph, factor, components):
        if np.ptp(locations[is_collapsed]) > 0:
            continue  # A regression, or several components that share the scale.
        has_free_location = is_free[is_collapsed].all()
        index = np.argmax(counts * (has_free_location | (values == locations[is_collapsed][0])))
        count = counts[index] * (has_free_location or values[index] == locations[is_collapsed][0])
        if count < 2 or count - has_free_location < exponent - EXPONENT_TOLERANCE:
            continue
        is_error = (
            not graph.potentials
            and _is_unconstrained(graph, components.locations)
            and count >= max(MIN_ERROR_TIE_COUNT, MIN_ERROR_TIE_FRACTION * data.size)
        )
        message = (
            f"{count} of the {data.size} observations of {factor.name} are tied at "
            f"{values[index]:g}. Through {rv.name}, the scale of one component can collapse to 0 "
            "on these ties, where the likelihood is unbounded and the posterior improper. Give "
            f"{rv.name} a prior that vanishes faster there, such as LogNormal, share one scale "
            "between components, or model the rounding or point mass in the data."
        )
        yield Finding("degenerate-likelihood", rv.name, "error" if is_error else "warning", message)
        return


def _is_unconstrained(graph: FactorGraph, locations: list[Variable]) -> bool:
    """Return whether no transform or nonlinear function can keep a location from a tied value."""
    for x in filter(
        is_continuous, filter(graph.find_dependencies, graph.find_ancestors(locations))
    ):
        if x in graph.free:
            if not isinstance(graph.model.rvs_to_transforms[x], Ordered | None):
                return False
        elif isinstance(get_op(x), ps.ScalarOp) and not isinstance(get_op(x), ps.Add | ps.Switch):
            return False
    return True


def _find_collapses(
    graph: FactorGraph, factor: Variable, components: Components
) -> Iterator[tuple[Variable, np.ndarray, float]]:
    """Yield a variable, the scales that one element of it sends to 0, and the prior's exponent."""
    parents = frozenset().union(*map(graph.find_dependencies, components.scales))
    is_mixed_with_others = isinstance(factor.owner.op, MixtureRV) and len(
        factor.owner.inputs[2:]
    ) > len(components.scales)
    for rv in (x for x in graph.free if x in parents and is_continuous(x)):
        value = graph.point.evaluate(rv)
        priors = [
            graph.get_log_density(x)
            for x in graph.free + graph.likelihoods
            if x is rv or (x is not factor and rv in graph.find_parents(x))
        ]
        for element in range(min(value.size, MAX_PROBED_ELEMENTS)):
            is_probed = (np.arange(value.size) == element).reshape(value.shape)
            # A precision collapses the scale as it tends to infinity.
            for probes in (PROBE_VALUES, 1 / PROBE_VALUES):
                points = [graph.point.replace({rv: np.where(is_probed, x, value)}) for x in probes]
                scales = np.array([_evaluate_components(components, point)[1] for point in points])
                steps = np.diff(np.log(scales), axis=0)
                is_collapsed = (steps < -1).all(axis=0)
                if not is_collapsed.any() or (is_collapsed.all() and not is_mixed_with_others):
                    continue
                log_prior = [sum(point.evaluate(x).sum() for x in priors) for point in points]
                exponents = np.diff(log_prior + np.log(probes)) / steps[:, is_collapsed.argmax()]
                if abs(exponents[0] - exponents[1]) < EXPONENT_TOLERANCE:
                    yield rv, is_collapsed, exponents[0]
