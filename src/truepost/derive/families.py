"""The conjugate families. An entry covers every prior and likelihood whose product has its form."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from truepost.core.types import Array
from truepost.distributions.base import Marginal, Standard
from truepost.distributions.generalized_gamma import PowerGamma


@dataclass(frozen=True)
class Kernel:
    """The density (x - low)^a (high - x)^b exp(c x^power), for x between low and high.

    Where `low` is above zero, there may also be a factor x^d. The exponents are shaped
    (point, element), and the bounds (element,).
    """

    a: Array
    b: Array
    c: Array
    d: Array
    power: float
    low: Array
    high: Array


@dataclass(frozen=True)
class Family:
    """A distribution whose unnormalized density is a `Kernel`.

    Attributes:
        name: Its name in `explain()`.
        uses: The exponents that may differ from zero, such as "ab".
        fits: Whether it accepts the arguments (low, high, power).
        is_proper: Where the kernel has a finite integral.
        log_mass: The log of that integral.
        law: The normalized distribution.
    """

    name: str
    uses: str
    fits: Callable[[float, float, float], bool]
    is_proper: Callable[[Kernel], Array]
    log_mass: Callable[[Kernel], Array]
    law: Callable[[Kernel], Marginal]


def _compute_gamma_shape(k: Kernel) -> Array:
    return (k.a + 1) / k.power


FAMILIES = [
    Family(
        "beta",
        uses="ab",
        fits=lambda low, high, power: -np.inf < low < high < np.inf,
        is_proper=lambda k: (k.a > -1) & (k.b > -1),
        log_mass=lambda k: (
            special.betaln(k.a + 1, k.b + 1) + (k.a + k.b + 1) * np.log(k.high - k.low)
        ),
        law=lambda k: Standard(stats.beta, k.a + 1, k.b + 1, loc=k.low, scale=k.high - k.low),
    ),
    # With a power of -1 this is the inverse-gamma, and with -2 that of its square root.
    Family(
        "gamma",
        uses="ac",
        fits=lambda low, high, power: low == 0 and high == np.inf,
        is_proper=lambda k: (_compute_gamma_shape(k) > 0) & (k.c < 0),
        log_mass=lambda k: (
            special.gammaln(_compute_gamma_shape(k))
            - _compute_gamma_shape(k) * np.log(-k.c)
            - np.log(abs(k.power))
        ),
        law=lambda k: PowerGamma(_compute_gamma_shape(k), -k.c, k.power),
    ),
    Family(
        "Pareto",
        uses="d",
        fits=lambda low, high, power: low > 0 and high == np.inf,
        is_proper=lambda k: k.d < -1,
        log_mass=lambda k: (k.d + 1) * np.log(k.low) - np.log(-k.d - 1),
        law=lambda k: Standard(stats.pareto, -k.d - 1, scale=k.low),
    ),
]
