"""The elementwise marginals of the Wishart and inverse-Wishart distributions."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import scipy
from numpy.typing import ArrayLike
from scipy import linalg, special

from truepost.core.array_validation import compute_cholesky
from truepost.core.types import Array
from truepost.distributions.base import Marginal, Standard
from truepost.distributions.gamma_mixture import GammaMixture
from truepost.errors import InputError


class _MatrixMarginal(Marginal):
    """A distribution of covariance matrices. Off-diagonal CDFs are tabulated on first use."""

    def __init__(self, df: float, scale: ArrayLike) -> None:
        self.scale = np.atleast_2d(np.asarray(scale, dtype=float))
        self.df, self.size, self.shape = float(df), len(self.scale), self.scale.shape
        self.cholesky_factor = compute_cholesky("The scale matrix", self.scale, self.size)
        if not df > self.size - 1:
            raise InputError(f"df must exceed {self.size - 1}, got {df:g}.")
        self._sd_products = np.outer(*[np.sqrt(np.diag(self.scale))] * 2)

    @abstractmethod
    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """Matrices shaped (n, size, size)."""

    @abstractmethod
    def _build_diagonal(self) -> Standard:
        """The distribution of a diagonal element whose scale is 1."""

    @abstractmethod
    def _build_off_diagonal(self, correlation: float) -> GammaMixture:
        """The distribution of an off-diagonal element, for a scale matrix with unit diagonal."""

    def cdf(self, x: ArrayLike) -> Array:
        return self._map_elements("cdf", x / self._sd_products)

    def quantile(self, q: ArrayLike) -> Array:
        return self._map_elements("quantile", q) * self._sd_products

    def density(self, x: ArrayLike) -> Array:
        return self._map_elements("density", x / self._sd_products) / self._sd_products

    @cached_property
    def _element_marginals(self) -> dict[tuple[int, int], Standard | GammaMixture]:
        correlation = (self.scale / self._sd_products).clip(-1 + 1e-15, 1 - 1e-15)
        return {
            (i, j): self._build_off_diagonal(correlation[i, j]) if i > j else self._build_diagonal()
            for i in range(self.size)
            for j in range(i + 1)
        }

    def _map_elements(self, method: str, x: ArrayLike) -> Array:
        x = np.broadcast_to(x, np.broadcast_shapes(np.shape(x), self.shape))
        result = np.empty(x.shape)
        for i, j in np.ndindex(self.shape):
            marginal = self._element_marginals[max(i, j), min(i, j)]
            result[..., i, j] = getattr(marginal, method)(x[..., i, j])
        return result

    def _draw_bartlett_factors(self, n: int, rng: np.random.Generator) -> Array:
        """Bartlett factors T, shaped (n, size, size), where T @ T.T ~ Wishart(df, I)."""
        factors = np.tril(rng.standard_normal((n, *self.shape)), -1)
        diagonal = np.arange(self.size)
        factors[:, diagonal, diagonal] = np.sqrt(rng.chisquare(self.df - diagonal, (n, self.size)))
        return factors

    def _compute_log_constants(self) -> tuple[float, float]:
        log_gamma = special.multigammaln(self.df / 2, self.size)
        constant = self.df * self.size / 2 * np.log(2) + log_gamma
        return constant, self.df * np.log(np.diag(self.cholesky_factor)).sum()


class Wishart(_MatrixMarginal):
    """The distribution of a sum of `df` outer products of N(0, scale) vectors."""

    @property
    def log_normalizer(self) -> float:
        constant, log_det = self._compute_log_constants()
        return float(constant + log_det)

    def log_joint_density(self, matrices: Array) -> Array:
        precision = linalg.cho_solve((self.cholesky_factor, True), np.eye(self.size))
        trace = np.sum(precision * matrices, (-2, -1))
        power = (self.df - self.size - 1) * np.linalg.slogdet(matrices)[1]
        return (power - trace) / 2 - self.log_normalizer

    def mean(self) -> Array:
        return self.df * self.scale

    def sd(self) -> Array:
        return np.sqrt(self.df) * np.hypot(self.scale, self._sd_products)

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        factors = self.cholesky_factor @ self._draw_bartlett_factors(n, rng)
        return factors @ factors.mT

    def _build_diagonal(self) -> Standard:
        return Standard(scipy.stats.chi2, self.df)

    def _build_off_diagonal(self, correlation: float) -> GammaMixture:
        # The element is (1 + ρ) Y - (1 - ρ) G, for independent Y and G ~ Gamma(df / 2).
        up, down, shape = 1 + correlation, 1 - correlation, self.df / 2
        return GammaMixture(
            shape,
            other_cdf=lambda y: special.gammainc(shape, y.clip(0)),
            other_quantile=lambda q: special.gammaincinv(shape, q),
            combine=lambda y, g: up * y - down * g,
            solve_other=lambda x, g: (x + down * g) / up,
            solve_gamma=lambda x, y: (up * y - x) / down,
        )


class InverseWishart(_MatrixMarginal):
    """The distribution of a matrix whose inverse is Wishart(df, inverse of scale)."""

    @property
    def log_normalizer(self) -> float:
        constant, log_det = self._compute_log_constants()
        return float(constant - log_det)

    def log_joint_density(self, matrices: Array) -> Array:
        trace = np.sum(np.linalg.inv(matrices) * self.scale, axis=(-2, -1))
        power = (self.df + self.size + 1) * np.linalg.slogdet(matrices)[1]
        return -(power + trace) / 2 - self.log_normalizer

    def mean(self) -> Array:
        excess_df = self.df - self.size
        return self.scale / (excess_df - 1) if excess_df > 1 else self._get_divergent_mean()

    def sd(self) -> Array:
        excess_df = self.df - self.size
        if excess_df <= 3:
            return np.full(self.shape, np.inf if excess_df > 1 else np.nan)
        squares = (excess_df + 1) * (self.scale / self._sd_products) ** 2 + excess_df - 1
        relative_sds = np.sqrt(squares / (excess_df * (excess_df - 3)))
        return self._sd_products * relative_sds / (excess_df - 1)

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        factors = self.draw_factors(n, rng)
        return factors @ factors.mT

    def draw_factors(self, n: int, rng: np.random.Generator) -> Array:
        """Matrices R, where R @ R.T follows this distribution."""
        return self.cholesky_factor @ np.linalg.inv(self._draw_bartlett_factors(n, rng).mT)

    def _get_divergent_mean(self) -> Array:
        return np.where(np.eye(self.size, dtype=bool), np.inf, np.nan)

    def _build_diagonal(self) -> Standard:
        return Standard(scipy.stats.invgamma, (self.df - self.size + 1) / 2, scale=0.5)

    def _build_off_diagonal(self, correlation: float) -> GammaMixture:
        # The element is a variance, 1 / 2G, times a regression slope, ρ + width Y. The two are
        # independent, and Y is Student-t.
        df = self.df - self.size + 2
        width = np.sqrt((1 - correlation**2) / df)
        return GammaMixture(
            (df - 1) / 2,
            other_cdf=lambda y: special.stdtr(df, y),
            other_quantile=lambda q: special.stdtrit(df, q),
            combine=lambda y, g: (correlation + width * y) / (2 * g),
            solve_other=lambda x, g: (2 * g * x - correlation) / width,
            solve_gamma=lambda x, y: (correlation + width * y) / (2 * x),
        )
