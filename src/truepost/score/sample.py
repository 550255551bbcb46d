"""The inputs of the statistics: a log density, and draws on its unconstrained space."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import scipy

from truepost.core.types import Array

# Maps points (row, coordinate) to log densities (row,), which are -inf outside the support, and
# gradients (row, coordinate), which are NaN where they are unavailable.
type DensityFunction = Callable[[Array], tuple[Array, Array]]

# The scale is read from the quantiles at this probability, since a variance may not exist.
SCALE_PROBABILITY = 0.05
# Numbers in one temporary array: 16 MB.
BLOCK_SIZE = 2**21


@dataclass(frozen=True)
class Layout:
    """The free variable of each unconstrained coordinate. Arrays are shaped (coordinate,).

    Attributes:
        variable: The name of the variable.
        element: The flat index of the constrained element that the coordinate mostly determines.
        sign: -1 where that element decreases with the coordinate, otherwise 1.
        is_discrete: Whether the coordinate is an integer.
    """

    variable: Array
    element: Array
    sign: Array
    is_discrete: Array

    def get_coordinates(self, name: str) -> Array:
        return np.flatnonzero(self.variable == name)

    def select_rows(self, coordinates: Array) -> Layout:
        return Layout(*(getattr(self, field.name)[coordinates] for field in fields(self)))

    @cached_property
    def discrete_names(self) -> set[str]:
        return set(self.variable[self.is_discrete].tolist())

    @cached_property
    def variable_size(self) -> Array:
        """The number of coordinates in each coordinate's variable."""
        _, inverse, counts = np.unique(self.variable, return_inverse=True, return_counts=True)
        return counts[inverse]


@dataclass(frozen=True)
class Sample:
    """Draws with the chains end to end, and the log density at each.

    Attributes:
        points: Shaped (draw, coordinate).
        log_densities: Shaped (draw,).
        scores: The gradients of the log density, shaped (draw, coordinate).
        is_censored: Where a value had underflowed to its bound, shaped (draw, coordinate).
    """

    log_density: DensityFunction
    layout: Layout
    points: Array
    log_densities: Array
    scores: Array
    is_censored: Array

    @property
    def draw_count(self) -> int:
        return len(self.points)

    @cached_property
    def continuous(self) -> Array:
        """The indices of the continuous coordinates."""
        return np.flatnonzero(~self.layout.is_discrete)

    @cached_property
    def _location_and_scale(self) -> tuple[Array, Array]:
        return estimate_location_and_scale(self.points)

    @property
    def center(self) -> Array:
        return self._location_and_scale[0]

    @property
    def scale(self) -> Array:
        return self._location_and_scale[1]

    def select_evenly(self, count: int) -> Array:
        """The indices of at most `count` evenly spaced draws."""
        count = min(count, self.draw_count)
        return ((np.arange(count) + 0.5) * self.draw_count / count).astype(int)


def estimate_location_and_scale(points: Array) -> tuple[Array, Array]:
    """The median of each column, and a positive robust scale that is the sd of a normal."""
    low, median, high = np.quantile(points, [SCALE_PROBABILITY, 0.5, 1 - SCALE_PROBABILITY], axis=0)
    scale = (high - low) / (-2 * scipy.special.ndtri(SCALE_PROBABILITY))
    scale = np.where(scale > 0, scale, points.std(axis=0))
    return median, np.where(scale > 0, scale, 1.0)


def split_into_blocks(count: int, width: int) -> list[slice]:
    """Slices of `range(count)` such that `width` numbers for each index fit in BLOCK_SIZE."""
    step = max(BLOCK_SIZE // max(width, 1), 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def evaluate_replaced(
    log_density: DensityFunction, origins: Array, coordinates: Array, values: Array
) -> Array:
    """The log density at `origins[i]` with `coordinates[i]` set to `values[i]`, for each i.

    `origins` is shaped (row, coordinate), or (coordinate,) if all rows share it.
    """
    origins = np.broadcast_to(origins, (len(values), origins.shape[-1]))
    coordinates = np.broadcast_to(coordinates, values.shape)
    result = np.empty(len(values))
    for block in split_into_blocks(*origins.shape):
        rows = origins[block].copy()
        rows[np.arange(len(rows)), coordinates[block]] = values[block]
        result[block] = log_density(rows)[0]
    return result
