"""Closed forms for the log of a gamma variable, and for the logs, logit and odds of a beta one.

With a small shape parameter, much of the mass lies where the variable itself rounds to 0 or 1,
so these marginals cannot be computed from its values.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from scipy import stats

from truepost.core.types import Array
from truepost.derive.conditionals.base import Conditional
from truepost.derive.marginals.closed_form import Strategies
from truepost.derive.solvers.base import match_elements
from truepost.derive.symbolic import elementwise
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.basis_functions import ONE
from truepost.derive.symbolic.elementwise import as_combination
from truepost.derive.symbolic.linear_combination import LinearCombination, UnsupportedExpression
from truepost.distributions.base import Marginal, Standard
from truepost.distributions.composite import AffineMarginal, Pieces
from truepost.distributions.generalized_gamma import PowerGamma
from truepost.distributions.log_beta import log_beta, logit_beta

_LOG_BASES = {"Log2": 2.0, "Log10": 10.0}
type Conversion = Callable[[Marginal], Marginal]


def get_beta_parameters(marginal: Marginal) -> tuple[Array, Array]:
    if not (isinstance(marginal, Standard) and marginal.family is stats.beta):
        raise UnsupportedExpression
    a, b, loc, scale = _bind_beta_parameters(*marginal.args, **marginal.kwargs)
    if np.any(loc != 0) or np.any(scale != 1):
        raise UnsupportedExpression
    return a, b


def _bind_beta_parameters(
    a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1
) -> list[Array]:
    return list(np.broadcast_arrays(a, b, loc, scale))


def _convert_to_log(x: Marginal) -> Marginal:
    if isinstance(x, PowerGamma) and x.power > 0:
        return Standard(stats.loggamma, x.count, -np.log(x.rate) / x.power, 1 / x.power)
    return Standard(log_beta, *get_beta_parameters(x))


def _convert_to_negative_log(marginal: Marginal) -> Marginal:
    if not (isinstance(marginal, PowerGamma) and marginal.power < 0):
        raise UnsupportedExpression
    return _convert_to_log(marginal.raise_to_power(-1))


def _convert_to_log_complement(marginal: Marginal) -> Marginal:
    return Standard(log_beta, *get_beta_parameters(marginal)[::-1])


def _convert_to_logit(marginal: Marginal) -> Marginal:
    return Standard(logit_beta, *get_beta_parameters(marginal))


def _convert_to_odds(marginal: Marginal) -> Marginal:
    return Standard(stats.betaprime, *get_beta_parameters(marginal))


class LogarithmStrategies(Strategies):
    def find_logarithms(self, variable: Variable, indices: Array) -> Pieces:
        """Affine functions of log x, log(1 - x) or logit x, for one element x."""
        for name, base in _LOG_BASES.items():
            if argument := self.graph.match_inputs(variable, name):
                combination = self.algebra.to_combination(
                    self.graph.apply_function(pt.log, *argument)
                ).scale(1 / np.log(base))
                return self.convert_combination(combination.take(indices))
        return self.convert_combination(self.algebra.to_combination(variable).take(indices))

    def find_odds(self, variable: Variable, indices: Array) -> Pieces:
        """Positive multiples of x / (1 - x)."""
        operands = self.graph.match_inputs(variable, "TrueDiv")
        if operands and self.graph.match_inputs(operands[1], "Sub"):
            combination = self.algebra.to_combination(
                self.graph.apply_function(pt.log, variable)
            ).take(indices)
            element, offset, at_zero, at_one = self.split_terms(combination)
            rows = np.flatnonzero((element != ONE) & (at_zero == 1) & (at_one == -1))
            for subset, marginal in self._convert_elements(element[rows], _convert_to_odds):
                yield (
                    rows[subset],
                    AffineMarginal(marginal, np.zeros(len(subset)), np.exp(offset[rows[subset]])),
                )

    def convert_combination(self, combination: LinearCombination) -> Pieces:
        """The marginals of those rows of a flat combination that `find_logarithms` covers."""
        element, offset, at_zero, at_one = self.split_terms(combination)
        for convert, is_match, slope in (
            (_convert_to_log, at_one == 0, at_zero),
            (_convert_to_negative_log, at_one == 0, -at_zero),
            (_convert_to_log_complement, at_zero == 0, at_one),
            (_convert_to_logit, at_zero == -at_one, at_zero),
        ):
            rows = np.flatnonzero((element != ONE) & is_match & (slope != 0))
            for subset, marginal in self._convert_elements(element[rows], convert):
                yield (
                    rows[subset],
                    AffineMarginal(marginal, offset[rows[subset]], slope[rows[subset]]),
                )

    def split_terms(self, rows: LinearCombination) -> tuple[Array, Array, Array, Array]:
        """For each row c + a log x + b log(1 - x): x, c, a and b. In any other row, x is ONE."""

        def get_argument(basis_id: int) -> tuple[int, float]:
            argument, origin = self.basis.logs.get(basis_id, (ONE, np.nan))
            if argument < len(self.algebra.variable_of):
                return argument, origin
            # A divisor such as 1 - x is an opaque term, whose log may still be log(1 - x).
            source_index = self.basis.properties["source"][argument]
            source = self.basis.sources[source_index]
            if (
                source_index >= 0
                and origin == 0
                and source.squared is None
                and source.variable is not None
            ):
                value = self.algebra.to_combination(source.variable).take(
                    np.r_[argument - source.start]
                )
                with suppress(UnsupportedExpression):
                    log = as_combination(elementwise.take_log(self.basis, value)).merge_terms()
                    if (
                        log.term_count == 1
                        and log.weight.item() == 1
                        and log.basis_id.item() != basis_id
                    ):
                        return get_argument(log.basis_id.item())
            return ONE, np.nan

        rows = linear.fold_squares(self.basis, rows).merge_terms()
        weight, basis_id, is_varying = (
            np.broadcast_to(x, (rows.size, rows.term_count))
            for x in (*rows.arrays[:2], rows.is_varying)
        )
        argument, origin = np.moveaxis(linear.map_distinct(get_argument, basis_id), -1, 0)
        element = np.where(is_varying, argument, ONE).max(axis=1).astype(int)
        is_log = (argument == element[:, None]) & np.isin(origin, (0, 1))
        element[(is_varying & ~is_log).any(axis=1)] = ONE
        at_zero, at_one = (np.where(origin == end, weight, 0).sum(axis=1) for end in (0, 1))
        return element, np.broadcast_to(rows.get_offset(), rows.size), at_zero, at_one

    def _convert_elements(self, elements: Array, convert: Conversion) -> Pieces:
        for solver in self.joint.solvers if len(elements) else ():
            for conditional in (x for x in solver.conditionals if x.has_log_marginals):
                subset, columns = match_elements(elements, conditional.elements)
                build = partial(_convert_at, convert, conditional, columns)
                with suppress(UnsupportedExpression):
                    if len(subset) and (marginal := solver.build_mixture(build)):
                        yield subset, marginal
        for subset, prior in self.joint.iterate_constant_priors(elements):
            with suppress(UnsupportedExpression):
                yield subset, convert(prior)


def _convert_at(
    convert: Conversion, conditional: Conditional, columns: Array, points: Array
) -> Marginal:
    return convert(conditional.build_marginal(points, columns))
