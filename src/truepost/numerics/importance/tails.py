"""What the tail profiles tell importance sampling: propriety, shoulders and infinite moments."""

from collections.abc import Sequence

import numpy as np

from truepost.core.types import Array
from truepost.distributions.empirical import Empirical, mark_divergent
from truepost.errors import NoExactPosterior
from truepost.numerics.optimize.newton import LocalMaxima
from truepost.numerics.tail_analysis import TailProfiles, profile_axes, profile_tails
from truepost.numerics.target import Target

# Up to this dimension, tails are profiled whatever the evaluation limit.
_MAX_PROFILE_DIMENSION = 8
# The two profiles of a coordinate take about this many evaluations, times the squared dimension.
_PROFILE_COST = 300
# A shoulder is covered if it adds this fraction to a variance. Beyond this multiple of a profile's
# first distance, a covariance that covers it would be numerically singular.
_MIN_SHOULDER_FRACTION, _MAX_SHOULDER_DISTANCE = 0.01, 1e6
# Remote mass lies beyond this multiple of a profile's first distance, and has at least this log
# fraction of the mass there.
_MIN_REMOTE_DISTANCE, _MIN_REMOTE_LOG_FRACTION, _MAX_REMOTE_POINTS = 3, -11, 12


def analyze_tails(
    target: Target,
    mode: LocalMaxima,
    names: Sequence[str],
    may_diverge: Array | None,
    has_costly_tails: bool = False,
) -> TailProfiles:
    """Tail profiles from `mode`. Raises unless the integral is known or shown to be finite.

    Args:
        may_diverge: Shaped (d,). The mass is known to be finite where these coordinates are
            bounded. None if the density is a product of normalized terms.
        has_costly_tails: Whether to profile only where the mass may be infinite.
    """
    dimension = len(names)
    axes = np.zeros(0, int) if may_diverge is None else np.flatnonzero(may_diverge)
    max_axis_count = target.max_evaluations / (_PROFILE_COST * dimension**2)
    if (dimension <= _MAX_PROFILE_DIMENSION and not has_costly_tails) or (
        may_diverge is not None and dimension < max_axis_count
    ):
        tails = profile_tails(target, mode, is_coarse=True)
        tails.require_finite_mass(names)
        return tails
    tails = profile_axes(target, mode)
    tails.require_finite_mass(names)
    # A scan along the axes can establish infinite mass, but misses it along a curved ridge.
    if len(axes) > max_axis_count:
        raise NoExactPosterior(
            f"The density has an unnormalized term, such as a flat prior or a Potential, in "
            f"{len(axes)} of {dimension} parameters, too many to establish that its integral "
            "is finite."
        )
    if len(axes):
        profiles = profile_tails(target, mode, axes, is_coarse=True)
        profiles.require_finite_mass(names)
        tails = tails.replace_axes(profiles)
    return tails


def find_shoulders(tails: TailProfiles) -> Array:
    """At most one point for each axis, at which the contribution to a variance has a second peak.

    The slab under a spike need not be a mode, and may be too low in mass for the proposal to fit.
    """
    terms = tails.log_masses + 2 * np.log(tails.distances)
    inner = terms[:, 1:-1]
    is_peak = (inner > terms[:, :-2]) & (inner > terms[:, 2:])
    is_peak &= inner > terms[:, :1] + np.log(_MIN_SHOULDER_FRACTION)
    is_peak &= tails.distances[:, 1:-1] > 3 * tails.distances[:, :1]
    is_peak &= tails.distances[:, 1:-1] < _MAX_SHOULDER_DISTANCE * tails.distances[:, :1]
    # The two profiles of an axis are adjacent.
    scores = np.where(is_peak, inner, -np.inf).reshape(len(inner) // 2, -1)
    points = tails.points[:, 1:-1].reshape(*scores.shape, -1)
    return points[np.arange(len(scores)), scores.argmax(axis=1)][scores.max(axis=1) > -np.inf]


def find_remote_mass(tails: TailProfiles) -> tuple[Array, Array]:
    """Points far out on the profiles that still have mass, (m, d), and their log mass fractions.

    They are the heaviest few, and exist only where a tail is much heavier than a normal one.
    """
    log_fractions = tails.log_masses - tails.log_masses[:, :1]
    ratios = tails.distances / tails.distances[:, :1]
    is_remote = (ratios > _MIN_REMOTE_DISTANCE) & (ratios < _MAX_SHOULDER_DISTANCE)
    is_remote &= np.isfinite(log_fractions) & (log_fractions > _MIN_REMOTE_LOG_FRACTION)
    heaviest = np.argsort(-log_fractions[is_remote])[:_MAX_REMOTE_POINTS]
    return tails.points[is_remote][heaviest], log_fractions[is_remote][heaviest].clip(max=0)


def classify_moments(tails: TailProfiles, deviations: Array) -> Array:
    """Whether each mean diverges upward and downward, and whether each variance diverges.

    `deviations` holds differences from a typical value at the known points of `tails`, shaped
    (point, element). The result is shaped (2, 3, element): the established, then the undecided.
    """
    deviation = np.zeros((*tails.log_masses.shape, deviations.shape[1]))
    deviation[tails.log_masses > -np.inf] = deviations
    deviation /= np.abs(deviation[:, 0]).max(axis=0) + 1e-300
    log_factors = (
        np.log1p(deviation.clip(0)),
        np.log1p((-deviation).clip(0)),
        2 * np.log1p(np.abs(deviation)),
    )
    return np.any([tails.classify_integral(x) for x in log_factors], axis=2).swapaxes(0, 1)


def estimate_moments(
    sample: Empirical, tails: TailProfiles, tail_values: Array
) -> tuple[Array, Array]:
    """The sample mean and sd, except those that the tail profiles show to diverge."""
    deviations = tail_values - np.median(sample.values, axis=0)
    is_infinite, is_undecided = classify_moments(tails, deviations)
    mean, sd = sample.estimate_moments(has_variance=~(is_infinite[2] | is_undecided[2]))
    mean = np.ma.masked_where(is_undecided[:2].any(axis=0), mean)
    return mark_divergent(mean, np.ma.masked_where(is_undecided[2], sd), *is_infinite)
