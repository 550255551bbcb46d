"""The marginals that quadrature produces."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from truepost.core.types import Array
from truepost.distributions.base import ArrayFunction, LazyMoments, MomentFunction, map_columns
from truepost.distributions.mixture import FiniteMixture

# The central-difference step of the Jacobian, relative to the interquartile range and to |x|.
_STEP_PER_IQR, _STEP_PER_MAGNITUDE = 1e-5, 1e-10


class CdfTable(Protocol):
    """The CDFs of several 1-D integrals, as `PiecewiseCdf` tabulates them."""

    def evaluate(self, line_index: Array, x: Array, /) -> tuple[Array, Array]: ...
    def invert(self, line_index: Array, probability: Array, /) -> tuple[Array, ...]: ...
    def is_unbounded(self, line_index: Array, /) -> tuple[Array, Array]: ...


class TransformedMarginal(LazyMoments):
    """A monotone transform of tabulated variables. `line_index` maps elements to CDFs."""

    def __init__(
        self,
        table: CdfTable,
        line_index: Array,
        forward: ArrayFunction,
        inverse: ArrayFunction,
        find_moments: MomentFunction,
    ) -> None:
        self.table, self.line_index, self.shape = table, line_index, line_index.shape
        self.forward, self.inverse, self.find_moments = forward, inverse, find_moments

    @cached_property
    @np.errstate(all="ignore")
    def _quartiles(self) -> Array:
        probability = np.reshape([0.25, 0.75], (2, *[1] * self.line_index.ndim))
        return self.table.invert(*np.broadcast_arrays(self.line_index, probability))[0]

    @cached_property
    def _is_increasing(self) -> Array:
        return np.less_equal(*self.forward(self._quartiles))

    def _evaluate_table(self, x: ArrayLike) -> tuple[Array, Array, Array, Array]:
        x, line_index = np.broadcast_arrays(np.asarray(x, float), self.line_index)
        position = np.asarray(self.inverse(x))
        return x, position, *self.table.evaluate(line_index, position)

    @np.errstate(all="ignore")
    def cdf(self, x: ArrayLike) -> Array:
        x, position, cdf, _ = self._evaluate_table(x)
        # The inverse has no value outside the range of the map.
        outside = np.where(np.isnan(x), np.nan, x > self.forward(self._quartiles)[0])
        return np.where(np.isnan(position), outside, np.where(self._is_increasing, cdf, 1 - cdf))

    @np.errstate(all="ignore")
    def density(self, x: ArrayLike) -> Array:
        _, position, _, density = self._evaluate_table(x)
        step = _STEP_PER_IQR * np.ptp(self._quartiles, axis=0)
        step = step + _STEP_PER_MAGNITUDE * np.abs(position)
        above, below = position + step, position - step
        jacobian = np.abs(self.forward(above) - self.forward(below)) / (above - below)
        return np.where(np.isfinite(position) & (density > 0), density / jacobian, 0)

    @np.errstate(all="ignore")
    def quantile(self, q: ArrayLike) -> Array:
        q, line_index = np.broadcast_arrays(np.asarray(q, float), self.line_index)
        probability = np.where(self._is_increasing, q, 1 - q)
        position = self.table.invert(line_index, probability)[0]
        is_open_below, is_open_above = self.table.is_unbounded(line_index)
        position = np.where((probability == 0) & is_open_below, -np.inf, position)
        return self.forward(np.where((probability == 1) & is_open_above, np.inf, position))


class MixtureMarginal(LazyMoments):
    """A finite mixture that is built on first use, together with its effective sample size."""

    def __init__(
        self,
        shape: tuple[int, ...],
        discrete: bool,
        build_mixture: Callable[[], tuple[FiniteMixture, float]],
        find_moments: MomentFunction,
    ) -> None:
        self.shape, self.discrete = shape, discrete
        self.build_mixture, self.find_moments = build_mixture, find_moments

    @cached_property
    @np.errstate(all="ignore")
    def _mixture_and_size(self) -> tuple[FiniteMixture, float]:
        return self.build_mixture()

    @property
    def effective_size(self) -> float:  # type: ignore[override]
        return self._mixture_and_size[1]

    @np.errstate(all="ignore")
    def cdf(self, x: ArrayLike) -> Array:
        return map_columns(self._mixture_and_size[0].cdf, x, self.shape).clip(0, 1)

    @np.errstate(all="ignore")
    def density(self, x: ArrayLike) -> Array:
        mixture = self._mixture_and_size[0]
        return map_columns(lambda x: mixture.evaluate(x, "density"), x, self.shape)

    @np.errstate(all="ignore")
    def quantile(self, q: ArrayLike) -> Array:
        return map_columns(self._mixture_and_size[0].quantile, q, self.shape)
