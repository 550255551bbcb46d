"""Importance sampling, for continuous elements that are too many for quadrature."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Self

import numpy as np

from truepost.core.budget import get_budget
from truepost.core.types import Array, Seed
from truepost.derive.conditionals.base import Conditional, NumericalConditional
from truepost.derive.partition import Part
from truepost.derive.solvers.discrete_sum import explain_infeasible_sum, sum_out_discrete
from truepost.derive.solvers.numerical import MAX_WORK, NumericalSolver
from truepost.derive.solvers.propriety import find_unnormalized_elements
from truepost.derive.solvers.state_averages import StateAverages
from truepost.distributions.base import Marginal
from truepost.distributions.composite import IndexedMarginal, Pieces
from truepost.numerics.importance.sampler import (
    DEFAULT_EFFECTIVE_SIZE,
    MAX_DIMENSION,
    MIN_EFFECTIVE_SIZE,
    ImportanceSampler,
    predict_evaluations,
)
from truepost.numerics.importance.scaling_rays import trace_scaling_rays
from truepost.numerics.importance.weighted_sample import resample_systematically
from truepost.numerics.tail_analysis import TailProfiles

# The range to which the number of evaluations that MAX_WORK allows is clipped.
EVALUATION_LIMITS = (1_000, 3_000_000)
# The draws that are tested for a point mass, and for a density that cannot be computed.
TYPICAL_DRAWS = 1000


class ImportanceSolver(NumericalSolver):
    method = "importance sampling"

    def __init__(self, part: Part) -> None:
        super().__init__(sum_out_discrete(part))
        self._has_target_error = get_budget().target_error is not None

    @classmethod
    def accept(cls, part: Part) -> Self | str:
        if reason := explain_infeasible_sum(part):
            return reason
        solver = cls(part)
        if (dimension := len(solver.continuous)) > MAX_DIMENSION:
            return f"Importance sampling takes at most {MAX_DIMENSION} parameters, got {dimension}."
        return solver

    def predict_work(self) -> float:
        return self.estimate_work(*predict_evaluations(len(self.continuous), _get_target_size()))

    def solve(self, seed: Seed) -> None:
        self._require_proper_conditionals()
        sampler = ImportanceSampler(
            self.compute_log_target,
            self._find_search_starts(),
            self._breakpoints.build_table(),
            int(np.clip(MAX_WORK / self.part.work, *EVALUATION_LIMITS)),
            point_cost=self.estimate_work(1, 0),
        )
        with self._verify_divergence():
            names = [self.messages.format_element(x) for x in self.integrated]
            may_diverge = find_unnormalized_elements(self.part)
            sampler.locate_mass(True, may_diverge, names, self.part.has_costly_tails)
        self.estimate = sampler.sample(_get_target_size(), seed)
        is_scale = np.isfinite(self.bijector.low) != np.isfinite(self.bijector.high)
        # Quadrature by group integrates the effects of a scale, so the tail analysis suffices.
        is_grouped = any(isinstance(x, NumericalConditional) for x in self.conditionals)
        if is_scale.any() and not is_grouped:
            self.estimate.rays = trace_scaling_rays(
                self.compute_log_target, self._typical_coordinates, np.flatnonzero(is_scale)
            )
        self.posterior = self.estimate.build_posterior(
            lambda coordinates: {"integrated": self.constrain(coordinates)}, is_proper=True
        )
        draws = self._typical_coordinates
        self._relabeling.require_covered(draws)
        self._require_computable_tails(draws, np.full(len(draws), 1 / len(draws)))
        self.log_mass = self.estimate.log_mass
        self.log_mass_error = self.posterior.log_evidence_error
        self.error, self.effective_size = self.posterior.error, self.posterior.effective_size

    def explain(self) -> Iterator[str]:
        yield from super().explain()
        yield f"{self.messages.format_names(self.integrated)}: by importance sampling."
        yield from self.posterior.explanation

    def _marginalize_conditional(self, conditional: Conditional, columns: Array) -> Marginal | None:
        if marginal := self._state_averages.find_marginal(conditional, columns):
            return marginal
        return super()._marginalize_conditional(conditional, columns)

    @cached_property
    def _state_averages(self) -> StateAverages:
        return StateAverages(self, self.draw_points, self._has_target_error)

    def build_mixture(self, build_marginal: Callable[[Array], Marginal]) -> Marginal | None:
        """None if a variance may be infinite, or the conditionals are too narrow to average."""
        return self.estimate.build_mixture(lambda points: build_marginal(self.constrain(points)))

    @property
    def tail_profiles(self) -> TailProfiles | None:
        return self.estimate.tails

    @cached_property
    def _typical_coordinates(self) -> Array:
        rng = np.random.default_rng(0)
        return self.estimate.points[
            resample_systematically(self.estimate.weights, TYPICAL_DRAWS, rng)
        ]

    def _iterate_integrated_marginals(self, columns: Array) -> Pieces:
        yield (
            np.arange(len(columns)),
            IndexedMarginal(self.posterior.marginal("integrated"), columns),
        )

    def _draw_integrated(self, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        points = self.posterior.draw(n, rng)["integrated"]
        if tail_inflation == 1:
            return points
        return self._inflate_tails(self.bijector.unconstrain(points), tail_inflation)


def _get_target_size() -> int:
    """The effective sample size that reaches the budget's `target_error`."""
    if (target_error := get_budget().target_error) is None:
        return DEFAULT_EFFECTIVE_SIZE
    return int(max(target_error**-2, 2 * MIN_EFFECTIVE_SIZE))
