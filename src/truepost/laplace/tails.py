"""Probes far outside the sample, for infinite mass, unsampled mass and moments that may diverge."""

from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.laplace.annealing import WeightedDraws
from truepost.laplace.conditional import Approximations, Approximator
from truepost.laplace.marginal import MIN_DECAY_SLOPE, PROPRIETY_DROP, MarginalMode, Profile
from truepost.laplace.target import LaplaceFailure

# The distances along a ray, in sds. Their ratio is small enough to show the slope of another mode.
DISTANCES = np.r_[0, np.geomspace(4.5, 450, 13), 1.5e3, 1e4, 1e5, 1e6, 1e8]
# The coordinates with the heaviest tails at this distance get rays: as many as this many nominal
# seconds allow, within these limits.
SCREENING_DISTANCE, RAY_WORK, RAY_COORDINATE_LIMITS = 30.0, 0.15, (4, 48)
# A probe with less mass is ignored, as is a divisor's root beyond about 10 sds.
MIN_LOG_MASS = -50.0
# A path extends to this mass, at which the exponential of an effect outgrows an exponential scale.
MIN_PATH_LOG_MASS = -120.0
# The mass that a ray may show beyond every draw.
MAX_UNSAMPLED_MASS = 3e-3
# A moment is unknown if probes beyond every draw add this fraction of the sd or the variance to
# it, or if the last probe adds the second fraction, and over the third of what the one before adds.
MAX_UNSAMPLED_TERM, MAX_LAST_TERM, MAX_TERM_RATIO = 0.03, 1e-4, 0.5


@dataclass(frozen=True)
class TailPath:
    """Points (step, coordinate) that move outward along `coordinate`, and the mass near each."""

    coordinate: int
    points: Array
    log_masses: Array


def convert_profiles(approximator: Approximator, profiles: list[Profile]) -> list[TailPath]:
    paths = []
    for sides in zip(profiles[::2], profiles[1::2], strict=True):
        log_masses = [x.path.log_marginals + np.log(np.gradient(x.distances)) for x in sides]
        log_total = np.logaddexp.reduce(np.r_[log_masses[0], log_masses[1][1:]])
        for profile, values in zip(sides, log_masses, strict=True):
            coordinate = approximator.target.hyperparameters[profile.axis]
            points = approximator.build_typical_points(profile.path)
            paths.append(_create_path(coordinate, points, values - log_total))
    return paths


def trace_rays(approximator: Approximator, mode: MarginalMode) -> tuple[list[TailPath], Array]:
    """Straight lines from the center: along axes, and along the columns of the covariance.

    Returns the field's paths, and the points (n, coordinate) at which any line rises again, highest
    first. Raises if the mass along a line may be infinite.
    """
    target, center = approximator.target, mode.center
    factors, selected = (
        approximator.build_factors(center),
        _select_coordinates(approximator, center),
    )
    axes = np.equal.outer(selected, np.arange(len(target.field))).astype(float)
    whitened = factors.whiten_gradients(axes)
    columns = factors.unwhiten(whitened / np.linalg.norm(whitened, axis=1, keepdims=True))
    directions = np.r_[
        target.join_points(np.zeros(len(mode.sds)), np.r_[axes * factors.conditional_sds, columns]),
        target.join_points(np.diag(mode.sds), np.zeros((len(mode.sds), len(target.field)))),
    ]
    coordinates = np.tile(np.r_[np.tile(target.field[selected], 2), target.hyperparameters], 2)
    directions = np.r_[directions, -directions]
    origin = target.join_points(center.hyperparameters, center.means)
    values, rows = np.full((len(directions), len(DISTANCES)), -np.inf), np.arange(len(directions))
    # Where the variational form is needed, the density at the center is far from that of typical
    # draws, so each ray averages it over a pair of those.
    origins = origin
    if approximator.is_variational:
        origins = origin + np.outer([1, -1], approximator.build_typical_points(center) - origin)
    for step, distance in enumerate(DISTANCES):
        target.charge_work(len(origins) * len(rows))
        points = np.concatenate(origins[:, None] + distance * directions[rows])
        log_densities = target.evaluate(points[:, target.hyperparameters], points[:, target.field])
        values[rows, step] = log_densities[0].reshape(len(origins), -1).mean(axis=0)
        if not len(rows := rows[values[rows, step] > values[rows, 0] - PROPRIETY_DROP]):
            break
    values -= values[:, :1]
    # Each probe stands for the segment beyond it, on which the log density is taken to be linear.
    changes = np.diff(values, append=values[:, -1:])
    widths = np.diff(DISTANCES, append=2 * DISTANCES[-1]) * scipy.special.exprel(
        changes.clip(None, 0)
    )
    log_masses = values + np.log(widths / np.sqrt(2 * np.pi))
    paths = []
    for row in np.flatnonzero(np.isin(coordinates, target.field)):
        _require_decay(approximator, coordinates[row], values[row])
        points = origin + np.outer(DISTANCES, directions[row])
        paths.append(_create_path(coordinates[row], points, log_masses[row]))
    rises = np.where(np.diff(values)[:, 1:] > 0, values[:, 2:], -np.inf)
    rows = np.argsort(-rises.max(axis=1))[: np.isfinite(rises).any(axis=1).sum()]
    peaks = origin + DISTANCES[2 + rises[rows].argmax(axis=1), None] * directions[rows]
    return [x for x in paths if len(x.points)], peaks


