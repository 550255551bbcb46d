"""Probabilistic principal component analysis."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from truepost import analytic
from truepost.core.labels import Labels
from truepost.core.types import Array, Seed, Values
from truepost.errors import InputError, NoExactPosterior
from truepost.textbook import TabularTextbook, drawing, hyper, regression, table
from truepost.textbook.types import DataFrame, Figure, PymcModel

from ._pca.likelihood import PcaStatistics
from ._pca.transform import PcaTransform

# The maximum dimension of importance sampling.
MAX_PARAMETERS = 80
# These bound the memory of the draws: above them AAt is omitted, and h has fewer rows.
MAX_COLUMNS_FOR_AAT = 50
MAX_ELEMENTS_OF_H = 1000
# A noise variance below these fractions of the largest variance and square is rounding error.
_VARIANCE_TOLERANCE, _SQUARE_TOLERANCE = 1e-20, 1e-30


@dataclass(frozen=True)
class Pca(TabularTextbook):
    """The loadings and noise of probabilistic PCA, with latent factors.

        each element of A ~ N(0, loading_prior_var)
        r ~ InverseGamma(prior_df / 2, prior_df × prior_noise_var / 2)
        mu ~ N(prior_mean, (A Aᵀ + r I) / prior_count), unless `known_mean` is set

    and for each row:

        h ~ N(0, I), with `factors` elements
        x ~ N(mu + A h, r I)

    h and mu are marginalized, and sampled afterwards. A is identified only up to a rotation, so
    one is fixed, and the draws are tested through r and AAt = A Aᵀ.
    """

    layout = "two or more columns of numbers"
    sampler_options: ClassVar[dict[str, Any]] = {"draws": 2000, "target_accept": 0.9}

    factors: int = 1
    known_mean: hyper.Numbers | None = None
    prior_mean: hyper.Numbers | None = None
    prior_count: float = regression.WEAK_PRIOR_COUNT
    loading_prior_var: float | None = None
    prior_df: float = 3
    prior_noise_var: float | None = None

    def __post_init__(self) -> None:
        hyper.require_integer(self, "factors", 1, table.MAX_COLUMNS - 1)
        hyper.require_finite(self, "known_mean", "prior_mean", ndim=1)
        hyper.positive(self, "prior_count", "loading_prior_var", "prior_df", "prior_noise_var")
        hyper.require_exclusive(self, "known_mean", "prior_mean")

    def simulate(
        self, n: int = 30, seed: Seed = None, *, loadings: ArrayLike | None = None, r: float = 0.1
    ) -> DataFrame:
        """By default, each factor loads (3, -1) on a separate pair of columns."""
        default = np.kron(np.eye(self.factors), [[3], [-1]])
        a = default if loadings is None else np.reshape(loadings, (len(np.asarray(loadings)), -1))
        mu = 0 if self.known_mean is None else hyper.get_vector(self, "known_mean", len(a))
        names = [f"x{i + 1}" for i in range(len(a))]
        return _draw_rows(a, r, mu, n, names, np.random.default_rng(seed))

    def scaled_to(self, data: Any = None) -> Self:
        x = self.parse_data(data).values
        if hyper.list_unset(self) in (["known_mean"], ["prior_mean"]):
            return self
        is_known = self.known_mean is not None
        mean: Any = np.nan
        max_var = noise_var = np.nan
        if len(x) > self.factors + 1:
            mean = hyper.get_vector(self, "known_mean", x.shape[1]) if is_known else x.mean(axis=0)
            max_var = ((x - mean) ** 2).mean(axis=0).max() or np.nan
            fitted = analytic.pca_fit(x, self.factors, mean).noise_var
            rounding = _VARIANCE_TOLERANCE * max_var + _SQUARE_TOLERANCE * np.max(x**2)
            noise_var = fitted if fitted > rounding else np.nan
        means = {} if is_known else {"prior_mean": mean}
        return hyper.fill(self, **means, loading_prior_var=max_var, prior_noise_var=noise_var)

    def build(self, data: Any = None) -> PymcModel:
        import pymc as pm
        import pytensor.tensor as pt

        from truepost.textbook import priors

        pca, summary, transform = self._prepare_inference(data)
        labels, k = self._make_labels(data), self.factors
        columns = len(summary.sds)
        with pm.Model(coords=labels.coords) as model:
            z = priors.declare_unconstrained(transform.size)
            loadings, r, log_jacobian = transform.constrain(z, pt)
            pm.Deterministic("r", r)
            a = pm.Deterministic("A", summary.axes @ loadings, dims=("column", "factor"))
            if columns <= MAX_COLUMNS_FOR_AAT:
                pm.Deterministic("AAt", a @ a.T, dims=labels.dims["AAt"])

            # Bartlett's decomposition: the prior of A after the rotation is fixed.
            var, df = pca.loading_prior_var, pca.prior_df
            lengths, below = pt.diagonal(loadings), np.tri(columns, k, -1)
            prior = (
                pm.logp(pm.Gamma.dist(np.arange(k, 0, -1) / 2, 1 / (2 * var)), lengths**2).sum()
                + pt.log(2 * lengths).sum()
                + (below * pm.logp(pm.Normal.dist(0, np.sqrt(var)), loadings)).sum()
                + pm.logp(pm.InverseGamma.dist(df / 2, df * pca.prior_noise_var / 2), r)
            )
            pm.Potential("prior", prior + log_jacobian)

            # x ~ N(mu, A Aᵀ + r I), through the ridge estimate of h for each principal axis.
            lower = pt.linalg.cholesky(loadings.T @ loadings + r * np.eye(k))
            h = pt.linalg.cho_solve((lower, True), loadings.T * summary.sds)
            mahalanobis = ((np.diag(summary.sds) - loadings @ h) ** 2).sum() / r + (h**2).sum()
            log_det = (columns - k) * pt.log(r) + 2 * pt.log(pt.diagonal(lower)).sum()
            deviance = summary.n * log_det + mahalanobis
            pm.Potential("likelihood", summary.log_constant - deviance / 2)
        return model

    def posterior(self, data: Any = None) -> analytic.Posterior:
        pca, summary, transform = self._prepare_inference(data)
        columns, k, stats = len(summary.sds), self.factors, scipy.stats
        if transform.size > MAX_PARAMETERS or columns > MAX_COLUMNS_FOR_AAT:
            raise NoExactPosterior(
                f"PCA has a reference up to {MAX_COLUMNS_FOR_AAT} columns and {MAX_PARAMETERS} "
                f"free parameters, got {columns} and {transform.size}."
            )
        sd, df = np.sqrt(pca.loading_prior_var), pca.prior_df
        below = np.tri(columns, k, -1, dtype=bool)

        def log_density(z: Array) -> Array:
            loadings, r, log_jacobian = transform.constrain(z)
            lengths = np.diagonal(loadings, axis1=1, axis2=2)
            prior = (
                stats.chi.logpdf(lengths, np.arange(k, 0, -1), scale=sd).sum(axis=1)
                + stats.norm.logpdf(loadings[:, below], scale=sd).sum(axis=1)
                + stats.invgamma.logpdf(r, df / 2, scale=df * pca.prior_noise_var / 2)
            )
            likelihood = summary.compute_log_likelihood(summary.axes @ loadings, r)
            return prior + log_jacobian + likelihood

        def constrain(z: Array) -> Values:
            loadings, r, _ = transform.constrain(z)
            a = summary.axes @ loadings
            return {"r": r, "AAt": a @ a.mT}

        start = np.zeros(transform.size)
        if transform.size > 3:
            # With the rotation fixed, the likelihood has one maximum.
            result = analytic.importance_sample(log_density, start, constrain, seed=0, search=False)
        else:
            integral = analytic.integrate(log_density, start, names=["r", "A[0]", "A[1]"])
            marginals = {
                "r": integral.derived(lambda z: constrain(z)["r"]),
                "AAt": integral.derived(lambda z: constrain(z)["AAt"]),
            }
            result = integral.posterior(marginals, lambda n, rng: constrain(integral.draw(n, rng)))
        method = f"The factors {'and the mean ' * (self.known_mean is None)}are marginalized."
        explanation = [method, *result.explanation]
        return replace(result, explanation=explanation, labels=self._make_labels(data))

    def complete(self, draws: Values, data: Any, rng: np.random.Generator) -> Values:
        """Sample mu given A and r, and then h given all three."""
        if not {"A", "r"} <= draws.keys():
            return {}
        summary = self._prepare_inference(data)[1]
        x = self.parse_data(data).values[: MAX_ELEMENTS_OF_H // self.factors]
        a, r = draws["A"], draws["r"][..., None]
        noise = np.matvec(a, rng.standard_normal((*r.shape[:-1], self.factors)))
        noise += np.sqrt(r) * rng.standard_normal(noise.shape)
        offset = noise / np.sqrt(summary.mean_count)

        precision = a.mT @ a / r[..., None] + np.eye(self.factors)
        whitener = np.linalg.inv(np.linalg.cholesky(precision))
        projection = ((x - summary.mean) @ a - offset[..., None, :] @ a) / r[..., None]
        h = (projection @ whitener.mT + rng.standard_normal(projection.shape)) @ whitener
        return {"mu": summary.mean + offset, "h": h} if self.known_mean is None else {"h": h}

    def notes(self, data: Any = None) -> list[str]:
        parsed, rows = self.parse_data(data), MAX_ELEMENTS_OF_H // self.factors
        return parsed.notes + [f"h is drawn for the first {rows:,} rows."] * (len(parsed) > rows)

    def draw_from_prior(self, data: Any, rng: np.random.Generator) -> tuple[Values, Any]:
        pca: Any = self.scaled_to(data)
        parsed = self.parse_data(data)
        n, columns = parsed.values.shape
        a = rng.normal(0, np.sqrt(pca.loading_prior_var), (columns, self.factors))
        r = regression.draw_variance(pca.prior_df, pca.prior_noise_var, rng)
        mean, count = pca._get_mean_prior(columns)
        mu = mean + _draw_rows(a, r, 0, 1, parsed.names, rng).to_numpy()[0] / np.sqrt(count)
        values = {"r": np.array(r)} | ({"AAt": a @ a.T} if columns <= MAX_COLUMNS_FOR_AAT else {})
        return values, _draw_rows(a, r, mu, n, parsed.names, rng)

    def log_likelihood(self, values: Values, data: Any) -> Array | None:
        if "AAt" not in values:
            return None
        variances, axes = np.linalg.eigh(values["AAt"])
        a = (axes * np.sqrt(variances.clip(0))[:, None])[..., -self.factors :]
        return self._prepare_inference(data)[1].compute_log_likelihood(a, values["r"])

    def plot_fit(self, figure: Figure, data: Any, draws: Values) -> None:
        """Plot the two columns of largest variance, with contours of their fitted distribution."""
        parsed, axes = self.parse_data(data), figure.subplots()
        pair = np.sort(np.argsort(parsed.values.var(axis=0))[-2:])
        drawing.plot_points(axes, *parsed.values[:, pair].T)
        r = drawing.thin_rows(draws["r"], 40)
        if "AAt" in draws:
            outer = drawing.thin_rows(draws["AAt"], 40)[:, pair[:, None], pair]
        else:
            a = drawing.thin_rows(draws["A"], 40)[:, pair]
            outer = a @ a.mT
        center = self._prepare_inference(data)[1].mean[pair]
        covs = outer + r[:, None, None] * np.eye(2)
        drawing.plot_ellipse_draws(axes, center, covs, 2, "posterior draws, at 2 sd")
        drawing.label_axes(axes, *(parsed.names[i] for i in pair))

    def parse_data(self, data: Any = None) -> table.Table:
        parsed = table.select_numeric(self.given(data), min_columns=2)
        if self.factors >= len(parsed.names):
            raise InputError(
                f"factors must be fewer than the {len(parsed.names)} columns, got {self.factors}."
            )
        return parsed

    def _make_labels(self, data: Any) -> Labels:
        names = self.parse_data(data).names
        coords = {"column": names, "other_column": names, "factor": range(self.factors)}
        return Labels({"AAt": ("column", "other_column")}, coords)

    def _get_mean_prior(self, columns: int) -> tuple[Array, float]:
        """Return the prior mean of mu and its prior sample size, which is inf if mu is known."""
        if self.known_mean is None:
            return hyper.get_vector(self, "prior_mean", columns), self.prior_count
        return hyper.get_vector(self, "known_mean", columns), np.inf

    def _prepare_inference(self, data: Any) -> tuple[Any, PcaStatistics, PcaTransform]:
        """Return the model with its prior filled in, the sufficient statistics and transform."""
        pca: Any = self.scaled_to(data)
        x = self.parse_data(data).values
        summary = PcaStatistics.from_data(x, *pca._get_mean_prior(x.shape[1]))
        squares, count = summary.sds**2, max(len(x), 1)
        residual = squares[self.factors :].sum() + pca.prior_df * pca.prior_noise_var
        noise = residual / (len(x) * (len(squares) - self.factors) + pca.prior_df)
        transform = PcaTransform.from_variances(squares / count, count, noise, self.factors)
        return pca, summary, transform


def _draw_rows(
    a: Array, r: float, mu: Array | float, n: int, names: Any, rng: np.random.Generator
) -> DataFrame:
    h = rng.standard_normal((n, a.shape[1]))
    return table.make_frame(rng.normal(h @ a.T + mu, np.sqrt(r)), names)
