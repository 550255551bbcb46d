"""Rewrite a graph as linear combinations. What no rule covers becomes new basis functions."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise

from truepost.core.types import Array
from truepost.derive.symbolic import array_rules, elementwise
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.basis_functions import ONE, BasisTable
from truepost.derive.symbolic.elementwise import (
    Choice,
    Value,
    as_combination,
    map_branches,
    simplify_constant,
)
from truepost.derive.symbolic.index_dependencies import find_indexing_dependencies
from truepost.derive.symbolic.linear_combination import LinearCombination, UnsupportedExpression
from truepost.graph import kernels
from truepost.graph.capabilities import can_overflow
from truepost.graph.interpreter import BatchedGraph, Step
from truepost.graph.model_graph import LatentVariable

# A covariance matrix with more distinct entries has no structure that a rewrite could use.
MAX_COVARIANCE_ENTRIES = 200
# Only a quadratic form can use rows of more terms than the first: quadrature by group takes fewer.
# So indexing that repeats such rows stays opaque, if it would take more terms than the second.
MAX_AFFINE_TERMS, MAX_REPEATED_TERMS = 32, 1_000_000
# Outside a quadratic form, a predictor passes through a link, and otherwise through these steps.
LINK_STEPS = frozenset({"Exp", "Sigmoid", "Softplus", "Erfc", "Erfcx"})
STRUCTURAL_STEPS = frozenset({"Alloc", "Check", "DimShuffle", "MakeVector", *kernels.REDUCTIONS})


class Algebra:
    """A graph's expressions as linear combinations of functions of the latent elements.

    Attributes:
        elements: The basis ids of each latent variable's elements, in its shape.
        variable_of: The latent variable of each element. Index 0, the constant, has None.
        initial_point: The initial value of each element.
        simplex: The first element and the length of each element's simplex, or zeros.
    """

    def __init__(self, graph: BatchedGraph, latents: Sequence[LatentVariable]) -> None:
        self.graph, self.basis = graph, BasisTable()
        self.values: dict[Variable, Value] = {}
        self.elements: dict[LatentVariable, Array] = {}
        for latent in latents:
            element_ids = self.basis.count + np.arange(latent.size)
            sets = [self.basis.intern_set(frozenset([k])) for k in element_ids.tolist()]
            basis_ids = self.basis.add_source(
                latent.leaf,
                latent.shape,
                np.reshape(sets, latent.shape),
                (latent.low, latent.high),
                is_analytic=not latent.is_discrete,
                is_finite=True,
            )
            self.elements[latent] = basis_ids
            self.basis.element_count += latent.size
            self.values[latent.leaf] = LinearCombination.from_ids(basis_ids)
        self.variable_of: list[Any] = [None, *[u for u in latents for _ in range(u.size)]]
        self.initial_point = np.concatenate(
            [[1.0], *[latent.initial_value.ravel() for latent in latents]]
        )
        self.simplex = np.zeros((len(self.variable_of), 2), int)
        for latent, basis_ids in self.elements.items():
            if latent.is_simplex:
                self.simplex[basis_ids, 0] = basis_ids[..., :1]
                self.simplex[basis_ids, 1] = basis_ids.shape[-1]

    def to_symbolic(self, variable: Variable) -> Value:
        if self.graph.leaves[variable] and variable not in self.values:
            with np.errstate(all="ignore"):
                for step in self.graph.plan_steps(
                    [variable], self.graph.leaves[variable], self.values
                ):
                    self.values.update(
                        zip(step.node.outputs, self._rewrite_step(step), strict=True)
                    )
        return self.values.get(variable, self.graph.base_values[variable])

    def to_combination(self, variable: Variable) -> LinearCombination:
        return as_combination(self.to_symbolic(variable))

    def count_states(self, elements: Array) -> Array:
        """The number of values that each element can take, which is inf for a continuous one."""
        properties = self.basis.properties[elements]
        return np.where(
            properties["is_analytic"], np.inf, properties["high"] - properties["low"] + 1
        )

    def build_barrier(self, condition: Variable, truth: bool) -> Value:
        """0 where a condition has the given truth, and -inf elsewhere."""
        value = self.to_symbolic(condition)
        if not isinstance(value, LinearCombination):
            return np.where((value != 0) == truth, 0.0, -np.inf)
        branches = (0.0, -np.inf) if truth else (-np.inf, 0.0)
        variable = self.graph.apply_function(lambda x: pt.switch(x, *branches), condition)
        barrier = self.add_opaque(variable, linear.find_dependencies(self.basis, value))
        self.basis.sources[-1].condition = (condition, truth)
        return barrier

    def _rewrite_step(self, step: Step) -> list[Value]:
        inputs, outputs = [self.to_symbolic(x) for x in step.inputs], step.node.outputs
        if not any(isinstance(x, LinearCombination) for x in inputs):
            return self._evaluate_step(step, inputs)
        is_elementwise = isinstance(step.node.op, Elemwise)
        with suppress(UnsupportedExpression):
            if is_elementwise:
                shape = self.graph.base_values[outputs[0]].shape
                result = self._rewrite_elementwise(step, inputs)
                if can_overflow(outputs[0]) and not self._fits_dtype(result, outputs[0].dtype):
                    raise UnsupportedExpression
                combination = isinstance(result, LinearCombination) and result.broadcast(shape)
                return [combination or np.broadcast_to(np.asarray(result), shape)]
            if self._repeats_dense_rows(step, inputs[0]) and self._feeds_only_links(outputs[0]):
                raise UnsupportedExpression
            return [
                x if isinstance(x, np.ndarray) else simplify_constant(x)
                for x in array_rules.rewrite_step(self, step, inputs)
            ]
        if is_elementwise:
            return [self._add_opaque_elementwise(step, inputs)]
        sets = [
            linear.find_dependencies(self.basis, x)
            for x in inputs
            if isinstance(x, LinearCombination)
        ]
        if step.name in ("Subtensor", "AdvancedSubtensor") and (
            (indexed := find_indexing_dependencies(self.basis, step.node.op, inputs)) is not None
        ):
            dependencies = indexed
        elif step.name in kernels.REDUCTIONS:
            axes = kernels.get_reduced_axes(step.node)
            moved = np.broadcast_to(sets[0], inputs[0].shape)
            moved = np.moveaxis(moved, axes, range(-len(axes), 0))
            dependencies = self.basis.unite_sets(
                moved.reshape(*moved.shape[: moved.ndim - len(axes)], -1)
            )
        else:
            dependencies = self.basis.unite_sets(
                np.unique(np.concatenate([x.ravel() for x in sets]))
            )
        if step.name == "Cholesky":
            lower = np.tri(inputs[0].shape[-1], dtype=bool)
            triangle = lower if getattr(step.node.op, "core_op", step.node.op).lower else lower.T
            return [self.add_opaque(outputs[0], dependencies, np.where(triangle, np.nan, 0.0))]
        return [self.add_opaque(output, dependencies) for output in outputs]

    def _repeats_dense_rows(self, step: Step, value: Value) -> bool:
        """Whether `step` indexes `value` into a far larger array, such as a zero-sum effect."""
        if step.name != "AdvancedSubtensor" or not isinstance(value, LinearCombination):
            return False
        size, term_count = self.graph.base_values[step.node.outputs[0]].size, value.term_count
        is_large = term_count > MAX_AFFINE_TERMS and size * term_count > MAX_REPEATED_TERMS
        return is_large and size > value.size

    def _feeds_only_links(self, variable: Variable) -> bool:
        """Whether `variable` reaches a link function, and no step that may form its square."""
        descendants, has_link = {variable}, False
        for step in self.graph.steps.values():
            if not (count := sum(x in descendants for x in step.inputs)):
                continue
            is_known = isinstance(step.node.op, Elemwise) or step.name in STRUCTURAL_STEPS
            if not is_known or step.name in ("Sqr", "Pow") or (step.name == "Mul" and count > 1):
                return False
            has_link |= step.name in LINK_STEPS
            descendants.update(step.node.outputs)
        return has_link

    @cached_property
    def _covariance_steps(self) -> set[Step]:
        """The steps that compute the input of a Cholesky decomposition."""
        inputs = [x.inputs[0] for x in self.graph.steps.values() if x.name == "Cholesky"]
        return set(self.graph.plan_steps(inputs, [latent.leaf for latent in self.elements]))

    def _fits_dtype(self, value: Value, dtype: str) -> bool:
        low, high = linear.compute_bounds(self.basis, as_combination(value))
        return bool(np.all((low >= np.iinfo(dtype).min) & (high <= np.iinfo(dtype).max)))

    def _evaluate_step(self, step: Step, inputs: Sequence[Any]) -> list[Any]:
        """Evaluate a step whose inputs were all proved constant."""
        typed = [
            np.asarray(value).astype(self.graph.base_values[x].dtype, copy=False)[None]
            if isinstance(value, np.ndarray | np.generic)
            else [value]
            for x, value in zip(step.inputs, inputs, strict=True)
        ]
        results = step.run(*typed)
        return [np.asarray(x[0]) for x in (results if isinstance(results, list) else [results])]

    def add_opaque(
        self, variable: Variable, dependencies: Array, known: Any = np.nan, **properties: Any
    ) -> LinearCombination:
        """New basis functions for the elements that are neither constant nor in `known`."""
        base = self.graph.base_values[variable]
        if not isinstance(base, np.ndarray):
            # A sparse matrix is only ever an operand of other opaque steps.
            base, dependencies = np.zeros(()), self.basis.unite_sets(np.ravel(dependencies))
        if base.dtype == bool:
            properties = {"bounds": (0.0, 1.0), "is_finite": True}
        basis_ids = self.basis.add_source(variable, base.shape, dependencies, **properties)
        is_constant = np.broadcast_to((dependencies == 0) | ~np.isnan(known), base.shape)
        if not is_constant.any():
            return LinearCombination.from_ids(basis_ids)
        weight = np.where(is_constant, np.where(np.isnan(known), base.real, known), 1.0)
        return LinearCombination.from_arrays(
            base.shape, weight[..., None], np.where(is_constant, ONE, basis_ids)[..., None]
        )

    def _add_opaque_elementwise(
        self, step: Step, inputs: Sequence[Value], known: Any = np.nan
    ) -> Value:
        if not np.isnan(known).any():
            return np.asarray(known)
        varying = [x for x in inputs if isinstance(x, LinearCombination)]

        def have_property(name: str) -> bool:
            return all(linear.has_property(self.basis, x, name).all() for x in varying)

        sets = np.broadcast_arrays(*[linear.find_dependencies(self.basis, x) for x in varying])
        return self.add_opaque(
            step.node.outputs[0],
            self.basis.unite_sets(np.stack(sets, axis=-1)),
            known,
            bounds=elementwise.compute_range(self.basis, step.name, inputs),
            is_analytic=step.name in elementwise.ANALYTIC and have_property("is_analytic"),
            is_finite=step.name in elementwise.FINITE_ON_REALS and have_property("is_finite"),
        )

    def _rewrite_elementwise(self, step: Step, inputs: list[Value]) -> Value:
        name, first = step.name, step.inputs[0]
        if name == "Sqr" or (name == "Pow" and elementwise.is_constant_equal(inputs[1], 2)):
            return self._rewrite_square(first)
        if name == "Mul" and len(inputs) == 2 and _are_identical(*inputs):
            return self._rewrite_square(first)
        if name == "Mul" and step in self._covariance_steps and any(map(_is_unstructured, inputs)):
            raise UnsupportedExpression
        if name == "TrueDiv":
            return elementwise.multiply(
                self.basis, inputs[0], self._rewrite_power(step.inputs[1], -1)
            )
        if name == "Pow" and not isinstance(inputs[1], LinearCombination) and np.all(inputs[1] < 0):
            return self._rewrite_power(first, inputs[1])
        if name == "Log":
            return self._rewrite_log(first)
        if name == "Switch":
            return self._rewrite_switch(step, *inputs)
        if name == "Second":
            return inputs[1]
        if name in ("Floor", "Ceil") and self.graph.base_values[first].dtype.kind == "i":
            return inputs[0]
        if name == "Cast" and step.node.outputs[0].dtype in ("float32", "float64"):
            return inputs[0]
        varying = [i for i, x in enumerate(inputs) if isinstance(x, LinearCombination)]
        if len(varying) == 1 and isinstance(inputs[i := varying[0]], Choice):
            with suppress(UnsupportedExpression):
                before, after = inputs[:i], inputs[i + 1 :]
                return map_branches(
                    self.basis, lambda x: self._apply_rule(step, [*before, x, *after]), inputs[i]
                )
        if name in elementwise.COMPARISONS:
            known = elementwise.compare(self.basis, elementwise.COMPARISONS[name], *inputs)
            return self._add_opaque_elementwise(step, inputs, known)
        if name in ("AND", "OR") and step.node.outputs[0].dtype == "bool":
            return self._add_opaque_elementwise(
                step, inputs, elementwise.evaluate_logical(name == "OR", *inputs)
            )
        if step.node.outputs[0].dtype == "bool" and name != "Mul":
            raise UnsupportedExpression
        return self._apply_rule(step, inputs)

    def _apply_rule(self, step: Step, inputs: list[Value]) -> Value:
        if not any(isinstance(x, LinearCombination) for x in inputs):
            return self._evaluate_step(step, inputs)[0]
        if step.name in elementwise.COMPARISONS:
            known = elementwise.compare(self.basis, elementwise.COMPARISONS[step.name], *inputs)
            if not np.isnan(known).any():
                return known
        if step.name not in elementwise.RULES:
            raise UnsupportedExpression
        return elementwise.RULES[step.name](self.basis, *inputs)

    def _rewrite_power(self, variable: Variable, exponent: Any) -> Value:
        """A power of any expression. A sum first becomes an opaque basis function."""
        value = self.to_symbolic(variable)
        with suppress(UnsupportedExpression):
            return elementwise.raise_power(self.basis, value, exponent)
        combination = as_combination(value)
        opaque = self.add_opaque(
            variable,
            linear.find_dependencies(self.basis, combination),
            bounds=linear.compute_bounds(self.basis, combination),
            is_analytic=linear.has_property(self.basis, combination, "is_analytic"),
        )
        return elementwise.raise_power(self.basis, opaque, exponent)

    def _rewrite_square(self, variable: Variable) -> Value:
        value = self.to_symbolic(variable)
        if not isinstance(value, LinearCombination):
            return np.square(value, dtype=float)
        if factors := self.graph.match_inputs(variable, "Mul", "Neg"):
            return elementwise.multiply(self.basis, *map(self._rewrite_square, factors))
        if ratio := self.graph.match_inputs(variable, "TrueDiv"):
            return elementwise.multiply(
                self.basis, self._rewrite_square(ratio[0]), self._rewrite_power(ratio[1], -2)
            )
        # The square of a positive basis function is a power, which may be conjugate.
        if value.term_count == 1 or isinstance(value, Choice):
            with suppress(UnsupportedExpression):
                if elementwise.is_positive_product(self.basis, np.ones(()), value.basis_id):
                    return elementwise.raise_power(self.basis, value, 2)
        value = linear.fold_squares(self.basis, value)
        basis_ids = self.basis.add_source(
            variable,
            value.shape,
            linear.find_dependencies(self.basis, value),
            (0.0, np.inf),
            is_analytic=linear.has_property(self.basis, value, "is_analytic"),
            is_finite=bool(linear.has_property(self.basis, value, "is_finite").all()),
        )
        self.basis.sources[-1].squared = value
        return LinearCombination.from_arrays(value.shape, 1.0, ONE, basis_ids[..., None])

    def _rewrite_log(self, variable: Variable) -> Value:
        with suppress(UnsupportedExpression):
            return map_branches(
                self.basis, partial(elementwise.take_log, self.basis), self.to_symbolic(variable)
            )
        factors = self.graph.match_inputs(variable, "Mul", "TrueDiv")
        if not factors or any(
            linear.compute_bounds(self.basis, self.to_combination(x))[0].min() < 0 for x in factors
        ):
            raise UnsupportedExpression
        combine = (
            elementwise.add if self.graph.match_inputs(variable, "Mul") else elementwise.subtract
        )
        return combine(
            self.basis, *[self.to_symbolic(self.graph.apply_function(pt.log, x)) for x in factors]
        )

    def _rewrite_switch(self, step: Step, condition: Value, a: Value, b: Value) -> Value:
        if not isinstance(condition, LinearCombination):
            return elementwise.select_constant(self.basis, condition, a, b)
        for kept, other, truth in ((a, b, True), (b, a, False)):
            if elementwise.is_constant_equal(other, -np.inf):
                return elementwise.add(self.basis, kept, self.build_barrier(step.inputs[0], truth))
        indicators = [
            self.build_indicator(step.inputs[0], comparison, 0) for comparison in (pt.neq, pt.eq)
        ]
        return elementwise.build_choice(self.basis, indicators, [a, b])

    def build_indicator(self, variable: Variable, comparison: Any, value: int) -> LinearCombination:
        return as_combination(
            self.to_symbolic(self.graph.apply_function(lambda x: comparison(x, value), variable))
        )


def _is_unstructured(value: Value) -> bool:
    """Whether a square matrix has many distinct basis functions off its diagonal."""
    if not isinstance(value, LinearCombination) or len(value.shape) < 2:
        return False
    rows, columns = value.shape[-2:]
    count = len(np.unique(value.basis_id))
    return rows == columns and count > max(MAX_COVARIANCE_ENTRIES, value.size // 2)


def _are_identical(a: Value, b: Value) -> bool:
    if not (isinstance(a, LinearCombination) and isinstance(b, LinearCombination)):
        return False
    return a is b or (
        a.shape == b.shape and all(map(np.array_equal, a.arrays, b.arrays, strict=True))
    )
