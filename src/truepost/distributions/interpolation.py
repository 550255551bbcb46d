"""Transforms and splines for tabulating a CDF.

A CDF is interpolated as a normal score, which is linear for a normal distribution and keeps the
relative accuracy of the tails, against an arcsinh axis, which compresses heavy tails.

`fit_monotone_spline` is of fourth order, and needs smooth scores on adaptively chosen knots. A
saved table has few, irregular knots and any shape, so `Tabulated` uses the local PCHIP instead.
"""

from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from truepost.core.types import Array

# The range of a table in each tail, as a normal score. The probability beyond it is 1e-9.
MAX_TABLE_SCORE = 6.0


class ArcsinhTransform(NamedTuple):
    """t = arcsinh((x - center) / scale): linear near the center and logarithmic in the tails."""

    center: Array
    scale: Array

    def forward(self, x: ArrayLike) -> Array:
        return np.arcsinh(np.subtract(x, self.center) / self.scale)

    def inverse(self, t: Array) -> Array:
        return self.center + self.scale * np.sinh(t)


def compute_finite_scores(cdf: Array, min_probability: float) -> Array:
    """The normal scores of CDF values, with each tail probability at least `min_probability`."""
    return scipy.special.ndtri(cdf.clip(min_probability, 1 - min_probability))


def fit_monotone_spline(x: Array, y: Array) -> scipy.interpolate.CubicHermiteSpline:
    """A cubic spline with Hyman's (1983) slope limiter, which keeps it nondecreasing."""
    secants = np.pad(np.diff(y) / np.diff(x), 1, mode="edge")
    max_slopes = 3 * np.minimum(secants[1:], secants[:-1])
    slopes = scipy.interpolate.CubicSpline(x, y)(x, 1).clip(0, max_slopes)
    return scipy.interpolate.CubicHermiteSpline(x, y, slopes)
