"""Moments of an expression that is known through draws, corrected by its structure.

Draws alone can neither estimate a moment with a heavy tail nor establish that it is infinite.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.marginals.moment_orders import MomentOrders
from truepost.derive.marginals.poles import TailProbes
from truepost.derive.marginals.products import ProductMoments
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.linear_combination import LinearCombination, UnsupportedExpression
from truepost.distributions.base import Marginal, MomentFunction
from truepost.distributions.composite import AffineMarginal, IndexedMarginal
from truepost.distributions.empirical import Empirical, mark_divergent

# Each term may need its own quadrature, so longer sums are left to the draws.
_MAX_TERMS = 500
# The real-valued ops that are constant on a region. Comparisons are recognized by their dtype.
_PIECEWISE_OPS = {
    *["Maximum", "Minimum", "ReduceMaximum", "ReduceMinimum", "Clip", "Sign"],
    *["Floor", "Ceil", "Trunc", "IntDiv", "RoundHalfToEven", "RoundHalfAwayFromZero"],
}
_UNDERFLOWING_OPS = ("Exp", "Sigmoid", "Softplus", "Erfc", "Softmax")
# The largest relative standard error of the mean of a rare event, which takes 400 occurrences. A
# smooth function has no sharp event, so its limit only excludes a sum of under 25 draws.
_MAX_EVENT_ERROR, _MAX_SMOOTH_ERROR = 0.05, 0.2
# An estimate this close to the sample mean is that mean.
_SAME_MEAN_TOLERANCE = 1e-9


class SampledMoments(ProductMoments):
    def compute_moments(
        self, variable: Variable, indices: Array, sample: Empirical
    ) -> tuple[Array, Array]:
        """The mean and sd of the elements at `indices`, masked where they are unknown."""
        sums = np.ma.masked_all((2, len(indices)))
        has_variance = np.zeros(len(indices), bool)
        with suppress(UnsupportedExpression):
            rows = self.select_rows(variable, indices)
            for row in range(rows.size) if rows.size * rows.term_count <= _MAX_TERMS else ():
                with suppress(UnsupportedExpression):
                    mean, sd, has_variance[row] = self._sum_terms(variable, rows.take(np.r_[row]))
                    sums[0, row], sums[1, row] = mean, sd
        is_missing = np.ma.getmaskarray(sums)
        if not is_missing.any():
            return sums[0], sums[1]

        def estimate_moments() -> tuple[Array, Array]:
            mean, sd = sample.estimate_moments(has_variance)
            order = np.where(has_variance, np.inf, self._estimate_element_order(variable))
            if (order <= 2).any():
                order[self._probes.find_bounded(variable, indices, sample)] = np.inf
            return np.ma.masked_where(order <= 1, mean), np.ma.masked_where(order <= 2, sd)

        estimate = partial(self.correct_moments, variable, indices, sample, estimate_moments)
        if self._orders.match_exponent(variable) is not None:
            estimate = partial(self.correct_exponentials, variable, indices, sample, estimate)
        else:
            estimate = partial(self._mask_ray_divergences, variable, indices, estimate)
        mean, sd = estimate()
        return np.ma.where(is_missing[0], mean, sums[0]), np.ma.where(is_missing[1], sd, sums[1])

    def correct_moments(
        self, variable: Variable, indices: Array, sample: Empirical, estimate: MomentFunction
    ) -> tuple[Array, Array]:
        """The result of `estimate`, corrected for rare events and poles, or a closed form."""
        with suppress(UnsupportedExpression):
            return self._multiply_factors(variable, indices)
        mean, sd = (np.ma.ravel(x) for x in estimate())
        is_imprecise = self._find_imprecise(variable, indices, sample, mean)
        mean, sd = map(np.ma.masked_where, is_imprecise, (mean, sd), strict=True)
        is_divergent = ~np.isfinite(np.ma.filled(sd, 0))
        if is_divergent.any() and self._orders.estimate_order(variable) == np.inf:
            # To a tail fit, a function that is rarely large resembles a pole.
            mean, sd = (np.ma.masked_where(is_divergent, x) for x in (mean, sd))
        poles = self._probes.find_poles(variable, indices)
        # A tail fit also overestimates the order of a weak pole.
        mean, sd = (
            np.ma.masked_where(poles.is_undecided | poles.is_weak & ~np.isfinite(x), x)
            for x in (mean, sd)
        )
        mean, sd = _mask_finite(self._probes.find_touching_poles(variable, indices), mean, sd)
        # A tail may already diverge, in the direction opposite to that of a pole.
        known_mean = np.ma.filled(mean, 0)
        return mark_divergent(
            mean,
            sd,
            poles.diverges_up | ~(known_mean < np.inf),
            poles.diverges_down | ~(known_mean > -np.inf),
            poles.has_infinite_variance,
        )

    def correct_exponentials(
        self, variable: Variable, indices: Array, marginal: Marginal, estimate: MomentFunction
    ) -> tuple[Array, Array]:
        """The result of `estimate`, corrected where an exponential outgrows a scale's tail."""
        mean, sd = self._mask_ray_divergences(variable, indices, estimate)
        is_infinite, may_diverge = np.zeros((2, 2, len(indices)), bool)
        if (exponent := self._orders.match_exponent(variable)) is not None:
            is_infinite, may_diverge = self._orders.classify_powers(exponent, 1)[:, :2, indices]
        elif self._orders.has_divergent_exponential(variable):
            may_diverge[:] = self._orders.estimate_order(variable) <= np.array([[1], [2]])
            if may_diverge.any() and isinstance(marginal, Empirical):
                may_diverge[:, self._probes.find_bounded(variable, indices, marginal)] = False
        mean, sd = _mask_finite(may_diverge, mean, sd)
        return mark_divergent(mean, sd, is_infinite[0], np.zeros(1, bool), is_infinite[1])

    def _mask_ray_divergences(
        self, variable: Variable, indices: Array, estimate: MomentFunction
    ) -> tuple[Array, Array]:
        """The result of `estimate`, masked where an exponential outgrows an element's own tail."""
        mean, sd = (np.ma.ravel(x) for x in estimate())
        may_diverge = self._probes.find_ray_divergences(variable, indices, mean.data, sd.data)
        return _mask_finite(may_diverge, mean, sd)

    def _estimate_element_order(self, variable: Variable) -> float:
        """The order of an expression, except for what `correct_exponentials` finds by element."""
        if (exponent := self._orders.match_exponent(variable)) is not None:
            return self._orders.estimate_unmixed_order(exponent)
        return self._orders.estimate_order(variable)

    def _multiply_factors(self, variable: Variable, indices: Array) -> tuple[Array, Array]:
        rows = linear.fold_squares(self.basis, self.take_product_log(variable).take(indices))
        if rows.size * rows.term_count > _MAX_TERMS:
            raise UnsupportedExpression
        moments = [
            self.compute_product_moments(rows.take(np.r_[i]).merge_terms(), self._component_labels)
            for i in range(rows.size)
        ]
        mean, sd = np.transpose(moments)
        return mean, sd

    @cached_property
    def _probes(self) -> TailProbes:
        return TailProbes(self.joint)

    @cached_property
    def _orders(self) -> MomentOrders:
        return MomentOrders(self.joint, self.find_marginal)

    def _find_imprecise(
        self, variable: Variable, indices: Array, sample: Empirical, mean: Array
    ) -> Array:
        """Whether the estimated mean and sd rest on too few draws, shaped (2, element)."""
        has_jump = np.full(len(indices), self.has_step_function(variable))
        jump_size = np.zeros(len(indices))
        with suppress(UnsupportedExpression):
            rows = self.algebra.to_combination(variable).take(indices)
            has_jump &= ~linear.has_property(self.basis, rows, "is_analytic")
            terms = self.basis.properties[rows.basis_id]
            is_indicator = ~terms["is_analytic"] & (terms["low"] == 0) & (terms["high"] == 1)
            jump_size = has_jump * np.abs(rows.weight * is_indicator).max(axis=-1)
        # Quadrature falls back on the sample where its nodes do not resolve a smooth function.
        is_sampled = np.isclose(mean, sample.weights @ sample.values, _SAME_MEAN_TOLERANCE, 0)
        may_underflow = self._has_op(variable, _UNDERFLOWING_OPS) & ~sample.values.any(axis=0)
        is_checked = has_jump | may_underflow | is_sampled & (np.ptp(sample.values, axis=0) > 0)
        max_error = np.where(has_jump, _MAX_EVENT_ERROR, _MAX_SMOOTH_ERROR)
        return np.ma.filled(is_checked, False) & sample.find_imprecise_moments(max_error, jump_size)

    def has_step_function(self, variable: Variable) -> bool:
        """Whether the expression may be constant on a region, and different outside it."""
        leaves = self.graph.leaves[variable]
        outputs = [
            x for step in self.graph.plan_steps([variable], leaves) for x in step.node.outputs
        ]
        return self._has_op(variable, _PIECEWISE_OPS) or any(
            np.dtype(getattr(x, "dtype", float)).kind in "biu" for x in (*leaves, *outputs)
        )

    def _has_op(self, variable: Variable, names: Collection[str]) -> bool:
        steps = self.graph.plan_steps([variable], self.graph.leaves[variable])
        return any(step.name in names for step in steps)

    def _sum_terms(
        self, variable: Variable, combination: LinearCombination
    ) -> tuple[Array, Array, bool]:
        """The mean and sd of a one-row sum, and whether its variance is known to be finite."""
        groups = self.group_terms(combination)
        marginals = [self._find_term(variable, *group) for group in groups]
        means, sds = (
            np.ma.concatenate([marginal.get_moment(name) for marginal in marginals])
            for name in ("mean", "sd")
        )
        labels = [
            np.unique(self._component_labels[list(self.basis.get_dependencies(basis_ids[0]))])
            for _, basis_ids in groups
        ]
        pooled = np.concatenate(labels)
        is_independent = pooled.min() >= 0 and len(np.unique(pooled)) == len(pooled)
        mean, sd = combination.get_offset().item() + means.data.sum(), np.hypot.reduce(sds.data)
        # The infinite moments of two dependent terms may cancel.
        infinite_means, infinite_sds = (np.sum(~np.isfinite(x.data)) for x in (means, sds))
        is_mean_known = not np.ma.is_masked(means) and (
            is_independent or infinite_means < 2 or np.isinf(mean)
        )
        is_sd_known = not np.ma.is_masked(sds) and (is_independent or infinite_sds == 1)
        if is_mean_known and not np.isfinite(mean):
            return mean, np.abs(mean), False
        return (
            np.ma.array(mean, mask=not is_mean_known),
            np.ma.array(sd, mask=not is_sd_known),
            not np.ma.is_masked(sds) and not infinite_sds,
        )

    def _find_term(self, variable: Variable, weights: Array, basis_ids: Array) -> Marginal:
        """The marginal, shaped (1,), of a weighted sum of terms with the same dependencies."""
        combination = LinearCombination.from_arrays((1,), weights[None], basis_ids[None])
        for _, marginal in self.convert_combination(combination):
            return marginal
        source_index = self.basis.properties["source"][basis_ids[0]]
        if len(basis_ids) > 1 or source_index < 0:
            raise UnsupportedExpression
        source = self.basis.sources[source_index]
        is_value = source.variable is not None and source.squared is None
        if not is_value or source.variable is variable or source.size > _MAX_TERMS:
            raise UnsupportedExpression
        marginal = IndexedMarginal(self.find_marginal(source.variable), basis_ids - source.start)
        return AffineMarginal(marginal, np.zeros(1), weights)

    @cached_property
    def _component_labels(self) -> Array:
        """A label for each element. Elements are independent if their labels differ and are ≥ 0."""
        labels = np.arange(len(self.algebra.variable_of))
        for solver in self.joint.solvers:
            if not solver.is_factorized:
                labels[solver.elements] = solver.elements[0]
            for conditional in solver.conditionals if solver.is_factorized else ():
                labels[conditional.elements] = conditional.label_components()
        for x in self.joint.conditionals:
            if not x.prior or x.prior.find_constant_marginal(np.zeros(1, int)) is None:
                for rv in x.variables:
                    labels[self.algebra.elements[self.joint.parameterized.latents[rv]]] = -1
        return labels


def _mask_finite(
    is_masked: Array, mean: Array, sd: Array
) -> tuple[np.ma.MaskedArray, np.ma.MaskedArray]:
    """Mask the finite moments where `is_masked`, shaped (2, element)."""
    mean, sd = (
        np.ma.masked_where(row & np.isfinite(np.ma.getdata(moment)), moment)
        for row, moment in zip(is_masked, (mean, sd), strict=True)
    )
    return mean, sd
