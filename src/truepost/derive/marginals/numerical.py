"""The strategies for a marginal that take a further quadrature, or draws."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from pytensor.graph.basic import Variable

from truepost import analytic
from truepost.core.types import Array
from truepost.derive.conditionals.base import LeafValues
from truepost.derive.marginals.closed_form import INDEXING_OPS
from truepost.derive.marginals.joint_quadrature import (
    JointQuadrature,
    QuadratureFinder,
    find_quantile_breakpoints,
    require_unit_mass,
)
from truepost.derive.marginals.moments import SampledMoments
from truepost.derive.marginals.monotone import MonotoneChain, decompose_monotone
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.evaluation import ExpressionFunction, iterate_chunks
from truepost.distributions.base import LazyMoments
from truepost.distributions.composite import IndexedMarginal, Pieces, adapt_to_flat_inputs
from truepost.distributions.empirical import Empirical
from truepost.errors import NoExactPosterior
from truepost.graph.kernels import broadcast_batch
from truepost.numerics.bijectors import IntervalBijector
from truepost.numerics.quadrature.integral import Integral

# The joint draws take at most 80 MB and a few seconds, within this range of their number.
MAX_SAMPLED_VALUES, MAX_SAMPLING_WORK = 10_000_000, 3e8
MIN_DRAWS, MAX_DRAWS = 4000, 400_000
# An expression with very many elements is evaluated on this few of them.
MIN_EXPRESSION_DRAWS = 2000
# More draws than this multiple of an importance sample's effective size add little information.
MAX_OVERSAMPLING = 5
# Under a target error, the draws add this fraction of its square to the squared error.
TARGET_VARIANCE_FRACTION = 0.5
# An expression with more elements, or more distinct sets of dependencies, is sampled.
MAX_INTEGRATED_ELEMENTS, MAX_QUADRATURES = 200, 32
# Infinite values are true overflow if finite ones reach this magnitude. Otherwise they misplace
# their mass in the CDF, which is tolerated up to the error of a sample.
MIN_OVERFLOW_MAGNITUDE, MAX_SATURATED_MASS = 1e150, 1e-3
# From quadrature nodes to the values of some expressions, each shaped (node, element).
type NodeFunction = Callable[[Array], list[Array]]


class NumericalStrategies(SampledMoments):
    def find_prior_mixtures(self, variable: Variable, indices: Array) -> Pieces:
        """A variable with no observed descendants is a mixture over its parents."""
        if prior := self.joint.priors.get(variable):
            for subset, integral, evaluate in self._group_elements(
                prior.parameters, prior.latent.shape, indices
            ):
                yield subset, integral.mixture(partial(lambda f, x: prior.build(*f(x)), evaluate))

    def find_link_transforms(self, variable: Variable, indices: Array) -> Pieces:
        """A monotone function of a beta variable, such as its probit, by way of its logit."""
        chain = decompose_monotone(self.graph, variable, is_logit_scale=True)
        is_link = chain.inner is not decompose_monotone(self.graph, variable).inner
        if is_link and len(indices) == self.graph.base_values[variable].size:
            closed_forms = self.find_logarithms(chain.inner, indices)
            if sum(len(subset) for subset, _ in closed_forms) == len(indices):
                bijector = IntervalBijector(np.full(len(indices), -np.inf), np.inf)
                with suppress(NoExactPosterior):
                    yield from self._transform_inner_marginal(chain, bijector, indices)

    def find_monotone_transforms(self, variable: Variable, indices: Array) -> Pieces:
        chain = decompose_monotone(self.graph, variable)
        inner = self.algebra.to_combination(chain.inner)
        if chain.inner is variable or len(indices) < inner.size:
            return
        bounds = linear.compute_bounds(self.basis, inner)
        bijector = IntervalBijector(*[np.broadcast_to(x, inner.shape).ravel() for x in bounds])
        elements = self.basis.get_elements(linear.find_dependencies(self.basis, inner))
        if (solver := self._quadratures.find_solver(elements)) is None:
            with suppress(NoExactPosterior):
                for subset, marginal in self._transform_inner_marginal(chain, bijector, indices):
                    assert isinstance(marginal, LazyMoments)
                    marginal.find_moments = partial(
                        self.correct_exponentials,
                        variable,
                        indices,
                        marginal,
                        marginal.find_moments,
                    )
                    yield subset, marginal
        elif inner.size * inner.term_count == 1 and inner.weight.item() == 1:
            element = inner.basis_id.item()
            if (
                element in solver.integrated
                and not inner.square.any()
                and chain.is_monotone_on(bijector)
            ):
                marginal = solver.transform_marginal(element, chain.forward, chain.inverse)
                yield indices, IndexedMarginal(marginal, indices)

    def integrate_expression(self, variable: Variable, indices: Array) -> Pieces:
        """Any function of a few scalars."""
        shape = self.graph.base_values[variable].shape
        if len(indices) <= MAX_INTEGRATED_ELEMENTS:
            for subset, integral, evaluate in self._group_elements([variable], shape, indices):
                marginal = integral.derived(partial(lambda f, x: f(x)[0], evaluate))
                if isinstance(marginal, Empirical) and marginal.effective_size < np.inf:
                    self._detect_saturation(variable, marginal)
                    for correct in (self.correct_moments, self.correct_exponentials):
                        marginal.find_moments = partial(
                            correct, variable, indices[subset], marginal, marginal.find_moments
                        )
                yield subset, marginal

    def sample_expression(self, variable: Variable, indices: Array) -> Pieces:
        needs_conditionals = not self._integrated_leaves.issuperset(self.graph.leaves[variable])
        draws = self._draws if needs_conditionals else self._integrated_draws
        limit = max(MIN_EXPRESSION_DRAWS, MAX_SAMPLED_VALUES // len(indices))
        n = min(len(next(iter(draws.values()))), limit)
        evaluate = self.graph.build_function([variable], draws)
        # Each element's draws are contiguous, for sorting and for sums that stay in the cache.
        values = np.empty((n, len(indices)), order="F")
        for chunk in iterate_chunks(n, self.graph.estimate_cost([variable], draws)[1]):
            [batch] = evaluate({leaf: x[:n][chunk] for leaf, x in draws.items()})
            values[chunk] = batch.reshape(len(batch), -1)[:, indices]
        effective_size = 1 / (1 / n + 1 / self.joint.effective_size)
        yield np.arange(len(indices)), self.build_sample(variable, indices, values, effective_size)

    def build_sample(
        self, variable: Variable, indices: Array, values: Array, effective_size: float
    ) -> Empirical:
        """The marginal of the elements at `indices`, from `values` shaped (n, element)."""
        sample = Empirical(values, effective_size=effective_size)
        self._detect_saturation(variable, sample)
        sample.find_moments = partial(self.compute_moments, variable, indices, sample)
        return sample

    def _detect_saturation(self, variable: Variable, sample: Empirical) -> None:
        """Disable the CDF if the expression is infinite where its argument rounds to a bound."""
        is_infinite = np.isinf(sample.values)
        if not is_infinite.any() or self.has_step_function(variable):
            return
        largest = np.abs(sample.values).max(axis=0, where=np.isfinite(sample.values), initial=0)
        mass = (sample.weights @ is_infinite)[(largest > 0) & (largest < MIN_OVERFLOW_MAGNITUDE)]
        if mass.max(initial=0) > MAX_SATURATED_MASS:
            sample.cdf_error = (
                f"{variable.name or 'An expression'} rounds to infinity with probability "
                f"{mass.max():.1g}, so its CDF cannot be computed."
            )

    @cached_property
    def _draws(self) -> LeafValues:
        return self.joint.draw(self._count_draws(), np.random.default_rng(0))

    @cached_property
    def _integrated_leaves(self) -> set[Variable]:
        """The variables of which no conditional eliminates any element."""
        integrated = np.hstack([np.zeros(0, int), *[x.integrated for x in self.joint.solvers]])
        elements = self.algebra.elements
        return {x.leaf for x, ids in elements.items() if np.isin(ids, integrated).all()}

    @cached_property
    def _integrated_draws(self) -> LeafValues:
        """Draws of those variables alone, which take no factorization."""
        count, rng = self._count_draws(), np.random.default_rng(0)
        flat = np.zeros((count, len(self.algebra.variable_of)), order="F")
        for solver in (x for x in self.joint.solvers if len(x.integrated)):
            flat[:, solver.integrated] = solver.draw_points(count, rng)
        return {
            x.leaf: flat[:, ids].astype(x.initial_value.dtype, copy=False)
            for x, ids in self.algebra.elements.items()
            if x.leaf in self._integrated_leaves
        }

    def _count_draws(self) -> int:
        work = 1 + sum(x.part.draw_work for x in self.joint.solvers if len(x.integrated))
        limit = min(
            MAX_SAMPLED_VALUES / len(self.algebra.variable_of),
            MAX_SAMPLING_WORK / work,
            MAX_OVERSAMPLING * self.joint.effective_size,
        )
        if self.joint.target_error:
            limit = min(limit, 1 / (TARGET_VARIANCE_FRACTION * self.joint.target_error**2))
        return int(np.clip(limit, MIN_DRAWS, MAX_DRAWS))

    @cached_property
    def _quadratures(self) -> QuadratureFinder:
        return QuadratureFinder(self.joint)

    def _transform_inner_marginal(
        self, chain: MonotoneChain, bijector: IntervalBijector, indices: Array
    ) -> Pieces:
        """Integrate the density of the inner expression, element by element."""
        combination = self.algebra.to_combination(chain.inner)
        indexed = self.graph.match_inputs(chain.inner, *INDEXING_OPS)[:1]
        is_matrix_entry = any(map(self.joint.find_variable_marginal, indexed))
        if not (
            is_matrix_entry or linear.has_property(self.basis, combination, "is_analytic").all()
        ):
            return
        inner = IndexedMarginal(self.find_marginal(chain.inner), indices)
        if inner.effective_size < np.inf or not np.all(combination.is_varying.any(-1)):
            return
        if is_matrix_entry:
            bijector = IntervalBijector(np.where(inner.cdf(0) == 0, 0, bijector.low), bijector.high)
        if not chain.is_monotone_on(bijector):
            return

        def compute_log_densities(u: Array) -> Array:
            return inner.log_density(bijector.constrain(u)) + bijector.compute_log_jacobian(u)

        start = bijector.unconstrain_finite(inner.quantile(0.5))
        breakpoints = find_quantile_breakpoints(inner, bijector)
        integrals = analytic.integrate_each(
            adapt_to_flat_inputs(compute_log_densities, start), start, landmarks=breakpoints
        )
        require_unit_mass(integrals.log_mass, integrals.error)
        marginal = integrals.marginal(
            lambda u: chain.forward(bijector.constrain(u)),
            lambda y: bijector.unconstrain(chain.inverse(y)),
        )
        yield indices, marginal

    def _group_elements(
        self, variables: Sequence[Variable], shape: tuple[int, ...], indices: Array
    ) -> Iterator[tuple[Array, Integral, NodeFunction]]:
        """Subsets of `indices` that depend on the same few scalars, with an integral over those."""
        combinations = map(self.algebra.to_combination, variables)
        sets = [
            np.broadcast_to(linear.find_dependencies(self.basis, x), shape) for x in combinations
        ]
        set_ids = self.basis.unite_sets(np.stack(sets, axis=-1)).ravel()[indices]
        common_solver = self._quadratures.find_solver(self.basis.get_elements(set_ids))
        groups, group = np.unique(0 * set_ids if common_solver else set_ids, return_inverse=True)
        for i in range(len(groups)) if len(groups) <= MAX_QUADRATURES else ():
            subset = np.flatnonzero(group == i)
            if quadrature := self._quadratures.find_quadrature(
                self.basis.get_elements(set_ids[subset])
            ):
                function = ExpressionFunction(self.algebra, variables, quadrature.elements)
                evaluate = partial(_evaluate_at_nodes, quadrature, function, shape, indices[subset])
                yield subset, quadrature.integral, evaluate


def _evaluate_at_nodes(
    quadrature: JointQuadrature,
    function: ExpressionFunction,
    shape: tuple[int, ...],
    indices: Array,
    nodes: Array,
) -> list[Array]:
    batches = [
        [
            broadcast_batch(x, shape).reshape(len(x), -1)[:, indices]
            for x in function(quadrature.constrain(nodes[chunk]))
        ]
        for chunk in iterate_chunks(len(nodes), function.size)
    ]
    return [np.concatenate(column) for column in zip(*batches, strict=True)]
