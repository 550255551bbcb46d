"""Distributions on a finite range of integers."""

import numpy as np
from numpy.typing import ArrayLike

from truepost.core.types import Array
from truepost.distributions.base import Marginal


class FiniteDiscrete(Marginal):
    """Consecutive integers from `low`, with `probabilities` shaped (*shape, value)."""

    discrete = True

    def __init__(self, low: Array, probabilities: Array, effective_size: float = np.inf) -> None:
        self.effective_size = effective_size
        self.probabilities, self.shape = probabilities, probabilities.shape[:-1]
        self.values = low[..., None] + np.arange(probabilities.shape[-1])

    def mean(self) -> Array:
        return (self.probabilities * self.values).sum(-1)

    def sd(self) -> Array:
        return np.sqrt((self.probabilities * (self.values - self.mean()[..., None]) ** 2).sum(-1))

    def cdf(self, x: ArrayLike) -> Array:
        return (self.probabilities * (self.values <= np.asarray(x)[..., None])).sum(-1).clip(0, 1)

    def density(self, x: ArrayLike) -> Array:
        return (self.probabilities * (self.values == np.asarray(x)[..., None])).sum(-1)

    def quantile(self, q: ArrayLike) -> Array:
        cumulative = self.probabilities.cumsum(-1)
        target = np.maximum(q, np.finfo(float).tiny)[..., None] * cumulative[..., -1:]
        return self.values[..., 0] + (cumulative < target).sum(-1)
