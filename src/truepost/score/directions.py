"""For each coordinate, combine the fields into the direction that tests its marginal.

The best combination has a term equal to -z, the standardized coordinate: a test along it is then
the test against the exact marginal. For a Gaussian posterior this is the direction Σ[:, i].
"""

from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.score.fields import Fields, compute_kurtosis
from truepost.score.sample import Sample, split_into_blocks

FOLD_COUNT = 4
# Regression on more fields than this, or than one for each DRAWS_PER_FIELD draws, is slower or
# noisier than the inverse Hessian.
MAX_REGRESSION_FIELDS = 900
DRAWS_PER_FIELD = 4
# Relative to the Gram matrix's unit diagonal: it only makes collinear fields solvable.
RIDGE = 1e-10
# Fields with a larger kurtosis would pass their tails on to every direction.
MAX_FIELD_KURTOSIS = 60
# Regression targets are clipped here, in scales, since a marginal may have no variance.
MAX_POSITION = 5
# Gradient evaluations for the mean Hessian, and the range of the number of draws that it averages.
HESSIAN_EVALUATIONS, HESSIAN_DRAW_RANGE = 16_000, (6, 48)
HESSIAN_STEP = 1e-4
# A dense block of this size takes 72 MB. Larger models get a block-diagonal Hessian.
MAX_HESSIAN_SIZE = 3000
# Variables up to this size are hyperparameters, of which at most MAX_GLOBAL_COUNT are refined.
MAX_GLOBAL_SIZE, MAX_GLOBAL_COUNT = 16, 64


@dataclass(frozen=True)
class Directions:
    """One direction for each base field, then one for each contrast, shaped (direction, draw).

    Attributes:
        terms: The Stein term of the combined field.
        speeds: Its speed along the direction's own coordinate.
        step_weights: For each base field with finite steps, its weight (draw,) in its direction.
    """

    terms: Array
    speeds: Array
    step_weights: dict[int, Array]


