"""Test each discrete element against its exact conditional distribution given the rest."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.score.conditionals import DiscreteElements, group_independent_elements
from truepost.score.sample import Sample
from truepost.score.skewed_mean import MeanTest, estimate_variance_of_mean, run_mean_test
from truepost.verdict.score_result import HypothesisTests

# Elements whose draws span at most this many values are enumerated, with a margin on each side.
MAX_ENUMERATED_SPAN, ENUMERATION_MARGIN = 12, 2
# So are the elements of a model with few, if they have at most this many values with the margins.
MAX_ENUMERATED_COUNT = 48
# Otherwise each draw is tested within a window of values at a random offset. Given that the draw
# lies in the window, its distribution is exact, so the support may be unbounded.
WINDOW_SIZE = 8
# A model with few discrete elements, such as a change point, can afford larger windows.
LARGE_WINDOW_SIZE, MAX_LARGE_WINDOW_ELEMENTS = 24, 4
# A window's width is one of these multiples of the conditional or of the marginal sd.
CONDITIONAL_WIDTHS, MARGINAL_WIDTHS = (0, 8, 10, 10), (10, 24)
MAX_WINDOW_RADIUS = max(*MARGINAL_WIDTHS, LARGE_WINDOW_SIZE) * 2
# Draws from which the dependencies and the conditional sds are found.
DEPENDENCY_DRAW_COUNT, CURVATURE_DRAW_COUNT = 4, 32
# The draws are thinned to this many evaluations and evaluated terms, but not below MIN_DRAW_COUNT.
MAX_EVALUATIONS, MAX_TERM_COUNT, MIN_DRAW_COUNT = 400_000, 500_000_000, 500
# Effects and errors are in sds of at least 0.1, since a nearly constant element has an sd near 0.
MIN_VARIANCE = 0.01
# The test functions saturate at this many sds.
MAX_POSITION = 6
# The direction of each test function's positive and negative residuals.
DIRECTIONS = np.char.add(
    [["too high", "too low"], ["too wide", "too narrow"], ["too concentrated", "too dispersed"]],
    " given the other variables",
)


@dataclass(frozen=True)
class Residuals:
    """Three functions of each element, minus their conditional expectations.

    The functions are the value, its squared deviation, and its conditional probability.

    Attributes:
        values, variances: The residuals and their conditional variances, (3, element, draw).
        ranges: The largest possible difference between two values, shaped (3, element).
    """

    values: Array
    variances: Array
    ranges: Array


def run_discrete_tests(
    sample: Sample, elements: DiscreteElements, rng: np.random.Generator
) -> tuple[list[HypothesisTests], Array]:
    """The tests, and the rows of `StandardErrors` shaped (3, element)."""
    layout, draws = sample.layout, sample.points[:, elements.columns]
    dependencies = elements.find_dependencies(
        sample.points[sample.select_evenly(DEPENDENCY_DRAW_COUNT)]
    )
    is_enumerated = np.ptp(draws, axis=0) < MAX_ENUMERATED_SPAN
    if len(elements.columns) <= MAX_LARGE_WINDOW_ELEMENTS:
        is_enumerated |= [len(_list_nearby_values(x)) <= MAX_ENUMERATED_COUNT for x in draws.T]
    groups = group_independent_elements(dependencies, is_enumerated)
    budget = min(MAX_EVALUATIONS, MAX_TERM_COUNT // dependencies.shape[1])
    points = sample.points[
        sample.select_evenly(max(budget // (len(groups) * WINDOW_SIZE), MIN_DRAW_COUNT))
    ]
    tests, errors = [], np.empty((3, draws.shape[1]))
    pooled: dict[str, list[Residuals]] = defaultdict(list)
    while groups:
        group = groups.pop()
        columns = elements.columns[group]
        if is_enumerated[group[0]]:
            candidates = _enumerate_values(draws[:, group], elements.limits[:, group], len(points))
        else:
            candidates = _draw_windows(sample, elements, points, group, dependencies[group], rng)
        log_weights = elements.compute_log_weights(points, group, candidates, dependencies[group])
        if log_weights is None:
            groups += np.array_split(group, 2)
            continue
        current = points[:, columns]
        residuals = _compute_residuals(
            current, candidates, scipy.special.softmax(log_weights, axis=0)
        )
        table, results = _test_residuals(
            residuals, layout.variable[columns], layout.element[columns]
        )
        tests += table
        errors[:, group] = _compute_errors(current, residuals, results)
        for name in np.unique(layout.variable[columns]).tolist():
            pooled[name].append(_sum_elements(residuals, layout.variable[columns] == name))
    # A small error that all the elements share shows in their sum.
    for name, parts in pooled.items():
        if len(layout.get_coordinates(name)) > 1:
            total = Residuals(
                np.sum([part.values for part in parts], axis=0),
                np.sum([part.variances for part in parts], axis=0),
                np.max([part.ranges for part in parts], axis=0),
            )
            tests += _test_residuals(total, np.array([name]), np.array([-1]))[0]
    return tests, errors


def _list_nearby_values(draws: Array) -> Array:
    offsets = np.arange(-ENUMERATION_MARGIN, ENUMERATION_MARGIN + 1)
    return np.unique(np.unique(draws)[:, None] + offsets)


def _enumerate_values(draws: Array, limits: Array, draw_count: int) -> Array:
    """The values near those of `draws` (draw, element), shaped (candidate, draw_count, element)."""
    allowed = [
        values[(low <= values) & (values <= high)]
        for values, low, high in zip(map(_list_nearby_values, draws.T), *limits, strict=True)
    ]
    # An element with fewer values is padded with one beyond its limit, which has probability 0.
    padded = np.tile(limits[1] + 1, (max(map(len, allowed)), 1))
    for element, values in enumerate(allowed):
        padded[: len(values), element] = values
    return np.broadcast_to(padded[:, None], (len(padded), draw_count, len(allowed)))


def _draw_windows(
    sample: Sample,
    elements: DiscreteElements,
    points: Array,
    group: Array,
    dependencies: scipy.sparse.csr_array,
    rng: np.random.Generator,
) -> Array:
    """Evenly spaced values (candidate, draw, element), among which the draw has a random rank."""
    columns = elements.columns[group]
    marginal_sd = np.maximum(sample.scale[columns], 1)
    probes = sample.points[sample.select_evenly(CURVATURE_DRAW_COUNT)]
    neighbours = probes[:, columns] + np.array([-1, 1])[:, None, None]
    log_weights = elements.compute_log_weights(probes, group, neighbours, dependencies)
    curvature = 0 if log_weights is None else -np.median(log_weights.sum(axis=0), axis=0)
    conditional_sd = np.maximum(curvature, marginal_sd**-2) ** -0.5
    widths = np.concatenate(
        [np.outer(CONDITIONAL_WIDTHS, conditional_sd), np.outer(MARGINAL_WIDTHS, marginal_sd)]
    )
    size = LARGE_WINDOW_SIZE if len(elements.columns) <= MAX_LARGE_WINDOW_ELEMENTS else WINDOW_SIZE
    strides = np.maximum(np.round(rng.choice(widths, len(points)) / size), 1)
    offsets = np.arange(size)[:, None, None] - rng.integers(size, size=strides.shape)
    return points[:, columns] + strides * offsets


def _get_unit(current: Array) -> Array:
    """The sd of each column, or that of a fair coin if it is smaller."""
    return np.maximum(current.std(axis=0), 0.5)


def _compute_residuals(current: Array, candidates: Array, probabilities: Array) -> Residuals:
    z = np.clip(
        (candidates - current.mean(axis=0)) / _get_unit(current), -MAX_POSITION, MAX_POSITION
    )
    is_current, rows = candidates == current, []
    for function in (z, z * z, probabilities):
        deviations = function - (probabilities * function).sum(axis=0)
        variances = (probabilities * deviations**2).sum(axis=0)
        ranges = np.ptp(deviations * (probabilities > 1e-3 / len(current)), axis=(0, 1))
        rows.append(((deviations * is_current).sum(axis=0).T, variances.T, ranges))
    return Residuals(*(np.stack(column) for column in zip(*rows, strict=True)))


def _sum_elements(residuals: Residuals, mask: Array) -> Residuals:
    return Residuals(
        residuals.values[:, mask].sum(axis=1, keepdims=True),
        residuals.variances[:, mask].sum(axis=1, keepdims=True),
        residuals.ranges[:, mask].max(axis=1, keepdims=True),
    )


@np.errstate(invalid="ignore", divide="ignore")
def _test_residuals(
    residuals: Residuals, variables: Array, indices: Array
) -> tuple[list[HypothesisTests], list[MeanTest]]:
    tables, results, draw_count = [], [], residuals.values.shape[2]
    for values, variances, ranges, directions in zip(
        residuals.values,
        residuals.variances.mean(axis=2),
        residuals.ranges,
        DIRECTIONS,
        strict=True,
    ):
        # A value that no draw took shows no autocorrelation, so that of the slow elements is used.
        times = estimate_variance_of_mean(values) * draw_count / values.var(axis=1)
        time = max(np.quantile(np.nan_to_num(times, nan=1, posinf=1), 0.75), 1)
        # The second term allows for a count of rare values, which is Poisson and not normal. The
        # third is for a function that is constant up to rounding.
        floor = variances * time / draw_count + (ranges / draw_count) ** 2 + 1e-16
        test = run_mean_test(values, floor)
        effect = np.abs(test.mean) / np.sqrt(variances + MIN_VARIANCE)
        direction = np.where(test.mean > 0, *directions)
        columns = direction, effect, test.p_value, test.statistic
        tables.append(HypothesisTests.from_columns(variables, indices, "conditional", *columns))
        results.append(test)
    return tables, results


@np.errstate(invalid="ignore", divide="ignore")
def _compute_errors(current: Array, residuals: Residuals, results: list[MeanTest]) -> Array:
    """Tilting the posterior by a function shifts its residual by its conditional variance."""
    unit, variance = _get_unit(current), current.var(axis=0)
    conditional = residuals.variances.mean(axis=2)
    slope = (conditional[0] * unit**2 + MIN_VARIANCE) / np.sqrt(variance + MIN_VARIANCE)
    mean_error = results[0].standard_error * unit / slope
    # A tilt by z² changes log sd by half the variance of z²: 1 for a normal, less for two modes.
    squares = ((current - current.mean(axis=0)) / unit) ** 2
    log_sd_slope = np.where(variance < 1, 1, np.minimum(squares.var(axis=0) / 2, 1))
    # The sd of an element with few likely values follows from its mean.
    log_sd_error = np.fmin(
        results[1].standard_error * log_sd_slope / conditional[1],
        np.where(variance < 1, mean_error / 2, np.inf),
    )
    return np.stack([mean_error, log_sd_error, results[0].degrees_of_freedom])
