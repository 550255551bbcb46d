"""A polynomial in place of a costly log density, in the bulk of a unimodal posterior.

With much data the log density is nearly quadratic, so the pilot sample determines it. Only the
points that are remote or have a large importance ratio then need the density itself.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.budget import get_budget
from truepost.core.types import Array
from truepost.distributions.base import ArrayFunction
from truepost.numerics.importance.proposal import Proposal
from truepost.numerics.importance.weighted_sample import WeightedSample
from truepost.numerics.polynomials import build_monomials, find_max_degree

# A quadratic is no better than the proposal, and monomials of a higher degree are ill-conditioned.
_MIN_DEGREE, _MAX_DEGREE = 3, 7
# Each coefficient needs this many points. With more terms, a fit costs as much as it saves.
_POINTS_PER_TERM, _MAX_TERM_COUNT = 5, 340
# One pilot point in this many is held out, to measure the error.
_HOLDOUT_STRIDE = 4
# The fractions of the mass that lie outside the ellipsoid, tried in turn.
_OUTER_MASSES = (0.01, 0.1)
# The density is evaluated where the polynomial's ratio exceeds this quantile of the pilot's.
_RATIO_QUANTILE = 0.99
# The points of one product, whose monomials fit the cache, and the nominal seconds of each.
_CHUNK_SIZE, _POINT_COST = 512, 3e-6


@dataclass
class Surrogate:
    """A log density. The polynomial is in (x - `center`) @ `whitening`, within the unit ball.

    Attributes:
        error: The rms relative error of the density, under the posterior.
    """

    log_density: ArrayFunction
    proposal: Proposal
    center: Array
    whitening: Array
    degree: int
    coefficients: Array
    max_log_ratio: float
    error: float = np.inf

    def __call__(self, points: Array) -> Array:
        get_budget().spend(_POINT_COST * len(points), "Importance sampling")
        values = self.predict(points)
        if (is_missing := np.isnan(values)).any():
            values[is_missing] = self.log_density(points[is_missing])
        return values

    def predict(self, points: Array) -> Array:
        """The polynomial at points shaped (n, d), or nan where the density must be evaluated."""
        z, values = (points - self.center) @ self.whitening, np.full(len(points), np.nan)
        inside = np.flatnonzero(np.square(z).sum(axis=1) < 1)
        for chunk in np.array_split(inside, len(inside) // _CHUNK_SIZE + 1):
            values[chunk] = self.coefficients @ build_monomials(z[chunk], self.degree)
        is_typical = values - self.proposal.log_density(points) < self.max_log_ratio
        return np.where(is_typical, values, np.nan)


def fit_surrogate(
    log_density: ArrayFunction, proposal: Proposal, pilot: WeightedSample, max_error: float
) -> Surrogate | None:
    """A least-squares fit to `pilot`, or None if its error on held-out points is too large."""
    points, weights, dimension = pilot.points, pilot.compute_weights(), pilot.points.shape[1]
    is_held_out = np.arange(len(points)) % _HOLDOUT_STRIDE == 0
    center = weights @ points
    try:
        whitening = np.linalg.inv(np.linalg.qr((points - center) * weights[:, None] ** 0.5, "r"))
    except np.linalg.LinAlgError:
        return None
    z = (points - center) @ whitening
    radii = np.linalg.norm(z, axis=1)
    max_log_ratio = np.quantile(pilot.log_ratios, _RATIO_QUANTILE, method="lower")
    offset = pilot.log_densities.max()
    for outer_mass in _OUTER_MASSES:
        radius = np.quantile(radii, 1 - outer_mass, weights=weights, method="inverted_cdf")
        is_fitted = (radii < radius) & ~is_held_out
        term_count = min(is_fitted.sum() // _POINTS_PER_TERM, _MAX_TERM_COUNT)
        degree = min(find_max_degree(dimension, term_count), _MAX_DEGREE)
        if degree < _MIN_DEGREE or not np.isfinite(pilot.log_densities[radii < radius]).all():
            continue
        terms = build_monomials(z[is_fitted] / radius, degree)
        moments = terms @ (pilot.log_densities[is_fitted] - offset)
        try:
            coefficients = scipy.linalg.cho_solve(scipy.linalg.cho_factor(terms @ terms.T), moments)
        except np.linalg.LinAlgError:
            continue
        coefficients[0] += offset
        surrogate = Surrogate(
            log_density, proposal, center, whitening / radius, degree, coefficients, max_log_ratio
        )
        predicted = surrogate.predict(points[is_held_out])
        errors = np.expm1(np.nan_to_num(predicted - pilot.log_densities[is_held_out]))
        surrogate.error = float(np.average(errors**2, weights=weights[is_held_out]) ** 0.5)
        if surrogate.error < max_error:
            return surrogate
    return None
