"""What calibration needs of a model: to simulate data, to fit them, and a log likelihood."""

import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph.traversal import ancestors

from truepost.calibration.simulators import PriorSimulator
from truepost.core.draws import Chains
from truepost.core.types import Array, Values
from truepost.core.validation import normalize_seed
from truepost.errors import InputError, SamplingError
from truepost.graph import evaluate
from truepost.graph.lowering import lower_graph
from truepost.graph.model_copies import copy_model
from truepost.problem import Problem, create_problem
from truepost.runner import ChainRunner, UserSampler
from truepost.sampling import Sampler
from truepost.textbook import Textbook

# Maps a generator to (parameters, data). For a pm.Model, one dict may hold both.
type Simulator = Callable[[np.random.Generator], Any]
type Experiment = PyMCExperiment | TextbookExperiment

# Building and compiling graphs is not thread-safe, and a user's function may not be either.
MODEL_LOCK = threading.RLock()
# Prior draws among which an initial point is sought. nutpie makes as many attempts.
_INITIAL_CANDIDATE_COUNT = 500


def create_experiment(
    problem: Problem, sampler: UserSampler | None, simulator: Simulator | None
) -> Experiment:
    """PyMC simulates the problem, unless it is a textbook model with a simulator."""
    if isinstance(model := problem.model, Textbook):
        if simulator is None and type(model).draw_from_prior is not Textbook.draw_from_prior:
            simulator = lambda rng: model.draw_from_prior(problem.data, rng)  # noqa: E731
        if simulator is not None:
            return TextbookExperiment(model, sampler, simulator)
    return PyMCExperiment(problem.pymc_model, sampler, simulator)


def find_custom_op_types(model: Any) -> set[type]:
    """The op classes of the CustomDists in a `pm.Model`. Any other model has none."""
    ops = (x.owner.op for x in ancestors(getattr(model, "basic_RVs", [])) if x.owner)
    return {type(op) for op in ops if isinstance(op, CustomDistRV | CustomSymbolicDistRV)}


class TextbookExperiment:
    """Simulates from a textbook model's generative process, and fits its PyMC model."""

    # Whether a fit spends most of its time outside Python, so that threads run in parallel.
    releases_gil = False

    def __init__(self, model: Textbook, sampler: UserSampler | None, simulator: Simulator) -> None:
        self._model, self._sampler, self._simulator = model, sampler, simulator
        self.build_model, self.compute_log_likelihood = model.build, model.log_likelihood

    def simulate(self, rng: np.random.Generator) -> tuple[Values, Any]:
        with MODEL_LOCK:
            parameters, data = self._simulator(rng)
        return {name: np.asarray(value) for name, value in parameters.items()}, data

    def fit(self, data: Any, rng: np.random.Generator, **options: Any) -> Chains:
        with MODEL_LOCK:
            runner = ChainRunner(create_problem(self._model, data), self._sampler, **options)
            return runner.run(normalize_seed(rng))

    def get_required_names(self, true_values: Values) -> list[str]:
        """The variables that every fit must return."""
        return list(true_values)

    def extract_arrays(self, data: Any) -> list[Array]:
        """The numeric columns of the data."""
        columns = [data[name] for name in data] if hasattr(data, "keys") else [data]
        arrays = [np.asarray(x) for x in columns if hasattr(x, "dtype")]
        return [array for array in arrays if array.dtype.kind in "biuf"]


