"""The generalized gamma distribution: a positive variable with a gamma-distributed power."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from truepost.core.types import Array
from truepost.distributions.base import Standard

# Above this shape, the variance at power -2 cancels and its asymptotic series is exact to rounding.
_MIN_SERIES_SHAPE = 200


class PowerGamma(Standard):
    """x^power ~ Gamma(count, rate), where `count` is the gamma's shape parameter."""

    def __init__(self, count: Array, rate: Array, power: float) -> None:
        self.count, self.rate, self.power = *np.broadcast_arrays(count, rate), power
        scale = self.rate ** (-1 / power)
        if abs(power) == 1:
            super().__init__(stats.gamma if power == 1 else stats.invgamma, self.count, scale=scale)
        else:
            super().__init__(stats.gengamma, self.count, power, scale=scale)

    def raise_to_power(self, power: float) -> PowerGamma:
        """The distribution of x^power."""
        return PowerGamma(self.count, self.rate, self.power / power)

    def mean(self) -> Array:
        return self._compute_raw_moment(1)

    @np.errstate(invalid="ignore", divide="ignore")
    def sd(self) -> Array:
        if abs(self.power) == 1:
            sd = super().sd()
        elif self.power == -2:
            excess = self.count - 1
            direct = 1 - excess / special.poch(self.count - 0.5, 0.5) ** 2
            series = -np.expm1(1 / (96 * np.maximum(excess, 1.0) ** 3) - 1 / (4 * excess.clip(1)))
            fraction = np.where(self.count > _MIN_SERIES_SHAPE, series, direct)
            sd = np.sqrt(self.rate / excess * fraction)
        else:
            sd = np.sqrt(self._compute_raw_moment(2) - self._compute_raw_moment(1) ** 2)
        return np.where(self.count + 2 / self.power > 0, sd, np.inf)

    def _compute_raw_moment(self, order: int) -> Array:
        # SciPy returns a finite value for a moment that does not exist.
        step = order / self.power
        moment = special.poch(self.count, step) / self.rate**step
        return np.where(self.count + step > 0, moment, np.inf)


class SquareRoot(PowerGamma):
    """The distribution of an sd whose square is InverseGamma(shape, scale)."""

    def __init__(self, shape: ArrayLike, scale: ArrayLike) -> None:
        super().__init__(np.asarray(shape, float), np.asarray(scale, float), -2)
