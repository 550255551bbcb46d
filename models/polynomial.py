"""Polynomial regression with known noise variance."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.textbook import TabularTextbook, drawing, hyper, regression, table
from truepost.textbook.predictive_checks import PredictiveCheck, check_linear_model, subsample_rows
from truepost.textbook.types import DataFrame, Figure, PymcModel


@dataclass(frozen=True)
class Polynomial(TabularTextbook):
    """Polynomial regression with known noise variance; the example is a noisy sine.

        each of the weights w ~ N(0, prior_var)
        each y ~ N(w₀ + w₁ x + w₂ x² + ..., noise_var)

    The posterior is Gaussian. The marginal likelihood penalizes each added weight, so it can
    select the degree.
    """

    degree: int = 3
    prior_var: hyper.Numbers = 1000.0
    noise_var: float = 0.0625

    layout = "columns x and y"
    column_roles = ("x", "y")

    def __post_init__(self) -> None:
        hyper.require_integer(self, "degree", 0, 30)
        hyper.positive(self, "prior_var", ndim=1)
        hyper.positive(self, "noise_var")

    def simulate(self, n: int = 13, seed: Seed = None) -> DataFrame:
        """Simulate sin 2πx with noise, at n evenly spaced points of [0, 1]."""
        x = np.linspace(0, 1, n)
        y = np.random.default_rng(seed).normal(np.sin(2 * np.pi * x), np.sqrt(self.noise_var))
        return table.make_frame({"x": x, "y": y})

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from truepost.textbook import priors

        x, y = self.parse_data(data).values.T
        likelihood = priors.LinearLikelihood(self.design(x), y)
        if not likelihood.has_full_rank:
            regression.require_posterior(self, data)
        # Raw powers are nearly collinear, so the weights are whitened.
        whitening = likelihood.build_whitening(np.zeros(1), self.noise_var / self._prior_vars)
        initval = likelihood.choose_initval(np.zeros(self.degree + 1), whitening.center)
        with pm.Model(coords=self._coords) as model:
            options = {"dims": "power", "default_transform": whitening, "initval": initval}
            weights = pm.Normal("weights", 0, np.sqrt(self._prior_vars), **options)
            likelihood.declare_observed("y", weights, np.sqrt(self.noise_var))
        return model

    def posterior(self, data: Any = None) -> analytic.ClosedForm:
        """Its `predictive(model.design(x))` is the posterior predictive distribution at x."""
        x, y = self.parse_data(data).values.T
        posterior = analytic.linear_model(
            self.design(x), y, noise_var=self.noise_var, prior_var=self._prior_vars
        )
        return posterior.select(weights="beta").labelled({"weights": ["power"]}, self._coords)

    def design(self, x: Any) -> Array:
        """Return the design matrix: the powers of x, shaped (row, degree + 1)."""
        return regression.build_vandermonde(x, self.degree)

    def example(self) -> DataFrame:
        import pandas as pd

        return pd.read_csv(Path(__file__).parent / "data" / "polynomial.csv")

    def compute_predictive_checks(self, data: Any = None) -> list[PredictiveCheck]:
        x, y = subsample_rows(self.parse_data(data).values).T
        design = self.design(x) * np.sqrt(self._prior_vars / self.noise_var)
        return check_linear_model(design, y / np.sqrt(self.noise_var), ("prior_var",))

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        x = self.parse_data(data).values[:, 0]
        weights = rng.normal(0, np.sqrt(self._prior_vars))
        y = rng.normal(self.design(x) @ weights, np.sqrt(self.noise_var))
        return {"weights": weights}, {"x": x, "y": y}

    def log_likelihood(self, values: Values, data: Any) -> Array:
        (x, y), weights = self.parse_data(data).values.T, values["weights"]
        return regression.compute_log_likelihood(self.design(x), y, weights, self.noise_var)

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        parsed, noise_sd = self.parse_data(data), np.sqrt(self.noise_var)
        drawing.plot_regression_fit(figure, parsed, draws["weights"], self.design, noise_sd)

    @property
    def _prior_vars(self) -> Array:
        return hyper.get_vector(self, "prior_var", self.degree + 1)

    @property
    def _coords(self) -> dict[str, range]:
        return {"power": range(self.degree + 1)}
