"""Quadratic regression."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from truepost.core.types import Array, Seed
from truepost.textbook import regression, table
from truepost.textbook.types import DataFrame


@dataclass(frozen=True)
class USquared(regression.Regression):
    """Quadratic regression, on pairs (u, x) with x ~ N(u², r).

        r ~ InverseGamma(prior_df / 2, prior_df * prior_noise_var / 2)
        each of the coefficients c ~ N(prior_mean, r / prior_count)
        each x ~ N(c₀ + c₁ u + c₂ u², r)

    The posterior is normal-inverse-gamma.
    """

    layout = "columns u and x"
    column_roles = ("u", "x")
    coefficient_name, noise_name = "coefficients", "r"

    def simulate(self, n: int = 100, seed: Seed = None, r: float = 0.01) -> DataFrame:
        rng = np.random.default_rng(seed)
        u = 2 * rng.random(n) - 1
        return table.make_frame({"u": u, "x": rng.normal(u**2, np.sqrt(r))})

    def parse_data(self, data: Any = None) -> table.Table:
        frame = table.to_frame(self.given(data), self.column_roles)
        # In a table of x and y, the predictor is x.
        if table.find_column(frame, "u") is None and table.find_column(frame, "x") is not None:
            return table.columns(frame, "x", "y")
        return table.columns(frame, "u", "x")

    def build_design(self, x: Array) -> Array:
        return regression.build_vandermonde(x, 2)
