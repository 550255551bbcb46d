"""A part whose conditionals cover all its elements."""

from collections.abc import Callable
from typing import Self

import numpy as np

from truepost.core.types import Array, Seed
from truepost.derive.conditionals.base import EMPTY_POINT
from truepost.derive.partition import Part
from truepost.derive.solvers.base import Solver
from truepost.distributions.base import Marginal
from truepost.distributions.composite import IndexedMarginal, Pieces


class ClosedFormSolver(Solver):
    method, is_factorized = "closed form", True

    @classmethod
    def accept(cls, part: Part) -> Self | str:
        return "Some elements have no conditional." if len(part.integrated) else cls(part)

    def solve(self, seed: Seed) -> None:
        for conditional in self.conditionals:
            self._require_proper(conditional, EMPTY_POINT)
        self.log_mass = float(self.compute_log_marginal(EMPTY_POINT)[0][0])

    def build_mixture(self, build_marginal: Callable[[Array], Marginal]) -> Marginal:
        return IndexedMarginal.select_first_row(build_marginal(EMPTY_POINT))

    def _iterate_integrated_marginals(self, columns: Array) -> Pieces:
        return iter(())

    def _draw_integrated(self, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        return np.empty((n, 0))
