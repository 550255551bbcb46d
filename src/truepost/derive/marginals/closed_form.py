"""The strategies for a marginal that add no error to that of the joint posterior."""

from collections.abc import Callable

import numpy as np
from pytensor.graph.basic import Variable

from truepost import analytic
from truepost.core.types import Array
from truepost.derive.joint import JointPosterior
from truepost.derive.solvers.base import match_elements
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.basis_functions import ONE
from truepost.derive.symbolic.linear_combination import LinearCombination
from truepost.distributions.base import Marginal
from truepost.distributions.composite import AffineMarginal, IndexedMarginal, Pieces
from truepost.distributions.generalized_gamma import PowerGamma
from truepost.graph import kernels

INDEXING_OPS = ("Subtensor", "AdvancedSubtensor", "ExtractDiag")


class Strategies:
    """A group of strategies. `find_marginal` gives the marginal of a subexpression."""

    def __init__(
        self, joint: JointPosterior, find_marginal: Callable[[Variable], Marginal]
    ) -> None:
        self.joint, self.find_marginal, self.algebra = joint, find_marginal, joint.algebra
        self.basis, self.graph = joint.algebra.basis, joint.parameterized.graph

    def select_rows(self, variable: Variable, indices: Array) -> LinearCombination:
        """The elements of `variable` at flat `indices`, with no squares and no like terms."""
        combination = self.algebra.to_combination(variable).take(indices)
        return linear.fold_squares(self.basis, combination).merge_terms()


class ClosedFormStrategies(Strategies):
    def find_constants(self, variable: Variable, indices: Array) -> Pieces:
        rows = self.algebra.to_combination(variable).take(indices)
        if len(subset := np.flatnonzero(~np.broadcast_to(rows.is_varying.any(-1), rows.shape))):
            yield subset, analytic.Empirical(rows.get_offset()[None, subset], effective_size=np.inf)

    def find_constant_priors(self, variable: Variable, indices: Array) -> Pieces:
        """A variable with no observed descendants and no latent parents."""
        prior = self.joint.priors.get(variable)
        if prior and (marginal := prior.find_constant_marginal(indices)):
            yield np.arange(len(indices)), marginal

    def find_scaled_elements(self, variable: Variable, indices: Array) -> Pieces:
        """offset + slope × x for one element x, or the same with a power of a gamma element."""
        rows = self.select_rows(variable, indices)
        is_varying = np.broadcast_to(rows.is_varying, (len(indices), rows.term_count))
        is_sole_term = is_varying & (is_varying.sum(-1, keepdims=True) == 1)
        slope, element = (
            np.where(is_sole_term, x, 0).sum(-1) for x in (rows.weight, rows.basis_id)
        )
        power, offset = np.ones(len(element)), rows.get_offset()
        if (is_derived := element >= len(self.algebra.variable_of)).any():
            powers = linear.map_distinct(self._match_power, element[is_derived])
            element[is_derived], power[is_derived] = powers.T
        is_identity = (slope == 1) & (offset == 0)
        is_match = (element != ONE) & (is_identity | self.basis.properties["is_analytic"][element])
        for exponent in np.unique(power[is_match]):
            selected = np.flatnonzero(is_match & (power == exponent))
            for positions, marginal in self._iterate_element_marginals(element[selected], variable):
                if isinstance(marginal, PowerGamma):
                    marginal = marginal.raise_to_power(exponent)
                elif exponent != 1:
                    continue
                subset = selected[positions]
                if not is_identity[subset].all():
                    marginal = AffineMarginal(marginal, offset[subset], slope[subset])
                yield subset, marginal

    def find_normal_expressions(self, variable: Variable, indices: Array) -> Pieces:
        """Expressions that are normal, given the integrated elements of one part."""
        rows = self.select_rows(variable, indices)
        elements = self.basis.get_elements(linear.find_dependencies(self.basis, rows))
        for solver in self.joint.solvers:
            for conditional in solver.conditionals:
                is_relevant = np.isin(elements, conditional.elements).any()
                normal = conditional.find_normal_expressions(rows) if is_relevant else None
                if normal and (marginal := solver.marginalize_normal(normal)):
                    yield normal.rows, marginal

    def find_matrix_entries(self, variable: Variable, indices: Array) -> Pieces:
        """Entries, at constant indices, of a matrix whose distribution has a closed form."""
        inputs = self.graph.match_inputs(variable, *INDEXING_OPS)
        is_constant_index = inputs and not any(self.graph.leaves[x] for x in inputs[1:])
        if is_constant_index and (marginal := self.joint.find_variable_marginal(inputs[0])):
            values = [self.graph.base_values[x] for x in inputs]
            sources = kernels.compute_source_indices(self.graph.steps[variable].node, values)[0]
            yield np.arange(len(indices)), IndexedMarginal(marginal, sources.ravel()[indices])

    def _match_power(self, basis_id: int) -> tuple[int, float]:
        first, *others = self.basis.get_factors(basis_id)
        return (ONE, 1.0) if others or first[0] >= len(self.algebra.variable_of) else first

    def _iterate_element_marginals(self, elements: Array, requester: Variable) -> Pieces:
        """The leaf `requester` is skipped, since its marginal is the one being built."""
        for solver in self.joint.solvers:
            yield from solver.iterate_marginals(elements)
        for rv in (rv for conditional in self.joint.conditionals for rv in conditional.variables):
            latent = self.joint.parameterized.latents[rv]
            subset, columns = match_elements(elements, self.algebra.elements[latent].ravel())
            if latent.leaf is not requester and len(subset):
                yield subset, IndexedMarginal(self.find_marginal(latent.leaf), columns)
