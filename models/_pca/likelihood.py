"""The likelihood of PCA from sufficient statistics, with the factors and mean marginalized."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from truepost.core.types import Array

from .._batching import map_batches


@dataclass(frozen=True)
class PcaStatistics:
    """The sufficient statistics of the rows, given mu ~ N(prior_mean, cov / prior_count).

    Attributes:
        n: The number of rows.
        axes: The principal axes, as columns, in descending order.
        sds: The square root of the sum of squares along each axis.
        mean, mean_count: Given the rows, mu ~ N(mean, cov / mean_count).
        log_constant: The term of the log likelihood that is free of parameters.
    """

    n: int
    axes: Array
    sds: Array
    mean: Array
    mean_count: float
    log_constant: float

    @classmethod
    def from_data(cls, x: Array, prior_mean: Array, prior_count: float) -> Self:
        """An infinite `prior_count` makes the mean known."""
        n, columns = x.shape
        center = x.mean(axis=0) if n else prior_mean
        prior_weight = 1 / (1 + n / prior_count)
        offset = center - prior_mean
        rows = np.vstack([x - center, np.sqrt(n * prior_weight) * offset])
        _, sds, axes = np.linalg.svd(np.linalg.qr(rows, mode="r"))
        # Signs are arbitrary, and this choice keeps the sign of A stable across data sets.
        axes = axes.T * np.sign(axes[np.arange(columns), np.abs(axes).argmax(axis=1)])
        constant = columns / 2 * (np.log(prior_weight) - n * np.log(2 * np.pi))
        sds = np.pad(sds, (0, columns - len(sds)))
        return cls(n, axes, sds, center - prior_weight * offset, prior_count + n, constant)

    def compute_log_likelihood(self, a: Array, r: Array) -> Array:
        """The loadings `a` are shaped (batch, column, factor), and `r` is shaped (batch,)."""
        return map_batches(self._compute_batch, len(self.sds) ** 2, a, r)

    def _compute_batch(self, a: Array, r: Array) -> Array:
        # Each factor in turn is projected out of the data and of the later factors, as in ridge
        # regression by Gram-Schmidt. It has no cancellation for small r, and cannot raise.
        batch, columns, factors = a.shape
        vectors = np.zeros((factors + columns, columns + factors, batch))
        vectors[:factors, :columns] = a.T
        vectors[:factors, columns:] = np.eye(factors)[..., None] * np.sqrt(r)
        vectors[factors:, :columns] = (self.axes * self.sds).T[..., None]
        log_det = (columns - factors) * np.log(r)
        for j in range(factors):
            squared_norm = (vectors[j] ** 2).sum(axis=0)
            projections = np.einsum("vib,ib->vb", vectors[j + 1 :], vectors[j]) / squared_norm
            vectors[j + 1 :] -= projections[:, None] * vectors[j]
            log_det += np.log(squared_norm)
        mahalanobis = (vectors[factors:] ** 2).sum(axis=(0, 1)) / r
        return self.log_constant - (self.n * log_det + mahalanobis) / 2
