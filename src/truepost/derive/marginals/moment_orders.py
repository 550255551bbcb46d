"""Propagate the power-law tails of the variables through an expression.

The order of an expression x is the supremum of the p for which E|x|^p is finite. A sample can
look light-tailed where the order is low, as for the exponential of a Student-t variable.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial

import numpy as np
from pytensor.graph.basic import Variable
from scipy import stats

from truepost.core.types import Array
from truepost.derive.joint import JointPosterior
from truepost.derive.marginals.closed_form import INDEXING_OPS, Strategies
from truepost.derive.marginals.exponential_tails import TESTED_POWERS, ExponentialTails
from truepost.derive.marginals.monotone import POWERS
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.linear_combination import UnsupportedExpression
from truepost.distributions.base import Marginal
from truepost.graph.exponentials import EXPONENTIAL_OPS, match_exponent

# These ops are bounded, or have all moments if their input has any.
_LIGHT_TAILED_OPS = {
    *["Sigmoid", "Tanh", "Erf", "Erfc", "Softmax", "Sin", "Cos", "ArcTan", "Sign"],
    *["Log", "Log2", "Log10", "Log1p"],
}
_PRODUCT_OPS = ("Mul", "Dot")
# The exponent of a density is measured between these multiples of its scale, or their inverses.
_TAIL_DISTANCES = np.array([1e6, 1e8])
# The measured exponent is lowered by this, so that an order of exactly 2 is not rounded above it.
_ORDER_TOLERANCE = 1e-3
# A steeper density has no power-law tail. A normal one measures over 1e12 and a gamma one 1e6.
_MAX_ORDER = 1e5
# An exponential of a light-tailed expression has all moments, but its own exponential has none.
_LOGNORMAL_ORDER = 1e9
# The values of its parents at which the tail of a conditional distribution is measured.
_PARENT_DRAWS = 100
# As for an interior pole, a boundary is ignored if the density there is below this, in log scale.
_MIN_LOG_DENSITY = np.log(1e-23)


class MomentOrders(Strategies):
    """Each order is the lowest over the elements of an array, assuming the worst dependence."""

    def __init__(
        self, joint: JointPosterior, find_marginal: Callable[[Variable], Marginal]
    ) -> None:
        super().__init__(joint, find_marginal)
        self._orders: dict[Variable, float] = {}
        self.classify_powers = cache(ExponentialTails(joint, find_marginal).classify_powers)
        self.match_exponent = cache(partial(match_exponent, self.graph))

    def has_divergent_exponential(self, variable: Variable) -> bool:
        """Whether a subexpression exp(x), or its reciprocal, may lack a tested moment."""
        steps = self.graph.plan_steps([variable], self.graph.leaves[variable])
        exponents = [
            x.inputs[0] if x.name in EXPONENTIAL_OPS else self.match_exponent(x.node.outputs[0])
            for x in steps
            if x.name in (*EXPONENTIAL_OPS, "Pow")
        ]
        return any(
            self.classify_powers(x, sign).any()
            for x in exponents
            if x is not None
            for sign in (1, -1)
        )

    def estimate_unmixed_order(self, exponent: Variable) -> float:
        """The order of exp(`exponent`), without the divergence that `classify_powers` detects."""
        if self._find_bounds(exponent)[1]:
            return np.inf
        self.estimate_order(exponent)
        return _exponentiate_order(self._get_order(exponent))

    def _estimate_exponential_order(self, exponent: Variable, sign: int) -> float:
        """The order of exp(`sign` × `exponent`)."""
        may_diverge = self.classify_powers(exponent, sign).any(axis=(0, 2))
        order = _exponentiate_order(self._get_order(exponent))
        return float(TESTED_POWERS[may_diverge].min(initial=order))

    def estimate_order(self, variable: Variable) -> float:
        """The order of an expression. That of a variable with data is left to its sample."""
        steps = self.graph.plan_steps([variable], self.graph.leaves[variable])
        for output in (x for step in steps for x in step.node.outputs if x not in self._orders):
            self._orders[output] = self._propagate_order(output)
        return self._orders[variable] if steps else self._estimate_prior_order(variable)

    def _get_order(self, variable: Variable) -> float:
        if variable not in self._orders:
            is_varying = bool(self.graph.leaves[variable])
            self._orders[variable] = self._measure_tail(variable) if is_varying else np.inf
        return self._orders[variable]

    def _propagate_order(self, variable: Variable) -> float:
        step, base_values = self.graph.steps[variable], self.graph.base_values
        is_boolean = getattr(variable, "dtype", None) == "bool"
        if step.name in _LIGHT_TAILED_OPS or is_boolean or all(self._find_bounds(variable)):
            return np.inf
        first, orders = step.inputs[0], [self._get_order(x) for x in step.inputs]
        if step.name in _PRODUCT_OPS:
            return _multiply_orders(orders)
        if step.name == "TrueDiv":
            return _multiply_orders([orders[0], self._estimate_inverse_order(step.inputs[1])])
        if step.name in EXPONENTIAL_OPS:
            is_bounded = step.name.startswith("Exp") and self._find_bounds(first)[1]
            return np.inf if is_bounded else self._estimate_exponential_order(first, 1)
        if step.name == "Pow" and self.graph.leaves[step.inputs[1]]:
            if (exponent := self.match_exponent(variable)) is not None:
                self.estimate_order(exponent)
                is_bounded = self._find_bounds(exponent)[1]
                return np.inf if is_bounded else self._estimate_exponential_order(exponent, 1)
            return min(orders[0], _exponentiate_order(orders[1]))
        if step.name in ("Pow", *POWERS):
            powers = np.asarray(POWERS.get(step.name) or base_values[step.inputs[1]], float)
            inverse_order = self._estimate_inverse_order(first) if powers.min() < 0 else np.inf
            return float(np.min(np.where(powers < 0, inverse_order, orders[0]) / np.abs(powers)))
        return min(orders)

    def _estimate_inverse_order(self, variable: Variable) -> float:
        """The order of 1/x, due to a boundary of x at 0. `TailProbes` finds the interior roots."""
        step = self.graph.steps.get(variable)
        if not self.graph.leaves[variable]:
            return np.inf
        if step is None or (step.name == "Sub" and not self.graph.leaves[step.inputs[0]]):
            return self._measure_boundary(variable)
        first = step.inputs[0]
        if step.name == "Mul":
            return _multiply_orders(map(self._estimate_inverse_order, step.inputs))
        if step.name == "TrueDiv":
            orders = self._estimate_inverse_order(first), self._get_order(step.inputs[1])
            return _multiply_orders(orders)
        if (exponent := self.match_exponent(variable)) is not None:
            self.estimate_order(exponent)
            return self._estimate_exponential_order(exponent, -1)
        if step.name in ("Sqr", "Sqrt", "DimShuffle", *INDEXING_OPS):
            return self._estimate_inverse_order(first) / POWERS.get(step.name, 1.0)
        return np.inf

    def _find_bounds(self, variable: Variable) -> tuple[bool, bool]:
        """Whether all elements are bounded below, and whether all are bounded above."""
        with suppress(UnsupportedExpression):
            if isinstance(self.graph.base_values[variable], np.ndarray):
                low, high = linear.compute_bounds(self.basis, self.algebra.to_combination(variable))
                return bool(np.isfinite(low).all()), bool(np.isfinite(high).all())
        return False, False

    def _measure_tail(self, leaf: Variable) -> float:
        if all(self._find_bounds(leaf)):
            return np.inf
        marginal = self.find_marginal(leaf)
        orders = [self._estimate_prior_order(leaf), _measure_order(marginal)]
        for order, name in enumerate(("mean", "sd"), 1):
            if not np.isfinite(marginal.get_moment(name).filled(np.nan)).all():
                orders.append(order)
        return min(orders)

    def _estimate_prior_order(self, leaf: Variable) -> float:
        """A variable that keeps its prior has the tails of that prior and of its parameters."""
        prior = self.joint.priors.get(leaf)
        parameters = [x for x in prior.parameters if self.graph.leaves[x]] if prior else []
        if prior is None or not parameters:
            return np.inf
        conditional = prior.condition_on(self.joint.draw(_PARENT_DRAWS, np.random.default_rng(0)))
        order = min(
            self.estimate_order(x) if x in self.graph.steps else self._get_order(x)
            for x in parameters
        )
        if getattr(conditional, "family", None) is stats.lognorm:
            return _exponentiate_order(order)
        return min(order, _measure_order(conditional))

    def _measure_boundary(self, variable: Variable) -> float:
        if not any(self._find_bounds(variable)):
            return np.inf
        marginal = self.find_marginal(variable)
        if marginal.has_atoms:
            return np.inf
        median = marginal.quantile(0.5)
        points = [median / distance for distance in _TAIL_DISTANCES]
        has_mass = marginal.log_density(points[0]) + np.log(np.abs(median)) > _MIN_LOG_DENSITY
        return _find_lowest_order(
            np.where(has_mass, 1 - _measure_exponent(marginal, points), np.inf)
        )


def _measure_order(marginal: Marginal) -> float:
    """The order that the far tails of an exact density imply."""
    if marginal.has_atoms:
        return np.inf
    center, scale = (marginal.get_moment(name).filled(np.nan) for name in ("mean", "sd"))
    if not np.isfinite(scale).all():
        center = marginal.quantile(0.25)
        scale = marginal.quantile(0.75) - center
    exponents = [
        _measure_exponent(marginal, [center + side * x * scale for x in _TAIL_DISTANCES])
        for side in (-1, 1)
    ]
    return _find_lowest_order(-np.array(exponents) - 1)


def _exponentiate_order(order: float) -> float:
    return _LOGNORMAL_ORDER if order == np.inf else 0.0


def _measure_exponent(marginal: Marginal, points: list[Array]) -> Array:
    """The slope of the log density against the log of `_TAIL_DISTANCES`."""
    near, far = map(marginal.log_density, points)
    return (far - near) / np.log(_TAIL_DISTANCES[1] / _TAIL_DISTANCES[0])


def _find_lowest_order(orders: Array) -> float:
    return float(np.min(np.where(orders < _MAX_ORDER, orders - _ORDER_TOLERANCE, np.inf)))


def _multiply_orders(orders: Iterable[float]) -> float:
    """The order of a product, by Hölder's inequality."""
    return float(1 / np.sum(1 / np.array(list(orders), float).clip(0)))
