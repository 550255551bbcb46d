"""Marginals built from others by indexing, concatenation or an affine transform."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from truepost.core.grouping import rank_within
from truepost.core.types import Array
from truepost.distributions.base import Marginal, MaskedMoments, map_columns
from truepost.distributions.generalized_gamma import PowerGamma

# Pairs of indices into a flattened variable and the marginal of those elements.
type Pieces = Iterator[tuple[Array, Marginal]]


def adapt_to_flat_inputs(
    function: Callable[[Array], Array], fill_values: Array
) -> Callable[[Array, Array], Array]:
    """Adapt a function of arrays (n, element) to flat values and the element index of each.

    `fill_values`, shaped (element,), pads the elements that have fewer values than others.
    """

    def evaluate(x: Array, element: Array) -> Array:
        row = rank_within(element)
        table = np.tile(fill_values, (row.max(initial=0) + 1, 1))
        table[row, element] = x
        return function(table)[row, element]

    return evaluate


class CompositeMarginal(MaskedMoments):
    """A marginal that delegates every method to its `parts`."""

    parts: Sequence[Marginal]

    @property
    def effective_size(self) -> float:  # type: ignore[override]
        return min((part.effective_size for part in self.parts), default=np.inf)

    @property
    def has_atoms(self) -> bool:
        return any(part.has_atoms for part in self.parts)

    @property
    def has_ties(self) -> bool:
        return any(part.has_ties for part in self.parts)

    @abstractmethod
    def _evaluate_parts(self, method: str, x: Array) -> Array:
        """Evaluate the named method. `x` and the result are shaped (n, element)."""

    def cdf(self, x: ArrayLike) -> Array:
        return map_columns(partial(self._evaluate_parts, "cdf"), x, self.shape)

    def cdf_below(self, x: ArrayLike) -> Array:
        return map_columns(partial(self._evaluate_parts, "cdf_below"), x, self.shape)

    def quantile(self, q: ArrayLike) -> Array:
        return map_columns(partial(self._evaluate_parts, "quantile"), q, self.shape)

    def density(self, x: ArrayLike) -> Array:
        return map_columns(partial(self._evaluate_parts, "density"), x, self.shape)

    def log_density(self, x: ArrayLike) -> Array:
        return map_columns(partial(self._evaluate_parts, "log_density"), x, self.shape)


class IndexedMarginal(CompositeMarginal):
    """The elements of a marginal at flat `indices`, which may repeat."""

    def __init__(self, marginal: Marginal, indices: Array) -> None:
        self.parts, self.indices = [marginal], indices.ravel()
        self.shape, self.discrete = indices.shape, marginal.discrete
        self._rank = rank_within(self.indices)

    @staticmethod
    def select_first_row(marginal: Marginal) -> Marginal:
        """Convert a marginal shaped (1, m) to one shaped (m,)."""
        if isinstance(marginal, PowerGamma):
            return PowerGamma(marginal.count[0], marginal.rate[0], marginal.power)
        return IndexedMarginal(marginal, np.arange(marginal.shape[1]))

    def get_moment(self, name: str) -> np.ma.MaskedArray:
        return self.parts[0].get_moment(name).ravel()[self.indices].reshape(self.shape)

    def _evaluate_parts(self, method: str, x: Array) -> Array:
        part = self.parts[0]
        # Unselected elements get 0.5, which is valid both as a value and as a probability.
        table = np.full((len(x), self._rank.max(initial=0) + 1, int(np.prod(part.shape))), 0.5)
        table[:, self._rank, self.indices] = x
        result = getattr(part, method)(table.reshape(-1, *part.shape)).reshape(table.shape)
        return result[:, self._rank, self.indices]


class ConcatenatedMarginal(CompositeMarginal):
    """A marginal assembled from pairs of flat indices and the marginal of those elements."""

    def __init__(self, shape: tuple[int, ...], segments: Sequence[tuple[Array, Marginal]]) -> None:
        self.shape, self.segments, self.parts = shape, segments, [part for _, part in segments]
        self.discrete = all(part.discrete for part in self.parts)

    def get_moment(self, name: str) -> np.ma.MaskedArray:
        moment = np.ma.zeros(int(np.prod(self.shape)))
        for indices, part in self.segments:
            moment[indices] = part.get_moment(name)
        return moment.reshape(self.shape)

    def _evaluate_parts(self, method: str, x: Array) -> Array:
        result = np.empty(x.shape)
        for indices, part in self.segments:
            result[:, indices] = getattr(part, method)(x[:, indices])
        return result

    def compute_cdf_bounds(self, low: Array, high: Array) -> tuple[Array, Array]:
        if low.shape[1:] != self.shape:
            return super().compute_cdf_bounds(low, high)
        ends = low.reshape(len(low), -1), high.reshape(len(high), -1)
        bounds = np.empty((2, *ends[0].shape))
        for indices, part in self.segments:
            values = part.compute_cdf_bounds(ends[0][:, indices], ends[1][:, indices])
            bounds[0][:, indices], bounds[1][:, indices] = values
        bounds[np.isnan(ends)] = np.nan
        return bounds[0].reshape(low.shape), bounds[1].reshape(low.shape)


class Stacked(ConcatenatedMarginal):
    """Marginals of equal shape, stacked along a new first axis."""

    def __init__(self, parts: Sequence[Marginal]) -> None:
        shape = (len(parts), *parts[0].shape)
        indices = np.arange(np.prod(shape)).reshape(shape)
        super().__init__(shape, list(zip(indices, parts, strict=True)))


class AffineMarginal(CompositeMarginal):
    """offset + slope × X, for a continuous X shaped (element,) and nonzero slopes.

    Its Jacobian and moments are exact, whereas `TransformedMarginal` computes them numerically.
    """

    def __init__(self, marginal: Marginal, offset: Array, slope: Array) -> None:
        self.parts, self.shape, self.offset, self.slope = [marginal], marginal.shape, offset, slope

    def get_moment(self, name: str) -> np.ma.MaskedArray:
        moment = self.parts[0].get_moment(name)
        return moment * self.slope + self.offset if name == "mean" else moment * np.abs(self.slope)

    def _evaluate_parts(self, method: str, x: Array) -> Array:
        part, is_increasing = self.parts[0], self.slope > 0
        if method == "quantile":
            return self.offset + self.slope * part.quantile(np.where(is_increasing, x, 1 - x))
        result = getattr(part, method)((x - self.offset) / self.slope)
        if method == "density":
            return result / np.abs(self.slope)
        if method == "log_density":
            return result - np.log(np.abs(self.slope))
        return np.where(is_increasing, result, 1 - result)


class SampledCdfMarginal(CompositeMarginal):
    """The moments of `exact`, and the CDF of a sample that is drawn on use."""

    def __init__(self, exact: Marginal, sample: Callable[[], Pieces], discrete: bool) -> None:
        self.shape, self.discrete, self._exact, self._sample = exact.shape, discrete, exact, sample

    @cached_property
    def parts(self) -> list[Marginal]:  # type: ignore[override]
        return [marginal for _, marginal in self._sample()]

    def get_moment(self, name: str) -> np.ma.MaskedArray:
        return self._exact.get_moment(name)

    def _evaluate_parts(self, method: str, x: Array) -> Array:
        return getattr(self.parts[0], method)(x)
