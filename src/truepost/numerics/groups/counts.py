"""Sums over unbounded counts, on a window around the mass of each."""

from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.errors import NoExactPosterior
from truepost.numerics.groups.centering import Frame, Integrand, find_frames
from truepost.numerics.groups.integrator import Estimate, Integrator, normalize_logs
from truepost.numerics.groups.sampling import invert_table

# The number of summands at each level.
WINDOW_SIZES = (16, 24, 32, 48, 72, 128, 256, 512, 1024, 2048, 4096, 16384)
# The half-width in sds that a window covers before it skips counts, at level 0 and for each level.
BASE_HALF_WIDTH, HALF_WIDTH_INCREMENT = 6.0, 1.5
# The fraction of a window that lies below the mean. Counts are skewed to the right.
LOWER_FRACTION = 0.42
# A reference window is at least at this level, so that it finds a second mode such as excess zeros.
MIN_REFERENCE_LEVEL = 8
# Above this count, the log factorials in a density lose over four decimal digits after the point.
MAX_COUNT = 1e10
# The variance of a uniform on a unit interval, which keeps the scale of a point mass positive.
CELL_VARIANCE = 1 / 12
# From this level, a window skips at most 1/15 of an sd, so that a uniform draw can fill the gap.
FINE_LEVEL = 7
# The half-width in sds of a table of all probabilities, and the most entries in one.
TABLE_HALF_WIDTH, MAX_TABLE_ENTRIES = 40, 10_000_000


@dataclass
class _LogScaleIntegrand:
    """The density of log(count), with the log probabilities interpolated between integers."""

    integrand: Integrand

    def __call__(self, u: Array) -> Array:
        floor, fraction = np.divmod(np.exp(u), 1)
        below, above = np.split(self.integrand(np.concatenate([floor, floor + 1], axis=1)), 2)
        return np.where(floor[0] > MAX_COUNT, -np.inf, below + fraction[0] * (above - below) + u[0])

    def select_points(self, indices: Array | slice) -> _LogScaleIntegrand:
        return _LogScaleIntegrand(self.integrand.select_points(indices))


class CountIntegrator(Integrator):
    """Sums over the integers from 0. A wide, smooth density is summed over every k-th one."""

    def __init__(self) -> None:
        self.dimension, self.level_count = 1, len(WINDOW_SIZES)

    def count_nodes(self, level: int) -> int:
        return WINDOW_SIZES[level]

    def get_reference_level(self, level: int) -> int:
        return max(level + 1, MIN_REFERENCE_LEVEL)

    def find_frames(self, integrand: Integrand, start: Frame) -> tuple[Frame, Array]:
        center = np.maximum(start.center, 1)
        logs = Frame(np.log(center), np.minimum(start.factor / center, 1))
        logs, is_converged = find_frames(_LogScaleIntegrand(integrand), logs)
        center = np.exp(logs.center)
        return Frame(center, center * logs.factor), is_converged & (center[0] < MAX_COUNT / 2)

    def compute_summands(
        self, integrand: Integrand, frame: Frame, level: int
    ) -> tuple[Array, Array, Array]:
        size, stride = WINDOW_SIZES[level], _compute_stride(frame.factor[0], level)
        first = np.maximum(np.round(frame.center - LOWER_FRACTION * size * stride), 0)
        x = first[:, None] + stride[:, None] * np.arange(size)[:, None, None]
        probabilities, log_sum = normalize_logs(integrand(x))
        return x, probabilities, log_sum + np.log(stride[0])

    def is_resolved(self, known: Frame, modes: Frame) -> Array:
        size = WINDOW_SIZES[MIN_REFERENCE_LEVEL]
        stride = _compute_stride(known.factor[0, 0], MIN_REFERENCE_LEVEL)
        is_inside = np.abs(modes.center - known.center)[0] < LOWER_FRACTION * size * stride
        return is_inside & ((stride == 1) | (modes.factor[0, 0] > stride))

    def draw(
        self, integrand: Integrand, estimate: Estimate, counts: Array, rng: np.random.Generator
    ) -> Array:
        """By inverting the CDF on a window."""
        frame, group = self.recenter(estimate), np.repeat(np.arange(len(counts)), counts)
        levels, largest = estimate.level.copy(), frame.factor[0, 0].max(axis=0)
        for level in range(FINE_LEVEL):
            levels += (levels == level) & (_compute_stride(largest, level) > 1)
        draws = np.empty((1, len(group), len(levels)))
        for points, level in self._iterate_chunks(frame, levels):
            [x], probabilities, _ = self.compute_summands(
                integrand.select_points(points), frame[points], level
            )
            cell = invert_table(probabilities, counts, rng).T
            steps = cell + rng.uniform(-0.5, 0.5, cell.shape)
            draws[0][:, points] = np.round(x[0, group] + steps * (x[1] - x[0])[group]).clip(0)
        return draws

    def draw_probes(
        self, estimate: Estimate, counts: Array, rng: np.random.Generator, inflation: float
    ) -> Array:
        probes = super().draw_probes(estimate, counts, rng, inflation)
        return np.nan_to_num(np.abs(probes.round())).clip(0, MAX_COUNT)

    def tabulate(self, integrand: Integrand, estimate: Estimate) -> tuple[Array, Array]:
        """The first count (group, point), and the probabilities from it (count, group, point)."""
        frame = self.recenter(estimate)
        window = WINDOW_SIZES[estimate.level.max()]
        half_width = np.maximum(TABLE_HALF_WIDTH * frame.factor[0], window)
        size = 2 * int(half_width.max())
        if size * half_width.size > MAX_TABLE_ENTRIES:
            raise NoExactPosterior(f"A table of {size:,} values for each count is too large.")
        first = np.maximum(np.round(frame.center - half_width), 0)
        x = first[:, None] + np.arange(size)[:, None, None]
        return first[0], normalize_logs(integrand(x))[0]

    def _apply_rule(self, integrand: Integrand, frame: Frame, level: int) -> Estimate:
        [x], probabilities, log_mass = self.compute_summands(integrand, frame, level)
        error = _bound_tail(probabilities[-1], probabilities[-2])
        error += np.where(x[0] > 0, _bound_tail(probabilities[0], probabilities[1]), 0)
        aliasing = np.abs(probabilities[::2].sum(axis=0) - probabilities[1::2].sum(axis=0))
        error += np.where(x[1] - x[0] > 1, aliasing, 0)
        mean = (probabilities * x).sum(axis=0)
        sd = np.sqrt((probabilities * (x - mean) ** 2).sum(axis=0) + CELL_VARIANCE)
        matched = Frame(mean[None], sd[None, None])
        return Estimate(log_mass, error, np.full(error.shape[1], level), frame, matched)


def _compute_stride(sd: Array, level: int) -> Array:
    half_width = BASE_HALF_WIDTH + HALF_WIDTH_INCREMENT * level
    return np.maximum(np.floor(2 * half_width * sd / WINDOW_SIZES[level]), 1)


def _bound_tail(last: Array, previous: Array) -> Array:
    """The geometric series that continues two probabilities, which bounds a log-concave tail."""
    return np.where(last < previous, np.minimum(last**2 / (previous - last), 1), last > 0)
