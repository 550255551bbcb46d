"""Compile a model's log density for the statistics."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from truepost.compilation.compiler import GraphCompiler
from truepost.compilation.log_density import LogDensity, lower_model_graph
from truepost.core.types import Array
from truepost.graph import evaluate
from truepost.score.sample import DensityFunction

type Shapes = Sequence[tuple[int, ...]]

NO_GRADIENT_ERRORS = (NotImplementedError, NullTypeGradError)


def compile_log_density(model: pm.Model, shapes: Shapes, centers: Array) -> DensityFunction:
    """`shapes` are those of the value variables.

    `centers`, shaped (coordinate,), is NaN except for angles, which are confined to one period.
    """
    density = LogDensity(model)
    # The sampler compiles the same function, so it may be in the cache.
    function: Callable[[Array], Array] | None = density.value_and_gradient
    has_gradient = np.ones(density.size, dtype=bool)
    if function is None:
        function, has_gradient = _compile_partial_gradient(model, shapes)
    angles = np.flatnonzero(np.isfinite(centers))

    def evaluate_points(points: Array) -> tuple[Array, Array]:
        outputs = function(points)
        values, gradients = outputs[:, 0], outputs[:, 1:]
        if not has_gradient.all():
            gradients = np.full(points.shape, np.nan)
            gradients[:, has_gradient] = outputs[:, 1:]
        is_inside = np.isfinite(values)
        if angles.size:
            is_inside &= (np.abs(points[:, angles] - centers[angles]) <= np.pi).all(axis=1)
        return np.where(is_inside, values, -np.inf), gradients

    return evaluate_points


def find_impossible_term(model: pm.Model, shapes: Shapes, point: Array) -> str | None:
    """The name of the first variable or Potential whose log density is not finite at `point`."""
    inputs, terms = lower_model_graph(model, model.logp(sum=False))
    givens = bind_point(inputs, shapes, point)
    for variable, term in zip((*model.basic_RVs, *model.potentials), terms, strict=True):
        try:
            if not np.isfinite(evaluate([term], givens)[0]).all():
                return variable.name
        except ValueError:
            return variable.name
    return None


def bind_point(inputs: list[Variable], shapes: Shapes, point: Array) -> dict[Variable, Array]:
    parts = np.split(point, np.cumsum([prod(shape) for shape in shapes])[:-1])
    triples = zip(inputs, parts, shapes, strict=True)
    return {x: part.reshape(shape).astype(x.dtype) for x, part, shape in triples}


def _compile_partial_gradient(
    model: pm.Model, shapes: Shapes
) -> tuple[Callable[[Array], Array], Array]:
    """A kernel for the log density and the derivatives that exist, and which coordinates do."""
    inputs, outputs = lower_model_graph(model, [model.logp()])
    value = rewrite_pregrad(clone_replace(outputs[0]))
    differentiable = [
        x for x in inputs if np.dtype(x.dtype).kind == "f" and _has_gradient(value, x)
    ]
    gradients = (
        pt.grad(value, differentiable, disconnected_inputs="ignore") if differentiable else []
    )
    mask = np.repeat([x in differentiable for x in inputs], [prod(shape) for shape in shapes])
    return GraphCompiler(inputs, [value, *gradients]).bind({}, shapes, 1 + int(mask.sum())), mask


def _has_gradient(value: Variable, variable: Variable) -> bool:
    try:
        pt.grad(value, variable, disconnected_inputs="ignore")
    except NO_GRADIENT_ERRORS:
        return False
    return True
