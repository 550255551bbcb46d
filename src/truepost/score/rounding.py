"""The rounding of recorded draws: its step, its effect on the scores, and draws it put outside."""

from collections.abc import Callable

import numpy as np

from truepost.core.types import Array, Values
from truepost.score.sample import Sample

PROBE_DRAW_COUNT = 200
# Text formats with more digits than this are as good as exact.
MAX_DIGIT_COUNT = 9
# Rounding adds variance to a coordinate. As a fraction of its conditional variance, this much
# biases a statistic by about a third of its standard error at an ESS of 4,000.
MAX_ROUNDING_VARIANCE = 0.008
# A random corner of a draw's rounding cell satisfies a constraint on two elements with probability
# at least 1/4, so this many attempts all miss with probability 1e-8.
CORNER_COUNT = 64


def estimate_rounding_steps(draws: Array) -> Array:
    """The spacing of the representable values at each of `draws`, shaped (draw, ...), or 0.

    It recognizes float32, and a fixed number of decimals or of significant digits.
    """
    with np.errstate(over="ignore", divide="ignore"):
        single = draws.astype(np.float32)
        magnitude = 10 ** np.floor(np.log10(np.maximum(np.abs(draws), 1e-290)))
    is_single = np.array_equal(single, draws)
    steps = np.spacing(np.abs(single)).astype(float) * is_single
    for digit_count in range(5 if is_single else MAX_DIGIT_COUNT, -1, -1):
        for unit in (np.ones_like(magnitude), magnitude):
            step = unit * 10.0**-digit_count
            multiples = draws / step
            tolerance = np.abs(multiples) * (2e-7 if is_single else 1e-14)
            if (np.abs(multiples - np.round(multiples)) <= np.minimum(tolerance, 0.05)).all():
                steps = np.maximum(steps, step * (draws != 0))
    return steps


def _estimate_variable_steps(sample: Sample, values: Values, rows: Array) -> Values:
    """The rounding steps of each variable at the draws `rows`. A discrete variable is exact."""
    probed = np.concatenate([rows, sample.select_evenly(PROBE_DRAW_COUNT)])
    return {
        name: estimate_rounding_steps(array[probed])[: len(rows)]
        * (name not in sample.layout.discrete_names)
        for name, array in values.items()
    }


def move_into_support(
    sample: Sample, values: Values, transform: Callable[[Values], Array], rng: np.random.Generator
) -> None:
    """Move draws of zero density, in place, to a value with the same rounding that has density."""
    rows = np.flatnonzero(np.isinf(sample.log_densities))
    if not rows.size:
        return
    steps = _estimate_variable_steps(sample, values, rows)
    for _ in range(CORNER_COUNT):
        if not any(step.any() for step in steps.values()):
            break
        corners = {
            name: values[name][rows] + step * rng.choice([-0.5, 0.5], step.shape)
            for name, step in steps.items()
        }
        points = transform(corners)
        points = np.where(np.isfinite(points), points, sample.points[rows])
        log_densities, scores = sample.log_density(points)
        is_inside = np.isfinite(log_densities)
        moved = rows[is_inside]
        sample.points[moved], sample.scores[moved] = points[is_inside], scores[is_inside]
        sample.log_densities[moved] = log_densities[is_inside]
        rows, steps = rows[~is_inside], {name: step[~is_inside] for name, step in steps.items()}


@np.errstate(invalid="ignore")
def measure_rounding_variance(
    sample: Sample, values: Values, transform: Callable[[Values], Array], rng: np.random.Generator
) -> tuple[Array, Array]:
    """The variance that rounding adds to each coordinate, each shaped (coordinate,): relative to
    its marginal variance, and relative to its conditional variance."""
    rows = sample.select_evenly(PROBE_DRAW_COUNT)
    steps = _estimate_variable_steps(sample, values, rows)
    if not any(step.any() for step in steps.values()):
        return np.zeros(len(sample.scale)), np.zeros(len(sample.scale))
    perturbed = {
        name: values[name][rows] + step * rng.uniform(-0.5, 0.5, step.shape)
        for name, step in steps.items()
    }
    changes = np.nan_to_num(transform(perturbed) - sample.points[rows], posinf=0, neginf=0)
    # Medians, since the few draws next to a bound change by much. These factors make them means.
    variance = np.median(changes**2, axis=0) * 4 / 3
    precision = np.nan_to_num(np.median(sample.scores[rows] ** 2, axis=0)) / 0.455
    return variance / sample.scale**2, variance * np.maximum(precision, sample.scale**-2)
