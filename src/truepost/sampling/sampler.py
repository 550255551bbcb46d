"""A model that is compiled once and sampled many times."""

import threading
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
from pymc.backends.arviz import find_constants

from truepost.compilation import LogDensity
from truepost.compilation.function import NativeFunction
from truepost.core.draws import Chains
from truepost.core.labels import Labels
from truepost.core.progress import show_activity
from truepost.core.types import Array, Seed, Values
from truepost.errors import InputError
from truepost.sampling.initial_points import InitialPoints
from truepost.sampling.nuts import Task, run_nuts
from truepost.sampling.settings import Settings

if TYPE_CHECKING:
    from truepost.sampling.step_methods import StepSampler


class Sampler:
    """Samples a model as it is written. Threads may share one."""

    def __init__(self, model: pm.Model) -> None:
        if not model.free_RVs:
            raise InputError("The model has no free variable to sample.")
        self.density = LogDensity(model)
        self._labels = Labels.from_model(model)
        self._constant_data = {
            name: x for name, x in find_constants(model).items() if isinstance(x, np.ndarray)
        }
        self._step_sampler: StepSampler | None = None
        self._step_lock = threading.Lock()

    def run(
        self,
        *,
        seed: Seed = None,
        observed: Values | None = None,
        initial_values: Values | None = None,
        concurrent_task: Task | None = None,
        **options: Any,
    ) -> Chains:
        """Run chains with the `Settings` in `options`.

        `observed` replaces observed values with others of the same shape. Without
        `initial_values` for the free variables, chains start around PyMC's initial point.
        `concurrent_task` is called while the chains run, or not at all if they need the GIL.
        """
        settings, rng = Settings(**options), np.random.default_rng(seed)
        density = self.density.replace_observed(observed or {})
        if density.calls_python:
            settings = replace(settings, cores=1)  # Further threads would only wait for the lock.
        origin = density.compute_initial_point(initial_values or {}, rng)
        shapes = density.compute_constrained_shapes(origin)
        settings.validate_trace_size(sum(map(prod, shapes)))
        with show_activity("Compiling the model", settings.progress):
            initial_points = InitialPoints(density, origin, bool(initial_values), rng)
        if (function := density.value_and_gradient) is None:
            sampler = self._get_step_sampler(density, initial_points.first)
            points, statistics, method = sampler.run_chains(density, initial_points, settings, rng)
        else:
            task = concurrent_task if isinstance(function, NativeFunction) else None
            points, statistics = run_nuts(function, initial_points, settings, rng, task)
            method = _describe_library("nutpie")
        values, name = density.constrain_points(points, shapes, rng), f"truepost ({method})"
        return Chains(values, statistics, self._labels, density.observed, self._constant_data, name)

    @property
    def releases_gil(self) -> bool:
        """Whether the runs so far spent most of their time outside Python."""
        if self._step_sampler is None:
            return not self.density.calls_python
        return self._step_sampler.releases_gil

    def _get_step_sampler(self, density: LogDensity, point: Array) -> StepSampler:
        # It imports Numba, which takes half a second.
        from truepost.sampling.step_methods import StepSampler

        with self._step_lock:
            self._step_sampler = self._step_sampler or StepSampler(density, point)
            return self._step_sampler


@cache
def _describe_library(library: str) -> str:
    return f"{library} {version(library)}"
