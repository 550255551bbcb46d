"""Measure the error of a block's rules against finer ones, and select rules to meet a tolerance."""

from collections.abc import Callable
from functools import cache

import numpy as np

from truepost.core.types import Array
from truepost.derive.conditionals.groups.block import Block, Settings
from truepost.derive.conditionals.groups.density import BoundDensity
from truepost.derive.conditionals.groups.roots import find_root_starts
from truepost.numerics.groups.centering import Frame
from truepost.numerics.groups.integrator import Estimate
from truepost.numerics.groups.prediction import FramePredictor

# By dimension, the points at which rules are compared. Reference rules grow with the dimension.
COMPARED_POINTS = {1: 24, 2: 10, 3: 4}
# The first rule meets the tolerance at this fraction of the points.
FIRST_RULE_COVERAGE = 0.6
# The largest measured ratio of true to estimated error is multiplied by this, and then clipped.
ERROR_SCALE_MARGIN, ERROR_SCALE_LIMITS = 1.5, (3e-3, 1e3)
# A reference rule is refined until its own error is below this fraction of the tolerance.
REFERENCE_TOLERANCE_FRACTION = 0.2
# The points at which other modes are sought, and the distances of the starts in sds.
MODE_SEARCH_POINTS, START_DISTANCES = 4, (4, 12, 40, 400)
# The initial scale, in sds of the known mode, of a search for a spike.
SPIKE_SCALE = 1e-6


def calibrate_block(
    block: Block, points: Array, unconstrain: Callable[[Array], Array], tolerance: float
) -> None:
    """Set `block.settings` from `points` that are spread like the posterior."""
    integrator, weights = block.integrator, block.multiplicity
    bound = block.density.bind(points)
    frame = block.find_frames(bound, points)[0]
    frame = integrator.recenter(integrator.integrate(bound, frame, block.settings.level))
    predictor = FramePredictor.fit(unconstrain, points, frame)
    kept = slice(COMPARED_POINTS[integrator.dimension])
    points, bound, frame = points[kept], bound.select_points(kept), frame[kept]
    first = predictor.predict_frames(points)[0] if predictor else frame

    @cache
    def get_reference(level: int) -> Estimate:
        return _compute_reference(block, bound, frame, level, tolerance)

    scales, first_level = np.ones(integrator.level_count), None
    for level in range(integrator.level_count - 1):
        estimate = integrator.integrate(bound, first if first_level is None else frame, level)
        reference = get_reference(integrator.get_reference_level(level))
        error, estimated = weights @ _compare(block, estimate, reference), weights @ estimate.error
        ratio = np.nan_to_num(error / estimated, nan=0)[~(error < tolerance / 100)].max(initial=0)
        scales[level] = np.clip(ERROR_SCALE_MARGIN * ratio, *ERROR_SCALE_LIMITS)
        is_accepted = np.maximum(error, scales[level] * estimated) < tolerance
        if first_level is None and is_accepted.mean() >= FIRST_RULE_COVERAGE:
            first_level = level
        if is_accepted.all():
            break
    block.settings = Settings(level if first_level is None else first_level, scales, predictor)


def measure_errors(
    block: Block, bound: BoundDensity, estimate: Estimate, tolerance: float
) -> tuple[Array, Array]:
    """The error in the summed log integrals, and the largest in any group's draws, by point."""
    integrator, errors = block.integrator, np.empty((2, len(estimate.level)))
    frame = integrator.recenter(estimate)
    levels = np.array([integrator.get_reference_level(x) for x in estimate.level.tolist()])
    for level in np.unique(levels).tolist():
        points = np.flatnonzero(levels == level)
        selected = bound.select_points(points)
        reference = _compute_reference(block, selected, frame[points], level, tolerance)
        errors[0, points] = block.multiplicity @ _compare(block, estimate[points], reference)
        errors[1, points] = integrator.measure_draw_error(selected, frame[points], level).max(
            axis=0
        )
    return errors[0], errors[1]


def measure_missed_mass(block: Block, points: Array, estimate: Estimate) -> float:
    """The mean relative mass, summed over groups, of modes that the reference rule cannot see."""
    if block.density.is_log_concave:
        return 0.0
    integrator, kept = block.integrator, slice(MODE_SEARCH_POINTS)
    bound, estimate = block.density.bind(points[kept]), estimate[kept]
    known, dimension = integrator.recenter(estimate), integrator.dimension
    offsets = np.kron(np.eye(dimension), np.outer([-1, 1], START_DISTANCES).ravel())
    signs = 1 - 2 * np.indices((2,) * dimension).reshape(dimension, -1)[:, 1:, None, None]
    distant = np.hstack([known.transform(offsets), signs * known.center[:, None]])
    roots = find_root_starts(block.density, points[kept], known.center)
    centers = np.hstack([distant, roots, roots])
    scales = np.where(
        np.arange(centers.shape[1]) < centers.shape[1] - roots.shape[1], 1, SPIKE_SCALE
    )
    # Each start is one more copy of the points.
    copies = np.tile(np.arange(bound.point_count), len(scales))
    bound, known = bound.select_points(copies), known[copies]
    centers = centers.swapaxes(1, 2).reshape(known.center.shape)
    start = Frame(centers, known.factor * scales.repeat(len(copies) // len(scales)))
    modes, is_converged = integrator.find_frames(bound, start)
    log_mass = integrator.integrate(bound, modes, 0).log_mass - estimate.log_mass[:, copies]
    is_missed = is_converged & ~integrator.is_resolved(known, modes) & ~np.isnan(log_mass)
    missed = np.exp(np.minimum(log_mass, 0)) * is_missed
    missed = np.nan_to_num(missed).reshape(len(missed), len(scales), -1).max(axis=1)
    return float((block.multiplicity @ missed).mean())


def _compute_reference(
    block: Block, bound: BoundDensity, frame: Frame, level: int, tolerance: float
) -> Estimate:
    """In one dimension, where nodes are cheap, the rule at `level` is refined further."""
    integrator = block.integrator
    reference = integrator.integrate(bound, frame, level)
    for finer in range(level + 1, integrator.level_count if integrator.dimension == 1 else 0):
        error = block.multiplicity @ reference.error
        if not len(points := np.flatnonzero(error > REFERENCE_TOLERANCE_FRACTION * tolerance)):
            break
        reference[points] = integrator.integrate(bound.select_points(points), frame[points], finer)
    return reference


def _compare(block: Block, estimate: Estimate, reference: Estimate) -> Array:
    """The error of each log integral. A reference in several dimensions is only somewhat finer."""
    difference = np.abs(estimate.log_mass - reference.log_mass)
    return difference + (reference.error if block.integrator.dimension == 1 else difference)
