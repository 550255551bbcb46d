"""A mixture over a few hundred of many weighted points, with an estimate of the added error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from truepost.core.types import Array
from truepost.distributions.base import Marginal
from truepost.distributions.integrated import MixtureMarginal
from truepost.distributions.mixture import FiniteMixture
from truepost.numerics.polynomials import build_monomials, find_max_degree

type ConditionalDistribution = Callable[[Array], Marginal]
# Points, and weights that add up to one.
type Nodes = tuple[Array, Array]

# The sizes of each of the two subsamples, tried in turn, and the most elements at which the next
# size is tried. For more elements, a larger mixture is slower than draws.
_SUBSAMPLE_SIZES, _MAX_ELEMENTS_FOR_RETRY = (100, 400, 1600), (2500, 30, 0)
# A subsample matches one polynomial moment for this many of its points, up to this degree.
_POINTS_PER_MOMENT, _MAX_DEGREE = 4, 8
# The coordinates of the moments saturate at this many mean absolute deviations.
_SATURATION = 5
# The CDFs are compared at these multiples of the sd from the mean.
_PROBE_SCORES = np.array([-2.5, -1.2, 0.2, 1.4, 2.6])
# A CDF's error is measured against a binomial variance of at least this.
_MIN_CDF_VARIANCE = 1e-3
# The fraction of the tolerance that the interpolation of a CDF may use.
_INTERPOLATION_FRACTION = 0.3


def calibrate_weights(features: Array, weights: Array, sums: Array) -> Array:
    """The minimum relative change to `weights` that makes `features @ weights` equal `sums`.

    This is the linear calibration of Deville and Särndal (1992), repeated where a weight is
    clipped at zero. `features` is shaped (feature, point).
    """
    for _ in range(3):
        scaled = features * weights
        multipliers = np.linalg.lstsq(scaled @ features.T, sums - features @ weights, rcond=1e-13)
        weights = np.maximum(weights + multipliers[0] @ scaled, 0)
    return weights


@dataclass(eq=False)
class MixtureSubsampler:
    """Mixtures over one distribution of points, all on the same subsamples.

    Attributes:
        node_sets: Two representations of the distribution, which may be the same.
        effective_size: That of the node sets themselves.
        tolerance: The error that subsampling may add to a mean, sd or CDF, in sds.
    """

    node_sets: Sequence[Nodes]
    effective_size: float
    tolerance: float

    def __post_init__(self) -> None:
        self._get_subsamples = cache(self._draw_subsamples)

    @np.errstate(all="ignore")
    def build_marginal(self, conditional: ConditionalDistribution) -> MixtureMarginal | None:
        """The mixture over two independent subsamples, or None if they never agree well enough."""
        for size, max_elements in zip(_SUBSAMPLE_SIZES, _MAX_ELEMENTS_FOR_RETRY, strict=True):
            points, weights = self._get_subsamples(size)
            components, pooled = conditional(points), weights.mean(axis=0)
            mixture = FiniteMixture(components, pooled, _INTERPOLATION_FRACTION * self.tolerance)
            means, sds = (
                components.get_moment(name).filled(np.nan).reshape(len(points), -1)
                for name in ("mean", "sd")
            )
            # A mixture cannot represent the point mass of a continuous variable.
            if not (np.isfinite(means + sds).all() and (components.discrete or sds.all())):
                return None
            mean = pooled @ means
            squares = np.square(means - mean) + np.square(sds)
            sd = np.sqrt(pooled @ squares)
            # The error of the average of two independent estimates is half their difference.
            contrast = (weights[0] - weights[1]) / 2
            cdfs = mixture.evaluate_components(mean + np.outer(_PROBE_SCORES, sd))
            variances = np.maximum((pooled @ cdfs) * (1 - pooled @ cdfs), _MIN_CDF_VARIANCE)
            errors = np.vstack(
                [
                    contrast @ (means - mean) / sd,
                    contrast @ squares / (np.sqrt(2) * sd**2),
                    contrast @ cdfs / np.sqrt(variances),
                ]
            )
            error = np.sqrt(np.square(errors[:, sd > 0]).mean(axis=0)).max(initial=0)
            if error < self.tolerance or mixture.size > max_elements:
                break
        if not error < self.tolerance:
            return None
        # The estimate may be small by chance, so it counts as at least half the tolerance.
        effective_size = 1 / (1 / self.effective_size + max(error, self.tolerance / 2) ** 2)
        return MixtureMarginal(
            components.shape[1:],
            components.discrete,
            lambda: (mixture, effective_size),
            lambda: (mean, sd),
        )

    @cached_property
    def _samplers(self) -> tuple[_NodeSampler, _NodeSampler]:
        first, second = self.node_sets
        sampler = _NodeSampler(*first)
        return sampler, sampler if second is first else _NodeSampler(*second)

    def _draw_subsamples(self, size: int) -> tuple[Array, Array]:
        """The points of both subsamples, and the weights of each, shaped (2, point)."""
        rng = np.random.default_rng(size)
        first, second = (sampler.draw_nodes(size, rng) for sampler in self._samplers)
        weights = np.zeros((2, len(first[1]) + len(second[1])))
        weights[0, : len(first[1])], weights[1, len(first[1]) :] = first[1], second[1]
        return np.concatenate([first[0], second[0]]), weights


class _NodeSampler:
    """Subsamples of weighted points. Remote ones are favored, for the tails."""

    def __init__(self, points: Array, weights: Array) -> None:
        self._points, self._weights = points, weights
        deviations = points - weights @ points
        scores = deviations / (weights @ np.abs(deviations) + 1e-300)
        radii = np.minimum(np.square(scores).mean(axis=1), _SATURATION**3)
        self._priorities, self._order = weights * (1 + radii), np.argsort(radii, kind="stable")
        self._z = np.tanh(scores / _SATURATION)
        self._moments: dict[int, Array] = {}

    def draw_nodes(self, size: int, rng: np.random.Generator) -> Nodes:
        """About `size` nodes with the same low moments."""
        probabilities = np.minimum(size * self._priorities / self._priorities.sum(), 1)
        counts = np.floor(np.cumsum(probabilities[self._order]) + rng.random())
        chosen = self._order[np.diff(counts, prepend=0) > 0]
        degree = min(find_max_degree(self._z.shape[1], size // _POINTS_PER_MOMENT), _MAX_DEGREE)
        fitted = calibrate_weights(
            build_monomials(self._z[chosen], degree),
            self._weights[chosen] / probabilities[chosen],
            self._get_moments(degree),
        )
        return self._points[chosen[fitted > 0]], fitted[fitted > 0] / fitted.sum()

    def _get_moments(self, degree: int) -> Array:
        if degree not in self._moments:
            blocks = np.array_split(np.arange(len(self._z)), len(self._z) // 4096 + 1)
            sums = [build_monomials(self._z[x], degree) @ self._weights[x] for x in blocks]
            self._moments[degree] = np.sum(sums, axis=0)
        return self._moments[degree]
