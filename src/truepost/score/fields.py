"""Vector fields along single coordinates, whose Stein terms have mean 0 under the posterior.

The field with speed m(x) along coordinate i has the term t = m ∂ᵢ log p + ∂ᵢ m. For any function f
of one coordinate j, E[f t + [i = j] f' m] = 0. All quantities are in standardized coordinates.
"""

from dataclasses import dataclass, field

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.score.hierarchy import Hierarchy
from truepost.score.sample import Sample, evaluate_replaced, split_into_blocks
from truepost.score.smoothness import Smoothness

# The distance, in scales, over which the speed rises from 0 at a bound.
BOUND_LENGTH = 0.7
# Each coordinate without a usable gradient costs two evaluations of the density for each draw.
MAX_IRREGULAR_COUNT = 128
# Candidate steps of a finite-difference term, in scales, and the draws that choose among them.
STEP_CANDIDATES = (1.5, 1.0, 0.6, 0.3, 0.1, 0.02, 0.004)
STEP_SELECTION_DRAW_COUNT = 250
# A score is damped if its kurtosis exceeds this. The Laplace distribution has 6.
MAX_UNDAMPED_KURTOSIS = 10
# A local and a global scale, as in a horseshoe prior, and one more.
DAMPING_PREDICTOR_COUNT = 3
# The correlation with log |score| that a coordinate needs to enter the damping.
MIN_DAMPING_CORRELATION = 0.2
# A score that is large only at rare draws is damped where this fraction of its largest terms lie,
# by the coordinates whose mean at those draws exceeds MIN_EXTREME_POSITION scales.
EXTREME_FRACTION, MIN_EXTREME_POSITION = 0.01, 0.7
# That damping starts this many sds along their combination, and has this exponential rate per sd.
EXTREME_DAMPING_START, EXTREME_DAMPING_RATE = 1.3, 2.0
# Fields that move a hyperparameter at a speed proportional to a scale: at most their product.
MAX_SCALE_COUNT, MAX_HYPERPARAMETER_COUNT = 6, 12
# Translations are built for variables up to this size, and for this many coordinates in all.
MAX_LOCATION_SIZE, MAX_LOCATION_COUNT = 16, 48


@dataclass(frozen=True)
class FiniteStep:
    """Replaces the derivative along a coordinate by moves of ±`length`, in scales.

    `forward` and `backward`, shaped (draw,), are twice Barker's acceptance probabilities. By
    detailed balance, E[f(z + length / 2) forward - f(z - length / 2) backward] = 0 for any density.
    """

    length: float
    forward: Array
    backward: Array


@dataclass(frozen=True)
class Fields:
    """`terms` and `speeds` are shaped (field, draw), and `coordinates` (field,).

    `steps` holds the fields, by index, that use finite steps.
    """

    coordinates: Array
    terms: Array
    speeds: Array
    steps: dict[int, FiniteStep] = field(default_factory=dict)


def build_base_fields(sample: Sample, smoothness: Smoothness, positions: Array) -> Fields:
    """One field for each continuous coordinate, except irregular ones beyond the budget.

    `positions` holds the standardized draws, shaped (coordinate, draw).
    """
    is_included = ~sample.layout.is_discrete
    if smoothness.is_irregular.sum() > MAX_IRREGULAR_COUNT:
        is_included &= ~smoothness.is_irregular
    coordinates = np.flatnonzero(is_included)
    terms = sample.scores.T[coordinates] * sample.scale[coordinates, None]
    speeds, steps = np.ones_like(terms), {}
    for index, coordinate in enumerate(coordinates.tolist()):
        if smoothness.is_irregular[coordinate]:
            steps[index] = step = _choose_finite_step(sample, coordinate)
            terms[index] = (step.forward - step.backward) / step.length
            speeds[index] = (step.forward + step.backward) / 2
            continue
        for side, bound in ((1, smoothness.lower[coordinate]), (-1, smoothness.upper[coordinate])):
            if np.isfinite(bound):
                distance = np.abs(sample.points[:, coordinate] - bound) / sample.scale[coordinate]
                factor = -np.expm1(-distance / BOUND_LENGTH)
                derivative = side * (1 - factor) / BOUND_LENGTH
                terms[index] = terms[index] * factor + speeds[index] * derivative
                speeds[index] *= factor
    fields = Fields(coordinates, terms, speeds, steps)
    _damp_heavy_tails(fields, positions)
    _damp_rare_extremes(fields, positions)
    return fields