class PyMCExperiment:
    """Simulates from a `pm.Model`, and fits it with its observed values replaced."""

    def __init__(
        self, model: pm.Model, sampler: UserSampler | None, simulator: Simulator | None
    ) -> None:
        self._model, self._user_sampler = model, sampler
        self._simulator = simulator or PriorSimulator(model)
        self._default_sampler = Sampler(model)
        observed = lower_graph([], [model.rvs_to_values[rv] for rv in model.observed_RVs])[1]
        pairs = zip(model.observed_RVs, evaluate(observed, {}), strict=True)
        self._observed_shapes = {rv.name: array.shape for rv, array in pairs}

    @property
    def releases_gil(self) -> bool:
        return self._user_sampler is None and self._default_sampler.releases_gil

    def simulate(self, rng: np.random.Generator) -> tuple[Values, Any]:
        with MODEL_LOCK:
            simulated = self._simulator(rng)
        parts = simulated if isinstance(simulated, tuple) else (simulated,)
        if not all(isinstance(part, Mapping) for part in parts):
            raise InputError("simulator must return a dict of the parameters and data by name.")
        values = {name: np.asarray(x) for part in parts for name, x in part.items()}
        if missing := [rv.name for rv in self._model.basic_RVs if rv.name not in values]:
            raise InputError(f"simulator must also return {', '.join(missing)}.")
        if unknown := [name for name in values if name not in self._model.named_vars]:
            raise InputError(f"simulator returned {', '.join(unknown)}, which the model lacks.")
        for name, shape in self._observed_shapes.items():
            if (actual := values[name].shape) != shape:
                raise InputError(f"{name} has shape {shape}, but simulator returned {actual}.")
        data_names = {*self._observed_shapes, *(x.name for x in self._model.data_vars)}
        data = {name: values.pop(name) for name in list(values) if name in data_names}
        return values, data

    def fit(self, data: Values, rng: np.random.Generator, **options: Any) -> Chains:
        if self._user_sampler is not None:
            with MODEL_LOCK:
                runner = ChainRunner(Problem(self.build_model(data)), self._user_sampler, **options)
                return runner.run(normalize_seed(rng))
        sampler, observed = self._get_sampler(data)
        try:
            return sampler.run(observed=observed, seed=rng, **options)
        except SamplingError:
            values = self._find_initial_values(data)
            return sampler.run(observed=observed, seed=rng, initial_values=values, **options)

    def compute_log_likelihood(self, values: Values, data: Values) -> Array | None:
        """The log likelihood (draw,) at `values` shaped (draw, ...), if anything is observed."""
        if not self._observed_shapes:
            return None
        sampler, observed = self._get_sampler(data)
        return sampler.density.replace_observed(observed).compute_log_likelihood(values)

    def get_required_names(self, true_values: Values) -> list[str]:
        return [rv.name for rv in self._model.free_RVs]

    def extract_arrays(self, data: Values) -> list[Array]:
        return list(data.values())

    def build_model(self, data: Values) -> pm.Model:
        """A copy of the model with other data."""
        model = copy_model(self._model)
        for name, array in data.items():
            variable = model[name]
            if name not in self._observed_shapes:
                pm.set_data({name: array}, model=model)
            elif (old := model.rvs_to_values[variable]) in model.data_vars:
                pm.set_data({old.name: array}, model=model)
            else:
                new = old.type.make_constant(array.astype(old.dtype), name=old.name)
                model.rvs_to_values[variable] = variable.tag.observations = new
                model.values_to_rvs[new] = model.values_to_rvs.pop(old)
        return model

    def _get_sampler(self, data: Values) -> tuple[Sampler, Values]:
        """A sampler for `data`, and the observed values that it still has to be given."""
        if data.keys() <= self._observed_shapes.keys():
            return self._default_sampler, data
        with MODEL_LOCK:
            return Sampler(self.build_model(data)), {}

    def _find_initial_values(self, data: Values) -> Values:
        """The prior draw with the highest likelihood, for data that exclude the default start.

        The true values must not be used: a chain that stayed in their mode, or never moved,
        would rank them uniformly, and its bias would go undetected.
        """
        with MODEL_LOCK:
            candidates, index = self._initial_candidates, 0
        if (log_likelihood := self.compute_log_likelihood(candidates, data)) is not None:
            index = int(np.argmax(np.where(np.isnan(log_likelihood), -np.inf, log_likelihood)))
        return {name: np.asarray(values[index]) for name, values in candidates.items()}

    @cached_property
    def _initial_candidates(self) -> Values:
        """Prior draws shaped (draw, ...), from a stream that no simulation uses."""
        rng = np.random.default_rng(0)
        draws = [self.simulate(rng)[0] for _ in range(_INITIAL_CANDIDATE_COUNT)]
        return {name: np.array([draw[name] for draw in draws]) for name in draws[0]}
