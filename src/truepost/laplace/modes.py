"""Search for mass that the proposal does not cover: other modes, and ridges without an end."""

from itertools import combinations

import numpy as np

from truepost.core.types import Array
from truepost.laplace.conditional import Approximations
from truepost.laplace.marginal import MarginalMode, maximize_marginal
from truepost.laplace.proposal import JointProposal
from truepost.laplace.target import LaplaceFailure
from truepost.score.symmetries import list_symmetries

# Starts lie at these multiples of the field's sds, in pairs of opposite points.
DISPERSIONS = np.array([2.0, 6.0, 20.0, 100.0])
# The same for the hyperparameters, if a Hessian takes less than these nominal seconds.
HYPERPARAMETER_DISPERSIONS, MAX_CHEAP_HESSIAN_WORK = np.array([5.0, 12.0]), 2e-3
MAX_PEAK_STARTS, MAX_SYMMETRY_STARTS, MAX_EVALUATIONS = 4, 4, 50
# The symmetries that are screened take at most these nominal seconds.
SYMMETRY_WORK = 0.3
# Two points are distinct if they are this many sds apart on some axis. A density that is as high at
# the second distance as at the mode is a ridge.
MIN_DISTANCE, RIDGE_DISTANCE = 2.0, 15.0
# A local maximum is fitted if it is at most this far below the mode, and so many are at most.
MAX_DROP, MAX_FIT_COUNT, MAX_CLIMB_COUNT, MAX_HESSIAN_COUNT = 40.0, 6, 2, 5
# A mode matters if it adds this fraction to a variance. It is not covered if a barrier of this
# depth separates it from the proposal's field, or if its log weight exceeds the center's by this.
MAX_VARIANCE_FRACTION, MIN_BARRIER, MAX_LOG_WEIGHT_EXCESS = 3e-3, 0.5, 3.0
SD_DRAW_COUNT, BARRIER_POINT_COUNT = 32, 11


def require_single_mode(proposal: JointProposal, peaks: Array, rng: np.random.Generator) -> None:
    """Raise if optimization from `peaks` (n, coordinate) or other starts finds uncovered mass."""
    approximator, mode, target = proposal.approximator, proposal.mode, proposal.target
    origin = target.join_points(mode.center.hyperparameters, mode.center.means)
    noise = rng.standard_normal((SD_DRAW_COUNT, len(target.field)))
    offsets = approximator.build_factors(mode.center).unwhiten(noise)
    sds = target.join_points(mode.sds, offsets.std(axis=0, keepdims=True))
    moves = target.join_points(0 * mode.sds, DISPERSIONS[:, None] * offsets[: len(DISPERSIONS)])
    if proposal.size and approximator.hessian_work < MAX_CHEAP_HESSIAN_WORK:
        signs = rng.choice([-1, 1], (len(HYPERPARAMETER_DISPERSIONS), proposal.size))
        steps = HYPERPARAMETER_DISPERSIONS[:, None] * signs * mode.sds
        moves = np.r_[moves, target.join_points(steps, 0 * offsets[: len(steps)])]
    images = _find_symmetric_points(proposal, origin, sds)
    points = np.r_[origin, origin + moves, origin - moves, peaks[:MAX_PEAK_STARTS], images]
    ends = approximator.create_starts(points, mode.center)
    ends.means, values = approximator.maximize_fields(ends, MAX_EVALUATIONS)
    points = target.join_points(ends.hyperparameters, ends.means)
    distances = np.abs(points - points[0]) / sds
    is_at_center = (ends.hyperparameters == mode.center.hyperparameters).all(axis=1)
    is_ridge = is_at_center & (distances.max(axis=1) > RIDGE_DISTANCE) & (values > values[0] - 1)
    if target.may_diverge.any() and is_ridge.any():
        raise LaplaceFailure(
            f"the density is as high at a distant value of "
            f"{target.names[distances[is_ridge][0].argmax()]} as at the mode, so the posterior "
            "is multimodal or improper"
        )
    # Joint densities at different hyperparameters are not comparable.
    is_high = values > np.where(is_at_center, values[0] - MAX_DROP, -np.inf)
    rows: list[int] = [0]
    for row in np.lexsort((-values, ~is_at_center)):
        if (
            is_high[row]
            and (np.abs(points[row] - points[rows]) / sds).max(axis=1).min() > MIN_DISTANCE
        ):
            rows.append(row)
    if len(rows) > 1:
        starts = ends[rows[1 : 1 + 2 * MAX_FIT_COUNT]]
        _examine_fits(
            proposal,
            approximator.fit_fields(starts.hyperparameters, starts, MAX_HESSIAN_COUNT),
            origin,
            sds,
        )
    if (fits := _fit_swapped_scales(proposal)) is not None:
        is_uncovered = [
            value > -np.inf and not _is_covered(proposal, fits[row])
            for row, value in enumerate(fits.log_marginals)
        ]
        if any(is_uncovered):
            _examine_fits(proposal, fits[np.array(is_uncovered)], origin, sds)


