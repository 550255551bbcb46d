"""The free variables and Deterministics of a weighted sample, computed on request."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np
from pytensor.graph.basic import Variable

from truepost.core.types import Array, Values
from truepost.distributions.base import Marginal
from truepost.distributions.empirical import Empirical
from truepost.distributions.lazy_marginals import LazyMarginals
from truepost.errors import NoExactPosterior
from truepost.graph.evaluation import PointwiseFunction
from truepost.graph.exponentials import find_exponent_leaves
from truepost.graph.touching_poles import TouchingPoles
from truepost.laplace.sampler import MAX_ERROR, MAX_STORED_VALUES, Sample
from truepost.laplace.tails import MIN_PATH_LOG_MASS, TailPath, find_unknown_moments
from truepost.laplace.target import Target
from truepost.numerics.importance.weighted_sample import resample_systematically
from truepost.numerics.tail_rays import TailRays

# A draw with this fraction of the mean weight is dropped, since its values may overflow.
MIN_RELATIVE_WEIGHT = 1e-6
# The values of the largest intermediate array in one batch, and the fewest draws of a marginal.
BATCH_VALUES, MIN_DRAW_COUNT = 2_000_000, 100
# The relative error above which the probability of an event is unknown.
MAX_EVENT_ERROR = 0.05
# An sd is unknown if its relative error is above `MAX_ERROR`, and this many times the stated error.
MAX_SD_ERROR_RATIO = 2.5
# The interpreter must match PyTensor within this relative error, which allows for float32.
VALUE_TOLERANCE = 1e-5
# The draws that locate rays and poles.
PROBE_DRAW_COUNT = 200
# Rays start from this many hyperparameter tails, at values that leave room below an overflow.
TAIL_ORIGIN_COUNT, MAX_ORIGIN_VALUE = 2, 1e20
# A profile may end early, where its approximation fails. These offsets of a log scale extend it.
ORIGIN_OFFSETS = np.linspace(0, 2, 9)


class SampledMarginals(LazyMarginals):
    """Marginals by name. Those that were computed last are kept, up to a limit on their size."""

    def __init__(self, target: Target, sample: Sample, paths: list[TailPath]) -> None:
        self._target, graph = target, target.graph
        self._graph, self._paths, self._points = graph, paths, sample.draws.points
        weights, self._effective_size = sample.draws.weights, sample.diagnostics.effective_size
        self._rows = np.flatnonzero(weights > MIN_RELATIVE_WEIGHT / len(weights))
        self._weights = weights[self._rows]
        self._cache: dict[str, Empirical] = {}
        self._variables: dict[str, Variable] = {}
        super().__init__(self._variables, {})
        for name, expression in graph.named.items():
            try:
                self._variables[name] = graph.graph.add_real_output(expression)
            except NoExactPosterior as error:
                self.omitted[name] = str(error)
        self._omit_mismatches(self._points[self._rows[self._weights.argmax()]])

    def compute_marginal(self, name: str) -> Marginal:
        if (marginal := self._cache.get(name)) is None:
            marginal = self._build_marginal(name)
            if sum(x.values.size for x in self._cache.values()) > MAX_STORED_VALUES:
                self._cache = {}
            self._cache[name] = marginal
        return marginal

    def draw(self, n: int, rng: np.random.Generator) -> Values:
        """Systematic resampling, which repeats a point only if its weight is above 1 / n."""
        chosen = resample_systematically(self._weights / self._weights.sum(), n, rng)
        return self._evaluate([*self], self._points, self._rows[chosen])

    def _omit_mismatches(self, point: Array) -> None:
        values = self._evaluate([*self], point[None], np.arange(1))
        reference = PointwiseFunction(self._graph.inputs, [self._graph.named[x] for x in self], {})
        unverified = set(values)
        for expected, _ in reference.iterate_evaluations(
            [*self._graph.split_points(point).values()]
        ):
            for (name, (x,)), y in zip(values.items(), expected, strict=True):
                tolerance = VALUE_TOLERANCE * np.abs(x[np.isfinite(x)].astype(float)).max(initial=0)
                if x.shape == y.shape and np.allclose(x, y, 0, tolerance, equal_nan=True):
                    unverified.discard(name)
            if not unverified:
                return
        for name in sorted(unverified):
            del self._variables[name]
            self.omitted[name] = "Its value differs from PyTensor's own evaluation."

    @np.errstate(all="ignore")
    def _evaluate(self, names: Sequence[str], points: Array, rows: Array) -> dict[str, Array]:
        """The named variables, each shaped (row, ...), at `rows` of `points`."""
        graph, inputs = self._graph.graph, self._graph.inputs
        variables = [self._variables[name] for name in names]
        function = graph.build_function(variables, inputs)
        bases = [graph.base_values[x] for x in variables]
        results = [np.empty((len(rows), *x.shape), x.dtype) for x in bases]
        batch_size = 1 + BATCH_VALUES // max(
            graph.estimate_cost(variables, inputs)[1], points.shape[1]
        )
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            outputs = function(self._graph.split_points(points[rows[batch]]))
            for result, output in zip(results, outputs, strict=True):
                result[batch] = output
        return dict(zip(names, results, strict=True))

    def _build_marginal(self, name: str) -> Empirical:
        """A large Deterministic uses only the first draws, and has a smaller effective size."""
        size = self._graph.graph.base_values[self._variables[name]].size
        rows = self._rows[: max(MAX_STORED_VALUES // max(size, 1), MIN_DRAW_COUNT)]
        marginal = Empirical(
            self._evaluate([name], self._points, rows)[name],
            self._weights[: len(rows)],
            self._effective_size * len(rows) / len(self._rows),
        )
        marginal.find_moments = partial(self._estimate_moments, name, marginal)
        return marginal

    def _estimate_moments(self, name: str, marginal: Empirical) -> tuple[Array, Array]:
        """The sample mean and sd, masked where the sample or a tail path leaves them in doubt."""
        mean, sd = map(np.ma.array, marginal.estimate_moments())
        is_unknown = np.zeros((2, len(mean)), bool)
        if marginal.discrete and self._graph.graph.leaves[self._variables[name]]:
            is_unknown |= marginal.find_imprecise_moments(np.array(MAX_EVENT_ERROR), np.zeros(1))
        parts = []
        if self._paths:
            limits = marginal.values.min(axis=0), marginal.values.max(axis=0)
            points = np.concatenate([path.points for path in self._paths])
            values = self._evaluate([name], points, np.arange(len(points)))[name].astype(float)
            ends = np.cumsum([len(path.points) for path in self._paths])
            parts = np.split(values.reshape(len(points), -1), ends[:-1])
            for path, part in zip(self._paths, parts, strict=True):
                is_unknown |= find_unknown_moments(
                    path.log_masses, part, mean.data, sd.data, limits
                )
        is_unknown |= self._find_ray_divergences(name, parts, mean.data, sd.data)
        is_unknown |= TouchingPoles(
            self._graph.graph,
            lambda: self._graph.split_points(self._probe_draws),
            self._evaluate_at,
        ).find_divergent_moments(self._variables[name])
        max_sd_error = max(MAX_ERROR, MAX_SD_ERROR_RATIO / np.sqrt(marginal.effective_size))
        is_imprecise = marginal.find_imprecise_moments(np.array(2 * max_sd_error), np.zeros(1))[1]
        is_unknown[1] |= is_imprecise & (sd.data > 0)
        means, sds = marginal.estimate_moments(has_variance=~is_unknown[1])
        return np.ma.masked_where(is_unknown[0], means), np.ma.masked_where(is_unknown[1], sds)

    @cached_property
    def _probe_draws(self) -> Array:
        weights, rng = self._weights / self._weights.sum(), np.random.default_rng(0)
        return self._points[self._rows[resample_systematically(weights, PROBE_DRAW_COUNT, rng)]]

    def _evaluate_at(self, variable: Variable, leaves: Mapping[Variable, Array]) -> Array:
        """The values of `variable`, shaped (point, element)."""
        [values] = self._graph.graph.build_function([variable], leaves)(leaves)
        return values.reshape(len(values), -1)

    def _compute_log_density(self, points: Array) -> Array:
        target = self._target
        return target.evaluate(points[:, target.hyperparameters], points[:, target.field])[0]

    def _extend_path(self, path: TailPath, step: int) -> tuple[Array, float]:
        """The farthest point beyond `step` with at least `MIN_PATH_LOG_MASS`, and its mass."""
        points = np.tile(path.points[step], (len(ORIGIN_OFFSETS), 1))
        center = np.median(self._probe_draws[:, path.coordinate])
        points[:, path.coordinate] += np.sign(points[0, path.coordinate] - center) * ORIGIN_OFFSETS
        log_densities = self._compute_log_density(points)
        log_masses = path.log_masses[step] + np.minimum(log_densities - log_densities[0], 0)
        last = np.flatnonzero(log_masses > MIN_PATH_LOG_MASS).max(initial=0)
        return points[last], log_masses[last]

    def _find_ray_divergences(
        self, name: str, path_values: list[Array], mean: Array, sd: Array
    ) -> Array:
        """Whether an exponential outgrows the tail of a coordinate, shaped (2, element).

        Args:
            path_values: The variable along each path, shaped (step, element).
        """
        target, graph = self._target, self._graph
        leaves = find_exponent_leaves(graph.graph, self._variables[name])
        is_divergent = np.zeros((2, len(mean)), bool)
        if not leaves:
            return is_divergent
        axes = np.sort(np.concatenate([graph.coordinates[x] for x in leaves]))
        # An effect with a light tail at a typical scale may have a heavy one at a large scale.
        candidates = []
        for path, values in zip(self._paths, path_values, strict=True):
            steps = np.flatnonzero(np.abs(values).max(axis=1, initial=0) < MAX_ORIGIN_VALUE)
            if len(steps) and path.coordinate in target.hyperparameters:
                spread = np.abs(np.log(np.abs(values[steps[-1]] / mean))).mean()
                candidates.append((np.nan_to_num(spread), self._extend_path(path, steps[-1])))
        candidates.sort(key=lambda x: -x[0])
        has_effect = np.isin(axes, target.field).any()
        rays = TailRays(self._probe_draws, self._compute_log_density)

        def evaluate(points: Array) -> Array:
            return self._evaluate([name], points, np.arange(len(points)))[name].reshape(
                len(points), -1
            )

        for tail_point in [None, *(x for _, x in candidates[: TAIL_ORIGIN_COUNT * has_effect])]:
            is_divergent |= rays.find_divergent_moments(evaluate, axes, (mean, sd), tail_point)
        return is_divergent
