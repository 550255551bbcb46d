"""Sequential updates of a multivariate normal prior."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.textbook import TabularTextbook, drawing, hyper, regression, table
from truepost.textbook.predictive_checks import PredictiveCheck, check_linear_model, subsample_rows
from truepost.textbook.types import DataFrame, Figure, PymcModel


@dataclass(frozen=True)
class CorrelatedBeliefs(TabularTextbook):
    """A vector with a correlated normal prior, observed one component at a time.

        theta ~ N(prior_mean, prior_cov)
        each value ~ N(theta[its component], noise_var)

    Each observation is a rank-one update of the Gaussian posterior, and shifts every component
    that is correlated with the observed one.
    """

    prior_mean: hyper.Numbers = (20.0, 16.0, 22.0)
    prior_cov: hyper.Numbers = ((12.0, 6.0, 3.0), (6.0, 7.0, 4.0), (3.0, 4.0, 15.0))
    noise_var: hyper.Numbers = 9.0

    layout = "columns component (0-based) and value"
    column_roles = ("component", "value")

    def __post_init__(self) -> None:
        hyper.require_finite(self, "prior_mean", ndim=1)
        hyper.require_finite(self, "prior_cov", ndim=2)
        hyper.positive(self, "noise_var", ndim=1)
        self._get_arrays()

    def simulate(self, n: int = 10, seed: Seed = None) -> DataFrame:
        """Simulate n observations of random components of one theta from the prior."""
        rng = np.random.default_rng(seed)
        components = rng.integers(len(self._get_arrays()[0]), size=n)
        return table.make_frame(self._draw_joint(components, rng)[1])

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        mean, cov, noise_var = self._get_arrays()
        components, values = self._split_data(data)
        # Each component's sample mean is a sufficient statistic.
        indices, inverse, counts = np.unique(components, return_inverse=True, return_counts=True)
        with pm.Model() as model:
            theta = pm.MvNormal("theta", mean, cov)
            if len(indices):
                error = pm.Data("standard_error", np.sqrt(noise_var[indices] / counts))
                means = pm.Data("sample_mean", np.bincount(inverse, values) / counts)
                pm.Normal("value_mean", theta[pm.Data("index", indices)], error, observed=means)
        return model

    def posterior(self, data: Any = None) -> analytic.ClosedForm:
        mean, cov, noise_var = self._get_arrays()
        components, values = self._split_data(data)
        prior = analytic.correlated_beliefs(mean, cov)
        return prior.update(components, values, noise_var[components])

    def example(self) -> DataFrame:
        """Return a single observation, 19, of the last component."""
        return table.make_frame({"component": [len(self._get_arrays()[0]) - 1], "value": [19.0]})

    def parse_data(self, data: Any = None) -> table.Table:
        parsed = super().parse_data(data)
        size = len(self._get_arrays()[0])
        parsed.require(0, parsed.counts(0) < size, f"a component, from 0 to {size - 1}")
        return parsed

    def compute_predictive_checks(self, data: Any = None) -> list[PredictiveCheck]:
        mean, cov, noise_var = self._get_arrays()
        components, values = map(subsample_rows, self._split_data(data))
        noise_sd = np.sqrt(noise_var[components])
        design = np.linalg.cholesky(cov)[components] / noise_sd[:, None]
        response = (values - mean[components]) / noise_sd
        return check_linear_model(design, response, ("prior_mean", "prior_cov"))

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        return self._draw_joint(self._split_data(data)[0], rng)

    def log_likelihood(self, values: Values, data: Any) -> Array:
        components, observed = self._split_data(data)
        total = np.zeros(len(values["theta"]))
        for k, noise_var in enumerate(self._get_arrays()[2]):
            y, theta = observed[components == k], values["theta"][:, k]
            total += regression.compute_log_likelihood(np.ones((len(y), 1)), y, theta, noise_var)
        return total

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        (mean, cov, _), axes = self._get_arrays(), figure.subplots()
        positions, errors = np.arange(len(mean)), drawing.Z_95 * np.sqrt(np.diag(cov))
        axes.errorbar(
            positions - 0.1, mean, errors, fmt="s", color=drawing.ACCENT_COLOR, label="prior"
        )
        drawing.plot_intervals(axes, [str(k) for k in positions], draws["theta"], "posterior")
        components, values = self._split_data(data)
        drawing.plot_points(axes, components + 0.1, values)
        drawing.label_axes(axes, *self.parse_data(data).names)

    def _draw_joint(self, components: Array, rng: np.random.Generator) -> tuple[Values, Values]:
        mean, cov, noise_var = self._get_arrays()
        theta = rng.multivariate_normal(mean, cov, method="cholesky")
        values = rng.normal(theta[components], np.sqrt(noise_var[components]))
        return {"theta": theta}, {"component": components, "value": values}

    def _split_data(self, data: Any) -> tuple[Array, Array]:
        components, values = self.parse_data(data).values.T
        return components.astype(int), values

    def _get_arrays(self) -> tuple[Array, Array, Array]:
        """Return the prior mean, the prior covariance and each component's noise variance."""
        size = len(np.atleast_1d(self.prior_mean if np.ndim(self.prior_mean) else self.prior_cov))
        cov = hyper.get_covariance(self, "prior_cov", size)
        mean, noise_var = (hyper.get_vector(self, x, size) for x in ("prior_mean", "noise_var"))
        return mean, cov, noise_var
