"""Search for other modes, and describe each by a map from a visited mode to it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import scipy

from truepost.core.types import Array, Values
from truepost.score.directions import compute_mean_precision
from truepost.score.lbfgs import maximize_lbfgs
from truepost.score.sample import Sample, evaluate_replaced
from truepost.score.symmetries import list_symmetries

# Maps the indices of draws to their images (row, coordinate).
type DrawMap = Callable[[Array], Array]

DRAW_START_COUNT = 12
# The ranks, by distance and by low density, of the outlying draws that are also starts.
OUTLIER_RANKS = [0, 8]
# Dispersed starts lie at these multiples of the draws' scales, in pairs of opposite points.
DISPERSIONS = (3, 6, 12, 25, 50, 100)
# Each coordinate is scanned over these distances from a draw, in scales, for a second maximum.
# Those of the smallest variables get the finer grid.
SCAN_RANGE, FINE_SCAN_SIZE, COARSE_SCAN_SIZE = (3, 300), 48, 12
FINELY_SCANNED_COORDINATES = 24
MAX_SCANNED_COORDINATES, MAX_SCAN_STARTS = 256, 8
MAX_SYMMETRY_STARTS, SCREENING_DRAW_COUNT = 8, 3
MAX_EVALUATIONS_PER_START = 150
# A symmetry is examined if it lowers the log density of some draw by less than this.
MAX_SYMMETRY_LOSS = 8.0
MAX_MODE_COUNT = 8
# The largest number of coordinates for a dense covariance or Hessian, and for finite differences.
MAX_DENSE_SIZE, MAX_DIFFERENCED_COUNT = 600, 128
DIFFERENCE_STEP = 1e-5
# Two maxima are distinct if the log density between them falls this far below both.
MIN_BARRIER = 0.5
BARRIER_POSITIONS = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])


@dataclass(frozen=True)
class ModeMap:
    """A bijection that takes draws near `source` to near `target`, both shaped (coordinate,)."""

    source: Array
    target: Array
    forward: DrawMap
    backward: DrawMap
    log_determinant: float = 0.0


def find_symmetric_modes(
    sample: Sample, values: Values, transform: Callable[[Values], Array]
) -> tuple[list[ModeMap], Array]:
    """The symmetries that hold, and as starts (row, coordinate) the best that do not."""
    candidates = list_symmetries(values, sample.layout.discrete_names)
    rows = sample.select_evenly(SCREENING_DRAW_COUNT)
    if not candidates:
        return [], sample.points[:0]

    def select(rows: Array) -> Values:
        return {name: array[rows] for name, array in values.items()}

    images = [candidate.apply(select(rows)) for candidate in candidates]
    points = transform({name: np.concatenate([image[name] for image in images]) for name in values})
    is_valid = np.isfinite(points).all(axis=1)
    losses = np.full(len(points), np.inf)
    losses[is_valid] = -sample.log_density(points[is_valid])[0]
    losses = losses.reshape(-1, len(rows)) + sample.log_densities[rows]
    points = points.reshape(*losses.shape, -1)

    def list_distinct(indices: Array) -> Iterator[tuple[int, int]]:
        for index in indices.tolist():
            best = int(losses[index].argmin())
            if _has_barrier(sample, sample.points[rows[best]], points[index, best]):
                yield index, best

    order, maps = np.argsort(losses.min(axis=1)), []
    is_close = losses.min(axis=1)[order] < MAX_SYMMETRY_LOSS
    for index, best in islice(list_distinct(order[is_close]), MAX_MODE_COUNT):

        def apply(rows: Array, index: int = index) -> Array:
            return transform(candidates[index].apply(select(rows)))

        maps.append(ModeMap(sample.points[rows[best]], points[index, best], apply, apply))
    starts = points[order[~is_close & np.isfinite(losses[order, 0])][:MAX_SYMMETRY_STARTS], 0]
    return maps, starts


def find_local_modes(
    sample: Sample, starts: Array, fixed: list[int], rng: np.random.Generator
) -> list[ModeMap]:
    """Maximize from `starts`, from dispersed points, and from typical and outlying draws.

    The `fixed` coordinates are the scales of funnels, in whose necks the density has no maximum.
    They and the discrete coordinates keep the values of one draw.
    """
    columns = np.setdiff1d(sample.continuous, fixed)
    if not columns.size:
        return []
    origin = _select_central_draw(sample, fixed)
    visited = sample.points[sample.select_evenly(DRAW_START_COUNT)]
    outliers = sample.points[_select_outliers(sample, columns)]
    noise = rng.normal(size=(len(DISPERSIONS), len(origin))) * sample.scale
    offsets = np.array(DISPERSIONS)[:, None] * noise
    starts = np.concatenate(
        [
            visited,
            outliers,
            starts[np.isfinite(starts).all(axis=1)],
            _scan_coordinates(sample, origin, columns),
            origin + offsets,
            origin - offsets,
            [-origin, 0.1 * rng.normal(size=len(origin))],
        ]
    )
    points, values = _maximize_density(sample, origin, columns, starts[:, columns])
    source = int(values[: len(visited)].argmax())
    order = np.argsort(-values)[: np.sum(values > _compute_density_floor(values[source], columns))]
    # A mode that holds draws is weighed however low it is, since Stein's identity holds within it.
    drawn = np.flatnonzero(np.isfinite(values[: len(visited) + len(outliers)]))[::-1]
    modes = [points[source]]
    for indices, max_count in ((order, MAX_MODE_COUNT), (drawn, MAX_MODE_COUNT + len(outliers))):
        for index in indices.tolist():
            if len(modes) <= max_count and all(
                _has_barrier(sample, mode, points[index]) for mode in modes
            ):
                modes.append(points[index])
    return [pair for mode in modes[1:] for pair in _build_maps(sample, modes[0], mode, columns)]


def find_category_modes(
    sample: Sample, categories: list[tuple[int, int]], fixed: list[int]
) -> list[ModeMap]:
    """Maximize the continuous coordinates given each pair of a discrete coordinate and its value.

    A value may be impossible given any draw of the continuous variables, and still hold mass.
    """
    columns = np.setdiff1d(sample.continuous, fixed)
    if not (columns.size and categories):
        return []
    origin = _select_central_draw(sample, [*fixed, *(column for column, _ in categories)])
    (source,), (source_value,) = _maximize_density(sample, origin, columns, origin[None, columns])
    maps = []
    for column, value in categories:
        start = source.copy()
        start[column] = value
        (target,), (target_value,) = _maximize_density(sample, start, columns, start[None, columns])
        if value != source[column] and target_value > _compute_density_floor(source_value, columns):
            maps += _build_maps(sample, source, target, columns)
    return maps


def _select_central_draw(sample: Sample, columns: list[int]) -> Array:
    distances = np.abs(sample.points[:, columns] - sample.center[columns]) / sample.scale[columns]
    return sample.points[distances.sum(axis=1).argmin()]


def _compute_density_floor(log_density: float, columns: Array) -> float:
    """The log density below which a mode needs e² times the width in all `columns` to hold mass."""
    return log_density - 20 - 2 * len(columns)


def _select_outliers(sample: Sample, columns: Array) -> Array:
    """The indices of draws that are far from the median in one of `columns`, or of low density."""
    distances = np.abs(sample.points[:, columns] - sample.center[columns]) / sample.scale[columns]
    orders = np.argsort([-distances.max(axis=1), sample.log_densities], axis=1)
    return np.unique(orders[:, OUTLIER_RANKS])


def _has_barrier(sample: Sample, first: Array, second: Array) -> bool:
    fractions = np.concatenate([[0, 1], BARRIER_POSITIONS])[:, None]
    fractions = np.where(sample.layout.is_discrete, np.round(fractions), fractions)
    values = sample.log_density(first + fractions * (second - first))[0]
    return bool(values[2:].min() < values[:2].min() - MIN_BARRIER)


def _scan_coordinates(sample: Sample, origin: Array, columns: Array) -> Array:
    """The highest points (row, coordinate) at which a line through `origin` rises again."""
    columns = columns[np.argsort(sample.layout.variable_size[columns], kind="stable")]
    peaks = []
    for rank, column in enumerate(columns[:MAX_SCANNED_COORDINATES].tolist()):
        count = FINE_SCAN_SIZE if rank < FINELY_SCANNED_COORDINATES else COARSE_SCAN_SIZE
        distances = sample.scale[column] * np.geomspace(*SCAN_RANGE, count)
        for grid in (origin[column] - distances, origin[column] + distances):
            values = evaluate_replaced(sample.log_density, origin, np.array(column), grid)
            values = np.where(values[1:] > values[:-1], values[1:], -np.inf)
            if np.isfinite(values.max()):
                peaks.append((values.max(), column, grid[1 + values.argmax()]))
    starts = np.tile(origin, (min(len(peaks), MAX_SCAN_STARTS), 1))
    for start, (_, column, value) in zip(starts, sorted(peaks, reverse=True), strict=False):
        start[column] = value
    return starts


def _maximize_density(
    sample: Sample, origin: Array, columns: Array, starts: Array
) -> tuple[Array, Array]:
    """Maximize over `columns`, whitened by the draws' covariance, with the rest at `origin`."""
    scale, factor = sample.scale[columns], None
    if len(columns) <= min(MAX_DENSE_SIZE, sample.draw_count / 4):
        standardized = np.clip((sample.points[:, columns] - sample.center[columns]) / scale, -5, 5)
        covariance = np.atleast_2d(np.cov(standardized.T)) + 1e-6 * np.eye(len(columns))
        factor = np.linalg.cholesky(covariance)
    differenced = np.flatnonzero(~np.isfinite(sample.scores[:, columns]).all(axis=0))

    def unwhiten(whitened: Array) -> Array:
        points = np.tile(origin, (len(whitened), 1))
        points[:, columns] += scale * (whitened if factor is None else whitened @ factor.T)
        return points

    def evaluate(whitened: Array) -> tuple[Array, Array]:
        points = unwhiten(whitened)
        values, gradients = sample.log_density(points)
        gradients = gradients[:, columns] * scale
        gradients[:, differenced] = 0
        for index in differenced[:MAX_DIFFERENCED_COUNT]:
            moved = points[:, columns[index]] + DIFFERENCE_STEP * scale[index]
            ahead = evaluate_replaced(sample.log_density, points, columns[index], moved)
            gradients[:, index] = (ahead - values) / DIFFERENCE_STEP
        return values, gradients if factor is None else gradients @ factor

    whitened = (starts - origin[columns]) / scale
    if factor is not None:
        whitened = scipy.linalg.solve_triangular(factor, whitened.T, lower=True).T
    # A start outside the support moves towards the origin.
    for _ in range(6):
        is_outside = ~np.isfinite(sample.log_density(unwhiten(whitened))[0])
        if not is_outside.any():
            break
        whitened[is_outside] /= 2
    whitened, values = maximize_lbfgs(evaluate, whitened, MAX_EVALUATIONS_PER_START)
    return unwhiten(whitened), values


