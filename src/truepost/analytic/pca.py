"""Probabilistic PCA: h ~ N(0, I) and x ~ N(mean + loadings @ h, noise_var I)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, stats

from truepost.analytic.closed_form import ClosedForm
from truepost.core.array_validation import validate_array, validate_positive, validate_vector
from truepost.core.types import Array, Values
from truepost.distributions.base import Standard
from truepost.errors import InputError


@dataclass(frozen=True)
class PcaFit:
    """The maximum-likelihood fit. Any rotation of the loadings' columns fits as well."""

    mean: Array
    loadings: Array
    noise_var: float
    log_likelihood: float


def pca_fit(x: ArrayLike, factors: int = 1, mean: ArrayLike | None = None) -> PcaFit:
    """Tipping and Bishop's (1999) closed form, for x shaped (n, d). `mean=None` is estimated."""
    x = np.atleast_2d(validate_array("x", x, ndim=2))
    n, size = x.shape
    if not (0 < factors < size and n):
        raise InputError(f"{n} rows of {size} columns cannot be fitted with {factors} factors.")
    center = x.mean(axis=0) if mean is None else validate_vector("mean", mean, size)
    _, singular_values, directions = np.linalg.svd(np.linalg.qr(x - center, mode="r"))
    variances = np.pad(singular_values**2 / n, (0, size - len(singular_values)))
    noise_var = variances[factors:].mean()
    loadings = directions[:factors].T * np.sqrt((variances[:factors] - noise_var).clip(0))
    loadings *= np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(factors)])
    with np.errstate(divide="ignore"):
        log_det = np.log(variances[:factors]).sum() + (size - factors) * np.log(noise_var)
    log_likelihood = -n / 2 * (size * (np.log(2 * np.pi) + 1) + log_det)
    return PcaFit(center, loadings, float(noise_var), float(log_likelihood))


def pca_latent(
    x: ArrayLike, loadings: ArrayLike, noise_var: float, mean: ArrayLike = 0
) -> ClosedForm:
    """`h`, shaped (rows, factors): each row is N(M⁻¹Aᵀx, r M⁻¹), where M = AᵀA + r I.

    `update(x)` adds rows, and `predictive()` is the distribution of a new one.
    """
    a = np.atleast_1d(validate_array("loadings", loadings, ndim=2))
    a = a.reshape(len(a), -1)
    size, factors = a.shape
    r = float(validate_positive("noise_var", noise_var))
    x = np.atleast_2d(validate_array("x", x, ndim=2))
    if x.shape[1] != size:
        raise InputError(f"x has {x.shape[1]} columns, but the loadings have {size} rows.")
    center = validate_vector("mean", mean, size)
    centered = x - center

    q, r_factor = np.linalg.qr(np.vstack([a, np.sqrt(r) * np.eye(factors)]))
    inverse = linalg.solve_triangular(r_factor, np.eye(factors))
    h, cov_factor = centered @ q[:size] @ inverse.T, np.sqrt(r) * inverse
    deviance = np.sum((centered - h @ a.T) ** 2) / r + np.sum(h**2)
    log_det = size * np.log(2 * np.pi * r) - 2 * np.log(np.abs(np.diag(cov_factor))).sum()

    def draw(n: int, rng: np.random.Generator) -> Values:
        return {"h": h + rng.standard_normal((n, *h.shape)) @ cov_factor.T}

    has_full_rank = np.linalg.matrix_rank(a) == factors
    return ClosedForm(
        {"h": Standard(stats.norm, h, np.linalg.norm(cov_factor, axis=1))},
        draw,
        log_evidence=float(-(len(x) * log_det + deviance) / 2),
        explanation=["Each row's h is N(M⁻¹Aᵀx, r M⁻¹), where M = AᵀA + r I."],
        parameters={"mean": h, "cov": cov_factor @ cov_factor.T},
        mle={"h": centered @ np.linalg.pinv(a).T if has_full_rank else h * np.nan},
        map={"h": h},
        update=lambda rows: pca_latent(np.vstack([x, validate_array("x", rows)]), a, r, center),
        predictive=lambda: stats.multivariate_normal(center, a @ a.T + r * np.eye(size)),
    )
