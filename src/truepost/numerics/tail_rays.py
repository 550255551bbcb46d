"""Detect a moment that diverges along an axis, far beyond every draw.

exp(x) has no mean if x has a power-law tail, although its sample can look normal. The integrand
of the moment is therefore evaluated on rays, for as long as the function is a finite float.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array

# The distances along a ray, in sds. A normal tail ends a ray at the second.
_DISTANCES = 24.0 * 3.0 ** np.arange(14)
# The square of the largest float does not offset a lower log mass.
_MIN_LOG_MASS = -2 * np.log(np.finfo(float).max)
# The largest term of a standardized moment. The masses on a ray are rough, so the limit is far
# above 1; a divergent integrand exceeds any limit.
_MAX_LOG_TERM = np.log(1e3)
# An integrand that rises again also diverges, where the function is e to this many sds or more.
_MIN_RISING_LOG_SCORE = 30.0
# The values of the points of one batch.
_BATCH_VALUES = 500_000


@dataclass(frozen=True)
class TailRays:
    """Rays along the axes of a distribution.

    Attributes:
        draws: Points shaped (n, coordinate), which give the center and the scale of each axis.
        compute_log_density: From points (n, coordinate) to unnormalized log densities (n,).
    """

    draws: Array
    compute_log_density: Callable[[Array], Array]

    @np.errstate(all="ignore")
    def find_divergent_moments(
        self,
        evaluate: Callable[[Array], Array],
        axes: Array,
        moments: tuple[Array, Array],
        tail_point: tuple[Array, float] | None = None,
    ) -> Array:
        """Whether the mean and the sd of each element may diverge, shaped (2, element).

        Args:
            evaluate: From points (n, coordinate) to the function's values (n, element).
            axes: The coordinates that get a ray in each direction.
            moments: The estimated mean and sd, each shaped (element,).
            tail_point: The origin of the rays and the log mass near it. By default, a central draw.
        """
        mean, sd = moments
        scales = self.draws.std(axis=0)
        if tail_point is None:
            radii = np.nansum(np.square((self.draws - np.median(self.draws, axis=0)) / scales), 1)
            origin, log_mass, distances = self.draws[radii.argmin()], 0.0, _DISTANCES
        else:
            # Under a large scale, the integrand of a non-centered effect peaks at a few sds.
            (origin, log_mass), distances = tail_point, np.r_[_DISTANCES[0] / 3, _DISTANCES]
        reference = self.compute_log_density(origin[None])[0]
        is_divergent = np.zeros((2, len(mean)), bool)
        batch_count = 1 + 2 * len(axes) * max(len(origin), len(mean)) // _BATCH_VALUES
        for rays in np.array_split(np.arange(2 * len(axes)), batch_count):
            previous = np.full((2, len(rays), len(mean)), np.inf)
            for distance in distances:
                if not len(rays) or is_divergent.all():
                    break
                columns, points = axes[rays // 2], np.tile(origin, (len(rays), 1))
                points[np.arange(len(rays)), columns] += (-1) ** rays * distance * scales[columns]
                log_masses = log_mass + np.minimum(self.compute_log_density(points) - reference, 0)
                is_active = log_masses > _MIN_LOG_MASS
                if not len(rays := rays[is_active]):
                    break
                log_scores = np.log(np.abs(evaluate(points[is_active]) - mean)) - np.log(sd)
                # An overflow proves nothing: log(1 + exp(x)) also has one.
                log_scores[~np.isfinite(log_scores)] = -np.inf
                terms = log_masses[is_active, None] + np.multiply.outer([1, 2], log_scores)
                is_divergent |= (terms > _MAX_LOG_TERM).any(axis=1)
                is_rising = (terms > previous[:, is_active]) & (log_scores > _MIN_RISING_LOG_SCORE)
                is_divergent |= is_rising.any(axis=1)
                previous = np.where(np.isfinite(terms), terms, np.inf)
        is_divergent[1] |= is_divergent[0]
        return is_divergent