def _fit_swapped_scales(proposal: JointProposal) -> Approximations | None:
    """Fits with two scales exchanged: either of them may explain the same variance in the data."""
    target, center = proposal.target, proposal.mode.center
    values, scales = center.hyperparameters[0], target.is_constrained[target.hyperparameters]
    pairs = sorted(combinations(np.flatnonzero(scales), 2), key=lambda x: -np.ptp(values[list(x)]))
    points = np.tile(values, (min(len(pairs), MAX_FIT_COUNT), 1))
    for point, (first, second) in zip(points, pairs, strict=False):
        point[[first, second]] = point[[second, first]]
    return proposal.approximator.fit_fields(points, center) if pairs else None


def _examine_fits(proposal: JointProposal, fits: Approximations, origin: Array, sds: Array) -> None:
    mode, target = proposal.mode, proposal.target
    fits = fits[np.argsort(-fits.log_marginals)]
    fits = fits[fits.log_marginals > mode.center.log_marginals[0] - MAX_DROP]
    uncovered = [fits[row] for row in range(len(fits)) if not _is_covered(proposal, fits[row])]
    is_cheap = proposal.approximator.hessian_work < MAX_CHEAP_HESSIAN_WORK
    for fit in [*uncovered, *(fits[x] for x in range(len(fits)) if is_cheap)][:MAX_CLIMB_COUNT]:
        other = maximize_marginal(proposal.approximator, fit) or MarginalMode(fit, mode.covariance)
        distances = (
            np.abs(target.join_points(other.center.hyperparameters, other.center.means) - origin)
            / sds
        )
        log_ratio = other.log_mass - mode.log_mass
        is_significant = np.exp(log_ratio) * distances.max() ** 2 > MAX_VARIANCE_FRACTION
        if (
            is_significant
            and distances.max() > MIN_DISTANCE
            and not _is_covered(proposal, other.center)
        ):
            raise LaplaceFailure(
                f"the posterior is multimodal: a second mode, {distances.max():.0f} sds away in "
                f"{target.names[distances.argmax()]}, has about {np.exp(log_ratio):.1g} times the "
                "mass of the first"
            )


def _is_covered(proposal: JointProposal, fit: Approximations) -> bool:
    """Whether the proposal draws these hyperparameters often enough, and this field given them."""
    pair = Approximations.concatenate([proposal.mode.center, fit])
    log_proposals = proposal.compute_log_density(proposal.compute_scores(pair.hyperparameters))
    if proposal.size and np.diff(pair.log_marginals - log_proposals)[0] > MAX_LOG_WEIGHT_EXCESS:
        return False
    expected = proposal.approximate_fields(fit.hyperparameters).means[0]
    segment = np.linspace(expected, fit.means[0], BARRIER_POINT_COUNT)
    proposal.target.charge_work(len(segment))
    values = proposal.target.evaluate(fit.hyperparameters, segment)[0]
    return bool(values.min() >= values[[0, -1]].min() - MIN_BARRIER)


def _find_symmetric_points(proposal: JointProposal, origin: Array, sds: Array) -> Array:
    """The highest distinct images (n, coordinate) of `origin` under sign flips and label swaps."""
    target = proposal.target
    values = {str(i): x for i, x in enumerate(target.graph.split_points(origin).values())}
    symmetries = list_symmetries(values, set())[: int(SYMMETRY_WORK / target.gradient_work) + 1]
    images = np.array([np.concatenate([*x.apply(values).values()], axis=None) for x in symmetries])
    images = images[(np.abs(images - origin) / sds).max(axis=1) > MIN_DISTANCE]
    points = np.r_[origin, images]
    target.charge_work(len(points))
    densities = target.evaluate(points[:, target.hyperparameters], points[:, target.field])[0]
    order = np.argsort(-densities[1:])
    # An image with other hyperparameters costs a fit, so it must already be plausible.
    is_moved = (images != origin)[:, target.hyperparameters].any(axis=1)
    is_plausible = ~is_moved | (densities[1:] > densities[0] - MAX_DROP)
    return images[order[is_plausible[order]][:MAX_SYMMETRY_STARTS]]
