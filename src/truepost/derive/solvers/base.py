"""The contract of a solver: the posterior of one part, as integrated elements and conditionals."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import numpy as np
from scipy import stats

from truepost.core.types import Array, Seed
from truepost.derive.conditionals.base import EMPTY_POINT, Conditional, NormalExpressions
from truepost.derive.partition import Part
from truepost.derive.symbolic.evaluation import iterate_chunks
from truepost.distributions.base import Marginal, Standard
from truepost.distributions.composite import Pieces
from truepost.distributions.posterior import Method
from truepost.errors import ImproperPosterior, NoExactPosterior

EPSILON = np.finfo(float).eps
# A log density is nan if its rounding error exceeds the sum of these two tolerances. A larger
# error could raise a negligible tail above the mode.
MAX_ABSOLUTE_ROUNDING, MAX_RELATIVE_ROUNDING = 1.0, 1e-3
# glibc returns free memory to the system once it exceeds twice the largest block freed so far, if
# that is under 32 MB. Freeing one untouched block of this size spares each chunk its page faults.
HEAP_RETENTION_BYTES = 31 * 2**20


class Solver(ABC):
    """A subclass supplies the distribution of the integrated elements of a part.

    `points` holds values of the integrated elements, shaped (n, d).

    Attributes:
        elements: The integrated elements, followed by those of each conditional.
        log_mass: The log integral of the part's terms. `solve` sets it, `log_mass_error`,
            `error` and `effective_size`.
        is_factorized: Whether the conditionals and integrated elements are all independent.
    """

    method: Method
    log_mass, log_mass_error, error, effective_size = np.nan, 0.0, 0.0, np.inf
    is_factorized = False

    def __init__(self, part: Part) -> None:
        self.part, self.algebra, self.messages = part, part.algebra, part.messages
        self.integrated, self.conditionals = part.integrated, part.conditionals
        np.empty(HEAP_RETENTION_BYTES, np.uint8)
        self.elements = np.concatenate([self.integrated, *[x.elements for x in self.conditionals]])

    @classmethod
    @abstractmethod
    def accept(cls, part: Part) -> Self | str:
        """An unsolved solver for `part`, or a sentence that says why it does not apply."""

    @abstractmethod
    def solve(self, seed: Seed) -> None:
        """Integrate the part, or raise `NoExactPosterior`."""

    def predict_work(self) -> float:
        """The work that `solve` typically takes, in nominal seconds."""
        return 0.0

    def build_mixture(self, build_marginal: Callable[[Array], Marginal]) -> Marginal | None:
        """Average `build_marginal(points)` over the integrated elements. None if unsupported."""
        return None

    @abstractmethod
    def _iterate_integrated_marginals(self, columns: Array) -> Pieces:
        """The marginals of `integrated[columns]`."""

    @abstractmethod
    def _draw_integrated(self, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        """Draws shaped (n, d)."""

    def explain(self) -> Iterator[str]:
        format_names = self.messages.format_names
        condition = f", given {format_names(self.integrated)}" if len(self.integrated) else ""
        for conditional in self.conditionals:
            yield f"{format_names(conditional.elements)}: {conditional.name}{condition}."

    def compute_log_marginal(self, points: Array) -> tuple[Array, Array]:
        """The unnormalized log density of the integrated elements, and its rounding error."""
        value, magnitude = np.empty((2, len(points)))
        with np.errstate(all="ignore"):
            for chunk in iterate_chunks(len(points), self.part.size):
                value[chunk], magnitude[chunk] = self.part.compute_log_mass(points[chunk])
        # In the far tails, large terms may cancel catastrophically.
        rounding = EPSILON * magnitude
        tolerance = MAX_ABSOLUTE_ROUNDING + MAX_RELATIVE_ROUNDING * np.abs(value)
        return np.where(rounding > tolerance, np.nan, value), rounding

    def compute_log_joint(self, x: Array) -> tuple[Array, Array]:
        """The unnormalized log density of `x`, shaped (n, element), and its rounding error."""
        ends = np.cumsum([len(self.integrated), *[len(c.elements) for c in self.conditionals]])
        points, *eliminated = np.split(x, ends[:-1], axis=1)
        points = points if len(self.integrated) else EMPTY_POINT
        value, rounding = self.compute_log_marginal(points)
        for conditional, columns in zip(self.conditionals, eliminated, strict=True):
            value = value + conditional.compute_log_density(points, columns)
        return value, rounding

    def draw_points(self, n: int, rng: np.random.Generator) -> Array:
        """Draws of the integrated elements alone, shaped (n, d)."""
        return self._draw_integrated(n, rng, 1.0)

    def draw(self, n: int, rng: np.random.Generator, tail_inflation: float = 1.0) -> Array:
        """Draws shaped (n, element)."""
        x, dimension = np.empty((n, len(self.elements))), len(self.integrated)
        points = x[:, :dimension] = self._draw_integrated(n, rng, tail_inflation)
        if self.conditionals and n:
            for chunk in iterate_chunks(n, self.part.size if dimension else 1):
                batch, count = points[chunk] if dimension else EMPTY_POINT, len(points[chunk])
                draws = [c.draw(batch, count, rng, tail_inflation) for c in self.conditionals]
                x[chunk, dimension:] = np.hstack(draws)
        return x

    def iterate_marginals(self, elements: Array) -> Pieces:
        """The marginals of those of `elements` that belong to the part and need no draws."""
        for conditional in self.conditionals:
            indices, columns = match_elements(elements, conditional.elements)
            if len(indices) and (marginal := self._marginalize_conditional(conditional, columns)):
                yield indices, marginal
        indices, columns = match_elements(elements, self.integrated)
        if len(indices):
            for subset, marginal in self._iterate_integrated_marginals(columns):
                yield indices[subset], marginal

    def marginalize_normal(self, expressions: NormalExpressions) -> Marginal | None:
        """The marginal of expressions that are normal given the integrated elements."""
        return self.build_mixture(lambda points: Standard(stats.norm, *expressions.moments(points)))

    def _marginalize_conditional(self, conditional: Conditional, columns: Array) -> Marginal | None:
        if not conditional.has_marginals:
            return None
        return self.build_mixture(partial(conditional.build_marginal, columns=columns))

    def _require_proper(self, conditional: Conditional, points: Array) -> None:
        """Raise if an element of `conditional` has an infinite integral at all `points`."""
        with np.errstate(all="ignore"):
            is_improper = conditional.find_improper(points).all(axis=0)
        if not is_improper.any():
            return
        names = self.messages.format_names(conditional.elements[is_improper])
        if conditional.confirm_improper(self.messages.parameterized.model_graph, points):
            reason = conditional.improper_message.format(names=names)
            raise ImproperPosterior(f"The posterior is improper: {reason}")
        raise NoExactPosterior(
            f"The distribution of {names} is singular in double precision: the prior is too "
            "diffuse relative to the likelihood. Use a narrower prior."
        )


def match_elements(elements: Array, members: Array) -> tuple[Array, Array]:
    """The indices of the `elements` that are in the sorted `members`, and their indices there."""
    indices = np.flatnonzero(np.isin(elements, members))
    return indices, np.searchsorted(members, elements[indices])
