"""The Gaussian linear model y ~ N(X beta, noise_var), and the Gaussian as its simplest case."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, special, stats

from truepost.analytic.closed_form import ClosedForm
from truepost.analytic.least_squares import LeastSquares
from truepost.core.array_validation import (
    broadcast_to_size,
    compute_cholesky,
    validate_array,
    validate_positive,
    validate_vector,
)
from truepost.core.types import Array, Values
from truepost.distributions.base import Standard
from truepost.distributions.generalized_gamma import SquareRoot
from truepost.errors import ImproperPosterior, InputError, NoExactPosterior

# A smaller rounding error is reported as 0.
_MIN_REPORTED_ERROR = 1e-8


def linear_model(
    design: ArrayLike,
    y: ArrayLike,
    *,
    noise_var: float,
    prior_mean: ArrayLike = 0,
    prior_var: ArrayLike = np.inf,
) -> ClosedForm:
    """`beta` ~ N(prior_mean, prior_var), with a known noise variance.

    `prior_var` is a number, a vector or a covariance matrix; inf is a flat prior. A design with
    one axis gives a scalar `beta`. `update(design, y)` takes more rows, and `predictive(design)`
    gives the posterior predictive of y at each new row.
    """
    shape = np.shape(design)[1:]
    data = _compute_statistics(design, y, shape)
    variance = float(validate_positive("noise_var", noise_var))
    size = len(data.r_factor)
    if np.ndim(prior_var) == 2:
        factor = compute_cholesky("prior_var", prior_var, size)
        rows = linalg.solve_triangular(factor, np.eye(size), lower=True)
    else:
        is_flat = np.equal(prior_var, np.inf)
        finite_variances = validate_positive("prior_var", np.where(is_flat, 1, prior_var), ndim=1)
        rows = np.diag(broadcast_to_size("prior_var", ~is_flat / np.sqrt(finite_variances), size))
    prior = _Prior.from_rows(np.sqrt(variance) * rows, prior_mean, shape)
    return _build_known_noise(data, prior, variance)


def linear_model_unknown_noise(
    design: ArrayLike,
    y: ArrayLike,
    *,
    prior_mean: ArrayLike = 0,
    prior_count: ArrayLike = 0,
    prior_df: float = 0,
    prior_noise_var: float = 0,
) -> ClosedForm:
    """The normal-inverse-gamma posterior of `beta`, `noise_var` and its square root `sigma`.

        noise_var ~ InverseGamma(prior_df / 2, prior_df * prior_noise_var / 2)
        beta ~ N(prior_mean, noise_var / prior_count)

    `prior_count` is a number, a vector or a matrix to invert; 0 is a flat prior. The defaults
    are the limit p(beta, noise_var) ∝ 1 / noise_var. The MAP is the mode in beta and noise_var.
    `update` and `predictive` are as for `linear_model`.
    """
    shape = np.shape(design)[1:]
    data = _compute_statistics(design, y, shape)
    if np.ndim(prior_count) == 2:
        rows = compute_cholesky("prior_count", prior_count, len(data.r_factor)).T
    else:
        counts = validate_vector("prior_count", prior_count, len(data.r_factor), minimum=0)
        rows = np.diag(np.sqrt(counts))
    df = float(validate_array("prior_df", prior_df, 0, ndim=0))
    squares = df * float(validate_array("prior_noise_var", prior_noise_var, 0, ndim=0))
    return _build_unknown_noise(data, _Prior.from_rows(rows, prior_mean, shape), df, squares)


def gaussian_mean(
    x: ArrayLike, *, noise_var: float, prior_mean: float = 0, prior_var: float = np.inf
) -> ClosedForm:
    """`theta` ~ N(prior_mean, prior_var), given x ~ N(theta, noise_var). Precisions add."""
    prior = {"noise_var": noise_var, "prior_mean": prior_mean, "prior_var": prior_var}
    return _drop_design(linear_model(*_add_constant_design(x), **prior).select(theta="beta"))


def normal_inverse_gamma(
    x: ArrayLike,
    *,
    prior_mean: float = 0,
    prior_count: float = 0,
    prior_df: float = 0,
    prior_noise_var: float = 0,
) -> ClosedForm:
    """`mu`, `sigma` and `noise_var` of a Gaussian, under `linear_model_unknown_noise`'s prior."""
    posterior = linear_model_unknown_noise(
        *_add_constant_design(x),
        prior_mean=prior_mean,
        prior_count=prior_count,
        prior_df=prior_df,
        prior_noise_var=prior_noise_var,
    )
    return _drop_design(posterior.select(mu="beta", sigma="sigma", noise_var="noise_var"))


