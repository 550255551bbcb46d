"""Tensor-product rules for a density with about zero mean and unit covariance."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import hermite_e
from scipy import special

from truepost.core.types import Array

# By dimension, the nodes along each axis of the Gauss-Hermite rules, which come first.
HERMITE_SIZES = {1: (5, 7, 9, 13, 19, 31), 2: (4, 5, 7, 9, 13, 19, 29), 3: (4, 5, 7, 9, 13, 19)}
# By dimension, the nodes along each axis and the half-width in t of the trapezoid rules in
# z = sinh(t). Those resolve a steep edge, a second mode or a power-law tail.
SINH_SIZES = {
    1: ((33, 3.3), (65, 4.0), (129, 5.5), (257, 7.0), (513, 8.0), (1025, 9.0), (2049, 10.0)),
    2: ((57, 3.5), (113, 4.5), (161, 5.0)),
    3: ((33, 3.0), (45, 3.3)),
}
# Halving the step divides the error of the trapezoid rule by 4 at a kink, and by more elsewhere.
# The error is then at most this fraction of the difference between the two rules.
RICHARDSON_FACTOR = 1 / 3


@dataclass(frozen=True)
class Rule:
    """A quadrature rule for the Lebesgue measure, with an embedded error estimate.

    Attributes:
        nodes: Shaped (dimension, node).
        log_weights: Shaped (node,).
        null_rules: Shaped (any, node). They nearly annihilate the summands of a resolved density.
        power: The power of the null rules' values whose sum estimates the relative error.
    """

    nodes: Array
    log_weights: Array
    null_rules: Array
    power: int


def count_levels(dimension: int) -> int:
    return len(HERMITE_SIZES[dimension]) + len(SINH_SIZES[dimension])


@cache
def build_rule(dimension: int, level: int) -> Rule:
    """The rule at index `level`, in order of increasing size."""
    sizes = HERMITE_SIZES[dimension]
    if level < len(sizes):
        rule = _build_hermite_rule(sizes[level])
    else:
        rule = _build_sinh_rule(*SINH_SIZES[dimension][level - len(sizes)])
    indices = np.indices((len(rule.log_weights),) * dimension).reshape(dimension, -1)
    return Rule(
        rule.nodes[0][indices],
        rule.log_weights[indices].sum(axis=0),
        rule.null_rules[:, indices].reshape(-1, indices.shape[1]),
        rule.power,
    )


def _build_hermite_rule(size: int) -> Rule:
    """The error is the Hermite coefficient of degree 2 × size of the density over a normal one.

    Under geometric decay, that is below the squares of the two highest that the nodes determine.
    """
    nodes, weights = hermite_e.hermegauss(size)
    polynomials = hermite_e.hermevander(nodes, size - 1) / special.factorial(np.arange(size)) ** 0.5
    return Rule(nodes[None], np.log(weights) + nodes**2 / 2, polynomials.T[-2:], 2)


def _build_sinh_rule(size: int, half_width: float) -> Rule:
    """The null rules are the change from doubling the step, and the mass per unit t at each end."""
    t, step = np.linspace(-half_width, half_width, size, retstep=True)
    null_rules = np.zeros((3, size))
    null_rules[0] = RICHARDSON_FACTOR * (-1.0) ** np.arange(size)
    null_rules[1, 0] = null_rules[2, -1] = 1 / step
    return Rule(np.sinh(t)[None], np.log(step * np.cosh(t)), null_rules, 1)
