"""A PyMC model as functions of a point: one flat vector of its unconstrained value variables."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial
from math import prod
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.utils import ParameterValueError
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from truepost.compilation.compiler import GraphCompiler
from truepost.compilation.function import CompiledFunction, Shape, split_last_axis
from truepost.core.types import Array, Values
from truepost.errors import InputError, SamplingError
from truepost.graph.evaluation import Givens, evaluate
from truepost.graph.lowering import find_shared_generators, lower_graph
from truepost.graph.model_copies import create_model_view


class LogDensity:
    """The joint log density of a model as it is written, with the Jacobians of its transforms.

    Nothing is compiled before its first use.

    Attributes:
        shapes: The shape of each of the model's `value_vars`, in their order within a point.
        size: The number of coordinates of a point.
        is_continuous: A mask of the coordinates, shaped (size,).
        observed: The values of the observed variables, by name.
    """

    def __init__(self, model: pm.Model) -> None:
        model, self._observed_variables = _share_observed_values(model)
        self._model = model
        self.observed = {
            name: shared.get_value(borrow=True) for name, shared in self._observed_variables.items()
        }
        inputs, outputs = lower_model_graph(model, [model.logp()])
        if find_shared_generators(outputs):
            raise InputError(
                "The model's log density is random, as with pm.Minibatch or pm.Simulator, "
                "so MCMC has no fixed target distribution."
            )
        self._compiler = GraphCompiler(inputs, outputs, gradient=True)
        self._named = [*model.free_RVs, *model.deterministics]
        self._constrained_graph = lower_model_graph(model, model.replace_rvs_by_values(self._named))
        self._initial_graph = _build_initial_point(model, {})
        parts = _evaluate_seeded(self._initial_graph, {}, np.random.default_rng(0))
        self.shapes = [part.shape for part in parts]
        self.size = sum(map(prod, self.shapes))
        self.is_continuous = np.concatenate([np.full(x.size, x.dtype.kind == "f") for x in parts])
        # Graphs that are built on first use, and shared with the copies from `replace_observed`.
        self._get_stabilized_graph = cache(lambda: rewrite_pregrad(clone_replace(outputs)))
        self._get_value_compiler = cache(partial(GraphCompiler, inputs, outputs))
        self._get_jitter_graph = cache(partial(_build_initial_point, model, {}, jitter=True))
        self._get_constrainer = cache(partial(GraphCompiler, *self._constrained_graph))
        self._get_likelihood = cache(partial(_build_log_likelihood, model))

    def replace_observed(self, observed: Values) -> Self:
        """A copy with other observed values of the same shapes, which reuses the compiled code."""
        density = copy.copy(self)
        density.observed = dict(self.observed)
        vars(density).pop("value_and_gradient", None)
        for name, value in observed.items():
            if name not in self.observed:
                raise InputError(f"The model observes {', '.join(self.observed)}, not {name!r}.")
            old, new = self.observed[name], np.asarray(value)
            if new.shape != old.shape:
                raise InputError(f"{name} must have shape {old.shape}, got {new.shape}.")
            if old.dtype.kind != "f" and np.any(new != np.round(new)):
                raise InputError(f"{name} must hold integers, got fractional values.")
            density.observed[name] = new.astype(old.dtype)
        return density

    @cached_property
    def value_and_gradient(self) -> CompiledFunction | None:
        """Maps points (..., size) to (row, 1 + size): the log density, then its gradient.

        None if the model has a discrete variable, or an op without a gradient.
        """
        if self._model.discrete_value_vars:
            return None
        try:
            return self._compiler.bind(self._givens, self.shapes, 1 + self.size)
        except NullTypeGradError, NotImplementedError:
            return None

    def compute_values(self, points: Array) -> Array:
        """The log density (row,) at `points` (row, size), by the code that sampling uses."""
        function = self.value_and_gradient or self.bind_compiler(self.value_compiler, 1)
        return function(points)[:, 0]

    @property
    def value_compiler(self) -> GraphCompiler:
        """The compiler of the log density without its gradient."""
        return self._get_value_compiler()

    def is_valid_start(self, point: Array) -> bool:
        """Whether the log density, and its gradient if there is one, are finite at `point`."""
        if self.value_and_gradient is None:
            return self._is_stabilized_finite(point)
        return bool(np.isfinite(self.value_and_gradient(point)).all())

    def recover_from_overflow(self, point: Array) -> bool:
        """Replace `value_and_gradient` if it alone is not finite at `point`; True if replaced.

        Native code reads data that were computed without PyTensor's stabilizing rewrites, and
        those may overflow where the log density does not.
        """
        function = self.value_and_gradient
        if function is None or np.isfinite(function(point)[0, 0]):
            return False
        if is_finite := self._is_stabilized_finite(point):
            self.value_and_gradient = self._compiler.bind(
                self._givens, self.shapes, 1 + self.size, native=False
            )
        return is_finite

    def compute_initial_point(self, values: Values, rng: np.random.Generator) -> Array:
        """PyMC's initial point, with the free variables in `values` at those constrained values."""
        graph = _build_initial_point(self._model, values) if values else self._initial_graph
        return np.concatenate(_evaluate_seeded(graph, self._givens, rng), axis=None)

    def draw_jittered_point(self, rng: np.random.Generator) -> Array:
        """PyMC's jittered initial point, in which each variable follows its jittered parents."""
        parts = _evaluate_seeded(self._get_jitter_graph(), self._givens, rng)
        return np.concatenate(parts, axis=None)

    def split_point(self, point: Array) -> dict[str, Array]:
        """The value variables at `point` (size,), by name."""
        pairs = zip(self._model.value_vars, split_last_axis(point, self.shapes), strict=True)
        return {variable.name: part.astype(variable.dtype) for variable, part in pairs}

    def compute_constrained_shapes(self, point: Array) -> list[Shape]:
        """The shape of each free variable and Deterministic. `point` resolves dynamic shapes."""
        inputs, outputs = self._constrained_graph
        dynamic = [output for output in outputs if None in output.type.shape]
        values = _evaluate_seeded(dynamic, self._bind(inputs, point), np.random.default_rng(0))
        shapes = {output: value.shape for output, value in zip(dynamic, values, strict=True)}
        return [shapes.get(output, output.type.shape) for output in outputs]

    def constrain_points(
        self, points: Array, shapes: list[Shape], rng: np.random.Generator
    ) -> dict[str, Array]:
        """The free variables and Deterministics (..., *shape) at `points` (..., size), by name.

        `shapes` come from `compute_constrained_shapes`. `rng` serves random Deterministics.
        """
        inputs, outputs = self._constrained_graph
        if outputs == inputs:
            parts = split_last_axis(points, shapes)
        else:
            compiler = self._get_constrainer()
            parts = compiler.map_points(points, self._givens, self.shapes, shapes, rng)
            # Compiled code reports an exception as NaN in every output.
            if any(np.isnan(part).any() for part in parts[: len(inputs)]):
                raise SamplingError(
                    "A Deterministic raised an exception at some draws. Evaluate each with "
                    "pm.draw to find it; an Op must return arrays, not NumPy scalars."
                )
        triples = zip(self._named, parts, outputs, strict=True)
        return {variable.name: part.astype(output.dtype) for variable, part, output in triples}

    def compute_log_likelihood(self, values: Values) -> Array:
        """The log likelihood (draw,) at constrained free variables shaped (draw, ...)."""
        arrays = [np.asarray(values[rv.name]) for rv in self._model.free_RVs]
        rows = np.hstack([array.reshape(len(array), -1) for array in arrays])
        shapes = [array.shape[1:] for array in arrays]
        return self._get_likelihood().bind(self._givens, shapes, 1)(rows)[:, 0]

    def bind_compiler(
        self, compiler: GraphCompiler, output_size: int, *, native: bool = True
    ) -> CompiledFunction:
        """A function of a point, from a compiler of an expression in the variables of `graph`."""
        return compiler.bind(self._givens, self.shapes, output_size, native=native)

    @property
    def graph(self) -> tuple[Sequence[Variable], Sequence[Variable]]:
        """The inputs and the one output of the log density."""
        return self._compiler.inputs, self._compiler.outputs

    @property
    def calls_python(self) -> bool:
        """Whether each evaluation runs a user's Python code, which admits one thread at a time."""
        return self._compiler.calls_python

    @property
    def model(self) -> pm.Model:
        return self._model

    @property
    def _givens(self) -> dict[Variable, Array]:
        return {self._observed_variables[name]: value for name, value in self.observed.items()}

    def _bind(self, inputs: Sequence[Variable], point: Array) -> Givens:
        return self._givens | dict(zip(inputs, self.split_point(point).values(), strict=True))

    def _is_stabilized_finite(self, point: Array) -> bool:
        givens = self._bind(self._compiler.inputs, point)
        try:
            return bool(np.isfinite(evaluate(self._get_stabilized_graph(), givens)))
        except ParameterValueError, np.linalg.LinAlgError:
            return False


