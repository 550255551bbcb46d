"""The base classes of the textbook models."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Self

from truepost.errors import InputError
from truepost.textbook import table

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    import pymc as pm
    from matplotlib.figure import Figure

    from truepost.analytic import Posterior
    from truepost.core.types import Array, Seed, Values
    from truepost.textbook.predictive_checks import PredictiveCheck


class HyperparameterError(InputError):
    """The data require hyperparameters to be set explicitly. The message names them."""


@dataclass(frozen=True)
class Textbook(ABC):
    """A generative model, with its hyperparameters as the fields of a frozen dataclass.

    A subclass implements `simulate`, `build` and `posterior`; the rest is optional. Its docstring
    specifies the model, and `truepost list` shows the first line. Wherever a method takes `data`,
    None selects the model's example data.
    """

    name: ClassVar[str]
    # A description of the accepted data, for `truepost list`.
    layout: ClassVar[str] = ""
    # Options of `sample` that this model needs, such as more draws or a higher target_accept.
    sampler_options: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(
                r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", cls.__name__
            ).lower()

    @abstractmethod
    def simulate(self, n: int = 100, seed: Seed = None) -> pd.DataFrame:
        """Simulate `n` observations, in a layout that the other methods accept."""

    @abstractmethod
    def build(self, data: Any = None) -> pm.Model:
        """Build the PyMC model."""

    @abstractmethod
    def posterior(self, data: Any = None) -> Posterior:
        """Compute the reference posterior, without PyMC's log density."""

    def example(self) -> Any:
        """Return the default data."""
        return self.simulate(seed=0)

    def given(self, data: Any) -> Any:
        """Return `data`, or the example data if `data` is None."""
        return self.example() if data is None else data

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def scaled_to(self, data: Any = None) -> Self:
        """Return this model with each hyperparameter that is None estimated from the data.

        Raises:
            HyperparameterError: If the data are implausible under defaults that have fixed units.
        """
        defaults = {field.name: field.default for field in fields(self)}
        conflicts = {
            conflict: check.hyperparameters
            for check in self.compute_predictive_checks(data)
            if all(getattr(self, name) == defaults[name] for name in check.hyperparameters)
            and (conflict := check.describe_conflict())
        }
        if conflicts:
            names = [name for group in conflicts.values() for name in group]
            settings = ", ".join(f"{name}={defaults[name]}" for name in names)
            raise HyperparameterError(
                f"The data are implausible under the default hyperparameters of {self.name} "
                f"({settings}): {', and '.join(conflicts)}. Set {', '.join(names)} in the units "
                "of the data."
            )
        return self

    def compute_predictive_checks(self, data: Any = None) -> list[PredictiveCheck]:
        """Prior predictive checks of the hyperparameters whose defaults have fixed units."""
        return []

    def notes(self, data: Any = None) -> list[str]:
        """Return report notes about the data, such as the count of missing cells."""
        return []

    def complete(self, draws: Values, data: Any, rng: np.random.Generator) -> Values:
        """Sample marginalized variables, conditional on `draws` shaped (chain, draw, ...)."""
        return {}

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        """Draw parameters from the prior, and then data of the same size as `data`.

        The parameters are those that calibration ranks, under their names in `build`.
        """
        raise InputError(f"{self.name} cannot be calibrated: it has no simulator for its prior.")

    def log_likelihood(self, values: Values, data: Any) -> Array | None:
        """Compute the total log likelihood, shaped (batch,), of `values` shaped (batch, ...)."""
        return None

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:  # noqa: B027
        """Plot the data and the fit on an empty figure, from `draws` shaped (draw, ...)."""


@dataclass(frozen=True)
class TabularTextbook(Textbook):
    """A textbook model whose data are a table of numeric columns."""

    # The arguments of `table.columns`.
    column_roles: ClassVar[tuple[str, ...]] = ("x",)
    min_rows: ClassVar[int] = 0
    max_rows: ClassVar[int] = table.MAX_ROWS

    def parse_data(self, data: Any = None) -> table.Table:
        parsed = table.columns(self.given(data), *self.column_roles)
        if not self.min_rows <= len(parsed) <= self.max_rows:
            raise InputError(
                f"{self.name} requires {self.min_rows} to {self.max_rows:,} rows, got "
                f"{len(parsed):,}."
            )
        return parsed

    def notes(self, data: Any = None) -> list[str]:
        return self.parse_data(data).notes
