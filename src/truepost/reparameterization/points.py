"""Evaluate a model's graphs at points, without compilation.

A point maps the name of each value variable to its unconstrained value.
"""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pytensor.graph.basic import Variable

from truepost.core.types import Array, Values
from truepost.graph.evaluation import PointwiseFunction, evaluate
from truepost.graph.lowering import lower_graph

type PointFunction = Callable[[Values], list[Array]]

# Distances from the initial point at which the sign of a parameter is probed. Beyond the first
# ones, a NaN may come from overflow and not from an invalid argument.
_NEAR_RADII, _FAR_RADII = (1, 3) * 4, (30, 1e3, 1e6) * 8
# Each intermediate model's log density is needed three times, and is slow to derive.
_TERMS: WeakKeyDictionary[pm.Model, dict[str, Variable]] = WeakKeyDictionary()


def build_function(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> PointFunction:
    """`outputs` as a function of the named `inputs`. An output whose op raises is nan."""
    function = PointwiseFunction(inputs, outputs, {})
    return lambda point: next(function.iterate_evaluations([point[x.name] for x in inputs]))[0]


def build_model_function(model: pm.Model, outputs: Sequence[Variable]) -> PointFunction:
    """Expressions of the model's random variables, as a function of a point."""
    return build_function(model.value_vars, model.replace_rvs_by_values(list(outputs)))


def derive_terms(model: pm.Model) -> dict[str, Variable]:
    """The terms of PyMC's log density, with their Jacobians, by variable or Potential."""
    if model not in _TERMS:
        names = [x.name for x in (*model.free_RVs, *model.observed_RVs, *model.potentials)]
        _TERMS[model] = dict(zip(names, model.logp(sum=False), strict=True))
    return _TERMS[model]


def build_term_function(model: pm.Model) -> Callable[[Values], dict[str, float]]:
    """The sum of each of `derive_terms`, as a function of a point."""
    terms = derive_terms(model)
    function = build_function(model.value_vars, list(terms.values()))
    return lambda point: {
        name: float(term.sum()) for name, term in zip(terms, function(point), strict=True)
    }


def unconstrain(model: pm.Model, rv: Variable, value: Variable) -> Variable:
    """The unconstrained form of `value`, a value of the free variable `rv`."""
    transform = model.rvs_to_transforms[rv]
    return value if transform is None else transform.forward(value, *rv.owner.inputs)


def convert_draws(model: pm.Model, draws: Sequence[Values]) -> list[Values]:
    """The points at which the free variables have the values in `draws`."""
    function = build_function(model.free_RVs, [unconstrain(model, x, x) for x in model.free_RVs])
    names = [model.rvs_to_values[rv].name for rv in model.free_RVs]
    return [dict(zip(names, function(draw), strict=True)) for draw in draws]


def generate_initial_points(model: pm.Model, radii: Sequence[float]) -> list[Values]:
    """PyMC's initial point, with its continuous coordinates jittered within each of `radii`."""
    expressions = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values,
        return_transformed=True,
    )
    values, rng = evaluate(lower_graph([], expressions)[1], {}), np.random.default_rng(0)
    return [
        {
            variable.name: x + rng.uniform(-radius, radius, x.shape) if x.dtype.kind == "f" else x
            for variable, x in zip(model.value_vars, values, strict=True)
        }
        for radius in radii
    ]


@np.errstate(all="ignore")
def can_be_negative(model: pm.Model, parameter: Variable) -> bool:
    """Whether `parameter` is negative or NaN somewhere on the unconstrained space, by probing.

    The density is zero there, as for a scale with a Normal prior, and a rewrite must keep it so.
    """
    function = build_model_function(model, [parameter])
    values = [function(x)[0] for x in generate_initial_points(model, _NEAR_RADII + _FAR_RADII)]
    is_undefined = any(np.isnan(x).any() for x in values[: len(_NEAR_RADII)])
    return is_undefined or any((x < 0).any() for x in values)


def evaluate_broadcast(
    model: pm.Model, outputs: Sequence[Variable | float], points: Sequence[Values]
) -> list[Array]:
    """Each of `outputs` at `points`, broadcast against the others and shaped (point, element)."""
    function = build_model_function(model, [pt.as_tensor(x) for x in outputs])
    rows = [[x.ravel() for x in np.broadcast_arrays(*function(point))] for point in points]
    return [np.array(column, dtype=float) for column in zip(*rows, strict=True)]
