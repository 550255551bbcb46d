"""The marginals of functions of one group's effects, from several draws at each outer point.

Tabulating a group's conditional costs far more than drawing from the table, and the outer point
usually explains little of an effect's variance. So each point gives a cluster of stratified draws,
and the variance between clusters measures the effective size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Array
from truepost.derive.conditionals.groups.conditional import Grouped
from truepost.derive.joint import JointPosterior
from truepost.derive.marginals import numerical
from truepost.derive.solvers.base import Solver
from truepost.derive.symbolic import linear_combination as linear
from truepost.derive.symbolic.evaluation import ExpressionFunction, iterate_chunks
from truepost.distributions.composite import Pieces
from truepost.distributions.empirical import Empirical, RepeatedEmpirical

# The pilot sample, which selects the cluster size and the thresholds at which the CDF is measured.
PILOT_POINTS, PILOT_REPEATS = 128, 32
# The effective size is the lowest over the mean, the variance and the CDF at these probabilities.
MEASURED_PROBABILITIES = (0.02, 0.15, 0.5, 0.85, 0.98)
# The variance between this many clusters has a relative standard error of about 7%.
MIN_POINTS = 400
# A sample has this multiple of the draws that would reach the target error if independent.
# Draws of the outer points alone are cheap, so more are taken.
OVERSAMPLING, POINT_OVERSAMPLING = 1.25, 4
# Elements that agree on this many pilot draws are evaluated once, if they agree on all others.
COMPARED_DRAWS = 64


@dataclass
class _Clusters:
    """`points` (point, d), and the distinct groups' `effects` (column, point, repeat) at them."""

    points: Array
    effects: Array


# From clusters to the values of some elements, shaped (element, point, repeat). None on failure.
type ClusterFunction = Callable[[_Clusters], Array | None]


class _ClusterSource:
    """Draws the clusters of one conditional, and keeps the last for the next variable."""

    def __init__(self, solver: Solver, conditional: Grouped) -> None:
        self.solver, self.conditional = solver, conditional
        self._last: _Clusters | None = None

    @cached_property
    def pilot(self) -> _Clusters:
        return self._draw(PILOT_POINTS, PILOT_REPEATS)

    def get_clusters(self, point_count: int, repeats: int) -> _Clusters:
        if self._last is None or self._last.effects.shape[1:] != (point_count, repeats):
            self._last = self._draw(point_count, repeats)
        return self._last

    def _draw(self, point_count: int, repeats: int) -> _Clusters:
        # The seed depends on the sizes alone, so the order of the variables has no effect.
        rng = np.random.default_rng([point_count, repeats])
        points = self.solver.draw_points(point_count, rng)
        return _Clusters(points, self.conditional.draw_distinct(points, repeats, rng))


