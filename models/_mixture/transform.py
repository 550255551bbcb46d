"""A transform centered on a mixture fit, and a smooth constraint against label switching."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from truepost.core.types import Array

from .em import Fit, Prior

# Caps the log odds against swapping two components, since a steeper factor causes divergences.
_MAX_LOG_ODDS = 16.0
# Acts as -inf in a log-sum-exp, with a finite gradient.
_LOG_ZERO = -1e100


class Components(NamedTuple):
    """In component k, x ~ N(mean₁, sd₁²), and y given x ~ N(mean₂ + slope (x - mean₁), sd₂²).

    `means` and `log_sds` are shaped (..., component, axis). On two axes there are `slopes`,
    shaped (..., component, 1).
    """

    log_weights: Any
    means: Any
    log_sds: Any
    slopes: Any = None


@dataclass(frozen=True)
class MixtureTransform:
    """z has a row for each component (means, log sds, slope), then log odds against the first."""

    center: Array
    scales: Array
    components: int
    axes: int

    @classmethod
    def from_fit(cls, fit: Fit, prior: Prior) -> Self:
        """Scale z by the posterior sds that observed component labels would give."""
        choleskys = np.linalg.cholesky(fit.covs)
        sds, sizes = np.diagonal(choleskys, axis1=1, axis2=2), fit.sizes[:, None]
        alpha = fit.sizes + prior.alpha
        rows = np.hstack([fit.means, np.log(sds), choleskys[:, 1:, 0] / sds[:, :1]])
        scales = np.hstack(
            [
                np.linalg.norm(choleskys, axis=2) / np.sqrt(sizes + prior.count),
                np.ones_like(sds) / np.sqrt(2 * (sizes + prior.df)),
                sds[:, 1:] / sds[:, :1] / np.sqrt(sizes + prior.df),
            ]
        )
        center = np.r_[rows.ravel(), np.log(alpha[1:] / alpha[0])]
        return cls(center, np.r_[scales.ravel(), np.sqrt(1 / alpha[1:] + 1 / alpha[0])], *sds.shape)

    @property
    def size(self) -> int:
        return len(self.center)

    def constrain(self, z: Any, xp: Any = np) -> tuple[Components, Any]:
        """Map z to the components and the log Jacobian, which is for weights on the simplex."""
        point = self.center + self.scales * z
        rows, axes = self._split_rows(point), self.axes
        odds = point[..., self.size - self.components + 1 :, None]
        logits = (odds * np.eye(self.components)[1:]).sum(axis=-2)
        log_weights = logits - _log_sum_exp(logits, xp)[..., None]
        fields = [rows[..., first : first + axes] for first in range(0, 3 * axes - 1, axes)]
        log_jacobian = log_weights.sum(axis=-1) + np.log(self.scales).sum()
        return Components(log_weights, *fields), log_jacobian

    def compute_log_order_factor(self, z: Any, xp: Any = np) -> Any:
        """Compute the log of a factor that favors the fit's order of the components.

        It is the probability of that order, if each slot of the fit in turn selects a nearby
        component. These probabilities sum to 1 over all orders. So every permutation-invariant
        quantity keeps its distribution, while the permuted modes merge with no discontinuity.
        """
        affinities = self._compute_affinities(self._split_rows(self.center + self.scales * z), xp)
        shape = self.components - 1, self.components
        mask = np.where(np.tri(*shape, k=-1), _LOG_ZERO, 0)
        diagonal = (affinities * np.eye(*shape)).sum(axis=-1)
        return (diagonal - _log_sum_exp(affinities + mask, xp)).sum(axis=-1)

    def unconstrain(self, fit: Fit, prior: Prior) -> Array:
        """Return z for another fit, with its components in the favored order."""
        rows = self._split_rows(self.from_fit(fit, prior).center)
        affinities = self._compute_affinities(rows, np)
        order: list[int] = []
        for choices in (*affinities, np.zeros(self.components)):
            order.append(next(k for k in np.argsort(-choices) if k not in order))
        return (self.from_fit(fit[np.array(order)], prior).center - self.center) / self.scales

    def _split_rows(self, point: Any) -> Any:
        width = 3 * self.axes - 1
        batch = (-1,) * (point.ndim - 1)
        return point[..., : self.components * width].reshape((*batch, self.components, width))

    def _compute_affinities(self, rows: Any, xp: Any) -> Any:
        """Compute the log odds that each component belongs to a slot rather than to a later one.

        The result is shaped (..., slot, component), without the last slot, which is determined.
        """
        slots, variances = self._split_rows(self.center), self._split_rows(self.scales) ** 2
        differences = slots[:-1, None] - slots
        directions = differences / (variances[:-1, None] + variances)
        squares = (directions * differences).sum(axis=-1, keepdims=True)
        directions /= np.maximum(squares / _MAX_LOG_ODDS, 4)
        mask = np.where(np.tri(self.components - 1, self.components), _LOG_ZERO, 0)
        offsets = rows[..., None, :, None, :] - (slots + differences / 2)[:, None]
        log_odds = mask[:, None] - (offsets * directions[:, None]).sum(axis=-1)
        return -_log_sum_exp(log_odds, xp)


def compute_variables(mixture: Components, xp: Any = np, *, ordered: bool) -> dict[str, Any]:
    """Return `weights`, `mu`, and `sigma` or `cov`, optionally ordered by the mean on axis 0."""
    if ordered:
        order = xp.argsort(mixture.means[..., :1], axis=-2)
        fields = [mixture.log_weights[..., None], *(x for x in mixture[1:] if x is not None)]
        log_weights, *rest = (xp.take_along_axis(field, order, axis=-2) for field in fields)
        mixture = Components(log_weights[..., 0], *rest)
    weights, sds = xp.exp(mixture.log_weights), xp.exp(mixture.log_sds)
    if mixture.slopes is None:
        return {"weights": weights, "mu": mixture.means[..., 0], "sigma": sds[..., 0]}
    direction = np.array([1, 0]) + np.array([0, 1]) * mixture.slopes[..., 0, None]
    column = sds[..., 0, None] * direction
    cov = column[..., None] * column[..., None, :] + np.diag([0, 1]) * sds[..., 1, None, None] ** 2
    return {"weights": weights, "mu": mixture.means, "cov": cov}


def pack_variables(weights: Array, mu: Array, cov: Array) -> dict[str, Array]:
    """Name the variables, given `mu` shaped (..., axis) and `cov` shaped (..., axis, axis)."""
    if mu.shape[-1] == 1:
        return {"weights": weights, "mu": mu[..., 0], "sigma": cov[..., 0, 0] ** 0.5}
    return {"weights": weights, "mu": mu, "cov": cov}


def _log_sum_exp(x: Any, xp: Any) -> Any:
    return np.logaddexp.reduce(x, axis=-1) if xp is np else xp.logsumexp(x, axis=-1)