def build_hierarchical_fields(
    sample: Sample, hierarchy: Hierarchy, is_smooth: Array, positions: Array
) -> Fields:
    """The fields that, with the base fields, span the centered and non-centered directions.

    Changing a scale in the other parameterization dilates the group effects about their location,
    and changing a location moves it at a speed that is proportional to the scale.
    """
    dilated = np.flatnonzero(hierarchy.is_group_effect & is_smooth)
    residuals = (sample.points[:, dilated] - hierarchy.locations[:, dilated]).T
    coordinates = [dilated]
    terms = [1 + residuals * sample.scores.T[dilated]]
    speeds = [residuals / sample.scale[dilated, None]]
    others = np.flatnonzero(is_smooth & ~hierarchy.is_group_effect)
    others = others[np.argsort(sample.layout.variable_size[others], kind="stable")]
    for scale in hierarchy.scale_coordinates[:MAX_SCALE_COUNT]:
        moved = others[others != scale][:MAX_HYPERPARAMETER_COUNT]
        speed = np.exp(np.minimum(positions[scale] * sample.scale[scale], 3))
        coordinates.append(moved)
        terms.append(speed * sample.scores.T[moved] * sample.scale[moved, None])
        speeds.append(np.broadcast_to(speed, terms[-1].shape))
    return Fields(np.concatenate(coordinates), np.concatenate(terms), np.concatenate(speeds))


