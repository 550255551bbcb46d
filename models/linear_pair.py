"""Linear regression through the origin."""

from dataclasses import dataclass

import numpy as np

from truepost.core.types import Array, Seed
from truepost.textbook import regression, table
from truepost.textbook.types import DataFrame


@dataclass(frozen=True)
class LinearPair(regression.Regression):
    """Linear regression through the origin, on pairs (x, y).

        R ~ InverseGamma(prior_df / 2, prior_df * prior_noise_var / 2)
        a ~ N(prior_mean, R / prior_count)
        each x ~ N(0, 1), and its y ~ N(a x, R)

    The posterior is normal-inverse-gamma. The marginal likelihood is that of y given x. A pair
    has covariance [[1, a], [a, a² + R]]: this is PCA with no noise on the first axis.
    """

    layout = "columns x and y"
    column_roles = ("x", "y")
    coefficient_name, noise_name = "a", "R"

    def simulate(
        self, n: int = 10, seed: Seed = None, a: float = -0.8, noise_var: float = 0.1
    ) -> DataFrame:
        rng = np.random.default_rng(seed)
        x = rng.standard_normal(n)
        return table.make_frame({"x": x, "y": rng.normal(a * x, np.sqrt(noise_var))})

    def build_design(self, x: Array) -> Array:
        return x[:, None]
