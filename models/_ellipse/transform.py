"""A transform under which the posterior of the ellipse has no funnel.

With little noise on an axis, an edge of the ellipse (mu ± s) cannot lie more than a few sigma
inside the outermost point, so the curvature there grows as sigma shrinks. Each edge is therefore
u - sigma²/u outside that point, for u > 0: in log u, the curvature does not depend on sigma.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from truepost.core.types import Array

# A softplus keeps each radius positive. This is its width, as a fraction of sigma.
_SOFTPLUS_WIDTH = 1 / 3
# The approximate posterior sd of log u, at the estimated noise.
_EDGE_SCALE = 0.4
# With more noise, more points constrain an edge, so the sd of log u falls as about this power.
_EDGE_SCALE_EXPONENT = 0.4
# On a log scale, noise that the data resolve has a much narrower posterior than finer noise. So
# log sigma has a small slope in z above a breakpoint, and a larger one below it.
_UPPER_SLOPE, _EXTRA_LOWER_SLOPE, _BREAKPOINT = 0.15, 1.2, -4.0


@dataclass(frozen=True)
class EllipseTransform:
    """z holds the low edges, the high edges and the excess noise. Each field is shaped (axis,)."""

    low: Array
    high: Array
    floor: Array
    noise_estimate: Array
    # The expected distance from the outermost point to the edge, if there were no noise.
    spacing: Array
    size = 6

    @classmethod
    def from_points(cls, points: Array, floor: Array, default_noise: Array) -> Self:
        low, high = points.min(axis=0), points.max(axis=0)
        radii = (high - low) / 2
        noise = default_noise
        if len(points) > cls.size and (radii > 0).all():
            distances = np.hypot(*((points - low) / radii - 1).T)
            noise = radii * np.sqrt(np.mean((distances - 1) ** 2)) / 2
        spacing = radii * (np.pi / len(points)) ** 2 / 2
        return cls(low, high, floor, np.maximum(noise, floor), spacing)

    def constrain(self, z: Any, xp: Any = np) -> tuple[Any, Any, Any, Any]:
        """Map z, shaped (..., 6), to mu, s, sigma and the log Jacobian. `xp` is np or pt."""
        hinge = xp.logaddexp(0.0, _BREAKPOINT - z[..., 4:])
        log_ratio = _UPPER_SLOPE * z[..., 4:] - _EXTRA_LOWER_SLOPE * hinge
        excess = self.noise_estimate * xp.exp(log_ratio)
        excess_derivative = excess * (_UPPER_SLOPE - _EXTRA_LOWER_SLOPE * xp.expm1(-hinge))
        sigma = self.floor + excess
        edge_sd = sigma + self.spacing
        ratio = (self.noise_estimate + self.spacing) / edge_sd
        scale = _EDGE_SCALE * ratio**_EDGE_SCALE_EXPONENT
        u_low = edge_sd * xp.exp(scale * z[..., :2])
        u_high = edge_sd * xp.exp(scale * z[..., 2:4])
        v_low, v_high = sigma**2 / u_low, sigma**2 / u_high
        below, above = u_low - v_low, u_high - v_high

        mu = (self.low + self.high) / 2 + (above - below) / 2
        raw_radius = (self.high - self.low + above + below) / (2 * _SOFTPLUS_WIDTH * sigma)
        radius = xp.logaddexp(0.0, raw_radius)
        determinant = (u_low + v_low) * (u_high + v_high) * scale**2 * excess_derivative
        log_jacobian = xp.log(determinant / 2) + (raw_radius - radius)
        return mu, _SOFTPLUS_WIDTH * sigma * radius, sigma, log_jacobian.sum(axis=-1)