def build_translations(sample: Sample, hierarchy: Hierarchy, is_smooth: Array) -> Array:
    """Constant fields (field, coordinate) that move a parent and the effects that it locates.

    Their terms stay bounded in a funnel's neck, where the scores that they add up diverge.
    """
    members = np.flatnonzero(hierarchy.is_group_effect & is_smooth)
    members = members[np.ptp(hierarchy.locations[:, members], axis=0) > 0]
    parents = np.flatnonzero(is_smooth & (sample.layout.variable_size <= MAX_LOCATION_SIZE))
    parents = parents[: min(MAX_LOCATION_COUNT, sample.draw_count // 4)]
    predictors = sample.points[:, parents] - sample.points[:, parents].mean(axis=0)
    locations = hierarchy.locations[:, members] / sample.scale[members]
    slopes = np.linalg.pinv(predictors / sample.scale[parents]) @ locations
    translations = np.zeros((len(parents), len(is_smooth)))
    translations[:, members] = slopes
    translations[np.arange(len(parents)), parents] = 1
    return translations[(np.abs(slopes) > 1e-6).any(axis=1)]


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def compute_kurtosis(terms: Array) -> Array:
    """The kurtosis about 0 of each row of `terms`, shaped (row, draw)."""
    squares = terms * terms
    return np.einsum("ij,ij->i", squares, squares) / terms.shape[1] / squares.mean(axis=1) ** 2


def _choose_finite_step(sample: Sample, coordinate: int) -> FiniteStep:
    """The step whose term has the least variance for a unit mean speed."""

    def build_step(length: float, rows: Array | slice) -> FiniteStep:
        points, current = sample.points[rows], sample.log_densities[rows]
        proposed = [
            evaluate_replaced(
                sample.log_density, points, np.array(coordinate), points[:, coordinate] + shift
            )
            for shift in np.array([length, -length]) * sample.scale[coordinate]
        ]
        return FiniteStep(length, *(2 * scipy.special.expit(value - current) for value in proposed))

    def compute_cost(step: FiniteStep) -> float:
        speed = np.mean(step.forward + step.backward) / 2
        if speed < 0.3:  # Nearly every move is rejected, so the variance is not estimable.
            return np.inf
        # The second term stands for jumps that these draws were too few to cross.
        variance = np.mean((step.forward - step.backward) ** 2) + 4 / len(step.forward)
        return float(variance / (step.length * speed) ** 2)

    rows = sample.select_evenly(STEP_SELECTION_DRAW_COUNT)
    best = min((build_step(length, rows) for length in STEP_CANDIDATES), key=compute_cost)
    return build_step(best.length, slice(None))


def _find_heavy_tailed_fields(fields: Fields) -> Array:
    heavy = np.flatnonzero(compute_kurtosis(fields.terms) > MAX_UNDAMPED_KURTOSIS)
    return heavy[~np.isin(heavy, list(fields.steps))]


def _damp_heavy_tails(fields: Fields, positions: Array) -> None:
    """Slow each heavy-tailed field, in place, where other coordinates predict a large score.

    In a funnel the score of a group effect is of order 1 / scale, and may have no variance. The
    factor does not depend on the field's own coordinate, so the term keeps the mean 0.
    """
    heavy = _find_heavy_tailed_fields(fields)
    if not heavy.size:
        return
    predictors = np.clip(positions, -8, 8)
    predictors -= predictors.mean(axis=1, keepdims=True)
    predictors /= np.maximum(np.linalg.norm(predictors, axis=1, keepdims=True), 1e-300)
    for block in split_into_blocks(len(heavy), positions.shape[1]):
        indices = heavy[block]
        sizes = np.abs(fields.terms[indices])
        residuals = np.log(sizes + 1e-3 * np.median(sizes, axis=1, keepdims=True) + 1e-300)
        residuals -= residuals.mean(axis=1, keepdims=True)
        prediction, rows = np.zeros_like(residuals), np.arange(len(indices))
        for _ in range(DAMPING_PREDICTOR_COUNT):
            slopes = residuals @ predictors.T
            slopes[rows, fields.coordinates[indices]] = 0
            best = np.abs(slopes).argmax(axis=1)
            slope = slopes[rows, best]
            slope *= np.abs(slope) > MIN_DAMPING_CORRELATION * np.linalg.norm(residuals, axis=1)
            prediction += slope[:, None] * predictors[best]
            residuals -= slope[:, None] * predictors[best]
        factor = scipy.special.expit(-2 * prediction) ** 0.5
        fields.terms[indices] *= factor
        fields.speeds[indices] *= factor


def _damp_rare_extremes(fields: Fields, positions: Array) -> None:
    """Slow each field that is still heavy-tailed, in place, where its largest terms lie.

    Under a horseshoe prior, the score of a small effect is large only in the far tail of its local
    scale, which a correlation over all draws does not show.
    """
    count = max(round(EXTREME_FRACTION * positions.shape[1]), 1)
    for index in _find_heavy_tailed_fields(fields).tolist():
        terms = fields.terms[index]
        means = positions[:, np.argpartition(-np.abs(terms), count)[:count]].mean(axis=1)
        means[fields.coordinates[index]] = 0
        best = np.argsort(-np.abs(means))[:DAMPING_PREDICTOR_COUNT]
        best = best[np.abs(means[best]) > MIN_EXTREME_POSITION]
        if not best.size:
            continue
        combination = means[best] @ positions[best]
        excess = combination / combination.std() - EXTREME_DAMPING_START
        factor = scipy.special.expit(-2 * EXTREME_DAMPING_RATE * excess) ** 0.5
        before, after = compute_kurtosis(np.stack([terms, terms * factor]))
        if after < before / 2:
            fields.terms[index] *= factor
            fields.speeds[index] *= factor
