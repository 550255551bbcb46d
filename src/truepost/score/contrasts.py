"""The elements of a zero-sum or simplex variable that have no unconstrained coordinate.

An error in such an element is spread thinly over all the coordinates of its variable, so it needs
a test of its own.
"""

from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array, Values
from truepost.score.sample import Sample

MAX_CONTRAST_COUNT = 256
# The largest fraction of an element's variance that its linear combination may leave unexplained.
MAX_RESIDUAL_FRACTION = 1e-3
# Draws for each coordinate in the least-squares fit, which is exact up to rounding.
FITTED_DRAWS_PER_COORDINATE = 4


@dataclass(frozen=True)
class Contrasts:
    """Linear combinations of the standardized coordinates, each with an sd of about 1.

    Attributes:
        variable, element: The element that increases with each one, shaped (contrast,).
        weights: Shaped (contrast, coordinate).
    """

    variable: Array
    element: Array
    weights: Array


def find_contrasts(sample: Sample, values: Values, is_irregular: Array) -> Contrasts:
    """`values` are shaped (draw, ...). A variable that needs finite steps gets no contrast."""
    layout, names, indices, rows = sample.layout, list[str](), list[int](), list[Array]()
    for name, draws in values.items():
        columns = layout.get_coordinates(name)
        elements = np.setdiff1d(np.arange(draws[0].size), layout.element[columns])
        elements = elements[: MAX_CONTRAST_COUNT - len(rows)]
        is_determined = 0 < len(columns) < sample.draw_count - 2
        if not (elements.size and is_determined) or is_irregular[columns].any():
            continue
        fitted = sample.select_evenly(max(FITTED_DRAWS_PER_COORDINATE * len(columns), 100))
        targets = _linearize_draws(draws[fitted]).reshape(len(fitted), -1)[:, elements]
        predictors = sample.points[np.ix_(fitted, columns)] / sample.scale[columns]
        predictors, targets = predictors - predictors.mean(axis=0), targets - targets.mean(axis=0)
        coefficients = np.linalg.lstsq(predictors, targets)[0]
        residuals = (targets - predictors @ coefficients).var(axis=0)
        for index in np.flatnonzero(residuals < MAX_RESIDUAL_FRACTION * targets.var(axis=0)):
            weights = np.zeros(len(sample.scale))
            weights[columns] = coefficients[:, index]
            names.append(name)
            indices.append(elements[index])
            rows.append(weights / (sample.points @ (weights / sample.scale)).std())
    shape = (len(rows), len(sample.scale))
    return Contrasts(np.array(names, dtype=str), np.array(indices, int), np.reshape(rows, shape))


def _linearize_draws(draws: Array) -> Array:
    """The centered log-ratios of a simplex, and other draws unchanged."""
    if (draws < 0).any():
        return draws
    logarithms = np.log(np.maximum(draws, np.finfo(float).tiny))
    return logarithms - logarithms.mean(axis=-1, keepdims=True)
