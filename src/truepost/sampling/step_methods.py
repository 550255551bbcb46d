"""Compound MCMC, for models with discrete variables or with no gradient.

Each draw updates every discrete element by Gibbs or slice sampling. Few continuous coordinates get
slice updates too: along each axis, and along directions that whiten the warm-up draws. The whole
chain is then machine code. More of them get PyMC's NUTS.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from math import prod

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError, disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from truepost.compilation import CompiledFunction, GraphCompiler, LogDensity
from truepost.core.progress import show_progress
from truepost.core.threads import limit_blas_threads
from truepost.core.types import Array
from truepost.errors import SamplingError
from truepost.sampling.conditional_nuts import STATISTICS, ConditionalNUTS
from truepost.sampling.discrete_updates import (
    SLICE_EVALUATIONS,
    count_evaluations,
    list_discrete_updates,
)
from truepost.sampling.initial_points import InitialPoints
from truepost.sampling.settings import Settings
from truepost.sampling.univariate_updates import AXIS_SLICE, DIRECTION_SLICE, Updates

_DEFAULT_TUNE = 500
# A deterministic cost model, in seconds: a log density takes a time per call and per data value,
# and a transition of PyMC's NUTS a time in Python and that of some log densities.
_CALL_COST, _DATA_VALUE_COST = 2e-7, 3e-9
_NUTS_PYTHON_COST, _NUTS_EVALUATIONS = 6e-4, 30
_PYTHON_CALL_COST = 5e-5
# Warm-up estimates a covariance matrix in at most this many dimensions.
_MAX_WHITENED_DIMENSION = 30
# Cheap sweeps are repeated for each draw, up to this cost and count, which raises the ESS.
_MAX_REPEATED_COST, _MAX_SWEEPS_PER_DRAW = 1e-4, 4
# The work between two progress reports, each of which also looks for an interrupt.
_BLOCK_COST = 0.02
# The fractions of the warm-up at which the directions are estimated from the draws since the last.
_WINDOW_ENDS = (0.1, 0.2, 0.35, 0.55, 0.85)
# A whitened direction has an sd of 1, on which this width is efficient.
_INITIAL_WIDTH = 3.0
# Beyond these, a float64 skips integers, and the square of a real number nearly overflows.
_MAX_INTEGER, _MAX_REAL = 2.0**53, 1e150


@dataclass(frozen=True)
class _Plan:
    """How the chains of one run are advanced.

    Attributes:
        table: The univariate updates, as in `Updates`.
        whitened, nuts_indices: The coordinates that directions span, and those that NUTS updates.
        sweep_cost: The predicted seconds of machine code for one sweep.
        releases_gil: Whether threads gain more than they lose to contention for the GIL.
        names, limits: For each coordinate, its variable and its largest valid magnitude.
    """

    value: CompiledFunction
    table: Array
    whitened: Array
    gradient: CompiledFunction | None
    nuts_indices: Array
    sweep_cost: float
    releases_gil: bool
    names: Array
    limits: Array

    def validate_draws(self, rows: Array) -> None:
        """On a flat density, the slice widths and the draws grow exponentially during warm-up."""
        is_valid = (np.abs(rows[:, : len(self.limits)]) < self.limits).all(axis=0)
        if not is_valid.all():
            raise SamplingError(
                f"The draws of {', '.join(dict.fromkeys(self.names[~is_valid]))} grew without "
                "bound, so the posterior is probably improper. Use a proper prior."
            )


class StepSampler:
    """Samples the copies of `density` from `replace_observed`. Threads may share one.

    Args:
        point: A valid point, which resolves dynamic shapes.

    Attributes:
        releases_gil: Whether the last run spent most of its time outside Python.
    """

    def __init__(self, density: LogDensity, point: Array) -> None:
        self._density, model, self.releases_gil = density, density.model, False
        shapes = density.compute_constrained_shapes(point)
        values = density.constrain_points(point, shapes, np.random.default_rng(0))
        givens = {rv: (values | density.observed).get(rv.name) for rv in model.basic_RVs}
        self._discrete_table = list_discrete_updates(model, density.shapes, givens)
        self._lock = threading.Lock()

    @limit_blas_threads()
    def run_chains(
        self,
        density: LogDensity,
        initial_points: InitialPoints,
        settings: Settings,
        rng: np.random.Generator,
    ) -> tuple[Array, dict[str, Array], str]:
        """Points (chain, draw, size), their statistics (chain, draw), and the method's name."""
        tune, is_stopped = settings.tune or _DEFAULT_TUNE, threading.Event()
        # Building graphs is not thread-safe.
        with self._lock:
            plan = self._plan_updates(density, initial_points.first)
            chains = [
                _Chain(plan, initial_points.draw_point(x), settings.target_accept, x)
                for x in rng.spawn(settings.chains)
            ]
        self.releases_gil = plan.releases_gil
        total = settings.chains * (tune + settings.draws)
        with (
            show_progress("Sampling", total, settings.progress) as set_completed,
            ThreadPoolExecutor(settings.thread_count if plan.releases_gil else 1) as pool,
        ):

            def report_progress() -> bool:
                set_completed(sum(chain.completed for chain in chains))
                return not is_stopped.is_set()

            try:
                rows = np.stack(
                    list(pool.map(lambda x: x.run(tune, settings.draws, report_progress), chains))
                )
            finally:
                is_stopped.set()
        points, statistics = rows[..., : density.size], {"lp": rows[..., density.size]}
        if plan.gradient is None:
            statistics["diverging"] = np.zeros(rows.shape[:2], bool)
            return points, statistics, "Gibbs and slice sampling"
        for column, (name, dtype) in enumerate(STATISTICS.items(), density.size + 1):
            statistics[name] = rows[..., column].astype(dtype)
        return points, statistics, f"Gibbs and slice sampling, NUTS of pymc {version('pymc')}"

    def _plan_updates(self, density: LogDensity, point: Array) -> _Plan:
        value = _bind_finite(density, density.value_compiler, 1, point)
        cost = _PYTHON_CALL_COST if density.calls_python else _CALL_COST
        cost += _DATA_VALUE_COST * (density.size + sum(x.size for x in value.data))
        sliced, nuts_indices = np.flatnonzero(density.is_continuous), np.zeros(0, int)
        nuts_cost, gradient = _NUTS_PYTHON_COST + _NUTS_EVALUATIONS * cost, None
        slice_cost = 2 * SLICE_EVALUATIONS * len(sliced) * cost
        if slice_cost > nuts_cost or len(sliced) > _MAX_WHITENED_DIMENSION:
            compiler, nuts_indices = self._differentiable_part
            sliced = np.setdiff1d(sliced, nuts_indices)
            if len(nuts_indices):
                gradient = _bind_finite(density, compiler, 1 + density.size, point)
        whitened = sliced if 1 < len(sliced) <= _MAX_WHITENED_DIMENSION else sliced[:0]
        # The axes suit a funnel or a spike better, but double the evaluations.
        axes = () if len(whitened) and density.calls_python else sliced
        rows = [(AXIS_SLICE, index, 0, 0, _INITIAL_WIDTH) for index in map(int, axes)]
        rows += [(DIRECTION_SLICE, index, 0, 0, _INITIAL_WIDTH) for index in range(len(whitened))]
        table = np.vstack([self._discrete_table, np.array(rows).reshape(-1, 5)])
        sweep_cost = cost * count_evaluations(table)
        is_native = not density.calls_python and (
            gradient is None or sweep_cost > _NUTS_PYTHON_COST
        )
        names = np.repeat([x.name for x in density.model.free_RVs], list(map(prod, density.shapes)))
        limits = np.where(density.is_continuous, _MAX_REAL, _MAX_INTEGER)
        return _Plan(
            value, table, whitened, gradient, nuts_indices, sweep_cost, is_native, names, limits
        )

    @cached_property
    def _differentiable_part(self) -> tuple[GraphCompiler, Array]:
        """The log density with a gradient that is 0 where it does not exist, and where it does."""
        inputs, [log_density] = self._density.graph
        is_float = [np.dtype(x.dtype).kind == "f" for x in inputs]
        if not _has_gradient(log_density, inputs):
            pairs = zip(inputs, is_float, strict=True)
            is_float = [is_real and _has_gradient(log_density, [x]) for x, is_real in pairs]
            constants = [x for x, is_real in zip(inputs, is_float, strict=True) if not is_real]
            log_density = clone_replace(log_density, {x: disconnected_grad(x) for x in constants})
        mask = np.repeat(is_float, [prod(shape) for shape in self._density.shapes])
        return GraphCompiler(inputs, [log_density], gradient=True), np.flatnonzero(mask)


