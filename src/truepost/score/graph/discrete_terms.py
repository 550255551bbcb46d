"""The elementwise log densities that depend on a model's discrete variables."""

from bisect import bisect_left

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from truepost.compilation.compiler import GraphCompiler
from truepost.compilation.log_density import lower_model_graph
from truepost.core.types import Array
from truepost.graph import evaluate
from truepost.score.conditionals import DiscreteElements
from truepost.score.discrete import MAX_WINDOW_RADIUS
from truepost.score.discrete_modes import MAX_SCANNED_SIZE, SCAN_RADIUS
from truepost.score.graph.log_density import Shapes, bind_point
from truepost.score.sample import Sample

# A value is possible if its prior allows it under any of this many draws of the parents.
PARENT_DRAW_COUNT = 3


def compile_discrete_elements(model: pm.Model, shapes: Shapes, sample: Sample) -> DiscreteElements:
    inputs, terms = lower_model_graph(model, model.logp(sum=False))
    discrete = {x for x in inputs if np.dtype(x.dtype).kind != "f"}
    terms = [term for term in terms if not discrete.isdisjoint(ancestors([term]))]
    values = evaluate(terms, bind_point(inputs, shapes, sample.points[0]))
    function = GraphCompiler(inputs, terms).bind({}, shapes, sum(map(np.size, values)))
    columns = np.flatnonzero(sample.layout.is_discrete)
    return DiscreteElements(function, columns, _find_limits(model, shapes, sample)[:, columns])


def _find_limits(model: pm.Model, shapes: Shapes, sample: Sample) -> Array:
    """The range (2, coordinate) of the values that the priors allow near the draws.

    Compiled code does not check indices, so these limits also keep every index in range.
    """
    inputs, terms = lower_model_graph(model, model.logp(sum=False), checked=False)
    origins = sample.points[sample.select_evenly(PARENT_DRAW_COUNT)]

    def is_impossible(position: int, columns: Array, value: int) -> bool:
        for origin in origins:
            point = origin.copy()
            point[columns] = value
            try:
                outputs = evaluate(terms, bind_point(inputs, shapes, point))
            except IndexError, ValueError:
                return True
            if np.isfinite(outputs[position]).any():
                return False
        return True

    def search_limit(position: int, columns: Array, side: int) -> int:
        start = side * int((side * sample.points[:, columns]).max())
        radius = int(MAX_WINDOW_RADIUS * max(sample.scale[columns].max(), 1))
        if len(columns) <= MAX_SCANNED_SIZE:
            radius = max(radius, SCAN_RADIUS)
        candidates = range(start + side, start + side * radius, side)
        if not is_impossible(position, columns, candidates[-1]):
            return candidates[-1]
        index = bisect_left(candidates, True, key=lambda x: is_impossible(position, columns, x))
        return start + side * index

    limits = np.zeros((2, len(sample.layout.variable)))
    for position, rv in enumerate(model.free_RVs):
        columns = sample.layout.get_coordinates(rv.name)
        if sample.layout.is_discrete[columns].any():
            limits[:, columns] = [[search_limit(position, columns, side)] for side in (-1, 1)]
    return limits