def fit_directions(
    sample: Sample,
    base: Fields,
    extra: Fields,
    translations: Array,
    positions: Array,
    is_smooth: Array,
    contrasts: Array,
) -> Directions:
    """`extra` and `translations` are hierarchical fields.

    `positions` is shaped (coordinate, draw), and `contrasts` (contrast, coordinate).
    """
    targets = np.concatenate([positions[base.coordinates], contrasts @ positions])
    targets = -np.clip(targets, -MAX_POSITION, MAX_POSITION)
    weights = contrasts[:, base.coordinates]
    capacity = min(MAX_REGRESSION_FIELDS, sample.draw_count // DRAWS_PER_FIELD)
    directions = Directions(
        np.concatenate([base.terms, weights @ base.terms]),
        np.concatenate([base.speeds, weights**2 @ base.speeds]),
        {index: np.ones(sample.draw_count) for index in base.steps},
    )
    if len(base.terms) + len(extra.terms) > capacity:
        _apply_inverse_hessian(sample, base, extra, targets, is_smooth, contrasts, directions)
    if len(base.terms) <= capacity:
        if len(base.terms) + len(extra.terms) > capacity:
            extra = Fields(extra.coordinates[:0], extra.terms[:0], extra.speeds[:0])
        _regress_on_fields(sample, base, extra, translations, targets, contrasts, directions)
    return directions


def _regress_on_fields(
    sample: Sample,
    base: Fields,
    extra: Fields,
    translations: Array,
    targets: Array,
    contrasts: Array,
    directions: Directions,
) -> None:
    moved = np.flatnonzero(translations.any(axis=0))
    translated = (translations * sample.scale)[:, moved] @ sample.scores.T[moved]
    features = np.concatenate([base.terms, extra.terms, translated])
    features[~(compute_kurtosis(features) < MAX_FIELD_KURTOSIS)] = 0
    owners = np.searchsorted(base.coordinates, extra.coordinates)
    # The rate (feature, target) at which each target changes when a field moves at unit speed.
    axes = np.concatenate([np.eye(len(base.terms)), contrasts[:, base.coordinates]]).T
    rates = np.concatenate([axes, axes[owners], translations[:, base.coordinates] @ axes])
    feature_speeds = np.concatenate([base.speeds, extra.speeds, np.ones_like(translated)])
    terms, speeds, weights = (np.empty_like(x) for x in (targets, targets, base.terms))
    for fold, coefficients in _cross_fit_coefficients(features, targets):
        terms[:, fold] = coefficients.T @ features[:, fold]
        speeds[:, fold] = (coefficients * rates).T @ feature_speeds[:, fold]
        weights[:, fold] = np.diagonal(coefficients)[: len(weights), None]
    for index in _replace_if_better(directions, np.arange(len(targets)), terms, speeds).tolist():
        if index in base.steps:
            directions.step_weights[index] = weights[index]


def _cross_fit_coefficients(features: Array, targets: Array) -> list[tuple[slice, Array]]:
    """For each fold of draws, the least-squares coefficients (feature, target) from the others.

    A direction that is fitted to the draws that it tests would bias the statistics.
    """
    edges = np.linspace(0, features.shape[1], FOLD_COUNT + 1).astype(int)
    folds = [slice(*edges[i : i + 2]) for i in range(FOLD_COUNT)]
    centered = features - features.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(centered, axis=1, keepdims=True)
    norms[norms == 0] = np.inf
    centered = np.concatenate([centered / norms, np.full_like(targets[:1], edges[-1] ** -0.5)])
    grams = [centered[:, fold] @ centered[:, fold].T for fold in folds]
    products = [centered[:, fold] @ targets[:, fold].T for fold in folds]
    gram, product = sum(grams) + RIDGE * np.eye(len(centered)), sum(products)
    return [
        (fold, np.linalg.solve(gram - grams[i], product - products[i])[:-1] / norms)
        for i, fold in enumerate(folds)
    ]


@np.errstate(divide="ignore", invalid="ignore")
def _replace_if_better(
    directions: Directions, indices: Array, terms: Array, speeds: Array
) -> Array:
    """Replace the directions that these improve on, and return their indices."""

    def compute_cost(terms: Array, speeds: Array) -> Array:
        return terms.var(axis=1) / np.maximum(speeds.mean(axis=1), 0) ** 2

    # A tie goes to the new direction, which does not mistake a neighbour's bias for its own.
    current = compute_cost(directions.terms[indices], directions.speeds[indices])
    is_better = compute_cost(terms, speeds) < 1.02 * current
    directions.terms[indices[is_better]] = terms[is_better]
    directions.speeds[indices[is_better]] = speeds[is_better]
    return indices[is_better]


def _apply_inverse_hessian(
    sample: Sample,
    base: Fields,
    extra: Fields,
    targets: Array,
    is_smooth: Array,
    contrasts: Array,
    directions: Directions,
) -> None:
    """Directions from the mean Hessian, which needs few draws however many coordinates there are.

    The hyperparameters' directions are then refined by regression on the summed dilations.
    """
    indices = np.flatnonzero(is_smooth[base.coordinates])
    if not indices.size:
        return
    sizes = sample.layout.variable_size[base.coordinates]
    indices = indices[np.argsort(sizes[indices], kind="stable")]
    for block in np.array_split(indices, -(-len(indices) // MAX_HESSIAN_SIZE))[::-1]:
        columns = base.coordinates[block]
        draw_count = int(np.clip(HESSIAN_EVALUATIONS // len(indices), *HESSIAN_DRAW_RANGE))
        points = sample.points[sample.select_evenly(draw_count)]
        covariance = _invert_precision(compute_mean_precision(sample, points, columns))
        terms = covariance @ (sample.scores.T[columns] * sample.scale[columns, None])
        _replace_if_better(
            directions, block, terms, np.broadcast_to(np.diag(covariance)[:, None], terms.shape)
        )
        weights = contrasts[:, columns]
        speeds = np.einsum("ij,ij->i", weights @ covariance, weights)[:, None]
        rows = len(base.terms) + np.arange(len(weights))
        _replace_if_better(
            directions, rows, weights @ terms, np.repeat(speeds, sample.draw_count, axis=1)
        )
    # The loop ended on the block with the smallest variables.
    count = min(int(np.sum(sizes[block] <= MAX_GLOBAL_SIZE)), MAX_GLOBAL_COUNT)
    if not count:
        return
    features = [terms[:count]]
    is_local = sample.layout.variable_size[extra.coordinates] > MAX_GLOBAL_SIZE
    for name in np.unique(sample.layout.variable[extra.coordinates[is_local]]):
        members = sample.layout.variable[extra.coordinates] == name
        moved = np.unique(extra.coordinates[members])
        residuals = sample.points[:, moved] - sample.points[:, moved].mean(axis=0)
        dilations = 1 + (residuals * sample.scores[:, moved]).T
        features += [extra.terms[members].sum(axis=0)[None], dilations.sum(axis=0)[None]]
    stacked = np.concatenate(features)
    refined, speeds = (np.empty((count, sample.draw_count)) for _ in range(2))
    for fold, coefficients in _cross_fit_coefficients(stacked, targets[block[:count]]):
        refined[:, fold] = coefficients.T @ stacked[:, fold]
        speeds[:, fold] = (coefficients[:count] * covariance[:count, :count]).sum(axis=0)[:, None]
    _replace_if_better(directions, block[:count], refined, speeds)


def compute_mean_precision(sample: Sample, points: Array, columns: Array) -> Array:
    """Minus the Hessian in the standardized `columns`, averaged over `points`."""
    scale = sample.scale[columns]
    precision = np.zeros((len(columns), len(columns)))
    for point, gradient in zip(points, sample.log_density(points)[1], strict=True):
        for block in split_into_blocks(len(columns), len(point)):
            rows = np.tile(point, (len(columns[block]), 1))
            rows[np.arange(len(rows)), columns[block]] += HESSIAN_STEP * scale[block]
            precision[block] -= (sample.log_density(rows)[1] - gradient)[:, columns]
    precision *= scale / (2 * HESSIAN_STEP * len(points))
    return np.nan_to_num(precision + precision.T, nan=0, posinf=0, neginf=0)


def _invert_precision(precision: Array) -> Array:
    """The inverse, after the smallest of a few ridges that makes `precision` positive definite."""
    diagonal = np.diag(precision).copy()
    # The posterior precision of a standardized coordinate is at least 1.
    for ridge in (0, 1e-3, 1e-2, 1e-1, 1, 10):
        np.fill_diagonal(precision, np.maximum(diagonal, 0.5) * (1 + ridge))
        try:
            return scipy.linalg.inv(precision, assume_a="pos", check_finite=False)
        except np.linalg.LinAlgError:
            continue
    return np.diag(1 / np.diag(precision))
