"""Split a density into independent parts, and assign the elements of each to conditionals."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.derive.conditionals import CONDITIONALS
from truepost.derive.conditionals.base import Conditional, NumericalConditional, SymbolicDensity
from truepost.derive.messages import MessageFormatter
from truepost.derive.symbolic.algebra import Algebra
from truepost.derive.symbolic.basis_functions import ONE
from truepost.derive.symbolic.evaluation import BasisSums
from truepost.derive.symbolic.factor_graph import build_incidence, label_components
from truepost.derive.symbolic.log_density import Terms
from truepost.errors import NoExactPosterior

# The assignment of an element that no conditional covers. Entry i of the registry is i + 1.
INTEGRATED = 0
# The labels of the three parts that pool components, and the first label of any other part.
CLOSED_FORM_LABEL, BATCHED_LABEL, NUMERICAL_LABEL, FIRST_COMPONENT_LABEL = 1, 2, 3, 4
# Fewer independent scalars than this are integrated one at a time.
MIN_BATCH_SIZE = 3
# Each part takes its own mode search and quadrature.
MAX_PARTS = 1000
# Summing over this many states costs about as much as one more dimension of quadrature.
STATES_PER_DIMENSION = 300
# The joint states that quadrature can sum over, by the number of continuous elements.
MAX_QUADRATURE_STATES = (1e6, 3e4, 3e3, 600, 3, 1)
# Beyond those, this many states cost as much as one more dimension of importance sampling. The
# cap keeps the other costs above the rounding error of their sum.
STATES_PER_SAMPLED_DIMENSION, MAX_PENALIZED_STATES = 10, 1e8
# A numerical conditional takes ten times its typical work in a tail, where it has to locate its
# mass anew. Above this typical work, tail profiles would take most of the time.
MAX_PROFILED_WORK = 8500
# The cost, in dimensions, of an element that cannot be integrated as it is parameterized.
PROHIBITIVE_COST = 1e3


@dataclass
class Part:
    """Elements that are independent of all others.

    Attributes:
        integrated: The elements that a solver must integrate or sum over, sorted.
        conditionals: The distributions of the other elements, given those.
        terms: The terms that depend on integrated elements alone.
        is_batch: Whether the integrated elements are independent of each other.
        non_conjugate: For an integrated element, a basis function that a conditional rejected.
    """

    algebra: Algebra
    messages: MessageFormatter
    integrated: Array
    conditionals: list[Conditional]
    terms: Terms
    is_batch: bool
    non_conjugate: Mapping[int, int]

    @cached_property
    def remainder(self) -> BasisSums:
        """The sum of `terms`, as a function of the integrated elements."""
        basis_id, weight = self.terms.basis_id, self.terms.weight
        return BasisSums(self.algebra, self.integrated, 1, 0 * basis_id, basis_id, weight)

    @cached_property
    def size(self) -> int:
        """The approximate size of the largest array for one point."""
        return max([self.remainder.size, *[x.size for x in self.conditionals]])

    @property
    def work(self) -> int:
        """The approximate operation count for one point."""
        return self.remainder.work + sum(x.work for x in self.conditionals)

    @property
    def draw_work(self) -> float:
        """The approximate operation count for one draw."""
        return self.remainder.work + sum(x.draw_work for x in self.conditionals)

    @property
    def has_costly_tails(self) -> bool:
        """Whether a point far from the bulk is too slow to evaluate without need."""
        numerical = [x for x in self.conditionals if isinstance(x, NumericalConditional)]
        return sum(x.work for x in numerical) > MAX_PROFILED_WORK

    def compute_log_mass(self, points: Array) -> Array:
        """The log density with the conditionals integrated out, and its magnitude: (2, n)."""
        remainder = [x[0] for x in self.remainder.evaluate_with_magnitudes(points)]
        total = np.sum([remainder, *[x.compute_log_mass(points) for x in self.conditionals]], 0)
        total[0, remainder[0] == -np.inf] = -np.inf
        return total

    def build_error(self, reason: str) -> NoExactPosterior:
        """An error that says which elements have no closed form and why, then gives `reason`."""
        if not len(self.integrated):
            return NoExactPosterior(reason)
        names = self.messages.format_names(self.integrated)
        causes = self.messages.format_non_conjugate(self.integrated, self.non_conjugate)
        return NoExactPosterior(f"No closed form covers {names}: {causes}. {reason}")


class Partition:
    """The connected components of a density's factor graph, with the cheapest assignment of each.

    Attributes:
        component: For each element, the index of its component.
        assignment: For each element, the conditional that eliminates it, or `INTEGRATED`.
    """

    def __init__(self, density: SymbolicDensity) -> None:
        self.density, self.algebra, self.elements = density, density.algebra, density.elements
        basis, count = self.algebra.basis, len(self.algebra.variable_of)
        self._is_continuous = basis.properties["is_analytic"][:count]
        self._incidence, self._factor_of_term = build_incidence(self.algebra, density.terms)
        self._candidates = {i: x.find_candidates(density) for i, x in enumerate(CONDITIONALS, 1)}
        self.component = self._find_components()
        self.assignment = self._find_cheapest_assignment()

    @property
    def max_dimension(self) -> int:
        """The most elements of one component that have no closed form."""
        integrated = self.elements[
            (self.assignment == INTEGRATED)[self.elements] | self._is_numerical
        ]
        return int(np.bincount(self.component[integrated]).max(initial=0))

    @property
    def has_numerical_conditional(self) -> bool:
        return bool(self._is_numerical.any())

    @property
    def _is_numerical(self) -> Array:
        """Which of `elements` a `NumericalConditional` eliminates."""
        by_index = np.array([False, *[issubclass(x, NumericalConditional) for x in CONDITIONALS]])
        return by_index[self.assignment[self.elements]]

    def iterate_parts(self, messages: MessageFormatter) -> Iterator[Part]:
        """Yield the components. All closed forms are one part, and so are independent scalars."""
        labels = self._label_parts()
        if (part_count := len(np.unique(labels))) > MAX_PARTS:
            raise NoExactPosterior(
                f"The model needs {part_count:,} separate integrals. The limit is {MAX_PARTS:,}."
            )
        element_label = np.zeros(len(self.assignment), int)
        element_label[self.elements] = labels
        term_label, term_assignment = map(self._maximize_by_term, (element_label, self.assignment))
        non_conjugate: dict[int, int] = {}
        for candidates in reversed(self._candidates.values()):
            non_conjugate |= candidates.non_conjugate
        for label in np.unique(labels):
            elements, is_in_part = self.elements[labels == label], term_label == label
            assignment = self.assignment[elements]
            integrated = elements[assignment == INTEGRATED]
            conditionals: list[Conditional] = []
            for index, candidates in self._candidates.items():
                if index in assignment:
                    terms = self.density.terms.select(is_in_part & (term_assignment == index))
                    conditionals += candidates.build(
                        integrated, terms, elements[assignment == index]
                    )
            conditionals.sort(key=lambda conditional: conditional.draw_order)
            terms = self.density.terms.select(is_in_part & (term_assignment == INTEGRATED))
            is_batch = label == BATCHED_LABEL
            yield Part(
                self.algebra, messages, integrated, conditionals, terms, is_batch, non_conjugate
            )

    def _label_parts(self) -> Array:
        component = self.component[self.elements]
        dimension = np.bincount(component, self.assignment[self.elements] == INTEGRATED)[component]
        is_scalar = (dimension == 1) & (np.bincount(component)[component] == 1)
        is_scalar &= self._is_continuous[self.elements]
        labels = np.where(dimension == 0, CLOSED_FORM_LABEL, component + FIRST_COMPONENT_LABEL)
        # A numerical conditional would mark the closed forms beside it as approximate.
        labels = np.where((dimension == 0) & self._is_numerical, NUMERICAL_LABEL, labels)
        return np.where(is_scalar & (is_scalar.sum() >= MIN_BATCH_SIZE), BATCHED_LABEL, labels)

    def _maximize_by_term(self, values: Array) -> Array:
        """For each term, the maximum of `values` over the elements that it depends on."""
        maxima = np.zeros(self._incidence.shape[1], int)
        element, factor = self._incidence.nonzero()
        np.maximum.at(maxima, factor, values[element])
        return maxima[self._factor_of_term]

    def _find_components(self) -> Array:
        """Elements are connected by a common factor or a common simplex."""
        count, first = self._incidence.shape[0], self.algebra.simplex[:, 0]
        members = np.flatnonzero(first != ONE)
        simplexes = scipy.sparse.csr_array(
            (np.ones(len(members)), (members, first[members])), (count, count)
        )
        return label_components(scipy.sparse.hstack([self._incidence, simplexes], format="csr"))

    def _find_cheapest_assignment(self) -> Array:
        """In each component, the result of the first order of conditionals with the lowest cost."""
        states = self.algebra.count_states(np.arange(len(self.component)))
        dimensions = np.log(np.maximum(states, 1)) / np.log(STATES_PER_DIMENSION)
        dimensions = np.where(self._is_continuous, 1.0, np.minimum(dimensions, PROHIBITIVE_COST))
        dimensions[self.algebra.simplex[:, 1] > 0] = PROHIBITIVE_COST
        elimination_cost = np.array([0.0, *[x.cost for x in self._candidates.values()]])
        best, min_cost = np.zeros(len(states), int), np.bincount(self.component, dimensions)
        min_cost += self._penalize_sums(best, states)
        for order in self._list_orders():
            assignment = self._assign_greedily(order)
            costs = np.where(assignment == INTEGRATED, dimensions, elimination_cost[assignment])
            cost = np.bincount(self.component, costs) + self._penalize_sums(assignment, states)
            cost += self._compute_component_costs(assignment)
            best = np.where((cost < min_cost)[self.component], assignment, best)
            min_cost = np.minimum(cost, min_cost)
        return best

    def _penalize_sums(self, assignment: Array, states: Array) -> Array:
        """For each component, the further cost of a joint sum that is too large for quadrature."""
        is_integrated = assignment == INTEGRATED
        is_summed = is_integrated & ~self._is_continuous
        log_states = np.bincount(self.component, np.log(np.where(is_summed, states.clip(1), 1)))
        dimension = np.bincount(self.component, is_integrated & self._is_continuous).astype(int)
        limit = np.take(MAX_QUADRATURE_STATES, dimension, mode="clip")
        state_count = np.exp(log_states.clip(max=np.log(MAX_PENALIZED_STATES)))
        return np.where(state_count > limit, state_count / STATES_PER_SAMPLED_DIMENSION, 0)

    def _compute_component_costs(self, assignment: Array) -> Array:
        """The costs that depend on a component as a whole, in dimensions."""
        dimension = np.bincount(self.component, assignment == INTEGRATED)
        cost = np.zeros(len(dimension))
        for index, candidates in self._candidates.items():
            count = np.bincount(self.component, assignment == index)
            is_too_large = dimension > candidates.max_integrated
            cost += candidates.fixed_cost * (count > 0) + count * is_too_large
        return cost

    def _list_orders(self) -> list[tuple[int, ...]]:
        """The prefixes of the registry, and then each with its last entry moved to the front.

        A new last entry only adds orders, and their number is linear in the size of the registry.
        """
        indices = list(self._candidates)
        prefixes = [indices[:length] for length in range(2, len(indices) + 1)]
        orders = [*prefixes, *[[last, *others] for *others, last in prefixes]]
        nonempty = (tuple(i for i in order if self._candidates[i].elements) for order in orders)
        return list(dict.fromkeys(nonempty))

    def _assign_greedily(self, order: tuple[int, ...]) -> Array:
        """Take the largest variables first. A factor gets one element, or one joint conditional."""
        assignment, variable_of = np.zeros(len(self.component), int), self.algebra.variable_of
        starts, factors = self._incidence.indptr.tolist(), self._incidence.indices.tolist()
        claims: dict[Hashable, Hashable] = {}
        for index in order:
            candidates = self._candidates[index]
            for x in sorted(candidates.elements, key=lambda x: -variable_of[x].size):
                claimant = index if candidates.is_joint else (index, x)
                requested: dict[Hashable, Hashable] = dict.fromkeys(
                    factors[starts[x] : starts[x + 1]], claimant
                )
                requested |= dict.fromkeys(candidates.conflicts.get(x, ()), x)
                if all(claims.get(k, v) == v for k, v in requested.items()):
                    claims |= requested
                    assignment[x] = index
        return assignment