@dataclass(frozen=True)
class _Prior:
    """A Gaussian prior as further rows of the design: triangular, with 0 where it is flat."""

    rows: Array
    mean: Array
    shape: tuple[int, ...]

    @classmethod
    def from_rows(cls, rows: Array, mean: ArrayLike, shape: tuple[int, ...]) -> _Prior:
        return cls(rows, validate_vector("prior_mean", mean, len(rows)), shape)

    @property
    def flat_count(self) -> int:
        return int(np.sum(np.diag(self.rows) == 0))

    @property
    def log_det(self) -> float:
        return float(np.log(np.diag(self.rows)).sum())

    def augment_data(self, data: LeastSquares) -> LeastSquares:
        fit = data.append_penalty(self.rows, self.rows @ self.mean)
        if fit.is_determined:
            return fit
        if self.flat_count:
            raise ImproperPosterior(
                "The prior is flat, and the data do not determine every coefficient: there are "
                "too few rows, or the columns are collinear."
            )
        raise NoExactPosterior(
            "The columns of the design are collinear to within rounding. Centre and scale them."
        )


def _build_known_noise(data: LeastSquares, prior: _Prior, variance: float) -> ClosedForm:
    fit = prior.augment_data(data)
    mean, cov_factor = fit.solution.reshape(prior.shape), np.sqrt(variance) * fit.inverse_factor
    sd = np.linalg.norm(cov_factor, axis=1).reshape(prior.shape)
    cov = (cov_factor @ cov_factor.T).reshape(2 * prior.shape)

    def draw(n: int, rng: np.random.Generator) -> Values:
        offsets = rng.standard_normal((n, len(cov_factor))) @ cov_factor.T
        return {"beta": mean + offsets.reshape(n, *prior.shape)}

    log_evidence = None
    if not prior.flat_count:
        deviance = data.n * np.log(2 * np.pi * variance) + fit.rss / variance
        log_evidence = float(prior.log_det - fit.log_det - deviance / 2)
    return ClosedForm(
        {"beta": Standard(stats.norm, mean, sd)},
        draw,
        log_evidence=log_evidence,
        error=_get_rounding_error(fit),
        explanation=["Gaussian: the precisions of the prior and of the data add."],
        parameters={"mean": mean[()], "cov": cov[()]},
        mle={"beta": data.solution.reshape(prior.shape)},
        map={"beta": mean},
        update=lambda design, y: _build_known_noise(
            data + _compute_statistics(design, y, prior.shape), prior, variance
        ),
        predictive=_build_predictive(stats.norm, fit, prior.shape, variance),
    )


