"""A transform under which the posterior of PCA is close to a standard normal.

The likelihood is invariant to rotating the factors, so the loadings are lower triangular with a
positive diagonal. In the basis of the data's principal axes they are nearly diagonal. The
posterior sd of an entry below the diagonal is proportional to the sds of its row and its column,
so it is scaled by them.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from truepost.core.types import Array

# About the prior sd of the log of a diagonal loading, which bounds its posterior sd.
_MAX_LOG_SD = 0.5
# With about this many rows, the prior and the data contribute equally to the scales.
_PRIOR_ROW_COUNT = 5


@dataclass(frozen=True)
class PcaTransform:
    """z holds the log noise, the logs of the diagonal, and then the entries below it."""

    center: Array
    sds: Array
    # Each loading's index in z and its scale, shaped (column, factor); 0 unless below the diagonal.
    indices: Array
    scales: Array
    # The power of the sds in those scales: near 0 with few rows, where the prior dominates.
    power: float

    @classmethod
    def from_variances(cls, variances: Array, count: int, noise: float, factors: int) -> Self:
        """`variances` are along the principal axes, in descending order. `noise` estimates r."""
        columns = len(variances)
        signal = np.maximum(variances[:factors] - noise, noise / np.sqrt(count))
        total = signal + noise
        sds = np.r_[np.sqrt(2 / (count * (columns - factors) + 2)), total / signal]
        sds[1:] = np.minimum(sds[1:] / np.sqrt(2 * count), _MAX_LOG_SD)
        below = np.tri(columns, factors, -1, dtype=bool)
        indices = np.zeros(below.shape, dtype=np.int64)
        indices[below] = 1 + factors + np.arange(below.sum())
        center = np.log(np.r_[noise, np.sqrt(signal)])
        power = count / (count + _PRIOR_ROW_COUNT)
        fixed = np.r_[total, np.full(columns - factors, noise)] ** ((1 - power) / 2)
        scales = below * np.outer(fixed, fixed[:factors]) / np.sqrt(count * total)
        return cls(center, sds, indices, scales, power)

    @property
    def size(self) -> int:
        return int(self.indices.max()) + 1

    def constrain(self, z: Any, xp: Any = np) -> tuple[Any, Any, Any]:
        """Map z to the triangular loadings, r and the log Jacobian. `xp` is np or pt."""
        columns, factors = self.scales.shape
        diagonal, below = np.eye(columns, factors), self.scales > 0
        logs = self.center + self.sds * z[..., : 1 + factors]
        r, lengths = xp.exp(logs[..., :1]), xp.exp(logs[..., None, 1:])
        row_sds = (r + (diagonal * lengths**2).sum(axis=-1)) ** (self.power / 2)
        column_sds = row_sds[..., None, :factors]
        loadings = diagonal * lengths + (
            self.scales * z[..., self.indices] * row_sds[..., None] * column_sds
        )
        # Each sd scales the entries in its row and in its column.
        entry_counts = below.sum(axis=1) + diagonal @ below.sum(axis=0)
        constant = np.log(self.sds).sum() + np.log(self.scales[below]).sum()
        log_scales = (entry_counts * xp.log(row_sds)).sum(axis=-1)
        log_jacobian = logs.sum(axis=-1) + log_scales + constant
        return loadings, r[..., 0], log_jacobian
