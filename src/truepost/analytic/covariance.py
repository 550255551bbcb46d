"""Posteriors of a Gaussian's covariance matrix, with its mean known or not."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from truepost.analytic.closed_form import ClosedForm
from truepost.core.array_validation import compute_cholesky, validate_array, validate_vector
from truepost.core.types import Array, Values
from truepost.distributions.base import Standard
from truepost.distributions.wishart import InverseWishart
from truepost.errors import ImproperPosterior, InputError

# A correlation matrix with a smaller eigenvalue is numerically singular.
_MIN_EIGENVALUE = 1e-14


def inverse_wishart(
    x: ArrayLike, mean: ArrayLike = 0, *, prior_df: float = 0, prior_scale: ArrayLike = 0
) -> ClosedForm:
    """`cov` ~ InverseWishart(prior_df, prior_scale), given rows x ~ N(mean, cov).

    The defaults are Jeffreys' prior. `update(x)` takes more rows; `predictive()` is Student-t.
    """
    return _fit_covariance(x, mean, np.inf, prior_df, prior_scale)


def normal_inverse_wishart(
    x: ArrayLike,
    *,
    prior_mean: ArrayLike = 0,
    prior_count: float = 0,
    prior_df: float = 0,
    prior_scale: ArrayLike = 0,
) -> ClosedForm:
    """As `inverse_wishart`, with an unknown `mu` ~ N(prior_mean, cov / prior_count).

    A `prior_count` of 0 is a flat prior on mu.
    """
    count = float(validate_array("prior_count", prior_count, 0, ndim=0))
    return _fit_covariance(x, prior_mean, count, prior_df, prior_scale)


@dataclass(frozen=True)
class _SufficientStatistics:
    """The count, the mean, shaped (d,), and the scatter matrix, shaped (d, d), of a sample."""

    count: float
    mean: Array
    scatter: Array

    @classmethod
    def from_data(cls, x: ArrayLike) -> _SufficientStatistics:
        x = np.atleast_2d(validate_array("x", x, ndim=2))
        mean = x.sum(axis=0) / max(len(x), 1)
        centered = x - mean
        correction = centered.sum(axis=0) / max(len(x), 1)
        scatter = centered.T @ centered - len(x) * np.outer(correction, correction)
        return cls(len(x), mean + correction, scatter)

    def __add__(self, other: _SufficientStatistics) -> _SufficientStatistics:
        if other.mean.shape != self.mean.shape:
            raise InputError(f"x must have {len(self.mean)} columns, got {len(other.mean)}.")
        count, difference = self.count + other.count, other.mean - self.mean
        fraction = other.count / count if count else 0.0
        between = other.count * (1 - fraction) * np.outer(difference, difference)
        scatter = self.scatter + other.scatter + between
        return _SufficientStatistics(count, self.mean + fraction * difference, scatter)


def _fit_covariance(
    x: ArrayLike, mean: ArrayLike, count: float, df: float, scale: ArrayLike
) -> ClosedForm:
    data = _SufficientStatistics.from_data(x)
    size = len(data.mean)
    factor = np.zeros((size, size))
    if np.any(scale):
        factor = compute_cholesky("prior_scale", scale, size)
    prior = _SufficientStatistics(count, validate_vector("The mean", mean, size), factor @ factor.T)
    return _build_posterior(data, prior, float(validate_array("prior_df", df, 0, ndim=0)))


def _build_posterior(
    data: _SufficientStatistics, prior: _SufficientStatistics, prior_df: float
) -> ClosedForm:
    """The prior acts as pseudo-observations, and a known mean as infinitely many."""
    combined, size, is_mean_known = prior + data, len(data.mean), prior.count == np.inf
    df = prior_df + data.count - (prior.count == 0)
    sds = np.sqrt(np.diag(combined.scatter).clip(1e-300))
    is_singular = np.linalg.eigvalsh(combined.scatter / np.outer(sds, sds))[0] < _MIN_EIGENVALUE
    if df <= size - 1 or not combined.count or (is_singular and not prior.scatter.any()):
        raise ImproperPosterior(
            f"The rows of x do not span {size} dimensions, so under this prior the covariance has "
            "infinite mass. Give it a proper prior."
        )
    cov_marginal, t_df = InverseWishart(df, combined.scatter), df - size + 1
    mu_marginal = Standard(stats.t, t_df, combined.mean, sds / np.sqrt(combined.count * t_df))

    def name_variables(mu: Any, cov: Any) -> dict[str, Any]:
        return {"cov": cov} if is_mean_known else {"mu": mu, "cov": cov}

    def draw(n: int, rng: np.random.Generator) -> Values:
        factors = cov_marginal.draw_factors(n, rng)
        offsets = np.matvec(factors, rng.standard_normal((n, size))) / np.sqrt(combined.count)
        return name_variables(combined.mean + offsets, factors @ factors.mT)

    log_evidence = None
    if prior.count and prior_df > size - 1 and prior.scatter.any():
        prior_marginal = InverseWishart(prior_df, prior.scatter)
        log_evidence = cov_marginal.log_normalizer - prior_marginal.log_normalizer
        log_evidence -= size / 2 * (data.count * np.log(2 * np.pi))
        log_evidence -= size / 2 * np.log1p(data.count / prior.count)
    observed = data
    if is_mean_known:
        observed = _SufficientStatistics(np.inf, prior.mean, 0 * prior.scatter) + data
    sample_mean = data.mean if data.count else data.mean * np.nan
    predictive_scale = combined.scatter * (1 + 1 / combined.count) / t_df
    family = "Inverse-Wishart" if is_mean_known else "Normal-inverse-Wishart"
    return ClosedForm(
        name_variables(mu_marginal, cov_marginal),
        draw,
        log_evidence=log_evidence,
        explanation=[f"{family}, with {df:.10g} degrees of freedom."],
        parameters={
            "mean": combined.mean,
            "count": combined.count,
            "df": df,
            "scale": combined.scatter,
        },
        mle=name_variables(sample_mean, observed.scatter / (data.count or np.nan)),
        map=name_variables(combined.mean, combined.scatter / (df + size + 1 + (not is_mean_known))),
        update=lambda x: _build_posterior(
            data + _SufficientStatistics.from_data(x), prior, prior_df
        ),
        predictive=lambda: stats.multivariate_t(combined.mean, predictive_scale, t_df),
    )