def _build_unknown_noise(
    data: LeastSquares, prior: _Prior, prior_df: float, prior_squares: float
) -> ClosedForm:
    fit = prior.augment_data(data)
    df, squares = prior_df + data.n - prior.flat_count, prior_squares + fit.rss
    if df <= 0 or (prior_squares == 0 and fit.is_exact):
        raise ImproperPosterior(
            "The data leave no residual, so under this prior the noise variance has infinite "
            "mass. Give it a proper prior, with prior_df and prior_noise_var."
        )
    mean, cov_factor = fit.solution.reshape(prior.shape), fit.inverse_factor
    scale = np.sqrt(squares / df) * np.linalg.norm(cov_factor, axis=1).reshape(prior.shape)

    def draw(n: int, rng: np.random.Generator) -> Values:
        variance = squares / rng.chisquare(df, n)
        offsets = rng.standard_normal((n, len(cov_factor))) @ cov_factor.T
        offsets *= np.sqrt(variance)[:, None]
        return _name_variables(mean + offsets.reshape(n, *prior.shape), variance)

    log_evidence = None
    if prior_squares and not prior.flat_count:
        log_evidence = float(
            (prior.log_det - fit.log_det - data.n / 2 * np.log(np.pi))
            + (special.gammaln(df / 2) - df / 2 * np.log(squares))
            - (special.gammaln(prior_df / 2) - prior_df / 2 * np.log(prior_squares))
        )
    mle_noise_var = data.rss / data.n if data.is_determined else np.nan
    return ClosedForm(
        {
            "beta": Standard(stats.t, df, mean, scale),
            "sigma": SquareRoot(df / 2, squares / 2),
            "noise_var": Standard(stats.invgamma, df / 2, scale=squares / 2),
        },
        draw,
        log_evidence=log_evidence,
        error=_get_rounding_error(fit),
        explanation=[f"Normal-inverse-gamma, with {df:.10g} degrees of freedom."],
        parameters={"mean": mean[()], "scale": scale[()], "df": df, "noise_var": squares / df},
        mle=_name_variables(data.solution.reshape(prior.shape), mle_noise_var),
        map=_name_variables(mean, squares / (df + len(cov_factor) + 2)),
        update=lambda design, y: _build_unknown_noise(
            data + _compute_statistics(design, y, prior.shape), prior, prior_df, prior_squares
        ),
        predictive=_build_predictive(partial(stats.t, df), fit, prior.shape, squares / df),
    )


def _name_variables(beta: Array, variance: Any) -> Values:
    return {"beta": beta, "sigma": np.sqrt(variance), "noise_var": variance}


def _get_rounding_error(fit: LeastSquares) -> float:
    return fit.rounding_error if fit.rounding_error > _MIN_REPORTED_ERROR else 0.0


def _build_predictive(
    family: Callable[..., Any], fit: LeastSquares, shape: tuple[int, ...], variance: float
) -> Callable[[ArrayLike], Any]:
    def predictive(design: ArrayLike) -> Any:
        rows = validate_array("design", design)
        rows = rows if shape else rows[..., None]
        if rows.shape[-1:] != fit.solution.shape:
            raise InputError(f"The design has shape {rows.shape}, not {len(fit.r_factor)} columns.")
        leverage = np.sum((rows @ fit.inverse_factor) ** 2, axis=-1)
        return family(rows @ fit.solution, np.sqrt(variance * (1 + leverage)))

    return predictive


def _compute_statistics(design: ArrayLike, y: ArrayLike, shape: tuple[int, ...]) -> LeastSquares:
    design, y = validate_array("design", design, ndim=2), validate_array("y", y, ndim=1)
    if design.shape != (*y.shape, *shape) or shape == (0,):
        raise InputError(f"The design has shape {design.shape}, but y has {y.shape}.")
    return LeastSquares.fit_rows(design.reshape(y.size, *(shape or (1,))), y.reshape(-1))


def _add_constant_design(x: ArrayLike) -> tuple[Array, Array]:
    x = np.atleast_1d(validate_array("x", x, ndim=1))
    return np.broadcast_to(1.0, len(x)), x


def _drop_design(posterior: ClosedForm) -> ClosedForm:
    """A regression on a constant, whose `update(x)` and `predictive()` need no design."""
    return replace(
        posterior,
        update=lambda x: _drop_design(posterior.update(*_add_constant_design(x))),
        predictive=lambda: posterior.predictive(1.0),
    )
