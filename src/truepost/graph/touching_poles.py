"""Find the poles at which a divisor, such as a sum of squares, touches zero without a sign change.

Near a common root of k independent terms, the mass within a distance r is proportional to r**k.
An expression that grows as r**-g has the moments of an order below k / g.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.graph.interpreter import BatchedGraph

type LeafValues = Mapping[Variable, Array]

# A root beyond this many sds has a mass that no sampler reaches.
_MAX_ROOT_DISTANCE = 10.0
# A root of more independent terms leaves a variance to any power up to 1 / r**16.
_MAX_TERM_COUNT = 32
# A term is zero below this fraction of its sd, and a singular value below this of the largest.
_ROOT_TOLERANCE = 1e-7
# The growth is measured between these fractions of the distance from a root to a draw.
_FRACTIONS = np.array([1e-3, 1e-4, 1e-5])
# The measured growth is raised by this factor, so that an order of exactly 2 is not rounded up.
_GROWTH_MARGIN = 1.02
# Each root takes its own evaluations. Nonlinear terms need several Newton steps.
_MAX_ROOTS, _NEWTON_STEPS = 30, 30
_SUM_OPS = ("Add", "ReduceAdd")
# These ops are zero where their first input is.
_ZERO_PRESERVING_OPS = ("Sqrt", "Sqr", "Abs", "Pow", "DimShuffle", "TrueDiv", "Cast")


@dataclass(frozen=True)
class TouchingPoles:
    """Locates a root by Newton's method, within the affine span of some draws.

    Attributes:
        get_draws: Returns the draws of the leaves, each shaped (n, *shape).
        evaluate: The values of an expression at given leaves, shaped (point, element).
    """

    graph: BatchedGraph
    get_draws: Callable[[], LeafValues]
    evaluate: Callable[[Variable, LeafValues], Array]

    @np.errstate(all="ignore")
    def find_divergent_moments(self, variable: Variable) -> Array:
        """Whether the mean and the sd of each element may diverge, shaped (2, element)."""
        graph = self.graph
        orders = np.full(graph.base_values[variable].size, np.inf)
        for step in graph.plan_steps([variable], graph.leaves[variable]):
            if step.name in ("TrueDiv", "Reciprocal"):
                divisor = step.inputs[-1]
            elif step.name == "Pow" and np.any(graph.base_values[step.inputs[1]] < 0):
                divisor = step.inputs[0]
            else:
                continue
            for total in self._iterate_sums(divisor):
                for row in range(min(graph.base_values[total].size, _MAX_ROOTS)):
                    orders = np.fmin(orders, self._measure_order(variable, total, row))
        return orders <= np.array([[1], [2]])

    def _iterate_sums(self, variable: Variable) -> Iterator[Variable]:
        """The sums of even powers at whose roots `variable` is zero."""
        step = self.graph.steps.get(variable)
        if step is None or not self.graph.leaves[variable]:
            return
        if step.name in (*_SUM_OPS, "Dot"):
            if self._find_terms(variable):
                yield variable
        elif step.name in ("Mul", *_ZERO_PRESERVING_OPS):
            for operand in step.inputs if step.name == "Mul" else step.inputs[:1]:
                yield from self._iterate_sums(operand)

    def _find_terms(self, variable: Variable) -> list[Variable]:
        """The x whose even powers or absolute values `variable` sums, or [] for another form."""
        graph = self.graph
        if (step := graph.steps.get(variable)) is None or not graph.leaves[variable]:
            return []
        first, varying = step.inputs[0], [x for x in step.inputs if graph.leaves[x]]
        if step.name in _SUM_OPS:
            terms = [self._find_terms(x) for x in step.inputs]
            return [x for group in terms for x in group] if all(terms) else []
        is_even_power = step.name == "Pow" and np.all(graph.base_values[step.inputs[1]] % 2 == 0)
        is_product = step.name in ("Mul", "Dot") and varying == [first, first]
        if step.name in ("Sqr", "Abs") or is_even_power or is_product:
            return [first]
        is_scaled = step.name in ("Mul", "TrueDiv", "DimShuffle") and len(varying) == 1
        return self._find_terms(varying[0]) if is_scaled else []

    def _measure_order(self, variable: Variable, total: Variable, row: int) -> Array:
        """The order of each element of `variable` at the root of element `row` of `total`."""
        draws, terms = self.get_draws(), self._find_terms(total)
        count = len(next(iter(draws.values())))

        def combine_draws(weights: Array) -> LeafValues:
            """The points mean + weights @ (draws - mean). Discrete leaves keep one value."""
            return {
                leaf: x.mean(axis=0) + np.tensordot(weights, x - x.mean(axis=0), 1)
                if x.dtype.kind == "f"
                else x[np.zeros(len(weights), int)]
                for leaf, x in draws.items()
            }

        def evaluate_terms(points: LeafValues) -> Array:
            return np.hstack([self.evaluate(x, points) for x in terms])

        values = evaluate_terms(draws)
        is_used = values.std(axis=0) > 0
        if self.graph.base_values[total].size > 1:
            is_used &= self._find_row_terms(total, row)
        values, no_pole = values[:, is_used], np.full(1, np.inf)
        if not (is_used.any() and np.isfinite(values).all()):
            return no_pole
        sds = values.std(axis=0)
        # The regression of the terms on the draws serves as their Jacobian.
        scores = (values - values.mean(axis=0)) / sds
        rank = np.linalg.matrix_rank(scores, rtol=_ROOT_TOLERANCE)
        if rank > _MAX_TERM_COUNT:
            return no_pole
        inverse, weights = np.linalg.pinv(scores, rtol=_ROOT_TOLERANCE), np.zeros((1, count))
        for _ in range(_NEWTON_STEPS):
            residuals = evaluate_terms(combine_draws(weights))[:, is_used] / sds
            if np.abs(residuals).max() < _ROOT_TOLERANCE:
                break
            weights -= residuals @ inverse
            if not np.linalg.norm(weights) * np.sqrt(count) < _MAX_ROOT_DISTANCE:
                return no_pole
        else:
            return no_pole
        path = weights + np.outer(_FRACTIONS, np.eye(1, count) - weights)
        # Differences remove the regular part, so that they grow as distance ** -growth.
        differences = np.diff(self.evaluate(variable, combine_draws(path)), axis=0)
        growth = np.log10(np.abs(differences[1] / differences[0]))
        return np.where(growth > 0, rank / (_GROWTH_MARGIN * growth), np.inf)

    def _find_row_terms(self, total: Variable, row: int) -> Array:
        """The mask of the flat terms that enter element `row` of `total`."""
        masks, shape = [], self.graph.base_values[total].shape

        def propagate_mask(variable: Variable, mask: Array) -> None:
            step, terms = self.graph.steps[variable], self._find_terms(variable)
            varying = [x for x in step.inputs if self.graph.leaves[x]]
            for operand in varying if step.name in _SUM_OPS else varying[:1]:
                operand_shape = self.graph.base_values[operand].shape
                expanded = mask
                if step.name in _SUM_OPS and len(step.inputs) == 1:
                    axis = step.node.op.axis
                    expanded = mask if axis is None else np.expand_dims(mask, axis)
                if expanded.size == np.prod(operand_shape):
                    expanded = expanded.reshape(operand_shape)
                elif expanded.size < np.prod(operand_shape):
                    expanded = np.broadcast_to(expanded, operand_shape)
                else:
                    indices = np.arange(np.prod(operand_shape, dtype=int)).reshape(operand_shape)
                    expanded = np.isin(indices, np.broadcast_to(indices, mask.shape)[mask])
                if terms == [operand]:
                    masks.append(expanded.ravel())
                else:
                    propagate_mask(operand, expanded)

        propagate_mask(total, np.arange(np.prod(shape)).reshape(shape) == row)
        return np.concatenate(masks)
