"""Draw from the prior predictive of a PyMC model, if that agrees with the model's log density."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor
from pymc.distributions.transforms import Ordered, _default_transform
from pymc.logprob.transforms import ChainedTransform, IntervalTransform
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.shape import Shape, Shape_i

from truepost.core.types import Array
from truepost.errors import InputError
from truepost.graph.lowering import find_shared_generators, lower_graph

# Larger Deterministics are mostly fitted values, which would only lower the tests' power.
_MAX_DETERMINISTIC_SIZE = 50
# Trial draws that look for a transform which excludes part of a prior's support.
_TRIAL_DRAW_COUNT = 200
# A transform's round trip may lose this much precision: per element, and relative to the largest.
_ROUND_TRIP_RTOL, _ROUND_TRIP_ATOL = 1e-6, 1e-9


class PriorSimulator:
    """Draws from the joint distribution of parameters and data. It runs in NumPy, uncompiled."""

    def __init__(self, model: pm.Model) -> None:
        _validate_generative_model(model)
        self._model = model
        self._variables = [*model.free_RVs, *_select_deterministics(model), *model.observed_RVs]
        self._restricted = [rv for rv in model.free_RVs if _may_restrict_support(model, rv)]
        # Every simulation is checked as well, but the error should not wait for the fits.
        for rng in np.random.default_rng(0).spawn(_TRIAL_DRAW_COUNT if self._restricted else 1):
            try:
                self(rng)
            except InputError:
                raise
            except ValueError, ArithmeticError:
                continue

    def __call__(self, rng: np.random.Generator) -> dict[str, Array]:
        try:
            arrays = self._function(rng)
        except NotImplementedError:
            raise _create_error(f"PyMC cannot draw from {self._describe_undrawable()}") from None
        values = {x.name: array for x, array in zip(self._variables, arrays, strict=False)}
        for rv, round_trip in zip(self._restricted, arrays[len(self._variables) :], strict=True):
            draw = values[rv.name]
            atol = _ROUND_TRIP_ATOL * np.abs(draw).max()
            if not np.allclose(round_trip, draw, rtol=_ROUND_TRIP_RTOL, atol=atol):
                raise _create_support_error(rv)
        for variable in self._model.deterministics:
            if np.size(values.get(variable.name, 0)) > _MAX_DETERMINISTIC_SIZE:
                del values[variable.name]
        return values

    @cached_property
    def _function(self) -> _RandomFunction:
        # The sampler can reach a value only if the transform's round trip preserves it.
        round_trips = []
        for rv in self._restricted:
            transform, inputs = self._model.rvs_to_transforms[rv], rv.owner.inputs
            round_trips.append(transform.backward(transform.forward(rv, *inputs), *inputs))
        return _RandomFunction([*self._variables, *round_trips])

    def _describe_undrawable(self) -> str:
        for rv in self._model.free_RVs + self._model.observed_RVs:
            try:
                _RandomFunction([rv])
            except NotImplementedError:
                return f"{rv.name}, which has a flat prior or a distribution with no `random`"
        return "it"


class _RandomFunction:
    """A random graph as a function of a generator, which does not advance the model's."""

    def __init__(self, outputs: Sequence[Variable]) -> None:
        outputs = lower_graph([], outputs)[1]
        inputs = {x: x.type() for x in find_shared_generators(outputs)}
        self._generator_count = len(inputs)
        # An op with an inner graph links it by the time of its first call, and would compile it.
        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
            self._function = pytensor.function(
                [pytensor.In(x, mutable=True) for x in inputs.values()],
                outputs,
                givens=inputs,
                mode=pytensor.compile.get_mode(None).including("random_make_inplace"),
            )
            with suppress(ValueError):
                self(np.random.default_rng(0))

    @np.errstate(all="ignore")
    def __call__(self, rng: np.random.Generator) -> list[Array]:
        return [np.array(x) for x in self._function(*rng.spawn(self._generator_count))]


def _select_deterministics(model: pm.Model) -> list[Variable]:
    """The Deterministics that are functions of the parameters alone."""
    return [
        variable
        for variable in model.deterministics
        if (sources := _find_value_ancestors([variable], model)).intersection(model.free_RVs)
        and sources.isdisjoint(model.observed_RVs)
        and sources.isdisjoint(_find_observed_data(model))
    ]


def _find_value_ancestors(outputs: Sequence[Variable], model: pm.Model) -> set[Variable]:
    """The ancestors of `outputs`, stopping at shapes and at the model's random variables."""
    shapes = [x for x in ancestors(outputs) if x.owner and isinstance(x.owner.op, Shape | Shape_i)]
    return set(ancestors(outputs, blockers=[*shapes, *model.basic_RVs]))


def _find_observed_data(model: pm.Model) -> set[Variable]:
    values = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    return _find_value_ancestors(values, model).intersection(model.data_vars)


def _validate_generative_model(model: pm.Model) -> None:
    for potential in model.potentials:
        if _find_value_ancestors([potential], model).intersection(model.basic_RVs):
            raise _create_error(f"the Potential {potential.name} is not constant")
    for rv in model.basic_RVs:
        if isinstance(rv.owner.op, MinibatchRandomVariable):
            raise _create_error(f"total_size rescales the likelihood of {rv.name}")
        if containers := _find_value_ancestors(rv.owner.inputs, model) & _find_observed_data(model):
            name = min(container.name for container in containers)
            raise _create_error(f"the observed data {name} also feed the parameters of {rv.name}")
    for rv in model.free_RVs:
        transform = model.rvs_to_transforms[rv]
        steps = transform.transform_list if isinstance(transform, ChainedTransform) else [transform]
        if any(isinstance(step, Ordered) for step in steps):
            raise _create_support_error(rv)


def _may_restrict_support(model: pm.Model, rv: Variable) -> bool:
    transform = model.rvs_to_transforms[rv]
    is_default = type(transform) is type(_default_transform(rv.owner.op, rv))
    return transform is not None and (not is_default or isinstance(transform, IntervalTransform))


def _create_support_error(rv: Variable) -> InputError:
    return _create_error(f"the transform of {rv.name} restricts its support")


def _create_error(reason: str) -> InputError:
    return InputError(
        f"The model's prior predictive cannot be simulated: {reason}. To calibrate it, pass "
        "simulator=, a function from a NumPy generator to the parameters and data by name."
    )
