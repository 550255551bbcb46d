"""Read the scale dependencies of a model from its priors, and draw from them."""

from collections import defaultdict
from functools import cache

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from truepost.core.types import Array, Values
from truepost.score.graph.batching import DrawFunction
from truepost.score.graph.transforms import Unconstrainer, apply_forward, is_ordered
from truepost.score.hierarchy import Funnel, Hierarchy
from truepost.score.sample import Sample

# Variables up to this size are examined as scales, element by element.
MAX_SCALE_SIZE = 16
# An effect scales with a parent if its prior spread is a multiple of 1/2 as a power of the parent:
# 1 for an sd, 1/2 for a variance, -1/2 for a precision. This is the tolerance on that power.
POWER_TOLERANCE = 0.02
# The factor by which a parent is changed to measure that power.
SCALE_FACTOR = 0.8
# A location that is equal at this many draws is taken as constant. Any constant is valid.
LOCATION_PROBE_COUNT = 8
# These generators raise, except that of CAR, which does not follow its density.
PRIORS_WITHOUT_GENERATOR = ("flat", "half_flat", "icar", "car")
# With no generator, each scalar parent is tried as an sd and as a precision.
ASSUMED_POWERS = (1.0, -0.5)
# A prior with no generator or support point raises NotImplementedError, but a generator may raise
# anything: ZeroDivisionError for InverseGamma(0.001, 0.001), or an error in a user's function.
# The tests stay valid without it.
UNDEFINED_PRIOR_ERRORS = Exception


