"""Run nutpie's No-U-Turn sampler (Hoffman and Gelman 2014) on a compiled log density.

nutpie's public interface compiles two wrappers on every call, and importing it loads all of
ArviZ. Both take seconds, so this module, and no other, calls its private extension module.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from truepost.compilation import CompiledFunction, callbacks
from truepost.core.progress import show_progress
from truepost.core.threads import limit_blas_threads
from truepost.core.types import Array
from truepost.errors import SamplingError
from truepost.sampling.initial_points import InitialPoints
from truepost.sampling.pilot_metric import estimate_basis
from truepost.sampling.preconditioner import Preconditioner, choose_preconditioner
from truepost.sampling.settings import Settings

type Task = Callable[[], object]

# ArviZ's name for each statistic, and nutpie's.
_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "lp": "logp",
    "tree_depth": "depth",
    "reached_max_treedepth": "maxdepth_reached",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "acceptance_rate": "mean_tree_accept",
}
# As in `nutpie.sample`.
_DEFAULT_TUNE = 400
# The length of each of the two pilot chains, and the largest size that their draws determine.
_PILOT_TUNE, _PILOT_DRAWS, _MAX_PILOT_SIZE = 120, 200, 128
# The pilot chains run only if they add at most this fraction to the iterations.
_MAX_PILOT_FRACTION = 0.2
# A dense basis allows longer steps, which may diverge in a tail. Scaling the target rejection rate
# by this factor keeps about the step size of a diagonal one.
_PILOT_REJECTION_FACTOR = 0.6
_PROGRESS_INTERVAL_MS = 200


@limit_blas_threads()
def run_nuts(
    density: CompiledFunction,
    initial_points: InitialPoints,
    settings: Settings,
    rng: np.random.Generator,
    concurrent_task: Task | None = None,
) -> tuple[Array, dict[str, Array]]:
    """Points (chain, draw, size) and their statistics (chain, draw).

    `concurrent_task` is called in this thread while nutpie's threads run the chains.
    """
    settings = replace(settings, tune=settings.tune or _DEFAULT_TUNE)
    preconditioner = choose_preconditioner(density, initial_points.first, rng)
    run_chains = partial(_run_chains, density, initial_points, rng)
    pilot = replace(settings, chains=2, tune=_PILOT_TUNE, draws=_PILOT_DRAWS)
    is_affordable = _count_iterations(pilot) <= _MAX_PILOT_FRACTION * _count_iterations(settings)
    if preconditioner.is_diagonal and 1 < density.input_size <= _MAX_PILOT_SIZE and is_affordable:
        points, statistics = run_chains(preconditioner, pilot, "Estimating the mass matrix")
        basis = estimate_basis(points, density(points)[:, 1:].reshape(points.shape))
        if basis is not None and not statistics["diverging"].any():
            # The chains start afresh, so that R-hat still compares dispersed starts.
            preconditioner = replace(preconditioner, center=points[0].mean(axis=0), basis=basis)
            rejection = _PILOT_REJECTION_FACTOR * (1 - settings.target_accept)
            settings = replace(settings, target_accept=1 - rejection)
    return run_chains(preconditioner, settings, "Sampling", concurrent_task)


def _count_iterations(settings: Settings) -> int:
    return settings.chains * ((settings.tune or 0) + settings.draws)


def _run_chains(
    density: CompiledFunction,
    initial_points: InitialPoints,
    rng: np.random.Generator,
    preconditioner: Preconditioner,
    settings: Settings,
    description: str,
    concurrent_task: Task | None = None,
) -> tuple[Array, dict[str, Array]]:
    extension, tune, total = _load_extension(), settings.tune, _count_iterations(settings)

    def initialize_chain(seed: int) -> Array:
        chain_rng = np.random.default_rng(seed)
        return preconditioner.initialize(density, initial_points.draw_point(chain_rng), chain_rng)

    options = extension.PyNutsSettings.Diag(int(rng.integers(2**63)))
    counts = {"num_tune": tune, "num_draws": settings.draws, "num_chains": settings.chains}
    options.update(counts | {"target_accept": settings.target_accept})
    progress_bars: list[Callable[[int], None]] = []

    def report_progress(chains: list[Any]) -> None:
        for set_completed in progress_bars:
            set_completed(sum(chain.finished_draws for chain in chains))

    sampler = extension.PySampler.from_pymc(
        options,
        settings.thread_count,
        _create_model(density, preconditioner, initialize_chain),
        extension.ProgressType.none(),
        report_progress if settings.progress else None,
        _PROGRESS_INTERVAL_MS,
        extension.PyStorage.arrow(),
    )
    if concurrent_task is not None:
        _run_beside_sampler(concurrent_task, sampler)
    with show_progress(description, total, settings.progress) as set_completed:
        progress_bars.append(set_completed)
        _wait_for_sampler(sampler)
        set_completed(total)
    draws, statistics = sampler.take_results().get_arrow_trace()
    z = np.stack([_read_column(x, "z").reshape(-1, density.input_size)[tune:] for x in draws])
    return preconditioner.to_model_space(z), {
        name: np.stack([_read_column(chain, column)[tune:] for chain in statistics])
        for name, column in _STATISTICS.items()
    }


def _create_model(
    density: CompiledFunction, preconditioner: Preconditioner, initialize: Callable[[int], Array]
) -> Any:
    """nutpie's model of one vector `z`. `initialize` maps a chain's seed to its initial z."""
    extension, size, sizes = _load_extension(), density.input_size, {"size": density.input_size}
    center, basis = map(np.ascontiguousarray, (preconditioner.center, preconditioner.basis))
    addresses = [array.ctypes.data for array in (density.argument_table, center, basis)]
    context = np.array([density.address, *addresses], dtype=np.int64)
    name = "evaluate_diagonal" if preconditioner.is_diagonal else "evaluate_dense"
    log_density = callbacks.get_callback_address(name)
    expansion = callbacks.get_callback_address("copy_position")
    return extension.PyMcModel(
        # The last argument keeps alive the memory that `context` points to.
        extension.LogpFunc(log_density, context.ctypes.data, (context, density, center, basis)),
        extension.ExpandFunc(size, size, expansion, 0, None),
        extension.PyVariable.new_variables(["z"], ["float64"], [(size,)], sizes, {"z": ("size",)}),
        size,
        sizes,
        {},
        initialize,
        None,
    )


def _run_beside_sampler(task: Task, sampler: Any) -> None:
    try:
        task()
    except BaseException:
        sampler.abort()
        raise


def _wait_for_sampler(sampler: Any) -> None:
    try:
        sampler.wait(None)
    except KeyboardInterrupt:
        sampler.abort()
        raise
    except BaseException as error:
        # A Rust panic is not an Exception, and its class cannot be imported.
        if type(error).__name__ not in ("RuntimeError", "PanicException"):
            raise
        cause = " ".join(str(error).partition("Stack backtrace")[0].split())
        raise SamplingError(f"NUTS stopped: {cause}") from error


def _read_column(batch: Any, name: str) -> Array:
    import pyarrow

    column = pyarrow.array(batch.column(name))
    return (column.flatten() if name == "z" else column).to_numpy(zero_copy_only=False)


@cache
def _load_extension() -> Any:
    name = "nutpie._lib"
    if name not in sys.modules:
        package: Any = importlib.util.find_spec("nutpie")
        spec: Any = importlib.machinery.PathFinder.find_spec(
            name, package.submodule_search_locations
        )
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
