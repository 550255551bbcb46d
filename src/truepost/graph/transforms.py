"""PyMC transforms to a well-scaled unconstrained space. They leave the posterior unchanged."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from truepost.core.types import Array

# Keeps the center of the log odds finite, and near their median, for a concentration near 0.
_PSEUDOCOUNT = 0.3


class SupportPreservingTransform(Transform):
    """A bijection from an unconstrained real space onto the full support of a variable."""

    name = "scaled"


class NonCenteredTransform(SupportPreservingTransform):
    """x = center + sd * scale * z, where sd is the last parameter of x's prior.

    If that sd is a latent variable, this removes the funnel between it and x.
    """

    def __init__(self, center: Array, scale: Array) -> None:
        self.center, self.scale = center, scale

    def forward(self, value: Any, *inputs: Any) -> Any:
        return (value - self.center) / (inputs[-1] * self.scale)

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.center + inputs[-1] * self.scale * value

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.log(inputs[-1] * self.scale) + pt.zeros_like(value)


class WhiteningTransform(SupportPreservingTransform):
    """x = center + sd * (basis @ z): the non-centered transform of a vector.

    `basis` is triangular and `inverse` is its inverse, both shaped (element, element).
    """

    ndim_supp = 1

    def __init__(self, center: Array, basis: Array, inverse: Array) -> None:
        self.center, self.basis, self.inverse = center, basis, inverse

    def forward(self, value: Any, *inputs: Any) -> Any:
        return matvec(self.inverse, (value - self.center) / inputs[-1])

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.center + inputs[-1] * matvec(self.basis, value)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        log_sds = pt.log(inputs[-1]) + pt.zeros_like(value)
        return log_sds.sum(-1) + np.log(np.abs(np.diag(self.basis))).sum()


class _SkewedLogOdds(SupportPreservingTransform):
    """Log odds against the most probable outcome, as a hyperbola in z that is steeper on the left.

    The log odds of a rare outcome have a heavy left tail and a very light right tail. No single
    step size suits both until the left tail is compressed.
    """

    def __init__(self, concentration: Array, max_concentration: float) -> None:
        self.center = np.log((concentration + _PSEUDOCOUNT) / (max_concentration + _PSEUDOCOUNT))
        right_slope = 1 / np.sqrt(concentration + 1) + 1 / max_concentration
        self.skew = (1 / concentration - 1 / max_concentration) / 2
        self.mean_slope = right_slope + self.skew

    def _compute_log_odds(self, z: Any) -> Any:
        return self.center + self.mean_slope * z - self.skew * pt.sqrt(z**2 + 1)

    def _compute_log_derivative(self, z: Any) -> Any:
        return pt.log(self.mean_slope - self.skew * z / pt.sqrt(z**2 + 1))

    def _invert_log_odds(self, log_odds: Any) -> Any:
        y, product = log_odds - self.center, self.mean_slope**2 - self.skew**2
        return (self.mean_slope * y + self.skew * pt.sqrt(y**2 + product)) / product


class SkewedLogit(_SkewedLogOdds):
    """For a probability whose posterior is about Beta(*concentration)."""

    def __init__(self, concentration: Array) -> None:
        super().__init__(concentration.min(), concentration.max())
        self.sign = 1.0 if concentration[0] < concentration[1] else -1.0

    def forward(self, value: Any, *inputs: Any) -> Any:
        return self._invert_log_odds(self.sign * (pt.log(value) - pt.log1p(-value)))

    def backward(self, value: Any, *inputs: Any) -> Any:
        # A sigmoid, in the form for which PyTensor keeps log1p(-x) finite where x rounds to 1.
        return pt.exp(-pt.softplus(-self.sign * self._compute_log_odds(value)))

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        y = self._compute_log_odds(value)
        return self._compute_log_derivative(value) - pt.softplus(y) - pt.softplus(-y)


class SkewedSimplex(_SkewedLogOdds):
    """For probabilities whose posterior is about Dirichlet(concentration), shaped (category,).

    All the log odds include the variance of the base category, so their mean is scaled by it.
    """

    ndim_supp = 1

    def __init__(self, concentration: Array) -> None:
        self.base = int(np.argmax(concentration))
        self.others = np.delete(np.arange(len(concentration)), self.base)
        super().__init__(concentration[self.others], concentration[self.base])
        observed = concentration[self.others] * (concentration[self.others] >= 1)
        self.weights = observed / max(observed.sum(), 1)
        self.mean_scale = np.sqrt(1 + observed.sum() / concentration[self.base])

    def forward(self, value: Any, *inputs: Any) -> Any:
        log_odds = pt.log(value[..., self.others] / value[..., self.base, None])
        return self._invert_log_odds(self._scale_mean(log_odds, 1 / self.mean_scale))

    def backward(self, value: Any, *inputs: Any) -> Any:
        return pt.special.softmax(self._compute_logits(value), axis=-1)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        log_probabilities = pt.special.log_softmax(self._compute_logits(value), axis=-1)
        log_derivatives = self._compute_log_derivative(value)
        return log_probabilities.sum(-1) + log_derivatives.sum(-1) + np.log(self.mean_scale)

    def _compute_logits(self, z: Any) -> Any:
        indices = np.insert(np.arange(len(self.others)), self.base, 0)
        mask = np.insert(np.ones(len(self.others)), self.base, 0)
        return mask * self._scale_mean(self._compute_log_odds(z), self.mean_scale)[..., indices]

    def _scale_mean(self, log_odds: Any, factor: float) -> Any:
        mean = (self.weights * (log_odds - self.center)).sum(-1, keepdims=True)
        return log_odds + (factor - 1) * mean


def matvec(matrix: Any, vector: Any) -> Any:
    """Compute matrix @ vector elementwise, which for a small matrix is faster than BLAS."""
    return (matrix * vector[..., None, :]).sum(-1)
