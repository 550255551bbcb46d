"""Tests of Stein's identity, E[f' + f ∂ log p] = 0, for the continuous coordinates."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from truepost.core.parallel import map_in_threads
from truepost.core.types import Array
from truepost.score.contrasts import Contrasts
from truepost.score.directions import Directions, fit_directions
from truepost.score.fields import (
    Fields,
    build_base_fields,
    build_hierarchical_fields,
    build_translations,
)
from truepost.score.hierarchy import Hierarchy
from truepost.score.sample import Layout, Sample, estimate_location_and_scale, split_into_blocks
from truepost.score.skewed_mean import MeanTest, run_mean_test
from truepost.score.smoothness import Smoothness
from truepost.verdict.score_result import HypothesisTests

# Maps standardized positions to the values and derivatives of a test function.
type TestFunction = Callable[[Array], tuple[Array, Array]]

# The sd's test function is linear up to about this many scales, and bounded beyond.
SATURATION = 4.0
# The tails' test functions are sigmoids of this width, centered this many scales from the median.
TAIL_POSITION, TAIL_WIDTH = 1.4, 0.35
# Pairs that get the full test after screening. The others count towards the correction.
SCREENED_PAIR_COUNT = 32
MAX_PAIRED_COORDINATES = 1000
# About this many arrays shaped (direction, draw) exist while a block of directions is tested.
TEMPORARY_ARRAY_COUNT = 8


@dataclass(frozen=True)
class SteinTests:
    """The tests by family name, and the rows of `StandardErrors` shaped (3, coordinate)."""

    tests: dict[str, list[HypothesisTests]]
    errors: Array


def run_stein_tests(
    sample: Sample,
    smoothness: Smoothness,
    hierarchy: Hierarchy,
    contrasts: Contrasts,
    rng: np.random.Generator,
) -> SteinTests:
    positions = _standardize_draws(sample, rng)
    is_smooth = ~(sample.layout.is_discrete | smoothness.is_irregular)
    is_smooth &= np.isinf(smoothness.lower) & np.isinf(smoothness.upper)
    base = build_base_fields(sample, smoothness, positions)
    size = len(positions)
    tests: dict[str, list[HypothesisTests]] = {}
    result = SteinTests(tests, np.tile([[np.inf], [np.inf], [1]], size))
    if not base.coordinates.size:
        return result
    extra = build_hierarchical_fields(sample, hierarchy, is_smooth, positions)
    translations = build_translations(sample, hierarchy, is_smooth)
    directions = fit_directions(
        sample, base, extra, translations, positions, is_smooth, contrasts.weights
    )

    def test_block(block: slice) -> dict[str, list[HypothesisTests]]:
        block_tests: dict[str, list[HypothesisTests]] = {}
        columns = base.coordinates[block]
        layout = sample.layout.select_rows(columns)
        errors = _test_marginals(layout, base, directions, positions[columns], block, block_tests)
        result.errors[:, columns] = errors
        if size > 1:
            block_tests["conditional"] = _test_conditionals(sample, base, positions, block)
        return block_tests

    blocks = split_into_blocks(len(base.terms), TEMPORARY_ARRAY_COUNT * sample.draw_count)
    for block_tests in map_in_threads(test_block, blocks):
        for family, tables in block_tests.items():
            tests.setdefault(family, []).extend(tables)
    if count := len(contrasts.weights):
        layout = Layout(
            contrasts.variable, contrasts.element, np.ones(count), np.zeros(count, bool)
        )
        block = slice(len(base.terms), len(directions.terms))
        _test_marginals(layout, base, directions, contrasts.weights @ positions, block, tests)
    if size > 1:
        tests["dependence"] = [_test_pairs(sample, base, positions)]
    return result


def _standardize_draws(sample: Sample, rng: np.random.Generator) -> Array:
    """The draws in scales from their median, shaped (coordinate, draw).

    A censored draw is imputed: next to a bound, the unconstrained density is exponential.
    """
    points = sample.points
    if sample.is_censored.any():
        points, rates = points.copy(), sample.scores[sample.is_censored]
        with np.errstate(divide="ignore", invalid="ignore"):
            excess = rng.exponential(size=len(rates)) / rates
        points[sample.is_censored] -= np.nan_to_num(excess, posinf=0, neginf=0)
    center = sample.center if points is sample.points else estimate_location_and_scale(points)[0]
    return np.ascontiguousarray(((points - center) / sample.scale).T)


def _saturate_positions(z: Array) -> tuple[Array, Array]:
    value = np.tanh(z / SATURATION)
    return SATURATION * value, 1 - value * value


def _make_tail_function(side: int) -> TestFunction:
    def evaluate(z: Array) -> tuple[Array, Array]:
        value = 0.5 + 0.5 * np.tanh((side * z - TAIL_POSITION) / (2 * TAIL_WIDTH))
        return side * value, value * (1 - value) / TAIL_WIDTH

    return evaluate


def _apply_operator(
    function: TestFunction, z: Array, base: Fields, directions: Directions, block: slice
) -> tuple[MeanTest, Array]:
    """Test f term + f' speed for the directions in `block`. Also return the mean of f' speed."""
    values, derivatives = function(z)
    drift = derivatives * directions.speeds[block]
    for index, step in base.steps.items():
        if block.start <= index < block.stop:
            row = index - block.start
            ahead, behind = (function(z[row] + h / 2)[0] for h in (step.length, -step.length))
            change = (ahead - values[row]) * step.forward + (values[row] - behind) * step.backward
            drift[row] = directions.step_weights[index] * change / step.length
    return run_mean_test(values * directions.terms[block] + drift), drift.mean(axis=1)


def _tabulate_tests(
    layout: Layout, kind: str, direction: Array, effect: Array, test: MeanTest
) -> HypothesisTests:
    return HypothesisTests.from_columns(
        layout.variable,
        layout.element,
        kind,
        direction,
        np.nan_to_num(effect),
        test.p_value,
        test.statistic,
    )


@np.errstate(divide="ignore", invalid="ignore")
def _test_marginals(
    layout: Layout,
    base: Fields,
    directions: Directions,
    z: Array,
    block: slice,
    tests: dict[str, list[HypothesisTests]],
) -> Array:
    """Add to `tests` those of the mean, sd and tails along the directions in `block`.

    `layout` and `z` (direction, draw) describe what each direction tests. Returns the rows of
    `StandardErrors`, shaped (3, direction).

    Tilting the posterior by exp(δ z) shifts the mean of z by δ, and the mean of a term by δ times
    its mean speed. So dividing by the speed gives effects and errors in posterior sds.
    """
    sign, speed = layout.sign, directions.speeds[block].mean(axis=1)

    def add_tests(kind: str, direction: Array, effect: Array, test: MeanTest) -> None:
        tests.setdefault(kind, []).append(_tabulate_tests(layout, kind, direction, effect, test))

    sd_test, slope = _apply_operator(_saturate_positions, z, base, directions, block)
    ratio = np.sqrt(np.clip(1 - sd_test.mean / slope, 1e-6, None))
    add_tests("sd", np.where(sd_test.mean < 0, "too wide", "too narrow"), ratio, sd_test)
    location = run_mean_test(directions.terms[block])
    shift = np.abs(location.mean / speed) / np.maximum(ratio, 0.05)
    add_tests("mean", np.where(location.mean * sign < 0, "too high", "too low"), shift, location)
    for side in (-1, 1):
        tail, _ = _apply_operator(_make_tail_function(side), z, base, directions, block)
        weight = np.where(tail.mean > 0, "too light in the ", "too heavy in the ")
        direction = weight + np.where(side * sign < 0, "lower tail", "upper tail")
        add_tests("tail", direction, np.abs(tail.mean / speed), tail)

    errors = [
        np.where(test.is_heavy_tailed | ~(unit > 0), np.inf, test.standard_error / unit)
        for test, unit in ((location, speed), (sd_test, 2 * slope))
    ]
    return np.stack([*errors, np.minimum(location.degrees_of_freedom, sd_test.degrees_of_freedom)])


@np.errstate(divide="ignore", invalid="ignore")
def _test_conditionals(
    sample: Sample, base: Fields, positions: Array, block: slice
) -> list[HypothesisTests]:
    """Tests along the coordinate axes, which are sensitive where correlations are strong."""
    columns, terms = base.coordinates[block], base.terms[block]
    axes = Directions(base.terms, base.speeds, {index: np.ones(1) for index in base.steps})
    location = run_mean_test(terms)
    sd_test, _ = _apply_operator(_saturate_positions, positions[columns], base, axes, block)
    shift = np.where(location.mean * sample.layout.sign[columns] < 0, "too high", "too low")
    width = np.where(sd_test.mean < 0, "too wide", "too narrow")
    suffix, precision = " given the other variables", terms.var(axis=1)
    layout = sample.layout.select_rows(columns)
    return [
        _tabulate_tests(layout, "conditional", text + suffix, abs(test.mean) / precision, test)
        for text, test in ((shift, location), (width, sd_test))
    ]


@np.errstate(divide="ignore", invalid="ignore")
def _test_pairs(sample: Sample, base: Fields, positions: Array) -> HypothesisTests:
    """Test that the term of each coordinate is uncorrelated with every other coordinate."""
    order = np.argsort(sample.layout.variable_size, kind="stable")
    partners = order[:MAX_PAIRED_COORDINATES]
    rows = np.flatnonzero(np.isin(base.coordinates, partners))
    if not rows.size:
        rows = np.arange(1)
    terms, values = base.terms[rows], _saturate_positions(positions[partners])[0]
    values -= values.mean(axis=1, keepdims=True)
    screening = np.nan_to_num(np.abs(terms @ values.T) / np.sqrt(terms**2 @ values.T**2))
    is_own = base.coordinates[rows, None] == partners
    screening[is_own] = -1
    pair_count = int(np.sum(~is_own))
    count = min(SCREENED_PAIR_COUNT, pair_count)
    first, second = np.unravel_index(
        np.argpartition(-screening, count - 1, None)[:count], is_own.shape
    )
    test = run_mean_test(terms[first] * values[second])
    columns, others, layout = base.coordinates[rows[first]], partners[second], sample.layout
    correlation = test.mean / (terms[first].std(axis=1) * values[second].std(axis=1))
    is_positive = test.mean * layout.sign[columns] * layout.sign[others] < 0
    direction = np.where(is_positive, "too positively", "too negatively") + " correlated with "
    table = _tabulate_tests(
        layout.select_rows(columns),
        "dependence",
        direction + layout.variable[others],
        abs(correlation),
        test,
    )
    table.p_value[:] = np.minimum(test.p_value * pair_count / count, 1)
    return table
