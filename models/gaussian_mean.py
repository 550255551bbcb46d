"""The mean of a Gaussian whose variance is known."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.textbook import TabularTextbook, drawing, hyper, regression, table
from truepost.textbook.predictive_checks import PredictiveCheck, check_linear_model, subsample_rows
from truepost.textbook.types import DataFrame, Figure, PymcModel


@dataclass(frozen=True)
class GaussianMean(TabularTextbook):
    """The mean of a Gaussian with known variance.

        theta ~ N(prior_mean, prior_var)
        each x ~ N(theta, noise_var)

    The posterior is Gaussian: precisions add, and its mean is the precision-weighted mean.
    """

    prior_mean: float = 0.0
    prior_var: float = 0.3
    noise_var: float = 0.1

    layout = "one column of numbers"

    def __post_init__(self) -> None:
        hyper.require_finite(self, "prior_mean")
        hyper.positive(self, "prior_var", "noise_var")

    def simulate(self, n: int = 10, seed: Seed = None, theta: float = 0.8) -> DataFrame:
        rng = np.random.default_rng(seed)
        return table.make_frame({"x": rng.normal(theta, np.sqrt(self.noise_var), n)})

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        x = self.parse_data(data).values[:, 0]
        with pm.Model() as model:
            theta = pm.Normal("theta", self.prior_mean, np.sqrt(self.prior_var))
            if len(x):
                # The sample mean is a sufficient statistic for theta.
                error = pm.Data("standard_error", np.sqrt(self.noise_var / len(x)))
                pm.Normal("x_mean", theta, error, observed=pm.Data("sample_mean", x.mean()))
        return model

    def posterior(self, data: Any = None) -> analytic.ClosedForm:
        return analytic.gaussian_mean(self.parse_data(data).values[:, 0], **self.hyperparameters)

    def compute_predictive_checks(self, data: Any = None) -> list[PredictiveCheck]:
        x, noise_sd = subsample_rows(self.parse_data(data).values[:, 0]), np.sqrt(self.noise_var)
        design = np.full((len(x), 1), np.sqrt(self.prior_var) / noise_sd)
        response = (x - self.prior_mean) / noise_sd
        return check_linear_model(design, response, ("prior_mean", "prior_var"))

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        theta = rng.normal(self.prior_mean, np.sqrt(self.prior_var))
        return {"theta": np.array(theta)}, self.simulate(len(self.parse_data(data)), rng, theta)

    def log_likelihood(self, values: Values, data: Any) -> Array:
        x, theta = self.parse_data(data).values, values["theta"]
        return regression.compute_log_likelihood(np.ones_like(x), x[:, 0], theta, self.noise_var)

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        noise_sd = np.sqrt(self.noise_var)
        drawing.plot_gaussian_fit(figure, self.parse_data(data), draws["theta"], noise_sd)
