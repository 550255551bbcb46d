"""Closed-form moments of products of powers of beta and gamma variables, such as an odds ratio."""

import numpy as np
from pytensor.graph.basic import Variable
from scipy import special

from truepost.core.types import Array
from truepost.derive.conditionals.base import EMPTY_POINT
from truepost.derive.marginals.logarithms import LogarithmStrategies, get_beta_parameters
from truepost.derive.marginals.monotone import POWERS
from truepost.derive.solvers.base import match_elements
from truepost.derive.symbolic import elementwise
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.basis_functions import ONE
from truepost.derive.symbolic.linear_combination import LinearCombination, UnsupportedExpression
from truepost.distributions.base import Marginal
from truepost.distributions.generalized_gamma import PowerGamma

_MOMENT_ORDERS = np.array([1.0, 2.0])
# Shape parameters above this lose the variance to cancellation between log-gamma functions.
_MAX_SHAPE = 1e4


class ProductMoments(LogarithmStrategies):
    def take_product_log(self, variable: Variable) -> LinearCombination:
        """The log of an expression, expanded over its factors."""
        step = self.graph.steps.get(variable) if self.graph.leaves[variable] else None
        match step and step.name, step.inputs if step else []:
            case "Exp", [exponent]:
                return self.algebra.to_combination(exponent)
            case "Mul", factors:
                return linear.add(*map(self.take_product_log, factors))
            case "TrueDiv", [numerator, divisor]:
                log_divisor = self.take_product_log(divisor)
                return linear.add(self.take_product_log(numerator), log_divisor.scale(-1.0))
            case name, [base] if name in POWERS:
                return self.take_product_log(base).scale(POWERS[name])
        value = self.algebra.to_combination(variable)
        return elementwise.as_combination(elementwise.take_log(self.basis, value))

    def compute_product_moments(self, log_row: LinearCombination, labels: Array) -> Array:
        """The mean and sd of exp(`log_row`), which has one row.

        Args:
            labels: For each element of the model, the label of its independent component.

        Raises:
            UnsupportedExpression: The factors are not independent betas and gammas.
        """
        log_moments, seen_labels = _MOMENT_ORDERS * log_row.get_offset().item(), set()
        for weights, basis_ids in self.group_terms(log_row):
            terms = LinearCombination.from_arrays((1,), weights[None], basis_ids[None])
            element, _, at_zero, at_one = (x.item() for x in self.split_terms(terms))
            if element == ONE or labels[element] in seen_labels:
                raise UnsupportedExpression
            seen_labels.add(labels[element])
            log_moments = log_moments + _compute_log_moments(
                self._get_closed_form(element), _MOMENT_ORDERS * at_zero, _MOMENT_ORDERS * at_one
            )
        if not seen_labels or np.isnan(log_moments).any():
            raise UnsupportedExpression
        mean = np.exp(log_moments[0])
        if log_moments[1] == np.inf:
            return np.array([mean, np.inf])
        return mean * np.sqrt([1, np.expm1(log_moments[1] - 2 * log_moments[0])])

    def group_terms(self, row: LinearCombination) -> list[tuple[Array, Array]]:
        """The weights and basis ids of the varying terms of one row, by set of dependencies."""
        weights, basis_ids = (x[row.is_varying] for x in np.broadcast_arrays(*row.arrays[:2]))
        set_ids = self.basis.properties["dependencies"][basis_ids]
        return [(weights[set_ids == i], basis_ids[set_ids == i]) for i in np.unique(set_ids)]

    def _get_closed_form(self, element: int) -> Marginal:
        elements = np.array([element])
        for solver in (x for x in self.joint.solvers if not len(x.integrated)):
            for conditional in (x for x in solver.conditionals if x.has_log_marginals):
                if len(columns := match_elements(elements, conditional.elements)[1]):
                    return conditional.build_marginal(EMPTY_POINT, columns)
        for _, prior in self.joint.iterate_constant_priors(elements):
            return prior
        raise UnsupportedExpression


def _compute_log_moments(x: Marginal, at_zero: Array, at_one: Array) -> Array:
    """log E[x^at_zero (1 - x)^at_one], which is inf where the expectation diverges."""
    if isinstance(x, PowerGamma) and not at_one.any():
        shapes, shifts = [x.count.item()], [at_zero / x.power]
        log_factor = -shifts[0] * np.log(x.rate.item())
    else:
        shapes, shifts = [p.item() for p in get_beta_parameters(x)], [at_zero, at_one]
        log_factor = special.gammaln(sum(shapes)) - special.gammaln(sum(shapes) + at_zero + at_one)
    if max(shapes) > _MAX_SHAPE:
        raise UnsupportedExpression
    shifted = np.array(shapes)[:, None] + shifts
    log_ratio = special.gammaln(shifted).sum(axis=0) - special.gammaln(shapes).sum()
    return np.where((shifted > 0).all(axis=0), log_ratio + log_factor, np.inf)
