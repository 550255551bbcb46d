"""The marginal of any expression in a model, by the most accurate strategy for each element."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.joint import JointPosterior
from truepost.derive.marginals.closed_form import ClosedFormStrategies
from truepost.derive.marginals.clusters import ClusterSampler
from truepost.derive.marginals.groups import find_group_elements
from truepost.derive.marginals.indicators import IndicatorStrategies
from truepost.derive.marginals.logarithms import LogarithmStrategies
from truepost.derive.marginals.numerical import NumericalStrategies
from truepost.derive.symbolic.linear_combination import UnsupportedExpression
from truepost.distributions.base import Marginal
from truepost.distributions.composite import ConcatenatedMarginal, Pieces


class MarginalFinder:
    """Finds and caches marginals.

    A strategy takes a variable and the flat indices of the elements that have no marginal yet. It
    yields the marginals of as many as it can, each with its positions in those indices.
    """

    def __init__(self, joint: JointPosterior) -> None:
        self._joint = joint
        self._cache: dict[Variable, Marginal] = {}
        closed_form = ClosedFormStrategies(joint, self.find_marginal)
        logarithms = LogarithmStrategies(joint, self.find_marginal)
        numerical = NumericalStrategies(joint, self.find_marginal)
        clusters = ClusterSampler(joint, numerical)
        self._samplers = (clusters.sample_expression, numerical.sample_expression)
        self._strategies = (
            closed_form.find_constants,
            closed_form.find_constant_priors,
            closed_form.find_scaled_elements,
            closed_form.find_normal_expressions,
            closed_form.find_matrix_entries,
            logarithms.find_logarithms,
            logarithms.find_odds,
            IndicatorStrategies(joint, self.find_marginal).find_probabilities,
            numerical.find_prior_mixtures,
            numerical.find_link_transforms,
            numerical.find_monotone_transforms,
            numerical.integrate_expression,
            partial(find_group_elements, joint, self._sample_elements),
            clusters.sample_expression,
            numerical.sample_expression,
        )

    def find_marginal(self, variable: Variable) -> Marginal:
        if variable not in self._cache:
            with np.errstate(all="ignore"):
                marginal = self._joint.find_variable_marginal(variable)
                self._cache[variable] = marginal or self._find_all_elements(variable)
        return self._cache[variable]

    def _sample_elements(self, variable: Variable, indices: Array) -> Pieces:
        with np.errstate(all="ignore"):
            marginal = _apply_strategies(self._samplers, variable, indices)
        yield np.arange(len(indices)), marginal

    def _find_all_elements(self, variable: Variable) -> Marginal:
        base_value = self._joint.parameterized.graph.base_values[variable]
        indices = np.arange(base_value.size).reshape(base_value.shape)
        return _apply_strategies(self._strategies, variable, indices)


def _apply_strategies(
    strategies: Iterable[Callable[[Variable, Array], Pieces]], variable: Variable, indices: Array
) -> Marginal:
    """The marginal of the elements at the flat `indices`, with the shape of `indices`."""
    is_pending, segments = np.ones(indices.size, bool), []
    for strategy in strategies:
        if len(pending := np.flatnonzero(is_pending)):
            with suppress(UnsupportedExpression):
                for subset, marginal in strategy(variable, indices.ravel()[pending]):
                    segments.append((pending[subset], marginal))
                    is_pending[pending[subset]] = False
    return ConcatenatedMarginal(indices.shape, segments)
