"""Power-law tails of a scale parameter, along rays on which the other coordinates scale with it.

An axis scan holds the effects of a scale fixed, and a profile underestimates their volume where
the likelihood is a step function. Both can therefore miss an infinite moment.
"""

from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.distributions.base import ArrayFunction, MomentFunction
from truepost.numerics.target import replace_nan_with_neg_inf

# A coordinate is proportional to one of these powers of the scale. The positive ones suit centered
# effects, the negative ones non-centered effects, and the halves a scale that is a variance.
_EXPONENTS = np.array([0, -1, -0.5, 0.5, 1])
# The search starts with every coordinate at one of these exponents, which do not overflow.
_INITIAL_EXPONENTS = _EXPONENTS[:3]
# The increments of the log scale at which exponents are selected, and the decay is measured.
_SELECTION_OFFSET, _MEASUREMENT_OFFSETS = 16.0, np.array([16.0, 20.0])
# The rays of a coordinate start from this many draws, those with its largest values.
_ORIGIN_COUNT = 4
# An integrand that decays more slowly than this power of the scale counts as divergent.
_MIN_DECAY = 0.02


@dataclass
class ScalingRays:
    """Two `points` on each ray, shaped (2, ray, d), and the change in log mass between them."""

    points: Array
    log_mass_changes: Array

    @np.errstate(all="ignore")
    def find_divergent_moments(self, values: Array) -> Array:
        """Whether the mean and the variance may diverge, shaped (2, element).

        `values` holds each element at `points`, shaped (2, ray, element).
        """
        growth = np.log(np.abs(values[1] / values[0]))
        changes = self.log_mass_changes[:, None] + np.multiply.outer([1, 2], growth)
        is_divergent = changes > -_MIN_DECAY * np.ptp(_MEASUREMENT_OFFSETS)
        return (is_divergent & np.isfinite(growth) & (growth > 1)).any(axis=1)

    def mask_moments(self, values: Array, find_moments: MomentFunction) -> tuple[Array, Array]:
        """The result of `find_moments`, with each finite moment that may diverge masked."""
        mean, sd = (
            np.ma.masked_where(is_divergent & np.isfinite(np.ma.getdata(moment)), moment)
            for is_divergent, moment in zip(
                self.find_divergent_moments(values), find_moments(), strict=True
            )
        )
        return mean, sd


@np.errstate(all="ignore")
def trace_scaling_rays(log_density: ArrayFunction, draws: Array, axes: Array) -> ScalingRays:
    """The rays along which each of `axes`, a log scale, rises. `draws` is shaped (n, d)."""
    dimension = draws.shape[1]
    largest = np.argpartition(-draws[:, axes], _ORIGIN_COUNT, axis=0)[:_ORIGIN_COUNT]
    rows, scale_axes, initial = (
        x.ravel() for x in np.broadcast_arrays(largest, axes, _INITIAL_EXPONENTS[:, None, None])
    )
    origins, is_scale = draws[rows, None], (scale_axes[:, None] == np.arange(dimension))[:, None]

    def evaluate_rays(exponents: Array, offset: float) -> tuple[Array, Array]:
        """The points and log masses, Jacobian included, for `exponents` shaped (ray, n, d)."""
        points = np.where(is_scale, origins + offset, origins * np.exp(offset * exponents))
        values = log_density(points.reshape(-1, dimension)).reshape(points.shape[:2])
        return points, replace_nan_with_neg_inf(values + offset * (exponents * ~is_scale).sum(-1))

    # Effects are conditionally independent, so the exponent of each is selected separately.
    log_masses = [
        evaluate_rays(
            np.where(np.eye(dimension, dtype=bool), exponent, initial[:, None, None]),
            _SELECTION_OFFSET,
        )[1]
        for exponent in _EXPONENTS
    ]
    exponents = _EXPONENTS[np.argmax(log_masses, axis=0)][:, None]
    (near, near_mass), (far, far_mass) = (evaluate_rays(exponents, x) for x in _MEASUREMENT_OFFSETS)
    changes = (far_mass - near_mass)[:, 0]
    # A mass that rises is rounding error, since the integral is known to be finite.
    is_valid = np.isfinite(changes) & (changes < 0)
    return ScalingRays(np.array([near, far])[:, is_valid, 0], changes[is_valid])
