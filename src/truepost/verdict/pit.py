"""The probability integral transform (PIT), and series of it with known mean and variance."""

from dataclasses import dataclass

import numpy as np
import scipy

from truepost.core.types import Array
from truepost.distributions.base import Marginal
from truepost.verdict.diagnostics import BLOCK_SIZE
from truepost.verdict.mean_test import compute_batch_edges
from truepost.verdict.rounding import Resolution, compute_cdf_interval

# Normal scores are clipped here. That costs little power, and keeps the far tails, which correct
# chains visit rarely and for long, from dominating a test.
MAX_SCORE = 2.2
# The intervals of the PIT whose fraction of the draws is tested: four tails, then eight deciles.
TAILS = ((0, 0.025), (0.975, 1), (0, 0.1), (0.9, 1))
REGIONS = np.array([*TAILS, *((decile / 10, (decile + 1) / 10) for decile in range(1, 9))])
REGION_MASSES = REGIONS[:, 1] - REGIONS[:, 0]
BIN_COUNT = 40  # Every region is a union of this many equal bins.
# The series, in order: location, scale, and one for each region.
LOCATION, SCALE, FIRST_REGION = 0, 1, 2
SERIES_COUNT = FIRST_REGION + len(REGIONS)

_BIN_CENTERS = (np.arange(BIN_COUNT)[:, None] + 0.5) / BIN_COUNT
_IS_IN_REGION = (REGIONS[:, 0] < _BIN_CENTERS) & (REGIONS[:, 1] > _BIN_CENTERS)
_REGION_SCORES = (_IS_IN_REGION - REGION_MASSES) / np.sqrt(REGION_MASSES * (1 - REGION_MASSES))
# E[z^0, z², z⁴] over |z| < MAX_SCORE, and from them the moments of the clipped score.
_PARTIAL_MOMENTS = np.array([1, 1, 3]) * scipy.special.chdtr([1, 3, 5], MAX_SCORE**2)
_SECOND, _FOURTH = _PARTIAL_MOMENTS[1:] + (1 - _PARTIAL_MOMENTS[0]) * MAX_SCORE ** np.array([2, 4])
_SERIES_SDS = np.sqrt([_SECOND, _FOURTH - _SECOND**2])
# The derivatives of the means of the first two series: by a shift in sds, and by the log sd.
SLOPES = np.array([_PARTIAL_MOMENTS[0], 2 * _PARTIAL_MOMENTS[1]]) / _SERIES_SDS


@dataclass(frozen=True)
class PitStatistics:
    """Statistics of one variable's draws under the exact CDF.

    Attributes:
        batch_sums: Shaped (element, series, batch). For correct draws each series has mean 0 and
            variance 1. They are nan where the reference has no CDF.
        tail_probability: P(X ≤ lowest draw) and P(X ≥ highest draw), shaped (2, element).
        unvisited_mass: P(X < lowest draw) and P(X > highest draw), shaped (2, element).
        impossible_count: The number of draws at values of probability 0, if X is discrete.
    """

    batch_sums: Array
    tail_probability: Array
    unvisited_mass: Array
    impossible_count: Array


def compute_pit_statistics(
    draws: Array, marginal: Marginal, resolution: Resolution, rng: np.random.Generator
) -> PitStatistics:
    """Transform `draws` shaped (draw, element), a few batches at a time."""
    draw_count, element_count = draws.shape
    edges = compute_batch_edges(draw_count)
    batch_count = len(edges) - 1
    sums = np.empty((element_count, SERIES_COUNT, batch_count), dtype=np.float32)
    impossible_count, squared_mass, max_mass = np.zeros((3, element_count))
    step = max(1, 4 * BLOCK_SIZE * batch_count // draws.size)
    for start in range(0, batch_count, step):
        bounds = edges[start : start + step + 1]
        rows = slice(bounds[0], bounds[-1])
        tolerance = resolution.get_tolerance(draws[rows], rows)
        lower, upper = compute_cdf_interval(marginal, draws[rows], tolerance)
        mass = upper - lower
        # The randomized PIT, for a draw that is rounded or lies on a point mass.
        pit = upper if lower is upper else lower + mass * rng.random(mass.shape)
        block = _sum_batches(pit, bounds - bounds[0])
        if marginal.discrete:
            # The mid-PIT locates the draws without the noise of the randomization.
            block[:, LOCATION] = np.add.reduceat(lower + mass / 2 - 0.5, bounds[:-1] - bounds[0]).T
            impossible_count += (mass <= 0).sum(axis=0)
            squared_mass += (mass**2).sum(axis=0)
            max_mass = np.maximum(max_mass, mass.max(axis=0))
        sums[:, :, start : start + step] = block
    if marginal.discrete:
        # The mid-PIT has variance (1 - Σp³)/12. The bound holds if rare values were never drawn.
        cubes = np.minimum(squared_mass / draw_count, max_mass**3 + (1 - max_mass) ** 3)
        sums[:, LOCATION] /= np.sqrt(np.maximum(1 - cubes, 1e-12) / 12)[:, None]
    lower, upper = compute_cdf_interval(marginal, resolution.extremes, resolution.extreme_tolerance)
    tails, unvisited = np.stack([upper[0], 1 - lower[1]]), np.stack([lower[0], 1 - upper[1]])
    return PitStatistics(sums, tails, unvisited, impossible_count)


def _sum_batches(pit: Array, edges: Array) -> Array:
    """From `pit` shaped (draw, element), the sums shaped (element, series, batch)."""
    batch_count, element_count = len(edges) - 1, pit.shape[1]
    pit = np.clip(pit, 0, 1)
    scores = np.clip(scipy.special.ndtri(pit), -MAX_SCORE, MAX_SCORE)
    bins = np.fmin(pit * BIN_COUNT, BIN_COUNT - 1).astype(int)
    batch = np.repeat(np.arange(batch_count), np.diff(edges))
    bins += BIN_COUNT * (batch[:, None] + batch_count * np.arange(element_count))
    counts = np.bincount(bins.ravel(), minlength=element_count * batch_count * BIN_COUNT)
    regions = counts.reshape(-1, BIN_COUNT).astype(float) @ _REGION_SCORES
    sums = np.empty((element_count, SERIES_COUNT, batch_count))
    sums[:, LOCATION] = np.add.reduceat(scores, edges[:-1]).T / _SERIES_SDS[LOCATION]
    sums[:, SCALE] = np.add.reduceat(scores**2 - _SECOND, edges[:-1]).T / _SERIES_SDS[SCALE]
    sums[:, FIRST_REGION:] = regions.reshape(element_count, batch_count, -1).transpose(0, 2, 1)
    return sums
