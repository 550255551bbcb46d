"""One simulation, from its index to its rank statistics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from truepost.calibration import ranking
from truepost.calibration.experiments import MODEL_LOCK, Experiment, Simulator, create_experiment
from truepost.calibration.results import SimulationResult
from truepost.core.draws import Chains
from truepost.core.types import Array, Values
from truepost.errors import InputError, SamplingError
from truepost.probing import ModelProbe
from truepost.problem import Problem
from truepost.runner import UserSampler, accepts_option
from truepost.verdict.divergences import measure_divergences

# Maps one draw of the parameters, by name, and the data to a number or an array.
type QuantityFunction = Callable[[Values, Any], Any]

_LOG_LIKELIHOOD = "log_likelihood"
# A fit whose ESS is below the target is repeated with each of these multiples of `draws`.
_TARGET_ESS, _LENGTH_FACTORS = 60, (1, 4, 16)
# Poor adaptation also lowers the ESS, so a repeated fit gets at least PyMC's default warm-up.
_MIN_RETRY_TUNE = 1000


@dataclass(frozen=True)
class Job:
    """Everything that determines the results of a calibration."""

    problem: Problem
    sampler: UserSampler | None
    simulator: Simulator | None
    quantities: Mapping[str, QuantityFunction]
    options: Mapping[str, Any]
    seed: int

    @cached_property
    def experiment(self) -> Experiment:
        with MODEL_LOCK:
            return create_experiment(self.problem, self.sampler, self.simulator)

    def __getstate__(self) -> dict[str, Any]:
        # Each process creates an experiment, since compiled code cannot be pickled.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def spawn_generators(self, index: int) -> list[np.random.Generator]:
        """The independent streams of simulation `index`: for its data, its fit and its ties."""
        streams = np.random.SeedSequence(self.seed, spawn_key=[index]).spawn(3)
        return list(map(np.random.default_rng, streams))

    def run_simulation(self, index: int) -> SimulationResult:
        experiment = self.experiment
        data_rng, fit_rng, tie_rng = self.spawn_generators(index)
        try:
            true_values, data = experiment.simulate(data_rng)
        except InputError:
            raise
        except (ValueError, ArithmeticError) as error:
            return SimulationResult(index, error=f"the simulator's {summarize_error(error)}")
        try:
            chains, stacked, ess = self._fit_to_target_ess(true_values, data, fit_rng)
            kept = ranking.select_thinned_indices(len(next(iter(stacked.values()))) - 1, ess)
            stacked = {name: array[np.r_[0, kept + 1]] for name, array in stacked.items()}
            stacked |= self._evaluate_user_quantities(stacked, data)
        except _FitError as error:
            return SimulationResult(index, error=summarize_error(error.args[0]))
        with MODEL_LOCK:
            probe = ModelProbe(lambda: experiment.build_model(data))
            divergences = measure_divergences(chains, probe)
        return SimulationResult(
            index,
            {name: ranking.compute_ranks(x[0], x[1:], tie_rng) for name, x in stacked.items()},
            ranking.summarize_data(experiment.extract_arrays(data)),
            ess,
            len(kept),
            divergence_rate=divergences.fraction,
            boundary_divergence_rate=divergences.boundary_fraction,
        )

    def _fit_to_target_ess(
        self, true_values: Values, data: Any, rng: np.random.Generator
    ) -> tuple[Chains, dict[str, Array], float]:
        """The last fit's chains, its quantities from `_stack_quantities`, and their minimum ESS."""
        for factor in _LENGTH_FACTORS if accepts_option(self.sampler, "draws") else (1,):
            options = {**self.options, "draws": factor * self.options["draws"]}
            if factor > 1:
                options["tune"] = max(options.get("tune", 0), _MIN_RETRY_TUNE)
            try:
                chains = self.experiment.fit(data, rng, cores=1, progress=False, **options)
            except Exception as error:
                raise _FitError(error) from error
            stacked = self._stack_quantities(true_values, chains, data)
            chain_count = len(chains.values[next(iter(stacked))])
            ess = ranking.compute_min_ess([array[1:] for array in stacked.values()], chain_count)
            if ess >= _TARGET_ESS:
                break
        return chains, stacked, ess

    def _stack_quantities(self, true_values: Values, chains: Chains, data: Any) -> dict[str, Array]:
        """Each quantity shaped (1 + chain * draw, ...): its true value, then its draws."""
        required = self.experiment.get_required_names(true_values)
        if missing := [name for name in required if name not in chains.values]:
            raise InputError(f"The sampler returned no draws of {', '.join(missing)}.")
        stacked = {}
        for name in filter(chains.values.__contains__, true_values):
            draws, shape = chains.values[name], true_values[name].shape
            if draws.shape[2:] != shape:
                raise InputError(
                    f"{name} is simulated with shape {shape}, but its draws have shape "
                    f"{draws.shape}, where the first two axes are chain and draw."
                )
            stacked[name] = _reject_nan(name, np.concatenate([true_values[name][None], *draws]))
        with np.errstate(all="ignore"):
            log_likelihood = self.experiment.compute_log_likelihood(stacked, data)
        if log_likelihood is not None:
            name = f"joint_{_LOG_LIKELIHOOD}" if _LOG_LIKELIHOOD in stacked else _LOG_LIKELIHOOD
            # PyMC may give NaN for a draw under which the data are impossible.
            stacked[name] = np.where(np.isnan(log_likelihood), -np.inf, log_likelihood)
        return stacked

    def _evaluate_user_quantities(self, stacked: Values, data: Any) -> dict[str, Array]:
        if duplicates := [name for name in self.quantities if name in stacked]:
            raise InputError(
                f"{duplicates[0]!r} is already ranked. Give the quantity another name."
            )
        if not self.quantities:
            return {}
        draws = [dict(zip(stacked, x, strict=True)) for x in zip(*stacked.values(), strict=True)]
        with MODEL_LOCK:
            return {
                name: _reject_nan(name, np.array([function(x, data) for x in draws], dtype=float))
                for name, function in self.quantities.items()
            }


class _FitError(Exception):
    """Wraps an error that fails one simulation. Any other error aborts the run."""


def _reject_nan(name: str, array: Array) -> Array:
    if np.isnan(array).any():
        raise _FitError(SamplingError(f"{name} is NaN."))
    return array


def summarize_error(error: Exception) -> str:
    """The type of an error, and the first line of its message."""
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
