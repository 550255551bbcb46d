"""Simulation-based calibration, from a model to a verdict."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from truepost.calibration.checkpoint import Checkpoint
from truepost.calibration.executors import LocalScheduler, run_on_executor
from truepost.calibration.experiments import Simulator
from truepost.calibration.prior_check import attribute_failure
from truepost.calibration.report import Calibration
from truepost.calibration.results import ResultAccumulator, SimulationResult
from truepost.calibration.simulation import Job, QuantityFunction
from truepost.core.labels import Labels
from truepost.core.progress import show_progress
from truepost.core.threads import limit_blas_threads
from truepost.core.types import Seed
from truepost.core.validation import (
    normalize_seed,
    validate_alpha,
    validate_callable,
    validate_integer,
)
from truepost.errors import InputError
from truepost.problem import Model, create_problem
from truepost.runner import UserSampler
from truepost.sampling.settings import Settings

# Each simulation keeps about 250 bytes beside its ranks.
_MAX_SIMULATIONS = 1_000_000
_DEFAULT_OPTIONS = {"draws": 400, "chains": 2}


def calibrate(
    model: Model,
    data: Any = None,
    *,
    simulations: int = 500,
    seed: Seed = None,
    alpha: float = 0.01,
    sampler: UserSampler | None = None,
    simulator: Simulator | None = None,
    quantities: Mapping[str, QuantityFunction] | None = None,
    draws: int | None = None,
    chains: int | None = None,
    tune: int | None = None,
    target_accept: float | None = None,
    cores: int | None = None,
    executor: Any = None,
    out: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> Calibration:
    """Simulation-based calibration: simulate data sets, fit each, and rank the true parameters.

    If the draws follow the true posterior, the rank statistics are uniform. No reference is needed.

    Args:
        model: A `pm.Model`, or a textbook model.
        data: For a textbook model, data that set the size of each data set and scale the prior.
        simulations: The number of data sets to fit.
        seed: Determines the result on any number of workers. If None, the report records one.
        alpha: The false positive rate of a correct model and sampler, over all quantities.
        sampler: A function from a `pm.Model` to draws, which replaces `sample`. It receives
            `seed`, `draws` and `chains` if it names them or takes `**kwargs`.
        simulator: A function from a NumPy generator to parameters and data, which replaces the
            prior predictive: one dict by name, or for a textbook model `(parameters, data)`.
        quantities: Further test quantities by name, each a function `f(parameters, data)` of
            one draw.
        draws: Per chain; 400 by default. A fit with a low ESS is repeated with more.
        chains: Per fit; 2 by default.
        tune: As for `sample`.
        target_accept: As for `sample`.
        cores: The number of local cores to use; by default all.
        executor: A `concurrent.futures.Executor` or a Dask client, to use in place of `cores`.
        out: A directory for a checkpoint, from which the same call resumes.
        progress: Whether to show progress; by default only in a terminal or a notebook.

    Raises:
        InputError: If the model's prior cannot be simulated, or `out` holds a different run.
    """
    validate_integer("simulations", simulations, 1, _MAX_SIMULATIONS)
    validate_alpha(alpha)
    _validate_functions(sampler, simulator, quantities)
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(f"executor must be an Executor or a Dask client, got {executor!r}.")
    if executor is not None and cores is not None:
        raise InputError("Pass cores or executor, not both: an executor sets its worker count.")
    problem = create_problem(model, data)
    user_options = {"draws": draws, "chains": chains, "tune": tune, "target_accept": target_accept}
    options: dict[str, Any] = problem.sampler_options | _DEFAULT_OPTIONS
    options |= {name: value for name, value in user_options.items() if value is not None}
    Settings(cores=cores, **options)
    checkpoint = None if out is None else Checkpoint(out)
    seed = normalize_seed(checkpoint.seed if checkpoint and seed is None else seed)
    job = Job(problem, sampler, simulator, dict(quantities or {}), options, seed)
    labels, results = Labels.from_model(problem.pymc_model), ResultAccumulator(int(simulations))
    for result in checkpoint.resume(job) if checkpoint else ():
        if result.index < simulations:
            results.add(result)

    indices, notes = np.flatnonzero(~results.is_finished).tolist(), []
    with (
        show_progress("Calibrating", simulations, progress, results.count) as set_completed,
        limit_blas_threads(),
    ):

        def record_result(result: SimulationResult) -> None:
            results.add(result)
            if checkpoint:
                checkpoint.append_result(result)
            set_completed(results.count)

        if executor is None:
            notes = LocalScheduler(job, indices, record_result).run_all(cores)
        else:
            run_on_executor(job, indices, record_result, executor)
    report = attribute_failure(results.create_report(labels, alpha), job)
    notes = [*report.notes, *notes, *problem.notes]
    return replace(report, **problem.report_fields, seed=seed, notes=tuple(notes))


def _validate_functions(sampler: Any, simulator: Any, quantities: Any) -> None:
    validate_callable("sampler", sampler, optional=True)
    validate_callable("simulator", simulator, optional=True)
    if not isinstance(quantities, Mapping | None):
        raise InputError(f"quantities must be a dict from names to functions, got {quantities!r}.")
    for name, function in (quantities or {}).items():
        validate_callable(f"quantities[{name!r}]", function)