def require_coverage(paths: list[TailPath], draws: WeightedDraws, names: Array) -> None:
    """Raise if a path shows mass beyond every draw."""
    for path in paths:
        drawn = draws.points[draws.weights > 0, path.coordinate]
        positions = path.points[:, path.coordinate]
        is_beyond = (positions < drawn.min()) | (positions > drawn.max())
        if np.exp(path.log_masses[is_beyond]).sum() > MAX_UNSAMPLED_MASS:
            raise LaplaceFailure(
                f"{names[path.coordinate]} has mass beyond every draw, in a heavy tail or a mode"
            )


def find_unknown_moments(
    log_masses: Array, values: Array, mean: Array, sd: Array, limits: tuple[Array, Array]
) -> Array:
    """Whether one path leaves the mean and the sd of each element in doubt, shaped (2, element).

    Args:
        log_masses: Those of the path, shaped (step,).
        values: The variable along it, shaped (step, element).
        limits: The lowest and the highest draw of each element.
    """
    values, log_masses = values[log_masses > MIN_LOG_MASS], log_masses[log_masses > MIN_LOG_MASS]
    z_scores = np.nan_to_num(np.abs(values - mean) / np.where(sd > 0, sd, np.inf), nan=np.inf)
    terms = np.exp(log_masses)[:, None] * np.array([z_scores, z_scores**2])
    is_beyond = ~((values >= limits[0]) & (values <= limits[1]))
    is_unknown = terms.sum(axis=1, where=is_beyond) > MAX_UNSAMPLED_TERM
    if len(values) > 1:
        is_unknown |= terms[:, -1] > np.maximum(MAX_LAST_TERM, MAX_TERM_RATIO * terms[:, -2])
    is_unknown[1] |= is_unknown[0]
    return is_unknown


def _create_path(coordinate: int, points: Array, log_masses: Array) -> TailPath:
    """The path without its first point, which is the center."""
    rows = 1 + np.flatnonzero(log_masses[1:] > MIN_PATH_LOG_MASS)
    return TailPath(coordinate, points[rows], log_masses[rows])


def _require_decay(approximator: Approximator, coordinate: int, values: Array) -> None:
    """A plateau at any level makes the mass infinite, unless a proper prior ends it."""
    slopes = np.diff(values[1:]) / np.diff(np.log(DISTANCES[1:]))
    if approximator.target.may_diverge[coordinate] and np.any(slopes > -1 - MIN_DECAY_SLOPE):
        raise LaplaceFailure(
            f"the density does not decay along {approximator.target.names[coordinate]}, so the "
            "posterior may be improper or multimodal"
        )


def _select_coordinates(approximator: Approximator, center: Approximations) -> Array:
    """The field's indices whose gradients are weakest far out. One colour is moved at a time."""
    target, colours = approximator.target, approximator.sparsity.colours
    count = int(
        np.clip(RAY_WORK / (4 * len(DISTANCES) * target.gradient_work), *RAY_COORDINATE_LIMITS)
    )
    indices = np.arange(len(colours))
    if len(indices) <= count:
        return indices
    sds, forces = approximator.build_factors(center).conditional_sds[0], []
    for steps in (SCREENING_DISTANCE * sds, -SCREENING_DISTANCE * sds):
        points = np.tile(center.means, (approximator.sparsity.colour_count, 1))
        points[colours, indices] += steps
        target.charge_work(len(points))
        forces.append(-steps * target.evaluate(center.hyperparameters, points)[1][colours, indices])
    order = np.argsort(np.minimum(*forces), kind="stable")
    return np.union1d(order[:count], order[target.may_diverge[target.field[order]]][:count])
