"""Solvers that integrate by quadrature over continuous elements, and sum over discrete ones."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Self

import numpy as np

from truepost import analytic
from truepost.core.budget import BudgetExceeded, get_budget
from truepost.core.types import Array, Seed
from truepost.derive.conditionals.enumerated import sum_terms_by_element
from truepost.derive.partition import Part
from truepost.derive.solvers.numerical import MAX_WORK, NumericalSolver
from truepost.derive.symbolic.evaluation import iterate_chunks
from truepost.distributions.base import Marginal
from truepost.distributions.composite import IndexedMarginal, Pieces, adapt_to_flat_inputs
from truepost.distributions.posterior import Method
from truepost.errors import NoExactPosterior
from truepost.numerics.quadrature.integral import Integral
from truepost.numerics.tail_analysis import TailProfiles
from truepost.numerics.target import MAX_EVALUATIONS

# The fewest evaluations with which quadrature converges, by the number of continuous elements.
MIN_EVALUATIONS = (1, 300, 3_000, 15_000, 3_000_000)
MAX_DIMENSION = len(MIN_EVALUATIONS) - 1
# The typical counts of evaluations and of batches, by the number of continuous elements.
TYPICAL_EVALUATIONS, TYPICAL_BATCHES = (
    (1, 1_000, 10_000, 300_000, 10_000_000),
    (1, 30, 150, 600, 3000),
)
# Quadrature in MAX_DIMENSION rarely converges for a costly density, so it gets a smaller budget.
MAX_DIMENSION_WORK = MAX_WORK / 3
# However costly a density is, it may be integrated in two dimensions.
MIN_EVALUATION_LIMIT = MIN_EVALUATIONS[2]
# Limits on one joint sum. The second keeps the product of the state counts from overflowing.
MAX_JOINT_STATES, MAX_DISCRETE_ELEMENTS = 1e6, 29
# Above this tail inflation, discrete elements are drawn uniformly, to probe improbable states.
UNIFORM_STATES_INFLATION = 10


class QuadratureSolver(NumericalSolver):
    """Nested adaptive quadrature over a few scalars, for each state of the discrete elements."""

    method: Method = "quadrature"

    @classmethod
    def accept(cls, part: Part) -> Self | str:
        solver, format_names = cls(part), part.messages.format_names
        dimension, discrete = len(solver.continuous), part.integrated[solver.discrete]
        if dimension > MAX_DIMENSION:
            return f"That leaves {dimension:,} scalars to integrate. The limit is {MAX_DIMENSION}."
        counts = part.algebra.count_states(discrete)
        states = np.prod(counts) if len(counts) <= MAX_DISCRETE_ELEMENTS else np.inf
        if (
            states <= MAX_JOINT_STATES
            and states * MIN_EVALUATIONS[dimension] <= solver._evaluation_limit
        ):
            return solver
        if len(unbounded := discrete[np.isinf(counts)]):
            names = format_names(unbounded)
            return f"There are too many values of {names} to sum over. An upper bound would help."
        if len(discrete):
            return f"There are too many values of {format_names(discrete)} to sum over."
        return f"The density is too costly to integrate over {dimension} scalars."

    def predict_work(self) -> float:
        dimension = len(self.continuous)
        state_count = np.prod(self.algebra.count_states(self.integrated[self.discrete]))
        evaluation_count = min(state_count * TYPICAL_EVALUATIONS[dimension], self._evaluation_limit)
        return self.estimate_work(evaluation_count, TYPICAL_BATCHES[dimension])

    def solve(self, seed: Seed) -> None:
        self._require_proper_conditionals()
        try:
            with self._verify_divergence():
                self.log_mass, self.error = self.integral.log_mass, self.integral.error
        except BudgetExceeded:
            raise
        except NoExactPosterior:
            self._require_no_plateau()
            raise
        self.log_mass_error = self.error
        self._require_computable_tails(self.integral.points, self.integral.weights)

    @cached_property
    def integral(self) -> Integral:
        properties = self.algebra.basis.properties[self.integrated[self.discrete]]
        return analytic.integrate(
            self.compute_log_target,
            self._find_search_starts(),
            discrete=[np.arange(x["low"], x["high"] + 1) for x in properties],
            names=[self.messages.format_element(x) for x in self._element_of_axis],
            landmarks=self._breakpoints.build_table(),
            limit=self._evaluation_limit,
            target_error=get_budget().target_error,
        )

    def explain(self) -> Iterator[str]:
        yield from super().explain()
        yield self.integral.explanation

    def transform_marginal(
        self, element: int, forward: Callable[[Array], Array], inverse: Callable[[Array], Array]
    ) -> Marginal:
        """The marginal of a monotone function of one integrated element."""
        axis = self._element_of_axis.index(element)
        if axis >= len(self.continuous):
            return self.integral.marginal(axis, forward, inverse)
        bijector = self.bijector[axis]
        return self.integral.marginal(
            axis,
            lambda u: forward(bijector.constrain(u)),
            lambda y: bijector.unconstrain(inverse(y)),
        )

    def build_mixture(self, build_marginal: Callable[[Array], Marginal]) -> Marginal:
        return self.integral.mixture(
            lambda coordinates: build_marginal(self.constrain(coordinates))
        )

    @property
    def tail_profiles(self) -> TailProfiles | None:
        return self.integral.tail_profiles

    @property
    def _typical_coordinates(self) -> Array:
        return self.integral.points

    @property
    def _element_of_axis(self) -> list[int]:
        return self.integrated[[*self.continuous, *self.discrete]].tolist()

    @property
    def _evaluation_limit(self) -> int:
        budget = MAX_WORK if len(self.continuous) < MAX_DIMENSION else MAX_DIMENSION_WORK
        return int(np.clip(budget / self.part.work, MIN_EVALUATION_LIMIT, MAX_EVALUATIONS))

    def _iterate_integrated_marginals(self, columns: Array) -> Pieces:
        for column in np.unique(columns):
            indices = np.flatnonzero(columns == column)
            marginal = self.transform_marginal(int(self.integrated[column]), np.asarray, np.asarray)
            yield indices, IndexedMarginal(marginal, 0 * indices)

    def _draw_integrated(self, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        coordinates = self.integral.draw(n, rng)
        if tail_inflation > UNIFORM_STATES_INFLATION:
            properties = self.algebra.basis.properties[self.integrated[self.discrete]]
            coordinates[:, len(self.continuous) :] = rng.integers(
                properties["low"], properties["high"] + 1, (n, len(properties))
            )
        return self._inflate_tails(coordinates, tail_inflation)


class FiniteSumSolver(QuadratureSolver):
    """With no continuous element, the sum over the joint states is exact."""

    method = "closed form"

    @classmethod
    def accept(cls, part: Part) -> Self | str:
        if part.algebra.basis.properties["is_analytic"][part.integrated].any():
            return "Some elements are continuous."
        return super().accept(part)


class BatchedQuadratureSolver(NumericalSolver):
    """One-dimensional quadrature over each of many independent scalars, vectorized."""

    method, is_factorized = "quadrature", True

    @classmethod
    def accept(cls, part: Part) -> Self | str:
        return cls(part) if part.is_batch else "The elements are not independent scalars."

    def solve(self, seed: Seed) -> None:
        terms = sum_terms_by_element(
            self.algebra, np.zeros(0, int), self.part.terms, self.integrated
        )

        def compute_log_densities(u: Array) -> Array:
            get_budget().spend(self.estimate_work(len(u)), self._description)
            chunks = iterate_chunks(len(u), terms.size)
            values = np.vstack([terms(self.bijector.constrain(u[chunk])).T for chunk in chunks])
            return values + self.bijector.compute_log_jacobian(u)

        with self._verify_divergence():
            self.integrals = analytic.integrate_each(
                adapt_to_flat_inputs(compute_log_densities, self._initial),
                self._initial,
                name=self.messages.format_names(self.integrated),
                landmarks=self._breakpoints.build_table(),
            )
        self.log_mass, self.error = float(self.integrals.log_mass.sum()), self.integrals.error
        # The errors of similar integrals may have the same sign.
        self.log_mass_error = self.error * len(self.integrated)

    def explain(self) -> Iterator[str]:
        yield self.integrals.explanation

    def _iterate_integrated_marginals(self, columns: Array) -> Pieces:
        marginal = self.integrals.marginal(self.bijector.constrain, self.bijector.unconstrain)
        yield np.arange(len(columns)), IndexedMarginal(marginal, columns)

    def _draw_integrated(self, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        return self._inflate_tails(self.integrals.draw(n, rng), tail_inflation)
