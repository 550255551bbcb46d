"""The `Marginal` interface, and its implementation for SciPy families."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from truepost.core.types import Array
from truepost.errors import UnknownMoment

type ArrayFunction = Callable[[Array], Array]
# Returns the mean and sd. Either may be a masked array, whose masked elements are unknown.
type MomentFunction = Callable[[], tuple[Array, Array]]


class Marginal(ABC):
    """The univariate distribution of each element of a variable.

    `x` and `q` broadcast against `shape` on their trailing axes. A moment that does not
    exist is inf or nan. One that cannot be computed raises `UnknownMoment`.
    """

    shape: tuple[int, ...]
    discrete: bool = False
    # The effective sample size of a Monte Carlo estimate; infinite otherwise.
    effective_size: float = np.inf

    @abstractmethod
    def mean(self) -> Array: ...

    @abstractmethod
    def sd(self) -> Array: ...

    @abstractmethod
    def cdf(self, x: ArrayLike) -> Array: ...

    @abstractmethod
    def quantile(self, q: ArrayLike) -> Array: ...

    @abstractmethod
    def density(self, x: ArrayLike) -> Array:
        """The density, or the probability mass if the distribution is discrete."""

    def get_moment(self, name: str) -> np.ma.MaskedArray:
        """The "mean" or the "sd", shaped `shape`, with the elements masked where it is unknown."""
        try:
            return np.ma.array(np.broadcast_to(getattr(self, name)(), self.shape))
        except UnknownMoment:
            return np.ma.masked_all(self.shape)

    def log_density(self, x: ArrayLike) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.density(x))

    @property
    def has_atoms(self) -> bool:
        """Whether there may be point masses, where `cdf_below` differs from `cdf`."""
        return self.discrete or type(self).cdf_below is not Marginal.cdf_below

    @property
    def has_ties(self) -> bool:
        """As `has_atoms`, but the distinct values of a continuous sample do not count."""
        return self.has_atoms

    def cdf_below(self, x: ArrayLike) -> Array:
        """P(X < x), the left limit of the CDF."""
        return self.cdf(x) - self.density(x) if self.discrete else self.cdf(x)

    def compute_cdf_bounds(self, low: Array, high: Array) -> tuple[Array, Array]:
        """P(X < low) and P(X ≤ high), for nearby values `low` ≤ `high`, each shaped (n, *shape)."""
        return self.cdf_below(low), self.cdf(high)


class MaskedMoments(Marginal):
    """A marginal whose mean or sd may be unknown for some elements."""

    @abstractmethod
    def get_moment(self, name: str) -> np.ma.MaskedArray: ...

    def mean(self) -> Array:
        return require_moment(self, "mean")

    def sd(self) -> Array:
        return require_moment(self, "sd")


class LazyMoments(MaskedMoments):
    """A marginal whose mean and sd are computed together, on first use."""

    find_moments: MomentFunction

    @cached_property
    @np.errstate(all="ignore")
    def _moments(self) -> tuple[Array, Array]:
        return self.find_moments()

    def get_moment(self, name: str) -> np.ma.MaskedArray:
        return np.ma.array(self._moments[name == "sd"]).reshape(self.shape)


def require_moment(marginal: Marginal, name: str, variable: str = "the variable") -> Array:
    """The "mean" or the "sd" of every element. Raises `UnknownMoment` if any is unknown."""
    moment = marginal.get_moment(name)
    if np.ma.is_masked(moment):
        raise UnknownMoment(
            f"The {name} of {variable} is unknown: it depends on a rare event, or on a tail that "
            "is too heavy to sample or lies outside the floating-point range. Use quantiles."
        )
    return np.array(moment.data)


class Standard(Marginal):
    """A SciPy family with array parameters: `Standard(scipy.stats.beta, a, b)`.

    The family is left unfrozen, since freezing one takes half a millisecond.
    """

    def __init__(self, family: Any, *args: ArrayLike, **kwargs: ArrayLike) -> None:
        self.family, self.args, self.kwargs = family, args, kwargs
        self.shape = np.broadcast_shapes(*map(np.shape, (*args, *kwargs.values())))
        self.discrete = isinstance(family, scipy.stats.rv_discrete)

    def mean(self) -> Array:
        return self._call_family("mean")

    def sd(self) -> Array:
        return self._call_family("std")

    def cdf(self, x: ArrayLike) -> Array:
        return self._call_family("cdf", x)

    def quantile(self, q: ArrayLike) -> Array:
        return self._call_family("ppf", q)

    def density(self, x: ArrayLike) -> Array:
        return self._call_family("pmf" if self.discrete else "pdf", x)

    def log_density(self, x: ArrayLike) -> Array:
        return self._call_family("logpmf" if self.discrete else "logpdf", x)

    def _call_family(self, method: str, *points: ArrayLike) -> Array:
        return getattr(self.family, method)(*points, *self.args, **self.kwargs)

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """Draws shaped (n, *shape), with independent elements."""
        size = (n, *self.shape)
        return self.family.rvs(*self.args, **self.kwargs, size=size, random_state=rng)


class MomentCarrier(Standard):
    """A normal distribution that only carries means and sds, which may be nan or zero."""

    def __init__(self, means: Array, sds: Array) -> None:
        super().__init__(scipy.stats.norm, means, sds)

    def mean(self) -> Array:
        return np.asarray(self.args[0])

    def sd(self) -> Array:
        return np.asarray(self.args[1])


def map_columns(function: ArrayFunction, x: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Broadcast `x` against `shape`, and apply a function of arrays shaped (n, element).

    The result has the broadcast shape, and is nan where `x` is nan.
    """
    x = np.broadcast_to(np.asarray(x, float), np.broadcast_shapes(np.shape(x), shape))
    if not x.size:
        return x
    # An axis of length 1 in `shape` indexes points, not elements.
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] != x.shape[axis]]
    points = np.moveaxis(x, axes, range(len(axes)))
    values = function(points.reshape(-1, math.prod(shape))).reshape(points.shape)
    return np.where(np.isnan(x), np.nan, np.moveaxis(values, range(len(axes)), axes))
