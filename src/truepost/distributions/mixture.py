"""A finite mixture distribution, with a CDF that is fast at many points."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.distributions.base import ArrayFunction, Marginal, Standard
from truepost.distributions.composite import adapt_to_flat_inputs
from truepost.distributions.interpolation import ArcsinhTransform, compute_finite_scores

# The number of component evaluations that are held in memory at once.
_CHUNK_SIZE = 2**20
# Below these counts of component evaluations, or of points, interpolation saves no time.
_MIN_INTERPOLATED_EVALUATIONS, _MIN_INTERPOLATED_POINTS = 20_000, 40
# The relative weight of a component, or the probability, that is attributed to rounding.
_NEGLIGIBLE_PROBABILITY = 1e-12
# The absolute tolerance of a quantile, as a normal score.
_ROOT_TOLERANCES = {"fatol": 1e-9}
# A smaller tail probability is lost to rounding next to 1.
_MIN_PROBABILITY = 1e-15
# A larger value stands for infinity, and the exponential of a smaller logarithm underflows.
_MAX_MAGNITUDE, _MAX_LOG_MAGNITUDE = 1e300, 745.0
# The first table of a CDF has this many cells, and its arcsinh axis this scale in IQRs.
_MIN_CELL_COUNT, _SCALE_PER_IQR = 8, 3
# The table that the calls share omits at most twice this probability in each tail.
_SHARED_TABLE_TAIL = 1e-4


@dataclass
class FiniteMixture:
    """A mixture for each element. Methods take and return arrays shaped (n, element).

    Attributes:
        components: The component distributions, shaped (component, *shape).
        weights: The mixture weights, shaped (component,).
        tolerance: The maximum error of an interpolated CDF F, divided by sqrt(F(1 - F)).
    """

    components: Marginal
    weights: Array
    tolerance: float = 1e-4

    @property
    def size(self) -> int:
        return int(np.prod(self.components.shape[1:]))

    @cached_property
    def _normal_parameters(self) -> tuple[Array, Array] | None:
        """The locations and scales, if the components are normal."""
        components = self.components
        if isinstance(components, Standard) and components.family is scipy.stats.norm:
            return _bind_normal_parameters(*components.args, **components.kwargs)
        return None

    def evaluate(self, x: Array, method: str = "cdf") -> Array:
        """The weighted sum of the named method over the components, without interpolation."""
        total = np.empty(x.shape)
        step = max(_CHUNK_SIZE // (len(self.weights) * self.size), 1)
        for first in range(0, len(x), step):
            chunk = slice(first, first + step)
            total[chunk] = self.weights @ self.evaluate_components(x[chunk], method)
        return total

    def evaluate_components(self, x: Array, method: str = "cdf") -> Array:
        """The named method of every component, shaped (n, component, element)."""
        components, x = self.components, x.reshape(len(x), 1, *self.components.shape[1:])
        if method in _NORMAL_METHODS and self._normal_parameters:
            values = _NORMAL_METHODS[method](x, *self._normal_parameters)
        else:
            values = getattr(components, method)(x)
        return np.nan_to_num(values).reshape(len(x), len(self.weights), self.size)

    def cdf(self, x: Array) -> Array:
        is_finite = np.isfinite(x)
        is_small = len(x) * len(self.weights) * self.size < _MIN_INTERPOLATED_EVALUATIONS
        if is_small or not is_finite.any(axis=0).all():
            return self.evaluate(x)
        low = np.where(is_finite, x, np.inf).min(axis=0)
        high = np.where(is_finite, x, -np.inf).max(axis=0)
        if self.components.discrete:
            count = (np.floor(high) - np.floor(low)).max() + 1
            if count >= len(x):
                return self.evaluate(x)
            table = self.evaluate(np.floor(low) + np.arange(count)[:, None])
            position = np.where(is_finite, np.floor(x) - np.floor(low), 0).astype(int)
            values = np.take_along_axis(table, position, axis=0)
        else:
            values = self._interpolate_cdf(np.where(is_finite, x, low))
        return np.where(is_finite, values, x.clip(0, 1))

    def _interpolate_cdf(self, x: Array) -> Array:
        """Interpolate the normal score of the CDF with a cubic spline.

        The knots are doubled until it is cheaper to evaluate the inaccurate points exactly.
        """
        if len(x) < _MIN_INTERPOLATED_POINTS:
            return self.evaluate(x)
        low, high = self._support
        is_inside = (x > low) & (x < high)
        if not (table := self._select_table(np.where(is_inside, x, np.nan))):
            return self.evaluate(x)
        position = np.where(is_inside, table.locate(x), 0)
        is_outside = is_inside & ((x < table.ends[0]) | (x > table.ends[1]))
        position, elements = position.clip(0, 1), np.arange(self.size)
        for cell_count, spline, is_inaccurate in table.iterate_levels():  # noqa: B007
            cell = np.minimum((position * cell_count).astype(int), cell_count - 1)
            needs_exact = is_outside | is_inside & is_inaccurate[cell // 2, elements]
            # Only normal components can be evaluated for some of the elements alone.
            counts = needs_exact.sum(axis=0)
            if (counts.mean() if self._normal_parameters else counts.max()) <= cell_count:
                break
        offset, index = position - cell / cell_count, cell * self.size + elements
        score = np.zeros(x.shape)
        for coefficients in spline.c:
            score *= offset
            score += coefficients.ravel()[index]
        values = np.where(is_inside, scipy.special.ndtr(score), x >= high)
        if self._normal_parameters:
            rows, columns = np.nonzero(needs_exact)
            values[rows, columns] = self._evaluate_normal_cdf(x[rows, columns], columns)
        elif counts.any():
            rows = np.argsort(~needs_exact, axis=0, kind="stable")[: counts.max()]
            values[rows, elements] = self.evaluate(x[rows, elements])
        return values

    def _evaluate_normal_cdf(self, x: Array, elements: Array) -> Array:
        """The CDF of `elements[i]` at `x[i]`, without interpolation. All are shaped (n,)."""
        assert self._normal_parameters
        locs, scales = (
            np.broadcast_to(parameter, self.components.shape).reshape(len(self.weights), -1).T
            for parameter in self._normal_parameters
        )
        total, step = np.empty(len(x)), max(_CHUNK_SIZE // len(self.weights), 1)
        for first in range(0, len(x), step):
            chunk = slice(first, first + step)
            rows = elements[chunk]
            values = _NORMAL_METHODS["cdf"](x[chunk, None], locs[rows], scales[rows])
            total[chunk] = np.nan_to_num(values) @ self.weights
        return total

    def _select_table(self, x: Array) -> _ScoreTable | None:
        """The shared table if it spans nearly all of `x`, or else one for the range of `x`.

        The choice depends on `x` alone, so earlier calls have no effect on a result.
        """
        if shared := self._shared_table:
            low, high = shared.ends
            if ((x < low) | (x > high)).sum(axis=0).max() <= _MIN_CELL_COUNT:
                return shared
        sample = np.sort(x[:: max(len(x) // 100, 1)], axis=0)
        ranks = np.outer([1, 2, 3], np.isfinite(sample).sum(axis=0)) // 4
        quartiles = np.take_along_axis(sample, ranks, axis=0)
        return self._build_table(np.vstack([np.fmin.reduce(x), quartiles, np.fmax.reduce(x)]))

    @cached_property
    def _shared_table(self) -> _ScoreTable | None:
        """A table for the bulk of a normal mixture, whose components have cheap quantiles."""
        if not self._normal_parameters or (self.weights < 0).any():
            return None
        levels = np.array([_SHARED_TABLE_TAIL, 0.25, 0.5, 0.75, 1 - _SHARED_TABLE_TAIL])
        quantiles = self.evaluate_components(np.outer(levels, np.ones(self.size)), "quantile")
        landmarks = [
            np.quantile(values, level, axis=0, weights=self.weights, method="inverted_cdf")
            for values, level in zip(quantiles, levels, strict=True)
        ]
        return self._build_table(np.array(landmarks))

    def _build_table(self, landmarks: Array) -> _ScoreTable | None:
        table = _ScoreTable(self.evaluate, self._support, landmarks, self.tolerance)
        return table if np.isfinite(table.span).all() else None

    @cached_property
    def _support(self) -> tuple[Array, Array]:
        low, high = self.evaluate_components(np.outer([0, 1], np.ones(self.size)), "quantile")
        low, high = low.min(axis=0), high.max(axis=0)
        low[low < -_MAX_MAGNITUDE], high[high > _MAX_MAGNITUDE] = -np.inf, np.inf
        return low, high

    def quantile(self, q: Array) -> Array:
        quantiles = self.evaluate_components(q, "quantile")
        is_significant = self.weights > _NEGLIGIBLE_PROBABILITY * self.weights.max()
        significant = quantiles[:, is_significant]
        low, high = significant.min(axis=1), significant.max(axis=1)
        support = self._support
        ends = np.where(q == 0, *support)
        if self.components.discrete:
            low -= 1
            while ((middle := np.floor(low / 2 + high / 2)) > low)[(q > 0) & (middle < high)].any():
                is_reached = self.evaluate(middle) >= q - _NEGLIGIBLE_PROBABILITY
                low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
            return np.where(q == 0, ends + 1, np.where(q == 1, ends, high))
        return np.where((q == 0) | (q == 1), ends, self._solve_quantile(q, low, high, support))

    @np.errstate(all="ignore")
    def _solve_quantile(self, q: Array, low: Array, high: Array, support: Sequence[Array]) -> Array:
        """The root of the normal score in [low, high], sought on the unconstrained support."""
        from scipy.optimize.elementwise import find_root

        unconstrain, constrain = _build_support_transform(*support)
        bracket = unconstrain(np.clip([low, high], -_MAX_MAGNITUDE, _MAX_MAGNITUDE))
        bracket = np.nan_to_num(bracket, neginf=-_MAX_LOG_MAGNITUDE, posinf=_MAX_LOG_MAGNITUDE)
        evaluate = adapt_to_flat_inputs(lambda y: self.evaluate(constrain(y)), bracket[0, 0])

        def compute_residual(y: Array, score: Array, element: Array) -> Array:
            cdf = evaluate(y.ravel(), element.ravel()).reshape(y.shape)
            return scipy.special.ndtri(cdf.clip(*np.nextafter([0, 1], 0.5))) - score

        arguments = scipy.special.ndtri(q), np.arange(self.size)
        root = find_root(compute_residual, [*bracket], args=arguments, tolerances=_ROOT_TOLERANCES)
        # Rounding leaves no sign change if the root is at an end of the bracket.
        end = np.where(root.f_bracket[0] >= 0, low, high)
        return np.where(root.success, constrain(root.x).clip(low, high), end)

    def select_elements(self, elements: Array) -> FiniteMixture:
        """The mixture of the elements at flat indices. The components must be a SciPy family."""
        components = self.components
        assert isinstance(components, Standard)

        def select_parameter(parameter: Any) -> Array:
            full = np.broadcast_to(parameter, components.shape).reshape(components.shape[0], -1)
            return full.take(elements, axis=1)

        args = map(select_parameter, components.args)
        kwargs = {name: select_parameter(value) for name, value in components.kwargs.items()}
        return FiniteMixture(Standard(components.family, *args, **kwargs), self.weights)


class _ScoreTable:
    """Splines of the normal score of CDFs, on knots that are doubled on demand.

    Args:
        landmarks: The lower end, the three quartiles and the upper end, shaped (5, element).
    """

    def __init__(
        self, cdf: ArrayFunction, support: Sequence[Array], landmarks: Array, tolerance: float
    ) -> None:
        self._cdf, self._tolerance, self.ends = cdf, tolerance, landmarks[[0, -1]]
        self._unconstrain, self._constrain = _build_support_transform(*support)
        first, lower, center, upper, last = self._unconstrain(landmarks)
        iqr = np.where(upper > lower, upper - lower, 1e-6 * np.abs(center) + 1e-300)
        self._transform = ArcsinhTransform(center, _SCALE_PER_IQR * iqr)
        self._start = self._transform.forward(first)
        self.span = self._transform.forward(last) - self._start + 1e-9
        self._levels: dict[int, tuple[Array, scipy.interpolate.CubicSpline, Array]] = {}

    def locate(self, x: Array) -> Array:
        """The position of `x` on the splines' axis, which runs from 0 to 1 between the ends."""
        return (self._transform.forward(self._unconstrain(x)) - self._start) / self.span

    def iterate_levels(self) -> Iterator[tuple[int, scipy.interpolate.CubicSpline, Array]]:
        """Without end: the cell count, the spline, and which pairs of cells are inaccurate."""
        count = _MIN_CELL_COUNT
        if count not in self._levels:
            values = self._evaluate(np.linspace(0, 1, count + 1))
            self._levels[count] = values, _fit_score_spline(values), np.empty(0, bool)
        while True:
            if 2 * count not in self._levels:
                self._levels[2 * count] = self._refine_level(count)
            count *= 2
            yield count, *self._levels[count][1:]

    def _refine_level(self, count: int) -> tuple[Array, scipy.interpolate.CubicSpline, Array]:
        values, spline, _ = self._levels[count]
        midpoints = (np.arange(count) + 0.5) / count
        exact, estimate = self._evaluate(midpoints), scipy.special.ndtr(spline(midpoints))
        values = np.insert(values, np.arange(1, count + 1), exact, axis=0)
        allowed = self._tolerance * np.sqrt(np.abs(exact * (1 - exact))) + self._tolerance**2
        # A cusp makes its cell and both neighbors inaccurate at any knot spacing.
        is_inaccurate = np.pad(~(np.abs(estimate - exact) < allowed), [(1, 1), (0, 0)])
        is_inaccurate = is_inaccurate[:-2] | is_inaccurate[1:-1] | is_inaccurate[2:]
        return values, _fit_score_spline(values), is_inaccurate

    def _evaluate(self, positions: Array) -> Array:
        t = self._start + self.span * positions[:, None]
        return self._cdf(self._constrain(self._transform.inverse(t)))