class Priors:
    """The free variables' distributions given their parents. `values` are shaped (draw, ...)."""

    def __init__(self, unconstrainer: Unconstrainer, sample: Sample, values: Values) -> None:
        self._model, self._unconstrainer = unconstrainer.model, unconstrainer
        self._sample, self._values = sample, values
        self._get_generator = cache(self._build_generator)
        self._sources = _find_free_sources(self._model)

    def draw_points(self, count: int, rng: np.random.Generator) -> Array:
        """Prior draws (count, coordinate). A variable with no generator keeps a posterior draw."""
        rows = self._sample.select_evenly(count)
        values = {name: array[rows].astype(float) for name, array in self._values.items()}
        for rv in self._model.free_RVs:
            try:
                for row in range(len(rows)):
                    parents = {name: array[row] for name, array in values.items()}
                    seed = int(rng.integers(2**63))
                    values[rv.name][row] = self._get_generator(rv).evaluate_draw(parents, seed)
            except UNDEFINED_PRIOR_ERRORS:
                continue
            if is_ordered(self._model.rvs_to_transforms[rv]):
                values[rv.name].sort()  # A generator ignores the transform.
        return self._unconstrainer.transform_values(values)

    def read_hierarchy(self) -> Hierarchy:
        sample, layout = self._sample, self._sample.layout
        is_group_effect = np.zeros(len(layout.variable), dtype=bool)
        locations = np.zeros_like(sample.points)
        powers: dict[int, Array] = defaultdict(lambda: np.zeros(len(is_group_effect)))
        assumed: list[Funnel] = []
        for rv in filter(_is_continuous, self._model.free_RVs):
            parents = set().union(*(self._sources.get(x, ()) for x in rv.owner.inputs))
            if parents:
                columns = layout.get_coordinates(rv.name)
                is_group_effect[columns] = True
                locations[:, columns] = self._compute_locations(rv, columns)
                for parent in filter(self._is_scale, self._sort_variables(parents)):
                    try:
                        for coordinate, power in self._measure_powers(rv, parent).items():
                            powers[coordinate][columns] = power
                    except UNDEFINED_PRIOR_ERRORS:
                        assumed += self._assume_funnels(parent, columns)
        funnels = [Funnel(k, np.flatnonzero(p), p[p != 0]) for k, p in powers.items() if p.any()]
        funnels += assumed
        scales = [funnel.coordinate for funnel in funnels]
        pairs, multiplied = find_products(self._model)
        is_group_effect |= np.isin(layout.variable, [rv.name for rv in multiplied])
        for scale, effects in pairs.items():
            members = np.flatnonzero(np.isin(layout.variable, [rv.name for rv in effects]))
            coordinates = layout.get_coordinates(scale.name).tolist()
            if self._is_scale(scale):
                scales += coordinates
            if len(coordinates) == 1:
                inverse = np.full(len(members), -1.0)
                funnels.append(Funnel(coordinates[0], members, inverse, is_centered=False))
        return Hierarchy(is_group_effect, locations, list(dict.fromkeys(scales)), funnels)

    def _build_generator(self, rv: Variable) -> DrawFunction:
        if getattr(rv.owner.op, "name", None) in PRIORS_WITHOUT_GENERATOR:
            raise NotImplementedError(f"The prior of {rv.name} has no usable generator")
        return self._build_function(rv, rv, is_random=True)

    def _build_function(self, output: Variable, rv: Variable, *, is_random: bool) -> DrawFunction:
        function = DrawFunction(self._model, output, drawn=rv, is_random=is_random)
        if function.has_loop:
            raise NotImplementedError(f"The prior of {rv.name} would take seconds to compile")
        return function

    def _sort_variables(self, variables: set[Variable]) -> list[Variable]:
        return [rv for rv in self._model.free_RVs if rv in variables]

    def _is_scale(self, rv: Variable) -> bool:
        return _is_continuous(rv) and self._values[rv.name][0].size <= MAX_SCALE_SIZE

    def _assume_funnels(self, parent: Variable, members: Array) -> list[Funnel]:
        """Any power gives a valid test, and a wrong one only gives a weak test."""
        coordinates = self._sample.layout.get_coordinates(parent.name).tolist()
        if len(coordinates) > 1 or self._model.rvs_to_transforms[parent] is None:
            return []
        return [Funnel(coordinates[0], members, np.full(len(members), p)) for p in ASSUMED_POWERS]

    def _compute_locations(self, rv: Variable, columns: Array) -> Array:
        """The unconstrained support point of `rv` given each draw of its parents."""
        try:
            function = self._build_function(apply_forward(self._model, rv, rv), rv, is_random=False)
            rows = self._sample.select_evenly(LOCATION_PROBE_COUNT)
            locations = function.evaluate_draws({k: x[rows] for k, x in self._values.items()})
            is_constant = (locations == locations[0]).all()
            locations = locations[:1] if is_constant else function.evaluate_draws(self._values)
            locations = locations.reshape(-1, len(columns))
        except UNDEFINED_PRIOR_ERRORS:
            return self._sample.center[columns]
        return np.where(np.isfinite(locations), locations, self._sample.center[columns])

    @np.errstate(all="ignore")
    def _measure_powers(self, rv: Variable, parent: Variable) -> dict[int, Array]:
        """For coordinates of `parent`, the power with which the prior spread of `rv` grows.

        Two draws with fixed random numbers differ by an amount that is proportional to the scale,
        whatever the location-scale family and however its scale is computed.
        """
        layout = self._sample.layout
        columns, powers = layout.get_coordinates(rv.name), {}
        origin = {name: array[len(array) // 2] for name, array in self._values.items()}

        def compute_spread(values: Values) -> tuple[Array, Array]:
            pair = {name: np.stack([value] * 2) for name, value in values.items()}
            pair[rv.name] = np.stack(
                [self._get_generator(rv).evaluate_draw(values, s) for s in (0, 1)]
            )
            points = self._unconstrainer.transform_values(pair)
            return np.abs(points[0, columns] - points[1, columns]), points[0]

        spread, point = compute_spread(origin)
        for coordinate in layout.get_coordinates(parent.name).tolist():
            value = origin[parent.name].copy().ravel()
            value[layout.element[coordinate]] *= SCALE_FACTOR
            changed = {**origin, parent.name: value.reshape(origin[parent.name].shape)}
            new_spread, new_point = compute_spread(changed)
            step = (new_point - point)[coordinate]
            if getattr(self._model.rvs_to_transforms[parent], "name", None) == "interval":
                # Next to a lower bound of 0, the coordinate is the logarithm of the value.
                step = np.log(SCALE_FACTOR)
            power = np.log(new_spread / spread) / step
            rounded = np.round(2 * power) / 2
            powers[coordinate] = np.where(np.abs(power - rounded) < POWER_TOLERANCE, rounded, 0)
        return powers


def find_products(model: pm.Model) -> tuple[dict[Variable, set[Variable]], set[Variable]]:
    """For each positive factor in the graph, the real-valued variables that it multiplies.

    Also returns all real-valued variables that multiply a random factor.
    """
    sources, pairs = _find_free_sources(model), defaultdict[Variable, set[Variable]](set)
    multiplied: set[Variable] = set()
    exponentiated: dict[Variable, set[Variable]] = defaultdict(set)
    continuous = set(filter(_is_continuous, model.free_RVs))
    real = {
        rv
        for rv in continuous
        if getattr(model.rvs_to_transforms[rv], "name", "zerosum") == "zerosum"
    }
    for node in toposort([*model.basic_RVs, *model.potentials]):
        name = type(getattr(node.op, "scalar_op", getattr(node.op, "core_op", node.op))).__name__
        factors = [sources.get(x, set()) & continuous for x in node.inputs]
        inherited = (
            factors if name in ("Exp", "Softplus") else map(exponentiated.__getitem__, node.inputs)
        )
        exponentiated.update(dict.fromkeys(node.outputs, set().union(*inherited)))
        if name not in ("Mul", "TrueDiv", "Dot", "XDot"):
            continue
        for x, factor in zip(node.inputs, factors, strict=True):
            others = (
                source - exponentiated[y] for y, source in zip(node.inputs, factors, strict=True)
            )
            if factor and (effects := (set().union(*others) - factor) & real):
                multiplied |= effects
                for rv in sorted(factor - (real - exponentiated[x]), key=model.free_RVs.index):
                    pairs[rv] |= effects
    return pairs, multiplied


def _is_continuous(rv: Variable) -> bool:
    return np.dtype(rv.dtype).kind == "f"


def _find_free_sources(model: pm.Model) -> dict[Variable, set[Variable]]:
    """For each variable in the graph, the nearest free variables on whose values it depends."""
    sources = {rv: {rv} - set(model.observed_RVs) for rv in model.basic_RVs}
    for node in toposort([*model.basic_RVs, *model.potentials]):
        is_shape = type(node.op).__name__ in ("Shape", "Shape_i")
        inherited = set().union(*(sources.get(x, ()) for x in node.inputs if not is_shape))
        for output in node.outputs:
            sources.setdefault(output, inherited)
    return sources
