"""The contracts of the kinds of conditional."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.linear_combination import LinearCombination
from truepost.derive.symbolic.log_density import Terms
from truepost.distributions.base import Marginal, Standard
from truepost.errors import NoExactPosterior
from truepost.graph.interpreter import BatchedGraph
from truepost.graph.kernels import broadcast_batch
from truepost.graph.model_graph import LatentVariable, ModelGraph, ParameterizedGraph

# The `points` of a conditional that is conditioned on nothing.
EMPTY_POINT = np.empty((1, 0))
# Stands for an sd that is lost to rounding. Its square is still positive.
CANCELLED_SD = 1e-150
# Probabilities are kept this far from 0 and 1, where a quantile may be infinite.
MIN_TAIL_PROBABILITY = 1e-14

# Batches shaped (n, *variable), by leaf of the graph.
type LeafValues = Mapping[Variable, Array]
# From points to the means and sds of some normal quantities, each shaped (n, quantity).
type NormalMoments = Callable[[Array], tuple[Array, Array]]
# Independent scalars, and the map from their values to those of some elements.
type Factorized = tuple[Marginal, Callable[[Array], Array]]


@dataclass
class SymbolicDensity:
    """A log density, as the sum of `terms`, over the latent `elements`.

    Attributes:
        ignore_bounds: Whether a conditional may treat a bounded element as unbounded. It then
            sets `ignores_bounds`, and the derivation checks the mass outside the bounds.
        numerical_elements: The elements that a `NumericalConditional` may offer as candidates.
    """

    algebra: Algebra
    terms: Terms
    elements: Array
    ignore_bounds: bool = False
    numerical_elements: Array = field(default_factory=lambda: np.zeros(0, int))


@dataclass
class Candidates:
    """The elements that a conditional can eliminate. The partition selects among them.

    Attributes:
        build: From the integrated elements, the terms that depend on the selected elements, and
            the selected elements, to the conditionals that cover them.
        cost: For each element, in dimensions of quadrature. Integrating one costs 1.
        is_joint: Whether several selected elements may share a term.
        conflicts: Keys by element. No two elements with a common key are both selected.
        non_conjugate: For a rejected element, a basis function that caused the rejection.
        fixed_cost: For each component in which any is selected, in the unit of `cost`.
        max_integrated: With more integrated elements in a component, selecting them saves nothing.
    """

    elements: list[int]
    build: Callable[[Array, Terms, Array], Iterable[Conditional]]
    cost: float = 0.0
    is_joint: bool = False
    conflicts: Mapping[int, Sequence[Hashable]] = field(default_factory=dict)
    non_conjugate: Mapping[int, int] = field(default_factory=dict)
    fixed_cost: float = 0.0
    max_integrated: float = np.inf


@dataclass
class NormalExpressions:
    """The rows of a linear combination that are normal, given the integrated elements.

    Attributes:
        has_constant_weights: Whether no row depends on an integrated element directly.
        may_be_degenerate: Whether an indicator may set a row's sd to zero.
        may_cancel: Whether a row's sd is `CANCELLED_SD` at points where it is lost to rounding.
    """

    rows: Array
    moments: NormalMoments
    has_constant_weights: bool
    may_be_degenerate: bool
    may_cancel: bool


class Conditional(ABC):
    """The distribution of some elements, given the elements that are numerically integrated.

    `points` holds values of the integrated elements, shaped (n, d), where d may be zero.

    Attributes:
        elements: The basis ids of the elements that it covers, sorted.
        name: The name of the distribution in `explain()`.
        size: The approximate size of the largest array for one point.
        work: The approximate operation count for one point.
        draw_order: The sort key among the conditionals of a part, which fixes the random stream.
        has_log_marginals: Whether its marginals may be beta or gamma, whose logs have closed forms.
        has_marginals: Whether `build_marginal` applies. Otherwise its elements are sampled.
    """

    elements: Array
    name: str
    size: int
    work: int
    draw_order = 0
    ignores_bounds = False
    has_log_marginals = False
    has_marginals = True
    improper_message = (
        "the density of {names} has an infinite integral. With an improper prior, that happens "
        "when the data are too few, all equal or fitted exactly."
    )

    @property
    def draw_work(self) -> float:
        """The approximate operation count for one draw."""
        return self.work

    @classmethod
    def find_candidates(cls, density: SymbolicDensity) -> Candidates:
        """The elements that it can eliminate, and their cost. Every registry entry defines it."""
        raise NotImplementedError

    @abstractmethod
    def compute_log_mass(self, points: Array) -> tuple[Array, Array]:
        """The log integral of its terms, and the magnitude of its summands, each shaped (n,)."""

    @abstractmethod
    def build_marginal(self, points: Array, columns: Array) -> Marginal:
        """The marginals of `elements[columns]`, shaped (n, column)."""

    @abstractmethod
    def draw(self, points: Array, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        """Draws shaped (n, element), `tail_inflation` times as far from the centre as true ones.

        `points` has n rows or one.
        """

    @abstractmethod
    def compute_log_density(self, points: Array, x: Array) -> Array:
        """The normalized joint log density of `x`, which is shaped (n, element)."""

    def find_improper(self, points: Array) -> Array:
        """Which elements have an infinite integral, shaped (n, element)."""
        return np.zeros((len(points), len(self.elements)), bool)

    def confirm_improper(self, model_graph: ModelGraph, points: Array) -> bool:
        """Whether an infinite integral from `find_improper` cannot be due to rounding error."""
        return model_graph.may_be_improper()

    def label_components(self) -> Array:
        """For each element, a member of its independent group. Requires d = 0."""
        return np.full(len(self.elements), self.elements[0])

    def factorize_pair(self, columns: Array) -> Factorized | None:
        """The joint distribution of two elements, or None if independent. Requires d = 0."""
        raise NoExactPosterior(f"The {self.name} conditional has no pairwise marginals.")

    def find_normal_expressions(self, combination: LinearCombination) -> NormalExpressions | None:
        """The rows of a flat linear combination that are normal under this conditional."""
        return None


class ElementwiseConditional(Conditional):
    """A conditional whose elements are independent, so that their marginals define it."""

    def draw(self, points: Array, n: int, rng: np.random.Generator, tail_inflation: float) -> Array:
        marginal = self.build_marginal(points, np.arange(len(self.elements)))
        return draw_inflated(marginal, (n, len(self.elements)), rng, tail_inflation)

    def compute_log_density(self, points: Array, x: Array) -> Array:
        return self.build_marginal(points, np.arange(len(self.elements))).log_density(x).sum(axis=1)

    def label_components(self) -> Array:
        return self.elements

    def factorize_pair(self, columns: Array) -> Factorized | None:
        return None


@dataclass
class Pilot:
    """What is known about the posterior of the integrated elements before it is solved.

    Attributes:
        points: Values that are spread about like the posterior, shaped (n, d).
        unconstrain: From points to their unconstrained continuous coordinates.
        compute_deficit: From points to the highest known log density of those coordinates, minus
            the log density there without the term of the conditional.
    """

    points: Array
    unconstrain: Callable[[Array], Array]
    compute_deficit: Callable[[Array], Array]


class NumericalConditional(Conditional):
    """A conditional whose log mass has a numerical error. See `solvers/audit.py`."""

    @abstractmethod
    def calibrate(self, pilot: Pilot, tolerance: float) -> None:
        """Aim for an error of `tolerance` in the log mass, where the posterior has its mass."""

    @property
    @abstractmethod
    def audit_size(self) -> int:
        """The number of points at which `measure_error` is affordable."""

    @abstractmethod
    def measure_error(self, points: Array, weights: Array) -> float:
        """The weighted root mean square error of the log mass. Inf if its draws are inaccurate."""

    @abstractmethod
    def compute_moments(self, points: Array) -> tuple[Array, Array]:
        """The means and sds, each shaped (n, element). A nan marks the lowest unknown moment."""


@dataclass
class ElementwisePrior:
    """The distribution `build(*parameters)` of a variable, independent across its elements."""

    graph: BatchedGraph
    latent: LatentVariable
    parameters: list[Variable]
    build: Callable[..., Standard]

    def condition_on(self, values: LeafValues) -> Standard:
        """The distribution at each draw of the parents, shaped (n, *variable)."""
        parameters = self.graph.build_function(self.parameters, values)(values)
        return self.build(*[broadcast_batch(x, self.latent.shape) for x in parameters])

    def find_constant_marginal(self, indices: Array) -> Standard | None:
        """The distribution of the elements at flat `indices`, if the parameters are constant."""
        if any(self.graph.leaves[x] for x in self.parameters):
            return None
        values = (self.graph.base_values[x] for x in self.parameters)
        return self.build(*[np.broadcast_to(x, self.latent.shape).ravel()[indices] for x in values])


class VariableConditional(ABC):
    """The distribution of whole variables, given the leaves of the graph that are drawn earlier.

    Attributes:
        variables: The free variables that it covers, starting with the candidate.
        replaces: The variables whose terms it removes from the log density.
        terms: The terms that remain of those once `variables` are integrated out.
        explanation: Its line in `explain()`.
        prior: Its distribution, if that is a SciPy family applied to expressions of the graph.
    """

    variables: Sequence[Variable]
    replaces: Sequence[Variable]
    terms: Sequence[Variable] = ()
    explanation: str
    prior: ElementwisePrior | None = None

    @classmethod
    @abstractmethod
    def find_candidates(
        cls, model_graph: ModelGraph, excluded: Collection[Variable], is_greedy: bool
    ) -> list[Variable]:
        """The free variables outside `excluded` that it may eliminate, in the order of drawing.

        Unless `is_greedy`, omit those that a `Conditional` usually covers at a lower cost.
        """

    @classmethod
    @abstractmethod
    def build(
        cls, parameterized: ParameterizedGraph, rv: Variable, drawn_later: Collection[Variable]
    ) -> Self | None:
        """The conditional of the candidate `rv`, or None if its structure does not match.

        `drawn_later` holds the candidates of the later registry entries.
        """

    @abstractmethod
    def draw(
        self, values: LeafValues, n: int, rng: np.random.Generator, tail_inflation: float
    ) -> LeafValues:
        """Draws of its leaves, given `values` of the earlier ones."""

    @abstractmethod
    def compute_log_density(self, values: LeafValues) -> Array:
        """The normalized log density of its leaves given the others, shaped (n,)."""

    def build_constraints(self, algebra: Algebra) -> list[Variable]:
        """Terms that are 0 where its parameters are valid, and -inf elsewhere."""
        return []

    def find_marginal(self, variable: Variable) -> Marginal | None:
        """The marginal of an expression in its variables, if that has a closed form."""
        return None


def draw_inflated(
    marginal: Marginal, shape: tuple[int, ...], rng: np.random.Generator, tail_inflation: float
) -> Array:
    """Independent draws from `marginal`, with their normal scores times `tail_inflation`."""
    if tail_inflation == 1 and isinstance(marginal, Standard):
        return marginal.family.rvs(*marginal.args, **marginal.kwargs, size=shape, random_state=rng)
    probabilities = scipy.special.ndtr(tail_inflation * rng.standard_normal(shape))
    return marginal.quantile(probabilities.clip(MIN_TAIL_PROBABILITY, 1 - MIN_TAIL_PROBABILITY))
