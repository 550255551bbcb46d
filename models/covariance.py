"""The covariance matrix of a Gaussian."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from truepost import analytic
from truepost.core.types import Array, Seed, Values
from truepost.errors import InputError
from truepost.textbook import TabularTextbook, drawing, hyper, regression, table
from truepost.textbook.types import DataFrame, Figure, PymcModel

# The covariance of the pairs that `linear-pair` simulates.
_PAIR_COV = ((1.0, -0.8), (-0.8, 0.74))
# The sampler's cost grows with the cube of the column count.
_MAX_COLUMNS = 50
_DIMS = {"mu": ("column",), "cov": ("column", "other_column")}


@dataclass(frozen=True)
class Covariance(TabularTextbook):
    """The covariance matrix of a multivariate Gaussian, with known or unknown mean.

        cov ~ InverseWishart(prior_df, prior_scale)
        mu ~ N(prior_mean, cov / prior_count),  unless `known_mean` is set
        each row ~ N(mu, cov)

    The posterior is normal-inverse-Wishart, or inverse-Wishart if the mean is known.
    """

    known_mean: hyper.Numbers | None = None
    prior_mean: hyper.Numbers | None = None
    prior_count: float = regression.WEAK_PRIOR_COUNT
    prior_df: float | None = None
    prior_scale: hyper.Numbers | None = None

    layout = "two or more columns of numbers"

    def __post_init__(self) -> None:
        hyper.require_finite(self, "known_mean", "prior_mean", ndim=1)
        hyper.positive(self, "prior_count", "prior_df")
        hyper.require_finite(self, "prior_scale", ndim=2)
        hyper.require_exclusive(self, "known_mean", "prior_mean")

    def simulate(self, n: int = 10, seed: Seed = None, cov: Any = _PAIR_COV) -> DataFrame:
        size = len(cov)
        mean = np.zeros(size)
        if self.known_mean is not None:
            mean = hyper.get_vector(self, "known_mean", size)
        rows = np.random.default_rng(seed).multivariate_normal(mean, cov, n, method="cholesky")
        return table.make_frame(rows, ["x", "y"] if size == 2 else [f"x{i}" for i in range(size)])

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm

        from truepost.textbook import covariance_priors as priors

        parsed, (mean, df, scale) = self.parse_data(data), self._get_prior(data)
        n, x_mean = len(parsed), parsed.values.mean(axis=0) if len(parsed) else mean
        cholesky = np.linalg.qr(np.vstack([parsed.values - x_mean, 0 * scale]), mode="r").T

        # The approximate posterior location, which affects only the transforms.
        weight, offset = n / (n + self.prior_count) * (self.known_mean is None), x_mean - mean
        scatter = scale + cholesky @ cholesky.T + n * (1 - weight) * np.outer(offset, offset)
        transform = priors.CholeskyTransform(scatter / (df + n), df + n)
        noncentered = priors.NonCenteredMvNormal(mean + weight * offset, self.prior_count + n)

        with pm.Model(coords=dict.fromkeys(_DIMS["cov"], parsed.names)) as model:
            cov = priors.declare_inverse_wishart("cov", df, scale, transform, dims=_DIMS["cov"])
            mu, count = mean, self.prior_count
            if self.known_mean is None:
                mu = priors.declare_normal("mu", mean, cov, count, noncentered, dims="column")
            priors.declare_likelihood("x", n, x_mean, cholesky, mu, cov)
        return model

    def posterior(self, data: Any = None) -> analytic.ClosedForm:
        parsed, (mean, df, scale) = self.parse_data(data), self._get_prior(data)
        prior: dict[str, Any] = {"prior_df": df, "prior_scale": scale}
        if self.known_mean is not None:
            posterior = analytic.inverse_wishart(parsed.values, mean, **prior)
        else:
            prior |= {"prior_mean": mean, "prior_count": self.prior_count}
            posterior = analytic.normal_inverse_wishart(parsed.values, **prior)
        return posterior.labelled(_DIMS, dict.fromkeys(_DIMS["cov"], parsed.names))

    def parse_data(self, data: Any = None) -> table.Table:
        return table.select_numeric(self.given(data), min_columns=2, max_columns=_MAX_COLUMNS)

    def scaled_to(self, data: Any = None) -> Self:
        """By default, cov has the sample covariance as prior mean, and infinite prior variance."""
        if hyper.list_unset(self) in (["known_mean"], ["prior_mean"]):
            return self
        x = self.parse_data(data).values
        size = x.shape[1]
        scaled: dict[str, Any] = {"prior_df": size + 2}
        if self.known_mean is None:
            scaled["prior_mean"] = x.mean(axis=0) if len(x) else np.nan
        scale = np.cov(x.T) if len(x) > 1 and np.ptp(x, axis=0).all() else np.full((1, 1), np.nan)
        # Of a singular sample covariance, only the diagonal is used.
        scale = scale if hyper.is_covariance(scale) else np.diag(scale)
        weight = max((self.prior_df or 0) - size - 1, 1)
        return hyper.fill(self, **scaled, prior_scale=weight * scale)

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        mean, df, scale = self._get_prior(data)
        values = {"cov": scipy.stats.invwishart.rvs(df, scale, random_state=rng)}
        cholesky = np.linalg.cholesky(values["cov"])
        if self.known_mean is None:
            mean = values["mu"] = mean + cholesky @ rng.normal(0, self.prior_count**-0.5, len(mean))
        return values, mean + rng.standard_normal(self.parse_data(data).values.shape) @ cholesky.T

    def log_likelihood(self, values: Values, data: Any) -> Array:
        x, choleskys = self.parse_data(data).values, np.linalg.cholesky(values["cov"])
        means = np.broadcast_to(values.get("mu", self._get_prior(data)[0]), choleskys.shape[:2])
        covs = map(scipy.stats.Covariance.from_cholesky, choleskys)
        logpdf = scipy.stats.multivariate_normal.logpdf
        return np.array([logpdf(x, *pair).sum() for pair in zip(means, covs, strict=True)])

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        """Plot two bootstraps and the posterior, for the first two columns."""
        parsed, rng = self.parse_data(data), np.random.default_rng(0)
        x, n = parsed.values[:, :2], len(parsed)
        known_mean = None if self.known_mean is None else self._get_prior(data)[0][:2]

        def fit_mle(rows: Array) -> tuple[Array, Array]:
            center = rows.mean(axis=0) if known_mean is None else known_mean
            return center, (rows - center).T @ (rows - center) / n

        covs = drawing.thin_rows(draws["cov"], 25)[:, :2, :2]
        estimates: dict[str, Any] = {}
        if n > 1:
            mle = fit_mle(x)
            fits = [fit_mle(rng.multivariate_normal(*mle, n, check_valid="ignore")) for _ in covs]
            estimates["parametric bootstrap"] = zip(*fits, strict=True)
            fits = [fit_mle(x[rng.integers(n, size=n)]) for _ in covs]
            estimates["bootstrap"] = zip(*fits, strict=True)
        centers = drawing.thin_rows(draws["mu"], 25)[:, :2] if known_mean is None else known_mean
        estimates["posterior"] = centers, covs
        figure.set_size_inches(9, 3.8)
        panels = figure.subplots(1, len(estimates), sharex=True, sharey=True, squeeze=False)[0]
        for axes, (title, (centers, covs)) in zip(panels, estimates.items(), strict=True):
            drawing.plot_ellipse_draws(axes, centers, covs, 3, "3 sd")
            if n > 1:
                drawing.plot_ellipse(axes, *mle, color=drawing.ACCENT_COLOR, label="MLE")
            drawing.plot_points(axes, *x.T)
            axes.set_title(title)
            drawing.label_axes(axes, *parsed.names[:2], legend=title == "posterior")
            axes.label_outer()

    def _get_prior(self, data: Any) -> tuple[Array, float, Array]:
        """Return the known or prior mean, and the df and scale of the inverse-Wishart."""
        scaled, size = self.scaled_to(data), len(self.parse_data(data).names)
        df = scaled.hyperparameters["prior_df"]
        if df <= size - 1:
            raise InputError(f"prior_df must exceed {size - 1} for {size} columns, got {df:g}.")
        mean_name = "prior_mean" if self.known_mean is None else "known_mean"
        mean = hyper.get_vector(scaled, mean_name, size)
        return mean, df, hyper.get_covariance(scaled, "prior_scale", size)
