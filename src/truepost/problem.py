"""A user's model argument, converted once to what the rest of truepost needs."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from truepost.core.draws import Chains
from truepost.core.findings import Finding
from truepost.core.types import Values
from truepost.distributions.posterior import Posterior
from truepost.errors import InputError
from truepost.probing import ModelProbe
from truepost.textbook import Textbook
from truepost.verdict import as_chains

if TYPE_CHECKING:
    import bambi
    import pymc as pm

type Model = pm.Model | bambi.Model | Textbook


@dataclass(frozen=True, eq=False)
class Problem:
    """A `pm.Model`, which holds its own data.

    Attributes:
        model: The model argument.
        data: The data argument, which only a textbook model has.
    """

    model: Any
    data: Any = None

    @cached_property
    def pymc_model(self) -> pm.Model:
        """The model that is sampled."""
        return self.model

    @property
    def original(self) -> Problem:
        """The problem as the user wrote it, against which draws are tested."""
        return self

    @cached_property
    def probe(self) -> ModelProbe:
        return ModelProbe(lambda: self.original.pymc_model)

    @cached_property
    def findings(self) -> list[Finding]:
        """The defects that lint finds in the model."""
        from truepost.diagnosis import lint

        return lint(self.original.pymc_model)

    @property
    def has_derived_reference(self) -> bool:
        """Whether the reference comes from the graph, and so has the model's free variables."""
        return True

    @property
    def sampler_options(self) -> dict[str, Any]:
        """The model's defaults for the options of `sample`."""
        return {}

    @property
    def notes(self) -> tuple[str, ...]:
        """What a report says about the data."""
        return ()

    @property
    def plot_fit(self) -> Callable[[Any, Values], None] | None:
        """Draws the data and the fit on a figure, from draws shaped (draw, ...)."""
        return None

    @property
    def report_fields(self) -> dict[str, Any]:
        """The fields that identify the model in a report."""
        try:
            description = self.pymc_model.str_repr()
        except AttributeError, TypeError:
            # PyMC cannot print some models, such as one with a constant Potential.
            description = "Variables: " + ", ".join(self.pymc_model.named_vars)
        return {"model": self.pymc_model.name or "model", "description": description}

    def compute_exact_posterior(self) -> Posterior:
        from truepost import derive

        return derive.exact(self.pymc_model)

    def read_data(self) -> tuple[Values, Values]:
        """The observed values and the `pm.Data` of `pymc_model`."""
        from truepost.data_consistency import read_model_data

        return read_model_data(self.pymc_model)

    def convert_draws(self, draws: Any) -> Chains:
        """Draws from any sampler, as values of the variables of `pymc_model`."""
        from truepost.bambi_models.model import OBSERVATION_DIM

        if OBSERVATION_DIM not in self.model.coords:
            return as_chains(draws)
        from truepost.bambi_models.draws import convert_to_backend

        return convert_to_backend(as_chains(draws), self.model)

    def validate_data(self, chains: Chains) -> None:
        """Raise InputError if `chains` record other data than the model holds."""
        # A textbook model's data have its own layout only in draws that truepost made.
        is_comparable = self.has_derived_reference or chains.sampler.startswith("truepost")
        if is_comparable and (chains.observed or chains.constant_data):
            from truepost.data_consistency import validate_draws_data

            validate_draws_data(chains, self.pymc_model)

    def complete_draws(self, chains: Chains, rng: np.random.Generator) -> Chains:
        """Add draws of the variables that `pymc_model` marginalizes."""
        return chains

    def drop_auxiliary_draws(self, chains: Chains) -> Chains:
        """Remove the variables that `pymc_model` has and the original problem lacks."""
        return chains

    def __getstate__(self) -> dict[str, Any]:
        # A worker process rebuilds the cached properties, which may hold compiled code.
        return {field.name: getattr(self, field.name) for field in fields(self)}


