"""Robust estimation of a location and a scale."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import scipy

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.textbook import TabularTextbook, drawing, hyper, regression, table
from truepost.textbook.types import DataFrame, Figure, PymcModel

from ._batching import map_batches


@dataclass(frozen=True)
class RobustT(TabularTextbook):
    """The location, scale and degrees of freedom of a Student-t, for data with outliers.

        mu ~ N(prior_mean, prior_var)
        sigma² ~ InverseGamma(prior_df / 2, prior_df * prior_noise_var / 2)
        nu ~ Gamma(nu_shape, nu_rate)
        each x ~ StudentT(nu, mu, sigma)

    The data-dependent prior uses the median and the interquartile range, which are robust too.
    """

    prior_mean: float | None = None
    prior_var: float | None = None
    prior_df: float = 1.0
    prior_noise_var: float | None = None
    nu_shape: float = 2.0
    nu_rate: float = 0.1

    layout = "one column of numbers"
    # There is no sufficient statistic, so every quadrature node evaluates every row.
    max_rows = 20_000
    sampler_options: ClassVar[dict[str, Any]] = {"draws": 1500}

    def __post_init__(self) -> None:
        hyper.require_finite(self, "prior_mean")
        hyper.positive(self, "prior_var", "prior_df", "prior_noise_var", "nu_shape", "nu_rate")

    def simulate(
        self,
        n: int = 23,
        seed: Seed = None,
        *,
        outlier_fraction: float = 3 / 23,
        outlier: float = 20,
    ) -> DataFrame:
        """Simulate from N(0, 1), and the last `outlier_fraction` from N(outlier, 1)."""
        means = np.where(np.arange(n) < n - round(outlier_fraction * n), 0, outlier)
        return table.make_frame({"x": np.random.default_rng(seed).normal(means, 1)})

    def scaled_to(self, data: Any = None) -> Self:
        if not hyper.list_unset(self):
            return self
        x = self.parse_data(data).values[:, 0]
        if len(x) < 3 or not np.ptp(x):
            median = variance = np.nan
        else:
            median, variance = np.median(x), (scipy.stats.iqr(x, scale="normal") or x.std()) ** 2
        return hyper.fill(
            self, prior_mean=median, prior_var=100 * variance, prior_noise_var=variance / 2
        )

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from truepost.graph.transforms import NonCenteredTransform
        from truepost.textbook import priors

        x, (mean, var, noise_var) = self.parse_data(data).values[:, 0], self._get_prior(data)
        median = np.array(np.median(x if len(x) else mean))
        transform = NonCenteredTransform(median, np.sqrt(noise_var / var))
        with pm.Model() as model:
            mu = pm.Normal("mu", mean, np.sqrt(var), default_transform=transform)
            sigma = priors.declare_sd("sigma", self.prior_df, noise_var)
            nu = pm.Gamma("nu", self.nu_shape, self.nu_rate)
            pm.StudentT("x", nu=nu, mu=mu, sigma=sigma, observed=pm.Data("data", x))
        return model

    def posterior(self, data: Any = None) -> analytic.Posterior:
        x, (mean, var, noise_var) = self.parse_data(data).values[:, 0], self._get_prior(data)
        center = float(np.median(x if len(x) else mean))
        values, counts = np.unique(x - center, return_counts=True)
        shape, scale = self.prior_df / 2, self.prior_df * noise_var / 2
        constant = np.log(2) + shape * np.log(scale) - np.log(2 * np.pi * var) / 2
        constant += self.nu_shape * np.log(self.nu_rate)
        constant -= scipy.special.gammaln([shape, self.nu_shape]).sum()

        def log_density(points: Array) -> Array:
            """The columns of `points` are mu - center, log sigma and log nu."""
            mu, log_sigma, log_nu = points.T
            sigma, nu = np.exp(log_sigma), np.exp(log_nu)
            prior = constant - (mu + (center - mean)) ** 2 / (2 * var)
            prior -= 2 * shape * log_sigma + scale / sigma**2
            prior += self.nu_shape * log_nu - self.nu_rate * nu
            return prior + _compute_log_likelihood(values, counts, mu, sigma, nu)

        initial_point = [0, np.log(noise_var) / 2, 1]
        integral = analytic.integrate(log_density, initial_point, names=["mu", "sigma", "nu"])

        def draw(n: int, rng: np.random.Generator) -> Values:
            mu, log_sigma, log_nu = integral.draw(n, rng).T
            return {"mu": center + mu, "sigma": np.exp(log_sigma), "nu": np.exp(log_nu)}

        marginals = {
            "mu": integral.marginal(0, lambda mu: center + mu, lambda mu: mu - center),
            "sigma": integral.marginal(1, np.exp, np.log),
            "nu": integral.marginal(2, np.exp, np.log),
        }
        return integral.posterior(marginals, draw)

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        mean, var, noise_var = self._get_prior(data)
        mu = rng.normal(mean, np.sqrt(var))
        sigma = np.sqrt(regression.draw_variance(self.prior_df, noise_var, rng))
        nu = rng.gamma(self.nu_shape, 1 / self.nu_rate)
        x = mu + sigma * rng.standard_t(nu, len(self.parse_data(data)))
        return {"mu": np.array(mu), "sigma": np.array(sigma), "nu": np.array(nu)}, x

    def log_likelihood(self, values: Values, data: Any) -> Array:
        x = self.parse_data(data).values[:, 0]
        mu, sigma, nu = values["mu"], values["sigma"], values["nu"]
        return _compute_log_likelihood(x, np.ones(len(x)), mu, sigma, nu)

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        parsed, axes = self.parse_data(data), figure.subplots()
        x = parsed.values[:, 0]
        mu, sigma, nu = (drawing.thin_rows(draws[name])[:, None] for name in ("mu", "sigma", "nu"))
        bulk = np.median(mu) + np.median(sigma) * np.linspace(-5, 5, 200)
        grid = np.union1d(bulk, drawing.make_grid(x, margin=0.2 * np.ptp(np.append(x, bulk))))
        drawing.plot_histogram(axes, x)
        drawing.plot_band(axes, grid, scipy.stats.t.pdf(grid, nu, mu, sigma), "Student-t")
        if len(x) and x.std():
            normal = scipy.stats.norm.pdf(grid, x.mean(), x.std())
            axes.plot(grid, normal, "--", color=drawing.ACCENT_COLOR, label="normal (MLE)")
        drawing.label_axes(axes, parsed.names[0], "density")

    def _get_prior(self, data: Any) -> list[float]:
        scaled = self.scaled_to(data).hyperparameters
        return [scaled[name] for name in ("prior_mean", "prior_var", "prior_noise_var")]


def _compute_log_likelihood(x: Array, counts: Array, mu: Array, sigma: Array, nu: Array) -> Array:
    def sum_log_kernels(mu: Array, scale: Array) -> Array:
        return np.log1p(np.square((x - mu[:, None]) / scale[:, None])) @ counts

    scale = sigma * np.sqrt(nu)
    log_normalizer = -scipy.special.betaln(nu / 2, 0.5) - np.log(scale)
    log_kernels = map_batches(sum_log_kernels, len(x), mu, scale)
    return counts.sum() * log_normalizer - (nu + 1) / 2 * log_kernels
