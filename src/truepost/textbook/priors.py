"""PyMC priors and likelihoods that several textbook models declare.

They have no code in common with the reference posteriors in `analytic`.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy

from truepost.core.types import Array
from truepost.errors import InputError
from truepost.graph.transforms import (
    NonCenteredTransform,
    SkewedLogit,
    SkewedSimplex,
    WhiteningTransform,
    matvec,
)

# Bounds the memory of each QR factorization.
_BLOCK_ROWS = 16_384
# A column whose orthogonal component is a smaller fraction of its norm is collinear.
_RANK_TOLERANCE = 1e-9
# Warm-up may not recover from a start whose residual norm is this many times the mode's.
_MAX_RESIDUAL_RATIO = 1e3
# Below this concentration, an outcome's log odds are skewed enough to slow NUTS.
_SKEWED_CONCENTRATION = 10
# Below this concentration on failure, 1 - p often underflows.
_MIN_CONCENTRATION = 0.01
# Overdispersed relative to the posterior of unconstrained parameters, which have unit scale.
_INITIAL_SD = 3


def declare_unconstrained(size: int) -> Any:
    """Declare a vector with a flat density, for a model that applies its own transform.

    It is a normal whose density is cancelled, since samplers such as SMC start from prior draws.
    """
    z = pm.Normal("coordinates", 0, _INITIAL_SD, shape=size)
    pm.Potential("flat_prior", -pm.logp(pm.Normal.dist(0, _INITIAL_SD), z).sum())
    return z


def declare_variance(name: str, df: float, noise_var: Any) -> Any:
    """Declare InverseGamma(df / 2, df * noise_var / 2), or its limit 1 / variance at df = 0."""
    if df:
        return pm.InverseGamma(name, df / 2, df * noise_var / 2)
    return declare_sd(name, df, noise_var, power=1)


def declare_sd(name: str, df: float, noise_var: Any, power: int = 2, **dims: Any) -> Any:
    """Declare x such that x ** power has the prior of `declare_variance`."""

    def logp(value: Any, shape: Any, scale: Any) -> Any:
        constant = np.log(power) + shape * pt.log(scale) - pt.gammaln(shape) if df else 0
        return constant - (power * shape + 1) * pt.log(value) - scale / value**power

    def random(shape: Array, scale: Array, rng: np.random.Generator, size: Any) -> Array:
        return (scale / rng.gamma(shape + 0 * scale, size=size)) ** (1 / power)

    initial_value = np.where(np.asarray(noise_var) > 0, noise_var, 1.0) ** (1 / power)
    return pm.CustomDist(
        name,
        df / 2,
        df * np.asarray(noise_var) / 2,
        logp=logp,
        random=random if df else None,
        support_point=lambda rv, size, *parameters: pt.as_tensor(initial_value),
        default_transform=pm.distributions.transforms.log,
        **dims,
    )


def declare_normal(name: str, mean: Any, count: Any, noise_sd: Any, **options: Any) -> Any:
    """Declare N(mean, noise_sd² / count), or a flat prior if count is 0.

    Either has an sd as its last parameter, which a non-centered transform requires.
    """
    if np.all(count):
        return pm.Normal(name, mean, noise_sd / np.sqrt(count), **options)
    return pm.CustomDist(
        name,
        mean,
        noise_sd,
        logp=lambda value, mean, sd: pt.zeros_like(value),
        support_point=lambda rv, size, *parameters: pt.as_tensor(mean),
        **options,
    )


class LinearLikelihood:
    """The likelihood y ~ N(design @ coefficients, noise_sd²), through sufficient statistics.

    Attributes:
        qr_factor: The square triangular R with |y - design @ b| = |R @ (b, -1)| for every b.
    """

    def __init__(self, design: Array, y: Array) -> None:
        self.row_count, self.qr_factor = len(y), np.zeros((design.shape[1] + 1,) * 2)
        for start in range(0, len(y), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            block = np.column_stack([design[rows], y[rows]])
            self.qr_factor = np.linalg.qr(np.vstack([block, self.qr_factor]), mode="r")

    @property
    def has_full_rank(self) -> bool:
        design = self.qr_factor[:-1, :-1]
        return all(np.abs(np.diag(design)) > _RANK_TOLERANCE * np.linalg.norm(design, axis=0))

    def declare_observed(self, name: str, coefficients: Any, noise_sd: Any) -> None:
        design = pm.Data(f"{name}_design", self.qr_factor[:, :-1])
        rotated = pm.Data(f"{name}_rotated", self.qr_factor[:, -1])
        pm.Normal(name, matvec(design, coefficients), noise_sd, observed=rotated)
        # The QR rotation maps each remaining row to 0 ~ N(0, noise_sd²).
        zero_rows = pm.Data(f"{name}_zero_rows", float(self.row_count - len(self.qr_factor)))
        pm.Potential(f"{name}_normalizer", -zero_rows * pt.log(np.sqrt(2 * np.pi) * noise_sd))

    def build_whitening(self, mean: Array, count: Array) -> WhiteningTransform:
        """Whiten the coefficients under `declare_normal`, by regularized least squares."""
        weights = np.sqrt(count)
        stack = np.vstack([self.qr_factor, np.column_stack([np.diag(weights), weights * mean])])
        cholesky, target = np.hsplit(np.linalg.qr(stack, mode="r")[:-1], [-1])
        basis = scipy.linalg.solve_triangular(cholesky, np.eye(len(cholesky)))
        scale = np.where(weights > 0, weights, 1.0)
        center = scipy.linalg.solve_triangular(cholesky, target[:, 0])
        return WhiteningTransform(center, scale[:, None] * basis, cholesky / scale)

    def choose_initval(self, prior_mean: Array, mode: Array) -> Array | None:
        """Return None unless `prior_mean` is a bad start: PyMC cannot copy a model with one."""
        at_mean, at_mode = (
            np.linalg.norm(self.qr_factor @ np.append(x, -1)) for x in (prior_mean, mode)
        )
        return mode if at_mean > _MAX_RESIDUAL_RATIO * at_mode else None


def build_elementwise_transform(
    whitenings: list[WhiteningTransform], index: int
) -> NonCenteredTransform:
    """Standardize a variable that holds the coefficient at `index` of each regression."""
    center = np.squeeze([whitening.center[index] for whitening in whitenings])
    scale = np.squeeze([np.linalg.norm(whitening.basis[index]) for whitening in whitenings])
    return NonCenteredTransform(center, scale)


def choose_beta_transform(concentration: Array) -> Any:
    """Choose the transform of a probability whose posterior is Beta(*concentration)."""
    if concentration[1] < _MIN_CONCENTRATION:
        raise InputError(
            f"With no failure, b must be at least {_MIN_CONCENTRATION}, got {concentration[1]:g}: "
            "theta is too near 1 for double precision. Raise b, or swap successes with failures."
        )
    is_skewed = concentration.min() < _SKEWED_CONCENTRATION
    return SkewedLogit(concentration) if is_skewed else pm.distributions.transforms.logodds


def choose_dirichlet_transform(concentration: Array) -> Any:
    """Choose the transform of probabilities whose posterior is Dirichlet(concentration)."""
    is_skewed = concentration.min() < _SKEWED_CONCENTRATION
    return SkewedSimplex(concentration) if is_skewed else pm.distributions.transforms.simplex
