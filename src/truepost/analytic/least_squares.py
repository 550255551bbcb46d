"""The sufficient statistics of a regression, by blocked QR, which keeps the condition number."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from truepost.core.types import Array

# A block of this many rows stays in the processor's cache.
_BLOCK_SIZE = 8192
_EPSILON = np.finfo(float).eps
# With a larger relative rounding error in the solution, the columns count as collinear.
_MAX_ROUNDING_ERROR = 0.01


@dataclass(frozen=True)
class LeastSquares:
    """Sufficient statistics: |y - X b|² = |r_factor @ (b - origin) - offset|² + rss, for any b.

    `r_factor` is that of the QR decomposition of X. `origin` is an initial estimate whose fit is
    subtracted from y first, so that a small residual keeps its precision. `rss` is the residual
    sum of squares.
    """

    n: int
    r_factor: Array
    origin: Array
    offset: Array
    rss: float

    @classmethod
    def fit_rows(cls, design: Array, y: Array) -> Self:
        n, size = design.shape
        stride = max(1, n // (256 + 4 * size))
        norms = _compute_column_norms(design[::stride])
        origin = np.linalg.lstsq(design[::stride] / norms, y[::stride], rcond=1e-7)[0] / norms
        fit = cls(n, np.zeros((size, size)), origin, np.zeros(size), 0.0)
        for start in range(0, n, _BLOCK_SIZE):
            rows = design[start : start + _BLOCK_SIZE]
            fit = fit._update_qr(rows, y[start : start + _BLOCK_SIZE] - rows @ origin)
        return fit

    def append_penalty(self, rows: Array, targets: Array) -> Self:
        """With terms |rows @ b - targets|² that are not data, such as a Gaussian prior."""
        return self._update_qr(rows, targets - rows @ self.origin)

    def __add__(self, other: Self) -> Self:
        """The statistics of both sets of data."""
        if other.n > self.n:
            return other + self
        residuals = other.offset + other.r_factor @ (other.origin - self.origin)
        combined = self._update_qr(other.r_factor, residuals)
        return replace(combined, n=self.n + other.n, rss=combined.rss + other.rss)

    @cached_property
    def rounding_error(self) -> float:
        """The relative error that rounding leaves in the least determined direction."""
        singular = np.linalg.svd(
            self.r_factor / _compute_column_norms(self.r_factor), compute_uv=False
        )
        return float(_EPSILON * singular[0] / singular[-1]) if singular[-1] > 1e-100 else np.inf

    @property
    def is_determined(self) -> bool:
        """Whether the columns are independent, by more than rounding."""
        return self.rounding_error < _MAX_ROUNDING_ERROR

    @property
    def is_exact(self) -> bool:
        """Whether the residual is zero to within rounding error."""
        signal = np.linalg.norm(self.r_factor, axis=0) @ np.abs(self.solution)
        return bool(np.sqrt(self.rss) <= 4 * _EPSILON * signal)

    @cached_property
    def solution(self) -> Array:
        """The least-squares b, or nan if it is not unique."""
        if not self.is_determined:
            return np.full(len(self.r_factor), np.nan)
        return self.origin + scipy.linalg.solve_triangular(self.r_factor, self.offset)

    @cached_property
    def inverse_factor(self) -> Array:
        """S, where S @ S.T is the inverse of X.T @ X."""
        return scipy.linalg.solve_triangular(self.r_factor, np.eye(len(self.r_factor)))

    @property
    def log_det(self) -> float:
        """Half the log determinant of X.T @ X."""
        return float(np.log(np.abs(np.diag(self.r_factor))).sum())

    def _update_qr(self, rows: Array, residuals: Array) -> Self:
        size = len(self.r_factor)
        stack = np.empty((len(rows) + size + 1, size + 1), order="F")
        # Householder's method is most accurate with the larger rows first.
        is_new_larger = np.abs(rows[:size]).max(initial=0) > np.abs(self.r_factor).max()
        new, old = (0, len(rows)) if is_new_larger else (size, 0)
        stack[new : new + len(rows), :size], stack[new : new + len(rows), size] = rows, residuals
        stack[old : old + size, :size], stack[old : old + size, size] = self.r_factor, self.offset
        stack[-1] = 0
        augmented = np.triu(scipy.linalg.lapack.dgeqrf(stack, overwrite_a=True)[0][: size + 1])
        residual_squares = self.rss + float(augmented[size, size]) ** 2
        upper, offset = augmented[:size, :size], augmented[:size, size]
        return replace(self, r_factor=upper, offset=offset, rss=residual_squares)


def _compute_column_norms(matrix: Array) -> Array:
    norms = np.hypot.reduce(matrix, axis=0, initial=0.0)
    return np.where(norms > 0, norms, 1.0)