def _build_maps(sample: Sample, source: Array, target: Array, columns: Array) -> list[ModeMap]:
    """A translation, and if both Hessians allow it the map between the Laplace approximations.

    Both exchange the values of a discrete coordinate in which `source` and `target` differ.
    """
    shift = (target - source) * ~sample.layout.is_discrete

    def exchange_values(rows: Array) -> Array:
        points = sample.points[rows]
        for column in np.flatnonzero(sample.layout.is_discrete & (source != target)):
            pair = [source[column], target[column]]
            is_exchanged = np.isin(points[:, column], pair)
            points[is_exchanged, column] = sum(pair) - points[is_exchanged, column]
        return points

    maps = [
        ModeMap(
            source,
            target,
            lambda rows: exchange_values(rows) + shift,
            lambda rows: exchange_values(rows) - shift,
        )
    ]
    precisions = (
        [compute_mean_precision(sample, x[None], columns) for x in (source, target)]
        if len(columns) <= 5 * MAX_DENSE_SIZE
        else []
    )
    try:
        first, second = (scipy.linalg.cholesky(precision) for precision in precisions)
    except ValueError:
        return maps
    scale = sample.scale[columns]

    def make_map(start: Array, end: Array, whiten: Array, color: Array) -> DrawMap:
        def apply(rows: Array) -> Array:
            points = exchange_values(rows)
            whitened = whiten @ ((points[:, columns] - start[columns]) / scale).T
            points[:, columns] = (
                end[columns] + scale * scipy.linalg.solve_triangular(color, whitened).T
            )
            return points

        return apply

    forward, backward = (
        make_map(source, target, first, second),
        make_map(target, source, second, first),
    )
    log_determinant = float(np.log(np.diag(first) / np.diag(second)).sum())
    return [*maps, ModeMap(source, target, forward, backward, log_determinant)]