class ClusterSampler:
    def __init__(self, joint: JointPosterior, strategies: numerical.NumericalStrategies) -> None:
        self._joint, self._algebra, self._strategies = joint, joint.algebra, strategies
        self._sources = [
            _ClusterSource(solver, x)
            for solver in joint.solvers
            for x in solver.conditionals
            if isinstance(x, Grouped) and len(solver.integrated)
            if not any(block.full.is_count for block in x.blocks)
        ]

    def sample_expression(self, variable: Variable, indices: Array) -> Pieces:
        """The elements that depend on at most one group, and otherwise on integrated elements."""
        for source in self._sources:
            group_counts = self._count_groups(source, variable, indices)
            if len(subset := np.flatnonzero(group_counts == 0)):
                yield subset, self._sample_points(source.solver, variable, indices[subset])
            if not len(subset := np.flatnonzero(group_counts == 1)):
                continue
            evaluate, first, inverse = self._merge_elements(source, variable, indices[subset])
            if (pilot := evaluate(source.pilot)) is None or not np.isfinite(pilot).all():
                continue
            thresholds = np.quantile(pilot, MEASURED_PROBABILITIES, axis=(1, 2), method="lower")
            sizes = self._select_sizes(source, _measure_cluster_size(pilot, ()), len(first))
            if (values := evaluate(source.get_clusters(*sizes))) is None:
                continue
            size = sizes[0] * _measure_cluster_size(values, thresholds)
            # The error of the outer posterior matters in the same proportion as that of the points.
            size /= 1 + sizes[0] / self._joint.effective_size
            flat = values.reshape(len(values), -1).T
            sample = self._strategies.build_sample(variable, indices[subset][first], flat, size)
            yield subset, RepeatedEmpirical(sample, inverse)

    def _sample_points(self, solver: Solver, variable: Variable, indices: Array) -> Empirical:
        """An expression in the integrated elements alone needs no draws of the groups."""
        count = int(self._count_draws(len(indices), POINT_OVERSAMPLING))
        points = solver.draw_points(count, np.random.default_rng(0))
        function = ExpressionFunction(self._algebra, [variable], solver.integrated)
        chunks = (points[x] for x in iterate_chunks(count, function.size))
        values = np.concatenate([function(x)[0].reshape(len(x), -1)[:, indices] for x in chunks])
        size = 1 / (1 / count + 1 / solver.effective_size)
        return self._strategies.build_sample(variable, indices, values, size)

    def _count_draws(self, width: int, oversampling: float) -> float:
        """The size of a sample of `width` elements, as a multiple of the target size."""
        joint = self._joint
        count = min(numerical.MAX_DRAWS, numerical.MAX_OVERSAMPLING * joint.effective_size)
        if joint.target_error:
            count = min(count, oversampling / joint.target_error**2)
        return max(min(count, numerical.MAX_SAMPLED_VALUES / width), numerical.MIN_EXPRESSION_DRAWS)

    def _count_groups(self, source: _ClusterSource, variable: Variable, indices: Array) -> Array:
        """The groups on which each element depends; -1 if it is constant or needs anything else."""
        basis, conditional = self._algebra.basis, source.conditional
        groups = dict(zip(conditional.elements, conditional.label_components(), strict=True))
        integrated = set(source.solver.integrated)

        def count_labels(set_id: int) -> int:
            labels = {groups.get(x) for x in basis.sets[set_id] if x not in integrated}
            return -1 if None in labels or not basis.sets[set_id] else len(labels)

        rows = self._algebra.to_combination(variable).take(indices)
        set_ids = linear.find_dependencies(basis, rows).ravel().tolist()
        return np.array([count_labels(x) for x in set_ids])

    def _merge_elements(
        self, source: _ClusterSource, variable: Variable, indices: Array
    ) -> tuple[ClusterFunction, Array, Array]:
        """A function for the distinct elements, their positions, and each element's index there."""
        algebra, conditional = self._algebra, source.conditional
        if latent := next((x for x in algebra.elements if x.leaf is variable), None):
            rows = np.searchsorted(conditional.elements, algebra.elements[latent].ravel()[indices])
            columns, first, inverse = np.unique(
                conditional.distinct_columns[rows], return_index=True, return_inverse=True
            )
            return lambda clusters: clusters.effects[columns], first, inverse
        elements = np.append(source.solver.integrated, conditional.elements)
        function = ExpressionFunction(algebra, [variable], elements)
        evaluate = partial(_evaluate_expression, function, conditional.distinct_columns, indices)
        head = _Clusters(
            source.pilot.points[:COMPARED_DRAWS], source.pilot.effects[:, :COMPARED_DRAWS, :1]
        )
        first = inverse = np.arange(len(indices))
        values = evaluate(first, inverse, head)
        # Elements with ties, such as indicators, may agree by chance.
        if values is not None and np.ptp(values, axis=1).all():
            _, first, inverse = np.unique(values[..., 0], True, True, axis=0)
        return partial(evaluate, first, inverse), first, inverse

    def _select_sizes(
        self, source: _ClusterSource, cluster_size: float, element_count: int
    ) -> tuple[int, int]:
        """The point count and repeats, given the effective size of a pilot cluster."""
        draw_count = self._count_draws(max(element_count, len(source.pilot.effects)), OVERSAMPLING)
        repeats = 2 ** int(np.log2(cluster_size))
        affordable = numerical.MAX_SAMPLING_WORK / source.conditional.table_work
        max_points = max(affordable, numerical.MIN_DRAWS)
        point_count = int(np.clip(draw_count / repeats, MIN_POINTS, max_points))
        return point_count, min(round(draw_count / point_count), PILOT_REPEATS)


def _evaluate_expression(
    function: ExpressionFunction,
    columns: Array,
    indices: Array,
    first: Array,
    inverse: Array,
    clusters: _Clusters,
) -> Array | None:
    """The elements at `indices[first]`. None unless each other one equals its entry of those."""
    _, point_count, repeats = clusters.effects.shape
    values = np.empty((len(first), point_count, repeats))
    for chunk in iterate_chunks(point_count, repeats * max(function.size, len(columns))):
        points = clusters.points[chunk].repeat(repeats, axis=0)
        effects = clusters.effects[columns, chunk].reshape(len(columns), -1)
        batch = function(np.hstack([points, effects.T]))[0].reshape(len(points), -1).T[indices]
        if len(first) < len(indices) and not np.array_equal(batch[first[inverse]], batch):
            return None
        values[:, chunk] = batch[first].reshape(len(first), -1, repeats)
    return values


def _measure_cluster_size(values: Array, thresholds: Array | tuple[()]) -> float:
    """The independent draws that a cluster is worth, for the least precise element and statistic.

    Args:
        values: Shaped (element, point, repeat).
        thresholds: The values at which the CDF is a statistic, shaped (any, element).
    """
    _, point_count, repeats = values.shape
    fraction = 1 / repeats
    if not np.isfinite(values).all():
        return 1.0
    for chunk in iterate_chunks(len(values), point_count * repeats):
        x = values[chunk]
        deviations = x - x.mean(axis=(1, 2), keepdims=True)
        indicators = [x <= threshold[chunk, None, None] for threshold in thresholds]
        for statistic in (deviations, np.square(deviations), *indicators):
            means = statistic.mean(axis=2)
            mean = means.mean(axis=1)
            square = mean if statistic.dtype == bool else np.square(statistic).mean(axis=(1, 2))
            fraction = np.fmax.reduce(means.var(axis=1) / (square - mean**2), initial=fraction)
    return float(1 / min(fraction, 1))
