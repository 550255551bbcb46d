"""Find the poles of an expression, such as that of 1/x, which may have too little mass to sample.

A root of each divisor is located by bisection between two draws. The growth of the expression
toward that root gives the order of the pole, or shows that the singularity is removable.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from numpy.lib.stride_tricks import sliding_window_view
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.conditionals.base import LeafValues, NumericalConditional
from truepost.derive.joint import JointPosterior
from truepost.derive.symbolic.evaluation import iterate_chunks
from truepost.derive.symbolic.linear_combination import UnsupportedExpression, compute_bounds
from truepost.distributions.empirical import Empirical
from truepost.graph.exponentials import find_exponent_leaves
from truepost.graph.touching_poles import TouchingPoles
from truepost.numerics.tail_rays import TailRays

# Draws at these multiples of their distance from the centre reach about 10 sds of a normal. A pole
# beyond them has a mass below 1e-23, which no sampler reaches.
_TAIL_INFLATIONS = (1.0, 3.0)
# The draws for each multiple take at most 16 MB, within this range of their number.
_MAX_STORED_VALUES, _MIN_DRAWS, _MAX_DRAWS = 2_000_000, 200, 2000
# Each root takes its own evaluations of the whole expression.
_MAX_ROOTS = 300
_BISECTION_STEPS = 52
# The distances from a root, as fractions of the segment between the two draws.
_DISTANCES = 10.0 ** -np.arange(2, 13)
# A power law has the same exponent, to this tolerance, over this many consecutive decades.
_EXPONENT_TOLERANCE, _DECADE_COUNT = 0.02, 3
# An expression is bounded if the inflated draws extend its sample range by less than this factor.
_MAX_RANGE_GROWTH = 1.25
# These ops are zero where their first input is.
_ZERO_PRESERVING_OPS = ("Sqr", "Sqrt", "Abs", "Neg", "Pow", "DimShuffle", "TrueDiv")


@dataclass
class Poles:
    """Boolean arrays shaped (element,): the moments that diverge, or that may.

    Attributes:
        is_weak: Whether there is a pole of order below 1, over which the mean converges.
    """

    diverges_up: Array
    diverges_down: Array
    has_infinite_variance: Array
    is_undecided: Array
    is_weak: Array


class TailProbes:
    """Evaluates expressions at draws with inflated tails, and on segments between those."""

    def __init__(self, joint: JointPosterior) -> None:
        self._joint, self._graph = joint, joint.parameterized.graph

    def find_bounded(self, variable: Variable, indices: Array, sample: Empirical) -> Array:
        """The elements that stay near the range of `sample` in the tails, as a proportion does."""
        values = np.vstack([self._evaluate(variable, self._draws)[:, indices], sample.values])
        return np.ptp(values, axis=0) < _MAX_RANGE_GROWTH * np.ptp(sample.values, axis=0)

    def find_ray_divergences(
        self, variable: Variable, indices: Array, mean: Array, sd: Array
    ) -> Array:
        """Whether an exponential outgrows the tail of a numerical element, shaped (2, element)."""
        joint, leaves = self._joint, find_exponent_leaves(self._graph, variable)
        elements = [ids.ravel() for x, ids in joint.algebra.elements.items() if x.leaf in leaves]
        numerical = [x.integrated for x in joint.solvers] + [
            x.elements
            for solver in joint.solvers
            for x in solver.conditionals
            if isinstance(x, NumericalConditional)
        ]
        empty = np.zeros(0, int)
        axes = np.intersect1d(np.hstack([empty, *elements]), np.hstack([empty, *numerical]))
        if not len(axes := axes[joint.algebra.basis.properties["is_analytic"][axes]]):
            return np.zeros((2, len(indices)), bool)
        # The variables that are drawn after the solvers' elements keep one value.
        rest = {leaf: x[:1] for leaf, x in self._central_draws.items()}

        def evaluate(flat: Array) -> Array:
            points = {
                leaf: np.broadcast_to(x, (len(flat), *x.shape[1:])) for leaf, x in rest.items()
            }
            for latent, ids in joint.algebra.elements.items():
                points[latent.leaf] = flat[:, ids].astype(latent.initial_value.dtype)
            return self._evaluate(variable, points)[:, indices]

        def compute_log_density(flat: Array) -> Array:
            solvers = [x for x in joint.solvers if np.isin(axes, x.elements).any()]
            return np.sum([x.compute_log_joint(flat[:, x.elements])[0] for x in solvers], axis=0)

        flat = np.zeros((_MIN_DRAWS, len(joint.algebra.variable_of)))
        for latent, ids in joint.algebra.elements.items():
            flat[:, ids] = self._central_draws[latent.leaf]
        return TailRays(flat, compute_log_density).find_divergent_moments(
            evaluate, axes, (mean, sd)
        )

    def find_touching_poles(self, variable: Variable, indices: Array) -> Array:
        """Whether a sum of squares in a divisor may leave no mean or no sd, shaped (2, element)."""
        return TouchingPoles(
            self._graph, lambda: self._central_draws, self._evaluate
        ).find_divergent_moments(variable)[:, indices]

    @cached_property
    def _central_draws(self) -> LeafValues:
        return self._joint.draw(_MIN_DRAWS, np.random.default_rng(0))

    def find_poles(self, variable: Variable, indices: Array) -> Poles:
        poles = Poles(*np.zeros((5, len(indices)), bool))
        for divisor in dict.fromkeys(self._iterate_divisors(variable)):
            if self._has_constant_sign(divisor):
                continue
            values = self._evaluate(divisor, self._draws)
            columns = np.flatnonzero((values > 0).any(axis=0) & (values < 0).any(axis=0))
            if len(columns) > _MAX_ROOTS:
                poles.is_undecided[:] = True
            elif len(columns):
                # The first draw of each sign is the least inflated.
                ends = [(sign * values[:, columns] > 0).argmax(axis=0) for sign in (-1, 1)]
                roots = self._bisect(divisor, columns, ends)
                for side in (-1, 1):
                    self._classify_side(variable, indices, ends, roots, side, poles)
        return poles

    @cached_property
    def _draws(self) -> LeafValues:
        limit = _MAX_STORED_VALUES // len(self._joint.algebra.variable_of)
        n, rng = int(np.clip(limit, _MIN_DRAWS, _MAX_DRAWS)), np.random.default_rng(0)
        batches = [self._joint.draw(n, rng, factor) for factor in _TAIL_INFLATIONS]
        draws = {leaf: np.concatenate([x[leaf] for x in batches]) for leaf in batches[0]}
        is_in_support = self._joint.compute_log_density(draws)[0] > -np.inf
        is_in_support[:n] = True
        return {leaf: x[is_in_support] for leaf, x in draws.items()}

    def _evaluate(self, variable: Variable, points: LeafValues) -> Array:
        """The values of an expression, shaped (point, element)."""
        evaluate = self._graph.build_function([variable], points)
        n, size = len(next(iter(points.values()))), self._graph.estimate_cost([variable], points)[1]
        values = np.empty((n, self._graph.base_values[variable].size))
        for chunk in iterate_chunks(n, size):
            [batch] = evaluate({leaf: x[chunk] for leaf, x in points.items()})
            values[chunk] = batch.reshape(len(batch), -1)
        return values

    def _has_constant_sign(self, variable: Variable) -> bool:
        algebra = self._joint.algebra
        with suppress(UnsupportedExpression):
            low, high = compute_bounds(algebra.basis, algebra.to_combination(variable))
            return bool(np.all((low >= 0) | (high <= 0)))
        return False

    def _iterate_divisors(self, variable: Variable) -> Iterator[Variable]:
        graph = self._graph
        for step in graph.plan_steps([variable], graph.leaves[variable]):
            if step.name in ("TrueDiv", "Reciprocal"):
                yield from self._iterate_factors(step.inputs[-1])
            elif step.name == "Pow" and np.any(graph.base_values[step.inputs[1]] < 0):
                yield from self._iterate_factors(step.inputs[0])
            elif step.name == "Tan":
                yield graph.apply_function(pt.cos, step.inputs[0])

    def _iterate_factors(self, variable: Variable) -> Iterator[Variable]:
        """The continuous subexpressions at whose roots `variable` is zero."""
        step = self._graph.steps.get(variable)
        if not self._graph.leaves[variable] or np.dtype(variable.dtype).kind != "f":
            return
        if step is not None and step.name in ("Mul", *_ZERO_PRESERVING_OPS):
            for operand in step.inputs if step.name == "Mul" else step.inputs[:1]:
                yield from self._iterate_factors(operand)
        else:
            yield variable

    def _interpolate(self, ends: list[Array], fractions: Array) -> LeafValues:
        """Points between the draws at the indices `ends`. Discrete values are the first draw's."""
        points = {}
        for leaf, x in self._draws.items():
            start, stop = x[ends[0]], x[ends[1]]
            weights = fractions.reshape(-1, *[1] * (x.ndim - 1))
            points[leaf] = start + weights * (stop - start) if x.dtype.kind == "f" else start
        return points

    def _bisect(self, divisor: Variable, columns: Array, ends: list[Array]) -> Array:
        """For each of `columns`, the fraction of its segment at which the divisor changes sign."""
        low, rows = np.zeros(len(columns)), np.arange(len(columns))
        for width in 0.5 ** np.arange(1, _BISECTION_STEPS + 1):
            values = self._evaluate(divisor, self._interpolate(ends, low + width))
            low += width * (values[rows, columns] < 0)
        return low

    def _classify_side(
        self,
        variable: Variable,
        indices: Array,
        ends: list[Array],
        roots: Array,
        side: int,
        poles: Poles,
    ) -> None:
        """Add to `poles` the divergences on one side of the roots."""
        points = [self._interpolate(ends, roots + side * distance) for distance in _DISTANCES]
        is_in_support = self._joint.compute_log_density(points[-1])[0] > -np.inf
        values = np.array([self._evaluate(variable, x)[is_in_support][:, indices] for x in points])
        # Differences remove the regular part, so that they grow as distance ** -order.
        differences = np.diff(values, axis=0)
        exponents = sliding_window_view(
            np.log10(differences[1:] / differences[:-1]), _DECADE_COUNT, axis=0
        )
        orders = np.where(np.ptp(exponents, axis=-1) < _EXPONENT_TOLERANCE, exponents[..., -1], 0)
        has_no_mean, signs = orders > 1 - _EXPONENT_TOLERANCE, differences[_DECADE_COUNT:]
        poles.diverges_up |= (has_no_mean & (signs > 0)).any(axis=(0, 1))
        poles.diverges_down |= (has_no_mean & (signs < 0)).any(axis=(0, 1))
        poles.has_infinite_variance |= (orders > (1 - _EXPONENT_TOLERANCE) / 2).any(axis=(0, 1))
        poles.is_weak |= ((orders > _EXPONENT_TOLERANCE) & ~has_no_mean).any(axis=(0, 1))
        poles.is_undecided |= np.isinf(values).any(axis=(0, 1))
