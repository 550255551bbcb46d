"""The bijection between unconstrained values and values in an interval."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from truepost.core.types import Array


class IntervalBijector:
    """Maps the real line to [low, high], with one interval for each index of the last axis.

    A bounded interval uses the logistic function and a half-line uses exp, or softplus where
    `is_log_scale` marks a value that is already a logarithm.
    """

    def __init__(self, low: ArrayLike, high: ArrayLike, is_log_scale: ArrayLike = False) -> None:
        self.low, self.high = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float))
        has_low, has_high = np.isfinite(self.low), np.isfinite(self.high)
        self._is_bounded, self._is_half_line = has_low & has_high, has_low ^ has_high
        self._is_softplus = self._is_half_line & np.asarray(is_log_scale)
        self._bound = np.where(has_low, self.low, self.high)
        self._sign = np.where(has_low, 1.0, -1.0)
        self._width = np.where(self._is_bounded, self.high - self.low, 1.0)

    def __getitem__(self, index: int | Array) -> IntervalBijector:
        return IntervalBijector(self.low[index], self.high[index], self._is_softplus[index])

    def constrain(self, u: Array) -> Array:
        with np.errstate(all="ignore"):
            distance = np.exp(u)
            if self._is_softplus.any():
                distance = np.where(self._is_softplus, np.logaddexp(0, u), distance)
            x = np.where(self._is_half_line, self._bound + self._sign * distance, u)
            if not self._is_bounded.any():
                return x
            margin = self._width * special.expit(-np.abs(u))
            bounded = np.where(u < 0, self.low + margin, self.high - margin)
            return np.where(self._is_bounded, bounded, x)

    def unconstrain(self, x: Array) -> Array:
        """Infinite at and beyond a bound."""
        with np.errstate(all="ignore"):
            margin = np.maximum(self._sign * (x - self._bound), 0)
            inverse_softplus = margin + np.log(-np.expm1(-margin))
            distance = np.where(self._is_softplus, inverse_softplus, np.log(margin))
            logit = distance - np.log(np.maximum(self.high - x, 0))
            return np.where(self._is_bounded, logit, np.where(self._is_half_line, distance, x))

    def unconstrain_finite(self, x: Array) -> Array:
        """As `unconstrain`, with 0 in place of a value that is not finite."""
        return np.nan_to_num(self.unconstrain(x), posinf=0, neginf=0)

    def compute_log_jacobian(self, u: Array) -> Array:
        terms = np.where(self._is_half_line, u, 0.0)
        if self._is_softplus.any():
            terms = np.where(self._is_softplus, special.log_expit(u), terms)
        if self._is_bounded.any():
            logistic = np.log(self._width) - np.abs(u) - 2 * np.log1p(np.exp(-np.abs(u)))
            terms = np.where(self._is_bounded, logistic, terms)
        return terms