class BambiProblem(Problem):
    """A `bambi.Model`. Its variables have the meaning that `fit` gives them."""

    @cached_property
    def pymc_model(self) -> pm.Model:
        from truepost.bambi_models.model import build_reported_model, get_backend_model

        return build_reported_model(get_backend_model(self.model))

    @property
    def report_fields(self) -> dict[str, Any]:
        return {"model": self.model.formula.main, "description": str(self.model)}

    def convert_draws(self, draws: Any) -> Chains:
        from truepost.bambi_models.draws import convert_to_reported

        chains, model = as_chains(draws), self.pymc_model
        if all(name in chains.values for name in self.probe.free_names):
            return chains
        return convert_to_reported(chains, self.model.backend.model, model)


class ReparameterizedProblem(Problem):
    """A model from `reparameterize`. The original's posterior tests the rewrite too."""

    @cached_property
    def original(self) -> Problem:
        return create_problem(self.model.reparameterization.original).original

    @property
    def notes(self) -> tuple[str, ...]:
        changes = [f"{x.variable} is {x.form}" for x in self.model.reparameterization.changes]
        return (f"The sampled model is reparameterized: {', '.join(changes)}.",) * bool(changes)

    def convert_draws(self, draws: Any) -> Chains:
        return as_chains(draws)

    def drop_auxiliary_draws(self, chains: Chains) -> Chains:
        added = {rv.name for rv in self.model.unobserved_RVs}
        added -= self.original.pymc_model.named_vars.keys()
        return replace(chains, values={k: x for k, x in chains.values.items() if k not in added})


class TextbookProblem(Problem):
    """A textbook model with every hyperparameter set, and its data."""

    model: Textbook

    @cached_property
    def pymc_model(self) -> pm.Model:
        return self.model.build(self.data)

    @cached_property
    def findings(self) -> list[Finding]:
        return []

    @property
    def has_derived_reference(self) -> bool:
        return False

    @property
    def sampler_options(self) -> dict[str, Any]:
        return self.model.sampler_options

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(self.model.notes(self.data))

    @property
    def plot_fit(self) -> Callable[[Any, Values], None] | None:
        if type(self.model).plot_fit is Textbook.plot_fit:
            return None
        return lambda figure, draws: self.model.plot_fit(figure, self.data, draws)

    @property
    def report_fields(self) -> dict[str, Any]:
        return {
            "model": self.model.name,
            "description": inspect.getdoc(self.model) or "",
            "hyperparameters": self.model.hyperparameters,
        }

    def compute_exact_posterior(self) -> Posterior:
        return self.model.posterior(self.data)

    def convert_draws(self, draws: Any) -> Chains:
        return as_chains(draws)

    def complete_draws(self, chains: Chains, rng: np.random.Generator) -> Chains:
        has_free_variables = all(rv.name in chains.values for rv in self.pymc_model.free_RVs)
        try:
            completed = self.model.complete(chains.values, self.data, rng)
        except KeyError:
            if has_free_variables:
                raise
            return chains  # The verdict reports the omitted variable.
        return replace(chains, values={**chains.values, **completed})


def create_problem(model: Model, data: Any = None) -> Problem:
    """Validate the `model` and `data` arguments of a public function."""
    if isinstance(model, Textbook):
        data = model.given(data)
        return TextbookProblem(model.scaled_to(data), data)
    if isinstance(model, type) and issubclass(model, Textbook):
        raise InputError(f"model must be an instance, got a class. Call it: {model.__name__}().")
    import pymc as pm

    # A user who has a Bambi model has imported Bambi.
    is_bambi = "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)
    if not (is_bambi or isinstance(model, pm.model.core.BaseModel)):
        raise InputError(
            f"model must be a PyMC, Bambi or textbook model, got {type(model).__name__}. "
            "Only compare also takes a Posterior or a dict of SciPy distributions in its position."
        )
    if data is not None:
        raise InputError("data is only for a textbook model: any other model holds its own data.")
    if is_bambi:
        return BambiProblem(model)
    from truepost.reparameterization.changes import is_reparameterized

    return ReparameterizedProblem(model) if is_reparameterized(model) else Problem(model)
