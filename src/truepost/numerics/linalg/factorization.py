"""Batches of least-squares problems that share one pattern, and the contract of their QR factors.

Arrays hold the problems on their last axis.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import scipy

from truepost.core.types import Array

# A pivot below this fraction of its column's norm is rounding error.
PIVOT_TOLERANCE = 1e-13


@dataclass(frozen=True)
class MatrixTerms:
    """The matrix [A, c] of |A x + c|², whose last column has the index `size`.

    Term i adds `weight[i] * values[value_index[i]]` to the entry at `row[i]`, `column[i]`. Only
    `values`, shaped (value_count, n), differs between the problems.
    """

    row: Array
    column: Array
    weight: Array
    value_index: Array
    size: int
    value_count: int

    @property
    def row_count(self) -> int:
        return int(self.row.max(initial=-1)) + 1

    def select(self, index: Array) -> MatrixTerms:
        names = ("row", "column", "weight", "value_index")
        return replace(self, **{name: getattr(self, name)[index] for name in names})

    def append(self, row: Array, column: Array, weight: Array, value_index: Array) -> MatrixTerms:
        """With more terms, in rows that are numbered from the end of this matrix."""
        return replace(
            self,
            row=np.append(self.row, row + self.row_count),
            column=np.append(self.column, column),
            weight=np.append(self.weight, weight),
            value_index=np.append(self.value_index, value_index),
        )

    @cached_property
    def pivot_thresholds(self) -> Any:
        """The sparse map from the values' magnitudes to the smallest valid pivot of each column."""
        norms = np.abs(self.weight) * np.bincount(self.column)[self.column] ** -0.5
        return scipy.sparse.csr_array(
            (PIVOT_TOLERANCE * norms, (self.column, self.value_index)),
            (self.size + 1, self.value_count),
        )[:-1]


@dataclass(frozen=True)
class QuadraticTerms:
    """The sum of `weight * values[value_index] * x[first] * x[second]`, where `x[size]` is 1."""

    first: Array
    second: Array
    weight: Array
    value_index: Array


class Factorization(ABC):
    """The Gaussian distributions with densities proportional to exp(-|A x + c|² / 2).

    Attributes:
        log_det: Half the log determinant of A.T @ A, or nan where A is singular to rounding.
        residual: The minimum of |A x + c|².
        is_singular: Which columns have a zero pivot, shaped (size, n).
        cancellation: The magnitude of the terms that cancelled in `log_det` and `residual`.
    """

    log_det: Array
    residual: Array
    is_singular: Array
    cancellation: Array | float = 0.0

    @abstractmethod
    def solve(self, noise: Array, constant: float = 1.0) -> Array:
        """The x for which R x + constant × (Q.T c) equals `noise`, shaped (size, ..., n)."""

    @abstractmethod
    def whiten(self, x: Array) -> Array:
        """The inverse of `solve`: independent standard normals, if x has these distributions."""

    @cached_property
    def mean(self) -> Array:
        return self.solve(np.zeros(self.is_singular.shape))

    def compute_covariance_factor(self) -> Array:
        """B, shaped (size, size, n), where the covariance is B @ B.T."""
        size, n = self.is_singular.shape
        return self.solve(np.broadcast_to(np.eye(size)[..., None], (size, size, n)), 0.0)

    def compute_sd(self) -> Array:
        return np.linalg.norm(self.compute_covariance_factor(), axis=1)


class Plan(Protocol):
    """How to factorize the matrices of one `MatrixTerms`.

    Attributes:
        memory: The numbers that one factorization stores.
        work: The work of one factorization, in nominal nanoseconds.
    """

    memory: int
    work: int

    def factorize(self, values: Array) -> Factorization: ...