class _Chain:
    """One chain, with a random stream of its own."""

    def __init__(
        self, plan: _Plan, point: Array, target_accept: float, rng: np.random.Generator
    ) -> None:
        self._plan, self._point, self._rng, self.completed = plan, point.astype(float), rng, 0
        directions = np.zeros((len(plan.whitened), len(point)))
        directions[np.arange(len(directions)), plan.whitened] = 1
        self._updates = Updates(plan.table.copy(), directions)
        repeat_count = _MAX_REPEATED_COST // max(plan.sweep_cost, _CALL_COST)
        self._sweep_count = int(np.clip(repeat_count, 1, _MAX_SWEEPS_PER_DRAW))
        self._nuts: ConditionalNUTS | None = None
        if plan.gradient is not None:
            self._nuts = ConditionalNUTS(
                plan.gradient, self._point, plan.nuts_indices, target_accept, rng
            )

    @np.errstate(all="ignore")
    def run(self, tune: int, draw_count: int, should_continue: Callable[[], bool]) -> Array:
        """One row for each draw: the point, its log density, and the statistics of any NUTS."""

        def advance(count: int, is_adapting: bool) -> Array:
            blocks = []
            for block in self._iterate_blocks(count, is_adapting):
                self._plan.validate_draws(block)
                blocks.append(block)
                self.completed += len(block)
                if not should_continue():
                    raise CancelledError
            return np.vstack(blocks)

        for end in (int(fraction * tune) for fraction in _WINDOW_ENDS):
            if end - self.completed > len(self._plan.whitened) > 0:
                self._whiten_directions(advance(end - self.completed, True))
        advance(tune - self.completed, True)
        return advance(draw_count, False)

    def _iterate_blocks(self, count: int, is_adapting: bool) -> Iterator[Array]:
        arguments = self._plan.value, self._point, self._rng
        if self._nuts is None:
            length = 1 + int(_BLOCK_COST / (self._sweep_count * self._plan.sweep_cost))
            for start in range(0, count, length):
                size = min(length, count - start)
                yield self._updates.run_sweeps(*arguments, size, self._sweep_count, is_adapting)
            return
        for _ in range(count):
            statistics = self._nuts.update_point(is_adapting)
            row = self._updates.run_sweeps(*arguments, 1, self._sweep_count, is_adapting)
            yield np.append(row, statistics)[None]

    def _whiten_directions(self, rows: Array) -> None:
        """Multiply the directions by a square root of the covariance of the draws along them."""
        indices, directions = self._plan.whitened, self._updates.directions
        draws = rows[:, indices] - rows[:, indices].mean(axis=0)
        projected = np.linalg.solve(directions[:, indices].T, draws.T)
        sds, correlation = projected.std(axis=1), np.corrcoef(projected)
        if not np.isfinite(correlation).all():
            return
        # Shrinkage keeps the directions independent, however few the draws are.
        weight = len(indices) / (len(indices) + len(rows))
        values, vectors = np.linalg.eigh((1 - weight) * correlation + weight * np.eye(len(indices)))
        directions[:] = (vectors * np.sqrt(values)).T * sds @ directions
        self._updates.table[-len(indices) :, 4] = _INITIAL_WIDTH


def _bind_finite(
    density: LogDensity, compiler: GraphCompiler, output_size: int, point: Array
) -> CompiledFunction:
    """Native code, unless its data overflow at the valid `point` without stabilizing rewrites."""
    function = density.bind_compiler(compiler, output_size)
    if np.isfinite(function(point)[0, 0]):
        return function
    return density.bind_compiler(compiler, output_size, native=False)


def _has_gradient(log_density: Variable, inputs: Sequence[Variable]) -> bool:
    try:
        pt.grad(log_density, list(inputs), disconnected_inputs="ignore")
    except NullTypeGradError, NotImplementedError:
        return False
    return True
