"""The tabulated distribution of a function of two independent variables, one of them gamma."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from truepost.core.types import Array
from truepost.distributions.base import ArrayFunction
from truepost.distributions.interpolation import (
    MAX_TABLE_SCORE,
    ArcsinhTransform,
    compute_finite_scores,
    fit_monotone_spline,
)

# A cell is bisected while its normal score rises by more than this, down to float resolution.
_MAX_SCORE_STEP, _MAX_BISECTIONS = 0.12, 60
# A smaller tail probability is rounding error of the quadrature.
_MIN_PROBABILITY = 1e-14
# Gauss-Legendre panels, one normal score wide. Index 7 is the median.
_PANEL_PROBABILITIES = special.ndtr(np.linspace(-7, 7, 15))
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(5)


class GammaMixture:
    """X = combine(Y, G), increasing in Y, where G ~ Gamma(shape). The CDF error is below 1e-4.

    `solve_other(x, g)` solves that equation for Y, and `solve_gamma(x, y)` solves it for G.
    """

    def __init__(
        self,
        shape: float,
        *,
        other_cdf: ArrayFunction,
        other_quantile: ArrayFunction,
        combine: Callable[[Array, Array], Array],
        solve_other: Callable[[Array, Array], Array],
        solve_gamma: Callable[[Array, Array], Array],
    ) -> None:
        gammas = special.gammaincinv(shape, _PANEL_PROBABILITIES).clip(1e-150)
        others = other_quantile(_PANEL_PROBABILITIES)

        def compute_scores(x: Array) -> Array:
            # Panels end at quantiles of both variables, so each is resolved however narrow it is.
            with np.errstate(divide="ignore", invalid="ignore"):
                crossings = np.nan_to_num(solve_gamma(x[:, None], others)).clip(*gammas[[0, -1]])
            edges = np.log(np.sort(np.hstack([crossings, np.tile(gammas, (len(x), 1))])))
            half_widths = np.diff(edges)[..., None] / 2
            logs = edges[:, :-1, None] + half_widths * (1 + _NODES)
            relative = logs - np.log(shape)
            weights = half_widths * _WEIGHTS * np.exp(shape * (relative - np.expm1(relative)))
            cdf = np.sum(weights * other_cdf(solve_other(x[:, None, None], np.exp(logs))), (1, 2))
            return compute_finite_scores(cdf / weights.sum((1, 2)), _MIN_PROBABILITY)

        grid = combine(others[:, None], gammas)
        center = grid[7, 7]
        width = max(grid[8, 7] - grid[6, 7], abs(grid[7, 8] - grid[7, 6]))
        scale = min(width, np.abs(grid[6:9, 6:9] - center).mean()) / 2
        transform = self._transform = ArcsinhTransform(center, scale)
        knots = np.unique(transform.forward([grid.min(), center, grid.max()]))
        scores = compute_scores(transform.inverse(knots))
        for _ in range(_MAX_BISECTIONS):
            needs_split = np.diff(scores.clip(-MAX_TABLE_SCORE, MAX_TABLE_SCORE)) > _MAX_SCORE_STEP
            if not needs_split.any():
                break
            midpoints = (knots[:-1] + knots[1:])[needs_split] / 2
            indices = np.flatnonzero(needs_split) + 1
            knots = np.insert(knots, indices, midpoints)
            scores = np.insert(scores, indices, compute_scores(transform.inverse(midpoints)))
        is_increasing = scores > np.append(-np.inf, np.maximum.accumulate(scores)[:-1])
        is_increasing &= np.append(np.diff(knots) > 0, True)
        self._knots, self._scores = knots[is_increasing], scores[is_increasing]
        self._score_spline = fit_monotone_spline(self._knots, self._scores)

    def cdf(self, x: ArrayLike) -> Array:
        t = self._transform.forward(x)
        inside = special.ndtr(self._score_spline(t.clip(*self._knots[[0, -1]])))
        return np.where(np.isinf(t), t > 0, inside)

    def quantile(self, q: ArrayLike) -> Array:
        score = special.ndtri(q)
        inverse = fit_monotone_spline(self._scores, self._knots)
        inside = self._transform.inverse(inverse(score.clip(*self._scores[[0, -1]])))
        return np.where(np.isinf(score), score, inside)

    def density(self, x: ArrayLike) -> Array:
        t = self._transform.forward(x).clip(*self._knots[[0, -1]])
        center, scale = self._transform
        slope = self._score_spline(t, 1) / np.hypot(scale, np.subtract(x, center))
        return np.exp(-(self._score_spline(t) ** 2) / 2) / np.sqrt(2 * np.pi) * slope