def lower_model_graph(
    model: pm.Model, outputs: Sequence[Variable], *, checked: bool = True
) -> tuple[list[Variable], list[Variable]]:
    """The inputs and outputs, for `GraphCompiler`, of a function of the model's `value_vars`."""
    checked &= model.check_bounds
    return lower_graph(model.value_vars, outputs, checked=checked, drop_shape_only_draws=True)


def _build_initial_point(model: pm.Model, values: Values, jitter: bool = False) -> list[Variable]:
    overrides = {rv: values[rv.name] for rv in model.free_RVs if rv.name in values}
    point = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values | overrides,
        jitter_rvs={rv for rv in model.free_RVs if jitter and rv.dtype.startswith("float")},
        return_transformed=True,
    )
    return lower_graph([], point)[1]


def _build_log_likelihood(model: pm.Model) -> GraphCompiler:
    constrained = {rv: rv.type() for rv in model.free_RVs}
    observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    terms = pm.logprob.conditional_logp(constrained | observed)
    sums = [pt.as_tensor(terms[x].sum(), allow_xtensor_conversion=True) for x in observed.values()]
    return GraphCompiler(*lower_graph(list(constrained.values()), [pt.as_tensor(sum(sums))]))


def _evaluate_seeded(
    outputs: Sequence[Variable], givens: Givens, rng: np.random.Generator
) -> list[Array]:
    """Evaluate a graph with generators spawned from `rng`, so that the model's do not advance."""
    shared = find_shared_generators(outputs)
    return evaluate(outputs, {**givens, **dict(zip(shared, rng.spawn(len(shared)), strict=True))})


def _share_observed_values(model: pm.Model) -> tuple[pm.Model, Mapping[str, Any]]:
    """A view of the model whose observed values are shared variables, and those by name.

    `pm.observe` would clone the entire graph, and raises an error for a model with an initval.
    """
    view = create_model_view(
        model, rvs_to_values=dict(model.rvs_to_values), values_to_rvs=dict(model.values_to_rvs)
    )
    shared = {}
    for rv in model.observed_RVs:
        old = model.rvs_to_values[rv]
        lowered = lower_graph([], [old])[1]
        # Observed values may themselves depend on free variables, or on a minibatch.
        if find_shared_generators(lowered):
            continue
        (value,) = evaluate(lowered, {})
        new = shared[rv.name] = pytensor.shared(value, rv.name, shape=old.type.shape, borrow=True)
        if hasattr(old.type, "dims"):
            new = old.type.filter_variable(new)
        view.rvs_to_values[rv], view.values_to_rvs[new] = new, view.values_to_rvs.pop(old, rv)
    return view, shared
