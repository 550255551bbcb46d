"""Adaptive Gauss-Hermite quadrature (Naylor and Smith, 1982) over each of many groups."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array
from truepost.numerics import elementary
from truepost.numerics.groups import rules, sampling
from truepost.numerics.groups.centering import Frame, Integrand, factorize_covariance, find_frames

# The most summands, over nodes, groups and points, that are held at once.
MAX_SUMMANDS = 2**19
# A rule with a larger error estimate has not resolved the density. This is then added to its
# whitened variances, so that mass on a single node does not collapse the next frame.
MAX_RESOLVED_ERROR, UNRESOLVED_VARIANCE = 0.3, 0.1
# In one dimension, the reference for a Gauss-Hermite rule is at least this trapezoid rule.
MIN_REFERENCE_LEVEL = len(rules.HERMITE_SIZES[1]) + 3
# In one dimension, draws invert the first trapezoid rule whose error estimate is below this.
MAX_TABLE_ERROR = 3e-4
# By dimension, moments are refined until two rules agree to this many sds. If the largest rules
# differ by the given multiple of that, the moment is unknown.
MOMENT_TOLERANCES, UNKNOWN_MOMENT_FACTOR = {1: 2e-4, 2: 1e-3, 3: 1e-3}, 5
# The rounding error of a mean, relative to its value.
MEAN_ROUNDING = 1e-12
# By dimension, a mode is resolved by the reference rule if it lies within this many sds, and its
# scale exceeds this fraction of hypot(1, distance).
RESOLUTION_LIMITS = {1: (250.0, 0.05), 2: (3.0, 0.2), 3: (3.0, 0.2)}


@dataclass
class Estimate:
    """The integrals of all groups at some points.

    Attributes:
        log_mass, error: The log integrals and their estimated errors, shaped (group, point).
        level: The index of the rule at each point, shaped (point,).
        frame: The map of that rule's nodes.
        matched: The map with the mean and covariance that the rule found.
    """

    log_mass: Array
    error: Array
    level: Array
    frame: Frame
    matched: Frame

    def __getitem__(self, points: Array | slice) -> Estimate:
        log_mass, error, level = (x[..., points] for x in (self.log_mass, self.error, self.level))
        return Estimate(log_mass, error, level, self.frame[points], self.matched[points])

    def __setitem__(self, points: Array | slice, other: Estimate) -> None:
        self.log_mass[:, points], self.error[:, points] = other.log_mass, other.error
        self.level[points], self.frame[points] = other.level, other.frame
        self.matched[points] = other.matched

    @classmethod
    def allocate(cls, frame: Frame) -> Estimate:
        shape = frame.center.shape[1:]
        frames = (Frame(frame.center.copy(), frame.factor.copy()) for _ in range(2))
        return cls(np.empty(shape), np.empty(shape), np.empty(shape[1], int), *frames)


class Integrator:
    """Rules of increasing `level` for groups with `dimension` unconstrained elements each."""

    def __init__(self, dimension: int) -> None:
        self.dimension, self.level_count = dimension, rules.count_levels(dimension)

    def count_nodes(self, level: int) -> int:
        return len(rules.build_rule(self.dimension, level).log_weights)

    def get_reference_level(self, level: int) -> int:
        """The level of a rule that measures the error of the rule at `level`."""
        if self.dimension > 1:
            return level + 1 + (level + 2 < len(rules.HERMITE_SIZES[self.dimension]))
        return max(level + 1, MIN_REFERENCE_LEVEL)

    def find_frames(self, integrand: Integrand, start: Frame) -> tuple[Frame, Array]:
        return find_frames(integrand, start)

    def integrate(self, integrand: Integrand, frame: Frame, levels: Array | int) -> Estimate:
        """Apply one rule at each point. `levels` broadcasts to (point,)."""
        chunks = list(self._iterate_chunks(frame, levels))
        if len(chunks) == 1:
            return self._apply_rule(integrand, frame, chunks[0][1])
        estimate = Estimate.allocate(frame)
        for points, level in chunks:
            selected = integrand.select_points(points)
            estimate[points] = self._apply_rule(selected, frame[points], level)
        return estimate

    def recenter(self, estimate: Estimate) -> Frame:
        """The frame for the rule that follows the one of `estimate`."""
        is_usable = np.isfinite(estimate.matched.log_determinant)
        return estimate.frame.replace_where(is_usable, estimate.matched)

    def compute_summands(
        self, integrand: Integrand, frame: Frame, level: int
    ) -> tuple[Array, Array, Array]:
        """The nodes (dimension, node, group, point), their probabilities, and the log integrals."""
        rule = rules.build_rule(self.dimension, level)
        x = frame.transform(rule.nodes)
        probabilities, log_sum = normalize_logs(integrand(x) + rule.log_weights[:, None, None])
        return x, probabilities, log_sum + frame.log_determinant

    def compute_moments(
        self,
        integrand: Integrand,
        estimate: Estimate,
        transform: Callable[[Array], Array],
        has_light_tails: bool,
    ) -> Array:
        """The mean and sd of `transform(nodes)`, shaped (2, dimension, group, point).

        A moment converges more slowly than the integral, so it takes the next rule. Unless
        `has_light_tails`, it may not exist, and further rules follow until two agree. Where none
        do, the mean is nan, or if that has converged, the sd.
        """
        frame, levels = self.recenter(estimate), estimate.level + has_light_tails
        moments = self._sum_moments(integrand, frame, levels, transform)[0]
        if has_light_tails:
            return moments
        excess, pending = np.zeros(moments.shape), np.arange(len(levels))
        while len(pending):
            levels[pending] += 1
            selected = integrand.select_points(pending)
            finer, units = self._sum_moments(selected, frame[pending], levels[pending], transform)
            tolerance = MOMENT_TOLERANCES[self.dimension] * units + MEAN_ROUNDING * np.abs(finer[0])
            excess[..., pending] = np.abs(finer - moments[..., pending]) / tolerance
            moments[..., pending] = finer
            is_pending = (excess > 1).any(axis=(0, 1, 2)) & (levels < self.level_count - 1)
            pending = np.flatnonzero(is_pending)
        is_unknown = excess > UNKNOWN_MOMENT_FACTOR
        is_unknown[1] &= ~is_unknown[0]
        return np.where(is_unknown, np.nan, moments)

    def is_resolved(self, known: Frame, modes: Frame) -> Array:
        """Whether the reference rule in the frame `known` integrates each of `modes`."""
        z = modes.center - known.center
        for axis in range(self.dimension):
            z[axis] -= (known.factor[axis, :axis] * z[:axis]).sum(axis=0)
            z[axis] /= known.factor[axis, axis]
        distance = np.linalg.norm(z, axis=0)
        scale = np.einsum("ii...->i...", modes.factor / known.factor).min(axis=0)
        max_distance, min_scale = RESOLUTION_LIMITS[self.dimension]
        return (distance < max_distance) & (scale > min_scale * np.hypot(1, distance))

    def draw(
        self, integrand: Integrand, estimate: Estimate, counts: Array, rng: np.random.Generator
    ) -> Array:
        """`counts[g]` draws from group g at each point, shaped (dimension, counts.sum(), point)."""
        if self.dimension > 1:
            return sampling.draw_groups(integrand, self.recenter(estimate), counts, rng)
        return self._invert_rules(integrand, estimate, counts, rng, is_stratified=False)

    def draw_stratified(
        self, integrand: Integrand, estimate: Estimate, counts: Array, rng: np.random.Generator
    ) -> Array:
        """As `draw`, but in one dimension the draws of a group at a point are stratified."""
        if self.dimension > 1:
            return self.draw(integrand, estimate, counts, rng)
        return self._invert_rules(integrand, estimate, counts, rng, is_stratified=True)

    def _invert_rules(
        self,
        integrand: Integrand,
        estimate: Estimate,
        counts: Array,
        rng: np.random.Generator,
        is_stratified: bool,
    ) -> Array:
        frame, first_level = self.recenter(estimate), len(rules.HERMITE_SIZES[1])
        levels = np.maximum(estimate.level, first_level)
        draws = np.empty((1, counts.sum(), len(levels)))
        for level in range(first_level, self.level_count):
            rule, pending = rules.build_rule(1, level), np.flatnonzero(levels == level)
            for chunk, _ in self._iterate_chunks(frame[pending], level):
                local = frame[points := pending[chunk]]
                probabilities = self.compute_summands(
                    integrand.select_points(points), local, level
                )[1]
                error = np.abs(np.tensordot(rule.null_rules, probabilities, 1)).sum(axis=0)
                is_coarse = (error.max(axis=0) > MAX_TABLE_ERROR) & (level < self.level_count - 1)
                levels[points] += is_coarse
                if not len(kept := np.flatnonzero(~is_coarse)):
                    continue
                points, local, probabilities = points[kept], local[kept], probabilities[..., kept]
                start, second = np.arcsinh(rule.nodes[0, :2])
                positions = sampling.draw_from_table(probabilities, counts, rng, is_stratified)
                t = start + (second - start) * positions
                center, scale = (
                    x.repeat(counts, axis=0) for x in (*local.center, *local.factor[0])
                )
                draws[0][:, points] = center + scale * np.sinh(t.T)
        return draws

    def draw_probes(
        self, estimate: Estimate, counts: Array, rng: np.random.Generator, inflation: float
    ) -> Array:
        """As `draw`, but from a normal approximation whose scale is multiplied by `inflation`."""
        frame = self.recenter(estimate)
        frame = Frame(frame.center.repeat(counts, axis=1), frame.factor.repeat(counts, axis=2))
        return frame.transform(inflation * rng.standard_normal(frame.center.shape)[:, None])[:, 0]

    def measure_draw_error(self, integrand: Integrand, frame: Frame, level: int) -> Array:
        """The total variation error of `draw`, by the rule at `level`, shaped (group, point)."""
        errors = np.zeros(frame.center.shape[1:])
        # In one dimension, `draw` inverts a rule that is at least as fine as that of the integral.
        for points, _ in self._iterate_chunks(frame, level) if self.dimension > 1 else ():
            rule = rules.build_rule(self.dimension, level)
            errors[:, points] = sampling.measure_envelope_error(
                integrand.select_points(points), frame[points], rule
            )
        return errors

    def _sum_moments(
        self, integrand: Integrand, frame: Frame, levels: Array, transform: Callable[[Array], Array]
    ) -> Array:
        """The mean and sd, then the units of their errors, shaped (2, 2, dimension, group, point).

        That of the mean is the mean absolute deviation, which is finite wherever the mean is.
        """
        sums = np.empty((2, 2, *frame.center.shape))
        for points, level in self._iterate_chunks(frame, levels):
            selected = integrand.select_points(points)
            nodes, probabilities, _ = self.compute_summands(selected, frame[points], level)
            x = np.where(probabilities > 0, transform(nodes), 0)
            mean = (probabilities * x).sum(axis=1)
            deviations = np.abs(x - mean[:, None])
            weighted = probabilities * deviations
            sd = np.sqrt((weighted * deviations).sum(axis=1))
            sums[..., points] = (mean, sd), (weighted.sum(axis=1), sd)
        return sums

    def _iterate_chunks(self, frame: Frame, levels: Array | int) -> Iterator[tuple[Array, int]]:
        """The indices of points that have one level and at most `MAX_SUMMANDS`, and that level."""
        _, group_count, point_count = frame.center.shape
        for level in np.unique(levels).tolist():
            points = np.flatnonzero(np.broadcast_to(levels, point_count) == level)
            step = max(MAX_SUMMANDS // (self.count_nodes(level) * group_count), 1)
            for start in range(0, len(points), step):
                yield points[start : start + step], level

    def _apply_rule(self, integrand: Integrand, frame: Frame, level: int) -> Estimate:
        rule, size = rules.build_rule(self.dimension, level), self.dimension
        _, probabilities, log_mass = self.compute_summands(integrand, frame, level)
        products = (rule.nodes[:, None] * rule.nodes).reshape(size**2, -1)
        sums = np.tensordot(np.vstack([rule.nodes, products, rule.null_rules]), probabilities, 1)
        mean, second_moments, residuals = np.split(sums, [size, size + size**2])
        covariance = second_moments.reshape(size, *mean.shape) - mean[:, None] * mean
        error = (np.abs(residuals) ** rule.power).sum(axis=0)
        covariance[np.diag_indices(size)] += UNRESOLVED_VARIANCE * (error > MAX_RESOLVED_ERROR)
        matched = frame.compose(Frame(mean, factorize_covariance(covariance)))
        return Estimate(log_mass, error, np.full(error.shape[1], level), frame, matched)


def normalize_logs(logs: Array) -> tuple[Array, Array]:
    """The softmax and log-sum-exp over the first axis, overwriting `logs`. A nan has no mass."""
    np.fmax(logs, -np.inf, out=logs)
    peak = logs.max(axis=0)
    logs -= peak
    weights = elementary.exp(logs)
    total = weights.sum(axis=0)
    weights *= 1 / total
    return weights, np.where(peak == -np.inf, peak, np.log(total) + peak)
