"""Tail analysis: whether the mass or a moment of a density is finite.

That depends on the density far outside the quadrature nodes. So each coordinate is stepped outward
while the others are maximized, as in a profile likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from truepost.core.types import Array
from truepost.errors import ImproperPosterior, UnresolvedMass
from truepost.numerics.optimize.newton import LocalMaxima, maximize_newton
from truepost.numerics.target import (
    MAX_ROUNDING_NOISE,
    Target,
    estimate_rounding_noise,
    is_near_exp_overflow,
    replace_nan_with_neg_inf,
)

# The distances of the steps of a profile from the mode, in sds.
_DISTANCES = np.array([2, 4, 8, 16, 32, 80, 250, 1e3, 5e3, 4e4, 5e5, 1e7, 1e9, 1e12])
# On a log scale, cancellation corrupts many densities from about 30, and overflow from 354. A
# profile includes these positions, so that it cannot skip to a smooth but false plateau.
_PROBE_POSITIONS = np.array([16, 23, 30, 330, 385, 690, 765])
# A profile ends once the log density has dropped by this much.
_MAX_LOG_DENSITY_DROP = 1e5
# An integrand that decays more slowly than distance^-(1 + _MIN_DECAY) counts as divergent.
_MIN_DECAY = 0.04
# Up to a numerical limit, a log integrand counts as flat if its slope is above -_FLAT_SLOPE, and as
# concave if its slope decreases by more than this fraction plus this amount in one step.
_FLAT_SLOPE = 2e-3
_CONCAVE_FRACTION, _CONCAVE_AMOUNT = 0.1, 0.01
# The fraction of the mass that may lie beyond a numerical limit.
_MAX_TRUNCATED_MASS = 1e-5


class DivergentTail(ImproperPosterior):
    """The density had no finite integral along coordinate `axis`, in the direction `sign`."""

    axis: int
    sign: int


@dataclass
class TailProfiles:
    """One profile for each problem, coordinate and direction, as arrays (profile, step, ...).

    Attributes:
        positions: The profiled coordinate.
        points: A typical point of the density at each position.
        log_masses: The log of the marginal density times the distance; -inf where it is unknown.
        is_unbounded: Whether the support extends past the last step, shaped (profile,).
        numerical_limits: The position where rounding or overflow begins, or ±inf; (profile,).
    """

    problem_index: Array
    axis: Array
    sign: Array
    positions: Array
    distances: Array
    points: Array
    log_masses: Array
    is_unbounded: Array
    numerical_limits: Array

    def classify_integral(self, log_factor: Array) -> tuple[Array, Array]:
        """Whether the density times a factor has an infinite integral, and whether it may have.

        `log_factor` is shaped (profile, step, element), and both results (profile, element). An
        integrand that has not decayed when a numerical limit ends the profile may still decay past
        it, so it counts as infinite only if its log is neither falling nor concave there.
        """
        terms = self.log_masses[..., None] + log_factor
        distances = np.broadcast_to(self.distances[..., None], terms.shape)
        # The last three steps at which the integrand is known, farthest first.
        is_usable, steps, is_available = np.isfinite(terms), [], []
        for _ in range(3):
            steps.append(np.where(is_usable, distances, 0).argmax(axis=1, keepdims=True))
            is_available.append(is_usable.any(axis=1))
            is_usable = is_usable & (distances < 0.8 * np.take_along_axis(distances, steps[-1], 1))
        term, distance = (
            np.take_along_axis(x, np.hstack(steps), axis=1).swapaxes(0, 1)
            for x in (terms, distances)
        )
        decay = (term[1] - term[0]) / np.log(distance[0] / distance[1])
        is_slow = (decay < _MIN_DECAY) & is_available[1] & self.is_unbounded[:, None]
        slope, earlier_slope = np.diff(term - np.log(distance), axis=0) / np.diff(distance, axis=0)
        min_slope = (1 - _CONCAVE_FRACTION) * earlier_slope - _CONCAVE_AMOUNT
        is_concave = is_available[2] & (slope < min_slope)
        profile_length = np.where(np.isfinite(self.log_masses), self.distances, 0).max(axis=1)
        is_truncated = np.isfinite(self.numerical_limits)[:, None] | (
            distance[0] < profile_length[:, None]
        )
        is_undecided = is_slow & is_truncated & (is_concave | (slope < -_FLAT_SLOPE))
        return is_slow & ~is_undecided, is_undecided

    def require_finite_mass(self, names: Sequence[str], is_joint: bool = True) -> None:
        """Unless `is_joint`, each problem is one coordinate of a product of densities."""
        is_infinite, is_undecided = self.classify_integral(np.zeros(1))
        # A very diffuse proper prior is nearly flat too, so the mass gets a stricter test.
        is_flat = np.any(self.classify_integral(-0.9 * np.log(self.distances)[..., None]), axis=0)
        for profile in np.flatnonzero(
            is_infinite[:, 0] & (is_flat[:, 0] | np.isinf(self.numerical_limits))
        ):
            error = DivergentTail(
                "The posterior is improper: its density does not decay fast enough to have a "
                f"finite integral as {self._describe_direction(profile, names)}."
            )
            error.axis = int(self.axis[profile] if is_joint else self.problem_index[profile])
            error.sign = int(self.sign[profile])
            raise error
        self._require_no_truncated_mass((is_infinite | is_undecided)[:, 0], names)

    def require_negligible_remainder(self, log_mass: Array, names: Sequence[str]) -> None:
        """Raise NoExactPosterior if non-negligible mass lies beyond a numerical limit."""
        last = np.where(np.isfinite(self.log_masses), self.distances, 0).argmax(1, keepdims=True)
        log_remainder = (
            np.take_along_axis(self.log_masses, last, axis=1)[:, 0] - log_mass[self.problem_index]
        )
        self._require_no_truncated_mass(
            (log_remainder > np.log(_MAX_TRUNCATED_MASS)) | np.isinf(log_remainder), names
        )

    def replace_axes(self, other: TailProfiles) -> TailProfiles:
        """These profiles of one mode, with those of `other` for the coordinates that it has."""
        rows, arrays = np.isin(self.axis, other.axis), []
        for field in fields(self):
            arrays.append(getattr(self, field.name).copy())
            arrays[-1][rows] = getattr(other, field.name)
        return TailProfiles(*arrays)

    def _require_no_truncated_mass(self, has_mass: Array, names: Sequence[str]) -> None:
        for profile in np.flatnonzero(np.isfinite(self.numerical_limits) & has_mass):
            raise UnresolvedMass(
                f"The posterior still has mass as {self._describe_direction(profile, names)} "
                "past the point where its density can be computed."
            )

    def _describe_direction(self, profile: np.integer, names: Sequence[str]) -> str:
        return f"{names[self.axis[profile]]} {'rises' if self.sign[profile] > 0 else 'falls'}"


def profile_tails(
    target: Target, modes: LocalMaxima, axes: Array | None = None, is_coarse: bool = False
) -> TailProfiles:
    """Profile the sorted `axes`, by default all, in both directions from each of the modes.

    With `is_coarse`, a step at which the density falls steeply is maximized only roughly. That
    suffices to classify an integral, but not to place quadrature nodes in a tail.
    """
    count, dimension = modes.points.shape
    axes = np.arange(dimension) if axes is None else axes
    start = modes[np.repeat(np.arange(count), 2 * len(axes))]
    profiles = np.arange(len(start))
    axis, sign = axes[profiles // 2 % len(axes)], 2.0 * (profiles % 2) - 1
    origin, scale = start.points[profiles, axis], start.scales[profiles, axis]
    probe_distances = _PROBE_POSITIONS - (sign * origin)[:, None]
    probe_distances[(probe_distances < 0.1 * scale[:, None]) | (np.abs(origin) > 100)[:, None]] = (
        np.inf
    )
    distances = np.sort(np.column_stack([scale[:, None] * _DISTANCES, probe_distances]), axis=1)
    distances = np.minimum(distances, scale[:, None] * _DISTANCES[-1])
    positions = origin[:, None] + sign[:, None] * distances

    if dimension == 1:
        points = positions[..., None]
        log_densities, log_volumes = target(points, start.problem_index), np.zeros(positions.shape)
        noise = np.zeros(positions.shape)
        far_indices = np.nonzero(
            _is_far(positions, distances)
            & (log_densities > start.log_densities[:, None] - _MAX_LOG_DENSITY_DROP)
        )
        steps = np.minimum(distances, 1)[far_indices][:, None]
        noise[far_indices] = estimate_rounding_noise(
            target, points[far_indices], steps, start.problem_index[far_indices[0]]
        )
    else:
        points, log_densities, log_volumes, noise = _maximize_profiles(
            target, start, axis, positions, distances, is_coarse
        )

    is_noisy = (noise > MAX_ROUNDING_NOISE) & _is_far(positions, distances)
    is_stopped = np.logical_or.accumulate(is_noisy | ~np.isfinite(log_densities), axis=1)
    is_negligible = np.logical_or.accumulate(
        log_densities < start.log_densities[:, None] - _MAX_LOG_DENSITY_DROP, axis=1
    )
    is_unknown = is_stopped | (noise > MAX_ROUNDING_NOISE) | (np.cumsum(is_negligible, axis=1) > 1)
    log_masses = np.where(
        is_unknown,
        -np.inf,
        replace_nan_with_neg_inf(log_densities + log_volumes + np.log(distances)),
    )

    stop_index = is_stopped.argmax(axis=1)
    is_truncated = is_stopped[:, -1] & ~is_negligible[profiles, stop_index - 1] | is_stopped[:, 0]
    last_position = np.where(stop_index > 0, positions[profiles, stop_index - 1], origin)
    # Minus infinity is the edge of the support, unless it comes where overflow does.
    has_overflowed = (np.abs(origin) < 100) & is_near_exp_overflow(last_position)
    # So is nan, but only for a coordinate too small to upset the arithmetic on a log scale.
    has_failed = np.isnan(log_densities[profiles, stop_index]) & (
        np.abs(positions[profiles, stop_index]) > 10
    )
    # Past 30 on a log scale a probability rounds to 1, which only matters if the density is low.
    is_saturated = (
        (np.abs(origin) < 20) & (np.abs(last_position) > 29.5) & (np.abs(last_position) < 37)
    )
    is_saturated &= log_densities[profiles, stop_index - 1] < start.log_densities - 10
    has_numerical_limit = is_truncated & (
        is_noisy[profiles, stop_index] | has_overflowed | has_failed | is_saturated
    )
    farthest = np.where(np.isfinite(log_masses), distances, 0).max(axis=1)
    is_unbounded = has_numerical_limit | (~is_truncated & (farthest > 15 * scale))
    numerical_limits = np.where(has_numerical_limit, last_position, sign * np.inf)
    return TailProfiles(
        start.problem_index,
        axis,
        sign,
        positions,
        distances,
        points,
        log_masses,
        is_unbounded,
        numerical_limits,
    )


def profile_axes(target: Target, mode: LocalMaxima) -> TailProfiles:
    """Scan every coordinate in both directions from near one mode, with the others fixed.

    The origin is a random point: along a line through the mode itself, such as the axis of a
    funnel, the integral can diverge although that line has no mass.
    """
    axes = np.arange(mode.points.shape[1])
    offset = mode.cov_factors[0] @ np.random.default_rng(0).uniform(-1, 1, len(axes))
    candidates = mode.points[0] + np.array([1, -1, 0.1, -0.1, 0])[:, None] * offset
    log_densities = target(candidates[None], mode.problem_index[:1])[0]
    index = np.isfinite(log_densities).argmax()
    center, mode = candidates[index], replace(mode, log_densities=log_densities[[index]])

    def evaluate_along_axis(x: Array, axis: Array) -> Array:
        points = np.where(axes == axis[:, None], x, center)
        return target(points, mode.problem_index[0 * axis])

    starts = replace(
        mode[0 * axes],
        points=center[:, None],
        cov_factors=mode.scales[0, :, None, None],
        problem_index=axes,
    )
    tails = profile_tails(replace(target, log_density=evaluate_along_axis), starts)
    points = np.where(axes == tails.problem_index[:, None, None], tails.points, center)
    return replace(tails, axis=tails.problem_index, points=points)


def _is_far(positions: Array, distances: Array) -> Array:
    return (np.abs(positions) > 15) & (distances > 5)


def _maximize_profiles(
    target: Target,
    start: LocalMaxima,
    axis: Array,
    positions: Array,
    distances: Array,
    is_coarse: bool,
) -> tuple[Array, Array, Array, Array]:
    """At each position: a typical point, the maximum, its log volume and its rounding noise."""
    count, dimension = start.points.shape
    profiles = np.arange(count)
    free_axes = np.array([np.delete(np.arange(dimension), fixed) for fixed in range(dimension)])[
        axis
    ]
    order = np.column_stack([axis, free_axes])
    factor = triangularize(np.take_along_axis(start.cov_factors, order[..., None], axis=1))
    inverse_order = np.argsort(order, axis=1)
    free_values, cov_factors = (
        np.take_along_axis(start.points, free_axes, axis=1),
        factor[:, 1:, 1:].copy(),
    )
    drift = factor[:, 1:, 0] / factor[:, :1, 0]
    fixed_values, last_move = start.points[profiles, axis], np.zeros(free_values.shape)

    def assemble_points(free: Array, profile: Array) -> Array:
        shape = (len(profile), *[1] * (free.ndim - 2), -1)
        fixed = np.broadcast_to(fixed_values[profile].reshape(shape), (*free.shape[:-1], 1))
        joined = np.concatenate([fixed, free], axis=-1)
        return np.take_along_axis(joined, inverse_order[profile].reshape(shape), axis=-1)

    def density(free: Array, profile: Array) -> Array:
        return target(assemble_points(free, profile), start.problem_index[profile])

    points = np.repeat(start.points[:, None], positions.shape[1], axis=1)
    log_densities, log_volumes = np.full((2, *positions.shape), -np.inf)
    noise = np.zeros(positions.shape)
    active = profiles
    for step in range(positions.shape[1]):
        stride = positions[active, step] - fixed_values[active]
        fixed_values[active] = positions[active, step]
        # The conditional mode may be linear, constant or logarithmic in the distance.
        moves = np.stack([drift[active] * stride[:, None], last_move[active]], axis=1)
        guesses = free_values[active, None] + np.concatenate(
            [moves, 0 * moves[:, :1], 4 * moves], axis=1
        )
        values = density(guesses, active)
        guess = guesses[np.arange(len(active)), replace_nan_with_neg_inf(values).argmax(axis=1)]
        ceilings = log_densities[active, step - 1] if is_coarse and step else None
        maxima = maximize_newton(
            density, guess, cov_factors[active], active, iterations=12, ceilings=ceilings
        )
        is_finite = np.isfinite(maxima.log_densities)
        log_densities[active, step] = np.where(is_finite, maxima.log_densities, values[:, 2])
        log_volumes[active, step] = np.where(
            maxima.is_converged, maxima.log_masses - maxima.log_densities, -np.inf
        )
        points[active, step] = assemble_points(
            maxima.points + maxima.cov_factors.mean(axis=2), active
        )
        steps = np.column_stack([np.minimum(distances[active, step], 1), maxima.scales])
        steps = np.take_along_axis(steps, inverse_order[active], axis=1)
        noise[active, step] = estimate_rounding_noise(
            target, assemble_points(maxima.points, active), steps, start.problem_index[active]
        )
        last_move[active] = maxima.points - free_values[active]
        drift[active] = last_move[active] / stride[:, None]
        free_values[active], cov_factors[active] = maxima.points, maxima.cov_factors
        is_noisy = (noise[active, step] > MAX_ROUNDING_NOISE) & _is_far(
            fixed_values[active], distances[active, step]
        )
        is_significant = maxima.log_densities > start.log_densities[active] - _MAX_LOG_DENSITY_DROP
        has_next_step = distances[active, step] < distances[active, -1]
        log_densities[active[~has_next_step], step + 1 :] = maxima.log_densities[
            ~has_next_step, None
        ]
        active = active[is_significant & ~is_noisy & has_next_step]
        if not len(active):
            break
    return points, log_densities, log_volumes, noise


def triangularize(cov_factors: Array) -> Array:
    """Lower Cholesky factors of the same covariances, shaped (..., d, d)."""
    lower = np.linalg.qr(cov_factors.mT, mode="r").mT
    return lower * np.sign(np.diagonal(lower, axis1=-2, axis2=-1))[..., None, :]
