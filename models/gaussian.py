"""The mean and the variance of a Gaussian."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.textbook import drawing, regression, table
from truepost.textbook.types import DataFrame, Figure


@dataclass(frozen=True)
class Gaussian(regression.Regression):
    """A Gaussian with unknown mean and variance.

        sigma² ~ InverseGamma(prior_df / 2, prior_df * prior_noise_var / 2)
        mu ~ N(prior_mean, sigma² / prior_count)
        each x ~ N(mu, sigma²)

    The posterior is normal-inverse-gamma. prior_count and prior_df are the prior sample sizes of
    the mean and the variance; with both 0 the prior is the improper 1 / sigma².
    """

    prior_count: float = regression.WEAK_PRIOR_COUNT

    layout = "one column of numbers"
    coefficient_name, noise_name = "mu", "sigma"
    is_noise_sd = True

    def simulate(
        self, n: int = 100, seed: Seed = None, mu: float = 1.5, sigma: float = 0.7
    ) -> DataFrame:
        return table.make_frame({"x": np.random.default_rng(seed).normal(mu, sigma, n)})

    def posterior(self, data: Any = None) -> analytic.ClosedForm:
        x, prior = self.parse_data(data).values[:, 0], self.scaled_to(data).hyperparameters
        return analytic.normal_inverse_gamma(x, **prior).select(mu="mu", sigma="sigma")

    def build_design(self, x: Array) -> Array:
        return np.broadcast_to(1.0, (len(x), 1))

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        drawing.plot_gaussian_fit(figure, self.parse_data(data), draws["mu"], draws["sigma"])