def _bind_normal_parameters(loc: Any = 0.0, scale: Any = 1.0) -> tuple[Array, Array]:
    return np.asarray(loc), np.asarray(scale)


# Several times as fast as through `scipy.stats`, which checks its arguments.
_NORMAL_METHODS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "cdf": lambda x, loc, scale: scipy.special.ndtr((x - loc) / scale),
    "quantile": lambda q, loc, scale: loc + scale * scipy.special.ndtri(q),
}


def _fit_score_spline(table: Array) -> scipy.interpolate.CubicSpline:
    scores = compute_finite_scores(table, _MIN_PROBABILITY)
    return scipy.interpolate.CubicSpline(np.linspace(0, 1, len(table)), scores)


def _build_support_transform(low: Array, high: Array) -> tuple[ArrayFunction, ArrayFunction]:
    """A bijection from the support onto the real line, and its inverse."""
    if np.isfinite(low).all() and np.isfinite(high).all():
        return (
            lambda x: scipy.special.logit((x - low) / (high - low)),
            lambda y: low + (high - low) * scipy.special.expit(y),
        )
    if np.isfinite(low).all():
        return lambda x: np.log(x - low), lambda y: low + np.exp(y)
    return lambda x: x, lambda y: y


def compute_float_midpoint(low: Array, high: Array) -> Array:
    """The median of the representable floats in [low, high]."""
    ranks = [np.sign(end).astype(np.int64) * np.abs(end).view(np.int64) for end in (low, high)]
    middle = (ranks[0] >> 1) + (ranks[1] >> 1) + (ranks[0] & ranks[1] & 1)
    return np.sign(middle) * np.abs(middle).view(float)
