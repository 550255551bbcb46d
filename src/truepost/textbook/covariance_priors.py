"""PyMC priors, likelihood and transforms for a latent covariance matrix.

The sampler works on the Cholesky factor, and every density accesses the matrix through that
factor. PyTensor then cancels the factorization, which would be slow to compile.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy

from truepost.core.types import Array
from truepost.graph.transforms import SupportPreservingTransform, matvec


def declare_inverse_wishart(
    name: str, df: float, scale: Array, transform: CholeskyTransform, **dims: Any
) -> Any:
    order, cholesky = len(scale), np.linalg.cholesky(scale)
    constant = df / 2 * np.linalg.slogdet(scale / 2)[1] - scipy.special.multigammaln(df / 2, order)

    def random(scale: Array, rng: np.random.Generator, size: Any) -> Array:
        draws = scipy.stats.invwishart.rvs(df, np.squeeze(scale), size or 1, rng)
        return np.reshape(draws, (*(size or ()), *cholesky.shape))

    return pm.CustomDist(
        name,
        scale,
        logp=lambda value, scale: constant + _compute_log_kernel(value, df + order + 1, cholesky),
        random=random,
        support_point=lambda rv, size, scale: pt.as_tensor(transform.initial_value),
        signature="(n,n)->(n,n)",
        default_transform=transform,
        **dims,
    )


def declare_normal(
    name: str, mean: Array, cov: Any, count: float, transform: NonCenteredMvNormal, **dims: Any
) -> Any:
    """Declare N(mean, cov / count)."""
    constant = len(mean) / 2 * np.log(count / (2 * np.pi))

    def logp(value: Any, mean: Any, cov: Any) -> Any:
        return constant + _compute_log_kernel(cov, 1, np.sqrt(count) * (value - mean)[..., None])

    def random(mean: Array, cov: Array, rng: np.random.Generator, size: Any) -> Array:
        noise = rng.standard_normal((*(size or ()), len(transform.center)))
        return mean + np.matvec(np.linalg.cholesky(cov / count), noise)

    return pm.CustomDist(
        name,
        mean,
        cov,
        logp=logp,
        random=random,
        support_point=lambda rv, size, mean, cov: pt.as_tensor(transform.center),
        signature="(n),(n,n)->(n)",
        default_transform=transform,
        **dims,
    )


def declare_likelihood(name: str, n: int, mean: Array, cholesky: Array, mu: Any, cov: Any) -> None:
    """Observe n rows ~ N(mu, cov), given their mean and a Cholesky factor of their scatter."""
    rows = pm.Data(f"{name}_rows", float(n))
    between = pt.sqrt(rows) * (pm.Data(f"{name}_mean", mean) - mu)
    within = _compute_log_kernel(cov, rows, pm.Data(f"{name}_cholesky", cholesky))
    pm.Potential(name, within + _compute_log_kernel(cov, 0, between[:, None]))


class CholeskyTransform(SupportPreservingTransform):
    """cov = (L T)(L T)ᵀ, for a lower triangular T built from z. z = 0 gives `center` = L Lᵀ.

    T is exp(z) on its diagonal, and each entry below is scaled by the diagonal entries of its row
    and column. Under an inverse-Wishart with `df`, the elements of z are then nearly independent.
    """

    ndim_supp = 2

    def __init__(self, center: Array, df: float) -> None:
        self.cholesky, self.size = np.linalg.cholesky(center), len(center)
        self.rows, self.columns = np.tril_indices(self.size, -1)
        self.scales = np.repeat([(2 * df) ** -0.5, df**-0.5], [self.size, len(self.rows)])
        self.initial_value = self.cholesky @ self.cholesky.T

    def forward(self, value: Any, *inputs: Any) -> Any:
        triangular = np.linalg.inv(self.cholesky) @ pt.linalg.cholesky(value)
        diagonal = _get_diagonal(triangular)
        normalized = triangular / diagonal[..., None] / diagonal[..., None, :]
        below = normalized[..., self.rows, self.columns]
        return pt.concatenate([pt.log(diagonal), below], axis=-1) / self.scales

    def backward(self, value: Any, *inputs: Any) -> Any:
        indices = np.diag(np.arange(self.size))
        indices[self.rows, self.columns] = self.size + np.arange(len(self.rows))
        entries, eye = (value * self.scales)[..., indices], np.eye(self.size)
        diagonal = pt.exp(_get_diagonal(entries))
        below = np.tri(self.size, k=-1) * entries * diagonal[..., None]
        factor = self.cholesky @ ((eye + below) * diagonal[..., None, :])
        factor.tag.lower_triangular = True
        return factor @ factor.mT

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        gradient = np.pad(2 * self.size - np.arange(self.size), (0, len(self.rows))) * self.scales
        constant = np.sum(np.log(2) + (self.size + 1) * np.log(np.diag(self.cholesky)))
        return (gradient * value).sum(-1) + constant + np.log(self.scales).sum()


class NonCenteredMvNormal(SupportPreservingTransform):
    """x = center + cholesky(cov) @ z / √count, where cov is the last parameter of x's prior."""

    ndim_supp = 1

    def __init__(self, center: Array, count: float) -> None:
        self.center, self.scale = center, count**-0.5

    def forward(self, value: Any, *inputs: Any) -> Any:
        cholesky = self.scale * pt.linalg.cholesky(inputs[-1])
        return pt.linalg.solve_triangular(cholesky, value - self.center, lower=True, b_ndim=1)

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.center + self.scale * matvec(pt.linalg.cholesky(inputs[-1]), value)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.log(self.scale * _get_diagonal(pt.linalg.cholesky(inputs[-1]))).sum(-1)


def _compute_log_kernel(cov: Any, count: Any, columns: Any) -> Any:
    """Compute -(count log|cov| + the sum of vᵀ cov⁻¹ v over the columns v) / 2."""
    cholesky = pt.linalg.cholesky(cov)
    inverse = pt.linalg.solve_triangular(cholesky, pt.eye(cholesky.shape[-1]), lower=True)
    half_log_det = pt.log(_get_diagonal(cholesky)).sum(-1)
    return -count * half_log_det - ((inverse @ columns) ** 2).sum((-2, -1)) / 2


def _get_diagonal(matrix: Any) -> Any:
    return (matrix * pt.eye(matrix.shape[-1])).sum(-1)
