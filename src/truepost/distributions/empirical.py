"""The empirical distribution of a weighted sample."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy
from numpy.typing import ArrayLike

from truepost.core.parallel import map_in_threads
from truepost.core.types import Array
from truepost.distributions.base import LazyMoments, MomentFunction, map_columns
from truepost.errors import NoExactPosterior

# The effective draws in the smaller of the two tail fits, and the sample size that fits need.
_FAR_TAIL_DRAWS = 25
_MIN_SIZE_FOR_TAIL_FIT = 8 * _FAR_TAIL_DRAWS
# A tail is fitted only if some value is this many sds from the mean.
_OUTLIER_Z_SCORE = 6
# A histogram ends where this many effective draws remain in the tail. With fewer, the outermost
# bins of a large sample are empty.
HISTOGRAM_TAIL_DRAWS = 8
# A variance needs a Pareto shape below 0.5. A sample mean converges too slowly to be used well
# before its own limit of 1.
_MAX_SHAPE_FOR_MEAN, _MAX_SHAPE_FOR_SD = 0.8, 0.5
# The largest relative standard error at which an sd that is known to exist is reported.
_MAX_SD_ERROR = 0.05
# A relative range below this is the rounding error of a constant.
_ROUNDING_ERROR = 1e-12
# The values in a block of elements. A smaller block does not repay a thread.
_BLOCK_VALUES = 2**16


class Empirical(LazyMoments):
    """The distribution of values shaped (n, *shape), with optional weights shaped (n,).

    It is discrete if all values are integers. Repeated values are point masses in any case. A
    sample cannot establish that a moment is infinite, so a moment is unknown if the tail of the
    sample is too heavy to estimate it.

    Args:
        effective_size: The effective sample size; by default Kish's, from the weights. Infinity
            marks an exact distribution with finite support.
        find_moments: Returns the mean and sd, if a better estimate than the sample's exists.

    Attributes:
        cdf_error: If set, the CDF, quantiles and density raise `NoExactPosterior` with it.
    """

    cdf_error = ""

    def __init__(
        self,
        values: ArrayLike,
        weights: ArrayLike | None = None,
        effective_size: float | None = None,
        find_moments: MomentFunction | None = None,
    ) -> None:
        values = np.asarray(values, float)
        weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
        if not weights.all():
            values, weights = values[weights > 0], weights[weights > 0]
        self.shape = values.shape[1:]
        self.values, self.weights = values.reshape(len(values), -1), weights / weights.sum()
        self.effective_size = effective_size or float(1 / (self.weights @ self.weights))
        self.find_moments = find_moments or self.estimate_moments
        head = self.values[:100]
        is_integer = np.array_equal(head, np.round(head)) and np.abs(head).max(initial=0) < 2**52
        self.discrete = self.effective_size == np.inf or (
            is_integer and np.array_equal(self.values, np.round(self.values))
        )

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        """The sorted values, shaped (element, n), and cumulative weights, (element, n + 1)."""
        if self.cdf_error:
            raise NoExactPosterior(self.cdf_error)
        (n, size), is_uniform = self.values.shape, np.ptp(self.weights) == 0
        columns = np.empty((size, n))
        cumulative = np.linspace(0, 1, n + 1) if is_uniform else np.zeros((size, n + 1))

        def sort_block(block: slice) -> None:
            columns[block] = self.values[:, block].T
            if is_uniform:
                columns[block].sort()
                return
            for column, sums in zip(columns[block], cumulative[block], strict=True):
                order = column.argsort()
                column[:] = column[order]
                np.cumsum(self.weights[order], out=sums[1:])
                sums /= sums[-1]

        _map_blocks(sort_block, size, n)
        return columns, np.broadcast_to(cumulative, (size, n + 1))

    @cached_property
    def has_ties(self) -> bool:
        if self.discrete or self.cdf_error:
            return True
        values = self._sorted[0]
        return bool((values[:, 1:] == values[:, :-1]).any())

    def _map_elements(self, x: ArrayLike, method: Callable[[Array, Array, Array], Array]) -> Array:
        def evaluate(x: Array) -> Array:
            (values, cumulative), result = self._sorted, np.empty(x.shape[::-1])

            def evaluate_block(block: slice) -> None:
                arrays = np.ascontiguousarray(x[:, block].T), values[block], cumulative[block]
                result[block] = list(map(method, *arrays, strict=True))

            _map_blocks(evaluate_block, *result.shape)
            return result.T

        return map_columns(evaluate, x, self.shape)

    def cdf(self, x: ArrayLike) -> Array:
        return self._map_elements(
            x, lambda x, values, cumulative: cumulative[values.searchsorted(x, "right")]
        )

    def cdf_below(self, x: ArrayLike) -> Array:
        return self._map_elements(
            x, lambda x, values, cumulative: cumulative[values.searchsorted(x)]
        )

    def compute_cdf_bounds(self, low: Array, high: Array) -> tuple[Array, Array]:
        """One search gives both bounds, unless a value of the sample lies between the ends."""
        if low.shape[1:] != self.shape:
            return super().compute_cdf_bounds(low, high)
        (values, cumulative), n = self._sorted, len(low)
        lows, highs = low.reshape(n, -1), high.reshape(n, -1)
        bounds = np.empty((2, *lows.shape[::-1]))

        def evaluate_block(block: slice) -> None:
            ends = (np.ascontiguousarray(x[:, block].T) for x in (lows, highs))
            rows = values[block], cumulative[block], *ends, *bounds[:, block]
            for column, sums, start, stop, lower, upper in zip(*rows, strict=True):
                ranks = column.searchsorted(stop, "right")
                lower[:] = upper[:] = sums[ranks]
                is_tied = column[np.maximum(ranks - 1, 0)] >= start
                lower[is_tied] = sums[column.searchsorted(start[is_tied])]

        _map_blocks(evaluate_block, lows.shape[1], n)
        lower, upper = (x.T.reshape(low.shape) for x in bounds)
        return np.where(np.isnan(low), np.nan, lower), np.where(np.isnan(high), np.nan, upper)

    def quantile(self, q: ArrayLike) -> Array:
        return self._map_elements(
            q, lambda q, values, cumulative: values[cumulative[1:-1].searchsorted(q * (1 - 1e-14))]
        )

    @np.errstate(all="ignore")
    def density(self, x: ArrayLike) -> Array:
        if self.discrete:
            return self.cdf(x) - self.cdf_below(x)
        return self._map_elements(x, self._estimate_density)

    def _estimate_density(self, x: Array, values: Array, cumulative: Array) -> Array:
        """A histogram with bins equally spaced in normal score, to suit any shape or bound."""
        max_score = -scipy.special.ndtri(min(HISTOGRAM_TAIL_DRAWS / self.effective_size, 0.1))
        probabilities = scipy.special.ndtr(
            np.linspace(-max_score, max_score, int(4 * self.effective_size**0.2))
        )
        edges = np.unique(values[cumulative[1:-1].searchsorted(probabilities)])
        if len(edges) < 2:
            return np.zeros(len(x))
        densities = np.diff(cumulative[values.searchsorted(edges, "right")]) / np.diff(edges)
        interpolated = np.exp(np.interp(x, (edges[1:] + edges[:-1]) / 2, np.log(densities)))
        return np.where((x >= edges[0]) & (x <= edges[-1]), interpolated, 0)

    def estimate_moments(self, has_variance: Array | bool = False) -> tuple[Array, Array]:
        """The flat sample mean and sd, masked where they are unreliable.

        Args:
            has_variance: The elements whose variance is known to be finite.
        """
        mean, sd, sd_error = self._sample_statistics
        if self.effective_size == np.inf:
            return mean, sd
        shape = self.tail_shapes.max(axis=0)
        is_accurate = has_variance & (sd_error < _MAX_SD_ERROR)
        is_mean_known = np.isfinite(mean) & (is_accurate | (shape < _MAX_SHAPE_FOR_MEAN))
        is_sd_known = np.isfinite(sd) & (is_accurate | (shape < _MAX_SHAPE_FOR_SD))
        return np.ma.array(mean, mask=~is_mean_known), np.ma.array(sd, mask=~is_sd_known)

    def find_imprecise_moments(self, max_error: Array, jump_size: Array) -> Array:
        """Whether the mean and sd rest on too few draws, shaped (2, element).

        A constant sample is imprecise, since it may have missed an event. The exception is the
        mean of an indicator that is always 1, whose relative error is small in any case.

        Args:
            max_error: The largest relative standard error of the probability of an event.
            jump_size: The change in value on an event that the sample may have missed, or 0.
        """
        mean, sd, sd_error = self._sample_statistics
        n = self.effective_size
        is_rounding = (sd > 0) & (np.ptp(self.values, axis=0) < _ROUNDING_ERROR * np.abs(mean))
        is_sd_precise = is_rounding | (
            np.maximum(2 * sd_error, jump_size / sd / n**0.5) < max_error
        )
        mean_error = np.where((sd == 0) & (mean != 1), np.inf, sd / n**0.5 + jump_size / n)
        is_mean_precise = is_sd_precise | (mean_error < max_error * np.abs(mean))
        return ~np.array([is_mean_precise, is_sd_precise])

    @cached_property
    def _sample_statistics(self) -> tuple[Array, Array, Array]:
        """The mean, the sd and the relative standard error of the sd."""
        statistics, squared_weights = np.empty((3, self.values.shape[1])), np.square(self.weights)
        normalizer = self.effective_size * squared_weights.sum()

        def summarize_block(block: slice) -> None:
            origin = np.nan_to_num(self.values[0, block], posinf=0, neginf=0)
            # One buffer holds the residuals, then their squares, then the squared errors of those.
            buffer = self.values[:, block] - origin
            shift = self.weights @ buffer
            buffer -= shift
            variance = self.weights @ np.square(buffer, out=buffer)
            buffer /= variance
            buffer -= 1
            sd_error = np.sqrt(squared_weights @ np.square(buffer, out=buffer) / normalizer) / 2
            statistics[:, block] = origin + shift, np.sqrt(variance), sd_error

        # Only contiguous blocks of elements are faster than the whole array.
        if self.values.flags.f_contiguous:
            _map_blocks(summarize_block, *self.values.shape[::-1])
        else:
            summarize_block(slice(None))
        return statistics[0], statistics[1], statistics[2]

    @cached_property
    def tail_shapes(self) -> Array:
        """Upper bounds on the Pareto shapes of the lower and upper tails, shaped (2, element)."""
        mean, sd, _ = self._sample_statistics
        shapes = np.tile(np.where(np.isfinite(sd), 0.0, np.inf), (2, 1))
        if self.effective_size >= _MIN_SIZE_FOR_TAIL_FIT:
            max_deviation = np.maximum(
                self.values.max(axis=0) - mean, mean - self.values.min(axis=0)
            )
            for element in np.flatnonzero(max_deviation > _OUTLIER_Z_SCORE * sd):
                column = np.ascontiguousarray(self.values[:, element])
                shapes[:, element] = [self._bound_tail_shape(x) for x in (-column, column)]
        return shapes

    @cached_property
    def _max_tail_count(self) -> int:
        """The most values that a tail fit can use."""
        min_tail_draws = np.cumsum(np.sort(self.weights)) * self.effective_size
        count = np.searchsorted(min_tail_draws, 2 * np.sqrt(self.effective_size)) + 3
        return int(min(count, len(self.weights)))

    def _bound_tail_shape(self, values: Array) -> float:
        """An upper bound on the Pareto shape of the upper tail. Moments below 1/shape exist."""
        # Only the largest values are sorted. There are enough even if they have the least weights.
        top = np.argpartition(-values, self._max_tail_count - 1)[: self._max_tail_count]
        order = top[np.argsort(-values[top])]
        tail_draws = np.cumsum(self.weights[order]) * self.effective_size
        bounds = []
        # A small, distant mode resembles a heavy tail, except in a fit that lies within it.
        for count, standard_errors in ((2 * np.sqrt(self.effective_size), 2), (_FAR_TAIL_DRAWS, 3)):
            tail = order[: np.searchsorted(tail_draws, count) + 2]
            excess = values[tail[:-1]] - values[tail[-1]]
            if len(np.unique(excess)) >= _FAR_TAIL_DRAWS / 2:
                shape = _fit_pareto_shape(excess, self.weights[tail[:-1]])
                bounds.append(shape + standard_errors * (1 + shape) / np.sqrt(count))
        return min(bounds, default=0.0)


def _map_blocks(function: Callable[[slice], None], element_count: int, row_count: int) -> None:
    """Call `function` on slices of the elements, in threads if there are several slices."""
    step = max(_BLOCK_VALUES // row_count, 1)
    if step >= element_count:
        function(slice(None))
    else:
        map_in_threads(function, [slice(i, i + step) for i in range(0, element_count, step)])


class RepeatedEmpirical(Empirical):
    """The elements of the flat `sample` at `columns`, which repeat. Their storage is shared."""

    def __init__(self, sample: Empirical, columns: Array) -> None:
        self._sample, self._columns = sample, columns
        self.shape, self.discrete = columns.shape, sample.discrete
        self.weights, self.effective_size = sample.weights, sample.effective_size
        self.find_moments = lambda: (
            sample.get_moment("mean")[columns],
            sample.get_moment("sd")[columns],
        )

    @property
    def values(self) -> Array:  # type: ignore[override]
        return self._sample.values[:, self._columns]

    @cached_property
    def has_ties(self) -> bool:
        return self._sample.has_ties

    @cached_property
    def _sorted(self) -> tuple[list[Array], list[Array]]:  # type: ignore[override]
        values, cumulative = self._sample._sorted
        return [values[i] for i in self._columns], [cumulative[i] for i in self._columns]


def mark_divergent(
    mean: Array, sd: Array, diverges_up: Array, diverges_down: Array, has_infinite_variance: Array
) -> tuple[Array, Array]:
    """Set the mean and sd to inf or nan where the given masks say that they diverge."""
    limit = np.where(diverges_up, np.inf, 0) - np.where(diverges_down, np.inf, 0)
    mean = np.ma.where(diverges_up | diverges_down, limit, mean)
    return mean, np.ma.where(
        diverges_up | diverges_down | has_infinite_variance,
        np.where(diverges_up & diverges_down, np.nan, np.inf),
        sd,
    )


def _fit_pareto_shape(excess: Array, weights: Array) -> float:
    """The shape k of a generalized Pareto distribution, fitted to weighted excesses.

    This is the estimator of Zhang and Stephens (2009). ArviZ's `pareto_khat` accepts no weights.
    """
    weights, excess = weights[excess > 0] / weights[excess > 0].sum(), excess[excess > 0]
    if len(excess) < 5:
        return 0.0
    size = 30 + int(np.sqrt(len(excess)))
    offsets = (np.sqrt(size / (np.arange(size) + 0.5)) - 1) / (3 * np.quantile(excess, 0.25))
    rates = offsets - 1 / excess.max()
    shapes = np.log1p(np.outer(rates, excess)) @ weights
    profile = (np.log(rates / shapes) - shapes) / (weights @ weights)
    return float(np.log1p((scipy.special.softmax(profile) @ rates) * excess) @ weights)
